"""Registers and constants, with the modifiers that apply as they are read or written."""

import re
import struct
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    CONSTANT, SCALAR, VECTOR = range(3)


class Mode(IntEnum):
    """What happens to the rest of a register, when an operand is a part of one."""

    PAD = 0  # it counts as zeros
    EXTEND_OR_PRESERVE = 1  # a source is sign-extended, and a target keeps its other bits
    WIDEN_HALF = 2  # a source is a float16, and is converted to float32


class Operand(NamedTuple):
    kind: Kind
    at: int  # the first register's number, or a constant's bits
    words: int = 1
    shift: int = 0  # where a part of a register starts
    bits: int = 0  # the size of that part, or 0 for the whole
    mode: Mode = Mode.PAD
    clear: int = 0  # the sign bit, for an absolute value
    flip: int = 0  # the sign bit, for a negation


NAMED = {"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1)}
NAMED |= {"exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1)}
HALVES = {None: (0, 0), ".l": (0, 16), ".h": (16, 16)}
FIRST_ACCUMULATOR = 256
SPARE = "v516"  # beyond the real registers, for instructions that take several steps


def operand(text: str, kind: str = "b32") -> Operand:
    """Parse an operand whose type is `kind`, such as "f16"."""
    sign = 1 << int(kind[1:]) - 1
    if found := re.fullmatch(r"-([|a-z].*)|neg\((.*)\)", text):
        return operand(found[1] or found[2], kind)._replace(flip=sign)
    if found := re.fullmatch(r"\|(.*)\||abs\((.*)\)", text):
        return operand(found[1] or found[2], kind)._replace(clear=sign)
    if found := re.fullmatch(r"sext\((.*)\)", text):
        return operand(found[1], kind)._replace(mode=Mode.EXTEND_OR_PRESERVE)
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\])?(\.[lh])?", text):
        file, first, last, half = found.groups()
        at, words = int(first) + FIRST_ACCUMULATOR * (file == "a"), int(last or first) - int(first) + 1
        return Operand(Kind.SCALAR if file == "s" else Kind.VECTOR, at, words, *HALVES[half])
    if text in NAMED:
        return Operand(Kind.SCALAR, *NAMED[text])
    return Operand(Kind.CONSTANT, _constant(text, kind))


def _constant(text: str, kind: str) -> int:
    if "." in text:
        return int.from_bytes(struct.pack({"64": "d", "16": "e"}.get(kind[1:], "f"), float(text)), "little")
    value = 0 if text in ("off", "null") else int(text, 0)
    upper_half = kind == "f64" and "x" in text and value < 2**32  # which is all that a float64 literal gives
    return value << 32 if upper_half else value


def subrange(text: str, start: int, count: int = 1) -> str:
    """`count` registers, `start` into a range of them. A constant stays as it is."""
    if not (found := re.match(r"([sva])\[?(\d+)", text)):
        return text
    first = int(found[2]) + start
    return f"{found[1]}[{first}:{first + count - 1}]"
