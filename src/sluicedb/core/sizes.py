"""Integer arithmetic for sizing buffers and splitting work."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 2**26  # long work is done on about this much memory at a time


def cdiv(count: int, size: int) -> int:
    """`count / size`, rounded up."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def slices(count: int, step: int = CHUNK_BYTES // 8) -> Iterator[slice]:
    """Consecutive slices that cover `range(count)`. The default step suits items that widen to 64 bits."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def slices_by_size(sizes: NDArray[np.int64], limit: int) -> Iterator[slice]:
    """Cut items into consecutive slices whose sizes add up to at most `limit`. A larger item gets its own slice."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")))
        yield slice(start, stop)
        start = stop


def ranges(firsts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers of several ranges, end to end."""
    ends = counts.cumsum()
    return np.asarray(np.arange(ends[-1] if len(ends) else 0) + (firsts - (ends - counts)).repeat(counts))
