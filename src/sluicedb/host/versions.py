"""Compare the versions of the libraries that compile the kernels."""

import re


def release(version: str) -> tuple[int, ...]:
    """The first two numbers of a version such as "3.6.0+git1a2b3c"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
