"""Search documents whose vectors a caller keeps, as a collection does in its mapped segment files."""

import numpy as np

from sluicedb.backends import choose
from sluicedb.core.matrices import Matrices
from sluicedb.core.types import DeviceLike
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.mapped import StoredSketches, snapshot_from_sketches
from sluicedb.dense.snapshot import version_of
from sluicedb.multi.index import MultiVectorSnapshot
from sluicedb.multi.version import MultiVersion, require_checked_kernels, spans_of


def snapshot_in_place(matrices: Matrices, spec: VectorSpec, stored: StoredSketches) -> MultiVectorSnapshot:
    """Make a CPU snapshot of valid documents and the 8-bit sketch of their vectors, without copying either."""
    vectors, count = version_of(snapshot_from_sketches(matrices.vectors, spec, stored)), len(matrices)
    require_checked_kernels(vectors.backend, spec)
    version = MultiVersion(vectors, spans_of(matrices.offsets), np.arange(count), count)
    return MultiVectorSnapshot(version, choose("cpu")[1])


def snapshot_of_copy(matrices: Matrices, spec: VectorSpec, device: DeviceLike) -> MultiVectorSnapshot:
    """Copy valid documents to a device, and sketch them there."""
    backend, chosen = choose(device)
    with backend.guard():
        require_checked_kernels(backend, spec)
        version = MultiVersion.new(backend, spec, len(matrices.vectors)).append(matrices).sketched()
        backend.wait()
    return MultiVectorSnapshot(version, chosen)
