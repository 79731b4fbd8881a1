"""Search posting lists a window of rows at a time, and skip what cannot reach the k-th best score (MaxScore).

The terms that have the least to add for each posting are *minor* while their bounds together stay below the limit: a
row needs one of the others to be a hit. A window sums those others, then looks its few hopeful rows up in the minor
lists. Such sums are in the wrong order, so a row that still reaches the limit is scored again. So is each
row of a window in which a filter allows only a few.

A sum starts at -0.0, which no addition gives, so that it also says whether the row shares a term.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, rank_key, replace_worst
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import (
    UNTOUCHED,
    branchless_select,
    fetch_add,
    lowest_bit,
    pack_flags,
    popcount,
    touched_sums_mask,
)
from sluicedb.host.jit import helper, kernel
from sluicedb.host.postings import lower_bound

WINDOW = 2**14
FIRST_WINDOW = 2**8  # they double from this, since the limit rises fastest at the start
LOOK_UP, MARKED_LOOK_UP = 12, 2  # one takes as long as summing so many postings
CROWDED = 12  # with a posting for every so many rows, it is quicker to look at all sums than to list those touched

# A query's term. Its postings in the window run from `at` up to `upto`. The last two fields go by rank instead: which
# term has that rank, from the most minor up, and the most that all the terms before that one can add.
TERM = np.dtype(
    [(name, "i8") for name in ("at", "upto", "end", "column")]
    + [("weight", "f8"), ("bound", "f8"), ("ranked", "i8"), ("rest", "f8")]
)

Formula = tuple[float, float]  # BM25's base and slope


class Held(NamedTuple):
    """The fields of `Lists`, and marks that find a row in a common term's list without a search."""

    row_count: int
    starts: Array
    rows: Array
    values: Array
    peaks: Array
    lengths: Array
    columns: Array  # for each term, its place in `marks` or -1
    marks: Array  # see `postings_build.mark`


@helper
def _saturated(repeats: Array, length: float, formula: Formula) -> Array:
    return repeats / (repeats + (formula[0] + formula[1] * length))


@helper
def _marked(marks: Array, column: int, row: int) -> tuple[int, bool]:
    """The place in a marked list of the first row from this one on, and whether it is this one."""
    word, bit = np.uint64(row >> 6), row & 63
    bits = marks[np.uint64(column), word, 0]
    return marks[np.uint64(column), word, 1] + popcount(bits & ((1 << bit) - 1)), bits >> bit & 1 != 0


@helper
def _seek(lists: Held, term: Array, row: int) -> int:
    """The place of the term's first row from this one on, which is likely to be near `term.at`."""
    if term.column >= 0:
        return _marked(lists.marks, term.column, row)[0]
    low, step = term.at, 1
    while low + step < term.end and lists.rows[np.uint64(low + step - 1)] < row:
        low, step = low + step, 8 * step
    return lower_bound(lists.rows, low, min(term.end, low + step), row)


@helper
def _open(lists: Held, formula: Formula, places: Array, weights: Array, terms: Array, keys: Array) -> Array:
    """Set up and rank the terms that have lists. Returns their number, and the most that rounding can move a sum."""
    count, magnitude = 0, 0.0
    for i in range(len(places)):
        if places[i] >= 0:
            term, high, low = terms[count], np.float64(lists.peaks[places[i], 0]), np.float64(lists.peaks[places[i], 1])
            term.at, term.end, term.weight = lists.starts[places[i]], lists.starts[places[i] + 1], weights[i]
            term.column = lists.columns[places[i]]
            if len(lists.lengths):
                high = low = (1 + 2.0**-22) / (1 + formula[0] / high + formula[1] * low)  # `low` was rounded
            term.bound = max(0.0, weights[i] * high, weights[i] * low)
            magnitude += abs(weights[i]) * max(abs(high), abs(low))
            count += 1
    keys[:count] = UNFILLED
    for t in range(count):
        replace_worst(keys, count, rank_key(-terms[t].bound / (terms[t].end - terms[t].at), t))
    for rank in range(count - 1, -1, -1):
        terms[rank].ranked = keys[0] & 0x7FFFFFFF
        replace_worst(keys, rank, keys[rank])
    terms[0].rest = 0.0
    for rank in range(count):
        terms[rank + 1].rest = terms[rank].rest + terms[terms[rank].ranked].bound
    return count, magnitude * (count + 8) * 2.0**-50


@helper
def _limit(heap: Array, slack: float) -> float:
    """A row whose sum, in any order, is below this cannot enter the heap."""
    if heap[0] == UNFILLED:
        return -np.inf
    worst = np.float64(key_similarity(heap[0]))
    return float(worst - abs(worst) * 2.0**-22 - 2.0**-148 - slack)


@helper
def _add(rows: Array, values: Array, weight: float, start: int, sums: Array, touched: Array, count: int) -> int:
    if count < 0:
        for i in range(len(rows)):
            sums[np.uint64(rows[i] - start)] += weight * values[i]
        return count
    for i in range(len(rows)):
        row = np.uint64(rows[i] - start)
        before = np.float64(sums[row])
        sums[row], touched[np.uint64(count)] = before + weight * values[i], row
        count += before.view(np.int64) == UNTOUCHED
    return count


@helper
def _sum(lists: Held, formula: Formula, term: Array, start: int, window: Array, count: int) -> int:
    """Add a term to the window's sums. Unless `count` is -1, list the rows that it is the first to touch."""
    sums, spare, touched, _ = window
    rows, values = lists.rows[term.at : term.upto], lists.values[term.at : term.upto]
    if not len(lists.lengths):
        return _add(rows, values, term.weight, start, sums, touched, count)
    for i in range(len(rows)):  # apart, so that the misses of this loop overlap and the next is vectorised
        spare[i] = lists.lengths[np.uint64(rows[i])]
    for i in range(len(rows)):
        spare[i] = _saturated(values[i], spare[i], formula)
    return _add(rows, spare, term.weight, start, sums, touched, count)


@helper
def _reaching(window: Array, count: int, width: int, needed: float, allowed: Array, start: int) -> int:
    """List the allowed rows whose sums reach what is needed, and return their number."""
    sums, _, touched, hopeful = window
    left = 0
    if count >= 0:
        for i in range(count):
            hopeful[np.uint64(left)] = touched[i]
            left += sums[np.uint64(touched[i])] >= needed
    else:
        for block in range(0, width, 64):
            flags = touched_sums_mask(sums, block, needed)
            while flags:
                hopeful[np.uint64(left)] = block + lowest_bit(flags)
                left, flags = left + 1, flags & (flags - 1)
    if len(allowed):
        count, left = left, 0
        for i in range(count):
            hopeful[np.uint64(left)] = hopeful[i]
            left += allowed[np.uint64(start + hopeful[i])]
    return left


@helper
def _look_up(lists: Held, formula: Formula, term: Array, row: int) -> Array:
    """What the term adds to a row's sum, or -0.0. It must have a posting in the window."""
    if term.column >= 0:
        at, found = _marked(lists.marks, term.column, row)
    else:
        at = lower_bound(lists.rows, term.at, term.upto - 1, row)
        found = lists.rows[np.uint64(at)] == row
    value = np.float64(lists.values[np.uint64(branchless_select(found, at, term.at))])
    if len(lists.lengths):
        value = _saturated(value, lists.lengths[np.uint64(row)], formula)
    return np.int64(branchless_select(found, np.float64(term.weight * value).view(np.int64), UNTOUCHED)).view(
        np.float64
    )


@helper
def _look_up_all(lists: Held, formula: Formula, term: Array, start: int, window: Array, left: int) -> None:
    sums, _, _, hopeful = window
    if term.upto > term.at:
        for i in range(left):
            sums[np.uint64(hopeful[i])] += _look_up(lists, formula, term, start + hopeful[i])


@helper
def _offer(heap: Array, score: float, row: int) -> None:
    key = rank_key(score, row)
    if key < heap[0]:
        replace_worst(heap, len(heap), key)


@helper
def _clear(sums: Array, touched: Array, count: int, width: int) -> None:
    for i in range(width if count < 0 else 0):
        sums[i] = -0.0
    for i in range(count):
        sums[np.uint64(touched[i])] = -0.0


@helper
def _few_allowed(allowed: Array, most: int, hopeful: Array) -> int:
    """List a window's allowed rows and return their number, or give up with -1 once there are more than `most`."""
    left, whole = 0, len(allowed) & -64
    for block in range(0, whole, 64):
        flags = pack_flags(allowed, block)
        while flags:
            hopeful[np.uint64(left)] = block + lowest_bit(flags)
            left, flags = left + 1, flags & (flags - 1)
        if left > most:
            return -1
    for row in range(whole, len(allowed)):
        hopeful[np.uint64(left)] = row
        left += allowed[row]
    return left if left <= most else -1


@helper
def _hopeful_rows(
    lists: Held, formula: Formula, allowed: Array, terms: Array, minor: int, start: int, width: int, limit: float,
    window: Array, count: int,
) -> int:  # fmt: skip
    """List the window's rows whose sums reach the limit, and return their number."""
    sums, _, _, hopeful = window
    for rank in range(minor, len(terms)):
        count = _sum(lists, formula, terms[terms[rank].ranked], start, window, count)
    left = _reaching(window, count, width, limit - terms[minor].rest, allowed, start)
    for rank in range(minor - 1, -1, -1):
        if not left:
            break
        term, needed, kept = terms[terms[rank].ranked], limit - terms[rank].rest, 0
        if left * (LOOK_UP if term.column < 0 else MARKED_LOOK_UP) > term.upto - term.at:
            count = -1 if (term.upto - term.at) * CROWDED > width else count
            count = _sum(lists, formula, term, start, window, count)
        else:
            _look_up_all(lists, formula, term, start, window, left)
        for i in range(left):
            hopeful[np.uint64(kept)] = hopeful[i]
            kept += sums[np.uint64(hopeful[i])] >= needed
        left = kept
    _clear(sums, window[2], count, width)
    return left


@kernel
def scan(
    cursor: Array, lists: Held, first: int, allowed: Array, places: Array, pointers: Array, weights: Array,
    formula: Formula, heaps: Array, terms: Array, keys: Array, window: Array,
) -> None:  # fmt: skip
    """Offer rows to `heaps`, which has one for each query and each stripe of the rows. `sums` is left all -0.0."""
    stripes, sums, hopeful = heaps.shape[1], window[0], window[3]
    while True:
        query, stripe = divmod(fetch_add(cursor, 1), stripes)
        if query >= len(heaps):
            return
        entries, heap = slice(pointers[query], pointers[query + 1]), heaps[query, stripe]
        count, slack = _open(lists, formula, places[entries], weights[entries], terms, keys)
        stop, last = lists.row_count * stripe // stripes, lists.row_count * (stripe + 1) // stripes
        minor, width = 0, FIRST_WINDOW
        while True:
            limit, start = _limit(heap, slack), last
            while minor < count and terms[minor + 1].rest < limit:
                minor += 1
            for rank in range(minor, count):
                term = terms[terms[rank].ranked]
                term.at = _seek(lists, term, stop)
                if term.at < term.end:
                    start = min(start, lists.rows[term.at])
            if start >= last:
                break
            stop, width = min(start + width, last), min(2 * width, WINDOW)
            postings = skipped = 0
            for rank in range(count):
                term = terms[terms[rank].ranked]
                term.at = _seek(lists, term, start)
                term.upto = _seek(lists, term, stop)
                postings, skipped = postings + term.upto - term.at, skipped + (term.upto - term.at) * (rank < minor)
            most = (postings - skipped) // (count * LOOK_UP)
            left = _few_allowed(allowed[start:stop], most, hopeful) if len(allowed) else -1
            if left < 0 and 2 * skipped > postings:
                touched = -1 if (postings - skipped) * CROWDED > stop - start else 0
                left = _hopeful_rows(
                    lists, formula, allowed, terms[:count], minor, start, stop - start, limit, window, touched
                )
            if left < 0 or left * count * LOOK_UP > postings:
                touched = -1 if postings * CROWDED > stop - start else 0
                for t in range(count):
                    touched = _sum(lists, formula, terms[t], start, window, touched)
                for row in hopeful[: _reaching(window, touched, stop - start, limit, allowed, start)]:
                    _offer(heap, sums[row], first + start + row)
                _clear(sums, window[2], touched, stop - start)
            else:
                for t in range(count if left else 0):
                    _look_up_all(lists, formula, terms[t], start, window, left)
                for row in hopeful[:left]:
                    if np.float64(sums[row]).view(np.int64) != UNTOUCHED:
                        _offer(heap, sums[row], first + start + row)
                _clear(sums, hopeful, left, stop - start)
            for t in range(count):
                terms[t].at = terms[t].upto


@kernel
def finish(keys: Array, scores: Array, ids: Array) -> None:
    """Split the first of each query's sorted keys into scores and ids."""
    for query in range(len(ids)):
        for i in range(ids.shape[1]):
            key = keys[query, i]
            scores[query, i], ids[query, i] = (
                (-np.inf, -1) if key == UNFILLED else (key_similarity(key), key & 0x7FFFFFFF)
            )
