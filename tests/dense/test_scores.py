"""`scores` is within float32 rounding of the reference, whatever the data, and marks the rows that are left out."""

import ctypes
import mmap

import corpora
import numpy as np
import pytest
from dense_fixtures import HISTORIES, churned, place
from helpers import DTYPES, METRICS, WIDTH, Model, compiled, gaussian, in_forked_child, mask_of, on_host

from sluicedb import Index, faiss, reference

pytestmark = pytest.mark.kernels

STEP = 2.0**-23  # what one float32 operation may lose; matrix units truncate where others round


def allowance(rows, queries, metric, exact):
    """The most that each score may be out by.

    No partial sum of a product exceeds |q||x|, so `dim` additions lose at most `dim` steps of that. Sixteen more cover
    splitting operands into narrower pieces, and the norms and scale factors. Under l2 twice the product is taken from
    |q|^2 + |x|^2, which is at least 2|q||x|, and a distance below a sixteenth of that sum must be worked out afresh.
    Each operation may also lose the smallest subnormal.
    """
    steps = rows.shape[1] + 16
    q, x = (np.linalg.norm(array.astype(np.float64), axis=1) for array in (queries, rows))
    size = {"cosine": 1, "dot": np.outer(q, x), "l2": np.minimum(np.add.outer(q**2, x**2), 17 * exact)}[metric]
    return steps * (STEP * size + 2.0**-149)


def assert_scores(scores, rows, queries, metric, eligible=True):
    scores, exact = on_host(scores), reference.wide_scores(rows, queries, metric)
    assert (scores.dtype, scores.shape) == (np.float32, exact.shape)
    eligible = np.broadcast_to(eligible, len(rows))
    np.testing.assert_array_equal(scores[:, ~eligible], np.inf if metric == "l2" else -np.inf)
    excess = np.abs(scores - exact) / allowance(rows, queries, metric, exact)
    assert excess[:, eligible].max(initial=0) <= 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", corpora.CORPORA)
def test_hard_corpora(device, sized, rng, name, metric):
    rows, queries = corpora.make(name, rng, sized(2001, 101), sized(5, 2))
    assert_scores(Index.build(rows, metric, device=device).scores(queries), rows, queries, metric)


@pytest.mark.quick
@pytest.mark.sanitize
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_metrics_and_storage_types(device, rng, dtype, metric):
    """The last query is a row, which under l2 takes the exact path."""
    rows, queries = corpora.make("gaussian", rng, 301, 3, dtype=dtype)
    eligible = np.arange(len(rows)) % 7 != 3
    scores = Index.build(rows, metric, device=device).scores(queries, exclude=~eligible)
    assert_scores(scores, rows, queries, metric, eligible)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float16") for name in ("offset", "distant_queries", "outlier_dimensions", "orthogonal")),
        *((name, "bfloat16") for name in ("mixed_norms", "largest_norms", "subnormal_products", "subnormal_rows")),
    ],
)
def test_hard_corpora_in_16_bits(device, rng, name, dtype, metric):
    rows, queries = corpora.make(name, rng, 1001, 5, dtype=dtype)
    assert_scores(Index.build(rows, metric, device=device).scores(queries), rows, queries, metric)


@pytest.mark.parametrize(
    ("width", "dtype", "metric"),
    [(1, "float32", "l2"), (3, "float32", "dot"), (384, "float16", "cosine"), (1101, "float32", "cosine")],
)
def test_widths(device, sized, rng, width, dtype, metric):
    rows, queries = corpora.make("gaussian", rng, sized(1031, 67), sized(13, 2), width, dtype)
    assert_scores(Index.build(rows, metric, device=device).scores(queries), rows, queries, metric)


@pytest.mark.parametrize("batch", [1, 17, *map(compiled, [2, 4, 5, 16, 32, 33, 64, 65, 1030])])
def test_batches_around_the_tile_sizes(device, rng, batch):
    rows, queries = corpora.make("gaussian", rng, 131, batch)
    assert_scores(Index.build(rows, "l2", device=device).scores(queries), rows, queries, "l2")


@pytest.mark.parametrize("count", [1, *map(compiled, [2, 3, 5, 127, 128, 129, 256, 257, 1025, 70_001])])
def test_row_counts_around_the_tile_sizes(device, rng, count):
    rows, queries = corpora.make("gaussian", rng, count, 2)
    assert_scores(Index.build(rows, "l2", device=device).scores(queries), rows, queries, "l2")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_queries_are_not_narrowed_to_the_storage_type(device, rng, dtype, scale):
    """Each score is one product, so all that it may lose is what splitting the query does."""
    queries = (scale * rng.uniform(1, 2, (2, WIDTH))).astype(np.float32)
    scores = Index.build(np.eye(WIDTH), "dot", dtype, device).scores(queries)
    np.testing.assert_allclose(scores, queries, rtol=8 * STEP, atol=0)


def test_rows_are_not_rounded_to_tf32(device):
    rows = np.zeros((3, WIDTH), np.float32)
    rows[:, 0] = [1, 1 + 2**-13, 1 + 2**-12]
    scores = Index.build(rows, "dot", device=device).scores(np.tile(np.eye(WIDTH)[0], (16, 1)))
    np.testing.assert_array_equal(scores, np.tile(rows[:, 0], (16, 1)))


@pytest.mark.parametrize("batch", [1, compiled(2000)])
def test_l2_does_not_cancel_on_a_large_offset(device, batch):
    index = Index.build([[50003, 50004], [50001, 50001], [50000, 50000]], "l2", device=device)
    assert index.scores([[50000, 50000]] * batch).tolist() == [[25, 2, 0]] * batch


@pytest.mark.parametrize(
    ("metric", "dtype", "rows", "query"),
    [
        ("l2", "float16", [[60000, 0], [65504, 0], [-5, 1]], [71000, 0]),
        ("cosine", "float32", [[3e25, 4e25], [1e-30, 0], [3e38, 3e38], [1e-45, 1e-45]], [1, 0]),
        ("cosine", "float32", [[3, 4], [3e25, 4e25]], [3e38, 3e38]),
        ("cosine", "float32", [[3, 4], [3e-25, 4e-25]], [1e-45, 0]),
        ("l2", "float32", [[9e17, 0], [-9e17, 0], [0, 0]], [9e17, 0]),
        *((metric, "float32", [[0, 0], [3, 4], [1e-30, 0]], [0, 0]) for metric in ("dot", "l2")),
    ],
)
def test_values_at_the_ends_of_the_range(device, metric, dtype, rows, query):
    rows, queries = np.array(rows, DTYPES[dtype]), np.float32([query])
    assert_scores(Index.build(rows, metric, device=device).scores(queries), rows, queries, metric)


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_columns_are_row_numbers_after_writes(device, rng, metric, history):
    index, model = churned(rng, gaussian(rng, 300), metric, device, history)
    queries, left_out = model.vectors[model.live][::50], rng.permutation(300)[:90]
    assert_scores(index.scores(queries), model.vectors, queries, metric, model.live)
    seen, mask = index.row_set(), mask_of(left_out, 300)
    seen.add(left_out)
    for exclude in (left_out, mask, seen):
        assert_scores(index.scores(queries, exclude), model.vectors, queries, metric, model.live & ~mask)


def test_a_snapshot_keeps_its_scores(device, rng):
    rows, queries = gaussian(rng, 60), gaussian(rng, 2)
    index = Index.build(rows[:50], device=device)
    before = index.snapshot()
    index.update([3], rows[50])
    index.add(rows[50:])
    assert_scores(before.scores(queries), rows[:50], queries, "cosine")
    assert_scores(index.scores(queries), Model(rows, "cosine").update([3], rows[50]).vectors, queries, "cosine")


def test_one_query_no_queries_and_no_rows(device, rng):
    rows = gaussian(rng, 3)
    index, empty = Index.build(rows, device=device), Index(WIDTH, device=device)
    np.testing.assert_array_equal(index.scores(rows[0]), index.scores(rows[:1])[0], strict=True)
    assert index.scores(rows[:0]).shape == (0, 3)
    assert (empty.scores(rows).shape, empty.scores(rows[0]).shape) == ((3, 0), (0,))
    assert_scores(index.scores(rows, exclude=range(3)), rows, rows, "cosine", False)
    index.remove(range(3))
    assert_scores(index.scores(rows), rows, rows, "cosine", False)


def test_tensors_give_tensors(device, rng, torch):
    rows, queries = gaussian(rng, 50), gaussian(rng, 3, dtype="float16")
    given, mask = torch.tensor(queries.T.copy(), device=place(device)).T, rng.random(50) < 0.5
    scores = Index.build(rows, device=device).scores(given, torch.tensor(mask, device=given.device))
    assert scores.device == given.device
    assert_scores(scores, rows, queries, "cosine", ~mask)


@pytest.mark.parametrize("position", [1, compiled(1500)])
@pytest.mark.parametrize(("value", "why"), [(np.nan, "NaN"), (np.inf, "infinity"), (0, "zero")])
def test_a_bad_query_is_named(device, rng, position, value, why):
    queries = gaussian(rng, position + 2)
    queries[position:] = value
    for index in (Index.build(gaussian(rng, 9), device=device), Index(WIDTH, device=device)):
        with pytest.raises(ValueError, match=rf"queries\[{position}\].*{why}"):
            index.scores(queries)


@pytest.mark.gpu
def test_more_than_2_to_the_31_scores(torch):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    count, batch = 2**21 + 4099, 1024
    rows, queries = torch.zeros(count, WIDTH, device="cuda"), torch.zeros(batch, WIDTH, device="cuda")
    rows[:, 0], queries[:, 0] = torch.arange(count, device="cuda") % 1001, torch.arange(batch, device="cuda")
    scores = Index.build(rows, "dot", device="cuda").scores(queries)
    right = [torch.equal(scores[q], q * rows[:, 0]) for q in (1, 512, 1022, 1023)]  # both factors fit TF32
    del scores
    torch.cuda.empty_cache()
    assert all(right)


def test_nothing_is_read_past_the_last_of_a_callers_rows():
    """`pairwise_distances` scores the rows where they lie, and here the page after them cannot be read."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32).reshape(2, -1)
    rows = pages[0, -5 * 19 :].reshape(5, 19)
    rows[:] = np.arange(5)[:, None]
    want = faiss.pairwise_distances(rows[:1], rows).tolist()

    def work():
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[1].ctypes.data), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return faiss.pairwise_distances(rows[:1], rows).tolist()

    assert in_forked_child(work) == (want, 0)
    np.testing.assert_allclose(want, [[0, 19, 76, 171, 304]], rtol=1e-6)
