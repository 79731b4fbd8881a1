"""Copy and convert arrays. Threads share a large copy, which on one core would be half the time of a build."""

import numpy as np

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.host import threads
from sluicedb.host.buffers import as_read_only
from sluicedb.host.intrinsics import claims
from sluicedb.host.parallel_kernel import parallel_kernel

SPAN = 2**21  # bytes that a thread claims at a time: a huge page, so that few threads wait for another's page fault
MIN_SHARED_BYTES = 4 * SPAN


def assign(target: Array, source: Array) -> None:
    """See `Backend.assign`. The two must not overlap."""
    values = to_numpy(source)
    if values.dtype != target.dtype:
        with np.errstate(all="ignore"):
            target[...] = values.astype(np.float32, copy=False)
    elif target.nbytes >= MIN_SHARED_BYTES and _are_alike(target, values):
        given = as_read_only(values.reshape(-1).view(np.uint8)), np.asarray(target).reshape(-1).view(np.uint8)
        threads.run_parallel(_copy_bytes, given, target.nbytes / 4, target.nbytes // SPAN)
    else:
        target[...] = values


def _are_alike(target: Array, values: Array) -> bool:
    """Whether two arrays of one type hold their values in the same order, without gaps."""
    return bool(target.shape == values.shape and target.flags.carray and values.flags.c_contiguous)


@parallel_kernel
def _copy_bytes(cursor: Array, source: Array, target: Array) -> None:
    for start in claims(cursor, len(target), SPAN):
        given, out = source[start : start + SPAN], target[start : start + SPAN]
        for at in range(len(out)):
            out[at] = given[at]
