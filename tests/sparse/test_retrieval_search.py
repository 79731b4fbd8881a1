"""Sparse and BM25 search give the model's ids and score bits, whatever the batch, k, filter or history."""

from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, compiled, mask_of
from retrieval_model import Model, token_rows, vector_rows

from sluicedb import SparseIndex, TextIndex, backends
from sluicedb.selfcheck import postings as selfcheck
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.segment import SparseSegment
from sluicedb.sparse.tokens import Tokenizer

both_kinds = pytest.mark.parametrize("text", [False, True], ids=["vectors", "texts"])


def made_up(rng, text, count, queries, longest=12, terms=2000):
    rows = (token_rows if text else vector_rows)(rng, count + queries, longest, terms)
    return rows[:count], rows[count:]


def build(text, rows, device):
    return (TextIndex if text else SparseIndex).build(rows, device=device)


def assert_finds(index, queries, k, want, copies=1, **filters):
    """For a batch of so many copies of the queries and, on a GPU, both with and without its screen."""
    queries, want = list(queries) * copies, [np.tile(array[:, :k], (copies, 1)) for array in want]
    if index.device == "cpu":
        assert_same(index.search(queries, k, **filters), want, f"k={k}")
        return
    for tiles in (0, 2**31):
        with mock.patch("sluicedb.backends.gpu.postings.pipeline.TILES_PER_HIT", tiles):
            assert_same(index.search(queries, k, **filters), want, f"k={k}, {'plain' if tiles else 'screened'}")


@pytest.mark.quick
@both_kinds
@pytest.mark.sanitize
def test_any_k_and_batch(device, rng, sized, text):
    rows, queries = made_up(rng, text, sized(40_001, 1100), sized(24, 2), sized(12, 6))
    index, model = build(text, rows, device), Model(rows, text)
    scores, ids = model.search(queries, 10**12)
    for k in sized((1, 10, 333, 500, 5000, 10**12), (3, 10**12)):
        assert_finds(index, queries, k, (scores, ids))
    for at in range(sized(len(queries), 1)):
        assert_same(index.search(queries[at : at + 1]), (scores[at : at + 1, :10], ids[at : at + 1, :10]))
    assert_finds(index, queries, 4, (scores, ids), sized(90, 0))  # more than one sub-batch on a GPU


@both_kinds
@pytest.mark.compiled
def test_long_queries(device, rng, text):
    rows, _ = made_up(rng, text, 9000, 0, 60, 5000)
    _, queries = made_up(rng, text, 0, 3, 20_000, 5000)
    assert_finds(build(text, rows, device), queries, 10, Model(rows, text).search(queries, 10))


@both_kinds
def test_threads_may_split_the_rows_of_one_query(rng, monkeypatch, text):
    rows, queries = made_up(rng, text, 5003, 6)
    index = build(text, rows[:4500], "cpu")
    index.add(rows[4500:])
    monkeypatch.setattr("sluicedb.backends.cpu.postings._stripes", lambda *_: 3)
    for k in (5, 6000):
        assert_same(index.search(queries, k), Model(rows, text).search(queries, k))


@both_kinds
def test_filters_come_before_selection(device, rng, sized, text):
    rows, queries = made_up(rng, text, sized(30_000, 1200), sized(10, 1), sized(12, 5))
    index, model = build(text, rows[:-100], device), Model(rows, text)
    index.add(rows[-100:])
    most, few, seen = rng.random(len(rows)) < 0.7, rng.choice(len(rows), 25, replace=False), index.row_set()
    seen.add(best := index.search(queries, 3).ids)
    for filters, eligible in [
        ({"only": most}, most),
        ({"only": few, "exclude": most}, mask_of(few, len(rows)) & ~most),
        ({"exclude": seen}, ~mask_of(best[best >= 0], len(rows))),
        ({"only": []}, np.zeros(len(rows), bool)),
    ]:
        assert_finds(index, queries, 5, model.search(queries, 5, eligible), sized(20, 1), **filters)


@pytest.mark.parametrize("text", [compiled(False), True], ids=["vectors", "texts"])
def test_a_history_scores_as_a_fresh_build(device, rng, sized, text, tmp_path):
    pool, queries = made_up(rng, text, sized(40_000, 1500), sized(5, 1), terms=300)
    index, rows, frozen = build(text, [], device), [], []
    for step, size in enumerate(sized((9000, 1, 1, 2000, 300, 20_000, 1500, 7, 1, 5000), (1200, 2, 50))):
        assert index.add(pool[len(rows) : len(rows) + size]) == range(len(rows), len(rows) + size)
        rows += pool[len(rows) : len(rows) + size]
        live = [row for row, content in enumerate(rows) if content is not None]
        gone = rng.choice(live, (2, len(live) // 8, len(live) // 3)[step % 3], replace=False)
        index.remove(gone)
        for row in gone:
            rows[row] = None
        frozen.append((index.snapshot(), Model(rows, text).search(queries, 20)))
        assert_finds(index, queries, 20, frozen[-1][1])
    for snapshot, want in frozen[:: sized(1, 3)]:
        assert_same(snapshot.search(queries, 20), want)
    live = np.flatnonzero([content is not None for content in rows])
    assert (len(index), index.row_count) == (len(live), len(rows))
    scores, ids = build(text, [rows[row] for row in live], "cpu").search(queries, 20)
    assert_same((scores, np.where(ids < 0, -1, live[ids])), frozen[-1][1])
    index.save(tmp_path / "index")
    for where in {device, "cpu"}:
        assert_same(type(index).load(tmp_path / "index", where).search(queries, 20), frozen[-1][1])


def test_unsorted_and_repeated_terms(device):
    index = SparseIndex.build([{2: 3, 9: 1}, {"indices": [5, 2, 5], "values": [1, 0.5, 3]}], device=device)
    assert_same(index.search({"indices": [9, 2], "values": [10, 1]}), (np.float32([13, 0.5]), np.array([0, 1])))
    assert_same(index.search({"indices": [5, 5], "values": [1, 2]}), (np.float32([12]), np.array([1])))


def test_only_rows_that_share_a_term_are_hits(device):
    rows = [{0: 1, 1: -1}, {2: 5}, {0: -2}, {}, {0: 0.0, 2: 1}, {1: -1e-30}]
    hits = SparseIndex.build(rows, device=device).search([{0: 1, 1: 1}, {1: 1e-30, 2: 0}, {7: 1}], 4)
    assert hits.ids.tolist() == [[0, 5, 2, -1], [5, 0, -1, -1], [-1] * 4]
    assert_same(hits, Model(rows).search([{0: 1, 1: 1}, {1: 1e-30}, {}], 4))
    assert hits.counts.tolist() == [3, 2, 0]


def test_tiny_and_empty_corpora(device):
    index = TextIndex.build(["owl barn", "owl nest"], device=device)
    nest, owl = index.search("nest"), index.search("owl")
    assert (nest.ids.tolist(), owl.ids.tolist()) == ([1], [0, 1])
    np.testing.assert_allclose([*nest.scores, *owl.scores], np.array([0.6931, 0.1823, 0.1823]) / 2.2, rtol=2e-4)
    emptied = TextIndex.build(["owl"], device=device)
    emptied.remove(0)
    for each, queries in [
        (index, ["", "zzz"]),
        *((other, ["", "owl"]) for other in (emptied, TextIndex(device=device))),
    ]:
        for query in queries:
            assert_same(each.search(query), (np.float32([]), np.int64([])))
        assert_same(each.search(queries), (np.full((2, len(each)), -np.inf, "f4"), np.full((2, len(each)), -1)))
        assert each.search([]).ids.shape == (0, len(each))
    assert TextIndex.build(["", ""], device=device).search(["owl", ""]).ids.tolist() == [[-1, -1]] * 2


def test_ties_go_to_the_lower_row(device, sized):
    count, batch = sized(100_000, 3100), sized(64, 1)
    texts = TextIndex.build(["a b"] * count, device=device)
    assert texts.search(["b a"] * batch, 2, exclude=[1]).ids.tolist() == [[0, 2]] * batch
    rows = [{0: 1.0, 1: 1e-13 * row} for row in range(count)]  # later rows are better, until the sum is rounded
    assert SparseIndex.build(rows, device=device).search([{0: 1, 1: 1}] * batch, 2).ids.tolist() == [[0, 1]] * batch


@pytest.mark.parametrize("kind", ["cancelling", "close", compiled("rising"), compiled("negative"), compiled("extreme")])
def test_hard_numbers(device, rng, sized, kind):
    count, copies = sized(30_000, 2200), sized(70, 1)
    table = rng.random((count, 5)) * (rng.random((count, 5)) < [1, 0.9, 1, 0.01, 0.3])
    queries = np.float32([[1, 1, 1, 9, 1], [1, 1e-3, 1, 0, -1], [0, 1, 0, 0, 0]])
    if kind == "cancelling":  # any other order of summation gives other bits
        table[:, 0] *= 1e15
        table[:, 2] = -table[:, 0]
    elif kind == "close":  # an outlier makes a screen's codes too coarse to rank the others
        table[0], table[:, 3] = [-40, -40, -40, 0, -40], 0
    elif kind == "rising":
        table = np.sort(table, 0)
    elif kind == "negative":
        table = -table
    else:
        table *= [1e-42, 1e-38, 1e-44, 1e17, 1e-20]
        queries = np.float32([[1e17, 1e17, 1, 0, 0], [1, 1e-3, 1, 0, 0], [1e-30, 0, 0, 1e17, 1]])
    table, queries = table.astype(np.float32), queries[: sized(3, 1)]
    want = Model(map(dict, map(enumerate, table))).search([dict(enumerate(query)) for query in queries], 10)
    assert_finds(SparseIndex.build(table, device=device), queries, 10, want, copies)


def test_a_row_that_wins_only_by_the_order_of_its_sum_is_not_skipped(device):
    rows = [{2: 3.5}, *[{1: 3}] * 1100, {0: 2.0**54, 1: 3, 2: -(2.0**54)}, *[{1: 3}] * 400]  # 2**54 + 3 rounds up
    assert_finds(
        SparseIndex.build(rows, device=device), [{0: 1, 1: 1, 2: 1}], 1, (np.float32([[4]]), np.array([[1101]]))
    )


@pytest.mark.compiled
@pytest.mark.parametrize(("k1", "b"), [(0, 0.75), (1.5, 0), (0.9, 1), (1e6, 0.4)])
def test_other_parameters(device, rng, k1, b):
    rows, queries = made_up(rng, True, 9000, 8, 30, 200)
    rows[5] = queries[0] * 200  # too many repeats for a byte
    want = Model(rows, True, k1, b).search(queries, 10)
    assert_finds(TextIndex.build(rows, k1=k1, b=b, device=device), queries, 10, want, 50)


def test_scores_match_bm25s(rng):
    bm25s = pytest.importorskip("bm25s")
    rows, queries = made_up(rng, True, 500, 20, 30, 200)
    index, peer = TextIndex.build(rows, device="cpu"), bm25s.BM25(k1=1.2, b=0.75, method="lucene", auto_compile=False)
    peer.index(rows, show_progress=False)
    for query in filter(None, queries):
        scores, ids = (array[0] for array in index.search([query], len(rows)))
        ours = np.zeros(len(rows))
        ours[ids[ids >= 0]] = scores[ids >= 0]
        np.testing.assert_allclose(ours, peer.get_scores(query), rtol=1e-5)


def test_segments_from_bytes_search_as_one_index(device, rng):
    """As a collection keeps them: mapped, with deleted rows, and with rows that have no text."""
    rows, queries = made_up(rng, True, 90, 2, terms=20)
    rows[3] = rows[70] = None
    alive, allowed, segments = rng.random(90) < 0.8, rng.random(90) < 0.8, []
    for run in (slice(0, 60), slice(60, 90)):
        arrays = Postings.from_texts(rows[run], Tokenizer(), optional=True).arrays()
        raw = {name: np.frombuffer(array.tobytes(), np.uint8) for name, array in arrays.items()}
        segments.append(SparseSegment(Postings.from_arrays(run.stop - run.start, raw), alive[run]))
    backend, asked = backends.choose(device)[0], TermQueries.from_texts(queries, Tokenizer())
    want = Model([row if keep else None for row, keep in zip(rows, alive, strict=True)], True).search(
        queries, 3, allowed
    )
    assert_same(InvertedIndex(backend, segments, BM25()).search(asked, 3, np.split(allowed & alive, [60])), want)
    merged = Postings.merge([(each.postings, each.alive) for each in segments])
    scores, ids = InvertedIndex(backends.choose("cpu")[0], [SparseSegment(merged)], BM25()).search(
        asked, 3, [allowed[alive]]
    )
    assert not merged.fault()
    assert_same((scores, np.where(ids < 0, -1, np.flatnonzero(alive)[ids])), want)


@pytest.mark.triton
def test_little_scratch_changes_no_answer(device, rng, sized, monkeypatch):
    from sluicedb.backends.gpu.postings import pipeline

    rows, queries = made_up(rng, False, sized(30_000, 1100), sized(5, 2), longest=6)
    index, model = build(False, rows, device), Model(rows)
    for name in ("MAX_KEYS", "MAX_OFFSETS", "MAX_QUERIES"):
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, name, 2)
            if name != "MAX_QUERIES":  # several queries must still share what scratch there is
                patch.setattr(pipeline, "_sub_batch_size", lambda *_: len(queries))
            for k in sized((1, 3, 5000), (1,) * (name != "MAX_QUERIES")):
                assert_finds(index, queries, k, model.search(queries, k))


@pytest.mark.gpu
def test_scratch_is_bounded(rng, torch):
    table = torch.rand(2_000_000, 3)
    index, queries = SparseIndex.build(table, device="cuda"), torch.rand(3000, 3, device="cuda")
    for k in (10, 2000):
        torch.cuda.reset_peak_memory_stats()
        before, hits = torch.cuda.memory_allocated(), index.search(queries, k)
        assert torch.cuda.max_memory_allocated() - before <= index.memory().scratch + 12 * hits.ids.numel()
        want = (queries[-5:].double() @ table.cuda().double().T).topk(k).values.float()
        torch.testing.assert_close(hits.scores[-5:], want, rtol=2e-7, atol=0)


def test_the_self_checks_pass_and_can_fail(device, monkeypatch):
    backend = backends.choose(device)[0]
    assert [check() for _, check in selfcheck.checks(backend)] == ["", ""]

    def idle(scans, job):
        return (np.zeros((len(job.pointers) - 1, job.k), kind) for kind in ("f4", "i8"))

    monkeypatch.setattr(backends.kernels(backend, "postings"), "search", idle)
    assert all("wrong" in check() for _, check in selfcheck.checks(backend))


@pytest.mark.triton
def test_an_untried_gpu_with_wrong_kernels_gives_no_answer(device, monkeypatch):
    index = SparseIndex.build([{1: 1}], device=device)
    monkeypatch.setattr(type(backends.choose(device)[0]), "tried", False)
    monkeypatch.setattr(selfcheck, "check_search", lambda backend, text: "the sums are wrong")
    with pytest.raises(RuntimeError, match="the sums are wrong"):
        index.search({1: 1})


def test_terms_may_be_any_int64(device):
    rows = [{2**63 - 1: 2, 0: 1}, {"indices": [2**63 - 1, 2**40, 2**63 - 1], "values": [1, 1, 4]}]
    assert_same(SparseIndex.build(rows, device=device).search({2**63 - 1: 1}), (np.float32([5, 2]), np.array([1, 0])))
