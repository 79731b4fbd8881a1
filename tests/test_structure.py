"""The package's imports have no cycles and point down its layers, and its folders stay small.

Every import statement counts, including those inside functions and under `TYPE_CHECKING`.
"""

import ast
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"

# From the top down. A module may import from its own layer and from those below it.
LAYERS = [
    {"__main__", "cli", "cluster", "faiss", "integrations", "server"},
    {"__init__", "formats", "remote", "selfcheck"},
    {"store"},
    {"multi"},
    {"dense", "ivfpq", "ops", "products", "sparse"},
    {"partition"},
    {"clustering"},
    {"backends"},
    {"host"},
    {"core", "reference"},
]
MAX_FILES_IN_A_FOLDER = 20  # `__init__.py` aside

# A module is named by the parts of its path, such as ("sluicedb", "dense", "__init__").
MODULES = {path.relative_to(SOURCE).with_suffix("").parts: path for path in sorted(SOURCE.rglob("*.py"))}


def module_named(name):
    """The module of this package that a dotted name refers to, or None."""
    parts = tuple(name.split("."))
    return next((module for module in (parts, (*parts, "__init__")) if module in MODULES), None)


def imported_by(module):
    """Yield the module of this package that each imported name comes from, or None for another library's."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (module_named(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), ".".join(module[:-1]))
            yield from (module_named(f"{origin}.{alias.name}") or module_named(origin) for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """Each pair of an importing and an imported module."""
    pairs = {(module, other) for module in MODULES for other in imported_by(module) if other not in (None, module)}
    assert len(pairs) > len(MODULES)
    return sorted(pairs)


def describe(importer, imported):
    return f"{'.'.join(importer)} imports {'.'.join(imported)}"


def find_cycle(edges):
    """The steps of one cycle, or none. `edges` maps a pair of nodes to the description of that step."""
    graph = defaultdict(list)
    for start, end in edges:
        graph[end].append(start)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        nodes = error.args[1]
        return [edges[step] for step in pairwise(nodes)]
    return []


def siblings(importer, imported):
    """The two files or folders, side by side in one folder, that hold these two modules."""
    depth = next(at for at, (one, other) in enumerate(zip(importer, imported, strict=False), 1) if one != other)
    return importer[:depth], imported[:depth]


def test_a_cycle_is_found_between_packages_whose_modules_have_none():
    pairs = [(("a", "x"), ("b", "x")), (("b", "y"), ("a", "y"))]
    assert find_cycle({pair: describe(*pair) for pair in pairs}) == []
    assert sorted(find_cycle({siblings(*pair): describe(*pair) for pair in pairs})) == [
        "a.x imports b.x",
        "b.y imports a.y",
    ]


def test_no_modules_import_each_other(imports):
    assert find_cycle({pair: describe(*pair) for pair in imports}) == []


def test_no_packages_import_each_other(imports):
    assert find_cycle({siblings(*pair): describe(*pair) for pair in imports}) == []


def test_imports_point_down_the_layers(imports):
    depth = {name: at for at, layer in enumerate(LAYERS) for name in layer}
    assert {module[1] for module in MODULES} == set(depth), "give each top-level module and package a layer"
    assert [describe(one, other) for one, other in imports if depth[one[1]] > depth[other[1]]] == []


def test_only_backends_imports_a_particular_backend(imports):
    particular = {("backends", "cpu"), ("backends", "gpu")}
    assert [describe(one, other) for one, other in imports if one[1] != "backends" and other[1:3] in particular] == []


def test_folders_stay_small():
    files = Counter("/".join(module[:-1]) for module in MODULES if module[-1] != "__init__")
    assert {folder: count for folder, count in files.items() if count > MAX_FILES_IN_A_FOLDER} == {}
