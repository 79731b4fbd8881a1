"""`POST /{collection}/{method}`: admit a request, read its body, call the service, and send the answer or the error."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from sluicedb.core import errors, extras
from sluicedb.core.errors import InputError, InputTypeError, NotFoundError, ServerBusyError, ServerError, SluiceError
from sluicedb.remote import results, values
from sluicedb.remote.methods import METHODS, TRANSACTION_HEADER, Method
from sluicedb.remote.values import JSON, MESSAGEPACK
from sluicedb.server import access
from sluicedb.server.limits import BODIES_AT_ONCE, Limits, TooLargeError
from sluicedb.server.metrics import Metrics
from sluicedb.server.service import Call, Service

with extras.importing("server"):
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response, StreamingResponse
    from starlette.types import Receive, Scope, Send

JSON_LINES = "application/x-ndjson"
SMALL_BODY = 2**15  # is parsed on the event loop, in less time than a thread would take to start on it
# An error gets the status of the first class that it is an instance of.
STATUSES: dict[type[SluiceError], int] = {
    access.TokenError: 401,
    errors.AccessError: 403,
    errors.ReadOnlyError: 403,
    errors.NotFoundError: 404,
    errors.PathNotFoundError: 404,
    errors.DuplicateIdError: 409,
    errors.ConcurrencyError: 409,
    errors.PathExistsError: 409,
    errors.NotAFolderError: 409,
    TooLargeError: 413,
    errors.OutOfMemoryError: 413,
    errors.RequestError: 400,
    errors.MissingExtraError: 400,
    errors.ServerBusyError: 503,
    errors.LockTimeoutError: 503,
    SluiceError: 500,
}
HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}

logger = logging.getLogger("sluicedb")


class Endpoint:
    """The ASGI application of the served methods."""

    def __init__(self, service: Service, token: str | None, metrics: Metrics) -> None:
        self._service, self._limits, self._token, self._metrics = service, service.limits, token, metrics
        self.requests = self._body_bytes = 0  # of the requests under way

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start = Request(scope, receive), time.perf_counter()
        method = METHODS.get(request.path_params["method"])
        self.requests += 1
        async with AsyncExitStack() as sending:
            sending.callback(self._release, body := bytearray())
            try:
                async with AsyncExitStack() as held:
                    response = await self._answer(request, method, body, held)
                    if isinstance(response, StreamingResponse):
                        sending.push_async_exit(held.pop_all())
            except ClientDisconnect:
                return
            except Exception as error:
                response = self.error_response(request, error)
            await response(scope, receive, send)
        self._metrics.observe(method.name if method else "unknown", response.status_code, time.perf_counter() - start)

    def error_response(self, request: Request, error: Exception) -> Response:
        status, body = self._describe(error, media_type := _wanted_type(request))
        return Response(body, status, HEADERS.get(status), media_type)

    async def _answer(self, request: Request, method: Method | None, body: bytearray, held: AsyncExitStack) -> Response:
        access.check_request(request.headers, self._token, is_public=False)
        if method is None:
            raise NotFoundError(f"no such method is served; there are {', '.join(METHODS)}")
        transaction, media_type = request.headers.get(TRANSACTION_HEADER), _wanted_type(request)
        if self.requests > self._limits.queue * (2 if transaction else 1):  # the others may be waiting for its commit
            raise ServerBusyError(f"the server has {self._limits.queue:,} requests under way; try again")
        await self._read(request, body)
        parsing = body, request.headers.get("content-type", ""), method, self._limits
        arguments = _parse(*parsing) if len(body) <= SMALL_BODY else await asyncio.to_thread(_parse, *parsing)
        call = Call(request.path_params["collection"], method, arguments, transaction, media_type)
        if isinstance(answer := await self._service.answer(call, held), bytes):
            return Response(answer, media_type=media_type)
        stream_type = JSON_LINES if media_type == JSON else media_type
        return StreamingResponse(self._stream(answer, media_type), media_type=stream_type)

    async def _read(self, request: Request, body: bytearray) -> None:
        self._limits.check_body(int(request.headers.get("content-length", 0)))
        pieces, most = request.stream(), BODIES_AT_ONCE * self._limits.body_bytes
        try:
            async with asyncio.timeout(self._limits.wait_seconds):
                async for piece in pieces:
                    self._limits.check_body(size := len(body) + len(piece))
                    if size > SMALL_BODY and self._body_bytes + len(piece) > most:
                        raise ServerBusyError("the server is taking in too many large requests; try again")
                    body += piece
                    self._body_bytes += len(piece)
        except TimeoutError:
            raise InputError(f"the body did not arrive within {self._limits.wait_seconds:g} seconds") from None

    def _release(self, body: bytearray) -> None:
        self.requests, self._body_bytes = self.requests - 1, self._body_bytes - len(body)

    async def _stream(self, items: AsyncIterator[bytes], media_type: str) -> AsyncIterator[bytes]:
        """The status has been sent, so an error is the last item."""
        ending = b"\n" if media_type == JSON else b""
        try:
            async for item in items:
                yield item + ending
        except Exception as error:
            yield self._describe(error, media_type)[1] + ending

    def _describe(self, error: Exception, media_type: str) -> tuple[int, bytes]:
        """The status and the body that report an error. Only sluicedb's own errors show their messages."""
        if isinstance(error, MemoryError) and not isinstance(error, SluiceError):
            error = errors.OutOfMemoryError("the server ran out of memory; send or ask for fewer rows at a time")
        status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)
        if status == 500:
            logger.error("a request failed", exc_info=error)
        if not isinstance(error, SluiceError):
            error = ServerError("the server failed, and its log says why. A write may or may not have been made.")
        message = str(error.args[0] if isinstance(error, KeyError) else error)
        return status, results.encode_error(error, self._service.tenants.without_paths(message), media_type)


def _wanted_type(request: Request) -> str:
    return MESSAGEPACK if request.headers.get("accept") == MESSAGEPACK else JSON


def _parse(body: bytearray, content_type: str, method: Method, limits: Limits) -> dict[str, Any]:
    """Read a method's arguments. A form's content types are refused, because a page can send those to any address."""
    if body and (content_type := content_type.partition(";")[0].strip().lower()) not in (JSON, MESSAGEPACK):
        raise InputError(f"the Content-Type must be {JSON} or {MESSAGEPACK}")
    arguments = values.read(body, content_type, limits.values) if body else {}
    if type(arguments) is not dict:
        raise InputTypeError(f"the body must be an object that has the arguments of {method.name} by name")
    method.check(arguments)
    limits.check_call(method, arguments)
    return arguments
