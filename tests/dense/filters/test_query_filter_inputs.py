"""The forms that a filter for each query may take, and those that are refused."""

import asyncio

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_same, gaussian

from sluicedb import Index, InputError, InputTypeError, RowIndexError, SameLabel
from sluicedb.dense import shared_search

LISTS, LABELS = [[4, 2, 9], [], [1]], np.arange(20) % 4


@pytest.fixture
def rows(rng):
    return gaussian(rng, 20)


@pytest.fixture
def index(rows):
    return Index.build(rows, device="cpu")


@pytest.mark.parametrize(
    "form",
    [
        pa.array,
        pd.Series,
        lambda lists: tuple(map(set, lists)),
        lambda lists: np.array([np.uint8(rows) for rows in lists], object),
        lambda lists: np.asfortranarray([[*rows, -1, -1, -1][:3] for rows in lists], np.int8),
    ],
)
def test_any_sequence_of_lists(index, rows, form):
    hits = index.search(rows[:3], 5, only=form(LISTS))
    assert [sorted(ids[ids >= 0]) for ids in hits.ids] == [sorted(rows) for rows in LISTS]
    assert_same(index.search(rows[:3], 20, exclude=form(LISTS)), index.search(rows[:3], 20, exclude=LISTS))


def test_one_query_gets_no_padding(index, rows):
    assert_same(index.search(rows[1], 9, only=SameLabel(LABELS, 1)), index.search(rows[1], 9, only=LABELS == 1))
    assert_same(index.search(rows[1], 20, exclude=[[1, -1]]), index.search(rows[1], 20, exclude=[1]))
    assert index.search(rows[1], only=SameLabel(LABELS, 7)).ids.shape == (0,)


def test_no_queries_and_no_listed_rows(index, rows):
    assert index.search(rows[:0], 3, exclude=SameLabel(LABELS, [])).ids.shape == (0, 3)
    assert_same(index.search(rows[:2], exclude=np.empty((2, 0), int)), index.search(rows[:2]))
    assert index.search(rows[:2], only=[[], []]).counts.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["exclude", "only"])
@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([[1], [2], [3]], InputError, "each of 2 queries, not 3"),
        ([[1], [2, 20]], RowIndexError, r"\[1\]\[1\] is 20"),
        (np.array([[1, 2], [-2, 3]]), RowIndexError, r"\[1\]\[0\] is -2"),
        (np.ones((2, 20), bool), InputTypeError, "integer row numbers"),
        ([[0.5], [1]], InputTypeError, "integer row numbers"),
        (np.zeros((2, 2, 2), int), InputError, "one-dimensional"),
        (SameLabel(LABELS), InputError, "label of each query"),
        (SameLabel(LABELS[1:], [0, 1]), InputError, "each of 20 rows, not 19"),
        (SameLabel(LABELS, [0]), InputError, "each of 2 queries, not 1"),
        (SameLabel(LABELS / 2, [0, 1]), InputTypeError, "must hold integers"),
    ],
)
def test_bad_filters(index, rows, name, value, error, message):
    with pytest.raises(error, match=message):
        index.search(rows[:2], **{name: value})


@pytest.mark.parametrize("name", ["exclude", "only"])
def test_a_bad_query_is_named(index, rows, name):
    rows[1] = np.nan
    with pytest.raises(InputError, match=r"queries\[1\] holds NaN"):
        index.search(rows[:3], **{name: LISTS})


def test_calls_that_take_no_such_filter_refuse_it(index, rows):
    with pytest.raises(InputTypeError, match="must be a SameLabel"):
        index.knn_graph(2, exclude=[[1]] * len(index))
    with pytest.raises(InputTypeError, match="SameLabel"):
        index.search_range(rows[:2], 0.5, exclude=SameLabel(LABELS, [0, 1]))


def test_callers_that_pass_the_same_lists_each_get_their_own_hits(index, rows, monkeypatch):
    monkeypatch.setattr(shared_search, "MIN_COMPONENTS", 0)

    async def together():
        return await asyncio.gather(*(index.asearch(rows[at : at + 3], 2, only=LISTS) for at in range(6)))

    for at, hits in enumerate(asyncio.run(together())):
        assert_same(hits, index.search(rows[at : at + 3], 2, only=LISTS))
