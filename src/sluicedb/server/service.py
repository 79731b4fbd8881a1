"""Carry out one call of a served method. Nothing here knows of HTTP.

The event loop only hands work on. Reads run on its default threads, and writes on threads of their own, so that neither
can take all of the other's.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from sluicedb.core.errors import ConcurrencyError, LockTimeoutError
from sluicedb.remote import results
from sluicedb.remote.methods import PROPERTIES, STREAMS, TRANSACTION_HEADER, Method
from sluicedb.server.limits import Limits, count_rows
from sluicedb.server.tenants import Tenants
from sluicedb.server.transactions import Transaction, Transactions
from sluicedb.store.collection import Collection

READ_THREADS, WRITE_THREADS = 16, 8
TIDY_SECONDS = 1
FEW_HITS = 100  # are written out on the event loop, in less time than a thread would take to start on them


class Call(NamedTuple):
    """A request whose body has been read and is within the limits."""

    collection: str
    method: Method
    arguments: dict[str, Any]
    transaction: str | None
    media_type: str  # of the answer


class Service:
    """The collections of one folder, and the transactions that are open on them."""

    def __init__(self, tenants: Tenants, limits: Limits) -> None:
        self.tenants, self.transactions, self.limits = tenants, Transactions(limits), limits
        self._writers = ThreadPoolExecutor(WRITE_THREADS, "sluicedb-write")

    async def answer(self, call: Call, held: AsyncExitStack) -> bytes | AsyncIterator[bytes]:
        """Return the body of the answer, or its items. The caller closes `held` once it has sent them."""
        name, method = call.collection, call.method
        if method.writes:
            self.tenants.check_writable()
        if method.name == "open":
            await self._on_writer(lambda: self.tenants.open(name, call.arguments).close())
            return results.encode(None, call.media_type)
        transaction = None if call.transaction is None else self.transactions.find(name, call.transaction)
        if method.name in ("commit", "rollback"):
            if transaction is None:
                raise ConcurrencyError(f"{method.name} needs the header {TRANSACTION_HEADER}, with the id from begin")
            await self.transactions.end(transaction, commit=method.name == "commit")
            return results.encode(None, call.media_type)
        run: Callable[[Callable[[], Any]], Any]
        if transaction:
            db, run = transaction.db, transaction.run
        else:
            db, turn = await held.enter_async_context(self.tenants.using(name))
            run = self._on_writer if method.writes else asyncio.to_thread
            if method.writes:
                await self._take_turn(turn, held)
        if method.name == "begin":
            return await self._begin(call, db, transaction, held)
        if method.name == "search" and not transaction:
            found = await db.asearch(**call.arguments)
            if count_rows(found) <= FEW_HITS:
                return self._encode(found, call.media_type)
            return await asyncio.to_thread(self._encode, found, call.media_type)
        if method.name in STREAMS:
            return self._items(await run(lambda: _invoke(db, call)), call.media_type)
        body: bytes = await run(lambda: self._encode(_invoke(db, call), call.media_type))
        return body

    async def tidy(self) -> None:
        """Undo idle transactions and close idle collections, until this is cancelled."""
        while True:
            await asyncio.sleep(min(TIDY_SECONDS, self.limits.idle_collection_seconds))
            await self.transactions.undo_idle()
            await self.tenants.close_idle()

    async def close(self) -> None:
        """Wait for the writes that have started, and close every collection."""
        await self.transactions.stop()
        await asyncio.to_thread(self._writers.shutdown)
        await self.tenants.close_idle(everything=True)

    async def _begin(self, call: Call, db: Collection, outer: Transaction | None, held: AsyncExitStack) -> bytes:
        if outer:
            await outer.run(outer.enter)
        transaction = outer or await self.transactions.begin(call.collection, db, held)
        begun = {"id": transaction.id, "idle_seconds": self.limits.idle_transaction_seconds}
        return results.encode(begun, call.media_type)

    async def _take_turn(self, turn: asyncio.Lock, held: AsyncExitStack) -> None:
        try:
            async with asyncio.timeout(self.limits.wait_seconds):
                await held.enter_async_context(turn)
        except TimeoutError:
            raise LockTimeoutError(
                f"other writers kept the collection for {self.limits.wait_seconds:g} seconds. Nothing was written."
            ) from None

    async def _on_writer(self, work: Callable[[], Any]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._writers, work)

    async def _items(self, items: Iterator[Any], media_type: str) -> AsyncIterator[bytes]:
        def next_body() -> bytes | None:
            return next((self._encode(item, media_type) for item in items), None)

        while body := await asyncio.to_thread(next_body):
            yield body

    def _encode(self, result: Any, media_type: str) -> bytes:
        self.limits.check_result(result)
        return results.encode(result, media_type)


def _invoke(db: Collection, call: Call) -> Any:
    if call.method.name == "properties":
        return {name: getattr(db, name) for name in PROPERTIES}
    return getattr(db, call.method.name)(**call.arguments)
