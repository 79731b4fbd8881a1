"""Approximate search on the CPU. `backends.protocols.partition` says what each kernel must do.

Each round first enlists the queries with their lists (`routing`). Threads then claim pages, and screen each for all of
its queries together (`pages`), with the heaps and thresholds of the exact scan.
"""

import numpy as np

from sluicedb.backends.cpu.dense import amx, costs
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, TILE_ROWS
from sluicedb.backends.cpu.dense.scan import APART, ScanOutput
from sluicedb.backends.cpu.dense.search import (
    MAX_PASS_COMPONENTS,
    Screen,
    new_queries,
    new_scan_buffers,
    prepare,
    screen_of,
    split_batch,
    unpack_sorted,
)
from sluicedb.backends.cpu.dense.views import ALL_ALLOWED, MAX_PASS_SIZE, Positions
from sluicedb.backends.cpu.partition.pages import TOGETHER, copy_rows, scan_pages
from sluicedb.backends.cpu.partition.routing import Members, Routes, enlist_second_round, route
from sluicedb.backends.cpu.runtime import isa, scratch
from sluicedb.backends.cpu.selection.heap import UNFILLED
from sluicedb.backends.protocols.backend import PLANE, Backend, SearchJob
from sluicedb.backends.protocols.partition import FirstRound, OrderedSketch, Probing, Router, Routing
from sluicedb.core import bounds
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.memory import require_hits
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, INT64, as_float32, empty_aligned
from sluicedb.host.jit import Fields

PASS_BYTES = 2**26  # for the scores and members of one pass
QUEUE_SIZE = 2**16
NARROW_K, NARROW_MEMBERS = 16, 2  # the narrowest tier suits a small k, if so few queries share the reading of a list
NO_LABELS, NO_PAGES = np.empty(0, np.int16), np.empty(0, np.int32)
NO_MEMBERS = Members(np.empty((0, 0), np.int16), np.empty(0, INT64), NO_PAGES, NO_PAGES)


class Kernels:
    """The CPU's `PartitionKernels`."""

    overhead_rows, row_cost = 8000, 1.6

    def __init__(self, backend: Backend) -> None:
        pass

    def nearest_lists(self, router: Router, rows: Array) -> Array:
        ones, labels = np.ones(len(router.table.rows), FLOAT32), np.empty(len(rows), np.int16)
        routes = _new_routes(router, 0, FirstRound(ones, 0, ones, 0))._replace(labels=labels)
        _route(router, as_float32(rows), routes, NO_MEMBERS)
        return routes.labels

    def route(self, router: Router, queries: Array, first: FirstRound) -> Routing:
        routes = _new_routes(router, len(queries), first)
        _route(router, as_float32(queries), routes, NO_MEMBERS)
        return Routing(routes.scores[:, : router.lists], routes.levels, routes.units)

    def copy_codes(self, source: Array, target: Array, slots: Array, start: int) -> None:
        views = [codes if codes.ndim == 4 else codes.reshape(len(codes), -1, 16, PLANE) for codes in (source, target)]
        threads.run_parallel(copy_rows, (*views, slots, start), len(slots) * views[1][:, 0].size / 16)

    def probe(
        self, router: Router, ordered: OrderedSketch, probing: Probing, allowed: Array | None, queries: Array,
        job: SearchJob, width: int,
    ) -> tuple[Array, Array, list[int]]:  # fmt: skip
        require_hits(job.batch * width)
        narrow = job.k <= NARROW_K and job.batch * probing.share <= NARROW_MEMBERS
        screen = screen_of(ordered.table, ordered.tiers[0 if narrow else -1])
        positions = Positions(job.slots, ALL_ALLOWED if allowed is None else allowed, ordered.slots)
        scores, ids = np.empty((job.batch, width), FLOAT32), np.empty((job.batch, width), INT64)
        most = min(MAX_PASS_SIZE, PASS_BYTES // (6 * router.lists), MAX_PASS_COMPONENTS // screen.dim)
        for part in split_batch(job.batch, most):
            some = probing if probing.floors is None else probing._replace(floors=probing.floors[part])
            _probe_pass(router, ordered, some, screen, positions, as_float32(queries[part]), job.k, ids[part])
        unpack_sorted(job.k, screen.l2, scores, ids)
        short = ids[:, job.k - 1] < 0
        return (
            scores,
            ids,
            (short if probing.floors is None else short & (probing.floors == -np.inf)).nonzero()[0].tolist(),
        )


def _probe_pass(
    router: Router, ordered: OrderedSketch, probing: Probing, screen: Screen, positions: Positions, given: Array,
    k: int, heaps: Array,
) -> None:  # fmt: skip
    """Leave the keys of each query's hits in its row of `heaps`."""
    batch, lists, queries = len(given), router.lists, prepare(screen, given)
    if probing.floors is not None:
        terms = queries.terms
        terms["min_similarity"] = probing.floors
        with np.errstate(all="ignore"):
            queries.thresholds[:] = bounds.screen_threshold(terms["min_similarity"], terms["unit"], terms["offset"])
    routes, pages = _new_routes(router, batch, probing.first), np.empty_like(ordered.pages[:, 0])
    members = Members(np.empty((lists + 1, batch), np.int16), np.zeros(lists + 2, INT64), pages, ordered.first_pages)
    heaps[:, :k] = UNFILLED
    output = ScanOutput(k, heaps, np.zeros(batch * APART, INT64))
    views = screen.table, screen.sketch, tuple(positions), tuple(queries), tuple(output)
    scanning = ordered.pages, tuple(members), amx.suits(screen.byte_words, batch), *views
    row_ns = screen.row_bytes / (costs.STREAM_BYTES_PER_NS if batch < QUERY_BLOCK else isa.BYTE_PRODUCTS_PER_NS)
    with scratch.borrow(_new_page_buffers, queries.codes.shape[1]) as own:
        _route(router, given, routes, members)
        threads.run_parallel(scan_pages, scanning, batch * (probing.first.all_rows * row_ns + 2000 * k), own=own)
        members.counts[:] = 0
        enlisting = tuple(routes), queries.terms, heaps, screen.parameters[0], probing.margin, probing.radius
        threads.run_parallel(enlist_second_round, (*enlisting, tuple(members)), batch * lists)
        threads.run_parallel(scan_pages, scanning, batch * probing.share * positions.length * row_ns, own=own)


def _new_routes(router: Router, batch: int, first: FirstRound) -> Routes:
    scores = np.empty((batch, cdiv(router.lists, TILE_ROWS) * TILE_ROWS), FLOAT32)
    return Routes(scores, np.empty(batch, FLOAT32), np.empty(batch), router.lists, tuple(first), NO_LABELS)


def _route(router: Router, given: Array, routes: Routes, members: Members) -> None:
    screen, batch = screen_of(router.table, Tier.INT8), len(given)
    arguments = (
        given,
        screen.parameters,
        screen.sketch,
        amx.suits(screen.byte_words, batch),
        tuple(routes),
        tuple(members),
    )
    nanoseconds = batch * screen.dim * (4 + router.lists / isa.BYTE_PRODUCTS_PER_NS)
    with scratch.borrow(_new_route_buffers, screen.dim, routes.scores.shape[1] if len(routes.labels) else 0) as own:
        if threads.run_parallel(route, arguments, nanoseconds, cdiv(batch, QUERY_BLOCK), own):
            raise BadQuery


def _new_route_buffers(dim: int, lists: int) -> Fields:
    return tuple(new_queries(dim, 8, QUERY_BLOCK)), np.empty((QUERY_BLOCK, lists), FLOAT32)


def _new_page_buffers(words: int) -> Fields:
    codes = empty_aligned((TOGETHER, words), FLOAT32)
    codes.fill(0)
    return new_scan_buffers((0, 0), QUEUE_SIZE), codes
