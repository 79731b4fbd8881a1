"""Follow a collection's commits, whichever process makes them, and keep its latest version.

A commit is one or more numbered records in the catalogue. Record `head.first` is the manifest, and the records after
it, up to `head.last`, are the entries of the log. A *listed* file is one that the manifest names.

The "read lock" is a plain mutex that lets one thread at a time read the catalogue. It is not a shared lock, so its
holder may also change the cached version.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from sluicedb.core.errors import FormatError
from sluicedb.core.files.sections import ListedFile
from sluicedb.store.indexes.partitions import PartitionFile, PartitionIndex
from sluicedb.store.storage.catalogue import Catalogue, Head
from sluicedb.store.storage.commits import LogEntry, Manifest
from sluicedb.store.storage.folder import LISTED_NAME, Folder
from sluicedb.store.storage.layers.layered import LayeredPart
from sluicedb.store.storage.layers.patches import StoredPatch
from sluicedb.store.storage.layers.vector_blocks import StoredVectors
from sluicedb.store.storage.layouts import Layout
from sluicedb.store.storage.log import NEVER
from sluicedb.store.storage.parts import SegmentFile, StoredSegment
from sluicedb.store.storage.version import CollectionVersion

FileKind = TypeVar("FileKind", bound=ListedFile)


class CommitReader:
    """Caches the latest version, and on each call reads only the records that are new."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.catalogue = folder, Catalogue(folder.catalogue)
        self._version: CollectionVersion | None = None
        self._files: dict[str, ListedFile] = {}  # the mapped files by name, which the next manifest may list again
        self._opened: dict[Hashable, Any] = {}  # the rows and layers read from those files, with their caches

    def latest(self) -> CollectionVersion:
        """Return the version that has every commit made so far."""
        return self.catalogue.connections.with_read_lock(self._latest)

    def advance(self, version: CollectionVersion, head: Head, entries: Sequence[tuple[LogEntry, bytes]]) -> None:
        """Apply entries that this handle has just logged after `version`, which saves reading them back.

        An entry with a new schema is still read back. Its field names may be the caller's own subclasses of `str`, such
        as enums, and this handle would then return those where every other handle returns plain strings.
        """

        def apply_entry() -> None:
            if self._version is version and all(entry.schema is version.schema for entry, _ in entries):
                self._version = None  # if Ctrl-C leaves the log half-updated, the next read starts afresh
                for entry, body in entries:
                    version.log.add(entry, len(body))
                self._version = CollectionVersion(head, version.schema, version.log, version.indexes)

        self.catalogue.connections.with_read_lock(apply_entry)

    def verify(self) -> None:
        """Check the catalogue and every byte of every listed file.

        The files are opened by path. If a copy of the folder had been moved to that path meanwhile, its files would
        have been checked instead, so the last step makes sure that the path still leads to this catalogue.
        """
        self.catalogue.verify()
        for stored in self.latest().files:
            stored.file.verify()
        self.catalogue.connections.check_in_place()

    def close(self) -> None:
        self._version, self._files, self._opened = None, {}, {}
        self.catalogue.close()

    def _latest(self) -> CollectionVersion:
        """Catch up. A file that was altered or removed since it was mapped is opened again."""
        self.catalogue.connections.check_in_place()
        version, self._version = self._version, None  # so that an interrupted call leaves no half-updated log
        for name in [name for name, stored in self._files.items() if stored.file.has_changed()]:
            del self._files[name]
            version = None
        self._version = version = self._catch_up(version)
        return version

    def _catch_up(self, version: CollectionVersion | None) -> CollectionVersion:
        """Apply the new log entries to `version`, or start from the manifest if that has changed.

        Writers also record the number of each commit in the lock file. SQLite silently drops whatever follows damage in
        its WAL, so a catalogue that ends before that number has lost commits. Deleting the lock file forgets the
        number.

        A row's deletion is kept as the uint16 number of the log entry that made it, and NEVER marks a live row. So a
        log must have fewer than NEVER entries.
        """
        last_in_lock_file = 0 if version else self.folder.noted_commit()
        head, records = self.catalogue.read(version.head if version else None)
        if head.last < last_in_lock_file:
            raise FormatError(
                f"{self.folder.catalogue} or its log, {self.folder.catalogue.name}-wal, is damaged or missing: they "
                f"end at commit {head.last}, but {last_in_lock_file} were made. To accept the loss, delete "
                f"{self.folder.lock}"
            )
        if head.last - head.first >= NEVER:
            raise self.catalogue.damaged("its log is longer than the format allows")
        while version is None or version.head.first != head.first:
            try:
                manifest, records = records[0], records[1:]
                version = self._open_manifest(Manifest.decode(manifest), head.first)
            except FileNotFoundError as error:
                newest, records = self.catalogue.read(None)  # a compaction may have removed the file meanwhile
                if newest.first == head.first:
                    raise FormatError(f"{error.filename} is missing from its collection") from None
                head = newest
        if not records:
            return version
        schema, log = version.schema, version.log
        for record in records:
            entry = LogEntry.decode(record, schema)
            log.add(entry, len(record))
            schema = entry.schema
        return CollectionVersion(head, schema, log, version.indexes)

    def _open_manifest(self, manifest: Manifest, number: int) -> CollectionVersion:
        """Map a manifest's files, and return its version, whose log is empty."""
        opened: dict[Hashable, Any] = {}

        def read(kind: Callable[..., Any], reference: dict[str, Any], *arguments: Any) -> Any:
            file = self._open_file(SegmentFile, reference)
            key = kind, file, repr(arguments)
            return opened.setdefault(key, self._opened.get(key) or kind(file, *arguments))

        segments, indexes = [], {}
        for entry, is_live in manifest.segments:
            vectors = {name: tuple(read(StoredVectors, one) for one in each) for name, each in entry["vectors"].items()}
            patches = {
                name: tuple(read(StoredPatch, one, one["key"], name) for one in each)
                for name, each in entry["patches"].items()
            }
            rows = read(StoredSegment, entry, entry["renamed"])
            segments.append((LayeredPart(rows, patches, vectors, manifest.schema), is_live))
        for field, listed in (manifest.indexes or {}).items():
            partitions = {block: self._open_file(PartitionFile, file) for block, file in listed["partitions"].items()}
            indexes[field] = PartitionIndex(listed["recall"], listed["lists"], partitions)
        version = Layout(manifest.schema, segments, indexes).version(Head(first=number, last=number))
        self._files, self._opened = {stored.name: stored for stored in version.files}, opened
        return version

    def _open_file(self, kind: type[FileKind], reference: dict[str, Any]) -> FileKind:
        """Map a listed file, or reuse its mapping from the previous manifest."""
        name, checksum = reference["name"], int(reference["checksum"], 16)
        if not LISTED_NAME.fullmatch(name) or not name.endswith(kind.SUFFIX):
            raise self.catalogue.damaged(f"it lists {name!r}, which is not the name of a {kind.SUFFIX} file")
        if isinstance(cached := self._files.get(name), kind) and cached.checksum == checksum:
            return cached
        self._files[name] = mapped = kind(self.folder.path / name, checksum)
        return mapped
