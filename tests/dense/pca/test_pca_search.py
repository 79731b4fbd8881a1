"""Every kind of search gives the reference's answer in every tier of a table that has a PCA sketch."""

import numpy as np
import pca_fixtures
import pytest
from dense_answers import assert_graph, assert_groups, assert_pairs, assert_ranges, score_at, score_of_pair
from dense_fixtures import HISTORIES, SPECS, churned
from helpers import METRICS, Model, assert_answers, assert_exact, assert_same, compiled, expected, mask_of, plans
from pca_fixtures import NARROW, WIDE, build, make, pca_tiers

from sluicedb import Index, reference
from sluicedb.cluster import scatter_gather, sources
from sluicedb.cluster.shard import Shard, ShardSettings
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit

pytestmark = pytest.mark.usefixtures("few_rows_suffice")


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", pca_fixtures.CORPORA)
def test_hard_corpora(device, rng, name, metric):
    rows, queries = make(name, rng, 1001, 9)
    index, model = build(rows, metric, device), Model(rows, metric)
    assert_exact(index, rows, queries, 10)
    assert assert_ranges(index, model, queries[:2], score_at(model, queries[0], 20))[0] >= 20


@pytest.mark.sanitize
@pytest.mark.parametrize(("metric", "dtype"), SPECS)
def test_metrics_and_storage_types(device, sized, rng, metric, dtype):
    rows, queries = make("outlier_rows", rng, sized(2001, 301), sized(5, 2), dtype=dtype)
    assert_exact(build(rows, metric, device), rows, queries, 10)


@pytest.mark.kernels
@pytest.mark.compiled
def test_sizes_of_batch_and_k(device, rng):
    """These reach each tile of a GPU, both ways to project queries, and AMX with whole and ragged blocks."""
    rows, queries = make("outlier_rows", rng, 3001, 11)
    index, model = build(rows, "l2", device), Model(rows, "l2")
    for batch, k in (1, 1), (8, 10), (33, 300), (100, 3), (200, 10), (530, 3), (2, 3002):
        asked = rng.choice(queries, batch)
        assert_answers(index, asked, k, model.search(asked, k))


@pytest.mark.kernels
@pytest.mark.parametrize("share", [compiled(0), compiled(0.002), 0.2, 0.8])
def test_filters(device, sized, rng, share):
    """Outliers are candidates of every query, and still only the allowed ones may be returned."""
    rows, queries = make("outlier_rows", rng, sized(3001, 301), sized(9, 2))
    eligible = rng.random(len(rows)) < share
    eligible[[0, 7, -1]] = share > 0, False, False
    assert_exact(build(rows, "dot", device), rows, queries, 10, eligible, only=eligible)


@pytest.mark.compiled
def test_a_filter_that_leaves_only_the_worst_rows(device, rng):
    """A GPU reads the other rows as zeros, which beat all that are allowed."""
    rows, queries = make("embeddings", rng, 3001, 1)
    scores = reference.wide_scores(rows, queries, "dot")[0]
    eligible = scores < np.quantile(scores, 0.52)
    assert_exact(build(rows, "dot", device), rows, queries, 300, eligible, only=eligible)


@pytest.mark.parametrize("history", HISTORIES)
def test_updates_deletes_and_compaction(device, sized, rng, history):
    rows, queries = make("outlier_rows", rng, sized(2001, 301), sized(5, 1))
    index, model = churned(rng, rows, "l2", device, history)
    assert pca_tiers(index)
    assert_answers(index, queries, 10, model.search(queries, 10))


@pytest.mark.parametrize("metric", ["cosine", compiled("dot")])
def test_outliers_that_are_added_between_searches(device, sized, rng, metric):
    """A GPU lists the outliers. A later search must extend that list, and an earlier snapshot must not overrun."""
    rows, _ = make("embeddings", rng, sized(1001, 301), 1)
    index, strangers = Index.build(rows[:1], metric, device=device), 3 * rows[:3, ::-1]
    index.add(rows[1:])
    before, table = index.snapshot(), index._version.table
    for count in range(sized(3, 1)):
        assert_exact(index, np.concatenate([rows, strangers[:count]]), strangers[count, None], 3)
        index.add(strangers[count, None])
    assert index._version.table is table and table.pca.outliers[len(rows)]
    assert_exact(index, np.concatenate([rows, strangers[: count + 1]]), strangers[:1], 3)
    assert_exact(before, rows, strangers[:1], 3)


@pytest.mark.compiled
def test_groups(device, rng):
    rows, queries = make("outlier_rows", rng, 2001, 3)
    groups, allowed = rng.integers(60, size=len(rows)), rng.random(len(rows)) < 0.7
    assert_groups(build(rows, "cosine", device), Model(rows, "cosine"), queries, 5, groups, allowed, only=allowed)


@pytest.mark.parametrize("share", [compiled(0.3), 0.8])
def test_a_filtered_range_search(device, sized, rng, share):
    rows, queries = make("outlier_rows", rng, sized(2001, 301), sized(9, 1))
    index, model, allowed = build(rows, "l2", device), Model(rows, "l2"), rng.random(len(rows)) < share
    assert assert_ranges(index, model, queries, score_at(model, queries[0], 60), allowed, only=allowed)[0]


@pytest.mark.compiled
@pytest.mark.parametrize(("name", "metric"), [("outlier_rows", "dot"), ("duplicates", "l2"), ("embeddings", "cosine")])
def test_pairs_and_graphs(device, rng, name, metric):
    index, model = churned(rng, make(name, rng, 301, 1)[0], metric, device)
    assert pca_tiers(index)
    assert assert_pairs(index, model, score_of_pair(model, 200)) >= 200
    assert_graph(index, model, 4)


@pytest.mark.compiled
def test_searchers(device, rng):
    rows, queries = make("outlier_rows", rng, 2001, 3)
    index, model, few = build(rows, "l2", device), Model(rows, "l2"), [7, 8, 2000]
    for plan, searcher in [(plan, index.searcher(3, 10)) for plan in plans(index)]:
        assert_same(searcher(queries), model.search(queries, 10), plan)
        assert_same(searcher(queries, only=few), model.search(queries, 10, mask_of(few, len(rows))), plan)
        assert_same(searcher(queries, exclude=few), model.search(queries, 10, ~mask_of(few, len(rows))), plan)
        hits = searcher(queries * np.float32([[1], [np.nan], [1]]))
        assert searcher.status.tolist() == [0, 1, 0] and (hits.ids[1] == -1).all()
        assert_same((hits.scores[::2], hits.ids[::2]), model.search(queries[::2], 10), plan)


@pytest.mark.gpu
def test_a_graph_captures_a_searcher(rng, torch):
    rows, queries = make("outlier_rows", rng, 2001, 6)
    index, given = build(rows, "l2", "cuda"), torch.ones(3, NARROW, device="cuda")
    for plan in plans(index):
        searcher, graph = index.searcher(3, 10), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hits = searcher(given)
        for batch in np.split(queries, 2):
            given.copy_(torch.tensor(batch))
            graph.replay()
            assert_same(hits, expected(rows, batch, 10, "l2"), plan)


@pytest.mark.compiled
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_bad_query_is_named(device, rng, bad):
    rows, queries = make("embeddings", rng, 501, 9)
    index, queries[6, 3] = build(rows, "dot", device), bad
    for _ in plans(index):
        with pytest.raises(ValueError, match=r"queries\[6\]"):
            index.search(queries)


@pytest.mark.parametrize("metric", [compiled("cosine"), compiled("dot"), "l2"])
def test_the_full_scan_needs_no_other_sketch(device, rng, metric):
    rows, queries = make("embeddings", rng, 301, 2)
    scores = build(rows, metric, device).scores(queries)
    np.testing.assert_allclose(scores, reference.wide_scores(rows, queries, metric), atol=(NARROW + 64) * 2.0**-18)


@pytest.mark.parametrize(
    ("width", "metric", "dtype", "vectors_on"),
    [
        compiled(WIDE, "cosine", "float16", "device"),
        compiled(WIDE, "cosine", "float16", "disk"),
        (NARROW, "l2", "float32", "host"),
    ],
)
def test_beside_the_8_bit_sketch(device, sized, rng, any_rows_suffice, width, metric, dtype, vectors_on):
    if (device, vectors_on) == ("cpu", "host"):
        pytest.skip("on the CPU, the host is the device")
    rows, queries = make("outlier_rows", rng, sized(2001, 301), sized(9, 1), width, dtype)
    index, model = Index.build(rows, metric, device=device, vectors_on=vectors_on), Model(rows, metric)
    assert Tier.INT8 in audit.tiers(index) and Tier.INT4 not in audit.tiers(index)
    assert bool(pca_tiers(index)) == ((device, vectors_on) != ("cpu", "disk"))  # where each candidate is a read
    for share in sized((1, 0.8, 0.2), (0.8,)):
        eligible = rng.random(len(rows)) < share
        assert_exact(index, rows, queries, 10, eligible, only=eligible)
    assert_ranges(index, model, queries, score_at(model, queries[0], 20))


@pytest.mark.compiled
def test_a_saved_index_gets_its_sketch_again(device, rng, tmp_path):
    rows, queries = make("outlier_rows", rng, 1001, 3)
    index, model = churned(rng, rows, "l2", device)
    index.save(tmp_path / "index")
    loaded = Index.load(tmp_path / "index", device=device)
    assert pca_tiers(loaded)
    assert_answers(loaded, queries, 10, model.search(queries, 10))


@pytest.mark.compiled
def test_a_shard_learns_a_basis_of_its_own_rows(device, rng):
    vectors, queries = make("outlier_rows", rng, 1501, 3)
    held, rows, only = Shard(), range(500, 1501), rng.random(1501) < 0.7
    settings = ShardSettings(VectorSpec(NARROW, "cosine", "float32"), device, "auto")
    held.begin(settings, rows, local_rank=0, free_bytes=np.inf)
    held.fill(sources.spans_to_send([source.span for source in sources.from_arrays([vectors])], rows))
    held.finish()
    own = scatter_gather.split_filters([range(rows.start), rows], only=only, exclude=None)[1]
    want = expected(vectors, queries, 5, "cosine", only & mask_of(rows, len(vectors)))
    assert pca_tiers(held._index)
    for plan in plans(held._index):
        assert_same(held.search(queries, 5, own), want, plan)
