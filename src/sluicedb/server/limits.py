"""What a server refuses to take on, so that a request's time and memory are bounded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sluicedb.core.errors import InputError, OutOfMemoryError, ServerBusyError
from sluicedb.core.results import Duplicates, Graph, Pairs
from sluicedb.remote.arguments import VECTORS
from sluicedb.remote.methods import Method
from sluicedb.remote.values import too_many_values
from sluicedb.store.query.results import Found, Records

MEBIBYTE = 2**20
VALUE_BYTES = 32  # what a value counts as, if it takes less in the message
SMALL_REQUEST = 2**16  # one that counts as no more than this is limited by the queue alone
BODIES_AT_ONCE = 4  # the bodies of all the requests under way may take this many times the limit of one


class TooLargeError(InputError):
    """A request's body is beyond the limit."""


@dataclass(frozen=True)
class Limits:
    """A server's limits. The manual's page on serving describes them."""

    body_bytes: int = 64 * MEBIBYTE
    k: int = 10_000
    batch: int = 1024
    queue: int = 1024
    open_collections: int = 64
    rows: int = 1_000_000  # in one answer
    conditions: int = 10_000  # in one request's filters
    transactions: int = 64
    idle_collection_seconds: float = 300
    idle_transaction_seconds: float = 30
    wait_seconds: float = 30  # for the rest of a body, for another writer, and for requests to end at shutdown

    @property
    def values(self) -> int:
        """The most values in a body. Python takes about 100 bytes for each, which a message can hold in one."""
        return self.body_bytes // VALUE_BYTES

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise TooLargeError(
                f"the request has at least {size:,} bytes, and this server takes {self.body_bytes:,}; send fewer rows"
            )

    def weigh(self, method: Method, arguments: Mapping[str, Any], count: int) -> int:
        """The bytes that a request counts as, from the `count` of the values in its message. Refuses too many.

        Arrays other than vectors may become lists, and text that is not stored may be split into words.
        """
        for name, value in arguments.items():
            if name not in VECTORS:
                count += _count_packed(value, with_text=name == "where" or not method.writes)
        if count > self.values:
            raise too_many_values(self.values)
        return count * VALUE_BYTES

    def check_call(self, method: Method, arguments: Mapping[str, Any]) -> None:
        """Refuse a call that asks for too much. Arguments of the wrong type are left for the method to refuse."""

        def number(name: str, default: int) -> int:
            return value if isinstance(value := arguments.get(name), int) and value > 0 else default

        if "vector" in method.parameters or "k" in method.parameters:
            depth = max(number("k", 10) + number("offset", 0), number("depth", 0))
            if (queries := _count_queries(arguments)) > self.batch:
                raise InputError(f"the search has {queries:,} queries, and this server takes {self.batch:,} at a time")
            if depth > self.k:
                raise InputError(f"k, with any offset or depth, is above this server's limit of {self.k:,}")
            self._check_rows(queries * depth, "lower k, or search fewer queries at a time")
        self._check_rows(number("size", 0), "lower size")
        if _count_dicts(arguments.get("where"), self.conditions) > self.conditions:
            raise InputError(f"the filter has more than {self.conditions:,} conditions; use $in for a list of values")

    def check_result(self, result: object) -> None:
        """Refuse a result that has too many rows. It is compact so far, and would grow as a message."""
        self._check_rows(count_rows(result), "narrow the filter, or use limit, batches or pair_batches")

    def _check_rows(self, count: int, remedy: str) -> None:
        if count > self.rows:
            raise OutOfMemoryError(f"the answer would have more than this server's {self.rows:,} rows; {remedy}")


class RequestSizes:
    """The requests that are under way, each with the bytes that it counts as. It refuses those that do not fit.

    A transaction's requests have twice the room, because those that take it up may be waiting for its end.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self._total = limits, 0
        self._sizes: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, request: object, in_transaction: bool) -> None:
        if len(self) >= self._limits.queue * (2 if in_transaction else 1):
            raise ServerBusyError(f"the server has {self._limits.queue:,} requests under way; try again")
        self._sizes[id(request)] = 0

    def grow(self, request: object, size: int, in_transaction: bool) -> None:
        room = BODIES_AT_ONCE * self._limits.body_bytes * (2 if in_transaction else 1)
        if (more := size - self._sizes[id(request)]) > 0:
            if size > SMALL_REQUEST and self._total + more > room:
                raise ServerBusyError("the server has too many large requests under way; try again")
            self._sizes[id(request)], self._total = size, self._total + more

    def remove(self, request: object) -> None:
        self._total -= self._sizes.pop(id(request), 0)


def count_rows(result: object) -> int:
    """The hits, rows, pairs, edges or counts in a result."""
    if isinstance(result, Found):
        return len(result.__getstate__()["scores"])
    if isinstance(result, Duplicates | Graph):
        return len(result.ids) if isinstance(result, Duplicates) else int(result.neighbours.size)
    return len(result.left) if isinstance(result, Pairs) else len(result) if isinstance(result, Records | dict) else 0


def _count_queries(arguments: Mapping[str, Any]) -> int:
    vector, text, sparse = map(arguments.get, ("vector", "text", "sparse"))
    batches: list[Any] = [*(vector.values() if isinstance(vector, dict) else [vector]), text, sparse]
    return max(map(_count_in, batches))


def _count_in(queries: Any) -> int:
    """Each row of a matrix counts as a query, since it takes as much work."""
    if not _is_batch(queries):
        return 1
    if isinstance(queries, np.ndarray):
        return math.prod(queries.shape[:-1])
    return sum(len(each) if _is_batch(each) else 1 for each in queries)


def _is_batch(queries: Any) -> bool:
    if isinstance(queries, np.ndarray):
        return queries.ndim > 1
    return isinstance(queries, list | tuple) and bool(queries) and not isinstance(queries[0], int | float)


def _count_packed(value: Any, with_text: bool) -> int:
    """Count the elements of the arrays in a value and, `with_text`, about the words of its text."""
    count, waiting = 0, [value]
    while waiting:
        if type(value := waiting.pop()) is np.ndarray:
            count += value.size
        elif type(value) is str:
            count += with_text * len(value) // 8
        elif isinstance(value, dict):
            waiting += [*value, *value.values()] if with_text else value.values()
        elif isinstance(value, list | tuple | set):
            waiting += value
    return count


def _count_dicts(where: Any, most: int) -> int:
    """Count the entries of a filter's dicts, and stop once there are more than `most`."""
    count, waiting = 0, [where]
    while waiting and count <= most:
        if isinstance(value := waiting.pop(), dict):
            count += len(value)
            waiting.extend(value.values())
        elif isinstance(value, list | tuple):
            waiting.extend(each for each in value if isinstance(each, dict))
    return count
