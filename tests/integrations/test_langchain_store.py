"""LangChain's standard suite, and what it leaves out."""

import asyncio
import datetime
import uuid
from decimal import Decimal

import numpy as np
import pytest

pytest.importorskip("langchain_tests")

from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests import integration_tests

import sluicedb
from sluicedb.integrations.langchain import SluiceVectorStore

ANGLES = {"red kite": 0, "red bus": 10, "blue bus": 60, "green tea": 120, "tea": 2}
TEXTS = list(ANGLES)[:4]


@pytest.mark.anyio
class TestStandardSuite(integration_tests.VectorStoreIntegrationTests):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def vectorstore(self, tmp_path):
        store = SluiceVectorStore(self.get_embeddings(), tmp_path, device="cpu")
        with store.collection:
            yield store


class OnACircle(Embeddings):
    def embed_query(self, text):
        return [float(function(np.radians(ANGLES[text]))) for function in (np.cos, np.sin)]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def filled(path, **settings):
    years = [{"year": year} for year in range(2020, 2024)]
    return SluiceVectorStore.from_texts(TEXTS, OnACircle(), years, ids=list("abcd"), collection=path, **settings)


@pytest.fixture
def store(tmp_path):
    return filled(tmp_path, device="cpu")


def names(found):
    return "".join((each[0] if isinstance(each, tuple) else each).id for each in found)


def test_documents_outlive_their_store(store, tmp_path):
    store.collection.close()
    again = SluiceVectorStore(OnACircle(), tmp_path, read_only=True, device="cpu")
    assert again.similarity_search("blue bus", 1) == [Document("blue bus", id="c", metadata={"year": 2022})]
    assert names(again.get_by_ids(["d", "z", "a", "d"])) == "da"


def test_every_kind_of_search_filters_before_it_selects(store):
    recent, vector = {"year": {"$gte": 2022}}, [1.0, 0.0]
    for search in (
        store.similarity_search,
        store.similarity_search_with_score,
        store.similarity_search_with_relevance_scores,
        store.max_marginal_relevance_search,
    ):
        assert names(search("red kite", 2, filter=recent)) == "cd"
        assert names(search("red kite", 2, filter=recent, hybrid=True, exclude=["c"])) == "d"
        assert search("red kite", filter={"year": 1999}) == []
        with pytest.raises(TypeError, match="filters"):
            search("red kite", filters=recent)
    assert names(store.similarity_search_by_vector(vector, 1, filter=recent)) == "c"
    assert names(store.as_retriever(search_kwargs={"k": 1, "filter": recent}).invoke("red kite")) == "c"
    assert names(asyncio.run(store.amax_marginal_relevance_search("red kite", 1, filter=recent))) == "c"


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_relevance_is_the_cosine_under_every_metric(tmp_path, metric):
    store, cosines = filled(tmp_path, metric=metric, device="cpu"), np.cos(np.radians([0, 10, 60, 120]))
    scores = [score for _, score in store.similarity_search_with_score("red kite")]
    np.testing.assert_allclose(scores, 2 - 2 * cosines if metric == "l2" else cosines, atol=1e-6)
    relevance = [score for _, score in store.similarity_search_with_relevance_scores("red kite")]
    np.testing.assert_allclose(relevance, cosines.clip(0), atol=1e-6)
    retriever = store.as_retriever(search_type="similarity_score_threshold", search_kwargs={"score_threshold": 0.9})
    assert names(retriever.invoke("red kite")) == names(asyncio.run(retriever.ainvoke("red kite"))) == "ab"

    own = SluiceVectorStore(OnACircle(), store.collection, relevance_score_fn=lambda score: 0.25)
    assert own.similarity_search_with_relevance_scores("red kite", 1)[0][1] == 0.25


def test_hybrid_search_finds_the_words_too(store):
    assert names(store.similarity_search("tea")) == "abcd"
    assert names(store.similarity_search("tea", hybrid=True)) == "dabc"
    options = {"hybrid": True, "weights": {"text": 3}}
    found = store.similarity_search_with_relevance_scores("red kite", **options)
    assert [score for _, score in found] == pytest.approx([1, 61 / 62, 61 / 63 / 4, 61 / 64 / 4])
    assert asyncio.run(store.asimilarity_search_with_relevance_scores("red kite", **options)) == found


def test_mmr_picks_what_langchains_own_store_picks(tmp_path):
    texts, embedding = [f"text {at}" for at in range(200)], DeterministicFakeEmbedding(size=16)
    mine = SluiceVectorStore.from_texts(texts, embedding, ids=texts, collection=tmp_path, device="cpu")
    theirs = InMemoryVectorStore.from_texts(texts, embedding, ids=texts)
    for weight in (0, 0.3, 1):
        found = mine.max_marginal_relevance_search("query", 6, 30, weight)
        assert found == theirs.max_marginal_relevance_search("query", 6, 30, weight)
        assert (found == mine.similarity_search("query", 6)) == (weight == 1)
    assert len(mine.max_marginal_relevance_search("query", k=25)) == 25


def test_deleting_needs_ids_or_a_filter(store):
    for arguments in ({}, {"filter": {}}):
        with pytest.raises(ValueError, match="Nothing was deleted"):
            store.delete(**arguments)
    with pytest.raises(TypeError, match="must be a list"):
        store.delete("ab")
    assert store.delete([]) and store.delete(filter={"year": {"$lt": 2022}})
    assert names(store.similarity_search("tea")) == "cd"


def test_a_bad_add_stores_nothing(store):
    for arguments, kind in (
        ({"ids": ["x"]}, ValueError),
        ({"metadatas": [{}]}, ValueError),
        ({"metadatas": [{}, {"nested": {"a": {1}}}]}, TypeError),
    ):
        with pytest.raises(kind):
            store.add_texts(TEXTS[:2], batch_size=1, **arguments)
    with pytest.raises(KeyError):
        store.add_texts(["tea", "a text that cannot be embedded"], batch_size=1)
    assert store.add_texts([]) == [] and len(store.collection) == 4
    assert len(set(store.add_texts(iter(TEXTS), batch_size=3))) == 4 and len(store.collection) == 8


def test_a_list_must_be_one_vector_of_real_numbers(store):
    with pytest.raises(TypeError, match="real numbers"):
        store.similarity_search_by_vector([1.0, np.complex64(1j)])
    with pytest.raises(ValueError, match="one vector"):
        store.similarity_search_by_vector(list(np.ones((2, 1))))


def test_a_collection_with_integer_ids_and_no_text(tmp_path):
    with sluicedb.open(tmp_path, device="cpu") as db:
        db.add([7, -8], [[1, 0], [0, 1]])
        store = SluiceVectorStore(OnACircle(), db)
        assert store.similarity_search("tea", 1) == store.get_by_ids(["007", "7", "x"]) == [Document("", id="7")]
        assert names(store.get_by_ids([np.int64(-8), "9" * 20, True, 7])) == "-87"
        store.add_texts(["tea"], ids=["9"])
        store.delete(["-8"])
        assert names(store.max_marginal_relevance_search("tea")) == "97"


def test_the_indexing_api_keeps_it_in_step(tmp_path):
    store, manager = SluiceVectorStore(OnACircle(), tmp_path, device="cpu"), InMemoryRecordManager("test")
    for texts in (TEXTS[:3], TEXTS[2:]):
        index(list(map(Document, texts)), manager, store, cleanup="full", key_encoder="sha256")
        assert [document.page_content for document in store.similarity_search("tea", 9)] == texts


def test_a_collection_with_uuids(tmp_path):
    one, other = uuid.UUID(int=1), uuid.UUID(int=2)
    with sluicedb.open(tmp_path, device="cpu") as db:
        db.add([one, other], [[1, 0], [0, 1]])
        store = SluiceVectorStore(OnACircle(), db)
        assert store.get_by_ids([str(one), "x", one, 1]) == [Document("", id=str(one))]
        [new] = store.add_texts(["tea"])
        store.delete([str(one)])
        assert names(store.similarity_search("tea", exclude=[str(other)])) == new


def test_a_uuid_given_as_an_id_is_its_text(tmp_path):
    store, name = SluiceVectorStore(OnACircle(), tmp_path, device="cpu"), uuid.uuid4()
    assert store.add_texts(["tea", "tea"], ids=[name, "x"]) == [str(name), "x"]
    assert names(store.get_by_ids([name])) == str(name)


def test_nested_and_mixed_metadata_comes_back_and_is_filtered(store):
    metadatas = [
        {"year": "unknown", "source": {"page": 3, "boxes": [{"x": 0.5}, {"x": None}]}, "price": Decimal("1.10")},
        {"source": {"page": 4, "seen": datetime.date(2020, 1, 2)}, "digest": b"\xff"},
    ]
    store.add_texts(["tea", "tea"], metadatas, ids=["x", "y"])
    assert [each.metadata for each in store.get_by_ids(["x", "y", "a"])] == [*metadatas, {"year": 2020}]
    assert names(store.similarity_search("tea", filter={"source.page": {"$gt": 3}})) == "y"
    assert names(store.similarity_search("tea", filter={"year": {"$in": ["unknown", 2023]}})) == "xd"


def test_a_field_that_no_document_has_is_missing(store):
    for search in store.similarity_search, store.similarity_search_with_score, store.max_marginal_relevance_search:
        assert search("tea", filter={"owner": "ann"}) == search("tea", filter={"source.page": 1}) == []
        assert search("tea", filter={"owner": {"$ne": "ann"}}) == search("tea", group_by="owner") == search("tea")
    assert store.delete(filter={"owner": "ann"}) and len(store.collection) == 4
    with pytest.raises(TypeError, match="must be a dict"):
        store.delete(filter=[("year", 2020)])


def test_add_embeddings_takes_pairs_or_columns_and_calls_no_model(tmp_path):
    store = SluiceVectorStore(OnACircle(), tmp_path, device="cpu")  # which cannot embed these texts
    assert store.add_embeddings([]) == store.add_embeddings(texts=[], embeddings=[]) == []
    assert store.add_embeddings(zip("pq", np.eye(2), strict=True), [{"n": 1}, {}], ["a", "b"]) == ["a", "b"]
    assert store.add_embeddings(texts=["r"], embeddings=np.array([[-1.0, 0.0]]), ids=["b"]) == ["b"]
    [new] = asyncio.run(store.aadd_embeddings([("s", [1.0, 1.0])]))
    expected = [Document("p", id="a", metadata={"n": 1}), Document("s", id=new), Document("r", id="b")]
    for kind, message, arguments in (
        (TypeError, "by name", {"text_embeddings": ["pq"], "metadatas": [[1.0, 0.0]]}),
        (TypeError, "by name", {"texts": ["p"]}),
        (ValueError, "1 ids but 2", {"texts": ["p"], "embeddings": np.eye(2)}),
        (ValueError, "0 ids but 2", {"texts": [], "embeddings": np.eye(2)}),
        (ValueError, "3", {"text_embeddings": [("p", [1.0, 0.0, 0.0])]}),
    ):
        with pytest.raises(kind, match=message):
            store.add_embeddings(**arguments)
    assert store.similarity_search("tea") == expected


@pytest.mark.parametrize("field", ["vector", "words"])
def test_a_collection_with_named_vector_fields(tmp_path, field):
    fields = {field: sluicedb.Vector(2, "l2")} | ({"image": sluicedb.Vector(3)} if field == "vector" else {})
    store = filled(tmp_path, vectors=fields, device="cpu")
    relevance = [score for _, score in store.similarity_search_with_relevance_scores("red kite")]
    np.testing.assert_allclose(relevance, np.cos(np.radians([0, 10, 60, 90])), atol=1e-6)
    assert names(store.max_marginal_relevance_search("tea", 2, lambda_mult=0.1)) == "ad"
    store.collection.add("e", {}, text="tea")
    assert names(store.max_marginal_relevance_search("tea", 5, lambda_mult=1, hybrid=True)) == "abced"
    store.add_embeddings([("long", [3.0, 0.0])])
    with pytest.raises(ValueError, match="a document's has length 3"):
        store.similarity_search_with_relevance_scores("tea", 9)


@pytest.mark.parametrize("others", [{}, {"pooled": sluicedb.Vector(2)}])
def test_a_field_of_matrices_is_passed_over(tmp_path, others):
    with sluicedb.open(tmp_path, device="cpu", vectors={"words": sluicedb.Vector(2, multi=True), **others}) as db:
        store = SluiceVectorStore(None, db)
        assert store.similarity_search_by_vector([1, 0]) == []
        store.add_embeddings([("east", [1, 0]), ("north", [0, 1])], ids=["a", "b"])
        assert names(store.similarity_search_by_vector([1, 0])) == "ab"
        assert names(store.similarity_search_by_vector([1, 0], text="north", weights={"vector": 0})) == "b"


def test_several_vector_fields_need_a_default(tmp_path):
    with pytest.raises(ValueError, match="rename_field"):
        filled(tmp_path, vectors={"a": sluicedb.Vector(2), "b": sluicedb.Vector(2)}, device="cpu")
