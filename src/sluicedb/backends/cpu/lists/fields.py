"""Pack codes, take their fields out, and sum byte tables over a page of them."""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from sluicedb.backends.cpu.lists.panels import arrays_of
from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.arrays import Array
from sluicedb.host.codegen import (
    ArrayAccess,
    Value,
    Vector,
    call,
    constant_vector,
    emit_prefetch,
    f32,
    i8,
    i16,
    i32,
    i64,
    intrinsic,
    splat,
)
from sluicedb.host.intrinsics import fetch_add
from sluicedb.host.jit import Integer, helper, inlined_helper, kernel

PAGE = 64
ROUND = 256  # fields whose entries a 16-bit sum can hold
COPIED = 8  # floats that `decode` moves at a time, so it may read and write so many too far
SPAN = 512
BYTES, PAIRS, FLOATS = Vector(i8, PAGE), Vector(i16, PAGE // 2), Vector(f32, PAGE)

LOOKUP = "permute" if "+avx512vbmi" in isa.FEATURES else "shuffle" if "+avx2" in isa.FEATURES else "scalar"
LOOKUPS_PER_NS = {"permute": 40, "shuffle": 6, "scalar": 2}[LOOKUP]


@intrinsic
def _copy(_: Value, source: Value, start: Value, target: Value, at: Value) -> Value:
    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        source, start, target, at = arrays_of(context, builder, signature, arguments)
        target.store(source.load(Vector(f32, COPIED), start), at)

    return types.void(source, types.int64, target, types.int64), generate


@inlined_helper
def _next_label(
    codes: Array, stream: tuple[int, int, int], stride: Integer, bits: int
) -> tuple[int, tuple[int, int, int]]:
    """A stream is the place of the next byte, and the bits that are left of the last, with their number."""
    at, held, count = stream
    if count < bits:
        at, held, count = at + stride, held | np.int64(codes[np.uint64(at)]) << count, count + 8  # type: ignore[assignment]
    return held & (1 << bits) - 1, (at, held >> bits, count - bits)


@helper
def decode(codes: Array, start: int, stride: Integer, words: Array, sizes: tuple[int, int, int], out: Array) -> None:
    """Lay out the codewords of the code whose bytes are `codes[start::stride]`."""
    subvectors, bits, width = sizes
    if bits == 8 and width <= COPIED:  # the usual code, in half the steps
        for part in range(subvectors):
            _copy(words, ((part << 8) + codes[np.uint64(start + part * stride)]) * width, out, part * width)
        return
    stream = start, 0, 0
    for part in range(subvectors):
        label, stream = _next_label(codes, stream, stride, bits)
        word = ((part << bits) + label) * width
        _copy(words, word, out, part * width)
        for column in range(COPIED, width, COPIED):
            _copy(words, word + column, out, part * width + column)


@helper
def sum_entries(codes: Array, start: int, bits: int, table: Array) -> float:
    """The sum of the entries of a float32 table that a code in a page names."""
    stream, one, other = (start, 0, 0), np.float32(0), np.float32(0)
    for part in range(len(table)):
        label, stream = _next_label(codes, stream, np.int64(PAGE), bits)
        one, other = other, one + table[part, np.uint64(label)]  # two chains of sums overlap
    return np.float64(one) + other


@kernel
def decode_rows(
    cursor: Array, codes: Array, size: int, words: Array, sizes: tuple[int, int, int], row: Array, out: Array
) -> None:
    while True:
        start = fetch_add(cursor, SPAN)
        if start >= len(out):
            break
        for i in range(start, min(start + SPAN, len(out))):
            decode(codes, i * size, np.int64(1), words, sizes, row)
            for j in range(out.shape[1]):
                out[i, j] = row[j]


@kernel
def pack_rows(cursor: Array, labels: Array, bits: int, out: Array) -> None:
    """`out` starts as zeros."""
    while True:
        start = fetch_add(cursor, PAGE)
        if start >= len(out):
            break
        for part in range(len(labels)):
            byte, shift = part * bits >> 3, part * bits & 7
            for i in range(start, min(start + PAGE, len(out))):
                out[i, byte] |= labels[part, i] << shift
                if shift + bits > 8:
                    out[i, byte + 1] |= labels[part, i] >> (8 - shift)


def _pick(builder: Value, first: Value, second: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(first, second, Vector(i32, len(lanes))(lanes))


def _permuted(builder: Value, tables: ArrayAccess, part: Value, fields: Value, bits: int) -> Value:
    lines = [tables.load(BYTES, part, start) for start in range(0, 1 << bits, PAGE)]
    if bits <= 6:
        return call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, lines[0], fields)
    halves = [
        call(builder, "llvm.x86.avx512.vpermi2var.qi.512", BYTES, lines[at], fields, lines[at + 1])
        for at in range(0, len(lines), 2)
    ]
    return builder.select(builder.icmp_signed("<", fields, BYTES(None)), halves[-1], halves[0])


def _shuffled(builder: Value, tables: ArrayAccess, part: Value, fields: Value, bits: int) -> Value:
    """Look the low four bits up in each 16 entries, and let the other bits choose among those."""
    half, results = Vector(i8, 32), []
    for start in (0, 32):
        some = _pick(builder, fields, fields, list(range(start, start + 32)))
        low = builder.and_(some, constant_vector(half, 15))

        def entries(first: int, bit: int, some: Value = some, low: Value = low) -> Value:
            if bit < 4:
                line = tables.load(Vector(i8, 16), part, first)
                return call(builder, "llvm.x86.avx2.pshuf.b", half, _pick(builder, line, line, [*range(16)] * 2), low)
            upper = builder.icmp_signed("<", builder.shl(some, constant_vector(half, 7 - bit)), half(None))
            return builder.select(upper, entries(first + (1 << bit), bit - 1), entries(first, bit - 1))

        results.append(entries(0, bits - 1))
    return _pick(builder, *results, list(range(PAGE)))  # type: ignore[call-arg]


def _one_by_one(builder: Value, tables: ArrayAccess, part: Value, fields: Value, bits: int) -> Value:
    held = cgutils.alloca_once_value(builder, fields)
    with cgutils.for_range(builder, i64(PAGE)) as loop:
        place = builder.gep(builder.bitcast(held, i8.as_pointer()), [loop.index])
        builder.store(tables.load(i8, part, builder.zext(builder.load(place), i64)), place)
    return builder.load(held)


def _sum_round(
    builder: Value, codes: Value, ahead: Value, tables: ArrayAccess, start: Value, stop: Value, bits: int
) -> Value:
    """Emit the sums of the entries that a range of fields name. The tables of fields past the last are zeros."""
    look_up = {"permute": _permuted, "shuffle": _shuffled, "scalar": _one_by_one}[LOOKUP]
    period, eight = (
        8 // math.gcd(8, bits),
        constant_vector(PAIRS, 8),
    )  # after so many fields, one starts on a byte again
    both, odd = (cgutils.alloca_once_value(builder, PAIRS(None)) for _ in range(2))
    with cgutils.for_range_slice(builder, start, stop, i64(period)) as (first, _):
        byte = builder.lshr(builder.mul(first, i64(bits)), i64(3))
        places = [builder.add(byte, i64(i)) for i in range(period * bits // 8)]
        lines = [builder.load(builder.gep(codes, [place]), align=1) for place in places]
        for place in places:
            emit_prefetch(builder, builder.bitcast(builder.gep(ahead, [place]), i8.as_pointer()))
        for i in range(period):
            at, shift = divmod(i * bits, 8)
            high = lines[at + 1] if shift + bits > 8 else BYTES(None)
            shifted = call(builder, f"llvm.fshr.v{PAGE}i8", BYTES, high, lines[at], constant_vector(BYTES, shift))
            fields = builder.and_(shifted, constant_vector(BYTES, (1 << bits) - 1))
            entries = builder.bitcast(look_up(builder, tables, builder.add(first, i64(i)), fields, bits), PAIRS)
            builder.store(builder.add(builder.load(both), entries), both)
            builder.store(builder.add(builder.load(odd), builder.lshr(entries, eight)), odd)
    even = builder.sub(builder.load(both), builder.shl(builder.load(odd), eight))
    return _pick(builder, even, builder.load(odd), [lane // 2 + lane % 2 * PAGE // 2 for lane in range(PAGE)])


@intrinsic
def screen(
    _: Value, codes: Value, start: Value, ahead: Value, tables: Value, sizes: Value, terms: Value, page: Value,
    factors: Value, cosine: Value, uppers: Value,
) -> Value:  # fmt: skip
    """Fill `uppers` with the merits of `base + step * sum` for a page, and return which reach the limit, as bits.

    The page's codes are at byte `start`, and those at `ahead` are fetched meanwhile. `factors` is (step, base, limit).
    """

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        codes, start, ahead, tables, sizes, terms, page, factors, cosine, uppers = arrays_of(
            context, builder, signature, arguments
        )
        subvectors, bits, _ = cgutils.unpack_tuple(builder, sizes)
        step, base, limit = (splat(builder, value, PAGE) for value in cgutils.unpack_tuple(builder, factors))
        here, there = codes.at(BYTES, start), codes.at(BYTES, ahead)
        total, sums = cgutils.alloca_once_value(builder, FLOATS(None)), cgutils.alloca_once(builder, Vector(i16, PAGE))
        with cgutils.for_range_slice(builder, i64(0), subvectors, i64(ROUND)) as (first, _):
            end = builder.add(first, i64(ROUND))
            stop = builder.select(builder.icmp_signed("<", end, subvectors), end, subvectors)
            for width in range(1, 9):
                with builder.if_then(builder.icmp_signed("==", bits, i64(width))):
                    builder.store(_sum_round(builder, here, there, tables, first, stop, width), sums)
            builder.store(builder.fadd(builder.load(total), builder.uitofp(builder.load(sums), FLOATS)), total)
        raw, term = builder.fadd(builder.fmul(builder.load(total), step), base), terms.load(FLOATS, page)
        upper = builder.select(cosine, builder.fmul(raw, term), builder.fadd(raw, term))
        uppers.store(upper, 0)
        return builder.bitcast(builder.fcmp_ordered(">=", upper, limit), ir.IntType(PAGE))

    integer, floats = types.int64, types.UniTuple(types.float32, 3)
    kinds = codes, integer, integer, tables, sizes, terms, integer, floats, types.boolean, uppers
    return types.int64(*kinds), generate
