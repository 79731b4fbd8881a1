"""The transforms that multiply by a matrix: any matrix, a random rotation, PCA and OPQ."""

from collections.abc import Hashable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.clustering import kmeans
from sluicedb.clustering.rows import kernels_for
from sluicedb.core import memory
from sluicedb.core.arrays import Array
from sluicedb.core.sizes import slices
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.errors import FaissError
from sluicedb.faiss.common.swig import vector_field
from sluicedb.faiss.pq import ProductQuantizer
from sluicedb.faiss.transforms.basic import NO_FLOATS, Floats, VectorTransform, shaped
from sluicedb.host.buffers import as_float32

SEED = 1234
ORTHONORMAL_ERROR = 4e-5  # what Faiss allows in each product of two rows
CHUNK_ROWS = 4096
Doubles = NDArray[np.float64]


class LinearTransform(VectorTransform):
    """Computes `A @ x + b` in float64. Fill `A` and `b` with `copy_array_to_vector`, and then set `is_trained`.

    Parameters
    ----------
    d_in, d_out : int
    have_bias : bool
        Whether `b` is added.
    """

    __slots__ = ("_bias", "_matrix", "_widened", "have_bias")

    A = vector_field("_matrix", "The matrix, [d_out, d_in], flattened.")
    b = vector_field("_bias", "The bias, of d_out numbers.")

    def __init__(self, d_in: int, d_out: int, have_bias: bool = False) -> None:
        super().__init__(d_in, d_out)
        self._matrix, self._bias, self.have_bias, self.is_trained = NO_FLOATS, NO_FLOATS, bool(have_bias), False
        self._widened: tuple[Floats | None, Doubles, list[bool]] = None, np.empty(0), []

    @property
    def is_orthonormal(self) -> bool:
        """Whether the rows of `A`, or its columns if they are fewer, are orthonormal, so that it can be reversed."""
        if not self._matrix.size:
            return False
        matrix, known = self._wide_matrix()
        if not known:
            products = matrix @ matrix.T if self.d_out <= self.d_in else matrix.T @ matrix
            known.append(bool(np.abs(products - np.eye(len(products))).max() <= ORTHONORMAL_ERROR))
        return known[0]

    def set_is_orthonormal(self) -> None:
        """Has no effect, since `is_orthonormal` always follows `A`."""

    def _wide_matrix(self) -> tuple[Doubles, list[bool]]:
        """`A` in float64, and a place for whether it is orthonormal. Both are kept until `A` is replaced."""
        cache, matrix = self._widened, self._matrix
        if cache[0] is not matrix:
            self._widened = cache = matrix, shaped(matrix, (self.d_out, self.d_in), "A").astype(np.float64), []
        return cache[1:]

    def _offset(self) -> Array:
        return shaped(self._bias, (self.d_out,), "b").astype(np.float64) if self.have_bias else 0.0

    def _set_matrix(self, matrix: Array, bias: Array = NO_FLOATS) -> None:
        self._matrix, self._bias, self.is_trained = np.ravel(matrix).astype(np.float32), bias.astype(np.float32), True

    def _train(self, x: Array) -> None:
        if not self.is_trained:
            raise FaissError(
                "a LinearTransform, which is what a file makes of an OPQMatrix, cannot be trained; "
                "train before writing, or fill A with copy_array_to_vector and set is_trained"
            )

    def _apply(self, rows: Floats) -> Array:
        return rows @ self._wide_matrix()[0].T + self._offset()

    def _reverse(self, rows: Floats) -> Array:
        if not self.is_orthonormal:
            raise FaissError("reverse transform not implemented for non-orthonormal matrices, such as whitening PCA")
        return (rows - self._offset()) @ self._wide_matrix()[0]

    def _identity(self) -> Hashable:
        return self._shape, self._matrix.tobytes(), self.have_bias and self._bias.tobytes()


def _random_rotation(d_in: int, d_out: int, seed: int) -> Doubles:
    """A random [d_out, d_in] matrix whose rows, or columns if they are fewer, are orthonormal."""
    memory.require(32 * d_in * d_out, f"a rotation of {d_in:,} components", "reduce them first")
    tall: Doubles = np.linalg.qr(np.random.default_rng(seed).standard_normal((max(d_in, d_out), min(d_in, d_out))))[0]
    return tall if d_out > d_in else tall.T


class RandomRotationMatrix(LinearTransform):
    """A random rotation, which `train` or `init` draws.

    Parameters
    ----------
    d_in, d_out : int
    """

    __slots__ = ()

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__(d_in, d_out)

    def init(self, seed: int) -> None:
        """Draw the rotation.

        Parameters
        ----------
        seed : int
        """
        self._set_matrix(_random_rotation(self.d_in, self.d_out, arguments.integer(seed, "seed") % 2**64))

    def _train(self, x: Array) -> None:
        self.init(SEED)


class PCAMatrix(LinearTransform):
    """Projects centred vectors on their principal axes.

    Parameters
    ----------
    d_in, d_out : int
        `d_out` is at most `d_in`.
    eigen_power : float
        Each axis is scaled by its eigenvalue to this power, so -0.5 whitens.
    random_rotation : bool
        Whether the result is then rotated, which spreads the variance over its components.

    Attributes
    ----------
    epsilon : float
        Is added to the eigenvalues before `eigen_power` is applied.
    max_points_per_d : int
        Training uses a sample of at most this many rows for each component.
    balanced_bins : int
        Training raises NotImplementedError unless it is 0.
    """

    __slots__ = (
        "_axes", "_eigenvalues", "_mean", "balanced_bins", "eigen_power", "epsilon", "max_points_per_d",
        "random_rotation",
    )  # fmt: skip

    mean = vector_field("_mean", "The mean of the training vectors.")
    eigenvalues = vector_field("_eigenvalues", "The sum of the squares along each axis, falling.")
    PCAMat = vector_field("_axes", "The axes, [d_in, d_in], flattened.")

    def __init__(self, d_in: int, d_out: int, eigen_power: float = 0.0, random_rotation: bool = False) -> None:
        super().__init__(d_in, d_out, have_bias=True)
        self._mean = self._eigenvalues = self._axes = NO_FLOATS
        self.eigen_power, self.random_rotation = eigen_power, bool(random_rotation)
        self.epsilon, self.max_points_per_d, self.balanced_bins = 0.0, 1000, 0

    def copy_from(self, other: "PCAMatrix") -> Self:
        """Take the training of another PCA, which may have another `d_out` and other options.

        Parameters
        ----------
        other : PCAMatrix

        Returns
        -------
        PCAMatrix
            This one.
        """
        if not (isinstance(other, PCAMatrix) and other.is_trained and other.d_in == self.d_in):
            raise FaissError(f"can only copy from a trained PCAMatrix with d_in = {self.d_in}")
        self._mean, self._eigenvalues, self._axes = other._mean, other._eigenvalues, other._axes
        self.prepare_Ab()
        return self

    def prepare_Ab(self) -> None:
        """Compute `A` and `b` from `mean`, `eigenvalues`, `PCAMat` and the options."""
        if self.balanced_bins:
            raise unsupported.error("balanced_bins in PCA", "balanced_bins")
        if (known := min(self._axes.size // self.d_in, len(self._eigenvalues))) < self.d_out:
            raise FaissError(f"a PCA matrix cannot output {self.d_out} dimensions from {known}")
        matrix = self._axes[: self.d_out * self.d_in].reshape(self.d_out, self.d_in).astype(np.float64)
        if self.eigen_power:
            values = self._eigenvalues[: self.d_out].astype(np.float64) + self.epsilon
            if self.eigen_power < 0 and not values[-1] > 1e-13 * values[0]:
                raise FaissError(f"the training vectors span under {self.d_out} dimensions; lower d_out or set epsilon")
            matrix *= values[:, None] ** self.eigen_power
        if self.random_rotation:
            matrix = _random_rotation(self.d_out, self.d_out, SEED) @ matrix
        matrix = matrix.astype(np.float32).astype(np.float64)  # so that the bias cancels the mean as it is applied
        self._set_matrix(matrix, -matrix @ shaped(self._mean, (self.d_in,), "mean"))

    def _train(self, x: Array) -> None:
        if not len(x):
            raise FaissError("training a PCAMatrix needs at least one row")
        d = self.d_in
        memory.require(40 * d * d, f"the covariance of {d:,} components", "reduce them first")
        rows = as_float32(kmeans.sample(x, d * arguments.positive(self.max_points_per_d, "max_points_per_d"), SEED))
        mean, scatter = rows.mean(0, np.float64) * self.have_bias, np.zeros((d, d))
        for part in slices(len(rows), CHUNK_ROWS):
            centred = rows[part] - mean
            scatter += centred.T @ centred
        values, axes = np.linalg.eigh(scatter)
        self._mean, self._axes = mean.astype(np.float32), axes.T[::-1].astype(np.float32).ravel()
        self._eigenvalues = values[::-1].clip(0, np.finfo(np.float32).max).astype(np.float32)
        self.prepare_Ab()


class OPQMatrix(LinearTransform):
    """A rotation that lowers the error of a product quantizer. Training fits the two in turn.

    Parameters
    ----------
    d : int
        The number of components that go in.
    M : int
        The number of the quantizer's subvectors.
    d2 : int
        The number of components that come out, a multiple of `M`. By default, `d`.

    Attributes
    ----------
    niter, niter_pq, niter_pq_0 : int
        The rounds of training, and the iterations of k-means in each and in the first.
    max_train_points : int
        Training uses a sample of at most this many rows.
    pq : ProductQuantizer or None
        If it is set, the rotation is fitted for its `nbits`, and otherwise for 8.
    """

    __slots__ = ("M", "max_train_points", "niter", "niter_pq", "niter_pq_0", "pq")

    def __init__(self, d: int, M: int, d2: int = -1) -> None:
        super().__init__(d, d if d2 == -1 else d2)
        self.M, self.max_train_points = arguments.positive(M, "M"), 65_536
        self.niter, self.niter_pq, self.niter_pq_0 = 50, 4, 40
        self.pq: ProductQuantizer | None = None

    def _train(self, x: Array) -> None:
        pq, backend = ProductQuantizer(self.d_out, self.M, self.pq.nbits if self.pq else 8), choose("cpu")[0]
        if len(x) < pq.ksub:
            raise FaissError(f"the number of training points ({len(x)}) must be at least that of clusters ({pq.ksub})")
        rows = as_float32(kmeans.sample(x, arguments.positive(self.max_train_points, "max_train_points"), SEED))
        rows = rows - rows.mean(0, np.float64).astype(np.float32)
        rows /= np.abs(rows).max() or 1  # which changes no rotation, and keeps the sums within float32
        matrix, codebooks = _random_rotation(self.d_in, self.d_out, SEED).astype(np.float32), None
        for _ in range(arguments.integer(self.niter, "niter")):
            rotated = rows @ matrix.T
            schedule = [len(rows)] * arguments.positive(
                self.niter_pq_0 if codebooks is None else self.niter_pq, "niter"
            )
            codebooks = kmeans.cluster(backend, rotated, pq.M, pq.ksub, schedule, SEED, start=codebooks)[0]
            labels = kernels_for(backend).assign(rotated, codebooks, kmeans.median_point(codebooks))[0]
            decoded = codebooks[np.arange(pq.M), labels.T].reshape(rotated.shape)
            left, _, right = np.linalg.svd((decoded.T @ rows).astype(np.float64), full_matrices=False)
            matrix = (left @ right).astype(np.float32)  # the rotation that brings the rows closest to their codes
        self._set_matrix(matrix)
