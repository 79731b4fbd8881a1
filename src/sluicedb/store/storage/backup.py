"""Copy one version of a collection to a folder of its own.

The copy is made in a hidden folder, so that an unfinished one cannot be taken for a backup. For a new target, that is
renamed. An existing target may be a mount point, so the hidden folder is made inside it and its files are moved up.
"""

import os
from contextlib import closing, suppress
from pathlib import Path

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import PathExistsError
from sluicedb.core.files import temporary
from sluicedb.core.files.filesystem import Access, Directory, try_lock
from sluicedb.store.storage import folder_lock
from sluicedb.store.storage.commits import Manifest
from sluicedb.store.storage.folder import CATALOGUE, LISTED, SQLITE_FILES, Folder, create_in, make_folders
from sluicedb.store.storage.folder_lock import LOCK
from sluicedb.store.storage.handle import Handle
from sluicedb.store.storage.reader import Reader
from sluicedb.store.storage.version import Version
from sluicedb.store.storage.writer import Writer

FINISHED = "finished"  # the catalogue's name in the hidden folder while the other files are moved up


def back_up(source: Reader, target: Path, backend: Backend) -> None:
    version = source.latest()
    folder_access, file_access = _access_of(source.folder, version, target)
    source.catalogue.connections.check_in_place()
    if (exists := target.exists()) and not target.is_dir():
        raise _in_use(target)
    make_folders(target.parent)
    with Directory(target if exists else target.parent) as parent:
        if exists:
            _clear(parent)
            file_access = file_access if _narrowed(parent, folder_access) else file_access.limited_by(folder_access)
        with temporary.new_folder(parent) as draft:
            try:
                allowed = _allowed_by_umask(draft)
                file_access = file_access._replace(mode=file_access.mode & allowed | 0o600)
                _copy(version, draft, file_access, backend)
                if exists:
                    folder_lock.holding(parent, lambda _: _move_up(draft, parent), 0, access=file_access)
                else:
                    folder_access._replace(mode=folder_access.mode & allowed | 0o700).grant(draft.fileno())
                    _rename(draft, parent, target)
            finally:
                parent.remove_tree(draft.path.name)
        parent.sync()


def _copy(version: Version, draft: Directory, access: Access, backend: Backend) -> None:
    def fill(writer: Writer) -> None:
        writer.apply(lambda change: change.copy(version))
        if index := version.index:
            writer.replace_index(lambda _, new_path: index.copied(new_path))

    create_in(draft, Manifest(version.schema, []).encode(), 0, access)
    with closing(Handle(Folder(draft.path), backend, timeout=0)) as handle:
        handle.write(fill)
    for name in SQLITE_FILES[:-1]:  # SQLite gives them the catalogue's mode, but not always its group
        with suppress(FileNotFoundError), draft.open(name, "r") as file:
            access.grant(file.fileno())


def _rename(draft: Directory, parent: Directory, target: Path) -> None:
    parent.check_in_place()
    draft.sync()
    try:
        parent.rename(draft.path.name, target.name)
    except OSError as error:
        raise _in_use(target) if parent.status(target.name) else error from None


def _move_up(draft: Directory, target: Directory) -> None:
    """The catalogue goes last, since it is what makes the folder a collection."""
    target.check_in_place()
    _check_empty(target)
    draft.rename(CATALOGUE, FINISHED)
    try:
        for name in filter(_moves_up, draft.names()):
            draft.rename(name, name, target)
        target.sync()
        draft.rename(FINISHED, CATALOGUE, target)
    except BaseException:
        with suppress(OSError):
            _undo_move(draft, target)
        raise


def _moves_up(name: str) -> bool:
    return bool(LISTED.fullmatch(name)) or name in SQLITE_FILES[:-1]


def _undo_move(draft: Directory, target: Directory) -> None:
    if draft.status(FINISHED) and not target.status(CATALOGUE):
        for name in filter(_moves_up, target.names()):
            target.remove(name)


def _clear(target: Directory) -> None:
    """Take back the files of a backup that was killed while it moved them up. Raise if anything else is there."""
    for name in filter(temporary.HIDDEN.fullmatch, target.names()):
        with suppress(OSError), Directory(target.path / name, target) as draft:
            if try_lock(draft.fileno(), shared=True):
                _undo_move(draft, target)
    _check_empty(target)


def _check_empty(target: Directory) -> None:
    if any(name not in (LOCK, "lost+found") and not temporary.HIDDEN.fullmatch(name) for name in target.names()):
        raise _in_use(target.path)
    if Folder(target.path).witnessed():
        raise _in_use(target.path)


def _in_use(target: Path) -> FileExistsError:
    return PathExistsError(f"{target} is in use; a backup needs a new or empty folder")


def _access_of(source: Folder, version: Version, target: Path) -> tuple[Access, Access]:
    """Who may use the source's folder and its files. Folders above it count, unless they are above the target too."""
    folder = Access.of(source.path.stat())
    for above in set(source.path.parents) - set(target.parents):
        folder = folder.limited_by(Access.of(above.stat()))
    return folder, Access.of(source.catalogue.stat(), *(stored.file.status() for stored in version.files))


def _narrowed(target: Directory, access: Access) -> bool:
    """Take from an existing folder the rights that `access` lacks. False if this user cannot."""
    status = os.fstat(target.fileno())
    if excess := status.st_mode & 0o077 & ~access.mode_for(status.st_gid):
        with suppress(OSError):
            os.fchmod(target.fileno(), status.st_mode & 0o7777 & ~excess)
    return not os.fstat(target.fileno()).st_mode & excess


def _allowed_by_umask(draft: Directory) -> int:
    """It asks by making a file, because `os.umask` would change the mask for every thread."""
    with draft.open("umask", "x", 0o777) as file:
        draft.remove("umask")
        return os.fstat(file.fileno()).st_mode & 0o777
