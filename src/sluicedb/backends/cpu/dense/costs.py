"""Estimate a search's time, and choose its route: a scan or a two-pass search, over all slots or gathered ones.

The planner compares these estimates to pick a tier. They only affect speed, since every route gives the same hits.
Times are in nanoseconds on one core, and the bare numbers in the formulas are rough costs in that unit.
"""

import functools
import math
from typing import NamedTuple

from sluicedb.backends.cpu.dense import amx, bit_counts
from sluicedb.backends.cpu.dense.pca_quantise import projection_ns
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, QUERY_GROUP, TILE_ROWS
from sluicedb.backends.cpu.dense.stored_bytes import FEW_QUERIES
from sluicedb.backends.cpu.runtime import isa, scratch
from sluicedb.backends.protocols.backend import PLANE, Plan, SearchJob
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec
from sluicedb.host import threads

SCRATCH_BYTES = 200 * 10**6  # the most that a search may take
THREAD_SCRATCH_BYTES = SCRATCH_BYTES - 2**26  # the part of that for all the threads' own buffers
QUERY_CODE_BYTES = 400_000  # the queries of one pass stay in a core's second-level cache
MIN_PASS_SIZE = 16  # queries that one pass can take, however wide they are
BOUND_KEY_BYTES = 500_000  # the bounds of a two-pass search stay in a core's second-level cache, if they can
UNCACHED_BATCH = 16  # or else it may screen this many queries at a time, to read the rows fewer times
KEPT_QUERY_BYTES = scratch.MAX_KEPT_BYTES * 3 // 4  # its queries and their bounds, so that the next pass reuses them
MAX_GATHERED = 2**22  # slots
CACHED_BYTES = 2**23  # rows of up to this size in all are taken to be in a cache
STREAM_BYTES_PER_NS = 20
GATHER_BYTES_PER_NS = 12
PACKED_BYTES_PER_NS = 30  # of stored bytes that are copied into a tile
SCAN_SETUP_NS = 10_000
CANDIDATE_NS = 50  # for a scan to queue a candidate, with the branches that it mispredicts on the way
PCA_PASS_SIZE = 256  # its queries queue more candidates than those of other tiers
PCA_QUEUING_NS = 75  # for each row that it rescores, as several more pass while the threshold is still low


class Route(NamedTuple):
    """One way to run a search in a given tier. Routes compare by their time."""

    nanoseconds: float  # on one core, counting the time that other cores are left idle
    gather: bool = False  # pack the eligible rows into tiles of their own, since a screen reads whole tiles
    two_pass_batch: int = 0  # how many queries a two-pass search screens at a time, or 0 for a scan
    workers: int = 1  # the threads of a two-pass search


def pass_size(spec: VectorSpec, tier: Tier) -> int:
    """The most queries that a thread should screen in one pass."""
    if tier in PCA_TIERS:
        return PCA_PASS_SIZE
    growth = 4 if tier == Tier.FLOAT else bit_counts.QUERY_PARTS if tier == Tier.BITS else 1
    return max(MIN_PASS_SIZE, min(1024, QUERY_CODE_BYTES // (spec.dim * growth)))


def cost(spec: VectorSpec, job: SearchJob, plan: Plan) -> float:
    """The estimated time of a search by its quickest route."""
    return route(spec, job, plan).nanoseconds


@functools.lru_cache(1024)
def route(spec: VectorSpec, job: SearchJob, plan: Plan) -> Route:
    """The quickest route for a search."""
    in_place = _best_route(spec, job, plan, job.slots)
    if plan.tier == Tier.EXACT or job.eligible >= min(job.slots, MAX_GATHERED):
        return in_place
    return min(in_place, _best_route(spec, job, plan, job.eligible))


def _best_route(spec: VectorSpec, job: SearchJob, plan: Plan, length: int) -> Route:
    """The quickest way to screen `length` positions, which are every slot or only the eligible ones."""
    gather, cached = length < job.slots, job.eligible * spec.row_bytes <= CACHED_BYTES
    score_ns = 20 + spec.dim * 8 / isa.FLOAT_PRODUCTS_PER_NS
    fetch_ns = spec.row_bytes / GATHER_BYTES_PER_NS / (4 if cached else 1)
    heap_updates = job.k * (1 + math.log(max(1, job.eligible / job.k))) if job.threshold is None else 0
    heap_ns = job.batch * heap_updates * (30 + 12 * math.log2(job.k))
    if plan.tier == Tier.EXACT:
        return Route(SCAN_SETUP_NS + job.slots / 32 + job.eligible * (fetch_ns + job.batch * (score_ns + 20)) + heap_ns)
    gather_ns = 1000 + job.slots / 16 + 3 * length if gather else 0
    candidates = max(plan.candidates, heap_updates)
    queries_per_fetch = 1 + min(job.batch, pass_size(spec, plan.tier)) * candidates / job.eligible / 2
    rescore_ns = job.batch * candidates * (score_ns + fetch_ns / queries_per_fetch + CANDIDATE_NS)
    if plan.planes:
        rescore_ns += job.batch * candidates * PCA_QUEUING_NS
        gather_ns += projection_ns(job.batch, spec.dim, plan.planes)
    scan_ns = SCAN_SETUP_NS + _screen_ns(spec, job, plan, length, job.batch, True) + rescore_ns + heap_ns
    best, cores = Route(gather_ns + scan_ns, gather), _useful_cores(scan_ns)
    if not heap_updates or job.filter_kind:  # only a scan does range searches, and takes a filter for each query
        return best
    kept_batch = max(QUERY_BLOCK, KEPT_QUERY_BYTES // (4 * (length + 1024) + 12 * spec.dim))
    cached_batch = max(1, min(BOUND_KEY_BYTES // (4 * length), kept_batch) // QUERY_GROUP) * QUERY_GROUP
    tile_bytes = 4 * TILE_ROWS * spec.dim if gather or plan.tier == Tier.FLOAT or spec.of_bytes else 0
    for batch in {min(job.batch, cached_batch), min(job.batch, max(cached_batch, UNCACHED_BATCH))}:
        if workers := min(cores, job.batch, THREAD_SCRATCH_BYTES // (length * (4 * batch + 16) + tile_bytes)):
            select_ns = length * (0.25 if batch * length <= BOUND_KEY_BYTES // 2 else 0.6)
            select_ns += length * 0.75 if plan.planes or plan.tier == Tier.BITS else 0  # their scans make no floats
            together = min(batch, cdiv(job.batch, workers))
            query_ns = _screen_ns(spec, job, plan, length, together, False) / together + select_ns
            two_pass_ns = job.batch * (query_ns + plan.candidates * (score_ns + fetch_ns + 10))
            if _useful_cores(two_pass_ns) == 1:
                best = min(best, Route(gather_ns + two_pass_ns, gather, batch))
            else:
                best = min(best, Route(gather_ns + two_pass_ns * cores / workers, gather, batch, workers))
    return best


def _useful_cores(nanoseconds: float) -> int:
    return int(min(threads.CORES, max(1, nanoseconds // threads.MIN_NS_PER_THREAD)))


def _multiply_ns(width: int, batch: int, may_use_amx: bool) -> float:
    """The time to multiply one row's 8-bit codes by those of so many queries."""
    if may_use_amx and amx.suits(cdiv(width, 4), batch):
        return cdiv(batch, QUERY_BLOCK) * QUERY_BLOCK * (width + amx.STORE_WIDTH) / amx.BYTE_PRODUCTS_PER_NS
    return width * _whole_groups(batch) / isa.BYTE_PRODUCTS_PER_NS


def _whole_groups(batch: int) -> int:
    """How many queries the vector units multiply for a batch."""
    return 1 if batch == 1 else cdiv(batch, QUERY_GROUP) * QUERY_GROUP


def _screen_ns(spec: VectorSpec, job: SearchJob, plan: Plan, length: int, batch: int, scans: bool) -> float:
    """The time to bound `length` positions once, for `batch` of a job's queries, in a scan or else in two passes."""
    if plan.tier == Tier.FLOAT:
        products = spec.dim * cdiv(batch, QUERY_GROUP) * QUERY_GROUP
        read_ns = _read_ns(length * spec.row_bytes) * (2 if length < job.slots else 1)
        return read_ns + length * (3 + spec.dim / 10 + products / isa.FLOAT_PRODUCTS_PER_NS + batch / 10)
    if plan.tier in (Tier.BYTES, Tier.BITS):
        return _bytes_ns(spec, plan.tier, length, batch, length < job.slots, scans)
    if plan.planes:
        code_bytes, term_bytes, bound_ns = plan.planes * PLANE, 1, batch / 32
        multiply_ns = _multiply_ns(code_bytes, batch, scans)
    else:
        code_bytes, term_bytes, bound_ns = spec.dim * plan.tier // 8, 12, batch / 8
        multiply_ns = _multiply_ns(spec.dim, batch, scans and plan.tier == Tier.INT8)
        multiply_ns *= 1.25 if plan.tier == Tier.INT4 else 1
    if length == job.slots:
        return max(_read_ns(length * (code_bytes + term_bytes)), length * multiply_ns) + length * bound_ns
    touched = job.slots * (1 - (1 - length / job.slots) ** 16)  # a row's codes share their cache lines with 15 more
    return _read_ns(touched * (code_bytes + term_bytes)) + length * (3 + code_bytes / 6 + multiply_ns + bound_ns)


def _bytes_ns(spec: VectorSpec, tier: Tier, length: int, batch: int, gathered: bool, scans: bool) -> float:
    """`_screen_ns` for rows that are their own codes."""
    read_ns, in_place = _read_ns(length * spec.row_bytes) * (1 + gathered), batch <= FEW_QUERIES and not gathered
    together, times = (1, batch) if in_place else (batch, 1)
    if tier == Tier.BYTES:
        compare_ns = times * _multiply_ns(spec.dim, together, scans) + batch / 8
    else:
        compare_ns = times * _whole_groups(together) * 8 * spec.dim / bit_counts.BITS_PER_NS + batch / 32
    if in_place:
        return max(read_ns, length * (0.5 + 1.5 * compare_ns))
    return max(read_ns, length * (1 + 2 * gathered + spec.dim / PACKED_BYTES_PER_NS)) + length * compare_ns


def _read_ns(size: float) -> float:
    """The time to read `size` bytes in order. Few enough bytes are likely to be in a cache from the last search."""
    return size / STREAM_BYTES_PER_NS * (0.5 if size <= CACHED_BYTES / 2 else 1.5)
