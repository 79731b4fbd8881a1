"""Ctrl-C abandons long work, and leaves an index as it was."""

import os
import signal
import threading

import pytest
from helpers import Model, gaussian

from sluicedb import Index
from sluicedb.backends.cpu import threads


def press():
    os.kill(os.getpid(), signal.SIGINT)


def test_long_kernels_are_told_to_stop_and_are_waited_for():
    first, started, stopped = threading.Lock(), [], []

    def kernel(cursor):
        assert threading.current_thread() is not threading.main_thread()
        started.append(True)
        threading.Event().wait(0.1)  # for the other threads to start
        if first.acquire(blocking=False):
            press()
        for _ in range(3000):
            if cursor[0] >= threads.STOP:
                return stopped.append(True)
            threading.Event().wait(0.01)

    with pytest.raises(KeyboardInterrupt):
        threads.share(kernel, threads.LONG_NS)
    assert len(stopped) == len(started) > 0


@pytest.mark.compiled
@pytest.mark.parametrize("step", ["assign", "squares", "sketch"])
@pytest.mark.parametrize("count", [2, 3000], ids=["in place", "growing"])
def test_an_interrupted_write_changes_nothing(device, rng, monkeypatch, step, count):
    rows, more = gaussian(rng, 300), gaussian(rng, count)
    index = Index.build(rows, device=device)
    backend = index._state.backend
    run = getattr(backend, step)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, step, lambda *arguments: (run(*arguments), press())[0])
        index.add(more)
    model = Model(rows, "cosine")
    model.assert_describes(index, more[:2])
    index.add(more)
    model.add(more).assert_describes(index, more[:2], 5)
