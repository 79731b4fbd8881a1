"""Small collections and their rows, for the tests that kill, fork or interrupt a writer."""

import numpy as np
import pytest
from store_model import Model, contents, shrink

import sluicedb


def connect(folder, **options):
    return sluicedb.open(folder, metric="l2", device="cpu", **options)


def rows(ids, stamp):
    """Ids, vectors and metadata, all of which carry a number that tells one write from another."""
    return list(ids), np.float32([[name, stamp] for name in ids]), [{"stamp": stamp}] * len(ids)


def full_rows(ids, stamp):
    """As `rows`, with text and sparse vectors too."""
    return *rows(ids, stamp), [f"row s{stamp}"] * len(ids), [{stamp: 1.0}] * len(ids)


def indexed(target):
    """Give a collection an approximate index. A model needs none."""
    if not isinstance(target, Model):
        target.create_index()


def assert_searchable(db):
    """The postings and the lists are of the same rows as the columns."""
    if db.info().text:
        assert db.search(text="row", k=1000).ids == [name for name, _, row in contents(db) if "$text" in row]
    if db.info().index:
        assert db.search([0, 0], 1000, approximate=True).ids == db.search([0, 0], 1000).ids


def files(folder):
    """The names of the data files that are on disk."""
    return {path.name for pattern in ("*.segment", "*.index", "*.draft") for path in folder.glob(pattern)}


def listed(db):
    """The names of the data files that the catalogue lists."""
    return {stored.name for stored in db._latest().files}


@pytest.fixture(scope="session")
def warm_kernels(tmp_path_factory):
    """Compile the kernels once, not in every child."""
    with connect(tmp_path_factory.mktemp("warm")) as db, pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        db.add(*full_rows(range(300), 0))
        db.upsert(*full_rows([0], 1))
        assert_searchable(db)
        db.upsert(*full_rows([1], 1))
        assert_searchable(db)
        indexed(db)
        db.delete(5)
        assert_searchable(db)
