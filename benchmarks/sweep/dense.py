"""Check, then time, one case beside the peers."""

import functools
from collections.abc import Callable
from functools import partial
from importlib import import_module

import numpy as np

import sluicedb
from benchmarks import corpora
from benchmarks.dense.peers import PEERS, Peer
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Result
from benchmarks.sweep.cases import SearchCase
from benchmarks.timing import measure
from benchmarks.truth import exact_search
from sluicedb.core.arrays import numpy_dtype, to_numpy

CHECKED = 2


@functools.lru_cache(1)
def _rows(machine: Machine, count: int, dim: int, dtype: str) -> Array:
    """Values that `dtype` holds exactly, in the type that the peers and the reference are quickest with."""
    rows = corpora.gaussian(machine, count, dim, "float16" if dtype == "float16" else "float32").rows
    if machine.device == "cpu":
        return rows.astype(numpy_dtype(dtype), copy=False).astype(np.float32, copy=False)
    return rows.bfloat16().half() if dtype == "bfloat16" else rows


def compare(machine: Machine, case: SearchCase, peers: list[str], seconds: float, result: Result) -> None:
    xp, rows = machine.xp, _rows(machine, case.rows, case.dim, case.dtype)
    queries, draws = machine.normal(case.batch, case.dim, 0), np.random.default_rng(0).random(case.rows)
    queries /= xp.linalg.norm(queries, axis=1, keepdims=True)
    index = sluicedb.Index.build(rows, case.metric, case.dtype, machine.device)
    for gone in np.array_split(np.flatnonzero(draws < case.removed), 10):
        index.remove(gone)
    mask = xp.asarray((draws >= case.removed) & (draws < case.allowed), device=machine.device)
    kept = rows if mask.all() else rows[mask]
    scores, ids = exact_search(machine, kept, queries[:CHECKED], case.k, case.metric)

    asked = queries
    if case.foreign:
        asked = import_module("torch").asarray(queries) if machine.device == "cpu" else machine.to_numpy(queries)
    search = partial(index.search, k=case.k, only=mask if case.allowed < 1 else None)
    hits = [to_numpy(part[:CHECKED]) for part in search(asked)]
    if not np.array_equal(hits[0], scores) or not np.array_equal(hits[1], np.flatnonzero(to_numpy(mask))[ids]):
        raise AssertionError("an answer differs from the float64 reference")
    result.timings[OURS] = measure(machine, search, [asked], seconds)

    for name in peers:
        with result.skipping(name):
            call = _peer_search(machine, case, PEERS[machine.device][name], rows, kept, mask)
            found = to_numpy(call(asked)[:CHECKED])
            agreement = float(np.mean([np.isin(want, got).mean() for got, want in zip(found, ids, strict=True)]))
            result.timings[name] = measure(machine, call, [asked], seconds, agreement)


def _peer_search(
    machine: Machine, case: SearchCase, make: Callable[[Array], Peer], rows: Array, kept: Array, mask: Array
) -> Callable[[Array], Array]:
    """A peer holds only the rows that were not removed. Under a filter it copies those allowed, on each call."""
    built = make(kept)

    def search(queries: Array) -> Array:
        peer = make(rows[mask]) if case.allowed < 1 else built
        ids = peer.search(peer.prepare(machine.xp.asarray(queries, device=machine.device)), case.k)
        return to_numpy(ids) if case.foreign else ids

    return search
