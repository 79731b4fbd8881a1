"""The scope of a search: the rows of one version that it may return, and the device that searches them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import PLACES
from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.matrices import MatrixSpec
from sluicedb.core.types import DeviceLike
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import placement
from sluicedb.dense.accessors import Memory
from sluicedb.dense.snapshot import Snapshot
from sluicedb.multi.index import MultiVectorSnapshot
from sluicedb.store.query import groups
from sluicedb.store.query.filters import Filter
from sluicedb.store.query.masks import part_mask
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.paths import resolve
from sluicedb.store.storage.layers.vector_blocks import MemoryVectors, StoredVectors, VectorBlock
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion, PartSelection, files_of

DEVICE_ROWS = 2**15  # a smaller part is filtered sooner on the host, and the log's columns change with each write


class SearchTarget(NamedTuple):
    """The eligible rows of one part."""

    part: CollectionPart
    start: int  # the position of the part's first row
    size: int  # how many rows are eligible
    only: Array | None  # [part.count], their mask on the device, or None if every row is eligible

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The mask on the host, which must not be changed."""
        return np.ones(self.part.count, bool) if self.only is None else to_numpy(self.only)


class VectorTarget(NamedTuple):
    """The eligible slots of one block of vectors."""

    part: CollectionPart
    start: int  # the position of the part's first row
    block: VectorBlock
    size: int  # how many slots are eligible
    only: Array | None  # [block.count], their mask on the device, or None if every slot is eligible

    @property
    def slots(self) -> Positions:
        return np.arange(self.block.count) if self.only is None else np.flatnonzero(to_numpy(self.only))

    def positions(self, slots: Positions) -> Positions:
        return self.block.rows_of(slots) + self.start


class VectorPlacement:
    """One handle's backend and device, and its `vectors_on` setting."""

    def __init__(self, device: DeviceLike, vectors_on: str) -> None:
        self._wanted = placement.check_place(vectors_on)
        self.backend, self.device = choose(device)
        if self.device == "cpu" and self._wanted == "auto":
            self._wanted = "disk"  # the page cache holds as much as fits, and processes share it

    def snapshot(self, version: CollectionVersion, block: VectorBlock) -> Snapshot:
        """Return the dense index of a block, which is loaded when the block is first searched."""
        if block.snapshot is None and isinstance(block, StoredVectors):
            size = sum(listed.file.size for listed in files_of(version.segments, {}))
            low_memory = size >= memory.LARGE_BYTES and size > memory.free_host_bytes()
            block.snapshot = block.load(self.device, self._choose_place(version, block.spec), low_memory)
        elif block.snapshot is None:
            block.snapshot = cast(MemoryVectors, block).load(self.device)
        return block.snapshot

    def matrix_snapshot(self, version: CollectionVersion, block: VectorBlock) -> MultiVectorSnapshot:
        """As `snapshot`, for matrices. Stored ones that are not to be on the device are searched by the CPU."""
        if block.matrix_snapshot is None and isinstance(block, StoredVectors):
            place = self._choose_place(version, block.spec)
            is_copied = place == "device" or (place == "host" and self.device == "cpu")
            block.matrix_snapshot = block.load_matrices(self.device if is_copied else None)
        elif block.matrix_snapshot is None:
            block.matrix_snapshot = cast(MemoryVectors, block).load(self.device)
        return block.matrix_snapshot

    @property
    def _maps_files(self) -> bool:
        """Whether stored vectors and sketches are searched where they lie."""
        return self.device == "cpu" and self._wanted == "disk"

    def partitioned(self, version: CollectionVersion, block: VectorBlock) -> Snapshot:
        """As `snapshot`, with the block's lists if it has any. They are loaded when they are first asked for."""
        snapshot = self.snapshot(version, block)
        for index in version.indexes.values():
            if isinstance(block, StoredVectors) and block.name in index.partitions:
                return index.partitions[block.name].partitioned(block, snapshot, self._maps_files)
        return snapshot

    def target(self, part: CollectionPart, start: int, mask: NDArray[np.bool_], size: int) -> SearchTarget:
        """Make a target of some of a part's rows. Their mask is copied to the device, unless it selects every row."""
        return SearchTarget(part, start, size, self.on_device(mask, size))

    def on_device(self, mask: NDArray[np.bool_], size: int) -> Array | None:
        """Copy a mask that selects `size` items to the device. Returns None if those are all of them."""
        if size == len(mask):
            return None
        with self.backend.guard():
            return self.backend.put(mask)

    def filtered(self, version: CollectionVersion, live: PartSelection, where: Filter) -> SearchTarget:
        """Make a target of those of a part's live rows that pass a filter.

        A GPU tests a large part's values itself, so nothing of that size is copied. The one wait is for the count.
        """
        part, start, is_live, live_count = live
        if self.device == "cpu" or part.count < DEVICE_ROWS:
            mask = part_mask(where, version.layered_at(start), version.schema, None)
            mask = mask if live_count == part.count else mask & is_live
            return self.target(part, start, mask, int(np.count_nonzero(mask)))
        with self.backend.guard():
            only = part_mask(where, version.layered_at(start), version.schema, self.backend)
            if live_count < part.count:
                masks = version.cache.get("live masks", dict[int, Array])
                if start not in masks:
                    masks[start] = self.backend.put(is_live)
                only = only & masks[start]
            size = self.backend.count(only)
        return SearchTarget(part, start, size, None if size == part.count else only)

    def memory(self, version: CollectionVersion) -> Memory:
        """Load every block of every vector field, and add up their memory.

        The places reported are the furthest from the device that any segment has. The log is always on the device.
        """
        blocks = sorted(_blocks(version), key=lambda block: isinstance(block, MemoryVectors))
        reports = [self._block_memory(version, block) for block in blocks]
        stored = reports[: sum(isinstance(block, StoredVectors) for block in blocks)]
        if mapped := self._maps_files:
            vectors_on = sketches_on = "disk"
        else:
            places = [report.vectors_on for report in stored] or [self._choose_place(version, version.schema.spec)]
            vectors_on = max(places, key=PLACES.index)
            sketches_on = max((report.sketches_on for report in stored), key=PLACES.index, default="device")
        return Memory(
            vectors=(vectors := sum(block.nbytes for block in blocks)),
            sketches=sum(report.sketches for report in reports),
            bookkeeping=sum(report.bookkeeping for report in reports),
            spare=sum(report.vectors + report.spare for report in reports) - vectors,
            scratch=max((report.scratch for report in reports), default=0),
            vectors_on=vectors_on,
            sketches_on=sketches_on,
            on_device=sum(report.on_device for report in reports[len(stored) if mapped else 0 :]),
        )

    def _block_memory(self, version: CollectionVersion, block: VectorBlock) -> Memory:
        if not isinstance(block.spec, MatrixSpec):
            return self.partitioned(version, block).memory()
        report = (snapshot := self.matrix_snapshot(version, block)).memory()
        if snapshot.device == self.device:
            return report
        return replace(report, vectors_on="disk", sketches_on="disk", on_device=0)

    def _choose_place(self, version: CollectionVersion, spec: VectorSpec) -> str:
        """Pick the nearest place that can hold all the stored blocks of this sort that are not loaded yet."""
        stored = (block for block in _blocks(version) if isinstance(block, StoredVectors) and block.spec == spec)
        waiting = sum(
            block.vector_count for block in stored if block.snapshot is None and block.matrix_snapshot is None
        )
        return placement.pick(self.backend, spec, waiting, self._wanted)


def _blocks(version: CollectionVersion) -> list[VectorBlock]:
    return [block for part in version.layered for blocks in part.vectors.values() for block in blocks if block.count]


class SearchScope(NamedTuple):
    """A version, the handle's placement, and a target for each part that has eligible rows."""

    version: CollectionVersion
    placement: VectorPlacement
    targets: list[SearchTarget]
    is_new: bool = False  # whether its filter had to be evaluated, and so may well never come again

    @classmethod
    def from_filter(cls, version: CollectionVersion, placement: VectorPlacement, where: Filter | None) -> Self:
        """Make the scope of the live rows that pass a filter."""
        is_new = False

        def find_targets() -> list[SearchTarget]:
            nonlocal is_new
            if where is None:
                return [placement.target(*live) for live in version.live_rows]
            is_new = True
            return [each for live in version.live_rows if (each := placement.filtered(version, live, where)).size]

        targets = version.cache.get(("targets", where), find_targets)
        return cls(version, placement, targets, is_new)

    def vector_targets(self, field: str) -> list[VectorTarget]:
        """A target for each of a vector field's blocks in which an eligible row has its vector."""
        # The entry keeps the list of targets alive, so that no other list can have its id.
        key = field, id(self.targets)
        return self.version.vector_targets.get(key, lambda: (self.targets, list(self._vector_targets(field))))[1]

    def _vector_targets(self, field: str) -> Iterator[VectorTarget]:
        for target in self.targets:
            part, start, size, only = target
            blocks = (layered := self.version.layered_at(start)).vectors.get(field, ())
            if len(blocks) == 1 and blocks[0].rows is None:
                yield VectorTarget(part, start, blocks[0], size, only)
            elif blocks:
                for block, mask in layered.eligible_slots(field, target.mask):
                    if size := int(np.count_nonzero(mask)):
                        yield VectorTarget(part, start, block, size, self.placement.on_device(mask, size))

    def snapshot(self, target: VectorTarget) -> Snapshot:
        """Return the dense index of a target's block."""
        return self.placement.snapshot(self.version, target.block)

    def within(self, positions: Positions) -> "SearchScope":
        """Return the scope with only these of its rows. Negative positions are ignored."""
        targets = []
        for target in self.targets:
            part, start = target.part, target.start
            if len(rows := positions[(positions >= start) & (positions < start + part.count)] - start):
                mask = np.zeros(part.count, bool)
                mask[rows] = True if target.only is None else target.mask[rows]
                if size := int(np.count_nonzero(mask)):
                    targets.append(self.placement.target(part, start, mask, size))
        return self._replace(targets=targets, is_new=True)

    def without(self, positions: Positions) -> "SearchScope":
        """Return the scope without these rows. Negative positions are ignored."""
        targets = []
        for target in self.targets:
            part, start = target.part, target.start
            rows = positions[(positions >= start) & (positions < start + part.count)] - start
            if not len(rows) or not np.count_nonzero((mask := target.mask)[rows]):
                targets.append(target)
                continue
            mask = mask.copy()
            mask[rows] = False
            if size := int(np.count_nonzero(mask)):
                targets.append(self.placement.target(part, start, mask, size))
        return self._replace(targets=targets)

    def without_groups(self, field: str, positions: Positions) -> "SearchScope":
        """Return the scope without these rows, and without every row that shares a value of `field` with one."""
        path = resolve(self.version.schema, field)
        values, targets = groups.values_at(self.version, positions, path), []
        for target in self.targets:
            others = target.mask & ~groups.sharing(self.version.schema, target.part, path, values)
            if size := int(np.count_nonzero(others)):
                targets.append(self.placement.target(target.part, target.start, others, size))
        return self._replace(targets=targets).without(positions)
