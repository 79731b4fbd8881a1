"""What the machine runs. An instruction becomes one step, or a few."""

import struct
from collections.abc import Sequence
from enum import IntEnum, IntFlag
from typing import NamedTuple

from emulation.amd.operands import Operand, operand

MOST_OPERANDS = 6


class Space(IntEnum):
    GLOBAL, LDS, BUFFER, SCRATCH = range(4)


class Dpp(IntFlag):
    """How a vector instruction takes its first source from other lanes."""

    NONE, CROSSES, ZERO_IF_MISSING, READS_INACTIVE = 0, 1, 2, 4


class Step(NamedTuple):
    body: str  # of a C++ function of `Wave& wave` and `const Step& step`
    operands: Sequence[Operand | str] = ()  # the target, and then the sources
    immediate: int | str = 0  # an offset, a count, a truth table or a label
    space: Space = Space.GLOBAL
    dpp: Dpp = Dpp.NONE
    enabled_lanes: int = -1
    source_lanes: Sequence[int] = (0,) * 64  # with DPP, the lane that each one reads, or -1

    def pack(self, function: int, labels: dict[str, int]) -> bytes:
        """The `Step` of wave.h, given the address of the compiled body and the position of each label."""
        padded = [*self.operands, *["0"] * (MOST_OPERANDS - len(self.operands))]
        operands = (operand(item) if isinstance(item, str) else item for item in padded)
        immediate = labels[self.immediate] if isinstance(self.immediate, str) else self.immediate
        words = [function, *(word for item in operands for word in item)]
        words += [immediate, self.space, self.dpp, self.enabled_lanes]
        return struct.pack(f"{len(words)}Q64b", *(word % 2**64 for word in words), *self.source_lanes)
