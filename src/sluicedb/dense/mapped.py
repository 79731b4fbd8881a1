"""Sketch and search vectors that a caller keeps, as a collection does in its mapped segment files."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import PcaSketch, Sketch, Table
from sluicedb.core.bounds import Tier
from sluicedb.core.device import Device
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.dense import placement
from sluicedb.dense.index import Index
from sluicedb.dense.planner import Planner
from sluicedb.dense.sketches import add_sketches, fill_sketches
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.version import DenseVersion


class StoredSketches(NamedTuple):
    """The fields of a `Table` that are derived from its vectors. `capacity` is a multiple of `ALIGN`."""

    norms: NDArray[np.float32]  # [capacity]
    centre: NDArray[np.float64]  # [dim]
    centre_norm: float
    bias: NDArray[np.float32] | None  # [capacity], if there are any `sketches`
    sketches: dict[Tier, Sketch]
    pca: PcaSketch | None = None


def sketch_in_chunks(
    vectors: NDArray[Any], spec: VectorSpec, capacity: int, only: Tier | None = None
) -> Iterator[StoredSketches]:
    """Sketch `capacity` rows at a time, with one centre and basis. Each chunk reuses the buffers of the one before."""
    cpu, rows, norms = choose("cpu")[0], np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    whole = Table(spec, vectors, norms, rows, rows[:0], np.zeros(spec.dim))
    table = add_sketches(cpu, whole, len(vectors), fill=False, only=only)
    for start in range(0, len(vectors), capacity):
        chunk = vectors[start : start + capacity]
        if not start or len(chunk) < capacity:  # the padding is stored too, so it must hold no other row's values
            for buffer in table.norms, *table.sketch_buffers:
                buffer[:] = 0
        cpu.assign(table.norms[: len(chunk)], np.sqrt(cpu.squares(chunk)))
        fill_sketches(cpu, replace(table, vectors=chunk), 0, len(chunk))
        yield StoredSketches(table.norms, table.centre, table.centre_norm, table.bias, table.sketches, table.pca)


def snapshot_from_sketches(vectors: NDArray[Any], spec: VectorSpec, stored: StoredSketches) -> Snapshot:
    """Make a CPU snapshot of valid vectors and their sketches, without copying either. Row i is in slot i."""
    (cpu, device), rows = choose("cpu"), np.arange(len(stored.norms), dtype=np.int32)
    table = Table(spec, vectors, rows=rows, deleted=np.empty(0, np.int32), **stored._asdict())
    version = DenseVersion(cpu, table, Planner(cpu, table), slots=len(vectors), row_count=len(vectors))
    version.require_checked_kernels()
    return Snapshot(version, device)


def snapshot_of(vectors: NDArray[Any], spec: VectorSpec, device: Device, place: str) -> Snapshot:
    """Make a snapshot of valid vectors on any device. They are copied to the "device" or "host", or left on "disk"."""
    if place != "disk":
        return Index.build(vectors, spec.metric, spec.dtype, device, vectors_on=place)
    backend, count = choose(device)[0], len(vectors)
    with backend.guard():
        table = placement.allocate(backend, spec, count, place, backend.borrow(vectors))
        for part in chunks(count, spec):
            backend.assign(table.norms[part], backend.xp.sqrt(backend.squares(table.vectors[part])))
            table.rows[part] = backend.xp.arange(part.start, part.stop, device=table.rows.device)
        version = DenseVersion(backend, table, Planner(backend, table), slots=count, row_count=count).with_sketches()
        version.require_checked_kernels()
        backend.wait()
    return Snapshot(version, device)
