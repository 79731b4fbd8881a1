"""Sum the entries of a query's byte tables over a page of codes, with all 64 rows in the lanes of one vector.

This is asymmetric distance computation, done as in Faiss's fast scan but for labels of 1 to 8 bits. AVX-512 VBMI looks
the entries up with byte permutes, AVX2 with shuffles of 16 entries, and other processors one at a time.
"""

import math

from numba.core import cgutils

from sluicedb.backends.cpu.lists.arguments import PAGE, ListsView
from sluicedb.backends.cpu.runtime import isa
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Boolean, Builder, Int64, Value, Vector, call, constant_vector, i8, i64

SUM_LIMIT = 256  # how many byte entries a 16-bit sum can hold
BYTES, BYTE_PAIRS, FLOATS = Vector(i8, PAGE), Vector(codegen.i16, PAGE // 2), Vector(codegen.f32, PAGE)

LOOKUP = "permute" if "+avx512vbmi" in isa.FEATURES else "shuffle" if "+avx2" in isa.FEATURES else "scalar"
LOOKUPS_PER_NS = {"permute": 40, "shuffle": 6, "scalar": 2}[LOOKUP]


def _pick(builder: Builder, first: Value, second: Value, lanes: range | list[int]) -> Value:
    return builder.shuffle_vector(first, second, codegen.lane_numbers(lanes))


def _look_up_by_permute(builder: Builder, tables: ArrayAccess, part: Value, labels: Value, bits: int) -> Value:
    """One instruction looks up 64 or 128 entries. With 8 bits, the top bit of a label chooses between two results."""
    lines = [tables.load(BYTES, part, start) for start in range(0, 1 << bits, PAGE)]
    if bits <= 6:
        return call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, lines[0], labels)
    halves = [
        call(builder, "llvm.x86.avx512.vpermi2var.qi.512", BYTES, lines[at], labels, lines[at + 1])
        for at in range(0, len(lines), 2)
    ]
    return builder.select(builder.icmp_signed("<", labels, BYTES(None)), halves[-1], halves[0])


def _look_up_by_shuffle(builder: Builder, tables: ArrayAccess, part: Value, labels: Value, bits: int) -> Value:
    """Look the low four bits up in each 16 entries, and let the other bits choose among those results."""
    half = Vector(i8, 32)

    def look_up(some: Value, first: int, bit: int) -> Value:
        """For 32 labels, pick from the entries from `first` on by the bits from `bit` down."""
        if bit < 4:
            line, low = tables.load(Vector(i8, 16), part, first), builder.and_(some, constant_vector(half, 15))
            return call(builder, "llvm.x86.avx2.pshuf.b", half, _pick(builder, line, line, [*range(16)] * 2), low)
        is_set = builder.icmp_signed("<", builder.shl(some, constant_vector(half, 7 - bit)), half(None))
        return builder.select(is_set, look_up(some, first + (1 << bit), bit - 1), look_up(some, first, bit - 1))

    lower, upper = (look_up(_pick(builder, labels, labels, range(at, at + 32)), 0, bits - 1) for at in (0, 32))
    return _pick(builder, lower, upper, range(PAGE))


def _look_up_one_by_one(builder: Builder, tables: ArrayAccess, part: Value, labels: Value, bits: int) -> Value:
    lanes = cgutils.alloca_once_value(builder, labels)
    with cgutils.for_range(builder, i64(PAGE)) as loop:
        lane = builder.gep(builder.bitcast(lanes, i8.as_pointer()), [loop.index])
        builder.store(tables.load(i8, part, builder.zext(builder.load(lane), i64)), lane)
    return builder.load(lanes)


def _sum_entries(
    builder: Builder, codes: Value, next_codes: Value, tables: ArrayAccess, start: Value, stop: Value, bits: int
) -> Value:
    """Emit the 16-bit sums, for a page, of the entries that the labels from `start` to `stop` name.

    The loop may run up to 7 labels past the last, whose tables must be zeros. To avoid widening each byte, entries are
    added as 16-bit pairs. The odd rows are also summed alone, and subtracting those leaves the even rows.
    """
    look_up = {"permute": _look_up_by_permute, "shuffle": _look_up_by_shuffle, "scalar": _look_up_one_by_one}[LOOKUP]
    period = 8 // math.gcd(8, bits)  # after this many labels, one starts on a byte again
    eight = constant_vector(BYTE_PAIRS, 8)
    pairs, odd = (cgutils.alloca_once_value(builder, BYTE_PAIRS(None)) for _ in range(2))
    with cgutils.for_range_slice(builder, start, stop, i64(period)) as (first, _):
        first_byte = builder.lshr(builder.mul(first, i64(bits)), i64(3))
        offsets = [builder.add(first_byte, i64(i)) for i in range(period * bits // 8)]
        lines = [builder.load(builder.gep(codes, [offset]), align=1) for offset in offsets]
        for offset in offsets:
            codegen.emit_prefetch(builder, builder.bitcast(builder.gep(next_codes, [offset]), i8.as_pointer()))
        for i in range(period):
            at, shift = divmod(i * bits, 8)
            high = lines[at + 1] if shift + bits > 8 else BYTES(None)
            shifted = call(builder, f"llvm.fshr.v{PAGE}i8", BYTES, high, lines[at], constant_vector(BYTES, shift))
            labels = builder.and_(shifted, constant_vector(BYTES, (1 << bits) - 1))
            entries = builder.bitcast(look_up(builder, tables, builder.add(first, i64(i)), labels, bits), BYTE_PAIRS)
            builder.store(builder.add(builder.load(pairs), entries), pairs)
            builder.store(builder.add(builder.load(odd), builder.lshr(entries, eight)), odd)
    even = builder.sub(builder.load(pairs), builder.shl(builder.load(odd), eight))
    return _pick(builder, even, builder.load(odd), [lane // 2 + lane % 2 * PAGE // 2 for lane in range(PAGE)])


@codegen.emitter
def bound_page(
    builder: Builder, lists: ListsView, page: Int64, next_page: Int64, tables: ArrayAccess, sizes: Value,
    factors: Value, cosine: Boolean, bounds: ArrayAccess,
) -> Int64:  # fmt: skip
    """Fill `bounds` [PAGE] for a page, prefetch the next, and return a bit for each bound that reaches the threshold.

    `factors` is the float32 (step, base, threshold). A row's bound is `base + step * the sum of its entries`, combined
    with its term.
    """
    subvectors, bits, _ = sizes
    step, base, threshold = (codegen.splat(builder, factor, PAGE) for factor in factors)
    codes, next_codes = (lists.codes.at(BYTES, builder.mul(each, lists.page_bytes)) for each in (page, next_page))
    total = cgutils.alloca_once_value(builder, FLOATS(None))
    sums = cgutils.alloca_once(builder, Vector(codegen.i16, PAGE))
    with cgutils.for_range_slice(builder, i64(0), subvectors, i64(SUM_LIMIT)) as (first, _):
        end = builder.add(first, i64(SUM_LIMIT))
        stop = builder.select(builder.icmp_signed("<", end, subvectors), end, subvectors)
        for width in range(1, 9):  # a loop for each size of label, so that one compiled kernel serves them all
            with builder.if_then(builder.icmp_signed("==", bits, i64(width))):
                builder.store(_sum_entries(builder, codes, next_codes, tables, first, stop, width), sums)
        builder.store(builder.fadd(builder.load(total), builder.uitofp(builder.load(sums), FLOATS)), total)
    product, term = builder.fadd(builder.fmul(builder.load(total), step), base), lists.terms.load(FLOATS, page)
    bound = builder.select(cosine, builder.fmul(product, term), builder.fadd(product, term))
    bounds.store(bound, 0)
    return builder.bitcast(builder.fcmp_ordered(">=", bound, threshold), i64)
