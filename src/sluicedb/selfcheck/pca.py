"""Check the PCA tiers on made-up rows. They are too few to learn from, so they are made around a given basis."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from sluicedb import reference
from sluicedb.backends.protocols.backend import MAX_PLANES, PLANE, Backend, SearchJob, Sketch
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit, pca
from sluicedb.dense.placement import is_offloaded
from sluicedb.dense.planner import Planner
from sluicedb.dense.sketches import with_basis
from sluicedb.dense.snapshot import version_of
from sluicedb.dense.version import DenseVersion
from sluicedb.selfcheck.dense import DenseChecks, SearchCase, quick_check

DECAY = 0.97  # each component is this much smaller than the one before, down to FLOOR
FLOOR = 0.05
# A GPU would split a batch of less than 512 into passes, and so leave out the kernels for large ones.
QUICK_SEARCHES: tuple[SearchCase, ...] = ((2, 10, 1.0), (33, 300, 0.2), (512, 10, 0.9))


def first_use(backend: Backend, spec: VectorSpec, place: str, planes: tuple[int, ...]) -> str:
    """Check the kernels of PCA tiers that read so many `planes`, for this spec, with the vectors in `place`."""
    return quick_check(partial(PcaChecks, planes), backend, spec, place, QUICK_SEARCHES)


class PcaChecks(DenseChecks):
    """A small index whose PCA tiers read so many `planes`. A few of its rows are outliers."""

    def __init__(
        self, planes: tuple[int, ...], backend: Backend, spec: VectorSpec, rows: int, batch: int, place: str = "device"
    ) -> None:
        mixing = np.random.default_rng(1).standard_normal((spec.dim, min(spec.dim, planes[-1] * pca.KEPT - 1)))
        self._planes, self._components = list(planes), np.linalg.qr(mixing)[0]
        super().__init__(backend, spec, rows, batch, place)
        self.tiers = PCA_TIERS[: len(planes)]

    def _values(self, count: int, dim: int) -> Array:
        rng, kept = np.random.default_rng(0), self._components.shape[1]
        head = rng.standard_normal((count, kept)) * np.maximum(DECAY ** np.arange(kept), FLOOR)
        values = head @ self._components.T + (rng.standard_normal((count, dim)) * FLOOR * 4 + 2) / np.sqrt(dim)
        values[1::61] += rng.standard_normal((len(values[1::61]), dim))
        return values.astype(np.float32)

    def _sketched(self, version: DenseVersion) -> DenseVersion:
        """The PCA sketch is alone, or beside the 8-bit one, as in a large index."""
        backend, table = version.backend, version.with_sketches().table
        alone = table.spec.dim <= MAX_PLANES * PLANE and not is_offloaded(backend, table)
        kept: dict[Tier, Sketch] = {
            tier: sketch for tier, sketch in table.sketches.items() if tier != Tier.INT4 and not alone
        }
        table = replace(table, sketches=kept, bias=None if alone else table.bias)
        rows = np.delete(self.vectors, slice(1, None, 61), axis=0).astype(np.float64)
        if table.spec.metric == "cosine":
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        residuals = rows - to_numpy(table.centre)
        typical, shares = float(np.median((residuals**2).sum(1))), np.full(self._planes[-1], FLOOR)
        components = backend.put(np.ascontiguousarray(self._components))
        basis = pca.basis_of(backend, table, components, self._planes, shares, backend.put(residuals), typical)
        if basis is None:
            raise ArithmeticError("a product of orthogonal matrices is not orthogonal")
        table = with_basis(backend, table, basis, version.slots)
        return replace(version, table=table, planner=Planner(backend, table))

    def search(self, tier: Tier, searches: Iterable[SearchCase]) -> str:
        """Besides, a search that may give up on queries must either say that it did, or give the reference's hits."""
        searches, version = list(searches), version_of(self.index)
        fault = super().search(tier, searches)
        if version.table.vectors_on != "device":
            return fault
        batch, k, _ = searches[0]
        job = SearchJob(version.slots, version.slots, batch, k)
        with audit.forced(self.index, tier), self.backend.guard():
            plan = version.planner.plan(job)._replace(limit=1)
            found = self.backend.search(version.table, None, self.queries[:batch], job, plan, (batch, k), watch=True)
        found_ids, ids = to_numpy(found[1]), reference.best(self.true_scores[:batch], k, self.index.metric)[1]
        right = ((found_ids[:, 0] < 0) | (found_ids == ids).all(axis=1)).all()
        return fault or ("" if right else "a query that was given up is not marked so")
