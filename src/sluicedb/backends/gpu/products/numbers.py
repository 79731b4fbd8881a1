"""Real and complex numbers in one kernel. A number is two tiles, and the compiler drops the second unless COMPLEX."""

from __future__ import annotations

import torch
import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import Tile, device_function
from sluicedb.core.arrays import dtype_name

# Values and operands to compile for: between them, each kind of number, each width and a conversion.
SAMPLES = (
    (torch.int64, torch.int64),
    (torch.complex64, torch.complex128),
    (torch.float32, torch.float32),
)


def part(dtype: torch.dtype) -> str:
    """What a kernel's pointer to such numbers points at."""
    return dtype_name(dtype.to_real())


@device_function
def fetch(array: Tile, at: Tile, live: Tile, COMPLEX: tl.constexpr) -> tuple[Tile, Tile]:
    if COMPLEX:
        real, imaginary = tl.load(array + at + at, live, 0), tl.load(array + at + at + 1, live, 0)
    else:
        real = tl.load(array + at, live, 0)
        imaginary = real
    return real, imaginary


@device_function
def put(array: Tile, at: Tile, real: Tile, imaginary: Tile, live: Tile, COMPLEX: tl.constexpr) -> None:
    if COMPLEX:
        tl.store(array + at + at, real, live)
        tl.store(array + at + at + 1, imaginary, live)
    else:
        tl.store(array + at, real, live)


@device_function
def times(a: Tile, ai: Tile, x: Tile, xi: Tile, COMPLEX: tl.constexpr) -> tuple[Tile, Tile]:
    """The product, in the type of x."""
    a, ai = a.to(x.dtype), ai.to(x.dtype)
    if COMPLEX:
        real, imaginary = a * x - ai * xi, a * xi + ai * x
    else:
        real = a * x
        imaginary = real
    return real, imaginary
