"""The binary indexes, beside Faiss's."""

import pickle

import numpy as np
import pytest
from faiss_kit import assert_equal, filled_binary

import sluicedb.faiss as ours

theirs = pytest.importorskip("faiss")

KINDS = ["BFlat", "IDMap,BFlat", "BIVF4", "IDMap2,BIVF4"]


def bits(rng, count, size=5):
    return rng.integers(256, size=(count, size), dtype=np.uint8)


def converted(index, source, target):
    return target.deserialize_index_binary(source.serialize_index_binary(index))


def assert_same_up_to_ties(found, want):
    np.testing.assert_array_equal(found[0], want[0], strict=True)
    for distances, ids, want_ids in zip(*found, want[1], strict=True):
        assert set(zip(distances, ids * (distances < distances[-1]), strict=True)) == set(
            zip(distances, want_ids * (distances < distances[-1]), strict=True)
        )


@pytest.mark.parametrize("description", KINDS)
def test_each_library_searches_and_writes_what_the_other_built(description, rng):
    rows, queries = bits(rng, 200), bits(rng, 6)
    real, built = filled_binary(theirs, description, rows), filled_binary(ours, description, rows)
    mine = converted(real, theirs, ours)
    assert type(mine).__name__ == type(real).__name__
    np.testing.assert_array_equal(ours.serialize_index_binary(mine), theirs.serialize_index_binary(real))
    for pair in (mine, real), (built, converted(built, ours, theirs)):
        for k in 7, 210:
            assert_same_up_to_ties(*(index.search(queries, k) for index in pair))
        (lims, *hits), (want_lims, *want) = (index.range_search(queries, 16) for index in pair)
        assert lims[-1] > 9 and (lims == want_lims).all()
        assert sorted(zip(*hits, strict=True)) == sorted(zip(*want, strict=True))


@pytest.mark.parametrize("description", ["BHNSW8", "BIVF4_HNSW8"])
def test_a_graph_is_answered_exactly(description, rng):
    rows, queries = bits(rng, 200), bits(rng, 6)
    want = theirs.knn_hamming(queries, rows, 9)
    mine = filled_binary(ours, description, rows)
    for index in mine, converted(filled_binary(theirs, description, rows), theirs, ours), converted(mine, ours, theirs):
        assert_same_up_to_ties(index.search(queries, 9), want)
    twin = pickle.loads(pickle.dumps(mine))
    assert type(twin) is type(mine) and getattr(mine, "quantizer", twin).hnsw.efSearch == 16


@pytest.mark.parametrize("description", ["BFlat", "IDMap2,BFlat", "BIVF4"])
def test_removal_merging_reconstruction_and_selectors(description, rng, monkeypatch):
    for module in "bits", "indexes":
        monkeypatch.setattr(f"sluicedb.faiss.binary.{module}.CHUNK_BITS", 7 * 40)
    rows = bits(rng, 60)
    index = filled_binary(ours, description, rows, np.arange(60))
    other, want = ours.clone_binary_index(index), index.search(rows, 3)
    assert index.remove_ids(np.arange(20, 60)) == 40 and other.remove_ids(ours.IDSelectorRange(0, 20)) == 20
    index.merge_from(other)
    assert_equal(pickle.loads(pickle.dumps(index)).search(rows, 3), want)
    if "IVF" in description:
        index.nprobe = 1  # a vector is in the list that it probes first, though centroids often tie
        index.make_direct_map()
    assert index.assign(rows)[:, 0].tolist() == list(range(60))
    assert_equal([index.reconstruct_n(), index.reconstruct(7)], [rows, rows[7]])
    kind = ours.SearchParametersIVF if "IVF" in description else ours.SearchParameters
    assert index.search(rows[7:8], 2, params=kind(sel=ours.IDSelectorBatch([7])))[1].tolist() == [[7, -1]]


def test_training_finds_the_majority_of_each_cluster_and_fills_the_quantizer(rng):
    centres = np.uint8([[0] * 5, [255] * 5])
    rows = centres[np.arange(100) % 2] ^ (bits(rng, 100) & bits(rng, 100) & bits(rng, 100))
    index = ours.IndexBinaryIVF(quantizer := ours.IndexBinaryFlat(40), 40, 2)
    index.train(rows)
    assert sorted(quantizer.reconstruct_n().tolist()) == centres.tolist()
    assert ours.IndexBinaryIVF(quantizer, 40, 2).is_trained


def test_bits_and_floats_are_not_mixed_up():
    index, floats = ours.IndexBinaryFlat(40), ours.IndexFlatL2(40)
    for kind, message, mistake in [
        (TypeError, "must be uint8", lambda: index.add(np.ones((1, 5), np.float32))),
        (AssertionError, r"\(n, 5\)", lambda: index.add(np.ones((1, 40), np.uint8))),
        (RuntimeError, "multiple of 8", lambda: ours.IndexBinaryFlat(12)),
        (RuntimeError, "read_index_binary", lambda: ours.deserialize_index(ours.serialize_index_binary(index))),
        (RuntimeError, "not binary", lambda: ours.deserialize_index_binary(ours.serialize_index(floats))),
        (TypeError, "binary index", lambda: ours.IndexBinaryIDMap(floats)),
        (NotImplementedError, "BHash", lambda: ours.index_binary_factory(40, "BHash8")),
    ]:
        with pytest.raises(kind, match=message):
            mistake()
