"""Integer arithmetic for sizing buffers and splitting work."""

from collections.abc import Iterator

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
