"""Each test runs on a local collection and on a connected one."""

import asyncio
import enum
import inspect
import json
import math
import threading
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import expected, gaussian
from server_kit import serving

import sluicedb
from sluicedb.remote import methods
from sluicedb.store.query.filters import Lenient
from sluicedb.store.schema import json_text

VALUES = {
    "bytes": b"\x00\xff",
    "uuid": UUID(int=5),
    "decimal": Decimal("1.50"),
    "date": date(2024, 5, 1),
    "naive": datetime(2024, 5, 1, 12, 0, 0, 1),
    "zoned": datetime(2024, 5, 1, 12, tzinfo=UTC),
    "huge": 2**80,
    "infinite": -math.inf,
    "text": "a\0b \N{OWL}",
    "list": [1.5, 2.5],
    "nested": {"a": [{"b": Decimal(1)}, None, b""], "c": {}},
    **{f"like {label}": {label: "x"} for label in ("$date", "$array", "$items", "$dict", "$result", "$lenient")},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture(params=["local", "connected"])
def open_db(request, server, tmp_path):
    """Opens this test's one collection, as often as it is called."""
    handles = []

    def open_db(**settings):
        if request.param == "local":
            handles.append(sluicedb.open(tmp_path / "db", device="cpu", **settings))
        else:
            handles.append(sluicedb.connect(f"{server.url}/{tmp_path.name}", **settings))
        return handles[-1]

    yield open_db
    for handle in handles:
        handle.close()


@pytest.fixture
def db(open_db):
    return open_db(metric="l2")


def test_every_public_member_is_served_or_built_on_those_that_are():
    public = {name for name, _ in inspect.getmembers(sluicedb.Collection) if not name.startswith("_")}
    in_the_client = {"asearch", "close", "path", "to_arrow", "transaction"}
    assert public - set(methods.METHODS) - set(methods.PROPERTIES) == in_the_client | set(methods.NOT_SERVED)


@pytest.mark.parametrize("k", [3, 80])  # a result holds few values as lists, and many as Arrow
def test_searches_are_exact(db, rng, k):
    vectors, queries = gaussian(rng, 200), gaussian(rng, 3)
    db.add(range(200), vectors, {"half": np.arange(200) % 2})
    scores, ids = expected(vectors, queries, k, "l2", eligible=np.arange(200) % 2 == 1)
    found = db.search(queries, k, where={"half": 1})
    assert isinstance(found, sluicedb.Found)
    assert (found.ids, found.scores) == (ids.tolist(), scores.tolist())
    assert found.to_arrow()["id"].to_pylist() == ids.ravel().tolist()
    one = db.search(queries[0].tolist(), k, where={"half": 1}, fields=[])
    assert one[0] == sluicedb.Hit(ids[0, 0], scores[0, 0], {}, None)
    assert db.search(queries[0], exclude={int(ids[0, 0])}, only=ids[0, :2]).ids == [ids[0, 1]]
    assert db.search_range(queries[0], float(scores[0, 1]), where={"half": 1}).ids == ids[0, :2].tolist()


@pytest.mark.parametrize("count", [1, 1500])  # few rows go as they are, and many are converted first
def test_every_kind_of_value_comes_back(db, count):
    ids = [UUID(int=row) for row in range(count)]
    db.add(ids, np.ones((count, 2)), [VALUES] * count)
    for rows in db.get(ids[-1]), db.select(offset=max(0, count - 9)), db.search([1, 1], 1):
        assert rows.metadata[-1] == VALUES and json_text.dumps(rows.metadata[-1]) == json_text.dumps(VALUES)
    assert json.loads(json.dumps(db.get(ids[0]).to_list()))[0]["id"] == {"$uuid": str(ids[0])}
    for name in "bytes", "uuid", "decimal", "date", "naive", "zoned", "huge", "infinite":
        assert db.count({name: VALUES[name]}) == count
        assert db.count_by(name) == {VALUES[name]: count}
    assert db.count({"zoned": VALUES["zoned"].astimezone(timezone(timedelta(seconds=61)))}) == count


def test_other_libraries_values_are_taken(db, torch):
    class Colour(enum.StrEnum):
        RED = "red"

    frame = pd.DataFrame({"id": [1], "vector": [[1.0, 0.0]], "at": pd.to_datetime(["2024-05-01"])})
    db.add(frame.set_index("id"))
    db.add(pl.Series([2]), torch.tensor([[2.0, 0]], requires_grad=True), pa.table({"n": [7]}), pa.array(["kite"]))
    db.add(np.int8(3), np.array([3, 0], ">f8"), {"n": np.int16(8), "colour": Colour.RED, "gap": pd.NA})
    db.update(np.array([1, 3]), metadata=pl.DataFrame({"n": [5, None]}), sparse=scipy.sparse.eye_array(2, format="csr"))
    assert db.select().metadata == [{"at": datetime(2024, 5, 1), "n": 5}, {"n": 7}, {"colour": "red"}]
    assert db.search(pl.Series([[2.1, 0.0]]), 2, where={"n": {"$in": np.array([5, 7])}}).ids == [[2, 1]]
    assert db.search(sparse={1: 2.0}).scores == [2.0]
    assert db.search(text="kite").text == ["kite"]
    assert db.count(Lenient(unknown=1)) == 0
    for gap in pa.array([5, None]), pd.array([5, None]), np.ma.masked_equal([5, 0], 0), [5, pd.NA]:
        with pytest.raises(sluicedb.InputError, match="write None to match"):
            db.delete(where={"n": {"$in": gap}})


def test_named_vectors_and_the_schema(open_db):
    db = open_db(vectors={"image": sluicedb.Vector(2, "dot", "bfloat16")}, model="m")
    db.add_field("words", sluicedb.Vector(1))
    db.add_field("year", "integer")
    db.add(["a", "b"], {"image": np.eye(2, dtype=ml_dtypes.bfloat16), "words": [None, [2.0]]})
    db.rename_field("year", "when")
    rows = db.get(["b", "a"])
    assert rows.vectors["image"].dtype == ml_dtypes.bfloat16 and rows.vectors["image"].tolist() == [[0, 1], [1, 0]]
    assert rows.vectors["words"][1] is None
    assert db.search({"image": [1, 0], "words": [1]}).ids == ["b", "a"]
    db.drop_field("words")
    assert (db.dim, db.metric, db.id_kind, db.fields) == (0, "cosine", "text", {"when": "integer"})
    assert db.vector_fields == {"image": sluicedb.Vector(2, "dot", "bfloat16")}
    assert db.device == "cpu" and db.device.reason
    assert (db.info().model, db.memory().vectors) == ("m", 8)
    with pytest.raises(sluicedb.InputError, match="has model='m', not 'n'"):
        open_db(model="n")


def test_writes_reads_and_iterators(db):
    assert db.add_batches(([row, row + 1], [[row], [row + 1]]) for row in range(0, 6, 2)) == 6
    db.upsert(db.get([0, 1]))
    assert db.update([2], metadata={"n": 1}) == 1
    db.update_metadata([3, 4], {"n": [2, 3]})
    batches, pairs = db.batches(size=4), db.pair_batches(1.0, where={"n": {"$exists": True}})
    assert db.delete(where={"n": {"$gte": 2}}) == 2
    assert [batch.ids for batch in batches] == [[2, 3, 4, 5], [0, 1]]
    assert sorted(left for each in pairs for left in each.left) == [2, 3]
    db.compact()
    db.verify()
    assert (len(db), 2 in db, 3 in db, "2" in db, object() in db) == (4, True, False, False, False)
    assert db.pairs(1.0) == sluicedb.Pairs([2, 0], [1, 1], [1.0, 1.0])
    assert db.duplicates(1.0) == sluicedb.Duplicates([0, 1, 0, 0], [2, 5], [0, 1], [2, 5, 0, 1])
    assert db.knn_graph(1, only=[2, 5]).to_scipy().toarray().tolist() == [[0, 9], [9, 0]]
    assert db.to_arrow(where={"n": 1}).to_pylist() == [{"id": 2, "vector": [2.0], "n": 1}]


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (sluicedb.DuplicateIdError, "1", lambda db: db.add(1, [0, 0])),
        (sluicedb.NotFoundError, "^'there is no row for the id 2'$", lambda db: db.get(2)),
        (sluicedb.InputError, r"vectors\[1\] \(id 3\) holds NaN", lambda db: db.add([2, 3], [[0, 0], [0, math.nan]])),
        (sluicedb.InputError, r"queries\[0\] holds infinity", lambda db: db.search([0, math.inf])),
        (sluicedb.InputError, r"text\[0\]", lambda db: db.add(2, [0, 0], text="\ud800")),
        (sluicedb.InputError, "did you mean 'year'", lambda db: db.batches({"yaer": 1})),
        (sluicedb.InputTypeError, r"'v'\]\[0\] is a timedelta", lambda db: db.add(2, [0, 0], {"v": timedelta()})),
        (sluicedb.InputTypeError, "k must be an integer", lambda db: db.search([0, 0], 1.5)),
        (TypeError, "unexpected keyword argument 'limit'", lambda db: db.search([0, 0], limit=1)),
        (sluicedb.ClosedError, "closed", lambda db: (db.close(), len(db))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)  # fmt: skip
def test_errors_keep_their_class_and_message(open_db, db, error, words, call):
    db.add(1, [1, 1], {"year": 2020})
    with pytest.raises(error, match=words) as raised:
        call(db)
    assert type(raised.value) is error
    assert open_db().select().ids == [1]


def test_read_only(open_db):
    with pytest.raises(sluicedb.PathNotFoundError):
        open_db(read_only=True)
    open_db().add(1, [1.0])
    reader = open_db(read_only=True)
    for write in lambda: reader.add(2, [1.0]), lambda: reader.delete(1), reader.transaction:
        with pytest.raises(sluicedb.ReadOnlyError):
            write()
    assert len(reader) == 1


def test_a_transaction_is_one_commit_or_none(open_db, db):
    other, seen = open_db(), []
    with db.transaction():
        db.add(1, [1.0])
        with pytest.raises(KeyError), db.transaction():
            db.add(2, [2.0])
            raise KeyError
        for refused in db.compact, lambda: other.delete(1):
            with pytest.raises(sluicedb.ConcurrencyError):
                refused()
        (thread := threading.Thread(target=lambda: seen.append(len(db)))).start()
        thread.join()
        asyncio.run(asyncio.to_thread(db.add, 3, [3.0]))
        assert (db.search([0.0]).ids, len(other), seen) == ([1, 3], 0, [0])
    with pytest.raises(sluicedb.ClosedError), db.transaction():
        db.delete([1, 3])
        db.close()
    other.add(4, [4.0])
    assert other.select().ids == [1, 3, 4]


def test_a_write_of_many_chunks_is_whole_or_absent(db, rng, monkeypatch):
    monkeypatch.setattr("sluicedb.store.schema.rows.CHUNK_WEIGHT", 2**18)
    vectors = gaussian(rng, 2000, dtype="float16")
    broken = vectors.copy()
    broken[1900, 0] = np.nan
    with pytest.raises(sluicedb.InputError, match=r"vectors\[1900\]"):
        db.add(range(2000), broken)
    with pytest.raises(sluicedb.DuplicateIdError):
        db.add([*range(1999), 0], vectors)
    assert (len(db), db.dim) == (0, None)
    db.add(range(2000), vectors, [{"rare": 1} if row == 1999 else None for row in range(2000)])
    rows = db.select(vectors=True)
    assert rows.vectors.dtype == np.float16 and (rows.vectors == vectors).all() and rows.metadata[-1] == {"rare": 1}


@pytest.mark.parametrize(
    "options",
    [{"vector": 1}, {"text": 1}, {"sparse": 1, "offset": 1}, {"vector": 1, "text": 1}, {"vector": 1, "group_by": "n"}],
    ids=lambda options: " ".join(options),
)
def test_a_filter_for_each_query(db, rng, options):
    def rows(count):
        words = [f"all w{rng.integers(3)} " * rng.integers(1, 4) for _ in range(count)]
        return gaussian(rng, count), words, [{0: rng.random() + 0.1, 1: rng.random() + 0.1} for _ in range(count)]

    vectors, text, sparse = rows(60)
    db.add(range(60), vectors, {"n": np.arange(60) % 7}, text, sparse)
    where = [{"n": 1}, None, {"n": {"$gt": 3}}, {"n": 1}, {"n": 99}, {}]
    queries = {name: each for name, each in zip(("vector", "text", "sparse"), rows(6), strict=True) if name in options}
    found = db.search(**options | queries, k=5, where=where, exclude=8)
    for at, own in enumerate(where):
        alone = db.search(**options | {name: each[at] for name, each in queries.items()}, k=5, where=own, exclude=8)
        assert found[at] == list(alone) and bool(alone) == (at != 4)


def test_errors_name_the_query_or_its_filter(db):
    db.add(1, [1.0], {"n": 1})
    for words, vectors, where in [
        ("2 filters, but the search has 1 queries", [1], [None, None]),
        (r"where\[1\]: there is no field 'm'", [[1], [1]], [None, {"m": 1}]),
        (r"queries\[2\] holds NaN", [[1], [1], [math.nan]], [None, None, {"n": 1}]),
    ]:
        with pytest.raises(sluicedb.InputError, match=words):
            db.search(vectors, where=where)


def test_asearch(db):
    async def main():
        with pytest.raises(TypeError, match="unexpected keyword argument 'limit'"):
            await db.asearch([0.0], limit=1)
        with db.transaction():
            db.delete(0)
            assert (await db.asearch([0.0], 1)).ids == [1]
        return await asyncio.gather(db.asearch([2.0], 1), db.asearch(text="owl"), db.asearch([0.0], where={"n": 2}))

    db.add(range(3), [[0], [1], [2]], {"n": range(3)}, ["", "owl", ""])
    assert [found.ids for found in asyncio.run(main())] == [[2], [1], [2]]


@pytest.mark.slow
def test_an_index_and_a_recall(db, rng):
    vectors = gaussian(rng, 3000)
    db.add(range(3000), vectors)
    db.create_index(0.9)
    assert db.info().index["recall"] == 0.9
    assert db.search(vectors[7], 1, recall=0.9).ids == db.search(vectors[7], 1, approximate=True).ids == [7]
    db.drop_index()
    assert db.info().index is None


def test_many_rare_fields(db):
    metadata = [{f"field{row % 700}": row} for row in range(4000)]
    db.add(range(4000), np.ones((4000, 1)), metadata)
    rows = db.select(offset=3000)
    assert rows.metadata == metadata[3000:] and rows.to_arrow()["field699"].drop_null().to_pylist() == [3499]


@pytest.mark.slow
def test_the_llamaindex_store_takes_either(db):
    li = pytest.importorskip("llama_index.core")
    from sluicedb.integrations.llamaindex import SluiceVectorStore

    store = SluiceVectorStore(db)
    store.add([li.schema.TextNode(id_=text, text=text, embedding=[1.0, at]) for at, text in enumerate(["owl", "kite"])])
    found = store.query(li.vector_stores.VectorStoreQuery([1.0, 1.0], similarity_top_k=2))
    assert ([node.text for node in found.nodes], found.similarities) == (["kite", "owl"], [1, 0.5])
    store.clear()
    assert store.get_nodes() == []


def test_the_langchain_store_takes_either(db):
    embeddings = pytest.importorskip("langchain_core.embeddings")
    from sluicedb.integrations.langchain import SluiceVectorStore

    store = SluiceVectorStore(embeddings.DeterministicFakeEmbedding(size=8), db)
    store.add_texts(["owl", "kite", "wren"], [{"n": 1}, {"n": 2}, {}], ids=["a", "b", "c"])
    assert store.similarity_search("kite", 1)[0].id == "b"
    assert store.similarity_search("kite", filter={"unknown": 1}) == []
    assert [each.id for each in store.max_marginal_relevance_search("owl", 1, filter={"n": 1})] == ["a"]
    store.delete(["b"])
    assert [each.page_content for each in store.get_by_ids(["b", "c"])] == ["wren"]


def test_bytes_and_bits(open_db):
    db = open_db(metric="hamming", vectors={"small": sluicedb.Vector(2, "dot", "int8")})
    db.add([1, 2], {"vector": np.uint8([[255, 1], [0, 3]]), "small": [[-128, 127], [1, 2]]})
    assert (db.search([0, 0]).scores, db.search({"small": [0.5, 0]}).scores) == ([2, 9], [0.5, -64])
    assert db.get([1]).vectors["small"].dtype == np.int8
    with pytest.raises(ValueError, match="holds 256, but under hamming"):
        db.search([0, 256])
