"""Translate vector arithmetic and matrix products."""

import re

from emulation.amd.cross_lane import with_dpp
from emulation.amd.operands import SPARE, Mode, Operand, operand, subrange
from emulation.amd.semantics import VECTOR, Meaning, meaning
from emulation.amd.steps import Step
from emulation.amd.syntax import Instruction, Modifiers

# The part of a register that an SDWA modifier selects: its first bit and its size.
PARTS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 0)}
UNUSED_BITS = {"UNUSED_PAD": Mode.PAD, "UNUSED_PRESERVE": Mode.EXTEND_OR_PRESERVE}
MATRIX = re.compile(r"v_(mfma|wmma)_([fi]32)_(16|32)x\3x(\d+)_?(i8|iu8|b?f16|f32)(?:_1k)?")


def translate(name: str, operands: list[str], modifiers: Modifiers, lanes: int) -> list[Step]:
    if found := MATRIX.fullmatch(name):
        return [_matrix(found, operands, modifiers)]
    if name.startswith("v_pk_"):
        return _packed(name.replace("pk_", ""), operands, modifiers, lanes)
    if name.startswith("v_swap"):
        spare = f"{SPARE}.l" if name.endswith("16") else SPARE
        moves = [spare, operands[0]], operands, [operands[1], spare]
        return [_arithmetic(name.replace("swap", "mov"), move, {}, lanes) for move in moves]
    return [_arithmetic(name, operands, modifiers, lanes)]


def dual(first: Instruction, second: Instruction, lanes: int) -> list[Step]:
    """Translate two instructions that issue together, so that each reads the registers as they were before both."""
    name, (target, *sources) = _with_all_sources(first.name, first.operands)
    early = _arithmetic(name, [SPARE, *sources], first.modifiers, lanes)
    return [early, _arithmetic(*second, lanes), move(target, SPARE)]


def move(target: str, source: str, **modifiers: object) -> Step:
    return _arithmetic("v_mov_b32", [target, source], modifiers, 64)


def _with_all_sources(name: str, operands: list[str]) -> tuple[str, list[str]]:
    """Rewrite an instruction that adds to its target as one with three sources."""
    if found := re.match(r"v_(fma|ma|dot\d)c_", name):
        return name.replace(found[0], "v_mad_" if found[1] == "ma" else f"v_{found[1]}_"), [*operands, operands[0]]
    return name, operands


def _arithmetic(name: str, operands: list[str], modifiers: Modifiers, lanes: int) -> Step:
    name, operands = _with_all_sources(name, list(operands))
    flags = carries = "null"  # the masks, with a bit for each lane, that are written and read
    if re.match(r"v_(\w+_co_|mad_[ui]64|div_scale)", name):
        flags = operands.pop(1)
    if "cndmask" in name or ("_co_" in name and len(operands) == 4):
        carries = operands.pop() if len(operands) == 4 else "vcc_lo"
    if name.startswith("v_cmp"):
        flags = "exec_lo" if "cmpx" in name and lanes == 32 else operands.pop(0)
        operands.insert(0, "null")
    if name == "v_dot4_i32_iu8" and modifiers.pop("neg_lo")[:2] == [1, 1]:  # which says that both are signed
        name = "v_dot4_i32_i8"
    if modifiers.pop("clamp", False):
        name = f"{name[:-4]}_clamp{name[-4:]}"

    if name.startswith("v_fma_mix"):
        found = meaning(VECTOR, "v_fma_f32" if name == "v_fma_mix_f32" else "v_fma_f16_f32")
        target, *sources = _mixed_operands(name, operands, modifiers)
    else:
        found = meaning(VECTOR, name)
        target, *sources = _operands(name, found, operands, modifiers, lanes)
    padding = ["0"] * (3 - len(sources))
    step = Step(_body(found, len(sources)), [target, *sources, *padding, flags, carries], modifiers.pop("bitop3", 0))
    return with_dpp(step, modifiers)


def _body(found: Meaning, sources: int) -> str:
    reads = "".join(f"read_vector(wave, step.operands[{n + 1}], sources[{n}]);" for n in range(1, sources))
    a, b, c = (f"sources[{n}][lane]" if n < sources else "0" for n in range(3))
    return f"""
        Values sources[3]; Results results;
        u64 written = read_first_source(wave, step, sources[0]); {reads}
        u64 carries = read_scalar(wave, step.operands[5]), flags = 0;
        EACH_LANE {{
            u64 a = {a}, b = {b}, c = {c}, carry = carries >> lane & 1, flag = 0;
            {found.declarations}
            results.set(lane, bits(({found.result_type})({found.expression})));
            flags |= flag << lane;
        }}
        write_vector(wave, step.operands[0], results, written);
        write_scalar(wave, step.operands[4], flags & written);"""


def _operands(name: str, found: Meaning, texts: list[str], modifiers: Modifiers, lanes: int) -> list[Operand]:
    """The target and the sources, narrowed to the parts of registers that the modifiers select."""
    types = found.source_type, "b32" if re.search("ldexp|class", name) else found.source_type, found.source_type
    target, sources = operand(texts[0]), list(map(operand, texts[1:], types))
    high_halves = modifiers.pop("op_sel", None)
    if found.result_type[1:] == "16":
        preserves = lanes == 32 or high_halves or re.match("v_(mad|fma|m..3)_", name)
        shift = 16 if high_halves and high_halves[len(sources)] else target.shift
        target = target._replace(shift=shift, bits=16, mode=Mode.EXTEND_OR_PRESERVE if preserves else Mode.PAD)
    if "dst_sel" in modifiers:
        shift, bits = PARTS[modifiers.pop("dst_sel")]
        target = target._replace(shift=shift, bits=bits, mode=UNUSED_BITS[modifiers.pop("dst_unused")])
    for n, source in enumerate(sources):
        if part := modifiers.pop(f"src{n}_sel", "WORD_1" if high_halves and high_halves[n] else None):
            shift, bits = PARTS[part]
            sources[n] = source._replace(shift=shift, bits=bits)
    return [target, *sources]


def _mixed_operands(name: str, texts: list[str], modifiers: Modifiers) -> list[Operand]:
    """The operands of v_fma_mix, each of which is a float32 or a float16 in either half of a register."""
    target, sources = operand(texts[0]), [operand(text, "f32") for text in texts[1:]]
    if name != "v_fma_mix_f32":
        target = target._replace(shift=16 if "mixhi" in name else 0, bits=16, mode=Mode.EXTEND_OR_PRESERVE)
    high_halves, are_halves = modifiers.pop("op_sel", (0, 0, 0)), modifiers.pop("op_sel_hi", (0, 0, 0))
    for n, source in enumerate(sources):
        if are_halves[n]:
            at = operand(texts[n + 1], "f16").at
            sources[n] = source._replace(at=at, shift=16 * high_halves[n], bits=16, mode=Mode.WIDEN_HALF)
    return [target, *sources]


def _packed(name: str, operands: list[str], modifiers: Modifiers, lanes: int) -> list[Step]:
    """Translate an operation on pairs as two plain ones. The first result waits in a spare register."""
    target, *sources = operands
    picks = modifiers.pop("op_sel", (0, 0, 0)), modifiers.pop("op_sel_hi", (1, 1, 1))
    negated = modifiers.pop("neg_lo", (0, 0, 0)), modifiers.pop("neg_hi", (0, 0, 0))

    def signed(half: int, texts: list[str]) -> list[str]:
        return [f"neg({text})" if minus else text for text, minus in zip(texts, negated[half], strict=False)]

    def whole_registers(half: int) -> list[str]:
        if name == "v_mov_b32":
            return [subrange(sources[half], picks[0][half])]
        chosen = zip(sources, picks[half], strict=False)  # the upper item of a constant is zero
        return signed(half, ["0" if pick and text[0] not in "sva" else subrange(text, pick) for text, pick in chosen])

    if name.endswith("32"):
        places = enumerate((SPARE, subrange(target, 1)))
        steps = [_arithmetic(name, [place, *whole_registers(half)], {}, lanes) for half, place in places]
        return [*steps, move(subrange(target, 0), SPARE)]
    steps = [
        _arithmetic(name, [place, *signed(half, sources)], {"op_sel": [*picks[half][: len(sources)], half]}, lanes)
        for half, place in enumerate((SPARE, target))
    ]
    return [*steps, _arithmetic("v_mov_b16", [target, SPARE], {"op_sel": [0, 0]}, lanes)]


def _matrix(found: re.Match[str], operands: list[str], modifiers: Modifiers) -> Step:
    unit, result, size, depth, factor = found.groups()
    left = right = factor
    if factor == "iu8":
        left, right = ("i8" if signed else "u8" for signed in modifiers.pop("neg_lo", (0, 0))[:2])
    arguments = result, left, right, size, depth, "true" if unit == "wmma" else "false"
    return Step(f"multiply_matrices<{', '.join(arguments)}>(wave, step);", operands)
