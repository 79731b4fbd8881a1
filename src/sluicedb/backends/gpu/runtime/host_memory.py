"""Rows that are kept off the GPU, in pinned memory or a mapped file, and how they are streamed to it."""

import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sluicedb.backends.gpu.runtime.launch import INTERPRETED
from sluicedb.backends.gpu.runtime.transfer import as_tensor
from sluicedb.backends.protocols.backend import ALIGN, RUN_BYTES
from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import InputError, OutOfMemoryError
from sluicedb.core.memory import require
from sluicedb.core.sizes import cdiv

HOST = torch.device("cpu")
PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped, which have the same values in HIP
MADV_WIPEONFORK = 18  # unlike MADV_DONTFORK, it leaves a child the addresses that its copy of the mmap will unmap


class HostRows:
    """Rows in host memory that stand in for a tensor. Indexing copies them to the GPU, and assigning copies back."""

    def __init__(self, array: NDArray[Any], device: torch.device, address: int | None = None) -> None:
        self.array, self.device, self.nbytes = array, device, array.nbytes
        self.address = address  # at which kernels can read pinned rows

    def __getitem__(self, at: slice | torch.Tensor) -> torch.Tensor:
        return as_tensor(self.array[at] if isinstance(at, slice) else self.array.take(to_numpy(at), 0), self.device)

    def __setitem__(self, at: slice, rows: torch.Tensor) -> None:
        as_tensor(self.array[at], HOST).copy_(rows)

    def data_ptr(self) -> int:
        """The address at which kernels read the rows. Raises InputError for rows in a file."""
        if self.address is None:
            raise InputError('kernels cannot read rows that are on disk; build the index with vectors_on="host"')
        return self.address

    def stream_runs(self, count: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield the first `count` rows on the GPU, a run at a time. The next is copied while kernels read this one."""
        parts = list(row_runs(0, count, self.array[0].nbytes))
        module, shape = torch.get_device_module(self.device), (cdiv(parts[0].stop, ALIGN) * ALIGN, self.array.shape[1])
        kind = getattr(torch, self.array.dtype.name)
        buffers = [torch.empty(shape, dtype=kind, device=self.device) for _ in parts[:2]]
        reader, copier = module.current_stream(), module.Stream()

        def fetch(turn: int) -> None:
            copier.wait_stream(reader)
            with module.stream(copier):
                rows = as_tensor(self.array[parts[turn]], HOST)
                buffers[turn % 2][: len(rows)].copy_(rows, non_blocking=True)

        try:
            fetch(0)
            for turn, part in enumerate(parts):
                reader.wait_stream(copier)
                if turn + 1 < len(parts):
                    fetch(turn + 1)
                yield part, buffers[turn % 2]
        finally:
            reader.wait_stream(copier)  # before the buffers can be used for anything else


def row_runs(start: int, stop: int, row_bytes: int) -> Iterator[slice]:
    """Split a range of rows into runs of about RUN_BYTES. Each but the last has a multiple of ALIGN rows."""
    step = max(1, RUN_BYTES // (row_bytes * ALIGN)) * ALIGN
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def pinned_rows(shape: tuple[int, ...], dtype: np.dtype[Any], device: torch.device) -> HostRows:
    """Allocate rows in pinned host memory, which kernels can read. Raises MemoryError.

    Torch's own pinned memory would round the size up to a power of two, and never be given back.
    """
    count = math.prod(shape)
    require(size := max(1, count * dtype.itemsize))
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        message = f"cannot map {size:,} bytes of host memory: {error.strerror}. Nothing was changed."
        raise OutOfMemoryError(message) from None
    if size >= RUN_BYTES:  # huge pages, touched by every core, are pinned many times sooner
        with suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(pages, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
    array = np.frombuffer(pages, dtype, count).reshape(shape)
    start, address = ctypes.c_void_p(array.ctypes.data), ctypes.c_void_p(array.ctypes.data)
    if INTERPRETED or not count:
        return HostRows(array, device, address.value)
    # A fork would copy every pinned page or, with some drivers, leave the GPU reading pages that later writes miss.
    with suppress(OSError):
        pages.madvise(MADV_WIPEONFORK)
    if status := _runtime("HostRegister")(start, ctypes.c_size_t(size), PORTABLE_AND_MAPPED):
        _runtime("GetLastError")()  # or torch's next call would report it
        message = f"{size:,} bytes of host memory could not be pinned (error {status}). Nothing was changed."
        raise OutOfMemoryError(message)
    _runtime("HostGetDevicePointer")(ctypes.byref(address), start, 0)
    rows = HostRows(array, device, address.value)
    weakref.finalize(rows, _unpin, array, device, os.getpid()).atexit = False
    return rows


def _unpin(array: NDArray[Any], device: torch.device, process: int) -> None:
    """Release pinned pages once no kernel can be reading them. A forked child must not call the driver."""
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        _runtime("HostUnregister")(ctypes.c_void_p(array.ctypes.data))


@functools.cache
def _runtime(name: str) -> Any:
    """A function of the CUDA or HIP runtime that torch uses, found through torch's library, which is already loaded."""
    vendor = "hip" if torch.version.hip else "cuda"
    return getattr(ctypes.CDLL(f"libtorch_{vendor}.so"), vendor + name)
