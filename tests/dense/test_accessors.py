"""`gather`, `segments` and row sets."""

import numpy as np
import pytest
from dense_fixtures import HISTORIES, churned, place
from helpers import DTYPES, WIDTH, Model, assert_exact, assert_same, gaussian, mask_of, on_host

from sluicedb import Index
from sluicedb.core.arrays import to_numpy


def assert_same_vectors(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_gather_keeps_the_order_shape_and_type(device, rng, dtype):
    rows = gaussian(rng, 40, dtype=dtype)
    index = Index.build(rows, "dot" if dtype == "float16" else "cosine", device=device)
    for asked in ([39, 0, 7, 7], 5, range(30, 3, -4), np.uint8([[1, 2, 3], [9, 8, 1]]), np.empty((0, 2), int)):
        assert_same_vectors(index.gather(asked), rows[np.asarray(asked)])
    assert_same_vectors(index.gather([]), rows[:0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_gather_gives_tensors_for_tensors(device, rng, torch, dtype):
    rows = gaussian(rng, 40, dtype=dtype)
    index = Index.build(rows, "dot" if dtype == "float16" else "cosine", device=device)
    for where in {"cpu", place(device)}:
        got = index.gather(torch.tensor([[3, 1], [39, 3]], dtype=torch.int32, device=where))
        assert (got.device.type, got.dtype) == (where, getattr(torch, dtype))
        assert_same_vectors(to_numpy(got), rows[[[3, 1], [39, 3]]])


@pytest.mark.parametrize("asked", [3, [3], range(10)])
def test_gather_copies(device, rng, asked):
    rows = gaussian(rng, 10)
    index = Index.build(rows, device=device)
    index.gather(asked)[...] = 0
    assert_same_vectors(index.gather(range(10)), rows)


@pytest.mark.parametrize("history", HISTORIES)
def test_gather_after_writes(device, rng, history):
    index, model = churned(rng, gaussian(rng, 200), "cosine", device, history)
    live = rng.permutation(np.flatnonzero(model.live))
    assert_same_vectors(index.gather(live), model.vectors[live])
    with pytest.raises(KeyError, match="row 199 has been removed"):
        index.gather([live[0], 199, 0])


def test_gather_refuses_what_is_no_row(device, rng):
    index = Index.build(gaussian(rng, 10), device=device)
    for rows, error in [([0, 10], IndexError), ([-1], IndexError), ([1.0], TypeError), (np.ones(10, bool), TypeError)]:
        with pytest.raises(error, match="rows"):
            index.gather(rows)
    with pytest.raises(IndexError, match="rows"):
        Index(WIDTH, device=device).gather([0])
    index.remove(range(5, 10))  # the rest are still stored in order
    with pytest.raises(KeyError, match="row 5"):
        index.gather([5])


def assert_segments_hold(segments, model):
    vectors, rows = (np.concatenate([to_numpy(part) for part in parts]) for parts in zip(*segments, strict=True))
    assert rows.dtype == np.int32 and rows.min() >= -1
    np.testing.assert_array_equal(np.sort(rows[rows >= 0]), np.flatnonzero(model.live))
    assert_same_vectors(vectors[rows >= 0], model.vectors[rows[rows >= 0]])


@pytest.mark.parametrize("history", HISTORIES)
def test_segments_hold_each_live_row_once_and_outlast_writes(device, rng, history):
    index, model = churned(rng, gaussian(rng, 200), "cosine", device, history)
    segments, live, fresh = index.segments(), np.flatnonzero(model.live), gaussian(rng, 400)
    assert_segments_hold(segments, model)
    index.update(live[:3], fresh[:3])
    index.remove(live[3:6])
    index.add(fresh)
    assert_segments_hold(segments, model)
    assert_segments_hold(index.segments(), model.update(live[:3], fresh[:3]).remove(live[3:6]).add(fresh))


def test_segments_are_contiguous_views_on_the_device(device, rng):
    rows = gaussian(rng, 50, dtype="bfloat16")
    index = Index.build(rows, device=device)
    assert_segments_hold(index.segments(), Model(rows, "cosine"))
    for one, again in zip(index.segments(), index.segments(), strict=True):
        if device == "cpu":
            assert one.vectors.flags.c_contiguous and np.shares_memory(one.vectors, again.vectors)
            assert not (one.vectors.flags.writeable or one.rows.flags.writeable)
        else:
            assert one.vectors.is_contiguous() and one.vectors.data_ptr() == again.vectors.data_ptr()
            assert one.vectors.device.type == one.rows.device.type == place(device)
    assert index.add(rows[:2]) == range(50, 52)  # the table itself can still be written


def test_an_empty_index_has_no_segments(device, rng):
    emptied = Index.build(gaussian(rng, 3), device=device)
    emptied.remove(range(3))
    assert emptied.segments() == Index(WIDTH, device=device).segments() == []


def members(row_set, row_count):
    found = {row for row in range(-3, row_count + 3) if row in row_set}
    assert len(row_set) == len(found)
    return found


def test_a_row_set_behaves_as_a_set(device, rng):
    seen = Index.build(gaussian(rng, 30), device=device).row_set()
    assert members(seen, 30) == set()
    for rows in (29, [0, 0, 4], {5, 6}, range(10, 13), np.int16([[20, -1], [21, -1]]), []):
        seen.add(rows)
    assert members(seen, 30) == {0, 4, 5, 6, 10, 11, 12, 20, 21, 29}
    seen.discard([4, 7, -1])
    seen.discard(range(10, 29))
    assert members(seen, 30) == {0, 5, 6, 29}
    seen.clear()
    assert members(seen, 30) == set()


def test_a_row_set_takes_tensors(device, rng, torch):
    seen = Index.build(gaussian(rng, 300), device=device).row_set()
    for row, dtype in enumerate([torch.int8, torch.int16, torch.int32, torch.int64]):
        rows = torch.tensor([[row, -1], [100 + row, row]], dtype=dtype, device=place(device))
        seen.add(rows)
        assert rows.tolist() == [[row, -1], [100 + row, row]]
    seen.discard(torch.tensor([1, -1, 102], device=place(device)))
    assert members(seen, 300) == {0, 2, 3, 100, 101, 103}


def test_a_row_set_refuses_a_bad_call_whole(device, rng):
    seen = Index.build(gaussian(rng, 30), device=device).row_set()
    seen.add([1])
    for rows, error in [([2, 30], IndexError), ([2, -2], IndexError), ([2.0], TypeError), ([True] * 30, TypeError)]:
        with pytest.raises(error, match="rows"):
            seen.add(rows)
    with pytest.raises(IndexError, match=r"rows\[1\]"):
        seen.discard([1, 30])
    assert members(seen, 30) == {1}


@pytest.mark.gpu
@pytest.mark.parametrize("stray", [30, 31, -2, 2**40])
def test_a_stray_number_on_the_gpu_is_ignored_and_reported_later(rng, torch, stray):
    seen = Index.build(gaussian(rng, 30), device="cuda").row_set()
    seen.add(torch.tensor([3, stray], device="cuda"))
    assert [row for row in range(-3, 33) if row in seen] == [3]
    seen.discard(torch.tensor([4, stray], device="cuda"))
    with pytest.raises(IndexError, match="out of range"):
        len(seen)
    seen.clear()
    assert len(seen) == 0


@pytest.mark.compiled
def test_a_row_set_filters_a_search(device, rng):
    index, model = churned(rng, gaussian(rng, 500), "cosine", device)
    queries, chosen, seen = gaussian(rng, 2), rng.random(500) < 0.4, index.row_set()
    seen.add(np.flatnonzero(chosen))
    assert_exact(index, model.vectors, queries, 10, model.live & chosen, only=seen)
    assert_exact(index, model.vectors, queries, 10, model.live & ~chosen, exclude=seen)
    assert_exact(index, model.vectors, queries, 10, np.zeros(500, bool), only=seen, exclude=seen)
    assert members(seen, 500) == set(np.flatnonzero(chosen))


@pytest.mark.compiled
def test_a_row_set_grows_with_its_index(device, rng):
    rows, index = gaussian(rng, 100), Index(WIDTH, device=device)
    seen = index.row_set()
    index.add(rows[:10])
    seen.add([-1, 9])
    early = index.snapshot()
    index.add(rows[10:])
    assert on_host(index.search(rows[0], 5, only=seen).ids).tolist() == [9]
    seen.add([10, 99])
    assert members(seen, 100) == {9, 10, 99}
    want = Model(rows, "cosine").search(rows[9:11], 100, ~mask_of([9, 10, 99], 100))
    assert_same(index.search(rows[9:11], 100, exclude=seen), want)
    assert early.search(rows[0], 5, only=seen).ids.tolist() == [9]


def test_sets_of_rows_go_in_and_come_out(device, rng):
    rows = gaussian(rng, 9)
    index = Index.build(rows, device=device)
    seen = index.row_set()
    seen.add({7, 2})
    assert list(seen) == [2, 7] and index.gather({7}).tolist() == rows[[7]].tolist()
    with pytest.raises(IndexError):
        seen.add(np.array([2**64 - 1], np.uint64))


def test_a_row_set_keeps_its_buffers_and_its_rows_as_the_index_grows(device, rng):
    """A captured CUDA graph goes on reading and writing the first buffer."""
    index = Index.build(gaussian(rng, 5), device=device)
    seen = index.row_set()
    first = seen.mask(5)
    for size in (12, 40):
        index.add(gaussian(rng, size - index.row_count))
        seen.add([size - 1, -1])
    seen.add([1, 5])
    first[3] = True
    assert to_numpy(first).tolist() == [False, True, False, True, False]
    assert (list(seen), len(seen), 39 in seen, 4 in seen) == ([1, 3, 5, 11, 39], 5, True, False)
    assert sorted(index.search(gaussian(rng, 1)[0], 40, only=seen).ids.tolist()) == list(seen)
