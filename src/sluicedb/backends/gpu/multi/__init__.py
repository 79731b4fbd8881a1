"""Multi-vector search on a GPU: `maxsim` has the kernels, and `tiles` their shapes.

The dense search's kernel prepares the queries' rows. No step waits for the device until `Kernels.finish`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sluicedb.backends.gpu.backend import GpuBackend
from sluicedb.backends.gpu.dense.arguments import FIELDS, QueryState, centring_of, table_arrays
from sluicedb.backends.gpu.multi import tiles
from sluicedb.backends.gpu.multi.maxsim import DocumentLists, RowValues
from sluicedb.backends.gpu.runtime.launch import Variant, current_stream, load_ahead
from sluicedb.backends.gpu.runtime.transfer import as_float32
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.core.matrices import Matrices, offsets_of
from sluicedb.core.sizes import cdiv, slices

MOST_VALUES = 2**25  # float32, one for each document and query row, that are held at a time
MOST_PROGRAMS = 2**22  # in one launch. AMD's GPUs count a grid's threads in 32 bits


class Queries(NamedTuple):
    """A batch of queries, ready for one table."""

    state: QueryState
    offsets: torch.Tensor  # as in `Matrices`
    rows: int  # of all the queries
    longest: int
    memory: torch.Tensor  # which `state` points into


class Kernels:
    """A GPU's `MultiKernels`."""

    def __init__(self, backend: GpuBackend) -> None:
        self._backend = backend

    def prepare(self, table: Table, queries: Matrices) -> Queries:
        backend, dim, rows = self._backend, table.spec.dim, len(queries.vectors)
        given, offsets = as_float32(queries.vectors, backend.device), backend.put(queries.offsets)
        row_bytes = QueryState(8 * dim, tiles.query_width(dim), 8 * FIELDS.value, 8, 4 * FIELDS.value)
        *starts, size = offsets_of([cdiv(rows * each, 16) * 16 for each in row_bytes]).tolist()
        memory, kernels = backend.empty((size,), "uint8"), self._variants(table, rows)
        state = QueryState(*(memory.data_ptr() + start for start in starts))
        load_ahead(kernels, ())
        kernels.prepare.bind(rows)(
            current_stream(backend.device), queries=given.data_ptr(), centring=centring_of(table, Tier.INT8), out=state,
            candidates=0, min_similarity=-math.inf, verdicts=backend.pinned_status(rows).verdicts_at,
        )  # fmt: skip
        return Queries(state, offsets, rows, int(queries.lengths.max()), memory)

    def ceilings(self, table: Table, queries: Queries, spans: Array) -> Array:
        backend, (lines, count, _) = self._backend, spans.shape
        sharing_rows = queries.rows if lines == 1 else queries.longest
        tile, kernels = tiles.bound_tile(backend.target, sharing_rows), self._variants(table, sharing_rows)
        out, query_tiles = self._new_results(queries, count), cdiv(sharing_rows, tile.queries)
        for lists, values in self._parts(queries, spans, MOST_VALUES // queries.rows, kernels.sum_bounds, out):
            shares = min(lists.length, cdiv(tile.per_unit * backend.target.units, lines * query_tiles))
            kernels.bound.bind(lines * shares * query_tiles)(
                current_stream(backend.device), table=table_arrays(table, Tier.INT8), queries=queries.state,
                lists=lists, tiles=query_tiles, shares=shares, out=values,
            )  # fmt: skip
        return out

    def similarities(self, table: Table, queries: Queries, spans: Array) -> Array:
        kernels, out = self._variants(table, queries.rows), self._new_results(queries, spans.shape[1])
        query_tiles = cdiv(queries.longest, tiles.SCORED_QUERIES)
        programs = len(spans) * query_tiles  # for each column of the lists
        most = min(MOST_PROGRAMS // programs, MOST_VALUES // queries.rows)
        for lists, values in self._parts(queries, spans, most, kernels.sum_scores, out):
            kernels.score.bind(programs * lists.length)(
                current_stream(self._backend.device), table=table_arrays(table, Tier.INT8), queries=queries.state,
                lists=lists, tiles=query_tiles, out=values,
            )  # fmt: skip
        return out

    def finish(self, queries: Queries) -> None:
        self._backend.wait()
        self._backend.pinned_status(queries.rows).check(queries.rows)

    def _variants(self, table: Table, query_rows: int) -> tiles.MultiVariants:
        target = self._backend.target
        return tiles.pass_variants(target, table.spec, tiles.bound_tile(target, query_rows))

    def _new_results(self, queries: Queries, count: int) -> Array:
        return self._backend.empty((len(queries.offsets) - 1, count), "float32")

    def _parts(
        self, queries: Queries, spans: Array, most: int, summing: Variant, out: Array
    ) -> Iterator[tuple[DocumentLists, RowValues]]:
        """Yield up to `most` columns of the lists at a time, with values to fill in, and then sum those into `out`."""
        backend, (batch, count) = self._backend, out.shape
        best = backend.empty((min(count, max(1, most)), queries.rows), "float32")
        values, sharing = RowValues(best.data_ptr(), queries.rows), batch // len(spans)
        for part in slices(count, len(best)):
            length = part.stop - part.start
            lists = DocumentLists(spans.data_ptr() + 8 * part.start, count, length, queries.offsets.data_ptr(), sharing)
            yield lists, values
            summing.bind(cdiv(length, summing.constants["DOCUMENTS"]), batch)(
                current_stream(backend.device), queries=queries.state, lists=lists, found=values,
                out=out.data_ptr() + 4 * part.start,
            )  # fmt: skip
