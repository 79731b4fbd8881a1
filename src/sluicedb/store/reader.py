"""Follow a collection's commits, whichever process makes them."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from sluicedb.files import FormatError
from sluicedb.store.approximation import Approximation, Book, Codes
from sluicedb.store.catalogue import Catalogue, Head
from sluicedb.store.folder import LISTED, Folder
from sluicedb.store.log import NEVER, Log
from sluicedb.store.records import Entry, Manifest, Named
from sluicedb.store.sections import Stored
from sluicedb.store.segments import Segment
from sluicedb.store.version import Version

Kind = TypeVar("Kind", bound=Stored)


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.catalogue = folder, Catalogue(folder.catalogue)
        self._inode = folder.catalogue.stat().st_ino
        self._version: Version | None = None
        self._files: dict[str, Stored] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child must not inherit a held lock

    def latest(self) -> Version:
        """The version that has every commit made so far."""
        with self._lock():
            if self.folder.catalogue.stat().st_ino != self._inode:
                raise FormatError(f"{self.folder.catalogue} was replaced while it was open; open it again")
            version, self._version = self._version, None  # until the end, so that an interrupted call is not trusted
            for name in [name for name, stored in self._files.items() if stored.file.changed()]:
                del self._files[name]
                version = None
            self._version = version = self._caught_up(version)
            return version

    def advance(self, version: Version, head: Head, entry: Entry, size: int) -> None:
        """Take in the entry that this process has just logged after `version`, which spares reading it back.

        A new schema is still read back, because its names may be the caller's own objects, such as enums.
        """
        with self._lock():
            if self._version is version and entry.schema is version.schema:
                self._version = None
                version.log.add(entry, size)
                self._version = Version(head, entry.schema, version.segments, version.log, version.index)

    def close(self) -> None:
        self._version, self._files = None, {}
        self.catalogue.close()

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _caught_up(self, version: Version | None) -> Version:
        witnessed = 0 if version else self.folder.witnessed()
        head, records = self.catalogue.read(version.head if version else None)
        if head.last < witnessed:
            raise FormatError(
                f"{self.folder.catalogue} or its log, {self.folder.catalogue.name}-wal, is damaged or missing: they "
                f"end at commit {head.last}, but {witnessed} were made. To accept the loss, delete {self.folder.lock}"
            )
        if head.last - head.first >= NEVER:
            raise self.catalogue.damaged("its log is longer than the format allows")
        while version is None or version.head.first != head.first:
            try:
                version, records = self._opened(Manifest.decode(records[0]), head.first), records[1:]
            except FileNotFoundError as error:
                newest, records = self.catalogue.read(None)  # a compaction may have overtaken us
                if newest.first == head.first:
                    raise FormatError(f"{error.filename} is missing from its collection") from None
                head = newest
        if not records:
            return version
        schema, log = version.schema, version.log
        for record in records:
            entry = Entry.decode(record, schema)
            log.add(entry, len(record))
            schema = entry.schema
        return Version(head, schema, version.segments, log, version.index)

    def _opened(self, manifest: Manifest, number: int) -> Version:
        segments, index = [self._file(Segment, listed.file) for listed in manifest.segments], None
        if held := manifest.approximation:
            codes = {segment: self._file(Codes, named) for segment, named in held.codes.items()}
            index = Approximation(self._file(Book, held.book), **held.settings, codes=codes)
        log = Log([listed.alive for listed in manifest.segments])
        version = Version(Head(number, number), manifest.schema, segments, log, index)
        self._files = {stored.name: stored for stored in version.files}
        return version

    def _file(self, kind: type[Kind], named: Named) -> Kind:
        if not LISTED.fullmatch(named.name) or not named.name.endswith(kind.SUFFIX):
            raise self.catalogue.damaged(f"it lists {named.name!r}, which is not the name of a {kind.SUFFIX} file")
        held = self._files.get(named.name)
        return held if isinstance(held, kind) else kind(self.folder.path / named.name, named.checksum)


@contextmanager
def provisional(path: str | os.PathLike[str]) -> Iterator[None]:
    """If the body makes a collection and then fails, take it away again, unless anyone has written to it."""
    folder = Folder(path)
    had_folder, had_collection = folder.path.exists(), folder.catalogue.exists()
    try:
        yield
    except BaseException:
        if not had_collection and folder.catalogue.exists():
            with suppress(OSError, FormatError), folder.locked():
                with closing(Reader(folder)) as reader:
                    unused = reader.latest().head.last == 1
                if unused:
                    folder.remove(itself=not had_folder)
        raise
