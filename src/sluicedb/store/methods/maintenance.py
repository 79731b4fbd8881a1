"""Looking after a collection: its indexes, compaction, backups, checks and reports."""

from contextlib import closing
from dataclasses import asdict

from sluicedb.core import checks
from sluicedb.core.files.paths import local_path
from sluicedb.core.types import PathLike
from sluicedb.dense.accessors import Memory
from sluicedb.dense.partitioning import check_lists, check_partitionable
from sluicedb.store.indexes.partitions import DEFAULT_RECALL, PartitionIndex
from sluicedb.store.methods.base import CollectionBase
from sluicedb.store.query.info import Info
from sluicedb.store.schema.fields import DEFAULT_VECTOR
from sluicedb.store.storage import layouts
from sluicedb.store.storage.backup import back_up, open_source
from sluicedb.store.storage.reader import CommitReader
from sluicedb.store.storage.writer import CommitWriter


class MaintenanceMethods(CollectionBase):
    """The methods that work on the collection as a whole."""

    def create_index(
        self, recall: float | None = DEFAULT_RECALL, *, lists: int | None = None, field: str | None = None
    ) -> None:
        """Partition each large segment, so that a search with `recall` reads few of its rows. Writes keep it current.

        Parameters
        ----------
        recall : float
            What `search(..., approximate=True)` asks for. Any other recall can still be given to a search.
        lists : int, optional
            How many lists each large segment has (`nlist` in Faiss). By default it follows the segment's rows.
        field : str, optional
            The vector field, if it is not the default one. Any index that it has is replaced.

        Raises
        ------
        InputError
            If an argument is out of range, the collection has no such vector field, or that holds bytes, bits or
            matrices.
        """
        index = PartitionIndex(checks.recall(recall) or DEFAULT_RECALL, check_lists(lists))

        def create(writer: CommitWriter) -> None:
            schema = writer.latest().schema
            check_partitionable(schema.spec_of(name := schema.single_vector_field(field, "create_index")))
            writer.replace_index(name, index)

        self._writable().write(create)

    def drop_index(self, *, field: str | None = None) -> None:
        """Remove the index that `create_index` made, if there is one.

        Parameters
        ----------
        field : str, optional
            The vector field, if it is not the default one.
        """

        def drop(writer: CommitWriter) -> None:
            if (version := writer.latest()).indexes or field is not None:
                writer.replace_index(version.schema.vector_field(field), None)

        self._writable().write(drop)

    def memory(self) -> Memory:
        """Report the bytes of the vectors and their sketches, and where they are. This loads them as a search would.

        Returns
        -------
        Memory
        """
        return self._placement.memory(self._latest())

    def compact(self) -> None:
        """Merge segments, and erase every byte of deleted rows, old values and dropped fields from the folder's files.

        Raises
        ------
        LockTimeoutError
            If another program keeps reading the catalogue, so that SQLite's WAL may still hold deleted rows.
        """
        self._writable().write(CommitWriter.compact)

    def backup(self, path: PathLike) -> None:
        """Copy the collection as it is now, without its deleted rows. Writes may go on meanwhile.

        Parameters
        ----------
        path : str or path-like
            A new or empty folder. The copy appears there whole or not at all.

        Raises
        ------
        PathExistsError
            If `path` is a file, or a folder that is not empty.
        """
        target = local_path(path).resolve()
        self._handle.with_fresh_reader(lambda reader: back_up(reader, target, self._placement.backend))

    def restore(self, backup_path: PathLike) -> None:
        """Replace all of the collection's rows, fields, settings and indexes by those of a backup, as one write.

        Handles that are open, in any process, see the restored collection at their next call.

        Parameters
        ----------
        backup_path : str or path-like
            A folder that `backup` made, or any other collection. It is only read.

        Raises
        ------
        PathNotFoundError
            If there is no collection at that path.
        FormatError
            If the backup is damaged. Nothing is changed then.
        """
        self._writable()
        with closing(open_source(backup_path, self._placement.backend)) as source:
            self._rewrite(lambda _, new_path: layouts.copied(source.latest(), new_path))

    def verify(self) -> None:
        """Read every stored byte again, and check it against its checksum.

        Raises
        ------
        FormatError
            If a file is damaged or missing. The message names the first.
        """
        self._handle.with_fresh_reader(CommitReader.verify)

    def info(self) -> Info:
        """Report the collection's settings, fields and sizes, as of one commit.

        Returns
        -------
        Info
        """
        version = self._latest()
        settings, indexes = asdict(version.schema), {name: index.describe() for name, index in version.indexes.items()}
        for name, described in settings["vectors"].items():
            described |= {"rows": sum(map(len, version.with_vectors(name))), "index": indexes.get(name)}
            if described.get("multi"):
                described["vectors"] = version.vectors_in_matrices(name)
        return Info(
            rows=version.live,
            **settings,
            index=indexes.get(DEFAULT_VECTOR),
            segments=len(version.segments),
            logged_rows=version.starts[-1] - version.log.start,
            dead_rows=version.starts[-1] - version.live,
            bytes=self._handle.size(),
            format=self._handle.format,
        )
