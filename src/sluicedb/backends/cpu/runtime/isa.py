"""The only code that depends on the instruction set."""

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from sluicedb.host.jit import Value, Vector, call, f32, filled, i8, i16, i32

# Numba's own target follows NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, and is part of its cache key.
TARGET = cpu_target.target_context.codegen().magic_tuple()  # the platform, the family of processor, and its features
FAMILY, FEATURES = TARGET[1], set(TARGET[2].split(","))
# The families on which the tests have run, as LLVM names them.
TRIED = ("znver3", "znver4", "znver5", "sapphirerapids")

NAME = next((name for name in ("avx512vnni", "avxvnni", "avx2") if f"+{name}" in FEATURES), "portable")
LANES = {"avx512vnni": 16, "avxvnni": 8, "avx2": 8, "portable": 4}[NAME]  # 32-bit lanes in a register
REGISTERS = 4 if LANES == 16 else 2  # registers of rows that a tile kernel keeps for each query
QUERY_TOP = 64 if NAME == "avx2" else 127  # AVX2 saturates a sum of two products at 16 bits
BYTE_PRODUCTS_PER_NS = {"avx512vnni": 200, "avxvnni": 160, "avx2": 90, "portable": 15}[NAME]
FLOAT_PRODUCTS_PER_NS = 12 if NAME == "portable" else 45
MASKED_LOADS = "+avx512bw" in FEATURES  # elsewhere LLVM makes a branch of each lane

BYTES, INTS, FLOATS = Vector(i8, 4 * LANES), Vector(i32, LANES), Vector(f32, LANES)


def dot4(builder: Value, sums: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each 32-bit lane the four products of its unsigned and signed bytes."""
    if NAME.endswith("vnni"):
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, unsigned, signed)
    if NAME == "avx2":
        operands = builder.bitcast(unsigned, BYTES), builder.bitcast(signed, BYTES)
        pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", Vector(i16, 16), *operands)
        return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", INTS, pairs, filled(pairs.type, 1)))
    # A product of two bytes fits 16 bits, and every target multiplies those.
    halves = Vector(i16, 2 * LANES)
    left, right, eight = builder.bitcast(unsigned, halves), builder.bitcast(signed, halves), filled(halves, 8)
    even = builder.mul(builder.and_(left, filled(halves, 255)), builder.ashr(builder.shl(right, eight), eight))
    odd = builder.mul(builder.lshr(left, eight), builder.ashr(right, eight))
    sixteen = filled(INTS, 16)
    for products in (builder.bitcast(even, INTS), builder.bitcast(odd, INTS)):
        pair = builder.add(builder.ashr(products, sixteen), builder.ashr(builder.shl(products, sixteen), sixteen))
        sums = builder.add(sums, pair)
    return sums


def to_float(builder: Value, raw: Value, dtype: Value) -> Value:
    """A vector from a float array as floats. Numba is given float16 as uint16, and bfloat16 as int16."""
    if dtype == types.int16:
        ints = Vector(i32, raw.type.count)
        return builder.bitcast(builder.shl(builder.zext(raw, ints), filled(ints, 16)), Vector(f32, ints.count))
    return _half_to_float(builder, raw) if dtype == types.uint16 else raw


def _half_to_float(builder: Value, bits: Value) -> Value:
    """A vector of float16 bit patterns as float32."""
    lanes = bits.type.count
    floats, ints = Vector(f32, lanes), Vector(i32, lanes)
    if "+f16c" in FEATURES or "+fp-armv8" in FEATURES:
        return builder.fpext(builder.bitcast(bits, Vector(ir.HalfType(), lanes)), floats)
    # Otherwise LLVM would call a runtime routine that the JIT lacks.
    moved = builder.and_(builder.shl(builder.sext(bits, ints), filled(ints, 13)), filled(ints, ~0x70000000))
    exponent = filled(bits.type, 0x7C00)
    special = builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent)
    finite = builder.fmul(builder.bitcast(moved, floats), filled(floats, 2.0**112))
    return builder.select(special, builder.bitcast(builder.or_(moved, filled(ints, 0x7F800000)), floats), finite)
