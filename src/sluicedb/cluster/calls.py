"""Call functions on chosen workers at once, through the caller's Dask client, and notice those that die.

These calls are not tasks. A task tied to a dead worker would wait for ever, and one not tied to it could be stolen.
"""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from sluicedb.cluster import worker
from sluicedb.core import extras
from sluicedb.core.errors import InputTypeError

Key = TypeVar("Key")

POLL_SECONDS = 0.25


class Call(NamedTuple):
    address: str
    start: Callable[[], Awaitable[Any]]  # gives a Reply, or None if the worker is lost


class Caller:
    def __init__(self, client: Any) -> None:
        with extras.importing("cluster"):
            from distributed import Client

        if not isinstance(client, Client):
            raise InputTypeError(f"client must be a distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise InputTypeError("client is asynchronous; a sharded index needs an ordinary, blocking Client")
        self.client = client

    def workers(self) -> list[str]:
        self._require_client()
        return sorted(self.client.nthreads())

    def run(self, address: str, function: Callable[..., Any], *arguments: Any) -> Call:
        """A function that may take long."""
        return self.quick(address, worker.serve, worker.Request(function, arguments))

    def quick(self, address: str, function: Callable[..., Any], *arguments: Any) -> Call:
        """A function that runs on the worker's event loop, and gives a Reply."""

        async def start() -> Any:
            reply = (await self.client.run(function, *arguments, workers=[address], on_error="return"))[address]
            if isinstance(reply, Exception) and not isinstance(reply, OSError):
                raise reply
            return None if isinstance(reply, OSError) else reply

        return Call(address, start)

    def method(self, address: str, actor: Any, function: Callable[..., Any], *arguments: Any) -> Call:
        """A method of the shard that an actor keeps. Unlike `Client.run`, this sends arrays without copying them.

        It is the message that `distributed.Actor` sends, which would go through the default client and not this one.
        """
        from distributed.protocol import to_serialize

        message = {"actor": actor.key, "function": "call", "args": [to_serialize(worker.Request(function, arguments))]}

        async def start() -> Any:
            try:
                if self.client.direct_to_workers:
                    answer = await self.client.rpc(address).actor_execute(**message)
                else:
                    answer = await self.client.scheduler.proxy(worker=address, msg={"op": "actor_execute", **message})
            except Exception as error:  # the scheduler passes a worker's KeyError on as text
                if isinstance(error, OSError) or actor.key in str(error):
                    return None  # the worker has gone, or no longer has the actor
                raise
            return answer.get("result")  # there is none if the worker is shutting down

        return Call(address, start)

    def held(self, address: str, future: Any) -> Call:
        """Waits for a task that is tied to one worker."""

        async def start() -> Any:
            while future.status == "pending":
                await asyncio.sleep(0.005)
            return worker.Reply() if future.status == "finished" else None

        return Call(address, start)

    def all(self, calls: Mapping[Key, Call]) -> dict[Key, Any]:
        """The results, less those of workers that were lost. If calls fail, the first of them raises."""
        replies = self._wait(calls)
        for reply in replies.values():
            if reply.error is not None:
                raise reply.error
        return {key: reply.value for key, reply in replies.items()}

    def _require_client(self) -> None:
        if self.client.status != "running":
            raise RuntimeError(f"the index's Dask client is {self.client.status}")

    def _wait(self, calls: Mapping[Key, Call]) -> dict[Key, worker.Reply]:
        self._require_client()
        future = asyncio.run_coroutine_threadsafe(self._gather(calls), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._require_client()  # closing it stops its loop, which would then never answer
        except KeyboardInterrupt:
            future.cancel()
            raise
        return future.result()

    async def _gather(self, calls: Mapping[Key, Call]) -> dict[Key, worker.Reply]:
        tasks = {key: asyncio.ensure_future(call.start()) for key, call in calls.items()}
        waiting = set(tasks.values())
        try:
            while waiting:
                _, waiting = await asyncio.wait(waiting, timeout=POLL_SECONDS)
                if waiting:
                    alive = await self.client.nthreads()
                    waiting -= {tasks[key] for key, call in calls.items() if call.address not in alive}
            replies = {key: task.result() for key, task in tasks.items() if task.done()}
            return {key: reply for key, reply in replies.items() if reply is not None}
        finally:
            for task in tasks.values():
                task.cancel()
