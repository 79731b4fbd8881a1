"""Real or complex arithmetic in one kernel. A number is two tiles; the compiler drops the second unless COMPLEX."""

from __future__ import annotations

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import Tile, device_function
from sluicedb.core.arrays import dtype_name

# The types of values and operands that the tests compile for. They cover each kind and width, and a conversion.
SAMPLE_TYPES = ((torch.int64, torch.int64), (torch.complex64, torch.complex128), (torch.float32, torch.float32))


def real_type(dtype: torch.dtype) -> str:
    """The name of the type that a kernel's pointer to such numbers points at. A complex number is two of these."""
    return dtype_name(dtype.to_real())


@device_function
def load(array: Tile, at: Tile, live: Tile, COMPLEX: tl.constexpr) -> tuple[Tile, Tile]:
    """The real and imaginary parts of `array[at]`, or zeros where `live` is false."""
    if COMPLEX:
        real, imaginary = tl.load(array + at + at, live, 0), tl.load(array + at + at + 1, live, 0)
    else:
        real = tl.load(array + at, live, 0)
        imaginary = real
    return real, imaginary


@device_function
def store(array: Tile, at: Tile, real: Tile, imaginary: Tile, live: Tile, COMPLEX: tl.constexpr) -> None:
    """Set `array[at]` where `live` is true."""
    if COMPLEX:
        tl.store(array + at + at, real, live)
        tl.store(array + at + at + 1, imaginary, live)
    else:
        tl.store(array + at, real, live)


@device_function
def atomic_add(array: Tile, at: Tile, real: Tile, imaginary: Tile, live: Tile, COMPLEX: tl.constexpr) -> None:
    """Add to `array[at]` atomically where `live` is true."""
    if COMPLEX:  # neighbouring lanes take the two parts, which then travel as one request
        both = (array + at + at)[:, None] + tl.arange(0, 2)[None, :]
        tl.atomic_add(both, tl.join(real, imaginary), live[:, None], sem="relaxed")
    else:
        tl.atomic_add(array + at, real, live, sem="relaxed")


@device_function
def multiply(a: Tile, ai: Tile, x: Tile, xi: Tile, COMPLEX: tl.constexpr) -> tuple[Tile, Tile]:
    """The product of a and x, whose imaginary parts are `ai` and `xi`, in the type of x."""
    a, ai = a.to(x.dtype), ai.to(x.dtype)
    if COMPLEX:
        real, imaginary = a * x - ai * xi, a * xi + ai * x
    else:
        real = a * x
        imaginary = real
    return real, imaginary
