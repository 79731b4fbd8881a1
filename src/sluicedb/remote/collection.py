"""The collection that `sluicedb.connect` returns. Its methods are requests to a server."""

import asyncio
import contextvars
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from sluicedb.core.errors import InputError, ReadOnlyError
from sluicedb.remote import arguments, loading, transactions
from sluicedb.remote.methods import METHODS, NOT_SERVED, PROPERTIES, READS, STREAMS, WRITES
from sluicedb.remote.transport import Transport
from sluicedb.store.collection import Collection
from sluicedb.store.methods.arguments import Queries, Rows
from sluicedb.store.methods.writing import each_batch
from sluicedb.store.query.results import Found
from sluicedb.store.schema.columns import id_column
from sluicedb.store.schema.fields import check_settings, check_timeout


class RemoteCollection(Collection):
    """Has a transport in place of a handle. The end of this module replaces each method that would use the handle."""

    def __init__(self, transport: Transport, read_only: bool) -> None:
        self._transport, self._read_only, self.url = transport, read_only, transport.url

    @property
    def path(self) -> Path:
        """Raises InputError, because the folder is the server's."""
        _refuse("path")

    @functools.wraps(Collection.add_batches)
    def add_batches(self, batches: Iterable[tuple[object, ...] | Rows], *, upsert: bool = False) -> int:
        self._check_writable()
        method, given, count = "upsert" if upsert else "add", each_batch(batches), 0
        if isinstance(batches, list) and len(batches) == 1:
            given = iter([only := next(given)])
            if body := loading.small_body(only):
                self._transport.call(method, body, transactions.current(self._transport, writes=True))
                return len(id_column(only[0], None))
        pieces = loading.pieces(self.info(), given)
        first = list(itertools.islice(pieces, 2))
        with self.transaction() if len(first) > 1 else nullcontext():
            for rows, piece in itertools.chain(first, pieces):
                self._call(method, piece)
                count += rows
        return count

    @functools.wraps(Collection.asearch)
    async def asearch(self, vector: Queries | None = None, k: int = 10, **options: Any) -> Found:
        search, loop = functools.partial(self.search, vector, k, **options), asyncio.get_running_loop()
        return await loop.run_in_executor(self._transport.threads, contextvars.copy_context().run, search)

    @functools.wraps(Collection.transaction)
    def transaction(self) -> AbstractContextManager[None]:
        self._check_writable()
        return transactions.inside(self._transport)

    @functools.wraps(Collection.close)
    def close(self) -> None:
        self._transport.close()

    def __len__(self) -> int:
        return self.count()

    def __contains__(self, name: object) -> bool:
        self._transport.check_open()
        try:
            return bool(self._call("get", {"ids": [name], "missing_ok": True}))
        except (InputError, TypeError):  # no such id could have been stored
            return False

    def __repr__(self) -> str:
        return f"<Collection at {self.url!r}{', closed' * self._transport.closed}>"

    def _call(self, method: str, given: Mapping[str, Any]) -> Any:
        if METHODS[method].writes:
            self._check_writable()
        if given.get("ids") is not None and loading.is_table(given.get("metadata")):
            given = {**given, "metadata": loading.as_dicts(given["ids"], given["metadata"], self.fields)}
        send = self._transport.stream if method in STREAMS else self._transport.call
        return send(method, arguments.encode(given), transactions.current(self._transport, METHODS[method].writes))

    def _check_writable(self) -> None:
        self._transport.check_open()
        if self._read_only:
            raise ReadOnlyError(f"{self.url} was connected with read_only=True")


def _refuse(name: str) -> NoReturn:
    raise InputError(f"{name} is not served, because it names a path; open the folder on the server's machine")


def _forwarded(name: str) -> Callable[..., Any]:
    """A method that takes what a collection's does, and sends the arguments that were given."""
    signature = inspect.signature(local := getattr(Collection, name))

    @functools.wraps(local)
    def method(self: RemoteCollection, /, *positional: Any, **named: Any) -> Any:
        if name in NOT_SERVED:
            _refuse(name)
        _, *given = signature.bind(self, *positional, **named).arguments.items()
        return self._call(name, dict(given))

    return method


def _fetched(name: str) -> property:
    return property(lambda self: self._call("properties", {})[name], doc=getattr(Collection, name).__doc__)


for _name in {*READS, *STREAMS, *WRITES, *NOT_SERVED} - {"add", "upsert", "add_batches"}:
    setattr(RemoteCollection, _name, _forwarded(_name))
for _name in PROPERTIES:
    setattr(RemoteCollection, _name, _fetched(_name))


def open_remote(
    url: str, token: str | None, settings: Mapping[str, object], vectors: object, read_only: bool, timeout: float | None
) -> RemoteCollection:
    """Do the work of `sluicedb.connect`."""
    wanted = check_settings(settings) | ({} if vectors is None else {"vectors": vectors})
    db = RemoteCollection(Transport(url, token, check_timeout(timeout)), read_only)
    try:
        db._call("open", wanted | {"read_only": bool(read_only)})
    except BaseException:
        db.close()
        raise
    return db
