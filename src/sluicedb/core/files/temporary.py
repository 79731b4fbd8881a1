"""Temporary files and folders that are renamed once complete, and the removal of those whose writers were killed.

A writer claims its temporary file until it is done, so one that is not claimed is abandoned. Some network file
systems do not share claims between machines, so a file's name also says which machine is writing it.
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

from sluicedb.core.files.filesystem import Access, Directory, claim

HIDDEN = re.compile(r"\.sluicedb-[0-9a-f]{16}(?:-(?P<machine>[0-9a-f]{8}))?\.tmp")
STALE_SECONDS = 24 * 3600  # after which another machine's untouched file counts as abandoned
LARGE_FOLDER_NAMES = 1000

_large_folders: set[Path] = set()  # these take too long to list at every save, so a process cleans each only once


def machine_id() -> str:
    """Eight hexadecimal digits that stand for this machine."""
    return xxhash.xxh32_hexdigest(os.fsencode(platform.node()))


def is_stale(status: os.stat_result) -> bool:
    """Whether a file has gone unchanged for so long that its writer, on whatever machine, counts as dead."""
    return time.time() - status.st_mtime > STALE_SECONDS


def new_file(directory: Directory, access: Access | None) -> tuple[str, io.FileIO]:
    """Create a hidden temporary file. Returns its name, and the open file, which holds its claim."""
    if directory.path not in _large_folders:
        remove_abandoned(directory)
    while True:
        name = f".sluicedb-{secrets.token_hex(8)}-{machine_id()}.tmp"
        file = directory.create(name, access)
        if _claim(directory, name, file.fileno()):
            return name, file
        file.close()


def new_folder(directory: Directory) -> Directory:
    """Create a hidden temporary folder that only its owner can enter. It is claimed until it is closed."""
    remove_abandoned(directory)
    while True:
        name = f".sluicedb-{secrets.token_hex(8)}.tmp"
        directory.make_private_folder(name)
        with suppress(FileNotFoundError):
            folder = Directory(directory.path / name, directory, to_claim=True)
            if _claim(directory, name, folder.fileno()):
                return folder
            folder.close()


def remove_abandoned(directory: Directory) -> None:
    """Remove the temporary files and folders that nobody is writing."""
    names = directory.names()
    if len(names) > LARGE_FOLDER_NAMES:
        _large_folders.add(directory.path)
    for found in filter(None, map(HIDDEN.fullmatch, names)):
        with suppress(OSError):  # the file is another user's, or this file system has no locks
            _remove_if_abandoned(directory, found.string, found["machine"] in (None, machine_id()))


def _claim(directory: Directory, name: str, descriptor: int) -> bool:
    """Claim a new temporary file or folder. Returns False if another process's clean-up got to it first."""
    with suppress(OSError):  # where there are no locks, nothing is removed as abandoned either
        if not claim(descriptor):
            return False
    return directory.status(name) is not None


def _remove_if_abandoned(directory: Directory, name: str, local: bool) -> None:
    """Remove one if it is not claimed. Unless it was made on this machine (`local`), it must also be stale."""
    status = directory.status(name)
    if status is None or not (local or is_stale(status)):
        return
    if stat.S_ISREG(status.st_mode):
        directory.if_unclaimed(name, lambda: directory.remove(name))
    elif stat.S_ISDIR(status.st_mode):
        directory.if_unclaimed(name, lambda: directory.remove_tree(name))
