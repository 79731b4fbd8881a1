"""What runs in a worker's process: the actors that hold shards, and the functions that the client calls."""

import asyncio
import math
import os
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from sluicedb.cluster.shard import Shard
from sluicedb.host import threads

VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_local_ranks: dict[str, int] = {}  # by worker address, as one process may hold several workers
_actors = weakref.WeakValueDictionary[str, "ShardActor"]()  # by task key


@dataclass(frozen=True)
class RemoteResult:
    """A call's value or its error.

    Errors come back as values, so that the client can tell a missing file's OSError from a broken connection's.
    """

    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class WorkerStatus:
    """What the client needs to know before it gives a worker a shard."""

    running: bool
    gpu_group: tuple[str | None, ...]  # equal for workers on one host that see the same GPUs
    local_rank: int | None  # the worker's number within that group, once the client has assigned one
    free_bytes: float  # what the worker can still take before Dask would kill it


class ShardActor:
    """Holds one shard. Dask never copies, moves or spills an actor, and drops it when its client lets go or dies."""

    def __init__(self) -> None:
        from distributed import get_worker

        self._shard, self._worker = Shard(), get_worker()
        _actors[self._worker.get_current_task()] = self

    async def call(self, call: Callable[[Shard], Any]) -> RemoteResult:
        """Run a method of the shard."""
        return await run_in_thread(partial(call, self._shard), self._worker)


async def call_shard(key: str, call: Callable[[Shard], Any]) -> RemoteResult | None:
    """Reach an actor through `Client.run`. Returns None if this process no longer has the actor."""
    return await actor.call(call) if (actor := _actors.get(key)) else None


def report_status(offered_ranks: dict[str, int], dask_worker: Any) -> RemoteResult:
    """Return this worker's status. If it has no local rank yet, it first takes any that is offered to its address."""
    import dask

    if (address := dask_worker.address) in offered_ranks:
        _local_ranks.setdefault(address, offered_ranks[address])
    gpu_group = dask_worker.ip, *map(os.environ.get, VISIBLE_GPUS)
    limit, share = dask_worker.memory_manager.memory_limit, dask.config.get("distributed.worker.memory.terminate")
    free = limit * share - psutil.Process().memory_info().rss if limit and share and dask_worker.nanny else math.inf
    return RemoteResult(WorkerStatus(dask_worker.status.name == "running", gpu_group, _local_ranks.get(address), free))


async def run_in_thread(call: Callable[[], Any], dask_worker: Any) -> RemoteResult:
    """Run a call off the worker's event loop, with CPU kernels limited to the worker's number of threads."""

    def run() -> RemoteResult:
        try:
            with threads.limit(dask_worker.state.nthreads):
                return RemoteResult(call())
        except Exception as error:
            error.add_note(f"On the worker {dask_worker.address}:\n{''.join(traceback.format_tb(error.__traceback__))}")
            return RemoteResult(error=error.with_traceback(None))

    return await asyncio.to_thread(run)
