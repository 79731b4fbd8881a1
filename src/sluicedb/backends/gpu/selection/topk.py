"""Plan and launch top-k, in two steps: narrow each row to a few candidates, and then sort those.

Short rows are sorted whole. Longer ones are narrowed by `tournament` or, if k is too large for that, by `radix`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Launch, current_stream
from sluicedb.backends.gpu.selection import radix, sorting, tournament
from sluicedb.backends.gpu.selection.order import INTEGER_TYPES, Candidates, ItemRows, as_rows
from sluicedb.backends.protocols.backend import Order
from sluicedb.core.sizes import cdiv

SMALL = 2**17  # up to so many items in all, short rows are sorted whole, which is faster than narrowing them
SORTED_WHOLE = 2**20  # up to so many items, torch sorts whole rows faster than `radix`'s many launches narrow them
INT64_ORDER = Order(infinity=2**63 - 1, flip=0)  # compares int64 as they are

# Takes a stream, the rows' address and an order. Returns candidates and, unless they are whole rows, their memory.
Narrow = Callable[[int, int, Order], tuple[Candidates, torch.Tensor | None]]


class TopkShape(NamedTuple):
    """All that the choice of kernels for one top-k depends on."""

    target: vendors.GpuTarget
    device: torch.device
    size: int  # bytes in an item
    aligned: bool  # whether the first row starts on a multiple of VECTOR_BYTES
    rows: int
    length: int
    stride: int
    k: int


class TournamentShape(NamedTuple):
    """The shape of a tournament."""

    held: int  # items that a program holds
    fan: int  # items in a group
    levels: tuple[int, ...]  # peaks in each level, lowest first


def topk(target: vendors.GpuTarget, x: torch.Tensor, k: int, order: Order) -> tuple[torch.Tensor, torch.Tensor]:
    """The k best values along the last axis of `x`, best first, and their indices. Ties go to the lower index."""
    shape, device = (*x.shape[:-1], k), x.device
    if not x.numel():
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    x, rows, length, stride = as_rows(x)
    address, stream = x.data_ptr(), current_stream(device)
    narrow, finish = _bind(target, device, x.itemsize, address % vendors.VECTOR_BYTES == 0, rows, length, stride, k)
    candidates, _memory = narrow(stream, address, order)
    values = torch.empty(*shape, dtype=x.dtype, device=device)  # only now, while the GPU is busy
    indices = torch.empty(*shape, dtype=torch.int64, device=device)
    finish(stream, found=candidates, order=order, values=values.data_ptr(), indices=indices.data_ptr())
    return values, indices


def top_keys(target: vendors.GpuTarget, keys: torch.Tensor, k: int) -> torch.Tensor:
    """The k highest of each row of int64 keys, highest first."""
    return topk(target, keys, k, INT64_ORDER)[0]


@functools.lru_cache(1024)
def _bind(*fields: Any) -> tuple[Narrow, Launch]:
    """Choose and bind the two steps, given the fields of a `TopkShape`, which are cheaper to pass than to pack.

    `most` is how many candidates a row may be left with, and `widest` is the most that a sorting network is used for.
    """
    job = TopkShape(*fields)
    rows, length, k, span = job.rows, job.length, job.k, sorting.SPAN.value
    widest = sorting.SIZES[-1] if rows <= job.target.units else span  # torch sorts many wide rows sooner
    most = _network_size(k) if k <= widest else k
    options = _tournament_shapes(length, k, most)
    if length <= (most if k <= widest else k + k // 2) or (length <= span and rows * length <= SMALL):
        narrow, most = _whole_rows(job), length
    elif options:
        narrow = _tournament(job, min(options, key=functools.partial(_microseconds, job)), most)
    elif rows * length <= SORTED_WHOLE:
        narrow, most = _whole_rows(job), length
    else:
        most = k + k // 16
        narrow = _radix(job, most)
    return narrow, _network(job, _network_size(most)) if most <= widest else _library_sort(job, most)


def _network_size(candidates: int) -> int:
    """The smallest sorting network that takes this many candidates."""
    return next(size for size in sorting.SIZES if size >= candidates)


def _tournament_shapes(length: int, k: int, most: int) -> list[TournamentShape]:
    """The tournaments that can narrow a row of this length to between k and `most` candidates."""
    found = []
    for held, fan in itertools.product(tournament.HELD, tournament.FANS):
        if most < held and (length <= held or (k * fan <= held and length <= tournament.LONGEST)):
            levels = [length]
            while levels[-1] > held:
                levels.append(cdiv(levels[-1], fan))
            found.append(TournamentShape(held, fan, tuple(levels[1:])))
    return found


def _microseconds(job: TopkShape, option: TournamentShape) -> float:
    """A tournament's rough time, from measurements on an H100.

    `each` is the time of `descend` for one level, and `moved` is the bytes that `find_peaks` reads and writes. A launch
    takes the host about 5 microseconds, and a multiprocessor moves about 25,000 bytes in one.
    """
    rounds, units = len(option.levels) + 1, job.target.units
    each = max(2.5 + option.held / 1300, job.rows * (option.held + 128) / units / (1800 - option.held / 25))
    moved = job.rows * job.size * (job.length + 3 * sum(option.levels)) if option.levels else 0
    return max(5 * rounds + each, rounds * (each + 1.5) + moved / units / 25_000)  # the host's time, or the GPU's


def _whole_rows(job: TopkShape) -> Narrow:
    """Take every item as a candidate."""
    return lambda _, address, __: (Candidates(address, address, address, job.stride, fixed_count=job.length), None)


def _allocate(job: TopkShape, capacity: int, extra: int) -> tuple[Candidates, torch.Tensor, int]:
    """Candidates to fill in, with `capacity` for each row, their memory, and the address of `extra` more bytes.

    The memory holds, in this order, the indices, the counts, the items and the extra bytes.
    """
    counts = job.rows * capacity  # these offsets are in int64
    items = counts + job.rows
    rest = items + cdiv(counts * job.size, 8)
    memory = torch.empty(rest + cdiv(extra, 8), dtype=torch.int64, device=job.device)
    base = memory.data_ptr()
    return Candidates(base + 8 * items, base, base + 8 * counts, capacity), memory, base + 8 * rest


def _tournament(job: TopkShape, option: TournamentShape, most: int) -> Narrow:
    """Narrow each row to at most `most` candidates by a tournament."""
    (target, _, size, aligned, rows, length, stride, k), (held, fan, levels) = job, option
    capacity, pitch = max(most, held // fan) if levels else most, sum(levels)
    aligned = aligned and (length | stride) * size % vendors.VECTOR_BYTES == 0
    climbs: list[tuple[Launch, int]] = []
    for below, above in itertools.pairwise((length, *levels)):
        variant = tournament.peaks_variant(target, size, fan, aligned and not climbs)
        spans = cdiv(below, tournament.SPAN)
        climbs.append((variant.bind(rows * spans, spans=spans, pitch=pitch), above))
    sizes = {"row_count": rows, "pitch": pitch, "height": len(levels), "fan_bits": fan.bit_length() - 1, "k": k}
    descend = tournament.descend_variant(target, size, held).bind(min(rows, 256 * target.units), **sizes, most=most)
    key_order = Order(infinity=2 ** (8 * size - 1) - 1, flip=0)  # peaks are keys already, so compare them as integers

    def narrow(stream: int, address: int, order: Order) -> tuple[Candidates, torch.Tensor]:
        candidates, memory, peaks = _allocate(job, capacity, rows * pitch * size)
        level = source = ItemRows(address, stride, length)
        out = peaks
        for climb, count in climbs:
            climb(stream, rows=level, order=order if level is source else key_order, peaks=out)
            level, out = ItemRows(out, pitch, count), out + count * size
        descend(stream, rows=source, order=order, peaks=peaks, out=candidates)
        return candidates, memory

    return narrow


def _radix(job: TopkShape, most: int) -> Narrow:
    """Narrow each row to at most `most` candidates by radix selection."""
    span, wanted = radix.SPAN.value, min(radix.MOST_PARTS.value, max(1, 8 * job.target.units // job.rows))
    share = span * cdiv(job.length, span * wanted)
    parts, digits = cdiv(job.length, share), 8 * job.size // radix.DIGIT_BITS.value
    shape = radix.RadixShape(parts=parts, share=share, k=job.k, most=most, pitch=digits * radix.BINS.value + 2 * parts)
    steps = radix.step_variants(job.target, job.size)
    count_digits, count_parts, collect = (step.bind(job.rows * parts, shape=shape, digits=digits) for step in steps)

    def narrow(stream: int, address: int, order: Order) -> tuple[Candidates, torch.Tensor]:
        zeros = torch.zeros(job.rows * shape.pitch, dtype=torch.int64, device=job.device)
        rows, histograms = ItemRows(address, job.stride, job.length), zeros.data_ptr()
        for known in range(digits):
            count_digits(stream, rows=rows, order=order, histograms=histograms, digits=known)
        count_parts(stream, rows=rows, order=order, histograms=histograms)
        candidates, memory, _ = _allocate(job, most, 0)
        collect(stream, rows=rows, order=order, histograms=histograms, out=candidates)
        return candidates, memory

    return narrow


def _network(job: TopkShape, size: int) -> Launch:
    """Sort up to `size` candidates in each row with one kernel."""
    programs = cdiv(job.rows * size, max(size, sorting.SPAN.value))
    return sorting.network_variant(job.target, job.size, size).bind(programs, rows=job.rows, k=job.k)


def _library_sort(job: TopkShape, width: int) -> Launch:
    """Sort up to `width` candidates in each row with torch. The result is called as `_network`'s is."""
    (keys_variant, sorted_variant), dtype = sorting.write_variants(job.size), getattr(torch, INTEGER_TYPES[job.size])
    write_keys = keys_variant.bind(job.rows * cdiv(width, sorting.SPAN.value), width=width)
    write_sorted = sorted_variant.bind(job.rows * cdiv(job.k, sorting.SPAN.value), width=width, k=job.k)

    def finish(stream: int, found: Candidates, order: Order, values: int, indices: int) -> None:
        keys = torch.empty(job.rows, width, dtype=dtype, device=job.device)
        write_keys(stream, found=found, order=order, keys=keys.data_ptr())
        best_first = keys.sort(descending=True, stable=True).indices
        write_sorted(stream, found=found, best_first=best_first.data_ptr(), values=values, indices=indices)

    return finish
