"""Answers equal the reference's, bit for bit, whatever the data, the shape, k, the batch or the plan."""

import corpora
import numpy as np
import pytest
from helpers import (
    DTYPES,
    METRICS,
    WIDTH,
    assert_answers,
    assert_exact,
    assert_same,
    compiled,
    drifted,
    expected,
    gaussian,
    plans,
)

from sluicedb import Index

pytestmark = pytest.mark.kernels

# The interpreter takes each corpus under one metric only.
CORPORA_AND_METRICS = [
    (name, metric) if i % 3 == j else compiled(name, metric)
    for i, name in enumerate(corpora.CORPORA)
    for j, metric in enumerate(METRICS)
]


@pytest.mark.parametrize(("name", "metric"), CORPORA_AND_METRICS)
def test_hard_corpora(device, sized, rng, name, metric):
    rows, queries = corpora.make(name, rng, sized(6001, 1001), sized(5, 2))
    assert_exact(Index.build(rows, metric, device=device), rows, queries, 10)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("width", "dtype", "metric"),
    [
        (1, "float32", "l2"),
        (3, "float32", "dot"),
        compiled(WIDTH, "float16", "dot"),
        compiled(WIDTH, "bfloat16", "cosine"),
        (WIDTH, "bfloat16", "l2"),
        compiled(129, "float16", "l2"),
        compiled(129, "bfloat16", "dot"),
        (384, "float16", "cosine"),
        (1101, "float32", "cosine"),
    ],
)
def test_widths_and_storage_types(device, sized, rng, width, dtype, metric):
    rows, queries = corpora.make("gaussian", rng, sized(1031, 521), sized(3, 2), width, dtype)
    assert_exact(Index.build(rows, metric, device=device), rows, queries, 5)


def test_every_small_width_on_the_cpu(rng):
    for width in [*range(1, 68), 127, 128, 255, 256, 257, 513]:
        dtype = ["float32", "float16", "bfloat16"][width // 3 % 3]
        rows, queries = corpora.make("gaussian", rng, 131, 5, width, dtype)
        assert_exact(Index.build(rows, METRICS[width % 3], device="cpu"), rows, queries, 5)


@pytest.mark.parametrize("dtype", ["float16", compiled("bfloat16")])  # the interpreter misreads bfloat16's subnormals
def test_every_half_precision_value_is_read_correctly(device, sized, dtype):
    values = np.arange(2**16, dtype=np.uint16)[:: sized(1, 61)].view(DTYPES[dtype])
    values = values[np.abs(values.astype(np.float32)) < 1e17]
    rows = np.resize(values, (len(values) // WIDTH + 1, WIDTH))
    queries = np.eye(WIDTH, dtype=np.float32)[:: sized(1, 40)]
    index = Index.build(rows, "dot", device=device)
    assert_same(index.search(queries, len(rows)), expected(rows, queries, len(rows), "dot"))


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [1, 33, *map(compiled, [2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 1023, 4097])])
def test_row_counts_around_the_tile_sizes(device, rng, count):
    """Every score is negative, so a row of padding that scored zero would win."""
    rows, queries = gaussian(rng, count) + 3, gaussian(rng, 2) - 3
    rows[-1] *= 0.01
    assert_exact(Index.build(rows, "dot", device=device), rows, queries, 3)


@pytest.mark.sanitize
@pytest.mark.parametrize("batch", [1, 17, *map(compiled, [2, 7, 16, 64, 65, 257])])
def test_batch_sizes_around_the_tile_sizes(device, sized, rng, batch):
    rows, queries = corpora.make("clusters", rng, sized(701, 301), batch)
    assert_exact(Index.build(rows, device=device), rows, queries, 4)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_a_batch_larger_than_any_one_pass(device, rng, metric):
    rows, queries = corpora.make("clusters", rng, 1001, 37)
    assert_exact(Index.build(rows, metric, device=device), rows, rng.choice(queries, 4099), 3)


@pytest.mark.compiled
def test_more_queries_than_a_grid_axis_holds(device, rng):
    rows, queries = gaussian(rng, 40, 2), gaussian(rng, 37, 2)
    assert_exact(Index.build(rows, "l2", device=device), rows, rng.choice(queries, 66_000), 2)


def test_every_k_from_one_to_all_rows(device, sized, rng):
    rows, queries = corpora.make("small_integers", rng, sized(140, 40), 2)
    index = Index.build(rows, "dot", device=device)
    scores, ids = expected(rows, queries, len(rows), "dot")
    for k in sized(range(1, len(rows) + 2), [1, 33, 40]):
        assert_answers(index, queries, k, (scores[:, :k], ids[:, :k]))


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["gaussian", "duplicates"])
def test_large_k(device, rng, name):
    rows, queries = corpora.make(name, rng, 20_011, 3)
    index = Index.build(rows, device=device)
    scores, ids = expected(rows, queries, len(rows), "cosine")
    for k in [100, 256, 257, 1000, 1024, 1025, 4097, 20_010, 20_011]:
        assert_answers(index, queries, k, (scores[:, :k], ids[:, :k]))


@pytest.mark.parametrize("metric", [compiled("cosine"), compiled("dot"), "l2"])
def test_rows_that_drift_after_the_centre_is_set(device, sized, rng, metric):
    old = gaussian(rng, sized(6000, 701)) + 5
    batches = [gaussian(rng, sized(500, 20)) + shift for shift in (6, -40, 3000)]
    index, queries = drifted(old, np.concatenate(batches), metric, device), [part[7] + 0.5 for part in [old, *batches]]
    assert_exact(index, np.concatenate([old, *batches]), queries, 10)


@pytest.mark.compiled
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_a_search_large_enough_to_try_a_screen_first(device, rng, tied):
    rows, queries = gaussian(rng, 70_000, 2), rng.choice(gaussian(rng, 7, 2), 1100)
    if tied:
        rows[::8] = queries[0]
    index, want = Index.build(rows, "l2", device=device), expected(rows, queries, 3, "l2", np.arange(70_000) > 0)
    assert_same(index.search(queries, 3, exclude=[0]), want)


@pytest.mark.compiled
def test_answers_stay_the_same_as_the_planner_learns(device, rng):
    """Queries that prune well alternate with queries that tie a third of the rows, on enough rows to be screened."""
    rows, easy = corpora.make("clusters", rng, 60_000, 2)
    rows[::3] = rows[0]
    index = Index.build(rows, device=device)
    for queries in [easy, rows[:1], easy[:1]]:
        want = expected(rows, queries, 10, "cosine")
        for _ in range(12):
            assert_same(index.search(queries, 10), want)


def test_one_query_gives_one_dimensional_hits(device, rng):
    rows, queries = gaussian(rng, 30), gaussian(rng, 1)
    index = Index.build(rows, device=device)
    scores, ids = expected(rows, queries, 10, "cosine")
    for plan in plans(index):
        assert_same(index.search(queries[0], 10), (scores[0], ids[0]), plan)


def test_defaults_are_cosine_and_ten_hits(device, rng):
    rows, queries = gaussian(rng, 30), gaussian(rng, 2)
    hits = Index.build(rows, device=device).search(queries)
    assert_same((hits.scores, hits.ids), expected(rows, queries, 10, "cosine"))
    assert hits.counts.tolist() == [10, 10]


def test_a_batch_of_no_queries(device, rng):
    hits = Index.build(gaussian(rng, 30), device=device).search(np.empty((0, WIDTH)), 4)
    assert_same(hits, (np.empty((0, 4), np.float32), np.empty((0, 4), np.int64)))
    assert hits.counts.shape == (0,)


@pytest.mark.parametrize("byte", [0xFF, 0x7F])
@pytest.mark.parametrize("metric", ["cosine", compiled("l2")])
def test_nothing_depends_on_what_new_buffers_hold(device, rng, monkeypatch, metric, byte):
    """Bytes of 0xff are NaN as a float and -1 as an integer. Bytes of 0x7f are huge as either."""
    backend = Index(1, device=device)._version.backend
    allocate = backend.empty

    def poisoned(*arguments, **options):
        buffer = allocate(*arguments, **options)
        buffer.reshape(-1).view(backend.xp.uint8)[:] = byte
        return buffer

    monkeypatch.setattr(backend, "empty", poisoned)
    rows, queries = corpora.make("clusters", rng, 401, 2)
    index = Index.build(rows, metric, device=device)
    assert_exact(index, rows, queries, 10)
    index.remove([3])
    assert_same(index.search(queries, 401), expected(rows, queries, 400, metric, np.arange(401) != 3))
