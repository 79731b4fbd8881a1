"""What a worker does, without Dask, so that it runs on every device."""

import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from cluster_fixtures import tied
from helpers import WIDTH, assert_same, expected, mask_of
from partition_fixtures import topics

from sluicedb import reference
from sluicedb.cluster import scatter_gather, shard, sources
from sluicedb.cluster.shard import Shard, ShardSettings
from sluicedb.cluster.storage import PartitionSettings
from sluicedb.core.results import Hits
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.joins import pieces as joins


def test_a_shard_answers_with_the_row_numbers_of_the_whole_index(device, rng, sized):
    count = sized(3000, 60)
    vectors, rows = tied(rng, count), range(count // 3, count)
    held = Shard()
    held.begin(
        ShardSettings(VectorSpec(WIDTH, "cosine", "float32"), device, "auto"), rows, local_rank=0, free_bytes=np.inf
    )
    held.fill(
        sources.spans_to_send([source.span for source in sources.from_arrays([vectors[:-9], vectors[-9:]])], rows)
    )
    assert held.finish()[1].startswith(device)

    only, queries = rng.random(count) < 0.7, vectors[-2:]
    own = scatter_gather.split_filters([range(rows.start), rows], only=only, exclude=[0, count - 1])[1]
    eligible = only & mask_of(rows[:-1], count)
    assert_same(held.search(queries, 5, own), expected(vectors, queries, 5, "cosine", eligible))
    np.testing.assert_array_equal(held.gather(np.array([3, 0])), vectors[[rows[3], rows[0]]])

    (found, _), extent = held.range_hits(queries, 0.1, own, len(rows) // 2), rows[len(rows) // 2]
    scores = reference.wide_scores(vectors, queries, "cosine").astype(np.float32)
    want = np.argwhere(((scores >= np.float32(0.1)) & eligible)[:, :extent])
    assert len(want) and sorted(zip(found.queries, found.ids, strict=True)) == list(map(tuple, want))
    np.testing.assert_array_equal(found.scores, scores[found.queries, found.ids])


@pytest.mark.parametrize(
    ("asked", "found", "want"),
    [
        ("auto", "cuda:0", ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda", "cuda:0", ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda:1", "cuda:1", ["cuda:1"] * 3),
        ("auto", "cpu", ["auto"] * 3),
    ],
)
def test_workers_take_two_gpus_in_turn(monkeypatch, asked, found, want):
    monkeypatch.setattr(shard, "choose", lambda device: (None, found))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 2)))
    assert [shard.pick_device(asked, rank) for rank in range(3)] == want


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("shard_count", [1, 2, 16])
def test_the_merge_takes_no_more_memory_than_its_guard_counts(monkeypatch, shard_count, grouped):
    """Every score is equal and every row is a group of its own, so no hit can be dropped early."""
    queries, k, counted = np.ones((2000, 1), np.float32), 20, []
    rows = [range(first, first + k) for first in range(0, shard_count * k, k)]

    def call(method, arguments):
        return {at: Hits(np.tile(queries, k), np.tile(rows[at], (len(queries), 1))) for at in arguments}

    def search():
        labels = np.arange(shard_count * k) if grouped else None
        return scatter_gather.nearest(shards, queries, k, [{}] * shard_count, labels)

    shards = SimpleNamespace(
        rows=rows, call=call, settings=ShardSettings(VectorSpec(1, "dot", "float32"), "cpu", "auto")
    )
    monkeypatch.setattr(scatter_gather, "require", lambda size, *_: counted.append(size))
    assert (search().ids == np.arange(k)).all()
    tracemalloc.start()
    search()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= counted[-1] <= 3 * peak


def test_a_filter_is_split_beyond_32_bits():
    shards = [range(2**31 - 1), range(2**31 - 1, 2**32 - 2), range(2**32 - 2, 2**32 + 9)]
    parts = scatter_gather.split_filters(shards, only=[2**32 + 1, 5, 2**31 - 1, 5], exclude=None)
    found = [
        scatter_gather.eligible_rows(part, rows, slice(0, 10)).tolist()
        for part, rows in zip(parts, shards, strict=True)
    ]
    assert found == [[5], [2**31 - 1], [2**32 + 1]]


@pytest.mark.compiled
def test_probed_ranges_come_in_pieces_of_whole_queries(device, rng, probing, monkeypatch):
    vectors, held = topics(rng, 6000), Shard()
    vectors[::15] = vectors[0]  # more copies than any probe asks for
    settings = ShardSettings(VectorSpec(vectors.shape[1], "cosine", "float32"), device, "auto", PartitionSettings(None))
    held.begin(settings, range(6000), local_rank=0, free_bytes=np.inf)
    held.fill([source.span for source in sources.from_arrays([vectors])])
    held.finish()
    with pytest.raises(MemoryError, match="memory_limit"):
        held.partition(PartitionSettings(9), free_bytes=1000)

    def all_hits(recall):
        done, found, calls = 0, [], 0
        while done < 300:
            hits, answered = held.range_hits(vectors[done:300], 0.7, {}, 6000, recall)
            found += zip((hits.queries + done).tolist(), hits.ids.tolist(), strict=True)
            done, calls = done + answered, calls + 1
        return sorted(found), calls

    (exact, _), (whole, _) = all_hits(None), all_hits(0.8)
    assert set(whole) < set(exact) and len(whole) >= 0.79 * len(exact)
    monkeypatch.setattr(joins, "PIECE_HITS", 1000)
    in_pieces, calls = all_hits(0.8)
    assert in_pieces == whole and calls > 1
