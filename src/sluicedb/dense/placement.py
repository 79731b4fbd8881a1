"""Decide where a table's vectors go, and allocate it."""

from typing import Any

import numpy as np

from sluicedb.backends.protocols.backend import ALIGN, PLACES, RUN_BYTES, Backend, Table
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError
from sluicedb.core.memory import LARGE_BYTES, free_host_bytes
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

ROW_BYTES = 12  # a row's bookkeeping; a sketch's terms take as much again
HEADROOM = 1 + 1 / 64  # the least spare capacity that a table is given
HOST_SHARE = 0.75  # pinned memory cannot be paged out, so other programs need some left


def check_place(vectors_on: Any) -> str:
    """Check a caller's `vectors_on`."""
    if not isinstance(vectors_on, str) or vectors_on not in ("auto", *PLACES):
        raise InputError(f"vectors_on must be 'auto', 'device', 'host' or 'disk', not {vectors_on!r}")
    return vectors_on


def pick(
    backend: Backend, spec: VectorSpec, rows: int, vectors_on: str = "auto", replacing: Table | None = None
) -> str:
    """Choose among "device", "host" and "disk" for so many vectors, unless `vectors_on` names one.

    The device is chosen only if a sketch would fit there too, because a sketch on the device with the vectors in host
    memory is searched sooner than vectors on the device with no sketch. The table in `replacing` will be released
    before the new one is sketched, so its memory counts towards that.
    """
    if vectors_on != "auto":
        return vectors_on
    vectors = int(rows * spec.row_bytes * HEADROOM)
    if vectors < LARGE_BYTES:
        return "device"
    left = backend.free_bytes() - backend.scratch_bytes - vectors - rows * ROW_BYTES
    released = replacing.vectors.nbytes if replacing and replacing.vectors_on == "device" else 0
    if left >= max(0, rows * ((0 if spec.of_bytes else spec.dim) + ROW_BYTES) - released):
        return "device"
    if suits_host(vectors):
        return "host"
    return "device" if left >= 0 else "disk"


def is_offloaded(backend: Backend, table: Table) -> bool:
    """Whether a table's vectors are outside the device's own memory. The CPU's own is the host's."""
    return table.vectors_on == "disk" or (table.vectors_on == "host" and backend.name != "cpu")


def suits_host(size: int) -> bool:
    """Whether so many bytes can be kept in host memory and still leave some for other programs."""
    return size <= HOST_SHARE * free_host_bytes()


def allocate(backend: Backend, spec: VectorSpec, rows: float, place: str, vectors: Array = None) -> Table:
    """Make an empty table for at least so many rows. If `vectors` is given, it is used where it is."""
    capacity = min(cdiv(int(rows), ALIGN) * ALIGN, 2**31)
    return Table(
        spec,
        vectors=backend.keep((capacity, spec.dim), spec.dtype, place) if vectors is None else vectors,
        norms=backend.empty((capacity,), "float32"),
        rows=backend.empty((capacity,), "int32"),
        deleted=backend.empty((capacity,), "int32"),
        centre=backend.put(np.zeros(spec.dim)),
        vectors_on=place,
    )


def scratch_bytes(backend: Backend, table: Table) -> int:
    """The most that a search takes. Vectors off a GPU need two transfer buffers, and a third for candidates' keys."""
    return backend.scratch_bytes + (0 if table.vectors_on == "device" or backend.name == "cpu" else 3 * RUN_BYTES)
