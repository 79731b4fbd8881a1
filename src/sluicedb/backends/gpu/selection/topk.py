"""Plan and launch top-k: narrow each row to a few candidates, then sort those."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sluicedb.backends.gpu.runtime import vendors
from sluicedb.backends.gpu.runtime.launch import Launch, current_stream
from sluicedb.backends.gpu.selection import radix, sorting, tournament
from sluicedb.backends.gpu.selection.order import VECTOR_BYTES, WIDTHS, as_rows
from sluicedb.backends.gpu.selection.sorting import Candidates
from sluicedb.backends.protocols.backend import Order
from sluicedb.core.sizes import cdiv

SMALL = 2**17  # items that are sooner sorted than narrowed, in short rows
SORTED_WHOLE = 2**20  # the same for torch's sort, against `radix` and its many launches

# Takes a stream, an address and an order. The tensor that it returns holds the candidates, unless they are whole rows.
Narrow = Callable[[int, int, Order], tuple[Candidates, torch.Tensor | None]]
Finish = Callable[[int, Candidates, Order, int, int], None]


class Job(NamedTuple):
    target: vendors.GpuTarget
    device: torch.device
    size: int  # bytes in an item
    aligned: bool  # the first row is
    rows: int
    length: int
    stride: int
    k: int


class Bracket(NamedTuple):
    """The shape of a tournament."""

    held: int  # items that a program holds
    fan: int
    levels: tuple[int, ...]  # peaks in each, lowest first


def topk(target: vendors.GpuTarget, x: torch.Tensor, k: int, order: Order) -> tuple[torch.Tensor, torch.Tensor]:
    shape, device = (*x.shape[:-1], k), x.device
    if not x.numel():
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    x, rows, length, stride = as_rows(x)
    address, stream = x.data_ptr(), current_stream(device)
    narrow, finish = _bind(target, device, x.itemsize, address % VECTOR_BYTES == 0, rows, length, stride, k)
    candidates, _memory = narrow(stream, address, order)
    values = torch.empty(*shape, dtype=x.dtype, device=device)  # only now, while the card is busy
    indices = torch.empty(*shape, dtype=torch.int64, device=device)
    finish(stream, candidates, order, values.data_ptr(), indices.data_ptr())
    return values, indices


@functools.lru_cache(1024)
def _bind(*fields: Any) -> tuple[Narrow, Finish]:
    job = Job(*fields)
    rows, length, k = job.rows, job.length, job.k
    span = sorting.SPAN.value
    widest = sorting.SIZES[-1] if rows <= job.target.units else span  # torch sorts many wide rows sooner
    most = _fitting(k) if k <= widest else k
    brackets = _brackets(length, k, most)
    if length <= (most if k <= widest else k + k // 2) or (length <= span and rows * length <= SMALL):
        narrow, most = _whole_rows(job), length
    elif brackets:
        narrow = _tournament(job, min(brackets, key=functools.partial(_microseconds, job)), most)
    elif rows * length <= SORTED_WHOLE:
        narrow, most = _whole_rows(job), length
    else:
        most = k + k // 16
        narrow = _radix(job, most)
    return narrow, _network(job, _fitting(most)) if most <= widest else _library_sort(job, most)


def _fitting(candidates: int) -> int:
    return next(size for size in sorting.SIZES if size >= candidates)


def _brackets(length: int, k: int, most: int) -> list[Bracket]:
    found = []
    for held, fan in itertools.product(tournament.HELD, tournament.FANS):
        if most < held and (length <= held or (k * fan <= held and length <= tournament.LONGEST)):
            levels = [length]
            while levels[-1] > held:
                levels.append(cdiv(levels[-1], fan))
            found.append(Bracket(held, fan, tuple(levels[1:])))
    return found


def _microseconds(job: Job, bracket: Bracket) -> float:
    """A rough time, from measurements on an H100."""
    rounds, units = len(bracket.levels) + 1, job.target.units
    each = max(2.5 + bracket.held / 1300, job.rows * (bracket.held + 128) / units / (1800 - bracket.held / 25))
    moved = job.rows * job.size * (job.length + 3 * sum(bracket.levels)) if bracket.levels else 0
    return max(5 * rounds + each, rounds * (each + 1.5) + moved / units / 25_000)  # the host's time, or the card's


def _whole_rows(job: Job) -> Narrow:
    return lambda _, address, __: (Candidates(address, job.stride, address, address, job.length), None)


def _room_for(job: Job, room: int, extra: int) -> tuple[Candidates, torch.Tensor, int]:
    """Candidates to fill in, their memory, and the address of `extra` more bytes of it."""
    slots = job.rows * room
    items = slots + job.rows
    rest = items + cdiv(slots * job.size, 8)
    memory = torch.empty(rest + cdiv(extra, 8), dtype=torch.int64, device=job.device)
    base = memory.data_ptr()
    return Candidates(base + 8 * items, room, base, base + 8 * slots), memory, base + 8 * rest


def _tournament(job: Job, bracket: Bracket, most: int) -> Narrow:
    (target, _, size, aligned, rows, length, stride, k), (held, fan, levels) = job, bracket
    room, pitch = max(most, held // fan) if levels else most, sum(levels)
    aligned = aligned and (length | stride) * size % VECTOR_BYTES == 0
    climbs: list[tuple[Launch, int, int]] = []
    for below, above in itertools.pairwise((length, *levels)):
        spans, variant = (
            cdiv(below, tournament.SPAN),
            tournament.peaks_variant(target, size, fan, aligned and not climbs),
        )
        climbs.append((variant.bind(rows * spans), spans, above))
    descend = tournament.descend_variant(target, size, held).bind(min(rows, 256 * target.units))
    key_order, shape = Order(2 ** (8 * size - 1) - 1, 0), (pitch, len(levels), fan.bit_length() - 1, k, most)

    def narrow(stream: int, address: int, order: Order) -> tuple[Candidates, torch.Tensor]:
        candidates, memory, peaks = _room_for(job, room, rows * pitch * size)
        below, out = (address, stride, length, *order), peaks
        for climb, spans, count in climbs:
            climb(stream, *below, spans, out, pitch)
            below, out = (out, pitch, count, *key_order), out + count * size
        descend(stream, address, stride, length, *order, *candidates[:4], rows, peaks, *shape)
        return candidates, memory

    return narrow


def _radix(job: Job, most: int) -> Narrow:
    span, wanted = radix.SPAN.value, min(radix.MOST_PARTS.value, max(1, 8 * job.target.units // job.rows))
    share = span * cdiv(job.length, span * wanted)
    parts, digits = cdiv(job.length, share), 8 * job.size // radix.DIGIT.value
    pitch = digits * radix.BINS.value + 2 * parts
    tally, census, collect = (variant.bind(job.rows * parts) for variant in radix.steps(job.target, job.size))

    def narrow(stream: int, address: int, order: Order) -> tuple[Candidates, torch.Tensor]:
        tallies = torch.zeros(job.rows * pitch, dtype=torch.int64, device=job.device)
        common = stream, address, job.stride, job.length, *order, parts, share, job.k, most, tallies.data_ptr(), pitch
        for known in range(digits):
            tally(*common, known)
        census(*common, digits)
        candidates, memory, _ = _room_for(job, most, 0)
        collect(*common, digits, *candidates[:4])
        return candidates, memory

    return narrow


def _network(job: Job, size: int) -> Finish:
    programs = cdiv(job.rows * size, max(size, sorting.SPAN.value))
    rank = sorting.rank_variant(job.target, job.size, size).bind(programs)
    return lambda stream, found, order, values, indices: rank(stream, *found, *order, job.rows, job.k, values, indices)


def _library_sort(job: Job, width: int) -> Finish:
    (keys_variant, ranked_variant), dtype = sorting.write_variants(job.size), getattr(torch, WIDTHS[job.size])
    write_keys = keys_variant.bind(job.rows * cdiv(width, sorting.SPAN.value))
    write_ranked = ranked_variant.bind(job.rows * cdiv(job.k, sorting.SPAN.value))

    def finish(stream: int, found: Candidates, order: Order, values: int, indices: int) -> None:
        keys = torch.empty(job.rows, width, dtype=dtype, device=job.device)
        write_keys(stream, *found, *order, width, keys.data_ptr())
        ranked = keys.sort(descending=True, stable=True).indices
        write_ranked(stream, *found, width, ranked.data_ptr(), job.k, values, indices)

    return finish
