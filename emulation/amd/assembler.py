"""Turn a kernel's assembly into the machine's code."""

import functools
import re
from typing import NamedTuple

from emulation.amd import cross_lane, library, memory, scalar, vector
from emulation.amd.steps import Step
from emulation.amd.syntax import parse

# These concern only timing and caches.
IDLE = re.compile(
    r"s_(nop|waitcnt_\w+|clause|delay_alu|setprio|sendmsg|sleep|set_inst_prefetch\w+|code_end)|buffer_(inv|wb|gl)\w*"
)


class Code(NamedTuple):
    steps: bytes  # an array of wave.h's `Step`
    lines: list[str]  # the line that each one came from


def assemble(text: str, lanes: int) -> Code:
    """Raises NotImplementedError, naming all the instructions that are not known."""
    steps: list[Step] = []
    labels, lines, unknown = {}, [], {}
    for number, written in enumerate(text.partition(".amdhsa_kernel")[0].splitlines(), 1):
        line = " ".join(written.partition(";")[0].split())
        if line.endswith(":"):
            labels[line[:-1]] = len(steps)
        elif line and not line.startswith("."):
            try:
                steps += _translate(line, lanes)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                unknown[line.split()[0]] = f"{line} ({error!r})"
            lines += [f"line {number}: {line}"] * (len(steps) - len(lines))
    if unknown:
        raise NotImplementedError(f"the emulator lacks {' | '.join(unknown.values())}")
    functions = library.functions(step.body for step in steps)
    return Code(b"".join(step.pack(functions[step.body], labels) for step in steps), lines)


@functools.lru_cache(2**16)
def _translate(line: str, lanes: int) -> list[Step]:
    mnemonic = line.partition(" ")[0]
    if IDLE.fullmatch(mnemonic):
        return []
    if mnemonic == "s_waitcnt":
        return scalar.wait(line)
    first, *second = instructions = [parse(part) for part in line.split(" :: ")]
    if second:
        steps = vector.dual(first, *second, lanes)
    elif cross_lane.INSTRUCTIONS.match(first.name):
        steps = cross_lane.translate(*first)
    elif first.name.startswith("s_"):
        steps = scalar.translate(*first)
    elif first.name.startswith("v_"):
        steps = vector.translate(*first, lanes)
    else:
        steps = memory.translate(*first)
    if left := [name for instruction in instructions for name in instruction.modifiers]:
        raise KeyError(*left)
    return steps
