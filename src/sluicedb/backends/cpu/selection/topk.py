"""Top-k and argmax along the rows of an array.

Split a row into groups of consecutive items. Its k best items lie in the k groups that have the highest maxima, so one
pass finds the maxima, and only those groups are read again. `kth_key` cuts their items down to a few more than k
candidates. These stay in order of index until a stable sort, so ties go to the lower index.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.runtime import scratch
from sluicedb.backends.cpu.selection.kth_key import count_above, find_threshold, list_selected, max_key, store_keys
from sluicedb.backends.protocols.backend import Order
from sluicedb.core.arrays import Array, is_tensor, like
from sluicedb.core.memory import require
from sluicedb.core.sizes import cdiv
from sluicedb.host import threads
from sluicedb.host.buffers import INT64, as_contiguous
from sluicedb.host.codegen import LOOP_LANES
from sluicedb.host.intrinsics import claims, lowest_bit, prefetch
from sluicedb.host.jit import Fields, helper
from sluicedb.host.parallel_kernel import parallel_kernel

MAX_RANK_SORTED = 160  # more candidates than this get a radix sort
MIN_GROUPED_LENGTH = 256  # a shorter row is read whole in less time than its maxima take to find
SPAN = 2**15  # items that a thread claims at a time
ADVICE = "lower k, or pass fewer rows at a time"  # for a MemoryError


class TopkInput(NamedTuple):
    """The rows to select from. Items, keys and maxima all have one signed integer type."""

    items: Array  # [rows * length], the bits of the values
    length: int
    order: tuple[int, int]  # the fields of an `Order`
    top: int  # the highest key of the type
    group_size: int  # a power of two, or 0 if rows are not grouped and every item is read
    maxima: Array  # [rows * groups in a row], the highest key of each group


class TopkScratch(NamedTuple):
    """One thread's scratch. `capacity` is one more than the most candidates of a row."""

    keys: Array  # the keys of a row's best groups, end to end, or of the whole row; LOOP_LANES longer than that
    groups: Array  # [capacity] int64, the numbers of those groups
    candidate_keys: Array  # [2, capacity]; sorting moves the candidates between the two halves
    indices: Array  # [2, capacity] int64, the candidates' indices in their row
    counts: Array  # [256] int64, for sorting


@parallel_kernel
def _find_maxima(cursor: Array, input_fields: Fields) -> None:
    """Fill in the maxima of the groups that this thread claims."""
    items, length, order, _, group_size, maxima = TopkInput(*input_fields)
    groups, step = (length + group_size - 1) // group_size, max(1, SPAN // group_size)
    for first in claims(cursor, len(maxima), step):
        row, group = divmod(first, groups)
        for i in range(first, min(first + step, len(maxima))):
            start = row * length + group * group_size
            maxima[i] = max_key(items, start, min(start + group_size, (row + 1) * length), order)
            group += 1
            if group == groups:
                row, group = row + 1, 0


@helper
def _rank_sort(keys: Array, indices: Array, count: int, out: Array, ties: Array) -> None:
    """Write `indices` to `out` in stable order of falling key, by counting the keys above each one."""
    for i in range(count):
        ties[i] = 0
    for i in range(count):
        above = count_above(keys, count, keys[i])
        out[above + ties[above]] = indices[i]
        ties[above] += 1


@helper
def _radix_sort(keys: Array, indices: Array, count: int, top: int, counts: Array) -> int:
    """Sort `keys[0]` and `indices[0]` by falling key, a byte at a time. Returns which half they end up in, 0 or 1.

    The digits are the bytes of each key's distance below the highest, the lowest byte first, so only the bytes in which
    the keys differ take a pass. `top` is the highest key of the type. `(top, 0)` is the `Order` that reads keys as they
    are, and `(top, -1)` the one that complements them, so that `~max_key` finds the lowest.
    """
    high = max_key(keys[0], 0, count, (top, 0))
    spread, shift, half = high - ~max_key(keys[0], 0, count, (top, -1)), 0, 0  # unsigned, as the distances below are
    while shift < 64 and spread >> shift:
        from_keys, to_keys, from_indices, to_indices = keys[half], keys[1 - half], indices[half], indices[1 - half]
        for digit in range(256):
            counts[digit] = 0
        for i in range(count):
            counts[(high - from_keys[i]) >> shift & 255] += 1
        total = 0
        for digit in range(256):
            counts[digit], total = total, total + counts[digit]
        for i in range(count):
            digit = (high - from_keys[i]) >> shift & 255
            to = np.uint64(counts[digit])
            counts[digit] += 1
            to_keys[to], to_indices[to] = from_keys[i], from_indices[i]
        shift, half = shift + 8, 1 - half
    return half


@helper
def _read_best_groups(source: TopkInput, row: int, k: int, keys: Array, groups: Array) -> int:
    """List a row's best groups in `groups`, and put their items' keys end to end in `keys`. Returns how many keys."""
    length, size = source.length, source.group_size
    width = (length + size - 1) >> lowest_bit(size)
    items, maxima = source.items[row * length :], source.maxima[row * width :]
    threshold, ties = find_threshold(maxima, width, k, len(groups) - 1, source.top)
    chosen, count = list_selected(maxima, width, threshold, ties, groups), 0
    for i in range(chosen):
        prefetch(items, groups[min(i + 8, chosen - 1)] * size, 0)
        start = groups[i] * size
        stop = min(start + size, length)
        store_keys(items, start, stop, source.order, keys[count:])
        count += stop - start
    return count


@parallel_kernel
def _select(cursor: Array, input_fields: Fields, out_values: Array, out_indices: Array, scratch_fields: Fields) -> None:
    """Fill in the outputs, [rows, k], for the rows that this thread claims."""
    source, (keys, groups, candidate_keys, indices, counts) = TopkInput(*input_fields), TopkScratch(*scratch_fields)
    items, length, order, top, group_size, _ = source
    (rows, k), step, most = out_indices.shape, max(1, SPAN // length), indices.shape[1] - 1
    for first in claims(cursor, rows, step):
        for row in range(first, min(first + step, rows)):
            base, count = row * length, length
            if group_size:
                count = _read_best_groups(source, row, k, keys, groups)
            else:
                store_keys(items, base, base + length, order, keys)
            if count <= min(most, 2 * LOOP_LANES) and not group_size:  # every item is a candidate
                for i in range(count):
                    indices[0, i] = i
            else:
                threshold, ties = find_threshold(keys, count, k, most, top)
                count = list_selected(keys, count, threshold, ties, indices[0])
            for i in range(count):
                position = indices[0, i]
                candidate_keys[0, i] = keys[position]
                if group_size:
                    group, member = position >> lowest_bit(group_size), position & (group_size - 1)
                    indices[0, i] = groups[group] * group_size + member
            half = int(count > 1)
            if 1 < count <= MAX_RANK_SORTED:
                _rank_sort(candidate_keys[0], indices[0], count, indices[1], counts)
            elif count > MAX_RANK_SORTED:
                half = _radix_sort(candidate_keys, indices, count, top, counts)
            for i in range(k):
                out_indices[row, i], out_values[row, i] = indices[half, i], items[base + indices[half, i]]


def topk(x: Array, k: int, order: Order) -> tuple[Array, Array]:
    """The k best values along the last axis of x, best first, and their indices. k is at most that axis's length."""
    items = as_contiguous(x)
    shape, size = (*items.shape[:-1], k), items.itemsize
    require(math.prod(shape) * (size + 8), "the selection", ADVICE)
    values, indices = np.empty(shape, items.dtype), np.empty(shape, INT64)
    if items.size:
        bits = items.reshape(-1).view(f"i{size}")
        _select_rows(bits, items.shape[-1], order, values.reshape(-1, k).view(bits.dtype), indices.reshape(-1, k))
    if is_tensor(x):  # torch does not take NumPy's bfloat16
        return like(values.view(f"i{size}"), x).view(x.dtype), indices
    return values, indices


def argmax(x: Array, order: Order) -> Array:
    """The first index of the best value along the last axis of x."""
    return topk(x, 1, order)[1][..., 0]


def _new_scratch(kind: np.dtype[Any], key_count: int, capacity: int) -> Fields:
    keys, groups, counts = np.empty(key_count, kind), np.empty(capacity, INT64), np.empty(256, INT64)
    return tuple(TopkScratch(keys, groups, np.empty((2, capacity), kind), np.empty((2, capacity), INT64), counts))


def _select_rows(bits: NDArray[Any], length: int, order: Order, values: NDArray[Any], indices: NDArray[Any]) -> None:
    """Size the groups and the scratch, and run the two kernels."""
    (rows, k), kind, group_size = indices.shape, bits.dtype, 0
    if length >= max(3 * LOOP_LANES * k, MIN_GROUPED_LENGTH):  # about sqrt(length / k) balances the two readings
        group_size = max(LOOP_LANES, MIN_GROUPED_LENGTH // 2 if k == 1 else 0, 1 << (length // k).bit_length() // 2)
    maxima = np.empty(rows * cdiv(length, group_size) if group_size else 0, kind)
    source = tuple(TopkInput(bits, length, order[:], 2 ** (8 * kind.itemsize - 1) - 1, group_size, maxima))
    if group_size:
        threads.run_parallel(_find_maxima, (source,), bits.nbytes / 20)
    extra = 0 if k == 1 else length if length <= 2 * LOOP_LANES else k // 16 + 4  # quicker to sort than to rule out
    capacity = min(length, k + extra) + 1
    key_count = (capacity * group_size or length) + LOOP_LANES
    scratch_bytes = key_count * kind.itemsize + capacity * (24 + 2 * kind.itemsize)
    require(scratch_bytes * min(rows, threads.CORES) + values.nbytes + indices.nbytes, "the selection", ADVICE)
    nanoseconds = rows * (50 + key_count + 20 * k) + len(maxima)
    with scratch.borrow(_new_scratch, kind, key_count, capacity) as own:
        threads.run_parallel(_select, (source, values, indices), nanoseconds, rows, own)
