"""A vector field's approximate index: a file with the partition of each large block of its vectors.

Each block is clustered and calibrated on its own rows, by the commit that writes it, so no training goes out of date.
The file also has the block's CPU sketch in the order of the lists. Any other device orders its own from the labels.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from sluicedb.backends.protocols.backend import Backend, Table
from sluicedb.core.arrays import to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.device import Device
from sluicedb.core.files import sections
from sluicedb.core.files.sections import ListedFile, SectionWriter
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import partitioning
from sluicedb.dense.mapped import StoredSketches
from sluicedb.dense.partitioning import StoredPartition
from sluicedb.dense.snapshot import Snapshot, version_of
from sluicedb.dense.version import DenseVersion
from sluicedb.partition.calibration import Calibration
from sluicedb.partition.clusters import Clusters, kernels_for
from sluicedb.partition.lists import Lists
from sluicedb.partition.state import Partition
from sluicedb.store.indexes import sketches

MIN_ROWS = 2**14  # fewer rows are searched exactly in about the time that it takes to choose the lists to probe
MIN_LIST_ROWS = 64  # on average, whatever was asked for, so that some rows are left over to calibrate with
DEFAULT_RECALL = 0.95

NewPath = Callable[[], Path]  # makes an empty draft file in the collection's folder


class StoredBlock(Protocol):
    """What the index needs from a stored block of vectors."""

    name: str
    spec: VectorSpec
    count: int
    snapshot: Snapshot | None

    def stored_sketches(self, low_memory: bool = False) -> StoredSketches | None: ...

    def load(self, device: Device, place: str) -> Snapshot: ...


class PartitionFile(ListedFile):
    """The lists of one block."""

    SUFFIX = ".index"
    _loaded: tuple[Snapshot, Snapshot] | None = None  # the block's dense index, without the lists and with them

    @classmethod
    def write(cls, block: StoredBlock, lists: int | None, backend: Backend, path: Path) -> Self:
        """Cluster a block's rows on a backend, and store the result."""
        version = version_of(block.snapshot or block.load(Device(backend.name), "disk"))
        with backend.guard():
            lists = lists and min(lists, max(1, block.count // MIN_LIST_ROWS))
            version = partitioning.partitioned(version, lists, searchable=False)
            stored = partitioning.to_store(version)
            assert stored and version.partition and version.partition.lists
            order = to_numpy(version.partition.lists.ordered.slots[: block.count])

        def fill(out: SectionWriter) -> dict[str, Any]:
            out.add_arrays({"centroids": stored.centroids, "lengths": stored.lengths, "labels": stored.labels})
            header = {"rows": block.count, "lists": len(stored.centroids), "calibration": stored.calibration._asdict()}
            if own := block.stored_sketches():
                header["tiers"] = sketches.write_ordered(out, _with_sketches(version.table, own), order)
            return header

        return cls(path, sections.write(path, fill))

    def partitioned(self, block: StoredBlock, snapshot: Snapshot, mapped: bool) -> Snapshot:
        """Give a block's dense index its lists. `mapped` says that its sketches are those of the block's file.

        It stays as it is, and so exact, if it is too small for its device to probe, or there is no memory for that.
        """
        if self._loaded is None or self._loaded[0] is not snapshot:
            version = version_of(snapshot)
            if version.slots > kernels_for(version.backend).overhead_rows:
                with suppress(MemoryError), version.backend.guard():
                    version = self._with_lists(version, block.stored_sketches() if mapped else None)
            self._loaded = snapshot, Snapshot(version, snapshot.device)
        return self._loaded[1]

    def _with_lists(self, version: DenseVersion, own: StoredSketches | None) -> DenseVersion:
        backend, table, stored, copy = version.backend, version.table, self._read(version), None
        if own and (tiers := tuple(map(Tier, self.file.header.get("tiers", ())))):
            copy_table = sketches.read_ordered(self.file, _with_sketches(table, own), tiers)
            copy = copy_table, tiers if table.planes_of(tiers[0]) else tiers[-1:]  # as `sketches.read` with low memory
        version.require_checked_kernels(probing=True)
        clusters = Clusters.of(backend, table, stored.centroids, stored.lengths)
        lists = Lists.of(backend, table, clusters, backend.put(stored.labels), copy)
        backend.wait()
        return replace(version, partition=Partition(None, 0, lists, stored.calibration))

    def _read(self, version: DenseVersion) -> StoredPartition:
        centroids, lengths = (self.file.read(name).view(np.float32).copy() for name in ("centroids", "lengths"))
        labels = self.file.read("labels").view(np.int16).reshape(version.slots).copy()
        calibration = Calibration.checked(**self.file.header["calibration"])
        stored = StoredPartition(centroids.reshape(len(lengths), version.spec.dim), lengths, labels, calibration)
        if not stored.is_valid():
            raise self.file.damaged("its partition does not match its rows")
        return stored


def _with_sketches(table: Table, own: StoredSketches) -> Table:
    return replace(table, bias=own.bias, sketches=own.sketches, pca=own.pca, codes_on="device")


@dataclass(frozen=True)
class PartitionIndex:
    """The index's settings and files, as one manifest lists them."""

    recall: float  # what `approximate=True` asks for
    lists: int | None  # for each block, if the caller chose that
    partitions: dict[str, PartitionFile] = field(default_factory=dict)  # by the block's name

    @property
    def files(self) -> list[ListedFile]:
        return list(self.partitions.values())

    def manifest_entry(self) -> dict[str, Any]:
        """The index as a manifest stores it."""
        partitions = {block: file.reference for block, file in self.partitions.items()}
        return {"recall": self.recall, "lists": self.lists, "partitions": partitions}

    def describe(self) -> dict[str, Any]:
        """What `Collection.info` shows."""
        totals = {name: sum(one.file.header[name] for one in self.files) for name in ("lists", "rows")}
        return {"recall": self.recall, **totals}

    def for_blocks(self, blocks: Iterable[StoredBlock], backend: Backend, new_path: NewPath) -> Self:
        """Return the index of just these blocks, after partitioning each large one that is new to it.

        Bytes get no partition. A field may have both if its index was made before its type was settled.
        """
        partitions = {
            block.name: self.partitions.get(block.name) or PartitionFile.write(block, self.lists, backend, new_path())
            for block in blocks
            if block.name in self.partitions or (block.count >= MIN_ROWS and not block.spec.of_bytes)
        }
        return replace(self, partitions=partitions)
