"""Estimate a search's time, and choose between scanning and surveying."""

import functools
import math
from typing import NamedTuple

from sluicedb.backends.cpu import isa, threads
from sluicedb.backends.cpu.tile import GROUP
from sluicedb.backends.protocol import Form, Job, Plan
from sluicedb.bounds import Tier

SCRATCH_BYTES = 200 * 10**6
KEY_BYTES = 500_000  # the keys of a survey stay in a core's second-level cache, if they can
GATHERED_BYTES = 2**25
CACHED_BYTES = 2**23
STREAM_BYTES_PER_NS = 20
GATHER_BYTES_PER_NS = 12


class Route(NamedTuple):
    nanoseconds: float  # on one core, counting the time that other cores are left idle
    gathered: bool = False  # the few rows that a filter allows are copied out first, as a screen reads whole tiles
    held: int = 0  # how many queries a survey screens at a time, or 0 for a scan
    workers: int = 1  # of a survey


def cost(form: Form, job: Job, plan: Plan) -> float:
    return route(form, job, plan).nanoseconds


@functools.lru_cache(1024)
def route(form: Form, job: Job, plan: Plan) -> Route:
    cached = job.eligible * form.row_bytes <= CACHED_BYTES
    arithmetic = 25 + form.dim * 8 / isa.FLOAT_PRODUCTS_PER_NS
    fetch = form.row_bytes / GATHER_BYTES_PER_NS / (4 if cached else 1)
    heaped = job.k * (1 + math.log(max(1, job.eligible / job.k))) if job.least is None else 0
    sifting = job.batch * heaped * (30 + 12 * math.log2(job.k))
    if plan.tier == Tier.EXACT:
        return Route(job.slots / 32 + job.eligible * max(fetch, job.batch * arithmetic) + sifting)
    if plan.tier == Tier.FLOAT and heaped and job.eligible <= min(job.slots // 4, GATHERED_BYTES // form.row_bytes):
        rest = route(form, job._replace(slots=job.eligible), plan)
        copying = 20_000 + job.slots / 8 + job.eligible * form.row_bytes / GATHER_BYTES_PER_NS
        return rest._replace(nanoseconds=rest.nanoseconds + copying, gathered=True)

    def screening(batch: int) -> float:
        products = form.dim * (1 if job.batch == 1 and plan.tier != Tier.FLOAT else -(-batch // GROUP) * GROUP)
        if plan.tier == Tier.FLOAT:
            return job.slots * (fetch + form.dim / 3 + products / isa.FLOAT_PRODUCTS_PER_NS + batch / 16)
        reading, unpacking = (
            (form.dim * plan.tier / 8 + 12) / STREAM_BYTES_PER_NS,
            1.25 if plan.tier == Tier.INT4 else 1,
        )
        return job.slots * (max(reading, unpacking * products / isa.BYTE_PRODUCTS_PER_NS) + batch / 16)

    scanning = screening(job.batch) + job.batch * max(plan.survivors, heaped) * (arithmetic + fetch) + sifting
    held = min(job.batch, max(1, min(KEY_BYTES // (4 * job.slots), 256) // GROUP) * GROUP)
    cores = int(min(threads.CORES, max(1, scanning // threads.WORTH_A_THREAD_NS)))
    workers = min(cores, job.batch, (SCRATCH_BYTES - 2**26) // (job.slots * (4 * held + 16)))
    if not heaped or not workers:
        return Route(scanning)
    keying = job.slots * (0.25 + 0.75 * (1 - job.eligible / job.slots))
    each = screening(held) / held + keying + plan.survivors * (arithmetic + fetch + 10)
    surveying = job.batch * each * cores / workers
    return Route(surveying, False, held, workers) if surveying < scanning else Route(scanning)
