"""The neighbour graph: each row's k best other rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.filters import Labels, OwnFilter, SameLabel, SearchFilter, check_same_label, is_for_each_query
from sluicedb.core.memory import require
from sluicedb.core.progress import progress
from sluicedb.core.ranking import without_self
from sluicedb.core.results import Hits, worst_score
from sluicedb.dense import approximate
from sluicedb.dense.joins import pieces
from sluicedb.dense.joins.pieces import query_slices
from sluicedb.dense.query_filters import Scope, nearest_for_each
from sluicedb.dense.version import DenseVersion


def knn_graph(
    version: DenseVersion, k: int, recall: float | None = None, exclude: SearchFilter | None = None,
    only: SearchFilter | None = None,
) -> Hits:  # fmt: skip
    """Search for every eligible row's k + 1 best, and drop the row itself."""
    backend, table, k = version.backend, version.table, min(k, max(version.live - 1, 0))
    require_graph(version.row_count, k)
    scores, ids = np.empty((version.row_count, k), np.float32), np.empty((version.row_count, k), np.int64)
    with backend.guard():
        own = OwnFilter(_graph_labels(version, exclude, "exclude"), _graph_labels(version, only, "only"))
        allowed, eligible = version.eligible(*(None if isinstance(by, SameLabel) else by for by in (exclude, only)))
    if eligible < version.row_count:
        scores[:], ids[:] = worst_score(table.spec.metric), -1

    def copy_out(rows: Array, row_scores: Array, row_ids: Array) -> None:
        scores[rows], ids[rows] = row_scores, row_ids

    # A thread copies each piece into the result, and takes the page faults of doing so, while the next is searched.
    with backend.guard(), progress("Finding neighbours", eligible) as advance, ThreadPoolExecutor(1) as copier:
        xp, copied = backend.xp, copier.submit(lambda: None)
        probed = k and eligible and not any(own) and approximate.plan(version, eligible, k + 1, recall)
        slots = approximate.slots_by_list(version, allowed) if probed else version.slots_in(allowed)
        most = max(1, min(4 * pieces.PIECE_QUERIES, pieces.PIECE_HITS // (k + 1)))
        for part in query_slices(version, eligible if k else 0, most):
            rows, queries = table.rows[slots[part]], table.vectors[slots[part]]
            if any(own):
                found = nearest_for_each(Scope(version, allowed, eligible), queries, k + 1, own.of(to_numpy(rows)))
            else:
                found = approximate.nearest_at_recall(version, allowed, eligible, queries, (len(rows), k + 1), recall)
            others = without_self(*found, rows, xp)
            copied.result()
            copied = copier.submit(copy_out, *map(to_numpy, (rows, *others)))
            advance(len(rows))
        copied.result()
    return Hits(scores, ids)


def _graph_labels(version: DenseVersion, given: SearchFilter | None, name: str) -> Labels | None:
    """Check a filter of `knn_graph`, whose queries are the rows. Returns None for one that they all share."""
    if not is_for_each_query(given):
        return None
    if not isinstance(given, SameLabel):
        raise InputTypeError(f"{name} must be a SameLabel here, or one set of rows for the whole graph")
    if given.label_of_query is None:
        given = SameLabel(given.label_of_row, given.label_of_row)
    return check_same_label(version.backend, given, version.row_count, version.row_count)


def require_graph(rows: int, k: int) -> None:
    """Raise OutOfMemoryError unless a neighbour graph of this size fits in memory."""
    scratch = 64 * min(pieces.PIECE_HITS, rows * k)
    require(12 * rows * k + scratch, f"{rows * k:,} neighbours", "lower k, or search for index.gather(rows) in batches")
