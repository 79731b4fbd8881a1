"""Scalar quantisation: the quantizer itself, and the index that scans the codes of all its vectors."""

import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.types import AnyArray, ArrayOrTensor, VectorsLike
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.dense.index import Index
from sluicedb.faiss.base.hooks import Codes
from sluicedb.faiss.base.stored import IndexFlatCodes
from sluicedb.faiss.base.training import CodedIndex
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.arguments import METRIC_L2, METRIC_NAMES
from sluicedb.faiss.common.errors import FaissError, FaissValueError
from sluicedb.faiss.common.swig import StdVector
from sluicedb.faiss.storage.scalar_codec import TYPES, ScalarCodec
from sluicedb.faiss.storage.scaled_store import ScaledStore
from sluicedb.faiss.storage.stores import PLACEMENT, CodedStore, FlatStore
from sluicedb.faiss.storage.version import FaissVersion, IndexStore
from sluicedb.ivfpq.quantiser import Quantiser


class ScalarQuantizer:
    """Codes each component of a vector by itself.

    Parameters
    ----------
    d : int
        The number of components of a vector.
    qtype : int
        One of this class's `QT_` constants. The 16-bit and `direct` types need no training.

    Attributes
    ----------
    rangestat : {RS_minmax, RS_meanstd, RS_quantiles}
        How training finds a range.
    rangestat_arg : float
        The share by which to widen it on each side, the number of deviations, or the share to leave out on each side.

    Raises
    ------
    NotImplementedError
        For any other of Faiss's types.
    """

    __slots__ = ("_codec", "rangestat", "rangestat_arg")

    QT_8bit, QT_4bit, QT_8bit_uniform, QT_4bit_uniform, QT_fp16, QT_8bit_direct = range(6)
    QT_6bit, QT_bf16, QT_8bit_direct_signed = range(6, 9)
    RS_minmax, RS_meanstd, RS_quantiles, RS_optim = range(4)

    def __init__(self, d: int, qtype: int) -> None:
        if not 0 <= arguments.integer(qtype, "qtype") < len(TYPES):
            raise unsupported.error(f"the scalar quantizer type {qtype}", "qtype")
        self._codec = ScalarCodec(checks.dimension(d), TYPES[qtype])  # replaced, and never changed in place
        self.rangestat, self.rangestat_arg = self.RS_minmax, 0.0

    d = property(lambda self: self._codec.d, doc="The number of components of a vector.")
    qtype = property(lambda self: TYPES.index(self._codec.kind), doc="One of the `QT_` constants.")
    bits = property(lambda self: self._codec.kind.bits, doc="The bits of each component's code.")
    code_size = property(lambda self: self._codec.code_size, doc="The size in bytes of one vector's code.")

    @property
    def trained(self) -> StdVector:
        """The bottom of each range, and then each one's width. It is empty before training."""
        return StdVector(lambda: np.frombuffer(self._codec.trained, np.float32), self._set_ranges)

    def train(self, x: VectorsLike) -> None:
        """Learn the ranges.

        Parameters
        ----------
        x : array of shape (n, d)

        Raises
        ------
        RuntimeError
            If there are no rows.
        ValueError
            If `x` has another shape, or a row has NaN, infinity or a norm above 1e18.
        """
        rows, ranges = arguments.check_on_host(arguments.matrix(x, self.d), "x")[0], self._codec.kind.ranges
        if ranges:
            if not len(rows):
                raise FaissError("training a scalar quantizer needs at least one row")
            bottom, top = self._find_ranges(rows if ranges == "each" else rows.reshape(-1, 1))
            self._set_ranges(np.concatenate([bottom, top - bottom], dtype=np.float32))

    def compute_codes(self, x: VectorsLike) -> ArrayOrTensor:
        """Encode vectors.

        Parameters
        ----------
        x : array of shape (n, d)

        Returns
        -------
        array of uint8, of shape (n, code_size)

        Raises
        ------
        RuntimeError
            If the quantizer is not trained.
        ValueError
            If `x` has another shape, or a row is not finite or is beyond what a type without ranges holds.
        """
        rows = arguments.check_rows(choose("cpu")[0], arguments.matrix(x, self.d))
        return like(self._require_codec().encode(rows), x)

    def decode(self, codes: AnyArray) -> ArrayOrTensor:
        """Turn codes into the vectors that they stand for.

        Parameters
        ----------
        codes : array of uint8, of shape (n, code_size)

        Returns
        -------
        array of float32, of shape (n, d)

        Raises
        ------
        RuntimeError
            If the quantizer is not trained.
        """
        packed = arguments.codes(codes, self.code_size)
        memory.require(4 * len(packed) * self.d, f"{len(packed):,} vectors", "decode fewer at a time")
        return like(self._require_codec().decode(packed), codes)

    def _find_ranges(self, rows: NDArray[np.float32]) -> tuple[Array, Array]:
        amount = np.float32(self.rangestat_arg)
        if self.rangestat == self.RS_minmax:
            bottom, top = rows.min(0), rows.max(0)
            return bottom - (top - bottom) * amount, top + (top - bottom) * amount
        if self.rangestat == self.RS_meanstd:
            mean, deviation = rows.mean(0, np.float64), rows.std(0, np.float64)
            spread = np.where(deviation > 0, deviation, 1) * amount
            return mean - spread, mean + spread
        if self.rangestat == self.RS_quantiles:
            skipped = min(max(0, arguments.truncate(float(amount * len(rows)), "rangestat_arg")), (len(rows) - 1) // 2)
            ordered = np.partition(rows, [skipped, -1 - skipped], axis=0)
            return ordered[skipped], ordered[-1 - skipped]
        raise unsupported.error(f"rangestat {self.rangestat}", "rangestat")

    def _set_ranges(self, values: NDArray[np.float32]) -> None:
        kind = self._codec.kind
        if len(values) != (wanted := {"each": 2 * self.d, "one": 2, None: 0}[kind.ranges]):
            raise FaissValueError(f"the ranges of {kind.name} have {wanted} numbers, not {len(values)}")
        self._codec = ScalarCodec(self.d, kind, arguments.finite(values, "the ranges").tobytes())

    def _training_state(self) -> tuple[object, ...] | None:
        return (self._codec,) if self._codec.trained or not self._codec.kind.ranges else None

    def _require_codec(self) -> ScalarCodec:
        if not self._training_state():
            raise FaissError("this ScalarQuantizer is not trained; call train(x) first")
        return self._codec


class IndexScalarQuantizer(CodedIndex, IndexFlatCodes):
    """An index that stores a few bits for each component, and finds the exact nearest of the decoded vectors.

    Parameters
    ----------
    d, qtype : int
        As for `ScalarQuantizer`, which also lists the errors.
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}
    """

    __slots__ = ("_sq",)

    def __init__(self, d: int, qtype: int, metric: int = METRIC_L2) -> None:
        self._init_state(d, metric)
        self._sq = ScalarQuantizer(d, qtype)
        self.is_trained = bool(self._training_state())

    @property
    def sq(self) -> ScalarQuantizer:
        """The ranges. The index follows changes to them only while it is empty."""
        return self._sq

    def _code_bytes(self) -> int:
        return int(self._sq.code_size)

    def _training_state(self) -> tuple[object, ...] | None:
        return self._sq._training_state()

    def _make_quantiser(self) -> Quantiser:
        return _quantiser(self._sq._codec, self.metric_type)

    def _empty_store(self, state: tuple[object, ...]) -> IndexStore:
        return self._store_for(self._sq._codec, self.metric_type, state)

    def _store_for(self, codec: ScalarCodec, metric: int, state: tuple[object, ...]) -> IndexStore:
        """A dense index where one can score the codes, and otherwise a single list of product codes."""
        if not codec.kind.ranges:
            return FlatStore.empty(self._d, METRIC_NAMES[metric], codec.kind.flat_dtype, self.device)
        if codec.kind.bits != 8 or metric == METRIC_L2:
            return CodedStore.empty(self._backend, _quantiser(codec, metric), state, codec)
        ends = codec.decode(np.repeat(np.array([[0], [255]], np.uint8), self._d, axis=1))
        arguments.check_on_host(ends, "the ends of the ranges")
        return ScaledStore(Index(self._d, "dot", "int8", self.device, vectors_on=PLACEMENT), state, codec)

    def _codec_in_use(self) -> ScalarCodec:
        """The store's own, if it has one: the caller may have trained `sq` again since."""
        return getattr(self._require_store(self._version), "codec", self._sq._codec)

    def _set_metric(self, metric: int) -> None:
        """With 8 bits and ranges, the codes move to the other kind of store."""
        with self._writing() as version:
            old, table, mapped = version[1:]
            if metric == version.metric:
                return
            if not isinstance(old, CodedStore | ScaledStore) or self._sq.bits != 8:
                self._publish(version.rebuild(self.device, metric=metric))
                return
            codec, rows = self._codec_in_use(), table.live_rows()
            store = self._store_for(codec, metric, old.trained_from)
            for part in chunks(len(rows), VectorSpec(self._d, "dot", "int8")):
                store = _add_codes(store, codec, old.codes(rows[part]))
            self._publish(FaissVersion(metric, store, table.compact(), mapped and mapped.compact()))

    def _extend(self, store: IndexStore, x: Array) -> IndexStore:
        return store.add(x) if self._sq.bits == 16 else _add_codes(store, self._codec_in_use(), self._codes_of(x))

    def _train(self, x: Array) -> None:
        if self._sq._codec.kind.ranges or not self.is_trained:
            super()._train(x)

    def _train_quantizers(self, x: Array) -> None:
        self._sq.train(x)

    def _check_mergeable(self, other: object) -> None:
        store = self._require_store(self._version)
        alike = other if isinstance(other, IndexScalarQuantizer) and type(other._version.store) is type(store) else None
        if not (isinstance(store, FlatStore) and alike and alike._codec_in_use() == self._codec_in_use()):
            super()._check_mergeable(other)

    def _encode(self, x: Array) -> Codes:
        self._follow_quantizers()
        return self._codes_of(x)

    def _codes_of(self, x: Array) -> Codes:
        return self._codec_in_use().encode(arguments.check_rows(choose("cpu")[0], to_numpy(x)))

    def _decode(self, codes: Codes) -> Array:
        self._follow_quantizers()
        return self._codec_in_use().decode(codes)

    def _copy(self, device: str | None, dtype: str | None = None, mapped: bool = False) -> Self:
        return super()._copy(device, None, mapped)

    def _copy_quantizers(self) -> None:
        self._sq = copy.copy(self._sq)


def _quantiser(codec: ScalarCodec, metric: int) -> Quantiser:
    return Quantiser(METRIC_NAMES[metric], np.zeros((1, codec.d), np.float32), codec.codebooks())


def _add_codes(store: IndexStore, codec: ScalarCodec, codes: Codes) -> IndexStore:
    if isinstance(store, CodedStore):
        return store.add_codes(np.zeros(len(codes), np.int32), codes)
    return store.add(codec.as_vectors(codes))
