"""One opening of a collection: every call to its files passes through here, and so does closing it."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from typing import TypeVar

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import FormatError, InputError
from sluicedb.core.files.filesystem import Access, Directory, descriptor_limit
from sluicedb.store.storage import folder_lock
from sluicedb.store.storage.connections import replaced
from sluicedb.store.storage.folder import CATALOGUE, SQLITE_FILES, Folder, LockedFolder, make_folders
from sluicedb.store.storage.reader import Reader
from sluicedb.store.storage.sqlite_locks import registry
from sluicedb.store.storage.version import Version
from sluicedb.store.storage.writer import Progress, Writer

Result = TypeVar("Result")


class Handle:
    def __init__(self, folder: Folder, backend: Backend, timeout: float | None) -> None:
        self.folder, self._backend, self._timeout = folder, backend, timeout
        self._reader, self._progress = Reader(folder), Progress()
        self._connections = self._reader.catalogue.connections
        self._calls: set[object] = set()  # those under way, in any thread
        self._unreleased = [True]  # popped by the one thread that releases the files
        self.closed = False

    def latest(self) -> Version:
        return self.call(self._reader.latest)

    def size(self) -> int:
        """The bytes of the folder's files."""
        size = self.call(self.folder.size)
        self._connections.check_in_place()
        return size

    def afresh(self, work: Callable[[Reader], Result]) -> Result:
        """Give it a reader that has nothing cached, so that every byte that it uses is checked."""

        def read() -> Result:
            self._reader.latest()
            with closing(Reader(self.folder)) as reader:
                if reader.catalogue.connections.anchor is not self._connections.anchor:
                    raise replaced(self.folder.catalogue)
                return work(reader)

        return self.call(read)

    def write(self, work: Callable[[Writer], Result]) -> Result:
        """Run it under the writers' lock."""

        def write(folder: LockedFolder) -> Result:
            self.check_open()
            return work(Writer(self._reader, folder, self._backend, self._progress, self._timeout))

        return self.call(lambda: self._locked(write, self._timeout))

    def call(self, work: Callable[[], Result]) -> Result:
        """Keep the files open until it returns, and name the cause if it fails for a reason outside the collection."""
        token = object()
        try:
            self._calls.add(token)
            self.check_open()
            registry.refuse_reentry()
            return work()
        except (OSError, FormatError) as error:
            self._connections.check_in_place()
            explain_descriptors(error)
            raise
        finally:
            self._calls.discard(token)
            if self.closed:
                self.close()

    def check_open(self) -> None:
        if self.closed:
            raise InputError(f"the collection at {self.folder.path} has been closed")

    def close(self) -> None:
        """It never waits. If calls are under way, as when a signal handler closes, the last of them does the work."""
        self.closed = True
        if self._calls:
            return
        try:
            self._unreleased.pop()
        except IndexError:
            return
        try:
            if self._connections.has_writer:
                with suppress(OSError, FormatError, RuntimeError):  # the log is as durable as the database
                    self._locked(lambda _: self._reader.catalogue.empty_log(), timeout=0)
        finally:
            self._reader.close()

    def _locked(self, work: Callable[[LockedFolder], Result], timeout: float | None) -> Result:
        anchor = self._connections.anchor
        anchor.reading.refuse_reentry()  # the writer that this would wait for may be waiting to read

        def check_waiting() -> None:
            self._connections.check_in_place()
            if timeout != 0:
                self.check_open()

        def locked(lock: FileIO) -> Result:
            return work(LockedFolder(directory, lock, self._connections.check_in_place))

        with Directory(self.folder.path) as directory:
            catalogue = directory.status(CATALOGUE)
            if catalogue is None or not os.path.samestat(catalogue, anchor.status):
                raise replaced(self.folder.catalogue)
            return folder_lock.holding(directory, locked, timeout, check_waiting, Access.of(catalogue))


def explain_descriptors(error: Exception) -> None:
    """If the process has run out of descriptors, raise an error that says what to do about it."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        raise OSError(
            errno.EMFILE,
            f"Too many open files: this process may have {descriptor_limit():,}, and each open collection takes at "
            "least one. Close some collections or files, or raise the limit with `ulimit -n`",
        ) from error


@contextmanager
def remove_on_failure(path: str | os.PathLike[str]) -> Iterator[None]:
    """If the body makes a collection and then fails, take it away again, unless anyone has written to it."""
    folder = Folder(path)
    if folder.catalogue.exists():
        yield
        return
    folder.check_unused()
    had_folder = folder.path.exists()
    make_folders(folder.path)

    def remove_if_unused(_: object) -> None:
        if directory.status(CATALOGUE):
            with closing(Reader(folder)) as reader:
                its_own = directory.holds(CATALOGUE, reader.catalogue.connections.anchor.status)
                if not its_own or reader.latest().head.last > 1:
                    return
        for name in (*SQLITE_FILES, folder_lock.LOCK):
            directory.remove(name)
        if not had_folder:
            directory.check_in_place()
            folder.path.rmdir()

    with Directory(folder.path) as directory:  # so that no other folder that takes its path is touched
        try:
            yield
        except BaseException:
            with suppress(OSError, FormatError):
                folder_lock.holding(directory, remove_if_unused, timeout=0)
            raise
