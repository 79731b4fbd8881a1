"""Measure the rows of a matrix, and scale them to unit length."""

import math

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import squared_norm
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.buffers import as_numba_dtype
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.jit import kernel

MEASURED_SPAN, SCALED_SPAN = 1024, 256  # rows that a thread claims at a time


@kernel
def _squared_norms(cursor: Array, vectors: Array, out: Array) -> None:
    while True:
        start = fetch_add(cursor, MEASURED_SPAN)
        if start >= len(vectors):
            break
        for row in range(start, min(start + MEASURED_SPAN, len(vectors))):
            out[row] = squared_norm(vectors, row)


def squared_norms(vectors: Array) -> Array:
    """Each row's squared norm in float64, summed in the order of `exact_score`."""
    out, stored = np.empty(len(vectors)), as_numba_dtype(vectors)
    threads.run_parallel(lambda cursor: _squared_norms(cursor, stored, out), vectors.size / 4)
    return out


@kernel
def _normalise(cursor: Array, vectors: Array) -> None:
    while True:
        start = fetch_add(cursor, SCALED_SPAN)
        if start >= len(vectors):
            break
        for row in range(start, min(start + SCALED_SPAN, len(vectors))):
            squares, values = squared_norm(vectors, row), vectors[row]
            if squares > 0:
                scale = 1 / math.sqrt(squares)
                for column in range(len(values)):
                    values[column] = np.float64(values[column]) * scale


def normalise(vectors: Array) -> None:
    """Scale float32, contiguous, writeable rows to unit length in place. A row that is zero or holds NaN is skipped."""
    threads.run_parallel(lambda cursor: _normalise(cursor, vectors), vectors.size / 4)
