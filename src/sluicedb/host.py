"""How much of the host's memory is left, and files that stand in for it."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For each version: the controller's name and folder, the file of its limit, and the line that counts its use.
LIMITS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
LARGE_BYTES = 2**25  # smaller allocations are not worth asking the system about


def free_host_bytes() -> int:
    """Bytes that this process can still use. Linux grants more, and then kills the process that touches them.

    Swap does not count: it cannot be pinned, and a mapped file serves an index better.
    """
    import psutil

    return min([psutil.virtual_memory().available, *_left_under_limits()])


def _left_under_limits() -> Iterator[int]:
    """A container, a batch scheduler or a service manager may limit this process's control group or any above it."""
    with suppress(OSError):
        for _, controller, group in (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()):
            if controller in LIMITS:
                (limit, use), own = LIMITS[controller], Path(group.lstrip("/"))
                for folder in (CGROUP / controller / level for level in (own, *own.parents)):
                    with suppress(OSError, ValueError):
                        most = int((folder / limit).read_text())
                        if most < 2**60:
                            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                            yield most - int(used.get(use, 0))


def on_disk(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array mapped from a file with no name, which goes when the array does."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.name == "posix" else None)  # /tmp is often held in memory
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)
    except OSError as error:
        raise MemoryError(
            f"cannot keep {size:,} bytes in {folder}: {error.strerror}. Set TMPDIR to another. Nothing was changed."
        ) from error


def require(size: int, spare: int = 0) -> None:
    if size >= LARGE_BYTES and size + spare > (free := free_host_bytes()):
        raise MemoryError(
            f"out of memory: {size + spare:,} bytes are needed and {free:,} are free. Nothing was changed."
        )
