"""The same products as `products` gives for 8-bit codes, on the matrix units of Intel's AMX.

AMX has eight *tile registers* of 16 lines of 64 bytes. Its multiplication wants its right factor as 16 words for each
of 16 columns, which is how a sketch keeps a block of 16 rows, so nothing is repacked. Registers 0 to 3 hold the sums of
32 queries by 32 rows, 4 and 5 hold the queries, and 6 and 7 the rows.
"""

import ctypes
import functools
import sys

from llvmlite import ir
from numba.core import cgutils

from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, TILE_ROWS
from sluicedb.backends.cpu.runtime import isa
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, Vector, emitter, i8, i64

COMPILED = isa.NAME == "avx512vnni" and {"+amx-tile", "+amx-int8"} <= isa.FEATURES  # or the emitters emit nothing
WORDS = 16  # in one multiplication. A row's codes must be a multiple of this
MIN_BATCH = 8  # fewer queries wait for memory on the vector units as well
BYTE_PRODUCTS_PER_NS = 1000
STORE_WIDTH = 128  # storing the sums takes as long as multiplying so many more components
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18

# Palette 1, and then each register's bytes in a line, as uint16, and its lines.
CONFIGURATION = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]


@functools.cache
def usable() -> bool:
    """Whether this process may use the tile registers. Linux has to be asked first, for all of a process's threads."""
    if not COMPILED or sys.platform != "linux":
        return False
    arguments = SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))


def suits(words: int, batch: int) -> bool:
    """Whether to use AMX for so many queries, and 8-bit codes of so many words."""
    return batch >= MIN_BATCH and words % WORDS == 0 and usable()


def _emit(builder: Builder, instruction: str, *operands: Value) -> None:
    """Emit one instruction. An int names a tile register."""
    values = (i8(operand) if isinstance(operand, int) else operand for operand in operands)
    codegen.call(builder, f"llvm.x86.{instruction}", ir.VoidType(), *values)


@emitter
def configure(builder: Builder) -> None:
    """Set up this thread's tile registers. A kernel does so before it multiplies, and calls `release` afterwards."""
    if COMPILED:
        stored = cgutils.alloca_once_value(builder, Vector(i8, 64)(CONFIGURATION))
        _emit(builder, "ldtilecfg", builder.bitcast(stored, i8.as_pointer()))


@emitter
def release(builder: Builder) -> None:
    """Clear the tile registers, which the system would otherwise save at every switch of threads."""
    if COMPILED:
        _emit(builder, "tilerelease")


@emitter
def multiply_tile(
    builder: Builder, codes: ArrayAccess, slot: Int64, queries: ArrayAccess, first: Int64, out: ArrayAccess
) -> None:
    """As `products.multiply_tile`, for a whole block of queries."""
    if not COMPILED:
        return
    (planes, _, words, _), query_bytes = codes.shape, builder.mul(queries.shape[1], i64(4))
    turn = builder.and_(builder.udiv(first, i64(QUERY_BLOCK)), i64(3))
    for start in range(0, TILE_ROWS, 32):
        blocks = [builder.add(builder.lshr(slot, i64(4)), i64(start // 16 + half)) for half in range(2)]
        for sums in range(4):
            _emit(builder, "tilezero", sums)
        with (
            cgutils.for_range(builder, planes) as outer,
            cgutils.for_range_slice(builder, i64(0), words, i64(WORDS)) as (word, _),
        ):
            plane, column = outer.index, builder.add(builder.mul(outer.index, words), word)
            for half in range(2):
                lines = queries.at(i8, builder.add(first, i64(16 * half)), column)
                _emit(builder, "tileloadd64", 4 + half, lines, query_bytes)
                for part, block in enumerate(blocks):
                    if not half:
                        _emit(builder, "tileloadd64", 6 + part, codes.at(i8, plane, block, word), i64(64))
                    _emit(builder, "tdpbsud", 2 * half + part, 4 + half, 6 + part)
            # Successive blocks of queries each prefetch one block of the next tile, half of it with each half of this.
            ahead = builder.add(builder.add(builder.lshr(slot, i64(4)), i64(TILE_ROWS // 16)), turn)
            for line in range(start // 4, start // 4 + WORDS // 2):
                codegen.emit_prefetch(builder, codes.at(i8, plane, ahead, word, 64 * line))
        for sums in range(4):
            _emit(builder, "tilestored64", sums, out.at(i8, sums // 2 * 16, start + sums % 2 * 16), i64(4 * TILE_ROWS))
