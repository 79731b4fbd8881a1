"""Which sketches a build makes. Trouble in learning a basis must neither fail it nor change an answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_exact

from sluicedb import Index
from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import SearchJob, Table
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit, pca
from sluicedb.dense.snapshot import version_of

DIM = 96


@pytest.fixture
def rows(rng, monkeypatch):
    """A few rows that get a PCA sketch."""
    monkeypatch.setattr(pca, "MIN_ROWS_PER_DIM", 1)
    return (rng.standard_normal((300, DIM)) * 0.9 ** np.arange(DIM)).astype(np.float32)


def test_too_little_memory_to_learn_leaves_the_other_sketches(device, rows, monkeypatch):
    xp = choose(device)[0].xp

    def run_out(_):
        raise MemoryError if xp is np else xp.OutOfMemoryError

    monkeypatch.setattr(xp.linalg, "eigh", run_out)
    index = Index.build(rows, device=device)
    assert audit.tiers(index) == (Tier.EXACT, Tier.FLOAT, Tier.INT8, Tier.INT4)
    assert_exact(index, rows, rows[:2], 3)


def test_threads_take_turns_at_torchs_solver(device, rows, monkeypatch):
    """If two threads make the first call on a GPU, torch raises "lazy wrapper should be called at most once"."""
    backend = choose(device)[0]
    if backend.xp is np:
        pytest.skip("NumPy's solver needs no lock")
    meeting, eigh = threading.Barrier(2), backend.xp.linalg.eigh

    def alone(matrix):
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait(timeout=0.5)
        return eigh(matrix)

    def learn(_):
        table = Table(VectorSpec(DIM, "dot", "float32"), None, None, None, None, backend.put(np.zeros(DIM)))
        return pca.learn(backend, table, lambda slots: backend.put(rows[slots].astype(np.float64)), len(rows), 2)

    monkeypatch.setattr(backend.xp.linalg, "eigh", alone)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(learn, range(2)))


def test_floating_point_flags_that_the_solver_sets_are_ignored(rows, monkeypatch):
    eigh = np.linalg.eigh

    def noisy(matrix):
        np.divide(1.0, 0.0)
        return eigh(matrix)

    monkeypatch.setattr(np.linalg, "eigh", noisy)
    with np.errstate(all="raise"):
        assert Tier.PCA_1 in audit.tiers(Index.build(rows, device="cpu"))


def test_a_basis_whose_limits_are_not_finite_is_not_used(device, rows, monkeypatch):
    """A faulty matrix product can leave NaN there, and then no row would reach any threshold."""
    limits = pca._plane_limits
    monkeypatch.setattr(pca, "_plane_limits", lambda *sums: limits(*sums)._replace(error=np.nan))
    assert_exact(Index.build(rows, device=device), rows, rows[:2], 3)


def test_on_the_cpu_the_host_is_the_device(rows):
    indexes = [Index.build(rows, device="cpu", vectors_on=place) for place in ("device", "host")]
    job = SearchJob(slots=10**6, eligible=10**6, batch=1, k=10)
    on_device, on_host = ((audit.tiers(index), version_of(index).planner.plan(job)) for index in indexes)
    assert on_host == on_device
