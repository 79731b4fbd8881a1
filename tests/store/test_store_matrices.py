"""Vector fields with `multi=True`, through every way into and out of a collection."""

import asyncio
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from multi_kit import matrices

import sluicedb as sdb
from sluicedb import reference
from sluicedb.core.arrays import numpy_dtype
from sluicedb.store.schema import rows as schema_rows

WORDS = sdb.Vector(20, "dot", multi=True)
RELEASED = Path(__file__).parent / "format-2-multi"


def opened(folder, device="cpu", words=WORDS, **options):
    return sdb.open(folder, device=device, vectors={"words": words}, **options)


def held(db):
    """Each row's matrix as lists, or None, in the order of writing."""
    return [
        (row.id, None if (each := row.vector["words"]) is None else each.tolist()) for row in db.select(vectors=True)
    ]


def as_held(model):
    return [(name, None if each is None else each.tolist()) for name, each in model.items()]


def assert_finds(db, model, queries, k, metric="dot", among=lambda name: True, **options):
    names = [name for name, each in model.items() if each is not None and among(name)]
    found = db.search({"words": queries}, k, **options)
    if not names:
        assert found.ids == [[]] * len(queries)
        return
    scores, at = reference.best(reference.maxsim_scores([model[name] for name in names], queries, metric), k, metric)
    assert (found.ids, found.scores) == (np.array(names)[at].tolist(), scores.tolist())


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "dtype"), [("dot", "float32"), ("l2", "bfloat16")])
def test_a_random_history(folder, device, rng, small, metric, dtype):
    words, model, queries = sdb.Vector(20, metric, dtype, multi=True), {}, matrices(rng, 2, longest=40)
    db = opened(folder, device, words)
    for step in range(40):
        names = rng.choice(150, rng.choice([1, 3, 90]), replace=False).tolist()
        new = [each if rng.random() < 0.85 else None for each in matrices(rng, len(names), dtype=numpy_dtype(dtype))]
        if step % 4 < 2:
            db.upsert(names, {"words": new}, {"odd": [name % 2 for name in names]})
            model = {name: each for name, each in model.items() if name not in names} | dict(
                zip(names, new, strict=True)
            )
        elif step % 4 == 2:
            changes = {name: each for name, each in zip(names, new, strict=True) if name in model}
            with db.transaction():
                db.update(list(changes), vectors={"words": list(changes.values())})
            model |= changes
        else:
            db.delete(names[:9])
            model = {name: each for name, each in model.items() if name not in names[:9]}
        if step % 13 == 12:
            db.compact()
        if step % 7 == 6:
            db.close()
            db = sdb.open(folder, device=device)
        assert held(db) == as_held(model)
        assert_finds(db, model, queries, 3, metric)
        assert_finds(db, model, queries, 200, metric, lambda name: name % 2, where={"odd": 1})
        assert_finds(db, model, queries, 2, metric, names[1:].__contains__, only=names, exclude=names[0])
    db.verify()
    assert db.vector_fields == {"words": words}
    assert db.info().vectors["words"]["rows"] == sum(each is not None for each in model.values())
    db.close()


@pytest.fixture
def filled(folder, rng):
    """A collection with rows in a segment and in the log, of which one has no matrix, and what they hold."""
    model = dict(enumerate(matrices(rng, 100))) | {4: None}
    with opened(folder) as db:
        for names in range(90), range(90, 100):
            db.compact()
            vectors = {"words": [model[name] for name in names], "vector": rng.standard_normal((len(names), 3))}
            db.add(names, vectors, [{"group": name % 7} for name in names], [f"word{name % 5}" for name in names])
        yield db, model


def test_one_matrix_is_one_query_or_one_row(folder):
    with opened(folder, words=sdb.Vector(2, "dot", multi=True)) as db:
        db.add("a", np.array([[1, 0], [0, 2]]))
        db.add(["b", "c"], np.ones((2, 1, 2)))
        found = db.search([[3, 0], [0, 1]], 2)
        assert (found.ids, found.scores) == (["a", "b"], [5, 4])
        assert db.search([]).ids == []
        with pytest.raises(sdb.InputError, match="got 2 ids but 1 matrices"):
            db.add(["d", "e"], np.ones((2, 2)))


def test_fusion_groups_pages_and_a_filter_for_each_query(filled, rng):
    (db, model), queries, dense = filled, matrices(rng, 2), rng.standard_normal(3)
    ranked = db.search({"words": queries[0]}, 100).ids
    shares = dict.fromkeys(model, 0.0)
    for ids in ranked, db.search(dense, 100).ids, db.search(text="word1", k=100).ids:
        for rank, name in enumerate(ids, 1):
            shares[name] += 1 / (60 + rank)
    fused = db.search({"words": queries[0], "vector": dense}, 5, text="word1")
    assert fused.ids == sorted(shares, key=shares.get, reverse=True)[:5]
    assert db.search({"words": queries[0]}, 5, offset=3, recall=0.5).ids == ranked[3:8]
    firsts = {name % 7: name for name in reversed(ranked)}
    assert db.search({"words": queries[0]}, 7, group_by="group").ids == sorted(firsts.values(), key=ranked.index)
    each = db.search({"words": queries}, 3, where=[{"group": 1}, {"group": 2}]).ids
    assert each == [db.search({"words": query}, 3, where={"group": at}).ids for at, query in enumerate(queries, 1)]


def test_concurrent_callers_do_not_have_their_matrices_stacked(filled, rng):
    db, queries = filled[0], matrices(rng, 12)

    async def together():
        return await asyncio.gather(*(db.asearch({"words": query}, 3) for query in queries))

    assert [found.ids for found in asyncio.run(together())] == db.search({"words": queries}, 3).ids


def test_backups_tables_batches_and_renaming_keep_the_matrices(filled, rng, tmp_path):
    (db, model), queries = filled, matrices(rng, 1)
    polars = pytest.importorskip("polars")
    db.backup(tmp_path / "backup")
    table = db.to_arrow()
    assert table["words"].to_pylist() == [each for _, each in as_held(model)]
    assert json.loads(json.dumps(db.get([3]).to_list()))[0]["words"] == model[3].tolist()
    assert pickle.loads(pickle.dumps(db.get([3]))).vectors["words"][0].tolist() == model[3].tolist()
    assert db.get([]).to_arrow().schema == table.schema
    for at, fill in enumerate([
        lambda copy: copy.add(table), lambda copy: copy.add(table.to_pandas()),
        lambda copy: copy.add(table.to_pylist()), lambda copy: copy.add(polars.from_arrow(table)),
        lambda copy: copy.add_batches(db.batches(size=30)), lambda copy: copy.restore(tmp_path / "backup"),
    ]):  # fmt: skip
        with opened(tmp_path / str(at)) as copy:
            fill(copy)
            assert held(copy) == as_held(model)
    db.rename_field("words", "tokens")
    db.rename_field("tokens", "words")
    assert_finds(db, model, queries, 5)
    vectors = sum(each.nbytes for each in model.values() if each is not None)
    assert db.memory().vectors == vectors + 100 * 3 * 4
    db.drop_field("words")
    assert list(db.vector_fields) == ["vector"]


def test_the_cpu_searches_a_segment_where_it_lies(filled, rng):
    db, _ = filled
    db.compact()
    db.search({"words": matrices(rng, 1)})
    (block,) = db._latest().layered[0].vectors["words"]
    table = block.matrix_snapshot._version.vectors.table
    assert all(np.may_share_memory(array, block.file._data) for array in (table.vectors, *table.sketch_buffers))
    assert (list(table.sketches), table.pca) == ([8], None)


@pytest.mark.compiled
@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_matrices_that_are_kept_off_a_gpu_are_searched_too(filled, folder, device, rng, place):
    with sdb.open(folder, device=device, vectors_on=place) as db:
        assert_finds(db, filled[1], matrices(rng, 2), 5, among=lambda name: name % 7 == 1, where={"group": 1})
        db.compact()
        is_copied = place == "device" or (place, device) == ("host", "cpu")
        assert (db.memory().on_device > db.memory().vectors) == is_copied


def test_results_and_writes_copy_the_matrices(filled):
    (db, model), mine = filled, np.ones((2, 20), np.float32)
    db.add(100, {"words": mine})
    for matrix in mine, *db.get([0, 99, 100]).vectors["words"]:
        matrix[:] = 7
    assert held(db) == as_held(model | {100: np.ones((2, 20))})
    assert db.select({"words": {"$exists": False}}).ids == [4]
    assert db.info().vectors["words"]["vectors"] == 2 + sum(len(each) for each in model.values() if each is not None)


def test_chunks_follow_the_size_of_the_matrices(folder, monkeypatch):
    monkeypatch.setattr(schema_rows, "CHUNK_WEIGHT", 100_000)
    uneven = [None] * 2000 + [np.ones((500, 20), np.float32)] * 10
    with opened(folder) as db:
        given = schema_rows.WriteBatch.parse(db._latest().schema, range(2010), {"words": uneven}).chunks(0)
        db.add(range(2010), {"words": uneven})
        db.compact()
        for chunks in given, db._latest().layered[0].chunks(np.ones(2010, bool)):
            assert max(chunk.size for chunk in chunks) <= 100_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda db: db.add([200, 201], {"words": [None, np.full((1, 20), np.nan)]}),
            r"\[1\]\[0\] \(id 201\) holds NaN",
        ),
        (lambda db: db.add([200, 201], {"words": [None, np.ones((0, 20))]}), r"\['words'\]\[1\] has no rows"),
        (lambda db: db.update([1], vectors={"words": [np.ones((2, 3))]}), r"matrix of shape \(rows, 20\)"),
        (lambda db: db.search({"words": np.ones(20)}), r"vector\['words'\] must be a matrix"),
        (lambda db: db.search({"words": np.full((2, 1, 20), np.inf)}, only=[]), r"\[0\]\[0\] holds infinity"),
        (lambda db: db.search_range({"words": np.ones((2, 20))}, 1), "has multi=True"),
        (lambda db: db.pairs(1, field="words"), "has multi=True"),
        (lambda db: db.duplicates(1, field="words"), "has multi=True"),
        (lambda db: db.knn_graph(1, field="words"), "has multi=True"),
        (lambda db: db.search({"words": np.ones((2, 20))}, approximate=True), "has multi=True"),
        (lambda db: db.create_index(field="words"), "has multi=True"),
        (lambda db: db.add_field("words", sdb.Vector(20, "dot")), "multi=True"),
        (lambda db: (db.drop_field("vector"), db.rename_field("words", "vector")), "one vector for each row"),
        (lambda db: sdb.Vector(2, multi="yes"), "multi must be True or False"),
        (lambda db: sdb.Vector(2, dtype="int8", multi=True), "not 'int8'"),
        (lambda db: sdb.Vector(2, "hamming", multi=True), "not 'hamming'"),
    ],
)
def test_what_is_refused_changes_nothing(filled, call, message):
    db, model = filled
    with pytest.raises(sdb.SluiceError, match=message):
        call(db)
    assert held(db) == as_held(model)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("where", [[], ["--where", '{"group": 1}']])
def test_an_export_is_imported_as_it_was(filled, run, suffix, where):
    db, model = filled
    assert run("export", "db", f"rows.{suffix}", *where).status == 0
    assert run("import", "copy", f"rows.{suffix}").status == 0
    with sdb.open("copy", device="cpu") as copy:
        assert copy.vector_fields == db.vector_fields
        assert held(copy) == [row for row in as_held(model) if not where or row[0] % 7 == 1]


def test_the_command_line_declares_and_searches_a_field(run):
    Path("rows.jsonl").write_text('{"id": 1, "w": [[1, 0], [0, 2]]}\n{"id": 2, "w": [[1, 1]]}\n')
    assert run("import", "db", "rows.jsonl", "--vector-field", "w=2,dot,multi").status == 0
    assert "vectors of 2 float32, dot" in run("info", "db").out
    np.save("query.npy", np.float32([[3, 0], [0, 1]]))
    assert json.loads(run("search", "db", "--queries", "query.npy", "--json").out)["scores"] == [[5, 4]]
    assert json.loads(run("search", "db", "--like", "2", "--json").out)["scores"] == [[2]]
    Path("rows.jsonl").write_text('{"id": 3, "w": [[1, 0]]}\n{"id": 4, "w": [1, 1]}\n')
    assert "at line 2, 'w' must be a matrix" in run("import", "db", "rows.jsonl").err


def test_a_served_collection(filled, rng, tmp_path):
    from server_kit import call, serving

    (local, model), queries = filled, matrices(rng, 2)
    table = local.to_arrow()
    with serving(tmp_path / "served") as server, sdb.connect(f"{server.url}/docs", vectors={"words": WORDS}) as db:
        db.add(table)
        db.upsert([0, 1], {"words": table["words"][:2]})
        db.update([2, 4], vectors={"words": [None, model[3]]})
        model = {name: model[name] for name in [*range(2, 100), 0, 1]} | {2: None, 4: model[3]}
        assert (db.vector_fields["words"], held(db)) == (WORDS, as_held(model))
        assert db.get([2]).to_arrow()["words"].to_pylist() == [None]
        assert_finds(db, model, queries, 4)
        hits = call(server, "/docs/search", vector={"words": queries[0].tolist()}, k=4)
        assert [hit["id"] for hit in hits] == db.search({"words": queries[0]}, 4).ids
        assert call(server, "/docs/get", ids=[3])[0]["words"] == model[3].tolist()
        with pytest.raises(sdb.InputError, match="has 1,200 queries"):
            db.search({"words": np.ones((40, 30, 20))})


def test_a_server_warms_a_field_of_matrices(filled, folder, caplog):
    from sluicedb.server.limits import Limits
    from sluicedb.server.tenants import Tenants
    from sluicedb.server.warming import warm

    filled[0].drop_field("vector")

    async def warm_and_close():
        await warm(tenants := Tenants(folder.parent, Limits(), "cpu", "auto", False), for_growth=True)
        await tenants.close_idle(everything=True)

    asyncio.run(warm_and_close())
    assert not caplog.records


def write(folder=RELEASED):
    """Make the fixture, which has a segment, a layer and a log. This must never be called again."""
    with opened(folder, words=sdb.Vector(2, "dot", "float16", multi=True)) as db:
        db.add(range(40), {"words": [[[name, row] for row in range(1 + name % 3)] for name in range(40)]})
        db.compact()
        db.update([1, 39], vectors={"words": [[[0, 9]], None]})
        db.rename_field("words", "other")
        db.rename_field("other", "words")
        db.add([40, 41], {"words": [None, [[1, 1], [50, 0]]]})
        db.update([2], vectors={"words": [[[0, 7], [1, 0]]]})


@pytest.mark.oldest
def test_the_released_format_opens(folder):
    shutil.copytree(RELEASED, folder)
    model = {name: np.array([[name, row] for row in range(1 + name % 3)]) for name in range(39)}
    model |= {1: np.array([[0, 9]]), 2: np.array([[0, 7], [1, 0]]), 39: None, 40: None, 41: np.array([[1, 1], [50, 0]])}
    with sdb.open(folder, device="cpu") as db:
        db.verify()
        assert held(db) == as_held(model)
        assert_finds(db, model, [np.float32([[1, 0], [0, 6]])], 50)
