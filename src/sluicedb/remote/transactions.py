"""The client's side of a transaction: which one a call belongs to, and keeping it alive."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from sluicedb.core.errors import ConcurrencyError, ServerError, SluiceError
from sluicedb.remote.transport import Transport


@dataclass(eq=False)
class _Transaction:
    transport: Transport
    id: str
    process: int = field(default_factory=os.getpid)
    thread: int = field(default_factory=threading.get_ident)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def is_open(self) -> bool:
        """A forked child is never inside its parent's transaction."""
        return not self.ended.is_set() and self.process == os.getpid()


_entered: ContextVar[tuple[_Transaction, ...]] = ContextVar("remote transactions", default=())  # by this thread or task
_all: set[_Transaction] = set()


def current(transport: Transport, writes: bool) -> str | None:
    """The id of the handle's transaction that the caller is inside. Raises if a write would wait for its own thread."""
    for each in _entered.get():
        if each.transport is transport and each.is_open:
            return each.id
    for each in list(_all) if writes else ():
        if each.transport.url == transport.url and each.is_open and each.thread == threading.get_ident():
            raise ConcurrencyError(
                f"this thread has a transaction open on {transport.url}, so it cannot write through another handle or "
                "from another task. Nothing was written."
            )
    return None


@contextmanager
def inside(transport: Transport) -> Iterator[None]:
    """Make the body's calls one transaction, or a part of the caller's."""
    begun = transport.call("begin", b"", current(transport, writes=True))
    transaction = _Transaction(transport, begun["id"])
    try:
        try:
            _all.add(transaction)
            _entered.set((*_entered.get(), transaction))
            threading.Thread(target=_keep_alive, args=(transaction, begun["idle_seconds"] / 4), daemon=True).start()
            yield
            transport.check_open()
        except BaseException:
            with suppress(SluiceError):  # a server that cannot be told undoes it by itself
                transport.call_even_if_closed("rollback", transaction.id)
            raise
        transport.call("commit", b"", transaction.id)
    finally:
        transaction.ended.set()
        _all.discard(transaction)
        _entered.set(tuple(each for each in _entered.get() if each is not transaction))


def _keep_alive(transaction: _Transaction, seconds: float) -> None:
    """Show the server that the client still lives, however long the block takes between its calls."""
    with suppress(SluiceError):
        while not transaction.ended.wait(seconds):
            with suppress(ServerError):
                transaction.transport.call("count", b"", transaction.id)
