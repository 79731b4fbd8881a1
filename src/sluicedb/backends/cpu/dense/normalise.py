"""Scale rows to unit length, in place."""

import math

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import squared_norm
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.jit import kernel

STEP = 256  # rows that a thread claims at a time


@kernel
def _normalise(cursor: Array, vectors: Array) -> None:
    while True:
        start = fetch_add(cursor, STEP)
        if start >= len(vectors):
            break
        for row in range(start, min(start + STEP, len(vectors))):
            squares, values = squared_norm(vectors, row), vectors[row]
            if squares > 0:
                scale = 1 / math.sqrt(squares)
                for column in range(len(values)):
                    values[column] = np.float64(values[column]) * scale


def normalise(vectors: Array) -> None:
    """`vectors` is float32, contiguous and writeable. A row that is zero or holds NaN stays as it is."""
    threads.share(lambda cursor: _normalise(cursor, vectors), vectors.size / 4)
