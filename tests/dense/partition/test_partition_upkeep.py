"""Writes keep a partition current, and a saved one comes back."""

from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same
from partition_fixtures import WIDTH, partitioned, recall_of, topics

from sluicedb import FormatError, Index
from sluicedb.core.files.container import loading, saving
from sluicedb.dense import partitioning
from sluicedb.dense.storage import FORMAT
from sluicedb.partition.clusters import Clusters
from sluicedb.partition.lists import Lists

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("probing")]
FORMAT_2 = Path(__file__).parents[2] / "data" / "format-2.sluice"


def measured(index, queries, recall=0.9):
    return recall_of(index.search(queries, 10, recall=recall).ids, index.search(queries, 10).ids)


def test_every_live_row_is_found_through_any_writes(rng, device):
    rows = dict(enumerate(topics(rng, 6000)))
    index = partitioned(np.array(list(rows.values())), "l2", device)
    for step in range(40):
        before, probe = index.snapshot(), topics(rng, 5)
        answer, count = before.search(probe, 10, recall=0.8), int(rng.choice([1, 30, 400]))
        touched, fresh = rng.choice(list(rows), count, replace=False).tolist(), topics(rng, count)
        if step % 3 == 0:
            rows |= zip(touched := list(index.add(fresh)), fresh, strict=True)
        elif step % 3 == 1:
            index.update(touched, fresh)
            rows |= zip(touched, fresh, strict=True)
        else:
            index.remove(touched)
            gone, touched = [rows.pop(row) for row in touched], []
            assert np.isin(index.search(np.array(gone), 3, recall=0.8).ids, list(rows)).all()
        asked = touched + rng.choice(list(rows), 50).tolist()
        assert index.search(np.array([rows[row] for row in asked]), 1, recall=0.8).ids[:, 0].tolist() == asked
        assert_same(before.search(probe, 10, recall=0.8), answer)
    assert 0.79 <= measured(index, topics(rng, 300), 0.8) < 1


def test_the_recall_holds_while_the_index_doubles_with_rows_of_another_kind(rng, device):
    index = partitioned(topics(rng, 10_000), "cosine", device)
    for _ in range(10):
        index.add(topics(rng, 1000, kind=1) - 0.2)
        assert measured(index, topics(rng, 200, kind=1) - 0.2) >= 0.89
    assert 0.89 <= measured(index, topics(rng, 300)) < 1


def test_the_recall_holds_under_dot_after_a_few_longer_rows_are_added(rng, device):
    index = partitioned(topics(rng, 20_000), "dot", device)
    for _ in range(4):
        index.add(3 * topics(rng, 200, kind=1))
        assert measured(index, topics(rng, 500), 0.95) >= 0.94


def test_small_writes_seldom_sort_or_cluster(rng, device, monkeypatch):
    index, calls = partitioned(topics(rng, 20_000), "dot", device), []
    for owner, name in (Lists, "of"), (Clusters, "train"):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, call=original, name=name: calls.append(name) or call(*args))
    for row in topics(rng, 1500).reshape(-1, 10, WIDTH):
        index.add(row)
    assert 1 <= calls.count("of") <= 4 and "train" not in calls


def test_an_index_that_is_partitioned_while_small_gains_lists_as_it_grows(rng, device):
    index = Index(WIDTH, device=device)
    index.partition(lists=50)
    for _ in range(6):
        index.add(topics(rng, 1000))
    assert len(index._version.partition.lists) == 50
    assert 0.79 <= measured(index, topics(rng, 300), 0.8) < 1
    index.remove(range(5990))
    assert measured(index, topics(rng, 10)) == 1


def test_a_write_succeeds_and_searches_are_exact_if_the_lists_no_longer_fit(rng, device, monkeypatch):
    index = partitioned(topics(rng, 5000), "cosine", device)

    def refuse(*_):
        raise MemoryError

    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr(Lists, "of", refuse)
        with pytest.raises(MemoryError):
            index.partition()
        assert index._version.partition.lists
        assert index.add(topics(rng, 1000)) == range(5000, 6000)
    assert measured(index, topics(rng, 100), 0.8) == 1
    index.add(topics(rng, 1500))
    assert index._version.partition.lists


def test_the_memory_report_counts_the_partition(rng, device):
    index = Index.build(topics(rng, 5000), device=device)
    before = index.memory().sketches
    index.partition()
    assert WIDTH * 5000 < index.memory().sketches - before < 2 * WIDTH * 5000


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_a_saved_partition_is_loaded_without_clustering(rng, device, tmp_path, monkeypatch, metric):
    index, queries, path = partitioned(topics(rng, 8000), metric, device), topics(rng, 300), tmp_path / "saved"
    index.save(path)
    monkeypatch.setattr(Clusters, "train", None)
    assert_same(Index.load(path, device).search(queries, 10, recall=0.8), index.search(queries, 10, recall=0.8))
    index.remove(range(0, 8000, 20))
    fresh, longest = topics(rng, 20), index._version.partition.calibration.radius
    fresh *= longest / np.linalg.norm(fresh, axis=1, keepdims=True)  # so that each is its own best hit under dot too
    added = index.add(fresh)
    index.save(path)
    loaded = Index.load(path, "cpu" if metric == "dot" else device)
    assert_same(loaded.search(queries, 10), index.search(queries, 10))
    assert measured(loaded, queries, 0.8) >= 0.79
    assert np.isin(loaded.search(fresh, 1, recall=0.8).ids, added).all()


def test_a_partition_without_lists_is_saved_too(rng, device, tmp_path):
    partitioned(topics(rng, 100), "l2", device, lists=9).save(tmp_path / "saved")
    loaded = Index.load(tmp_path / "saved", device)
    loaded.add(topics(rng, partitioning.MIN_ROWS))
    assert len(loaded._version.partition.lists) == 9


def test_a_file_of_version_2_opens(device):
    index = Index.load(FORMAT_2, device)
    assert (len(index), index.dim, len(index._version.partition.lists)) == (4199, 4, 12)
    assert index.search(index.gather([9, 4000]), 1, recall=0.8).ids.tolist() == [[9], [4000]]


@pytest.mark.parametrize("damage", ["label", "centroid", "length", "margin"])
def test_a_partition_that_passes_its_checksums_is_still_checked(device, tmp_path, damage):
    with loading(FORMAT_2, FORMAT) as blocks, blocks.header() as header:
        *rows, centroids, lengths, labels = (blocks.read() for _ in range(5))
    if damage == "label":
        labels.view(np.int16)[5] = 12
    elif damage == "centroid":
        centroids.view(np.float32)[5] = np.nan
    elif damage == "length":
        lengths = lengths[:-4]
    else:
        header["partition"]["calibration"]["margins"][3] = -1
    with saving(tmp_path / "damaged", FORMAT, header) as blocks:
        for block in *rows, centroids, lengths, labels:
            blocks.write(block)
    with pytest.raises(FormatError, match="partition"):
        Index.load(tmp_path / "damaged", device)
