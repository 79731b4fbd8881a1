"""What a version of an index keeps of its partition."""

from dataclasses import dataclass, replace
from typing import Self

from sluicedb.core.arrays import Array
from sluicedb.partition.calibration import Calibration
from sluicedb.partition.clusters import Clusters
from sluicedb.partition.lists import Lists


@dataclass(frozen=True)
class Partition:
    """An index has one from the time that `partition` is called. Without `lists`, its searches are exact.

    Attributes
    ----------
    asked_lists : int or None
        The caller's number of lists.
    writes_left : int
        How many more rows can be written or deleted before the rows are clustered again.
    lists, calibration
        None if the rows were too few to cluster, or there was no memory for it.
    moved : clusters and labels, or None
        These take the place of the lists during a write that has moved the rows to a new table.
    """

    asked_lists: int | None
    writes_left: int
    lists: Lists | None = None
    calibration: Calibration | None = None
    moved: tuple[Clusters, Array] | None = None

    def after_writing(self, rows: int) -> Self:
        return replace(self, writes_left=self.writes_left - rows)

    def after_moving(self, kept: Array | None) -> Self:
        """For a new table that has the slots in the mask `kept`, or all of them."""
        if not (known := (self.lists.clusters, self.lists.labels) if self.lists else self.moved):
            return self
        clusters, labels = known
        return replace(self, lists=None, moved=(clusters, labels if kept is None else labels[kept[: len(labels)]]))
