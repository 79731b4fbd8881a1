"""Checksums of this package's source, which keep compiled kernels and self-check results on disk from going stale."""

import functools
import re
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parents[1]
# Matches an import from this package: the module, then any names taken from it. Parsing the files would slow start-up.
IMPORT = re.compile(rb"^ *(?:from|import) (sluicedb[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


@functools.cache
def checksum(module: str) -> str:
    """A checksum of a module of this package and of all the modules that it imports, directly or not."""
    return xxhash.xxh3_64_hexdigest(b"".join(_read(name)[0] for name in sorted(imported_by(module))))


@functools.cache
def package_checksum() -> str:
    """A checksum of every module of this package."""
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))))


def imported_by(module: str) -> set[str]:
    """The module itself, and every module of this package that its import statements lead to."""
    found, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _read(name)[1]
    return found


@functools.cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's source, and the modules that it names in import statements."""
    file = _file_of(module)
    source, imports = file.read_bytes() if file else b"", []
    for match in IMPORT.finditer(source):
        origin, names = match[1].decode(), re.findall(r"(\w+)(?: as \w+)?", (match[2] or b"").decode())
        members = [f"{origin}.{name}" for name in names]
        imports += [member if _file_of(member) else origin for member in members] or [origin]
    return source, imports


@functools.cache
def _file_of(module: str) -> Path | None:
    """The source file of a dotted name in this package, or None if the name is not that of a module."""
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
