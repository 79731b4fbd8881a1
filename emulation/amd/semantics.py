"""What each arithmetic instruction computes, as a C++ expression.

A key is a mnemonic without its prefix and, if the expression suits all of them, without its types. An expression has:

- `x`, `y` and `z`, the sources in their type, and `a`, `b` and `c`, their bits;
- `BITS` and `SIGNED`, which describe that type;
- in a scalar instruction, `result`, a variable of the result's type, and the condition code `wave.scc`;
- in a vector instruction, `lane`, its bit `carry` of a mask that is read, and its bit `flag` of one that is written.
"""

import re
from typing import NamedTuple

COMPARISONS = {
    "eq": "x == y",
    "ne": "x != y",
    "lg": "x < y || x > y",
    "lt": "x < y",
    "le": "x <= y",
    "gt": "x > y",
    "ge": "x >= y",
    "o": "x == x && y == y",
    "u": "x != x || y != y",
    "class": "b >> float_class(x) & 1",
}
COMPARISONS |= {f"n{name}": f"!({COMPARISONS[name]})" for name in ("eq", "lg", "lt", "le", "gt", "ge")}

LOGIC = {
    "and": "x & y",
    "or": "x | y",
    "xor": "x ^ y",
    "not": "~x",
    "nand": "~(x & y)",
    "nor": "~(x | y)",
    "xnor": "~(x ^ y)",
    **dict.fromkeys(("andn1", "and_not0"), "~x & y"),
    **dict.fromkeys(("andn2", "and_not1"), "x & ~y"),
    **dict.fromkeys(("orn2", "or_not1"), "x | ~y"),
    "lshl": "x << b % BITS",
    **dict.fromkeys(("lshr", "ashr"), "x >> b % BITS"),
}

COMMON = {
    **dict.fromkeys(("mov", "cvt"), "x"),
    "add": "x + y",
    "sub": "x - y",
    "subrev": "y - x",
    "mul": "x * y",
    "mul_lo": "(u32)x * y",
    "mul_hi": "(i64)x * y >> 32",
    "min": "lesser(x, y)",
    "max": "greater(x, y)",
    "fma": "fused(x, y, z)",
    "floor": "__builtin_floor(x)",
    "ceil": "__builtin_ceil(x)",
    "trunc": "__builtin_trunc(x)",
    "rndne": "__builtin_rint(x)",
    **dict.fromkeys(("cvt_i32_f32", "cvt_i32_f64"), "saturated(x, -0x1p31, 0x1p31 - 1)"),
    **dict.fromkeys(("cvt_u32_f32", "cvt_u32_f64"), "saturated(x, 0, 0x1p32 - 1)"),
    "bfm": "((1u << a % 32) - 1) << b % 32",
    **dict.fromkeys(("brev", "bfrev"), "reversed_bits(x)"),
    **dict.fromkeys(("ff1", "ctz", "ffbl"), "x ? __builtin_ctzll(x) : -1"),
    **dict.fromkeys(("flbit_i32_b32", "flbit_i32_b64", "clz", "ffbh_u32"), "x ? __builtin_clzll(x) - 64 + BITS : -1"),
    # How many leading bits equal the sign.
    **dict.fromkeys(
        ("flbit_i32", "flbit_i32_i64", "cls", "ffbh_i32"), "x && ~x ? __builtin_clrsbll(x) - 63 + BITS : -1"
    ),
}

SCALAR = {
    **COMMON,
    **{name: f"(result = {form}, wave.scc = result != 0, result)" for name, form in LOGIC.items()},
    **dict.fromkeys(("add_u32", "add_i32"), "(wave.scc = __builtin_add_overflow(x, y, &result), result)"),
    **dict.fromkeys(("sub_u32", "sub_i32"), "(wave.scc = __builtin_sub_overflow(x, y, &result), result)"),
    "addc": "(c = (u64)x + y + wave.scc, wave.scc = c >> 32, c)",
    "subb": "(c = (u64)x - y - wave.scc, wave.scc = c >> 63, c)",
    **{f"lshl{n}_add": f"(c = ((u64)x << {n}) + y, wave.scc = c >> 32 != 0, c)" for n in (1, 2, 3, 4)},
    **dict.fromkeys(("min_i32", "min_u32"), "(wave.scc = x < y) ? x : y"),
    **dict.fromkeys(("max_i32", "max_u32"), "(wave.scc = x > y) ? x : y"),
    "cselect": "wave.scc ? x : y",
    "abs": "(wave.scc = x != 0, x < 0 ? -x : x)",
    "sext": "x",
    "bcnt1": "(wave.scc = x != 0, __builtin_popcountll(x))",
    "bfe": "(result = bit_field(x, b % BITS, b >> 16 & 127, SIGNED), wave.scc = result != 0, result)",
    "bitset0": "y & ~((decltype(x))1 << a % BITS)",
    "bitset1": "y | (decltype(x))1 << a % BITS",
    "pack_ll": "(u16)a | b << 16",
    "pack_lh": "(u16)a | (b & 0xffff0000)",
    "pack_hl": "(u32)a >> 16 | b << 16",
    "pack_hh": "(u32)a >> 16 | (b & 0xffff0000)",
    **{f"cmp_{name}": form for name, form in COMPARISONS.items()},
    "bitcmp0": "!(x >> b % BITS & 1)",
    "bitcmp1": "x >> b % BITS & 1",
}


def _dot_of_bytes(left: str, right: str) -> str:
    return "c + " + " + ".join(f"({left})(a >> {n}) * ({right})(b >> {n})" for n in (0, 8, 16, 24))


VECTOR = {
    **COMMON,
    **LOGIC,
    **{f"{verb}_{name}": f"flag = ({form})" for verb in ("cmp", "cmpx") for name, form in COMPARISONS.items()},
    "cndmask": "carry ? y : x",
    # Bits
    "lshlrev": "y << a % BITS",
    **dict.fromkeys(("lshrrev", "ashrrev"), "y >> a % BITS"),
    "or3": "x | y | z",
    "xor3": "x ^ y ^ z",
    "and_or": "(x & y) | z",
    "lshl_or": "x << b % BITS | z",
    "bitop3": "by_truth_table(x, y, z, step.immediate)",
    "bfi": "(x & y) | (~x & z)",
    "bfe": "bit_field(x, b % 32, c % 32, SIGNED)",
    "alignbit": "((u64)x << 32 | y) >> c % 32",
    "alignbyte": "((u64)x << 32 | y) >> c % 4 * 8",
    "perm": "permuted_bytes((u64)x << 32 | y, z)",
    "pack": "(u16)a | b << 16",
    "bcnt": "__builtin_popcount(x) + y",
    "mbcnt_lo": "__builtin_popcountll(x & ((1ull << lane) - 1)) + y",
    "mbcnt_hi": "__builtin_popcountll((u64)x << 32 & ((1ull << lane) - 1)) + y",
    # Integers
    "add_co": "(c = (u64)x + y + carry, flag = c >> 32, c)",
    "sub_co": "(c = (u64)x - y - carry, flag = c >> 63, c)",
    "subrev_co": "(c = (u64)y - x - carry, flag = c >> 63, c)",
    "add_clamp_u32": "saturated((f64)x + y, 0, 0x1p32 - 1)",
    "sub_clamp_u32": "x > y ? x - y : 0",
    "add_clamp_i32": "saturated((f64)x + y, -0x1p31, 0x1p31 - 1)",
    "sub_clamp_i32": "saturated((f64)x - y, -0x1p31, 0x1p31 - 1)",
    "add3": "x + y + z",
    "add_lshl": "(x + y) << c % BITS",
    "lshl_add": "(x << b % BITS) + z",
    "xad": "(x ^ y) + z",
    "mad": "x * y + z",
    **dict.fromkeys(("mad_u32_u24", "mad_i32_i24", "mad_i32_i16"), "x * y + c"),
    "mad_u32_u16": "(u32)x * y + c",
    "mad_u64_u32": "(flag = __builtin_add_overflow((u64)x * y, c, &c), c)",
    "mad_i64_i32": "(i64)x * y + c",
    "dot4_i32_i8": _dot_of_bytes("i8", "i8"),
    "dot4_u32_u8": _dot_of_bytes("u8", "u8"),
    # Order
    "min3": "lesser(lesser(x, y), z)",
    "max3": "greater(greater(x, y), z)",
    "minmax": "greater(lesser(x, y), z)",
    "maxmin": "lesser(greater(x, y), z)",
    "med3": "greater(lesser(x, y), lesser(greater(x, y), z))",
    "minimum3": "x != x || y != y || z != z ? x + y + z : lesser(lesser(x, y), z)",
    "maximum3": "x != x || y != y || z != z ? x + y + z : greater(greater(x, y), z)",
    # Floats. The hardware's approximations are exact here, and so is the last step of a division.
    **dict.fromkeys(("rcp", "rcp_iflag"), "1 / x"),
    "rsq": "1 / __builtin_sqrt(x)",
    "sqrt": "__builtin_sqrt(x)",
    "exp": "__builtin_exp2(x)",
    "log": "__builtin_log2(x)",
    "ldexp": "__builtin_ldexp(x, (i32)b)",
    "div_scale": "x",
    "div_fmas": "fused(x, y, z)",
    "div_fixup": "z / y",
    "dot2_f32_f16": "as<f32>(c) + (f64)x * y + (f64)as<f16>(a >> 16) * as<f16>(b >> 16)",
    "cvt_pk_bf16_f32": "to_bfloat16(x) | to_bfloat16(y) << 16",
    "cvt_pk_f16_f32": "bits((f16)x) | bits((f16)y) << 16",
    **{f"cvt_f32_ubyte{n}": f"(u8)(a >> {8 * n})" for n in range(4)},
}

# `x` is in memory, `y` is the data, and `z` is what a compare-and-swap expects.
ATOMIC = {name: (COMMON | LOGIC)[name] for name in ("add", "sub", "and", "or", "xor", "min", "max")}
ATOMIC |= {"swap": "y", "cmpswap": "x == z ? y : x"}


class Meaning(NamedTuple):
    expression: str
    result_type: str
    source_type: str

    @property
    def declarations(self) -> str:
        """The C++ that makes `x`, `y`, `z`, `BITS` and `SIGNED`, given `a`, `b` and `c`."""
        kind = self.source_type
        read = "bit_field({}, 0, 24, SIGNED)" if kind[1:] == "24" else f"as<{kind}>({{}})"
        values = ", ".join(f"{value} = {read.format(raw)}" for value, raw in zip("xyz", "abc", strict=True))
        return f"enum {{ BITS = {kind[1:]}, SIGNED = {int(kind[0] == 'i')} }}; auto {values};"


def meaning(table: dict[str, str], mnemonic: str) -> Meaning:
    """Look a mnemonic up. The first type in it is the result's, and the last is the sources'."""
    name, types = mnemonic[2:], re.findall(r"_(b?[biuf](?:8|16|24|32|64))(?=_|$)", mnemonic)
    expression = table.get(name) or table[re.sub(r"(_b?[biuf]\d+)+$", "", name)]
    return Meaning(expression, "u32" if "_pk_" in name else types[0], types[-1])
