"""Search vectors that lie in someone else's mapped file."""

from typing import Any

from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocol import Device, Form
from sluicedb.dense import placement, probe
from sluicedb.dense.index import Index
from sluicedb.dense.planner import Planner
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.state import State, chunks


def snapshot_of(vectors: NDArray[Any], form: Form, device: Device, place: str) -> Snapshot:
    """Vectors that are known to be valid, copied to the "device" or the "host", or left on "disk"."""
    if place != "disk":
        return Index.build(vectors, form.metric, form.dtype, device, vectors_on=place)
    backend, count = choose(device)[0], len(vectors)
    probe.require_sound(backend, form, place)
    with backend.guard():
        table = placement.allocate(backend, form, count, place, backend.borrow(vectors))
        for part in chunks(count, form):
            backend.assign(table.norms[part], backend.xp.sqrt(backend.squares(table.vectors[part])))
            table.rows[part] = backend.xp.arange(part.start, part.stop, device=table.rows.device)
        state = State(backend, table, Planner(backend, table), slots=count, row_count=count).with_sketches()
        backend.wait()
    return Snapshot(state, device)
