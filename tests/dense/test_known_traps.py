"""Small inputs that vector search engines get wrong, with the answers written out."""

import numpy as np
import pytest
from helpers import WIDTH, assert_answers, assert_exact, compiled, expected

from sluicedb import Index

pytestmark = [pytest.mark.kernels, pytest.mark.quick, pytest.mark.oldest]


def assert_hits(index, query, ids, scores, k=None, batch=1, **filters):
    want = np.tile(np.float32(scores), (batch, 1)), np.tile(np.array(ids, np.int64), (batch, 1))
    assert_answers(index, np.tile(query, (batch, 1)), k or len(ids), want, **filters)


@pytest.mark.parametrize("batch", [1, compiled(2000)])
def test_l2_does_not_cancel_on_a_large_offset(device, batch):
    index = Index.build([[50003, 50004], [50001, 50001], [50000, 50000]], "l2", device=device)
    assert_hits(index, [50000, 50000], [2, 1, 0], [0, 2, 25], batch=batch)


def test_finite_values_that_overflow_float16(device):
    index = Index(2, "l2", "float16", device)
    with pytest.raises(ValueError, match=r"vectors\[0\].*70000.*float16"):
        index.add([[70000, 0], [90000, 0]])
    assert_hits(index, [71000, 0], [], [], k=2)


def test_a_query_may_be_beyond_the_storage_type(device):
    index = Index.build([[60000, 0], [65504, 0]], "l2", "float16", device)
    assert_hits(index, [71000, 0], [1, 0], [5496**2, 11000**2])


def test_squares_beyond_float32(device):
    with pytest.raises(ValueError, match=r"vectors\[0\]"):
        Index.build([[3e19, 0], [2e19, 0]], "l2", device=device)
    assert_hits(Index.build([[3e25, 4e25], [1e-30, 0]], "cosine", device=device), [1, 0], [1, 0], [1, 0.6])


def test_zero_vectors_have_no_cosine(device):
    index = Index(2, "cosine", device=device)
    with pytest.raises(ValueError, match=r"vectors\[0\]"):
        index.add([[0, 0], [3, 4], [1, 0]])
    assert index.add([[3, 4], [1, 0]]) == range(2)
    with pytest.raises(ValueError, match="zero"):
        index.search([0, 0], 2)


@pytest.mark.parametrize(("metric", "ids", "scores"), [("dot", [0, 1], [0, 0]), ("l2", [0, 2], [0, 1])])
def test_zero_vectors_are_fine_otherwise(device, metric, ids, scores):
    assert_hits(Index.build([[0, 0], [3, 4], [1, 0]], metric, device=device), [0, 0], ids, scores)


@pytest.mark.compiled
def test_products_are_not_rounded_to_tf32(device):
    rows = np.zeros((3, 16), np.float32)
    rows[:, 0] = [1, 1 + 2**-13, 1 + 2**-12]
    index = Index.build(rows, "dot", device=device)
    assert_hits(index, np.eye(16)[0], [2, 1, 0], rows[::-1, 0], batch=16)
    assert_hits(index, np.eye(16)[0], [2], rows[2:, 0], batch=16)


def test_scores_that_tie_only_after_rounding(device, sized, rng):
    rows = (1 + 0.001 * rng.standard_normal((sized(20_000, 1000), WIDTH))).astype(np.float32)
    queries = rows[rng.choice(len(rows), sized(30, 2))]
    want = expected(rows, queries, 10, "cosine")
    assert (np.diff(want[0]) == 0).any()
    assert_answers(Index.build(rows, device=device), queries, 10, want)


@pytest.mark.parametrize("batch", [1, compiled(70)])
def test_the_order_of_summation_is_fixed(device, batch):
    """Terms 0 and 2 meet before term 1 joins them. From left to right the sum would be 0."""
    assert_hits(Index.build([[1e9, 1, -1e9]], "dot", device=device), [1e9, 1, 1e9], [0], [1], batch=batch)


@pytest.mark.parametrize("metric", [compiled("cosine"), "dot"])
def test_each_product_joins_its_own_partial_sum(device, sized, rng, metric):
    """Two huge terms cancel. Which of the small ones they swallow first depends on every detail of the order."""
    rows = rng.uniform(1, 2, (sized(2000, 60), WIDTH)).astype(np.float32)
    for row in rows:
        row[rng.choice(WIDTH, 2, replace=False)] = 2.0**58, -(2.0**58)
    assert_exact(Index.build(rows, metric, device=device), rows, np.ones((1, WIDTH)), len(rows))


def test_each_square_joins_its_own_partial_sum(device, sized, rng):
    """Two squares sum to halfway between float32 values. The tiny ones tip that only if they meet each other first."""
    row = np.concatenate([[1, 2.0**-12], np.full(5, 2.0**-27), np.zeros(WIDTH - 7)])
    rows = np.float32([rng.permutation(row) for _ in range(sized(2000, 60))])
    want = expected(rows, np.zeros((1, WIDTH)), len(rows), "l2")
    assert set(want[0][0]) == {1, 1 + 2**-23}
    assert_answers(Index.build(rows, "l2", device=device), np.zeros((1, WIDTH)), len(rows), want)


def test_squares_are_rounded_before_they_are_added(device):
    """The second square is 2^-24 + 2^-53 + 2^-84. A fused multiply-add would keep the last part, and round up twice."""
    row, query = np.zeros((2, WIDTH))
    row[0], row[32], query[32] = 1, 2.0**-12, -(2.0**-42)
    assert_hits(Index.build([row], "l2", device=device), query, [0], [1])


@pytest.mark.compiled
def test_the_widest_rows_at_the_largest_code(device):
    rows = np.outer([0.5, -1, 1, -0.5], np.ones(65_536))
    index = Index.build(rows, "dot", device=device)
    assert_hits(index, rows[2], [2, 0], [65_536, 32_768])
    assert_hits(index, rows[1], [1], [65_536])


def test_a_score_that_underflows_from_below_ties_with_zero(device):
    index = Index.build([[-1e-30, 0], [0, 0], [1e-30, 0], [-0.0, -0.0]], "dot", device=device)
    assert_hits(index, [1e-30, 0], [0, 1, 2], [0, 0, 0])


@pytest.mark.parametrize("k", [compiled(1), compiled(2), 3, compiled(4)])
def test_ties_go_to_the_lower_row(device, k):
    index = Index.build([[value, 0] for value in (7, 1, 7, 7, 0, 7)], "dot", device=device)
    assert_hits(index, [1, 0], [0, 2, 3, 5][:k], [7] * k)


@pytest.mark.compiled
def test_a_hundred_thousand_ties(device):
    assert_hits(Index.build(np.ones((100_000, 2)), "dot", device=device), [1, 0], range(5), [1] * 5)


@pytest.mark.compiled
@pytest.mark.parametrize("count", [256, 257, 1024])
def test_half_precision_selection_is_repeatable(device, rng, count):
    rows = np.zeros((count, WIDTH), np.float16)
    rows[:, 0] = rng.permutation(count)
    index = Index.build(rows, "dot", device=device)
    for _ in range(20):
        assert_hits(index, np.ones(WIDTH), np.argsort(-rows[:, 0])[:8], range(count - 1, count - 9, -1))


@pytest.mark.parametrize("k", [8, compiled(2**40)])
def test_k_beyond_the_row_count(device, k):
    index = Index.build([[10, 0], [20, 0], [30, 0]], "dot", device=device)
    assert_hits(index, [1, 0], [2, 1, 0], [30, 20, 10], k=k, batch=2)


@pytest.mark.parametrize("k", [compiled(2048), pytest.param(2049, marks=pytest.mark.sanitize), compiled(5000)])
def test_k_beyond_2048(device, sized, k):
    index = Index.build(np.arange(sized(5000, 2100))[:, None], "l2", device=device)
    assert_hits(index, [0], range(k), np.arange(k) ** 2)


@pytest.mark.parametrize("batch", [1, 19, 20, 2000])
def test_an_empty_index(device, batch):
    emptied = Index.build([[1, 2], [3, 4]], device=device)
    emptied.remove([0, 1])
    for index in (Index(2, device=device), emptied):
        assert_hits(index, [1, 0], [], [], k=3, batch=batch)
        assert index.search([1, 0], 3).ids.shape == (0,)


def test_removal_does_not_shift_ids(device):
    index = Index.build([[i, 0] for i in range(100)], "l2", device=device)
    index.remove([0])
    assert_hits(index, [0, 0], [1, 2], [1, 4])


def test_a_filter_is_applied_before_selection(device):
    index = Index.build([[i, 0] for i in range(1000)], "l2", device=device)
    assert_hits(index, [0, 0], [997, 998], [997**2, 998**2], only=[997, 998, 999])
    assert index.search([0, 0], 10, only=[997, 998, 999]).ids.tolist() == [997, 998, 999]
    assert index.search([0, 0], 10, only=[]).ids.tolist() == []
