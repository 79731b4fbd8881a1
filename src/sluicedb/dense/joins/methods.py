"""The public joins of a dense index, which `Snapshot` inherits."""

from collections.abc import Iterator

from sluicedb.core import checks
from sluicedb.core.filters import RowFilter, SameLabel
from sluicedb.core.results import Hits, Pairs
from sluicedb.core.types import (
    VectorsLike,
)
from sluicedb.core.vectors import QueryBatch
from sluicedb.core.versioned import IndexReader
from sluicedb.dense import joins
from sluicedb.dense.version import DenseVersion


class JoinMethods(IndexReader[DenseVersion]):
    """The searches whose answer is not one top k."""

    def search_range(
        self, queries: VectorsLike, threshold: float, *, exclude: RowFilter | None = None, only: RowFilter | None = None
    ) -> Hits | list[Hits]:
        """Find every row that scores `threshold` or better.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
            They are rounded to float32.
        threshold : float
            The lowest score wanted or, under l2, the highest squared distance. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.

        Returns
        -------
        Hits, or for a batch a list of Hits
            Each query's hits, best first.

        Raises
        ------
        InputError
            If a query has the wrong width, holds NaN or infinity, or is zero under cosine.
        OutOfMemoryError
            If the hits would not fit in memory. The message gives their count.
        """
        version = self._version
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as query:
            found = joins.in_range(version, *version.eligible(exclude, only), query, threshold)
            return found[0] if query.single else found

    def pairs(
        self,
        threshold: float,
        *,
        exclude: RowFilter | None = None,
        only: RowFilter | None = None,
        recall: float | None = None,
    ) -> Pairs:
        """Find each pair of rows that scores `threshold` or better, once.

        Parameters
        ----------
        threshold : float
            The lowest score wanted or, under l2, the highest squared distance. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
        recall : float, optional
            The share of the exact pairs that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        Pairs
            Sorted by `left` and then by `right`.

        Raises
        ------
        OutOfMemoryError
            If the pairs would not fit in memory. `pair_batches` has no such limit.
        """
        return joins.all_pairs(self._version, threshold, exclude, only, checks.recall(recall))

    def pair_batches(
        self,
        threshold: float,
        *,
        exclude: RowFilter | None = None,
        only: RowFilter | None = None,
        recall: float | None = None,
    ) -> Iterator[Pairs]:
        """Find the same pairs as `pairs`, a bounded number at a time.

        Parameters
        ----------
        threshold : float
            The lowest score wanted or, under l2, the highest squared distance. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
        recall : float, optional
            The share of the exact pairs that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        iterator of Pairs
            In no promised order.
        """
        pieces = joins.pair_pieces(self._version, threshold, exclude, only, checks.recall(recall))
        return (piece for piece, _ in pieces if len(piece.left))

    def knn_graph(
        self, k: int, *, exclude: SameLabel | None = None, only: SameLabel | None = None, recall: float | None = None
    ) -> Hits:
        """Find the k best other rows for every row.

        Parameters
        ----------
        k : int
            Neighbours for each row.
        exclude, only : SameLabel, optional
            Leave out the rows with a row's own label, or consider only those. A row with too few left is padded.
        recall : float, optional
            The share of the exact neighbours that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        Hits
            NumPy arrays with a line for each row number. The line of a removed row is all padding.

        Raises
        ------
        OutOfMemoryError
            If the graph would not fit in memory.
        """
        return joins.knn_graph(self._version, checks.positive(k, "k"), checks.recall(recall), exclude, only)
