"""Dask clusters of real processes, which listen on loopback only."""

from contextlib import contextmanager

import numpy as np
import pytest
from helpers import PATIENCE, gaussian


@contextmanager
def started(workers):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            processes=True, host="127.0.0.1", dashboard_address=None, n_workers=workers, threads_per_worker=1
        ) as cluster,
        distributed.Client(cluster, set_as_default=False, timeout=PATIENCE) as client,
    ):
        yield client


def tied(rng, count, dtype="float32"):
    """Rows of which each has several exact copies, scattered over all shards."""
    return gaussian(rng, count // 6, dtype=dtype)[rng.integers(count // 6, size=count)]


def assert_same_pairs(found, want):
    for name, got, wanted in zip(want._fields, found, want, strict=True):
        np.testing.assert_array_equal(got, wanted, err_msg=name, strict=True)
