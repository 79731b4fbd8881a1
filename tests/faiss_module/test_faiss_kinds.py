"""HNSW, scalar quantizers, fast scan and the wrappers, beside Faiss: their factory strings, files and answers."""

import pickle

import faiss_kit as kit
import numpy as np
import pytest
from faiss_kit import D, assert_alike, assert_equal, converted, filled
from helpers import gaussian

import sluicedb.faiss as ours

theirs = pytest.importorskip("faiss")

BFLOAT16 = pytest.param("SQbf16", marks=pytest.mark.slow)  # it has kernels of its own to compile
SCALAR = ["SQ8", "SQ4", "SQ6", "SQfp16", BFLOAT16, "IVF6,SQ8", "IVF6,SQ6", "IVF6,SQfp16", "IDMap2,SQ8"]
TRANSFORMED = ["PCA70,Flat", "RR,L2norm,IVF6,Flat", "IDMap2,PCAWR70,SQ8", "RR,IDMap,Flat", "Pad72,RR70,PQ7x4np"]
REFINED = ["PQ7x4np,RFlat", "IDMap2,RR,IVF6,Flat,RFlat", "PQ7x4np,Refine(SQ8)", "SQ4,Refine(RR,Flat)"]
FAST_SCAN = ["PQ7x4fs", "PQ7x4fs_64", "IVF6,PQ7x4fs", "IVF6,PQ7x4fsr_96"]
GRAPHS = ["HNSW8", "IDMap2,HNSW8,Flat", "HNSW8_SQ8", "HNSW8,PQ7x4np", "IVF6_HNSW8,Flat", "IVF6(HNSW8,Flat),SQ8"]


def structure(library, index):
    index = library.downcast_index(index)
    inner = [name for name in ("index", "base_index", "refine_index", "quantizer", "storage") if hasattr(index, name)]
    options = [getattr(index, name, None) for name in ("d", "is_trained", "by_residual", "bbs", "k_factor")]
    name = type(index).__name__.removesuffix("L2").removesuffix("IP")
    return name, options, [structure(library, getattr(index, name)) for name in inner]


@pytest.mark.parametrize("description", SCALAR + TRANSFORMED + REFINED + FAST_SCAN + GRAPHS)
def test_a_factory_string_makes_the_same_indexes_and_an_untrained_file_keeps_them(description):
    mine, real = ours.index_factory(D, description), theirs.index_factory(D, description)
    want = structure(theirs, real)
    for index in mine, converted(real, theirs, ours), pickle.loads(pickle.dumps(mine)), ours.clone_index(mine):
        assert structure(ours, index) == want
    assert converted(mine, ours, theirs).is_trained == real.is_trained


@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("description", SCALAR + TRANSFORMED + REFINED)
def test_each_library_searches_and_writes_what_the_other_built(description, metric, rng):
    rows, queries = gaussian(rng, 150), gaussian(rng, 6)
    real, built = filled(theirs, description, rows, metric), filled(ours, description, rows, metric)
    np.testing.assert_array_equal(ours.serialize_index(converted(real, theirs, ours)), theirs.serialize_index(real))
    for pair in (converted(real, theirs, ours), real), (built, converted(built, ours, theirs)):
        for batch, k in (queries, 10), (queries[:2], 170), (queries[:0], 3):
            assert_alike(*(index.search(batch, k) for index in pair))


@pytest.mark.parametrize("description", ["Flat", "PQ7x4np", "IVF6,Flat", "IVF6,PQ10x5np", *SCALAR[:-1], *REFINED[::2]])
def test_standalone_codes_are_faiss_s(description, rng):
    real = filled(theirs, description, gaussian(rng, 150))
    mine, rows = converted(real, theirs, ours), 1.5 * gaussian(rng, 40)  # some of which are out of range
    codes = real.sa_encode(rows)
    assert mine.sa_code_size() == real.sa_code_size()
    np.testing.assert_array_equal(mine.sa_encode(rows), codes, strict=True)
    np.testing.assert_allclose(mine.sa_decode(codes), real.sa_decode(codes), atol=1e-6)
    for index in mine, real:
        index.add(rows)
    np.testing.assert_array_equal(ours.serialize_index(mine), theirs.serialize_index(real))


@pytest.mark.parametrize("qtype", range(9))
@pytest.mark.parametrize(("rangestat", "amount"), [(0, 0), (0, 0.1), (1, 2), (2, 0.05)])
def test_a_scalar_quantizer_learns_and_codes_as_faiss_s(qtype, rangestat, amount, rng):
    rows = rng.uniform(0, 127, (100, 9)).astype(np.float32)
    rows[:, 3] = 5
    mine, real = ours.ScalarQuantizer(9, qtype), theirs.ScalarQuantizer(9, qtype)
    for sq in mine, real:
        sq.rangestat, sq.rangestat_arg = rangestat, amount
        sq.train(rows)
    ranges = theirs.vector_to_array(real.trained)
    np.testing.assert_allclose(ours.vector_to_array(mine.trained), ranges, atol=1e-3)
    ours.copy_array_to_vector(ranges, mine.trained)
    np.testing.assert_array_equal(mine.compute_codes(rows), codes := real.compute_codes(rows))
    np.testing.assert_allclose(mine.decode(codes), real.decode(codes), atol=2e-5)


@pytest.mark.parametrize(("description", "low"), [("SQ8_direct", 0), ("SQ8_direct_signed", -128), ("SQfp16", 65_000)])
def test_a_type_without_ranges_refuses_what_it_cannot_hold(description, low, rng):
    index, rows = ours.index_factory(D, description), rng.integers(low, low + 256, (20, D)).astype(np.float32)
    index.add(rows)
    np.testing.assert_array_equal(index.reconstruct_n(), rows.astype(np.float16))
    np.testing.assert_array_equal(converted(index, ours, theirs).reconstruct_n(), index.reconstruct_n())
    rows[7, 1] += 1000
    with pytest.raises(ValueError, match=r"\[7\]"):
        index.add(rows)
    assert index.ntotal == 20


@pytest.mark.parametrize(("description", "low"), [("SQ8_direct", 0), ("SQ8_direct_signed", -128)])
@pytest.mark.parametrize("metric", kit.METRICS)
def test_the_direct_types_cut_fractions_off_and_search_as_faiss_s(description, low, metric, rng):
    rows, queries = (rng.uniform(low, low + 255, (count, D)).astype(np.float32) for count in (150, 6))
    real, mine = (filled(library, description, rows, metric) for library in (theirs, ours))
    np.testing.assert_array_equal(ours.serialize_index(mine), theirs.serialize_index(real))
    np.testing.assert_array_equal(mine.sa_encode(rows), real.sa_encode(rows))
    read, want = converted(real, theirs, ours), real.search(queries.round(), 10)
    for index in mine, read, ours.IndexRefine(ours.clone_index(mine), read):
        assert_equal(index.search(queries.round(), 10), want)
    mine.merge_from(read)
    np.testing.assert_array_equal(mine.reconstruct_n(150), real.reconstruct_n())


@pytest.mark.parametrize("qtype", ["QT_8bit", "QT_8bit_uniform"])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_bytes_with_ranges_are_multiplied_as_their_decoded_vectors(qtype, scale, rng):
    rows, queries = scale * (gaussian(rng, 200) * np.linspace(0, 3, D, dtype="f") + 1), scale * gaussian(rng, 6)
    mine = ours.IndexScalarQuantizer(D, getattr(ours.ScalarQuantizer, qtype), ours.METRIC_INNER_PRODUCT)
    mine.train(rows)
    mine.add(rows[:150])
    other = ours.clone_index(mine)
    other.reset()
    other.add(rows[150:])
    mine.merge_from(other)
    assert mine.remove_ids(np.arange(10)) == 10
    real = converted(mine, ours, theirs)
    np.testing.assert_array_equal(mine.reconstruct_n(), mine.sa_decode(real.sa_encode(rows[10:])))
    scores, ids = mine.search(queries, 195)
    want = real.search(queries, 190)
    assert_alike((scores[:, :190] / np.float32(scale**2), ids[:, :190]), (want[0] / np.float32(scale**2), want[1]))
    assert (ids[:, 190:] == -1).all() and (scores[:, 190:] == -kit.FLOAT32_MAX).all()
    queries[4, 0] = np.nan
    for threshold in -np.inf, scores[0, 20], np.nextafter(scores[0, 20], -np.inf), np.inf:
        lims, found, found_ids = mine.range_search(queries, threshold)
        for at in range(6):
            inside, hits = (scores[at] > threshold) & (ids[at] >= 0) & (at != 4), slice(*lims[at : at + 2])
            order = ids[at, inside].argsort()
            assert_equal((found[hits], found_ids[hits]), (scores[at, inside][order], ids[at, inside][order]))


def test_bytes_keep_their_codes_and_ids_through_changes_of_metric(rng):
    rows, queries = gaussian(rng, 150), gaussian(rng, 6)
    index = filled(ours, "IDMap2,SQ8", rows)
    for at, metric in enumerate([ours.METRIC_INNER_PRODUCT, ours.METRIC_L2]):
        index.remove_ids(kit.own_ids(150)[at : at + 1])
        index.metric_type, want = metric, filled(ours, "IDMap2,SQ8", rows, metric)
        want.remove_ids(kit.own_ids(150)[: at + 1])
        assert_equal(index.search(queries, 9), want.search(queries, 9))
        np.testing.assert_array_equal(ours.serialize_index(index), ours.serialize_index(want))
    with pytest.raises(RuntimeError, match="cannot merge"):
        filled(ours, "IDMap2,SQ8", rows, ours.METRIC_INNER_PRODUCT).merge_from(index)


@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("description", FAST_SCAN)
def test_fast_scan_files_hold_the_same_codes_which_are_scored_exactly(description, metric, rng, monkeypatch):
    monkeypatch.setattr("sluicedb.faiss.kinds.fast_scan.CHUNK_BLOCKS", 1)
    monkeypatch.setattr("sluicedb.backends.cpu.lists.Kernels.chunk_bytes", 23 * (4 * D + 64))
    rows, queries = gaussian(rng, 300), gaussian(rng, 6)
    real = filled(theirs, description, rows, metric)
    mine = converted(real, theirs, ours)
    np.testing.assert_array_equal(ours.serialize_index(mine), theirs.serialize_index(real))
    if "IVF" in description:
        mine.nprobe = 6
    decoded = mine.sa_decode(mine.sa_encode(rows))  # Faiss's `reconstruct` is wrong for blocks of more than 32
    assert_alike(mine.search(queries, 9), theirs.knn(queries, decoded, 9, metric))


def test_a_pq_index_converts_to_fast_scan(rng):
    rows = gaussian(rng, 100)
    for description, kind in ("PQ7x4", ours.IndexPQFastScan), ("IVF6,PQ7x4", ours.IndexIVFPQFastScan):
        fast = kind(index := filled(ours, description, rows), 64)
        want = index.search(rows, 3)
        index.reset()
        assert_equal(fast.search(rows, 3), want)
        assert converted(fast, ours, theirs).bbs == 64
    with pytest.raises(RuntimeError, match="nbits = 4"):
        ours.IndexPQFastScan(D, 7, 8)


@pytest.mark.parametrize("description", GRAPHS)
def test_hnsw_is_answered_exactly_and_written_as_its_storage(description, rng):
    rows, queries = gaussian(rng, 150), gaussian(rng, 6)
    real = filled(theirs, description, rows)
    theirs.ParameterSpace().set_index_parameter(real, "quantizer_efSearch" if "IVF" in description else "efSearch", 900)
    mine = converted(real, theirs, ours)
    exhaustive, again = converted(mine, ours, theirs), converted(mine, ours, ours)
    assert "HNSW" not in str(structure(theirs, exhaustive)) and structure(ours, again) == structure(theirs, real)
    graph = getattr(again, "quantizer", getattr(again, "index", again)).hnsw
    assert (graph.M, graph.efSearch, graph.efConstruction) == (8, 900, 40)
    for index in real, exhaustive, again:
        assert_alike(mine.search(queries, 5), index.search(queries, 5))


def test_hnsw_takes_its_options_and_selectors(rng):
    index, rows = ours.IndexHNSWFlat(D, 16, ours.METRIC_INNER_PRODUCT), gaussian(rng, 50)
    index.add(rows)
    twin = ours.clone_index(index)
    ours.ParameterSpace().set_index_parameters(twin, "efSearch=64,efConstruction=80")
    assert (index.hnsw.efSearch, twin.hnsw.efSearch, twin.hnsw.efConstruction) == (16, 64, 80)
    params = ours.SearchParametersHNSW(efSearch=1, sel=ours.IDSelectorRange(0, 20))
    assert_equal(twin.search(rows, 5, params=params), ours.knn(rows, rows[:20], 5, ours.METRIC_INNER_PRODUCT))


@pytest.mark.parametrize("metric", kit.METRICS)
@pytest.mark.parametrize("description", ["IVF6,Flat", "IVF6,PQ10x5np", "IVF6,SQ8"])
def test_search_preassigned(description, metric, rng, monkeypatch):
    monkeypatch.setattr("sluicedb.faiss.storage.subsets.CHUNK_COMPONENTS", 16 * D)
    real, queries = filled(theirs, description, gaussian(rng, 200), metric, kit.own_ids(200)), gaussian(rng, 9)
    mine = converted(real, theirs, ours)
    distances, lists = (np.ascontiguousarray(each[:, [1, 4]]) for each in real.quantizer.search(queries, 6))
    lists[0], lists[1, 0] = -1, -1
    for k in 5, 210:
        assert_alike(*(index.search_preassigned(queries, k, lists, distances) for index in (mine, real)))
    queries[2, 0] = np.nan
    assert_equal(mine.search_preassigned(queries, 5, mine.quantizer.assign(queries, 2), None), mine.search(queries, 5))
    with pytest.raises(RuntimeError, match="names list 6"):
        mine.search_preassigned(queries, 1, np.full((9, 2), 6), None)


@pytest.mark.parametrize("options", [(), (-0.5,), (0, True), (-0.5, True)])
def test_pca_is_faiss_s_up_to_a_rotation(options, rng):
    rows = gaussian(rng, 200, 12) * np.arange(1, 13, dtype=np.float32) + 3
    mine, real = ours.PCAMatrix(12, 5, *options), theirs.PCAMatrix(12, 5, *options)
    products = []
    for pca in mine, real:
        pca.train(rows)
        products.append(pca.apply_py(rows) @ pca.apply(rows).T)
    np.testing.assert_allclose(*products, atol=1e-4 * products[1].max())
    np.testing.assert_allclose(mine.eigenvalues, theirs.vector_to_array(real.eigenvalues), rtol=1e-3)
    assert mine.is_orthonormal == real.is_orthonormal
    np.testing.assert_array_equal(ours.PCAMatrix(12, 5, *options).copy_from(mine).apply(rows), mine.apply(rows))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("PCAMatrix", (12, 5)), ("RandomRotationMatrix", (12, 5)), ("RandomRotationMatrix", (12, 20)),
        ("CenteringTransform", (12,)), ("NormalizationTransform", (12,)), ("RemapDimensionsTransform", (12, 5, True)),
        ("RemapDimensionsTransform", (12, 29, True)), ("RemapDimensionsTransform", (12, 5, False)),
    ],
)  # fmt: skip
def test_a_transform_s_file_goes_both_ways(name, given, rng, tmp_path):
    rows, path = gaussian(rng, 50, 12), str(tmp_path / "transform")
    for source, target in (ours, theirs), (theirs, ours):
        written = getattr(source, name)(*given)
        written.train(rows)
        source.write_VectorTransform(written, path)
        read, out = target.read_VectorTransform(path), written.apply(rows)
        np.testing.assert_allclose(read.apply(rows), out, atol=1e-5)
        if target is ours:
            np.testing.assert_allclose(read.reverse_transform(out), written.reverse_transform(out), atol=1e-5)
    if "Remap" in name:
        np.testing.assert_array_equal(getattr(ours, name)(*given).apply(rows), out)


@pytest.mark.slow
def test_opq_lowers_the_error_as_much_as_faiss_s(rng):
    rows, errors = gaussian(rng, 1000) * 0.8 ** np.arange(D, dtype=np.float32), []
    for library in ours, theirs:
        opq = library.OPQMatrix(D, 7)
        opq.niter_pq_0 = 8
        opq.pq = pq = library.ProductQuantizer(D, 7, 4)
        index = library.IndexPreTransform(opq, library.IndexPQ(D, 7, pq.nbits))
        index.train(rows)
        errors.append(np.square(index.sa_decode(index.sa_encode(rows)) - rows).sum())
    plain = filled(ours, "PQ7x4", rows)
    assert errors[0] < 1.1 * errors[1] and errors[0] < 0.8 * np.square(plain.reconstruct_n() - rows).sum()


@pytest.mark.parametrize("spherical", [False, True])
def test_clustering_from_the_same_start(spherical, rng):
    rows, found = 4 * gaussian(rng, 5)[np.arange(300) % 5] + gaussian(rng, 300), []
    for library in ours, theirs:
        clustering, index = library.Clustering(D, 5), library.IndexFlatL2(D)
        clustering.niter, clustering.spherical = 3, spherical
        library.copy_array_to_vector(rows[:5].ravel(), clustering.centroids)
        index.add(rows)
        clustering.train(rows, index)
        stats = clustering.iteration_stats
        np.testing.assert_array_equal(index.reconstruct_n().ravel(), library.vector_to_array(clustering.centroids))
        found.append(np.append(index.reconstruct_n(), stats.at(stats.size() - 1).obj))
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("keep_max", [False, True])
def test_results_merge_as_in_faiss(keep_max, rng):
    scores = np.sort(rng.standard_normal((3, 4, 5), np.float32))[..., :: -1 if keep_max else 1].copy()
    ids = rng.permutation(60).reshape(3, 4, 5)
    heaps = [library.ResultHeap(4, 12, keep_max) for library in (ours, theirs)]
    for heap in heaps:
        heap.add_result(scores[0], ids[0])
        heap.add_result_subset([3, 1], scores[1, :2], ids[1, :2])
        heap.add_result_subset([1, 2], scores[2, :2], ids[2, 0])
        heap.finalize()
    assert_equal(*((heap.D, heap.I) for heap in heaps))
    ids[:, 0, 1:] = -1
    assert_equal(*(library.merge_knn_results(scores, ids, keep_max) for library in (ours, theirs)))


@pytest.mark.parametrize(("description", "successive"), [("Flat", True), ("IDMap,Flat", False)])
def test_shards_are_filled_and_searched_as_faiss_s(description, successive, rng):
    rows, found = gaussian(rng, 50), []
    for library in ours, theirs:
        group, shards = library.IndexShards(D, True, successive), [library.index_factory(D, description) for _ in "abc"]
        for shard in shards:
            group.add_shard(shard)
        group.add(rows) if successive else group.add_with_ids(rows, np.arange(50) * 3)
        assert [shard.ntotal for shard in shards] == [16, 17, 17] and group.ntotal == 50
        found.append(group.search(rows[:4] + 1, 60))
    assert_alike(*found)


def test_weights_move_centroids_as_in_faiss(rng):
    rows, weights, found = 4 * gaussian(rng, 5)[np.arange(300) % 5] + gaussian(rng, 300), rng.random(300, "f4"), []
    for library in ours, theirs:
        kmeans, clustering = library.Kmeans(D, 5, niter=2), library.Clustering(D, 5)
        kmeans.train(rows, weights, rows[:5])
        library.copy_array_to_vector(rows[:5].ravel(), clustering.centroids)
        clustering.train(rows, library.IndexFlatL2(D), weights)
        found.append(np.hstack([kmeans.centroids.ravel(), kmeans.obj, library.vector_to_array(clustering.centroids)]))
        with pytest.raises(AssertionError):
            kmeans.train(rows, weights[1:])
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-5)


def test_sampled_rows_keep_their_weights(rng):
    weights = rng.integers(2, size=5000)
    kmeans = ours.Kmeans(1, 1, niter=1, seed=-1)
    kmeans.train(weights[:, None] * 7.0, weights)
    assert kmeans.centroids.tolist() == [[7]]


@pytest.mark.parametrize("library", [ours, theirs])
def test_fields_and_calls_that_programs_use_on_the_newer_kinds(library, rng):
    rows = gaussian(rng, 100)
    for description in "PQ7x4fs", "IVF3,PQ7x4fs":
        index = library.index_factory(D, description)
        assert (index.M, index.nbits, index.ksub) == (7, 4, 16)
    index = filled(library, "IVF3,SQfp16", rows)
    index.train(rows[::-1])
    assert index.ntotal == 100 and index.coarse_code_size() == 1

    writer, assigned, swapped = library.VectorIOWriter(), library.VectorIOReader(), library.VectorIOReader()
    library.write_index(index, writer)
    assigned.data = writer.data
    swapped.data.swap(writer.data)
    assert library.read_index(assigned).ntotal == library.read_index(swapped).ntotal == 100 and not writer.data.size()
