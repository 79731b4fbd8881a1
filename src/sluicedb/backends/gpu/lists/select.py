"""Score the rows with the highest bounds exactly, and order the hits.

A program takes one query at a time. It scores the rows with the few more than k highest bounds, and then any others
whose bounds reach the k-th best of those scores, which is rare. A buffer of keys that fills up is cut back to its best
k, so no input overflows it. Bounds are compared as *short keys*: integers in the order of their upper 16 bits.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.lists import arguments as fields
from sluicedb.backends.gpu.lists.arguments import ListArrays, QuantiserArrays, RowBounds, ShiftedQueries
from sluicedb.backends.gpu.lists.codes import load_codewords
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Pointer, Real, Tile, device_function, kernel
from sluicedb.backends.gpu.selection import keys as ranking

NO_ROW = tl.constexpr(-0x7F81)  # the short key of minus infinity
LANES = tl.constexpr(1024)  # a query's bounds are read as a matrix with this many columns
BLOCK = tl.constexpr(512)  # bounds that are tested at a time
SPARE_KEYS = tl.constexpr(256)  # the fewest keys beyond k that a buffer holds before it is cut back
MAX_SORTED = tl.constexpr(1024)  # for a larger k, hits come out in no order


class SelectScratch(NamedTuple):
    """The buffers of each program of `select_hits`."""

    keys: I64  # [programs, capacity]: the keys of the rows that have been scored
    capacity: Long
    positions: I32  # [programs, LANES + BLOCK]: the columns of bounds that hold candidates, then a block of candidates
    decoded: F32  # [programs, ROWS, dim]


class CandidateArrays(NamedTuple):
    """The rows that `rescore` scores for each query."""

    slots: I64  # [batch, per_query]: rows of the stored vectors
    ids: I64  # [batch, per_query]: row numbers, or -1 for no candidate
    per_query: Int


class TopHits(NamedTuple):
    """Where each query's hits are written."""

    scores: F32  # [batch, k]
    ids: I64  # [batch, k]
    k: Int


@device_function
def _short_key(bound: Tile) -> Tile:
    """An integer in the order of a float32's upper 16 bits, with -0.0 below 0.0.

    The 15 bits of a negative number's magnitude are inverted, as in `selection.keys`.
    """
    bits = bound.to(tl.int32, bitcast=True) >> 16
    return bits ^ (bits >> 15 & 0x7FFF)


@device_function
def _load_bounds(pointers: Tile, live: Tile) -> Tile:
    """Bounds are loaded as bfloat16, because Triton 3.6 fills masked vectors of int16 wrongly with negative numbers."""
    return tl.load(pointers, live, float("-inf")).to(tl.float32)


@device_function
def _column_peaks(bounds: Tile, count: Tile) -> Tile:
    """The highest short key in each of the LANES columns of a query's `count` bounds."""
    at = tl.arange(0, 8)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    peaks = tl.full((LANES,), float("-inf"), tl.float32)
    for start in range(0, count, 8 * LANES):
        peaks = tl.maximum(peaks, tl.max(_load_bounds(bounds + start + at, at < count - start), 0))
    return _short_key(peaks)


@device_function
def _lowest_key_for(similarity: Tile, terms: Tile, METRIC: tl.constexpr) -> Tile:
    """The lowest short key that a row with this similarity can have, for the query with these `terms`.

    -1 is the short key of -0.0, which equals 0.0 and so must pass too.
    """
    estimate = (tl.load(terms + fields.SHIFTED_SQUARES) + similarity) / 2 if METRIC == "l2" else similarity
    above = (estimate - tl.load(terms + fields.BASELINE)).to(tl.float32)
    return tl.where(above == 0, -1, tl.maximum(_short_key(above), NO_ROW + 1))


@device_function
def _first_threshold(bounds: Tile, count: Tile, peaks: Tile, low: Tile, wanted: Tile) -> Tile:
    """A short key that `wanted` bounds reach, and not many more, or `low` if that is higher.

    For a few rows it is enough to bisect on the columns' peaks. For more, each step counts all the bounds.
    """
    if wanted <= LANES // 2:
        low, _, _ = ranking.bisect_threshold(peaks, low, wanted, wanted)
    else:
        high, at = tl.max(peaks), tl.arange(0, LANES)
        while low < high:
            middle, above = (low + high) >> 1, tl.zeros((LANES,), tl.int32)
            for start in range(0, count, LANES):
                above += (_short_key(_load_bounds(bounds + start + at, at < count - start)) > middle).to(tl.int32)
            enough = tl.sum(above) >= wanted
            low, high = tl.where(enough, middle + 1, low), tl.where(enough, high, middle)
    return low


@device_function
def _compact(values: Tile, wanted: Tile, out: Tile) -> Tile:
    """Store the wanted values side by side for the whole program to read, and return their number."""
    flags = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(out + tl.cumsum(flags, 0) - 1, values, wanted)
    tl.debug_barrier()
    return tl.sum(flags)


@device_function
def _trim(keys: Tile, count: Tile, k: Tile, last: Tile) -> Tile:
    """Cut `count` keys back to the best k if they are too many, and return their new number.

    After the `last` block, any more than k are too many if the hits will not be sorted.
    """
    tl.debug_barrier()
    spare = tl.maximum(k, SPARE_KEYS)
    if count - k > tl.where(last, tl.where(k > MAX_SORTED, 0, spare), spare):
        count, _ = ranking.keep_best(keys, count, k, k)
    return count


@device_function
def _write_hits(keys: Tile, count: Tile, hits: TopHits, q: Tile, METRIC: tl.constexpr, ROWS: tl.constexpr) -> Tile:
    """Write the best k of `count` keys as query q's hits, and pad. Returns the worst key that was written."""
    k, scores, ids = hits.k, hits.scores + q * hits.k, hits.ids + q * hits.k
    worst, block = tl.full((ROWS,), 2**63 - 1, tl.int64), tl.arange(0, ROWS)
    for start in range(0, tl.maximum(count, k), ROWS):
        rank = start + block
        live = rank < count
        key = tl.load(keys + rank, live, ranking.NO_KEY)
        if k <= MAX_SORTED:
            rank = tl.where(live, ranking.count_above(key, keys, count), rank)
        similarity = tl.where(live, ranking.key_similarity(key), float("-inf"))
        tl.store(scores + rank, 0.0 - similarity if METRIC == "l2" else similarity, rank < k)
        tl.store(ids + rank, tl.where(live, ranking.key_row(key), -1), rank < k)
        worst = tl.where(live & (rank < k), tl.minimum(worst, key), worst)
    return tl.min(worst)


@device_function
def _decode_rows(
    codes: Tile, live: Tile, codebooks: Tile, centroids: Tile, out: Tile,
    DIM: tl.constexpr, SUBVECTORS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write each code's codewords plus its centroid to `out`. The three are tiles of pointers, one for each row."""
    COLUMNS: tl.constexpr = 128 if DIM > 64 else 32
    tl.debug_barrier()
    for base in range(0, DIM, COLUMNS):
        columns = base + tl.arange(0, COLUMNS)[None, :]
        inside = live[:, None] & ((columns < DIM) | (DIM % COLUMNS == 0))
        x = load_codewords(codes[:, None], codebooks, base, SUBVECTORS, BITS, WIDTH, COLUMNS)
        tl.store(out[:, None] + columns, x + tl.load(centroids[:, None] + columns, inside, 0.0), inside)
    tl.debug_barrier()


@kernel(unaligned=("given", "hits"))
def select_hits(
    lists: ListArrays, quantiser: QuantiserArrays, given: F32, queries: ShiftedQueries, screen: RowBounds, wanted: Int,
    threshold: Real, scratch: SelectScratch, hits: TopHits, DIM: tl.constexpr, METRIC: tl.constexpr,
    CODE_SIZE: tl.constexpr, SUBVECTORS: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Turn the scan's bounds into hits. `given` [batch, DIM] has the queries as the caller gave them.

    Each round scores the rows whose short keys are from `low` up to `high`. The first takes about `wanted` rows, and
    the next takes any more that could beat the k-th hit. Rows whose similarity is below `threshold` may be left out.

    A candidate's *position* is its index among the query's bounds. `screen.sources` has the list id and the stored page
    for that page of bounds, in its upper and lower 32 bits.
    """
    program, tile = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    keys, columns = scratch.keys + program * scratch.capacity, scratch.positions + program * (LANES + BLOCK)
    for turn in range(program, queries.batch, tl.num_programs(0)):
        q = tl.cast(turn, tl.int64)
        terms = queries.terms + q * fields.QUERY_FIELDS
        first_page = tl.load(terms + fields.FIRST_PAGE).to(tl.int64)
        count, bounds = tl.load(terms + fields.PAGE_COUNT).to(tl.int32) * PAGE, screen.bounds + first_page * PAGE
        peaks = _column_peaks(bounds, count)
        lowest = _lowest_key_for(threshold, terms, METRIC)
        low = _first_threshold(bounds, count, peaks, lowest, wanted)
        high, kept = tl.full((), 2**15, tl.int32), wanted * 0
        while low < high:
            width = _compact(tl.arange(0, LANES), peaks >= low, columns)  # only these columns are read again
            total = width * tl.cdiv(count, LANES)
            for start in range(0, total, BLOCK):
                at = tl.minimum(start + tl.arange(0, BLOCK), total)
                positions = at // width * LANES + tl.load(columns + at % width)
                bound = _short_key(_load_bounds(bounds + positions, (at < total) & (positions < count)))
                candidates = _compact(positions, (bound >= low) & (bound < high), columns + LANES)
                for done in range(0, candidates, ROWS):
                    live = done + tile < candidates
                    position = tl.load(columns + LANES + done + tile, live, 0)
                    source = tl.load(screen.sources + first_page + position // PAGE, live, 0)
                    slot = (source & 0x7FFFFFFF) * PAGE + position % PAGE
                    if BITS == 0:
                        starts = lists.codes.to(tl.pointer_type(tl.float32)) + slot * DIM
                    else:
                        starts = scratch.decoded + (program * ROWS + tile) * DIM
                        centroids, codes = quantiser.centroids + (source >> 32) * DIM, lists.codes + slot * CODE_SIZE
                        _decode_rows(codes, live, quantiser.codebooks, centroids, starts, DIM, SUBVECTORS, BITS, WIDTH)
                    value = similarities(starts, live, given + q * DIM, tl.load(terms + fields.SQUARES), DIM, METRIC)
                    value = tl.where(value == value, value, 0.0)  # a code may stand for zeros, which have no cosine
                    row_keys = keys + kept + done + tile
                    tl.store(row_keys, ranking.rank_key(value, tl.load(lists.rows + slot, live, 0)), live)
                kept = _trim(keys, kept + candidates, hits.k, total <= start + BLOCK)
            worst = _write_hits(keys, kept, hits, q, METRIC, ROWS)
            needed = tl.maximum(_lowest_key_for(ranking.key_similarity(worst), terms, METRIC), lowest)
            low, high = tl.where(kept >= hits.k, needed, low), low


@kernel(unaligned=("queries", "candidates", "hits"))
def rescore(
    vectors: Pointer, queries: F32, batch: Int, candidates: CandidateArrays, scratch: I64, capacity: Long,
    hits: TopHits, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Score each query's candidates from `vectors` [slots, DIM]. `scratch` has `capacity` keys for each program."""
    keys, tile, count = scratch + tl.program_id(0).to(tl.int64) * capacity, tl.arange(0, ROWS), candidates.per_query
    for turn in range(tl.program_id(0), batch, tl.num_programs(0)):
        q = tl.cast(turn, tl.int64)
        query, kept, squares = queries + q * DIM, count * 0, 1.0
        if METRIC == "cosine":
            squares = ordered_sums(query + tl.zeros((1,), tl.int32), tl.full((1,), True, tl.int1), query, DIM, "")[1]
        for start in range(0, count, ROWS):
            row = tl.load(candidates.ids + q * count + start + tile, start + tile < count, -1)
            slot = tl.load(candidates.slots + q * count + start + tile, start + tile < count, 0)
            key = ranking.rank_key(similarities(vectors + slot * DIM, row >= 0, query, squares, DIM, METRIC), row)
            kept = _trim(keys, kept + _compact(key, row >= 0, keys + kept), hits.k, count <= start + ROWS)
        _write_hits(keys, kept, hits, q, METRIC, ROWS)
