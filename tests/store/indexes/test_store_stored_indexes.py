"""Indexes that earlier releases stored keep working. `write` made FORMAT_2, and must never be called again."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pca_fixtures
import pytest
from partition_fixtures import recall_of
from store_model import contents

import sluicedb
from sluicedb.backends import choose
from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.bounds import PCA_TIERS
from sluicedb.dense import audit, partitioning, pca
from sluicedb.dense.sketches import with_basis
from sluicedb.dense.snapshot import Snapshot, version_of
from sluicedb.partition import clusters, lists
from sluicedb.store.indexes import partitions

pytestmark = pytest.mark.oldest

FORMAT_1, FORMAT_2 = (Path(__file__).parents[1] / name for name in ("format-1", "format-2-indexed"))
ROWS, WIDTH = 250, 96


def shrink(patch):
    """Make a few dozen rows enough to partition, and to probe."""
    for module in partitions, partitioning:
        patch.setattr(module, "MIN_ROWS", 30)
    patch.setattr(partitions, "MIN_LIST_ROWS", 8)
    patch.setattr(type(clusters.kernels_for(choose("cpu")[0])), "overhead_rows", 0)
    patch.setattr(type(clusters.kernels_for(choose("cpu")[0])), "row_cost", 0)
    for name, value in {"FIRST_ROWS": 8, "FIRST_LISTS": 1, "FIRST_ROWS_PER_HIT": 1}.items():
        patch.setattr(lists, name, value)


def write():
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal((ROWS, WIDTH)) * (np.arange(WIDTH) + 3.0) ** -1.2) @ pca_fixtures.directions(WIDTH)
    rows[::53] *= 3
    with pytest.MonkeyPatch.context() as patch, sluicedb.open(FORMAT_2, WIDTH, "l2", "float16", device="cpu") as db:
        shrink(patch)
        for name, value in {"MIN_ROWS_PER_DIM": 0, "MIN_TRAINING_ROWS_PER_DIM": 1, "CALIBRATION_ROWS": 128}.items():
            patch.setattr(pca, name, value)
        db.add(range(ROWS), rows)
        db.create_index(0.9, lists=16)


def test_the_second_formats_partition_and_pca_sketch_are_read_as_they_were_written(folder, monkeypatch):
    """If the bounds fail, the kernels read sketches differently: raise `sketches.VERSION`."""
    shrink(monkeypatch)
    db = sluicedb.open(shutil.copytree(FORMAT_2, folder), device="cpu", read_only=True)
    db.verify()
    assert db.info().index == {"recall": 0.9, "lists": 16, "rows": ROWS}
    (block,) = db._latest().segments[0].vectors["vector"]
    snapshot, rows = block.load(db.device, "disk"), block.vectors()
    tiers = [tier for tier in audit.tiers(snapshot) if tier in PCA_TIERS]
    assert tiers
    similarities = -sluicedb.reference.wide_scores(rows, rows, "l2")
    version = version_of(snapshot)
    table = with_basis(version.backend, version.table, version.table.pca.basis, ROWS)
    sketched_now = Snapshot(replace(version, table=table), snapshot.device)
    for tier in tiers:
        slack, slack_now = (audit.upper_bounds(each, rows, tier) - similarities for each in (snapshot, sketched_now))
        assert slack.min() >= 0 and np.median(slack) == pytest.approx(np.median(slack_now), rel=1e-3)
        query_step = 127 / isa.MAX_QUERY_LEVEL  # AVX2 gives a query 7 bits, and others 8
        assert np.median(slack) / query_step < -0.2 * np.median(similarities)
    found = db.search(rows, 5, recall=0.5).ids
    assert 0.5 <= recall_of(found, db.search(rows, 5).ids) < 1
    assert found == sluicedb.open(folder, device="cpu", vectors_on="device").search(rows, 5, recall=0.5).ids


@pytest.mark.parametrize("step", ["create_index", "compact"])
def test_the_first_formats_index_is_exact_until_it_is_replaced(folder, monkeypatch, step):
    shrink(monkeypatch)
    old = {path.name for path in shutil.copytree(FORMAT_1, folder).glob("*.index")}
    reader = sluicedb.open(folder, device="cpu", read_only=True)
    before, queries = contents(reader), reader.get(reader.select().ids).vectors
    assert reader.info().index["rows"] == 0
    exact = reader.search(queries, 5).ids
    assert reader.search(queries, 5, approximate=True).ids == reader.search(queries, 5, recall=0.1).ids == exact
    assert {path.name for path in folder.glob("*.index")} == old and reader.info().format == 1
    getattr(sluicedb.open(folder, device="cpu"), step)()
    reader.verify()
    assert contents(reader) == before and reader.info().index["rows"] >= 50
    assert len(new := {path.name for path in folder.glob("*.index")}) == 1 and not new & old
    assert recall_of(reader.search(queries, 5, approximate=True).ids, exact) >= 0.9
