"""The client's HTTP connections to one collection."""

import copy
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from sluicedb.core import extras
from sluicedb.core.errors import ClosedError, InputError, InputTypeError, ServerError
from sluicedb.remote import results
from sluicedb.remote.methods import READS, STREAMS, TRANSACTION_HEADER
from sluicedb.remote.values import MESSAGEPACK

with extras.importing("client"):
    import urllib3

CONNECTIONS = 64  # that are kept for reuse
CONNECT_SECONDS = 10
REPEATABLE = frozenset({*READS, *STREAMS, "open", "properties"})  # sent again if a kept connection turns out closed


class _Resources(NamedTuple):
    connections: urllib3.HTTPConnectionPool
    threads: ThreadPoolExecutor


class Transport:
    """Sends requests for any number of threads. It uses no proxy, and follows no redirect."""

    def __init__(self, url: str, token: str | None, timeout: float | None) -> None:
        self.url, self._path = _check_url(url)
        self._headers = {"content-type": MESSAGEPACK, "accept": MESSAGEPACK}
        if token is not None:
            self._headers["authorization"] = f"Bearer {check_token(token)}"
        if timeout == 0:
            raise InputError("timeout must be more than 0 seconds, or None to wait without limit")
        self._timeout = urllib3.Timeout(connect=min(timeout or CONNECT_SECONDS, CONNECT_SECONDS), read=timeout)
        self._by_process: dict[int, _Resources] = {}  # a forked child must not read its parent's answers
        self.closed = False

    @property
    def threads(self) -> ThreadPoolExecutor:
        """Threads on which async calls wait for their answers."""
        return self._resources().threads

    def call(self, method: str, body: bytes, transaction: str | None) -> Any:
        """Return a method's result, or raise its error."""
        with self._translating_errors(method):
            response = self._send(method, body, transaction, stream=False)
        (result,) = results.decode([response.data])
        return result

    def call_even_if_closed(self, method: str, transaction: str) -> None:
        """Call a method that has no arguments, on a connection of its own."""
        spare = copy.copy(self)
        spare.closed, spare._by_process = False, {}
        with closing(spare):
            spare.call(method, b"", transaction)

    def stream(self, method: str, body: bytes, transaction: str | None) -> Iterator[Any]:
        """Call a method that returns an iterator. An error in its arguments is raised at once."""

        def items() -> Iterator[Any]:
            with self._translating_errors(method), self._send(method, body, transaction, stream=True) as response:
                if response.status == 200:
                    yield None
                yield from results.decode(response.stream(2**20))

        next(started := items())
        return started

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the connection to {self.url} has been closed")

    def close(self) -> None:
        self.closed = True
        if resources := self._by_process.pop(os.getpid(), None):
            resources.connections.close()
            resources.threads.shutdown(wait=False)

    def _resources(self) -> _Resources:
        self.check_open()
        if (process := os.getpid()) not in self._by_process:
            pool = urllib3.connection_from_url(self.url, maxsize=CONNECTIONS, timeout=self._timeout)
            self._by_process.setdefault(process, _Resources(pool, ThreadPoolExecutor(CONNECTIONS, "sluicedb-client")))
        return self._by_process[process]

    def _send(self, method: str, body: bytes, transaction: str | None, stream: bool) -> urllib3.BaseHTTPResponse:
        headers = self._headers | {TRANSACTION_HEADER: transaction} if transaction else self._headers
        pool, path = self._resources().connections, f"{self._path}/{method}"

        def send() -> urllib3.BaseHTTPResponse:
            return pool.urlopen("POST", path, body, headers, retries=False, redirect=False, preload_content=not stream)

        try:
            response = send()
        except urllib3.exceptions.ProtocolError:
            if method not in REPEATABLE:
                raise
            response = send()
        if response.headers.get("content-type") != MESSAGEPACK:
            response.close()
            raise ServerError(f"{self.url}/{method} gave HTTP status {response.status}, and not a sluicedb answer")
        return response

    @contextmanager
    def _translating_errors(self, method: str) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            self.check_open()
            is_unsent = isinstance(error, urllib3.exceptions.ConnectTimeoutError)  # a refused connection is one too
            outcome = "" if is_unsent or method in REPEATABLE else ". The write may or may not have been made."
            raise ServerError(f"{method} got no answer from {self.url}: {error}{outcome}") from error


def check_token(token: object) -> str:
    """Check that a token can stand in a header. The error does not repeat it."""
    if not isinstance(token, str) or not token or not all("!" <= letter <= "~" for letter in token):
        raise InputError("a token must be text of ASCII letters, digits and punctuation, without spaces")
    return token


def _check_url(url: object) -> tuple[str, str]:
    """Return the URL without a final slash, and its path."""
    if not isinstance(url, str):
        raise InputTypeError(f"url must be text, not {url!r:.60}; sluicedb.open takes a folder")
    try:
        parts = urlsplit(url := url.rstrip("/"))
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and parts.path
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or parts.username is not None:
        raise InputError("url must be like 'http://127.0.0.1:8420/photos', and end with the collection's name")
    return url, parts.path
