"""Transactions that last for several requests. One whose client falls silent is undone."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack, suppress

from sluicedb.core.errors import ConcurrencyError, ServerBusyError, SluiceError
from sluicedb.core.types import Result
from sluicedb.server.limits import Limits
from sluicedb.store.collection import Collection

MAX_NESTING = 64


class _UndoneError(Exception):
    """Stands for the error that a client's `with` block raised."""


class Transaction:
    """A thread that is inside `db.transaction()`, and runs a client's calls there one after another."""

    def __init__(self, name: str, db: Collection, held: AsyncExitStack) -> None:
        self.id, self.name, self.db, self.held = secrets.token_urlsafe(16), name, db, held
        self.blocks: list[AbstractContextManager[None]] = []  # the outermost first
        self.calls, self.last_used = 0, time.monotonic()
        self.thread = ThreadPoolExecutor(1, "sluicedb-transaction")

    async def run(self, work: Callable[[], Result]) -> Result:
        def inside() -> Result:
            if not self.blocks:  # or a call that raced with the end would be a write of its own
                raise _ended_error()
            return work()

        return await self.on_thread(inside)

    async def on_thread(self, work: Callable[[], Result]) -> Result:
        self.calls += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self.thread, work)
        finally:
            self.calls, self.last_used = self.calls - 1, time.monotonic()

    def enter(self) -> None:
        if len(self.blocks) >= MAX_NESTING:
            raise ConcurrencyError(f"transactions nest at most {MAX_NESTING} deep")
        (block := self.db.transaction()).__enter__()
        self.blocks.append(block)

    def leave(self, commit: bool) -> None:
        error = None if commit else _UndoneError()
        self.blocks.pop().__exit__(None if commit else _UndoneError, error, None)

    def undo(self) -> None:
        while self.blocks:
            with suppress(SluiceError):
                self.leave(commit=False)


class Transactions:
    """The transactions that are open, by id."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._is_stopping = limits, False
        self._open: dict[str, Transaction] = {}

    def __len__(self) -> int:
        return len(self._open)

    def find(self, name: str, transaction_id: str) -> Transaction:
        if (transaction := self._open.get(transaction_id)) is None or transaction.name != name:
            raise _ended_error()
        return transaction

    async def begin(self, name: str, db: Collection, held: AsyncExitStack) -> Transaction:
        """Start one, which takes over what `held` holds: the open collection, and its writers' turn."""
        if self._is_stopping or len(self) >= self._limits.transactions:
            raise ServerBusyError("the server has too many open transactions, or is stopping; try again")
        transaction = Transaction(name, db, held.pop_all())
        self._open[transaction.id] = transaction
        try:
            await transaction.on_thread(transaction.enter)
        except BaseException:
            await self._release(transaction)
            raise
        return transaction

    async def end(self, transaction: Transaction, commit: bool) -> None:
        """Leave the innermost block."""
        try:
            await transaction.run(lambda: transaction.leave(commit))
        finally:
            if not transaction.blocks:
                await self._release(transaction)

    async def undo_idle(self) -> None:
        before = time.monotonic() - self._limits.idle_transaction_seconds
        for transaction in list(self._open.values()):
            if not transaction.calls and transaction.last_used < before:
                await self._release(transaction)

    async def stop(self) -> None:
        """Undo them all, after the calls that they have been given, and refuse new ones."""
        self._is_stopping = True
        await asyncio.gather(*map(self._release, list(self._open.values())))

    async def _release(self, transaction: Transaction) -> None:
        if self._open.pop(transaction.id, None):
            async with transaction.held:
                undone = transaction.thread.submit(transaction.undo)
                transaction.thread.shutdown(wait=False)
                await asyncio.shield(asyncio.wrap_future(undone))


def _ended_error() -> ConcurrencyError:
    return ConcurrencyError("the transaction has ended, or was undone because it was idle or the server stopped")
