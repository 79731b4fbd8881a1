"""The public index."""

import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import DTYPES, METRICS, PATIENCE, assert_same, compiled, expected, in_forked_child, mask_of
from ivfpq_kit import DIM, PARTS, blobs, decoded_rows, normal, recall

from sluicedb import IVFPQ, Index
from sluicedb.ivfpq import search, training


def build(rows, device, metric="l2", lists=8, **choices):
    return IVFPQ.build(rows, metric, lists, PARTS, device=device, **choices)


def line(count):
    return np.stack([np.arange(count), np.zeros(count)], 1)


@pytest.mark.compiled
@pytest.mark.parametrize(("dim", "subvectors"), [(35, 5), (768, 64), (768, 192), (10, 3)])
def test_any_number_of_subvectors(device, rng, dim, subvectors):
    rows, queries = normal(rng, 2000, dim), normal(rng, 3, dim)
    index = IVFPQ.build(rows, "l2", 8, subvectors, keep_vectors=False, device=device)
    assert index.memory().codes == 2000 * subvectors
    assert_same(index.search(queries, 10, probes=8), expected(decoded_rows(index), queries, 10, "l2"))


@pytest.mark.parametrize("bits", [compiled(4), 5, compiled(6), compiled(8)])
def test_the_hits_are_the_same_after_loading_on_the_other_backend(device, rng, sized, tmp_path, bits):
    rows, queries = normal(rng, sized(1000, 200), 12), normal(rng, sized(20, 1), 12)
    for here, there in sized([(device, "cpu"), ("cpu", device)], [("cpu", device)]):
        index = IVFPQ.build(rows, "cosine", 4, 3, bits, device=here)
        index.remove([0, 7])
        index.save(tmp_path / "index")
        loaded = IVFPQ.load(tmp_path / "index", there)
        wanted = expected(decoded_rows(index), queries, 5, "cosine", ~mask_of([0, 7], len(rows)))
        assert_same(index.search(queries, 5, refine=0), wanted)
        assert_same(loaded.search(queries, 5, refine=0), wanted)
        assert_same(loaded.search(queries, 5, probes=2), index.search(queries, 5, probes=2))


@pytest.mark.parametrize("count", [compiled(1), 100])
def test_fewer_rows_than_codewords_are_coded_exactly(device, rng, count):
    rows = normal(rng, count, 4)
    index = IVFPQ.build(rows, "l2", 1, 1, 8, keep_vectors=False, device=device)
    np.testing.assert_allclose(decoded_rows(index), rows, atol=1e-6)
    assert index.search(rows[-1], 1).ids.tolist() == [count - 1]


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_copies_of_one_vector(device, rng, metric):
    rows = np.repeat(normal(rng, 1, DIM), 1000, 0)
    index = build(rows, device, metric, 16)
    assert np.isfinite(index.quantiser.centroids).all()
    assert_same(index.search(rows[:1], 3, probes=1), expected(rows, rows[:1], 3, metric))


def test_too_few_rows_are_refused_with_the_minimum(device, rng):
    with pytest.raises(ValueError, match="at least 16, but got 15"):
        build(normal(rng, 15, DIM), device, lists=16)
    with pytest.raises(ValueError, match="at least 1, but got 0"):
        IVFPQ.build(np.zeros((0, 4)), device=device)
    with pytest.raises(ValueError, match="at least one row"):
        IVFPQ.build([], device=device)


@pytest.mark.compiled
@pytest.mark.parametrize("keep_vectors", [True, False])
def test_removal_does_not_shift_ids(device, keep_vectors):
    index = IVFPQ.build(line(500), "l2", keep_vectors=keep_vectors, device=device)
    index.remove(0)
    scores, ids = index.search([1, 0], 500, probes=500)
    assert (ids[0], sorted(ids), len(index), index.row_count) == (1, list(range(1, 500)), 499, 500)
    assert scores[0] == 0 or not keep_vectors
    with pytest.raises(KeyError, match="row 0 has been removed"):
        index.remove([5, 0])
    assert len(index) == 499


@pytest.mark.parametrize("refine", [0, compiled(4)])
def test_a_filter_probes_further_until_k_is_filled(device, tmp_path, refine):
    IVFPQ.build(line(1000), "l2", device="cpu").save(tmp_path / "index")
    index = IVFPQ.load(tmp_path / "index", device)
    for k, only, wanted in ((2, [997, 998, 999], [997, 998]), (10, [997, 998, 999], [997, 998, 999]), (2, [], [])):
        assert index.search([0, 0], k, 1, refine, only=only).ids.tolist() == wanted
    assert index.search([0, 0], 2, 1, refine, exclude=range(600)).ids.tolist() == [600, 601]


@pytest.mark.compiled
def test_a_large_k_probes_further(device):
    index = IVFPQ.build(line(5000), "l2", device=device)
    for k in (300, 2049, 5000, 10**12):
        assert index.search([[0, 0], [-5, 0]], k, probes=1).ids.tolist() == [list(range(min(k, 5000)))] * 2


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("metric", "dtype", "vectors_on"),
    [("cosine", "float16", "device"), ("dot", "bfloat16", "host"), ("l2", "float32", "disk")],
)
def test_refining_rescores_the_best_candidates_exactly(device, rng, metric, dtype, vectors_on):
    rows, queries = blobs(rng, 3000).astype(DTYPES[dtype]), blobs(rng, 5)
    index = build(rows, device, metric, vectors_on=vectors_on)
    for gone in ([], range(0, 3000, 7), [row for row in range(1500) if row % 7]):
        index.remove(gone)
        scores, ids = index.search(queries, 10, 3, refine=3)
        for q, candidates in enumerate(index.search(queries, 30, 3, refine=0).ids):
            wanted = expected(rows, queries[q : q + 1], 10, metric, mask_of(candidates, 3000))
            assert_same((scores[q : q + 1], ids[q : q + 1]), wanted)
    index.tune(0.9)
    queries, left = blobs(rng, 500), [row for row in range(1500, 3000) if row % 7]
    assert recall(index.search(queries).ids, expected(rows, queries, 10, metric, mask_of(left, 3000))[1]) >= 0.9


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_the_defaults_find_most_neighbours_with_or_without_a_filter(device, rng, metric):
    rows, queries = blobs(rng, 20_000, 32, 200), blobs(rng, 100, 32, 200)
    index, exact = IVFPQ.build(rows, metric, device=device), Index.build(rows, metric, device="cpu")
    assert repr(index) == f"<IVFPQ: 20,000 x 32, {metric}, 256 lists, 8 x 8 bits, vectors kept, on {index.device}>"
    for only in (None, rng.random(20_000) < 0.02):
        assert recall(index.search(queries, only=only).ids, exact.search(queries, only=only).ids) > 0.95


@pytest.mark.compiled
def test_a_few_eligible_rows_are_searched_exactly(device, rng):
    rows, queries, only = blobs(rng, 5000), blobs(rng, 20), rng.permutation(5000)[:20]
    index = build(rows, device, bits=4)
    index.remove(only[0])
    for k in (2, 25):
        wanted = expected(rows, queries, k, "l2", mask_of(only[1:], 5000))
        assert_same(index.search(queries, k, refine=1, only=only), wanted)
    with pytest.raises(ValueError, match=r"queries\[0\] holds NaN"):
        index.search(queries * np.nan, only=only)


@pytest.mark.compiled
def test_batches_give_the_index_that_their_rows_would(device, rng, monkeypatch):
    rows, queries = blobs(rng, 3000), blobs(rng, 5)
    whole = build(rows, device)
    assert_same(build(iter(np.split(rows, [1, 1, 900])), device).search(queries), whole.search(queries))
    monkeypatch.setattr("sluicedb.ivfpq.building.STREAM_ROWS", 1)
    assert_same(build(iter(np.split(rows, [2500])), device).search(queries, refine=0), whole.search(queries, refine=0))
    grown = build(rows[:2500], device, keep_vectors=False)
    assert grown.add(rows[2500]) == range(2500, 2501) and grown.add(rows[2501:]) == range(2501, 3000)
    assert_same(build(iter(np.split(rows, [2500])), device, keep_vectors=False).search(queries), grown.search(queries))


@pytest.mark.compiled
@pytest.mark.parametrize("place", ["device", "disk"])
def test_a_long_sorted_stream_is_trained_on_from_end_to_end(device, rng, monkeypatch, place):
    monkeypatch.setattr("sluicedb.ivfpq.building.STREAM_ROWS", 500)
    monkeypatch.setattr("sluicedb.core.vectors.CHUNK_BYTES", 100_000)
    batches = [normal(rng, 500, DIM) + 9 * normal(rng, DIM) for _ in range(10)]
    streamed = build(iter(batches), device, lists=None, vectors_on=place)
    whole = build(np.concatenate(batches), device, lists=None)
    assert streamed.quantiser.lists == whole.quantiser.lists == 128
    for refine in 0, None:
        assert_same(streamed.search(batches[-1], refine=refine), whole.search(batches[-1], refine=refine))


@pytest.mark.compiled
@pytest.mark.parametrize("stream_rows", [1, 2**19])
def test_a_stream_may_refill_one_buffer(device, rng, monkeypatch, stream_rows):
    monkeypatch.setattr("sluicedb.ivfpq.building.STREAM_ROWS", stream_rows)
    rows, buffer = blobs(rng, 3000), np.empty((500, DIM), np.float32)

    def stream():
        for batch in np.split(rows, 6):
            buffer[:] = batch
            yield buffer

    assert_same(build(stream(), device).search(rows[::300]), build(np.split(rows, 6), device).search(rows[::300]))


def test_training_does_not_copy_the_whole_of_a_long_batch(rng, monkeypatch):
    rows, lengths, train = blobs(rng, 5000), [], training.train
    monkeypatch.setattr("sluicedb.ivfpq.building.STREAM_ROWS", 600)
    monkeypatch.setattr(training, "train", lambda on, some, *rest: lengths.append(len(some)) or train(on, some, *rest))
    assert len(build([rows[:10], rows[10:]], "cpu", lists=2, keep_vectors=False)) == 5000
    assert lengths == [610]


@pytest.mark.compiled
def test_a_large_batch_has_few_candidates_at_a_time(device, rng, monkeypatch):
    rows, queries, sizes, refined = blobs(rng, 3000), blobs(rng, 20), [], search.rescore
    index = build(rows, device)
    wanted = index.search(queries, 5, refine=8), index.search(queries, 5, only=range(12))
    monkeypatch.setattr(search, "HITS_AT_ONCE", 120)
    monkeypatch.setattr(search, "rescore", lambda *given: sizes.append(math.prod(given[2].shape)) or refined(*given))
    assert_same(index.search(queries, 5, refine=8), wanted[0])
    assert_same(index.search(queries, 5, only=range(12)), wanted[1])
    assert max(sizes) == 120
    queries[13] = np.nan
    with pytest.raises(ValueError, match=r"queries\[13\] holds NaN"):
        index.search(queries, 5, refine=8)


@pytest.mark.compiled
def test_shapes_of_results(device, rng):
    index = build(blobs(rng, 10), device, lists=2)
    assert index.search(np.zeros((0, DIM)), 3).ids.shape == (0, 3)
    assert index.search(blobs(rng, 2), 50).ids.shape == (2, 10)
    seen = index.row_set()
    seen.add(range(9))
    scores, ids = index.search(blobs(rng, 2), 3, exclude=seen)
    assert ids.tolist() == [[9, -1, -1]] * 2 and np.isposinf(scores[:, 1:]).all()
    assert index.search(blobs(rng, 2), 3, only=[]).ids.tolist() == [[-1] * 3] * 2
    index.remove(range(10))
    assert index.search(blobs(rng, 20), 3).ids.shape == (20, 0) and index.search(blobs(rng, 1)[0]).ids.shape == (0,)
    assert index.add(blobs(rng, 1)) == range(10, 11) and index.search(blobs(rng, 1)[0]).ids.tolist() == [10]


@pytest.mark.compiled
def test_any_array_goes_in_unchanged_and_torch_comes_out_for_torch(device, rng, torch):
    rows, queries = blobs(rng, 500), blobs(rng, 4)
    wanted, before = build(rows, device, "cosine").search(queries), rows.copy()
    for convert in (np.asfortranarray, np.ndarray.tolist, lambda x: x.astype(">f8"), lambda x: x[::-1].copy()[::-1]):
        assert_same(build(convert(rows), device, "cosine").search(convert(queries)), wanted)
    for place in {"cpu", device}:
        hits = build(torch.as_tensor(rows, device=place), device, "cosine").search(
            torch.as_tensor(queries, device=place)
        )
        assert hits.ids.device.type == hits.scores.device.type == place
        assert_same(hits, wanted)
    np.testing.assert_array_equal(rows, before)


@pytest.mark.compiled
@pytest.mark.parametrize("keep_vectors", [True, False])
@pytest.mark.parametrize(("value", "why"), [(np.nan, "holds NaN"), (np.inf, "holds infinity"), (0, "is a zero vector")])
def test_a_bad_vector_is_named_and_changes_nothing(device, rng, keep_vectors, value, why):
    rows = blobs(rng, 300)
    index = build(rows, device, "cosine", keep_vectors=keep_vectors)
    before, bad = index.search(rows[:3]), rows.copy()
    bad[123:] = value
    with pytest.raises(ValueError, match=rf"vectors\[123\] {why}"):
        build(bad, device, "cosine", keep_vectors=keep_vectors)
    with pytest.raises(ValueError, match=rf"vectors\[123\] {why}.*Nothing was added"):
        index.add(bad)
    with pytest.raises(ValueError, match=rf"queries\[123\] {why}"):
        index.search(bad)
    assert len(index) == index.row_count == 300
    assert_same(index.search(rows[:3]), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rows, _: IVFPQ.build(rows, bits=3), ValueError, "bits must be from 4 to 8, not 3"),
        (lambda rows, _: IVFPQ.build(rows, bits=9), ValueError, "bits must be from 4 to 8, not 9"),
        (lambda rows, _: IVFPQ.build(rows, subvectors=23), ValueError, "at most the number of dimensions, 22"),
        (lambda rows, _: IVFPQ.build(rows, lists=0), ValueError, "lists must be at least 1"),
        (lambda rows, _: IVFPQ.build(rows, metric="ip"), ValueError, "metric must be"),
        (lambda rows, _: IVFPQ.build(rows, seed=-1), ValueError, "seed"),
        (lambda rows, _: IVFPQ.build(rows, keep_vectors="no"), TypeError, "keep_vectors must be True or False"),
        (lambda rows, _: IVFPQ.build([rows.astype(np.float16), rows]), ValueError, "give them all one type"),
        (lambda rows, _: IVFPQ(DIM), TypeError, "IVFPQ.build"),
        (lambda rows, index: index.search(rows, 0), ValueError, "k must be at least 1"),
        (lambda rows, index: index.search(rows, probes=0), ValueError, "probes must be at least 1"),
        (lambda rows, index: index.search(rows, refine=2), ValueError, "keep_vectors=False"),
        (lambda rows, index: index.search(rows, refine=-1), ValueError, "or 0 for none, not -1"),
        (lambda rows, index: index.search(rows, refine=True), ValueError, "keep_vectors=False"),
        (lambda rows, index: index.search(rows[:, 1:]), ValueError, "queries must have shape"),
        (lambda rows, index: index.search(rows, only=[50]), IndexError, "only 50 rows"),
        (lambda rows, index: index.add(rows[:, 1:]), ValueError, "vectors must have shape"),
        (lambda rows, index: index.remove([-1]), IndexError, "row numbers start at 0"),
        (lambda rows, index: index.tune(95), ValueError, "recall must be"),
        (lambda rows, index: pickle.dumps(index), TypeError, "use save"),
    ],
)
def test_bad_arguments(rng, call, error, message):
    rows = blobs(rng, 50)
    with pytest.raises(error, match=message):
        call(rows, build(rows, "cpu", keep_vectors=False))


@pytest.mark.compiled
def test_memory_adds_up(device, rng):
    rows = blobs(rng, 5000)
    bias, full = (build(rows, device, bits=5, keep_vectors=keep).memory() for keep in (False, True))
    assert (bias.codes, bias.vectors, full.codes, full.vectors) == (20_000, 0, 20_000, rows.nbytes)
    assert 0 <= bias.spare <= 8 * 128 * 12 and bias.total < rows.nbytes / 5 < rows.nbytes < full.total


@pytest.mark.compiled
def test_each_search_sees_one_version_while_another_thread_writes(device, rng):
    rows, done = blobs(rng, 4200), threading.Event()
    index = build(rows[:200], device)

    def read():
        while not done.is_set():
            scores, ids = index.search(rows[0], 1000)
            assert len(ids) in (200, 300) and ids.min() % 100 == 0 and np.ptp(ids) == len(ids) - 1
            np.testing.assert_allclose(scores, ((rows[ids] - rows[0]) ** 2).sum(1), rtol=1e-5)

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            index.search(rows[0], 1000)
            for start in range(200, 4200, 100):
                index.add(rows[start : start + 100])
                index.remove(range(start - 200, start - 100))
        finally:
            done.set()
        for reader in readers:
            reader.result(PATIENCE)


def test_a_forked_child_can_search_and_write(rng):
    rows = blobs(rng, 3000)
    index = build(rows, "cpu")
    wanted = index.search(rows)
    (hits, added), code = in_forked_child(lambda: (tuple(index.search(rows)), index.add(rows)))
    assert_same(hits, wanted)
    assert (added, code, len(index)) == (range(3000, 6000), 0, 3000)
