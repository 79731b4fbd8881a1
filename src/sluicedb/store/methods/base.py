"""What every method of a collection starts from.

A read takes the latest version from the handle and works on that alone. A write describes a `Change` or a new layout,
which the handle commits under the folder's lock, or adds to the caller's transaction.
"""

from collections.abc import Callable

from sluicedb.core.errors import ReadOnlyError
from sluicedb.store.query.scope import VectorPlacement
from sluicedb.store.schema.fields import Schema
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.handle import Handle
from sluicedb.store.storage.version import CollectionVersion
from sluicedb.store.storage.writer import MakeLayout


class CollectionBase:
    """A handle, and the ways to read and write through it."""

    _handle: Handle
    _placement: VectorPlacement
    _read_only: bool

    def _latest(self) -> CollectionVersion:
        return self._handle.latest()

    def _writable(self) -> Handle:
        """The handle, unless it is closed or read-only."""
        self._handle.check_open()
        if self._read_only:
            raise ReadOnlyError(f"{self._handle.folder.path} was opened with read_only=True")
        return self._handle

    def _apply(self, describe: Callable[[Change], object]) -> Change:
        """Make the change that `describe` fills in."""
        return self._writable().change(lambda writer: writer.apply(describe))

    def _rewrite(self, make: MakeLayout) -> None:
        """Switch to the layout that `make` returns."""
        self._writable().change(lambda writer: writer.rewrite(make))

    def _change_schema(self, change_it: Callable[[Schema], Schema]) -> None:
        """Switch to a schema that only adds to the latest one."""

        def describe(change: Change) -> None:
            change.schema = change_it(change.schema)

        self._apply(describe)
