"""Multi-vector search on the CPU. Its two kernels, in `maxsim`, use the dense screen's products and bounds."""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense import amx
from sluicedb.backends.cpu.dense.search import prepare, screen_of
from sluicedb.backends.cpu.multi import maxsim
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.protocols.backend import Backend, Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.matrices import Matrices
from sluicedb.host import threads
from sluicedb.host.jit import Fields

CLAIMED_BYTES = 2**18  # of codes, which stay in the second-level cache while every query passes over them
SAMPLED_SPANS = 64  # from which the mean length of a document is estimated
SCORED_PAIRS = 3  # about how many of a document's vectors are scored for each row of a query


class Queries(NamedTuple):
    """A batch of queries, ready for one table."""

    rows: Fields  # the `PreparedQueries` of all their rows
    offsets: Array  # as in `Matrices`
    with_amx: bool


class Kernels:
    """The CPU's `MultiKernels`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def prepare(self, table: Table, queries: Matrices) -> Queries:
        screen = screen_of(table, Tier.INT8)
        with_amx = amx.suits(screen.byte_words, len(queries.vectors) // len(queries))
        return Queries(tuple(prepare(screen, queries.vectors)), np.array(queries.offsets), with_amx)

    def ceilings(self, table: Table, queries: Queries, spans: Array) -> Array:
        out, length = self._backend.empty((len(queries.offsets) - 1, spans.shape[1]), "float32"), _mean_length(spans)
        share = min(CLAIMED_BYTES // (length * table.spec.dim), spans.size // (8 * threads.CORES), maxsim.MAX_CLAIMED)
        given = screen_of(table, Tier.INT8).sketch, tuple(queries), spans, max(1, share), out
        threads.run_parallel(maxsim.find_ceilings, given, spans.shape[1] * _screen_ns(table, queries, length))
        return out

    def similarities(self, table: Table, queries: Queries, spans: Array) -> Array:
        out, screen = self._backend.empty(spans.shape[:2], "float32"), screen_of(table, Tier.INT8)
        scoring_ns = int(queries.offsets[-1]) * SCORED_PAIRS * (50 + table.spec.dim / 4)
        nanoseconds = spans.shape[1] * (_screen_ns(table, queries, _mean_length(spans)) + scoring_ns)
        given = screen.table, screen.sketch, tuple(queries), spans, out
        threads.run_parallel(maxsim.find_similarities, given, nanoseconds)
        return out

    def finish(self, queries: Queries) -> None:
        """The kernels have finished, and `prepare` has checked the queries."""


def _mean_length(spans: Array) -> int:
    flat = spans.reshape(-1, 2)
    starts, stops = flat[:: 1 + len(flat) // SAMPLED_SPANS].T
    return 1 + int((stops - starts).sum()) // len(starts)


def _screen_ns(table: Table, queries: Queries, length: int) -> float:
    """About how long one core takes to screen a document of this length for all the queries."""
    rate = amx.BYTE_PRODUCTS_PER_NS if queries.with_amx else isa.BYTE_PRODUCTS_PER_NS
    return int(queries.offsets[-1]) * (10 + length * (table.spec.dim + amx.STORE_WIDTH) / rate)
