"""One opening of a collection: every call to its files passes through here, and so does closing it."""

import errno
import os
from collections.abc import Callable
from contextlib import closing, suppress
from io import FileIO
from typing import TypeVar

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import FormatError, InputError
from sluicedb.core.files.filesystem import Access, Directory, descriptor_limit
from sluicedb.store import write_lock
from sluicedb.store.anchors import registry
from sluicedb.store.connections import replaced
from sluicedb.store.folder import CATALOGUE, Folder, LockedFolder
from sluicedb.store.reader import Reader
from sluicedb.store.version import Version
from sluicedb.store.writer import Progress, Writer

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
            return write_lock.holding(directory, locked, timeout, check_waiting, Access.of(catalogue))


def explain_descriptors(error: Exception) -> None:
    """If the process has run out of descriptors, raise an error that says what to do about it."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        raise OSError(
            errno.EMFILE,
            f"Too many open files: this process may have {descriptor_limit():,}, and each open collection takes at "
            "least one. Close some collections or files, or raise the limit with `ulimit -n`",
        ) from error
