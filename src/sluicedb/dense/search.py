"""Plan and run a top-k search of one version."""

import numpy as np

from sluicedb.backends.protocols.backend import FilterKind, Plan, QueryFilter, SearchJob
from sluicedb.core.arrays import Array, like, to_numpy
from sluicedb.core.results import empty_hits, worst_score
from sluicedb.core.vectors import check_queries
from sluicedb.dense.planner import Measurement, Planner
from sluicedb.dense.version import DenseVersion

BINDING_NS = 200_000  # about what the host takes to lay out and bind a GPU search for a new count of eligible slots


def nearest(
    version: DenseVersion, allowed: Array | None, eligible: int, queries: Array, shape: tuple[int, ...],
    each: QueryFilter | None = None, rejected: int = 0,
) -> tuple[Array, Array]:  # fmt: skip
    """Search for a 2-D batch, and return scores and ids of `shape`, whose last axis is k. Raises BadQuery.

    `allowed` is a mask over slots, or None for all, and `eligible` is how many it allows. Hits past that are padding.
    `each` is a further filter for each query, and `rejected` is as in `SearchJob`.
    """
    backend, table, kind = version.backend, version.table, each.kind if each else FilterKind.NONE
    job = SearchJob(version.slots, eligible, queries.shape[0], min(shape[-1], eligible), None, kind, rejected)
    if job.k and job.batch:
        scores, ids = _search(version, version.planner, allowed, queries, job, shape, each)
    else:
        check_queries(version.backend, version.spec, queries)
        scores, ids = empty_hits(backend, shape)
    if job.k < shape[-1]:
        scores[:, job.k :], ids[:, job.k :] = worst_score(table.spec.metric), -1
    return scores, ids


def _search(
    version: DenseVersion, planner: Planner, allowed: Array | None, queries: Array, job: SearchJob,
    shape: tuple[int, ...], each: QueryFilter | None,
) -> tuple[Array, Array]:  # fmt: skip
    """Search as a planner says, and then search again, in a wider tier, for any queries that were given up."""
    plan, watch = planner.begin(job, lambda pilot, plan: run_pilot(version, allowed, queries, pilot, plan, each))
    scores, ids, candidates = version.backend.search(version.table, allowed, queries, job, plan, shape, watch, each)
    if candidates is None:
        return scores, ids
    given_up = _given_up(ids, job, plan, candidates)
    planner.observe(job, plan, Measurement(candidates, len(given_up) / job.batch))
    if len(given_up) == job.batch:
        return _search(version, planner.fallbacks[plan.tier], allowed, queries, job, shape, each)
    if given_up:
        rest, wider, own = job._replace(batch=len(given_up)), planner.fallbacks[plan.tier], each and each.of(given_up)
        found = _search(version, wider, allowed, queries[given_up], rest, (rest.batch, shape[1]), own)
        scores[given_up], ids[given_up] = (like(part, ids) for part in found)
    return scores, ids


def _given_up(ids: Array, job: SearchJob, plan: Plan, candidates: float) -> list[int]:
    """The positions of the queries that a search gave up. With few `candidates` in all, there is no need to look.

    A query to which its own filter leaves no row looks the same, and is searched again to the same end.
    """
    if not plan.limit or candidates * job.batch + 1 < plan.limit:
        return []
    return np.flatnonzero(to_numpy(ids[..., :1]) < 0).tolist()


def planned_size(version: DenseVersion, eligible: int, batch: int, k: int) -> int:
    """The count to give `nearest` for a mask that is used once. k must be at most `eligible`.

    A GPU reads only the allowed slots if it is told their count, but each new count takes time to prepare for. If that
    would outweigh the saving, this returns the count of all slots, and the mask is applied during a full scan.
    """
    table, job = version.table, SearchJob(version.slots, version.slots, batch, k)
    if version.backend.name == "cpu" or table.vectors_on != "device" or not batch:
        return eligible
    full_scan = version.backend.cost(table.spec, job.rounded(), version.planner.plan(job))
    return version.slots if full_scan * (1 - eligible / version.slots) < BINDING_NS else eligible


def run_pilot(
    version: DenseVersion, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan,
    each: QueryFilter | None = None,
) -> Measurement:  # fmt: skip
    """Search for `job.batch` of the queries, to see how a plan's screen does."""
    some, shape = sample_queries(queries, job.batch), (job.batch, job.k)
    own = each and each.of(list(sample_queries(range(len(queries)), job.batch)))
    _, ids, candidates = version.backend.search(version.table, allowed, some, job, plan, shape, True, own)
    assert candidates is not None
    return Measurement(candidates, len(_given_up(ids, job, plan, candidates)) / job.batch)


def sample_queries(queries: Array, count: int) -> Array:
    """Pick `count` evenly spaced queries."""
    step = len(queries) // count
    return queries[step // 2 :: step][:count]
