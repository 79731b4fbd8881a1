"""Indexes of int8 and uint8 vectors, and of packed bits under hamming."""

import numpy as np
import pytest

import sluicedb as sdb
from sluicedb import reference
from sluicedb.core.bounds import Tier
from sluicedb.dense import audit

BITS = ("hamming", "uint8")
BYTES = [(metric, dtype) for dtype in ("int8", "uint8") for metric in ("cosine", "dot", "l2")]
KINDS = [("l2", "uint8"), ("cosine", "int8"), BITS]
each_kind = pytest.mark.parametrize(("metric", "dtype"), KINDS)


def rows_of(count, dim, dtype, seed=0):
    """Random rows that reach both ends of their type. None is zero, and some are copies of the first."""
    limits = np.iinfo(dtype)
    rows = np.random.default_rng(seed).integers(limits.min, limits.max + 1, (count, dim)).astype(dtype)
    rows[:, 0] |= 1
    rows[7::101] = rows[0]
    return rows


def queries_of(count, dim, metric, dtype):
    """Under hamming they are bytes. Otherwise every second query is not whole."""
    rows = rows_of(count, dim, dtype, 1)
    return rows if metric == "hamming" else (rows + np.arange(count)[:, None] % 2 * 0.37).astype(np.float32)


def assert_exact(index, rows, queries, k, only=None):
    scores, ids = reference.search(rows, queries, k, index.metric, only)
    hits = index.search(queries, k, only=only)
    assert np.array_equal(hits.ids[:, : ids.shape[1]], ids)
    assert hits.scores[:, : ids.shape[1]].tobytes() == scores.tobytes()


def own_tier(index):
    return Tier.BITS if index.metric == "hamming" else Tier.BYTES


@pytest.mark.kernels
@pytest.mark.parametrize(("metric", "dtype"), [*BYTES, BITS])
def test_every_tier_gives_the_references_hits(device, metric, dtype):
    rows, queries = rows_of(3001, 64, dtype), queries_of(140, 64, metric, dtype)
    index = sdb.Index.build(rows, metric, dtype, device)
    searches = [(1, 10, 1), (3, 300, 1), (20, 5, 0.1), (140, 10, 0.9)]
    for tier in audit.tiers(index):
        with audit.forced(index, tier):
            for batch, k, share in searches if tier == own_tier(index) else searches[:1]:
                assert_exact(index, rows, queries[:batch], k, None if share == 1 else np.arange(3001) % 10 < 10 * share)


@pytest.mark.kernels
@each_kind
def test_rows_of_any_width_are_read_to_their_last_byte(device, metric, dtype):
    for dim in [*range(1, 70), 125, 127, 255, 1100] if device == "cpu" else [7, 200]:
        rows, queries = rows_of(700, dim, dtype), queries_of(9, dim, metric, dtype)
        index = sdb.Index.build(rows, metric, dtype, device)
        with audit.forced(index, own_tier(index)):
            assert_exact(index, rows, queries[:1], 5)
            assert_exact(index, rows, queries, 5)
            assert_exact(index, rows, queries[:2], 5, np.arange(700) % 9 == 0)


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "dtype"), [("dot", "uint8"), ("l2", "int8"), BITS])
def test_the_widest_rows_overflow_no_sum(device, metric, dtype):
    limits = np.iinfo(dtype)
    rows = np.tile(np.array([limits.min, limits.max, limits.min + 1], dtype)[:, None], (22, 65_536))
    index = sdb.Index.build(rows, metric, dtype, device)
    with audit.forced(index, own_tier(index)):
        assert_exact(index, rows, rows[:2], 30)
        assert_exact(index, rows, rows[:5], 30)


def hard_rows(name, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(2)
    spread = rows_of(600, 48, dtype)
    tight = (limits.max - random.integers(0, 3, (600, 48))).astype(dtype)
    tiny = np.eye(48, dtype=dtype)[random.integers(0, 48, 600)]
    return {"spread": spread, "tight": tight, "tiny": tiny, "mixed": np.vstack([tight, tiny[:9], spread[:9]])}[name]


@pytest.mark.kernels
@pytest.mark.parametrize(("metric", "dtype"), BYTES)
def test_no_bound_is_below_its_similarity(device, metric, dtype):
    for name in "spread", "tight", "tiny", "mixed":
        rows, random = hard_rows(name, dtype), np.random.default_rng(3)
        normal = random.standard_normal((4, 48))
        queries = np.vstack([rows[:2], rows.mean(0), normal * [[1], [1e-20], [1e12], [100]], np.eye(48)[0]])
        index, true = sdb.Index.build(rows, metric, dtype, device), reference.wide_scores(rows, queries, metric)
        for batch in 2, 8:
            bounds = audit.upper_bounds(index, queries[:batch], Tier.BYTES)
            assert (bounds >= (-true if metric == "l2" else true)[:batch]).all(), name


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_rows_far_from_the_origin_are_screened_as_well_as_any(device, metric):
    values = (200 + 8 * np.random.default_rng(4).standard_normal((2004, 96))).round().clip(0, 255)
    rows, queries = values[4:], values[:4]
    bounds = audit.upper_bounds(sdb.Index.build(rows, metric, "uint8", device), queries, Tier.BYTES)
    true = reference.wide_scores(rows, queries, metric) * (-1 if metric == "l2" else 1)
    assert ((bounds >= np.sort(true)[:, -10, None]).sum(1) < 40).all()


@pytest.mark.quick
def test_a_hamming_distance_counts_the_bits_that_differ(device):
    bits = np.array([[1, 1, 1, 1, 0, 0, 0, 0, 1], [1, 1, 1, 1, 0, 0, 0, 1, 1], [0] * 9, [1] * 9])
    index = sdb.Index.build(np.packbits(bits, axis=1), "hamming", device=device)
    hits = index.search(np.packbits(bits[0]), 4)
    assert (index.dim, index.dtype) == (2, "uint8")
    assert (hits.ids.tolist(), hits.scores.tolist()) == ([0, 1, 3, 2], [0, 1, 4, 5])
    assert index.search(np.packbits(bits[:1], axis=1), 2, only=[2]).scores.tolist() == [[5, np.inf]]


@each_kind
def test_rows_are_kept_once_and_come_back_unchanged(device, metric, dtype):
    rows = rows_of(2000, 256, dtype)
    index = sdb.Index.build(rows.astype(np.float64), metric, dtype, device)
    memory, back = index.memory(), index.gather(range(2000))
    assert (back.dtype, back.tobytes()) == (rows.dtype, rows.tobytes())
    assert (memory.vectors, memory.sketches) == (rows.nbytes, 0 if metric == "hamming" else 12 * 2000)


def test_integers_are_stored_as_floats_unless_the_type_is_named():
    assert sdb.Index.build(rows_of(3, 4, "int8"), device="cpu").dtype == "float32"


@pytest.mark.parametrize(
    ("metric", "dtype", "value", "given", "why"),
    [
        ("dot", "int8", 1.5, "float32", "holds 1.5, but int8 has only the whole numbers from -128 to 127"),
        ("dot", "int8", 3 + 1e-12, "float64", "holds 3.000000000001, but int8"),
        ("dot", "int8", 128, "uint8", "holds 128, but int8"),
        ("l2", "uint8", -1, "int8", "holds -1, but uint8 has only the whole numbers from 0 to 255"),
        ("l2", "uint8", 2**40 + 1, "int64", "holds 1099511627777, but uint8"),
        ("l2", "uint8", np.nan, "float16", "holds NaN"),
        ("cosine", "int8", np.inf, "float32", "holds infinity"),
        ("cosine", "int8", 0, "int8", "is a zero vector"),
        ("hamming", None, -3, "int8", "holds -3, but under hamming a vector is bytes from 0 to 255"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(device, metric, dtype, value, given, why):
    index, rows = sdb.Index.build(np.ones((1, 3)), metric, dtype, device), np.ones((4, 3), given)
    rows[2:] = value
    with pytest.raises(ValueError, match=rf"vectors\[2\] {why}.*Nothing was added"):
        index.add(rows)
    with pytest.raises(ValueError, match="Nothing was updated"):
        index.update([0], rows[2:3])
    assert index.gather([0]).tolist() == [[1, 1, 1]]
    assert index.row_count == 1


def test_tensors_are_checked_too_and_get_tensors_back(device):
    torch = pytest.importorskip("torch")
    rows = torch.from_numpy(rows_of(50, 8, "uint8")).to("cuda" if device == "cuda" else "cpu")
    index = sdb.Index.build(rows.to(torch.bfloat16), "hamming", device=device)
    assert index.search(rows[3], 1).ids.tolist() == [3]
    assert torch.equal(index.gather(torch.arange(50, device=rows.device)), rows)
    with pytest.raises(ValueError, match=r"vectors\[0\] holds"):
        index.add(rows + 0.5)
    with pytest.raises(ValueError, match=r"queries\[0\] holds"):
        index.search(rows.int() - 256)


def test_what_bytes_and_bits_cannot_do_is_refused():
    rows = rows_of(5, 8, "uint8")
    with pytest.raises(ValueError, match="bits packed as 'uint8', not 'float32'"):
        sdb.Index(8, "hamming", "float32")
    with pytest.raises(ValueError, match=r"queries\[1\] holds 0.5, but under hamming"):
        sdb.Index.build(rows, "hamming", device="cpu").search([[1] * 8, [0.5] * 8])
    for index in sdb.Index.build(rows, "hamming", device="cpu"), sdb.Index.build(rows, "l2", "uint8", "cpu"):
        with pytest.raises(ValueError, match="always searched exactly"):
            index.partition()
        assert index.search(rows[2], 1, recall=0.5).ids.tolist() == [2]
    with pytest.raises(ValueError, match="metric must be 'cosine', 'dot' or 'l2'"):
        sdb.IVFPQ.build(rows, metric="hamming", device="cpu")
    with pytest.raises(ValueError, match="dtype must be 'float32', 'float16' or 'bfloat16'"):
        sdb.MultiVectorIndex.build([rows], dtype="uint8", device="cpu")


@each_kind
@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_writes_and_files_keep_the_answers_exact(device, metric, dtype, place, tmp_path):
    rows, queries = rows_of(1500, 32, dtype), queries_of(5, 32, metric, dtype)
    index, live = sdb.Index.build(rows[:200], metric, dtype, device, vectors_on=place), np.arange(1500) % 7 != 3
    index.add(rows[200:1490])
    index.add(rows[1490:])
    rows[:3] = queries[::2]
    index.update(range(3), rows[:3])
    index.remove(np.flatnonzero(~live))
    index.save(tmp_path / "index")
    for each in index, sdb.Index.load(tmp_path / "index", device, vectors_on=place):
        assert (each.metric, each.dtype) == (metric, dtype)
        with audit.forced(each, own_tier(each)):
            assert_exact(each, rows, queries, 10, live)
        scores, true = each.scores(queries), reference.wide_scores(rows, queries, metric)
        assert np.allclose(scores[:, live], true[:, live], rtol=0 if metric == "hamming" else 1e-5, atol=1e-6)
        assert (scores[:, ~live] == (-np.inf if metric == "cosine" else np.inf)).all()
    if place != "disk":
        assert np.array_equal(index.searcher(5)(queries).ids, reference.search(rows, queries, 10, metric, live)[1])


@each_kind
def test_filters_for_each_query_and_groups(device, metric, dtype):
    rows, queries, labels = rows_of(900, 32, dtype), queries_of(3, 32, metric, dtype), np.arange(900) % 40
    index, (scores, ids) = sdb.Index.build(rows, metric, dtype, device), reference.search(rows, queries, 900, metric)
    with audit.forced(index, own_tier(index)):
        assert np.array_equal(index.search(queries, 5, exclude=ids[:, :4]).ids, ids[:, 4:9])
        reranked = index.search(queries, 5, only=ids[:, ::-30])
        assert np.array_equal(reranked.ids, ids[:, 29::30][:, :5])
        assert np.array_equal(reranked.scores, scores[:, 29::30][:, :5])
        best = [own[np.sort(np.unique(labels[own], return_index=True)[1])][:6] for own in ids]
        assert np.array_equal(index.search(queries, 6, groups=labels).ids, best)


@each_kind
@pytest.mark.parametrize("place", ["device", "host"])
def test_ranges_and_joins(device, metric, dtype, place):
    rows = rows_of(300, 32, dtype)
    index = sdb.Index.build(rows, metric, dtype, device, vectors_on=place)
    (scores, ids), sign = reference.search(rows, rows, 300, metric), -1 if metric == "cosine" else 1
    inside = sign * scores <= sign * (threshold := scores[1, 6])
    for tier in Tier.EXACT, own_tier(index):
        with audit.forced(index, tier):
            for query, hits in enumerate(index.search_range(rows[:4], threshold)):
                assert np.array_equal(hits.ids, ids[query, inside[query]])
                assert np.array_equal(hits.scores, scores[query, inside[query]])
    with audit.forced(index, own_tier(index)):
        if place == "host" or device == "interpreter":
            return
        wanted = sorted((left, right) for left in range(300) for right in ids[left, inside[left]] if left < right)
        assert list(zip(*index.pairs(threshold)[:2], strict=True)) == wanted
        assert np.array_equal(index.knn_graph(3).ids, [own[own != row][:3] for row, own in enumerate(ids)])


@pytest.mark.compiled
def test_duplicates_under_hamming_follow_a_chain_out_of_a_large_group(device):
    bits = np.zeros((2000, 64), bool)
    bits[1000:1500, :2] = bits[1500:1990, :4] = bits[1990, :6] = bits[1991:, :9] = True
    found = sdb.Index.build(np.packbits(bits, axis=1), "hamming", device=device).duplicates(2)
    assert found.labels.tolist() == [0] * 1991 + [1] * 9
