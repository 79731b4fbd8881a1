"""Top-k and argmax.

The k best items of a row lie in the k groups of consecutive items that have the best peaks. So one pass finds the
peaks, and only those groups are read again. Candidates stay in order of index until a stable sort, which settles ties.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.selection.kth_key import count_above, find_threshold, list_selected, max_key, store_keys
from sluicedb.backends.protocols.backend import Order
from sluicedb.core.arrays import Array, is_tensor, like
from sluicedb.core.memory import require
from sluicedb.host import threads
from sluicedb.host.buffers import as_contiguous
from sluicedb.host.codegen import LOOP_LANES
from sluicedb.host.intrinsics import fetch_add, lowest_bit, prefetch
from sluicedb.host.jit import helper, kernel

COUNTED = 160  # up to this many candidates are sorted by counting those ahead of each
SHORT = 256  # a shorter row is read whole sooner than its peaks are found
PIECE = 2**15  # items that a thread claims at a time
ADVICE = "lower k, or pass fewer rows at a time"


@kernel
def find_peaks(cursor: Array, x: Array, length: int, order: tuple[int, int], fan: int, peaks: Array) -> None:
    groups, step = -(-length // fan), max(1, PIECE // fan)
    while True:
        first = fetch_add(cursor, step)
        if first >= len(peaks):
            break
        row, group = divmod(first, groups)
        for at in range(first, min(first + step, len(peaks))):
            start = row * length + group * fan
            peaks[at] = max_key(x, start, min(start + fan, (row + 1) * length), order)
            group += 1
            if group == groups:
                row, group = row + 1, 0


@helper
def _sort_by_counting(keys: Array, places: Array, count: int, out: Array, tallies: Array) -> None:
    for at in range(count):
        tallies[at] = 0
    for at in range(count):
        ahead = count_above(keys, count, keys[at])
        out[ahead + tallies[ahead]] = places[at]
        tallies[ahead] += 1


@helper
def _sort_by_digits(keys: Array, places: Array, count: int, top: int, tallies: Array) -> int:
    """Sort the first half of `keys` and `places`, with the second as room. Returns the half that they end in."""
    high = max_key(keys[0], 0, count, (top, 0))
    spread, shift, side = high - ~max_key(keys[0], 0, count, (top, -1)), 0, 0  # unsigned, as the distances below are
    while shift < 64 and spread >> shift:
        source, target, origins, moved = keys[side], keys[1 - side], places[side], places[1 - side]
        for digit in range(256):
            tallies[digit] = 0
        for at in range(count):
            tallies[(high - source[at]) >> shift & 255] += 1
        total = 0
        for digit in range(256):
            tallies[digit], total = total, total + tallies[digit]
        for at in range(count):
            digit = (high - source[at]) >> shift & 255
            to = np.uint64(tallies[digit])
            tallies[digit] += 1
            target[to], moved[to] = source[at], origins[at]
        shift, side = shift + 8, 1 - side
    return side


@helper
def _gather(
    row: Array, order: tuple[int, int], top: int, fan: int, peaks: Array, k: int, keys: Array, groups: Array
) -> int:
    """List a row's best groups, and put their keys end to end. Returns how many keys that makes."""
    floor, ties = find_threshold(peaks, len(peaks), k, len(groups) - 1, top)
    chosen, count = list_selected(peaks, len(peaks), floor, ties, groups), 0
    for at in range(chosen):
        prefetch(row, groups[min(at + 8, chosen - 1)] * fan, 0)
        start = groups[at] * fan
        stop = min(start + fan, len(row))
        store_keys(row, start, stop, order, keys[count:])
        count += stop - start
    return count


@kernel
def select(
    cursor: Array, x: Array, length: int, order: tuple[int, int], top: int, fan: int, peaks: Array,
    values: Array, indices: Array, keys: Array, groups: Array, kept: Array, places: Array, tallies: Array,
) -> None:  # fmt: skip
    """`top` is the highest key of x's type. With a `fan` of 0 there are no peaks, and every item is a candidate."""
    (rows, k), step = indices.shape, max(1, PIECE // length)
    most, width = places.shape[1] - 1, len(peaks) // rows
    while True:
        first = fetch_add(cursor, step)
        if first >= rows:
            break
        for row in range(first, min(first + step, rows)):
            base, count = row * length, length
            if fan:
                count = _gather(x[base : base + length], order, top, fan, peaks[row * width :][:width], k, keys, groups)
            else:
                store_keys(x, base, base + length, order, keys)
            if count <= min(most, 2 * LOOP_LANES) and not fan:
                for at in range(count):
                    places[0, at] = at
            else:
                floor, ties = find_threshold(keys, count, k, most, top)
                count = list_selected(keys, count, floor, ties, places[0])
            for at in range(count):
                place = places[0, at]
                kept[0, at] = keys[place]
                if fan:
                    places[0, at] = groups[place >> lowest_bit(fan)] * fan + (place & (fan - 1))
            side = int(count > 1)
            if 1 < count <= COUNTED:
                _sort_by_counting(kept[0], places[0], count, places[1], tallies)
            elif count > COUNTED:
                side = _sort_by_digits(kept, places, count, top, tallies)
            for at in range(k):
                indices[row, at], values[row, at] = places[side, at], x[base + places[side, at]]


def topk(x: Array, k: int, order: Order) -> tuple[Array, Array]:
    items = as_contiguous(x)
    shape, length, size = (*items.shape[:-1], k), items.shape[-1], items.itemsize
    require(math.prod(shape) * (size + 8), "the selection", ADVICE)
    values, indices = np.empty(shape, items.dtype), np.empty(shape, np.int64)
    if items.size:
        bits = items.reshape(-1).view(f"i{size}")
        _fill(
            bits, length, (order.infinity, order.flip), values.reshape(-1, k).view(bits.dtype), indices.reshape(-1, k)
        )
    if is_tensor(x):  # torch does not take NumPy's bfloat16
        return like(values.view(f"i{size}"), x).view(x.dtype), indices
    return values, indices


def _fill(bits: NDArray[Any], length: int, order: tuple[int, int], values: NDArray[Any], indices: NDArray[Any]) -> None:
    (rows, k), kind = indices.shape, bits.dtype
    fan = (
        max(LOOP_LANES, SHORT // 2 if k == 1 else 0, 1 << (length // k).bit_length() // 2)
        if length >= max(3 * LOOP_LANES * k, SHORT)
        else 0
    )
    peaks, top = np.empty(rows * -(-length // fan) if fan else 0, kind), 2 ** (8 * kind.itemsize - 1) - 1
    if fan:
        threads.run_parallel(lambda cursor: find_peaks(cursor, bits, length, order, fan, peaks), bits.nbytes / 20)
    spare = 0 if k == 1 else length if length <= 2 * LOOP_LANES else k // 16 + 4  # sooner sorted than ruled out
    room = min(length, k + spare) + 1
    held = (room * fan if fan else length) + LOOP_LANES
    each = held * kind.itemsize + room * (24 + 2 * kind.itemsize)
    require(each * min(rows, threads.CORES) + values.nbytes + indices.nbytes, "the selection", ADVICE)

    def work(cursor: Array) -> None:
        select(
            cursor, bits, length, order, top, fan, peaks, values, indices, np.empty(held, kind),
            np.empty(room if fan else 0, np.int64), np.empty((2, room), kind), np.empty((2, room), np.int64),
            np.empty(256, np.int64),
        )  # fmt: skip

    threads.run_parallel(work, rows * (50 + held + 20 * k) + len(peaks), rows)


def argmax(x: Array, order: Order) -> Array:
    return topk(x, 1, order)[1][..., 0]
