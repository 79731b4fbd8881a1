"""The CPU's scratch pool lends buffers to one borrower at a time, and keeps only a bounded amount."""

import numpy as np
import pytest

from sluicedb.backends.cpu.runtime import scratch
from sluicedb.host import threads


def new_bytes(count):
    return (np.empty(0), (np.empty(count, np.uint8),))


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(scratch, "_idle", {})


@pytest.mark.parametrize(("size", "reused"), [(scratch.MAX_KEPT_BYTES, True), (scratch.MAX_KEPT_BYTES + 1, False)])
def test_only_small_buffers_are_reused(size, reused):
    with scratch.borrow(new_bytes, size) as first:
        pass
    with scratch.borrow(new_bytes, size) as second, scratch.borrow(new_bytes, size) as third:
        assert (second is first) == reused
        assert third is not second


def test_the_buffers_of_many_callers_threads_are_not_all_kept():
    leases = [scratch.borrow(new_bytes, scratch.MAX_KEPT_BYTES) for _ in range(9)]
    for lease in leases:
        with lease as own:
            own.addresses(threads.CORES)
    kept = sum(lease.nbytes for leases in scratch._idle.values() for lease in leases)
    assert 0 < kept <= scratch.MAX_KEPT_BYTES * (threads.CORES + 4)


def test_buffers_that_an_error_may_have_left_dirty_are_dropped():
    with pytest.raises(KeyboardInterrupt), scratch.borrow(new_bytes, 8) as first:
        raise KeyboardInterrupt
    with scratch.borrow(new_bytes, 8) as second:
        assert second is not first


@pytest.mark.parametrize("largest", [100, scratch.MAX_KEPT_BYTES])
def test_the_pool_stays_small(largest):
    for size in range(largest - 100, largest):
        with scratch.borrow(new_bytes, size):
            pass
        assert len(scratch._idle) <= scratch.MAX_KEYS + 1
        kept = sum(lease.nbytes for leases in scratch._idle.values() for lease in leases)
        assert kept <= scratch.MAX_KEPT_BYTES * (threads.CORES + 4)
