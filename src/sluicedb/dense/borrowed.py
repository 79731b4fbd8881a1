"""Search vectors that lie in someone else's mapped file."""

from typing import Any

from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core.device import Device
from sluicedb.core.vectors import VectorSpec, chunks
from sluicedb.dense import placement
from sluicedb.dense.index import Index, Snapshot
from sluicedb.dense.planner import Planner
from sluicedb.dense.version import DenseVersion


def snapshot_of(vectors: NDArray[Any], spec: VectorSpec, device: Device, place: str) -> Snapshot:
    """Vectors that are known to be valid, copied to the "device" or the "host", or left on "disk"."""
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
