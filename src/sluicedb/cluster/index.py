"""The sharded index: the calls of `Index`, checked on the client and answered by every shard."""

import os
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.cluster import filters, scatter_gather, sources, storage
from sluicedb.cluster.calls import Caller
from sluicedb.cluster.placement import ShardInfo, Shards, anywhere
from sluicedb.cluster.shard import Settings, Shard
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, like, to_numpy
from sluicedb.core.errors import InputTypeError
from sluicedb.core.files.paths import local_path
from sluicedb.core.results import Hits, Pairs
from sluicedb.dense.groups import check_labels
from sluicedb.dense.index import Index
from sluicedb.dense.joins import concatenate_pairs, range_budget, split_by_query

HIT_BYTES = 80  # a hit or a pair as it arrived, then joined to the others, then sorted


class ShardedIndex:
    """A read-only exact index whose rows are spread over a Dask cluster. It answers as one `Index` of them would.

    If a worker dies, its shard is loaded again elsewhere, or the call raises ShardLost. Many threads may search.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards, self._spec = shards, shards.settings.spec
        self._empty = Index(self.dim, self.metric, device="cpu")  # refuses what a search of all the rows would

    @classmethod
    def build(
        cls,
        vectors: Any,
        metric: str = "cosine",
        dtype: Any = None,
        device: Any = "auto",
        *,
        client: Any,
        shards: int | None = None,
        column: str | None = None,
        vectors_on: str = "auto",
    ) -> Self:
        """An index of .npy files, Parquet files or folders of Parquet files, or of whatever `Index.build` takes.

        Rows are numbered through the files in order, and split evenly among `shards`, by default one for each worker.
        `column` names the vectors in Parquet. A lost shard is read again, so keep the files, or the array, unchanged.
        """
        caller, count = Caller(client), _shard_count(shards)
        metric, dtype = checks.metric_name(metric), None if dtype is None else checks.storage_name(dtype)
        paths = sources.paths_of(vectors)
        found = sources.of_arrays(vectors) if paths is None else anywhere(caller, sources.of_files, paths, column)
        settings = Settings(sources.common_spec(found, metric, dtype), str(device), vectors_on)
        return cls(Shards(caller, settings, [source.span for source in found], count))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Any = "auto",
        *,
        client: Any,
        shards: int | None = None,
        vectors_on: str = "auto",
    ) -> Self:
        """Open what `save` wrote, on any number of workers. Raises FormatError if a file is damaged or too new."""
        caller, count = Caller(client), _shard_count(shards)
        spec, spans = anywhere(caller, storage.read_manifest, str(local_path(path)))
        return cls(Shards(caller, Settings(spec, str(device), vectors_on), spans, count))

    @property
    def dim(self) -> int:
        return self._spec.dim

    @property
    def metric(self) -> str:
        return self._spec.metric

    @property
    def dtype(self) -> str:
        return self._spec.dtype

    @property
    def row_count(self) -> int:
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def search(self, queries: Any, k: int = 10, *, exclude: Any = None, only: Any = None, groups: Any = None) -> Hits:
        """The exact best k rows for one query or for each of a batch, as in `Index.search`."""
        k, (batch, single) = min(checks.positive(k, "k"), len(self)), self._queries(queries)
        labels = None if groups is None else to_numpy(check_labels(self, groups))  # type: ignore[arg-type]
        scores, ids = scatter_gather.nearest(self._shards, batch, k, self._filters(exclude, only), labels)
        if single:
            scores, ids = scores[ids >= 0], ids[ids >= 0]
        return Hits(like(scores, queries), like(ids, queries))

    def search_range(
        self, queries: Any, threshold: float, *, exclude: Any = None, only: Any = None
    ) -> Hits | list[Hits]:
        """Every row that scores `threshold` or better, best first: a Hits for one query, and a list for a batch."""
        (batch, single), threshold = self._queries(queries), self._threshold(threshold)
        parts, budget = self._filters(exclude, only), range_budget(len(batch), HIT_BYTES)
        results: list[Hits] = []
        for part in scatter_gather.range_batches(self._shards, len(batch)):
            pieces = []
            for found in scatter_gather.matches(self._shards, batch[part], threshold, parts, len(self)):
                budget.spend(len(found.ids), part.stop / (len(batch) + 1))
                pieces.append(found[:3])
            asked, scores, ids = map(np.concatenate, zip(*pieces, strict=True))
            order = np.lexsort((ids, scores if self.metric == "l2" else -scores, asked))
            sizes = np.bincount(asked, minlength=part.stop - part.start)
            results += map(Hits, *(split_by_query(like(values[order], queries), sizes) for values in (scores, ids)))
        return results[0] if single else results

    def pairs(self, threshold: float, *, exclude: Any = None, only: Any = None) -> Pairs:
        """Each pair of rows that scores `threshold` or better, once, sorted by `left` and then `right`."""
        pieces = ((piece, min(done, 0.999)) for piece, done in self._pair_pieces(threshold, exclude, only))
        left, right, scores = concatenate_pairs(pieces, HIT_BYTES)
        order = np.lexsort((right, left))
        return Pairs(left[order], right[order], scores[order])

    def pair_batches(self, threshold: float, *, exclude: Any = None, only: Any = None) -> Iterator[Pairs]:
        """The same pairs in pieces of bounded size, in no promised order."""
        return (piece for piece, _ in self._pair_pieces(threshold, exclude, only) if len(piece.left))

    def knn_graph(self, k: int) -> Hits:
        """For each row, the k best other rows."""
        return scatter_gather.knn_graph(self._shards, min(checks.positive(k, "k"), len(self) - 1))

    def gather(self, rows: Any) -> Array:
        """Copies of the stored vectors of some rows, in the order and shape asked."""
        array = checks.listing(rows, "rows", len(self))
        numbers = to_numpy(checks.row_numbers(array.reshape(-1), len(self), "rows"))
        return like(scatter_gather.gather(self._shards, numbers).reshape(*array.shape, self.dim), rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the shards into a folder that the workers share. If this fails, what it held is still there."""
        shards, folder, token = self._shards, str(local_path(path)), storage.new_token()
        spans = [storage.shard_span(folder, f"{token}-{at}.sluice", len(rows)) for at, rows in enumerate(shards.rows)]
        anywhere(shards.caller, storage.prepare, folder)
        try:
            shards.ask(Shard.save, {at: (span.source,) for at, span in enumerate(spans)})
            anywhere(shards.caller, storage.commit, folder, self._spec, spans)
        except Exception:
            with suppress(Exception):
                anywhere(shards.caller, storage.abandon, folder, spans)
            raise
        if storage.is_shard(old := shards.spans[0]) and not anywhere(shards.caller, os.path.exists, old.source):
            shards.read_from(spans)  # it was loaded from the files that it has just replaced

    def shards(self) -> list[ShardInfo]:
        """Each shard's rows, worker, device and memory. Any that is known to be lost is loaded first."""
        return self._shards.info()

    def rebalance(self) -> None:
        """Spread the shards evenly again, after a worker was replaced or more joined."""
        self._shards.rebalance()

    def close(self) -> None:
        """Free the shards. That also happens when the index is collected, or its client ends."""
        self._shards.close()

    def _queries(self, queries: Any) -> tuple[NDArray[np.float32], bool]:
        array = to_numpy(as_array(queries, "queries"))
        self._empty.search(array)
        batch = checks.matrix(array, self.dim, "queries")
        return batch.astype(np.float32, copy=False), array.ndim == 1 and len(batch) == 1

    def _threshold(self, threshold: Any) -> Any:
        self._empty.pair_batches(threshold)
        return threshold.item() if hasattr(threshold, "item") else threshold

    def _filters(self, exclude: Any, only: Any) -> list[filters.Filter]:
        return filters.split(self._shards.rows, only=only, exclude=exclude)

    def _pair_pieces(self, threshold: float, exclude: Any, only: Any) -> Iterator[tuple[Pairs, float]]:
        return scatter_gather.pair_pieces(self._shards, self._threshold(threshold), self._filters(exclude, only))


def _shard_count(shards: Any) -> int | None:
    return None if shards is None else checks.positive(shards, "shards")
