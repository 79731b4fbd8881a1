"""A quantiser on a device: it encodes and decodes rows, and knows how far a scan's estimates can be off."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import CONSTANT, LINEAR, RADIUS, SQUARE, DeviceQuantiser, FusedListKernels
from sluicedb.clustering.kmeans import median_point
from sluicedb.clustering.rows import float_rows, kernels_for, pad_columns, row_chunks
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError
from sluicedb.ivfpq.quantiser import MAX_NORM, Quantiser

ROUNDING = 2.0**-23  # the relative error of a float32 operation, even one that truncates
UNDERFLOW = 2.0**-125  # the absolute error of an operation that underflows


class Coder:
    """Encodes and decodes rows with a quantiser.

    The methods take [rows, dim] arrays of any library, return the backend's arrays, and raise BadRow for a row that is
    not valid. Only the self-check itself passes `self_check=False`.
    """

    def __init__(self, backend: Backend, quantiser: Quantiser, self_check: bool = True) -> None:
        self.backend, self.quantiser, self.spec = backend, quantiser, quantiser.shape
        if self_check:
            gate.require(backend, "ivfpq:check_search", self.spec)
        self.kernels = kernels = kernels_for(backend)
        self.fused = kernels if isinstance(kernels, FusedListKernels) else None

        centroids, codebooks, put = quantiser.centroids, quantiser.codebooks, backend.put
        residual, centre = quantiser.residual or codebooks is None, median_point(centroids)
        centred = residual and quantiser.metric == quantiser.probing == "l2"  # a shift preserves only distances
        origin = centre if centred else np.zeros_like(centre)
        shifted = centroids - origin
        squares = np.einsum("ij,ij->i", shifted, shifted, dtype=np.float64)
        self._centroid_norms = np.sqrt(squares) * residual
        self._origin_norm = float(np.linalg.norm(origin.astype(np.float64)))

        device_centroids = put(centroids)
        self.arrays = DeviceQuantiser(
            self.spec,
            residual,
            centroids=device_centroids if residual else put(np.zeros_like(centroids)),
            codebooks=put(np.zeros((1, 1, 1), np.float32) if codebooks is None else codebooks),
            origin=put(origin),
            shifted_centroids=put(shifted) if centred else device_centroids,
            bias=put((-squares / 2 * (quantiser.probing == "l2")).astype(np.float32)),
        )
        self.prepared = kernels.prepare(self.arrays)
        list_origin = put(centre[None]) if quantiser.filing == "l2" else None
        codeword_origin = None if codebooks is None else put(median_point(codebooks))
        self._nearest_list = self._labeller(device_centroids[None], list_origin)
        self._nearest_codewords = self._labeller(self.arrays.codebooks, codeword_origin)
        self.nbytes = (2 + centred) * centroids.nbytes + 2 * self.arrays.codebooks.nbytes  # with the kernels' copies
        backend.wait()

    def assign(self, vectors: Array) -> Array:
        """Find the int32 list id of each row."""
        list_ids = self.backend.empty((len(vectors),), "int32")
        for part in row_chunks(self.backend, *vectors.shape):
            rows = float_rows(self.backend, vectors[part], self.spec.metric, part.start)
            list_ids[part] = self._nearest_list(rows)[0]
        return list_ids

    def encode(self, vectors: Array, advance: Callable[[float], None] = lambda _: None) -> tuple[Array, Array]:
        """Find the list id and the code of each row. `advance` is told how many rows each chunk had."""
        backend, spec = self.backend, self.spec
        list_ids = backend.empty((len(vectors),), "int32")
        codes = backend.empty((len(vectors), spec.code_size), "uint8")
        for part in row_chunks(backend, *vectors.shape):
            rows = float_rows(backend, vectors[part], spec.metric, part.start)
            list_ids[part] = nearest = self._nearest_list(rows)[0]
            if spec.bits:
                rows -= self.arrays.centroids[nearest]
                labels = self._nearest_codewords(pad_columns(backend, rows, spec.subvectors))
                codes[part] = self.kernels.pack(labels, spec)
            else:
                codes[part] = rows.view(backend.xp.uint8)
            advance(len(rows))
        return list_ids, codes

    def decode(self, list_ids: Array, codes: Array) -> Array:
        """Reconstruct the float32 rows that codes stand for. These are the rows that searches score."""
        backend = self.backend
        rows = backend.empty((len(codes), self.spec.dim), "float32")
        for part in row_chunks(backend, *rows.shape):
            if self.spec.bits:
                residuals = self.kernels.decode_residuals(self.prepared, backend.put(codes[part]))
                backend.xp.add(residuals, self.arrays.centroids[backend.put(list_ids[part])], out=rows[part])
            else:
                rows[part].view(backend.xp.uint8)[...] = backend.put(codes[part])
        return rows

    def margins(self, radii: NDArray[np.float64]) -> NDArray[np.float32]:
        """Compute `Pages.margins`, the coefficients of each list's slack, from the length of its longest residual.

        `backends.protocols.lists` says what the slack covers. Raises InputError if a list holds an unusable code.
        """
        spec, kernels, centroid_norms = self.spec, self.kernels, self._centroid_norms
        radii = np.maximum(radii, 2.0**-100)  # a scan may divide by a radius
        row_norms = centroid_norms + radii  # no row of a list is further from the origin
        if not (valid := row_norms <= MAX_NORM).all():
            raise InputError(f"a code in list {valid.argmin()} is not finite, or has a norm above {MAX_NORM:g}")
        product_error = kernels.residual_error * radii + kernels.centroid_error * centroid_norms
        sum_error = (spec.dim + spec.subvectors + 32) * ROUNDING * (row_norms + 2 * centroid_norms)
        shift_error = 2 * ROUNDING * self._origin_norm  # a decoded row is rounded where it lies, not about the origin
        bias_error = 2 * ROUNDING * centroid_norms**2 * (self.quantiser.probing == "l2")
        margins = np.zeros((len(radii), 4))
        margins[:, LINEAR] = product_error + sum_error + shift_error + UNDERFLOW
        margins[:, CONSTANT] = bias_error + (spec.dim + 32) * UNDERFLOW
        margins[:, RADIUS] = radii
        if spec.metric == "l2":
            margins[:, CONSTANT] += 8 * ROUNDING * row_norms**2 + shift_error * (row_norms + shift_error)
            margins[:, SQUARE] = 8 * ROUNDING
        return margins.astype(np.float32)

    def _labeller(self, centroids: Array, origin: Array | None) -> Callable[[Array], Array]:
        """Make a function from rows to the labels [parts, rows] of their nearest centroids."""
        assign = self.kernels.assign  # a closure over `self` would be a reference cycle that holds device memory
        return self.fused.labeller(centroids, origin) if self.fused else lambda rows: assign(rows, centroids, origin)[0]
