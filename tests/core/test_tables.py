"""Results convert to Arrow, pandas and Polars, and show in a notebook."""

import pickle

import pytest

from sluicedb import Hits, Index

pytestmark = pytest.mark.oldest

ROWS = [[0, 0], [3, 4], [0, 1]]
TWO_QUERIES = {"query": [0, 0, 1, 1], "id": [0, 1, 1, 0], "score": [0, 25, 0, 25]}


@pytest.fixture
def index(device):
    return Index.build(ROWS, "l2", device=device)


@pytest.mark.compiled
def test_padding_is_left_out(index, torch):
    assert index.search(ROWS[:2], 3, exclude=[2]).to_arrow().to_pydict() == TWO_QUERIES
    assert index.search(torch.tensor(ROWS[:2]), 3, exclude=[2]).to_arrow().to_pydict() == TWO_QUERIES
    assert index.search(ROWS[1], 1).to_arrow().to_pydict() == {"query": [0], "id": [1], "score": [0]}
    assert index.search(ROWS, only=[]).to_arrow().num_rows == 0
    assert index.pairs(18).to_arrow().to_pydict() == {"left": [0, 1], "right": [2, 2], "score": [1, 18]}


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames(library):
    pytest.importorskip(library)
    frame = getattr(Index.build(ROWS, "l2", device="cpu").search(ROWS[:2], 3, exclude=[2]), f"to_{library}")()
    assert {name: list(frame[name]) for name in frame.columns} == TWO_QUERIES


def test_hits_are_still_a_pair():
    hits = pickle.loads(pickle.dumps(Hits([1.0], [7])))
    assert (type(hits), hits, repr(hits)) == (Hits, ([1.0], [7]), "Hits(scores=[1.0], ids=[7])")


def test_a_notebook_gets_tables():
    index = Index.build(ROWS * 20, "l2", device="cpu")
    assert "<td>60 of 60 ever added</td>" in index._repr_html_()
    page = index.search(ROWS, 30)._repr_html_()
    assert page.count("<tr>") == 21 and "90 rows" in page
