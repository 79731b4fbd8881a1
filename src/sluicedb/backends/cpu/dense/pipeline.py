"""One pass of some queries over a table: its buffers, and the calls of its kernels."""

import math
from typing import Any

import numpy as np

from sluicedb.backends.cpu.dense.costs import SCRATCH_BYTES
from sluicedb.backends.cpu.dense.packing import pick_allowed
from sluicedb.backends.cpu.dense.quantise import prepare_queries
from sluicedb.backends.cpu.dense.scan import scan
from sluicedb.backends.cpu.dense.tile import GROUP, ROWS
from sluicedb.backends.cpu.dense.two_pass import survey
from sluicedb.backends.cpu.runtime import scratch
from sluicedb.backends.protocols.backend import SearchJob, Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.checks import METRICS
from sluicedb.core.vectors import BadQuery
from sluicedb.host import threads
from sluicedb.host.buffers import as_float32, as_numba_dtype, empty_aligned, padded_dim
from sluicedb.host.codegen import LOOP_LANES

QUEUE = 2**16
SPAN = 2048

NO_FILTER, NO_PICKS = np.empty(0, np.bool_), np.empty(0, np.int32)
NO_AUDIT = np.empty((0, 0), np.float32)
NO_CODES = np.empty((0, 0, 64), np.int8)
NO_SKETCH = (NO_CODES, *np.empty((3, 0), np.float32))

Rows = tuple[int, Array, Array]  # how many positions there are, which of them are allowed, and the slot of each


def _new_queries(dim: int, bits: int, batch: int) -> tuple[Array, ...]:
    padded, width = -(-batch // GROUP) * GROUP, padded_dim(dim)
    coded = np.zeros((padded, width // 4 if bits in (4, 8) else dim), np.float32)
    factors = np.full((padded, 4), np.nan, np.float32)  # no row passes for the padding
    return np.empty((batch + 1, width)), coded, np.empty((batch, 4)), factors


def _new_buffers(dim: int, bits: int, batch: int, words: int, held: int, length: int) -> tuple[Array, ...]:
    keys = np.empty((min(held, batch), length + LOOP_LANES), np.int32)
    lists, found = np.empty((2, length + LOOP_LANES), np.int32), np.empty(length + LOOP_LANES, np.int64)
    return *_new_queries(dim, bits, batch), _tile(words), keys, lists, found


def _tile(words: int) -> Array:
    return empty_aligned((ROWS // 16, words, 64), NO_CODES.dtype) if words else NO_CODES


class Screen:
    """A table as one tier sees it. Get one from `screen_of`."""

    def __init__(self, table: Table, tier: Tier) -> None:
        (dim, metric, _), sketch = table.spec, table.sketches.get(tier)
        self._dim, self._bits, number = dim, int(tier), METRICS.index(metric)
        if sketch is None:
            parts, self._words = NO_SKETCH, (0 if tier == Tier.EXACT else dim,) * 2
            self._frame = number, np.zeros(dim), 0.0, self._bits, (dim + 2) * 1.01 * 2.0**-24
        else:
            parts = sketch.codes, sketch.scale, table.bias, sketch.error
            self._words = 0, sketch.codes.shape[1]  # in a row of a packed tile: without picks, and with
            self._frame = number, table.centre, table.centre_norm, self._bits, sketch.ratio
        self._table: Any = as_numba_dtype(table.vectors), table.rows, table.norms, number, self._bits, *parts

    def survey(self, rows: Rows, queries: Array, k: int, held: int, scores: Array, ids: Array) -> int:
        """See `survey.survey`."""
        shape = self._dim, self._bits, len(ids), self._words[rows[2] is not NO_PICKS], held, (rows[0] + 1023) & -1024
        with scratch.borrow(_new_buffers, *shape) as buffers:
            self._prepare(queries, -math.inf, buffers[:4])
            return survey(*(rows + self._table + buffers + (k, scores, ids)))

    def scan(
        self, rows: Rows, queries: Array, heaps: Array, k: int, nanoseconds: float, locks: Array,
        least: float = -math.inf, audit: Array = NO_AUDIT,
    ) -> tuple[int, Array]:  # fmt: skip
        """See `scan.scan`. Returns how many rows were rescored, and the queries' float64 terms."""
        count, words = rows[0], self._words[rows[2] is not NO_PICKS]
        buffers = _new_queries(self._dim, self._bits, len(locks))
        self._prepare(queries, least, buffers)
        span = max(ROWS, min(SPAN, count // (8 * threads.CORES) // ROWS * ROWS))
        spans = -(-count // span)
        stride = int(spans * 0.618) + 1
        while math.gcd(stride, spans) != 1:
            stride += 1
        waiting = min(QUEUE, count * len(locks)) + 2 * GROUP * ROWS

        def work(cursor: Array) -> int:
            own = _tile(words), heaps, k, locks, np.empty((waiting, 3), np.int32), audit
            return scan(cursor, span, stride, *(rows + self._table + buffers + own))

        most = min(spans, (SCRATCH_BYTES - 2**26) // (12 * waiting + 4 * ROWS * words))
        return sum(threads.run_parallel(work, nanoseconds, most)), buffers[2]

    def _prepare(self, queries: Array, least: float, buffers: tuple[Array, ...]) -> None:
        if not prepare_queries(as_float32(queries), *self._frame, least, *buffers):
            raise BadQuery


def screen_of(table: Table, tier: Tier) -> Screen:
    screen: Screen = table.cache.get(tier) or table.cache.setdefault(tier, Screen(table, tier))
    return screen


def eligible(allowed: Array | None, job: SearchJob, gathered: bool) -> Rows:
    if allowed is None:
        return job.slots, NO_FILTER, NO_PICKS
    if not gathered:
        return job.slots, allowed, NO_PICKS
    picks = np.empty(job.eligible, np.int32)
    return pick_allowed(allowed, job.slots, picks), NO_FILTER, picks
