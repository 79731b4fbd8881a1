"""Keep every shard on some worker, and get an answer from each or raise.

A shard lives in a Dask actor. When a worker dies, the next call that needs its shard reads the rows again from their
source, on the worker with the fewest shards, and compares their checksum with that of the first load.
"""

import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from sluicedb.cluster import sources, storage, worker
from sluicedb.cluster.calls import POLL_SECONDS, WorkerCaller
from sluicedb.cluster.shard import Shard, ShardSettings
from sluicedb.cluster.sources import RowSpan
from sluicedb.core import checks
from sluicedb.core.errors import ClosedError, DeviceError, InputError
from sluicedb.core.progress import progress
from sluicedb.core.sizes import slices
from sluicedb.dense.accessors import Memory

ATTEMPTS = 4
WORKER_WAIT_SECONDS = 30.0


class ShardLost(DeviceError):
    """A worker died, and its shard could not be loaded again. It is a `SluiceError` and a `RuntimeError`.

    The index stays open, and the next call tries to load the shard again.
    """


class ShardInfo(NamedTuple):
    """Which rows a shard holds, and where.

    Attributes
    ----------
    rows : range
        The shard's row numbers in the whole index.
    worker : str
        The address of its Dask worker.
    device : str
        Its device on that worker, such as "cpu" or "cuda:1".
    memory : Memory
        The bytes that it held once it was loaded, as `Index.memory` gives them.
    """

    rows: range
    worker: str
    device: str
    memory: Memory


class ShardLocation(NamedTuple):
    """Where calls for a shard are sent."""

    address: str
    actor: Any  # the Dask future of its ShardActor. Releasing the future frees the shard


def running_workers(caller: WorkerCaller) -> dict[str, worker.WorkerStatus]:
    """Wait until some worker can take a shard, and return all that can, by address.

    A worker without a local rank is offered the lowest that is free in its GPU group, and then all are asked again.
    """
    deadline, offers = time.monotonic() + WORKER_WAIT_SECONDS, dict[str, int]()
    while True:
        calls = {address: caller.on_event_loop(address, worker.report_status, offers) for address in caller.addresses()}
        statuses, offers = caller.gather(calls), {}
        taken = {(status.gpu_group, status.local_rank) for status in statuses.values()}
        for address, status in statuses.items():
            if status.local_rank is None:
                offers[address] = next(rank for rank in itertools.count() if (status.gpu_group, rank) not in taken)
                taken.add((status.gpu_group, offers[address]))
        if offers:
            continue
        if running := {address: status for address, status in statuses.items() if status.running}:
            return running
        if time.monotonic() > deadline:
            why = "all are paused for lack of memory, or closing" if statuses else "the cluster has none"
            raise ShardLost(f"no worker could take a shard within {WORKER_WAIT_SECONDS:.0f} s: {why}")
        time.sleep(POLL_SECONDS)


def on_any_worker(caller: WorkerCaller, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a function on one worker, and on another if that one dies. The function must be safe to run twice."""
    for _ in range(ATTEMPTS):
        address, call = next(iter(running_workers(caller))), partial(function, *arguments)
        if results := caller.gather({address: caller.on_event_loop(address, worker.run_in_thread, call)}):
            return results[address]
    raise ShardLost(f"{ATTEMPTS} workers in a row died during {function.__name__}")


class ShardSet:
    """The shards of one index, numbered from 0.

    `rows` holds each shard's range of rows. The ranges are consecutive and equally long to within one, the longer ones
    first. `spans` says where the rows are read from.
    """

    def __init__(
        self, caller: WorkerCaller, settings: ShardSettings, spans: Sequence[RowSpan], count: int | None
    ) -> None:
        self.caller, self.settings, self.spans = caller, settings, spans
        total = sum(map(len, spans))
        count = min(count or len(running_workers(caller)), total)
        size, longer = divmod(total, count)
        if size + bool(longer) > checks.MAX_ROWS:
            raise InputError(f"a shard holds at most {checks.MAX_ROWS:,} rows; {total:,} need more than {count} shards")
        self.rows = [range(*ends) for ends in itertools.pairwise(i * size + min(i, longer) for i in range(count + 1))]
        self._locations: dict[int, ShardLocation] = {}  # replaced and never changed, so that searches need no lock
        self._checksums: dict[int, int] = {}
        self._info: dict[int, ShardInfo] = {}
        self._lock, self._closed = threading.Lock(), False
        self._load_missing(range(count))

    def call(self, method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a method of `Shard` on the shards that have arguments. Every one answers, in that order."""
        answers: dict[int, Any] = {}
        for _ in range(ATTEMPTS):
            tried = self._locate([shard for shard in arguments if shard not in answers])
            answers |= self._call_once(tried, method, {shard: arguments[shard] for shard in tried})
            if not (lost := [shard for shard in tried if shard not in answers]):
                return {shard: answers[shard] for shard in arguments}
            with self._lock:  # another thread may have reloaded a lost shard already, and then its location stays
                stale = [shard for shard in lost if self._locations.get(shard) is tried[shard]]
                self._locations = {shard: where for shard, where in self._locations.items() if shard not in stale}
        raise self._lost_too_often(lost[0])

    def info(self) -> list[ShardInfo]:
        """Describe each shard, after loading any that is known to be lost."""
        return [self._info[shard] for shard in self._locate(range(len(self.rows)))]

    def rebalance(self) -> None:
        """Move shards until no worker has two more than another. A shard goes on answering while it moves."""
        self._locate(range(len(self.rows)))
        with self._lock:
            workers, counts, moves = running_workers(self.caller), self._shards_per_worker(), {}
            for shard, location in reversed(self._locations.items()):
                emptiest = min(workers, key=counts.__getitem__)
                if counts[location.address] > counts[emptiest] + 1:
                    moves[shard] = emptiest
                    counts.update({location.address: -1, emptiest: 1})
            self._load(moves, workers)

    def partition(self, wanted: storage.PartitionSettings) -> None:
        """Cluster every shard, and from now on each that is loaded again."""
        self._locate(range(len(self.rows)))
        with self._lock:  # a shard that is lost meanwhile waits for the lock, and is then loaded with the new settings
            workers, counts = running_workers(self.caller), self._shards_per_worker()
            free = {at: status.free_bytes / max(1, counts[at]) for at, status in workers.items()}
            arguments = {shard: (wanted, free.get(where.address, 0)) for shard, where in self._locations.items()}
            done = self._call_once(self._locations, Shard.partition, arguments)
            self.settings = replace(self.settings, partition=wanted)
            self._info |= {shard: self._info[shard]._replace(memory=memory) for shard, memory in done.items()}
            self._locations = {shard: where for shard, where in self._locations.items() if shard in done}
        self._locate(range(len(self.rows)))

    def replace_source(self, spans: Sequence[RowSpan]) -> None:
        """From now on, reload lost shards from other copies of the same rows."""
        with self._lock:
            self.spans, self._checksums = spans, {}

    def close(self) -> None:
        """Free every shard, and refuse later calls."""
        with self._lock:
            locations, self._locations, self._closed, self.spans = self._locations, {}, True, []
        for location in locations.values():
            location.actor.release()

    def _call_once(
        self, where: Mapping[int, ShardLocation], method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, Any]:
        """Like `call`, but a shard whose worker is lost is left out of the answers."""
        calls = {shard: self.caller.on_shard(*where[shard], method, *given) for shard, given in arguments.items()}
        return self.caller.gather(calls)

    def _locate(self, shards: Sequence[int]) -> dict[int, ShardLocation]:
        """Find some shards, reloading any that were lost. This takes no lock while all of them are in place."""
        known = self._locations
        if all(shard in known and known[shard].actor.status == "finished" for shard in shards) and not self._closed:
            return {shard: known[shard] for shard in shards}
        try:
            return self._load_missing(shards)
        except (OSError, ValueError, MemoryError) as error:
            if self._closed:
                raise
            raise ShardLost(f"a worker was lost, and its shard could not be loaded again: {error}") from error

    def _load_missing(self, shards: Sequence[int]) -> dict[int, ShardLocation]:
        """Load each of these shards that is on no worker onto the worker with the fewest, and locate them all."""
        with self._lock:
            if self._closed:
                raise ClosedError("the sharded index is closed")
            for attempt in itertools.count():
                known = self._locations.items()
                self._locations = {shard: where for shard, where in known if where.actor.status == "finished"}
                if not (missing := [shard for shard in shards if shard not in self._locations]):
                    break
                if attempt == ATTEMPTS:
                    raise self._lost_too_often(missing[0])
                workers, counts, addresses = running_workers(self.caller), self._shards_per_worker(), {}
                for shard in missing:
                    addresses[shard] = min(workers, key=counts.__getitem__)
                    counts[addresses[shard]] += 1
                self._load(addresses, workers)
            return {shard: self._locations[shard] for shard in shards}

    def _load(self, addresses: Mapping[int, str], workers: Mapping[str, worker.WorkerStatus]) -> None:
        """Load shards side by side, each on the given worker. A shard whose worker dies meanwhile is left as it was."""
        new = {shard: self._start_actor(address) for shard, address in addresses.items()}
        try:
            live = self.caller.gather({shard: self.caller.task_done(*location) for shard, location in new.items()})
            sharing = Counter(addresses.values())  # shards that load onto one worker share its free memory equally
            shares = {at: (workers[at].local_rank, workers[at].free_bytes / count) for at, count in sharing.items()}
            settings = {shard: (self.settings, self.rows[shard], *shares[addresses[shard]]) for shard in live}
            live = self._call_once(new, Shard.begin, settings)
            with progress("Loading shards", len(self.rows[0])) as advance:
                for part in slices(len(self.rows[0]), sources.rows_per_message(self.spans, self.settings.spec.dim)):
                    spans = {shard: (sources.spans_to_send(self.spans, self.rows[shard][part]),) for shard in live}
                    live = self._call_once(new, Shard.fill, spans)
                    advance(part.stop - part.start)
            saved = {shard: (storage.file_with_rows(self.spans, self.rows[shard]),) for shard in live}
            for shard, (checksum, *held) in self._call_once(new, Shard.finish, saved).items():
                if self._checksums.setdefault(shard, checksum) != checksum:
                    raise InputError(f"the source of {self._describe(shard)} has changed since the index was built")
                self._info[shard] = ShardInfo(self.rows[shard], addresses[shard], *held)
                self._locations = self._locations | {shard: new.pop(shard)}
        finally:
            for location in new.values():
                location.actor.release()

    def _start_actor(self, address: str) -> ShardLocation:
        submit, key = self.caller.client.submit, f"sluicedb-shard-{secrets.token_hex(16)}"
        return ShardLocation(address, submit(worker.ShardActor, key=key, actor=True, workers=[address]))

    def _shards_per_worker(self) -> Counter[str]:
        return Counter(location.address for location in self._locations.values())

    def _describe(self, shard: int) -> str:
        return f"rows {self.rows[shard].start:,} to {self.rows[shard].stop - 1:,}"

    def _lost_too_often(self, shard: int) -> ShardLost:
        return ShardLost(
            f"the worker with {self._describe(shard)} was lost {ATTEMPTS} times in a row. Dask kills a worker that "
            "nears its memory_limit; see the workers' logs"
        )
