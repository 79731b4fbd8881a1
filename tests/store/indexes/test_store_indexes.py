"""The approximate index of a collection, and the places where its vectors can be kept."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import in_forked_child
from store_model import hits

import sluicedb
from sluicedb.core import memory as host
from sluicedb.dense import placement
from sluicedb.ivfpq import search
from sluicedb.store.indexes import ivfpq
from sluicedb.store.storage import segments, writer


@pytest.fixture(autouse=True)
def few_rows_are_indexed(monkeypatch):
    monkeypatch.setattr(ivfpq, "MIN_ROWS", 100)
    monkeypatch.setattr(segments, "SMALL_WEIGHT", 0)
    monkeypatch.setattr(writer, "ENTRY_BYTES", 2000)


@pytest.fixture
def probed(monkeypatch):
    """The number of rows in each set of lists that is searched."""
    sizes, filled = [], search.search_until_full
    monkeypatch.setattr(
        search, "search_until_full", lambda lists, *rest: sizes.append(len(lists)) or filled(lists, *rest)
    )
    return sizes


def clustered(rng, count):
    centres = np.random.default_rng(0).standard_normal((60, 16))
    return (centres[rng.integers(60, size=count)] + 0.4 * rng.standard_normal((count, 16))).astype(np.float32)


def recall(found, right):
    return np.mean([len(set(ours) & set(best)) / len(best) for ours, best in zip(found.ids, right.ids, strict=True)])


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_an_index_keeps_its_recall_through_writes(folder, tmp_path, device, rng, metric, probed):
    db, queries = sluicedb.open(folder, metric=metric, device=device), clustered(rng, 100)
    db.add(range(4000), clustered(rng, 4000))
    db.create_index()
    right = db.search(queries)
    assert not probed
    assert db.info().index["recall"] >= 0.95
    tuned, least = (db.search(queries, approximate=True, **each) for each in ({}, {"probes": 1, "refine": 1}))
    assert recall(least, right) < recall(tuned, right)
    db.upsert(range(3900, 4400), clustered(rng, 500))
    db.delete([ids[0] for ids in right.ids])
    db.add(-1, queries[0] * (1 + 9 * (metric == "dot")))
    db.backup(tmp_path / "copy")

    def check(db, sizes):
        found, every = db.search(queries, approximate=True), db.search(queries[0], 5000)
        probed.clear()
        db.search(queries, approximate=True, probes=1)
        assert probed == sizes
        assert recall(found, db.search(queries)) > 0.9
        assert found.ids[0][0] == -1
        assert set(zip(found.ids[0], found.scores[0], strict=True)) <= set(hits(every))

    check(sluicedb.open(folder, device=device, read_only=True), [4000, 500])
    check(sluicedb.open(tmp_path / "copy", device="cpu"), [len(db)])
    db.compact()
    check(db, [len(db)])
    assert len(list(folder.glob("*.index"))) == 2
    db.drop_index()
    assert (list(folder.glob("*.index")), db.info().index) == ([], None)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_searches_get_the_recall_that_is_stated(folder, device, rng, metric, probed):
    """Each row has ten near-copies, which the rows that tuning takes as queries would find at once."""
    db, rows, queries = sluicedb.open(folder, metric=metric, device=device), clustered(rng, 2000), clustered(rng, 1000)
    rows = np.repeat(rows, 10, 0) + 1e-4 * rng.standard_normal((20_000, 16))
    fields = {"side": rows[:, 0], "album": np.arange(20_000) // 20}
    db.add(range(20_000), rows, fields, [f"word{row % 97}" for row in range(20_000)])
    db.create_index()

    def check(queries, **options):
        probed.clear()
        found = db.search(queries, approximate=True, **options)
        assert recall(found, db.search(queries, **options)) >= db.info().index["recall"] - 0.01, options

    for options in {"k": 1}, {}, {"k": 100}, {"group_by": "album"}, {"text": ["word3"] * 1000}:
        check(queries, **options)
        assert probed
    far = queries[queries[:, 0] > 0.5]
    check(far, k=500)
    check(far, where={"side": {"$lt": -0.5}})
    check(far, exclude=np.unique(db.search(far, 20).ids))
    db.delete(where={"side": {"$gt": 0.9}})
    check(queries[queries[:, 0] > 1.2])


@pytest.mark.compiled
@pytest.mark.parametrize("spread", [0.1, 0.5])
def test_rows_that_the_quantiser_does_not_fit_get_the_recall_too(folder, device, rng, spread):
    db, later = sluicedb.open(folder, metric="l2", device=device), 4 + spread * rng.standard_normal((4500, 16))
    db.add(range(20_000), clustered(rng, 20_000))
    db.create_index()
    db.add(range(20_000, 24_000), later[500:])
    for _ in range(2):
        for k in 1, 10:
            assert recall(db.search(later[:500], k, approximate=True), db.search(later[:500], k)) >= 0.94
        db.compact()


@pytest.mark.compiled
def test_only_the_writer_tunes_and_codes_stored_without_tuning_are_not_trusted(folder, rng, probed, monkeypatch):
    db, queries, write = sluicedb.open(folder, device="cpu"), clustered(rng, 100), ivfpq._write
    db.add(range(8000), clustered(rng, 8000))
    db.create_index()
    with monkeypatch.context() as patch:
        patch.delattr("sluicedb.ivfpq.tuning.tune")
        with sluicedb.open(folder, device="cpu") as other:
            assert recall(other.search(queries, approximate=True), db.search(queries)) > 0.9
    assert probed

    def without_levels(path, header, **arrays):
        return write(path, {name: header[name] for name in header.keys() - {"levels"}}, **arrays)

    monkeypatch.setattr(ivfpq, "_write", without_levels)
    db.create_index()
    probed.clear()
    assert db.search(queries, approximate=True).ids == db.search(queries).ids
    assert not probed
    db.search(queries, approximate=True, probes=2)
    assert probed


@pytest.mark.compiled
def test_filters_and_groups_are_filled_with_one_probe(folder, device, probed, monkeypatch):
    monkeypatch.setattr("sluicedb.ivfpq.search.HITS_AT_ONCE", 1)
    db, rows = sluicedb.open(folder, metric="l2", device=device), np.arange(1000)
    db.add(rows, [(i, 0) for i in rows], {"tagged": rows >= 997, "album": rows // 250}, ["owl"] * 1000)
    db.create_index(None)
    one = {"approximate": True, "probes": 1}
    for k, tagged, want in (2, True, [997, 998]), (10, True, [997, 998, 999]), (10, None, []):
        for options in one, {"approximate": True}, {"text": "owl", **one}:
            assert db.search([0, 0], k, where={"tagged": tagged}, **options).ids == want
    assert probed
    assert [name // 250 for name in db.search([0, 0], group_by="album", **one).ids] == [0, 1, 2, 3]
    assert db.search([0, 0], 5000, exclude=[0], **one).ids == list(range(1, 1000))
    assert db.search([[0, 0], [999, 0]], 1, refine=1000, **one).ids == [[0], [999]]
    assert db.search(np.empty((0, 2)), **one).ids == []
    with pytest.raises(ValueError, match=r"queries\[1\] holds NaN"):
        db.search([[0, 0], [0, np.nan]], **one)


def test_an_index_outlives_its_rows(db, rng, probed):
    db.add(range(3), np.ones((3, 16)))
    db.create_index()
    assert db.search(np.ones(16), approximate=True).ids == [0, 1, 2]
    db.delete(range(3))
    db.compact()
    assert db.search(np.ones(16), approximate=True).ids == []
    db.add(range(200), vectors := clustered(rng, 200))
    assert (db.search(vectors[7], 1, approximate=True, probes=1, refine=200).ids, probed) == ([7], [200])


def test_misuse_of_an_index_says_why_and_changes_nothing(db, folder, rng):
    with pytest.raises(ValueError, match="at least one"):
        db.create_index()
    db.add(range(200), clustered(rng, 200), text=["a"] * 200)
    for words, options in [("create_index", {"approximate": True}), ("need approximate=True", {"probes": 2})]:
        with pytest.raises(ValueError, match=words):
            db.search(np.ones(16), **options)
    db.create_index(None)
    before = db.info().index, set(folder.iterdir())
    for words, options in ("recall", {"recall": 95}), ("at least 201", {"lists": 201}), ("bits", {"bits": 9}):
        with pytest.raises(ValueError, match=words):
            db.create_index(**options)
    with pytest.raises(ValueError, match="always exact"):
        db.search(text="a", approximate=True)
    with pytest.raises(PermissionError):
        sluicedb.open(folder, device="cpu", read_only=True).drop_index()
    assert (db.info().index, set(folder.iterdir())) == before


@pytest.mark.quick
@pytest.mark.parametrize("place", ["device", "host", "disk"])
def test_the_answers_are_the_same_from_any_place(db, folder, device, rng, sized, place):
    count, queries = sized(2000, 120), clustered(rng, 2)
    db.add(range(count), clustered(rng, count), {"odd": np.arange(count) % 2})
    db.create_index(None, lists=2, subvectors=2, bits=4)
    db.upsert(0, queries[0])
    placed = sluicedb.open(folder, device=device, vectors_on=place)
    everything = {"approximate": True, "probes": 2, "refine": count}
    for options in [{}, {"where": {"odd": 1}}, everything][: sized(3, 1)]:
        assert placed.search(queries, 3, **options).to_arrow() == db.search(queries, 3, **options).to_arrow()
    memory = placed.memory()
    assert (memory.vectors_on, memory.vectors) == (place, 64 * (count + 1))
    with pytest.raises(ValueError, match="vectors_on"):
        sluicedb.open(folder, device=device, vectors_on="gpu")


@pytest.mark.triton
def test_auto_leaves_memory_for_the_segments_to_come(db, folder, device, rng, monkeypatch):
    for ids in range(100), range(100, 140):
        db.add(ids, clustered(rng, len(ids)))
    monkeypatch.setattr(
        placement,
        "pick",
        lambda backend, form, rows, wanted, *_: wanted if wanted != "auto" else "host" if rows > 120 else "device",
    )
    placed = sluicedb.open(folder, device=device)
    assert placed.memory().vectors_on == "host"
    assert [each.vectors["vector"][0].snapshot.memory().vectors_on for each in placed._latest().segments] == [
        "host",
        "device",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_cpu_searches_more_than_it_may_allocate(db, folder, rng, monkeypatch):
    vectors = rng.standard_normal((20_000, 512), np.float32)
    db.add(range(len(vectors)), vectors)
    want, ample = db.search(vectors[:9]).to_arrow(), db.memory()
    monkeypatch.setattr(host, "free_host_bytes", lambda: vectors.nbytes // 2)

    def search_within_a_limit():
        import resource

        db.search(vectors[:99]).to_arrow()  # starts the threads, whose stacks count
        used = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
        resource.setrlimit(resource.RLIMIT_DATA, (used + vectors.nbytes // 2,) * 2)
        fresh = sluicedb.open(folder, device="cpu")
        assert fresh.search(vectors[:9]).to_arrow() == want
        with pytest.raises(MemoryError):
            sluicedb.open(folder, device="cpu", vectors_on="host").search(vectors[0])
        return fresh.memory()

    low_memory, _ = in_forked_child(search_within_a_limit)
    assert (low_memory.vectors_on, low_memory.on_device) == ("disk", 0)
    assert low_memory.sketches < 0.7 * ample.sketches
