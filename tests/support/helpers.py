"""Bit-for-bit comparison with the reference, and the other things that several test files need."""

import multiprocessing
import os
import subprocess
import sys
import traceback
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from sluicedb import Index, reference
from sluicedb.backends.cpu.dense import costs, search
from sluicedb.core.bounds import Tier
from sluicedb.dense import audit

METRICS = ["cosine", "dot", "l2"]
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# Every width compiles GPU kernels of its own, so most tests share this one. No tile or vector length divides it.
WIDTH = 70

# How long to wait for a thread or a process before calling it hung.
PATIENCE = 300

WINDOWS = sys.platform == "win32"


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


needs_fork = not_on_windows("Windows cannot fork")


def compiled(*values):
    """Parameters that the interpreter leaves out."""
    return pytest.param(*values, marks=pytest.mark.compiled)


def gaussian(rng, count, width=WIDTH, dtype="float32"):
    return rng.standard_normal((count, width), dtype=np.float32).astype(DTYPES[dtype], copy=False)


def mask_of(rows, length):
    mask = np.zeros(length, bool)
    mask[rows] = True
    return mask


def expected(vectors, queries, k, metric, eligible=None, live=None):
    """The reference's scores and ids, padded to min(k, live rows). A query that repeats is scored once."""
    distinct, position = np.unique(np.asarray(queries, np.float32), axis=0, return_inverse=True)
    scores, ids = reference.search(vectors, distinct, k, metric, eligible)
    padding = [(0, 0), (0, min(k, len(vectors) if live is None else live) - ids.shape[1])]
    scores = np.pad(scores, padding, constant_values=np.inf if metric == "l2" else -np.inf)
    return scores[position], np.pad(ids, padding, constant_values=-1)[position]


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def assert_same(hits, want, note=""):
    """Equal shapes, types, ids and score bits."""
    scores, ids = map(on_host, hits)
    want_scores, want_ids = map(on_host, want)
    np.testing.assert_array_equal(ids, want_ids, err_msg=f"ids {note}", strict=True)
    np.testing.assert_array_equal(scores, want_scores, err_msg=f"scores {note}", strict=True)
    np.testing.assert_array_equal(np.signbit(scores), np.signbit(want_scores), err_msg=f"signs of zeros {note}")


def plans(index):
    """Yield a name for each way to search, with that way in force: the planner's choice, then each tier."""
    yield "as planned"
    for tier in audit.tiers(index):
        with audit.forced(index, tier):
            yield f"under {tier.name}"
            if index.device == "cpu" and tier != Tier.EXACT:
                with mock.patch.object(search, "route", other_route):
                    yield f"under {tier.name}, by the other route"


def other_route(spec, job, plan):
    """A two-pass search where the CPU would scan, and a scan where it would make two passes."""
    route = costs.route(spec, job, plan)
    return route._replace(two_pass_batch=0 if route.two_pass_batch or job.filter_kind else min(job.batch, 8), workers=2)


def assert_answers(index, queries, k, want, **filters):
    """Every plan gives `want` for this batch."""
    for plan in plans(index):
        hits = index.search(queries, k, **filters)
        assert_same(hits, want, f"{plan}, k={k}")
        np.testing.assert_array_equal(on_host(hits.counts), (on_host(want[1]) >= 0).sum(axis=1), err_msg=plan)


def assert_exact(index, vectors, queries, k, eligible=None, **filters):
    """Every plan gives the reference's answer over the eligible rows of `vectors`, which are as stored."""
    assert_answers(index, queries, k, expected(vectors, queries, k, index.metric, eligible, len(index)), **filters)


def drifted(old, new, metric, device):
    """An index of `old` then `new`, with its centre chosen before `new`, which must be the much shorter, was seen."""
    index = Index.build(old[:1], metric, device=device)
    index.add(old[1:])  # growing leaves spare capacity
    size = index.memory().total
    index.add(new[:1])
    index.add(new[1:])
    assert index.memory().total == size, "the index grew again, and may have chosen a new centre"
    return index


class Model:
    """What an index should hold, in plain arrays. Each write returns a new model, so an old one models a snapshot."""

    def __init__(self, vectors, metric, live=None):
        self.vectors, self.metric = vectors, metric
        self.live = np.ones(len(vectors), bool) if live is None else live

    def add(self, vectors):
        live = np.concatenate([self.live, np.ones(len(vectors), bool)])
        return Model(np.concatenate([self.vectors, vectors]), self.metric, live)

    def update(self, rows, vectors):
        changed = self.vectors.copy()
        changed[rows] = vectors
        return Model(changed, self.metric, self.live)

    def remove(self, rows):
        return Model(self.vectors, self.metric, self.live & ~mask_of(rows, len(self.live)))

    def search(self, queries, k, allowed=True):
        return expected(self.vectors, queries, k, self.metric, self.live & allowed, int(self.live.sum()))

    def assert_describes(self, index, queries, k=None):
        """The counts and the planned search agree. Without k every live row is compared."""
        assert (len(index), index.row_count) == (self.live.sum(), len(self.live))
        k = k or len(self.live) + 1
        assert_same(index.search(queries, k), self.search(queries, k))


def in_forked_child(work):
    """Run work() in a fork of this process. Returns its result (None if it died) and its exit code."""
    if WINDOWS:
        pytest.skip("Windows cannot fork")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report():
        try:
            sender.send((work(), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    child = context.Process(target=report)
    child.start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE), "the child hung"
        try:
            result, failure = receiver.recv()
        except EOFError:
            result = failure = None
        child.join(PATIENCE)
    finally:
        child.kill()
        receiver.close()
    assert failure is None, failure
    return result, child.exitcode


def run_python(code, *arguments, timeout=PATIENCE, **environment):
    """The last line that `code` prints in a new process."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TRITON_INTER"))}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout.splitlines()[-1]
