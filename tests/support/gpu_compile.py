"""Compiles the package's kernels for GPUs that are not there, and reads off what the compiler made of them.

A process that interprets Triton cannot compile, so the tests run this as a program. To compile every variant, where the
tests take a share:

    python tests/support/gpu_compile.py gfx942 --everything
"""

import argparse
import gc
import importlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

import sluicedb

FAMILIES = ("sm_90", "sm_80", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151")
LDS_SUMS = "column_dot_lds.column_sums_in_lds"  # which only some families use
COLUMN_SUMS = {"column_dot.column_sums", LDS_SUMS}
SCANS = {"scan.scan", "pca_scan.scan_planes", "scan.scan_pages", "full_scores.score_rows", *COLUMN_SUMS}
PROJECTIONS = {"pca_quantise.project_rows", "pca_quantise.project_queries"}  # in plain float32, for its known rounding


def modules():
    """Every module that could define a kernel or list variants, wherever it is in the package."""
    package = Path(sluicedb.__file__).parent
    for path in sorted(package.rglob("*.py")):
        if re.search(r"^(import triton|from triton|def variants\()", path.read_text(), re.MULTILINE):
            yield importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))


def name_of(kernel):
    return f"{kernel.jit.fn.__module__.rpartition('.')[2]}.{kernel.jit.fn.__name__}"


def variants_by_kernel(target):
    """The distinct variants of each kernel that exists. One that no module lists has none."""
    from sluicedb.backends.gpu.runtime.launch import Kernel
    from sluicedb.backends.gpu.runtime.vendors import direct_load_bytes

    found, listed = {}, []
    for module in modules():
        found |= {thing: [] for thing in vars(module).values() if isinstance(thing, Kernel)}
        listed += module.variants(target) if hasattr(module, "variants") else []
    found = {kernel: [] for kernel in found if name_of(kernel) != LDS_SUMS or direct_load_bytes(target.family)}
    for variant in dict.fromkeys(listed):
        found[variant.kernel].append(variant)
    return dict(sorted(found.items(), key=lambda item: (name_of(item[0]), item[0].unaligned)))


def chosen(target, everything=False):
    """Every tile of the scans. Of the other variants, this family's share, so that each variant has some family."""
    turn = FAMILIES.index(target.family) if target.family in FAMILIES else 0
    for kernel, variants in variants_by_kernel(target).items():
        alike = {}
        for variant in variants:
            alike.setdefault(variant if everything else tile_of(name_of(kernel), variant), []).append(variant)
        for group in alike.values():
            yield from group[turn :: len(FAMILIES)] or [group[turn % len(group)]]


def tile_of(name, variant):
    """The other scans list each tile only at the types and widths that strain it most."""
    if name in COLUMN_SUMS:
        return variant.constants["ROWS"], variant.constants["COLUMNS"]
    return variant if name in SCANS else None


def _cuobjdump(compiled, option):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def inspect(variant, target):
    from triton.backends.compiler import GPUTarget

    where = ("cuda", int(target.family[3:])) if target.nvidia else ("hip", target.family)
    compiled = variant.compile(GPUTarget(*where, target.lanes))
    assembly = compiled.asm["ptx" if target.nvidia else "amdgcn"]
    source = compiled.asm.get("ttir") or compiled.asm["ttgir"]  # a Gluon kernel starts as the second
    if target.nvidia:
        spilled = int(re.search(r"STACK:(\d+)", _cuobjdump(compiled, "-res-usage"))[1])
    else:
        spilled = 4 * int(re.search(r"\.vgpr_spill_count:\s+(\d+)", assembly)[1])
        spilled = max(spilled, int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", assembly)[1]))

    # Division and square roots expand into fused operations of their own, which cannot be told from any others.
    fused = None
    if not variant.kernel.fused and "f64" in source and not re.search(r"(divf|sqrt) .*f64", source):
        machine_code = _cuobjdump(compiled, "-sass") if target.nvidia else assembly
        fused = len(re.findall(r"\b(DFMA|v_fmac?_f64)", machine_code))

    matrix_instructions = re.search(r"\b(mma\.sync|wgmma\.mma_async|v_mfma|v_wmma)", assembly)
    vector_dots = re.search(r"tt\.dot .*-> tensor<[^>]*#blocked", compiled.asm["ttgir"])
    return {
        "family": target.family,
        "kernel": name_of(variant.kernel),
        "choices": {**dict(variant.choices), "warps": variant.warps, "stages": variant.stages},
        "threads": compiled.metadata.num_warps * compiled.metadata.warp_size,
        "shared": compiled.metadata.shared,
        "spilled": spilled,
        "dots": "none" if "tt.dot" not in source else "matrix" if matrix_instructions and not vector_dots else "vector",
        "fused": fused,
        "direct_loads": len(re.findall(r"\b(global|buffer)_load\w*(_lds|.* lds\b)", assembly)),
    }


def main():
    from sluicedb.backends.gpu.runtime.vendors import GpuTarget

    parser = argparse.ArgumentParser(description="Print a line of JSON for each variant that is compiled.")
    parser.add_argument("families", nargs="+")
    parser.add_argument("--only", metavar="KERNEL")
    parser.add_argument("--everything", action="store_true")
    arguments = parser.parse_args()
    for target in (GpuTarget(family, 100) for family in arguments.families):
        for variant in chosen(target, arguments.everything):
            if arguments.only in (None, name_of(variant.kernel)):
                print(json.dumps(inspect(variant, target)), flush=True)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in conftest.py
    main()
