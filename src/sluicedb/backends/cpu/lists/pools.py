"""Collect a query's best k rows in a *pool*: an unordered buffer of keys that is cut back to about k when it fills.

That takes constant time for each key, as a heap would not, which matters for large k. A pool is one row of an int64
array: a header, then capacity for 2 k keys. A row of zeros is an empty pool. Threads may share one, by a spin lock.

Keys here are the complements of those of `selection.heap`, so they are higher for better rows. They are distinct.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.selection.heap import key_similarity, rank_key, split_key
from sluicedb.backends.cpu.selection.kth_key import find_threshold
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import atomic_exchange
from sluicedb.host.jit import Integer, helper, inlined_helper, kernel

# The header. At least k keys reach the THRESHOLD, which is stored with its sign bit flipped so that 0 is the lowest.
COUNT, THRESHOLD, LOCK, KEYS = range(4)
MAX_SORTED = 20  # up to this k, it is faster to keep the keys sorted, with the threshold at the last
SIGN, MAX_KEY = -(2**63), 2**63 - 1

Flag = bool | np.bool_  # as with `Integer`, Numba would compile again for a literal


def new_pools(count: int, k: int) -> NDArray[np.int64]:
    return np.zeros((count, KEYS + 2 * k), np.int64)


@helper
def k_of(pool: Array) -> int:
    return (len(pool) - KEYS) // 2


@helper
def threshold_of(pool: Array) -> float:
    """A similarity that k of the pool's rows are known to reach, or minus infinity."""
    return np.float64(key_similarity(~(pool[THRESHOLD] ^ SIGN))) if pool[THRESHOLD] else -math.inf


@inlined_helper
def offer(pool: Array, similarity: float, row: Integer, shared: Flag) -> bool:
    """Add a row if it reaches the pool's threshold. Returns whether that threshold may have risen."""
    key, k, risen = ~rank_key(similarity, row), k_of(pool), False
    if key >= pool[THRESHOLD] ^ SIGN:
        while shared and atomic_exchange(pool, LOCK, 1):
            pass
        count = pool[COUNT]
        if k <= MAX_SORTED:
            for i in range(KEYS, KEYS + count):
                pool[i], key = max(pool[i], key), min(pool[i], key)
        pool[np.uint64(KEYS + count)], pool[COUNT] = key, count + 1
        if k <= MAX_SORTED and count + 1 >= k:
            pool[COUNT], pool[THRESHOLD], risen = k, max(pool[KEYS + k - 1], pool[THRESHOLD] ^ SIGN) ^ SIGN, True
        elif count + 1 == 2 * k:
            risen = True
            trim(pool, np.int64(1))
        if shared:
            atomic_exchange(pool, LOCK, 0)
    return risen


@helper
def trim(pool: Array, quarters: Integer) -> None:
    """Raise the threshold until k keys, and at most so many `quarters` of k more, are left. It takes no lock."""
    k, keys, kept = k_of(pool), pool[KEYS:], 0
    if pool[COUNT] >= k:
        threshold = find_threshold(keys, pool[COUNT], k, k + quarters * k // 4, np.int64(MAX_KEY))[0]
        for i in range(pool[COUNT]):
            keys[np.uint64(kept)] = key = keys[i]
            kept += key >= threshold
        pool[COUNT], pool[THRESHOLD] = kept, max(threshold, pool[THRESHOLD] ^ SIGN) ^ SIGN


@kernel
def _pad_to_longest(pools: Array) -> int:
    """Trim the large pools, pad all with the lowest key to the length of the longest, and return that length."""
    longest = 0
    for q in range(len(pools)):
        if pools[q, COUNT] > 64:
            trim(pools[q], np.int64(1))
        longest = max(longest, pools[q, COUNT])
    for q in range(len(pools)):
        for i in range(pools[q, COUNT], longest):
            pools[q, KEYS + i] = SIGN
    return longest


@kernel
def _unpack(pools: Array, length: int, negate: bool, scores: Array, ids: Array) -> None:
    """Turn pools whose first `length` keys are in rising order into padded scores and ids."""
    for q in range(len(pools)):
        found = min(pools[q, COUNT], ids.shape[1])
        for i in range(found):
            scores[q, i], ids[q, i] = split_key(~pools[q, KEYS + length - 1 - i], negate)
        for i in range(found, ids.shape[1]):
            scores[q, i], ids[q, i] = math.inf if negate else -math.inf, -1


def write_hits(pools: Array, metric: str, scores: Array, ids: Array) -> None:
    """Write each pool's best rows to `scores` and `ids` [pools, k], best first and padded."""
    length = _pad_to_longest(pools)
    pools[:, KEYS : KEYS + length].sort()
    _unpack(pools, length, metric == "l2", scores, ids)
