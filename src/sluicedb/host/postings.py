"""Make, merge and look into posting lists. This is done on the host for every backend."""

import math

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import branchless_select, fetch_add
from sluicedb.host.jit import helper, kernel


@helper
def lower_bound(values: Array, low: int, high: int, wanted: int) -> int:
    """The first place in an ascending range that holds `wanted` or more, or its end."""
    size = high - low
    while size > 1:
        half = size >> 1
        low = branchless_select(values[np.uint64(low + half - 1)] < wanted, low + half, low)
        size -= half
    return low + (values[np.uint64(low)] < wanted) if size == 1 else low


@kernel
def survey(pointers: Array, terms: Array, weights: Array, largest: float) -> tuple[int, bool]:
    """The first row whose norm is not within `largest`, or -1, and whether all have ascending terms and no zeros."""
    tidy = True
    for row in range(len(pointers) - 1):
        squares, previous = 0.0, -1
        for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
            squares += np.float64(weights[at]) * np.float64(weights[at])
            tidy &= (terms[at] > previous) & (weights[at] != 0)
            previous = terms[at]
        if not squares <= largest * largest:
            return row, tidy
    return -1, tidy


@kernel
def tally(cursor: Array, cuts: Array, pointers: Array, codes: Array, counts: Array, latest: Array) -> None:
    """For each run of rows between two cuts, count those that hold each code."""
    while True:
        run = fetch_add(cursor, 1)
        if run >= len(counts):
            return
        mine, seen = counts[run], latest[run]
        for row in range(cuts[run], cuts[run + 1]):
            for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
                code = np.uint64(codes[at])
                mine[code] += seen[code] != row
                seen[code] = row


@kernel
def deal(
    cursor: Array, cuts: Array, pointers: Array, codes: Array, weights: Array, ends: Array, latest: Array,
    rows: Array, values: Array,
) -> None:  # fmt: skip
    """Append each entry to its code's list, at the run's own end of it. Without weights, count a row's repeats."""
    while True:
        run = fetch_add(cursor, 1)
        if run >= len(ends):
            return
        mine, seen = ends[run], latest[run]
        for row in range(cuts[run], cuts[run + 1]):
            for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
                code = np.uint64(codes[at])
                if seen[code] == row:
                    values[mine[code] - 1] += 1
                else:
                    place = np.uint64(mine[code])
                    rows[place], values[place] = row, weights[at] if len(weights) else 1
                    mine[code], seen[code] = mine[code] + 1, row


@kernel
def carry(starts: Array, rows: Array, values: Array, numbers: Array, codes: Array, ends: Array, new: Array) -> None:
    """Append each list to that of its code, with its rows renumbered. A row numbered -1 is left out."""
    new_rows, new_values = new
    for term in range(len(codes)):
        end = ends[codes[term]]
        for at in range(starts[term], starts[term + 1]):
            if numbers[rows[at]] >= 0:
                new_rows[end], new_values[end] = numbers[rows[at]], values[at]
                end += 1
        ends[codes[term]] = end


@kernel
def find_peaks(row_count: int, starts: Array, rows: Array, values: Array, lengths: Array, peaks: Array) -> bool:
    """Fill in `Lists.peaks`. False if a list's rows are out of order or out of range."""
    for term in range(len(peaks)):
        high, low, previous = -np.inf, np.inf, -1
        for at in range(np.uint64(starts[term]), np.uint64(starts[term + 1])):
            if not previous < rows[at] < row_count:
                return False
            previous = rows[at]
            high = max(high, values[at])
            low = min(low, lengths[previous] / values[at] if len(lengths) else values[at])
        peaks[term, 0], peaks[term, 1] = high, low
    return True


@kernel
def mark(starts: Array, rows: Array, terms: Array, marks: Array) -> None:
    """For each term and each 64 rows: a bit for each row that has the term, and where in the list they start."""
    for column, term in enumerate(terms):
        at = starts[term]
        for word in range(marks.shape[1]):
            bits, marks[column, word, 1] = 0, at
            while at < starts[term + 1] and rows[at] >> 6 == word:
                bits, at = bits | 1 << (rows[at] & 63), at + 1
            marks[column, word, 0] = bits


@kernel
def find_numbers(known: Array, asked: Array, places: Array) -> None:
    for i in range(len(asked)):
        at = lower_bound(known, 0, len(known), asked[i])
        places[i] = at if at < len(known) and known[at] == asked[i] else -1


@kernel
def find_words(offsets: Array, letters: Array, asked_offsets: Array, asked_letters: Array, places: Array) -> None:
    for i in range(len(places)):
        start, size = asked_offsets[i], asked_offsets[i + 1] - asked_offsets[i]
        low, high, places[i] = 0, len(offsets) - 1, -1
        while low < high:
            middle = (low + high) >> 1
            difference = offsets[middle + 1] - offsets[middle] - size
            for j in range(size + min(difference, 0)):
                if letters[offsets[middle] + j] != asked_letters[start + j]:
                    difference = np.int64(letters[offsets[middle] + j]) - np.int64(asked_letters[start + j])
                    break
            if difference == 0:
                places[i] = middle
                break
            low, high = (middle + 1, high) if difference < 0 else (low, middle)


@kernel
def add_sizes(starts: Array, places: Array, sizes: Array) -> None:
    for i in range(len(places)):
        if places[i] >= 0:
            sizes[i] += starts[places[i] + 1] - starts[places[i]]


@kernel
def add_live_sizes(
    starts: Array, rows: Array, alive: Array, dead: Array, known: Array, places: Array, sizes: Array
) -> None:
    """The same without the dead rows. `known` keeps each list's answer plus one, and threads may race to fill it."""
    for i in range(len(places)):
        term = places[i]
        if term < 0:
            continue
        if not known[term]:
            start, stop = starts[term], starts[term + 1]
            live = stop - start
            if 64 * len(dead) < live:
                for row in dead:
                    start = lower_bound(rows, start, stop, row)
                    live -= start < stop and rows[start] == row
            else:
                for at in range(np.uint64(start), np.uint64(stop)):
                    live -= not alive[np.uint64(rows[at])]
            known[term] = live + 1
        sizes[i] += known[term] - 1


@kernel
def weigh(repeats: Array, sizes: Array, texts: int, weights: Array) -> None:
    """Lucene's inverse document frequency, for each time that the query has the term."""
    for i in range(len(sizes)):
        weights[i] = repeats[i] * math.log1p((texts - sizes[i] + 0.5) / (sizes[i] + 0.5))


@kernel
def most_hits(pointers: Array, sizes: Array) -> tuple[int, int]:
    """The most postings that one query reaches, and those of all."""
    most = total = 0
    for query in range(len(pointers) - 1):
        reached = 0
        for i in range(pointers[query], pointers[query + 1]):
            reached += sizes[i]
        most, total = max(most, reached), total + reached
    return most, total
