"""Where a GPU shares the host's memory, a copy of the rows on the host would halve what fits."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

from sluicedb import Index

pytestmark = pytest.mark.triton


def test_an_index_keeps_no_rows_on_the_host(device, rng, tmp_path):
    rows = rng.standard_normal((2000, 64), np.float32)
    Index.build(rows, device=device).save(tmp_path / "saved")  # whatever is cached for the process is cached now
    tracemalloc.start()
    try:
        given = rows.copy()
        source, built = weakref.ref(given), Index.build(given, device=device)
        del given
        loaded = Index.load(tmp_path / "saved", device=device)
        gc.collect()
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert source() is None
    assert sum(trace.size for trace in arrays.traces) < rows.nbytes / 20
    assert len(built) == len(loaded) == len(rows)
