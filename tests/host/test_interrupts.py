"""Ctrl-C abandons long work and leaves an index as it was. No signal handler or fork makes a write hang."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import PATIENCE, Model, gaussian, in_forked_child

from sluicedb import IVFPQ, Index, SparseIndex, TextIndex


def press():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.compiled
@pytest.mark.parametrize("step", ["assign", "squares", "sketch"])
@pytest.mark.parametrize("count", [2, 3000], ids=["in place", "growing"])
def test_an_interrupted_write_changes_nothing(device, rng, monkeypatch, step, count):
    rows, more = gaussian(rng, 300), gaussian(rng, count)
    index = Index.build(rows, device=device)
    backend = index._version.backend
    run = getattr(backend, step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, step, lambda *arguments: (run(*arguments), press())[0])
        index.add(more)
    model = Model(rows, "cosine")
    model.assert_describes(index, more[:2])
    index.add(more)
    model.add(more).assert_describes(index, more[:2], 5)


@pytest.fixture(params=[Index, IVFPQ, SparseIndex, TextIndex], ids=lambda kind: kind.__name__)
def index_and_rows(request):
    """An index of three rows, and those rows."""
    rows = {SparseIndex: [{1: 1}, {2: 1}, {3: 1}], TextIndex: ["owl", "barn", "nest"]}.get(request.param, np.eye(3))
    return request.param.build(rows, device="cpu"), rows


class FirstRow:
    """Row 0, as an array that calls back when a write reads it, which is while that write holds the lock."""

    def __init__(self, callback):
        self._callback = callback

    def __array__(self, dtype=None, copy=None):
        self._callback()
        return np.array([0])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_write_from_a_signal_handler_during_another_is_refused(index_and_rows):
    index, rows = index_and_rows

    def write_twice_at_once():
        signal.signal(signal.SIGUSR1, lambda *_: index.add(rows))
        with pytest.raises(RuntimeError, match="already writing"):
            index.remove(FirstRow(lambda: signal.raise_signal(signal.SIGUSR1)))
        return len(index), index.add(rows)

    assert in_forked_child(write_twice_at_once) == ((3, range(3, 6)), 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_refused_inner_write_leaves_the_outer_one_whole(index_and_rows):
    index, rows = index_and_rows

    def write_inside():
        for _ in range(2):
            with pytest.raises(RuntimeError, match="already writing"):
                index.add(rows)

    def write_outside():
        index.remove(FirstRow(write_inside))
        return len(index), index.row_count

    assert in_forked_child(write_outside) == ((2, 3), 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_write_in_progress_holds_up_other_threads_but_not_a_forked_child(index_and_rows):
    (index, rows), inside, release = index_and_rows, threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(index.remove, FirstRow(lambda: (inside.set(), release.wait(PATIENCE))))
            assert inside.wait(PATIENCE)
            assert in_forked_child(lambda: (index.add(rows), len(index))) == ((range(3, 6), 6), 0)
            second = pool.submit(index.add, rows)
            with pytest.raises(TimeoutError):
                second.result(0.05)
        finally:
            release.set()
        first.result(PATIENCE)
        assert (second.result(PATIENCE), len(index)) == (range(3, 6), 5)
