"""Translate the instructions and modifiers that move values between lanes."""

import re
from collections.abc import Callable

from emulation.amd.steps import Dpp, Step
from emulation.amd.syntax import Modifiers

# For each DPP modifier, the lane that a lane reads, or -1. A row is 16 lanes.
DPP_SOURCES = {
    "quad_perm": lambda lane, picks: lane & ~3 | picks[lane & 3],
    "dpp8": lambda lane, picks: lane & ~7 | picks[lane & 7],
    "row_shl": lambda lane, by: lane + by if lane % 16 + by < 16 else -1,
    "row_shr": lambda lane, by: lane - by if lane % 16 >= by else -1,
    "row_ror": lambda lane, by: lane & ~15 | (lane - by) % 16,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, mask: lane ^ mask,
    "row_share": lambda lane, pick: lane & ~15 | pick,
    "row_newbcast": lambda lane, pick: lane & ~15 | pick,
    "row_bcast": lambda lane, pick: (lane & ~15) - 1 if pick == 15 else 31 if lane > 31 else -1,
    "wave_shl": lambda lane, _: lane + 1 if lane < 63 else -1,
    "wave_shr": lambda lane, _: lane - 1,
    "wave_rol": lambda lane, _: (lane + 1) % 64,
    "wave_ror": lambda lane, _: (lane - 1) % 64,
    "swizzle": lambda lane, source_of: source_of(lane),  # no modifier, but how ds_swizzle is translated
}

READ = "Values x; Results results; u64 written = read_first_source(wave, step, x);"
WRITE = "write_vector(wave, step.operands[0], results, written);"
PICKED_LANE = "read_scalar(wave, step.operands[2]) % wave.lanes"
SINGLE_LANE = {
    "v_readlane_b32": f"write_scalar(wave, step.operands[0], wave.v[step.operands[1].at][{PICKED_LANE}]);",
    "v_writelane_b32": f"wave.v[step.operands[0].at][{PICKED_LANE}] = read_scalar(wave, step.operands[1]);",
    "v_readfirstlane_b32": f"{READ} write_scalar(wave, step.operands[0], x[written ? __builtin_ctzll(written) : 0]);",
}
INSTRUCTIONS = re.compile(r"v_(readlane|readfirstlane|writelane|permlane)|ds_b?permute")


def translate(name: str, operands: list[str], modifiers: Modifiers) -> list[Step]:
    """Translate one of INSTRUCTIONS."""
    if found := re.fullmatch(r"v_permlane(16|32)_swap_b32", name):
        modifiers.pop("bound_ctrl", None)
        modifiers.pop("fi", None)
        return [Step(_swap_rows(int(found[1])), operands)]
    if found := re.fullmatch(r"v_permlane(x?)16_b32", name):
        return [Step(_permute_rows(16 if found[1] else 0, *modifiers.pop("op_sel", (0, 0))[:2]), operands)]
    if name.startswith("ds_"):
        return [Step(_permute(pull="bpermute" in name), operands, modifiers.pop("offset", 0))]
    return [Step(SINGLE_LANE[name], operands)]


def with_dpp(step: Step, modifiers: Modifiers) -> Step:
    """Apply any DPP modifiers to the step of a vector instruction."""
    if not (names := DPP_SOURCES.keys() & modifiers.keys()):
        return step
    (name,) = names
    argument, rows, banks = modifiers.pop(name), modifiers.pop("row_mask", 15), modifiers.pop("bank_mask", 15)
    dpp = Dpp.CROSSES
    if modifiers.pop("bound_ctrl", None) is not None:  # old assemblers print 0 for true
        dpp |= Dpp.ZERO_IF_MISSING
    if modifiers.pop("fi", 0):
        dpp |= Dpp.READS_INACTIVE
    enabled = sum((rows >> lane // 16 & banks >> lane // 4 % 4 & 1) << lane for lane in range(64))
    sources = [DPP_SOURCES[name](lane, argument) for lane in range(64)]
    return step._replace(dpp=dpp, enabled_lanes=enabled, source_lanes=sources)


def swizzle(text: str) -> Callable[[int], int]:
    """The lane that each lane reads under a pattern such as "swizzle(SWAP,16)"."""
    kind, *values = text.removeprefix("swizzle(").removesuffix(")").replace('"', "").split(",")
    if kind == "BITMASK_PERM":  # each bit of the lane's number is preserved, inverted, or set to 0 or 1
        kept, ones, inverted = (
            sum((mark in marks) << bit for bit, mark in enumerate(reversed(values[0]))) for marks in ("pi", "1", "i")
        )
        return lambda lane: (lane & (32 | kept) | ones) ^ inverted
    numbers = [int(value) for value in values]
    return {
        "SWAP": lambda lane: lane ^ numbers[0],
        "REVERSE": lambda lane: lane ^ numbers[0] - 1,
        "BROADCAST": lambda lane: lane & -numbers[0] | numbers[1],
        "QUAD_PERM": lambda lane: lane & ~3 | numbers[lane & 3],
    }[kind]


def _swap_rows(size: int) -> str:
    """Swap the odd runs of `size` lanes of one register with the even runs of another."""
    return f"""{READ}
        Values y; Results others;
        read_vector(wave, step.operands[0], y);
        EACH_LANE {{
            results.low[lane] = lane & {size} ? x[lane - {size}] : y[lane];
            others.low[lane] = lane & {size} ? x[lane] : y[lane + {size}];
        }}
        {WRITE} write_vector(wave, step.operands[1], others, written);"""


def _permute_rows(other_row: int, reads_inactive: int, zero_if_missing: int) -> str:
    """Each lane reads the one that four bits of two scalars pick, in its own row or in the other."""
    return f"""{READ}
        u64 active = written;
        u64 picks = (u32)read_scalar(wave, step.operands[2]) | read_scalar(wave, step.operands[3]) << 32;
        EACH_LANE {{
            int from = ((lane & ~15) ^ {other_row}) | (picks >> lane % 16 * 4 & 15);
            bool found = {reads_inactive} || active >> from & 1;
            results.low[lane] = found ? x[from] : 0;
            if (!found && !{zero_if_missing}) written &= ~(1ull << lane);
        }}
        {WRITE}"""


def _permute(pull: bool) -> str:
    """Each lane reads from, or writes to, the lane that its address names."""
    move = "results.low[lane] = written >> other & 1 ? y[other] : 0" if pull else "results.low[other] = y[lane]"
    return f"""{READ}
        Values y;
        read_vector(wave, step.operands[2], y);
        results = {{}};
        EACH_LANE_IN(written) {{ int other = (u32)(x[lane] + step.immediate) / 4 % wave.lanes; {move}; }}
        {WRITE}"""
