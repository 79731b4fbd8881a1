"""`pairs`, `pair_batches` and `knn_graph` equal what scoring every row against every other gives."""

import io
import re
import sys

import corpora
import numpy as np
import pytest
from dense_answers import assert_graph, assert_pairs, assert_same_pairs, graph_of, pairs_of, score_of_pair
from dense_fixtures import HISTORIES, SPECS, churned
from helpers import METRICS, WIDTH, Model, assert_same, compiled, gaussian, mask_of

from sluicedb import Index, reference
from sluicedb.core import progress

TIED = ["duplicates", "identical", "last_bits", "small_integers"]
STRAINED = ["offset", "outlier_row", "mixed_norms", "largest_norms", "subnormal_products", "aligned_errors"]


def joined(batches):
    left, right, scores = map(np.concatenate, zip(*batches, strict=True))
    order = np.lexsort((right, left))
    return left[order], right[order], scores[order]


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "dtype"), SPECS)
def test_metrics_and_storage_types(device, rng, metric, dtype):
    rows, _ = corpora.make("clusters", rng, 401, 1, dtype=dtype)
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    assert assert_pairs(index, model, score_of_pair(model, 300)) >= 300
    assert_graph(index, model, 10)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", TIED + STRAINED)
def test_hard_corpora(device, rng, name, metric):
    """Among twins, and under dot, a row is often not its own best hit, nor even among its best k + 1."""
    rows, _ = corpora.make(name, rng, 201, 1)
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    assert assert_pairs(index, model, score_of_pair(model, 100)) >= 100
    assert_graph(index, model, 4)


@pytest.mark.quick
@pytest.mark.sanitize
def test_a_small_case_written_out(device):
    index = Index.build([[0], [9], [3], [3], [8], [7]], "l2", device=device)
    index.update([1], [[1]])
    index.remove([4])
    assert [part.tolist() for part in index.pairs(4)] == [[0, 1, 1, 2], [1, 2, 3, 3], [1, 4, 4, 0]]
    graph = index.knn_graph(2)
    assert graph.ids.tolist() == [[1, 2], [0, 2], [3, 1], [2, 1], [-1, -1], [2, 3]]
    assert graph.scores.tolist() == [[1, 9], [1, 4], [0, 4], [0, 4], [np.inf] * 2, [16, 16]]
    assert graph.counts.tolist() == [2, 2, 2, 2, 0, 2]


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_thresholds_beside_a_score_and_beyond_all(device, rng, metric):
    rows, strictest = gaussian(rng, 150), np.float32(-np.inf if metric == "l2" else np.inf)
    index, model = Index.build(rows, metric, device=device), Model(rows, metric)
    score = score_of_pair(model, 30)
    for threshold, count in [(score, 30), (np.nextafter(score, strictest), 29), (strictest, 0), (-strictest, 11_175)]:
        assert assert_pairs(index, model, threshold) == count


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "threshold"), [("cosine", 1), ("l2", 0)])
def test_exact_duplicates(device, rng, metric, threshold):
    rows = gaussian(rng, 300)
    rows[[17, 250, 299]], rows[100] = rows[0], rows[200]
    assert assert_pairs(Index.build(rows, metric, device=device), Model(rows, metric), threshold) == 7


@pytest.mark.compiled
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("batch", [4096, 37])
def test_after_writes_and_under_filters(device, rng, limit_pieces, history, batch):
    limit_pieces(2**21, batch)
    index, model = churned(rng, gaussian(rng, 401), "cosine", device, history)
    half, few, seen = rng.random(401) < 0.5, np.flatnonzero(model.live)[::40], index.row_set()
    seen.add(few)
    assert assert_pairs(index, model, 0.3) > 50
    assert assert_pairs(index, model, 0.2, half & ~mask_of(few, 401), only=half, exclude=seen) > 50
    assert assert_pairs(index, model, -np.inf, mask_of(few, 401), only=few) == len(few) * (len(few) - 1) // 2
    assert assert_pairs(index, model, -np.inf, False, only=few[:1]) == 0
    assert assert_pairs(index, model, -np.inf, False, only=[]) == 0
    assert_graph(index, model, 7)


@pytest.mark.compiled
@pytest.mark.parametrize(("hits", "batch"), [(1, 4096), (60, 16), (500, 4096), (500, 1)])
def test_pieces_that_overflow_their_hits(device, rng, limit_pieces, hits, batch):
    """Most rows have next to no partners, but those of one clique have more than a small piece holds."""
    rows = gaussian(rng, 201)
    rows[90:170] = rows[3]
    limit_pieces(hits, batch)
    index, model = Index.build(rows, device=device), Model(rows, "cosine")
    assert assert_pairs(index, model, 0.35) > 80 * 81 // 2
    batches = list(index.pair_batches(0.35))
    assert all(0 < len(piece.left) <= max(hits, len(rows)) for piece in batches)
    assert_same_pairs(joined(batches), pairs_of(model, 0.35))
    assert_graph(index, model, 3)


@pytest.mark.compiled
def test_more_rows_than_one_run_of_queries(device, rng):
    """Products of small integers are exact in float32, so a matrix product can stand in for the reference."""
    rows, pieces = rng.integers(-4, 5, (17_001, WIDTH)).astype(np.float32), []
    for start in range(0, len(rows), 1000):
        scores = rows[start : start + 1000] @ rows[start:].T
        left, right = np.nonzero(np.triu(scores >= 230, 1))
        pieces.append((left + start, right + start, scores[left, right]))
    index, want = Index.build(rows, "dot", device=device), joined(pieces)
    assert len(want[0]) > 1000
    assert_same_pairs(index.pairs(230), want)
    graph, some = index.knn_graph(5), [*range(0, len(rows), 250), 16_383, 16_384]
    scores = rows[some] @ rows.T
    scores[np.arange(len(some)), some] = -np.inf
    assert_same((graph.scores[some], graph.ids[some]), reference.best(scores, 5, "dot"))


@pytest.mark.compiled
def test_too_many_pairs_are_refused_with_their_count_and_come_in_batches(device, rng, limit_pieces):
    rows = gaussian(rng, 400)
    index = Index.build(rows, device=device)
    limit_pieces(2000, free=1_000_000)
    with pytest.raises(MemoryError, match=r"pairs do not fit in 1,000,000 bytes.*pair_batches") as refusal:
        index.pairs(-1)
    least, about = (int(text.replace(",", "")) for text in re.findall(r"\d[\d,]*", str(refusal.value))[:2])
    assert least < 79_800 and abs(about - 79_800) < 798
    assert_same_pairs(joined(index.pair_batches(-1)), pairs_of(Model(rows, "cosine"), -1))


@pytest.mark.compiled
def test_a_result_that_is_refused_at_its_end_has_its_exact_count(device, rng, limit_pieces):
    index = Index.build(gaussian(rng, 100), device=device)
    limit_pieces(4949, free=1000)
    with pytest.raises(MemoryError, match=r"^4,950 pairs do not fit"):
        index.pairs(-1)
    with pytest.raises(MemoryError, match=r"for 9,900 neighbours and 1,000 are free; lower k"):
        index.knn_graph(1000)


@pytest.mark.compiled
def test_batches_come_from_the_index_as_it_was(device, rng, limit_pieces):
    limit_pieces(2**21, 32)
    rows, allowed = gaussian(rng, 200), np.ones(200, bool)
    index = Index.build(rows, device=device)
    batches = index.pair_batches(0.2, only=allowed)
    allowed[:] = False
    index.update([199], rows[0])
    first = next(batches)
    index.remove(range(150))
    index.add(rows)
    assert_same_pairs(joined([first, *batches]), pairs_of(Model(rows, "cosine"), 0.2))


@pytest.mark.parametrize(
    ("count", "gone"), [(0, []), (1, []), (2, [0, 1]), (2, [0]), compiled(2, []), compiled(9, [4])]
)
def test_next_to_no_rows(device, rng, count, gone):
    rows = gaussian(rng, count)
    index, model = Index.build(rows, device=device), Model(rows, "cosine").remove(gone)
    index.remove(gone)
    assert_same_pairs(index.pairs(-1), pairs_of(model, -1))
    assert sum(len(piece.left) for piece in index.pair_batches(-1)) == len(index) * (len(index) - 1) // 2
    assert_same(index.knn_graph(2**40), graph_of(model, 2**40))


@pytest.mark.compiled
def test_a_graph_with_k_beyond_2048(device, rng):
    rows = rng.integers(500, size=(2101, 1)).astype(np.float32)
    scores = (rows - rows.T) ** 2
    np.fill_diagonal(scores, np.inf)
    assert_same(Index.build(rows, "l2", device=device).knn_graph(2049), reference.best(scores, 2049, "l2"))


def test_what_is_refused(device, rng):
    """`pair_batches` refuses when it is called, not when it is first read."""
    index = Index.build(gaussian(rng, 9), device=device)
    for join in (index.pairs, index.pair_batches):
        for threshold, error in [(np.nan, ValueError), ("0.5", TypeError), (None, TypeError)]:
            with pytest.raises(error, match="threshold"):
                join(threshold)
        with pytest.raises(IndexError, match="exclude"):
            join(0.5, exclude=[9])
    for k, error in [(0, ValueError), (2.0, TypeError)]:
        with pytest.raises(error, match="k must"):
            index.knn_graph(k)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("stream", "delay", "shown"), [(Terminal, 0, True), (io.StringIO, 0, False), (Terminal, np.inf, False)]
)
@pytest.mark.parametrize("label", ["Finding pairs", "Finding neighbours", "Searching"])
def test_a_progress_bar_shows_only_on_a_terminal_and_for_long_work(
    rng, limit_pieces, monkeypatch, capsys, label, stream, delay, shown
):
    rows, errors = gaussian(rng, 100), stream()
    index = Index.build(rows, device="cpu")
    limit_pieces(2**21, 8)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    work = {
        "Finding pairs": lambda: index.pairs(0.3),
        "Finding neighbours": lambda: index.knn_graph(3),
        "Searching": lambda: index.search_range(rows, 0.3),
    }
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", errors)
        work[label]()
        assert sys.stderr is errors
    assert label in errors.getvalue() if shown else errors.getvalue() == ""
    assert capsys.readouterr().out == ""
