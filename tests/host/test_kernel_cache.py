"""A cached kernel is not used again once anything that it compiles in has changed."""

import ast
import shutil

import pytest
from helpers import run_python

from sluicedb.host import source_checksum


def names_imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (member if source_checksum._file_of(member) else node.module for member in members)


def test_every_import_is_followed():
    for path in source_checksum.PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(source_checksum.PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )
        ours = {name for name in names_imported(path) if name.partition(".")[0] == "sluicedb"}
        assert ours <= source_checksum.imported_by(module), module


@pytest.mark.parametrize(
    ("file", "matters"), [("backends/protocols/lists.py", True), ("reference.py", True), ("ops.py", False)]
)
def test_a_kernel_is_named_after_all_that_it_draws_on(tmp_path, file, matters):
    code = """
from numba.core.dispatcher import Dispatcher
from sluicedb.backends.cpu.lists import pq_scan
print([one.py_func.__qualname__ for one in vars(pq_scan).values() if isinstance(one, Dispatcher)])
"""
    package = shutil.copytree(
        source_checksum.PACKAGE, tmp_path / "sluicedb", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = run_python(code, PYTHONPATH=str(tmp_path))
    with (package / file).open("a") as source:
        source.write("CHANGED = True\n")
    assert (run_python(code, PYTHONPATH=str(tmp_path)) != before) == matters


@pytest.mark.slow
def test_a_gpu_kernel_is_cached_by_the_constants_of_other_modules(tmp_path):
    pytest.importorskip("triton")
    code = """
from sluicedb.backends.gpu.lists import kernel_variants
from sluicedb.backends.gpu.runtime import triton_internals, vendors
variant = kernel_variants.plan_probes(vendors.GpuTarget("sm_90", 100))
print(triton_internals.ast_source(variant.kernel.jit, variant.signature, variant.constants, []).hash())
"""
    package = shutil.copytree(
        source_checksum.PACKAGE, tmp_path / "sluicedb", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = run_python(code, PYTHONPATH=str(tmp_path))
    with (package / "backends/gpu/lists/arguments.py").open("a") as source:
        source.write("QUERY_FIELDS = tl.constexpr(6)\n")
    assert run_python(code, PYTHONPATH=str(tmp_path)) != before
