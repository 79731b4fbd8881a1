"""Hidden files and folders that are renamed once they are whole, and the removal of those whose writers were killed.

A writer locks its draft until it is done. Some network file systems do not share locks between machines, so a file's
name also says which machine is writing it.
"""

import io
import os
import platform
import re
import secrets
import stat
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from sluicedb.core.files.filesystem import Access, Directory, try_lock

HIDDEN = re.compile(r"\.sluicedb-[0-9a-f]{16}(?:-(?P<machine>[0-9a-f]{8}))?\.tmp")
STALE_SECONDS = 24 * 3600  # after which another machine's untouched draft counts as abandoned
CROWDED_NAMES = 1000

_crowded: set[Path] = set()  # folders that take too long to list at every save, and so are swept once by a process


def machine_id() -> str:
    """Eight hexadecimal digits that stand for this machine."""
    return xxhash.xxh32_hexdigest(os.fsencode(platform.node()))


def is_stale(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > STALE_SECONDS


def new_file(directory: Directory, access: Access | None) -> tuple[str, io.FileIO]:
    """A draft's name, and the open file that holds its lock."""
    if directory.path not in _crowded:
        remove_abandoned(directory)
    while True:
        name = f".sluicedb-{secrets.token_hex(8)}-{machine_id()}.tmp"
        file = directory.create(name, access)
        if _claimed(directory, name, file.fileno()):
            return name, file
        file.close()


def new_folder(directory: Directory) -> Directory:
    """A draft that only its owner can enter. It is locked until it is closed."""
    remove_abandoned(directory)
    while True:
        name = f".sluicedb-{secrets.token_hex(8)}.tmp"
        os.mkdir(name, 0o700, dir_fd=directory.descriptor)
        with suppress(FileNotFoundError):
            folder = Directory(directory.path / name, directory)
            if _claimed(directory, name, folder.fileno()):
                return folder
            folder.close()


def remove_abandoned(directory: Directory) -> None:
    """Remove the drafts that nobody is writing."""
    names = directory.names()
    if len(names) > CROWDED_NAMES:
        _crowded.add(directory.path)
    for found in filter(None, map(HIDDEN.fullmatch, names)):
        with suppress(OSError):  # it is another user's, or there are no locks here
            _remove_if_abandoned(directory, found.string, found["machine"] in (None, machine_id()))


def _claimed(directory: Directory, name: str, descriptor: int) -> bool:
    """False if a sweep got there before the lock."""
    with suppress(OSError):  # where there are no locks, nothing is swept either
        if not try_lock(descriptor):
            return False
    return directory.status(name) is not None


def _remove_if_abandoned(directory: Directory, name: str, local: bool) -> None:
    status = directory.status(name)
    if status is None or not (local or is_stale(status)):
        return
    if stat.S_ISREG(status.st_mode):
        with directory.open(name, "r") as file:
            if try_lock(file.fileno(), shared=True):
                directory.remove(name)
    elif stat.S_ISDIR(status.st_mode) and directory.descriptor is not None:
        with Directory(directory.path / name, directory) as folder:
            if try_lock(folder.fileno(), shared=True):
                directory.remove_tree(name)
