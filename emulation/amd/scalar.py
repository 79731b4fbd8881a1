"""Translate the instructions that a wave runs once: branches, waits, scalar loads and scalar arithmetic."""

import re

from emulation.amd.operands import operand
from emulation.amd.semantics import SCALAR, meaning
from emulation.amd.steps import Step
from emulation.amd.syntax import Modifiers

CONDITIONS = {
    "s_branch": "true",
    "s_cbranch_scc0": "!wave.scc",
    "s_cbranch_scc1": "wave.scc",
    "s_cbranch_vccz": "!lane_mask(wave, VCC)",
    "s_cbranch_vccnz": "lane_mask(wave, VCC)",
    "s_cbranch_execz": "!active_lanes(wave)",
    "s_cbranch_execnz": "active_lanes(wave)",
}
STATES = {"s_barrier": "AT_BARRIER", "s_endpgm": "ENDED"}
LOAD = """
    u64 address = read_scalar(wave, step.operands[1]) + read_scalar(wave, step.operands[2]) + step.immediate;
    memcpy(wave.s + step.operands[0].at, (char*)address, 4 * step.operands[0].words);"""
SOURCES = """
    u64 a = read_scalar(wave, step.operands[1]), b = read_scalar(wave, step.operands[2]);
    u64 c = read_scalar(wave, step.operands[3]);"""


def translate(name: str, operands: list[str], modifiers: Modifiers) -> list[Step]:
    if name in STATES:
        return [Step(f"wave.state = {STATES[name]};")]
    if name in CONDITIONS:
        return [Step(f"if ({CONDITIONS[name]}) wave.pc = step.immediate;", immediate=operands[0])]
    if name.startswith("s_load"):
        return [Step(LOAD, operands, modifiers.pop("offset", 0))]
    return [_arithmetic(*_with_all_sources(name, operands))]


def wait(line: str) -> list[Step]:
    """Translate s_waitcnt. Only loads into the LDS take any time, so only the count of memory instructions matters."""
    found = re.search(r"vmcnt\((\d+)\)", line)
    return [Step("wait_for_memory(wave, step.immediate);", immediate=int(found[1]))] if found else []


def _with_all_sources(name: str, operands: list[str]) -> tuple[str, list[str]]:
    """Rewrite an instruction that has a 16-bit constant, or that reads its target, as a plain one."""
    if found := re.match(r"s_(mov|add|mul|cmp)k", name):
        register, value = operands[0], int(operands[1], 0) & 0xFFFF
        if value >> 15 and name.endswith("i32"):
            value -= 0x10000
        return name.replace("k_", "_"), [register] * (2 if found[1] in ("add", "mul") else 1) + [str(value)]
    if re.match(r"s_(bitset|fmac)", name):
        return name.replace("fmac", "fma"), [*operands, operands[0]]
    return name, operands


def _arithmetic(name: str, operands: list[str]) -> Step:
    if masking := re.search("_(save|wr)exec", name):  # the mask of active lanes is both a source and the target
        name, operands = name.replace(masking[0], ""), [*operands, "exec" if name.endswith("64") else "exec_lo"]
    found = meaning(SCALAR, name)
    if masking:
        saved = "y" if masking[1] == "save" else "result"
        ending = f"write_scalar(wave, step.operands[2], {found.expression});"
        ending += f"write_scalar(wave, step.operands[0], {saved});"
    elif "cmp" in name:
        operands, ending = ["null", *operands], f"wave.scc = {found.expression};"
    else:
        ending = f"write_scalar(wave, step.operands[0], bits(({found.result_type})({found.expression})));"
    body = f"{SOURCES} {found.declarations} {found.result_type} result; {ending}"
    return Step(body, [operand(text, found.source_type) for text in operands])
