"""`Snapshot`: the searches and other reads of a dense index."""

from typing import Any

from sluicedb.core import checks
from sluicedb.core.filters import RowFilter, SearchFilter, split_filters
from sluicedb.core.results import Hits
from sluicedb.core.tables import html_table
from sluicedb.core.types import (
    AnyArray,
    ArrayOrTensor,
    PathLike,
    RowNumbers,
    VectorsLike,
)
from sluicedb.core.vectors import QueryBatch
from sluicedb.core.versioned import lazy
from sluicedb.dense import accessors, storage
from sluicedb.dense import groups as grouping
from sluicedb.dense.accessors import Memory, Segment
from sluicedb.dense.approximate import nearest_at_recall
from sluicedb.dense.joins.methods import JoinMethods
from sluicedb.dense.query_filters import Scope, nearest_for_each
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.shared_search import DenseSearch
from sluicedb.dense.version import DenseVersion
from sluicedb.host.shared_scans import SharedScans, with_defaults


class Snapshot(JoinMethods):
    """A read-only view of an `Index` at one moment. Later writes do not show in it, and it keeps its memory alive."""

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return self._version.spec.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot", "l2" and "hamming"."""
        return self._version.spec.metric

    @property
    def dtype(self) -> str:
        """How the vectors are stored: as "float32", "float16", "bfloat16", "int8" or "uint8"."""
        return self._version.spec.dtype

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} x {self.dim} {self.dtype}, {self.metric}, on {self.device}>"

    def _repr_html_(self) -> str:
        memory = self.memory()
        facts = {
            "rows": f"{len(self):,} of {self.row_count:,} ever added",
            "vectors": f"{self.dim} x {self.dtype}, {self.metric}",
            "device": f"{self.device} ({self.device.hardware})",
            "memory": f"{memory.total / 1e6:,.1f} MB, with the vectors on the {memory.vectors_on}",
        }
        return html_table([type(self).__name__, ""], facts.items(), self.device.reason)

    def search(
        self,
        queries: VectorsLike,
        k: int = 10,
        *,
        exclude: SearchFilter | None = None,
        only: SearchFilter | None = None,
        groups: AnyArray | None = None,
        recall: float | None = None,
    ) -> Hits:
        """Find the best k rows for one query, or for each of a batch. They are exact unless `recall` is given.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
            They are rounded to float32.
        k : int
            Hits for each query. Only memory limits it.
        exclude, only : row numbers, boolean mask of length `row_count`, RowSet or SameLabel, optional
            Rows to leave out, and the only rows to consider. Both apply before selection, so k is still filled.
            Row numbers of shape (n_queries, m), or ragged, give each query its own, and -1 is ignored there.
        groups : integer array of length `row_count`, optional
            A label for each row. The hits are then the best row of each of the k best groups.
        recall : float, optional
            The share of the exact hits that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        Hits
            `scores` and `ids`, best first. Ties go to the lower row.

        Raises
        ------
        InputError
            If a query has the wrong width, holds NaN or infinity, or is zero under cosine.
        RowIndexError
            If a filter names a row that was never added.
        OutOfMemoryError
            If the hits would not fit in memory.
        """
        options = {"exclude": exclude, "only": only, "groups": groups, "recall": recall}
        return self._scans.run(DenseSearch(self, queries, k, options))

    async def asearch(self, queries: VectorsLike, k: int = 10, **options: object) -> Hits:
        """The async form of `search`, which runs on another thread. Tasks share scans, and can be cancelled.

        Parameters
        ----------
        queries, k, **options
            As for `search`. Leave them unchanged until this returns.

        Returns
        -------
        Hits
        """
        return await self._scans.run_async(DenseSearch(self, queries, k, with_defaults(Snapshot.search, options)))

    @lazy
    def _scans(self) -> SharedScans:
        return SharedScans()

    def _search(
        self, queries: VectorsLike, k: int, exclude: Any, only: Any, groups: AnyArray | None, recall: float | None,
    ) -> Hits:  # fmt: skip
        version, k, recall = self._version, checks.positive(k, "k"), checks.recall(recall)
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as query:
            own = None
            if exclude is not None or only is not None:
                exclude, only, own = split_filters(version.backend, version.row_count, query.count, exclude, only)
            allowed, eligible = version.eligible(exclude, only)
            if groups is not None:
                return query.hits(*grouping.best_groups(version, allowed, eligible, query, k, groups, recall, own))
            if own:
                scope = Scope(version, allowed, eligible)
                scores, ids = nearest_for_each(scope, query.batch, min(k, version.live), own)
                found = (0, slice(int((ids >= 0).sum()))) if query.single else ...
                return query.hits(scores[found], ids[found])
            shape = (min(k, eligible),) if query.single else (query.count, min(k, version.live))
            return query.hits(*nearest_at_recall(version, allowed, eligible, query.batch, shape, recall))

    def scores(self, queries: VectorsLike, exclude: RowFilter | None = None) -> ArrayOrTensor:
        """Score every row, with float32 sums. These may differ from the scores of `search` by rounding.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
            They are rounded to float32.
        exclude : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out.

        Returns
        -------
        float32 array of shape (row_count,) or (n_queries, row_count)
            An excluded or removed row gets the worst infinity.

        Raises
        ------
        InputError
            If a query has the wrong width, holds NaN or infinity, or is zero under cosine.
        OutOfMemoryError
            If the scores would not fit in memory.
        """
        version = self._version
        with version.backend.guard(), QueryBatch(version.backend, version.spec, queries) as query:
            return accessors.scores(version, query, exclude)

    def gather(self, rows: RowNumbers) -> ArrayOrTensor:
        """Copy the stored vectors of some rows.

        Parameters
        ----------
        rows : row numbers of any shape

        Returns
        -------
        array of shape (*rows.shape, dim)
            In the stored dtype.

        Raises
        ------
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed.
        """
        with self._backend.guard():
            return accessors.gather(self._version, rows)

    def segments(self) -> list[Segment]:
        """Give read-only views of the stored vectors on the device, for your own kernels.

        Returns
        -------
        list of Segment

        Raises
        ------
        InputError
            If the index is on a GPU but its vectors are not.
        """
        with self._backend.guard():
            return accessors.segments(self._version)

    def searcher(self, batch: int, k: int = 10) -> Searcher:
        """Prepare a search of the index as it is now, which reuses its buffers and never waits for the device.

        Parameters
        ----------
        batch : int
            Queries in each call.
        k : int
            Hits for each query.

        Returns
        -------
        Searcher

        Raises
        ------
        InputError
            If the index is empty.
        """
        return Searcher(self._version, checks.positive(batch, "batch"), checks.positive(k, "k"))

    def snapshot(self) -> "Snapshot":
        """Take a read-only view that later writes do not change. It copies nothing.

        Returns
        -------
        Snapshot
        """
        return Snapshot(self._version, self._device)

    def save(self, path: PathLike) -> None:
        """Write the index to one file, atomically and durably. If this fails, what was at `path` is still there.

        Parameters
        ----------
        path : str or Path
            A local file, in a folder that exists.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        with self._backend.guard():
            storage.save(self._version, path)

    def memory(self) -> Memory:
        """Report the bytes that the index holds, by kind and by place.

        Returns
        -------
        Memory
        """
        return accessors.memory(self._version)


def version_of(index: Snapshot) -> DenseVersion:
    """An index's current version, for the parts of this package that work below its public calls."""
    return index._version
