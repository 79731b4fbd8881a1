"""Keys that rank rows, and the binary heap in which a search keeps a query's best k of them.

A key packs a float32 similarity and a row into one int64. A lower key is a better hit, so sorting keys gives the order
of the results, ties included. The heap has its worst key at index 0, and starts full of UNFILLED.
"""

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.host.jit import helper, kernel

UNFILLED = np.iinfo(np.int64).max  # worse than the key of any row


@helper
def rank_key(similarity: float, row: int) -> int:
    """One int64 that is lower for a higher float32 similarity, then for a lower row.

    The row is in the low 32 bits, and the bits of minus the similarity are above it. Read as integers, negative floats
    are in reverse order, so their low 31 bits are flipped. Doing that again undoes it.
    """
    bits = np.int64(np.float32(np.float32(0) - np.float32(similarity)).view(np.int32))  # both zeros give +0.0
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | row  # type: ignore[return-value]


@helper
def key_similarity(key: int) -> float:
    """The float32 similarity that a key was made from."""
    bits = key >> 32
    return np.float32(0) - np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)  # type: ignore[return-value]


@helper
def split_key(key: int, negate: bool) -> tuple[float, int]:
    """A key's score and row. Set `negate` under l2, where the score is minus the similarity."""
    similarity = key_similarity(key)
    return np.float32(0) - similarity if negate else similarity, key & 0x7FFFFFFF  # type: ignore[return-value]


@helper
def replace_worst(heap: Array, size: int, key: int) -> None:
    """Put a key in place of the worst one in a heap of `size` keys, and sift it down."""
    parent = 0
    while True:
        child = 2 * parent + 1
        if child >= size:
            break
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] <= key:
            break
        heap[parent], parent = heap[child], child
    heap[parent] = key


@helper
def offer(heap: Array, similarity: float, row: int) -> None:
    """Put a row in a heap if it is better than the worst there."""
    key = rank_key(similarity, row)
    if key < heap[0]:
        replace_worst(heap, len(heap), key)


@kernel
def unpack_keys(keys: Array, k: int, negate: bool, scores: Array, ids: Array) -> None:
    """Split the first k columns of `keys` into `scores` and `ids`, which may be `keys` itself. UNFILLED is padding."""
    padding = np.float32(np.inf if negate else -np.inf), np.int64(-1)
    for q in range(len(keys)):
        for i in range(k):
            scores[q, i], ids[q, i] = padding if keys[q, i] == UNFILLED else split_key(keys[q, i], negate)
