"""`install`, and LangChain's FAISS store on top of it."""

import importlib.util
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from faiss_kit import assert_alike, filled, installed
from helpers import PATIENCE, gaussian

import sluicedb.faiss as ours

TEXTS = [f"text {number}" for number in range(40)]


@pytest.fixture(scope="module")
def langchain():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        store = pytest.importorskip("langchain_community.vectorstores.faiss").FAISS
    from langchain_core.embeddings import DeterministicFakeEmbedding

    return store, DeterministicFakeEmbedding(size=24)


def session(store, embedding, folder, options):
    """What a user sees while filling, changing, saving and searching a store."""

    def made(texts):
        return store.from_texts(texts, embedding, [{"odd": int(text[-1]) % 2} for text in texts], texts, **options)

    def look(db):
        scored = db.similarity_search_with_score("text 7", 50) + db.similarity_search_with_score("a", filter={"odd": 1})
        diverse = db.max_marginal_relevance_search("another", k=5, fetch_k=60)
        return [document.id for document, _ in scored] + [document.id for document in diverse], [s for _, s in scored]

    db = made(TEXTS[:20])
    yield look(db)
    db.delete(["text 0", "text 7", "text 19"])
    db.add_texts(TEXTS[20:25], ids=TEXTS[20:25])
    yield look(db)
    other = made(TEXTS[25:])
    other.delete(["text 26"])
    db.merge_from(other)
    db.delete(["text 3", "text 33"])
    yield look(db)
    db.save_local(folder)
    yield look(store.load_local(folder, embedding, allow_dangerous_deserialization=True, **options))
    data = db.serialize_to_bytes()
    yield look(store.deserialize_from_bytes(data, embedding, allow_dangerous_deserialization=True, **options))


@pytest.mark.parametrize("options", [{}, {"normalize_L2": True}, {"distance_strategy": "MAX_INNER_PRODUCT"}])
def test_the_store_behaves_as_it_does_on_faiss(langchain, options, tmp_path):
    pytest.importorskip("faiss")
    want = list(session(*langchain, tmp_path, options))
    with installed():
        found = list(session(*langchain, tmp_path, options))
    for (ids, scores), (want_ids, want_scores) in zip(found, want, strict=True):
        assert ids == want_ids
        np.testing.assert_allclose(scores, want_scores, rtol=0, atol=1e-4)


def test_a_saved_store_moves_between_the_two(langchain, tmp_path, monkeypatch):
    pytest.importorskip("faiss")
    store, embedding = langchain
    store.from_texts(TEXTS, embedding, ids=TEXTS).save_local(tmp_path)
    with installed(), monkeypatch.context() as patch:
        patch.setenv("FAISS_NO_AVX2", "1")  # with which LangChain imports faiss.swigfaiss
        db = store.load_local(tmp_path, embedding, allow_dangerous_deserialization=True)
        assert isinstance(db.index, ours.IndexFlatL2)
        db.delete(["text 2"])
        db.save_local(tmp_path)
    db = store.load_local(tmp_path, embedding, allow_dangerous_deserialization=True)
    assert not isinstance(db.index, ours.Index) and db.index.ntotal == 39
    assert db.similarity_search("text 9", 1)[0].id == "text 9"


@pytest.mark.parametrize("description", ["Flat", "IDMap2,Flat", "IVF6,PQ7x4np"])
def test_faiss_s_pickles_load(description, rng):
    rows = gaussian(rng, 100)
    real = filled(pytest.importorskip("faiss"), description, rows)
    data = pickle.dumps(real)
    with installed():
        index = pickle.loads(data)
    assert isinstance(index, ours.Index)
    assert_alike(index.search(rows, 3), real.search(rows, 3))


def test_install_warns_if_faiss_came_first():
    with installed():
        assert importlib.util.find_spec("faiss") is ours.__spec__
        sys.modules["faiss"] = np
        with pytest.warns(RuntimeWarning, match="imported before"):
            ours.install()
        assert sys.modules["faiss"] is ours


def test_a_new_process_needs_neither_faiss_nor_torch():
    script = """
import sys, sluicedb.faiss
assert "faiss" not in sys.modules
sluicedb.faiss.install()
sluicedb.faiss.install()
import faiss.contrib.torch_utils
from faiss import IndexFlatL2, IndexHNSWFlat
assert faiss is sluicedb.faiss and IndexFlatL2(3).ntotal == 0 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True, timeout=PATIENCE)
