"""Chooses the devices to test, and sets what Triton reads from the environment when it is imported."""

import dataclasses
import functools
import gc
import importlib.util
import os
import types
import zlib

import numpy as np
import pytest

from sluicedb.backends import choose

pytest.register_assert_rewrite("helpers")

DEVICES = pytest.StashKey()
MARKERS = {
    "gpu": "needs a GPU, and is skipped without one",
    "compiled": "too much work for Triton's interpreter, so it runs on cpu and cuda only",
    "kernels": "is run again for each instruction set of the CPU backend",
    "lengthy": "compiles for a minute or so in a process of its own, and so is started first",
    "sanitize": "small enough for compute-sanitizer; together these reach every kernel, tier, filter and ragged edge",
    "triton": "concerns the Triton backend alone, so it runs on cuda or the interpreter only",
}
NOT_ON = {"compiled": "interpreter", "triton": "cpu"}


def triton_device():
    """Where Triton kernels can run on this machine, or None without the gpu extra."""
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("triton")):
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else "interpreter"


def use_interpreter():
    """Turn on Triton's interpreter, less two chores that take over half of its time and change no result."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    import sluicedb.backends.gpu.runtime.interpreter  # noqa: F401 - its corrections must come first

    patch, builder = interpreter._patch_lang, interpreter.interpreter_builder

    @functools.cache
    def patch_for_good(function):
        """It would search all of `tl` at each call of a device function. This process never needs the originals."""
        patch(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it drops the verdicts anyway


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=["cpu", "cuda", "interpreter"],
        help="run only this device's tests (may be repeated); a test that takes no device counts as cpu",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    devices = config.getoption("device") or [name for name in ("cpu", triton_device()) if name]
    if "cuda" in devices and "interpreter" in devices:
        raise pytest.UsageError("a process that interprets Triton kernels cannot also compile them: choose one")
    if "cuda" in devices and triton_device() != "cuda":
        raise pytest.UsageError("--device cuda needs torch, Triton and a GPU")
    if "interpreter" in devices:
        config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")
        use_interpreter()
    config.stash[DEVICES] = devices
    type(choose("cpu")[0]).tried = True  # the tests check more than first use does, and count allocations and calls
    gc.set_threshold(50_000)  # imports and Numba's compiler make millions of objects, and little garbage


def pytest_report_header(config):
    return f"devices: {', '.join(config.stash[DEVICES])}"


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.stash[DEVICES])


def device_of(item):
    if item.get_closest_marker("gpu"):
        return "cuda"
    return item.callspec.params.get("device", "cpu") if hasattr(item, "callspec") else "cpu"


def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        device = device_of(item)
        absent = device not in config.stash[DEVICES]
        unsuited = any(item.get_closest_marker(name) for name, refused in NOT_ON.items() if refused == device)
        if unsuited or (absent and config.getoption("device")):
            dropped.append(item)
            continue
        if absent:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        kept.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = sorted(kept, key=lambda item: not item.get_closest_marker("lengthy"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """One worker starts on the lengthy tests while the next fills Numba's cache, and they finish together."""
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
