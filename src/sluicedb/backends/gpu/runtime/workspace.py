"""What a thread keeps between its calls on one GPU: a little scratch, and host memory that kernels write to."""

import math
import threading

import numpy as np
import torch

from sluicedb.backends.gpu.runtime.launch import INTERPRETED
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.core.arrays import Array
from sluicedb.core.vectors import BadQuery

PENDING = -1  # the verdict on a query that no kernel has checked yet
KEPT_BYTES = 2**21  # the scratch that a thread keeps
MIN_STATUS = 1024  # the fewest queries that a `PinnedStatus` is made for
STAGED_ITEMS = 2**13  # the most components of queries, and the most hits, that are staged
STAGED_DIM = 2**11  # a kernel would wait too often to read a longer query from host memory


class PinnedStatus:
    """Pinned host memory that kernels write two int32 to for each query, which spares a copy.

    A *verdict* is 0 for a good query and 1 for a bad one. A *report* is a count, usually of the query's candidates.
    Kernels are given the addresses `verdicts_at` and `reports_at`.
    """

    def __init__(self, size: int) -> None:
        self._memory = _pinned(2 * size, torch.int32).view(2, size)
        self.size, (self.verdicts, self.reports) = size, self._memory.numpy()
        self.verdicts_at, self.reports_at = self._memory[0].data_ptr(), self._memory[1].data_ptr()

    def all_good(self, batch: int) -> bool:
        """Whether the first `batch` queries have all been checked and found good."""
        return not np.count_nonzero(self.verdicts[:batch])

    def check(self, batch: int) -> None:
        """Raise BadQuery unless the first `batch` queries were found good."""
        if not self.all_good(batch):
            raise BadQuery

    def total(self, count: int) -> int:
        """The sum of the first `count` reports."""
        return int(np.add.reduce(self.reports[:count], dtype=np.int64))

    def candidates(self, batch: int) -> float:
        """The mean of the first `batch` reports."""
        return self.total(batch) / batch


class PinnedStaging:
    """Pinned host memory for a few NumPy queries and their hits. Kernels use it in place, which spares three copies."""

    def __init__(self) -> None:
        self._memory = [_pinned(STAGED_ITEMS, kind) for kind in (torch.float32, torch.float32, torch.int64)]
        self._queries, self._scores, self._ids = (part.numpy() for part in self._memory)
        self.queries_at, self.scores_at, self.ids_at = (part.data_ptr() for part in self._memory)

    @staticmethod
    def takes(queries: Array, k: int) -> bool:
        """Whether these queries are a NumPy array that fits, with k hits for each."""
        if type(queries) is not np.ndarray:
            return False
        batch, dim = queries.shape
        return bool(dim <= STAGED_DIM and batch * max(dim, k) <= STAGED_ITEMS)

    def put(self, queries: Array) -> None:
        with np.errstate(all="ignore"):
            self._queries[: queries.size].reshape(queries.shape)[:] = queries

    def hits(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Copies of the scores and ids that the kernels wrote."""
        count = math.prod(shape)
        return self._scores[:count].reshape(shape).copy(), self._ids[:count].reshape(shape).copy()


def _pinned(size: int, kind: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=kind, device="cpu", pin_memory=not INTERPRETED)


class Workspace:
    """A GPU, and the memory that each thread keeps for its calls on it."""

    def __init__(self, device: torch.device, target: GpuTarget) -> None:
        self.device, self.target, self._local = device, target, threading.local()
        self._floats, self._longs = (torch.empty(0, dtype=kind, device=device) for kind in (torch.float32, torch.int64))

    def new_hits(self, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """Empty scores and ids. Making a tensor like another is twice as quick as naming its type and device."""
        return self._floats.new_empty(shape), self._longs.new_empty(shape)

    def wait(self) -> None:
        """Return when the kernels that are queued on the current stream have finished."""
        if not INTERPRETED:
            torch.accelerator.current_stream(self.device.index).synchronize()

    def scratch(self, stream: int, size: int) -> torch.Tensor:
        """At least `size` bytes.

        A thread reuses a small scratch while it stays on one stream, whose order makes that safe.
        """
        if size > KEPT_BYTES:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if getattr(self._local, "stream", None) != stream:
            self._local.scratch = torch.empty(KEPT_BYTES, dtype=torch.uint8, device=self.device)
            self._local.stream = stream
        return self._local.scratch  # type: ignore[no-any-return]

    def pinned_status(self, batch: int = MIN_STATUS) -> PinnedStatus:
        """This thread's status memory, with entries for at least `batch` queries."""
        status: PinnedStatus | None = getattr(self._local, "status", None)
        if status is None or status.size < batch:
            status = self._local.status = PinnedStatus(max(batch, MIN_STATUS))
        return status

    def pinned_staging(self) -> PinnedStaging:
        """This thread's staging memory."""
        if not hasattr(self._local, "staging"):
            self._local.staging = PinnedStaging()
        return self._local.staging  # type: ignore[no-any-return]
