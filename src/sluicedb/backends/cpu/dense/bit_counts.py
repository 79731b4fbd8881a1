"""The inner loop of the screen under hamming: how many bits differ between a tile of 64 rows and some queries.

As in `products`, a register holds one word of each of LANES rows, and meets the same word of a query in every lane.
Most processors count a register's bits in an instruction or a few. AVX2 looks up each half of a byte in a table, so
there a query's codes have three equal parts: its bytes, then their low halves, and then their high halves.
"""

from numba.core import cgutils

from sluicedb.backends.cpu.dense.transposing import transposed_sum
from sluicedb.backends.cpu.runtime import isa
from sluicedb.backends.cpu.runtime.isa import BYTES, INTS, LANES
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, constant_vector, i32, i64

BY_TABLE = LANES == 8
QUERY_PARTS = 3 if BY_TABLE else 1
RUN_WORDS = 31  # whose counts fit a byte
BITS_PER_NS = 380 if BY_TABLE else 800 if "+avx512vpopcntdq" in isa.FEATURES else 150  # roughly, on one core
NIBBLE_COUNTS = [nibble.bit_count() for nibble in range(16)]


def minus_distances(
    builder: Builder, codes: ArrayAccess, block: Int64, rows: range, queries: ArrayAccess, group: list[Int64]
) -> list[list[Value]]:
    """For each query of a group, a register of minus its distances to the LANES rows that start at each of `rows`.

    `codes` is laid out as `SketchView.codes`, and `rows` counts from the first row of `block`.
    """
    words, sums = codes.shape[2], _zeros(builder, INTS, len(group), len(rows))
    part_words = builder.udiv(queries.shape[1], i64(QUERY_PARTS))
    places = [(builder.add(block, i64(row // 16)), 4 * (row % 16)) for row in rows]

    def count_run(start: Int64, stop: Int64, totals: list[list[Value]]) -> None:
        with cgutils.for_range_slice(builder, start, stop, i64(1)) as (word, _):
            lines = [codes.load(INTS, 0, at, word, byte) for at, byte in places]
            for half in range(2 if BY_TABLE else 1):
                operands = [_nibbles(builder, line, half) for line in lines] if BY_TABLE else lines
                column = builder.add(word, builder.mul(part_words, i64(half + 1))) if BY_TABLE else word
                for query, own in zip(group, totals, strict=True):
                    asked = codegen.splat(builder, queries.load(i32, query, column), LANES)
                    for operand, total in zip(operands, own, strict=True):
                        counts = _count(builder, builder.xor(operand, asked))
                        builder.store(builder.add(builder.load(total), counts), total)

    if not BY_TABLE:
        count_run(i64(0), words, sums)
        return [[builder.neg(builder.load(total)) for total in totals] for totals in sums]
    with cgutils.for_range_slice(builder, i64(0), words, i64(RUN_WORDS)) as (start, _):
        by_byte, stop = _zeros(builder, BYTES, len(group), len(rows)), builder.add(start, i64(RUN_WORDS))
        count_run(start, builder.select(builder.icmp_signed("<", stop, words), stop, words), by_byte)
        for totals, parts in zip(sums, by_byte, strict=True):
            for total, part in zip(totals, parts, strict=True):
                builder.store(_subtract_bytes(builder, builder.load(total), builder.load(part)), total)
    return [[builder.load(total) for total in totals] for totals in sums]


def subtract_distances(builder: Builder, sums: Value, piece: list[Value], asked: Value) -> Value:
    """Take from each row's lane of `sums` its distance from a query, in one of the pieces of `stored_bytes`.

    The counts of a piece's bytes add up to at most 64 in each, so they are summed as words with no carry.
    """
    differing = [builder.xor(register, asked) for register in piece]
    if not BY_TABLE:
        return builder.sub(sums, transposed_sum(builder, [_count(builder, bits) for bits in differing]))
    counts = [builder.add(*(_count(builder, _nibbles(builder, bits, half)) for half in (0, 1))) for bits in differing]
    return _subtract_bytes(builder, sums, transposed_sum(builder, [builder.bitcast(each, INTS) for each in counts]))


def _subtract_bytes(builder: Builder, sums: Value, counts: Value) -> Value:
    return isa.dot4(builder, sums, builder.bitcast(counts, INTS), constant_vector(INTS, -1))


def _zeros(builder: Builder, kind: Value, queries: int, registers: int) -> list[list[Value]]:
    return [[cgutils.alloca_once_value(builder, kind(None)) for _ in range(registers)] for _ in range(queries)]


def _nibbles(builder: Builder, line: Value, half: int) -> Value:
    """The low or the high half of each byte."""
    return builder.and_(builder.lshr(line, constant_vector(INTS, 4 * half)), constant_vector(INTS, 0x0F0F0F0F))


def _count(builder: Builder, bits: Value) -> Value:
    """The set bits of each word or, by table, of each byte, all of which are below 16."""
    if BY_TABLE:
        return codegen.call(
            builder, "llvm.x86.avx2.pshuf.b", BYTES, BYTES(2 * NIBBLE_COUNTS), builder.bitcast(bits, BYTES)
        )
    return codegen.call(builder, f"llvm.ctpop.v{LANES}i32", INTS, bits)
