"""Moving indexes to a device, and tensors."""

import pickle

import faiss_kit as kit
import numpy as np
import pytest
from faiss_kit import D, assert_equal, filled
from helpers import compiled, expected, gaussian, on_host

import sluicedb.faiss as faiss

KINDS = ["IDMap2,Flat", "IVF6,PQ10x5", *map(compiled, ["Flat", "PQ7x4", "IDMap,IVF6,Flat", "RR,IVF6,SQ8", "SQfp16"])]
KINDS += [compiled("SQ8")]


@pytest.fixture(autouse=True)
def names_for_gpus(monkeypatch):
    """They take the name of any device, so they are tested on machines without a GPU too."""
    monkeypatch.setattr("sluicedb.faiss.devices.get_num_gpus", lambda: 1)


def to_device(index, device, options=None):
    return faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0 if device == "cuda" else device, index, options)


@pytest.mark.quick
@pytest.mark.parametrize("metric", [faiss.METRIC_L2, compiled(faiss.METRIC_INNER_PRODUCT)])
@pytest.mark.parametrize("description", KINDS)
def test_a_moved_index_answers_and_changes_as_the_original(description, metric, device, sized, rng):
    rows, queries = gaussian(rng, sized(3000, 60)), gaussian(rng, sized(20, 2))
    index = filled(faiss, description, rows, metric)
    index.remove_ids(index.assign(queries)[:, 0])
    moved, queries[1, 0] = to_device(index, device), np.nan
    assert moved.device.startswith(device) and isinstance(moved, faiss.GpuIndex) == (device != "cpu")
    best = index.assign(queries[:1], 4)[0]
    params = kit.parameters(faiss, description, sel=faiss.IDSelectorNot(faiss.IDSelectorBatch(best[:2])))
    if "IVF" in description:
        params.nprobe = 6  # devices may rank two lists differently if they all but tie
    more = index.search_and_reconstruct(rows[:1], 5)[2][0]  # which likewise leaves no doubt about their codes
    for each in index, moved:
        each.add_with_ids(more, range(5)) if "IDMap" in description else each.add(more)
        assert each.remove_ids(best[3:]) == 1
    want = index.search_and_reconstruct(queries, sized(2500, 5), params=params)
    assert_equal(moved.search_and_reconstruct(queries, sized(2500, 5), params=params), want)
    assert_equal(*(each.range_search(queries[:3], want[0][0, 3]) for each in (moved, index)))
    for back in faiss.index_gpu_to_cpu(moved), pickle.loads(pickle.dumps(moved)):
        assert back.device == "cpu"
        np.testing.assert_array_equal(faiss.serialize_index(back), faiss.serialize_index(index))


@pytest.mark.parametrize("description", ["Flat", compiled("IDMap2,Flat"), compiled("IVF6,PQ10x5")])
def test_tensors_in_give_tensors_out(description, device, torch, rng):
    rows, place = gaussian(rng, 60), "cuda" if device == "cuda" else "cpu"
    index, tensor = filled(faiss, description, rows), torch.tensor(rows, device=place)
    moved, queries = to_device(index, device), tensor[:2].clone()
    moved.reset()
    moved.add_with_ids(tensor, torch.tensor(kit.own_ids(60), device=place)) if "IDMap" in description else moved.add(
        tensor
    )
    for k in 3, 70:
        found = [*moved.search(queries, k), *moved.range_search(queries, 99)[1:]]
        assert {part.device.type for part in found} == {place}
        assert_equal(
            map(on_host, found), [*index.search(on_host(queries), k), *index.range_search(on_host(queries), 99)[1:]]
        )
        queries[0, 0] = torch.nan
    tensor[1] = rows[1] = 0
    faiss.normalize_L2(tensor)
    faiss.normalize_L2(rows)
    np.testing.assert_allclose(on_host(tensor), rows, rtol=3e-7)


@pytest.mark.compiled
def test_gpu_classes_train_merge_and_narrow(device, rng):
    rows, resources, config = (
        gaussian(rng, 300),
        faiss.StandardGpuResources(),
        faiss.GpuIndexIVFFlatConfig(device=device),
    )
    for index in (
        faiss.GpuIndexFlatIP(resources, D, config),
        faiss.GpuIndexIVFFlat(resources, D, 6, faiss.METRIC_INNER_PRODUCT, config),
        faiss.GpuIndexIVFPQ(resources, D, 6, 10, 5, faiss.METRIC_INNER_PRODUCT, config),
    ):
        index.train(rows)
        other = faiss.index_gpu_to_cpu(index)
        index.add(rows[:100])
        other.add(rows[100:])
        index.merge_from(other)
        assert index.device.startswith(device) and (index.assign(rows)[:, 0] == np.arange(300)).mean() > 0.95
    narrow = to_device(filled(faiss, "Flat", rows), device, faiss.GpuClonerOptions(useFloat16=True))
    for index in narrow, faiss.index_gpu_to_cpu(narrow), pickle.loads(pickle.dumps(narrow)):
        assert_equal([index.reconstruct_n()], [rows.astype(np.float16).astype(np.float32)])


@pytest.mark.compiled
def test_knn_and_kmeans_on_a_device(device, rng):
    rows = 4 * gaussian(rng, 5)[np.arange(300) % 5] + gaussian(rng, 300)
    for batch in rows[:1], rows:
        assert_equal(faiss.knn_gpu(None, batch, rows, 4, device=device), expected(rows, batch, 4, "l2"))
    model = faiss.Kmeans(D, 5, niter=2, gpu=device == "cuda" or device)
    model.train(rows, init_centroids=rows[:5])
    assert model.index.device.startswith(device) and model.assign(rows)[1].tolist() == [0, 1, 2, 3, 4] * 60


@pytest.mark.gpu
def test_all_gpus(rng):
    rows = gaussian(rng, 100)
    index = filled(faiss, "Flat", rows)
    moved = faiss.index_cpu_to_all_gpus(index)
    assert faiss.get_num_gpus() >= 1 and moved.device == "cuda:0" and isinstance(moved, faiss.GpuIndex)
    assert_equal(moved.search(rows, 3), faiss.knn_gpu(None, rows, rows, 3))


def test_a_gpu_that_is_not_there_is_an_error():
    index = faiss.IndexFlatL2(D)
    with pytest.raises(RuntimeError):
        faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), faiss.get_num_gpus(), index)
    for kind in RuntimeError, ValueError:
        with pytest.raises(kind, match="no GPU to move"):
            faiss.index_cpu_to_all_gpus(index, ngpu=0)
