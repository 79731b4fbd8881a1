"""One opening of a collection. Every call that uses its files passes through here, and so does closing it."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import ClosedError, FormatError, StorageError, as_storage_error
from sluicedb.core.files.filesystem import POSIX, Access, Directory, descriptor_limit
from sluicedb.core.types import PathLike, Result
from sluicedb.store.storage.connections import replaced_error
from sluicedb.store.storage.folder import (
    CATALOGUE,
    SQLITE_FILES,
    Folder,
    LockedFolder,
    make_folders,
)
from sluicedb.store.storage.reader import CommitReader
from sluicedb.store.storage.sqlite_locks import registry_lock
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer import CommitWriter, WriterState
from sluicedb.store.storage.writer_lock import LOCK_FILES, run_locked


class Handle:
    """Reads and writes one collection's folder, for any number of threads, until it is closed."""

    def __init__(self, folder: Folder, backend: Backend, timeout: float | None) -> None:
        self.folder, self._reader, self._writer_state = folder, CommitReader(folder), WriterState(backend, timeout)
        self._connections = self._reader.catalogue.connections
        self._calls: set[object] = set()  # a token for each call that is under way, in any thread
        self._unreleased = [True]  # popped by the one thread that releases the files
        self.closed = False

    @property
    def format(self) -> int:
        """The version of the stored format, as of the last read."""
        return self._reader.catalogue.version

    def latest(self) -> CollectionVersion:
        """Return the version that has every commit made so far."""
        return self.call(self._reader.latest)

    def size(self) -> int:
        """The bytes of the folder's files."""
        size = self.call(self.folder.size)
        self._connections.check_in_place()
        return size

    def with_fresh_reader(self, work: Callable[[CommitReader], Result]) -> Result:
        """Call `work` with a reader that has nothing cached, so that every byte that it uses is checked again."""

        def read() -> Result:
            self._reader.latest()
            with closing(CommitReader(self.folder)) as reader:
                if reader.catalogue.connections.descriptors is not self._connections.descriptors:
                    raise replaced_error(self.folder.catalogue)
                return work(reader)

        return self.call(read)

    def write(self, work: Callable[[CommitWriter], Result]) -> Result:
        """Call `work` with a writer, under the folder's lock."""

        def write(folder: LockedFolder) -> Result:
            self.check_open()
            return work(CommitWriter(self._reader, folder, self._writer_state))

        return self.call(lambda: self._with_folder_lock(write, self._writer_state.timeout))

    def call(self, work: Callable[[], Result]) -> Result:
        """Call `work`, and keep the files open until it returns.

        If it fails because the folder was moved or the process ran out of descriptors, the error says so.
        """
        token = object()
        try:
            self._calls.add(token)
            self.check_open()
            registry_lock.refuse_reentry()
            return work()
        except (OSError, FormatError) as error:
            self._connections.check_in_place()
            raise_storage_error(error)
            raise
        finally:
            self._calls.discard(token)
            if self.closed:
                self.close()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the collection at {self.folder.path} has been closed")

    def close(self) -> None:
        """Release the files, without waiting. If calls are under way, the last of them to return does the release."""
        self.closed = True
        if self._calls:
            return
        try:
            self._unreleased.pop()
        except IndexError:
            return
        try:
            if self._connections.has_writer:
                with suppress(OSError, FormatError, RuntimeError):  # the WAL is as durable as the database
                    self._with_folder_lock(lambda _: self._reader.catalogue.truncate_wal(), timeout=0)
        finally:
            self._reader.close()

    def _with_folder_lock(self, work: Callable[[LockedFolder], Result], timeout: float | None) -> Result:
        """Open the folder, check that it is still this handle's, and call `work` under its lock."""
        descriptors = self._connections.descriptors
        descriptors.read_lock.refuse_reentry()  # the lock's holder may be waiting for this thread's read lock

        def check_waiting() -> None:
            self._connections.check_in_place()
            if timeout != 0:
                self.check_open()

        def locked(lock: FileIO) -> Result:
            return work(LockedFolder(directory, lock, self._connections.check_in_place))

        with Directory(self.folder.path) as directory:
            catalogue = directory.status(CATALOGUE)
            if catalogue is None or not os.path.samestat(catalogue, descriptors.status):
                raise replaced_error(self.folder.catalogue)
            return run_locked(directory, locked, timeout, check_waiting, Access.of(catalogue))


def raise_storage_error(error: Exception) -> None:
    """If the operating system raised `error`, raise the StorageError of the same built-in class in its place."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        raise StorageError(
            errno.EMFILE,
            f"Too many open files: this process may have {descriptor_limit():,}, and each open collection takes at "
            "least one. Close some collections or files" + (", or raise the limit with `ulimit -n`" if POSIX else ""),
        ) from error
    if converted := as_storage_error(error):
        raise converted from error


@contextmanager
def remove_on_failure(path: PathLike) -> Iterator[None]:
    """If the body makes a collection at `path` and then raises, remove it again, unless anyone has written to it."""
    folder = Folder(path)
    if folder.catalogue.exists():
        yield
        return
    folder.check_unused()
    had_folder = folder.path.exists()
    make_folders(folder.path)

    def remove_if_unused(_: object) -> bool:
        if directory.status(CATALOGUE):
            with closing(CommitReader(folder)) as reader:
                same_folder = directory.holds(CATALOGUE, reader.catalogue.connections.descriptors.status)
                if not same_folder or reader.latest().head.last > 1:
                    return False
        for name in (*SQLITE_FILES, *LOCK_FILES):
            directory.remove(name)
        return True

    with Directory(folder.path) as directory:  # so that no other folder that takes its path is touched
        try:
            yield
        except BaseException:
            with suppress(OSError, FormatError):
                if run_locked(directory, remove_if_unused, timeout=0) and not had_folder:
                    directory.check_in_place()
                    folder.path.rmdir()  # on Windows, the lock file is not gone until it is closed
            raise
