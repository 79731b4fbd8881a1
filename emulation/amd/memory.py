"""Translate vector loads, stores and atomics, in global memory, buffers, scratch and the LDS."""

import re

from emulation.amd import cross_lane, vector
from emulation.amd.operands import SPARE, Mode, operand, subrange
from emulation.amd.semantics import ATOMIC
from emulation.amd.steps import Space, Step
from emulation.amd.syntax import Modifiers

SPACES = {"global": Space.GLOBAL, "ds": Space.LDS, "buffer": Space.BUFFER, "scratch": Space.SCRATCH}
SIZES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
IGNORED = ("sc0", "sc1", "nt", "glc", "slc", "dlc", "offen")  # the caches' policy, and what the operands say too


def translate(name: str, operands: list[str], modifiers: Modifiers) -> list[Step]:
    prefix, action, kind = name.split("_", 2)
    space, offset, operands = SPACES[prefix], modifiers.pop("offset", 0), list(operands)
    returns = action == "load" or (action == "atomic" and ("sc0" in modifiers or "glc" in modifiers))
    for ignored in IGNORED:
        modifiers.pop(ignored, None)
    if action == "swizzle":
        return [vector.move(*operands, swizzle=cross_lane.swizzle(offset), bound_ctrl=1)]
    if found := re.fullmatch(r"(load|store)2(st64)?", action):
        return _pair(found[1], kind, operands, modifiers, stride=64 if found[2] else 1)
    if modifiers.pop("lds", False) or kind.startswith("lds_"):
        size = {"dword": 4, "dwordx4": 16}[kind.removeprefix("lds_")]
        return [Step(f"load_into_lds(wave, step, {size});", ["null", *operands], offset, space)]

    if space == Space.BUFFER:  # whose atomics return in their data's register
        data = operands.pop(0)
        target = operand(data if returns else "null")
    else:
        target = operand(operands.pop(0) if returns else "null")
        data = "null" if action == "load" else operands.pop(1)
    address = (*operands, "0", "0")[:3]
    if action == "atomic":
        body, words = _atomic(kind)
        given, expected = subrange(data, 0, words), subrange(data, words, words)
        return [Step(body, [target._replace(words=words), *address, given, expected], offset, space)]
    if found := re.fullmatch(r"b64_tr_b(8|16)", kind):
        return [Step(f"load_transposed(wave, step, {int(found[1]) // 8});", [target, *address], offset, space)]

    half = re.search(r"_?d16(_hi)?_?", kind)  # only one half of the register is read or written
    high, kind = int(bool(half and half[1])), kind.replace(half[0], "") if half else kind
    size = SIZES.get(re.sub("^[us](?=byte|short)", "", kind)) or int(kind[1:]) // 8
    if half:
        target = target._replace(shift=16 * high, bits=16, mode=Mode.EXTEND_OR_PRESERVE)
    signed = int(kind in ("sbyte", "sshort", "i8", "i16"))
    body = {"load": f"load(wave, step, {size}, {signed});", "store": f"store(wave, step, {size}, {high});"}[action]
    return [Step(body, [target, *address, data], offset, space)]


def _pair(action: str, kind: str, operands: list[str], modifiers: Modifiers, stride: int) -> list[Step]:
    """Translate an access to two places in the LDS as two. The address is copied, as a load may overwrite it."""
    words = int(kind[1:]) // 32
    steps = [vector.move(SPARE, operands[action == "load"])]
    for n in (0, 1):
        single = [subrange(operands[0], n * words, words), SPARE] if action == "load" else [SPARE, operands[1 + n]]
        offset = modifiers.pop(f"offset{n}", 0) * 4 * words * stride
        steps += translate(f"ds_{action}_{kind}", single, {"offset": offset})
    return steps


def _atomic(operation: str) -> tuple[str, int]:
    """The body of an atomic such as "smax_x2" or "add_f32", and the registers that one of its values takes."""
    sign, verb, kind = re.fullmatch(r"([su](?=m))?([a-z]+)(?:_(x2|[biuf]\d+))?", operation).groups()
    if kind in (None, "x2"):
        kind = ("i" if sign == "s" else "u") + ("64" if kind else "32")
    body = f"""
        Addresses places; Values given, expected; Results results = {{}};
        locate(wave, step, places);
        read_vector(wave, step.operands[4], given);
        read_vector(wave, step.operands[5], expected);
        EACH_LANE_IN(active_lanes(wave)) {{
            if (places.room[lane] < (i64)sizeof({kind})) continue;
            {kind}& place = *({kind}*)places.start[lane];
            {kind} x = place, y = as<{kind}>(given[lane]), z = as<{kind}>(expected[lane]);
            place = {ATOMIC[verb]};
            results.set(lane, bits(x));
        }}
        write_vector(wave, step.operands[0], results, active_lanes(wave));"""
    return body, int(kind[1:]) // 32
