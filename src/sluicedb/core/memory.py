"""How much of the host's memory is left, the guard that keeps results within it, and files that stand in for it."""

import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import cgroups
from sluicedb.core.errors import OutOfMemoryError

# For each cgroup version: the file of the limit, and the line of memory.stat that counts its use.
LIMITS = {1: ("memory.limit_in_bytes", "total_rss"), 2: ("memory.max", "anon")}
LARGE_BYTES = 2**25  # smaller allocations are not worth asking the system about
FEWER_QUERIES = "search fewer queries at a time"
FEWER_HITS = f"lower k, or {FEWER_QUERIES}"
FEWER_ROWS = "ask for fewer rows or hits at a time"


def free_host_bytes() -> int:
    """Bytes that this process can still use. Linux grants more, and then kills the process that touches them.

    Swap does not count: it cannot be pinned, and a mapped file serves an index better.
    """
    import psutil

    return min([psutil.virtual_memory().available, *_left_under_limits()])


def _left_under_limits() -> Iterator[int]:
    """The bytes left under each memory limit of this process's control group and of those above it."""
    for version, folder in cgroups.groups("memory"):
        limit, use = LIMITS[version]
        with suppress(OSError, ValueError):  # no limit is written as "max", or as a huge number
            if (most := int((folder / limit).read_text())) < 2**60:
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield most - int(used.get(use, 0))


def require(size: int, what: str = "the data", advice: str = "nothing was changed", *, spare: int = 0) -> None:
    """Raise OutOfMemoryError unless `size` bytes, and `spare` more, are free. The message names `what`, and advises.

    `size` should include the copies made on the way to a result. Sizes below LARGE_BYTES are not checked.
    """
    if size >= LARGE_BYTES and size + spare > (free := free_host_bytes()):
        raise OutOfMemoryError(
            f"out of memory: {size + spare:,} bytes are needed for {what} and {free:,} are free; {advice}"
        )


def require_hits(count: int, each: int = 12) -> None:
    """`require`, for a number of hits that take `each` bytes."""
    if count * each >= LARGE_BYTES:
        require(count * each, f"{count:,} hits", FEWER_HITS)


class Budget:
    """Counts a result whose size is not known in advance, and refuses it before it takes all the free memory.

    An entry takes `each` bytes at the peak, beside `fixed` bytes for the whole. `free` measures the memory of a GPU, if
    the result is not on the host.
    """

    def __init__(
        self, what: str, advice: str, each: int, fixed: int = 0, free: Callable[[], int] | None = None
    ) -> None:
        require(fixed, f"the lists of {what}", advice)
        self._what, self._advice, self._each, self._fixed = what, advice, each, fixed
        self._count, self._free, self._measure = 0, 0, free or free_host_bytes

    def spend(self, count: int, done: float) -> None:
        """Count `count` more entries. `done` is the share of the work finished, for an estimate of the total."""
        self._count = total = self._count + count
        if (size := self._fixed + total * self._each) < LARGE_BYTES:
            return
        self._free = self._free or self._measure()
        if size > self._free:
            amount = f"{total:,}" if done >= 1 else f"at least {total:,}, and about {total / done:,.0f},"
            raise OutOfMemoryError(
                f"{amount} {self._what} do not fit in {self._free:,} bytes of free memory; {self._advice}"
            )


def on_disk(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Allocate an array mapped from an unnamed temporary file, which is deleted with the array."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    folder = _temporary_folder()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)
    except OSError as error:
        raise OutOfMemoryError(
            f"cannot keep {size:,} bytes in {folder}: {error.strerror}. Set TMPDIR to another. Nothing was changed."
        ) from error


def spool() -> IO[bytes]:
    """A temporary file that stays in memory while it is small."""
    return tempfile.SpooledTemporaryFile(LARGE_BYTES, dir=_temporary_folder())


def sorted_bytewise(pieces: Iterable[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Join arrays of records and sort them by their bytes, in a mapped temporary file if they are large."""
    with spool() as file:
        size = sum(file.write(piece.tobytes()) for piece in pieces)
        file.seek(0)
        records = np.frombuffer(bytearray(file.read()) if size < LARGE_BYTES else mmap.mmap(file.fileno(), size), dtype)
    records.view(f"S{dtype.itemsize}").sort()
    return records


def _temporary_folder() -> str:
    """Where large temporary files go. /tmp is passed over, because it is often held in memory."""
    return os.environ.get("TMPDIR") or ("/var/tmp" if os.name == "posix" else tempfile.gettempdir())
