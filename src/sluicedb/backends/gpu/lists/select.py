"""Score the rows with the highest bounds, and order the hits.

A program takes one query at a time. It scores a few more than k rows, and then any others whose bounds reach the k-th
best of those scores, which is rare. A list of keys that fills up is cut back to its best k, so no input overflows it.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.lists.fields import codewords
from sluicedb.backends.gpu.lists.scan import EXTENT, FACTS, LEVEL, MOVED_SQUARES, SQUARES, START
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Int,
    Long,
    Pointer,
    Real,
    Tile,
    device_function,
    kernel,
)
from sluicedb.backends.gpu.selection.keys import (
    NO_KEY,
    bisect_threshold,
    count_above,
    keep_best,
    key_row,
    key_similarity,
    rank_key,
)

NO_ROW = tl.constexpr(-0x7F81)  # the short key of minus infinity
LANES = tl.constexpr(1024)  # a strip is read as rows of so many keys, and the best key of each column is noted
BLOCK = tl.constexpr(512)  # keys that are sifted at a time
SPARE = tl.constexpr(256)  # the fewest keys beyond k that a list has room for
SORTED = tl.constexpr(1024)  # for a larger k, hits come out in no order


@device_function
def _short_key(bound: Tile) -> Tile:
    """An integer in the order of a bound's leading 16 bits, with -0.0 below 0.0."""
    bits = bound.to(tl.int32, bitcast=True) >> 16
    return bits ^ (bits >> 15 & 0x7FFF)


@device_function
def _bounds(places: Tile, live: Tile) -> Tile:
    """They are loaded as bfloat16, because Triton 3.6 fills masked vectors of int16 wrongly with negative numbers."""
    return tl.load(places, live, float("-inf")).to(tl.float32)


@device_function
def _peaks(strip: Tile, count: Tile) -> Tile:
    at = tl.arange(0, 8)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    peaks = tl.full((LANES,), float("-inf"), tl.float32)
    for start in range(0, count, 8 * LANES):
        peaks = tl.maximum(peaks, tl.max(_bounds(strip + start + at, at < count - start), 0))
    return _short_key(peaks)


@device_function
def _key_for(similarity: Tile, facts: Tile, METRIC: tl.constexpr) -> Tile:
    """The lowest key that a row with this similarity can have."""
    merit = (tl.load(facts + MOVED_SQUARES) + similarity) / 2 if METRIC == "l2" else similarity
    above = (merit - tl.load(facts + LEVEL)).to(tl.float32)
    return tl.where(above == 0, -1, tl.maximum(_short_key(above), NO_ROW + 1))


@device_function
def _floor(strip: Tile, count: Tile, peaks: Tile, low: Tile, wanted: Tile) -> Tile:
    """A key that so many rows reach, and not many more, if there is one above `low`."""
    if wanted <= LANES // 2:
        low, _, _ = bisect_threshold(peaks, low, wanted, wanted)
    else:
        high, at = tl.max(peaks), tl.arange(0, LANES)
        while low < high:
            middle, above = (low + high) >> 1, tl.zeros((LANES,), tl.int32)
            for start in range(0, count, LANES):
                above += (_short_key(_bounds(strip + start + at, at < count - start)) > middle).to(tl.int32)
            enough = tl.sum(above) >= wanted
            low, high = tl.where(enough, middle + 1, low), tl.where(enough, high, middle)
    return low


@device_function
def _listed(values: Tile, wanted: Tile, out: Tile) -> Tile:
    """Store the wanted values side by side for the whole program to read, and return their number."""
    flags = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(out + tl.cumsum(flags, 0) - 1, values, wanted)
    tl.debug_barrier()
    return tl.sum(flags)


@device_function
def _trimmed(keys: Tile, found: Tile, k: Tile, last: Tile) -> Tile:
    tl.debug_barrier()
    spare = tl.maximum(k, SPARE)
    if found - k > tl.where(last, tl.where(k > SORTED, 0, spare), spare):
        found, _ = keep_best(keys, found, k, k)
    return found


@device_function
def _emit(keys: Tile, found: Tile, k: Tile, scores: Tile, ids: Tile, METRIC: tl.constexpr, ROWS: tl.constexpr) -> Tile:
    """Write the best k, and pad. Returns the worst of them."""
    worst, block = tl.full((ROWS,), 2**63 - 1, tl.int64), tl.arange(0, ROWS)
    for start in range(0, tl.maximum(found, k), ROWS):
        place = start + block
        live = place < found
        key = tl.load(keys + place, live, NO_KEY)
        if k <= SORTED:
            place = tl.where(live, count_above(key, keys, found), place)
        similarity = tl.where(live, key_similarity(key), float("-inf"))
        tl.store(scores + place, 0.0 - similarity if METRIC == "l2" else similarity, place < k)
        tl.store(ids + place, tl.where(live, key_row(key), -1), place < k)
        worst = tl.where(live & (place < k), tl.minimum(worst, key), worst)
    return tl.min(worst)


@device_function
def _decode(
    codes: Tile, live: Tile, codebooks: Tile, anchors: Tile, out: Tile,
    DIM: tl.constexpr, SUBVECTORS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = 128 if DIM > 64 else 32
    tl.debug_barrier()
    for base in range(0, DIM, COLUMNS):
        columns = base + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & ((columns < DIM) | (DIM % COLUMNS == 0))
        x = codewords(codes[:, None], codebooks, base, SUBVECTORS, BITS, WIDTH, COLUMNS)
        tl.store(out[:, None] + columns, x + tl.load(anchors[:, None] + columns, inside, 0.0), inside)
    tl.debug_barrier()


@kernel(unaligned=("queries", "scores", "ids"))
def select(
    codes: U8, rows: I32, codebooks: F32, anchors: F32, queries: F32, batch: Int, facts: F64, strips: Pointer,
    visited: I64, k: Int, wanted: Int, least: Real, lists: I64, room: Long, notes: I32, decoded: F32,
    scores: F32, ids: I64, DIM: tl.constexpr, METRIC: tl.constexpr, SIZE: tl.constexpr, SUBVECTORS: tl.constexpr,
    BITS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has `room` keys of `lists`, LANES + BLOCK `notes` and ROWS rows of `decoded`."""
    me, some = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    keys, columns = lists + me * room, notes + me * (LANES + BLOCK)
    for turn in range(me, batch, tl.num_programs(0)):
        q = tl.cast(turn, tl.int64)
        mine = facts + q * FACTS
        first, count = tl.load(mine + START).to(tl.int64), tl.load(mine + EXTENT).to(tl.int32) * PAGE
        strip = strips + first * PAGE
        peaks = _peaks(strip, count)
        lowest = _key_for(least, mine, METRIC)
        floor = _floor(strip, count, peaks, lowest, wanted)
        ceiling, found = tl.full((), 2**15, tl.int32), wanted * 0
        while floor < ceiling:
            width = _listed(tl.arange(0, LANES), peaks >= floor, columns)
            total = width * tl.cdiv(count, LANES)
            for start in range(0, total, BLOCK):
                at = tl.minimum(start + tl.arange(0, BLOCK), total)
                place = at // width * LANES + tl.load(columns + at % width)
                bound = _short_key(_bounds(strip + place, (at < total) & (place < count)))
                waiting = _listed(place, (bound >= floor) & (bound < ceiling), columns + LANES)
                for done in range(0, waiting, ROWS):
                    live = done + some < waiting
                    spot = tl.load(columns + LANES + done + some, live, 0)
                    source = tl.load(visited + first + spot // PAGE, live, 0)
                    slot = (source & 0x7FFFFFFF) * PAGE + spot % PAGE
                    if BITS == 0:
                        starts = codes.to(tl.pointer_type(tl.float32)) + slot * DIM
                    else:
                        starts = decoded + (me * ROWS + some) * DIM
                        anchor = anchors + (source >> 32) * DIM
                        _decode(codes + slot * SIZE, live, codebooks, anchor, starts, DIM, SUBVECTORS, BITS, WIDTH)
                    similarity = similarities(starts, live, queries + q * DIM, tl.load(mine + SQUARES), DIM, METRIC)
                    similarity = tl.where(
                        similarity == similarity, similarity, 0.0
                    )  # a code may stand for a zero vector, with no cosine
                    tl.store(keys + found + done + some, rank_key(similarity, tl.load(rows + slot, live, 0)), live)
                found = _trimmed(keys, found + waiting, k, total <= start + BLOCK)
            worst = _emit(keys, found, k, scores + q * k, ids + q * k, METRIC, ROWS)
            needed = tl.maximum(_key_for(key_similarity(worst), mine, METRIC), lowest)
            floor, ceiling = tl.where(found >= k, needed, floor), floor


@kernel(unaligned=("queries", "slots", "candidates", "scores", "ids"))
def refine(
    vectors: Pointer, queries: F32, batch: Int, slots: I64, candidates: I64, count: Int, k: Int, lists: I64, room: Long,
    scores: F32, ids: I64, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    keys, some = lists + tl.program_id(0).to(tl.int64) * room, tl.arange(0, ROWS)
    for turn in range(tl.program_id(0), batch, tl.num_programs(0)):
        q = tl.cast(turn, tl.int64)
        query, found, squares = queries + q * DIM, count * 0, 1.0
        if METRIC == "cosine":
            squares = ordered_sums(query + tl.zeros((1,), tl.int32), tl.full((1,), True, tl.int1), query, DIM, "")[1]
        for start in range(0, count, ROWS):
            row = tl.load(candidates + q * count + start + some, start + some < count, -1)
            slot = tl.load(slots + q * count + start + some, start + some < count, 0)
            key = rank_key(similarities(vectors + slot * DIM, row >= 0, query, squares, DIM, METRIC), row)
            found = _trimmed(keys, found + _listed(key, row >= 0, keys + found), k, count <= start + ROWS)
        _emit(keys, found, k, scores + q * k, ids + q * k, METRIC, ROWS)
