"""Bad input is refused whole, with an error that names the first bad row."""

import numpy as np
import pytest
from helpers import WIDTH, Model, assert_exact, gaussian, plans

from sluicedb import Index

# The metric, the storage type, and a value that is refused when it fills a row.
BAD_VALUES = [
    ("cosine", "float32", np.nan),
    ("dot", "float32", np.inf),
    ("l2", "float32", -np.inf),
    ("cosine", "float32", 0.0),
    ("cosine", "float32", -0.0),
    ("cosine", "float32", 1e-60),  # zero once it is float32
    ("cosine", "float32", 1e39),
    ("dot", "float32", 1.3e17),  # no component is above 1e18, but the norm is
    ("l2", "float32", -1.3e17),
]
BAD_ONLY_WHEN_STORED = [
    ("dot", "float16", 65_536.0),
    ("dot", "float16", -70_000.0),
    ("cosine", "bfloat16", 1e-44),  # zero once it is bfloat16
    ("cosine", "bfloat16", 3.4e38),  # float32 holds this, but it rounds to bfloat16's infinity
]


def spoiled(rng, value):
    vectors = gaussian(rng, 20).astype(np.float64)
    vectors[[13, 17]] = value
    return vectors


@pytest.fixture
def guarded(device, rng):
    """An index that must be unchanged when the test ends: 30 rows, of which row 11 is removed."""
    rows = gaussian(rng, 30)
    index = Index.build(rows, device=device)
    index.remove([11])
    yield index
    Model(rows, "cosine").remove([11]).assert_describes(index, rows[:1])


@pytest.mark.parametrize(("metric", "dtype", "value"), BAD_VALUES + BAD_ONLY_WHEN_STORED)
def test_bad_vectors(device, rng, metric, dtype, value):
    rows, bad = gaussian(rng, 20, dtype=dtype), spoiled(rng, value)
    index = Index.build(rows, metric, device=device)
    for write in (index.add, lambda v: index.update(range(20), v), lambda v: Index.build(v, metric, dtype, device)):
        with pytest.raises(ValueError, match=r"vectors\[13\]"):
            write(bad)
    Model(rows, metric).assert_describes(index, gaussian(rng, 1))


@pytest.mark.parametrize(("metric", "dtype", "value"), BAD_VALUES)
def test_bad_queries(device, rng, metric, dtype, value):
    rows = gaussian(rng, 5)
    index = Index.build(rows, metric, dtype, device)
    with pytest.raises(ValueError, match=r"queries\[13\]"):
        index.search(spoiled(rng, value))
    Model(rows, metric).assert_describes(index, rows[:1])


@pytest.mark.sanitize
@pytest.mark.compiled
@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_bad_tensors_under_every_plan(device, rng, torch, value):
    """A tensor on the GPU is checked there, perhaps while the search is already running."""
    rows = gaussian(rng, 2001)
    index = Index.build(rows, device=device)
    bad = torch.tensor(spoiled(rng, value), dtype=torch.float32, device=device)
    with pytest.raises(ValueError, match=r"vectors\[13\]"):
        index.add(bad)
    for _ in plans(index):
        with pytest.raises(ValueError, match=r"queries\[13\]"):
            index.search(bad)
    assert_exact(index, rows, rows[:20], 10)


@pytest.mark.parametrize("column", [0, 31, 32, WIDTH - 1])
def test_one_bad_component_is_enough(guarded, rng, column):
    vectors = gaussian(rng, 3)
    vectors[2, column] = np.nan
    with pytest.raises(ValueError, match=r"vectors\[2\]"):
        guarded.add(vectors)
    with pytest.raises(ValueError, match=r"queries\[2\]"):
        guarded.search(vectors)


@pytest.mark.parametrize(("first", "second"), [(0, np.nan), (np.nan, 0), (np.inf, np.nan)])
def test_the_first_bad_row_is_named_whatever_its_fault(guarded, rng, first, second):
    vectors = spoiled(rng, second)
    vectors[13] = first
    with pytest.raises(ValueError, match=r"vectors\[13\]"):
        guarded.add(vectors)


@pytest.mark.compiled
def test_a_bad_row_at_the_end_of_a_long_write(guarded, rng):
    vectors = np.tile(gaussian(rng, 1000), (300, 1))
    vectors[-2, 5] = np.nan
    with pytest.raises(ValueError, match=r"vectors\[299998\]"):
        guarded.add(vectors)


@pytest.mark.compiled
def test_a_bad_query_at_the_end_of_a_long_batch(guarded, rng):
    queries = gaussian(rng, 5000)
    queries[-2] = 0
    with pytest.raises(ValueError, match=r"queries\[4998\]"):
        guarded.search(queries)


def test_a_refused_first_write_leaves_no_trace(device, rng):
    """In particular no centre of NaNs."""
    index, rows = Index(WIDTH, device=device), gaussian(rng, 40)
    with pytest.raises(ValueError, match=r"vectors\[13\]"):
        index.add(spoiled(rng, np.nan))
    assert index.add(rows) == range(40)
    assert_exact(index, rows, rows[:1], 3)


def test_a_query_is_checked_even_if_no_row_is_eligible(guarded, device):
    with pytest.raises(ValueError, match=r"queries\[0\]"):
        Index(WIDTH, device=device).search(np.full((1, WIDTH), np.nan))
    with pytest.raises(ValueError, match=r"queries\[0\]"):
        guarded.search(np.full((1, WIDTH), np.nan), only=[])


def test_wrong_shapes(guarded):
    for call in (guarded.add, guarded.search, lambda vectors: guarded.update([0, 1], vectors)):
        for shape in [(2, WIDTH - 1), (2, WIDTH + 1), (WIDTH, 2), (2 * WIDTH,), (2, 0)]:
            with pytest.raises(ValueError, match=str(WIDTH)):
                call(np.ones(shape))
        for wrong in [np.ones((2, 1, WIDTH)), 1.0, [[1.0] * WIDTH, [1.0]]]:
            with pytest.raises((TypeError, ValueError)):
                call(wrong)


def test_things_that_are_not_real_numbers(guarded):
    ones = np.ones((1, WIDTH))
    for wrong in [ones * 1j, ones.astype(str), ones.astype("datetime64[s]"), [[None] * WIDTH], None, "text", {}]:
        for call in (guarded.add, guarded.search):
            with pytest.raises((TypeError, ValueError)):
                call(wrong)


def test_bad_k(guarded):
    query = np.ones(WIDTH)
    for k in (0, -1):
        with pytest.raises(ValueError, match=r"\bk\b"):
            guarded.search(query, k)
    for k in (2.5, "3", None):
        with pytest.raises(TypeError):
            guarded.search(query, k)
    assert len(guarded.search(query, np.uint8(3)).ids) == 3


@pytest.mark.parametrize(
    ("row", "error"), [(30, IndexError), (-1, IndexError), (2**32 + 2, IndexError), (11, KeyError)]
)
def test_rows_that_are_not_there(guarded, rng, row, error):
    with pytest.raises(error, match=str(row)):
        guarded.remove([0, row, 1])
    with pytest.raises(error, match=str(row)):
        guarded.update([0, row, 1], gaussian(rng, 3))


def test_updates_that_do_not_pair_rows_with_vectors(guarded, rng):
    with pytest.raises(ValueError, match="27"):
        guarded.update([27, 3, 27], gaussian(rng, 3))
    for count in (1, 3):
        with pytest.raises(ValueError, match="2"):
            guarded.update([4, 5], gaussian(rng, count))


def test_row_numbers_must_be_integers(guarded, rng):
    for rows in ([1.5], ["1"], [None]):
        with pytest.raises((TypeError, ValueError)):
            guarded.remove(rows)
        with pytest.raises((TypeError, ValueError)):
            guarded.update(rows, gaussian(rng, 1))


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"dim": 0}, "dim.*1"),
        ({"dim": -3}, "dim.*1"),
        ({"dim": 65_537}, "65,?536"),
        ({"metric": "manhattan"}, "manhattan.*cosine|cosine.*manhattan"),
        ({"dtype": "int16"}, "float16.*int16"),
        ({"dtype": "float64"}, "float64"),
        ({"device": "abacus"}, "abacus.*cpu|cpu.*abacus"),
    ],
)
def test_bad_options_say_what_would_work(options, mention):
    with pytest.raises(ValueError, match=mention):
        Index(**{"dim": 4, "device": "cpu", **options})


def test_what_cannot_be_built(device, rng):
    for vectors in ([], iter([]), np.ones((3, 0)), np.ones((1, 65_537)), [gaussian(rng, 2), gaussian(rng, 2, 3)]):
        with pytest.raises(ValueError):
            Index.build(vectors, device=device)
    with pytest.raises(TypeError):
        Index(2.5, device=device)


def test_too_many_rows_are_refused_before_any_is_read(guarded):
    """With the 30 rows already there this is one too many, and copying it would take 560 GiB."""
    with pytest.raises(ValueError, match=r"2,?147,?483,?647|2\S+31"):
        guarded.add(np.broadcast_to(np.float32(1), (2**31 - 30, WIDTH)))
