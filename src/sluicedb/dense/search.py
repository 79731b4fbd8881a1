"""Plan and run a top-k search of one version."""

from sluicedb.backends.protocols.backend import Plan, SearchJob
from sluicedb.core.arrays import Array
from sluicedb.core.results import empty_hits, worst_score
from sluicedb.core.vectors import check_queries
from sluicedb.dense.version import DenseVersion


def nearest(
    version: DenseVersion, allowed: Array | None, eligible: int, queries: Array, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Search for a 2-D batch, and return scores and ids of `shape`, whose last axis is k. Raises BadQuery.

    `allowed` is a mask over slots, or None for all, and `eligible` is how many it allows. Hits past that are padding.
    """
    backend, table = version.backend, version.table
    job = SearchJob(version.slots, eligible, queries.shape[0], min(shape[-1], eligible))
    if job.k and job.batch:
        plan, watch = version.planner.begin(job, lambda pilot, plan: run_pilot(version, allowed, queries, pilot, plan))
        scores, ids, candidates = backend.search(table, allowed, queries, job, plan, shape, watch)
        if candidates is not None:
            version.planner.observe(job, plan, candidates)
    else:
        check_queries(version.backend, version.spec, queries)
        scores, ids = empty_hits(backend, shape)
    if job.k < shape[-1]:
        scores[:, job.k :], ids[:, job.k :] = worst_score(table.spec.metric), -1
    return scores, ids


def run_pilot(version: DenseVersion, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan) -> float | None:
    """Search for `job.batch` of the queries, and return their mean number of candidates."""
    some = sample_queries(queries, job.batch)
    _, _, candidates = version.backend.search(version.table, allowed, some, job, plan, (job.batch, job.k), watch=True)
    return candidates


def sample_queries(queries: Array, count: int) -> Array:
    """Pick `count` evenly spaced queries."""
    step = len(queries) // count
    return queries[step // 2 :: step][:count]
