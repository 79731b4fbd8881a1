"""One opening of a collection. Every call that uses its files passes through here, and so does closing it."""

import errno
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from io import FileIO

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import ClosedError, ConcurrencyError, FormatError, StorageError, as_storage_error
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
from sluicedb.store.storage.transaction import Transaction
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer import CommitWriter, WriterState
from sluicedb.store.storage.writer_lock import LOCK_FILES, hold_lock, run_locked

# The transactions that the running thread or task is inside, each with its handle.
_transactions: ContextVar[tuple[tuple["Handle", Transaction], ...]] = ContextVar("transactions", default=())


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
        """Return the version that has every commit made so far, and the writes of the caller's transaction."""
        return self.call((self._transaction() or self._reader).latest)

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

    def change(self, work: Callable[[CommitWriter | Transaction], Result]) -> Result:
        """Call `work` with the caller's transaction if there is one, and otherwise as `write` does."""
        transaction = self._transaction()
        return self.call(lambda: work(transaction)) if transaction else self.write(work)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the folder's lock during the body, and commit the body's changes unless it raises."""
        if outer := self._transaction():
            with outer.nested():
                yield
            return
        with ExitStack() as held:
            held.callback(self._end_transaction, token := object())
            self._calls.add(token)
            transaction = self.call(lambda: self._begin(held))
            held.callback(transaction.end)
            _transactions.set((*_transactions.get(), (self, transaction)))
            yield
            self.call(transaction.commit)

    def write(self, work: Callable[[CommitWriter], Result]) -> Result:
        """Call `work` with a writer, under the folder's lock."""
        if self._transaction():
            raise ConcurrencyError("compact, create_index and drop_index cannot be part of a transaction")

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

    def is_shareable(self) -> bool:
        """Whether another thread would read what the caller would, and need no lock that the caller holds."""
        try:
            registry_lock.refuse_reentry()
            self._connections.descriptors.read_lock.refuse_reentry()
        except ConcurrencyError:
            return False
        return not self.closed and self._transaction() is None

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

    def _transaction(self) -> Transaction | None:
        """The transaction of this handle that the caller is inside."""
        for handle, transaction in _transactions.get():
            if handle is self and transaction.is_open:
                return transaction
        return None

    def _begin(self, held: ExitStack) -> Transaction:
        """Take the folder's lock until `held` is closed, and start a transaction."""
        directory, timeout = held.enter_context(Directory(self.folder.path)), self._writer_state.timeout
        lock = hold_lock(held, directory, timeout, *self._before_locking(directory, timeout))
        self.check_open()
        folder = LockedFolder(directory, lock, self._connections.check_in_place)
        writer = CommitWriter(self._reader, folder, self._writer_state)
        return Transaction(writer, start := writer.latest(), held.enter_context(writer.drafting(start)))

    def _end_transaction(self, token: object) -> None:
        _transactions.set(tuple(each for each in _transactions.get() if each[1].is_open))
        self._calls.discard(token)
        if self.closed:
            self.close()

    def _with_folder_lock(self, work: Callable[[LockedFolder], Result], timeout: float | None) -> Result:
        """Open the folder, and call `work` under its lock."""

        def locked(lock: FileIO) -> Result:
            return work(LockedFolder(directory, lock, self._connections.check_in_place))

        with Directory(self.folder.path) as directory:
            return run_locked(directory, locked, timeout, *self._before_locking(directory, timeout))

    def _before_locking(self, directory: Directory, timeout: float | None) -> tuple[Callable[[], None], Access]:
        """Check that a folder is still this handle's. Returns a check to make while waiting, and its permissions."""
        descriptors = self._connections.descriptors
        descriptors.read_lock.refuse_reentry()  # the lock's holder may be waiting for this thread's read lock

        def check_waiting() -> None:
            self._connections.check_in_place()
            if timeout != 0:
                self.check_open()

        catalogue = directory.status(CATALOGUE)
        if catalogue is None or not os.path.samestat(catalogue, descriptors.status):
            raise replaced_error(self.folder.catalogue)
        return check_waiting, Access.of(catalogue)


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
        except BaseException as error:
            if not POSIX:  # the failed write's variables may have drafts mapped, which would keep the folder there
                traceback.clear_frames(error.__traceback__)
            with suppress(OSError, FormatError):
                if run_locked(directory, remove_if_unused, timeout=0) and not had_folder:
                    directory.check_in_place()
                    folder.path.rmdir()  # on Windows, the lock file is not gone until it is closed
            raise
