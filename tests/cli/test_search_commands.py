"""Text, sparse vectors, embedding and the approximate index, from the command line."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_fixtures import assert_refused, stored, succeeds, written
from partition_fixtures import recall_of, topics

import sluicedb
from sluicedb.cli import embedding, import_export
from sluicedb.formats import importing
from sluicedb.store.indexes import partitions

TEXTS = ["The kitten sleeps on the sofa", "Interest rates rose again", "Bake the loaf for an hour"]


def passages(name="a.csv", header="id,text"):
    return written(name, header + "".join(f"\n{at},{text}" for at, text in enumerate(TEXTS)))


def lines(*rows):
    return written("a.jsonl", "\n".join(map(json.dumps, rows)))


@pytest.fixture
def found(run):
    return lambda *options: json.loads(succeeds(run("search", "db", "--device", "cpu", "--json", *options)))


def test_text_alone_can_be_imported_and_searched(run, found):
    assert "text but no dense vectors" in succeeds(run("import", "db", passages()))
    answer = found("the LOAF?")
    assert (answer["metric"], answer["ids"], answer["text"]) == ("bm25", [[2, 0]], [[TEXTS[2], TEXTS[0]]])
    assert TEXTS[1] in succeeds(run("search", "db", "rates", "--device", "cpu"))
    assert "No hits" in run("search", "db", "cat", "--device", "cpu").err
    assert_refused(run("search", "db", "cat", "--by", "meaning"), "--embed")
    assert_refused(run("search", "db", "--like", "1"), "has none")
    assert_refused(run("import", "db", "a.csv", "--upsert", "--embed"), "model=None")
    assert run("search", "db", "cat", "--threshold", "1", "--device", "cpu").status == 2


def test_embedded_text_answers_by_meaning(run, found, monkeypatch):
    monkeypatch.setattr(importing, "EMBEDDED_ROWS", 2)
    options = "--text-column", "body", "--embed"
    assert embedding.MODEL in succeeds(run("import", "db", passages(header="id,Body"), *options))
    succeeds(run("import", "db", lines({"id": 3, "text": "A yacht crosses the ocean"})))
    assert [found(question)["ids"][0][0] for question in ("tired cat", "making bread", "sailing")] == [0, 2, 3]
    assert [found("cat", "--by", by)["metric"] for by in ("words", "meaning", "both")] == ["bm25", "cosine", "fused"]
    assert found("tired cat rates", "--weight", "vector=0")["ids"] == [[1]]
    assert_refused(run("import", "db", lines({"id": 4, "text": "a"}, {"id": 5})), "id 5 has no text")
    assert_refused(run("import", "db", lines({"id": 4, "text": "a", "vector": [1]}), "--embed"), "--skip")
    succeeds(run("export", "db", "out.parquet"))
    assert embedding.MODEL in succeeds(run("import", "copy", "out.parquet"))
    assert stored("copy") == stored()


def test_a_text_gets_the_same_vector_alone_and_among_others(run):
    assert "@751bff37182d3f1213fa05d7196b954e230abad9" in succeeds(run("import", "db", passages(), "--embed"))
    alone = embedding.Embedder(threads=1)
    assert [vector for _, vector, _ in stored()] == [alone.embed([text])[0].tolist() for text in TEXTS]


def test_a_collection_that_names_the_model_without_its_revision_goes_on_working(run, found):
    with sluicedb.open("db", device="cpu", model="Xenova/all-MiniLM-L6-v2") as db:
        db.add(range(3), embedding.Embedder().embed(TEXTS), text=TEXTS)
    succeeds(run("import", "db", lines({"id": 3, "text": "A yacht crosses the ocean"})))
    succeeds(run("import", "db", lines({"id": 4, "text": "She plays the violin"}), "--embed"))
    assert [found(question)["ids"][0][0] for question in ("tired cat", "sailing", "music")] == [0, 3, 4]


def test_a_model_that_is_cached_loads_without_the_hub(monkeypatch):
    expected = embedding.Embedder().embed(TEXTS)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert embedding.Embedder().embed(TEXTS).tolist() == expected.tolist()


def test_a_file_that_the_cache_records_as_missing_is_asked_for_again(monkeypatch):
    """The cache then answers with a marker object, not a path."""

    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: object())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(sluicedb.StorageError, match="no route"):
        embedding.Embedder()


def test_the_bar_moves_with_each_text_that_is_embedded(run, monkeypatch):
    shares = []
    monkeypatch.setattr(import_export, "progress", lambda title: contextlib.nullcontext(shares.append))
    succeeds(run("import", "db", passages(), "--embed"))
    assert shares[:3] == pytest.approx([1 / 3, 2 / 3, 1])


def test_only_the_demos_model_is_ever_loaded(run, found):
    sluicedb.open("db", device="cpu", model="someone/else").add([1, 2], np.eye(2), text=["red", "blue"])
    assert found("blue")["metric"] == "bm25"
    assert found("blue", "--vector", "1,0", "--weight", "text=2")["ids"] == [[2, 1]]
    assert_refused(run("import", "db", passages()), "--vector-column")


@pytest.mark.parametrize("vectors", [None, np.eye(3)], ids=["without vectors", "with"])
@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_text_and_sparse_vectors_survive_an_export(run, suffix, vectors):
    metadata = [{"text": "a field", "vector": 1, "sparse": True}, {}, {}]
    with sluicedb.open("source", device="cpu") as db:
        db.add(range(3), vectors, metadata, ['=1+1, "é"\nNA', None, "007"], [{2**40: 0.1, 3: -2}, None, {0: 1e-20}])
    succeeds(run("export", "source", f"out{suffix}"))
    for _ in "new", "again":
        succeeds(run("import", "db", f"out{suffix}", "--upsert"))
        assert stored() == stored("source")
    assert suffix != ".csv" or "'=1+1" in Path("out.csv").read_text(encoding="utf-8")


def test_sparse_vectors_as_others_write_them(run, found):
    wide = {str(index): 1 for index in range(2000)}
    succeeds(run("import", "db", lines({"id": 0, "sparse_values": wide}, {"id": 1})))
    weights = pa.array([[(7, 3.0)]], pa.map_(pa.int32(), pa.float32()))
    pq.write_table(pa.table({"id": [2], "splade": weights}), "a.parquet")
    succeeds(run("import", "db", "a.parquet", "--sparse-column", "splade"))
    answer = found("--sparse", '{"7": 2}')
    assert (answer["metric"], answer["ids"], answer["scores"]) == ("dot", [[2, 0]], [[6, 2]])
    assert_refused(run("import", "db", lines({"id": 3}, {"id": 4, "sparse": {"owl": 1}})), "line 2", "'owl'")
    assert_refused(run("search", "db", "--sparse", "[1]"), "--sparse", "an object")


def test_a_column_named_text_can_stay_a_field(run):
    succeeds(run("import", "db", lines({"id": 0, "vector": [1], "text": "a"}), "--text-column", ""))
    succeeds(run("import", "db", lines({"id": 1, "vector": [1], "text": "b"})))
    assert [row for _, _, row in stored()] == [{"text": "a"}, {"text": "b"}]
    assert_refused(run("search", "db", "a"), "no text", "--text-column")


def test_a_misnamed_column_is_refused(run):
    name = lines({"id": 0, "vec": [0.5, 1], "text": "a"})
    assert_refused(run("import", "db", name), "--vector-column vec")
    assert_refused(run("import", "db", name, "--vector-column", "vec", "--text-column", "txt"), "did you mean 'text'")
    assert_refused(run("import", "db", passages(header="id,body")), "--text-column", "'body'")
    assert not Path("db").exists()


def test_a_null_object_is_no_field_and_a_skipped_id_is_no_id(run):
    succeeds(
        run(
            "import",
            "db",
            lines({"id": "a", "text": "a", "metadata": None, "exif": None}, {"exif": {"iso": 1}}),
            "--skip",
            "id",
            "--first-id",
            "5",
        )
    )
    assert stored() == [(5, [], {"$text": "a"}), (6, [], {"exif": {"iso": 1}})]
    assert json.loads(succeeds(run("info", "db", "--json")))["fields"] == {"exif": "json"}


def test_an_index_is_made_used_and_dropped(run, found):
    np.save("a.npy", np.eye(3))
    succeeds(run("import", "db", "a.npy"))
    assert_refused(run("search", "db", "--like", "0", "--approximate"), "sluicedb index")
    assert "recall 0.9," in succeeds(run("index", "db", "--recall", "0.9", "--lists", "2", "--device", "cpu"))
    assert "recall 0.9," in succeeds(run("info", "db"))
    assert found("--vector", "0,1,0", "-k", "1", "--approximate", "--vectors-on", "host")["ids"] == [[1]]
    assert json.loads(succeeds(run("index", "db", "--drop", "--json"))) == {"index": None}


@pytest.mark.slow
@pytest.mark.compiled
def test_a_recall_is_passed_on(run, rng, few_rows_pay, monkeypatch):
    monkeypatch.setattr(partitions, "MIN_ROWS", 5000)
    for name, count in {"rows": 6000, "many": 1000, "few": 200}.items():
        np.save(f"{name}.npy", topics(rng, count))

    def both(*command):
        assert_refused(run(*command, "--recall", "95"), "recall")
        options = [], ["--recall", "0.8"]
        return (json.loads(succeeds(run(*command, *each, "--device", "cpu", "--json"))) for each in options)

    def recall(*command):
        exact, found = both(*command)
        return recall_of(found["ids"], exact["ids"])

    assert 0.79 <= recall("knn", "rows.npy", "many.npy") < recall("knn", "rows.npy", "few.npy") == 1
    succeeds(run("import", "db", "rows.npy"))
    exact, found = both("duplicates", "db", "--threshold", "0.75")
    assert 0.79 <= len(found["left"]) / len(exact["left"]) < 1
    assert recall("search", "db", "--queries", "few.npy") == 1
    succeeds(run("index", "db", "--device", "cpu"))
    assert 0.79 <= recall("search", "db", "--queries", "few.npy") < 1
