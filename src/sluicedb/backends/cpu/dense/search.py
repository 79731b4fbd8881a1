"""The CPU's dense searches, as `protocols.backend.Backend` describes them.

Each one picks a route, splits the queries into passes that fit a core's cache, and turns the kernels' keys into hits.
"""

import math
from collections.abc import Iterator

import numpy as np

from sluicedb.backends.cpu.dense import amx
from sluicedb.backends.cpu.dense.bit_counts import QUERY_PARTS
from sluicedb.backends.cpu.dense.costs import MIN_PASS_SIZE, THREAD_SCRATCH_BYTES, Route, pass_size, route
from sluicedb.backends.cpu.dense.exact_score import squared_norms
from sluicedb.backends.cpu.dense.packing import gather_allowed
from sluicedb.backends.cpu.dense.pca_quantise import basis_view, new_projection_scratch, project_queries, projection_ns
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, QUERY_GROUP, TILE_ROWS
from sluicedb.backends.cpu.dense.quantise import prepare_for_scan
from sluicedb.backends.cpu.dense.scan import APART, ScanOutput, Schedule, scan
from sluicedb.backends.cpu.dense.two_pass import MAX_SORTED_K, TwoPassScratch, two_pass_search
from sluicedb.backends.cpu.dense.views import (
    MAX_PASS_SIZE,
    QUERY_TERMS,
    Positions,
    PreparedQueries,
    bits_of,
    sketch_views,
    table_view,
)
from sluicedb.backends.cpu.runtime import scratch
from sluicedb.backends.cpu.selection.heap import UNFILLED, unpack_keys
from sluicedb.backends.protocols.backend import (
    PLANE,
    Plan,
    QueryFilter,
    RangeResult,
    RepeatableSearch,
    SearchJob,
    Table,
)
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier, acceptable
from sluicedb.core.checks import DISTANCES
from sluicedb.core.memory import require, require_hits
from sluicedb.core.ranking import FlatHits
from sluicedb.core.results import worst_score
from sluicedb.core.sizes import cdiv, power_of_two, slices
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, INT64, as_float32, empty_aligned, padded_dim
from sluicedb.host.codegen import LOOP_LANES
from sluicedb.host.jit import Fields

QUEUE_SIZES = (2**16, 2**20)  # the least and the most candidates that may wait in one thread's queue
MAX_PASS_COMPONENTS = 2**22  # of queries, which a pass keeps in float64
MAX_SPAN = 2048  # positions that a thread claims at a time
MAX_SPAN_BYTES = 2**17  # or, of short rows of bits, as many as have this size
# Threads that work on the same query take its heap and threshold from each other's caches at every new hit. So they
# split a batch into parts. A part has enough queries to hide the time of reading the rows again, which takes fewer if
# the rows stay in a cache.
CACHED_BYTES = 2**25
PART_SIZE, CACHED_PART_SIZE = 128, 16
NO_QUERIES = np.empty((0, 0)), np.empty((0, 0), FLOAT32), np.empty(0, QUERY_TERMS), np.empty(0, FLOAT32)
NO_TILE = np.empty((0, 0, 0, 64), np.int8)


class Screen:
    """The kernels' arguments that depend only on a table, a tier and whether slots are gathered."""

    def __init__(self, table: Table, tier: Tier, gather: bool) -> None:
        parameters, sketch = sketch_views(table, tier)
        self.table, self.parameters, self.sketch = tuple(table_view(table, tier)), tuple(parameters), tuple(sketch)
        self.dim, self.bits, self.l2 = table.spec.dim, bits_of(tier), table.spec.metric in DISTANCES
        planes, _, words, _ = sketch.codes.shape
        of_bytes = tier in (Tier.BYTES, Tier.BITS)
        packed = (planes, words) if gather or of_bytes else (0, 0)
        self.tile = (1, self.dim) if tier == Tier.FLOAT else packed  # the planes and words of a packed tile, if any
        self.planes = table.planes_of(tier)
        self.basis = tuple(basis_view(table.pca.basis, self.planes)) if table.pca and self.planes else ()
        sketched = self.planes * PLANE or self.dim * self.bits // 8
        self.row_bytes = self.dim if of_bytes else sketched  # that the screen reads
        self.byte_words = words if self.planes or tier in (Tier.INT8, Tier.BYTES) else 0  # of 8-bit codes, if any


def screen_of(table: Table, tier: Tier, gather: bool = False) -> Screen:
    """A table's `Screen`, which it keeps for its next search."""
    key = tier, gather
    screen: Screen = table.cache.get(key) or table.cache.setdefault(key, Screen(table, tier, gather))
    return screen


def search(
    table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, shape: tuple[int, ...],
    watch: bool, each: QueryFilter | None = None,
) -> tuple[Array, Array, float | None]:  # fmt: skip
    """Each query's best k scores and ids, in arrays of `shape`, and with `watch` the mean number of candidates."""
    batch, width, chosen = job.batch, shape[-1], route(table.spec, job, plan)
    require_hits(batch * width)
    screen, positions = _screen_and_positions(table, plan.tier, allowed, job, chosen.gather)
    scores, ids = np.empty((batch, width), FLOAT32), np.empty((batch, width), INT64)
    if batch <= MIN_PASS_SIZE:
        rescored = _run_pass(screen, positions, job, plan, chosen, queries, scores, ids, each)
    else:
        workers = chosen.workers if chosen.two_pass_batch else threads.worth_using(chosen.nanoseconds)
        most = min(MAX_PASS_SIZE, pass_size(table.spec, plan.tier) * workers, MAX_PASS_COMPONENTS // table.spec.dim)
        rescored = sum(
            _run_pass(screen, positions, job, plan, chosen, queries[p], scores[p], ids[p], each and each.of(p))
            for p in split_batch(batch, most)
        )
    candidates = rescored / batch if watch or 0 < plan.limit <= rescored else None
    return (scores, ids, candidates) if len(shape) == 2 else (scores[0], ids[0], candidates)


def collect(
    table: Table, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan, capacity: int
) -> RangeResult:
    """A range search: up to `capacity` hits that reach `job.threshold`, and the mean number of candidates."""
    assert job.threshold is not None
    require(20 * capacity, "the hits", "tighten the threshold")
    chosen = route(table.spec, job, plan)
    screen, positions = _screen_and_positions(table, plan.tier, allowed, job, chosen.gather)
    hits, total, rescored = np.empty((2, capacity), INT64), np.zeros(1, INT64), 0
    for part in split_batch(job.batch, pass_size(table.spec, plan.tier)):
        before, nanoseconds = total[0], chosen.nanoseconds * (part.stop - part.start) / job.batch
        prepared = prepare(screen, queries[part], job.threshold)
        rescored += _run_scan(screen, positions, prepared, ScanOutput(0, hits, total), nanoseconds, 0)
        hits[1, before : total[0]] += part.start  # a pass numbers its queries from 0
    count = min(int(total[0]), capacity)
    ids, scores = hits[0, :count].copy(), np.empty(count, FLOAT32)
    unpack_keys(ids[None], count, screen.l2, scores[None], ids[None])
    return RangeResult(FlatHits(hits[1, :count].astype(np.int32), scores, ids), int(total[0]), rescored / job.batch)


def repeatable(table: Table, job: SearchJob, plan: Plan) -> RepeatableSearch:
    """A search that writes into the caller's arrays, pads short results, and flags a bad query in place of raising."""

    def run(allowed: Array | None, queries: Array, scores: Array, ids: Array, verdicts: Array) -> None:
        given = as_float32(queries)
        good = acceptable(squared_norms(given), table.spec.metric == "cosine")
        eligible = job.slots if allowed is None else int(np.count_nonzero(allowed))
        batch, k = int(good.sum()), min(job.k, eligible)
        scores[:], ids[:], verdicts[:] = worst_score(table.spec.metric), -1, ~good
        if k and batch:
            good_job = SearchJob(job.slots, eligible, batch, k)
            scores[good, :k], ids[good, :k], _ = search(table, allowed, given[good], good_job, plan, (batch, k), False)

    return run


def upper_bounds(table: Table, slots: int, queries: Array, tier: Tier) -> tuple[Array, Array, Array]:
    """The screen's bounds, [queries, slots], with each query's unit and offset. They are for checking the screen."""
    screen, bounds = Screen(table, tier, False), np.full((len(queries), slots), np.nan, np.float32)
    prepared, output = prepare(screen, queries), ScanOutput(1, np.empty((0, 0), INT64), np.empty(0, INT64), bounds)
    _run_scan(screen, Positions(slots), prepared, output, 0, 0)
    return bounds, prepared.terms["unit"][: len(queries)], prepared.terms["offset"][: len(queries)]


def _screen_and_positions(
    table: Table, tier: Tier, allowed: Array | None, job: SearchJob, gather: bool
) -> tuple[Screen, Positions]:
    """The screen, and the slots to screen: all, or only those allowed."""
    screen = screen_of(table, tier, gather)
    if allowed is None:
        return screen, Positions(job.slots)
    if not gather:
        return screen, Positions(job.slots, allowed)
    gathered = np.empty(job.eligible, np.int32)
    return screen, Positions(gather_allowed(allowed, job.slots, gathered), gathered=gathered)


def split_batch(batch: int, largest: int) -> Iterator[slice]:
    """Split a batch into passes of nearly equal size."""
    return slices(batch, _part_size(batch, cdiv(batch, largest)))


def _part_size(batch: int, parts: int) -> int:
    """The queries in each of so many parts of a batch, in whole blocks or groups where there are enough of them."""
    size = cdiv(batch, parts)
    unit = QUERY_BLOCK if size > 2 * QUERY_BLOCK else QUERY_GROUP if size > QUERY_GROUP else 1
    return min(batch, cdiv(size, unit) * unit)


def _run_pass(
    screen: Screen, positions: Positions, job: SearchJob, plan: Plan, chosen: Route, queries: Array, scores: Array,
    ids: Array, each: QueryFilter | None,
) -> int:  # fmt: skip
    """Fill in the hits of one pass, and return its number of candidates. Until then, `ids` holds the hits' keys."""
    k, nanoseconds = job.k, chosen.nanoseconds * len(ids) / job.batch
    if chosen.two_pass_batch:
        length = (positions.length + 1023) & -1024  # rounded up, so that a growing table can reuse its scratch
        together = min(chosen.two_pass_batch, _part_size(len(ids), chosen.workers) if chosen.workers > 1 else len(ids))
        projected = tuple(prepare(screen, queries)) if screen.planes else NO_QUERIES
        views = screen.parameters, screen.table, screen.sketch, tuple(positions), projected
        given = as_float32(queries), *views, k, scores, ids
        with scratch.borrow(_new_two_pass_buffers, screen.dim, screen.bits, screen.tile, together, length) as own:
            rescored = threads.run_parallel(two_pass_search, given, nanoseconds, chosen.workers, own)
        if rescored < 0:
            raise BadQuery
        if k > MAX_SORTED_K:
            unpack_sorted(k, screen.l2, scores, ids)
        return rescored
    ids[:, :k], queued = UNFILLED, np.zeros(len(ids), INT64)
    output = ScanOutput(k, ids, np.zeros(len(ids) * APART, INT64), limit=plan.limit, queued=queued)
    if each:
        output = output._replace(tests=each.tests, tags=each.tags, listed=each.listed)
    rescored = _run_scan(screen, positions, prepare(screen, queries), output, nanoseconds, plan.candidates)
    unpack_sorted(k, screen.l2, scores, ids)
    if plan.limit and queued.max() > plan.limit:
        ids[given_up := queued > plan.limit, 0] = -1
        rescored += plan.limit * int(given_up.sum())
    return rescored


def unpack_sorted(k: int, l2: bool, scores: Array, ids: Array) -> None:
    """Turn the first k keys in each row of `ids` into hits, in order."""
    ids[:, :k].sort()
    unpack_keys(ids, k, l2, scores, ids)


def prepare(screen: Screen, queries: Array, min_similarity: float = -math.inf) -> PreparedQueries:
    """Quantise the queries of a scan. Raises BadQuery."""
    prepared, given = new_queries(screen.dim, screen.bits, len(queries), screen.planes), as_float32(queries)
    if screen.planes:
        arguments = given, screen.parameters, screen.basis, min_similarity, tuple(prepared)
        with scratch.borrow(new_projection_scratch, screen.dim, screen.planes) as own:
            nanoseconds = projection_ns(len(given), screen.dim, screen.planes)
            good = not threads.run_parallel(project_queries, arguments, nanoseconds, own=own)
    else:
        good = prepare_for_scan(given, screen.parameters, min_similarity, tuple(prepared))
    if not good:
        raise BadQuery
    return prepared


def _run_scan(
    screen: Screen, positions: Positions, queries: PreparedQueries, output: ScanOutput, nanoseconds: float,
    candidates: int,
) -> int:  # fmt: skip
    """Run `scan` on as many threads as its estimated time pays for, and return how many rows were rescored.

    A queue that fills is drained at thresholds that are still low, so it is sized for each query's `candidates`.
    """
    batch, count = len(queries.values) - 1, threads.worth_using(nanoseconds)
    least = CACHED_PART_SIZE if positions.length * screen.row_bytes <= CACHED_BYTES else PART_SIZE
    part = _part_size(batch, min(count, cdiv(batch, least)) if output.k else 1)
    parts = cdiv(batch, part)
    longest = max(MAX_SPAN, MAX_SPAN_BYTES // screen.row_bytes if screen.bits == Tier.BITS else 0)
    span = max(1, min(longest, positions.length * parts // (8 * threads.CORES)) // TILE_ROWS) * TILE_ROWS
    spans = cdiv(positions.length, span)
    stride = int(spans * 0.618) + 1  # the golden ratio spreads the first spans most evenly
    while math.gcd(stride, spans) != 1:
        stride += 1
    pairs = positions.length * batch | 1023  # rounded up, so that a growing table reuses its queue
    wanted = min(3 * batch * candidates, THREAD_SCRATCH_BYTES // 32) // count if screen.planes else 0
    capacity = min(max(QUEUE_SIZES[0], power_of_two(wanted)), QUEUE_SIZES[1], pairs) + 2 * QUERY_BLOCK * TILE_ROWS
    with_amx = screen.byte_words > 0 and amx.suits(screen.byte_words, part)
    schedule = Schedule(span, stride, part, with_amx, np.zeros((parts + 1, APART), INT64))
    given = tuple(schedule), screen.table, screen.sketch, tuple(positions), tuple(queries), tuple(output)
    max_threads = min(spans * parts, THREAD_SCRATCH_BYTES // (12 * capacity + 4 * TILE_ROWS * math.prod(screen.tile)))
    with scratch.borrow(new_scan_buffers, screen.tile, capacity) as own:
        return threads.run_parallel(scan, given, nanoseconds, max_threads, own)


def new_queries(dim: int, bits: int, batch: int, planes: int = 0) -> PreparedQueries:
    """The codes are padded so that a whole group of queries, or with AMX a block, can be read from any query on."""
    width, padding = padded_dim(dim), QUERY_BLOCK if batch >= amx.MIN_BATCH else QUERY_GROUP
    words = width // 4 * QUERY_PARTS if bits == Tier.BITS else width // 4 if bits in (4, 8, Tier.BYTES) else dim
    shape = batch + padding - 1, planes * PLANE // 4 or words
    codes = empty_aligned(shape, FLOAT32) if batch >= amx.MIN_BATCH else np.empty(shape, FLOAT32)
    codes.fill(0)
    return PreparedQueries(np.empty((batch + 1, width)), codes, np.empty(batch, QUERY_TERMS), np.empty(batch, FLOAT32))


def new_tile_codes(planes: int, words: int) -> Array:
    return empty_aligned((planes, TILE_ROWS // 16, words, 64), NO_TILE.dtype) if words else NO_TILE


def new_scan_buffers(tile: tuple[int, int], capacity: int) -> Fields:
    return new_tile_codes(*tile), np.empty((capacity, 3), np.int32)


def _new_two_pass_buffers(dim: int, bits: int, tile: tuple[int, int], batch: int, length: int) -> tuple[Fields, Fields]:
    """The fields of a `PreparedQueries` and of a `TwoPassScratch`, for `batch` queries at a time."""
    capacity = length + LOOP_LANES
    bound_keys, lists = np.empty((batch, capacity), np.int32), np.empty((2, capacity), np.int32)
    own = TwoPassScratch(new_tile_codes(*tile), bound_keys, lists, np.empty(capacity, INT64))
    return tuple(new_queries(dim, bits, batch)), tuple(own)
