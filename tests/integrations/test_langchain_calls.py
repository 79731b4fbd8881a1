"""The calls that LangChain's retrievers and its users make, and what is checked before anything is embedded."""

import asyncio
import datetime

import numpy as np
import pyarrow as pa
import pytest

pytest.importorskip("langchain_core")

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings

import sluicedb
from sluicedb.integrations.langchain import SluiceVectorStore

ANGLES = {"a": 0, "b": 30, "c": 80, "d": 170}
TEXTS = list(ANGLES)


class Recording(Embeddings):
    """Puts each text on a circle, and notes which of its methods were called."""

    def __init__(self, length=1, query_length=None):
        self.calls, self.length, self.query_length = [], length, query_length or length

    def embedded(self, method, texts, length):
        self.calls.append(method)
        angles = np.radians([ANGLES[text] for text in texts])
        return (length * np.c_[np.cos(angles), np.sin(angles)]).tolist()

    def embed_documents(self, texts):
        return self.embedded("documents", texts, self.length)

    def embed_query(self, text):
        return self.embedded("query", [text], self.query_length)[0]

    async def aembed_documents(self, texts):
        return self.embedded("async documents", texts, self.length)

    async def aembed_query(self, text):
        return self.embedded("async query", [text], self.query_length)[0]


def made(path, model=None, **settings):
    store = SluiceVectorStore(model or Recording(), path, device="cpu", **settings)
    store.add_texts(TEXTS, [{"n": n} for n in range(4)], ids=TEXTS)
    store.embeddings.calls.clear()
    return store


@pytest.fixture
def store(tmp_path):
    return made(tmp_path / "store")


def texts_of(found):
    return "".join((each[0] if isinstance(each, tuple) else each).page_content for each in found)


def test_each_document_without_an_id_is_kept(store, tmp_path):
    documents = [Document("a", id=""), Document("b", id=""), Document("c"), Document("d", id="x")]
    other = SluiceVectorStore.from_documents(iter(documents), Recording(), collection=tmp_path / "2", device="cpu")
    assert len(other.collection) == 4 and "x" in other.collection
    for ids in store.add_documents(documents, ids=None), store.add_texts(TEXTS, ids=["", None, "", "x"]):
        assert ids[3] == "x" and texts_of(store.get_by_ids(ids)) == "abcd"
    assert len(store.collection) == 11


@pytest.mark.parametrize("metric", ["dot", "l2"])
@pytest.mark.parametrize("lengths", [(4, 4), (0.1, 0.1), (4, 1), (1, 4)])
def test_relevance_is_refused_where_clipping_would_decide_it(tmp_path, metric, lengths):
    store = made(tmp_path, Recording(*lengths), metric=metric)
    for call in (
        lambda: store.similarity_search_with_relevance_scores("a"),
        lambda: asyncio.run(store.asimilarity_search_with_relevance_scores("a")),
        lambda: store.similarity_search("a", score_threshold=0.5),
    ):
        with pytest.raises(ValueError, match=r"length 1, but .* has length.*metric='cosine'.*relevance_score_fn"):
            call()
    assert texts_of(store.similarity_search_with_score("a")) == "abcd"
    own = SluiceVectorStore(store.embeddings, store.collection, relevance_score_fn=lambda score: 0.5)
    assert len(own.similarity_search_with_relevance_scores("a")) == 4


@pytest.mark.parametrize(("metric", "length", "dtype"), [("cosine", 9, "float32"), ("dot", 1, "bfloat16")])
def test_relevance_is_the_cosine_where_it_can_be(tmp_path, metric, length, dtype):
    found = made(tmp_path, Recording(length), metric=metric, dtype=dtype).similarity_search_with_relevance_scores("a")
    np.testing.assert_allclose([score for _, score in found], np.cos(np.radians([0, 30, 80, 90])), atol=2**-8)


@pytest.mark.parametrize("search_type", ["similarity", "mmr", "similarity_score_threshold"])
def test_any_retriever_takes_the_keywords_of_the_others(store, search_type):
    keywords = {"k": 3, "score_threshold": 0.5, "fetch_k": 50, "lambda_mult": 0.9, "filter": None}
    retriever = store.as_retriever(search_type=search_type, search_kwargs=keywords)
    assert texts_of(retriever.invoke("a")) == texts_of(asyncio.run(retriever.ainvoke("a"))) == "ab"
    assert store.embeddings.calls == ["query", "async query"]


def test_the_time_weighted_retriever(tmp_path):
    retrievers = pytest.importorskip("langchain_classic.retrievers")
    empty = SluiceVectorStore(Recording(), tmp_path / "2", device="cpu")
    retriever = retrievers.TimeWeightedVectorStoreRetriever(vectorstore=empty, k=2)
    retriever.add_documents(list(map(Document, TEXTS)), current_time=datetime.datetime.now())
    assert texts_of(retriever.invoke("a")) == "ab"


def test_other_stores_keywords_are_refused_with_a_remedy(store, tmp_path):
    for call, remedy in (
        (lambda: store.similarity_search("a", where={"n": 1}), "'where'; pass filter="),
        (lambda: store.max_marginal_relevance_search("a", namespace="x"), "metadata field"),
        (lambda: store.similarity_search_with_score("a", ef=9), "'ef'; leave it out. It takes filter, hybrid"),
        (lambda: store.similarity_search("a", filter=lambda document: True), "not a function"),
        (lambda: store.similarity_search_by_vector([1, 0], hybrid=True), "text="),
        (lambda: store.delete(where={"n": 1}), "pass filter="),
        (lambda: store.add_texts(["a"], metadata=[{}]), "pass metadatas="),
        (lambda: SluiceVectorStore.from_texts(["a"], store.embeddings, persist_directory="x"), "pass collection="),
        (lambda: SluiceVectorStore(store.embeddings, tmp_path, distance_strategy="COSINE"), "pass metric="),
    ):
        with pytest.raises(TypeError, match=remedy):
            call()
    assert store.embeddings.calls == [] and len(store.collection) == 4
    with pytest.raises(ValueError, match="not a distance"):
        store.similarity_search("a", score_threshold=1.5)


def test_a_bad_add_is_refused_before_anything_is_embedded(store, tmp_path):
    for texts, options, kind in (
        (TEXTS[:2], {"metadatas": [{}, {"deep": object()}]}, TypeError),
        (TEXTS[:2], {"metadatas": [{}, {"$n": 1}]}, ValueError),
        (TEXTS[:2], {"metadatas": pa.table({"n": [1]})}, ValueError),
        (TEXTS[:2], {"ids": ["x", 1.5]}, TypeError),
        (TEXTS[:2], {"ids": {"x", "y"}}, TypeError),
        (["a", None], {}, TypeError),
        (["a", "\ud800"], {}, ValueError),
        (pa.table({"text": TEXTS}), {}, TypeError),
    ):
        for add in store.add_texts, lambda *given, **named: asyncio.run(store.aadd_texts(*given, **named)):
            with pytest.raises(kind):
                add(texts, **options)
    with pytest.raises(PermissionError):
        SluiceVectorStore(store.embeddings, tmp_path / "store", read_only=True, device="cpu").add_texts(TEXTS)
    assert store.embeddings.calls == [] and len(store.collection) == 4


def test_a_model_of_the_wrong_width_is_stopped_at_its_first_batch(tmp_path):
    store = SluiceVectorStore(Recording(), sluicedb.open(tmp_path, dim=3, device="cpu"))
    with pytest.raises(ValueError, match=r"shape \(1, 2\) .* needs \(1, 3\)"):
        store.add_texts(TEXTS, batch_size=1)
    assert store.embeddings.calls == ["documents"]


def test_the_async_methods_await_the_model(tmp_path):
    async def session(model):
        documents = [Document(text, id=text) for text in TEXTS]
        options = {"collection": tmp_path, "device": "cpu", "batch_size": 1}
        store = await SluiceVectorStore.afrom_documents(documents[:2], model, **options)
        await store.aadd_documents(documents[2:3])
        await store.aadd_texts(["d"])
        return [
            texts_of(await search("b", k=2))
            for search in (
                store.asimilarity_search,
                store.asimilarity_search_with_score,
                store.asimilarity_search_with_relevance_scores,
                store.amax_marginal_relevance_search,
            )
        ]

    found = asyncio.run(session(model := Recording()))
    assert found[:3] == ["ba"] * 3 and found[3][0] == "b"
    assert model.calls == ["async documents"] * 4 + ["async query"] * 4


COLUMNS = {
    "numpy": np.array,
    "arrow": pa.array,
    "chunked": lambda values: pa.chunked_array([values[:1], values[1:]], pa.array(values).type),
    "pandas": lambda values: pytest.importorskip("pandas").Series(values, range(len(values), 0, -1)),
    "polars": lambda values: pytest.importorskip("polars").Series(values),
    "generator": iter,
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_any_column_serves_as_a_list(kind, tmp_path):
    column, store = COLUMNS[kind], SluiceVectorStore(Recording(), tmp_path, device="cpu")
    ids = store.add_texts(column(TEXTS), column([{"n": n} for n in range(4)]), ids=column(["w", "x", "y", None]))
    assert ids[:3] == ["w", "x", "y"] and {type(name) for name in ids} == {str}
    assert store.get_by_ids(column(["y"])) == [Document("c", id="y", metadata={"n": 2})]
    store.delete(column(["w"]))
    assert texts_of(store.similarity_search("a", exclude=column(["x"]))) == "cd"
    if kind != "generator":
        assert texts_of(store.similarity_search_by_vector(column([-1.0, 0.0]), 1)) == "d"


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_table_serves_as_the_metadata(library, store):
    module = pytest.importorskip(library)
    table = (module.table if library == "pyarrow" else module.DataFrame)({"n": [7, 8]})
    found = store.get_by_ids(store.add_texts(["a", "b"], table))
    assert [document.metadata for document in found] == [{"n": 7}, {"n": 8}]


def test_arguments_of_the_wrong_type_raise_sluice_errors(tmp_path):
    store = SluiceVectorStore(Recording(), tmp_path)
    with pytest.raises(AttributeError, match="add_texts") as raised:
        store.add_documents(TEXTS)
    assert isinstance(raised.value, sluicedb.InputTypeError)
    with pytest.raises(sluicedb.InputTypeError, match="lambda_mult"):
        store.max_marginal_relevance_search("a", lambda_mult="0.5")


def test_a_declared_kind_is_checked_before_anything_is_embedded(store):
    store.collection.add_field("n", "integer")
    with pytest.raises(TypeError, match="declared"):
        store.add_texts(["a"], [{"n": "one"}])
    assert store.embeddings.calls == []


def test_bits_count_as_signs_in_relevance_and_diversity(tmp_path):
    store = SluiceVectorStore(Recording(), tmp_path, device="cpu", metric="hamming")
    bits = {"a": [0b11100000], "b": [0b11100001], "c": [0b01100100], "d": [0b00011111]}
    store.add_embeddings(list(bits.items()))
    store.embeddings.embed_query = lambda text: [0b11100010]
    assert [score for _, score in store.similarity_search_with_relevance_scores("any")] == [0.75, 0.5, 0.25, 0]
    assert texts_of(store.similarity_search("any", score_threshold=0.5)) == "ab"
    assert texts_of(store.max_marginal_relevance_search("any", k=2, lambda_mult=0.25)) == "ad"
    store.embeddings.embed_query = lambda text: [0b00011110]
    assert texts_of(store.max_marginal_relevance_search("any", k=4, lambda_mult=1)) == "dcab"
