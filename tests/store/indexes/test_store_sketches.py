"""A segment stores its PCA sketch, and one with sketches of the first version gains it when it is rewritten."""

import numpy as np
import pytest
from dense_answers import assert_bounded
from helpers import assert_exact, expected
from pca_fixtures import NARROW, WIDE, make, pca_tiers

import sluicedb
from sluicedb.core.bounds import Tier
from sluicedb.dense import audit, pca
from sluicedb.store.indexes import sketches

pytestmark = pytest.mark.usefixtures("few_rows_suffice")


@pytest.fixture
def stored(folder, monkeypatch):
    """stored(rows, metric) writes one segment, a few chunks at a time."""
    monkeypatch.setattr("sluicedb.store.storage.writer.ENTRY_BYTES", 0)
    monkeypatch.setattr(sketches, "CHUNK_COMPONENTS", 256 * WIDE)

    def write(rows, metric):
        with sluicedb.open(folder, metric=metric, device="cpu") as db:
            db.add(range(len(rows)), rows)

    return write


def mapped(db, low_memory=False):
    """The only segment, with the sketches in its file."""
    (part,) = db._latest().segments
    (block,) = part.vectors["vector"]
    return block.load(db.device, "disk", low_memory)


def assert_finds(db, rows, queries, live=None):
    scores, ids = expected(rows, queries, 10, db.metric, live)
    found = db.search(queries, 10)
    assert found.ids == ids.tolist()
    np.testing.assert_array_equal(found.scores, scores)


@pytest.mark.parametrize(
    ("width", "metric", "dtype"), [(NARROW, "l2", "float32"), (NARROW, "dot", "bfloat16"), (WIDE, "cosine", "float16")]
)
def test_a_stored_sketch_is_read_and_bounds_its_scores(stored, folder, rng, monkeypatch, width, metric, dtype):
    rows, queries = make("outlier_rows", rng, 1501, 9, width, dtype)
    stored(rows, metric)
    monkeypatch.setattr(pca, "learn", None)
    db = sluicedb.open(folder, device="cpu")
    snapshot = mapped(db)
    assert pca_tiers(snapshot) and (Tier.INT8 in audit.tiers(snapshot)) == (width == WIDE)
    assert_bounded(snapshot, rows, queries)
    assert_exact(snapshot, rows, queries, 10)
    assert_finds(db, rows, queries)


@pytest.mark.parametrize("width", [NARROW, WIDE])
def test_with_little_memory_only_the_tightest_tier_is_read(stored, folder, rng, width):
    rows, queries = make("outlier_rows", rng, 1001, 3, width)
    stored(rows, "l2")
    db = sluicedb.open(folder, device="cpu")
    every, snapshot = mapped(db), mapped(db, low_memory=True)
    assert audit.tiers(snapshot)[2:] == (Tier.INT8 if width == WIDE else pca_tiers(every)[-1],)
    assert_exact(snapshot, rows, queries, 10)


@pytest.mark.compiled
@pytest.mark.parametrize("vectors_on", ["auto", "host", "disk"])
def test_a_collection_is_exact_wherever_its_vectors_are(stored, folder, device, rng, vectors_on):
    rows, queries = make("outlier_rows", rng, 1501, 9)
    stored(rows, "l2")
    db, live = sluicedb.open(folder, device=device, vectors_on=vectors_on), np.arange(len(rows)) % 7 != 0
    db.delete(np.flatnonzero(~live))
    assert_finds(db, rows, queries, live)


def test_sketches_of_the_first_version_open_as_they_are_until_they_are_compacted(stored, folder, rng, monkeypatch):
    rows, queries = make("outlier_rows", rng, 1501, 3)
    with monkeypatch.context() as patch:
        patch.setattr(sketches, "VERSION", 1)
        patch.setattr(pca, "learn", lambda *_: None)
        stored(rows, "l2")
    files = {path: path.read_bytes() for path in folder.glob("*.segment")}
    db = sluicedb.open(folder, device="cpu")
    assert audit.tiers(mapped(db))[2:] == (Tier.INT8, Tier.INT4)
    assert_finds(db, rows, queries)
    assert files == {path: path.read_bytes() for path in folder.glob("*.segment")} != {}

    db.compact()
    monkeypatch.setattr(pca, "learn", None)
    db, rewritten = sluicedb.open(folder, device="cpu"), list(folder.glob("*.segment"))
    assert pca_tiers(mapped(db))
    assert_finds(db, rows, queries)
    db.compact()
    assert list(folder.glob("*.segment")) == rewritten


@pytest.mark.parametrize("section", ["matrix", "limits", "codes", "outliers"])
def test_a_damaged_sketch_gives_no_answer(stored, folder, rng, section):
    rows, queries = make("outlier_rows", rng, 501, 1)
    stored(rows, "l2")
    with sluicedb.open(folder, device="cpu") as db:
        contents = bytes(db._latest().segments[0].segment.file.read(f"sketch/pca/{section}"))
    (path,) = folder.glob("*.segment")
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(contents)] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(sluicedb.FormatError, match="damaged"):
        sluicedb.open(folder, device="cpu").search(queries)
