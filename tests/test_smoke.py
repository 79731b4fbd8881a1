"""A short test of searching and of collections, which `.ci/emulated` also runs as Arm and on Windows.

Compiling takes most of the time there, so both tests use one width, metric and dtype.
"""

import numpy as np

import sluicedb
from sluicedb import reference
from sluicedb.dense import audit

WIDTH, METRIC, DTYPE = 70, "cosine", np.float16


def rows_and_queries(rng):
    values = rng.standard_normal((3040, WIDTH), dtype=np.float32)
    return values[:3000].astype(DTYPE), values[3000:]


def test_every_tier_of_a_saved_index_agrees_with_the_reference(rng, tmp_path):
    vectors, queries = rows_and_queries(rng)
    sluicedb.Index.build(vectors, metric=METRIC, device="cpu").save(tmp_path / "index")
    index = sluicedb.Index.load(tmp_path / "index", device="cpu")
    for only in (None, np.arange(len(vectors)) % 3 > 0):
        scores, ids = reference.search(vectors, queries, 10, METRIC, only)
        for tier in audit.tiers(index):
            for batch in (1, 4, 40):
                with audit.forced(index, tier):
                    hits = index.search(queries[:batch], 10, only=only)
                assert np.array_equal(hits.ids, ids[:batch]), (tier, batch)
                assert hits.scores.tobytes() == scores[:batch].tobytes(), (tier, batch)


def test_a_collection_keeps_its_writes_and_a_reader_sees_them(rng, tmp_path):
    vectors, queries = rows_and_queries(rng)
    ids = np.arange(len(vectors))
    wanted = reference.search(vectors, queries, 10, METRIC, (ids % 4 > 0) & (ids >= 100))[1].tolist()

    def found(db):
        return db.search(queries, 10, where={"part": {"$gt": 0}}).ids

    with sluicedb.open(tmp_path / "db", metric=METRIC, device="cpu") as db:
        db.add(ids, vectors[::-1], {"part": ids % 4})
        with sluicedb.open(tmp_path / "db", read_only=True, device="cpu") as reader:
            assert found(reader) != wanted
            db.upsert(ids, vectors, {"part": ids % 4})
            db.delete(ids[:100])
            assert found(reader) == wanted
            db.compact()
            assert found(reader) == wanted
    with sluicedb.open(tmp_path / "db", device="cpu") as db:
        assert len(db) == len(vectors) - 100
        assert found(db) == wanted
