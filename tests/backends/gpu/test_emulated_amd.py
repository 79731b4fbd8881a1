"""The AMD emulator catches faults that are planted in kernels, and finds none in their loads into the LDS.

These run only under the emulator, as in `python -m emulation gfx942 pytest tests/backends/gpu/test_emulated_amd.py`.
"""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sluicedb.backends import choose
from sluicedb.core.bounds import Tier
from sluicedb.core.vectors import VectorSpec
from sluicedb.selfcheck import doctor
from sluicedb.selfcheck.dense import DenseChecks

ROOT = Path(__file__).parents[3]
emulator = sys.modules.get("emulation.amd.device")
pytestmark = [pytest.mark.triton, pytest.mark.skipif(not emulator, reason="needs the AMD emulator")]


@pytest.fixture
def backend(device):
    return choose(device)[0]


@pytest.fixture
def plant(monkeypatch):
    """plant(pattern, replacement) changes the assembly of the kernels that run. It returns a list of the changes."""

    def change(pattern, replacement):
        changes, program = [], emulator.Program

        def faulty_program(assembly, *rest):
            changes.extend(re.findall(pattern, assembly))
            return program(re.sub(pattern, replacement, assembly), *rest)

        monkeypatch.setattr(emulator, "Program", faulty_program)
        monkeypatch.setattr(emulator, "program_of", functools.cache(emulator.program_of.__wrapped__))
        return changes

    return change


def verdicts(device, name):
    return [check.detail for check in doctor.run(device, [name])]


def test_a_wrong_shift_in_the_source_is_caught(backend, tmp_path):
    """With no screen, this one spoils only the scores that are returned. Another might make a kernel loop or crash."""
    for folder in ("src", "emulation"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    file = tmp_path / "src/sluicedb/backends/gpu/selection/keys.py"
    source = file.read_text()
    assert source.count("(key >> 32)") == 1
    file.write_text(source.replace("(key >> 32)", "(key >> 33)"))
    command = [sys.executable, "-m", "emulation", backend.target.family, "doctor", "on the host, exact tier"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search("FAIL .*exact tier: the hits differ", done.stdout), done.stdout


def test_a_reduction_over_half_of_the_lanes_is_caught(device, backend, plant):
    """With 64 lanes, the result is read from the 32nd. With 32, the step that joins two rows of 16 stays in one."""
    faults = {64: (r"(v_readlane_b32 .*), 63", r"\1, 31"), 32: ("v_permlanex16", "v_permlane16")}
    assert verdicts(device, "argmin, float32") == [""]
    changes = plant(*faults[backend.target.lanes])
    assert "values is wrong" in verdicts(device, "argmin, float32")[0]
    assert changes


def test_reading_the_lds_before_its_loads_arrive_is_caught(device, backend, plant):
    from sluicedb.backends.gpu.runtime.vendors import direct_load_bytes

    if not direct_load_bytes(backend.target.family):
        pytest.skip("this family loads into registers")
    assert verdicts(device, "column_dot, float16") == [""]
    changes = plant(r"vmcnt\((\d+)\)", lambda found: f"vmcnt({2 * int(found[1])})")
    assert "are wrong" in verdicts(device, "column_dot, float16")[0]
    assert changes


@pytest.mark.parametrize("tier", [Tier.INT8, Tier.INT4])
def test_a_screen_of_an_odd_number_of_steps_waits_before_it_refills_a_buffer(backend, tier):
    """Its last step reads the buffer that the next tile's first step loads into."""
    checks = DenseChecks(backend, VectorSpec(320, "dot", "float16"), 2000, 4)
    assert checks.bounds(tier) == ""
