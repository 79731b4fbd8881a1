"""Follow a collection's commits, whichever process makes them."""

from typing import TypeVar

from sluicedb.core.errors import FormatError
from sluicedb.core.files.sections import Stored
from sluicedb.store.indexes.ivfpq import Approximation, Book, Codes
from sluicedb.store.storage.catalogue import Catalogue, Head
from sluicedb.store.storage.commits import Entry, Manifest, Named
from sluicedb.store.storage.folder import LISTED, Folder
from sluicedb.store.storage.log import NEVER, Log
from sluicedb.store.storage.segments import Segment
from sluicedb.store.storage.version import Version

Kind = TypeVar("Kind", bound=Stored)


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.catalogue = folder, Catalogue(folder.catalogue)
        self._version: Version | None = None
        self._files: dict[str, Stored] = {}

    def latest(self) -> Version:
        """The version that has every commit made so far."""
        return self.catalogue.connections.reading(self._latest)

    def advance(self, version: Version, head: Head, entry: Entry, size: int) -> None:
        """Take in the entry that this process has just logged after `version`, which spares reading it back.

        A new schema is still read back, because its names may be the caller's own objects, such as enums.
        """

        def take_in() -> None:
            if self._version is version and entry.schema is version.schema:
                self._version = None
                version.log.add(entry, size)
                self._version = Version(head, entry.schema, version.segments, version.log, version.index)

        self.catalogue.connections.reading(take_in)

    def verify(self) -> None:
        self.catalogue.verify()
        for stored in self.latest().files:
            stored.file.verify()
        self.catalogue.connections.check_in_place()  # the files were those of this folder, not of a copy

    def close(self) -> None:
        self._version, self._files = None, {}
        self.catalogue.close()

    def _latest(self) -> Version:
        self.catalogue.connections.check_in_place()
        version, self._version = self._version, None  # until the end, so that an interrupted call is not trusted
        for name in [name for name, stored in self._files.items() if stored.file.changed()]:
            del self._files[name]
            version = None
        self._version = version = self._caught_up(version)
        return version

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
        if isinstance(held, kind) and held.checksum == named.checksum:
            return held
        return kind(self.folder.path / named.name, named.checksum)
