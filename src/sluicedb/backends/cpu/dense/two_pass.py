"""A search that bounds every row before it scores any, for when k is large or the rows are few.

`scan` raises its limit as it goes, and so scores about k ln(rows / k) rows on the way. Here the highest bounds are
scored first, which leaves few others in reach. A thread takes whole queries, and keeps a key for each of their bounds.
"""

import numpy as np
from numba import types

from sluicedb.backends.cpu.dense.exact_score import similarity
from sluicedb.backends.cpu.dense.packing import eligible_rows, new_terms, pack_tile
from sluicedb.backends.cpu.dense.quantise import OFFSET, SQUARES, UNIT
from sluicedb.backends.cpu.dense.scan import PREFETCH_BYTES, PREFETCH_ROWS
from sluicedb.backends.cpu.dense.tile import GROUP, ROWS, bound_tile, new_bounds, new_masks
from sluicedb.backends.cpu.selection.heap import key_similarity, rank_key, split_key
from sluicedb.backends.cpu.selection.kth_key import count_above, find_threshold, list_selected, store_keys
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import ArrayAccess, Value, Vector, constant_vector, i1, i32, intrinsic
from sluicedb.host.intrinsics import prefetch, view_as
from sluicedb.host.jit import L2, Integer, formulas, helper, kernel

FLOAT32_ORDER = (0x7F800000, 0)
TOP32, TOP64 = 2**31 - 1, 2**63 - 1
SORTED = 64  # up to this many hits are sorted by counting those ahead of each
GONE = -(2**31)  # the key of a row that may not be returned, or has been scored


@intrinsic
def _bar(_: Value, keys: Value, eligible: Value) -> Value:
    """Make GONE the keys of a tile's rows whose bits are not set."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        tile, kind = ArrayAccess(context, builder, keys, arguments[0]), Vector(i32, ROWS)
        live = builder.bitcast(arguments[1], Vector(i1, ROWS))
        tile.store(builder.select(live, tile.load(kind), constant_vector(kind, GONE)))

    return types.void(keys, types.int64), generate


@helper
def _score(context: Array, q: Integer, keys: Array, floor: Integer, least: Integer, count: Integer) -> tuple[int, int]:
    """Score the rows whose bounds reach `floor`, and add to the `count` found those whose keys reach `least`."""
    vectors, rows, metric, wide, terms, places, found, picks = context
    listed = list_selected(keys, len(keys), max(floor, GONE + 1), len(keys), places)
    far = len(picks) or len(keys) * vectors.strides[0] > 2**20
    for i in range(listed):
        keys[places[i]] = GONE
        places[i] = picks[places[i]] if len(picks) else places[i]
    for i in range(listed):
        if far and i + PREFETCH_ROWS < listed:
            for byte in range(0, min(vectors.strides[0], PREFETCH_BYTES), 64):
                prefetch(vectors, places[i + PREFETCH_ROWS], byte)
        slot: Integer = np.int64(places[i])
        found[count] = ~rank_key(similarity(vectors, slot, wide, q, terms[q, SQUARES], metric), rows[slot])
        count += found[count] >= least
    return count, listed


@helper
def _finish(context: Array, q: Integer, keys: Array, peaks: Array, k: int, scores: Array, ids: Array) -> int:
    """Write a query's hits, and return how many rows were scored."""
    metric, terms, found = context[2], context[4], context[6]
    for stripe in range(len(peaks)):
        peaks[stripe] = GONE
    for start in range(0, len(keys), len(peaks)):
        run = keys[start : start + len(peaks)]
        for stripe in range(len(run)):
            peaks[stripe] = max(peaks[stripe], run[stripe])
    wanted = min(len(peaks), k + k // 8 + 1)
    floor = find_threshold(peaks, len(peaks), wanted, wanted + wanted // 4, np.int64(TOP32))[0]
    count, first = _score(context, q, keys, floor, np.int64(~TOP64), np.int64(0))

    least = find_threshold(found, count, k, k, np.int64(TOP64))[0]
    limit = np.float32(formulas.screen_threshold(np.float64(key_similarity(~least)), terms[q, UNIT], terms[q, OFFSET]))
    magnitude = np.int64(np.float32(abs(limit)).view(np.int32))
    count, second = _score(context, q, keys, -magnitude if limit < 0 else magnitude, least, count)

    least, kept = find_threshold(found, count, k, k, np.int64(TOP64))[0], 0
    for i in range(count):
        found[kept] = found[i]
        kept += found[i] >= least
    for i in range(k):
        if k <= SORTED:
            place = count_above(found, k, found[i])
            scores[place], ids[place] = split_key(~found[i], metric == L2)
        else:
            ids[i] = ~found[i]
    return first + second


@kernel
def survey(
    count: int, allowed: Array, picks: Array, vectors: Array, rows: Array, norms: Array, metric: int,
    bits: int, codes: Array, scales: Array, biases: Array, errors: Array,
    wide: Array, coded: Array, terms: Array, factors: Array, words: Array,
    keys: Array, lists: Array, found: Array, k: int, scores: Array, ids: Array,
) -> int:  # fmt: skip
    """Fill in each query's hits, and return how many rows were scored. The first arguments are those of `scan`.

    If k is above SORTED, `ids` gets their keys instead, in no order. `keys` has a row for each query that is screened
    at a time, with room for whole tiles and LANES more.
    """
    sketch, packed, bounds, masks = (codes, scales, biases, errors), len(words) > 0, new_bounds(), new_masks()
    tile = (words, new_terms(), new_terms(), new_terms()) if packed else sketch
    batch, length, rescored = len(terms), (count + ROWS - 1) // ROWS * ROWS, 0
    context, single = (vectors, rows, metric, wide, terms, lists[0], found, picks), batch == 1 and bits != 32
    peaks = lists[1][: min(length, (4 * k + ROWS - 1) // ROWS * ROWS)]
    for begin in range(0, batch, len(keys)):
        end = min(begin + len(keys), batch)
        for first in range(0, count, ROWS):
            eligible = eligible_rows(allowed, first, count)
            if packed:
                pack_tile((vectors, norms, picks, sketch), first, count, metric, bits, tile)
            for query in range(begin, end, GROUP):
                bound_tile(tile, coded, factors, bounds, masks, 0 if packed else first, query, bits, single)
                for q in range(query, min(query + GROUP, end)):
                    its = keys[q - begin][first:]
                    store_keys(view_as(bounds[q - query], np.int32), 0, ROWS, FLOAT32_ORDER, its)
                    if eligible != -1:
                        _bar(its, eligible)
        for q in range(begin, end):
            rescored += _finish(context, q, keys[q - begin][:length], peaks, k, scores[q], ids[q])
    return rescored
