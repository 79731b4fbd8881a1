"""Say which extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from sluicedb.core.errors import MissingExtraError


@contextmanager
def importing(extra: str) -> Iterator[None]:
    """Turn a missing module in the body into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error}; it comes with an extra: pip install 'sluicedb[{extra}]'", name=error.name
        ) from error
