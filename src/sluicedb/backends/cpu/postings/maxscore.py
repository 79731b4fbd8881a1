"""Search posting lists a window of rows at a time, and skip what cannot reach the k-th best score (MaxScore).

Each query term has a *bound*, the most that it can add to a score. Terms are ranked by their bound for each posting.
The lowest ranks are *non-essential* while their bounds together stay below the threshold, because a row then needs one
of the other, *essential*, terms to be a hit. A window sums the essential lists, and looks its few candidates up in the
non-essential ones. Those sums are in the wrong order, so each candidate that is left is rescored in the query's order.

Two kinds of window skip that first step. If a filter leaves few rows, they all are the candidates. If little could be
skipped, every list is summed in order.

A sum starts at -0.0, which no addition gives, so it also says whether the row shares a term with the query.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.selection.heap import UNFILLED, key_similarity, offer, rank_key, replace_worst
from sluicedb.backends.protocols.postings import LengthNorm
from sluicedb.core.arrays import Array
from sluicedb.host import intrinsics
from sluicedb.host.intrinsics import UNTOUCHED, branchless_select, claims, lowest_bit, pack_flags, popcount
from sluicedb.host.jit import helper, kernel
from sluicedb.host.parallel_kernel import parallel_kernel
from sluicedb.host.postings import lower_bound

FIRST_WINDOW, MAX_WINDOW = 2**8, 2**14  # rows. Windows double in size, since the threshold rises fastest at the start
SEARCH_COST, BITMAP_COST = 12, 2  # looking a row up in a list, in either way, takes as long as summing so many postings
DENSE_ONE_IN = 12  # with a posting for every so many rows, reading all sums is quicker than listing those touched
UNLISTED = -1  # in place of a number of touched rows: they are not being listed

# A query term. Its postings in the window run from `at` up to `upto`, and its list stops at `end`. Item r of an array
# of these also describes rank r: `by_rank` is the term with that rank, and `below` sums the bounds of all lower ranks.
TERM = np.dtype(
    [(name, "i8") for name in ("at", "upto", "end", "bitmap")]
    + [("weight", "f8"), ("bound", "f8"), ("by_rank", "i8"), ("below", "f8")]
)


class CpuPostings(NamedTuple):
    """The fields of `PostingLists`, and bitmaps that find a row in a common term's list without a search."""

    row_count: int
    starts: Array
    rows: Array
    values: Array
    extremes: Array
    lengths: Array
    bitmap_ids: Array  # int32 [terms]: each term's bitmap, or -1
    bitmaps: Array  # int64 [common terms, row_count // 64 + 1, 2]: see `fill_bitmaps`


class WindowScratch(NamedTuple):
    """A thread's buffers for one query and one window. Rows are counted from the window's start."""

    sums: Array  # float64 [MAX_WINDOW]: all -0.0 between windows
    saturated: Array  # float64 [MAX_WINDOW]: BM25's saturated values for one term's postings
    touched: Array  # int32 [MAX_WINDOW + 1]: the rows whose sums have been added to
    candidates: Array  # int32 [MAX_WINDOW + 1]
    terms: Array  # TERM [max_terms + 1]
    term_keys: Array  # int64 [max_terms]: the heap in which terms are ranked


def new_scratch(max_terms: int) -> WindowScratch:
    """Allocate a thread's buffers for queries of up to `max_terms` terms."""
    touched, candidates = np.empty((2, MAX_WINDOW + 1), np.int32)
    terms, term_keys = np.empty(max_terms + 1, TERM), np.empty(max_terms, np.int64)
    return WindowScratch(np.full(MAX_WINDOW, -0.0), np.empty(MAX_WINDOW), touched, candidates, terms, term_keys)


@kernel
def fill_bitmaps(starts: Array, rows: Array, list_ids: Array, bitmaps: Array) -> None:
    """For each list and each 64 rows, write a bit for each row that is in the list, and the position of the first.

    `bitmaps` is [lists, words, 2]. Row r is bit `r % 64` of `bitmaps[list, r // 64, 0]`. Beside that word, at index 1,
    is the position in `rows` of the list's first posting from the word's first row on.
    """
    for bitmap, list_id in enumerate(list_ids):
        at = starts[list_id]
        for word in range(bitmaps.shape[1]):
            bits, bitmaps[bitmap, word, 1] = 0, at
            while at < starts[list_id + 1] and rows[at] >> 6 == word:
                bits, at = bits | 1 << (rows[at] & 63), at + 1
            bitmaps[bitmap, word, 0] = bits


@helper
def _saturate(repeats: Array, length: float, norm: LengthNorm) -> Array:
    """BM25's term-frequency factor."""
    base, slope = norm
    return repeats / (repeats + (base + slope * length))


@helper
def _find_in_bitmap(bitmaps: Array, bitmap: int, row: int) -> tuple[int, bool]:
    """The position of a list's first posting from `row` on, and whether that posting is for `row` itself.

    The position is the word's own, plus the number of its bits that are set below the row's; see `fill_bitmaps`.
    """
    word, bit = np.uint64(row >> 6), row & 63
    bits = bitmaps[np.uint64(bitmap), word, 0]
    return bitmaps[np.uint64(bitmap), word, 1] + popcount(bits & ((1 << bit) - 1)), bits >> bit & 1 != 0


@helper
def _seek(lists: CpuPostings, term: Array, row: int) -> int:
    """The position of a term's first posting from `row` on. Without a bitmap, this gallops from `term.at`."""
    if term.bitmap >= 0:
        return _find_in_bitmap(lists.bitmaps, term.bitmap, row)[0]
    low, step = term.at, 1
    while low + step < term.end and lists.rows[np.uint64(low + step - 1)] < row:
        low, step = low + step, 8 * step
    return lower_bound(lists.rows, low, min(term.end, low + step), row)


@helper
def _rank_terms(lists: CpuPostings, norm: LengthNorm, ids: Array, weights: Array, terms: Array, keys: Array) -> Array:
    """Fill `terms` with those of a query that have lists, given their list `ids`, and rank them by a heapsort.

    Returns their number, and the most by which rounding can move a sum of them.
    """
    count, magnitude = 0, 0.0
    for i in range(len(ids)):
        if ids[i] >= 0:
            term, high, low = terms[count], np.float64(lists.extremes[ids[i], 0]), np.float64(lists.extremes[ids[i], 1])
            term.at, term.end, term.weight = lists.starts[ids[i]], lists.starts[ids[i] + 1], weights[i]
            term.bitmap = lists.bitmap_ids[ids[i]]
            if len(lists.lengths):
                high = low = (1 + 2.0**-22) / (1 + norm[0] / high + norm[1] * low)  # `low` was rounded to float32
            term.bound = max(0.0, weights[i] * high, weights[i] * low)
            magnitude += abs(weights[i]) * max(abs(high), abs(low))
            count += 1
    keys[:count] = UNFILLED
    for t in range(count):
        replace_worst(keys, count, rank_key(-terms[t].bound / (terms[t].end - terms[t].at), t))
    for rank in range(count - 1, -1, -1):
        terms[rank].by_rank = keys[0] & 0x7FFFFFFF
        replace_worst(keys, rank, keys[rank])
    terms[0].below = 0.0
    for rank in range(count):
        terms[rank + 1].below = terms[rank].below + terms[terms[rank].by_rank].bound
    return count, magnitude * (count + 8) * 2.0**-50


@helper
def _threshold(heap: Array, rounding: float) -> float:
    """The value below which a row's sum, made in any order, shows that the row cannot enter the heap."""
    if heap[0] == UNFILLED:
        return -np.inf
    worst = np.float64(key_similarity(heap[0]))
    return float(worst - abs(worst) * 2.0**-22 - 2.0**-148 - rounding)


@helper
def _add(rows: Array, values: Array, weight: float, start: int, sums: Array, touched: Array, count: int) -> int:
    """The inner loop of `_sum_term`."""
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
def _sum_term(lists: CpuPostings, norm: LengthNorm, term: Array, start: int, window: WindowScratch, count: int) -> int:
    """Add a term's postings to the sums of the window that begins at row `start`.

    `count` rows have been touched so far. Unless it is UNLISTED, list the new ones. Returns the new count.
    """
    sums, saturated, touched = window.sums, window.saturated, window.touched
    rows, values = lists.rows[term.at : term.upto], lists.values[term.at : term.upto]
    if not len(lists.lengths):
        return _add(rows, values, term.weight, start, sums, touched, count)
    for i in range(len(rows)):  # a loop of its own, so that its cache misses overlap and the next loop is vectorised
        saturated[i] = lists.lengths[np.uint64(rows[i])]
    for i in range(len(rows)):
        saturated[i] = _saturate(values[i], saturated[i], norm)
    return _add(rows, saturated, term.weight, start, sums, touched, count)


@helper
def _select(window: WindowScratch, count: int, width: int, threshold: float, eligible: Array, start: int) -> int:
    """List as candidates the eligible rows, of the `count` touched, whose sums reach a threshold. Returns how many."""
    sums, touched, candidates, found = window.sums, window.touched, window.candidates, 0
    if count >= 0:
        for i in range(count):
            candidates[np.uint64(found)] = touched[i]
            found += sums[np.uint64(touched[i])] >= threshold
    else:
        for block in range(0, width, 64):
            flags = intrinsics.touched_sums_mask(sums, block, threshold)
            while flags:
                candidates[np.uint64(found)] = block + lowest_bit(flags)
                found, flags = found + 1, flags & (flags - 1)
    if len(eligible):
        count, found = found, 0
        for i in range(count):
            candidates[np.uint64(found)] = candidates[i]
            found += eligible[np.uint64(start + candidates[i])]
    return found


@helper
def _look_up(lists: CpuPostings, norm: LengthNorm, term: Array, row: int) -> Array:
    """What a term adds to a row's sum, or -0.0 if the row lacks it. The term must have a posting in the window."""
    if term.bitmap >= 0:
        at, found = _find_in_bitmap(lists.bitmaps, term.bitmap, row)
    else:
        at = lower_bound(lists.rows, term.at, term.upto - 1, row)
        found = lists.rows[np.uint64(at)] == row
    value = np.float64(lists.values[np.uint64(branchless_select(found, at, term.at))])
    if len(lists.lengths):
        value = _saturate(value, lists.lengths[np.uint64(row)], norm)
    bits = np.float64(term.weight * value).view(np.int64)
    return np.int64(branchless_select(found, bits, UNTOUCHED)).view(np.float64)


@helper
def _look_up_all(lists: CpuPostings, norm: LengthNorm, term: Array, start: int, window: WindowScratch, n: int) -> None:
    """Add a term to the sums of the window's first n candidates."""
    if term.upto > term.at:
        for i in range(n):
            window.sums[np.uint64(window.candidates[i])] += _look_up(lists, norm, term, start + window.candidates[i])


@helper
def _clear(sums: Array, rows: Array, count: int, width: int) -> None:
    """Reset the sums of `count` rows or, if that is UNLISTED, of the whole window."""
    for i in range(width if count < 0 else 0):
        sums[i] = -0.0
    for i in range(count):
        sums[np.uint64(rows[i])] = -0.0


@helper
def _list_eligible(eligible: Array, most: int, candidates: Array) -> int:
    """List a window's eligible rows and return their number, or give up with -1 once there are more than `most`."""
    found, whole = 0, len(eligible) & -64
    for block in range(0, whole, 64):
        flags = pack_flags(eligible, block, 255)
        while flags:
            candidates[np.uint64(found)] = block + lowest_bit(flags)
            found, flags = found + 1, flags & (flags - 1)
        if found > most:
            return -1
    for row in range(whole, len(eligible)):
        candidates[np.uint64(found)] = row
        found += eligible[row]
    return found if found <= most else -1


@helper
def _find_candidates(
    lists: CpuPostings, norm: LengthNorm, eligible: Array, terms: Array, essential: int, start: int, width: int,
    threshold: float, window: WindowScratch, touched: int,
) -> int:  # fmt: skip
    """List the window's rows that may reach the threshold, and return their number. The sums are left clear.

    The ranks from `essential` up are summed. Then each lower rank is added in turn, and the rows that can no longer
    reach the threshold are dropped. `touched` is 0 or UNLISTED.
    """
    sums, candidates = window.sums, window.candidates
    for rank in range(essential, len(terms)):
        touched = _sum_term(lists, norm, terms[terms[rank].by_rank], start, window, touched)
    found = _select(window, touched, width, threshold - terms[essential].below, eligible, start)
    for rank in range(essential - 1, -1, -1):
        if not found:
            break
        term, needed, kept = terms[terms[rank].by_rank], threshold - terms[rank].below, 0
        if found * (SEARCH_COST if term.bitmap < 0 else BITMAP_COST) > term.upto - term.at:
            touched = UNLISTED if (term.upto - term.at) * DENSE_ONE_IN > width else touched
            touched = _sum_term(lists, norm, term, start, window, touched)
        else:
            _look_up_all(lists, norm, term, start, window, found)
        for i in range(found):
            candidates[np.uint64(kept)] = candidates[i]
            kept += sums[np.uint64(candidates[i])] >= needed
        found = kept
    _clear(sums, window.touched, touched, width)
    return found


@parallel_kernel
def scan(
    cursor: Array, lists: CpuPostings, first_id: int, eligible: Array, list_ids: Array,
    pointers: Array, weights: Array, norm: LengthNorm, heaps: Array, window: WindowScratch,
) -> None:  # fmt: skip
    """Offer a segment's rows to `heaps`, int64 [queries, stripes, k]. Threads claim (query, stripe) pairs by `cursor`.

    `first_id`, `eligible` and `list_ids` are as in `SegmentScan`, except that an empty mask stands for all rows.
    `pointers`, `weights` and `norm` are as in `SparseJob`. They come singly because Numba takes about half a
    microsecond to dispatch on each named tuple.
    """
    stripes, sums, candidates, terms = heaps.shape[1], window.sums, window.candidates, window.terms
    for task in claims(cursor, len(heaps) * stripes, 1):
        query, stripe = divmod(task, stripes)
        own, heap = slice(pointers[query], pointers[query + 1]), heaps[query, stripe]
        count, rounding = _rank_terms(lists, norm, list_ids[own], weights[own], terms, window.term_keys)
        stop, last = lists.row_count * stripe // stripes, lists.row_count * (stripe + 1) // stripes
        essential, width = 0, FIRST_WINDOW  # the ranks from `essential` up are essential
        while True:
            threshold, start = _threshold(heap, rounding), last
            while essential < count and terms[essential + 1].below < threshold:
                essential += 1
            for rank in range(essential, count):  # the window starts at the next row that has an essential term
                term = terms[terms[rank].by_rank]
                term.at = _seek(lists, term, stop)
                if term.at < term.end:
                    start = min(start, lists.rows[term.at])
            if start >= last:
                break
            stop, width = min(start + width, last), min(2 * width, MAX_WINDOW)
            postings = skipped = 0
            for rank in range(count):
                term = terms[terms[rank].by_rank]
                term.at = _seek(lists, term, start)
                term.upto = _seek(lists, term, stop)
                postings += term.upto - term.at
                skipped += (term.upto - term.at) * (rank < essential)
            most = (postings - skipped) // (count * SEARCH_COST)
            found = _list_eligible(eligible[start:stop], most, candidates) if len(eligible) else -1
            if found < 0 and 2 * skipped > postings:
                touched = UNLISTED if (postings - skipped) * DENSE_ONE_IN > stop - start else 0
                found = _find_candidates(
                    lists, norm, eligible, terms[:count], essential, start, stop - start, threshold, window, touched
                )
            if found < 0 or found * count * SEARCH_COST > postings:  # sum every list, in the query's order
                touched = UNLISTED if postings * DENSE_ONE_IN > stop - start else 0
                for t in range(count):
                    touched = _sum_term(lists, norm, terms[t], start, window, touched)
                for row in candidates[: _select(window, touched, stop - start, threshold, eligible, start)]:
                    offer(heap, sums[row], first_id + start + row)
                _clear(sums, window.touched, touched, stop - start)
            else:  # rescore only the candidates, in the query's order
                for t in range(count if found else 0):
                    _look_up_all(lists, norm, terms[t], start, window, found)
                for row in candidates[:found]:
                    if np.float64(sums[row]).view(np.int64) != UNTOUCHED:
                        offer(heap, sums[row], first_id + start + row)
                _clear(sums, candidates, found, stop - start)
            for t in range(count):
                terms[t].at = terms[t].upto
