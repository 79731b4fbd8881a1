"""Turn registers that each hold parts of a few rows into those of a tile, which have one word of LANES rows."""

from sluicedb.backends.cpu.runtime.isa import LANES
from sluicedb.host.codegen import Builder, Int64, Value, i64, lane_numbers


def transpose(builder: Builder, registers: list[Value]) -> list[Value]:
    """Transpose each square of some registers' lanes, by swapping the off-diagonal quarters of ever smaller ones."""
    side = len(registers) // 2
    while side:
        pairs = {
            i: _swap(builder, registers[i], registers[i | side], side) for i in range(len(registers)) if not i & side
        }
        registers = [pairs[i & ~side][bool(i & side)] for i in range(len(registers))]
        side //= 2
    return registers


def transposed_sum(builder: Builder, registers: list[Value]) -> Value:
    """The sum of the integer registers that `transpose` would give. Adding after each step spares most of its swaps."""
    while side := len(registers) // 2:
        registers = [builder.add(*_swap(builder, registers[i], registers[i + side], side)) for i in range(side)]
    return registers[0]


def _swap(builder: Builder, first: Value, second: Value, side: int) -> tuple[Value, Value]:
    """Exchange every second run of `side` lanes in the first register with the run before it in the second."""
    lower = lane_numbers([j - side + LANES if j & side else j for j in range(LANES)])
    upper = lane_numbers([j + LANES if j & side else j + side for j in range(LANES)])
    return builder.shuffle_vector(first, second, lower), builder.shuffle_vector(first, second, upper)


def word_index(builder: Builder, plane: Int64, row: Int64, word: Int64) -> tuple[Int64, Int64, Int64, Int64]:
    """The index in `SketchView.codes` of the first byte of a row's word."""
    return plane, builder.lshr(row, i64(4)), word, builder.shl(builder.and_(row, i64(15)), i64(2))
