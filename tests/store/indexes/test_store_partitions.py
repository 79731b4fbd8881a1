"""The approximate index of a collection."""

import numpy as np
import pca_fixtures
import pytest
from partition_fixtures import WIDTH, recall_of, topics
from store_model import hits

import sluicedb
from sluicedb import FormatError
from sluicedb.backends import choose
from sluicedb.core import memory
from sluicedb.dense import partitioning
from sluicedb.partition import clusters, lists
from sluicedb.store.indexes import partitions, sketches
from sluicedb.store.storage import segments, writer

pytestmark = pytest.mark.compiled


@pytest.fixture(autouse=True)
def few_rows_are_indexed(probing, monkeypatch):
    monkeypatch.setattr(partitions, "MIN_ROWS", 1000)
    monkeypatch.setattr(partitioning, "MIN_ROWS", 1000)
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 0)
    monkeypatch.setattr(writer, "ENTRY_BYTES", 2000)


@pytest.fixture
def probed(device, monkeypatch):
    """For each block that is probed, its rows and its queries' floors."""
    kernels, calls = type(clusters.kernels_for(choose(device)[0])), []
    probe = kernels.probe

    def spy(self, router, ordered, probing, allowed, queries, job, width):
        calls.append((job.slots, probing.floors))
        return probe(self, router, ordered, probing, allowed, queries, job, width)

    monkeypatch.setattr(kernels, "probe", spy)
    return calls


def recall(found, right):
    return np.mean([len(set(ours) & set(best)) / len(best) for ours, best in zip(found.ids, right.ids, strict=True)])


def in_three_segments(db, rng):
    """The last has rows of another kind."""
    for rows in topics(rng, 9000), topics(rng, 3500), topics(rng, 1200, kind=1):
        ids = np.arange(len(db), len(db) + len(rows))
        db.add(ids, rows, {"side": rows[:, 0], "album": ids // 20}, [f"word{row % 97}" for row in ids])
        if not db.info().index:
            db.create_index()
    assert db.info().index["rows"] == 13_700 and db.info().segments == 3


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_searches_get_the_recall_that_they_ask_for(folder, device, rng, metric, probed):
    db = sluicedb.open(folder, metric=metric, device=device)
    in_three_segments(db, rng)
    queries = np.concatenate([topics(rng, 400), topics(rng, 100, kind=1)])

    def check(queries, **options):
        probed.clear()
        right = db.search(queries, **options)
        assert not probed
        for wanted in 0.8, 0.95:
            found = db.search(queries, recall=wanted, **options)
            assert list(map(len, found.ids)) == list(map(len, right.ids))
            assert recall(found, right) >= wanted - 0.01, options
        assert probed

    for options in {"k": 1}, {}, {"k": 100}, {"group_by": "album"}, {"text": ["word3"] * len(queries)}:
        check(queries, **options)
    check(queries[queries[:, 0] > 0.3], where={"side": {"$lt": 0.1}})
    check(queries[:100], exclude=np.unique(db.search(queries[:100], 10).ids))
    db.delete(where={"side": {"$gt": 0.6}})
    check(queries[queries[:, 0] > 0.3])


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_each_query_carries_its_own_threshold_through_the_segments(folder, device, rng, metric, probed):
    db, queries = sluicedb.open(folder, metric=metric, device=device), topics(rng, 60)
    in_three_segments(db, rng)
    found = db.search(queries, recall=0.8)
    (first, none), (second, floors), *_ = probed
    assert (first, none, second) == (9000, None, 3500)
    in_first = np.float32(db.search(queries, recall=0.8, only=range(9000)).scores)[:, -1]
    assert floors.tolist() == (-in_first if metric == "l2" else in_first).tolist()
    assert recall(found, db.search(queries)) < 1
    assert [db.search(query, recall=0.8).ids for query in queries] == found.ids
    assert db.search(queries[::-1].copy(), recall=0.8).ids == found.ids[::-1]
    assert set(zip(found.ids[0], found.scores[0], strict=True)) <= set(hits(db.search(queries[0], len(db))))
    filters = [{"side": {"$gt": at % 2 - 1}} for at in range(60)]
    alone = [db.search(query, recall=0.8, where=where).ids for query, where in zip(queries, filters, strict=True)]
    assert db.search(queries, recall=0.8, where=filters).ids == alone
    assert db.search(queries, approximate=True).ids == db.search(queries, recall=0.95).ids != found.ids
    assert db.search(queries, approximate=True, recall=0.8).ids == found.ids


def test_writes_compaction_and_backups_keep_the_index(folder, tmp_path, device, rng, probed):
    db, queries = sluicedb.open(folder, device=device, vectors={"other": sluicedb.Vector(WIDTH)}), topics(rng, 200)
    db.create_index(0.9, field="other")
    db.add(range(6000), {"other": topics(rng, 6000)})
    db.update(range(1200), vectors={"other": topics(rng, 1200)})
    db.delete([ids[0] for ids in db.search({"other": queries}).ids])
    db.add([-1], {"other": queries[:1]})
    db.backup(tmp_path / "copy")

    def check(db, sizes, field="other"):
        probed.clear()
        found = db.search({field: queries}, approximate=True)
        assert [size for size, _ in probed] == sizes
        assert recall(found, db.search({field: queries})) >= 0.89
        assert found.ids[0][0] == -1

    check(sluicedb.open(folder, device=device, read_only=True), [6000, 1200])
    check(sluicedb.open(tmp_path / "copy", device=device), [len(db)])
    db.rename_field("other", "new")
    db.compact()
    check(db, [len(db)], "new")
    assert len(list(folder.glob("*.index"))) == 1
    db.drop_index(field="new")
    assert (list(folder.glob("*.index")), db.info().vectors["new"]["index"]) == ([], None)
    assert db.search({"new": queries}, recall=0.5).ids == db.search({"new": queries}).ids


@pytest.mark.slow
@pytest.mark.parametrize("width", [WIDTH, pca_fixtures.NARROW, pca_fixtures.WIDE])
def test_a_mapped_sketch_gives_the_hits_of_one_ordered_in_memory(folder, rng, few_rows_suffice, monkeypatch, width):
    monkeypatch.setattr(sketches, "CHUNK_COMPONENTS", 1000 * width)
    monkeypatch.setattr(type(clusters.kernels_for(choose("cpu")[0])), "overhead_rows", 0)
    rows, queries = pca_fixtures.make("outlier_rows", rng, 5000, 50, width)
    with sluicedb.open(folder, device="cpu") as db:
        db.add(range(5000), rows)
        db.create_index(lists=40)
        assert db.info().index == {"recall": 0.95, "lists": 40, "rows": 5000}
        exact, plain = db.search(queries).ids, sluicedb.open(folder, device="cpu", vectors_on="device")
        want = plain.search(queries, recall=0.3).ids
    assert 0.3 < recall_of(want, exact) < 1
    (file,) = folder.glob("*.index")
    assert (b"sketch/pca/codes" in file.read_bytes()) == (width != WIDTH)
    with monkeypatch.context() as patch:
        patch.delattr(lists, "copy_sketch")
        patch.delattr(clusters.Clusters, "assign")
        assert sluicedb.open(folder, device="cpu").search(queries, recall=0.3).ids == want
        patch.setattr(memory, "LARGE_BYTES", size := sum(path.stat().st_size for path in folder.glob("*.segment")))
        patch.setattr(memory, "free_host_bytes", lambda: size - 1)
        assert sluicedb.open(folder, device="cpu").search(queries, recall=0.3).ids == want
    monkeypatch.setattr(sketches, "READABLE", ())
    assert sluicedb.open(folder, device="cpu").search(queries, recall=0.3).ids == want


@pytest.mark.parametrize("section", ["centroids", "lengths", "labels", "sketch/8/codes", "cut", "missing"])
def test_a_damaged_index_is_named(db, folder, rng, section, monkeypatch):
    monkeypatch.setattr(type(clusters.kernels_for(choose("cpu")[0])), "overhead_rows", 0)
    db.add(range(1000), rows := topics(rng, 1000))
    db.create_index()
    (file,) = (one.file for one in db._latest().indexes["vector"].files)
    path, data = file.path, bytearray(file.path.read_bytes())
    data[file.header["sections"].get(section, {"offset": 0})["offset"]] ^= section not in ("cut", "missing")
    del file
    db.close()
    path.unlink() if section == "missing" else path.write_bytes(data[:-1] if section == "cut" else data)
    for call in lambda db: db.verify(), lambda db: db.search(rows[0], recall=0.9):
        with pytest.raises(FormatError, match=path.name):
            call(sluicedb.open(folder, device="cpu"))
    if section not in ("cut", "missing"):
        (db := sluicedb.open(folder, device="cpu")).create_index()
        db.verify()


def test_an_index_outlives_its_rows_and_takes_copies_of_one_row(db):
    db.add(range(3), np.ones((3, 16)))
    db.create_index(lists=32_000)
    assert db.search(np.ones(16), approximate=True).ids == [0, 1, 2]
    db.delete(range(3))
    db.compact()
    assert db.search(np.ones(16), approximate=True).ids == []
    db.add(range(2000), np.ones((2000, 16)))
    assert db.info().index == {"recall": 0.95, "lists": 31, "rows": 2000}
    assert db.search(np.ones(16), 3, approximate=True).ids == [0, 1, 2]
    assert db.search(np.empty((0, 16)), approximate=True).ids == []
    with pytest.raises(ValueError, match=r"queries\[1\] holds NaN"):
        db.search([[1] * 16, [np.nan] * 16], approximate=True)


def test_misuse_of_an_index_says_why_and_changes_nothing(db, folder, rng):
    db.add(range(1000), topics(rng, 1000), text=["a"] * 1000)
    for words, options in ("create_index", {"approximate": True}), ("recall", {"recall": 95}):
        with pytest.raises(ValueError, match=words):
            db.search(np.ones(WIDTH), **options)
    db.create_index()
    before = db.info().index, set(folder.iterdir())
    for words, options in ("recall", {"recall": 95}), ("32,000", {"lists": 32_001}), ("owl", {"field": "owl"}):
        with pytest.raises(ValueError, match=words):
            db.create_index(**options)
    with pytest.raises(ValueError, match="always exact"):
        db.search(text="a", approximate=True)
    with pytest.raises(PermissionError):
        sluicedb.open(folder, device="cpu", read_only=True).drop_index()
    assert (db.info().index, set(folder.iterdir())) == before


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [True, False], ids=["stored lists", "lists for the call"])
def test_pairs_get_the_recall_within_and_between_segments(folder, device, rng, probed, few_rows_pay, indexed):
    db, rows = sluicedb.open(folder, device=device), topics(rng, 9000)
    rows[::30] = rows[0]  # more copies than any probe asks for
    for ids in range(6500), range(6500, 8990), range(8990, 9000):
        db.add(ids, rows[ids], {"n": ids})
    if indexed:
        db.create_index()
    where = {"n": {"$gte": 100}}
    exact = set(zip(*db.pairs(0.85, where=where), strict=True))
    assert not probed
    found = list(zip(*db.pairs(0.85, where=where, recall=0.9), strict=True))
    assert probed[0][0] == 6500 and len(set(found)) == len(found) and set(found) <= exact
    assert {pair for pair in exact if pair[2] > 0.9999} <= set(found)
    for between in False, True:
        wanted = {pair for pair in exact if pair[2] < 0.9999 and (pair[0] < 6500 <= pair[1]) == between}
        assert len(wanted & set(found)) >= 0.89 * len(wanted) > 100
    batches = db.pair_batches(0.85, where=where, ordered=True, recall=0.9)
    assert [pair for batch in batches for pair in zip(*batch, strict=True)] == found
    with pytest.raises(ValueError, match="recall"):
        db.pair_batches(0.85, recall=2)
