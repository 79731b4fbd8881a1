"""Keep every shard on some worker, and get an answer from each or raise."""

import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sluicedb.cluster import sources, worker
from sluicedb.cluster.calls import POLL_SECONDS, Caller
from sluicedb.cluster.shard import Settings, Shard
from sluicedb.cluster.sources import Span
from sluicedb.core import checks
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.sizes import slices
from sluicedb.dense.accessors import Memory

ATTEMPTS = 4
WORKER_WAIT_SECONDS = 30.0


class ShardLost(RuntimeError):
    """A worker died, and its shard could not be loaded again."""


class ShardInfo(NamedTuple):
    """Which rows a shard holds, and where."""

    rows: range
    worker: str
    device: str
    memory: Memory


class Home(NamedTuple):
    address: str
    lease: Any  # the future of its actor. The worker frees the shard when this is released


def seated(caller: Caller) -> dict[str, worker.Standing]:
    """The workers that can take a shard, each with its number among those that see the same GPUs."""
    deadline, offers = time.monotonic() + WORKER_WAIT_SECONDS, dict[str, int]()
    while True:
        found = caller.all({address: caller.quick(address, worker.standing, offers) for address in caller.workers()})
        taken = {(each.peers, each.seat) for each in found.values()}
        offers = {}
        for address, each in found.items():
            if each.seat is None:
                offers[address] = next(seat for seat in itertools.count() if (each.peers, seat) not in taken)
                taken.add((each.peers, offers[address]))
        if offers:
            continue
        if running := {address: each for address, each in found.items() if each.running}:
            return running
        if time.monotonic() > deadline:
            why = "all are paused for lack of memory, or closing" if found else "the cluster has none"
            raise ShardLost(f"no worker could take a shard within {WORKER_WAIT_SECONDS:.0f} s: {why}")
        time.sleep(POLL_SECONDS)


def anywhere(caller: Caller, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a function on any one worker. It must be safe to run twice."""
    for _ in range(ATTEMPTS):
        if done := caller.all({0: caller.run(next(iter(seated(caller))), function, *arguments)}):
            return done[0]
    raise ShardLost(f"{ATTEMPTS} workers in a row died during {function.__name__}")


class Shards:
    """Consecutive runs of rows, of equal length to within one. The longer ones come first."""

    def __init__(self, caller: Caller, settings: Settings, spans: Sequence[Span], count: int | None) -> None:
        self.caller, self.settings, self.spans = caller, settings, spans
        total = sum(map(len, spans))
        count = min(count or len(seated(caller)), total)
        size, longer = divmod(total, count)
        if size + bool(longer) > checks.MAX_ROWS:
            raise InputError(f"a shard holds at most {checks.MAX_ROWS:,} rows; {total:,} need more than {count} shards")
        self.rows = [range(*ends) for ends in itertools.pairwise(i * size + min(i, longer) for i in range(count + 1))]
        self._homes: dict[int, Home] = {}  # replaced and never changed, so that searches need no lock
        self._checksums: dict[int, int] = {}
        self._info: dict[int, ShardInfo] = {}
        self._lock, self._closed = threading.Lock(), False
        self._settle(range(count))

    def ask(self, method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a method of some shards. The answers are in the order of `arguments`, and none is missing."""
        answers: dict[int, Any] = {}
        for _ in range(ATTEMPTS):
            homes = self._housed([shard for shard in arguments if shard not in answers])
            answers |= self.caller.all(
                {at: self.caller.method(*home, method, *arguments[at]) for at, home in homes.items()}
            )
            if len(answers) == len(arguments):
                return {shard: answers[shard] for shard in arguments}
            with self._lock:
                self._homes = {at: h for at, h in self._homes.items() if at in answers or h is not homes.get(at)}
        raise self._keeps_dying(next(shard for shard in arguments if shard not in answers))

    def info(self) -> list[ShardInfo]:
        return [self._info[shard] for shard in self._housed(range(len(self.rows)))]

    def rebalance(self) -> None:
        """Move shards until no worker has two more than another. Each goes on answering while it moves."""
        self._housed(range(len(self.rows)))
        with self._lock:
            seats = seated(self.caller)
            loads, moves = self._loads(), {}
            for shard, home in reversed(self._homes.items()):
                least = min(seats, key=loads.__getitem__)
                if loads[home.address] > loads[least] + 1:
                    moves[shard] = least
                    loads.update({home.address: -1, least: 1})
            self._load(moves, seats)

    def read_from(self, spans: Sequence[Span]) -> None:
        """From now on, reload from other copies of the same rows."""
        with self._lock:
            self.spans, self._checksums = spans, {}

    def close(self) -> None:
        with self._lock:
            homes, self._homes, self._closed, self.spans = self._homes, {}, True, []
        for home in homes.values():
            home.lease.release()

    def _housed(self, shards: Iterable[int]) -> dict[int, Home]:
        homes = self._homes
        if all(shard in homes and homes[shard].lease.status == "finished" for shard in shards) and not self._closed:
            return {shard: homes[shard] for shard in shards}
        try:
            return self._settle(shards)
        except (OSError, ValueError, MemoryError) as error:
            if self._closed:
                raise
            raise ShardLost(f"a worker was lost, and its shard could not be loaded again: {error}") from error

    def _settle(self, shards: Iterable[int]) -> dict[int, Home]:
        """Load those that have no home, each on the worker with the fewest."""
        with self._lock:
            if self._closed:
                raise InputError("the sharded index is closed")
            for attempt in itertools.count():
                self._homes = {shard: home for shard, home in self._homes.items() if home.lease.status == "finished"}
                if not (homeless := [shard for shard in shards if shard not in self._homes]):
                    break
                if attempt == ATTEMPTS:
                    raise self._keeps_dying(homeless[0])
                seats = seated(self.caller)
                loads, places = self._loads(), {}
                for shard in homeless:
                    places[shard] = min(seats, key=loads.__getitem__)
                    loads[places[shard]] += 1
                self._load(places, seats)
            return {shard: self._homes[shard] for shard in shards}

    def _load(self, places: Mapping[int, str], seats: Mapping[str, worker.Standing]) -> None:
        """Load shards side by side. One whose worker dies meanwhile is left as it was."""
        homes = {shard: self._lease(address) for shard, address in places.items()}
        try:
            live = self.caller.all({shard: self.caller.held(*home) for shard, home in homes.items()})

            def step(method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
                calls = {at: self.caller.method(*homes[at], method, *each) for at, each in arguments.items()}
                return self.caller.all(calls)

            sharing = Counter(places.values())
            shares = {shard: (seats[at].seat, seats[at].room / sharing[at]) for shard, at in places.items()}
            live = step(Shard.begin, {shard: (self.settings, self.rows[shard], *shares[shard]) for shard in live})
            with progress("Loading shards", len(self.rows[0])) as advance:
                for part in slices(len(self.rows[0]), sources.parcel_rows(self.spans, self.settings.spec.dim)):
                    live = step(Shard.fill, {at: (sources.parcel(self.spans, self.rows[at][part]),) for at in live})
                    advance(part.stop - part.start)
            for shard, (checksum, device, memory) in step(Shard.finish, dict.fromkeys(live, ())).items():
                if self._checksums.setdefault(shard, checksum) != checksum:
                    raise InputError(f"the source of {self._name(shard)} has changed since the index was built")
                self._info[shard] = ShardInfo(self.rows[shard], places[shard], device, memory)
                self._homes = self._homes | {shard: homes.pop(shard)}
        finally:
            for home in homes.values():
                home.lease.release()

    def _lease(self, address: str) -> Home:
        key = f"sluicedb-shard-{secrets.token_hex(16)}"
        return Home(address, self.caller.client.submit(worker.Keeper, key=key, actor=True, workers=[address]))

    def _loads(self) -> Counter[str]:
        return Counter(home.address for home in self._homes.values())

    def _name(self, shard: int) -> str:
        return f"rows {self.rows[shard].start:,} to {self.rows[shard].stop - 1:,}"

    def _keeps_dying(self, shard: int) -> ShardLost:
        return ShardLost(
            f"the worker with {self._name(shard)} was lost {ATTEMPTS} times in a row. Dask kills a worker that nears "
            "its memory_limit; see the workers' logs"
        )
