"""The collections of a served folder. Each is opened on first use, and closed when idle or to make room."""

import asyncio
import os
import re
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sluicedb
from sluicedb.core.errors import FormatError, InputError, PathNotFoundError, ReadOnlyError
from sluicedb.server.limits import Limits
from sluicedb.store.collection import Collection
from sluicedb.store.storage.folder import CATALOGUE

NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,126}[A-Za-z0-9_-])?"
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


@dataclass
class Tenant:
    """One collection's place in the server. Only the event loop's thread changes it."""

    db: Collection | None = None
    users: int = 0
    last_used: float = 0
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)  # so that writers wait without taking a thread each


class Tenants:
    """The collections that are open, the least recently used first. One that is in use is never closed."""

    def __init__(self, folder: Path, limits: Limits, device: str, vectors_on: str, read_only: bool) -> None:
        self.folder, self.device, self.read_only, self._limits = folder, device, read_only, limits
        self._options: dict[str, Any] = {"device": device, "vectors_on": vectors_on, "timeout": limits.wait_seconds}
        self._tenants: OrderedDict[str, Tenant] = OrderedDict()

    def __len__(self) -> int:
        return len(self._tenants)

    def open(self, name: str, settings: Mapping[str, Any] | None = None) -> Collection:
        """Open a new handle. Without `settings`, or if they or the server say read-only, the collection must exist."""
        if not re.fullmatch(NAME, name) or WINDOWS_DEVICE.fullmatch(name):
            raise InputError(
                f"{name!a:.60} cannot name a collection: use up to 128 ASCII letters, digits, '_', '-' and '.', "
                "starting with a letter or a digit"
            )
        if Path(os.path.realpath(path := self.folder / name)).parent != self.folder:
            raise InputError(f"{name!r} is a link that leaves the served folder")
        read_only = self.read_only or bool(settings and settings.get("read_only"))
        if (settings is None or read_only) and not (path / CATALOGUE).exists():
            raise PathNotFoundError(f"there is no collection {name!r}")
        return sluicedb.open(path, **{**(settings or {}), **self._options, "read_only": read_only})

    def latest_names(self) -> list[str]:
        """The names of the folder's collections, the most recently written first."""
        written = {path.parent.name: path.parent.stat().st_mtime for path in self.folder.glob(f"*/{CATALOGUE}")}
        return sorted(written, key=written.__getitem__, reverse=True)

    def check_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError("the server was started with --read-only")

    def without_paths(self, message: str) -> str:
        """An error's message, with each path from the served folder on."""
        folder = os.path.join(self.folder, "")  # noqa: PTH118 - with a final separator
        return message.replace(repr(folder)[1:-1], "").replace(folder, "") if self.folder.name else message

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[tuple[Collection, asyncio.Lock]]:
        """Keep a collection open during the body. Gives it, and the lock that its writers take."""
        tenant = self._tenants.get(name) or self._tenants.setdefault(name, Tenant())
        self._tenants.move_to_end(name)
        tenant.users += 1
        try:
            if tenant.db is None:
                async with tenant.opening:
                    if tenant.db is None:
                        tenant.db = await asyncio.to_thread(self.open, name)
                        await self.close_idle()
            yield tenant.db, tenant.writing
        except FormatError:  # its folder may have been replaced, so the next request opens it afresh
            self._forget(name, tenant)
            raise
        finally:
            tenant.users, tenant.last_used = tenant.users - 1, time.monotonic()
            if not tenant.users and (tenant.db is None or self._tenants.get(name) is not tenant):
                self._forget(name, tenant)
                if tenant.db is not None:
                    await asyncio.to_thread(tenant.db.close)

    async def close_idle(self, everything: bool = False) -> None:
        """Close the collections that have been idle too long, and any more that it takes to meet the limit."""
        before, closing = time.monotonic() - self._limits.idle_collection_seconds, []
        for name, tenant in list(self._tenants.items()):
            is_due = tenant.last_used < before or len(self) > self._limits.open_collections
            if tenant.db is not None and (everything or (is_due and not tenant.users)):
                closing.append(tenant.db)
                self._forget(name, tenant)
        for db in closing:
            await asyncio.to_thread(db.close)

    def _forget(self, name: str, tenant: Tenant) -> None:
        if self._tenants.get(name) is tenant:
            del self._tenants[name]
