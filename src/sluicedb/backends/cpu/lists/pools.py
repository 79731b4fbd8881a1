"""Each query's best rows so far: a pool of keys that is cut back to about k whenever it fills.

That takes constant time for each key, as a heap would not. Keys here are higher for better, and distinct. A pool is a
row of an int64 array, and zeros make an empty one. Threads may share it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.selection.heap import key_similarity, rank_key, split_key
from sluicedb.backends.cpu.selection.kth_key import find_threshold
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import atomic_exchange
from sluicedb.host.jit import Integer, helper, inlined_helper, kernel

COUNT, FLOOR, LOCK, KEYS = range(4)  # at least k keys reach the floor, which is stored with its sign bit flipped
FEW = 20  # so many keys are sooner kept in order, with the floor at the last
SIGN, TOP = -(2**63), 2**63 - 1

Flag = bool | np.bool_  # as with `Integer`, a literal would be compiled for again


def new_pools(count: int, k: int) -> NDArray[np.int64]:
    return np.zeros((count, KEYS + 2 * k), np.int64)


@helper
def wanted(pool: Array) -> int:
    """Its k."""
    return (len(pool) - KEYS) // 2


@helper
def assured(pool: Array) -> float:
    """A similarity that k rows are known to reach."""
    return np.float64(key_similarity(~(pool[FLOOR] ^ SIGN))) if pool[FLOOR] else -math.inf


@inlined_helper
def offer(pool: Array, similarity: float, row: Integer, shared: Flag) -> bool:
    """Returns whether the floor may have risen."""
    key, k, risen = ~rank_key(similarity, row), wanted(pool), False
    if key >= pool[FLOOR] ^ SIGN:
        _lock(pool, shared)
        count = pool[COUNT]
        if k <= FEW:
            for i in range(KEYS, KEYS + count):
                pool[i], key = max(pool[i], key), min(pool[i], key)
        pool[np.uint64(KEYS + count)], pool[COUNT] = key, count + 1
        if k <= FEW and count + 1 >= k:
            pool[COUNT], pool[FLOOR], risen = k, max(pool[KEYS + k - 1], pool[FLOOR] ^ SIGN) ^ SIGN, True
        elif count + 1 == 2 * k:
            risen = True
            _cut(pool, np.int64(1))
        _unlock(pool, shared)
    return risen


@helper
def settle(pool: Array, shared: Flag) -> None:
    """Raise the floor as far as it will go."""
    _lock(pool, shared)
    _cut(pool, np.int64(0))
    _unlock(pool, shared)


@helper
def _lock(pool: Array, shared: Flag) -> None:
    while shared and atomic_exchange(pool, LOCK, 1):
        pass


@helper
def _unlock(pool: Array, shared: Flag) -> None:
    if shared:
        atomic_exchange(pool, LOCK, 0)


@helper
def _cut(pool: Array, quarters: Integer) -> None:
    """Keep k keys, and at most so many quarters more."""
    k, keys, kept = wanted(pool), pool[KEYS:], 0
    if pool[COUNT] >= k:
        floor = find_threshold(keys, pool[COUNT], k, k + quarters * k // 4, np.int64(TOP))[0]
        for i in range(pool[COUNT]):
            keys[np.uint64(kept)] = key = keys[i]
            kept += key >= floor
        pool[COUNT], pool[FLOOR] = kept, max(floor, pool[FLOOR] ^ SIGN) ^ SIGN


@kernel
def _level(pools: Array) -> int:
    """Pad the pools to one count, and return it."""
    most = 0
    for q in range(len(pools)):
        if pools[q, COUNT] > 64:
            _cut(pools[q], np.int64(1))
        most = max(most, pools[q, COUNT])
    for q in range(len(pools)):
        for i in range(pools[q, COUNT], most):
            pools[q, KEYS + i] = SIGN
    return most


@kernel
def _split(pools: Array, most: int, negate: bool, scores: Array, ids: Array) -> None:
    for q in range(len(pools)):
        found = min(pools[q, COUNT], ids.shape[1])
        for i in range(found):
            scores[q, i], ids[q, i] = split_key(~pools[q, KEYS + most - 1 - i], negate)
        for i in range(found, ids.shape[1]):
            scores[q, i], ids[q, i] = math.inf if negate else -math.inf, -1


def emit(pools: Array, metric: str, scores: Array, ids: Array) -> None:
    """Write out each pool's hits in order, and pad."""
    most = _level(pools)
    pools[:, KEYS : KEYS + most].sort()
    _split(pools, most, metric == "l2", scores, ids)
