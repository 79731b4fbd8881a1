"""Damage is named before any result rests on it, and the first format stays readable."""

import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pytest
from helpers import not_on_windows
from store_model import Model, contents, hits

import sluicedb
from sluicedb import FormatError
from sluicedb.core.files import sections
from sluicedb.dense import audit
from sluicedb.store.indexes import postings

FORMAT_1 = Path(__file__).parents[1] / "format-1"
WIDTH = 40
WORDS, TERMS = "café owl nest3", {1: 2.0, 2**40: -1.0}


def history(target):
    """What made FORMAT_1: an indexed segment with deleted rows, then logged writes, one of which widens a field."""
    vectors = (np.arange(60 * WIDTH).reshape(60, WIDTH) ** 2 % 251 - 100).astype(np.float16) / 16
    metadata = [{"n": i, "name": f"é{i % 5}", "flag": i % 2 == 0, "tags": ["a", "b"][: i % 3]} for i in range(60)]
    metadata[7] = {
        "day": date(2024, 1, 2),
        "local": datetime(2024, 1, 2, 3),
        "instant": datetime(2024, 1, 2, tzinfo=UTC),
    }
    ids = [f"{i:03}" for i in range(60)]
    text = [None if i % 11 == 4 else "owl " * (i % 3) + f"nest{i % 7} café" for i in range(60)]
    sparse = [{i % 4: i / 8 - 2, 2**40 + i % 3: 1.0} if i % 8 else None for i in range(60)]
    target.upsert(*(column[:50] for column in (ids, vectors, metadata, text, sparse)))
    target.upsert(*(column[48:] for column in (ids, vectors, metadata, text, sparse)))
    target.delete(["003", "055"])
    target.update_metadata(["010"], [{"n": 0.5, "name": None}])
    target["010"] = target.pop("010")  # in version 1, an update wrote the row again
    return vectors[20].astype(np.float32)


def answers(db):
    query = history(Model())
    found = [
        db.search(query, 100),
        db.search(query, 1, approximate=True),
        db.search(text=WORDS, k=100),
        db.search(sparse=TERMS, k=100),
    ]
    return contents(db), *map(hits, found), db.count({"n": {"$lt": 20}}), db.get("020").metadata


def expected():
    query = history(model := Model())
    ranked = model.ranked(query, "cosine")
    found = ranked, ranked[:1], model.by_text(WORDS), model.by_sparse(TERMS)
    return model.contents(), *found, len(model.matching({"n": {"$lt": 20}})), [model.metadata("020")]


def reopened(folder):
    return sluicedb.open(folder, device="cpu")


@pytest.fixture
def stored(folder):
    return shutil.copytree(FORMAT_1, folder)


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)
        file.seek(at)
        file.write(bytes([byte[0] ^ 0x10]))


@pytest.mark.compiled
def test_the_first_format_opens_and_takes_writes(stored, device):
    with sluicedb.open(stored, device=device) as db:
        db.verify()
        assert answers(db) == expected()
        db.compact()
        assert answers(db) == expected()


def test_only_a_write_raises_the_format_version(stored):
    db, other = reopened(stored), reopened(stored)
    db.delete("no such id")
    assert answers(db) == expected() and reopened(stored).info().format == 1
    db.delete("020")
    assert [each.info().format for each in (db, other, reopened(stored))] == [2, 2, 2]


def test_the_first_format_takes_every_new_write(stored):
    history(model := Model())
    for target in (db := reopened(stored)), model:
        target.add_field("extra", sluicedb.Vector(1, "dot"))
        target.update(["001", "058"], metadata={"n": 7}, vectors={"extra": [[1], [2]]}, text="owl")
        target.rename_field("name", "title")
        target.drop_field("tags")
    for _ in "before compact", "after it":
        assert contents(reopened(stored)) == model.contents()
        assert hits(db.search(text=WORDS, k=100)) == model.by_text(WORDS)
        assert db.search({"extra": [1]}).ids == ["058", "001"]
        db.compact()


def test_the_first_formats_sketches_still_bound_its_scores(stored):
    """If this fails, the kernels read sketches differently: raise `sketches.VERSION`."""
    db = reopened(stored)
    (segment,) = db._latest().segments[0].vectors["vector"]
    snapshot, vectors = segment.load(db.device, "disk"), segment.gather(np.arange(segment.count))
    scores = sluicedb.reference.wide_scores(vectors, vectors, "cosine")
    assert len(audit.tiers(snapshot)) == 4
    for tier in audit.tiers(snapshot)[1:]:
        slack = audit.upper_bounds(snapshot, vectors, tier) - scores
        assert 0 <= slack.min() <= slack.max() < 0.5


def test_the_first_formats_postings_are_those_of_a_fresh_build(stored):
    """If this fails, raise `postings.VERSION`."""
    version = reopened(stored)._latest()
    (segment,) = (each.segment for each in version.segments)
    for name in postings.PREFIXES:
        fresh = postings.build(segment.columns[name], name, version.schema)
        np.testing.assert_equal(postings.read(segment.file, name, version.schema).arrays(), fresh.arrays())


@pytest.mark.parametrize("pattern", ["*.segment", "catalogue.sqlite"])
def test_a_flipped_byte_is_named_or_harmless(stored, rng, pattern):
    (path,), want, noticed = stored.glob(pattern), expected(), 0
    data = np.fromfile(path, np.uint8)
    used = rng.choice(np.flatnonzero(data), 250, replace=False)
    places = [*range(110), *used, *rng.integers(len(data), size=40), *range(len(data) - 20, len(data))]
    for at in places:
        flip(path, at)
        try:
            with sluicedb.open(stored, device="cpu", read_only=True) as db:
                assert answers(db) == want, f"byte {at}"
                db.verify()
            assert pattern != "*.segment", f"byte {at} went unnoticed"
        except FormatError as error:
            assert path.name in str(error)
            noticed += 1
        flip(path, at)
    assert noticed > 200


@pytest.mark.parametrize("pattern", ["*.segment", "catalogue.sqlite"])
@pytest.mark.parametrize("kept", [None, 0, 0.001, 0.5, 0.99])
def test_a_truncated_or_missing_file_is_named(stored, pattern, kept):
    path = min(stored.glob(pattern))
    path.unlink() if kept is None else os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(FormatError, match=path.name):
        answers(reopened(stored))
    assert kept is None or path.exists()


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: flip(path, 100),
        pytest.param(lambda path: os.truncate(path, 100), marks=not_on_windows("a mapped file cannot be cut")),
        pytest.param(Path.unlink, marks=not_on_windows("a mapped file cannot be deleted")),
        lambda path: path.rename(path.with_name("moved")),
    ],
)
def test_damage_to_an_open_segment_is_noticed(stored, harm):
    (path,) = stored.glob("*.segment")
    os.utime(path, (0, 0))  # so that the harm shows in its time, however coarse the clock
    db = reopened(stored)
    assert answers(db) == expected()
    harm(path)
    with pytest.raises(FormatError, match=path.name):
        db.search(np.ones(WIDTH))


@pytest.mark.parametrize(
    "iterate", [lambda db: db.batches(), lambda db: db.pair_batches(0.5), lambda db: db.pair_batches(0.5, ordered=True)]
)
def test_damage_before_an_iterators_first_batch_is_noticed(stored, iterate):
    (path,) = stored.glob("*.segment")
    os.utime(path, (0, 0))
    db = reopened(stored)
    assert answers(db) == expected()  # so every block has been checked already
    batches = iterate(db)
    flip(path, 100)
    with pytest.raises(FormatError, match=path.name):
        next(batches)


def test_compaction_does_not_launder_rot(stored):
    db, (path,) = reopened(stored), stored.glob("*.segment")
    assert answers(db) == expected()
    status = path.stat()
    flip(path, 100)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for call in db.verify, db.compact:
        with pytest.raises(FormatError, match=path.name):
            call()
    assert path.exists()


def test_rows_outside_a_damaged_block_can_still_be_read(db, folder, monkeypatch):
    monkeypatch.setattr(sections, "BLOCK_BYTES", 1000)
    db.add(range(100), np.ones((100, 16)))
    db.compact()
    flip(next(folder.glob("*.segment")), sections.ALIGNMENT + 1010)
    assert db.get([14, 32]).vectors.sum() == 32
    for name in 15, 31:  # each lies across an end of the block
        with pytest.raises(FormatError, match="vectors"):
            db.get(name)


@pytest.mark.parametrize("harm", [lambda path: flip(path, 200), lambda path: os.truncate(path, 200), Path.unlink])
def test_commits_lost_from_sqlites_log_are_noticed(db, folder, tmp_path, harm):
    db.add(1, [1])
    crashed = shutil.copytree(folder, tmp_path / "crashed")
    harm(crashed / "catalogue.sqlite-wal")
    with pytest.raises(FormatError, match=r"catalogue\.sqlite-wal.*delete .*writer\.lock"):
        reopened(crashed)
    (crashed / "writer.lock").unlink()
    assert len(reopened(crashed)) == 0


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PRAGMA user_version = 3", "format version 3, newer than"),
        ("DELETE FROM records WHERE number = (SELECT last FROM head)", "should hold commits"),
        ("UPDATE head SET last = last - 1", "head fails"),
    ],
)
def test_an_altered_catalogue_is_refused(stored, statement, words):
    with closing(sqlite3.connect(stored / "catalogue.sqlite", isolation_level=None)) as connection:
        connection.execute(statement)
    with pytest.raises(FormatError, match=words):
        reopened(stored)


@pytest.mark.parametrize("shift", [0, -1], ids=["its checksum", "its last commit"])
def test_a_write_notices_a_head_that_was_damaged_after_it_was_read(stored, shift):
    db, path = reopened(stored), stored / "catalogue.sqlite"
    flip(path, path.read_bytes().index(db._latest().head.checksum) + shift)
    with pytest.raises(FormatError, match="head fails"):
        db.delete(next(db.batches()).ids[0])


@not_on_windows("an open collection cannot be removed")
def test_a_replaced_folder_takes_no_writes_from_an_old_handle(db, folder):
    db.add(1, [1])
    shutil.rmtree(folder)
    new = reopened(folder)
    new.add(2, [2])
    with pytest.raises(FormatError, match="replaced"):
        db.add(3, [3])
    db.close()
    assert contents(reopened(folder)) == [(2, [2], {})]


def test_a_folder_that_cannot_be_written_can_be_read(stored, monkeypatch):
    names = set(stored.iterdir())
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions alone would not stop root
    with sluicedb.open(stored, device="cpu", read_only=True) as db:
        db.verify()
        assert answers(db) == expected()
    assert set(stored.iterdir()) == names
