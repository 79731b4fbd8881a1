"""The LlamaIndex store, through LlamaIndex's own index and beside its in-memory store."""

import asyncio

import numpy as np
import pytest

import sluicedb

pytestmark = pytest.mark.slow  # importing LlamaIndex takes seconds, so the tests import it themselves

METADATA = [
    {"year": 2020, "tags": ["a", "b"], "title": "red kite", "doc_id": "mine"},
    {"year": 2021, "tags": ["b"], "title": "red bus", "exif": {"iso": 100}},
    {"year": 2023, "tags": []},
    {},
]


@pytest.fixture
def li():
    return pytest.importorskip("llama_index.core")


@pytest.fixture
def nodes(li):
    def node(at, text):
        source = {li.schema.NodeRelationship.SOURCE: li.schema.RelatedNodeInfo(node_id=f"doc{at // 2}")}
        options = {"embedding": [1.0, at], "metadata": METADATA[at], "relationships": source}
        return li.schema.TextNode(id_=f"n{at}", text=text, **options)

    return [node(at, text) for at, text in enumerate(["a red kite", "a red bus", "green tea", ""])]


@pytest.fixture
def connect(li, folder):
    from sluicedb.integrations.llamaindex import SluiceVectorStore

    return lambda **settings: SluiceVectorStore(folder, device="cpu", **settings)


@pytest.fixture
def store(connect, nodes):
    assert connect().add(nodes) == ["n0", "n1", "n2", "n3"]
    return connect()


def query(li, **options):
    return li.vector_stores.VectorStoreQuery(**{"query_embedding": [1.0, 0.0], "similarity_top_k": 9} | options)


def filters(li, *tests, condition="and"):
    each = [li.vector_stores.MetadataFilter(key=key, operator=test, value=value) for key, test, value in tests]
    return li.vector_stores.MetadataFilters(filters=each, condition=condition)


def test_filters_and_scores_are_those_of_the_in_memory_store(li, store, nodes):
    (simple := li.vector_stores.SimpleVectorStore()).add(nodes)
    tests = [("year", test, 2021) for test in ("==", "!=", ">", ">=", "<", "<=")]
    tests += [("year", "in", [2020, 2023]), ("year", "nin", [2020]), ("title", "text_match", "d b")]
    tests += [("tags", test, values) for test in ("any", "all") for values in (["a", "b"], [])]
    tests += [(key, "is_empty", None) for key in ("tags", "title", "exif", "year", "nobody")]
    tests += [("tags", "contains", "b"), ("nobody", "==", 1), ("nobody", "!=", 1), ("ref_doc_id", "==", "doc1")]
    groups = [filters(li, test) for test in tests] + [filters(li)]
    groups += [filters(li, tests[0], tests[-1], condition=condition) for condition in ("and", "or", "not")]
    for group in groups:
        got, want = (each.query(query(li, filters=group)) for each in (store, simple))
        assert got.ids == want.ids == [node.node_id for node in store.get_nodes(filters=group)], group
        np.testing.assert_allclose(got.similarities, want.similarities, rtol=1e-6)
    nested = li.vector_stores.MetadataFilters(filters=[filters(li), filters(li, ("exif.iso", "==", 100))])
    assert store.query(query(li, filters=nested)).ids == ["n1"]
    assert store.query(query(li, filters=filters(li, ("doc_id", "==", "mine")))).ids == ["n0"]
    assert store.query(query(li, doc_ids=["doc0"], node_ids=["n1", "n2", "none"])).ids == ["n1"]


def test_nodes_come_back_as_they_went_in(li, store, nodes):
    media = {"text_resource": li.schema.MediaResource(text="owl", mimetype="text/markdown")}
    others = [li.schema.Node(embedding=[1.0, 9.0], **media), li.schema.IndexNode(embedding=[1.0, 8.0], index_id="x")]
    store.add(others)
    assert store.get_nodes() == [node.model_copy(update={"embedding": None}) for node in nodes + others]
    assert [node.node_id for node in store.get_nodes(["n2", "none", "n0", "n2"])] == ["n2", "n0"]
    assert [node.node_id for node in store.get_nodes(["n2", "n1", "n0"], filters(li, ("year", ">", 2020)))] == [
        "n2",
        "n1",
    ]


def test_an_index_retrieves_replaces_and_deletes_documents(li, connect):
    options = {"embed_model": li.MockEmbedding(embed_dim=4), "transformations": [li.node_parser.MarkdownNodeParser()]}
    index = li.VectorStoreIndex.from_vector_store(connect(), **options)

    def texts(words, mode, **options):
        retriever = index.as_retriever(vector_store_query_mode=mode, similarity_top_k=5, **options)
        found = retriever.retrieve(words)
        assert asyncio.run(retriever.aretrieve(words)) == found
        return [each.text for each in found]

    assert texts("tea", "default") == texts("tea", "hybrid") == []
    index.insert(li.Document(id_="a", text="# kite\n# bus"))
    index.insert(li.Document(id_="b", text="green tea"))
    assert texts("tea", "default") == texts("tea", "hybrid", alpha=1) == ["# kite", "# bus", "green tea"]
    assert texts("tea", "text_search") == texts("tea", "hybrid", hybrid_top_k=1) == ["green tea"]
    assert texts("tea", "default", vector_store_kwargs={"group_by": "ref_doc_id"}) == ["# kite", "green tea"]
    index.update_ref_doc(li.Document(id_="a", text="owl"))
    index.delete_ref_doc("b")
    assert texts("tea", "default") == ["owl"]


def test_deletes(li, store, nodes):
    asyncio.run(store.adelete("mine"))
    asyncio.run(store.adelete_nodes([]))
    asyncio.run(store.adelete_nodes(["n0", "n1"], filters(li, ("year", "==", 2021))))
    asyncio.run(store.adelete("doc1"))
    assert [node.node_id for node in asyncio.run(store.aget_nodes())] == ["n0"]
    asyncio.run(store.async_add(nodes))
    assert len(store.client) == 4
    asyncio.run(store.aclear())
    assert store.add([]) == store.get_nodes() == []


def test_a_collection_that_was_made_elsewhere(li, connect):
    store = connect(vectors={"words": sluicedb.Vector(2, "l2")})
    store.client.add([7, 8], [[1, 0], [1, 2]], {"year": [2020, 2021]}, ["kite", None])
    found = store.query(query(li, node_ids=["7", "8", "x"]))
    assert (found.ids, found.similarities) == (["7", "8"], [1, 0.2])
    assert found.nodes[0] == li.schema.TextNode(id_="7", text="kite", metadata={"year": 2020})


def test_what_cannot_be_honoured_is_refused(li, connect, store):
    for call, words in [
        (lambda: store.delete_nodes(), "needs ids or a filter"),
        (lambda: store.delete_nodes(filters=filters(li)), "needs ids or a filter"),
        (lambda: store.delete_nodes(["n0"], where={}), "pass filters="),
        (lambda: store.delete(None), "needs the id"),
        (lambda: store.add([li.schema.TextNode(text="x")]), "has no embedding"),
        (lambda: store.add([li.schema.TextNode(embedding=[1.0])]), "2"),
        (lambda: store.query(query(li, mode="mmr")), "no mode 'mmr'"),
        (lambda: store.query(query(li, mode="hybrid")), "needs query_str"),
        (lambda: store.get_nodes(filters=filters(li, ("a", "text_match_insensitive", "a"))), "no filter operator"),
        (lambda: store.query(query(li, filters=filters(li, ("$not", "==", 1)))), "cannot start with"),
        (lambda: connect(uri="x"), "pass collection="),
    ]:
        with pytest.raises(sluicedb.RequestError, match=words):
            call()
    assert len(store.client) == 4
