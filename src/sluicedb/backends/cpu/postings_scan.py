"""Search posting lists a window of rows at a time, and skip what cannot reach the k-th best score (MaxScore).

The terms that have the least to add for each posting are *minor* while their bounds together stay below the limit: a
row needs one of the others to be a hit. A window sums those others, then looks its few hopeful rows up in the minor
lists. Such sums are in the wrong order, so a row that still reaches the limit is scored again.

A sum starts at -0.0, which no addition gives, so that it also says whether the row shares a term.
"""

import numpy as np

from sluicedb.arrays import Array
from sluicedb.backends.cpu.best import UNFILLED, key_gain, rank_key, replace_worst
from sluicedb.backends.cpu.jit import helper, kernel
from sluicedb.backends.cpu.machine import fetch_add
from sluicedb.backends.cpu.postings_build import lower_bound
from sluicedb.backends.postings import Lists

WINDOW = 2**14
FIRST_WINDOW = 2**8  # they double from this, since the limit rises fastest at the start
LOOK_UP = 12  # a binary search takes as long as summing so many postings
UNTOUCHED = -(2**63)  # the bits of -0.0

# A query's term. Its postings in the window run from `at` up to `upto`. The last two fields go by rank instead: which
# term has that rank, from the most minor up, and the most that all the terms before that one can add.
TERM = np.dtype([*((name, "i8") for name in ("at", "upto", "end")), *((name, "f8") for name in ("weight", "bound")),
                 ("ranked", "i8"), ("rest", "f8")])  # fmt: skip

Formula = tuple[float, float]  # BM25's base and slope


@helper
def _gain(lists: Lists, formula: Formula, weight: float, at: Array) -> Array:
    value = np.float64(lists.values[np.uint64(at)])
    if len(lists.lengths):
        value /= value + (formula[0] + formula[1] * lists.lengths[np.uint64(lists.rows[np.uint64(at)])])
    return weight * value


@helper
def _seek(rows: Array, low: int, high: int, row: int) -> int:
    """`lower_bound`, for an answer that is likely to be near the start."""
    step = 1
    while low + step < high and rows[np.uint64(low + step - 1)] < row:
        low, step = low + step, 4 * step
    return lower_bound(rows, low, min(high, low + step), row)


@helper
def _open(lists: Lists, formula: Formula, places: Array, weights: Array, terms: Array, keys: Array) -> Array:
    """Set up and rank the terms that have lists. Returns their number, and the most that rounding can move a sum."""
    count, magnitude = 0, 0.0
    for i in range(len(places)):
        if places[i] >= 0:
            term, high, low = terms[count], np.float64(lists.peaks[places[i], 0]), np.float64(lists.peaks[places[i], 1])
            term.at, term.end, term.weight = lists.starts[places[i]], lists.starts[places[i] + 1], weights[i]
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
    worst = np.float64(key_gain(heap[0]))
    return float(worst - abs(worst) * 2.0**-22 - 2.0**-148 - slack)


@helper
def _sum(lists: Lists, formula: Formula, term: Array, start: int, sums: Array, touched: Array, count: int) -> int:
    """Add a term to the window's sums, and list the rows that it is the first to touch."""
    weight = term.weight
    for at in range(np.uint64(term.at), np.uint64(term.upto)):
        row = np.uint64(lists.rows[at] - start)
        touched[np.uint64(count)] = row
        count += np.float64(sums[row]).view(np.int64) == UNTOUCHED
        sums[row] += _gain(lists, formula, weight, at)
    return count


@helper
def _look_up(lists: Lists, formula: Formula, term: Array, row: int) -> Array:
    at = lower_bound(lists.rows, term.at, term.upto, row)
    return _gain(lists, formula, term.weight, at) if at < term.upto and lists.rows[np.uint64(at)] == row else 0.0


@helper
def _offer(heap: Array, score: float, row: int) -> None:
    key = rank_key(score, row)
    if key < heap[0]:
        replace_worst(heap, len(heap), key)


@helper
def _clear(sums: Array, touched: Array, count: int) -> None:
    for i in range(count):
        sums[np.uint64(touched[i])] = -0.0


@helper
def _whole_window(
    lists: Lists, formula: Formula, allowed: Array, terms: Array, start: int, first: int, limit: float, heap: Array,
    sums: Array, touched: Array,
) -> None:  # fmt: skip
    count = 0
    for t in range(len(terms)):
        count = _sum(lists, formula, terms[t], start, sums, touched, count)
    for i in range(count):
        row = np.uint64(touched[i])
        if sums[row] >= limit and (not len(allowed) or allowed[start + touched[i]]):
            _offer(heap, sums[row], first + start + touched[i])
        sums[row] = -0.0


@helper
def _hopeful_rows(
    lists: Lists, formula: Formula, allowed: Array, terms: Array, minor: int, start: int, limit: float, sums: Array,
    touched: Array, hopeful: Array,
) -> int:  # fmt: skip
    """List the window's rows whose sums reach the limit, and return their number."""
    count = left = 0
    for rank in range(minor, len(terms)):
        count = _sum(lists, formula, terms[terms[rank].ranked], start, sums, touched, count)
    needed = limit - terms[minor].rest
    for i in range(count):
        hopeful[np.uint64(left)] = touched[i]
        left += (sums[np.uint64(touched[i])] >= needed) & (not len(allowed) or allowed[start + touched[i]])
    for rank in range(minor - 1, -1, -1):
        if not left:
            break
        term, needed, kept = terms[terms[rank].ranked], limit - terms[rank].rest, 0
        if left * LOOK_UP > term.upto - term.at:
            count = _sum(lists, formula, term, start, sums, touched, count)
        else:
            for i in range(left):
                sums[np.uint64(hopeful[i])] += _look_up(lists, formula, term, start + hopeful[i])
        for i in range(left):
            hopeful[np.uint64(kept)] = hopeful[i]
            kept += sums[np.uint64(hopeful[i])] >= needed
        left = kept
    _clear(sums, touched, count)
    return left


@kernel
def scan(
    cursor: Array, lists: Lists, first: int, allowed: Array, places: Array, pointers: Array, weights: Array,
    formula: Formula, heaps: Array, terms: Array, keys: Array, sums: Array, touched: Array, hopeful: Array,
) -> None:  # fmt: skip
    """Offer rows to `heaps`, which has one for each query and each stripe of the rows. `sums` is left all -0.0."""
    stripes = heaps.shape[1]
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
                term.at = _seek(lists.rows, term.at, term.end, stop)
                if term.at < term.end:
                    start = min(start, lists.rows[term.at])
            if start >= last:
                break
            stop, width = min(start + width, last), min(2 * width, WINDOW)
            postings = skipped = 0
            for rank in range(count):
                term = terms[terms[rank].ranked]
                term.at = _seek(lists.rows, term.at, term.end, start)
                term.upto = _seek(lists.rows, term.at, min(term.end, term.at + stop - start), stop)
                postings, skipped = postings + term.upto - term.at, skipped + (term.upto - term.at) * (rank < minor)
            left = postings
            if 2 * skipped > postings:
                left = _hopeful_rows(
                    lists, formula, allowed, terms[:count], minor, start, limit, sums, touched, hopeful
                )
            if left * count * LOOK_UP > postings:
                _whole_window(lists, formula, allowed, terms[:count], start, first, limit, heap, sums, touched)
            else:
                for i in range(left):
                    score = 0.0
                    for t in range(count):
                        score += _look_up(lists, formula, terms[t], start + hopeful[i])
                    _offer(heap, score, first + start + hopeful[i])
            for t in range(count):
                terms[t].at = terms[t].upto


@kernel
def finish(keys: Array, scores: Array, ids: Array) -> None:
    """Split the first of each query's sorted keys into scores and ids."""
    for query in range(len(ids)):
        for i in range(ids.shape[1]):
            key = keys[query, i]
            scores[query, i], ids[query, i] = (-np.inf, -1) if key == UNFILLED else (key_gain(key), key & 0x7FFFFFFF)
