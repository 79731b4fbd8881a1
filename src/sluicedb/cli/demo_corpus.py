"""The demo's text: the docstrings of Python's standard library, read from its source without importing it."""

import ast
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Tests, and the packages that are applications or generated tables.
SKIPPED_PACKAGES = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings", "pydoc_data"}
FEWEST_WORDS = 4
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Passage(NamedTuple):
    """The first paragraph of one docstring."""

    name: str  # such as shutil.rmtree
    text: str


def read_passages(root: Path) -> Iterator[Passage]:
    """The first paragraph of each docstring in the modules under `root`, without repeats, in a fixed order."""
    seen = set()
    for path in _modules(root):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for passage in _passages_of(ast.parse(path.read_bytes(), path), module):
            if len(passage.text.split()) >= FEWEST_WORDS and passage.text not in seen:
                seen.add(passage.text)
                yield passage


def _modules(root: Path) -> Iterator[Path]:
    """The source files under `root`, in sorted order, without tests."""
    for folder, subfolders, files in os.walk(root):
        # No package is called site-packages, so this also leaves out what the user has installed.
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier() and name not in SKIPPED_PACKAGES)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def _passages_of(
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef, name: str
) -> Iterator[Passage]:
    """Yield the passage of a module, class or function, and then those of its members."""
    summary = (ast.get_docstring(node) or "").partition("\n\n")[0]
    yield Passage(name, " ".join(summary.split()))
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _passages_of(child, f"{name}.{child.name}")
