"""Queries with different filters share a scan, and each gets what it would get alone."""

import numpy as np
import pytest
from helpers import gaussian

import sluicedb
from sluicedb.dense import query_filters

pytestmark = pytest.mark.kernels


@pytest.fixture
def scans(monkeypatch):
    """A list that gets the number of queries in each search under several masks."""
    log, nearest = [], query_filters.nearest

    def logged(version, allowed, eligible, queries, shape, each=None, rejected=0):
        log.extend([len(queries)] if each else [])
        return nearest(version, allowed, eligible, queries, shape, each, rejected)

    monkeypatch.setattr(query_filters, "nearest", logged)
    return log


def test_each_query_gets_its_own_hits(folder, device, sized, rng, scans):
    """There is a segment with updated vectors and deleted rows, and a log. Rows repeat, so that scores tie."""
    count, batch = sized(3000, 200), sized(150, 10)
    rows, numbers = np.tile(gaussian(rng, count // 2), (2, 1)), rng.integers(0, 100, count)
    with sluicedb.open(folder, metric="l2", device=device) as db:
        db.upsert(np.arange(count), rows, {"n": numbers, "late": np.zeros(count, bool)})
        db.compact()
        db.update([3, 8], vectors=rows[:2])
        db.delete([0, 5])
        db.upsert(np.arange(count, count + 30), rows[:30], {"n": numbers[:30], "late": np.ones(30, bool)})
        where = [None, {"late": True}, {"n": 1000}, {"n": 7}, {"late": False}]
        where += [{"n": {"$gte": at % 70, "$lt": at % 70 + 10 + at % 2 * 40}} for at in range(batch - 5)]
        for options in [{}, {"offset": 3, "exclude": [1, 2]}][: sized(2, 1)]:
            scans.clear()
            found = db.search(rows[:batch], 6, where=where, **options)
            assert max(scans) >= 0.7 * batch
            alone = [db.search(query, 6, where=its, **options) for query, its in zip(rows, where, strict=False)]
            assert (found.ids, found.scores) == ([one.ids for one in alone], [one.scores for one in alone])


def test_a_bad_query_is_named_by_its_place_in_the_batch(db, rng):
    db.upsert(np.arange(50), rows := gaussian(rng, 50), {"n": np.arange(50)})
    rows[3] = np.inf
    with pytest.raises(sluicedb.InputError, match=r"\[3\] holds infinity"):
        db.search(rows[:4], where=[{"n": -1}, {"n": {"$gt": 5}}, {"n": {"$gt": 9}}, {"n": {"$gt": 20}}])
