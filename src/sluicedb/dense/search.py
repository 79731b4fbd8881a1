"""Take queries in, plan and run a top-k search, and hand results back."""

from types import TracebackType
from typing import Any, Self

from sluicedb.backends.protocols.backend import BadQuery, Plan, SearchJob
from sluicedb.core import bounds, checks
from sluicedb.core.arrays import Array, as_array, like, to_numpy
from sluicedb.core.hits import Hits, empty_hits, worst_score
from sluicedb.dense.state import State, chunks


class Queries:
    """A caller's queries as a 2-D `batch`. As a context, it turns a BadQuery into an error that names the first."""

    def __init__(self, state: State, queries: Any) -> None:
        array, self._state, self.given = as_array(queries, "queries"), state, queries
        self.batch = checks.matrix(array, state.table.spec.dim, "queries")
        self.count: int = self.batch.shape[0]
        self.single = self.batch is not array and self.count == 1

    def hits(self, scores: Array, ids: Array) -> Hits:
        """Results in the kind of array that the queries came in."""
        given = self.given
        if type(ids) is not type(given) or ids.device != given.device:
            scores, ids = like(scores, given), like(ids, given)
        return tuple.__new__(Hits, (scores, ids))  # in half the time of its own constructor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if kind is BadQuery and (position := _first_bad(self._state, self.batch)) is not None:
            why = checks.fault(self.batch[position], "float32", self._state.table.spec.metric)
            raise ValueError(f"queries[{position}] {why}") from None


def nearest(
    state: State, allowed: Array | None, eligible: int, queries: Array, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Scores and ids of `shape`, whose last axis is k, padded past `eligible`. Raises BadQuery."""
    backend, table = state.backend, state.table
    job = SearchJob(state.slots, eligible, queries.shape[0], min(shape[-1], eligible))
    if job.k and job.batch:
        plan, watch = state.planner.begin(job, lambda pilot, plan: try_out(state, allowed, queries, pilot, plan))
        scores, ids, candidates = backend.search(table, allowed, queries, job, plan, shape, watch)
        if candidates is not None:
            state.planner.observe(job, plan, candidates)
    else:
        check_queries(state, queries)
        scores, ids = empty_hits(backend, shape)
    if job.k < shape[-1]:
        scores[:, job.k :], ids[:, job.k :] = worst_score(table.spec.metric), -1
    return scores, ids


def try_out(state: State, allowed: Array | None, queries: Array, job: SearchJob, plan: Plan) -> float | None:
    """How many rows survive for a few queries from all over a batch."""
    some = spread(queries, job.batch)
    return state.backend.search(state.table, allowed, some, job, plan, (job.batch, job.k), True)[2]


def spread(queries: Array, count: int) -> Array:
    step = len(queries) // count
    return queries[step // 2 :: step][:count]


def check_queries(state: State, queries: Array) -> None:
    """Raise BadQuery up front, or when no search kernel will run to notice it."""
    if _first_bad(state, queries) is not None:
        raise BadQuery


def _first_bad(state: State, queries: Array) -> int | None:
    backend, spec = state.backend, state.table.spec
    for part in chunks(len(queries), spec):
        narrow = backend.empty((part.stop - part.start, spec.dim), "float32")
        backend.assign(narrow, queries[part])
        good = to_numpy(bounds.acceptable(backend.squares(narrow), spec.metric == "cosine"))
        if not good.all():
            return int(part.start + good.argmin())
    return None
