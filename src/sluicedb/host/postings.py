"""Numba kernels that build, merge and look up posting lists. They run on the host for every backend.

Arrays named `starts`, `rows`, `values`, `extremes` and `lengths` are those of `PostingLists`. A *list id* is a term's
position in its segment's sorted vocabulary. Indices are cast to uint64 in hot loops, because Numba tests a signed
index for being negative.
"""

import math
from typing import Any

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import branchless_select, claims
from sluicedb.host.jit import helper, kernel
from sluicedb.host.parallel_kernel import parallel_kernel


@helper
def lower_bound(values: Array, low: int, high: int, wanted: int) -> int:
    """The first position in the ascending `values[low:high]` that holds `wanted` or more, or else `high`."""
    size = high - low
    while size > 1:
        half = size >> 1
        low = branchless_select(values[np.uint64(low + half - 1)] < wanted, low + half, low)
        size -= half
    return low + (values[np.uint64(low)] < wanted) if size == 1 else low


@kernel
def check_rows(pointers: Array, terms: Array, weights: Array, max_norm: float) -> tuple[int, bool]:
    """Check vectors in CSR form.

    Returns the first row whose norm is NaN or above `max_norm`, or else -1, and whether the rows are canonical: each
    has strictly ascending terms and no weight of zero.
    """
    canonical = True
    for row in range(len(pointers) - 1):
        squares, previous = 0.0, -1
        for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
            squares += np.float64(weights[at]) * np.float64(weights[at])
            canonical &= (terms[at] > previous) & (weights[at] != 0)
            previous = terms[at]
        if not squares <= max_norm * max_norm:
            return row, canonical
    return -1, canonical


@parallel_kernel
def count_postings(cursor: Array, edges: Array, pointers: Array, list_ids: Array, counts: Array, seen: Array) -> None:
    """The first pass of a counting sort: count the rows of each chunk that belong in each list.

    Threads claim chunks through `cursor`. Chunk i has the rows from `edges[i]` up to `edges[i + 1]`, and `pointers`
    cuts `list_ids` into rows. `counts` and `seen` are [chunks, terms]. `counts` starts at 0. `seen`, the last row that
    was counted in each list, starts at -1.
    """
    for chunk in claims(cursor, len(counts), 1):
        count, last_row = counts[chunk], seen[chunk]
        for row in range(edges[chunk], edges[chunk + 1]):
            for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
                list_id = np.uint64(list_ids[at])
                count[list_id] += last_row[list_id] != row
                last_row[list_id] = row


@parallel_kernel
def fill_postings(
    cursor: Array, edges: Array, pointers: Array, list_ids: Array, weights: Array, ends: Array, seen: Array,
    rows: Array, values: Array,
) -> None:  # fmt: skip
    """The second pass: write each posting at `ends[chunk, list id]`, and move that on.

    The chunks are those of `count_postings`. If `weights` is empty, a posting's value counts the term's repeats.
    """
    for chunk in claims(cursor, len(ends), 1):
        end, last_row = ends[chunk], seen[chunk]
        for row in range(edges[chunk], edges[chunk + 1]):
            for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
                list_id = np.uint64(list_ids[at])
                if last_row[list_id] == row:
                    values[end[list_id] - 1] += 1
                else:
                    place = np.uint64(end[list_id])
                    rows[place], values[place] = row, weights[at] if len(weights) else 1
                    end[list_id], last_row[list_id] = end[list_id] + 1, row


@kernel
def append_lists(lists: Any, new_rows: Array, new_ids: Array, ends: Array, rows: Array, values: Array) -> None:
    """Append a segment's `PostingLists` to merged lists, whose arrays are `rows` and `values`.

    List i goes to the merged list `new_ids[i]`, and `ends` keeps where each merged list ends so far. Row r becomes
    `new_rows[r]`, and is left out if that is -1.
    """
    for list_id, new_id in enumerate(new_ids):
        end = ends[new_id]
        for at in range(lists.starts[list_id], lists.starts[list_id + 1]):
            if new_rows[lists.rows[at]] >= 0:
                rows[end], values[end] = new_rows[lists.rows[at]], lists.values[at]
                end += 1
        ends[new_id] = end


@kernel
def find_extremes(row_count: int, starts: Array, rows: Array, values: Array, lengths: Array, extremes: Array) -> bool:
    """Fill in `extremes`. Returns False if a list's rows are out of order or out of range."""
    for list_id in range(len(extremes)):
        high, low, previous = -np.inf, np.inf, -1
        for at in range(np.uint64(starts[list_id]), np.uint64(starts[list_id + 1])):
            if not previous < rows[at] < row_count:
                return False
            previous = rows[at]
            high = max(high, values[at])
            low = min(low, lengths[previous] / values[at] if len(lengths) else values[at])
        extremes[list_id, 0], extremes[list_id, 1] = high, low
    return True


@kernel
def find_integers(known: Array, wanted: Array, list_ids: Array) -> None:
    """Write the position of each wanted term in the sorted `known`, or -1."""
    for i in range(len(wanted)):
        at = lower_bound(known, 0, len(known), wanted[i])
        list_ids[i] = at if at < len(known) and known[at] == wanted[i] else -1


@kernel
def find_words(offsets: Array, utf8: Array, wanted_offsets: Array, wanted_utf8: Array, list_ids: Array) -> None:
    """Write the position of each wanted word among sorted words, or -1. Both are as in `WordVocabulary`."""
    for i in range(len(list_ids)):
        start, size = wanted_offsets[i], wanted_offsets[i + 1] - wanted_offsets[i]
        low, high, list_ids[i] = 0, len(offsets) - 1, -1
        while low < high:
            middle = (low + high) >> 1
            difference = offsets[middle + 1] - offsets[middle] - size
            for j in range(size + min(difference, 0)):
                if utf8[offsets[middle] + j] != wanted_utf8[start + j]:
                    difference = np.int64(utf8[offsets[middle] + j]) - np.int64(wanted_utf8[start + j])
                    break
            if difference == 0:
                list_ids[i] = middle
                break
            low, high = (middle + 1, high) if difference < 0 else (low, middle)


@kernel
def add_list_sizes(starts: Array, list_ids: Array, sizes: Array) -> None:
    """Add the length of each list to `sizes`. A list id of -1 adds nothing."""
    for i, list_id in enumerate(list_ids):
        if list_id >= 0:
            sizes[i] += starts[list_id + 1] - starts[list_id]


@kernel
def add_live_list_sizes(
    starts: Array, rows: Array, alive: Array, deleted: Array, cache: Array, list_ids: Array, sizes: Array
) -> None:
    """Like `add_list_sizes`, but count only live rows. `alive` is their mask, and `deleted` lists the others in order.

    `cache` holds each list's count plus one, or 0 until that is known. Threads may race to fill it.
    """
    for i, list_id in enumerate(list_ids):
        if list_id < 0:
            continue
        if not cache[list_id]:
            start, stop = starts[list_id], starts[list_id + 1]
            live = stop - start
            if 64 * len(deleted) < live:
                for row in deleted:
                    start = lower_bound(rows, start, stop, row)
                    live -= start < stop and rows[start] == row
            else:
                for at in range(np.uint64(start), np.uint64(stop)):
                    live -= not alive[np.uint64(rows[at])]
            cache[list_id] = live + 1
        sizes[i] += cache[list_id] - 1


@kernel
def idf_weights(repeats: Array, frequencies: Array, texts: int, weights: Array) -> None:
    """Write each query term's weight: its repeats in the query times Lucene's inverse document frequency."""
    for i, frequency in enumerate(frequencies):
        weights[i] = repeats[i] * math.log1p((texts - frequency + 0.5) / (frequency + 0.5))


@kernel
def count_reached(pointers: Array, sizes: Array) -> tuple[int, int]:
    """Given the size of each query term's list, return the most postings that one query reaches, and the total."""
    most = total = 0
    for query in range(len(pointers) - 1):
        reached = 0
        for i in range(pointers[query], pointers[query + 1]):
            reached += sizes[i]
        most, total = max(most, reached), total + reached
    return most, total
