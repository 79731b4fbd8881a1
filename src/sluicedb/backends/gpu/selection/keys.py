"""Keys, which pack a score and a row in one int64, and the selection of the best keys by one program.

A higher key is a better hit: a higher score or, at an equal score, a lower row. The keys in a list are distinct.

The upper 32 bits are the similarity as an `ordered_int`. The lower 32 are MAX_ROW minus the row, which is the row with
its 31 bits inverted.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import Tile, device_function

MAX_ROW = tl.constexpr(2**31 - 1)
USUAL_BLOCK = tl.constexpr(1024)  # keys that a program selects among at a time
NO_KEY = tl.constexpr(-(2**63) + 2**32)  # padding, which is below every key


@device_function
def _flip_negatives(bits: Tile) -> Tile:
    """Turn the bits of float32 values into integers of the same order, or the other way.

    A negative float has its 31 bits of magnitude inverted, so that a larger magnitude gives a lower integer.
    """
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@device_function
def ordered_int(value: Tile) -> Tile:
    """An int32 that orders as a float32 does."""
    bits = _flip_negatives(value.to(tl.int32, bitcast=True))
    return tl.where(bits == -1, 0, bits)  # -0.0 ties with 0.0


@device_function
def float_of(ordered: Tile) -> Tile:
    """The float32 that an `ordered_int` stands for."""
    return _flip_negatives(ordered).to(tl.float32, bitcast=True)


@device_function
def pack_key(order: Tile, row: Tile) -> Tile:
    """One int64 that orders by a higher int32 `order`, and then by a lower row."""
    return (order.to(tl.int64) << 32) | (MAX_ROW - row)


@device_function
def rank_key(similarity: Tile, row: Tile) -> Tile:
    """The key of a row with this float32 similarity."""
    return pack_key(ordered_int(similarity), row)


@device_function
def key_similarity(key: Tile) -> Tile:
    """The float32 similarity in a key."""
    return float_of((key >> 32).to(tl.int32))


@device_function
def key_row(key: Tile) -> Tile:
    """The row in a key."""
    return MAX_ROW - (key & MAX_ROW)


@device_function
def lowest_bit(words: Tile) -> Tile:
    """The index of each int32's lowest set bit, which is the exponent of `words & -words` as a float32."""
    return ((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@device_function
def count_above(some: Tile, keys: Tile, count: Tile, STEP: tl.constexpr = USUAL_BLOCK // 8) -> Tile:
    """For each key in the tile `some`, how many of the `count` keys at the pointer `keys` are above it."""
    ahead = tl.zeros((some.shape[0], STEP), tl.int32)
    for start in range(0, count, STEP):
        at = start + tl.arange(0, STEP)[None, :]
        ahead += (tl.load(keys + at, at < count, NO_KEY) > some[:, None]).to(tl.int32)
    return tl.sum(ahead, 1)


@device_function
def bisect_threshold(keys: Tile, low: Tile, k: Tile, most: Tile) -> Tile:
    """Raise `low`, a threshold that k keys of a tile reach, until at most `most` reach it or it is the k-th best key.

    Returns the threshold, how many keys reach it and, if those are more than `most`, how many exceed it.

    `middle` is the mean of `low` and `high`, rounded down, in a form that cannot overflow.
    """
    high, reached = tl.max(keys), tl.sum((keys >= low).to(tl.int32))
    above = reached * 0
    while (reached > most) & (low < high):
        middle = (low & high) + ((low ^ high) >> 1)
        count = tl.sum((keys > middle).to(tl.int32))
        low, reached = tl.where(count >= k, middle + 1, low), tl.where(count >= k, count, reached)
        high, above = tl.where(count >= k, high, middle), tl.where(count >= k, above, count)
    return low, reached, above


@device_function
def find_threshold(keys: Tile, count: Tile, k: Tile, most: Tile, BLOCK: tl.constexpr = USUAL_BLOCK) -> Tile:
    """A threshold above NO_KEY that between k and `most` of the `count` keys at the pointer `keys` reach."""
    if count <= BLOCK:
        at = tl.arange(0, BLOCK)
        some = tl.load(keys + tl.minimum(at, count - 1))
        low, _, _ = bisect_threshold(tl.where(at < count, some, NO_KEY), tl.min(some), k, most)
    else:
        low = _split_threshold(keys, count, k, most, BLOCK)
    return low


@device_function
def _split_threshold(keys: Tile, count: Tile, k: Tile, most: Tile, BLOCK: tl.constexpr) -> Tile:
    """`find_threshold` for more keys than a tile holds. Each pass over them splits a range of keys 16 ways.

    The first range is where a sample of the keys says that the threshold lies.

    `first` and `last` are the ends of that range: the keys of the sample that rank MARGIN places after and before where
    the k-th best should fall. Their difference may pass 2^63, so it is divided by 16 with a shift whose sign bits are
    masked off.
    """
    sample = tl.load(keys + tl.arange(0, BLOCK).to(tl.int64) * count // BLOCK)
    MARGIN: tl.constexpr = BLOCK // 32 + 4
    rank = (tl.cast(k, tl.int64) * BLOCK // count).to(tl.int32)
    first, _, _ = bisect_threshold(sample, tl.min(sample), tl.minimum(rank + MARGIN, BLOCK), rank + 3 * MARGIN // 2)
    last, _, _ = bisect_threshold(sample, first, tl.maximum(rank - MARGIN, 1), tl.maximum(rank - MARGIN // 2, 1))
    low, high, reached = tl.full((), NO_KEY + 1, tl.int64), tl.full((), 2**63 - 1, tl.int64), count
    while reached > most:
        pivots = first + (((last - first) >> 4 & (2**60 - 1)) + 1) * tl.arange(0, 16)  # the difference is unsigned
        counts, tops = tl.zeros((16, BLOCK // 8), tl.int32), tl.full((1, BLOCK // 8), NO_KEY, tl.int64)
        for start in range(0, count, BLOCK):
            for eighth in tl.static_range(8):
                at = start + BLOCK // 8 * eighth + tl.arange(0, BLOCK // 8)[None, :]
                part = tl.load(keys + at, at < count, NO_KEY)
                counts, tops = counts + (part >= pivots[:, None]).to(tl.int32), tl.maximum(tops, part)
        above, high = tl.sum(counts, 1), tl.minimum(high, tl.max(tops))
        low = tl.max(tl.where(above >= k, tl.maximum(low, pivots), low))
        high = tl.min(tl.where(above >= k, high, tl.minimum(high, pivots - 1)))
        reached = tl.min(tl.where(above >= k, tl.minimum(above, reached), reached))
        first, last = low, high
    return low


@device_function
def keep_best(keys: Tile, count: Tile, k: Tile, most: Tile, BLOCK: tl.constexpr = USUAL_BLOCK) -> Tile:
    """Move between k and `most` of a list's best keys to its front, in no order. Returns how many, and the worst."""
    low, block = find_threshold(keys, count, k, most, BLOCK), tl.arange(0, BLOCK)
    kept, worst = count * 0, tl.full((BLOCK,), 2**63 - 1, tl.int64)
    for start in range(0, count, BLOCK):
        part = tl.load(keys + start + block, start + block < count, NO_KEY, volatile=True)
        keep = (part >= low).to(tl.int32)
        offsets = kept + tl.cumsum(keep, 0) - 1
        tl.debug_barrier()
        tl.store(keys + offsets, part, keep != 0)
        worst = tl.where(keep != 0, tl.minimum(worst, part), worst)
        kept += tl.sum(keep)
    tl.debug_barrier()
    return kept, tl.min(worst)


@device_function
def last_to_finish(counter: Tile, programs: Tile) -> Tile:
    """True only in the last of so many programs to get here, which sees what all of them stored.

    `counter` points to an int32 that starts at zero.
    """
    tl.debug_barrier()
    before = tl.full((), 0, tl.int32)
    if programs > 1:  # the fence is slow, and empties the cache of the whole multiprocessor
        before = tl.atomic_add(counter, 1, sem="acq_rel")
    return before == programs - 1


@device_function
def append_shared(values: Tile, wanted: Tile, out: Tile, counter: Tile, capacity: Tile) -> None:
    """Add the wanted values to a list that programs share. Its counter goes on counting once the list is full."""
    flags = wanted.to(tl.int32)
    total = tl.sum(flags)
    if total > 0:
        offsets = tl.atomic_add(counter, total, sem="relaxed") + tl.cumsum(flags, 0) - 1
        tl.store(out + offsets, values, wanted & (offsets < capacity))
