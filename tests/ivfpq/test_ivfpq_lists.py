"""Inverted lists give the exact best decoded rows of the lists that they probe."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers import METRICS, assert_same, compiled, mask_of
from ivfpq_kit import DIM, Filled, labels_of, made_up, normal

from sluicedb import backends, reference
from sluicedb.backends import gate
from sluicedb.core.arrays import to_numpy
from sluicedb.core.vectors import BadQuery
from sluicedb.ivfpq import search
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.deletions import Deletions
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.search import search_range
from sluicedb.selfcheck import ivfpq


@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize("bits", range(1, 9))
def test_labels_of_every_width_at_every_offset(device, rng, sized, bits):
    quantiser = made_up(rng, dim=18, parts=9, bits=bits)
    filled = Filled(rng, device, quantiser, 300)
    np.testing.assert_array_equal(to_numpy(filled.coder.decode(filled.list_ids, filled.codes)), filled.rows)
    labels = labels_of(quantiser, filled.codes)
    codes = to_numpy(
        filled.coder.kernels.pack(filled.backend.put(labels.T.astype(np.int32, order="C")), quantiser.shape)
    )
    assert codes.shape == (300, -(-9 * bits // 8))
    np.testing.assert_array_equal(labels_of(quantiser, codes), labels)
    assert not np.unpackbits(codes, axis=1, bitorder="little")[:, 9 * bits :].any()
    filled.assert_exact(normal(rng, sized(20, 1), 18), 5)


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize(("dim", "parts", "bits"), [(1, 1, 8), (50, 2, 8), (7, 3, 4), (600, 300, 7), (2100, 3, 6)])
def test_codes_of_any_size(device, rng, dim, parts, bits):
    Filled(rng, device, made_up(rng, "dot", dim, parts, bits), 500).assert_exact(normal(rng, 3, dim), 10)


@pytest.mark.quick
@pytest.mark.kernels
@pytest.mark.parametrize("bits", [8, 0], ids=["codes", "flat"])
@pytest.mark.parametrize("metric", [compiled("cosine"), "dot", compiled("l2")])
def test_batches_of_each_size(device, rng, sized, metric, bits):
    filled = Filled(rng, device, made_up(rng, metric, bits=bits), sized(3000, 300))
    for batch in sized((1, 2, 30, 300), (2,)):
        filled.assert_exact(normal(rng, batch, DIM), 10)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [compiled(1), compiled(100), compiled(513), 1025, compiled(2049), compiled(7000)])
def test_any_k_under_a_mask(device, rng, sized, k):
    filled = Filled(rng, device, made_up(rng, lists=2), sized(6000, 1500))
    filled.assert_exact(normal(rng, sized(3, 1), DIM), k, rng.random(len(filled.rows)) < 0.9)


@pytest.mark.compiled
@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("probing", ["l2", "dot"])
@pytest.mark.parametrize("metric", METRICS)
def test_only_the_nearest_lists_are_probed(device, rng, metric, probing, residual):
    quantiser = made_up(rng, metric, lists=150, residual=residual, probing=probing)
    filled, queries = Filled(rng, device, quantiser, 1500, rng.integers(120, size=1500)), normal(rng, 40, DIM)
    unit = queries / np.linalg.norm(queries, axis=1, keepdims=True) if metric == "cosine" else queries
    for batch, probes in ((40, 1), (40, 40), (1, 40)):
        scores, ids = filled.search(queries[:batch], 20, probes)
        for q, nearest in enumerate(reference.search(quantiser.centroids, unit[:batch], probes, probing)[1]):
            wanted = filled.wanted(queries[q : q + 1], 20, np.isin(filled.list_ids, nearest))
            assert_same((scores[q : q + 1], ids[q : q + 1]), wanted)


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize("bits", [8, 0], ids=["codes", "flat"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("scale", "offset"), [(1, 50_000), (1e-3, 1), (1e16, 0), (1e-18, 0), (1e-30, 0), (0, 1)])
def test_estimates_that_lose_their_precision_lose_no_row(device, rng, metric, bits, scale, offset):
    scale = max(scale, 1e-18) if metric == "cosine" and not offset else scale  # its rows are near unit length
    quantiser = made_up(rng, metric, bits=bits, scale=scale, offset=offset)
    flat = None if bits else (normal(rng, 2000, DIM) * scale + offset).astype(np.float32).view(np.uint8)
    filled = Filled(rng, device, quantiser, 2000, codes=flat)
    filled.assert_exact(normal(rng, 20, DIM) * scale + offset, 10)
    filled.assert_exact(normal(rng, 20, DIM), 10)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_one_huge_codeword_and_one_far_list(device, rng, metric):
    plain = made_up(rng, metric)
    centroids, codebooks = plain.centroids.copy(), plain.codebooks.copy()
    centroids[1] *= 1e7
    codebooks[2, 5] *= 1e9
    filled = Filled(rng, device, Quantiser(metric, centroids, codebooks), 2000)
    filled.assert_exact(np.vstack([normal(rng, 10, DIM), filled.rows[filled.list_ids == 1][:5]]), 10)


def test_identical_rows_come_in_order(device, rng, sized):
    count = sized(30_000, 700)
    filled = Filled(rng, device, made_up(rng), count, np.zeros(count, int), np.zeros((count, 6), np.uint8))
    assert filled.search(normal(rng, 1, DIM), 5)[1].tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.compiled
def test_one_long_list(device, rng):
    Filled(rng, device, made_up(rng, lists=1), 200_000).assert_exact(normal(rng, 1, DIM), 10)


@pytest.mark.compiled
def test_a_code_for_the_zero_vector_scores_zero_under_cosine(device, rng):
    codebooks = made_up(rng).codebooks.copy()
    codebooks[:, 0] = 0
    codes = np.repeat(np.array([[0], [1]], np.uint8), 6, 1)
    filled = Filled(rng, device, Quantiser("cosine", np.zeros((1, DIM)), codebooks), 2, codes=codes)
    scores, ids = filled.search(-filled.rows[1:], 2)
    assert (scores.tolist(), ids.tolist()) == ([[0, -1]], [[0, 1]])


def allow_scratch(monkeypatch, filled, size):
    from sluicedb.backends.gpu.lists.pipeline import PROGRAM_BYTES

    for list_id in (filled.backend, filled.coder.kernels):
        monkeypatch.setattr(list_id, "scratch_bytes", PROGRAM_BYTES + size)


@pytest.mark.triton
def test_a_search_that_cannot_have_its_scratch_takes_less(device, rng, torch, monkeypatch):
    filled, sizes = Filled(rng, device, made_up(rng), 300), []
    allow_scratch(monkeypatch, filled, 0)
    monkeypatch.setattr(filled.coder.kernels, "scratch_bytes", 2**30)

    def scarce(stream, size, grant=filled.backend.scratch):
        sizes.append(size)
        if size == sizes[0]:
            raise torch.OutOfMemoryError
        return grant(stream, size)

    monkeypatch.setattr(filled.backend, "scratch", scarce)
    filled.assert_exact(normal(rng, 2, DIM), 3)
    assert sizes[0] > sizes[1] == sizes[2]


def test_a_batch_is_split_into_passes(device, rng, sized, monkeypatch):
    filled, queries = Filled(rng, device, made_up(rng), 300), normal(rng, sized(50, 2), DIM)
    if device == "cpu":
        monkeypatch.setattr("sluicedb.backends.cpu.lists.PASS_BYTES", 5000)
    else:
        allow_scratch(monkeypatch, filled, sized(20_000, 0))
    filled.assert_exact(queries, 3)
    queries[-1, 0] = np.nan
    with pytest.raises(BadQuery):
        filled.search(queries, 3)


@pytest.mark.triton
@pytest.mark.sanitize
def test_a_pass_whose_bounds_do_not_fit_is_made_again(device, rng, monkeypatch):
    quantiser = made_up(rng, lists=100)
    filled = Filled(rng, device, quantiser, 1300, np.arange(1300).clip(None, 99))
    allow_scratch(monkeypatch, filled, 7000)
    queries = quantiser.centroids[[99, 99, 3, 99]] + normal(rng, 4, DIM) / 100
    scores, ids = filled.search(queries, 3, 1)
    assert_same((scores[[0, 1, 3]], ids[[0, 1, 3]]), filled.wanted(queries[[0, 1, 3]], 3, filled.list_ids == 99))
    assert ids[2].tolist() == [3, -1, -1]


@pytest.mark.quick
@pytest.mark.parametrize(("metric", "bits"), [("l2", 8), compiled("dot", 8), compiled("l2", 0)])
def test_range_search(device, rng, sized, monkeypatch, metric, bits):
    monkeypatch.setattr(search, "HITS_AT_ONCE", 2100)
    filled, queries = (
        Filled(rng, device, made_up(rng, metric, bits=bits), sized(3000, 200)),
        normal(rng, sized(6, 1), DIM),
    )
    allowed = rng.random(len(filled.rows)) < 0.8
    scores, ids = reference.search(filled.rows, queries, len(filled.rows), metric, allowed)
    for threshold in sized(
        (scores[0, 0], scores[0, len(allowed) // 4], scores[0, -1], np.inf, -np.inf), (scores[0, 7],)
    ):
        within = scores <= threshold if metric == "l2" else scores >= threshold
        counts, *hits = search_range(filled.lists, queries, float(threshold), 4, filled.backend.put(allowed))
        assert counts.tolist() == within.sum(1).tolist()
        assert_same(hits, (scores[within], ids[within]))


@pytest.mark.compiled
def test_every_version_of_a_branching_history_keeps_its_rows(device, rng):
    source, queries = Filled(rng, device, made_up(rng), 1000), normal(rng, 3, DIM)
    history = [(InvertedLists.empty(source.coder), np.zeros(0, int), np.zeros(0, bool))]
    for _ in range(60):
        lists, picks, live = history[-1 if rng.random() < 0.8 else rng.integers(len(history))]
        if rng.random() < 0.65:
            new = rng.integers(1000, size=rng.choice([0, 1, 5, 130, 400]))
            lists = lists.add(source.list_ids[new], source.codes[new])
            history.append((lists, np.append(picks, new), np.append(live, np.ones(len(new), bool))))
        else:
            gone = np.flatnonzero(live & (rng.random(len(live)) < rng.choice([0.02, 0.5, 1])))
            history.append((lists.remove(gone), picks, live & ~mask_of(gone, len(live))))
    for lists, picks, live in history:
        numbers = lists.live_rows()
        list_ids, codes = map(to_numpy, lists.export(numbers))
        assert (len(lists), lists.row_count, numbers.tolist()) == (live.sum(), len(live), np.flatnonzero(live).tolist())
        np.testing.assert_array_equal(codes, source.codes[picks[live]])
        np.testing.assert_array_equal(list_ids, source.list_ids[picks[live]])
        np.testing.assert_array_equal(lists.sizes, np.bincount(list_ids, minlength=4))
        assert 2 * lists.slots <= 3 * len(lists)
        for allowed in (None, rng.random(len(live)) < 0.5):
            ids = source.search(queries, 8, allowed=allowed, lists=lists)[1]
            wanted = reference.search(
                source.rows[picks], queries, 8, "l2", live if allowed is None else live & allowed
            )[1]
            np.testing.assert_array_equal(ids, np.pad(wanted, [(0, 0), (0, 8 - wanted.shape[1])], constant_values=-1))


def test_delete_epochs_that_run_out_are_made_again(device):
    backend = backends.choose(device)[0]
    history = [replace(Deletions.all_but(backend, np.arange(1, 8), 8), epoch=3)]
    for row in (1, 2, 3, 4, 5, 9):
        history.append(history[-1].mark_deleted(np.array([row]), 10))
    for count, deletions in enumerate(history):
        assert np.flatnonzero(~to_numpy(deletions.live_mask(11))).tolist() == [0, 1, 2, 3, 4, 5, 9][: count + 1]
    assert [one.delete_epochs is history[0].delete_epochs for one in history] == [True] * 4 + [False] * 3


def test_small_writes_and_the_reads_after_them_take_no_memory_for_each_row(rng):
    filled, query = Filled(rng, "cpu", made_up(rng), 200_000), normal(rng, 1, DIM)

    def step(lists, row):
        lists = lists.add(filled.list_ids[:1], filled.codes[:1]).remove(np.array([row]))
        np.testing.assert_array_equal(lists.export(np.array([lists.row_count - 1]))[1], filled.codes[:1])
        return lists, filled.search(query, 1, lists=lists)[1].item()

    best = filled.wanted(query, 4)[1][0]
    lists = step(filled.lists.add(filled.list_ids[:999], filled.codes[:999]), best[0])[0]
    tracemalloc.start()
    try:
        assert step(step(lists, best[1])[0], best[2])[1] == best[3]
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.kernels
@pytest.mark.parametrize(("filing", "bits"), [("l2", 8), ("l2", 3), ("dot", 0)])
def test_a_row_gets_the_same_code_alone_as_in_a_batch(rng, filing, bits):
    """The rows lie halfway between two centroids, and some centroids repeat."""
    plain = made_up(rng, bits=bits, lists=70)
    quantiser = replace(plain, centroids=plain.centroids[rng.integers(70, size=150)], filing=filing)
    coder, rows = Coder(backends.choose("cpu")[0], quantiser), (plain.centroids[:-1] + plain.centroids[1:]) / 2
    alone = [np.concatenate(parts) for parts in zip(*(coder.encode(row[None]) for row in rows), strict=True)]
    for found, wanted in zip(alone, coder.encode(rows), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("bits", [5, 0], ids=["codes", "flat"])
@pytest.mark.parametrize("metric", METRICS)
def test_array_operations_insert_rows_as_the_fused_kernel_does(rng, metric, bits):
    filled = Filled(rng, "cpu", made_up(rng, metric, bits=bits), 300)
    filled.coder.fused = None
    other = (
        InvertedLists.empty(filled.coder)
        .add(filled.list_ids[:70], filled.codes[:70])
        .add(filled.list_ids[70:], filled.codes[70:])
    )
    np.testing.assert_array_equal(other.export(np.arange(300))[1], filled.codes)
    np.testing.assert_array_equal(other.radii, filled.lists.radii)
    terms = [each.pages.terms.take(each.locate(np.arange(300))[1]) for each in (other, filled.lists)]
    np.testing.assert_array_equal(*terms)


def test_bad_codes_are_refused(device, rng):
    filled = Filled(rng, device, made_up(rng, bits=0), 5)
    for list_id in (-1, 4):
        with pytest.raises(ValueError, match="list numbers must be from 0 to 3"):
            filled.lists.add(np.array([list_id]), filled.codes[:1])
    with pytest.raises(ValueError, match=r"uint8 of shape \(5, 88\)"):
        filled.lists.add(filled.list_ids, filled.codes[:, :-1])
    with pytest.raises(ValueError, match="a code in list 2 is not finite"):
        filled.lists.add(np.array([2]), np.full((1, DIM), np.nan, np.float32).view(np.uint8))
    with pytest.raises(KeyError, match="row 3 is not in the index"):
        filled.lists.remove(np.array([3])).export(np.array([1, 3]))
    np.testing.assert_array_equal(to_numpy(filled.lists.export(np.array([4, 0]))[1]), filled.codes[[4, 0]])


@pytest.mark.parametrize(
    ("centroids", "codebooks", "message"),
    [
        (np.zeros((0, 4)), None, "none of them empty"),
        (np.full((1, 4), np.nan), None, "must be finite"),
        (np.zeros((1, 4)), np.zeros((2, 15, 2)), "must have shape"),
        (np.zeros((1, 4)), np.zeros((2, 512, 2)), "1 to 8 bits"),
        (np.zeros((1, 3)), np.ones((2, 16, 2)), "zeros past component 3"),
    ],
)
def test_a_bad_quantiser_is_refused(centroids, codebooks, message):
    with pytest.raises(ValueError, match=message):
        Quantiser("l2", centroids, codebooks)


@pytest.mark.compiled
@pytest.mark.sanitize
def test_the_self_checks_pass(device):
    assert not [(name, fault) for name, check in ivfpq.checks(backends.choose(device)[0]) if (fault := check())]


@pytest.mark.triton
def test_an_untried_gpu_with_wrong_kernels_is_refused(device, rng, monkeypatch):
    backend = backends.choose(device)[0]
    kernels = backends.kernels(backend, "lists")
    monkeypatch.setattr(type(backend), "tried", False)
    monkeypatch.setattr(gate, "_faults", {})
    monkeypatch.setattr(
        kernels, "decode_residuals", lambda *given, sound=kernels.decode_residuals: sound(*given) * 1.001
    )
    with pytest.raises(RuntimeError, match="codes of 6 bytes are decoded wrongly"):
        Coder(backend, made_up(rng))
