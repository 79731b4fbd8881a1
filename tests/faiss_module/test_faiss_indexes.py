"""Conventions, writes and bad input, with no need of Faiss itself."""

import copy
import pickle
import threading

import faiss_kit as kit
import numpy as np
import pytest
from faiss_kit import FLOAT32_MAX, D, assert_equal, filled
from helpers import expected, gaussian, in_forked_child

import sluicedb.faiss as faiss
from sluicedb.faiss.base.stored import stored_indexes
from sluicedb.faiss.storage import id_table, version

EVERY = kit.PLAIN + kit.MAPPED


@pytest.mark.parametrize(("metric", "name"), [(faiss.METRIC_L2, "l2"), (faiss.METRIC_INNER_PRODUCT, "dot")])
@pytest.mark.parametrize("description", kit.PLAIN)
def test_answers_are_exact_for_the_stored_vectors(description, metric, name, rng):
    index, queries = filled(faiss, description, gaussian(rng, 200), metric), gaussian(rng, 5)
    params = faiss.SearchParametersIVF(nprobe=10**9) if "IVF" in description else None
    assert_equal(index.search(queries, 7, params=params), expected(index.reconstruct_n(), queries, 7, name))


@pytest.mark.parametrize(
    ("metric", "worst"), [(faiss.METRIC_L2, FLOAT32_MAX), (faiss.METRIC_INNER_PRODUCT, -FLOAT32_MAX)]
)
@pytest.mark.parametrize("description", EVERY)
def test_missing_hits_and_queries_that_are_not_finite_are_padded(description, metric, worst, rng):
    index, queries = filled(faiss, description, gaussian(rng, 60), metric), gaussian(rng, 4)
    want, want_range = index.search(queries, 70), index.range_search(queries[::2], worst)
    assert (want[0][:, 60:] == worst).all() and (want[1][:, 60:] == -1).all()
    queries[1, 3], queries[3, 0] = np.nan, np.inf
    want[0][1::2], want[1][1::2] = worst, -1
    assert_equal(index.search(queries, 70), want)
    assert_equal(index.search(queries[1:2], 2), [part[1:2, :2] for part in want])
    assert_equal(index.range_search(queries, worst), [want_range[0][[0, 1, 1, 2, 2]], *want_range[1:]])
    assert np.isnan(index.search_and_reconstruct(queries, 1)[2]).all(axis=(1, 2)).tolist() == [False, True] * 2
    with pytest.raises(ValueError, match="norm"):
        index.search(np.full((1, D), 1e19), 1)
    index.remove_ids(faiss.IDSelectorAll())
    assert_equal(index.search(queries[:1], 2), [np.full((1, 2), worst), np.full((1, 2), -1)])
    assert index.range_search(queries, worst)[0].tolist() == [0] * 5


@pytest.mark.parametrize("description", kit.PLAIN)
def test_a_query_that_is_too_long_is_named_by_its_place_in_the_batch(description, rng):
    index, queries = filled(faiss, description, gaussian(rng, 60)), gaussian(rng, 80)
    queries[1, 0], queries[70] = np.nan, 1e19
    calls = [lambda: index.search(queries, 1), lambda: index.range_search(queries, 1)]
    if "IVF" in description:
        calls.append(lambda: index.search(queries, 1, params=faiss.SearchParametersIVF(nprobe=3, max_codes=15)))
    for call in calls:
        with pytest.raises(ValueError, match=r"^x\[70\] has norm"):
            call()


HARD = {
    "ties after rounding": lambda noise: 1 + noise / 2**21,
    "a large offset": lambda noise: 50_000 + noise,
    "cancellation": lambda noise: noise + np.resize([1e6, -1e6], noise.shape[1]) * np.sign(noise[:, :1]),
    "underflow": lambda noise: noise * 1e-23,
    "the largest norms": lambda noise: noise * 1e16,
    "repeats": lambda noise: noise[np.arange(len(noise)) % 3],
}


@pytest.mark.parametrize(("metric", "name"), [(faiss.METRIC_L2, "l2"), (faiss.METRIC_INNER_PRODUCT, "dot")])
@pytest.mark.parametrize("kind", HARD)
def test_float32_sums_rule_out_no_hit_of_whole_lists(kind, metric, name, rng):
    for width in 3, 64, D:
        rows = HARD[kind](gaussian(rng, 1500, width)).astype(np.float32)
        queries = np.abs(rows[:7]) if kind == "cancellation" else rows[:7]
        index, odd = filled(faiss, "IVF3,Flat", rows, metric), np.arange(1500) % 2 == 1
        for selector, eligible in (None, None), (faiss.IDSelectorBatch(np.flatnonzero(odd)), odd):
            found = index.search(queries, 20, params=faiss.SearchParametersIVF(nprobe=3, sel=selector))
            assert_equal(found, expected(rows, queries, 20, name, eligible))
        assert_equal(faiss.knn(queries[:5], rows[:-1], 20, metric), expected(rows[:-1], queries[:5], 20, name))
        index.nprobe, flat = 3, filled(faiss, "Flat", rows, metric)
        barely = np.nextafter(found[0][0, -1], np.float32(np.inf if name == "l2" else -np.inf))
        (lims, *hits), want = index.range_search(queries, barely), flat.range_search(queries, barely)
        by_row = np.lexsort((hits[1], np.repeat(np.arange(7), np.diff(lims).astype(int))))
        assert_equal([lims, *(part[by_row] for part in hits)], want)


def test_knn_pads_and_names_a_bad_row(rng):
    rows = gaussian(rng, 9)
    assert faiss.knn(rows[:1], rows[:0], 2)[1].tolist() == [[-1, -1]]
    assert faiss.knn(rows[:1], rows[::-9].astype(np.float64), 2)[1].tolist() == [[0, -1]]
    rows[8, 1] = np.inf
    for call in lambda: faiss.knn(rows[:1], rows, 1), lambda: faiss.pairwise_distances(rows[:1], rows):
        with pytest.raises(ValueError, match=r"^xb\[8\] holds infinity"):
            call()


def test_a_range_lists_hits_in_the_order_added_so_that_the_first_is_the_original():
    index = faiss.IndexFlatL2(1)
    index.add(rows := [[0.2], [0.1], [0.0]])
    assert index.range_search([[0]], 1.0)[2].tolist() == [0, 1, 2]
    lims, _, ids = index.range_search(rows, 1.0)
    assert ids[lims[:-1]].tolist() == [0, 0, 0]


def test_a_range_is_strict():
    for index, threshold, ids in (faiss.IndexFlatL2(1), 1, [1]), (faiss.IndexFlatIP(1), 1, [2, 3]):
        index.add([[0], [1], [2], [3]])
        assert index.range_search([[1]], threshold)[2].tolist() == ids
        assert index.range_search([[1]], np.nan)[2].tolist() == []


@pytest.mark.parametrize("description", EVERY)
def test_any_history_matches_a_list_of_ids_and_vectors(description, rng, monkeypatch):
    monkeypatch.setattr(version, "MIN_COMPACTED_ROWS", 5)
    monkeypatch.setattr(id_table, "MAX_UNSORTED", 20)
    index, queries = filled(faiss, description, gaussian(rng, 100)), gaussian(rng, 2)
    index.reset()
    keeps_ids, coder = description not in kit.PLAIN[:2], faiss.clone_index(getattr(index, "index", index))
    if "IVF" in description:
        faiss.extract_index_ivf(index).nprobe = 6
        faiss.extract_index_ivf(index).set_direct_map_type(faiss.DirectMap.Hashtable)
    ids, vectors = np.empty(0, np.int64), np.empty((0, D), np.float32)
    for step in range(25):
        new, new_ids = gaussian(rng, 12), rng.integers(60, size=12)
        index.add_with_ids(new, new_ids) if keeps_ids else index.add(new)
        coder.reset()
        coder.add(new)
        ids, vectors = np.append(ids, new_ids), np.vstack([vectors, coder.reconstruct_n()])
        ids = ids if keeps_ids else np.arange(len(ids))
        if step % 3 == 2:
            gone = rng.integers(60, size=rng.choice([5, 90]))
            kept = ~np.isin(ids, gone)
            assert index.remove_ids(gone) == len(ids) - kept.sum()
            ids, vectors = ids[kept] if keeps_ids else np.arange(kept.sum()), vectors[kept]
        assert index.ntotal == len(ids)
        odd = kit.parameters(faiss, description, sel=faiss.IDSelectorBatch(range(1, 400, 2)))
        if "IVF" in description:
            odd.nprobe = 6
        for params, eligible in (None, None), (odd, ids % 2 == 1):
            scores, positions = expected(vectors, queries, len(ids), "l2", eligible)
            want = np.minimum(scores, FLOAT32_MAX), np.where(positions < 0, -1, ids[positions])
            assert_equal(index.search(queries, len(ids), params=params), want)
        if description != "IDMap,Flat":
            last = dict(zip(ids.tolist(), vectors, strict=True))
            np.testing.assert_array_equal(index.reconstruct_batch(list(last)), list(last.values()))
    assert len(stored_indexes(index)[0]._version.own_ids.removed) <= 2 * index.ntotal + 5


@pytest.mark.parametrize("description", EVERY)
def test_bad_vectors_and_ids_change_nothing(description, rng):
    index, more = filled(faiss, description, gaussian(rng, 100)), gaussian(rng, 5)
    before, more[3, 1] = faiss.serialize_index(index), np.nan
    with pytest.raises(ValueError, match=r"\[3\] holds NaN"):
        index.add_with_ids(more, range(5)) if "IDMap" in description else index.add(more)
    for ids, message in ([0.5, 1], "not an exact integer"), ([True, False], "booleans"):
        with pytest.raises(TypeError, match=message):
            index.add_with_ids(more[:2], ids)
        with pytest.raises(TypeError, match=message):
            index.remove_ids(ids)
    with pytest.raises(RuntimeError, match="itself"):
        index.merge_from(index)
    np.testing.assert_array_equal(faiss.serialize_index(index), before)


@pytest.mark.parametrize("description", ["Flat", "IVF6,Flat"])
def test_a_query_that_is_too_long_is_named_under_the_right_metric(description, rng):
    index, queries = filled(faiss, description, gaussian(rng, 100), faiss.METRIC_INNER_PRODUCT), gaussian(rng, 3)
    queries[0, 0], queries[2, 0] = np.nan, 1e30
    for search in index.search, index.range_search:
        with pytest.raises(ValueError, match=r"x\[2\] has norm 1e\+30, .* under dot"):
            search(queries, 1)


@pytest.mark.parametrize("description", kit.PLAIN[1:])
def test_training_that_fails_changes_nothing(description, rng):
    index, rows = faiss.index_factory(D, description), gaussian(rng, 9000)
    before, rows[8765, 0] = faiss.serialize_index(index), np.inf
    with pytest.raises(ValueError, match=r"x\[8765\] holds infinity"):
        index.train(rows)
    with pytest.raises(RuntimeError, match=r"training points \(5\)"):
        index.train(rows[:5])
    np.testing.assert_array_equal(faiss.serialize_index(index), before)
    index.train(np.ones((50, D)))  # degenerate, but it works
    index.add(np.ones((3, D)))
    assert index.search(np.ones((1, D)), 3)[1].tolist() == [[0, 1, 2]]


def test_codes_are_never_left_without_their_training(rng):
    rows = gaussian(rng, 100)
    index, other = filled(faiss, "IVF6,PQ7x4", rows), filled(faiss, "IVF6,PQ7x4", -rows)
    want = index.search(rows, 3)
    for change in (
        lambda: index.train(-rows),
        lambda: index.merge_from(other),
        lambda: setattr(index, "is_trained", False),
        lambda: setattr(index, "by_residual", False),
        lambda: setattr(index, "quantizer", other.quantizer),
    ):
        with pytest.raises(RuntimeError, match="train"):
            change()
    index.quantizer.reset()
    index.pq.train(-rows)
    for each in index, faiss.clone_index(index), pickle.loads(pickle.dumps(index)):
        assert_equal(each.search(rows, 3), want)


def test_centroids_of_the_caller_s_own_are_used(rng):
    rows, quantizer = gaussian(rng, 100), faiss.IndexFlatL2(D)
    late, trained = faiss.IndexIVFFlat(quantizer, D, 4), faiss.IndexIVFFlat(quantizer, D, 4)
    trained.train(rows)
    quantizer.reset()
    quantizer.add(rows[:4])
    late.is_trained = True
    again = faiss.IndexIVFFlat(quantizer, D, 4)
    again.train(-rows)
    members = np.flatnonzero(quantizer.assign(rows)[:, 0] == 2)
    for index in late, trained, again, faiss.IndexIVFFlat(quantizer, D, 4):
        index.add(rows)
        assert set(index.search(rows[2:3], 100)[1][0]) == {*members, -1}


def test_max_codes_stops_after_the_list_that_reaches_it(rng):
    rows, queries = gaussian(rng, 200), gaussian(rng, 12)
    index = filled(faiss, "IVF6,Flat", rows)
    seen = np.bincount(index.quantizer.assign(rows)[:, 0])[index.quantizer.assign(queries, 5)].cumsum(axis=1)
    probes = np.minimum((seen < 70).sum(axis=1) + 1, 5)
    assert len(set(probes)) > 1
    faiss.ParameterSpace().set_index_parameters(index, "nprobe=5,max_codes=70")
    found = index.search(queries, 200)
    for at, count in enumerate(probes):
        want = index.search(queries[at : at + 1], 200, params=faiss.SearchParametersIVF(nprobe=count))
        assert_equal([part[at : at + 1] for part in found], want)


def test_only_selected_vectors_count_towards_max_codes(rng):
    rows, queries, some = gaussian(rng, 300), gaussian(rng, 12), faiss.IDSelectorBatch(range(0, 300, 5))
    index = filled(faiss, "IVF6,Flat", rows)
    ids = index.search(queries, 60, params=faiss.SearchParametersIVF(nprobe=6, max_codes=25, sel=some))[1]
    assert 25 <= (ids >= 0).sum(axis=1).min() < 60


def test_merging_ivf_indexes_continues_ids_that_count_from_zero(rng):
    rows = gaussian(rng, 100)
    index = filled(faiss, "IVF6,Flat", rows)
    index.make_direct_map()
    index.merge_from(faiss.clone_index(index))
    np.testing.assert_array_equal(index.reconstruct_batch([7, 107]), rows[[7, 7]])
    for change in (lambda: index.remove_ids([1]), lambda: index.add_with_ids(rows[:1], [900])):
        with pytest.raises(RuntimeError, match="Hashtable"):
            change()
    index.make_direct_map(False)
    index.remove_ids([1])
    assert np.isnan(index.reconstruct_n(0, 3)).all(axis=1).tolist() == [False, True, False]


def test_an_id_map_and_its_inner_index_stay_in_step(rng):
    rows, inner = gaussian(rng, 4), faiss.IndexFlatL2(D)
    index = faiss.IndexIDMap(inner)
    index.add_with_ids(rows, np.array([5, 2**64 - 2, 7, 8], np.uint64))
    with pytest.raises(RuntimeError, match="inside an IndexIDMap"):
        inner.add(rows)
    inner.remove_ids([0])
    assert (index.id_map.size(), index.id_map.at(0), index.assign(rows[1:]).tolist()) == (3, -2, [[-2], [7], [8]])
    faiss.vector_to_array(index.id_map)[:] = 0
    assert index.id_map.at(2) == 8
    faiss.clone_index(inner).add(rows)


@pytest.mark.parametrize("description", EVERY)
def test_copies_are_equal_and_independent(description, rng):
    rows = gaussian(rng, 100)
    index = filled(faiss, description, rows)
    index.remove_ids(index.search(rows[:1], 3)[1][0])
    want = index.search(rows, 3)
    for twin in faiss.clone_index(index), copy.copy(index), copy.deepcopy(index), pickle.loads(pickle.dumps(index)):
        assert type(twin) is type(index)
        assert_equal(twin.search(rows, 3), want)
        twin.add_with_ids(rows, range(100)) if "IDMap" in description else twin.add(rows)
        twin.reset()
        twin.train(-rows)
        assert_equal(index.search(rows, 3), want)


def test_a_selector_s_mask_is_not_reused_once_it_or_the_index_has_changed():
    index, bitmap, named, span = (
        faiss.IndexFlatL2(1),
        np.array([2], np.uint8),
        np.array([5]),
        faiss.IDSelectorRange(7, 8),
    )
    index.add(np.arange(8)[:, None])
    arrays = faiss.IDSelectorOr(faiss.IDSelectorBitmap(bitmap), faiss.IDSelectorArray(named))
    params = faiss.SearchParameters(sel=faiss.IDSelectorOr(arrays, span))
    changes = [lambda: None, lambda: bitmap.fill(4), lambda: named.fill(4), lambda: setattr(span, "imin", 6)]
    changes.append(lambda: index.remove_ids([0]))
    for change, ids in zip(
        changes, [[1, 5, 7, -1], [2, 5, 7, -1], [2, 4, 7, -1], [2, 4, 6, 7], [2, 4, 6, -1]], strict=True
    ):
        change()
        assert index.search([[0]], 4, params=params)[1].tolist() == [ids]


def test_selectors_on_ids_of_any_size(rng):
    ids = np.append(kit.own_ids(3000), [np.iinfo(np.int64).min, np.iinfo(np.int64).max, 0, 9, -7])
    index = faiss.index_factory(1, "IDMap,Flat")
    index.add_with_ids(np.zeros((len(ids), 1)), ids)
    assert index.remove_ids(faiss.IDSelectorBitmap(b"\0\2")) == 1
    assert index.remove_ids(faiss.IDSelectorBitmap(b"")) == index.remove_ids([]) == 0
    assert index.remove_ids(np.append(ids[::3], ids[:500] + 1)) == len(ids[::3]) - 1
    assert faiss.vector_to_array(index.id_map).tolist() == [i for at, i in enumerate(ids.tolist()) if at % 3]
    with pytest.raises(TypeError, match="packbits"):
        faiss.IDSelectorBitmap(np.ones(8, bool))
    with pytest.raises(TypeError, match="IDSelectorBatch"):
        index.search([[0]], 1, params=faiss.SearchParameters(sel=ids))


@pytest.mark.parametrize("first", [-(2**63), -(2**63) + 1, -20, 0, 30, 2**63 - 100])
def test_sets_of_ids_near_and_far(first, rng):
    asked = np.concatenate([np.arange(100) + start for start in (-(2**63), -50, 2**63 - 100)] * 120)
    for size in 0, 3, 40:
        near = rng.integers(100, size=size) + first
        for ids in near, np.append(near, [first, first + 99]), np.append(near, 2**40):
            chosen = faiss.IDSelectorBatch(ids)
            np.testing.assert_array_equal(chosen._contains(asked), np.isin(asked, ids))
            np.testing.assert_array_equal(chosen._contains_range(60), np.isin(np.arange(60), ids))


def test_an_id_leads_to_its_last_live_vector_and_a_callback_sees_only_live_ids(monkeypatch):
    monkeypatch.setattr(id_table, "MAX_UNSORTED", 0)
    index = faiss.index_factory(1, "IDMap2,Flat")
    index.add_with_ids([[0], [1], [2], [3]], [7, 8, 7, 9])
    assert index.reconstruct(7) == 2
    index.index.remove_ids([2])
    assert index.reconstruct(7) == 0
    index.remove_ids([8])
    with pytest.raises(RuntimeError, match="key 8 not found"):
        index.reconstruct(8)
    rule = faiss.IDSelectorNot(faiss.PyCallbackIDSelector({7: True, 9: False}.__getitem__))
    assert index.search([[0]], 2, params=faiss.SearchParameters(sel=rule))[1].tolist() == [[9, -1]]


def test_results_go_into_the_caller_s_arrays(rng):
    rows = gaussian(rng, 9)
    index, scores, ids, vector = (
        filled(faiss, "Flat", rows),
        np.empty((9, 2), "f4"),
        np.empty((9, 2), "i8"),
        rows[0] * 0,
    )
    found = index.search(rows, 2, D=scores, I=ids)
    assert found[0] is scores and found[1] is ids and index.reconstruct(4, vector) is vector
    assert_equal([scores, ids, vector], [*index.search(rows, 2), rows[4]])
    with pytest.raises(AssertionError, match="I must be int64"):
        index.search(rows, 2, I=ids.astype(np.int32))


def test_normalize_l2_works_in_place_at_any_scale_and_layout():
    for x in (
        np.zeros((4, 2), np.float32),
        np.zeros((4, 4), np.float32)[:, ::2],
        np.zeros((4, 2), np.float32, order="F"),
    ):
        x[:] = [[3, 4], [0, 0], [3e37, 4e37], [3 * 2.0**-149, 4 * 2.0**-149]]
        faiss.normalize_L2(x)
        np.testing.assert_allclose(x, [[0.6, 0.8], [0, 0], [0.6, 0.8], [0.6, 0.8]], rtol=2e-7)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        faiss.normalize_L2(x)


def test_kmeans_is_seeded_keeps_its_best_run_and_follows_new_centroids(rng):
    rows = gaussian(rng, 300)
    once, again, other, best = (faiss.Kmeans(D, 7, niter=3, **more) for more in ({}, {}, {"seed": 5}, {"nredo": 6}))
    objectives = [model.train(rows) for model in (once, again, other, best)]
    assert objectives[0] == objectives[1] != objectives[2] and objectives[3] <= objectives[0]
    assert objectives[3] == best.obj[2::3].min()
    once.centroids = rows[:7]
    assert once.assign(rows[:7])[1].tolist() == list(range(7))


@pytest.mark.parametrize("description", ["Flat", "IDMap,Flat", "IVF6,Flat"])
def test_each_search_sees_one_version(description, rng):
    """The one row far from the origin always has a known id, or is last."""
    rows = gaussian(rng, 60)
    index, done, seen = filled(faiss, description, rows), threading.Event(), set()
    far, plain = np.full((1, D), 9, np.float32), description == "Flat"

    def search():
        while not done.is_set():
            scores, ids = index.search(far, 70)
            seen.add(bool(scores[0, 0]) or int(ids[0, 0]) == ((ids >= 0).sum() - 1 if plain else 777))

    reader = threading.Thread(target=search)
    reader.start()
    try:
        for _ in range(50):
            index.add(far) if plain else index.add_with_ids(far, [777])
            index.remove_ids([0])
            index.remove_ids([index.ntotal - 1 if plain else 777])
    finally:
        done.set()
        reader.join()
    assert seen == {True}


def test_a_forked_child_can_write_while_the_parent_holds_the_lock(rng):
    rows = gaussian(rng, 60)
    index = filled(faiss, "IVF6,Flat", rows)
    index.search(rows, 1)
    with index._writing():
        assert in_forked_child(lambda: (index.remove_ids([0]), index.assign(rows[1:2]).item())) == ((1, 1), 0)


def test_the_number_of_threads_can_be_limited():
    most = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    limited = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(most + 7)
    assert (limited, faiss.omp_get_max_threads()) == (1, most)


@pytest.mark.parametrize(
    ("name", "advice"), [("IndexNSGFlat", "IndexFlat"), ("ITQMatrix", "PCA"), ("IndexShardsIVF", "IndexShards")]
)
def test_a_class_out_of_scope_names_the_nearest_thing(name, advice):
    with pytest.raises(NotImplementedError, match=f"{name}. .*{advice}"):
        getattr(faiss, name)(8, 32)


def test_other_names_out_of_scope_say_what_there_is():
    for name, advice in ("hammings", "Hamming"), ("HNSWStats", "IndexFlat"), ("rand", "IndexIVFPQ"):
        with pytest.raises(AttributeError, match=f"{name}. .*{advice}"):
            getattr(faiss, name)
    with pytest.raises(NotImplementedError, match="METRIC_L1"):
        faiss.IndexFlat(4, faiss.METRIC_L1)
    with pytest.raises(NotImplementedError, match="'ITQ16'"):
        faiss.index_factory(32, "ITQ16,IVF8,PQ16")
    with pytest.raises(ValueError, match="limit"):
        faiss.IndexFlatL2(10**6)
