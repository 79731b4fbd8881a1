"""What the indexes need from a backend, and the buffers that they hand it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.device import ArrayBackend
from sluicedb.core.vectors import VectorSpec

ALIGN = 256  # a table's capacity is a multiple of this, so that kernels can read whole tiles of codes
PLACES = ("device", "host", "disk")  # where rows can be kept, nearest first
RUN_BYTES = 2**27  # rows that are off the device pass through it in runs of this size


@dataclass(frozen=True)
class Sketch:
    """Quantised residuals. The names are those of `sluicedb.core.bounds`; the layout of `codes` is the backend's."""

    codes: Array
    scale: Array
    error: Array
    ratio: float


@dataclass(frozen=True)
class Table:
    """An index's buffers, one entry for each slot. Slots are filled in order and never rewritten."""

    spec: VectorSpec
    vectors: Array
    norms: Array  # float32
    rows: Array  # int32, the row number that each slot holds
    deleted: Array  # int32, the slots that have been removed or replaced, in that order
    centre: Array  # float64 [dim]
    centre_norm: float = 0.0
    bias: Array = None  # float32, shared by the sketches
    sketches: dict[Tier, Sketch] = field(default_factory=dict)
    vectors_on: str = "device"
    codes_on: str = "device"
    depths: dict[int, int] = field(default_factory=dict, init=False)  # by k, how many rows a GPU fetches for a query
    cache: dict[object, Any] = field(default_factory=dict, init=False)  # what a backend has worked out from the above
    streams: set[int] = field(default_factory=set, init=False)  # those on which a GPU has read it

    @property
    def sketch_buffers(self) -> list[Array]:
        parts = [part for sketch in self.sketches.values() for part in (sketch.codes, sketch.scale, sketch.error)]
        return [self.bias, *parts] if parts else []


class SearchJob(NamedTuple):
    """The size of a search."""

    slots: int
    eligible: int
    batch: int
    k: int  # at most `eligible`
    threshold: float | None = None  # for a range search, the lowest similarity wanted; k is then 1

    def rounded(self) -> "SearchJob":
        """A job at most a quarter larger each way. Plans are made for these, so that similar searches share one."""
        slots, eligible, batch, k = map(round_up, self[:4])
        return SearchJob(slots, eligible, batch, k, self.rounded_threshold)

    @property
    def rounded_threshold(self) -> float | None:
        return None if self.threshold is None else float(f"{self.threshold:.2g}")


def round_up(count: int) -> int:
    """To three significant bits."""
    spare = max(0, count.bit_length() - 3)
    return -(-count >> spare) << spare


class OffloadMode(IntEnum):
    """What a search has to fetch from outside the device's own memory."""

    NOTHING = 0
    VECTORS = 1
    CODES_TOO = 2


class Plan(NamedTuple):
    tier: Tier
    candidates: int  # how many rows of each query are expected to pass the screen
    offload: OffloadMode = OffloadMode.NOTHING


class Order(NamedTuple):
    """How to turn an item's bits, read as a signed integer, into a key of the same width that is higher for better.

    A negative float becomes minus its magnitude, and then every key is xored with `flip`. NaN gets the lowest key.
    """

    infinity: int  # a greater magnitude is NaN; for integers, the highest key
    flip: int


class RangeHits(NamedTuple):
    """The hits of a range search, in no order. If `total` is more than their number, the rest did not fit."""

    queries: Array  # int32 positions in the batch
    scores: Array
    ids: Array
    total: int


RepeatableSearch = Callable[[Array | None, Array, Array, Array, Array], None]  # allowed, queries, scores, ids, verdicts


class Backend(ArrayBackend, Protocol):
    """Arrays and kernels on one device. Its arrays share NumPy's indexing and operators."""

    name: str
    hardware: str
    scratch_bytes: int  # the most that a search may take

    @property
    def tried(self) -> bool:
        """False on a family of processor, or with a compiler, that the tests have not run on. See `trust.require`."""

    @property
    def toolchain(self) -> str:
        """All that decides the kernels' machine code, apart from their source."""

    def __hash__(self) -> int: ...

    def keep(self, shape: tuple[int, ...], dtype: str, place: str, spare: int = 0) -> Array:
        """As `empty`, in one of PLACES. Off the device, indexing may give a copy, and only slices can be assigned."""

    def borrow(self, mapped: Array) -> Array:
        """A NumPy array, left where it is, as `keep` would give one on "disk"."""

    def code_shape(self, capacity: int, dim: int, tier: Tier) -> tuple[int, ...]:
        """The shape of a sketch's int8 array of codes."""

    def sketch(self, table: Table, tier: Tier, start: int, stop: int) -> None:
        """Fill in a range of slots of one sketch, and of `table.bias`."""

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
    ) -> tuple[Array, Array, float | None]:
        """Scores and ids of `shape`, with the first k of each query filled in, and the mean number of candidates.

        `allowed` has a boolean for each slot. Survivors may be None unless `watch` is set. NumPy queries may get NumPy
        results on any device. Raises BadQuery.
        """

    def collect(
        self, table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, room: int
    ) -> tuple[RangeHits, float]:
        """Up to `room` hits whose similarity reaches `job.threshold`, and the mean number of candidates. Raises BadQuery."""

    def repeatable(self, table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
        """A search with its own scratch that never waits for the device. It pads, and a bad query's verdict is 1."""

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
