"""What a thread keeps between its calls on one GPU: a little scratch, and host memory that kernels report to."""

import math
import threading

import numpy as np
import torch

from sluicedb.backends.gpu.runtime.launch import INTERPRETED
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.arrays import Array
from sluicedb.core.vectors import BadQuery

PENDING = -1
KEPT_BYTES = 2**21
LEAST_MAIL = 1024
PARCEL = 2**13  # components of queries, and hits
PARCEL_DIM = 2**11  # a kernel would wait too often to read a longer query across the link


class PinnedStatus:
    """Pinned host memory that kernels write to, which spares a copy: a verdict and a report for each query."""

    def __init__(self, size: int) -> None:
        self._memory = _pinned(2 * size, torch.int32).view(2, size)
        self.size, (self.verdicts, self.reports) = size, self._memory.numpy()
        self.verdicts_at, self.reports_at = self._memory[0].data_ptr(), self._memory[1].data_ptr()

    def all_good(self, batch: int) -> bool:
        return not np.count_nonzero(self.verdicts[:batch])

    def check(self, batch: int) -> None:
        if not self.all_good(batch):
            raise BadQuery

    def total(self, count: int) -> int:
        return int(np.add.reduce(self.reports[:count], dtype=np.int64))

    def candidates(self, batch: int) -> float:
        return self.total(batch) / batch


class PinnedStaging:
    """Pinned host memory for a few NumPy queries and their hits. Kernels use it in place, which spares three copies."""

    def __init__(self) -> None:
        self._memory = [_pinned(PARCEL, kind) for kind in (torch.float32, torch.float32, torch.int64)]
        self._queries, self._scores, self._ids = (part.numpy() for part in self._memory)
        self.queries_at, self.scores_at, self.ids_at = (part.data_ptr() for part in self._memory)

    @staticmethod
    def takes(queries: Array, k: int) -> bool:
        if type(queries) is not np.ndarray:
            return False
        batch, dim = queries.shape
        return bool(dim <= PARCEL_DIM and batch * max(dim, k) <= PARCEL)

    def put(self, queries: Array) -> None:
        with np.errstate(all="ignore"):
            self._queries[: queries.size].reshape(queries.shape)[:] = queries

    def hits(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        count = math.prod(shape)
        return self._scores[:count].reshape(shape).copy(), self._ids[:count].reshape(shape).copy()


def _pinned(size: int, kind: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=kind, device="cpu", pin_memory=not INTERPRETED)


class Workspace:
    def __init__(self, device: torch.device, target: GpuTarget) -> None:
        self.device, self.target, self._local = device, target, threading.local()

    def wait(self) -> None:
        if not INTERPRETED:
            torch.accelerator.current_stream(self.device.index).synchronize()

    def scratch(self, stream: int, size: int) -> torch.Tensor:
        """A thread keeps a small scratch for as long as it stays on one stream, whose order makes reuse safe."""
        if size > KEPT_BYTES:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if getattr(self._local, "stream", None) != stream:
            self._local.scratch = torch.empty(KEPT_BYTES, dtype=torch.uint8, device=self.device)
            self._local.stream = stream
        return self._local.scratch  # type: ignore[no-any-return]

    def pinned_status(self, batch: int = LEAST_MAIL) -> PinnedStatus:
        mail: PinnedStatus | None = getattr(self._local, "mail", None)
        if mail is None or mail.size < batch:
            mail = self._local.mail = PinnedStatus(max(batch, LEAST_MAIL))
        return mail

    def pinned_staging(self) -> PinnedStaging:
        if not hasattr(self._local, "parcel"):
            self._local.parcel = PinnedStaging()
        return self._local.parcel  # type: ignore[no-any-return]
