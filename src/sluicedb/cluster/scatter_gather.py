"""Send each kind of search to all shards, a bounded batch at a time, and merge their answers on the client.

A row scores the same bits in any shard. Shards are in order of row, and each gives its hits in order, so a merge
that keeps the earlier of equal scores gives what one index of all the rows would.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb import ops
from sluicedb.cluster.placement import ShardSet
from sluicedb.cluster.shard import PackedRows, Shard, ShardFilter
from sluicedb.core import ranking
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.filters import RowFilter, check_filter, distinct_rows
from sluicedb.core.memory import FEWER_HITS, FEWER_ROWS, require
from sluicedb.core.progress import progress
from sluicedb.core.ranking import FlatHits
from sluicedb.core.results import Hits, Pairs
from sluicedb.core.sizes import cdiv, slices
from sluicedb.dense.joins.graph import require_graph
from sluicedb.dense.joins.pieces import PIECE_HITS, PIECE_QUERIES

MESSAGE_COMPONENTS = 2**22  # the most vector components in one message
MERGED_HITS = 2**22  # the most hits that the client merges at a time
MERGE_BYTES, GROUPED_MERGE_BYTES = 48, 128  # for each of those hits, at the peak


def nearest(
    shards: ShardSet, queries: NDArray[Any], k: int, filters: list[ShardFilter], labels: NDArray[Any] | None = None,
    recall: float | None = None,
) -> Hits:  # fmt: skip
    """The best k rows, or with `labels` the best k groups, as padded [queries, k]. `k` is at most the row count."""
    count, metric, shard_count = len(queries) * k, shards.settings.spec.metric, len(shards.rows)
    merged_hits = min(count * shard_count, max(MERGED_HITS, k * shard_count))
    scratch = merged_hits * (MERGE_BYTES if labels is None else GROUPED_MERGE_BYTES)
    require(12 * count + scratch, f"{count:,} hits", FEWER_HITS)
    hits = ranking.padding(len(queries), k, metric)
    groups = [None if labels is None else labels[rows.start : rows.stop] for rows in shards.rows]
    for part in slices(len(queries), batch_size(shards, MERGED_HITS // (k * shard_count))):
        arguments = {shard: (queries[part], k, filters[shard], groups[shard], recall) for shard in range(shard_count)}
        answers = list(shards.call(Shard.search, arguments).values())
        best = _best_rows(answers, k, metric) if labels is None else _best_groups(answers, k, metric, labels)
        hits.scores[part], hits.ids[part] = best
    return hits


def _best_rows(answers: Sequence[Hits], k: int, metric: str) -> Hits:
    """Select from the shards' padded hits. `ranking.merge` would sort them all, which takes several times as long."""
    scores, ids = map(np.hstack, zip(*answers, strict=True))
    best_scores, columns = ops.topk(scores, k, largest=metric not in DISTANCES)
    return Hits(best_scores, np.take_along_axis(ids, columns, axis=1))


def _best_groups(answers: Sequence[Hits], k: int, metric: str, labels: NDArray[Any]) -> Hits:
    """Merge the shards' best groups, of which several may be the same group.

    A shard's k-th group proves that there are k groups as good, so hits that are worse are dropped before the sort.
    """
    keys = [ranking.score_keys(hits.scores, metric) for hits in answers]  # lower is better
    kth = [each[:, -1:] for each in keys if each.shape[1] == k]
    worst = np.min(kth, axis=0) if kth else np.inf
    kept = ((scores, np.where(key <= worst, ids, -1)) for (scores, ids), key in zip(answers, keys, strict=True))
    merged = ranking.merge([FlatHits.from_padded(*hits) for hits in kept], metric)
    numbered = np.unique(labels[merged.ids], return_inverse=True)[1]
    return merged.best_of_groups(numbered).first(k).to_padded(len(keys[0]), k, metric)


def gather(shards: ShardSet, rows: NDArray[np.int64]) -> NDArray[Any]:
    """Fetch the stored vectors of some rows, as [rows, dim]."""
    spec = shards.settings.spec
    require(len(rows) * spec.row_bytes, "the vectors", FEWER_ROWS, spare=16 * MESSAGE_COMPONENTS)
    vectors = np.empty((len(rows), spec.dim), numpy_dtype(spec.dtype))
    for part in slices(len(rows), MESSAGE_COMPONENTS // spec.dim):
        shard_of_row, local_rows = _locate(shards, rows[part])
        arguments = {int(shard): (local_rows[shard_of_row == shard],) for shard in np.unique(shard_of_row)}
        for shard, found in shards.call(Shard.gather, arguments).items():
            vectors[part][shard_of_row == shard] = found
    return vectors


def knn_graph(shards: ShardSet, k: int, recall: float | None = None) -> Hits:
    """Find each row's k best other rows, by fetching batches of rows and searching for them."""
    count = shards.rows[-1].stop
    require_graph(count, k)
    graph = ranking.padding(count, k, shards.settings.spec.metric)
    with progress("Finding neighbours", count) as advance:
        for part in slices(count if k else 0, batch_size(shards, PIECE_HITS // (k + 1))):
            rows = np.arange(part.start, part.stop)
            scores, ids = nearest(shards, gather(shards, rows), k + 1, [{} for _ in shards.rows], None, recall)
            graph.scores[part], graph.ids[part] = ranking.without_self(scores, ids, rows)
            advance(len(rows))
    return graph


def range_hits(
    shards: ShardSet, queries: NDArray[Any], threshold: float, filters: list[ShardFilter], extent: int,
    recall: float | None = None,
) -> Iterator[FlatHits]:  # fmt: skip
    """Yield the hits among the first `extent` rows of each shard, in pieces of bounded size and in no order.

    A shard answers as many queries as fill one piece, and is asked again for the rest.
    """
    done = dict.fromkeys(range(len(filters)), 0)  # how many queries each shard has answered
    while busy := [shard for shard in done if done[shard] < len(queries)]:
        arguments = {shard: (queries[done[shard] :], threshold, filters[shard], extent, recall) for shard in busy}
        for shard, (hits, answered) in shards.call(Shard.range_hits, arguments).items():
            yield hits._replace(queries=hits.queries + done[shard])
            done[shard] += answered


def pair_pieces(
    shards: ShardSet, threshold: float, filters: list[ShardFilter], recall: float | None
) -> Iterator[tuple[Pairs, float]]:
    """Yield pieces of the pairs, each with the share of the work that is done.

    The shards' rows are interleaved: row 0 of every shard, then row 1, and so on. Each row is searched for among the
    rows before it in that order. So the work is a triangle, and at every step all shards have the same amount.
    """
    longest, count = len(shards.rows[0]), len(shards.rows)
    stride = cdiv(longest, 32)  # extents are rounded up to this, so that there are few and search plans are reused
    for part in slices(longest, max(1, batch_size(shards) // count)):
        rows = np.concatenate([eligible_rows(*shard, part) for shard in zip(filters, shards.rows, strict=True)])
        extent = cdiv(part.stop, stride) * stride
        for hits in range_hits(shards, gather(shards, rows), threshold, filters, extent, recall):
            ends = rows[hits.queries], hits.ids
            query_order, hit_order = (local * count + shard for shard, local in (_locate(shards, end) for end in ends))
            kept = hit_order < query_order
            yield Pairs(np.minimum(*ends)[kept], np.maximum(*ends)[kept], hits.scores[kept]), (part.stop / longest) ** 2


def batch_size(shards: ShardSet, most: int = PIECE_QUERIES) -> int:
    """How many queries to send at a time: `most`, or fewer if they would not fit one message."""
    return max(1, min(most, MESSAGE_COMPONENTS // shards.settings.spec.dim))


def _locate(shards: ShardSet, rows: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Each row's shard, and its row number within that shard."""
    starts = np.array([shard.start for shard in shards.rows])
    shard_of_row = starts.searchsorted(rows, side="right") - 1
    return shard_of_row, rows - starts[shard_of_row]


def split_filters(shards: list[range], **given: RowFilter | None) -> list[ShardFilter]:
    """Check `exclude` and `only`, which name rows of the whole index, and give each shard its own part of them."""
    count, filters = shards[-1].stop, [ShardFilter() for _ in shards]
    for name, value in given.items():
        if value is not None:
            array = to_numpy(check_filter(value, name, count))
            array = array if array.dtype == bool else distinct_rows(array, count)
            for shard_filter, rows in zip(filters, shards, strict=True):
                shard_filter[name] = _pack_rows(array, rows)
    return filters


def eligible_rows(shard_filter: ShardFilter, shard: range, part: slice) -> NDArray[np.int64]:
    """The rows in one part of a shard that pass its filter, as row numbers of the whole index."""
    rows = np.arange(part.start, min(part.stop, len(shard)))
    for name, named in shard_filter.items():
        rows = rows[named.contains(rows) == (name == "only")]
    return rows + shard.start


def _pack_rows(array: NDArray[Any], rows: range) -> PackedRows:
    """Cut one shard's part out of a mask, or out of rising row numbers."""
    if array.dtype == bool:
        return PackedRows(np.packbits(array[rows.start : rows.stop]))
    start, stop = array.searchsorted([rows.start, rows.stop])
    return PackedRows((array[start:stop] - rows.start).astype(np.int32))
