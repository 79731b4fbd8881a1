"""Chooses which tests run and on which devices, and sets up the environment of the test processes.

Plain `pytest` runs the quick suite, which leaves out the slow tests. `-m slow` runs those alone, and `--device NAME`
runs every test of that device.
"""

import dataclasses
import functools
import gc
import importlib.util
import os
import signal
import sys
import tempfile
import types
import zlib
from pathlib import Path

import numpy as np
import pytest

from sluicedb.backends import choose

pytest.register_assert_rewrite("dense_answers", "helpers")
# These are in tests/support.
pytest_plugins = [
    "partition_fixtures",
    "cli_fixtures",
    "dense_fixtures",
    "durability_fixtures",
    "pca_fixtures",
    "store_fixtures",
]

DEVICES = pytest.StashKey()
MARKERS = {
    "compiled": "too much work for Triton's interpreter, so it runs on cpu and cuda only",
    "gpu": "needs a GPU, and is skipped without one",
    "kernels": "is run again for each instruction set of the CPU backend",
    "oldest": "is run again by .ci/oldest, with the oldest release of each required package",
    "quick": "is in the quick suite on Triton's interpreter too, where every other test counts as slow",
    "sanitize": "small enough for compute-sanitizer; together these reach every kernel, tier, filter and ragged edge",
    "slow": "is left out of the quick suite, and run by .ci/slow",
    "triton": "concerns the Triton backend alone, so it runs on cuda or the interpreter only",
}
NOT_ON = {"compiled": "interpreter", "triton": "cpu"}

# There is a worker for each core already. Idle BLAS and OpenMP threads would spin, and take the other workers' time.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}


def triton_device():
    """Where Triton kernels can run on this machine, or None without the gpu extra."""
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("triton")):
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else "interpreter"


def use_interpreter():
    """Turn on Triton's interpreter, without two steps that take over half of its time and change no result."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    import sluicedb.backends.gpu.runtime.interpreter  # noqa: F401 - its corrections must come first

    patch, builder = interpreter._patch_lang, interpreter.interpreter_builder

    @functools.cache
    def patch_once(function):
        """Triton patches all of `tl` at each call of a device function. This process never needs the originals."""
        patch(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # the results are never read


def set_environment(config):
    """Set the variables that xdist's workers and the tests' own subprocesses inherit."""
    cache = tempfile.TemporaryDirectory(prefix="sluicedb-cache-")
    config.add_cleanup(cache.cleanup)
    users_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(users_cache / "huggingface"))  # so that a model is downloaded only once
    os.environ["XDG_CACHE_HOME"] = cache.name  # where the self-check records its passes on untried hardware
    if config.getoption("numprocesses", None):
        os.environ.update(WORKER_ENVIRONMENT | os.environ.copy())


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=["cpu", "cuda", "interpreter"],
        help="run all tests of this device, slow ones too (may be repeated); a test with no device counts as cpu",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if not hasattr(config, "workerinput"):
        set_environment(config)
    devices = config.getoption("device") or [name for name in ("cpu", triton_device()) if name]
    if "cuda" in devices and "interpreter" in devices:
        raise pytest.UsageError("a process that interprets Triton kernels cannot also compile them: choose one")
    if "cuda" in devices and triton_device() != "cuda":
        raise pytest.UsageError("--device cuda needs torch, Triton and a GPU")
    if "interpreter" in devices and "emulation.amd.device" not in sys.modules:  # or the emulator takes its place
        config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")
        use_interpreter()
    config.stash[DEVICES] = devices
    type(choose("cpu")[0]).tried = True  # a self-check would upset the tests that count allocations or calls
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore the tests' Ctrl-C
    gc.set_threshold(50_000)  # imports and Numba's compiler make millions of objects, and little garbage


def pytest_report_header(config):
    return f"devices: {', '.join(config.stash[DEVICES])}"


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.stash[DEVICES])


def device_of(item):
    """The device that a test runs on."""
    if item.get_closest_marker("gpu"):
        return "cuda"
    return item.callspec.params.get("device", "cpu") if hasattr(item, "callspec") else "cpu"


def is_asked_for(item):
    """A slow test runs only if a device, a marker or the test itself is named on the command line."""
    config = item.config
    chosen = config.getoption("device") or config.getoption("markexpr") or any("::" in name for name in config.args)
    return chosen or not item.get_closest_marker("slow")


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees the markers that are added here
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        device = device_of(item)
        if device == "interpreter" and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
        absent = device not in config.stash[DEVICES]
        unsuited = any(item.get_closest_marker(name) for name, refused in NOT_ON.items() if refused == device)
        if unsuited or (absent and config.getoption("device")) or not is_asked_for(item):
            dropped.append(item)
            continue
        if absent:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        kept.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Give each worker a run of neighbouring tests, so that workers compile different kernels for the shared cache."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getoption("dist") == "load" else None


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the test files import


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports objects that outlive Python as leaks


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so that a test sees the same data in any order and on any worker."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def sized(device):
    """sized(full, small) is `small` under the interpreter, which spends a millisecond on each tile operation."""
    return lambda full, small: small if device == "interpreter" else full


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
