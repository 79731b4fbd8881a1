"""Encode and decode rows with a quantiser, on a device."""

from collections.abc import Callable

import numpy as np

from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import DeviceQuantiser
from sluicedb.core.arrays import Array
from sluicedb.ivfpq.kmeans import middle
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.rows import float_rows, fused_for, kernels_for, padded, row_chunks


class Coder:
    """It takes [rows, dim] arrays of any kind, and gives the backend's. A bad row raises BadRow."""

    def __init__(self, backend: Backend, quantiser: Quantiser, checked: bool = True) -> None:
        if checked:
            gate.require(backend, "ivfpq:searching", quantiser.shape)
        self.backend, self.quantiser, self.kernels = backend, quantiser, kernels_for(backend)
        self.fused = fused_for(backend)
        centroids, codebooks, put = quantiser.centroids, quantiser.codebooks, backend.put
        residual, centre = quantiser.residual or codebooks is None, middle(centroids)
        centred = residual and quantiser.metric == quantiser.probing == "l2"  # only distances survive a shift
        origin = centre if centred else np.zeros_like(centre)
        shifted = centroids - origin
        squares = np.einsum("ij,ij->i", shifted, shifted, dtype=np.float64)
        bias = (-squares / 2 * (quantiser.probing == "l2")).astype(np.float32)

        self.shifted_norms = np.sqrt(squares)
        self.origin_norm = float(np.linalg.norm(origin.astype(np.float64)))
        placed = put(centroids)
        self.book = DeviceQuantiser(
            quantiser.shape,
            residual,
            anchors=placed if residual else put(np.zeros_like(centroids)),
            codebooks=put(np.zeros((1, 1, 1), np.float32) if codebooks is None else codebooks),
            origin=put(origin),
            shifted=put(shifted) if centred else placed,
            bias=put(bias),
        )
        self.prepared = self.kernels.prepare(self.book)
        self._lists_of = self._labeller(placed[None], put(centre[None]) if quantiser.filing == "l2" else None)
        self._words_of = self._labeller(self.book.codebooks, None if codebooks is None else put(middle(codebooks)))
        self.nbytes = (2 + centred) * centroids.nbytes + 2 * self.book.codebooks.nbytes  # with the kernels' copies
        backend.wait()

    def assign(self, vectors: Array) -> Array:
        """The list (int32) of each row."""
        lists = self.backend.empty((len(vectors),), "int32")
        for part in row_chunks(self.backend, *vectors.shape):
            lists[part] = self._lists_of(float_rows(self.backend, vectors[part], self.quantiser.metric, part.start))[0]
        return lists

    def encode(self, vectors: Array, advance: Callable[[float], None] = lambda _: None) -> tuple[Array, Array]:
        """The list and the code of each row."""
        backend, book, shape = self.backend, self.book, self.book.shape
        lists = backend.empty((len(vectors),), "int32")
        codes = backend.empty((len(vectors), shape.code_size), "uint8")
        for part in row_chunks(backend, *vectors.shape):
            rows = float_rows(backend, vectors[part], shape.metric, part.start)
            lists[part] = owners = self._lists_of(rows)[0]
            if shape.bits:
                rows -= book.anchors[owners]
                codes[part] = self.kernels.pack(self._words_of(padded(backend, rows, shape.subvectors)), shape)
            else:
                codes[part] = rows.view(backend.xp.uint8)
            advance(len(rows))
        return lists, codes

    def decode(self, lists: Array, codes: Array) -> Array:
        """The float32 rows that searches score."""
        backend, book = self.backend, self.book
        rows = backend.empty((len(codes), book.shape.dim), "float32")
        for part in row_chunks(backend, *rows.shape):
            if book.shape.bits:
                residuals = self.kernels.residuals(book, backend.put(codes[part]))
                backend.xp.add(residuals, book.anchors[backend.put(lists[part])], out=rows[part])
            else:
                rows[part].view(backend.xp.uint8)[...] = backend.put(codes[part])
        return rows

    def _labeller(self, centroids: Array, origin: Array | None) -> Callable[[Array], Array]:
        nearest = self.kernels.nearest
        return (
            self.fused.labeller(centroids, origin) if self.fused else lambda rows: nearest(rows, centroids, origin)[0]
        )
