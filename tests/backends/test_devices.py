"""Which device is picked, and how many threads the CPU gets."""

import os
import types

import pytest
from helpers import WIDTH, run_python

from sluicedb import Index, backends
from sluicedb.core import cgroups

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("missing", ["torch", "a GPU"])
def test_auto_falls_back_and_says_why_but_cuda_raises(missing):
    code = """
import sys
if sys.argv[1] == "torch":
    sys.modules["torch"] = sys.modules["triton"] = None
import sluicedb

device = sluicedb.Index(2).device
try:
    sluicedb.Index(2, device="cuda")
except RuntimeError as error:
    print(device, bool(device.reason), bool(str(error)))
"""
    assert run_python(code, missing, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="") == "cpu True True"


@pytest.mark.gpu
def test_auto_takes_the_gpu():
    device = Index(WIDTH).device
    assert device.startswith("cuda")
    assert device.reason


@pytest.fixture
def driver(monkeypatch):
    """As if a GPU's driver were loaded."""
    monkeypatch.setattr(backends, "DRIVER_FILES", [__file__])


@pytest.mark.triton
@pytest.mark.parametrize(("package", "version"), [("triton", "3.3.1"), ("triton", "3.5.0"), ("torch", "2.9.1+cu128")])
def test_auto_takes_the_cpu_if_a_gpu_package_is_too_old(device, driver, monkeypatch, package, version):
    monkeypatch.setattr(f"{package}.__version__", version)
    chosen = Index(2).device
    assert chosen == "cpu"
    assert f"needs {package} {backends.OLDEST[package]} or newer, and this is {version}" in chosen.reason


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "kernel", "error"),
    [
        ("sm_90", "squared_norms", RuntimeError("Failed to find C compiler")),
        ("gfx1030", "squared_norms", RuntimeError("PassManager::run failed")),
        ("gfx906", "scan", ValueError("no integer dot")),
    ],
)
def test_auto_takes_the_cpu_if_triton_cannot_compile_for_the_gpu(device, driver, monkeypatch, family, kernel, error):
    import torch

    from sluicedb.backends.gpu import backend
    from sluicedb.backends.gpu.runtime import launch, vendors

    def bind(variant, *grid):
        if variant.kernel.name == kernel:
            raise error

    monkeypatch.setattr(launch.Variant, "bind", bind)
    monkeypatch.setattr(vendors, "describe", lambda _: ("A GPU", vendors.GpuTarget(family, 1)))
    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(backend, "_backend", lambda _, pid: backend.GpuBackend(torch.device("cpu"), pid))
    cuda = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, current_device=lambda: 0)
    for name, value in {**vars(cuda), "set_device": lambda _: None}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    chosen = Index(2).device
    assert chosen == "cpu"
    assert f"cannot compile for A GPU ({family})" in chosen.reason
    assert str(error) in chosen.reason
    with pytest.raises(RuntimeError, match="cannot compile"):
        Index(2, device="cuda")


@pytest.mark.gpu
def test_auto_takes_the_cpu_without_a_c_compiler(tmp_path):
    code = "import sluicedb; index = sluicedb.Index.build([[1, 2]]); print(index.device, index.device.reason)"
    said = run_python(code, CC=str(tmp_path / "no-compiler"), TRITON_CACHE_DIR=str(tmp_path))
    assert said.startswith("cpu Triton")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/box/cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "10000000 100000"}, 64),
        ("4:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("4:cpuset:/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_a_cpu_quota(monkeypatch, tmp_path, membership, files, cores):
    for name, text in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cgroups.usable_cores() == cores


def test_the_thread_pool_has_the_usable_cores_unless_numba_is_told_a_number():
    code = """
import sluicedb.core.cgroups
sluicedb.core.cgroups.usable_cores = lambda: 5
from sluicedb.host import threads
print(threads.CORES)
"""
    assert "NUMBA_NUM_THREADS" in os.environ or run_python(code) == "5"
    assert run_python(code, NUMBA_NUM_THREADS="3") == "3"
