"""Look inside an index's screens, to check them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import as_array, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.errors import InputError
from sluicedb.core.types import (
    VectorsLike,
)
from sluicedb.dense.snapshot import Snapshot, version_of


def tiers(index: Snapshot) -> tuple[Tier, ...]:
    """The tiers with which this index can be searched."""
    return version_of(index).planner.tiers


@contextmanager
def forced(index: Snapshot, tier: Tier) -> Iterator[None]:
    """Search with one tier, whatever it costs, until the index moves to a new table."""
    planner = version_of(index).planner
    if tier not in planner.tiers:
        raise InputError(f"this index has no {tier.name} tier")
    before, planner.pinned = planner.pinned, tier
    try:
        yield
    finally:
        planner.pinned = before


def upper_bounds(index: Snapshot, queries: VectorsLike, tier: Tier) -> NDArray[np.float64]:
    """The screen's bound on the similarity of each query to each slot, as [queries, slots]."""
    version = version_of(index)
    batch = checks.matrix(as_array(queries, "queries"), index.dim, "queries")
    with version.backend.guard():
        parts = version.backend.upper_bounds(version.table, version.slots, batch, tier)
    bound, unit, offset = (to_numpy(part).astype(np.float64) for part in parts)
    # A bound that overflowed stands for any value below float32's range.
    return np.asarray(offset[:, None] + unit[:, None] * np.maximum(bound, np.finfo(np.float32).min))
