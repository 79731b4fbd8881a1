"""Text and sparse vectors: stored as given, searched as one index would, and fused with each other and with vectors."""

import math
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from store_model import Model, contents, hits

import sluicedb
from sluicedb.sparse import tokens
from sluicedb.store.indexes import postings
from sluicedb.store.storage import segments

pytestmark = pytest.mark.oldest

KITES = ["A", "B", "C"], [[1, 0], [0.6, 0.8], [-1, 0]], None, ["red kite", "red bus", "green tea"]


def by_query(found):
    return [list(zip(*each, strict=True)) for each in zip(found.ids, found.scores, strict=True)]


def scattered(folder, device, rng, monkeypatch, count=400):
    """Three segments, one of them without text, and a log, with deleted rows in each."""
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 0)
    db, model = sluicedb.open(folder, device=device), Model()
    for turn, (start, stop) in enumerate((count * np.array([[0, 0.6], [0.5, 0.8], [0.8, 0.9], [0.9, 1]])).astype(int)):
        ids = list(range(start, stop))
        text = [" ".join(f"w{word}" for word in rng.zipf(1.5, rng.integers(9)) % 30) for _ in ids]
        sparse = [{int(at): float(np.float32(rng.normal())) for at in rng.integers(9, size=3)} for _ in ids]
        metadata = [{"n": i, "album": i % 30 if i % 3 == 0 else -1 if i % 50 else None} for i in ids]
        rows = ids, rng.standard_normal((len(ids), 5), np.float32), metadata, None if turn == 1 else text, sparse
        with monkeypatch.context() as patch:
            patch.setattr("sluicedb.store.storage.writer.ENTRY_BYTES", 0 if turn < 3 else 2**20)
            db.upsert(*rows)
        model.upsert(*rows)
    assert db.delete(range(0, count, 17)) == model.delete(range(0, count, 17))
    assert (db.info().segments, db.info().logged_rows) == (3, count // 10)
    return db, model


@pytest.mark.compiled
def test_every_search_equals_the_model(folder, device, rng, monkeypatch):
    db, model = scattered(folder, device, rng, monkeypatch)
    asked = {"vector": np.eye(5, dtype=np.float32)[:2], "text": ["w1 w7 w7", "zzz"], "sparse": [{1: 2, 5: -1}, {8: 1}]}
    for where in None, {"n": {"$gte": 300}}, {"n": -1}:
        scope = {"where": where, "exclude": [1, 399]}
        rankings = [
            [model.ranked(vector, "cosine", **scope), model.by_text(text, **scope), model.by_sparse(sparse, **scope)]
            for vector, text, sparse in zip(*asked.values(), strict=True)
        ]
        for k, field in (3, None), (1000, None), (12, "album"), (10**30, "album"):
            for at, kind in enumerate(asked):
                found = db.search(k=k, **{kind: asked[kind]}, **scope, group_by=field)
                assert by_query(found) == [model.grouped(each[at], field)[:k] for each in rankings]
            for depth in None, 1:
                found = db.search(k=k, **asked, **scope, group_by=field, weights={"text": 3}, depth=depth)
                assert by_query(found) == [model.fused(each, [1, 3, 1], k, depth or 100, field) for each in rankings]


def test_scores_are_those_of_a_fresh_index(folder, device, rng, monkeypatch):
    db, _ = scattered(folder, device, rng, monkeypatch, 40)
    rows = next(db.batches())
    texts = {name: text for name, text in zip(rows.ids, rows.text, strict=True) if text is not None and name != 1}
    db.delete(1)
    scores, places = sluicedb.TextIndex.build(list(texts.values()), device="cpu").search("w1 w2", 100)
    want = [(list(texts)[place], score) for place, score in zip(places, scores.tolist(), strict=True) if place >= 0]
    assert hits(db.search(text="w1 w2", k=100, where={"n": {"$ne": want[0][0]}})) == want[1:]


@pytest.mark.compiled
@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_a_hybrid_ranking_is_the_right_way_up(folder, device, metric):
    db = sluicedb.open(folder, metric=metric, device=device)
    db.add(*KITES)
    assert db.search([1, 0], text="red kite").scores == np.float32([2 / 61, 2 / 62, 1 / 63]).tolist()
    for share in 1e-9, 0.3, 0.5, 1 - 1e-9:
        found = db.search([1, 0], text="red kite", weights=(share, 1 - share))
        assert (found.ids, found.text) == (KITES[0], KITES[3])
    assert db.search([1, 0], text="tea", weights={"vector": 0}).ids == ["C"]


@pytest.mark.compiled
def test_a_filter_applies_before_fusion(folder, device):
    db = sluicedb.open(folder, metric="l2", device=device)
    rows = range(1000)
    db.add(rows, [(i, 0) for i in rows], {"tagged": np.arange(1000) >= 997}, ["owl"] * 1000, [{1: 1}] * 1000)
    for k, tagged, want in (2, True, [997, 998]), (10, True, [997, 998, 999]), (10, None, []):
        assert db.search([0, 0], k, text="owl", sparse={1: 1}, where={"tagged": tagged}).ids == want


def test_a_collection_needs_no_vectors(db, tmp_path, small):
    assert db.search(text="owl").ids == db.search(sparse={1: 1}).ids == []
    db.add(["barn", "nest"], text=["owl barn", "owl nest"])
    assert hits(db.search(text="nest")) == [("nest", pytest.approx(math.log(2) / 2.2))]
    assert [db.search(text=text).ids for text in ("owl", "", "zzz")] == [["barn", "nest"], [], []]
    db.add(list(map(str, range(99))), sparse=[{at: 1} for at in range(99)])
    db.update_metadata("barn", {"year": 2020})
    db.backup(tmp_path / "copy")
    db.compact()
    other = sluicedb.open(tmp_path / "other", device="cpu")
    other.add_batches(db.batches(size=40))
    for each in db, other, sluicedb.open(tmp_path / "copy", device="cpu"):
        each.verify()
        assert (each.dim, each.get("barn").vectors, each.memory().total, contents(each)) == (0, None, 0, contents(db))
        assert each.search(text="owl", sparse={7: 1}).ids == ["barn", "7", "nest"]
    for call in lambda: db.search([1]), lambda: db.pairs(1), db.create_index, lambda: db.add("new", [1], text="a"):
        with pytest.raises(ValueError, match="no vectors"):
            call()


def test_sparse_vectors_come_in_any_form(db):
    matrix = scipy.sparse.csr_array(([1.0, 2, 1], [9, 2, 2], [0, 3, 3]), shape=(2, 10))
    pairs = [{"indices": [9, 2, 2], "values": [1.0, 2, 1]}, None]
    forms = [
        matrix,
        matrix.tocoo(),
        [{9: 1, 2: 3}, {}],
        pairs,
        pa.array(pairs),
        pa.chunked_array([pairs[:1], pairs])[1:],
    ]
    for form in forms:
        db.upsert([1, 2], sparse=form)
        matrix.data[0] += 1  # the caller's arrays are not kept
        assert db.get([1, 2]).sparse == [{2: 3, 9: 1}, {}]
        matrix.data[0] -= 1
        assert hits(db.search(sparse={"indices": [9, 2], "values": [10, 1]})) == [(1, 13)]


def test_a_stream_may_refill_its_buffers(db):
    ids, numbers, vectors = np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros((1, 1), np.float32)
    sparse = scipy.sparse.csr_array(np.ones((1, 1), np.float32))

    def batches(values):
        for at, value in enumerate(values, 1):
            ids[:] = vectors[:] = sparse.data[:] = at
            numbers[:] = value
            yield ids, vectors, {"n": numbers if isinstance(value, int) else [value]}, None, sparse

    for values in [1, 2, 3], [2**60 + 1, 2, 0.5]:
        db.add_batches(batches(values), upsert=True)
        assert contents(db) == [(at, [at], {"n": n, "$sparse": {0: at}}) for at, n in enumerate(values, 1)]


def test_any_text_comes_back_under_any_locale(tmp_path):
    texts = ["\u00e9", "e\u0301", "🙂", "007", "a\0b", "", None, "данные 検索"]
    folder = tmp_path / "данные 検索"
    with sluicedb.open(folder, device="cpu") as db:
        db.add(range(8), text=texts)
        db.compact()
        assert [db.search(text=text).ids for text in ("É", "🙂", "7", "b", "検索")] == [[0, 1], [2], [], [4], [7]]
    code = "import sluicedb, sys; print(ascii(sluicedb.open(sys.argv[1], device='cpu').get(range(8)).text))"
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code, folder], env=plain, text=True).strip() == ascii(texts)


@pytest.mark.parametrize(
    ("error", "words", "given"),
    [
        (ValueError, r"text\[1\]", {"text": ["a", "\ud800"]}),
        (TypeError, r"text\[1\]", {"text": ["a", 1]}),
        (TypeError, "list of text", {"text": [["a"], ["b"]]}),
        (ValueError, "2 ids but 1 texts", {"text": "ab"}),
        (ValueError, "2 ids but 1 sparse", {"sparse": {1: 1}}),
        (ValueError, r"sparse\[1\] holds NaN", {"sparse": [{}, {1: math.nan}]}),
        (ValueError, r"sparse\[1\] has the term -1", {"sparse": pa.array([None, {"indices": [-1], "values": [1.0]}])}),
        (ValueError, "an index for each value", {"sparse": pa.array([None, {"indices": [1], "values": [1.0, 2]}])}),
        (ValueError, "needs a vector of 2", {"vectors": None, "text": ["a", "b"]}),
    ],
)
def test_bad_rows_change_nothing(db, error, words, given):
    db.add(0, [1, 2])
    before = db.info()
    with pytest.raises(error, match=words):
        db.add([1, 2], **{"vectors": np.eye(2), **given})
    assert db.info() == before


@pytest.mark.parametrize(
    ("error", "words", "given"),
    [
        (TypeError, "at least one of", {"vector": None, "text": None}),
        (TypeError, "pass text=", {"vector": "red"}),
        (TypeError, "str or a list", {"text": ["a", None]}),
        (ValueError, "1 by vector and 2 by text", {"text": ["a", "b"]}),
        (ValueError, "written with sparse=", {"sparse": {1: 1}}),
        (ValueError, "more than one of", {"text": None, "weights": [1]}),
        (ValueError, "'sparse', but this search has only vector and text", {"weights": {"sparse": 1}}),
        (TypeError, "a number for each of vector and text", {"weights": 0.5}),
        (ValueError, "weight of text", {"weights": [1, -1]}),
        (ValueError, "weight of text", {"weights": [1, math.nan]}),
        (ValueError, "above 0", {"weights": [0, 0]}),
        (ValueError, "depth", {"depth": 0}),
    ],
)
def test_bad_hybrid_searches_say_why(db, error, words, given):
    db.add(*KITES)
    with pytest.raises(error, match=words):
        db.search(**{"vector": [1, 0], "text": "red", **given})


def test_a_text_is_tokenized_once(db, folder, monkeypatch):
    seen, split = [], tokens.Tokenizer.__call__
    monkeypatch.setattr(tokens.Tokenizer, "__call__", lambda self, text: seen.append(text) or split(self, text))
    db.add(range(50), text=["stored"] * 50)
    db.compact()
    db = sluicedb.open(folder, device="cpu")
    for name in range(50, 90):
        db.add(name, text="logged")
        assert seen.count("logged") == name - 50
        assert len(db.search(text="LOGGED STORED", k=99)) == name + 1
    assert (seen.count("stored"), seen.count("logged")) == (50, 40)


def test_postings_of_another_version_are_made_again(db, folder, monkeypatch):
    db.add(*KITES)
    db.compact()
    monkeypatch.setattr(postings, "VERSION", postings.VERSION + 1)
    monkeypatch.setattr(tokens.Tokenizer, "__call__", lambda self, text: list(text))
    assert sluicedb.open(folder, device="cpu").search(text="k").ids == ["A"]


def test_the_stemmer_and_the_model_are_kept(folder, tmp_path):
    pytest.importorskip("Stemmer")
    sluicedb.open(folder, device="cpu", stemmer="english", model="mine").add(*KITES)
    db = sluicedb.open(folder, device="cpu")
    for _ in "logged", "compacted":
        assert (db.search(text="Kites").ids, db.info().model) == (["A"], "mine")
        db.compact()
    sluicedb.open(tmp_path / "plain", device="cpu").add(*KITES)
    for path in folder, tmp_path / "plain":
        for setting in {"stemmer": "german"}, {"model": "other"}:
            with pytest.raises(ValueError, match="the collection at"):
                sluicedb.open(path, device="cpu", **setting)


def test_text_that_another_release_stemmed_is_stemmed_again(folder, monkeypatch):
    stemmers = pytest.importorskip("Stemmer")
    with monkeypatch.context() as earlier:
        earlier.setattr("sluicedb.sparse.tokens.stemmer_release", lambda: "1.0")
        earlier.setattr(stemmers, "Stemmer", lambda *_, make=stemmers.Stemmer: make("turkish"))
        with sluicedb.open(folder, device="cpu", stemmer="english") as db:
            db.add(["A"], text=["nesting"])
            db.compact()
    assert sluicedb.open(folder, device="cpu").search(text="nesting").ids == ["A"]


def test_results_become_tables(db):
    db.add(*KITES[:2], [{"<b>": "<script>&", "text": 2**60 + 1}, {}, {}], ["<i>" * 99, None, "$1"], [{3: 1}] * 3)
    found, rows = db.search([1, 0]), db.get(["A"])
    assert pa.table(found).column_names == ["query", "id", "score", "text", "<b>", "metadata.text"]
    assert pa.table(rows).column_names == ["id", "vector", "text", "sparse", "<b>", "metadata.text"]
    for page in found._repr_html_(), rows._repr_html_():
        assert "<td>&lt;script&gt;&amp;</td>" in page
        assert not any(tag in page for tag in ("<b>", "<i>", "<script>"))
    pytest.importorskip("pandas")
    assert found.to_pandas()["metadata.text"].tolist() == [2**60 + 1, None, None]
    pytest.importorskip("polars")
    assert found.to_polars().to_dicts() == found.to_arrow().to_pylist()
