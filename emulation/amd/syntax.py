"""Split a line of assembly into a mnemonic, operands and modifiers."""

import functools
import re
from typing import Any, NamedTuple

# Encodings and families spell the same operation in different ways.
SYNONYMS = {
    r"_(e32|e64|sdwa|dpp|nc|legacy)(?=_|$)": "",
    r"v_dual_": "v_",
    r"v_accvgpr_\w+": "v_mov_b32",
    r"_co_ci": "_co",
    r"v_addc_": "v_add_",
    r"v_subb": "v_sub",
    r"(fma|mad)[am]k": r"\1",
    r"ds_read": "ds_load",
    r"ds_write": "ds_store",
    r"_2addr_stride64": "2st64",
    r"_2addr": "2",
    r"^flat_": "global_",
    r"dot2acc": "dot2c",
}

Modifiers = dict[str, Any]


class Instruction(NamedTuple):
    name: str
    operands: list[str]
    modifiers: Modifiers  # translation removes each one that it takes into account


def parse(line: str) -> Instruction:
    """Parse a line such as "ds_read_b64 v[2:3], v1 offset:16", which has single spaces and no comment."""
    name, *words = line.replace(", ", ",\0").split()
    operands = words[0].split(",\0") if words else []
    modifiers = {key: _value(value) for key, _, value in (word.partition(":") for word in words[1:])}
    return Instruction(_usual_name(name), operands, modifiers)


@functools.cache
def _usual_name(name: str) -> str:
    for pattern, replacement in SYNONYMS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _value(text: str) -> Any:
    if text.startswith("["):
        return [int(number) for number in text[1:-1].split(",")]
    if re.match(r"-?\d", text):
        return int(text, 0)
    return text or True
