"""The public joins of a dense index, which `Snapshot` inherits."""

from collections.abc import Iterator

from sluicedb.core import checks
from sluicedb.core.filters import RowFilter, SearchFilter
from sluicedb.core.results import Duplicates, Hits, Pairs, with_row_count
from sluicedb.core.types import VectorsLike
from sluicedb.core.vectors import QueryBatch
from sluicedb.core.versioned import IndexReader
from sluicedb.dense.joins import duplicates, graph, pairs, ranges
from sluicedb.dense.joins.range_hits import RangeHits
from sluicedb.dense.version import DenseVersion


class JoinMethods(IndexReader[DenseVersion]):
    """The searches whose answer is not one top k."""

    def search_range(
        self, queries: VectorsLike, threshold: float, *, exclude: RowFilter | None = None, only: RowFilter | None = None
    ) -> Hits | RangeHits:
        """Find every row that scores `threshold` or better.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
            They are rounded to float32.
        threshold : float
            The lowest score wanted or, under l2 (squared) or hamming, the highest distance. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.

        Returns
        -------
        Hits, or for a batch RangeHits
            Each query's hits, best first. `RangeHits` is a list of `Hits`, which are views of its flat arrays.

        Raises
        ------
        InputError
            If a query has the wrong width, holds NaN or infinity, or is zero under cosine.
        OutOfMemoryError
            If the hits would not fit in memory. The message gives their count.
        """
        version = self._version
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as query:
            found = ranges.in_range(version, *version.eligible(exclude, only), query, threshold)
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
            The lowest score wanted or, under l2 (squared) or hamming, the highest distance. It is rounded to float32.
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
        return pairs.all_pairs(self._version, threshold, exclude, only, checks.recall(recall))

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
            The lowest score wanted or, under l2 (squared) or hamming, the highest distance. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
        recall : float, optional
            The share of the exact pairs that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        iterator of Pairs
            In no promised order.
        """
        version = self._version
        pieces = pairs.pair_pieces(version, threshold, exclude, only, checks.recall(recall))
        return (with_row_count(piece, version.row_count) for piece, _ in pieces if len(piece.left))

    def duplicates(
        self,
        threshold: float,
        *,
        exclude: RowFilter | None = None,
        only: RowFilter | None = None,
        recall: float | None = None,
    ) -> Duplicates:
        """Group the rows that a chain of `pairs` connects. Memory is linear in the rows, however many pairs there are.

        Parameters
        ----------
        threshold : float
            A pair's lowest score or, under l2 (squared) or hamming, the highest distance. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
        recall : float, optional
            The share of the exact pairs that is enough, on average. A missed pair may split a group. It saves time
            once `partition` is called.

        Returns
        -------
        Duplicates
            `labels` for every row number, the rows to `keep`, and those to `drop`.
        """
        return duplicates.of_index(self._version, threshold, exclude, only, checks.recall(recall))

    def knn_graph(
        self,
        k: int,
        *,
        exclude: SearchFilter | None = None,
        only: SearchFilter | None = None,
        recall: float | None = None,
    ) -> Hits:
        """Find the k best other rows for every row.

        Parameters
        ----------
        k : int
            Neighbours for each row.
        exclude, only : row numbers, boolean mask of length `row_count`, RowSet or SameLabel, optional
            Rows to leave out of the graph, and the only rows to put in it. `SameLabel(label_of_row)` names, for each
            row, the neighbours with its own label. A row with too few left is padded.
        recall : float, optional
            The share of the exact neighbours that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        Hits
            NumPy arrays with a line for each row number. That of a removed or filtered row is all padding.

        Raises
        ------
        OutOfMemoryError
            If the graph would not fit in memory.
        """
        return graph.knn_graph(self._version, checks.positive(k, "k"), checks.recall(recall), exclude, only)
