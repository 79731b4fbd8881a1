"""What runs in a worker's process: it keeps the shards, and answers calls off its event loop."""

import asyncio
import math
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from sluicedb.cluster.shard import Shard
from sluicedb.host import threads

VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_seats: dict[str, int] = {}  # by worker address


@dataclass(frozen=True)
class Request:
    """One object, because Dask would take a tuple apart and serialise each item by rules of its own."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reply:
    """Errors come back as values, so that the client can tell a missing file's OSError from a broken connection's."""

    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Standing:
    """What the client needs to know before it gives a worker a shard."""

    running: bool
    peers: tuple[str | None, ...]  # the same for workers that see the same GPUs
    seat: int | None  # its number among those, once it has been given one
    room: float  # bytes that it can take before Dask would kill it


class Keeper:
    """A shard's Dask actor. Dask never copies, moves or spills one, and drops it when its client lets go or dies."""

    def __init__(self) -> None:
        self._shard = Shard()

    async def call(self, request: Request) -> Reply:
        from distributed import get_worker

        return await serve(Request(request.function, (self._shard, *request.arguments)), get_worker())


def standing(seats: dict[str, int], dask_worker: Any) -> Reply:
    """Take a seat, if one is offered and it has none yet, and report."""
    import dask

    if dask_worker.address in seats:
        _seats.setdefault(dask_worker.address, seats[dask_worker.address])
    peers = dask_worker.ip, *map(os.environ.get, VISIBLE_GPUS)
    limit, share = dask_worker.memory_manager.memory_limit, dask.config.get("distributed.worker.memory.terminate")
    room = limit * share - psutil.Process().memory_info().rss if limit and share and dask_worker.nanny else math.inf
    return Reply(Standing(dask_worker.status.name == "running", peers, _seats.get(dask_worker.address), room))


async def serve(request: Request, dask_worker: Any) -> Reply:
    def work() -> Reply:
        try:
            with threads.limit(dask_worker.state.nthreads):
                return Reply(request.function(*request.arguments))
        except Exception as error:
            error.add_note(f"On the worker {dask_worker.address}:\n{''.join(traceback.format_tb(error.__traceback__))}")
            return Reply(error=error.with_traceback(None))

    return await asyncio.to_thread(work)
