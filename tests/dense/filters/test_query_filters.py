"""A filter for each query gives what a search for each query, under a mask of its own, would."""

import numpy as np
import pytest
from dense_answers import best_of_groups
from helpers import Model, assert_answers, assert_same, compiled, gaussian, mask_of, on_host, plans
from pca_fixtures import make, pca_tiers

from sluicedb import Index, SameLabel
from sluicedb.core.bounds import Tier
from sluicedb.dense import audit, query_filters

pytestmark = pytest.mark.kernels


def answers(model, queries, k, masks):
    """The reference's hits, for a mask of each query. A pair of a query and a mask that repeats is searched once."""
    known = {}
    for query, mask in zip(queries, masks, strict=True):
        if (key := (query.tobytes(), mask.tobytes())) not in known:
            known[key] = model.search(query[None], k, mask)
    found = [known[query.tobytes(), mask.tobytes()] for query, mask in zip(queries, masks, strict=True)]
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def masks_of(lists, length):
    return np.array([mask_of([row for row in rows if row >= 0], length) for rows in lists])


def classes(rng, count, size, batch):
    """Rows in tight classes of about `size`, and queries whose best rows are all of their own class."""
    labels = rng.integers(0, count // size, count)
    rows = gaussian(rng, count // size)[labels] + np.float32(0.3) * gaussian(rng, count)
    picked = rng.integers(0, count, min(batch, 23))[np.arange(batch) % 23]
    return rows, (labels << 32) - 5, rows[picked], (labels[picked] << 32) - 5  # they differ only in their upper halves


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("size", "batch", "k"), [(30, 2, 5), compiled(5, 70, 10), compiled(200, 600, 10), compiled(1500, 40, 300)]
)
@pytest.mark.parametrize("name", ["exclude", "only"])
def test_same_label(device, sized, rng, name, size, batch, k):
    rows, labels, queries, wanted = classes(rng, sized(6001, 301), size, batch)
    masks = (labels == wanted[:, None]) == (name == "only")
    want = answers(Model(rows, "l2"), queries, k, masks)
    assert_answers(Index.build(rows, "l2", device=device), queries, k, want, **{name: SameLabel(labels, wanted)})


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [4, compiled(300)])
def test_excluding_each_querys_best_rows(device, sized, rng, k):
    rows, queries = gaussian(rng, sized(3001, 301)), gaussian(rng, sized(37, 2))
    model, index = Model(rows, "l2"), Index.build(rows, "l2", device=device)
    lists = rng.permuted(model.search(queries, 41)[1], axis=1)
    lists[:, ::7] = -1
    assert_answers(index, queries, k, answers(model, queries, k, ~masks_of(lists, len(rows))), exclude=lists)


@pytest.mark.parametrize("k", [5, compiled(300)])
@pytest.mark.parametrize("name", ["exclude", "only"])
def test_ragged_lists_that_leave_few_rows_or_none(device, sized, rng, name, k):
    count = sized(3001, 130)
    rows, queries = gaussian(rng, count), gaussian(rng, sized(6, 3))
    lists = [[], rng.permutation(count), rng.permutation(count)[3:], [7, -1, 7, 0], {count - 1}, range(9, 99)]
    masks = masks_of(lists[: len(queries)], count) == (name == "only")
    want = answers(Model(rows, "l2"), queries, k, masks)
    assert_answers(Index.build(rows, "l2", device=device), queries, k, want, **{name: lists[: len(queries)]})


@pytest.mark.usefixtures("few_rows_suffice")
@pytest.mark.parametrize("batch", [2, compiled(40), compiled(530)])
def test_in_the_pca_tiers(device, sized, rng, batch):
    rows, queries = make("embeddings", rng, sized(3001, 501), min(batch, 19))
    queries, model, index = queries[np.arange(batch) % 19], Model(rows, "l2"), Index.build(rows, "l2", device=device)
    assert pca_tiers(index)
    lists = model.search(queries, 20)[1]
    assert_answers(index, queries, 3, answers(model, queries, 3, ~masks_of(lists, len(rows))), exclude=lists)
    if device != "interpreter":
        labels = np.arange(len(rows)) % 29
        want = answers(model, queries, 3, labels != labels[lists[:, :1]])
        assert_answers(index, queries, 3, want, exclude=SameLabel(labels, labels[lists[:, 0]]))


@pytest.mark.usefixtures("few_rows_suffice")
@pytest.mark.parametrize(("batch", "share"), [(3, 0.9), compiled(40, 0.3), compiled(530, 0.9), compiled(530, 1)])
@pytest.mark.parametrize(("name", "other"), [("exclude", "only"), ("only", "exclude")])
def test_labels_in_the_pca_tiers_beside_a_shared_filter(device, sized, rng, name, other, batch, share):
    """One class has all rows but a few, one has a single row, and one has none."""
    rows, queries = make("outlier_rows", rng, count := sized(3001, 501), min(batch, 19))
    queries, index = queries[np.arange(batch) % 19], Index.build(rows, "l2", device=device)
    assert pca_tiers(index)
    labels, shared = np.where(rng.random(count) < 0.98, -(2**63), 2**63 - 1), rng.random(count) < share
    labels[shared.argmax()] = 0
    wanted = np.array([-(2**63), 0, 7, 2**63 - 1])[np.arange(batch) % 4]
    want = answers(Model(rows, "l2"), queries, 4, shared & ((labels == wanted[:, None]) == (name == "only")))
    filters = {name: SameLabel(labels, wanted), other: shared if other == "only" else ~shared}
    assert_answers(index, queries, 4, want, **filters)


@pytest.mark.triton
@pytest.mark.usefixtures("few_rows_suffice")
@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize("name", ["exclude", "only"])
def test_rows_that_a_label_rejects_do_not_pass_a_gpus_screen(device, rng, monkeypatch, name, projected):
    """Each query may have just two rows. With a greater k it has no threshold, so any group with a bound would pass."""
    rows, queries = make("embeddings", rng, 501, 2) if projected else (gaussian(rng, 501), gaussian(rng, 2))
    index, labels, passed = Index.build(rows, "l2", device=device), np.full(501, name == "exclude"), []
    labels[[7, 300]] ^= True
    backend, search = index._version.backend, index._version.backend.search

    def watched(table, allowed, queries, job, plan, shape, watch, each):
        found = search(table, allowed, queries, job, plan, shape, True, each)
        passed.append(found[2] - job.k)
        return found

    monkeypatch.setattr(backend, "search", watched)
    k = 1 if name == "exclude" and not projected else 3  # as under a mask, -inf passes there if there is no threshold
    with audit.forced(index, pca_tiers(index)[0] if projected else Tier.INT8):
        hits = index.search(queries, k, **{name: SameLabel(labels, [True, True])})
    assert set(on_host(hits.ids).ravel()) <= {7, 300, -1}
    assert max(passed) <= 8


@pytest.mark.parametrize("vectors_on", [compiled("device"), "host", compiled("disk")])
def test_with_other_filters_after_updates_and_removals(device, sized, rng, vectors_on):
    rows, labels, queries, wanted = classes(rng, count := sized(3001, 201), 30, sized(9, 2))
    index, moved, removed = Index.build(rows, "l2", device=device, vectors_on=vectors_on), [3, 50], range(0, count, 9)
    index.update(moved, queries[:2])
    index.remove(removed)
    model, shared = Model(rows, "l2").update(moved, queries[:2]).remove(removed), rng.random(count) < 0.4
    lists, same = model.search(queries, 60)[1], labels == wanted[:, None]
    lists[:, 5] = 9
    listed, same_label = masks_of(lists, count), SameLabel(labels, wanted)
    most = np.where(np.arange(count) < count - 4, np.arange(count), -1)[None].repeat(len(queries), 0)
    for masks, filters in [
        (~same & shared, {"exclude": same_label, "only": shared}),
        (~same & listed, {"exclude": same_label, "only": lists}),
        (same & ~masks_of(lists[:, :9], count), {"exclude": lists[:, :9], "only": same_label}),
        (listed & ~shared, {"exclude": shared, "only": lists}),
        (~masks_of(most, count), {"exclude": most}),
    ]:
        for plan in plans(index) if device != "interpreter" else [""]:
            assert_same(index.search(queries, 6, **filters), answers(model, queries, 6, masks), f"{plan} {[*filters]}")


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["exclude", "only"])
def test_large_classes_are_masked_and_small_ones_are_not(device, rng, monkeypatch, name):
    monkeypatch.setattr(query_filters, "MASKED_PAIRS", {"cpu": 2000, "gpu": 2000})
    monkeypatch.setattr(query_filters, "LISTING_NS", -np.inf)
    rows, labels, _, _ = classes(rng, 6001, 2000, 1)
    rows[:600], labels[:600] = gaussian(rng, 600), np.arange(600) // 6
    picked, masks = np.arange(0, 1000, 25), []
    within = query_filters.Scope.within
    monkeypatch.setattr(query_filters.Scope, "within", lambda scope, mask: masks.append(mask) or within(scope, mask))
    hits = Index.build(rows, "l2", device=device).search(rows[picked], 9, **{name: SameLabel(labels, labels[picked])})
    assert_same(hits, answers(Model(rows, "l2"), rows[picked], 9, (labels == labels[picked, None]) == (name == "only")))
    assert 1 <= len(masks) <= 3 if device == "cpu" or name == "only" else not masks  # a GPU's scan excludes any class


@pytest.mark.compiled
def test_a_batch_of_several_passes(device, rng):
    rows, labels, queries, wanted = classes(rng, 700, 10, 33_001)
    want = answers(Model(rows, "l2"), queries[:23], 3, labels != wanted[:23, None])
    hits = Index.build(rows, "l2", device=device).search(queries, 3, exclude=SameLabel(labels, wanted))
    assert_same(hits, [part[np.arange(len(queries)) % 23] for part in want])


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["exclude", "only"])
def test_the_graph(device, rng, name):
    rows, labels, _, _ = classes(rng, 400, 6, 1)
    index, model = Index.build(rows, "l2", device=device), Model(rows, "l2").remove([5])
    index.remove([5])
    masks = ((labels == labels[:, None]) == (name == "only")) & ~np.eye(len(rows), dtype=bool) & model.live[:, None]
    assert_same(index.knn_graph(7, **{name: SameLabel(labels)}), answers(model, rows, 7, masks))


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["exclude", "only"])
def test_groups(device, rng, name):
    rows, labels, queries, wanted = classes(rng, 3001, 700, 5)
    groups, model = np.where(rng.random(3001) < 0.99, labels, np.arange(3001) % 3), Model(rows, "l2")
    masks = (labels == wanted[:, None]) == (name == "only")
    want = [best_of_groups(model, query[None], 6, groups, mask) for query, mask in zip(queries, masks, strict=True)]
    hits = Index.build(rows, "l2", device=device).search(queries, 6, groups=groups, **{name: SameLabel(labels, wanted)})
    assert_same(hits, [np.concatenate(part) for part in zip(*want, strict=True)])


@pytest.mark.compiled
def test_tensors_on_the_device(device, rng, torch):
    rows, labels, queries, wanted = classes(rng, 3001, 30, 9)
    model, index = Model(rows, "l2"), Index.build(rows, "l2", device=device)
    lists = model.search(queries, 50)[1]
    there = [torch.as_tensor(array, device=device) for array in (queries, np.r_[0, labels], wanted, lists)]
    same_label, same = SameLabel(there[1][1:], there[2]), labels == wanted[:, None]
    for masks, filters in [
        (~same, {"exclude": same_label}),
        (same, {"only": same_label}),
        (~masks_of(lists[:, ::2], 3001), {"exclude": there[3][:, ::2]}),
        (~same & masks_of(lists, 3001), {"exclude": same_label, "only": there[3].int()}),
    ]:
        hits = index.search(there[0], 8, **filters)
        assert hits.ids.device == there[0].device
        assert_same(map(on_host, hits), answers(model, queries, 8, masks))
