"""Check the paths that users give, and replace files atomically."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sluicedb.core.errors import InputError, InputTypeError, PathIsFolderError, PathNotFoundError, StorageError
from sluicedb.core.files import temporary
from sluicedb.core.files.filesystem import Access, Directory, sync, with_any_length
from sluicedb.core.types import PathLike

# An address such as s3://bucket (of which pathlib keeps one slash), or a name that only SQLite and its like know.
NOT_A_PATH = re.compile(rf"[^/\\]{{2,}}:(/|{re.escape(os.sep)}|$)|:memory:|file:", re.IGNORECASE)
UNUSABLE = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # NUL, or a surrogate that stands for no byte
VARIABLE = re.compile(r"(\$\w+|\$\{\w+\}|%\w+%)([/\\]|$)")


def local_path(path: PathLike, name: str = "path") -> Path:
    """Check a path that a user gave, and make it absolute, with `~` expanded. `name` is what errors call it.

    Addresses such as "s3://bucket/x" and names such as ":memory:" are refused, because they would become folders.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InputTypeError(f"{name} must be text or a pathlib.Path, not {path!r:.60}")
    if not text:
        raise InputError(f"{name} is empty; name a file or folder, or '.' for the current folder")
    if found := UNUSABLE.search(text):
        raise InputError(f"{name} is {text!r:.200}, but no path can hold the character {found[0]!r}")
    literally = "If that is really its name, give its absolute path."
    if NOT_A_PATH.match(text):
        raise InputError(
            f"{name} is {text!r}, but sluicedb works only with local files and folders; give a path on a mounted "
            f"disk, or one from tempfile for data that need not last. {literally}"
        )
    if VARIABLE.match(text):
        raise InputError(f"{name} is {text!r}, which starts with a variable; use os.path.expandvars. {literally}")
    written = with_any_length(Path(text).absolute())
    if not text.startswith("~"):
        return written
    try:
        expanded = with_any_length(Path(text).expanduser().absolute())
    except RuntimeError:
        raise InputError(f"{name} is {text!r}, but no such home folder is known; yours is '~/'. {literally}") from None
    if written.exists() and not expanded.exists():
        raise InputError(
            f"{name} is {text!r}, which means {expanded}, but it is {written} that exists; move that there, or give "
            "its absolute path"
        )
    return expanded


def resolved_path(path: PathLike) -> Path:
    """Like `local_path`, with symbolic links followed."""
    return with_any_length(Path(os.path.realpath(local_path(path))))  # `resolve` may raise RuntimeError for a loop


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, durably, only if the body finishes. It keeps the old permissions."""
    target = resolved_path(path)
    if target.exists() and not target.is_file():
        raise (PathIsFolderError if target.is_dir() else StorageError)(f"{target} is not a regular file")
    if not target.parent.is_dir():
        raise PathNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    with Directory(target.parent) as directory, replacing_in(directory, target.name) as file:
        yield file


@contextmanager
def replacing_in(directory: Directory, name: str) -> Iterator[BinaryIO]:
    """Like `replacing`, for a name in a folder that is already open."""
    old = directory.status(name)
    temporary_name, raw = temporary.new_file(directory, Access.of(old) if old else None)
    try:
        with io.BufferedWriter(raw) as file:
            if old:
                directory.copy_access_list(name, temporary_name)
            yield file
            file.flush()
            sync(file.fileno())
            directory.check_in_place()
            directory.rename(temporary_name, name)  # while it is open, and so still claimed
    except BaseException:
        with suppress(OSError):
            directory.remove(temporary_name)
        raise
    directory.sync()
