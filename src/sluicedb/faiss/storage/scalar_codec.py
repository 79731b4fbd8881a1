"""The arithmetic of Faiss's scalar quantizers, on the host.

Most types cut the range of each component into 2 ** bits - 1 equal cells, and a code stands for its cell's middle. The
highest code is for the top of the range and beyond. Codes are packed from the lowest bit, as product codes are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, numpy_dtype
from sluicedb.core.sizes import cdiv, slices
from sluicedb.faiss.common.errors import FaissValueError
from sluicedb.host.buffers import as_float32

CHUNK_COMPONENTS = 2**18
FLOAT_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class ScalarType(NamedTuple):
    """One of Faiss's `QT_` types."""

    name: str
    bits: int
    ranges: str | None = None  # "each" component has a trained range, or they have "one"
    lowest: int = 0  # of the integers that a type without ranges holds
    dtype: str | None = None  # of a type that holds floats

    @property
    def flat_dtype(self) -> str:
        """The type in which a dense index holds codes of 8 or 16 bits. Without ranges, it has the decoded vectors."""
        return self.dtype or ("int8" if self.ranges or self.lowest else "uint8")


TYPES = (
    ScalarType("QT_8bit", 8, "each"),
    ScalarType("QT_4bit", 4, "each"),
    ScalarType("QT_8bit_uniform", 8, "one"),
    ScalarType("QT_4bit_uniform", 4, "one"),
    ScalarType("QT_fp16", 16, dtype="float16"),
    ScalarType("QT_8bit_direct", 8),
    ScalarType("QT_6bit", 6, "each"),
    ScalarType("QT_bf16", 16, dtype="bfloat16"),
    ScalarType("QT_8bit_direct_signed", 8, lowest=-128),
)  # in the order of their numbers

Origins = Callable[[slice], Array]  # for a range of vectors, the points from which their codes are measured


def _zero(part: slice) -> Array:
    return np.float32(0)


@dataclass(frozen=True)
class ScalarCodec:
    """A trained scalar quantizer. `trained` has the float32 bottom of each range, and then each one's width."""

    d: int
    kind: ScalarType
    trained: bytes = b""

    @property
    def code_size(self) -> int:
        return cdiv(self.d * self.kind.bits, 8)

    def codebooks(self) -> NDArray[np.float32] | None:
        """What each code of each component stands for, as [d, 2 ** bits, 1], or None for a type that holds floats."""
        if self.kind.dtype:
            return None
        codes = np.arange(2**self.kind.bits)[:, None]
        return np.ascontiguousarray(np.broadcast_to(self._values(codes), (len(codes), self.d)).T[..., None])

    def encode(self, x: Array, origins: Origins = _zero) -> NDArray[np.uint8]:
        """Encode finite vectors. Raises for a component that a type without ranges cannot hold."""
        codes = np.empty((len(x), self.code_size), np.uint8)
        for part in slices(len(x), max(1, CHUNK_COMPONENTS // self.d)):
            with np.errstate(all="ignore"):
                codes[part] = self._encode(as_float32(x[part]) - origins(part), part.start)
        return codes

    def decode(self, codes: NDArray[np.uint8], origins: Origins = _zero) -> NDArray[np.float32]:
        vectors, bits = np.empty((len(codes), self.d), np.float32), self.kind.bits
        for part in slices(len(codes), max(1, CHUNK_COMPONENTS // self.d)):
            chunk = np.ascontiguousarray(codes[part])
            if self.kind.dtype:
                values = chunk.view(FLOAT_TYPES[self.kind.dtype]).astype(np.float32)
            elif bits == 8:
                values = self._values(chunk)
            else:
                planes = np.unpackbits(chunk, 1, self.d * bits, "little").reshape(len(chunk), self.d, bits)
                values = self._values(np.packbits(planes, 2, "little")[..., 0])
            with np.errstate(invalid="ignore"):
                vectors[part] = values + origins(part)
        return vectors

    def as_vectors(self, codes: NDArray[np.uint8]) -> Array:
        """Turn codes into the type's `flat_dtype`."""
        return self._flip_sign(codes).view(numpy_dtype(self.kind.flat_dtype))

    def as_codes(self, vectors: Array) -> NDArray[np.uint8]:
        """The inverse of `as_vectors`."""
        return self._flip_sign(np.ascontiguousarray(vectors).view(np.uint8))

    def origins_and_steps(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """For 8 bits with ranges, what a byte of `as_vectors` stands for when it is 0, and for each 1 more."""
        bottom, width = self._ranges().astype(np.float64)
        return bottom + 128.5 / 255 * width, width / 255

    def _flip_sign(self, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """A signed byte's code is 128 more than its value, so the two differ in their highest bit."""
        return data ^ np.uint8(128) if self.kind.flat_dtype == "int8" else data

    def _ranges(self) -> NDArray[np.float32]:
        return np.frombuffer(self.trained, np.float32).reshape(2, -1)

    def _values(self, codes: Array) -> Array:
        if not self.kind.ranges:
            return codes.astype(np.float32) + self.kind.lowest
        bottom, width = self._ranges()
        with np.errstate(over="ignore"):
            return bottom + (codes.astype(np.float32) + 0.5) / (2**self.kind.bits - 1) * width

    def _encode(self, rows: NDArray[np.float32], first: int) -> Array:
        kind = self.kind
        if kind.dtype:
            narrow = rows.astype(FLOAT_TYPES[kind.dtype])
            self._require(np.isfinite(narrow), rows, first)
            return narrow.view(np.uint8)
        if not kind.ranges:
            self._require((rows > kind.lowest - 1) & (rows < kind.lowest + 256), rows, first)
            return (rows - kind.lowest).clip(0, 255).astype(np.uint8)
        bottom, width = self._ranges()
        shares = np.where(width != 0, (rows - bottom) / width, 0).clip(0, 1)
        codes = (shares * (2**kind.bits - 1)).astype(np.uint8)
        if kind.bits == 8:
            return codes
        planes = np.unpackbits(codes[..., None], 2, kind.bits, "little")
        return np.packbits(planes.reshape(len(rows), -1), 1, "little")

    def _require(self, fits: Array, rows: NDArray[np.float32], first: int) -> None:
        if not fits.all():
            row, column = np.argwhere(~fits)[0]
            raise FaissValueError(
                f"x[{first + row}] has a component or residual of {rows[row, column]}, which {self.kind.name} cannot "
                "hold; use QT_8bit, which learns the range"
            )
