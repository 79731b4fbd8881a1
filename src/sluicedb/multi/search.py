"""Find the best documents for a batch of queries, on any backend and in bounded memory.

A pass takes some of the queries. It finds every document's ceiling, and scores the documents with the highest. If the
lowest of those ceilings is below the k-th best score, no other document can be a hit. Otherwise it scores all whose
ceilings reach that score. NaN marks a document that a query may not have, as selection puts NaN last.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sluicedb import backends
from sluicedb.backends.protocols.backend import Backend, Order, Table
from sluicedb.backends.protocols.multi import MultiKernels
from sluicedb.core import checks
from sluicedb.core.arrays import Array, is_tensor
from sluicedb.core.errors import InputError
from sluicedb.core.filters import Labels, OwnFilter, RowLists
from sluicedb.core.matrices import Matrices, read_matrices
from sluicedb.core.ranking import take_along_rows
from sluicedb.core.results import empty_hits, worst_score
from sluicedb.core.sizes import slices_by_size
from sluicedb.core.vectors import BadQuery, VectorSpec, first_bad_query

HIGHEST_FIRST = Order(infinity=0x7F800000, flip=0)  # for float32
PASS_ROWS = 1024  # query rows in a pass, unless one query has more
PASS_CEILINGS = 2**22  # likewise, for its queries times their documents
FIRST_SCORED = 64  # documents that are scored at first, beyond twice k


class Documents(NamedTuple):
    """Documents to search, in order of row."""

    backend: Backend
    table: Table  # their vectors, with the 8-bit sketch
    spans: Array  # int32 [n, 2], as in `protocols.multi`
    rows: Array  # int64 [n], ascending

    def allowed_by(self, mask: Array | None) -> "Documents":
        """Those whose rows are true in a mask on the device. None allows all."""
        if mask is None:
            return self
        kept = self.backend.xp.where(mask[self.rows])[0]
        return self._replace(spans=self.spans[kept], rows=self.rows[kept])


class MatrixQueries:
    """A caller's queries, whose shapes have been checked.

    Attributes
    ----------
    matrices : list of arrays [rows, dim]
    single : bool
        Whether the caller passed one matrix, and so gets 1-D results.
    """

    def __init__(self, queries: Any, spec: VectorSpec, name: str) -> None:
        self.matrices, self.single = read_matrices(queries, spec.dim, name)
        self._spec, self._name = spec, name

    def check(self, backend: Backend) -> None:
        """Raise InputError for the first row that cannot be searched for, if there is one."""
        for at, matrix in enumerate(self.matrices):
            if (row := first_bad_query(backend, self._spec, matrix)) is not None:
                why = checks.fault(matrix[row], "float32", self._spec.metric)
                raise InputError(f"{self._name}{'' if self.single else [at]}[{row}] {why}") from None


def nearest(documents: Documents, queries: MatrixQueries, k: int, own: OwnFilter | None = None) -> tuple[Array, Array]:
    """The padded scores and rows of each query's best k documents, on the device. Call it in the device's guard."""
    backend, matrices, metric = documents.backend, queries.matrices, documents.table.spec.metric
    only = own.only.as_lists(backend) if own and isinstance(own.only, Labels) else own and own.only
    assert not isinstance(only, Labels)
    listed = int((only.stops - only.starts).max(initial=0)) if only else len(documents.rows)
    found, parts = min(k, listed, len(documents.rows)), list(_passes(matrices, listed))
    whole = found == k > 0 and len(parts) == 1
    if not whole:
        scores, ids = empty_hits(backend, (len(matrices), k))
        scores[:, found:], ids[:, found:] = worst_score(metric), -1
    if not found:
        queries.check(backend)
        return scores, ids
    for part in parts:
        which = np.arange(part.start, part.stop)
        spans, rows = _own_documents(documents, only, which) if only else (documents.spans[None], documents.rows[None])
        rejected = _rejected(backend, rows, own.exclude.of(which)) if own and own.exclude else None
        try:
            hits = _Pass(documents, Matrices.join(matrices[part]), spans, rows).search(found, rejected)
        except BadQuery:
            queries.check(backend)
            raise
        if whole:
            return hits
        width = hits[1].shape[1]
        scores[part, :width], ids[part, :width] = hits
        scores[part, width:found], ids[part, width:found] = worst_score(metric), -1
    return scores, ids


def _passes(matrices: list[Array], documents: int) -> Iterator[slice]:
    least_rows = PASS_ROWS * documents // PASS_CEILINGS
    return slices_by_size(np.array([max(least_rows, matrix.shape[0]) for matrix in matrices], np.int64), PASS_ROWS)


def _own_documents(documents: Documents, lists: RowLists, queries: Array) -> tuple[Array, Array]:
    """The spans and rows of some queries' own lists. A span is empty unless it is a document's first in its list."""
    backend, has_any = documents.backend, lists.stops > lists.starts
    rows = lists._replace(stops=np.maximum(lists.stops, lists.starts + 1).clip(max=len(lists.rows)))
    rows = rows._replace(starts=np.minimum(rows.starts, rows.stops - 1)).padded(backend, queries)
    at = backend.xp.searchsorted(documents.rows, rows).clip(max=len(documents.rows) - 1)
    wanted = (documents.rows[at] == rows) & backend.put(has_any[queries])[:, None]
    wanted[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return documents.spans[at] * wanted[..., None], rows


def _rejected(backend: Backend, rows: Array, exclude: Labels | RowLists) -> Array:
    """Which of `rows`, [1 or queries, n], each query excludes."""
    if isinstance(exclude, Labels):
        return exclude.of_rows[rows] == backend.put(exclude.of_queries)[:, None]
    lists = (exclude.rows[start:stop] for start, stop in zip(exclude.starts, exclude.stops, strict=True))
    return backend.xp.stack([backend.xp.isin(rows[q % len(rows)], listed) for q, listed in enumerate(lists)])


class _Pass:
    """Some queries, and their documents: `spans` [lists, n, 2] and `rows` [lists, n], for one list or one each."""

    def __init__(self, documents: Documents, queries: Matrices, spans: Array, rows: Array) -> None:
        self._backend, self._table, self._spans, self._rows = documents.backend, documents.table, spans, rows
        self._kernels: MultiKernels = backends.kernels(self._backend, "multi")
        self._batch, self._queries = len(queries), self._kernels.prepare(self._table, queries)

    def search(self, k: int, rejected: Array | None) -> tuple[Array, Array]:
        """Padded scores and rows, [queries, min(k, n)]."""
        backend, xp, count = self._backend, self._backend.xp, self._rows.shape[1]
        k, depth = min(k, count), 2 * k + FIRST_SCORED
        if count <= depth:
            every = xp.tile(xp.arange(count, device=self._rows.device), (self._batch, 1))
            similarities, ids = self._best_of(every, None if rejected is None else ~rejected, k)
            hits = self._as_hits(similarities, ids)
        else:
            ceilings = self._kernels.ceilings(self._table, self._queries, self._spans)
            if rejected is not None:
                ceilings = xp.where(rejected, np.nan, ceilings)
            highest, picked = backend.topk(ceilings, depth, HIGHEST_FIRST)
            picked = _in_order(picked)
            similarities, ids = self._best_of(
                picked, None if rejected is None else ~take_along_rows(rejected, picked), k
            )
            hits, floors = self._as_hits(similarities, ids), similarities[:, -1:]
            if (highest[:, -1:] >= floors).any():
                reaching = ceilings >= xp.where(xp.isnan(floors), -np.inf, floors)
                picked = _in_order(backend.topk(ceilings, int(reaching.sum(1).max()), HIGHEST_FIRST)[1])
                hits = self._as_hits(*self._best_of(picked, take_along_rows(reaching, picked), k))
        self._kernels.finish(self._queries)
        return hits

    def _best_of(self, picked: Array, wanted: Array | None, k: int) -> tuple[Array, Array]:
        """Score the documents at ascending positions in each query's list. Returns the best k, and their rows."""
        spans = self._pick(self._spans, picked)
        spans = spans if wanted is None else spans * wanted[..., None]
        best, at = self._backend.topk(self._kernels.similarities(self._table, self._queries, spans), k, HIGHEST_FIRST)
        return best, self._pick(self._rows, take_along_rows(picked, at))

    def _pick(self, lists: Array, positions: Array) -> Array:
        if len(lists) == 1:
            return lists[0][positions]
        return lists[self._backend.xp.arange(len(lists), device=lists.device)[:, None], positions]

    def _as_hits(self, similarities: Array, rows: Array) -> tuple[Array, Array]:
        xp, metric = self._backend.xp, self._table.spec.metric
        missing, scores = xp.isnan(similarities), 0 - similarities if metric == "l2" else similarities
        return xp.where(missing, worst_score(metric), scores), xp.where(missing, -1, rows)


def _in_order(positions: Array) -> Array:
    return positions.sort(1).values if is_tensor(positions) else np.sort(positions, 1)
