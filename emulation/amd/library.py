"""Compile the machine and the bodies of its steps with g++, and keep them on disk."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from emulation.packages import HOME

HEADERS = Path(__file__).with_name("native")
COMPILER = "g++ -O3 -march=native -fwrapv -ffp-contract=off -fno-strict-aliasing -fno-math-errno -w -shared -fPIC"
COMPILER += " -fno-tree-loop-distribute-patterns"  # or each short copy of a register would call memmove
INCLUDES = '#include "arithmetic.h"\n#include "memory.h"\n'

_addresses: dict[str, int] = {}
_loaded: dict[Path, ctypes.CDLL] = {}


@functools.cache
def core() -> ctypes.CDLL:
    """The library that has `launch`, and the functions that the steps call."""
    if not (path := _folder() / "core.lib").exists():
        _compile('#define CORE\n#include "launch.h"', path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.launch.restype, library.launch.argtypes = ctypes.c_int64, [ctypes.c_void_p] * 2
    return library


def functions(bodies: Iterable[str]) -> dict[str, int]:
    """The address of the function with each body, among others. Those that no process has compiled go in one file."""
    core()
    missing = {f"step_{_digest(body)}": body for body in set(bodies) - _addresses.keys()}
    if missing and (missing := _look_up(missing)):
        definitions = (f'extern "C" void {name}(Wave& wave, const Step& step) {{{missing[name]}}}' for name in missing)
        source = INCLUDES + "\n".join(definitions)
        _compile(source, _folder() / f"{_digest(source)}.so")
        _look_up(missing)
    return _addresses


def _look_up(bodies: dict[str, str]) -> dict[str, str]:
    """Record the addresses of the functions with these names and bodies. Returns those that were not found."""
    _loaded.update({path: ctypes.CDLL(str(path)) for path in _folder().glob("*.so") if path not in _loaded})
    for name, body in bodies.items():
        if library := next((library for library in _loaded.values() if hasattr(library, name)), None):
            _addresses[body] = ctypes.cast(library[name], ctypes.c_void_p).value
    return {name: body for name, body in bodies.items() if body not in _addresses}


@functools.cache
def _folder() -> Path:
    """A folder for these headers and this processor."""
    processor = subprocess.check_output([*COMPILER.split(), "-Q", "--help=target"], text=True)
    folder = HOME / "amd" / _digest(processor + "".join(path.read_text() for path in sorted(HEADERS.iterdir())))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _compile(source: str, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = [*COMPILER.split(), "-I", HEADERS, "-x", "c++", "-", "-o", built]
        subprocess.run(command, input=source, text=True, check=True)
        built.replace(path)
