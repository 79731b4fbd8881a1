"""Building, adding, updating, removing and snapshots."""

import copy

import numpy as np
import pytest
from helpers import DTYPES, WIDTH, Model, assert_answers, assert_exact, assert_same, compiled, gaussian

from sluicedb import Index


def test_a_new_index(device):
    index = Index(WIDTH, device=device)
    assert (index.dim, index.metric, index.dtype) == (WIDTH, "cosine", "float32")
    assert index.device.startswith(device) and index.device.reason
    assert (len(index), index.row_count) == (0, 0)


def test_rows_are_numbered_in_order_and_never_reused(device, rng):
    index = Index(WIDTH, device=device)
    assert index.add(gaussian(rng, 3)) == range(3)
    assert index.add(gaussian(rng, 1)[0]) == range(3, 4)
    index.remove([3, 0, 3])
    assert (len(index), index.row_count) == (2, 4)
    assert index.add(gaussian(rng, 2)) == range(4, 6)
    index.update([1], gaussian(rng, 1)[0])
    assert (len(index), index.row_count) == (4, 6)


def test_writes_of_nothing(device, rng):
    rows = gaussian(rng, 5)
    index = Index.build(rows[:0], device=device)
    assert (index.dim, len(index)) == (WIDTH, 0)
    index.add(rows)
    assert index.add(rows[:0]) == range(5, 5)
    index.update([], rows[:0])
    index.remove([])
    Model(rows, "cosine").assert_describes(index, rows[:1])


@pytest.mark.parametrize("container", [list, compiled(tuple), iter])
def test_building_from_batches(device, sized, rng, container):
    rows = gaussian(rng, sized(3000, 60), dtype="float16")
    index = Index.build(container(np.split(rows, [1, 1, 18])), "dot", device=device)
    assert (index.dim, index.dtype) == (WIDTH, "float16")
    Model(rows, "dot").assert_describes(index, gaussian(rng, 2))


@pytest.mark.compiled
def test_building_from_a_generator_that_refills_one_buffer(device, rng):
    rows = gaussian(rng, 500)

    def batches():
        buffer = np.empty((100, WIDTH), np.float32)
        for batch in np.split(rows, 5):
            buffer[:] = batch
            yield buffer

    assert_exact(Index.build(batches(), device=device), rows, rows[:2], 500)


@pytest.mark.sanitize
@pytest.mark.compiled
def test_growing_from_one_row(device, rng):
    index, model = Index(WIDTH, device=device), Model(gaussian(rng, 0), "cosine")
    for count in [1, 1, 1, 13, 16, 1, 100, 891, 1, 5000, 3]:
        batch = gaussian(rng, count) + 2
        index.add(batch)
        model = model.add(batch)
        assert_exact(index, model.vectors, batch[[0, -1]], 5)


@pytest.mark.sanitize
def test_an_update_replaces_the_vector_and_keeps_the_row_number(device, sized, rng):
    rows, fresh = gaussian(rng, sized(2001, 501)), gaussian(rng, 3) + 50
    changed = [len(rows) - 1, 0, 40]
    index = Index.build(rows, "l2", device=device)
    index.update(changed, fresh)
    queries = np.array([fresh[0], rows[0]])
    assert_answers(index, queries, 4, Model(rows, "l2").update(changed, fresh).search(queries, 4))


def test_an_updated_row_keeps_its_place_among_ties(device, rng):
    rows = np.tile(gaussian(rng, 1), (40, 1))
    index = Index.build(rows, device=device)
    index.update([2, 0], rows[:2])
    assert_exact(index, rows, rows[:1], 3)


@pytest.mark.compiled
def test_many_updates_of_the_same_rows(device, rng):
    rows = gaussian(rng, 300)
    index = Index.build(rows, device=device)
    for _ in range(60):
        chosen = rng.choice(300, 150, replace=False)
        rows[chosen] = gaussian(rng, 150)
        index.update(chosen, rows[chosen])
    assert_exact(index, rows, rows[:3], 10)
    assert_exact(index, rows, rows[:3], 301)


def test_an_emptied_index_can_be_filled_again(device, rng):
    rows = gaussian(rng, 40)
    index = Index.build(rows[:30], device=device)
    index.remove(range(30))
    assert index.add(rows[30:]) == range(30, 40)
    assert_exact(index, rows, rows[:1], 20, np.arange(40) >= 30)


def test_a_snapshot_ignores_later_writes(device, rng):
    rows, queries = gaussian(rng, 50), gaussian(rng, 2)
    index = Index.build(rows, device=device)
    snapshot = index.snapshot()
    index.update([3, 4], queries)
    index.remove(range(4, 30))
    index.add(queries)
    del index
    Model(rows, "cosine").assert_describes(snapshot, queries)
    assert snapshot.search(queries[0], only=np.arange(50) == 4).ids.tolist() == [4]
    with pytest.raises(IndexError, match="50"):
        snapshot.search(queries, exclude=[50])


@pytest.mark.compiled
def test_a_snapshot_outlives_growth_and_the_reuse_of_space(device, rng):
    rows, queries = gaussian(rng, 30_000), gaussian(rng, 2)
    index = Index.build(rows, device=device)
    snapshot = index.snapshot()
    for _ in range(4):
        index.update(range(30_000), rng.permutation(rows))
    index.remove(range(30_000))
    index.add(-np.tile(rows, (3, 1)))
    Model(rows, "cosine").assert_describes(snapshot, queries, 10)


def test_a_snapshot_cannot_be_written_to(device, rng):
    snapshot = Index.build(gaussian(rng, 3), device=device).snapshot()
    assert [name for name in ("add", "update", "remove") if hasattr(snapshot, name)] == []


@pytest.mark.parametrize(("dtype", "metric"), [("float16", "dot"), ("bfloat16", "l2")])
def test_a_narrower_type_rounds_to_nearest_even(device, rng, dtype, metric):
    rows = gaussian(rng, 40)
    rows[:8] = 1 + np.outer([1, 3, 5, 7, 8, 24, 40, 56], np.full(WIDTH, 2.0**-11))  # halfway in one type or the other
    index = Index.build(rows[:20], metric, dtype, device)
    index.add(rows[20:])
    index.update([30], rows[1:2])
    rows[30] = rows[1]
    assert index.dtype == dtype
    Model(rows.astype(DTYPES[dtype]), metric).assert_describes(index, gaussian(rng, 2))


def test_cosine_does_not_rewrite_half_precision_rows(device, rng):
    """Normalising before storing would round every component a second time."""
    rows, queries = gaussian(rng, 40, dtype="bfloat16"), gaussian(rng, 2)
    assert_same(Index.build(rows, device=device).search(queries, 40), Model(rows, "cosine").search(queries, 40))


def test_the_last_rows_stay_removed_after_loading(device, rng, tmp_path):
    rows = gaussian(rng, 10)
    index = Index.build(rows, device=device)
    index.remove([9])
    index.save(tmp_path / "index")
    index = Index.load(tmp_path / "index", device=device)
    for write in (lambda: index.remove([9]), lambda: index.update([9], rows[:1]), lambda: index.gather([9])):
        with pytest.raises(KeyError, match="row 9"):
            write()
    assert index.add(rows[9]) == range(10, 11)
    index.remove([8])
    assert_exact(index, rows[[*range(10), 9]], rows[8:], 3, ~np.isin(np.arange(11), [8, 9]))


def test_an_index_refuses_to_be_copied_into_a_second_writer(rng):
    with pytest.raises(TypeError, match="save"):
        copy.copy(Index.build(gaussian(rng, 3), device="cpu"))
