"""The instruction set that kernels are compiled for, and the arithmetic that has to be written for each one."""

from contextlib import suppress

import numba
from llvmlite import binding, ir
from numba import types

from sluicedb.host.codegen import Builder, Value, Vector, call, constant_vector, f32, i8, i16, i32, lane_numbers


def _target() -> tuple[str, str, str]:
    """The platform, processor family and features that Numba compiles for. Its settings override the host's own."""
    family, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    if features is None:
        features = ""
        with suppress(RuntimeError):  # LLVM cannot list the features on every platform
            features = binding.get_host_cpu_features().flatten()
        features = features if numba.config.ENABLE_AVX else features.replace("+avx", "-avx")
    return binding.get_process_triple(), binding.get_host_cpu_name() if family is None else family, features


TARGET = _target()
FAMILY, FEATURES = TARGET[1], set(TARGET[2].split(","))
# The families on which the tests have run, as LLVM names them.
TRIED = ("znver3", "znver4", "znver5", "sapphirerapids")


def _arm_multiplies(first_factor: str) -> bool:
    """Whether LLVM sums the products of bytes in one instruction, if the first of each is extended by "sext" or "zext".

    Its list of an Arm processor's features leaves those instructions out, so it is given such a sum to compile.
    """
    source = f"""declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
        define i32 @sum(<16 x i8> %a, <16 x i8> %b) {{
            %left = {first_factor} <16 x i8> %a to <16 x i32>
            %right = sext <16 x i8> %b to <16 x i32>
            %products = mul <16 x i32> %left, %right
            %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
            ret i32 %sum
        }}"""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(TARGET[0]).create_target_machine(cpu=FAMILY, features=TARGET[2])
    return "sdot\t" in machine.emit_assembly(binding.parse_assembly(source))


def _name() -> str:
    """The best instructions for sums of products of bytes."""
    if TARGET[0].startswith(("aarch64", "arm64")):
        return "i8mm" if _arm_multiplies("zext") else "sdot" if _arm_multiplies("sext") else "portable"
    return next((name for name in ("avx512vnni", "avxvnni", "avx2") if f"+{name}" in FEATURES), "portable")


NAME = _name()
LANES = {"avx512vnni": 16, "avxvnni": 8, "avx2": 8}.get(NAME, 4)  # 32-bit lanes in a register
REGISTERS = 4 if NAME in ("avx512vnni", "i8mm", "sdot") else 2  # of rows, that a tile kernel keeps for each query
CODE_OFFSET = 128 if NAME == "sdot" else 0  # what `code_operand` takes from each byte
MAX_QUERY_LEVEL = 64 if NAME == "avx2" else 127  # AVX2 saturates a sum of two products at 16 bits
# Rough rates of one core, for estimates of time.
BYTE_PRODUCTS_PER_NS = {"avx512vnni": 200, "avxvnni": 160, "avx2": 90, "i8mm": 100, "sdot": 100, "portable": 15}[NAME]
FLOAT_PRODUCTS_PER_NS = 12 if LANES == 4 else 45
MASKED_LOADS = "+avx512bw" in FEATURES  # without AVX-512, LLVM turns a masked load into a branch for each lane

BYTES, INTS, FLOATS = Vector(i8, 4 * LANES), Vector(i32, LANES), Vector(f32, LANES)  # one register


def code_operand(builder: Builder, unsigned: Value) -> Value:
    """A register of unsigned bytes as `dot4` takes them: less CODE_OFFSET, as `sdot` multiplies only signed ones."""
    return builder.xor(unsigned, constant_vector(INTS, ~0x7F7F7F7F)) if CODE_OFFSET else unsigned


def dot4(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each 32-bit lane the four products of its bytes from `code_operand` and its signed bytes."""
    if NAME in ("i8mm", "sdot"):
        name = f"llvm.aarch64.neon.{'usdot' if NAME == 'i8mm' else 'sdot'}.v4i32.v16i8"
        return call(builder, name, INTS, sums, builder.bitcast(unsigned, BYTES), builder.bitcast(signed, BYTES))
    if NAME.endswith("vnni"):
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, unsigned, signed)
    if NAME == "avx2":
        operands = builder.bitcast(unsigned, BYTES), builder.bitcast(signed, BYTES)
        pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", Vector(i16, 16), *operands)
        return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", INTS, pairs, constant_vector(pairs.type, 1)))
    # A product of two bytes fits 16 bits, and every target multiplies those.
    halves = Vector(i16, 2 * LANES)
    left, right, eight = builder.bitcast(unsigned, halves), builder.bitcast(signed, halves), constant_vector(halves, 8)
    even = builder.mul(builder.and_(left, constant_vector(halves, 255)), builder.ashr(builder.shl(right, eight), eight))
    odd = builder.mul(builder.lshr(left, eight), builder.ashr(right, eight))
    sixteen = constant_vector(INTS, 16)
    for products in (builder.bitcast(even, INTS), builder.bitcast(odd, INTS)):
        pair = builder.add(builder.ashr(products, sixteen), builder.ashr(builder.shl(products, sixteen), sixteen))
        sums = builder.add(sums, pair)
    return sums


def multiply_add(builder: Builder, sums: Value, left: Value, right: Value) -> Value:
    """Add products to a register of sums: lane by lane for FLOATS, or as `dot4` does for INTS."""
    if sums.type == FLOATS:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, sums)
    return dot4(builder, sums, left, right)


def sum_each(builder: Builder, registers: list[Value]) -> Value:
    """A register whose lane i is the sum of the lanes of register i. Their number is a power of two, up to LANES."""
    halves = [lane_numbers(range(start, 2 * LANES, 2)) for start in (0, 1)]  # the even lanes of a pair, and the odd
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(registers[::2], registers[1::2] or registers, strict=True)
        registers = [builder.fadd(*(builder.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
    return registers[0]


def to_float(builder: Builder, raw: Value, dtype: Value) -> Value:
    """Convert a vector that was loaded from an array of `dtype` to floats. See `buffers.as_numba_dtype`."""
    if dtype in (types.int8, types.uint8):
        return (builder.sitofp if dtype.signed else builder.uitofp)(raw, Vector(f32, raw.type.count))
    if dtype == types.int16:
        ints = Vector(i32, raw.type.count)
        return builder.bitcast(builder.shl(builder.zext(raw, ints), constant_vector(ints, 16)), Vector(f32, ints.count))
    return _half_to_float(builder, raw) if dtype == types.uint16 else raw


def _half_to_float(builder: Builder, bits: Value) -> Value:
    """Convert a vector of float16 bit patterns to float32."""
    lanes = bits.type.count
    floats, ints = Vector(f32, lanes), Vector(i32, lanes)
    if "+f16c" in FEATURES or "+fp-armv8" in FEATURES:
        return builder.fpext(builder.bitcast(bits, Vector(ir.HalfType(), lanes)), floats)
    # Without a conversion instruction, `fpext` would call a runtime routine that the JIT lacks.
    shifted = builder.shl(builder.sext(bits, ints), constant_vector(ints, 13))
    shifted, exponent = builder.and_(shifted, constant_vector(ints, ~0x70000000)), constant_vector(bits.type, 0x7C00)
    finite = builder.fmul(builder.bitcast(shifted, floats), constant_vector(floats, 2.0**112))
    not_finite = builder.bitcast(builder.or_(shifted, constant_vector(ints, 0x7F800000)), floats)
    return builder.select(builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent), not_finite, finite)
