"""Call functions on several workers at once, through the user's Dask client, and notice workers that die.

These calls are not Dask tasks. A task tied to a dead worker would wait for ever, and an untied one could be stolen.
"""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from sluicedb.cluster import dask_internals, worker
from sluicedb.cluster.worker import RemoteResult
from sluicedb.core import extras
from sluicedb.core.errors import DeviceError, InputTypeError

Key = TypeVar("Key")

POLL_SECONDS = 0.25


class PendingCall(NamedTuple):
    """A call that is not sent until it is passed to `WorkerCaller.gather`."""

    address: str
    send: Callable[[], Awaitable[RemoteResult | None]]  # gives None if the worker is lost


class WorkerCaller:
    """Prepares calls to workers, and runs a set of them side by side on the client's event loop."""

    def __init__(self, client: Any) -> None:
        with extras.importing("cluster"):
            from distributed import Client

        if not isinstance(client, Client):
            raise InputTypeError(f"client must be a distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise InputTypeError("client is asynchronous; a sharded index needs an ordinary, blocking Client")
        self.client, self._uses_actor_messages = client, dask_internals.is_supported()

    def addresses(self) -> list[str]:
        """The addresses of the workers that the scheduler knows now."""
        self._require_client()
        return sorted(self.client.nthreads())

    def on_event_loop(self, address: str, function: Callable[..., Any], *arguments: Any) -> PendingCall:
        """Prepare a call of a function that returns a RemoteResult and does not block the worker's event loop."""

        async def send() -> Any:
            result = (await self.client.run(function, *arguments, workers=[address], on_error="return"))[address]
            if isinstance(result, Exception) and not isinstance(result, OSError):
                raise result
            return None if isinstance(result, OSError) else result

        return PendingCall(address, send)

    def on_shard(self, address: str, actor: Any, method: Callable[..., Any], *arguments: Any) -> PendingCall:
        """Prepare a call of a method of `Shard`. `actor` is the future of the ShardActor that holds the shard."""
        call = methodcaller(method.__name__, *arguments)  # as a tuple, Dask would serialise each item by its own rules
        if not self._uses_actor_messages:
            return self.on_event_loop(address, worker.call_shard, actor.key, call)
        return PendingCall(address, partial(dask_internals.call_actor, self.client, address, actor.key, "call", call))

    def task_done(self, address: str, future: Any) -> PendingCall:
        """Prepare a wait for a task that is tied to one worker."""

        async def send() -> RemoteResult | None:
            while future.status == "pending":
                await asyncio.sleep(0.005)
            return RemoteResult() if future.status == "finished" else None

        return PendingCall(address, send)

    def gather(self, calls: Mapping[Key, PendingCall]) -> dict[Key, Any]:
        """Send the calls, and return their values. A lost worker's call is left out, and the first error is raised."""
        self._require_client()
        future = asyncio.run_coroutine_threadsafe(self._send_all(calls), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._require_client()  # closing the client stops its loop, which would then never answer
        except KeyboardInterrupt:
            future.cancel()
            raise
        for result in future.result().values():
            if result.error is not None:
                raise result.error
        return {key: result.value for key, result in future.result().items()}

    def _require_client(self) -> None:
        if self.client.status != "running":
            raise DeviceError(f"the index's Dask client is {self.client.status}")

    async def _send_all(self, calls: Mapping[Key, PendingCall]) -> dict[Key, RemoteResult]:
        """Wait for every call, but give up on one whose worker the scheduler no longer lists."""
        tasks = {key: asyncio.ensure_future(call.send()) for key, call in calls.items()}
        waiting = set(tasks.values())
        try:
            while waiting:
                _, waiting = await asyncio.wait(waiting, timeout=POLL_SECONDS)
                if waiting:
                    alive = await self.client.nthreads()
                    waiting -= {tasks[key] for key, call in calls.items() if call.address not in alive}
            return {key: result for key, task in tasks.items() if task.done() and (result := task.result())}
        finally:
            for task in tasks.values():
                task.cancel()
