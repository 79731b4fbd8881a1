"""Turn keys into hits. If k is large, they are first sorted: runs by a network, and then pairs of runs by merging."""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.arguments import FIELDS, KEPT, HitArrays, KeptKeys, QueryState
from sluicedb.backends.gpu.runtime.launch import I64, Int, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.selection.keys import NO_KEY, key_row, key_similarity
from sluicedb.backends.gpu.selection.sorting import bitonic

RUN_BITS = 10
RUN = tl.constexpr(2**RUN_BITS)  # keys that one program takes


@device_function
def store_hits(scores: Tile, ids: Tile, keys: Tile, mask: Tile, METRIC: tl.constexpr) -> None:
    """Store the score and the row of each key. NO_KEY becomes the worst score and the id -1."""
    similarity = tl.where(keys == NO_KEY, float("-inf"), key_similarity(keys))
    if METRIC == "l2" or METRIC == "hamming":  # no similarity is positive, so this negates them, and keeps +0.0
        similarity = tl.abs(similarity)
    tl.store(scores, similarity, mask)
    tl.store(ids, tl.where(keys == NO_KEY, -1, key_row(keys)), mask)


@kernel()
def sort_runs(kept: KeptKeys, queries: QueryState, out: I64, BITS: tl.constexpr) -> None:
    """Copy each query's kept keys to `out`, padded to a run for each program, with every run in falling order.

    BITS is RUN_BITS. `position` gives each thread eight consecutive keys, as `bitonic` requires.
    """
    q, first, at = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * RUN, tl.arange(0, RUN)
    count, position = tl.load(queries.counts + q * FIELDS + KEPT), at % (RUN // 8) * 8 + at // (RUN // 8)
    keys = tl.load(kept.keys + q * kept.capacity + first + position, first + position < count, NO_KEY)
    if first < count:
        keys = bitonic(keys, position, BITS, BITS)
    tl.store(out + q * tl.num_programs(0) * RUN + first + position, keys)


@kernel()
def merge(keys: I64, bits: Int, out: I64) -> None:
    """Merge each pair of falling runs of 2**bits keys.

    A binary search counts the other run's keys that go before each key. Of equal keys, which are padding, the first
    run's go first.

    Runs 2i and 2i + 1 are a pair, so `run ^ 1` is the other run, and `run & 1` is 1 in the second. Subtracting that
    from a key turns the comparison from "above" into "at least".
    """
    width, first = tl.num_programs(0).to(tl.int64) * RUN, tl.program_id(0).to(tl.int64) * RUN
    keys, out = keys + tl.program_id(1) * width, out + tl.program_id(1) * width
    run, at = first >> bits, tl.arange(0, RUN)
    other = (run ^ 1) << bits
    length = tl.maximum(0, tl.minimum(width - other, tl.cast(1, tl.int64) << bits)).to(tl.int32)
    key, ahead = tl.load(keys + first + at), tl.zeros((RUN,), tl.int32)
    for turn in range(bits + 1):
        reach = ahead + (1 << bits - turn)
        other_key = tl.load(keys + other + reach - 1, reach <= length)
        ahead = tl.where((reach <= length) & (other_key > key - (run & 1)), reach, ahead)
    tl.store(out + first - ((run & 1) << bits) + at + ahead, key)


@kernel(unaligned=("hits",))
def unpack(keys: I64, stride: Long, k: Int, hits: HitArrays, METRIC: tl.constexpr) -> None:
    """Write as hits the first k of each query's sorted `keys` [batch, stride]."""
    q, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * RUN + tl.arange(0, RUN)
    part = tl.load(keys + q * stride + at, at < k, NO_KEY)
    store_hits(hits.scores + q * hits.stride + at, hits.ids + q * hits.stride + at, part, at < k, METRIC)
