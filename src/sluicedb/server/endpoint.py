"""`POST /{collection}/{method}`: admit a request, read its body, call the service, and send the answer or the error."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from sluicedb.core import errors
from sluicedb.core.errors import InputError, InputTypeError, NotFoundError, ServerError, SluiceError
from sluicedb.remote import results, values
from sluicedb.remote.methods import METHODS, TRANSACTION_HEADER, Method
from sluicedb.remote.values import JSON, MESSAGEPACK
from sluicedb.server import access
from sluicedb.server.limits import Limits, RequestSizes, TooLargeError
from sluicedb.server.metrics import Metrics
from sluicedb.server.service import Call, Service

JSON_LINES = "application/x-ndjson"
MAX_MESSAGE = 2**14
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
        self.sizes = RequestSizes(service.limits)
        self._parser = ThreadPoolExecutor(1, "sluicedb-parse")  # a body's weight is not known until it is parsed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start = Request(scope, receive), time.perf_counter()
        method = METHODS.get(request.path_params["method"])
        async with AsyncExitStack() as sending:
            sending.callback(self.sizes.remove, request)
            try:
                async with AsyncExitStack() as held:
                    response = await self._answer(request, method, held)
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

    async def _answer(self, request: Request, method: Method | None, held: AsyncExitStack) -> Response:
        access.check_request(request.headers, self._token, is_public=False)
        if method is None:
            raise NotFoundError(f"no such method is served; there are {', '.join(METHODS)}")
        transaction, media_type = request.headers.get(TRANSACTION_HEADER), _wanted_type(request)
        arguments = await self._admit(request, method, in_transaction=transaction is not None)
        call = Call(request.path_params["collection"], method, arguments, transaction, media_type)
        if isinstance(answer := await self._service.answer(call, held), bytes):
            return Response(answer, media_type=media_type)
        stream_type = JSON_LINES if media_type == JSON else media_type
        return StreamingResponse(self._stream(answer, media_type), media_type=stream_type)

    async def _admit(self, request: Request, method: Method, in_transaction: bool) -> dict[str, Any]:
        """Read the arguments, unless they are beyond a limit or the server has no room for them."""
        self.sizes.add(request, in_transaction)
        self._limits.check_body(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._limits.wait_seconds):
                async for piece in request.stream():
                    self._limits.check_body(size := len(body) + len(piece))
                    self.sizes.grow(request, size, in_transaction)
                    body += piece
        except TimeoutError:
            raise InputError(f"the body did not arrive within {self._limits.wait_seconds:g} seconds") from None
        parse = partial(_parse, body, request.headers.get("content-type", ""), method, self._limits)
        is_small, loop = len(body) <= SMALL_BODY, asyncio.get_running_loop()
        arguments, weight = parse() if is_small else await loop.run_in_executor(self._parser, parse)
        self.sizes.grow(request, weight, in_transaction)
        return arguments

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
        message = self._service.tenants.without_paths(str(error.args[0] if isinstance(error, KeyError) else error))
        return status, results.encode_error(error, message[:MAX_MESSAGE], media_type)


def _wanted_type(request: Request) -> str:
    return MESSAGEPACK if request.headers.get("accept") == MESSAGEPACK else JSON


def _parse(body: bytearray, content_type: str, method: Method, limits: Limits) -> tuple[dict[str, Any], int]:
    """Read and weigh a method's arguments. A form's content types are refused: a page can send those anywhere."""
    if body and (content_type := content_type.partition(";")[0].strip().lower()) not in (JSON, MESSAGEPACK):
        raise InputError(f"the Content-Type must be {JSON} or {MESSAGEPACK}")
    arguments, count = values.read(body, content_type, limits.values) if body else ({}, 0)
    if type(arguments) is not dict:
        raise InputTypeError(f"the body must be an object that has the arguments of {method.name} by name")
    method.check(arguments)
    limits.check_call(method, arguments)
    return arguments, limits.weigh(method, arguments, count)
