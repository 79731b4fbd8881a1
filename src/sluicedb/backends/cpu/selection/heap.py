"""Each query's best rows so far: a heap of keys, shared by all threads under a lock of its own."""

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.host.jit import helper, kernel

UNFILLED = np.iinfo(np.int64).max


@helper
def rank_key(similarity: float, row: int) -> int:
    """One int64 that is lower for a higher float32 similarity, then for a lower row."""
    bits = np.int64(np.float32(np.float32(0) - np.float32(similarity)).view(np.int32))  # both zeros give +0.0
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | row  # type: ignore[return-value]


@helper
def key_similarity(key: int) -> float:
    bits = key >> 32
    return np.float32(0) - np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)  # type: ignore[return-value]


@helper
def replace_worst(heap: Array, size: int, key: int) -> None:
    at = 0
    while True:
        child = 2 * at + 1
        if child >= size:
            break
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] <= key:
            break
        heap[at], at = heap[child], child
    heap[at] = key


@helper
def split_key(key: int, negate: bool) -> tuple[float, int]:
    """A score and a row."""
    similarity = key_similarity(key)
    return np.float32(0) - similarity if negate else similarity, key & 0x7FFFFFFF  # type: ignore[return-value]


@kernel
def unpack(keys: Array, k: int, negate: bool, scores: Array) -> None:
    """Split the first k columns of keys into scores and, in place, rows."""
    for q in range(len(keys)):
        for i in range(k):
            scores[q, i], keys[q, i] = split_key(keys[q, i], negate)
