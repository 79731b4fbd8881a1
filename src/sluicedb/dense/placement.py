"""Decide where a table's vectors go, and allocate it."""

from typing import Any

import numpy as np

from sluicedb.backends.protocols.backend import ALIGN, PLACES, RUN_BYTES, Backend, Table
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError
from sluicedb.core.memory import LARGE_BYTES, free_host_bytes
from sluicedb.core.vectors import VectorSpec

ROW_BYTES = 12  # of bookkeeping, and as many again beside a sketch's codes
HEADROOM = 1 + 1 / 64  # for a table's first rows, and whenever there is no memory for more
HOST_SHARE = 0.75  # pinned memory cannot be paged out, so other programs need some left


def check_place(vectors_on: Any) -> str:
    if not isinstance(vectors_on, str) or vectors_on not in ("auto", *PLACES):
        raise InputError(f"vectors_on must be 'auto', 'device', 'host' or 'disk', not {vectors_on!r}")
    return vectors_on


def pick(backend: Backend, spec: VectorSpec, rows: int, vectors_on: str = "auto", leaving: Table | None = None) -> str:
    """The place for so many rows. `leaving` is a table that will be released before they are sketched.

    A sketch on the device, with the vectors in host memory, is searched sooner than the vectors with no sketch.
    """
    if vectors_on != "auto":
        return vectors_on
    vectors = int(rows * spec.row_bytes * HEADROOM)
    if vectors < LARGE_BYTES:
        return "device"
    left = backend.free_bytes() - backend.scratch_bytes - vectors - rows * ROW_BYTES
    released = leaving.vectors.nbytes if leaving and leaving.vectors_on == "device" else 0
    if left >= max(0, rows * (spec.dim + ROW_BYTES) - released):
        return "device"
    if suits_host(vectors):
        return "host"
    return "device" if left >= 0 else "disk"


def suits_host(size: int) -> bool:
    return size <= HOST_SHARE * free_host_bytes()


def allocate(backend: Backend, spec: VectorSpec, room: float, place: str, vectors: Array = None) -> Table:
    """An empty table, or one round `vectors` that are already in their place."""
    capacity = min(-(-int(room) // ALIGN) * ALIGN, 2**31)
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
    """Off a GPU, rows pass through two buffers, and the keys of candidates take as much as a third."""
    return backend.scratch_bytes + (0 if table.vectors_on == "device" or backend.name == "cpu" else 3 * RUN_BYTES)
