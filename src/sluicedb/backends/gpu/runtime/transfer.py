"""Move NumPy arrays and tensors to a device."""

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
