"""Ordinary indexes of vectors of zeros and ones, which are added and searched for as packed bits.

The flat one is a dense index under hamming. That has no lists, so the IVF one keeps the bits as 4-bit product codes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.sizes import slices
from sluicedb.faiss.base.hooks import Codes, Request
from sluicedb.faiss.base.stored import IndexFlatCodes
from sluicedb.faiss.common.arguments import METRIC_L2, Ids, positive
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.ivf import IndexIVFFlat
from sluicedb.faiss.storage.stores import CodedStore, FlatStore
from sluicedb.faiss.storage.version import IndexStore, RangeHits
from sluicedb.ivfpq.quantiser import Quantiser

CHUNK_BITS = 2**22  # that are unpacked at a time


def unpack(codes: Codes) -> NDArray[np.uint8]:
    return np.unpackbits(codes, axis=-1, bitorder="little")


def pack(vectors: Array) -> Codes:
    return np.packbits(to_numpy(vectors) > 0.5, axis=-1, bitorder="little")


class _BitStore(FlatStore):
    def reconstruct(self, rows: Ids) -> Array:
        return unpack(self._snapshot.gather(rows)).astype(np.float32)


class FlatBits(IndexFlatCodes):
    __slots__ = ()

    def __init__(self, d: int) -> None:
        if positive(d, "d") % 8:
            raise FaissValueError(f"d counts bits, and must be a multiple of 8, not {d}")
        self._init_state(d, METRIC_L2)
        self._publish(self._version.reset(_BitStore.empty(self._d // 8, "hamming", "uint8")))

    def _code_bytes(self) -> int:
        return self._d // 8

    def _extend(self, store: IndexStore, x: Array) -> IndexStore:
        """An IVF index gives its quantizer centroids of floats, which are rounded to bits."""
        return store.add(pack(x) if x.shape[1] == self._d else x)

    def _check_mergeable(self, other: object) -> None:
        if not isinstance(other, FlatBits) or other.d != self.d:
            raise FaissError(f"can only merge a flat binary index of {self.d} bits into this one")


class IVFBits(IndexIVFFlat):
    __slots__ = ()

    _QUANTIZER = FlatBits

    def _code_bytes(self) -> int:
        return self._d // 8

    def _make_quantiser(self) -> Quantiser:
        nibbles = unpack(np.arange(16, dtype=np.uint8)[:, None])[:, :4].astype(np.float32)  # a code stands for its bits
        codebooks = np.tile(nibbles, (self._d // 4, 1, 1))
        return self._quantiser_for(self._quantizer.reconstruct_n(), codebooks, residual=False)

    def _extend(self, store: IndexStore, x: Array) -> IndexStore:
        assert isinstance(store, CodedStore)
        list_ids = np.empty(len(x), np.int32)
        for part in slices(len(x), max(1, CHUNK_BITS // self._d)):
            list_ids[part] = store.assign(unpack(x[part]))
        return store.add_codes(list_ids, np.ascontiguousarray(x))

    def _search(self, x: Array, k: int, request: Request) -> Sequence[Array]:
        return super()._search(self._unpacked(x), k, request)

    def _range_search(self, x: Array, thresh: float, request: Request) -> RangeHits:
        return super()._range_search(self._unpacked(x), thresh, request)

    def _unpacked(self, queries: Codes) -> NDArray[np.uint8]:
        memory.require(5 * len(queries) * self._d, f"{len(queries):,} unpacked queries", memory.FEWER_QUERIES)
        return unpack(queries)
