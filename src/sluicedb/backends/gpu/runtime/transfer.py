"""Put NumPy arrays and tensors on a device as kernels take them, and keep their memory for the kernels' stream."""

import numpy as np
import torch

from sluicedb.core.arrays import STORAGE, Array, dtype_name


def as_tensor(array: Array, device: torch.device) -> torch.Tensor:
    """The array as a tensor on a device, with the same dtype. It is copied only if it has to be."""
    if isinstance(array, np.ndarray):
        name = dtype_name(array.dtype)
        plain = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
        plain = plain if min(plain.strides, default=0) >= 0 else plain.copy()
        array = torch.from_numpy(plain.view(np.int16) if name == "bfloat16" else plain).view(getattr(torch, name))
    return array.to(device)  # type: ignore[no-any-return]


def as_vectors(array: Array, device: torch.device) -> torch.Tensor:
    """As `as_tensor`, but an array whose dtype is never stored becomes float32 first, as torch lacks some dtypes."""
    if isinstance(array, np.ndarray) and array.dtype.name not in STORAGE:
        with np.errstate(all="ignore"):
            array = array.astype(np.float32)
    return as_tensor(array, device)


def as_float32(array: Array, device: torch.device) -> torch.Tensor:
    """The array as a contiguous float32 tensor on a device."""
    if isinstance(array, torch.Tensor) and array.dtype is torch.float32 and array.device == device:
        return array.contiguous()
    return as_vectors(array, device).float().contiguous()


def as_aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it is not contiguous from a multiple of 16 bytes, as kernels assume of a pointer."""
    usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)


def record_stream(device: torch.device, *values: object) -> None:
    """Tell torch that the device's current stream uses each tensor among `values`. Other values are passed over.

    Torch reuses a freed tensor's memory at once on the stream that allocated it. Without this, a writer on that stream
    could overwrite an index's old buffers while a search is still queued on this one. Pinned rows need no such care,
    as they are released only when the whole device is idle.
    """
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            value.record_stream(torch.cuda.current_stream(device))
