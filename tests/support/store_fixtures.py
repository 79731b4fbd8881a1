"""Fixtures for the collection's tests."""

import pytest
from store_model import shrink

import sluicedb


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "db"


@pytest.fixture
def db(folder):
    with sluicedb.open(folder, metric="l2", device="cpu") as collection:
        yield collection


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch)
