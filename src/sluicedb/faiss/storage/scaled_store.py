"""An `IndexStore` of 8-bit scalar codes under inner product, which a dense index holds as int8.

A decoded component is `origin + step * byte`. So a query's product with a decoded vector is its product with the
origins, plus that of the bytes with the query times the steps. Distances would also need a term for each row.
"""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.dense.index import Index
from sluicedb.faiss.common.arguments import Ids, check_on_host
from sluicedb.faiss.storage.scalar_codec import ScalarCodec
from sluicedb.faiss.storage.stores import FlatStore
from sluicedb.faiss.storage.version import ProbeLimits, RangeHits

SLACK = 2.0**-22  # relative, for the rounding of a score to float32


class ScaledStore(FlatStore):
    """`trained_from` and `codec` are as in a `CodedStore`. `add` takes the codec's `as_vectors`."""

    def __init__(self, index: Index, trained_from: tuple[object, ...], codec: ScalarCodec) -> None:
        super().__init__(index)
        self.trained_from, self.codec = trained_from, codec
        self._origins, steps = codec.origins_and_steps()
        self._unit = 2.0 ** math.frexp(np.abs(steps).max())[1]  # which keeps a scaled query as short as the query
        self._steps = steps / self._unit

    def search(self, x: Array, k: int, mask: Array | None, limits: ProbeLimits) -> tuple[Array, Array]:
        scaled, offsets = self._scaled(x)
        products, rows = super().search(scaled, k, mask, limits)
        return self._scores(products, offsets[:, None]), rows

    def search_range(self, x: Array, threshold: float, mask: Array | None, limits: ProbeLimits) -> RangeHits:
        """Each query is searched alone, since its offset gives it a threshold of its own."""
        found = []
        for query, offset in zip(*self._scaled(x), strict=True):
            lowest = threshold - offset - SLACK * (min(abs(threshold), 1e38) + abs(offset))
            _, products, rows = super().search_range(query[None], lowest / self._unit, mask, limits)
            inside = (scores := self._scores(products, offset)) >= threshold
            found.append((scores[inside], rows[inside]))
        all_scores, all_rows = map(np.concatenate, zip(*found, strict=True))
        return np.array([len(rows) for _, rows in found]), all_scores, all_rows

    def codes(self, rows: Ids) -> NDArray[np.uint8]:
        return self.codec.as_codes(self._snapshot.gather(rows))

    def reconstruct(self, rows: Ids) -> Array:
        return self.codec.decode(self.codes(rows))

    def host_vectors(self) -> None:
        """The bytes are not the vectors."""

    def _with_index(self, index: Index) -> Self:
        return type(self)(index, self.trained_from, self.codec)

    def _scaled(self, x: Array) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The queries times the steps, and their products with the origins, summed alike in any batch."""
        queries = check_on_host(to_numpy(x), "x")[0]
        return queries * self._steps, (queries * self._origins).sum(1)

    def _scores(self, products: Array, offsets: Array) -> Array:
        return (products.astype(np.float64) * self._unit + offsets).astype(np.float32)
