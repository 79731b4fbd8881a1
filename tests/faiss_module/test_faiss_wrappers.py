"""Wrappers nest in any order, and a write through one that has several parts is whole."""

import pickle
import threading

import faiss_kit as kit
import numpy as np
import pytest
from faiss_kit import D, assert_equal, filled
from helpers import gaussian

import sluicedb.faiss as faiss
from sluicedb.faiss import devices
from sluicedb.faiss.storage.stores import CodedStore


def spread(index, shard):
    return faiss.index_cpu_to_gpus_list(index, devices.GpuClonerOptions(shard=shard), ["cpu"] * 3)


def add(index, description, rows):
    index.add_with_ids(rows, np.arange(len(rows)) + 10**6) if "IDMap" in description else index.add(rows)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("description", ["Flat", "IDMap,Flat", "IVF6,Flat", "RR,IDMap,SQ8", "HNSW8"])
def test_an_index_on_several_devices_answers_and_changes_as_on_one(description, shard, rng):
    rows, queries = gaussian(rng, 90), gaussian(rng, 5)
    index = filled(faiss, description, rows, faiss.METRIC_INNER_PRODUCT)
    group, queries[1, 0] = spread(index, shard), np.nan
    assert type(group) is (faiss.IndexShards if shard else faiss.IndexReplicas)
    assert [group.at(at).ntotal for at in range(group.count())] == [30 if shard else 90] * 3
    best = index.assign(queries[:1], 6)[0]
    for each in index, group:
        add(each, description, rows[:7] / 2)
        assert each.remove_ids(best[:3]) == 3
    params = kit.parameters(faiss, description, sel=faiss.IDSelectorNot(faiss.IDSelectorBatch(best[3:])))
    for batch, k in (queries, 4), (queries[:1], 99), (queries[:0], 1):
        assert_equal(*(each.search_and_reconstruct(batch, k, params=params) for each in (group, index)))
    (lims, *hits), (want_lims, *want) = (each.range_search(queries, 4, params=params) for each in (group, index))
    assert lims[-1] > 9 and (lims == want_lims).all() and set(zip(*hits, strict=True)) == set(zip(*want, strict=True))
    for back in devices.index_gpu_to_cpu(group), pickle.loads(pickle.dumps(group)), faiss.clone_index(group):
        assert_equal(back.search(queries, 9), index.search(queries, 9))
    if description in ("Flat", "HNSW8"):
        np.testing.assert_array_equal(group.reconstruct_n(), index.reconstruct_n())


@pytest.mark.parametrize("shard", [False, True])
def test_copies_on_several_devices_are_trained_once_and_fit_in_an_id_map(shard, rng):
    rows, plain = gaussian(rng, 90), faiss.index_factory(D, "RR,IVF6,Flat")
    group = spread(plain, shard)
    pair = faiss.IndexIDMap(group), faiss.IndexIDMap(plain)
    group.nprobe = plain.index.nprobe = 3
    for index in pair:
        index.train(rows)
        index.add_with_ids(rows, kit.own_ids(90))
        assert index.remove_ids(kit.own_ids(9)) == 9
    assert_equal(*(index.search(rows, 3) for index in pair))
    np.testing.assert_array_equal(*(faiss.serialize_index(index) for index in pair))


def test_a_write_that_fails_in_one_part_is_undone_in_all_and_reads_do_not_see_it(rng, monkeypatch):
    rows, group, seen = gaussian(rng, 60), faiss.IndexShards(D), []
    for description in "Flat", "PQ7x4":
        group.add_shard(faiss.index_factory(D, description))
    group.train(rows)

    def interrupt(*_):
        reader = threading.Thread(target=lambda: seen.append((group.ntotal, group.assign(rows[:1]).item())))
        reader.start()
        reader.join()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CodedStore, "add", interrupt)
        group.add(-rows)
    assert seen == [(0, -1)] and group.at(0).ntotal == 0
    group.add(rows)
    np.testing.assert_array_equal(group.reconstruct_n(0, 30), rows[:30])


def test_refinement_takes_options_and_selectors_through_an_id_map(rng, monkeypatch):
    monkeypatch.setattr("sluicedb.faiss.wrappers.refine.CHUNK_CANDIDATES", 200)
    rows, queries = gaussian(rng, 90), gaussian(rng, 5)
    index, exact = filled(faiss, "IDMap2,RR,IVF6,PQ7x4,RFlat", rows), filled(faiss, "IDMap2,Flat", rows)
    some, queries[1, 0] = faiss.IDSelectorBatch(kit.own_ids(30)), np.inf
    base = faiss.SearchParametersPreTransform(index_params=faiss.SearchParametersIVF(nprobe=6, sel=some))
    params = faiss.IndexRefineSearchParameters(k_factor=1e30, base_index_params=base)
    want = exact.search_and_reconstruct(queries, 4, params=faiss.SearchParameters(sel=some))
    assert_equal(index.search_and_reconstruct(queries, 4, params=params), want)
    faiss.ParameterSpace().set_index_parameters(index, "nprobe=6,k_factor_rf=22.5")
    assert_equal(index.search(queries, 4), exact.search(queries, 4))
    np.testing.assert_array_equal(index.reconstruct(kit.own_ids(9)[8]), rows[8])


@pytest.mark.parametrize("finer", ["Flat", "SQfp16", "IVF6,SQ8"])
def test_refinement_of_every_row_is_a_search_of_the_finer_index(finer, rng):
    rows, queries = gaussian(rng, 60), gaussian(rng, 5)
    index = filled(faiss, f"PQ7x4,Refine({finer})", rows)
    faiss.ParameterSpace().set_index_parameters(index, "k_factor_rf=99" + ",nprobe=6" * ("IVF" in finer))
    assert_equal(index.search(queries, 4), index.refine_index.search(queries, 4))


def test_refinement_of_a_filled_index_needs_its_vectors_and_stays_in_step(rng):
    base = filled(faiss, "PQ7x4", rows := gaussian(rng, 40))
    with pytest.raises(RuntimeError, match="holds 40 vectors"):
        faiss.IndexRefineFlat(base)
    index = faiss.IndexRefineFlat(base, faiss.swig_ptr(rows))
    assert not index.search(rows, 3)[0][:, 0].any()
    base.add(rows)
    for call in lambda: index.search(rows, 1), lambda: index.add(rows), lambda: faiss.serialize_index(index):
        with pytest.raises(RuntimeError, match="add to the IndexRefine"):
            call()


@pytest.mark.parametrize("description", ["IDMap2,RR,SQ8", "RR,IDMap2,HNSW8", "IDMap2,SQfp16", "IDMap2,IVF6,SQfp16"])
def test_removal_merging_and_reconstruction_pass_through_wrappers(description, rng):
    rows, ids = gaussian(rng, 60), kit.own_ids(60)
    index = filled(faiss, description, rows)
    other = faiss.clone_index(index)
    assert index.remove_ids(ids[20:]) == 40 and other.remove_ids(ids[:30]) == 30
    index.merge_from(other)
    kept = np.r_[:20, 30:60]
    assert (index.ntotal, other.ntotal) == (50, 0) and (index.assign(rows[kept])[:, 0] == ids[kept]).all()
    np.testing.assert_allclose(index.reconstruct_batch(ids[kept]), rows[kept], atol=0.05)
    for unlike in "IDMap2,PCA70,SQ8", "PCA70,IDMap2,HNSW8", "IDMap2,SQ4", "IDMap2,IVF6,Flat":
        with pytest.raises(RuntimeError, match="merge"):
            index.merge_from(filled(faiss, unlike, rows))


def test_a_transform_does_not_hide_a_bad_vector(rng):
    index = faiss.IndexPreTransform(faiss.RemapDimensionsTransform(D + 1, D, False), faiss.IndexFlatL2(D))
    index.add(rows := gaussian(rng, 3, D + 1))
    rows[1, D] = np.nan
    assert index.assign(rows).tolist() == [[0], [-1], [2]]
    with pytest.raises(ValueError, match=r"x\[1\]"):
        index.add(rows)


def test_a_matrix_and_the_bytes_of_a_file_are_set_through_vectors():
    double, writer, reader = faiss.LinearTransform(2, 2, True), faiss.VectorIOWriter(), faiss.VectorIOReader()
    faiss.copy_array_to_vector(np.float32([0, 2, 2, 0]), double.A)
    faiss.copy_array_to_vector(np.float32([1, 0]), double.b)
    double.is_trained = True
    for _ in range(2):
        faiss.write_index(faiss.IndexPreTransform(double, faiss.IndexFlatL2(2)), writer)
    faiss.copy_array_to_vector(faiss.vector_to_array(writer.data), reader.data)
    for _ in range(2):
        assert faiss.read_index(reader).chain.at(0).apply([[3, 4]]).tolist() == [[9, 6]]
    assert reader.rp == writer.data.size()
    with pytest.raises(RuntimeError, match="non-orthonormal"):
        double.reverse_transform([[9, 6]])


def test_what_cannot_be_composed_is_refused():
    flat, group = faiss.IndexFlatL2(4), faiss.IndexReplicas(4)
    group.addIndex(flat)
    for mistake, message in [
        (lambda: group.addIndex(group), "already"),
        (lambda: group.addIndex(faiss.IndexFlatIP(4)), "metric"),
        (lambda: faiss.IndexRefine(flat, flat), "already"),
        (
            lambda: faiss.IndexRefineFlat(filled(faiss, "IVF6,Flat", np.eye(D), ids=range(1, D + 1)), np.eye(D)),
            "from 0",
        ),
        (lambda: faiss.IndexShards(4).search(np.ones((1, 4)), 1), "no indexes"),
        (lambda: faiss.IndexPreTransform(faiss.PCAMatrix(4, 2), flat), "d_out"),
        (lambda: faiss.index_factory(4, "IDMap,RR,IDMap,Flat"), "no id map"),
        (lambda: faiss.index_factory(4, "RR," * 10**5 + "Flat"), "could not parse"),
        (lambda: faiss.index_factory(4, "PCAW2,Flat").train(np.ones((9, 4))), "epsilon"),
        (lambda: filled(faiss, "IVF6,Flat", np.eye(D)).sa_decode(np.full((1, 281), 6, np.uint8)), "names list 6"),
        (lambda: faiss.deserialize_index((b"IxRF" + faiss.serialize_index(flat).tobytes()[4:37]) * 5000), "nested"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            mistake()
