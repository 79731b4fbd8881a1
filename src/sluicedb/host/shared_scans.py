"""Let concurrent searches share a scan. Those that arrive while one scan runs make up the next.

A caller that finds no other searches by itself. Otherwise it joins a queue, from which one thread takes all who wait,
stacks the queries of those with equal keys, and searches them as one batch. That batch reads the latest version, so it
has every write that returned before any of its callers began.

Whatever cannot share, or fails in a batch, is run alone by its own caller. So each error is raised as it would be with
no other caller, and no slow search occupies the queue's thread.
"""

import itertools
import operator
import queue
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import as_array, is_tensor, to_numpy
from sluicedb.core.checks import MAX_DIM
from sluicedb.core.files.filesystem import on_fork
from sluicedb.core.types import Result

if TYPE_CHECKING:
    import asyncio

MAX_K, MAX_QUERIES = 256, 16  # a search that asks for more would hold up the others
MAX_CALLERS = 256  # in one batch
WOKEN_AT_ONCE = 2
MAX_WAKING_SECONDS = 0.02
LINGER_SECONDS = 1.0  # an idle queue's thread ends after this long
SCALARS = (type(None), bool, int, float, str)


class Search(ABC, Generic[Result]):
    """One call of `search`, which may run alone or with others."""

    __slots__ = ("batch", "k", "options", "owner", "queries", "single")

    batch: NDArray[np.float32]  # a copy of the queries as [count, dim], once `take_queries` has accepted them
    single: bool  # whether they were one vector

    def __init__(self, owner: Any, queries: Any, k: Any, options: Mapping[str, Any]) -> None:
        self.owner, self.queries, self.k, self.options = owner, queries, k, options

    @abstractmethod
    def alone(self) -> Result:
        """Search as if there were no other caller."""

    @abstractmethod
    def key(self) -> Hashable:
        """What searches must have in common to share, or None if this one cannot. It raises nothing."""

    @abstractmethod
    def together(self, searches: Sequence[Self], batch: NDArray[np.float32], spans: list[slice]) -> Sequence[object]:
        """Search the stacked queries, of which each search has one span. Returns a part for each, or None."""

    @abstractmethod
    def finish(self, part: Any) -> Result:
        """Make this search's result from its part. This runs in the caller's own thread."""

    def take_queries(self, queries: Any) -> bool:
        """Set `batch` and `single`, if there are a few queries in host memory, and surely no kernel refuses them."""
        on_host = type(queries) in (np.ndarray, list, tuple) or (is_tensor(queries) and queries.is_cpu)
        if not on_host or type(self.k) is not int or not 0 < self.k <= MAX_K:
            return False
        if isinstance(queries, list | tuple) and queries:  # a long one would hold up an event loop
            is_one = np.isscalar(first := queries[0])
            if len(queries) > (MAX_DIM if is_one else MAX_QUERIES) or operator.length_hint(first) > MAX_DIM:
                return False
        try:
            array = to_numpy(as_array(queries, "queries"))
        except (TypeError, ValueError):
            return False
        self.single = array.ndim == 1
        if not (self.single or (array.ndim == 2 and len(array) <= MAX_QUERIES)):
            return False
        if not array.size or array.shape[-1] > MAX_DIM:
            return False
        with np.errstate(all="ignore"):
            self.batch = np.array(array, np.float32, ndmin=2)
            return all(1e-30 < square < 1e30 for square in np.vecdot(self.batch, self.batch).tolist())


class _Delivery:
    """Gives waiting threads their parts, a few at a time. Each that wakes passes on one more.

    Woken all at once, nearly all would find the GIL taken, and would have to sleep and be woken a second time.
    """

    def __init__(self, parts: list[tuple["_ThreadAnswer", object]]) -> None:
        self._parts, self._left, self._done = deque(parts), itertools.count(len(parts) - 1, -1), threading.Lock()
        self._done.acquire()

    def run(self) -> None:
        """Return when all have woken. If one has gone or is slow, wake the rest without it."""
        for _ in range(WOKEN_AT_ONCE):
            self._wake_next()
        if not self._done.acquire(timeout=MAX_WAKING_SECONDS):
            while self._parts:
                self._wake_next()

    def acknowledge(self) -> None:
        self._wake_next()
        if not next(self._left):
            self._done.release()

    def _wake_next(self) -> None:
        try:
            answer, part = self._parts.popleft()
        except IndexError:
            return
        answer.put((part, self))


_ThreadAnswer = queue.SimpleQueue[tuple[object, _Delivery]]


class _Waiter(NamedTuple):
    key: Hashable
    search: Search[Any]
    answer: "_ThreadAnswer | asyncio.Future[object]"  # takes its part


class SharedScans:
    """The queue of one index or collection. It holds no reference to that while nobody waits."""

    def __init__(self) -> None:
        self._reset()
        _all.add(self)

    def run(self, search: Search[Result]) -> Result:
        """Return a search's result."""
        callers, thread = self._callers, threading.get_ident()
        if thread in callers:  # a signal handler must not wait for the call that it interrupted
            return search.alone()
        try:
            callers.add(thread)
            if len(callers) == 1 or (key := search.key()) is None:
                return search.alone()
            answer: _ThreadAnswer = queue.SimpleQueue()
            if not self._join(_Waiter(key, search, answer)):
                return search.alone()
            part, delivery = answer.get()
            delivery.acknowledge()
            return search.alone() if part is None else search.finish(part)
        finally:
            callers.discard(thread)

    async def run_async(self, search: Search[Result]) -> Result:
        """As `run`, without holding up the event loop. If it is cancelled before its scan begins, it is left out."""
        import asyncio

        if (key := search.key()) is not None:
            callers, future = self._callers, asyncio.get_running_loop().create_future()
            try:
                callers.add(future)
                if self._join(_Waiter(key, search, future)) and (part := await future) is not None:
                    return search.finish(part)
            finally:
                callers.discard(future)
        return await asyncio.to_thread(search.alone)

    def _join(self, waiter: _Waiter) -> bool:
        """Add to the queue, and see that it has a thread. Returns False if none can be started."""
        self._waiting.put(waiter)
        if not self._has_thread.locked():
            try:
                threading.Thread(target=self._serve, name="sluicedb-scan", daemon=True).start()
            except RuntimeError:  # as while Python exits
                return False
        return True

    def _serve(self) -> None:
        """Scan until the queue stays empty. Whoever joins after the last look at it starts another thread."""
        while not self._waiting.empty() and self._has_thread.acquire(blocking=False):
            try:
                with suppress(queue.Empty):
                    while True:
                        self._scan_for_all([self._waiting.get(timeout=LINGER_SECONDS)])
            finally:
                self._has_thread.release()

    def _scan_for_all(self, waiters: list[_Waiter]) -> None:
        """Scan, and let the threads take their parts before the next batch is made up.

        Otherwise those that search again at once would just miss it, and callers would stay split in two batches of
        half the size.
        """
        try:
            waiters.extend(self._waiting.get() for _ in range(min(self._waiting.qsize(), MAX_CALLERS - 1)))
            groups = defaultdict(list)
            for waiter in waiters:
                if isinstance(waiter.answer, queue.SimpleQueue) or not waiter.answer.cancelled():
                    groups[waiter.key, waiter.search.batch.shape[1]].append(waiter)
            for group in groups.values():
                _wake(group, _scan([waiter.search for waiter in group]))
        except MemoryError:  # those that have no part yet search alone
            _wake(waiters, [None] * len(waiters))

    def _reset(self) -> None:
        self._callers: set[object] = set()  # the threads, and the tasks' futures, that are inside a search
        self._waiting: queue.SimpleQueue[_Waiter] = queue.SimpleQueue()
        self._has_thread = threading.Lock()


def _scan(searches: list[Search[Any]]) -> Sequence[object]:
    ends = itertools.accumulate((len(search.batch) for search in searches), initial=0)
    spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
    try:
        return searches[0].together(searches, np.concatenate([search.batch for search in searches]), spans)
    except BaseException:  # each caller will meet it again, if it is its own
        return [None] * len(searches)


def _wake(waiters: list[_Waiter], parts: Sequence[object]) -> None:
    """Hand out the parts. An event loop is woken once for all of its tasks."""
    by_loop, for_threads = defaultdict(list), []
    for (_, _, answer), part in zip(waiters, parts, strict=True):
        if isinstance(answer, queue.SimpleQueue):
            for_threads.append((answer, part))
        else:
            by_loop[answer.get_loop()].append((answer, part))
    for loop, answers in by_loop.items():
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_set_results, answers)
    if for_threads:
        _Delivery(for_threads).run()


def _set_results(answers: list[tuple["asyncio.Future[object]", object]]) -> None:
    for future, part in answers:
        if not future.done():
            future.set_result(part)


def with_defaults(search: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Every keyword of a method `search`, from those that its `asearch` was given."""
    for name in options.keys() - search.__kwdefaults__.keys():
        raise TypeError(f"asearch() got an unexpected keyword argument {name!r}")
    return {**search.__kwdefaults__, **options}


_all: weakref.WeakSet[SharedScans] = weakref.WeakSet()


def _after_fork() -> None:
    """Give a child empty queues, because neither their threads nor their callers exist there."""
    for scans in _all:
        scans._reset()


on_fork(after_in_child=_after_fork)
