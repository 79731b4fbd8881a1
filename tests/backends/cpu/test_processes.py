"""What must hold in a fork, in a fresh process, and on each instruction set."""

import os
import platform
import re
import threading
from pathlib import Path

import numba
import pytest
from helpers import (
    PATIENCE,
    WIDTH,
    Model,
    assert_answers,
    assert_exact,
    expected,
    gaussian,
    in_forked_child,
    run_python,
)
from llvmlite.binding import get_host_cpu_features

from sluicedb import Index
from sluicedb.backends.cpu.runtime import isa
from sluicedb.host.jit import NEWEST_TRIED


def test_the_cpu_path_survives_fork(rng):
    """The corpus is large enough that the parent has started its worker threads, which the child does not inherit."""
    rows, more, queries = gaussian(rng, 100_000), gaussian(rng, 10), rng.choice(gaussian(rng, 2), 16)
    index, want = Index.build(rows, device="cpu"), expected(rows, queries, 10, "cosine")
    assert_answers(index, queries, 10, want)

    def search_and_write():
        assert_answers(index, queries, 10, want)
        index.add(more)
        return index.search(more[3], 1).ids.tolist()

    assert in_forked_child(search_and_write) == ([100_003], 0)
    assert_answers(index, queries, 10, want)


def test_a_fork_while_another_thread_is_at_work(rng):
    """No lock that the other thread holds at that moment may stay locked in the child."""
    rows = gaussian(rng, 20_000)
    index, busy, stop = Index.build(rows, device="cpu"), threading.Event(), threading.Event()

    def work():
        index.update(range(5000), rows[:5000])
        return index.search(rows[:8], 1).ids.ravel().tolist()

    def keep_working():
        while not stop.is_set():
            busy.set()
            work()

    work()
    thread = threading.Thread(target=keep_working)
    thread.start()
    try:
        assert busy.wait(PATIENCE)
        for _ in range(5):
            assert in_forked_child(work) == (list(range(8)), 0)
    finally:
        stop.set()
        thread.join()


@pytest.mark.gpu
def test_a_gpu_index_explains_itself_after_fork(rng):
    rows = gaussian(rng, 1000)
    index = Index.build(rows, device="cuda")
    assert_exact(index, rows, rows[:2], 10)

    def use():
        for call in (index.search, index.add, lambda _: Index(WIDTH, device="cuda").add(rows)):
            with pytest.raises(RuntimeError, match="fork"):
                call(rows[:2])
        return "refused"

    assert in_forked_child(use) == ("refused", 0)
    Model(rows, "cosine").assert_describes(index, rows[:2], 10)


def test_the_cpu_path_imports_neither_torch_nor_triton(tmp_path):
    code = """
import sys
import sluicedb

index = sluicedb.Index.build([[1, 2], [3, 4], [5, 7]], device="cpu")
index.update([0], [[2, 1]])
index.remove([1])
index.save(sys.argv[1])
hits = sluicedb.Index.load(sys.argv[1], device="cpu").search([2, 1], exclude=[2])
print(hits.ids.tolist(), index.memory().total > 0, sorted({"torch", "triton", "pyarrow"} & set(sys.modules)))
"""
    assert run_python(code, tmp_path / "index") == "[0] True []"


@pytest.mark.skipif(numba.version_info.short > NEWEST_TRIED, reason="this Numba's internals are not overridden")
def test_cached_kernels_run_without_the_compiler_being_set_up():
    code = """
import sys
import sluicedb

hits = sluicedb.Index.build([[1, 2], [3, 1], [5, 7]], device="cpu").search([3, 1], 1)
print(hits.ids.tolist(), sorted({"numba.np.arraymath", "scipy.linalg"} & set(sys.modules)))
"""
    run_python(code)  # fills the cache
    assert run_python(code) == "[1] []"


def test_loose_arithmetic_does_not_reach_a_users_own_numba_code(tmp_path):
    code = """
import numba
import numpy as np
from sluicedb.host.jit import OPTIONS, compile_kernel
from sluicedb.backends.cpu.dense.quantise import to_levels

ours = compile_kernel(lambda values, levels: to_levels(values, 1.0, np.int64(8), levels), cache=False, **OPTIONS)
ours(np.ones(3), np.ones(3, "i1"))
theirs = numba.njit(error_model="numpy")(lambda x, n: x**n)
print(theirs(2.0, 3), "nnan" in theirs.inspect_llvm(theirs.signatures[0]))
"""
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "8.0 False"


@pytest.mark.slow
def test_a_later_numba_has_its_internals_left_alone(tmp_path):
    code = """
import sys
import numba
import numpy as np

numba.version_info = numba.version_info._replace(short=(0, 999))
import sluicedb

rows = np.random.default_rng(0).standard_normal((3000, 40), np.float32)
index = sluicedb.Index.build(rows, device="cpu")
nearest, in_range = index.search(rows[7], 1), index.search_range(rows[9], 0.99)
print(nearest.ids, in_range.ids, "sluicedb.host.numba_internals" in sys.modules)
"""
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "[7] [9] False"
    assert list(tmp_path.rglob("*.nbc")), "the kernels were not cached"


@pytest.mark.parametrize("settings", [{}, {"NUMBA_CPU_NAME": "generic"}, {"NUMBA_ENABLE_AVX": "0"}], ids=str)
def test_the_instruction_set_is_the_one_that_numba_compiles_for(settings):
    code = """
from numba.core.registry import cpu_target
from sluicedb.backends.cpu.runtime import isa

print(isa.TARGET == cpu_target.target_context.codegen().magic_tuple())
"""
    assert run_python(code, **settings) == "True"


def host_has(*features):
    return platform.machine() in ("x86_64", "AMD64") and all(map(get_host_cpu_features().get, features))


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="Numba is not compiling for the host")
def test_the_best_instruction_set_of_the_host_is_used():
    from sluicedb.backends.cpu.runtime import isa

    best = "avx512vnni" if host_has("avx512vnni", "avx512bw") else "avx2" if host_has("avx2", "f16c") else "portable"
    assert best == isa.NAME


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "processor", "features"),
    [
        ("avxvnni", "haswell", ["avx", "avx2", "fma", "f16c", "avxvnni"]),
        ("avx2", "haswell", ["avx", "avx2", "fma", "f16c"]),
        ("portable", "generic", []),
    ],
    ids=["avxvnni", "avx2", "portable"],
)
def test_kernels_on_another_instruction_set(tmp_path, name, processor, features):
    if features and not host_has(*features):
        pytest.skip(f"this processor cannot run {name}")
    if name == isa.NAME:
        pytest.skip(f"the other tests use {name}")
    code = """
import sys
import pytest

status = pytest.main(["-q", "-x", "-p", "no:cacheprovider", "--device", "cpu", "-m", "kernels", *sys.argv[1:]])
from sluicedb.backends.cpu.runtime import isa
print(isa.NAME)
sys.exit(status)
"""
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in features)}
    # Collecting the other files would import libraries that no kernel test needs.
    files = [
        path for path in Path(__file__).parents[2].rglob("test_*.py") if re.search(rb"mark\.kernels", path.read_bytes())
    ]
    assert run_python(code, *sorted(files), "--basetemp", tmp_path, timeout=4 * PATIENCE, **target) == name
