"""Search in one pass over the rows, with a threshold that rises as better hits are found.

Threads claim spans of rows and screen them a tile at a time. They share a heap of the best k keys for each query, whose
worst key sets the query's threshold. A candidate whose estimate (its bound without the error term) reaches the
threshold is probably a hit, so it is rescored at once, which raises the threshold. The other candidates wait in the
thread's queue, and most have fallen below the threshold by the time it is drained.

A range search has a fixed threshold, and appends its hits to a list. The exact tier queues every eligible row.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity
from sluicedb.backends.cpu.dense.packing import eligible_mask, new_tile_terms, pack_tile
from sluicedb.backends.cpu.dense.tile import QUERY_GROUP, TILE_ROWS, bound_tile, new_bounds, new_masks
from sluicedb.backends.cpu.dense.views import Positions, PreparedQueries, SketchView, TableView
from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, rank_key, replace_worst
from sluicedb.core.arrays import Array
from sluicedb.host.buffers import CACHE_LINE
from sluicedb.host.intrinsics import atomic_exchange, claims, fetch_add, lowest_bit, prefetch
from sluicedb.host.jit import Fields, Integer, formulas, helper, inlined_helper
from sluicedb.host.parallel_kernel import parallel_kernel

SLOT, QUERY, BOUND = range(3)  # the columns of the queue; BOUND holds the bits of a float32
PREFETCH_ROWS = 4  # how many candidates ahead of the one being rescored a vector is prefetched
PREFETCH_BYTES = 2048  # the most that is prefetched of one vector


class ScanOutput(NamedTuple):
    """Where the threads of a scan put their hits."""

    k: int  # 0 for a range search
    keys: Array  # int64 [batch, >= k] heaps or, for a range search, [2, capacity]: each hit's key and its query
    locks: Array  # int64 [batch], a spin lock for each heap; a range search counts its hits in the first instead
    bounds: Array = np.empty((0, 0), np.float32)  # [batch, slots]; if given, it gets the bounds and nothing is rescored


@inlined_helper
def prefetch_vector(vectors: Array, slot: Integer) -> None:
    """Prefetch the start of a stored row that is about to be rescored."""
    for byte in range(0, min(vectors.strides[0], PREFETCH_BYTES), CACHE_LINE):
        prefetch(vectors, slot, byte)


@inlined_helper
def _rescore(table: TableView, queries: PreparedQueries, output: ScanOutput, slot: Integer, q: Integer) -> None:
    """Score a candidate exactly. If it is a hit, record it and raise the query's threshold."""
    keys, locks, terms = output.keys, output.locks, queries.terms[q]
    key = rank_key(similarity(table.vectors, slot, queries.values, q, terms.squares, table.metric), table.rows[slot])
    if not output.k:
        if key_similarity(key) >= terms.min_similarity:
            hit = fetch_add(locks, 1)
            if hit < keys.shape[1]:
                keys[0, hit], keys[1, hit] = key, q
    elif key < keys[q, 0]:
        while atomic_exchange(locks, q, 1):
            pass
        if key < keys[q, 0]:
            replace_worst(keys[q], output.k, key)
            if keys[q, 0] != UNFILLED:
                worst = np.float64(key_similarity(keys[q, 0]))
                terms.threshold = formulas.screen_threshold(worst, terms.unit, terms.offset)
        atomic_exchange(locks, q, 0)


@helper
def _drain(
    table: TableView, queries: PreparedQueries, output: ScanOutput, queue: Array, queued: int, keep: Integer
) -> tuple[int, int]:
    """Drop the queued candidates that are now below their threshold, and rescore the rest if more than `keep` are left.

    Returns how many stay in the queue, and how many were rescored.
    """
    left = 0
    for i in range(queued):
        slot, q, bound = queue[i, SLOT], queue[i, QUERY], queue[i, BOUND]
        queue[left, SLOT], queue[left, QUERY], queue[left, BOUND] = slot, q, bound
        left += np.int32(bound).view(np.float32) >= queries.terms[q].threshold
    if left <= keep:
        return left, 0
    for i in range(-PREFETCH_ROWS, left):
        ahead = i + PREFETCH_ROWS
        if ahead < left and (ahead == 0 or queue[ahead, SLOT] != queue[ahead - 1, SLOT]):
            prefetch(table.rows, queue[ahead, SLOT], 0)
            prefetch_vector(table.vectors, queue[ahead, SLOT])
        if i >= 0:
            _rescore(table, queries, output, np.int64(queue[i, SLOT]), np.int64(queue[i, QUERY]))
    return 0, left


@parallel_kernel
def scan(
    cursor: Array, span: int, stride: int, block: int, table_fields: Fields, sketch_fields: Fields,
    position_fields: Fields, query_fields: Fields, output_fields: Fields, own: Fields,
) -> int:  # fmt: skip
    """Search the spans of `span` positions that this thread claims, and return how many rows it rescored.

    A span is claimed for `block` queries at a time. Spans are visited `stride` apart, so that a sorted corpus is no
    worse than a shuffled one. `own` is this thread's scratch: the codes of a packed tile, which are empty if the sketch
    is read in place, and a queue, int32 [capacity, 3].
    """
    table, sketch, positions = TableView(*table_fields), SketchView(*sketch_fields), Positions(*position_fields)
    queries, output, (tile_codes, queue) = PreparedQueries(*query_fields), ScanOutput(*output_fields), own
    packed, bounds, masks = len(tile_codes) > 0, new_bounds(), new_masks()
    tile = SketchView(tile_codes, new_tile_terms(), new_tile_terms(), new_tile_terms()) if packed else sketch
    length, bits, terms, batch = positions.length, table.bits, queries.terms, len(queries.values) - 1
    spans, capacity, queued, rescored = (length + span - 1) // span, len(queue) - QUERY_GROUP * TILE_ROWS, 0, 0
    blocks = (batch + block - 1) // block
    for turn in claims(cursor, spans * blocks, 1):
        start, first_query = turn // blocks * stride % spans * span, turn % blocks * block
        for first in range(start, min(start + span, length), TILE_ROWS):
            eligible = eligible_mask(positions.allowed, first, length)
            if not eligible:
                continue
            base = 0 if packed else first
            if packed:
                pack_tile(table, sketch, positions, first, tile)
            for group in range(first_query, min(first_query + block, batch), QUERY_GROUP):
                if bits and not eligible & bound_tile(tile, base, queries, group, bounds, masks, bits):
                    continue
                for q in range(group, min(group + QUERY_GROUP, batch)):
                    candidates = masks[q - group] & eligible if bits else eligible
                    while candidates:
                        i = lowest_bit(candidates)
                        candidates &= candidates - 1
                        bound = bounds[q - group, i] if bits else np.float32(np.inf)
                        slot = np.int64(positions.gathered[first + i]) if len(positions.gathered) else first + i
                        if len(output.bounds):
                            output.bounds[q, slot] = bound
                        elif bits and bound - terms[q].weight * tile.errors[base + i] >= terms[q].threshold:
                            _rescore(table, queries, output, slot, q)
                            rescored += 1
                        else:
                            queue[queued, SLOT], queue[queued, QUERY] = slot, q
                            queue[queued, BOUND] = np.float32(bound).view(np.int32)
                            queued += 1
                if queued > (capacity if bits else TILE_ROWS * QUERY_GROUP):
                    queued, drained = _drain(table, queries, output, queue, queued, capacity // 2 if bits else 0)
                    rescored += drained
    return rescored + _drain(table, queries, output, queue, queued, np.int64(0))[1]
