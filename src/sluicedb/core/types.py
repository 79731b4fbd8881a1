"""The types that public calls take and return. They serve readers and type checkers; `core.checks` enforces them."""

import os
from collections.abc import Iterable, Sequence, Set
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar, Union

from numpy.typing import ArrayLike, DTypeLike, NDArray

if TYPE_CHECKING:
    import torch


class SupportsDLPack(Protocol):
    """An array of torch, CuPy, JAX or any other library that speaks DLPack."""

    def __dlpack_device__(self) -> Any: ...


class SupportsArrow(Protocol):
    """A table or a column of Arrow, pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


# The literals let editors complete these, and `str` admits a value that is only known at run time.
Metric: TypeAlias = Literal["cosine", "dot", "l2", "hamming"] | str
Placement: TypeAlias = Literal["auto", "device", "host", "disk"] | str
PathLike: TypeAlias = str | os.PathLike[str]
DeviceLike: TypeAlias = Union[str, "torch.device"]  # "auto", "cpu", "cuda" or "cuda:N"
StorageType: TypeAlias = Union[DTypeLike, "torch.dtype"]  # one of `arrays.STORAGE`, by name or as a type

# A result is a NumPy array, or a tensor if the input was one. torch is optional, so its type cannot be named here.
ArrayOrTensor: TypeAlias = NDArray[Any] | Any
AnyArray: TypeAlias = ArrayLike | SupportsDLPack | SupportsArrow
VectorsLike: TypeAlias = AnyArray | Sequence[AnyArray]  # of shape (dim,) or (rows, dim)
VectorBatches: TypeAlias = VectorsLike | Iterable[VectorsLike]
RowNumbers: TypeAlias = int | range | Set[int] | AnyArray
Result = TypeVar("Result")  # of a callback, for a function that returns what its callback does
