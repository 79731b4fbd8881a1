"""A search that bounds every row before it scores any, for when k is large or the rows are few.

`scan` raises its limit as it goes, and so scores about k ln(rows / k) rows on the way. Here the highest bounds are
scored first, which leaves few others in reach. A thread takes whole queries, and keeps a key for each of their bounds.
"""

import numpy as np

from sluicedb.arrays import Array
from sluicedb.backends.cpu.best import key_gain, rank_key
from sluicedb.backends.cpu.jit import Integer, formulas, helper, kernel
from sluicedb.backends.cpu.lanes import store_keys
from sluicedb.backends.cpu.machine import lowest_bit, prefetch
from sluicedb.backends.cpu.quantise import OFFSET, SQUARES, UNIT
from sluicedb.backends.cpu.scan import PREFETCH_BYTES, PREFETCH_ROWS, eligible_rows
from sluicedb.backends.cpu.score import gain
from sluicedb.backends.cpu.selection import find_floor, list_kept
from sluicedb.backends.cpu.tile import GROUP, ROWS, bound_tile, pack_tile

FLOAT32_ORDER = (0x7F800000, 0)
TOP32, TOP64 = 2**31 - 1, 2**63 - 1
GONE = -(2**31)  # the key of a row that may not be returned, or has been scored


@helper
def _score(context: Array, q: Integer, keys: Array, floor: Integer, least: Integer, count: Integer) -> tuple[int, int]:
    """Score the rows whose bounds reach `floor`, and add to the `count` found those whose keys reach `least`."""
    vectors, rows, metric, wide, terms, places, found = context
    listed = list_kept(keys, len(keys), max(floor, GONE + 1), len(keys), places)
    far = len(keys) * vectors.strides[0] > 2**20
    for i in range(listed):
        if far and i + PREFETCH_ROWS < listed:
            for byte in range(0, min(vectors.strides[0], PREFETCH_BYTES), 64):
                prefetch(vectors, places[i + PREFETCH_ROWS], byte)
        slot: Integer = np.int64(places[i])
        keys[slot] = GONE
        found[count] = ~rank_key(gain(vectors, slot, wide, q, terms[q, SQUARES], metric), rows[slot])
        count += found[count] >= least
    return count, listed


@helper
def _finish(context: Array, q: Integer, keys: Array, peaks: Array, k: int, out: Array) -> int:
    """Write the keys of a query's hits, in no order, and return how many rows were scored."""
    terms, found = context[4], context[6]
    for stripe in range(len(peaks)):
        peaks[stripe] = GONE
    for start in range(0, len(keys), len(peaks)):
        run = keys[start : start + len(peaks)]
        for stripe in range(len(run)):
            peaks[stripe] = max(peaks[stripe], run[stripe])
    wanted = min(len(peaks), k + k // 8 + 1)
    floor = find_floor(peaks, len(peaks), wanted, wanted + wanted // 4, np.int64(TOP32))[0]
    count, first = _score(context, q, keys, floor, np.int64(~TOP64), np.int64(0))

    least = find_floor(found, count, k, k, np.int64(TOP64))[0]
    limit = np.float32(formulas.screen_limit(np.float64(key_gain(~least)), terms[q, UNIT], terms[q, OFFSET]))
    magnitude = np.int64(np.float32(abs(limit)).view(np.int32))
    count, second = _score(context, q, keys, -magnitude if limit < 0 else magnitude, least, count)

    least, filled = find_floor(found, count, k, k, np.int64(TOP64))[0], 0
    for i in range(count):
        found[filled] = found[i]
        filled += found[i] >= least
    for i in range(k):
        out[i] = ~found[i]
    return first + second


@kernel
def survey(
    slots: int, allowed: Array, vectors: Array, rows: Array, norms: Array, metric: int,
    bits: int, codes: Array, scales: Array, leans: Array, errors: Array,
    wide: Array, coded: Array, terms: Array, factors: Array, out: Array, k: int,
    keys: Array, lists: Array, found: Array, bounds: Array, masks: Array, row: Array,
) -> int:  # fmt: skip
    """Fill `out` [batch, k] with keys, and return how many rows were scored. The arguments are those of `scan`.

    `keys` has a row for each query that is screened at a time, with room for whole tiles and LANES more.
    """
    batch, length, rescored = len(terms), (slots + ROWS - 1) // ROWS * ROWS, 0
    context = (vectors, rows, metric, wide, terms, lists[0], found)
    peaks = lists[1][: min(length, (4 * k + ROWS - 1) // ROWS * ROWS)]
    for begin in range(0, batch, len(keys)):
        end = min(begin + len(keys), batch)
        for first in range(0, slots, ROWS):
            eligible, base = eligible_rows(allowed, first, slots), 0 if bits == 32 else first
            if bits == 32:
                pack_tile(vectors, norms, first, min(ROWS, slots - first), metric, codes, scales, leans, errors, row)
            for query in range(begin, end, GROUP):
                single = batch == 1 and bits != 32
                bound_tile(codes, scales, leans, errors, coded, factors, bounds, masks, base, query, bits, single)
                for q in range(query, min(query + GROUP, end)):
                    tile, barred = keys[q - begin][first:], ~eligible
                    store_keys(bounds[q - query].view(np.int32), 0, ROWS, FLOAT32_ORDER, tile)
                    while barred:
                        tile[lowest_bit(barred)] = GONE
                        barred &= barred - 1
        for q in range(begin, end):
            rescored += _finish(context, q, keys[q - begin][:length], peaks, k, out[q])
    return rescored
