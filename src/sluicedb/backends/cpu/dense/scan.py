"""One thread's share of a search: screen tiles, and rescore the rows that survive.

A candidate whose estimate alone reaches the limit is probably a hit, so it is rescored at once, which raises the limit.
The others wait in a queue, and most have fallen below the limit by the time it is drained.
"""

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity
from sluicedb.backends.cpu.dense.packing import eligible_rows, new_terms, pack_tile
from sluicedb.backends.cpu.dense.quantise import LEAST, LIMIT, OFFSET, SQUARES, UNIT, WEIGHT
from sluicedb.backends.cpu.dense.tile import GROUP, ROWS, bound_tile, new_bounds, new_masks
from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, rank_key, replace_worst
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import atomic_exchange, fetch_add, lowest_bit, prefetch
from sluicedb.host.jit import Integer, formulas, helper, kernel

SLOT, QUERY, BOUND = range(3)  # the int32 fields of a queued row
PREFETCH_ROWS = 4
PREFETCH_BYTES = 2048


@helper
def _rescore(context: Array, slot: Integer, q: Integer) -> None:
    vectors, rows, metric, wide, terms, factors, heaps, k, locks = context
    key = rank_key(similarity(vectors, slot, wide, q, terms[q, SQUARES], metric), rows[slot])
    if not k:
        if key_similarity(key) >= terms[q, LEAST]:
            place = fetch_add(locks, 1)
            if place < heaps.shape[1]:
                heaps[0, place], heaps[1, place] = key, q
    elif key < heaps[q, 0]:
        while atomic_exchange(locks, q, 1):
            pass
        if key < heaps[q, 0]:
            replace_worst(heaps[q], k, key)
            if heaps[q, 0] != UNFILLED:
                worst = np.float64(key_similarity(heaps[q, 0]))
                factors[q, LIMIT] = formulas.screen_threshold(worst, terms[q, UNIT], terms[q, OFFSET])
        atomic_exchange(locks, q, 0)


@helper
def _drain(context: Array, queue: Array, queued: int, keep: Integer) -> tuple[int, int]:
    """Drop queued rows below their limit, and score the rest if over `keep`. Returns how many stay and were scored."""
    vectors, factors, left = context[0], context[5], 0
    for i in range(queued):
        slot, q, bound = queue[i, SLOT], queue[i, QUERY], queue[i, BOUND]
        queue[left, SLOT], queue[left, QUERY], queue[left, BOUND] = slot, q, bound
        left += np.int32(bound).view(np.float32) >= factors[q, LIMIT]
    if left <= keep:
        return left, 0
    for i in range(-PREFETCH_ROWS, left):
        ahead = i + PREFETCH_ROWS
        if ahead < left and (ahead == 0 or queue[ahead, SLOT] != queue[ahead - 1, SLOT]):
            prefetch(context[1], queue[ahead, SLOT], 0)
            for byte in range(0, min(vectors.strides[0], PREFETCH_BYTES), 64):
                prefetch(vectors, queue[ahead, SLOT], byte)
        if i >= 0:
            _rescore(context, np.int64(queue[i, SLOT]), np.int64(queue[i, QUERY]))
    return 0, left


@kernel
def scan(
    cursor: Array, span: int, stride: int,
    count: int, allowed: Array, picks: Array, vectors: Array, rows: Array, norms: Array, metric: int,
    bits: int, codes: Array, scales: Array, biases: Array, errors: Array,
    wide: Array, coded: Array, terms: Array, factors: Array, words: Array,
    heaps: Array, k: int, locks: Array, queue: Array, audit: Array,
) -> int:  # fmt: skip
    """Search the spans of the `count` positions that this thread claims, and return how many rows it rescored.

    Spans are visited `stride` apart, so that a sorted corpus is no worse than a shuffled one. `words` is this thread's
    room for the codes of one tile. If `audit` has rows, the bounds go there instead.
    With k = 0, every hit's key and query go in the two rows of `heaps`, and the first lock counts them.
    """
    sketch, packed, bounds, masks = (codes, scales, biases, errors), len(words) > 0, new_bounds(), new_masks()
    tile = (words, new_terms(), new_terms(), new_terms()) if packed else sketch
    context = (vectors, rows, metric, wide, terms, factors, heaps, k, locks)
    spans, batch, queued, rescored = (count + span - 1) // span, len(terms), 0, 0
    single, room = batch == 1 and bits != 32, len(queue) - GROUP * ROWS
    while True:
        turn = fetch_add(cursor, 1)
        if turn >= spans:
            break
        start = turn * stride % spans * span
        for first in range(start, min(start + span, count), ROWS):
            eligible = eligible_rows(allowed, first, count)
            if not eligible:
                continue
            base = 0 if packed else first
            if packed:
                pack_tile((vectors, norms, picks, sketch), first, count, metric, bits, tile)
            for query in range(0, batch, GROUP):
                if bits and not eligible & bound_tile(tile, coded, factors, bounds, masks, base, query, bits, single):
                    continue
                for q in range(query, min(query + GROUP, batch)):
                    mask = masks[q - query] & eligible if bits else eligible
                    while mask:
                        i = lowest_bit(mask)
                        mask &= mask - 1
                        bound = bounds[q - query, i] if bits else np.float32(np.inf)
                        slot = np.int64(picks[first + i]) if len(picks) else first + i
                        if len(audit):
                            audit[q, slot] = bound
                        elif bits and bound - factors[q, WEIGHT] * tile[3][base + i] >= factors[q, LIMIT]:
                            _rescore(context, slot, q)
                            rescored += 1
                        else:
                            queue[queued, SLOT], queue[queued, QUERY] = slot, q
                            queue[queued, BOUND] = np.float32(bound).view(np.int32)
                            queued += 1
                if queued > (room if bits else ROWS * GROUP):
                    queued, scored = _drain(context, queue, queued, room // 2 if bits else 0)
                    rescored += scored
    return rescored + _drain(context, queue, queued, np.int64(0))[1]
