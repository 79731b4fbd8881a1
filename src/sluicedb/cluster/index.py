"""The sharded index: the calls of `Index`, checked on the client and answered by every shard."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.cluster import scatter_gather, sources, storage
from sluicedb.cluster.calls import WorkerCaller
from sluicedb.cluster.placement import ShardInfo, ShardSet, on_any_worker
from sluicedb.cluster.shard import Shard, ShardFilter, ShardSettings
from sluicedb.core import checks, ranking
from sluicedb.core.arrays import as_array, like, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.files.paths import local_path
from sluicedb.core.filters import RowFilter, check_labels
from sluicedb.core.results import Hits, Pairs, with_row_count
from sluicedb.core.sizes import slices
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
from sluicedb.dense.index import Index
from sluicedb.dense.joins.pairs import concatenate_pairs
from sluicedb.dense.joins.range_hits import RangeHits
from sluicedb.dense.joins.ranges import range_budget
from sluicedb.dense.partitioning import check_lists, check_partitionable

if TYPE_CHECKING:
    from distributed import Client

HIT_BYTES = 80  # a hit or a pair in three copies: as it arrived, joined to the others, and sorted


class ShardedIndex:
    """A read-only exact index whose rows are spread over a Dask cluster. Make one with `build` or `load`.

    Its ids and scores equal those of one `Index` of the same rows. If a worker dies, its shard is loaded again
    elsewhere, or the call raises `ShardLost`. Any number of threads may search. It is a context manager that closes.
    """

    def __init__(self, shards: ShardSet) -> None:
        self._shards, self._spec = shards, shards.settings.spec
        self._empty = Index(self.dim, self.metric, device="cpu")  # checks arguments, with the errors of an Index

    @classmethod
    def build(
        cls,
        vectors: PathLike | Sequence[PathLike] | VectorBatches,
        metric: Metric = "cosine",
        dtype: StorageType | None = None,
        device: DeviceLike = "auto",
        *,
        client: "Client",
        shards: int | None = None,
        column: str | None = None,
        vectors_on: Placement = "auto",
    ) -> Self:
        """Make an index of files that the workers read, or of arrays that the client sends.

        A lost shard is read again, so keep the files, or the arrays, unchanged.

        Parameters
        ----------
        vectors : path, list of paths, array of shape (n_rows, dim), or an iterable of such batches
            A path names a .npy file, a Parquet file or a folder of Parquet files, which every worker must see. Rows
            are numbered through the files in order.
        metric : "cosine", "dot", "l2" or "hamming"
        dtype : "float32", "float16", "bfloat16", "int8" or "uint8", optional
            By default float16 and bfloat16 keep their type, bits are uint8, and all else becomes float32.
        device : "auto", "cpu", "cuda" or "cuda:N"
            Each worker's device. With "auto" or "cuda", workers that see the same GPUs take them in turn.
        client : distributed.Client
            An ordinary, blocking client.
        shards : int, optional
            How many equal ranges of rows to make. The default is one for each worker that has joined.
        column : str, optional
            The Parquet column of vectors, if it is not named "vector", "embedding" or the like.
        vectors_on : "auto", "device", "host" or "disk"
            Where each worker keeps its vectors, as for `Index.build`.

        Returns
        -------
        ShardedIndex

        Raises
        ------
        InputError
            If there are no rows, the sources differ in width or type, or a vector cannot be stored.
        PathNotFoundError
            If a worker does not see a file.
        OutOfMemoryError
            If a shard would take its worker past Dask's `memory_limit`.
        ShardLost
            If no worker is available, or workers keep dying.
        """
        caller, count = WorkerCaller(client), None if shards is None else checks.positive(shards, "shards")
        metric = checks.metric_name(metric, checks.ALL_METRICS)
        stored = None if dtype is None else checks.storage_name(dtype, metric)
        paths = sources.as_paths(vectors)
        found = on_any_worker(caller, sources.from_files, paths, column) if paths else sources.from_arrays(vectors)
        settings = ShardSettings(sources.common_spec(found, metric, stored), str(device), vectors_on)
        return cls(ShardSet(caller, settings, [source.span for source in found], count))

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: DeviceLike = "auto",
        *,
        client: "Client",
        shards: int | None = None,
        vectors_on: Placement = "auto",
    ) -> Self:
        """Open what `save` wrote, on any number of workers.

        Parameters
        ----------
        path : str or Path
            The folder, which every worker must see.
        device : "auto", "cpu", "cuda" or "cuda:N"
            Each worker's device. With "auto" or "cuda", workers that see the same GPUs take them in turn.
        client : distributed.Client
            An ordinary, blocking client.
        shards : int, optional
            How many equal ranges of rows to make. The default is one for each worker that has joined.
        vectors_on : "auto", "device", "host" or "disk"
            Where each worker keeps its vectors, as for `Index.build`.

        Returns
        -------
        ShardedIndex

        Raises
        ------
        PathNotFoundError
            If the folder holds no sharded index.
        FormatError
            If a file is damaged or in a newer format.
        OutOfMemoryError, ShardLost
            As for `build`.
        """
        caller, count = WorkerCaller(client), None if shards is None else checks.positive(shards, "shards")
        spec, partition, spans = on_any_worker(caller, storage.read_manifest, str(local_path(path)))
        return cls(ShardSet(caller, ShardSettings(spec, str(device), vectors_on, partition), spans, count))

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return self._spec.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot", "l2" and "hamming"."""
        return self._spec.metric

    @property
    def dtype(self) -> str:
        """How the vectors are stored: as "float32", "float16", "bfloat16", "int8" or "uint8"."""
        return self._spec.dtype

    @property
    def row_count(self) -> int:
        """How many rows there are, which is the length of a mask."""
        return self._shards.rows[-1].stop

    def __len__(self) -> int:
        return self.row_count

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("a sharded index cannot be pickled or copied; use save and ShardedIndex.load")

    def __repr__(self) -> str:
        count = len(self._shards.rows)
        return f"<ShardedIndex: {len(self):,} x {self.dim} {self.dtype}, {self.metric}, in {count} shards>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def search(
        self,
        queries: VectorsLike,
        k: int = 10,
        *,
        exclude: RowFilter | None = None,
        only: RowFilter | None = None,
        groups: AnyArray | None = None,
        recall: float | None = None,
    ) -> Hits:
        """Find the best k rows for one query, or for each of a batch. They are exact unless `recall` is given.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
        k : int
            Hits for each query.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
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
        InputError, RowIndexError, OutOfMemoryError
            As for `Index.search`.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        k, (batch, single) = min(checks.positive(k, "k"), len(self)), self._check_queries(queries)
        labels = None if groups is None else to_numpy(check_labels(groups, "groups", len(self), "rows"))
        filters = self._split_filters(exclude, only)
        scores, ids = scatter_gather.nearest(self._shards, batch, k, filters, labels, checks.recall(recall))
        if single:
            scores, ids = scores[ids >= 0], ids[ids >= 0]
        return Hits(like(scores, queries), like(ids, queries))

    def search_range(
        self, queries: VectorsLike, threshold: float, *, exclude: RowFilter | None = None, only: RowFilter | None = None
    ) -> Hits | RangeHits:
        """Find every row that scores `threshold` or better.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
        threshold : float
            The worst score to return. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.

        Returns
        -------
        Hits or RangeHits
            One for a single query, and a list for a batch. Each is best first.

        Raises
        ------
        OutOfMemoryError
            If the hits would not fit in the client's memory.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        (batch, single), threshold = self._check_queries(queries), self._check_threshold(threshold)
        shard_filters, budget = self._split_filters(exclude, only), range_budget(len(batch), HIT_BYTES)
        found = [tuple(ranking.NO_HITS)]
        for part in slices(len(batch), scatter_gather.batch_size(self._shards)):
            pieces = []
            for piece in scatter_gather.range_hits(self._shards, batch[part], threshold, shard_filters, len(self)):
                budget.spend(len(piece.ids), part.stop / (len(batch) + 1))
                pieces.append(piece)
            positions, scores, ids = ranking.concatenate(pieces)
            order = np.lexsort((ids, (positions << 32) + ranking.score_keys(scores, self.metric)))
            sizes = np.bincount(positions, minlength=part.stop - part.start)
            found.append((sizes, scores[order], ids[order]))
        sizes, scores, ids = (like(np.concatenate(parts), queries) for parts in zip(*found, strict=True))
        results = RangeHits(scores, ids, sizes)
        return results[0] if single else results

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
            The worst score to return. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
        recall : float, optional
            The share of the exact pairs that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        Pairs
            Sorted by `left` and then `right`.

        Raises
        ------
        OutOfMemoryError
            If the pairs would not fit in the client's memory. `pair_batches` has no such limit.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        # The share that is done reaches 1 before the last piece, and an error must not call its count final.
        pieces = ((piece, min(done, 0.999)) for piece, done in self._pair_pieces(threshold, exclude, only, recall))
        left, right, scores = concatenate_pairs(pieces, HIT_BYTES)
        order = np.lexsort((right, left))
        return with_row_count(Pairs(left[order], right[order], scores[order]), len(self))

    def pair_batches(
        self,
        threshold: float,
        *,
        exclude: RowFilter | None = None,
        only: RowFilter | None = None,
        recall: float | None = None,
    ) -> Iterator[Pairs]:
        """Find the same pairs as `pairs`, in pieces of bounded size.

        Parameters
        ----------
        threshold : float
            The worst score to return. It is rounded to float32.
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider.
        recall : float, optional
            The share of the exact pairs that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        iterator of Pairs
            In no promised order.

        Raises
        ------
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        pieces = self._pair_pieces(threshold, exclude, only, recall)
        return (with_row_count(piece, len(self)) for piece, _ in pieces if len(piece.left))

    def knn_graph(self, k: int, *, recall: float | None = None) -> Hits:
        """Find the k best other rows for each row.

        Parameters
        ----------
        k : int
            Neighbours for each row.
        recall : float, optional
            The share of the exact neighbours that is enough, on average. It saves time once `partition` is called.

        Returns
        -------
        Hits
            Of shape (n_rows, min(k, n_rows - 1)), best first.

        Raises
        ------
        OutOfMemoryError
            If the graph would not fit in the client's memory.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        return scatter_gather.knn_graph(
            self._shards, min(checks.positive(k, "k"), len(self) - 1), checks.recall(recall)
        )

    def gather(self, rows: RowNumbers) -> ArrayOrTensor:
        """Copy the stored vectors of some rows to the client.

        Parameters
        ----------
        rows : int or array of row numbers

        Returns
        -------
        array of shape (*rows.shape, dim)
            In the order asked.

        Raises
        ------
        RowIndexError
            If a row does not exist.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        array = checks.listing(rows, "rows", len(self))
        numbers = to_numpy(checks.row_numbers(array.reshape(-1), len(self), "rows"))
        return like(scatter_gather.gather(self._shards, numbers).reshape(*array.shape, self.dim), rows)

    def partition(self, lists: int | None = None) -> None:
        """Cluster each shard's rows into lists, so that a search with `recall` can read only those near its query.

        `save` stores the lists, and a shard that is loaded again gets them too. Searches without `recall` stay exact.

        Parameters
        ----------
        lists : int, optional
            How many in each shard, up to 32,000. By default it follows the shard's number of rows.

        Raises
        ------
        InputError
            If the vectors are bytes or bits.
        OutOfMemoryError
            If a worker has no room for a second copy of its sketches.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        check_partitionable(self._spec)
        self._shards.partition(storage.PartitionSettings(check_lists(lists)))

    def save(self, path: PathLike) -> None:
        """Have the workers write their shards into a folder. If this fails, the index that was there is kept.

        Parameters
        ----------
        path : str or Path
            A folder that all workers share. It is made if its parent exists.

        Raises
        ------
        PathExistsError
            If the folder holds another program's file named "manifest".
        PathNotFoundError
            If the workers do not all see the same folder.
        ShardLost
            If a worker died and its shard could not be loaded again.
        """
        shards, folder, token = self._shards, str(local_path(path)), storage.new_save_token()
        files = {f"{token}-{at}.sluice": len(rows) for at, rows in enumerate(shards.rows)}
        spans = [storage.shard_span(folder, name, rows) for name, rows in files.items()]
        on_any_worker(shards.caller, storage.prepare, folder)
        try:
            shards.call(Shard.save, {at: (span.source,) for at, span in enumerate(spans)})
            on_any_worker(shards.caller, storage.commit, folder, self._spec, shards.settings.partition, files)
        except Exception:
            with suppress(Exception):
                on_any_worker(shards.caller, storage.abandon, folder, files)
            raise
        old = shards.spans[0]  # an index that was loaded from this folder has just had its source deleted
        if old.read is spans[0].read and not on_any_worker(shards.caller, os.path.exists, old.source):
            shards.replace_source(spans)

    def shards(self) -> list[ShardInfo]:
        """Describe each shard, after loading any that is known to be lost.

        Returns
        -------
        list of ShardInfo
            In order of row.
        """
        return self._shards.info()

    def rebalance(self) -> None:
        """Spread the shards evenly again, after a worker was replaced or more joined. Searches go on meanwhile."""
        self._shards.rebalance()

    def close(self) -> None:
        """Free the shards. That also happens when the index is collected, or its client ends."""
        self._shards.close()

    def _check_queries(self, queries: VectorsLike) -> tuple[NDArray[np.float32], bool]:
        """Return the queries as a float32 batch on the host, and whether they were a single vector."""
        array = to_numpy(as_array(queries, "queries"))
        self._empty.search(array)
        batch = checks.matrix(array, self.dim, "queries")
        return batch.astype(np.float32, copy=False), array.ndim == 1 and len(batch) == 1

    def _check_threshold(self, threshold: float) -> float:
        """Return a scalar of NumPy or torch as Python's number, which any worker can unpickle."""
        self._empty.pair_batches(threshold)
        return float(threshold.item()) if hasattr(threshold, "item") else threshold

    def _split_filters(self, exclude: RowFilter | None, only: RowFilter | None) -> list[ShardFilter]:
        return scatter_gather.split_filters(self._shards.rows, only=only, exclude=exclude)

    def _pair_pieces(
        self, threshold: float, exclude: RowFilter | None, only: RowFilter | None, recall: float | None
    ) -> Iterator[tuple[Pairs, float]]:
        threshold = self._check_threshold(threshold)
        return scatter_gather.pair_pieces(
            self._shards, threshold, self._split_filters(exclude, only), checks.recall(recall)
        )
