"""Copy one version of a collection to a folder of its own."""

import secrets
import shutil
from contextlib import closing
from pathlib import Path

from sluicedb.backends.protocol import Backend
from sluicedb.files import sync_folder
from sluicedb.store.folder import Folder
from sluicedb.store.reader import Reader
from sluicedb.store.records import Manifest
from sluicedb.store.version import Version
from sluicedb.store.writer import Writer


def back_up(version: Version, target: Path, backend: Backend) -> None:
    """The copy is made under another name, so that an unfinished one cannot be taken for a backup."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} is in use; a backup needs a new or empty folder")
    draft = Folder(target.with_name(f".sluicedb-{secrets.token_hex(8)}.tmp"))
    try:
        draft.create(Manifest(version.schema, []).encode())
        if target.exists():
            shutil.copymode(target, draft.path)
        with closing(Reader(draft)) as reader:
            writer = Writer(reader, backend)
            with writer.changing() as change:
                change.copy(version)
            if index := version.index:
                writer.replace_index(lambda _, new_path: index.copied(new_path))
        draft.path.rename(target)
    except BaseException:
        shutil.rmtree(draft.path, ignore_errors=True)
        raise
    sync_folder(target.parent)
