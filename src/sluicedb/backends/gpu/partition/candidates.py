"""List the positions that a scan marked, and score them.

One query can have a thousand times as many candidates as the next. So all share one list, in which each takes whole
chunks, and programs take equal shares of the chunks.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense import arguments as fields
from sluicedb.backends.gpu.dense.arguments import FIELDS, KeptKeys, QueryState, TableArrays
from sluicedb.backends.gpu.dense.exact_score import similarities
from sluicedb.backends.gpu.partition.arguments import (
    OUTCOME,
    OVERFLOWED,
    WORDS,
    Bitmaps,
    Candidates,
    position_of_bit,
)
from sluicedb.backends.gpu.runtime.launch import I32, Long, Tile, device_function, kernel
from sluicedb.backends.gpu.selection import keys

BITMAPS = tl.constexpr(8)  # that a program lists at a time


@device_function
def reserve(candidates: Candidates, q: Tile, count: Tile, CHUNK: tl.constexpr) -> Tile:
    """Give a query the chunks for so many positions, and return where they start. Those past the capacity are lost."""
    chunks = tl.cdiv(count, CHUNK)
    first = tl.atomic_add(candidates.total, chunks.to(tl.int64) * CHUNK, sem="relaxed")
    for done in range(0, chunks, 32):
        nth = done + tl.arange(0, 32)
        chunk = first // CHUNK + nth
        tl.store(candidates.owners + chunk, q.to(tl.int32), (nth < chunks) & (chunk * CHUNK < candidates.capacity))
    padding = count + tl.arange(0, CHUNK)
    inside = (padding < chunks * CHUNK) & (first + padding < candidates.capacity)
    tl.store(candidates.positions + first + padding, -1, inside)
    return first


@device_function
def _count_bits(words: Tile) -> Tile:
    """Add neighbouring bits, then pairs, then groups of four. The product sums the bytes in the highest."""
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24


@kernel()
def list_marked(queries: QueryState, bitmaps: Bitmaps, candidates: Candidates, CHUNK: tl.constexpr) -> None:
    """List the position of each bit that is set in a query's bitmaps. The grid is shares of those by queries."""
    q, word = tl.program_id(1).to(tl.int64), tl.arange(0, WORDS)[None, :]
    counts = queries.counts + q * FIELDS
    marked = tl.minimum(tl.load(counts + fields.CANDIDATES), bitmaps.most)
    for done in range(tl.program_id(0) * BITMAPS, marked, tl.num_programs(0) * BITMAPS):
        nth = done + tl.arange(0, BITMAPS)[:, None]
        bitmap = tl.load(bitmaps.of_queries + q * bitmaps.most + nth, nth < marked, -1)
        start = tl.load(bitmaps.starts + bitmap, bitmap >= 0)
        words = tl.load(bitmaps.words + bitmap * WORDS + word, bitmap >= 0, 0)
        sizes = tl.reshape(_count_bits(words), (BITMAPS * WORDS,))
        count, offsets = tl.sum(sizes), tl.reshape(tl.cumsum(sizes, 0) - sizes, (BITMAPS, WORDS))
        first = reserve(candidates, q, count, CHUNK)
        if first + count > candidates.capacity:
            tl.store(counts + OUTCOME, OVERFLOWED)
        room = tl.minimum(tl.maximum(candidates.capacity - first, 0), count).to(tl.int32)
        for turn in range(tl.max(sizes)):
            position = position_of_bit(start, word, keys.lowest_bit(words))
            tl.store(candidates.positions + first + (offsets + turn), position, (words != 0) & (offsets + turn < room))
            words &= words - 1


@kernel()
def score(
    table: TableArrays, slots: I32, queries: QueryState, candidates: Candidates, begin: Long, end: Long,
    kept: KeptKeys, DIM: tl.constexpr, METRIC: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Score the candidates from `begin` up to `end`, and keep those that reach their query's threshold.

    `slots` has the slot at each position.
    """
    end = tl.minimum(end, tl.load(candidates.total))
    for first in range(begin + tl.program_id(0) * CHUNK, end, tl.num_programs(0) * CHUNK):
        q = tl.load(candidates.owners + first // CHUNK).to(tl.int64)
        position, terms = tl.load(candidates.positions + first + tl.arange(0, CHUNK)), queries.terms + q * FIELDS
        live, squares = position >= 0, tl.load(terms + fields.SQUARES)
        slot = tl.load(slots + position, live, 0).to(tl.int64)
        row, threshold = (
            tl.load(table.rows + slot, live, 0),
            tl.load(terms.to(tl.pointer_type(tl.int64)) + fields.KEY_THRESHOLD),
        )
        similarity = similarities(table.vectors + slot * DIM, live, queries.components + q * DIM, squares, DIM, METRIC)
        key, counter = keys.rank_key(similarity, row), queries.counts + q * FIELDS + fields.KEPT
        keys.append_shared(key, live & (key >= threshold), kept.keys + q * kept.capacity, counter, kept.capacity)
