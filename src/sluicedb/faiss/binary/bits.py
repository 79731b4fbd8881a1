"""Ordinary indexes of vectors of zeros and ones. Their codes are the packed bits, which `_add` also takes."""

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.sizes import slices
from sluicedb.faiss.base.hooks import Codes
from sluicedb.faiss.base.stored import IndexFlatCodes
from sluicedb.faiss.base.training import CodedIndex
from sluicedb.faiss.common.arguments import METRIC_L2, positive
from sluicedb.faiss.common.errors import FaissValueError
from sluicedb.faiss.ivf import IndexIVFFlat
from sluicedb.faiss.storage.stores import CodedStore
from sluicedb.faiss.storage.version import IndexStore
from sluicedb.ivfpq.quantiser import Quantiser

CHUNK_BITS = 2**22  # that are unpacked at a time


def unpack(codes: Codes) -> NDArray[np.uint8]:
    return np.unpackbits(codes, axis=-1, bitorder="little")


def pack(vectors: Array) -> Codes:
    return np.packbits(to_numpy(vectors) > 0.5, axis=-1, bitorder="little")


def _codebooks(d: int) -> NDArray[np.float32]:
    """Each code of four bits stands for those bits."""
    return np.tile(unpack(np.arange(16, dtype=np.uint8)[:, None])[:, :4].astype(np.float32), (d // 4, 1, 1))


def _add_packed(store: IndexStore, x: Array, d: int) -> IndexStore:
    assert isinstance(store, CodedStore)
    if x.shape[1] == d:  # the centroids that an IVF index gives its quantizer, which are rounded to bits
        x = pack(x)
    list_ids = np.zeros(len(x), np.int32)
    for part in slices(len(x) if store.quantiser.lists > 1 else 0, max(1, CHUNK_BITS // d)):
        list_ids[part] = store.assign(unpack(x[part]))
    return store.add_codes(list_ids, np.ascontiguousarray(x))


class FlatBits(CodedIndex, IndexFlatCodes):
    __slots__ = ()

    def __init__(self, d: int) -> None:
        if positive(d, "d") % 8:
            raise FaissValueError(f"d counts bits, and must be a multiple of 8, not {d}")
        self._init_state(d, METRIC_L2)
        self.is_trained = True

    def _code_bytes(self) -> int:
        return self._d // 8

    def _training_state(self) -> tuple[object, ...] | None:
        return ()

    def _make_quantiser(self) -> Quantiser:
        return Quantiser("l2", np.zeros((1, self._d), np.float32), _codebooks(self._d))

    def _train_quantizers(self, x: Array) -> None:
        """There is nothing to learn."""

    def _extend(self, store: IndexStore, x: Array) -> IndexStore:
        return _add_packed(store, x, self._d)


class IVFBits(IndexIVFFlat):
    __slots__ = ()

    _QUANTIZER = FlatBits

    def _code_bytes(self) -> int:
        return self._d // 8

    def _make_quantiser(self) -> Quantiser:
        return self._quantiser_for(self._quantizer.reconstruct_n(), _codebooks(self._d), residual=False)

    def _extend(self, store: IndexStore, x: Array) -> IndexStore:
        return _add_packed(store, x, self._d)
