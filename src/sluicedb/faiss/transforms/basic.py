"""The base of the transforms, and those that need no matrix."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose, normalise_on_cpu
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, like
from sluicedb.core.errors import InputTypeError
from sluicedb.core.sizes import slices
from sluicedb.core.types import ArrayOrTensor, VectorsLike
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import IdsLike
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.common.swig import StdVector, SwigPointer, vector_field
from sluicedb.host.buffers import as_float32

CHUNK_COMPONENTS = 2**20
Floats = NDArray[np.float32]
NO_FLOATS = np.empty(0, np.float32)


class VectorTransform:
    """The abstract base of the transforms.

    Parameters
    ----------
    d_in, d_out : int
        The number of components of a vector before and after.

    Attributes
    ----------
    is_trained : bool
    verbose, thisown
        Can be set, and have no effect.
    """

    __slots__ = ("_shape", "is_trained", "thisown", "verbose")

    this = SwigPointer()

    def __init__(self, d_in: int, d_out: int) -> None:
        if type(self)._apply is VectorTransform._apply:
            raise InputTypeError(f"{type(self).__name__} is abstract; use PCAMatrix, OPQMatrix or LinearTransform")
        self._shape = checks.dimension(d_in), checks.dimension(d_out)
        self.is_trained, self.thisown, self.verbose = True, True, False

    d_in = property(lambda self: self._shape[0], doc="The number of components of a vector that goes in.")
    d_out = property(lambda self: self._shape[1], doc="The number of components of a vector that comes out.")

    def train(self, x: VectorsLike) -> None:
        """Learn the transform, if it has anything to learn.

        Parameters
        ----------
        x : array of shape (n, d_in)

        Raises
        ------
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        self._train(arguments.check_rows(choose("cpu")[0], arguments.matrix(x, self.d_in)))

    def apply(self, x: VectorsLike) -> ArrayOrTensor:
        """Transform vectors.

        Parameters
        ----------
        x : array of shape (n, d_in)

        Returns
        -------
        array of float32, of shape (n, d_out)

        Raises
        ------
        RuntimeError
            If the transform is not trained.
        """
        return like(self._apply_all(arguments.matrix(x, self.d_in)), x)

    apply_py = apply

    def reverse_transform(self, x: VectorsLike) -> ArrayOrTensor:
        """Undo the transform as far as can be. What it dropped, such as a length or a minor axis, stays lost.

        Parameters
        ----------
        x : array of shape (n, d_out)

        Returns
        -------
        array of float32, of shape (n, d_in)

        Raises
        ------
        RuntimeError
            If the transform is not trained, or is a matrix that is not orthonormal.
        """
        return like(self._reverse_all(arguments.matrix(x, self.d_out)), x)

    def _apply_all(self, x: Array) -> Floats:
        return self._in_chunks(self._apply, x, self.d_out)

    def _reverse_all(self, x: Array) -> Floats:
        return self._in_chunks(self._reverse, x, self.d_in)

    def _in_chunks(self, function: Callable[[Floats], Array], x: Array, width: int) -> Floats:
        if not self.is_trained:
            raise FaissError(f"this {type(self).__name__} is not trained; call train(x) first")
        memory.require(4 * len(x) * width, f"{len(x):,} transformed vectors", "pass fewer at a time")
        result = np.empty((len(x), width), np.float32)
        with np.errstate(all="ignore"):  # a row that is not finite stays so
            for part in slices(len(x), max(64, CHUNK_COMPONENTS // max(self._shape))):
                result[part] = function(as_float32(x[part]))
        return result

    def _train(self, x: Array) -> None:
        """Hook: learn from checked vectors."""

    @abstractmethod
    def _apply(self, rows: Floats) -> Array: ...

    def _reverse(self, rows: Floats) -> Array:
        return rows

    @abstractmethod
    def _identity(self) -> Hashable:
        """A value that is equal for two transforms only if they do the same."""


def check_transform(value: Any) -> VectorTransform:
    if not isinstance(value, VectorTransform):
        raise InputTypeError(f"expected a VectorTransform of sluicedb.faiss, not {type(value).__name__}")
    return value


def downcast_VectorTransform(vt: VectorTransform) -> VectorTransform:
    """Get a transform as an object of its own class, which here it always is.

    Parameters
    ----------
    vt : VectorTransform

    Returns
    -------
    VectorTransform
        The same object.
    """
    return check_transform(vt)


class NormalizationTransform(VectorTransform):
    """Scales each vector to length 1, as `normalize_L2` does.

    Parameters
    ----------
    d : int
    norm : float
        Must be 2, as in Faiss.
    """

    __slots__ = ()

    norm = 2.0

    def __init__(self, d: int, norm: float = 2.0) -> None:
        super().__init__(d, d)
        if norm != self.norm:
            raise unsupported.error(f"normalization by the norm {norm}, only 2")

    def _apply(self, rows: Floats) -> Array:
        normalise_on_cpu(unit := rows.copy())
        return unit

    def _identity(self) -> Hashable:
        return "unit", self._shape


class CenteringTransform(VectorTransform):
    """Subtracts the mean of the training vectors.

    Parameters
    ----------
    d : int
    """

    __slots__ = ("_mean",)

    mean = vector_field("_mean", "What is subtracted.")

    def __init__(self, d: int) -> None:
        super().__init__(d, d)
        self._mean, self.is_trained = NO_FLOATS, False

    def _train(self, x: Array) -> None:
        if not len(x):
            raise FaissError("training a CenteringTransform needs at least one row")
        self._mean, self.is_trained = as_float32(x).mean(0, np.float64).astype(np.float32), True

    def _apply(self, rows: Floats) -> Array:
        return rows - shaped(self._mean, (self.d_in,), "mean")

    def _reverse(self, rows: Floats) -> Array:
        return rows + shaped(self._mean, (self.d_in,), "mean")

    def _identity(self) -> Hashable:
        return "centre", self._mean.tobytes()


class RemapDimensionsTransform(VectorTransform):
    """Reorders or drops components, and pads with zeros.

    Parameters
    ----------
    d_in, d_out : int
    uniform : bool or array of int
        True spreads the components evenly, and False keeps the first. An array has the component that each of the
        `d_out` comes from, or -1 for a zero.
    """

    __slots__ = ("_map",)

    def __init__(self, d_in: int, d_out: int, uniform: bool | IdsLike = True) -> None:
        super().__init__(d_in, d_out)
        if not isinstance(uniform, bool):
            self._map = arguments.id_array(uniform, "the map")
            if len(self._map) != self.d_out or not ((self._map >= -1) & (self._map < self.d_in)).all():
                raise FaissValueError(f"the map must have {d_out} numbers from -1 to {d_in - 1}")
            return
        kept = np.arange(count := min(self._shape))
        sources, targets = (kept * size // count if uniform else kept for size in self._shape)
        self._map = np.full(self.d_out, -1)
        self._map[targets] = sources

    @property
    def map(self) -> StdVector:
        """The component that each comes from, or -1."""
        return StdVector(lambda: self._map.astype(np.int32))

    def _apply(self, rows: Floats) -> Array:
        return np.where(self._map < 0, 0, rows[:, self._map])

    def _reverse(self, rows: Floats) -> Array:
        result = np.zeros((len(rows), self.d_in), np.float32)
        result[:, self._map[self._map >= 0]] = rows[:, self._map >= 0]
        return result

    def _identity(self) -> Hashable:
        return "remap", self._shape, self._map.tobytes()


def shaped(values: Floats, shape: tuple[int, ...], name: str) -> Floats:
    """Give its shape to a vector that the caller or a file may have filled."""
    if values.size != math.prod(shape):
        raise FaissValueError(f"the transform's {name} has {values.size} numbers, and needs {math.prod(shape)}")
    return values.reshape(shape)
