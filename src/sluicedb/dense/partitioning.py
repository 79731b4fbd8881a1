"""Partition a version, and keep its partition current as rows are written.

A new row first joins the unsorted list. When that is full, its rows are assigned to their nearest centroids, and the
sketch is ordered again. When a quarter of the rows have changed, they are clustered and calibrated afresh. Each step
takes time in proportion to the rows that were written since the last, as growing a table does.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.partition import MAX_LISTS
from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.ranking import without_self
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion
from sluicedb.partition import calibration
from sluicedb.partition.calibration import Calibration, Neighbours
from sluicedb.partition.clusters import TRAINING_ROWS, Clusters, default_lists, kernels_for
from sluicedb.partition.lists import FIRST_ROWS, Lists, copy_sketch
from sluicedb.partition.state import Partition

MIN_ROWS = 2 * FIRST_ROWS  # with fewer, the first round alone would read most of them
STALE_SHARE = 1 / 4
STALE_RADIUS = 1.1  # under dot, a row this many times as long as any that was clustered makes the lists stale
PAYING_RECALL, PAYING_ROWS, PAYING_QUERIES, PAYING_QUERIES_PER_LIST = 0.999, 2**15, 10_000, 10


class StoredPartition(NamedTuple):
    """All that it takes to partition the same rows again, on any device, without clustering or assigning them."""

    centroids: NDArray[np.float32]  # these two are as in `Clusters`
    lengths: NDArray[np.float32]
    labels: NDArray[np.int16]  # of the live slots, in order
    calibration: Calibration

    def is_valid(self) -> bool:
        """Whether arrays that were read from a file are safe to search."""
        lists, labels = len(self.centroids), self.labels
        finite = np.isfinite(self.centroids).all() and np.isfinite(self.lengths).all()
        return bool(finite and lists <= MAX_LISTS and len(labels) and labels.min() >= 0 and labels.max() < lists)


def check_lists(lists: int | None) -> int | None:
    """Check a caller's number of lists."""
    if lists is not None and (lists := checks.positive(lists, "lists")) > MAX_LISTS:
        raise InputError(f"lists can be at most {MAX_LISTS:,}, not {lists:,}")
    return lists


def check_partitionable(spec: VectorSpec) -> None:
    """Refuse bytes and bits. A partition orders a copy of a sketch, and they have none."""
    if spec.metric == "hamming":
        raise InputError("vectors of bits are always searched exactly, so they have no partition")
    if spec.of_bytes:
        raise InputError(f'vectors of {spec.dtype} are always searched exactly; to partition them, use dtype="float16"')


def pays(version: DenseVersion, queries: int, recall: float | None) -> bool:
    """Whether so many searches at a recall would save more time than it takes to partition a version for them."""
    if recall is None or recall > PAYING_RECALL or version.spec.of_bytes:
        return False
    large = version.live >= max(PAYING_ROWS, 4 * kernels_for(version.backend).overhead_rows)
    return large and queries >= max(PAYING_QUERIES, PAYING_QUERIES_PER_LIST * default_lists(version.live))


def partitioned(version: DenseVersion, asked_lists: int | None, searchable: bool = True) -> DenseVersion:
    """Cluster a sketched version's rows, and calibrate its searches. Raises MemoryError if the lists do not fit.

    Unless it is to be `searchable`, the sketch is not ordered, and the result is only good for `to_store`.
    """
    backend, table, live = version.backend, version.table, version.live
    check_partitionable(table.spec)
    if live < MIN_ROWS:
        return replace(version, partition=Partition(asked_lists, MIN_ROWS - live))
    version.require_checked_kernels(probing=True)
    count = min(asked_lists or default_lists(live), live)
    drawn = np.random.default_rng(0).choice(live, min(live, TRAINING_ROWS * count + calibration.QUERIES), replace=False)
    slots = to_numpy(version.slots_in(version.live_mask)[backend.put(drawn)])
    clusters = Clusters.train(backend, table, slots, count)
    labels = clusters.assign(backend, table, 0, version.slots)
    lists = Lists.of(backend, table, clusters, labels, None if searchable else (table, ()))
    known = _neighbours(version, lists, slots[-calibration.QUERIES :])  # k-means has not seen these, if rows are many
    measured = calibration.calibrate(backend, table, lists, version.live_mask, known)
    return replace(version, partition=Partition(asked_lists, int(STALE_SHARE * live), lists, measured))


def after_write(version: DenseVersion, start: int) -> DenseVersion:
    """Bring the partition of a sketched version up to date, after a write that filled its slots from `start` on.

    If memory is short, the write still succeeds. Searches are then exact until the next time to cluster.
    """
    backend, table, partition = version.backend, version.table, version.partition
    if partition is None:
        return version
    with suppress(MemoryError), backend.guard():
        if _is_stale(version, partition, 0 if partition.moved else start):
            return partitioned(version, partition.asked_lists)
        if partition.moved:
            old, labels = partition.moved
            clusters = Clusters.of(backend, table, old.centroids, old.lengths)
        elif partition.lists is None:
            return version
        elif version.slots <= partition.lists.room:
            copy_sketch(backend, table, partition.lists.ordered, start, version.slots)
            return version
        else:
            clusters, labels = partition.lists.clusters, partition.lists.labels
        version.require_checked_kernels(probing=True)
        lists = Lists.of(backend, table, clusters, _all_labels(version, clusters, labels))
        return replace(version, partition=replace(partition, lists=lists, moved=None))
    return replace(version, partition=Partition(partition.asked_lists, int(STALE_SHARE * version.live)))


def to_store(version: DenseVersion) -> StoredPartition | None:
    """A version's partition, with the rows of its unsorted list assigned. None if it has no lists."""
    partition = version.partition
    if not (partition and partition.lists and partition.calibration):
        return None
    clusters, labels = partition.lists.clusters, _all_labels(version, partition.lists.clusters, partition.lists.labels)
    live = labels if version.live_mask is None else labels[version.live_mask]
    return StoredPartition(clusters.centroids, clusters.lengths, to_numpy(live), partition.calibration)


def from_store(version: DenseVersion, partition: Partition, stored: StoredPartition) -> DenseVersion:
    """Give a version the partition that was stored for its slots. It has its lists once `after_write` is called."""
    clusters = Clusters.of(version.backend, version.table, stored.centroids, stored.lengths)
    moved = clusters, version.backend.put(stored.labels)
    return replace(version, partition=replace(partition, calibration=stored.calibration, moved=moved))


def _is_stale(version: DenseVersion, partition: Partition, start: int) -> bool:
    """Whether to cluster again, after a write that filled no slot before `start`.

    Under dot, a few long rows are the hits of most queries, but would join lists that rank as those of short rows.
    """
    measured = partition.calibration
    if partition.writes_left <= 0 or (measured and version.live < MIN_ROWS):
        return True
    if not measured or version.spec.metric != "dot" or start == version.slots:
        return False
    return float(version.table.norms[start : version.slots].max()) > STALE_RADIUS * measured.radius


def _all_labels(version: DenseVersion, clusters: Clusters, known: Array) -> Array:
    """The labels of all slots, given those of the first."""
    rest = clusters.assign(version.backend, version.table, len(known), version.slots)
    return version.backend.xp.concatenate([known, rest])


def _neighbours(version: DenseVersion, lists: Lists, slots: NDArray[np.int64]) -> Neighbours:
    table, at = version.table, version.backend.put(slots)
    shape = len(slots), min(max(calibration.DEPTHS) + 1, version.live)
    queries = table.vectors[at]
    scores, ids = nearest(version, version.live_mask, version.live, queries, shape)
    scores, ids = without_self(scores, ids, table.rows[at], version.backend.xp)
    similarities = to_numpy(scores).astype(np.float64) * (-1 if table.spec.metric == "l2" else 1)
    labels, norms = (to_numpy(values[version.slots_of(ids)]) for values in (lists.labels, table.norms))
    return Neighbours(queries, similarities, labels, norms.astype(np.float64))
