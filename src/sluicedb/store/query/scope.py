"""The rows that a search may return, and the device that searches them."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array
from sluicedb.dense.index import Snapshot
from sluicedb.store.query.filters import Filter
from sluicedb.store.query.masks import evaluate
from sluicedb.store.query.placement import Placement
from sluicedb.store.schema.ids import Positions
from sluicedb.store.storage.version import Selection, Version


class Target(NamedTuple):
    """The eligible rows of a part, ready to search."""

    selection: Selection
    only: Array | None  # their mask on the device, unless they are all of its rows


class Scope:
    def __init__(self, version: Version, placement: Placement, targets: list[Target]) -> None:
        self.version, self.placement, self.targets = version, placement, targets

    @classmethod
    def passing(cls, version: Version, placement: Placement, where: Filter | None) -> Self:
        def targets() -> list[Target]:
            return [_target(placement, selection) for selection in version.select(where)]

        return cls(version, placement, version.cache.get(("targets", where), targets))

    def snapshot(self, target: Target) -> Snapshot:
        return self.placement.snapshot(self.version, target.selection.part)

    def without(self, positions: Positions) -> "Scope":
        """Less some rows. Negative positions are passed over."""
        targets = []
        for target in self.targets:
            part, start, mask, _ = target.selection
            rows = positions[(positions >= start) & (positions < start + part.count)] - start
            if not np.count_nonzero(mask[rows]):
                targets.append(target)
                continue
            mask = mask.copy()
            mask[rows] = False
            if size := int(np.count_nonzero(mask)):
                targets.append(_target(self.placement, Selection(part, start, mask, size)))
        return Scope(self.version, self.placement, targets)

    def without_groups(self, field: str, positions: Positions) -> "Scope":
        """Less some rows, and every row that has the same value of a field as one of them."""
        schema, values = self.version.schema, self.version.field(positions, field).drop_null().unique()
        same = Filter("$in", tuple(values.to_pylist()), field, schema.kind(field))
        masks = (~evaluate(same, target.selection.part, schema) for target in self.targets)
        return self._narrowed(masks).without(positions)

    def _narrowed(self, masks: Iterable[NDArray[np.bool_]]) -> "Scope":
        targets = []
        for ((part, start, mask, _), _), kept in zip(self.targets, masks, strict=True):
            kept &= mask
            if size := int(np.count_nonzero(kept)):
                targets.append(_target(self.placement, Selection(part, start, kept, size)))
        return Scope(self.version, self.placement, targets)


def _target(placement: Placement, selection: Selection) -> Target:
    if selection.size == selection.part.count:
        return Target(selection, None)
    with placement.backend.guard():
        return Target(selection, placement.backend.put(selection.mask))
