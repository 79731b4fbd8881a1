"""column_dot's assembly: the loads of later tiles are under way while this one is multiplied."""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")

COMPILE = """
import json
from triton.backends.compiler import GPUTarget
from sluicedb.backends.gpu import column_dot
from sluicedb.backends.gpu.runtime import vendors

found = {}
for family in ("sm_80", "sm_90", "gfx942", "gfx950"):
    target, nvidia = vendors.GpuTarget(family, 100), family.startswith("sm_")
    for dtype in ("float16", "float32"):
        variant = column_dot._variant(target, dtype, dtype, "float32", column_dot.USUAL, column_dot.ALIGN)
        built = variant.compile(GPUTarget("cuda", int(family[3:]), 32) if nvidia else GPUTarget("hip", family, 64))
        found[f"{family} {dtype}"] = built.asm["ptx" if nvidia else "amdgcn"], built.metadata.shared
print(json.dumps(found))
"""
TILE_BYTES = {"float16": 2 * 8 * 256 * 2, "float32": 2 * 8 * 256 * 4}  # of both operands
THREADS, VECTOR_BYTES = 128, 16


@pytest.fixture(scope="module")
def built():
    """Compiled in another process, because one that interprets kernels cannot compile them."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_nvidia_copies_into_two_buffers_while_it_multiplies(built):
    for family, (dtype, tile) in itertools.product(("sm_80", "sm_90"), TILE_BYTES.items()):
        ptx, shared = built[f"{family} {dtype}"]
        loop = re.search(r"^(\$L__BB\w+):.*?bra(?:\.uni)?\s+\1;", ptx, re.MULTILINE | re.DOTALL)
        copies = r"cp\.async\.cg\.shared\.global"
        assert shared == 2 * tile
        assert len(re.findall(copies, loop[0])) == tile // THREADS // VECTOR_BYTES
        assert len(re.findall(copies, ptx)) == 3 * tile // THREADS // VECTOR_BYTES  # two tiles start before the loop
        assert re.findall(r"cp\.async\.wait_group\s+(\d+)", loop[0]) == ["2"]  # the next tile's pair stays in flight
        assert "fma.rn.f32" in loop[0]
        assert "ld.global" not in loop[0]


def test_amd_loads_into_two_buffers_in_the_lds_while_it_multiplies(built):
    for (family, size), (dtype, tile) in itertools.product({"gfx942": 4, "gfx950": 16}.items(), TILE_BYTES.items()):
        assembly, shared = built[f"{family} {dtype}"]
        prologue, _, rest = assembly.partition("Loop Header")
        loop, loads = rest.partition("s_cbranch")[0], tile // THREADS // size
        assert shared == 2 * tile
        assert prologue.count("global_load_lds") == loop.count("global_load_lds") == loop.count("global_load") == loads
        assert re.findall(r"vmcnt\((\d+)\)", loop) == [str(loads)]  # the next tile's loads stay in flight
