"""The same calls on the same index give the same answers here and in Faiss."""

import faiss_kit as kit
import numpy as np
import pytest
from faiss_kit import D, assert_alike, converted, filled
from helpers import gaussian

import sluicedb.faiss as ours

theirs = pytest.importorskip("faiss")


def pair(description, rows, metric=ours.METRIC_L2, ids=None):
    real = filled(theirs, description, rows, metric, ids)
    return converted(real, theirs, ours), real


def assert_agree(mine, real, queries, k=12):
    assert (mine.d, mine.ntotal, mine.metric_type) == (real.d, real.ntotal, real.metric_type)
    assert_alike(mine.search(queries, k), real.search(queries, k))


@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("description", kit.PLAIN + kit.MAPPED)
def test_each_library_searches_what_the_other_built(description, metric, rng):
    rows, queries = gaussian(rng, 300), gaussian(rng, 25)
    built = filled(ours, description, rows, metric)
    for mine, real in pair(description, rows, metric), (built, converted(built, ours, theirs)):
        assert type(mine).__name__.removesuffix("L2").removesuffix("IP") in type(real).__name__
        for batch, k in (queries, 10), (queries[:1], 1), (queries[:3], 320), (queries[:0], 3):
            assert_agree(mine, real, batch, k)


@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("description", kit.PLAIN + kit.MAPPED)
def test_the_same_writes_give_the_same_file(description, metric, rng):
    rows, more = gaussian(rng, 300), gaussian(rng, 40)
    mine, real = pair(description, rows, metric)
    for index in mine, real:
        if "IDMap" in description or "IVF" in description:
            index.add_with_ids(more, np.arange(40) // 2 + 1000)
        else:
            index.add(more)
    np.testing.assert_array_equal(ours.serialize_index(mine), theirs.serialize_index(real))
    mine.reset()
    real.reset()
    np.testing.assert_array_equal(ours.serialize_index(mine), theirs.serialize_index(real))


@pytest.mark.parametrize("description", [*kit.PLAIN, "IDMap,Flat", "IDMap2,PQ7x4np"])
def test_a_history_of_adds_removals_and_merges(description, rng):
    mine, real = pair(description, gaussian(rng, 300))
    queries, mapped = gaussian(rng, 5), "IDMap" in description
    for step in range(8):
        more, gone = gaussian(rng, 30), rng.choice(kit.own_ids(300) if mapped else 400, 35)
        counts = []
        for library, index in (ours, mine), (theirs, real):
            counts.append((index.remove_ids(gone), index.remove_ids(library.IDSelectorRange(5 * step, 5 * step + 9))))
            target = library.clone_index(index) if step % 2 else index
            if step % 2:
                target.reset()
            target.add_with_ids(more, np.arange(30) + 5 * step) if mapped else target.add(more)
            if step % 2:
                index.merge_from(target, step if mapped or "IVF" in description else 0)
                assert target.ntotal == 0
        assert counts[0] == counts[1]
        assert_agree(mine, real, queries)
        assert_agree(mine, converted(mine, ours, theirs), queries)
    if mapped:
        np.testing.assert_array_equal(ours.vector_to_array(mine.id_map), theirs.vector_to_array(real.id_map))


def selectors(library, ids, bitmap):
    some, span = library.IDSelectorBatch(ids), library.IDSelectorRange(20, 200)
    yield from (some, span, library.IDSelectorBitmap(bitmap), library.IDSelectorAll())
    yield from (library.IDSelectorNot(some), library.IDSelectorRange(-5, 3), library.IDSelectorRange(9, 9))
    yield from (join(some, span) for join in (library.IDSelectorAnd, library.IDSelectorOr, library.IDSelectorXOr))
    yield library.IDSelectorArray(np.unique(ids % 200))  # Faiss's flat search stops at an id that it does not hold
    yield library.IDSelectorBatch(7, library.swig_ptr(ids))
    yield library.IDSelectorBitmap(4, library.swig_ptr(bitmap))
    yield library.PyCallbackIDSelector(lambda number: number % 3 == 0)


@pytest.mark.parametrize("description", ["Flat", "IVF6,Flat", "IVF6,PQ10x5np", "IDMap,Flat"])
def test_selectors(description, rng):
    ids = rng.permutation(400)[:300] if "IDMap" in description else None
    mine, real = pair(description, gaussian(rng, 300), ids=ids)
    queries, named, bitmap = gaussian(rng, 4), rng.integers(-9, 500, 90), rng.integers(256, size=20, dtype=np.uint8)
    for _ in range(2):
        for one, other in zip(selectors(ours, named, bitmap), selectors(theirs, named, bitmap), strict=True):
            assert [one.is_member(i) for i in range(0, 170, 7)] == [other.is_member(i) for i in range(0, 170, 7)]
            assert_alike(
                mine.search(queries, 9, params=kit.parameters(ours, description, sel=one)),
                real.search(queries, 9, params=kit.parameters(theirs, description, sel=other)),
            )
        assert mine.remove_ids(np.arange(0, 90, 3)) == real.remove_ids(np.arange(0, 90, 3))


@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("description", [*kit.PLAIN, "IDMap,Flat"])
def test_range_search(description, metric, rng):
    mine, real = pair(description, gaussian(rng, 300), metric)
    queries = gaussian(rng, 6)
    scores = np.unique(real.search(queries, 9)[0])[15:-15]
    widest = np.diff(scores).argmax()  # so that rounding moves no hit across
    threshold = float(scores[widest : widest + 2].mean())
    (lims, *found), (want_lims, *want) = mine.range_search(queries, threshold), real.range_search(queries, threshold)
    np.testing.assert_array_equal(lims, want_lims, strict=True)
    assert lims[-1] > 10
    np.testing.assert_array_equal(found[1], want[1], strict=True)
    np.testing.assert_allclose(found[0], want[0], rtol=1e-5, strict=True)


@pytest.mark.parametrize("coarse", kit.METRICS)
@pytest.mark.parametrize("metric", kit.METRICS)
def test_an_ivf_range_goes_list_by_list_whatever_the_ids(metric, coarse, rng):
    rows, everything = gaussian(rng, 900), np.inf if metric == ours.METRIC_L2 else -np.inf
    real = theirs.IndexIVFFlat(theirs.IndexFlat(D, coarse), D, 6, metric)
    real.train(rows)
    real.add_with_ids(rows[:500], rng.permutation(500))
    mine, queries, found = converted(real, theirs, ours), gaussian(rng, 5), []
    for library, index in (ours, mine), (theirs, real):
        index.add_with_ids(rows[500:], kit.own_ids(400))
        for selector in None, library.IDSelectorRange(0, 300):
            params = library.SearchParametersIVF(nprobe=4, sel=selector)
            found.append(index.range_search(queries, everything, params=params)[2])
    kit.assert_equal(found[:2], found[2:])


@pytest.mark.parametrize("description", [*kit.PLAIN, "IDMap2,Flat"])
def test_reconstruction(description, rng):
    mine, real = pair(description, gaussian(rng, 300), ids=np.arange(300)[::-1] if "IDMap" in description else None)
    queries, results = gaussian(rng, 3), []
    for index in mine, real:
        parts = [index.reconstruct_n(), index.reconstruct_n(290), index.reconstruct_n(3, 4), index.reconstruct_n(0, 0)]
        parts.append(index.search_and_reconstruct(queries, 2)[2])
        if "IVF" in description:
            index.make_direct_map()
        results.append([*parts, index.reconstruct(17), index.reconstruct_batch(np.array([9, 2, 9]))])
    kit.assert_equal(*results)


@pytest.mark.parametrize("bits", range(1, 9))
def test_every_code_width(bits, rng):
    rows = gaussian(rng, 300, 12)
    mine, real = pair(f"PQ3x{bits}np", rows)
    codes = real.pq.compute_codes(rows)
    kit.assert_equal([mine.pq.compute_codes(rows), mine.pq.decode(codes)], [codes, real.pq.decode(codes)])
    assert_agree(mine, real, rows[:4])


@pytest.mark.parametrize("by_residual", [True, False])
@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("coarse", kit.METRICS)
def test_the_quantizer_keeps_its_own_metric(coarse, metric, by_residual, rng):
    rows, queries = gaussian(rng, 300) * rng.uniform(1, 3, (300, 1)).astype(np.float32), gaussian(rng, 9)
    mine = ours.IndexIVFPQ(ours.IndexFlat(D, coarse), D, 6, 7, 4)
    assert mine.metric_type == ours.METRIC_L2
    mine.metric_type, mine.by_residual, mine.nprobe = metric, by_residual, 2
    mine.train(rows)
    real = converted(mine, ours, theirs)
    mine.add(rows)
    real.add(rows)
    assert_agree(mine, real, queries)
    assert_agree(converted(real, theirs, ours), real, queries)


@pytest.mark.parametrize("kind", ["NoMap", "Array", "Hashtable"])
@pytest.mark.parametrize("count", [2, 300])  # the two ways to write the lists' sizes
def test_direct_maps_in_files(kind, count, rng):
    rows = gaussian(rng, 300)
    mine, ids = filled(ours, "IVF6,Flat", rows), np.arange(count) if kind == "Array" else kit.own_ids(count)
    mine.reset()
    mine.add_with_ids(rows[count - 1 :: -1], ids[::-1])
    mine.set_direct_map_type(getattr(ours.DirectMap, kind))
    real = converted(mine, ours, theirs)
    for index in real, converted(real, theirs, ours):
        assert (index.direct_map.type, index.nprobe) == (getattr(theirs.DirectMap, kind), 2)
        assert_agree(mine, index, rows[:3])
        if kind != "NoMap":
            np.testing.assert_array_equal(index.reconstruct_batch(ids), rows[:count])


@pytest.mark.parametrize("description", [*kit.PLAIN, *kit.MAPPED, "IVF1M,Flat", "IVF2k,PQ5,IDMap", "IVF3(Flat),Flat"])
def test_new_indexes_have_the_same_file(description):
    data = theirs.serialize_index(theirs.index_factory(D, description))
    np.testing.assert_array_equal(ours.serialize_index(ours.index_factory(D, description)), data)
    np.testing.assert_array_equal(ours.serialize_index(ours.deserialize_index(data)), data)


MISTAKES = {
    "wrong d": lambda f, x: f.IndexFlatL2(D + 1).add(x),
    "k of 0": lambda f, x: filled(f, "Flat", x).search(x, 0),
    "1-D query": lambda f, x: filled(f, "Flat", x).search(x[0], 1),
    "too few ids": lambda f, x: f.index_factory(D, "IDMap,Flat").add_with_ids(x, np.arange(3)),
    "unknown attribute": lambda f, x: setattr(f.IndexFlatL2(D), "nprobe", 3),
    "nprobe on an id map": lambda f, x: setattr(f.index_factory(D, "IDMap,IVF4,Flat"), "nprobe", 3),
    "unknown option": lambda f, x: f.Kmeans(D, 3, iterations=1),
    "float64 in place": lambda f, x: f.normalize_L2(x.astype(np.float64)),
    "add before train": lambda f, x: f.index_factory(D, "IVF4,Flat").add(x),
    "search before train": lambda f, x: f.index_factory(D, "IVF4,Flat").search(x, 1),
    "too few for the lists": lambda f, x: f.index_factory(D, "IVF400,Flat").train(x),
    "too few for the codes": lambda f, x: f.index_factory(D, "PQ7").train(x),
    "too few for Kmeans": lambda f, x: f.Kmeans(D, 400).train(x),
    "M does not divide d": lambda f, x: f.IndexPQ(D, 3, 8),
    "quantizer's d": lambda f, x: f.IndexIVFFlat(f.IndexFlatL2(3), D, 4),
    "ids on Flat": lambda f, x: f.IndexFlatL2(D).add_with_ids(x, np.arange(len(x))),
    "add on IDMap": lambda f, x: f.index_factory(D, "IDMap,Flat").add(x),
    "reconstruct on IDMap": lambda f, x: filled(f, "IDMap,Flat", x).reconstruct(11),
    "absent id": lambda f, x: filled(f, "IDMap2,Flat", x).reconstruct(1),
    "past the end": lambda f, x: filled(f, "Flat", x).reconstruct(len(x)),
    "negative key": lambda f, x: filled(f, "Flat", x).reconstruct(-1),
    "range past the end": lambda f, x: filled(f, "Flat", x).reconstruct_n(90, 20),
    "wrapping a full index": lambda f, x: f.IndexIDMap(filled(f, "Flat", x)),
    "no direct map": lambda f, x: filled(f, "IVF2,Flat", x).reconstruct(1),
    "array map of other ids": lambda f, x: filled(f, "IVF2,Flat", x, ids=kit.own_ids(len(x))).make_direct_map(),
    "plain parameters on IVF": lambda f, x: filled(f, "IVF2,Flat", x).search(x, 1, params=f.SearchParameters()),
    "plain parameters on PQ": lambda f, x: filled(f, "PQ7x4np", x).search(x, 1, params=f.SearchParameters()),
    "no probes": lambda f, x: filled(f, "IVF2,Flat", x).search(x, 1, params=f.SearchParametersIVF(nprobe=0)),
    "add_id on Flat": lambda f, x: filled(f, "Flat", x).merge_from(filled(f, "Flat", x), 5),
    "merging other kinds": lambda f, x: filled(f, "Flat", x).merge_from(filled(f, "IVF2,Flat", x)),
    "merging other centroids": lambda f, x: filled(f, "IVF2,Flat", x).merge_from(filled(f, "IVF2,Flat", -x), 0),
    "bad factory string": lambda f, x: f.index_factory(D, "IVF4, Flat"),
    "missing file": lambda f, x: f.read_index("no such index.faiss"),
    "missing folder": lambda f, x: f.write_index(f.IndexFlatL2(D), "no such folder/index.faiss"),
    "an array of another type": lambda f, x: f.deserialize_index(f.serialize_index(f.IndexFlatL2(D)).astype(int)),
    "NaN in training": lambda f, x: f.index_factory(D, "IVF2,Flat").train(x * np.nan),
    "NaN in Kmeans": lambda f, x: f.Kmeans(D, 2).train(x * np.nan),
    "a negative count": lambda f, x: filled(f, "Flat", x).reconstruct_n(101),
    "ids in two dimensions": lambda f, x: filled(f, "Flat", x).remove_ids(np.ones((2, 2), np.int64)),
    "no such direct map": lambda f, x: filled(f, "IVF2,Flat", x).set_direct_map_type(7),
    "no subquantizers": lambda f, x: f.index_factory(D, "PQ0"),
    "merging other metrics": lambda f, x: f.IndexFlatL2(D).merge_from(f.IndexFlatIP(D)),
    "an empty path": lambda f, x: f.read_index(""),
    "not an index": lambda f, x: f.deserialize_index(np.zeros(99, np.uint8)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_catches_faiss_s_error_catches_ours(mistake, rng):
    rows = gaussian(rng, 100)
    with pytest.raises((AssertionError, AttributeError, RuntimeError, TypeError, ValueError)) as real:
        MISTAKES[mistake](theirs, rows)
    with pytest.raises(real.type):
        MISTAKES[mistake](ours, rows)


@pytest.mark.parametrize("metric", kit.METRICS)
def test_functions_of_plain_arrays(metric, rng):
    rows, queries = gaussian(rng, 200), gaussian(rng, 30)
    for base, batch, k in (rows, queries, 5), (rows, queries[:1], 5), (rows[:2], queries, 4):
        assert_alike(ours.knn(batch, base, k, metric), theirs.knn(batch, base, k, metric))
    distances = [library.pairwise_distances(queries, rows, metric) for library in (ours, theirs)]
    np.testing.assert_allclose(*distances, rtol=0, atol=2e-4, strict=True)


@pytest.mark.parametrize("spherical", [False, True])
def test_kmeans_takes_the_same_steps_from_the_same_start(spherical, rng):
    centres = 3 * gaussian(rng, 5)
    rows = centres[np.arange(400) % 5] + gaussian(rng, 400)
    ours.normalize_L2(rows)
    mine, real = (library.Kmeans(D, 5, niter=4, spherical=spherical) for library in (ours, theirs))
    assert mine.train(rows, init_centroids=rows[:5]) == pytest.approx(real.train(rows, init_centroids=rows[:5]), 1e-4)
    assert 1 < len(real.obj) < 4  # it stops once nothing moves
    np.testing.assert_allclose(mine.obj, real.obj, rtol=1e-4, strict=True)
    np.testing.assert_allclose(mine.centroids, real.centroids, atol=1e-5, strict=True)
    assert type(mine.index).__name__ == type(real.index).__name__
    assert_alike(*([part[:, None] for part in model.assign(rows)] for model in (mine, real)))


@pytest.mark.parametrize("description", ["PQ7x4np", "IVF6,PQ10x5np"])
def test_training_codes_the_rows_about_as_well(description, rng):
    rows = 2 * gaussian(rng, 6)[np.arange(1500) % 6] + gaussian(rng, 1500)
    mine, real = (((filled(f, description, rows).reconstruct_n() - rows) ** 2).sum() for f in (ours, theirs))
    assert mine < 1.05 * real


@pytest.mark.parametrize(
    ("description", "name", "advice"),
    [
        ("ITQ,Flat", "ITQTransform", "PCAMatrix"),
        ("IVF4,PQ10+10", "IndexIVFPQR", "IndexRefineFlat"),
        ("IVF4,FlatDedup", "IndexIVFFlatDedup", "IndexIVFFlat"),
        ("LSH", "IndexLSH", "Hamming"),
        ("NSG8", "IndexNSGFlat", "IndexFlat"),
        ("PQ10x9", "9 bits", "at most 8"),
    ],
)
def test_other_kinds_are_refused_by_name(description, name, advice):
    with pytest.raises(NotImplementedError, match=f"{name}.*{advice}"):
        converted(theirs.index_factory(D, description), theirs, ours)
    with pytest.raises(NotImplementedError, match=advice):
        ours.index_factory(D, description)


def test_other_metrics_modes_and_objects_are_refused(rng):
    polysemous = filled(theirs, "PQ7x4np", gaussian(rng, 100))
    polysemous.search_type = theirs.IndexPQ.ST_HE
    for index, name in (theirs.IndexFlat(D, theirs.METRIC_L1), "METRIC_L1"), (polysemous, "search_type"):
        with pytest.raises(NotImplementedError, match=name):
            converted(index, theirs, ours)
    with pytest.raises(TypeError, match="deserialize_index converts"):
        ours.serialize_index(polysemous)


@pytest.mark.parametrize("description", ["Flat", "PQ7x5", "IVF1,Flat", "IVF256,PQ7x4", "IDMap,IVF257,Flat"])
def test_a_standalone_code_has_faiss_s_size(description):
    assert ours.index_factory(D, description).sa_code_size() == theirs.index_factory(D, description).sa_code_size()


@pytest.mark.parametrize("faiss", [ours, theirs], ids=["ours", "theirs"])
def test_common_idioms_run_with_or_without_a_gpu(faiss, rng):
    rows, model = gaussian(rng, 200), faiss.Kmeans(D, 4, niter=2, gpu=True)
    model.train(rows)
    quantizer = faiss.IndexFlatL2(D)
    index = faiss.IndexIDMap(inner := faiss.IndexIVFFlat(quantizer, D, 4))
    quantizer.add(model.centroids)
    quantizer.is_trained = inner.is_trained = index.is_trained = True
    index.add_with_ids(rows, np.arange(200) + 7)
    assert index.search(rows[:1], 1)[1].tolist() == [[7]]


@pytest.mark.parametrize("description", ["Flat", "PQ7x4", "IVF6,Flat", "IVF6,PQ7x4", "IVF6,PQ7x4np", "IDMap2,Flat"])
def test_attributes_start_alike(description):
    names = """
        by_residual code_size do_polysemous_training max_codes metric_arg nlist nprobe own_fields parallel_mode
        polysemous_ht quantizer_trains_alone scan_table_threshold search_type thisown use_precomputed_table verbose
    """
    mine, real = (library.index_factory(D, description) for library in (ours, theirs))
    for one, other in (mine, real), (ours.clone_index(mine), theirs.clone_index(real)):
        want = {name: getattr(other, name) for name in names.split() if hasattr(other, name)}
        assert {name: getattr(one, name) for name in want} == want
    assert isinstance(mine, ours.IndexFlatCodes) == isinstance(real, theirs.IndexFlatCodes)
    assert mine.reconstruct_n().shape == real.reconstruct_n().shape
    options = vars(ours.ClusteringParameters())
    assert options == {name: getattr(theirs.ClusteringParameters(), name, value) for name, value in options.items()}


@pytest.mark.parametrize("description", kit.PLAIN)
def test_the_metric_can_be_changed_afterwards(description, rng):
    mine, real = pair(description, gaussian(rng, 300))
    for index in mine, real:
        index.remove_ids(np.arange(5))
        index.metric_type = ours.METRIC_INNER_PRODUCT
    assert_agree(mine, real, queries := gaussian(rng, 5))
    assert_agree(converted(mine, ours, ours), real, queries)


@pytest.mark.parametrize("faiss", [ours, theirs], ids=["ours", "theirs"])
def test_less_common_idioms_give_the_same(faiss, rng):
    rows = gaussian(rng, 200)
    index = filled(faiss, "IVF6,PQ7x4np", rows)
    want, quantizer = index.search(rows, 1)[1], faiss.clone_index(index.quantizer)
    quantizer.this.disown()
    index.quantizer, index.nprobe = quantizer, 0
    faiss.ParameterSpace().set_index_parameters(index, "nprobe=2,ht=2048")
    params = faiss.IVFSearchParameters(nprobe=2, quantizer_params=faiss.SearchParameters())
    assert (index.search(rows, 1, params=params, numeric_type=faiss.Float32)[1] == want).all() and params in {params}
    faiss.merge_into(index, faiss.clone_index(index), True)
    np.testing.assert_array_equal(index.reconstruct_n(200, 200), index.reconstruct_n(0, 200))

    mapped = filled(faiss, "IDMap2,Flat", rows, ids=np.arange(200))
    id_map = mapped.id_map
    mapped.check_compatible_for_merge(faiss.clone_index(mapped))
    mapped.remove_ids(np.array([0]))
    mapped.construct_rev_map()
    assert (id_map.size(), id_map.at(0), faiss.downcast_index(None)) == (199, 1, None)

    model = faiss.Kmeans(D, 3.0)
    assert model.iteration_stats is None and model.train(rows[:3]) == 0
    np.testing.assert_array_equal(model.centroids, rows[:3])
    model.reset(5)
    model.train(rows, init_centroids=rows[:2])
    assert model.centroids.shape == (5, D)


def test_options_that_would_change_the_result_are_refused(rng):
    rows, index = gaussian(rng, 50), ours.IndexPQ(D, 7, 4)
    some_lists = ours.SearchParametersIVF(quantizer_params=ours.SearchParameters(sel=ours.IDSelectorAll()))
    for call, name in (
        (lambda: ours.Kmeans(D, 2, int_centroids=True).train(rows), "int_centroids"),
        (lambda: ours.Kmeans(D, 2, frozen_centroids=True).train(rows), "frozen_centroids"),
        (lambda: setattr(index, "search_type", index.ST_HE), "search_type"),
        (lambda: index.add(rows, ours.Int8), "numeric_type"),
        (lambda: filled(ours, "IVF2,Flat", rows).search(rows, 1, params=some_lists), "quantizer_params"),
    ):
        with pytest.raises(NotImplementedError, match=name):
            call()
