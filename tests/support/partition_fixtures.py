"""Clustered rows, and a fixture that makes small indexes probe their lists as large ones do."""

import numpy as np
import pytest

from sluicedb import Index
from sluicedb.backends import choose
from sluicedb.dense import partitioning
from sluicedb.partition import clusters, lists

WIDTH = 48


@pytest.fixture
def probing(device, monkeypatch):
    """Lists are short, and probing is taken to cost nothing beyond the rows that it reads."""
    monkeypatch.setattr(type(clusters.kernels_for(choose(device)[0])), "overhead_rows", 0)
    monkeypatch.setattr(clusters, "MIN_LIST_ROWS", 64)
    monkeypatch.setattr(lists, "FIRST_ROWS", 256)
    monkeypatch.setattr(lists, "FIRST_ROWS_PER_HIT", 4)
    for name in device, "cpu":
        monkeypatch.setattr(type(clusters.kernels_for(choose(name)[0])), "row_cost", 0.5)


@pytest.fixture
def few_rows_pay(probing, monkeypatch):
    """Whoever partitions only when that pays does so for 5,000 rows and 1,000 queries."""
    monkeypatch.setattr(partitioning, "PAYING_ROWS", 5000)
    monkeypatch.setattr(partitioning, "PAYING_QUERIES", 1000)
    monkeypatch.setattr(partitioning, "PAYING_QUERIES_PER_LIST", 0)
    monkeypatch.setattr(type(clusters.kernels_for(choose("cpu")[0])), "overhead_rows", 0)


def topics(rng, count, kind=0, width=WIDTH):
    """Rows that each mix two of 200 topics, so that their clusters overlap. Each `kind` has topics of its own."""
    centres = np.random.default_rng(kind).standard_normal((200, width)) * (np.arange(width) + 4.0) ** -0.5
    first, second = centres[rng.integers(200, size=(2, count))]
    rows = first + rng.random((count, 1)) * second + 0.12 * rng.standard_normal((count, width))
    return ((rows + 0.1) * rng.uniform(0.8, 1.25, (count, 1))).astype(np.float32)


def partitioned(rows, metric, device, lists=None, **options):
    index = Index.build(rows, metric, device=device, **options)
    index.partition(lists)
    return index


def recall_of(found, exact):
    """The share of the exact ids, [queries, k], that were found."""
    return float((np.asarray(exact)[:, :, None] == np.asarray(found)[:, None, :]).any(2).mean())
