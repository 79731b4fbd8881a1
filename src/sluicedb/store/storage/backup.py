"""Copy one version of a collection to a folder of its own.

The copy is made in a hidden folder, so that an unfinished one cannot be taken for a backup. If the target is new, the
hidden folder is renamed to it. An existing target may be a mount point, so the hidden folder is made inside it and its
files are then moved up.
"""

import os
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import PathExistsError, PathNotFoundError
from sluicedb.core.files import temporary
from sluicedb.core.files.filesystem import Access, Directory
from sluicedb.core.types import PathLike
from sluicedb.store.storage import layouts
from sluicedb.store.storage.commits import Manifest
from sluicedb.store.storage.folder import (
    CATALOGUE,
    LISTED_NAME,
    WAL_FILES,
    Folder,
    create_in,
    make_folders,
)
from sluicedb.store.storage.handle import Handle, raise_storage_error
from sluicedb.store.storage.reader import CommitReader
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer_lock import LOCK_FILES, run_locked

FINISHED = "finished"  # the catalogue's name in the hidden folder while the other files are moved up


def back_up(source: CommitReader, target: Path, backend: Backend) -> None:
    """Back up the latest version. Nobody who cannot read the source can read the copy.

    The copy's permissions are the source's, less what the umask forbids. Its owner can always use it: 0o600 is added
    for files, and 0o700 for the folder.
    """
    version = source.latest()
    folder_access, file_access = _access_of(source.folder, version, target)
    source.catalogue.connections.check_in_place()
    if (exists := target.exists()) and not target.is_dir():
        raise _in_use_error(target)
    make_folders(target.parent)
    with Directory(target if exists else target.parent) as parent:
        if exists:
            _undo_killed_backups(parent)
            file_access = file_access if _restrict(parent, folder_access) else file_access.limited_by(folder_access)
        with temporary.new_folder(parent) as draft:
            try:
                allowed = _allowed_by_umask(draft)
                file_access = file_access._replace(mode=file_access.mode & allowed | 0o600)
                _copy(version, draft, file_access, backend)
                if exists:
                    run_locked(parent, lambda _: _move_up(draft, parent), timeout=0, access=file_access)
                else:
                    folder_access._replace(mode=folder_access.mode & allowed | 0o700).grant(draft.fileno())
                    _rename(draft, parent, target)
            finally:
                parent.remove_tree(draft.path.name)
        parent.sync()


def open_source(path: PathLike, backend: Backend) -> Handle:
    """Open a backup that is to be restored."""
    try:
        if not (folder := Folder(path)).catalogue.exists():
            raise PathNotFoundError(f"there is no collection at {folder.path}")
        return Handle(folder, backend, timeout=0)
    except OSError as error:
        raise_storage_error(error)
        raise


def _copy(version: CollectionVersion, draft: Directory, access: Access, backend: Backend) -> None:
    """Make a collection in `draft` that holds the version's live rows and its indexes."""
    create_in(draft, Manifest(version.schema, []).encode(), timeout=0, access=access)
    with closing(Handle(Folder(draft.path), backend, timeout=0)) as handle:
        handle.write(lambda writer: writer.rewrite(lambda _, new_path: layouts.copied(version, new_path)))
    for name in WAL_FILES:  # SQLite gives them the catalogue's mode, but not always its group
        with suppress(FileNotFoundError), draft.open(name, "r") as file:
            access.grant(file.fileno())


def _rename(draft: Directory, parent: Directory, target: Path) -> None:
    """Rename the hidden folder to the target, unless something has taken that name meanwhile."""
    parent.check_in_place()
    draft.sync()
    try:
        parent.rename(draft.path.name, target.name)
    except OSError as error:
        raise _in_use_error(target) if parent.status(target.name) else error from None


def _move_up(draft: Directory, target: Directory) -> None:
    """Move the hidden folder's files into the target. The catalogue goes last, as it makes the folder a collection."""
    target.check_in_place()
    _check_empty(target)
    draft.rename(CATALOGUE, FINISHED)
    try:
        for name in filter(_is_moved_first, draft.names()):
            draft.rename(name, name, target)
        target.sync()
        draft.rename(FINISHED, CATALOGUE, target)
    except BaseException:
        with suppress(OSError):
            _undo_move(draft, target)
        raise


def _is_moved_first(name: str) -> bool:
    """Whether this is one of a collection's files that must be in place before its catalogue is."""
    return bool(LISTED_NAME.fullmatch(name)) or name in WAL_FILES


def _undo_move(draft: Directory, target: Directory) -> None:
    """Remove from the target the files of a move that stopped before the catalogue."""
    if draft.status(FINISHED) and not target.status(CATALOGUE):
        for name in filter(_is_moved_first, target.names()):
            target.remove(name)


def _undo_killed_backups(target: Directory) -> None:
    """Remove the files of any backup that was killed while it moved them up. Raise if anything else is there."""
    for name in filter(temporary.HIDDEN.fullmatch, target.names()):
        with suppress(OSError), Directory(target.path / name, target) as draft:
            target.if_unclaimed(name, partial(_undo_move, draft, target))
    _check_empty(target)


def _check_empty(target: Directory) -> None:
    """Raise if the folder holds anything but temporary files and a lock file that no collection has used.

    Every write records its commit's number in the lock file, and `noted_commit` reads that.
    """
    names = set(target.names()) - {*LOCK_FILES, "lost+found"}
    if not all(map(temporary.HIDDEN.fullmatch, names)) or Folder(target.path).noted_commit():
        raise _in_use_error(target.path)


def _in_use_error(target: Path) -> PathExistsError:
    return PathExistsError(f"{target} is in use; a backup needs a new or empty folder")


def _access_of(source: Folder, version: CollectionVersion, target: Path) -> tuple[Access, Access]:
    """Who may use the source's folder, and who its files. Parent folders count, unless the target has them too."""
    folder = Access.of(source.path.stat())
    for above in set(source.path.parents) - set(target.parents):
        folder = folder.limited_by(Access.of(above.stat()))
    return folder, Access.of(source.catalogue.stat(), *(stored.file.status() for stored in version.files))


def _restrict(target: Directory, access: Access) -> bool:
    """Remove from an existing folder the permissions that `access` lacks. Returns False if this user cannot."""
    status = os.fstat(target.fileno())
    if excess := status.st_mode & 0o077 & ~access.mode_for(status.st_gid):
        with suppress(OSError):
            os.fchmod(target.fileno(), status.st_mode & 0o7777 & ~excess)
    return not os.fstat(target.fileno()).st_mode & excess


def _allowed_by_umask(draft: Directory) -> int:
    """Find the permission bits that the umask allows by making a file, as `os.umask` would affect every thread."""
    with draft.open("umask", "x", 0o777) as file:
        draft.remove("umask")
        return os.fstat(file.fileno()).st_mode & 0o777
