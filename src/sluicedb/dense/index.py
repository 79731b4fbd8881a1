"""The exact dense index. `Snapshot` has its searches, and `Index` adds its writes."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import RowFilter, SameLabel, SearchFilter, distinct_rows, named_rows, split_filters
from sluicedb.core.results import Hits, Pairs
from sluicedb.core.tables import html_table
from sluicedb.core.types import (
    AnyArray,
    ArrayOrTensor,
    DeviceLike,
    Metric,
    PathLike,
    Placement,
    RowNumbers,
    StorageType,
    VectorBatches,
    VectorsLike,
)
from sluicedb.core.vectors import BadRow, QueryBatch, VectorSpec, batches_of, natural_dtype
from sluicedb.core.versioned import IndexReader, IndexWriter, WriteLock, lazy
from sluicedb.dense import accessors, joins, partitioning, placement, storage
from sluicedb.dense import groups as grouping
from sluicedb.dense.accessors import Memory, Segment
from sluicedb.dense.approximate import nearest_at_recall
from sluicedb.dense.query_filters import Scope, nearest_for_each
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.shared_search import DenseSearch
from sluicedb.dense.slot_map import SlotMap
from sluicedb.dense.version import DenseVersion
from sluicedb.host.shared_scans import SharedScans, with_defaults


class Snapshot(IndexReader[DenseVersion]):
    """A read-only view of an `Index` at one moment. Later writes do not show in it, and it keeps its memory alive."""

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return self._version.spec.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot" and "l2"."""
        return self._version.spec.metric

    @property
    def dtype(self) -> str:
        """How the vectors are stored: as "float32", "float16" or "bfloat16"."""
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


class Index(Snapshot, IndexWriter[DenseVersion]):
    """Exact nearest-neighbour search over dense vectors. The constructor makes an empty index.

    Ids are row numbers, which removal does not change. Any number of threads may search while another writes. A write
    that raises changes nothing.

    Parameters
    ----------
    dim : int
        Components in a vector, from 1 to 65,536.
    metric : "cosine", "dot" or "l2"
        Under l2 a score is the squared distance, so lower is better.
    dtype : "float32", "float16" or "bfloat16"
        How the vectors are stored.
    device : "auto", "cpu", "cuda" or "cuda:N"
        "auto" takes a GPU if one works.
    vectors_on : "auto", "device", "host" or "disk"
        Where the vectors are kept. "auto" picks the first of those places that has space.

    Raises
    ------
    DeviceError
        If the device that was named cannot be used.
    """

    def __init__(
        self,
        dim: int,
        metric: Metric = "cosine",
        dtype: StorageType = "float32",
        device: DeviceLike = "auto",
        *,
        vectors_on: Placement = "auto",
    ) -> None:
        spec = VectorSpec.checked(dim, metric, dtype)
        backend, chosen = choose(device)
        with backend.guard():
            super().__init__(DenseVersion.new(backend, spec, 0, placement.check_place(vectors_on)), chosen)
        self._slot_map = SlotMap()
        self._write_lock = WriteLock()

    @classmethod
    def build(
        cls,
        vectors: VectorBatches,
        metric: Metric = "cosine",
        dtype: StorageType | None = None,
        device: DeviceLike = "auto",
        *,
        vectors_on: Placement = "auto",
        reserve: int | None = None,
    ) -> Self:
        """Make an index of some vectors.

        Parameters
        ----------
        vectors : array of shape (n_rows, dim), or an iterable of such batches
        metric : "cosine", "dot" or "l2"
            Under l2 a score is the squared distance, so lower is better.
        dtype : "float32", "float16" or "bfloat16", optional
            By default float16 and bfloat16 keep their type, and all else becomes float32.
        device : "auto", "cpu", "cuda" or "cuda:N"
            "auto" takes a GPU if one works.
        vectors_on : "auto", "device", "host" or "disk"
            Where the vectors are kept. "auto" picks the first of those places that has space.
        reserve : int, optional
            Rows to allocate at once, which spares a stream of batches the copies of a growing index.

        Returns
        -------
        Index

        Raises
        ------
        InputError
            If a vector has the wrong width, holds NaN or infinity, overflows `dtype`, or is zero under cosine.
        OutOfMemoryError
            If the vectors do not fit where `vectors_on` asks.
        """
        batches = (as_array(batch, "vectors") for batch in batches_of(vectors))
        first = next((batch for batch in batches if tuple(batch.shape) != (0,)), None)
        if first is None or first.ndim not in (1, 2):
            got = "nothing" if first is None else f"shape {tuple(first.shape)}"
            raise InputError(f"vectors must have shape (rows, dim), but got {got}; Index(dim) makes an empty index")
        stored = natural_dtype(first) if dtype is None else dtype
        index = cls(first.shape[-1], metric, stored, device, vectors_on=vectors_on)
        with index._writing() as version:
            if reserve is not None:
                if (capacity := checks.positive(reserve, "reserve")) > checks.MAX_ROWS:
                    raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows, but reserve is {capacity:,}")
                version = DenseVersion.new(version.backend, version.spec, capacity, vectors_on)
            for batch in itertools.chain([first], batches):
                if dtype is None and index.dtype not in ("float32", natural_dtype(batch)):
                    raise InputError(
                        f"the batch at vectors[{version.row_count}] is {dtype_name(batch.dtype)}, but the first was "
                        f"{index.dtype}; pass dtype to choose one"
                    )
                version = append_or_raise(version, checks.matrix(batch, index.dim, "vectors"), first=version.row_count)
            index._publish(version)
        return index

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto", *, vectors_on: Placement = "auto") -> Self:
        """Open what `save` wrote, on any device.

        Parameters
        ----------
        path : str or Path
        device : "auto", "cpu", "cuda" or "cuda:N"
            "auto" takes a GPU if one works.
        vectors_on : "auto", "device", "host" or "disk"
            Where the vectors are kept. "auto" picks the first of those places that has space.

        Returns
        -------
        Index

        Raises
        ------
        FormatError
            If the file is damaged, is not an index, or is in a newer format.
        """
        index = cls(1, device=device, vectors_on=vectors_on)
        with index._writing() as version:
            index._publish(storage.load(version.backend, path, vectors_on))
        return index

    def add(self, vectors: VectorsLike) -> range:
        """Append one vector or a batch.

        Parameters
        ----------
        vectors : array of shape (dim,) or (n_rows, dim)

        Returns
        -------
        range
            The new row numbers.

        Raises
        ------
        InputError
            If a vector has the wrong width, holds NaN or infinity, overflows `dtype`, or is zero under cosine.
        """
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            self._publish(append_or_raise(version, batch))
        return range(version.row_count, version.row_count + len(batch))

    def update(self, rows: RowNumbers, vectors: VectorsLike) -> None:
        """Give existing rows new vectors.

        Parameters
        ----------
        rows : row numbers
            Each at most once, in the order of the vectors.
        vectors : array of shape (dim,) or (n_rows, dim)

        Raises
        ------
        InputError
            If a vector has the wrong width, holds NaN or infinity, overflows `dtype`, or is zero under cosine.
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed.
        """
        if isinstance(rows, set | frozenset) and len(rows) > 1:
            raise InputTypeError("rows must be in the order of the vectors, and a set has no order")
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            numbers = named_rows(rows, version.row_count)
            if len(numbers) != len(batch):
                raise InputError(f"got {len(numbers)} rows but {len(batch)} vectors")
            distinct, times = np.unique(numbers, return_counts=True)
            if len(distinct) < len(numbers):
                raise InputError(f"rows names row {distinct[times.argmax()]} more than once")
            version = append_or_raise(version.mark_deleted(self._slot_map.find(version, numbers)), batch, numbers)
            self._publish(version)

    def remove(self, rows: RowNumbers) -> None:
        """Remove rows. Their numbers are not used again.

        Parameters
        ----------
        rows : row numbers

        Raises
        ------
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed already.
        """
        with self._writing() as version:
            slots = self._slot_map.find(version, distinct_rows(rows, version.row_count))
            self._publish(version.mark_deleted(slots).compacted())

    def partition(self, lists: int | None = None) -> None:
        """Cluster the rows into lists, so that a search with `recall` can read only those near its query.

        Later writes keep the lists current, and `save` stores them. Searches without `recall` stay exact.

        Parameters
        ----------
        lists : int, optional
            How many, up to 32,000. By default it follows the number of rows.

        Raises
        ------
        OutOfMemoryError
            If there is no room for a second copy of the sketch.
        """
        lists = partitioning.check_lists(lists)
        with self._writing() as version:
            super()._publish(partitioning.partitioned(version, lists))

    def _publish(self, version: DenseVersion) -> None:
        """Make a version current, first sketching its table if that is new, and updating its partition."""
        if version.slots:
            version.require_checked_kernels()
        start = self._version.slots
        had_rows = start > 0
        moved = version.table is not self._version.table or not had_rows
        current = partitioning.after_write(_sketched(version) if moved else version, start)
        super()._publish(current)
        if moved and had_rows and current.lacks_sketches:  # the old table's release may have freed enough memory
            with suppress(MemoryError), version.backend.guard():
                self._version = current = version  # releases the partial sketches
                super()._publish(partitioning.after_write(_sketched(version), start))


def partition_if_it_pays(index: Index, queries: int, recall: float | None) -> None:
    """Partition an index that is about to answer so many queries, if that saves time and there is memory for it."""
    if partitioning.pays(index._version, queries, recall):
        with suppress(MemoryError):
            index.partition()


def _sketched(version: DenseVersion) -> DenseVersion:
    """Sketch a version's table. If it gains a PCA sketch, there are further kernels to check."""
    version = version.with_sketches()
    if version.table.pca:
        version.require_checked_kernels()
    return version


def append_or_raise(
    version: DenseVersion, batch: Array, rows: NDArray[np.int64] | None = None, first: int = 0
) -> DenseVersion:
    """Append a batch, and turn a bad vector into a user's error. `first` is the batch's place in the input."""
    try:
        return version.append(batch, rows) if len(batch) else version
    except BadRow as bad:
        why = checks.fault(batch[bad.position], version.spec.dtype, version.spec.metric)
        outcome = "added" if rows is None else "updated"
        raise InputError(f"vectors[{first + bad.position}] {why}. Nothing was {outcome}.") from None
