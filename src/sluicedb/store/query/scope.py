"""The scope of a search: the rows of one version that it may return, and the device that searches them."""

from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import PLACES
from sluicedb.core import memory
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.types import DeviceLike
from sluicedb.dense import placement
from sluicedb.dense.accessors import Memory
from sluicedb.dense.index import Snapshot
from sluicedb.store.query import groups
from sluicedb.store.query.filters import Filter
from sluicedb.store.query.masks import part_mask
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.storage.parts import CollectionPart, LogTail, StoredSegment
from sluicedb.store.storage.version import CollectionVersion, PartSelection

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


class VectorPlacement:
    """One handle's backend and device, and its `vectors_on` setting."""

    def __init__(self, device: DeviceLike, vectors_on: str) -> None:
        self._wanted = placement.check_place(vectors_on)
        self.backend, self.device = choose(device)
        if self.device == "cpu" and self._wanted == "auto":
            self._wanted = "disk"  # the page cache holds as much as fits, and processes share it

    def snapshot(self, version: CollectionVersion, part: CollectionPart) -> Snapshot:
        """Return the dense index of a part's vectors, which is loaded when the part is first searched."""
        if part.snapshot is None and isinstance(part, StoredSegment):
            size = sum(segment.file.size for segment in version.segments)
            low_memory = size >= memory.LARGE_BYTES and size > memory.free_host_bytes()
            part.snapshot = part.load(self.device, self._choose_place(version), low_memory)
        elif part.snapshot is None:
            part.snapshot = cast(LogTail, part).load(self.device)
        return part.snapshot

    def target(self, part: CollectionPart, start: int, mask: NDArray[np.bool_], size: int) -> SearchTarget:
        """Make a target of some of a part's rows. Their mask is copied to the device, unless it selects every row."""
        if size == part.count:
            return SearchTarget(part, start, size, None)
        with self.backend.guard():
            return SearchTarget(part, start, size, self.backend.put(mask))

    def filtered(self, version: CollectionVersion, live: PartSelection, where: Filter) -> SearchTarget:
        """Make a target of those of a part's live rows that pass a filter.

        A GPU tests a large part's values itself, so nothing of that size is copied. The one wait is for the count.
        """
        part, start, is_live, live_count = live
        if self.device == "cpu" or part.count < DEVICE_ROWS:
            mask = part_mask(where, part, version.schema, None)
            mask = mask if live_count == part.count else mask & is_live
            return self.target(part, start, mask, int(np.count_nonzero(mask)))
        with self.backend.guard():
            only = part_mask(where, part, version.schema, self.backend)
            if live_count < part.count:
                masks = version.cache.get("live masks", dict[int, Array])
                if start not in masks:
                    masks[start] = self.backend.put(is_live)
                only = only & masks[start]
            size = self.backend.count(only)
        return SearchTarget(part, start, size, None if size == part.count else only)

    def memory(self, version: CollectionVersion) -> Memory:
        """Load every part and add up their memory.

        The places reported are the furthest from the device that any segment has. The log is always on the device.
        """
        parts = version.parts if version.schema.dim else []
        reports = [self.snapshot(version, part).memory() for part in parts]
        stored = reports[: len(version.segments)]
        mapped = self.device == "cpu" and self._wanted == "disk"
        if mapped:
            vectors_on = sketches_on = "disk"
        else:
            places = [report.vectors_on for report in stored] or [self._choose_place(version)]
            vectors_on = max(places, key=PLACES.index)
            sketches_on = max((report.sketches_on for report in stored), key=PLACES.index, default="device")
        return Memory(
            vectors=(vectors := version.starts[-1] * version.schema.spec.row_bytes),
            sketches=sum(report.sketches for report in reports),
            bookkeeping=sum(report.bookkeeping for report in reports),
            spare=sum(report.vectors + report.spare for report in reports) - vectors,
            scratch=max((report.scratch for report in reports), default=0),
            vectors_on=vectors_on,
            sketches_on=sketches_on,
            on_device=sum(report.on_device for report in reports[len(stored) if mapped else 0 :]),
        )

    def _choose_place(self, version: CollectionVersion) -> str:
        """Pick the nearest place that can hold all the segments that are not loaded yet."""
        waiting = sum(segment.count for segment in version.segments if segment.snapshot is None)
        return placement.pick(self.backend, version.schema.spec, waiting, self._wanted)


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

    def snapshot(self, target: SearchTarget) -> Snapshot:
        """Return the dense index of a target's part."""
        return self.placement.snapshot(self.version, target.part)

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
        values, targets = groups.values_at(self.version, positions, field), []
        for target in self.targets:
            others = target.mask & ~groups.sharing(self.version.schema, target.part, field, values)
            if size := int(np.count_nonzero(others)):
                targets.append(self.placement.target(target.part, target.start, others, size))
        return self._replace(targets=targets).without(positions)
