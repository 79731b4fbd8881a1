"""Start a compiled Triton kernel on the machine, by the calling convention of AMD's runtime."""

import ctypes
import re
import struct
from collections.abc import Sequence
from typing import Any

from emulation.amd import library
from emulation.amd.assembler import assemble

FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f", "fp64": "<d"}  # any other type is a pointer
# What a kernel may ask to find in its first scalar registers, in their order, and how many each takes.
USER_REGISTERS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
}
SCRATCH_DESCRIPTOR = 1 << 96 + 23  # only memory.h's PER_LANE is read


class Dispatch(ctypes.Structure):
    """As in launch.h."""

    _fields_ = (
        ("grid", ctypes.c_int64 * 3),
        ("has_group_id", ctypes.c_int64 * 3),
        ("lanes", ctypes.c_int64),
        ("waves", ctypes.c_int64),
        ("lds_bytes", ctypes.c_int64),
        ("scratch_bytes", ctypes.c_int64),
        ("user_count", ctypes.c_int64),
        ("user_registers", ctypes.c_uint32 * 32),
    )


class Program:
    """A kernel, given its assembly, Triton's metadata, and Triton's name for the type of each argument."""

    def __init__(self, assembly: str, metadata: Any, types: Sequence[str]) -> None:
        self.name, self.types, self.lanes, self.waves = metadata.name, types, metadata.warp_size, metadata.num_warps
        self.settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", assembly)}
        self.lds_bytes = metadata.shared + self.settings["group_segment_fixed_size"]
        slots = re.findall(r"\.offset: +(\d+)\n.*\n +\.value_kind: +(\w+)", assembly)
        self.slots = [(int(offset), kind) for offset, kind in slots]
        self.code = assemble(assembly, self.lanes)

    def launch(self, grid: tuple[int, ...], values: Sequence[Any]) -> None:
        """Run the kernel to its end. Pointers are addresses in this process."""
        grid, group = (*grid, 1, 1)[:3], (self.waves * self.lanes, 1, 1)
        arguments = self._arguments(grid, group, values)
        packet = ctypes.create_string_buffer(struct.pack("<6H3I", 0, 3, *group, 0, grid[0] * group[0], *grid[1:]), 64)
        addresses = {"dispatch_ptr": ctypes.addressof(packet), "kernarg_segment_ptr": ctypes.addressof(arguments)}
        addresses["private_segment_buffer"] = SCRATCH_DESCRIPTOR
        registers = tuple(
            addresses.get(name, 0) >> 32 * word & 0xFFFFFFFF
            for name, words in USER_REGISTERS.items()
            if self.settings.get(f"user_sgpr_{name}")
            for word in range(words)
        )
        dispatch = Dispatch(
            grid=grid,
            has_group_id=tuple(self.settings[f"system_sgpr_workgroup_id_{axis}"] for axis in "xyz"),
            lanes=self.lanes,
            waves=self.waves,
            lds_bytes=self.lds_bytes,
            scratch_bytes=self.settings["private_segment_fixed_size"],
            user_count=self.settings["user_sgpr_count"],  # any more are for arguments that the kernel's prologue loads
            user_registers=registers,
        )
        if (stuck := library.core().launch(self.code.steps, ctypes.byref(dispatch))) >= 0:
            raise RuntimeError(f"a wave of {self.name} never stopped, near {self.code.lines[stuck]}")

    def _arguments(self, grid: tuple[int, ...], group: tuple[int, ...], values: Sequence[Any]) -> ctypes.Array:
        """The memory from which the kernel reads its arguments, and the grid's size. Triton's own pointers are null."""
        arguments = ctypes.create_string_buffer(self.settings["kernarg_size"] + 64)
        for (offset, _), (kind, value) in zip(self.slots, zip(self.types, values, strict=True), strict=False):
            struct.pack_into(FORMATS.get(kind, "<Q"), arguments, offset, 0 if value is None else value)
        for offset, kind in self.slots:
            if kind.startswith("hidden_block_count"):
                struct.pack_into("<I", arguments, offset, grid["xyz".index(kind[-1])])
            elif kind.startswith("hidden_group_size"):
                struct.pack_into("<H", arguments, offset, group["xyz".index(kind[-1])])
        return arguments
