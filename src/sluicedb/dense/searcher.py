"""A search that can run again and again without touching the host."""

import numpy as np

from sluicedb.backends.protocols.backend import SearchJob
from sluicedb.core.arrays import like
from sluicedb.core.errors import InputError
from sluicedb.core.filters import RowFilter
from sluicedb.core.results import Hits, empty_hits
from sluicedb.core.types import ArrayOrTensor, VectorsLike
from sluicedb.core.vectors import QueryBatch
from sluicedb.dense.planner import PILOT_BATCH
from sluicedb.dense.search import run_pilot
from sluicedb.dense.version import DenseVersion


class Searcher:
    """Searches one snapshot for a fixed batch size and k. Get one from `Index.searcher`.

    With queries and filters on the GPU it never waits for the device, so a CUDA graph can capture it. Each call
    overwrites the hits of the one before, so one thread at a time may use it.

    Attributes
    ----------
    batch, k : int
    status : int32 array of shape (batch,)
        1 for each bad query of the last call, which raises nothing and gets no hits, and otherwise 0.
    """

    def __init__(self, version: DenseVersion, batch: int, k: int) -> None:
        if not version.live:
            raise InputError("a searcher needs an index with at least one row, as it does not see later writes")
        self._version, self.batch, self.k = version, batch, min(k, version.live)
        backend, job = version.backend, SearchJob(version.slots, version.slots, batch, self.k)
        with backend.guard():
            # The plan cannot change later, so stored rows stand in for queries on any screen that is yet untried.
            rows = version.table.vectors[backend.put(np.arange(PILOT_BATCH) * version.slots // PILOT_BATCH)]
            plan = version.planner.plan_with_pilot(
                job, lambda pilot, plan: run_pilot(version, None, rows, pilot, plan), always=True
            )
            self._search = backend.repeatable(version.table, job, plan._replace(limit=0))
            self._hits = Hits(*empty_hits(backend, (batch, self.k)))
            self.status: ArrayOrTensor = backend.empty((batch,), "int32")
            self.status[:] = 0
            version.slot_mask(None, None)  # caches the live mask now, because making it waits for the device
            backend.wait()

    def __call__(
        self, queries: VectorsLike, *, exclude: RowFilter | None = None, only: RowFilter | None = None
    ) -> Hits:
        """Search for one batch.

        Parameters
        ----------
        queries : array of shape (batch, dim)
        exclude, only : row numbers, boolean mask of length `row_count`, or RowSet, optional
            Rows to leave out, and the only rows to consider. Row sets and masks on the device avoid a wait for it.

        Returns
        -------
        Hits
            Of shape (batch, k), padded.

        Raises
        ------
        InputError
            If `queries` has another shape.
        """
        version, query = self._version, QueryBatch(self._version.backend, self._version.spec, queries)
        if query.count != self.batch:
            raise InputError(f"this searcher takes {self.batch} queries at a time, not {query.count}")
        with version.backend.guard():
            self._search(version.slot_mask(exclude, only), query.batch, *self._hits, self.status)
            return Hits(like(self._hits.scores, queries), like(self._hits.ids, queries))

    search = __call__
