"""What the dense index and `ops` need from a backend, and the buffers that they hand it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.device import ArrayBackend
from sluicedb.core.ranking import FlatHits
from sluicedb.core.vectors import VectorSpec

ALIGN = 256  # a table's capacity is a multiple of this, so that kernels can read whole tiles of codes
PLACES = ("device", "host", "disk")  # where rows can be kept, nearest first
RUN_BYTES = 2**27  # rows that are off the device pass through it in runs of this size
PLANE = 64  # the PCA sketch's codes are kept in planes, each with this many bytes of every row
MAX_PLANES = 8  # so that a product of its codes stays below 2**23


@dataclass(frozen=True)
class Sketch:
    """A quantised copy of a table's rows, less their centre. `core.bounds` explains how it bounds a score.

    Attributes
    ----------
    codes : int8 array
        The quantised components, in a layout of the backend's choosing. It is None in the tier BYTES, where the stored
        rows serve as the codes.
    scale : float32 [capacity]
        The size of one level of each row's codes.
    error : float32 [capacity]
        At least the norm of what quantising each row missed.
    ratio : float
        No row's norm, less the centre, is more than this times its `error`.
    """

    codes: Array
    scale: Array
    error: Array
    ratio: float


class PcaScales(NamedTuple):
    """How rows are scaled for the PCA sketch. What is projected is a row's residual, with its bias appended."""

    scale: float  # the size of one level, for all rows
    bias_centre: float  # the last component is `(bias - bias_centre) * bias_weight`
    bias_weight: float
    norm_limit: float  # in levels. A longer row is an outlier
    rounding: float  # the most that projecting in float32 is off by, relative to the vector's norm


class PlaneLimits(NamedTuple):
    """How a plane of the PCA sketch codes a row's tail, and what a screen that ends there assumes. Units are levels."""

    tail_centre: float  # the tail that is coded as 0
    tail_step: float
    error: float  # the usual norm of what quantising misses of a row, up to this plane's end
    tail_share: float  # a query's tail counts as at least this much of the norm of the rest of it
    code_limit: float  # a row whose codes up to this plane's end have a greater norm is an outlier


@dataclass(frozen=True)
class PcaBasis:
    """The directions in which a table's rows vary most, as `dense.pca` learnt them.

    A plane holds 63 projected components and the *tail*: the norm of all that it and the planes before it leave out.

    Attributes
    ----------
    matrix : float32 [planes, dim + 1, PLANE]
        It lengthens no vector. The last column of each plane, where the tail goes, is zero.
    limits : float64 [planes, 5]
        For each plane, the fields of `PlaneLimits`.
    scales : PcaScales
    planes : dict
        How many planes each PCA tier reads.
    tail_shares : dict
        The share of a typical row's squared norm that each PCA tier leaves in the tail.
    """

    matrix: Array
    limits: Array
    scales: PcaScales
    planes: dict[Tier, int]
    tail_shares: dict[Tier, float]


@dataclass(frozen=True)
class PcaSketch:
    """A table's rows, projected on a basis and quantised to 8 bits with one scale.

    Attributes
    ----------
    basis : PcaBasis
    codes : int8 [planes, capacity, PLANE]
        Within a plane, the order of each 16 rows' bytes is of the backend's choosing.
    outliers : uint8 [capacity]
        Bit p is set if a row misses the limits of plane p. In the tier that ends there it has no bound, and is scored.
    """

    basis: PcaBasis
    codes: Array
    outliers: Array


@dataclass(frozen=True)
class Table:
    """A dense index's buffers, with one entry for each slot. Slots are filled in order and never rewritten."""

    spec: VectorSpec
    vectors: Array  # [capacity, dim], as stored
    norms: Array  # float32 [capacity]
    rows: Array  # int32 [capacity]: the row number that each slot holds
    deleted: Array  # int32 [capacity]: the slots that have been removed or replaced, in that order
    centre: Array  # float64 [dim]: subtracted from rows before they are sketched
    centre_norm: float = 0.0
    bias: Array = None  # float32 [capacity]: the part of a row's bound that needs no codes, for all `sketches`
    sketches: dict[Tier, Sketch] = field(default_factory=dict)
    pca: PcaSketch | None = None  # always on the device
    vectors_on: str = "device"
    codes_on: str = "device"
    fetch_depths: dict[int, int] = field(default_factory=dict, init=False)  # by k: offloaded rows fetched for a query
    cache: dict[object, Any] = field(default_factory=dict, init=False)  # what a backend has worked out from the above
    streams: set[int] = field(default_factory=set, init=False)  # those on which a GPU has read it

    def planes_of(self, tier: Tier) -> int:
        """How many planes of the PCA sketch a tier reads, which is 0 unless it is a PCA tier."""
        return self.pca.basis.planes.get(tier, 0) if self.pca else 0

    @property
    def sketch_buffers(self) -> list[Array]:
        """Every array that belongs to the sketches."""
        parts = [part for sketch in self.sketches.values() for part in (sketch.codes, sketch.scale, sketch.error)]
        flat = [self.bias, *(part for part in parts if part is not None)] if parts else []
        return flat + ([self.pca.codes, self.pca.outliers] if self.pca else [])


class FilterKind(IntEnum):
    """What a `QueryFilter` lets a query return."""

    NONE = 0  # there is no such filter
    UNLISTED = 1  # the rows that are not in its list
    OTHER_LABELS = 2  # those whose tags differ from its VALUE. Its BITS are all set
    OWN_LABEL = 3  # those whose tags equal its VALUE. Only a GPU takes this kind
    MASKS = 4  # those whose tags have one of its BITS. Its VALUE is 0


class SearchJob(NamedTuple):
    """The size of a search: the slots to scan, how many of them a filter allows, the queries, and the hits for each."""

    slots: int
    eligible: int
    batch: int
    k: int  # at most `eligible`
    threshold: float | None = None  # for a range search, the lowest similarity wanted; k is then 1
    filter_kind: FilterKind = FilterKind.NONE
    rejected: int = 0  # about how many of a query's best rows are in its list, which a GPU's screen does not read

    def rounded(self) -> "SearchJob":
        """The job with its sizes rounded up by at most a quarter, so that similar searches share one plan."""
        slots, eligible, batch, k = map(round_up, self[:4])
        return SearchJob(slots, eligible, batch, k, self.rounded_threshold, self.filter_kind, round_up(self.rejected))

    @property
    def depth(self) -> int:
        """The k of an unfiltered search that has about as many seeds and candidates."""
        return self.k + (self.rejected + 1) // 2

    @property
    def rounded_threshold(self) -> float | None:
        return None if self.threshold is None else float(f"{self.threshold:.2g}")


class QueryFilter(NamedTuple):
    """A filter for each query, which kernels apply to a row just before they would score it. It is on the device.

    A query rejects a row if the row's tag equals its VALUE in all the bits of its BITS, unless those are none. It also
    rejects the rows in `listed[START:STOP]`. Under OWN_LABEL, the first test is reversed. A screen's bounds hold under
    any filter, so a screen may apply this, but need not.
    """

    kind: FilterKind
    tests: Array  # int64 [batch, 4]: each query's VALUE, BITS, START and STOP
    tags: Array  # int64, by row number; not read if no query has BITS
    listed: Array  # int32 row numbers, in rising order for each query

    def of(self, queries: Any) -> "QueryFilter":
        """The filter of some of the queries, given as a slice or as their positions."""
        return self._replace(tests=self.tests[queries])


VALUE, BITS, START, STOP = range(4)


def round_up(count: int) -> int:
    """Round up to three significant bits."""
    spare = max(0, count.bit_length() - 3)
    return -(-count >> spare) << spare


class OffloadMode(IntEnum):
    """What a search has to fetch from outside the device's own memory."""

    NOTHING = 0
    VECTORS = 1
    CODES_TOO = 2


class Plan(NamedTuple):
    """How to run a search. It changes the speed, and never the answer."""

    tier: Tier
    candidates: int  # how many rows of each query are expected to pass the screen
    offload: OffloadMode = OffloadMode.NOTHING
    planes: int = 0  # how many of the PCA sketch's planes it reads, which is 0 in the other tiers
    limit: int = 0  # unless it is 0, a search may give up on a query that has more candidates than this
    sketched: tuple[tuple[Tier, int], ...] = (
        (Tier.INT8, 0),
        (Tier.INT4, 0),
    )  # the table's such tiers, and their planes


class Order(NamedTuple):
    """How to turn an item's bits, read as a signed integer, into a key of the same width that is higher for better.

    A negative float becomes minus its magnitude, and then every key is xored with `flip`. NaN gets the lowest key.
    """

    infinity: int  # a greater magnitude is NaN; for integers, the highest key
    flip: int


class RangeResult(NamedTuple):
    """What one run of a range search found."""

    hits: FlatHits  # in no order, on the device, with the queries' positions as int32
    total: int  # how many hits there are. If that is more than the capacity, the rest are missing
    candidates: float  # the mean number for a query


RepeatableSearch = Callable[[Array | None, Array, Array, Array, Array], None]


class Backend(ArrayBackend, Protocol):
    """The kernels of dense search and of `ops`, on one device. `CpuBackend` and `GpuBackend` implement it."""

    name: str
    hardware: str
    scratch_bytes: int  # the most that a search may take

    @property
    def tried(self) -> bool:
        """Whether the tests have run on this family of processor, with this compiler. See `backends.gate`."""

    @property
    def toolchain(self) -> str:
        """All that decides the kernels' machine code, apart from their source."""

    def __hash__(self) -> int: ...

    def keep(self, shape: tuple[int, ...], dtype: str, place: str, spare: int = 0) -> Array:
        """Allocate as `empty` does, in one of PLACES. Off the device, only slices can be assigned to."""

    def borrow(self, mapped: Array) -> Array:
        """Wrap a mapped NumPy array, without a copy, as the kind of array that `keep` gives on "disk"."""

    def code_shape(self, capacity: int, dim: int, tier: Tier) -> tuple[int, ...]:
        """The shape of a sketch's int8 array of codes."""

    def sketch(self, table: Table, tier: Tier, start: int, stop: int) -> None:
        """Fill in a range of slots of one sketch, and of `table.bias`."""

    def project(self, table: Table, start: int, stop: int) -> None:
        """Fill in a range of slots of the PCA sketch."""

    def cost(self, spec: VectorSpec, job: SearchJob, plan: Plan) -> float:
        """An estimate of a search's time in nanoseconds."""

    def search(
        self,
        table: Table,
        allowed: Array | None,
        queries: Array,
        job: SearchJob,
        plan: Plan,
        shape: tuple[int, ...],
        watch: bool,
        each: QueryFilter | None = None,
    ) -> tuple[Array, Array, float | None]:
        """Find each query's best `job.k` slots, and return their scores and row numbers. Raises BadQuery.

        `allowed` has a boolean for each slot, or is None for all. The two arrays have `shape`, and entries past k are
        left unset. NumPy queries may get NumPy results on any device. The third value is the mean number of candidates
        for a query, which may be None unless `watch` is set or a query was given up, as `plan.limit` allows. Such a
        query gets -1 as its first id, and counts as having at least that many candidates.

        `each` must be of `job.filter_kind`. A query to which it leaves fewer than k rows is padded.
        """

    def rerank(self, table: Table, queries: Array, slots: Array, k: int) -> tuple[Array, Array]:
        """Score good queries against their own `slots`, int64 [batch, >= k], and return the best k, padded.

        A query's slots are distinct, but for -1, which is ignored.
        """

    def collect(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, capacity: int
    ) -> RangeResult:
        """Find up to `capacity` hits whose similarity reaches `job.threshold`. Raises BadQuery."""

    def repeatable(self, table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
        """Prepare a search that has its own scratch and never waits for the device.

        The function that it returns takes the mask and the queries, and fills in padded scores, ids, and a status
        for each query, which is 1 for a bad one.
        """

    def scores(self, table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
        """Score each allowed slot with float32 sums, into the column of its row. Raises BadQuery."""

    def free_bytes(self) -> int:
        """How much more could be allocated."""

    def upper_bounds(self, table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
        """The screen's [queries, slots] bounds, with each query's unit and offset."""

    def topk(self, x: Array, k: int, order: Order) -> tuple[Array, Array]:
        """See `ops.topk`. Here k is at most the length of a row."""

    def argmax(self, x: Array, order: Order) -> Array:
        """The first index of each row's highest key. Rows are not empty."""

    def column_dot(self, a: Array, b: Array, dtype: str) -> Array:
        """See `ops.column_dot`. Both hold floats."""
