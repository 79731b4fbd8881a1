"""Where a handle searches, and where it keeps the vectors meanwhile."""

from typing import Any, cast

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import PLACES
from sluicedb.core import memory
from sluicedb.dense import placement
from sluicedb.dense.accessors import Memory
from sluicedb.dense.index import Snapshot
from sluicedb.store.storage.log import Tail
from sluicedb.store.storage.parts import Part
from sluicedb.store.storage.segments import Segment
from sluicedb.store.storage.version import Version


class Placement:
    def __init__(self, device: Any, vectors_on: Any) -> None:
        self._wanted = placement.check_place(vectors_on)
        self.backend, self.device = choose(device)
        if self.device == "cpu" and self._wanted == "auto":
            self._wanted = "disk"  # the page cache holds as much as there is room for, and shares it between processes

    def snapshot(self, version: Version, part: Part) -> Snapshot:
        """A part is placed when it is first searched, so as to leave room for all that are still to come."""
        if part.snapshot is None:
            part.snapshot = (
                self._load(version, part) if isinstance(part, Segment) else cast(Tail, part).load(self.device)
            )
        return part.snapshot

    def memory(self, version: Version) -> Memory:
        """The log's rows are always on the device, so the places reported are the furthest that any segment has."""
        parts = version.parts if version.schema.dim else []
        each = [self.snapshot(version, part).memory() for part in parts]
        stored = each[: len(version.segments)]
        mapped = self.device == "cpu" and self._wanted == "disk"
        if mapped:
            vectors_on = sketches_on = "disk"
        else:
            vectors_on = max((one.vectors_on for one in stored), key=PLACES.index, default=self._place(version))
            sketches_on = max((one.sketches_on for one in stored), key=PLACES.index, default="device")
        return Memory(
            vectors=(vectors := version.starts[-1] * version.schema.spec.row_bytes),
            sketches=sum(one.sketches for one in each),
            bookkeeping=sum(one.bookkeeping for one in each),
            spare=sum(one.vectors + one.spare for one in each) - vectors,
            scratch=max((one.scratch for one in each), default=0),
            vectors_on=vectors_on,
            sketches_on=sketches_on,
            on_device=sum(one.on_device for one in each[len(stored) if mapped else 0 :]),
        )

    def _load(self, version: Version, segment: Segment) -> Snapshot:
        size = sum(each.file.size for each in version.segments)
        cramped = size >= memory.LARGE_BYTES and size > memory.free_host_bytes()
        return segment.load(self.device, self._place(version), cramped)

    def _place(self, version: Version) -> str:
        waiting = sum(segment.count for segment in version.segments if segment.snapshot is None)
        return placement.pick(self.backend, version.schema.spec, waiting, self._wanted)
