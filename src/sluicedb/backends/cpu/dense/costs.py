"""Estimate a search's time, and choose between scanning and surveying."""

import functools
import math
from typing import NamedTuple

from sluicedb.backends.cpu.dense.tile import GROUP, ROWS
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.protocols.backend import Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec
from sluicedb.host import threads

SCRATCH_BYTES = 200 * 10**6
CODED_BYTES = 400_000  # the queries of one pass stay in a core's second-level cache
FEWEST = 16  # queries that one pass can take, however wide
KEY_BYTES = 500_000  # the keys of a survey stay in a core's second-level cache, if they can
FAR_HELD = 16  # or else it may hold so many queries, to read the rows fewer times
MOST_PICKS = 2**22
CACHED_BYTES = 2**23
STREAM_BYTES_PER_NS = 20
GATHER_BYTES_PER_NS = 12
SCAN_NS = 10_000  # to set a scan up
CANDIDATE_NS = 50  # of a scan, which queues it and mispredicts branches on the way


class Route(NamedTuple):
    nanoseconds: float  # on one core, counting the time that other cores are left idle
    gathered: bool = False  # the eligible rows are packed into tiles of their own, as a screen reads whole tiles
    held: int = 0  # how many queries a survey screens at a time, or 0 for a scan
    workers: int = 1  # of a survey


def pass_size(spec: VectorSpec, tier: Tier) -> int:
    """The most queries in one pass."""
    return max(FEWEST, min(1024, CODED_BYTES // (spec.dim * (4 if tier == Tier.FLOAT else 1))))


def cost(spec: VectorSpec, job: SearchJob, plan: Plan) -> float:
    return route(spec, job, plan).nanoseconds


@functools.lru_cache(1024)
def route(spec: VectorSpec, job: SearchJob, plan: Plan) -> Route:
    whole = _route(spec, job, plan, job.slots)
    if plan.tier == Tier.EXACT or job.eligible >= min(job.slots, MOST_PICKS):
        return whole
    return min(whole, _route(spec, job, plan, job.eligible))


def _route(spec: VectorSpec, job: SearchJob, plan: Plan, count: int) -> Route:
    """The quickest way to screen so many positions: every slot, or only those that are eligible."""
    gathered, cached = count < job.slots, job.eligible * spec.row_bytes <= CACHED_BYTES
    arithmetic = 20 + spec.dim * 8 / isa.FLOAT_PRODUCTS_PER_NS
    fetch = spec.row_bytes / GATHER_BYTES_PER_NS / (4 if cached else 1)
    heaped = job.k * (1 + math.log(max(1, job.eligible / job.k))) if job.threshold is None else 0
    sifting = job.batch * heaped * (30 + 12 * math.log2(job.k))
    if plan.tier == Tier.EXACT:
        return Route(SCAN_NS + job.slots / 32 + job.eligible * (fetch + job.batch * (arithmetic + 20)) + sifting)
    picking = 1000 + job.slots / 16 + 3 * count if gathered else 0
    candidates = max(plan.candidates, heaped)
    sharing = 1 + min(job.batch, pass_size(spec, plan.tier)) * candidates / job.eligible / 2  # of a row, in a queue
    rescoring = job.batch * candidates * (arithmetic + fetch / sharing + CANDIDATE_NS)
    scanning = SCAN_NS + _screening(spec, job, plan.tier, count, job.batch) + rescoring + sifting
    best, cores = Route(picking + scanning, gathered), _cores(scanning)
    near = max(1, min(KEY_BYTES // (4 * count), 256) // GROUP) * GROUP
    for held in {min(job.batch, near), min(job.batch, max(near, FAR_HELD))} if heaped else ():
        each = count * (4 * held + 16) + (4 * ROWS * spec.dim if gathered or plan.tier == Tier.FLOAT else 0)
        if workers := min(cores, job.batch, (SCRATCH_BYTES - 2**26) // each):
            keying = count * (0.25 if held * count <= KEY_BYTES // 2 else 0.6)
            share = min(held, -(-job.batch // workers))
            query = _screening(spec, job, plan.tier, count, share) / share + keying
            surveying = job.batch * (query + plan.candidates * (arithmetic + fetch + 10))
            if _cores(surveying) == 1:
                best = min(best, Route(picking + surveying, gathered, held))
            else:
                best = min(best, Route(picking + surveying * cores / workers, gathered, held, workers))
    return best


def _cores(nanoseconds: float) -> int:
    return int(min(threads.CORES, max(1, nanoseconds // threads.MIN_NS_PER_THREAD)))


def _screening(spec: VectorSpec, job: SearchJob, tier: Tier, count: int, batch: int) -> float:
    """The time to bound every position once, for so many of a job's queries."""
    products = spec.dim * (1 if job.batch == 1 and tier != Tier.FLOAT else -(-batch // GROUP) * GROUP)
    if tier == Tier.FLOAT:
        reading = _reading(count * spec.row_bytes) * (2 if count < job.slots else 1)
        return reading + count * (3 + spec.dim / 10 + products / isa.FLOAT_PRODUCTS_PER_NS + batch / 10)
    size = spec.dim * tier / 8
    multiplying = (1.25 if tier == Tier.INT4 else 1) * products / isa.BYTE_PRODUCTS_PER_NS
    if count == job.slots:
        return max(_reading(count * (size + 12)), count * multiplying) + count * batch / 8
    touched = job.slots * (1 - (1 - count / job.slots) ** 16)  # a row's codes share their cache lines with 15 more
    return _reading(touched * (size + 12)) + count * (3 + size / 6 + multiplying + batch / 8)


def _reading(size: float) -> float:
    """Of bytes in order. Few enough are likely to be in a cache from the last search."""
    return size / STREAM_BYTES_PER_NS * (0.5 if size <= CACHED_BYTES / 2 else 1.5)
