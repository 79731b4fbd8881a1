"""`exclude` and `only` choose the eligible rows before selection."""

import numpy as np
import pytest
from helpers import Model, assert_answers, assert_exact, assert_same, compiled, expected, gaussian, mask_of, on_host

from sluicedb import Index
from sluicedb.backends.cpu.dense import costs, search
from sluicedb.dense import audit


@pytest.fixture
def rows(sized, rng):
    return gaussian(rng, sized(3001, 501))


@pytest.fixture
def queries(rng):
    return gaussian(rng, 2)


@pytest.fixture
def index(device, rows):
    return Index.build(rows, "l2", device=device)


@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize("share", [compiled(0), compiled(0.002), compiled(0.05), 0.5, compiled(0.99), compiled(1)])
@pytest.mark.parametrize("form", [np.asarray, np.flatnonzero], ids=["mask", "numbers"])
@pytest.mark.parametrize("name", ["only", "exclude"])
def test_any_share_of_the_rows(index, rows, queries, rng, name, form, share):
    eligible = rng.random(len(rows)) < share
    assert_exact(index, rows, queries, 10, eligible, **{name: form(eligible if name == "only" else ~eligible)})


@pytest.mark.kernels
@pytest.mark.parametrize("two_pass_batch", [0, 4], ids=["scan", "two passes"])
@pytest.mark.parametrize("gather", [False, True], ids=["in place", "gathered"])
@pytest.mark.parametrize("count", [1, 64, 150])
def test_every_route_through_a_filter_on_the_cpu(rng, monkeypatch, count, gather, two_pass_batch):
    """Some rows are too large or too small for float32 sums, and the first and the last may be allowed."""
    rows = gaussian(rng, 1003) * rng.choice(np.float32([1, 1, 1, 1e-30, 1e30]), (1003, 1))
    queries, index = gaussian(rng, 6), Index.build(rows, device="cpu")
    eligible = mask_of([1002, 0, *rng.permutation(1001) + 1][:count], len(rows))
    monkeypatch.setattr(search, "route", lambda *_: costs.Route(0, gather, two_pass_batch))
    for tier in audit.tiers(index)[1:]:
        with audit.forced(index, tier):
            for batch, k in ((queries, 10), (queries[:1], 64), (queries, 65)):
                assert_same(index.search(batch, k, only=eligible), expected(rows, batch, k, "cosine", eligible))
            found = index.search_range(queries[0], -2, only=eligible)
            assert_same(found, [part[0] for part in expected(rows, queries[:1], count, "cosine", eligible)])


@pytest.mark.kernels
def test_excluded_rows_do_not_raise_the_threshold(index, rows, queries):
    best = expected(rows, queries[:1], len(rows) - 12, "l2")[1][0]
    assert_exact(index, rows, queries, 10, ~mask_of(best, len(rows)), exclude=best)


@pytest.mark.compiled
def test_a_filtered_index_answers_like_an_index_of_the_subset(device, index, rows, queries, rng):
    subset = np.flatnonzero(rng.random(len(rows)) < 0.3)
    scores, ids = Index.build(rows[subset], "l2", device=device).search(queries, 20)
    assert_answers(index, queries, 20, (scores, subset[ids]), only=subset)


@pytest.mark.quick
@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize("only_form", [np.asarray, compiled(np.flatnonzero)], ids=["mask", "numbers"])
@pytest.mark.parametrize("exclude_form", [compiled(np.asarray), np.flatnonzero], ids=["mask", "numbers"])
def test_both_filters_with_updated_and_removed_rows(index, rows, queries, rng, only_form, exclude_form):
    moved, removed = np.arange(0, len(rows), 3), np.arange(0, len(rows), 5)
    fresh = gaussian(rng, len(moved))
    index.update(moved, fresh)
    index.remove(removed)
    model = Model(rows, "l2").update(moved, fresh).remove(removed)
    only, exclude = rng.random((2, len(rows))) < 0.5
    want = model.search(queries, 10, only & ~exclude)
    assert_answers(index, queries, 10, want, only=only_form(only), exclude=exclude_form(exclude))


@pytest.mark.sanitize
@pytest.mark.parametrize(("metric", "worst"), [compiled("cosine", -np.inf), ("dot", -np.inf), ("l2", np.inf)])
def test_a_batch_is_padded_and_one_query_is_not(device, rows, queries, metric, worst):
    index, only = Index.build(rows, metric, device=device), [0, len(rows) - 1]
    scores, ids = hits = index.search(queries, 5, only=only)
    assert hits.counts.tolist() == [2, 2]
    assert ids[:, 2:].tolist() == [[-1] * 3] * 2
    assert scores[:, 2:].tolist() == [[worst] * 3] * 2
    assert_same(hits, expected(rows, queries, 5, metric, mask_of(only, len(rows))))
    assert_same(index.search(queries[0], 5, only=only), (scores[0, :2], ids[0, :2]))


@pytest.mark.compiled
def test_row_numbers_and_masks_in_any_form(index, rows, queries):
    chosen = [3, 5, 7, 9]
    mask = mask_of(chosen, len(rows))
    forms = [
        chosen,
        tuple(chosen),
        range(3, 10, 2),
        [9, 3, 7, 3, 5, 9],
        *(np.array(chosen, dtype) for dtype in ("uint8", "int32", "uint64", ">i8")),
        np.array(chosen)[::-1],
        mask.tolist(),
        np.repeat(mask, 2)[::2],
    ]
    only, exclude = (expected(rows, queries, len(rows), "l2", eligible) for eligible in (mask, ~mask))
    for form in forms:
        assert_same(index.search(queries, len(rows), only=form), only, repr(form))
        assert_same(index.search(queries, len(rows), exclude=form), exclude, repr(form))


def test_filters_as_tensors(device, index, rows, queries, torch):
    mask = np.arange(len(rows)) % 3 == 0
    want = expected(rows, queries, 10, "l2", mask)
    for form in (mask, np.flatnonzero(mask)):
        tensor = torch.tensor(form, device="cuda" if device == "cuda" else "cpu")
        assert_same(index.search(queries, 10, only=tensor), want)
        np.testing.assert_array_equal(on_host(tensor), form)


def test_an_empty_list_is_a_filter(index, rows, queries):
    assert index.search(queries, 3, only=[]).ids.tolist() == [[-1] * 3] * 2
    assert_same(index.search(queries, 3, exclude=[]), expected(rows, queries, 3, "l2"))


@pytest.mark.compiled
def test_a_filter_holds_for_one_search_only(index, rows, queries):
    """The same mask object, changed in place, must not meet a cached copy of itself."""
    mask = np.ones(len(rows), bool)
    for _ in range(4):
        want = expected(rows, queries, 10, "l2", mask)
        assert_answers(index, queries, 10, want, only=mask)
        assert_exact(index, rows, queries, 10)
        mask[want[1]] = False


@pytest.mark.parametrize("name", ["only", "exclude"])
def test_bad_filters_are_refused(index, rows, queries, name):
    for row in (len(rows), -1, 2**32 + 1):
        with pytest.raises(IndexError, match=str(row)):
            index.search(queries, **{name: [0, row]})
    for length in (len(rows) - 1, len(rows) + 1):
        with pytest.raises(ValueError, match=str(len(rows))):
            index.search(queries, **{name: np.ones(length, bool)})
    for nonsense in ([0.5], ["1"], np.ones((2, len(rows)), bool)):
        with pytest.raises((TypeError, ValueError)):
            index.search(queries, **{name: nonsense})


def test_a_mask_covers_removed_rows_too(index, rows, queries):
    index.remove([1])
    with pytest.raises(ValueError, match=str(len(rows))):
        index.search(queries, only=np.ones(len(index), bool))
    assert index.search(queries[0], only=mask_of([1, 2], index.row_count)).ids.tolist() == [2]
