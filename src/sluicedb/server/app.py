"""The ASGI application: its routes, and what runs beside them while it lives."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from sluicedb.core.errors import AccessError, InputError, NotFoundError, ServerBusyError
from sluicedb.server import access, openapi
from sluicedb.server.endpoint import Endpoint
from sluicedb.server.metrics import Metrics
from sluicedb.server.service import READ_THREADS, Service

Warm = Callable[[], Awaitable[object]]

logger = logging.getLogger("sluicedb")


def make_app(service: Service, token: str | None, warm: Warm) -> Starlette:
    """Make the application. It answers at once, and reports ready when `warm` has returned."""
    metrics, ready = Metrics(), asyncio.Event()
    endpoint = Endpoint(service, token, metrics)
    metrics.add_gauge("requests_under_way", "Requests that are running or waiting.", lambda: len(endpoint.sizes))
    metrics.add_gauge("open_collections", "Collections that are open.", lambda: len(service.tenants))
    metrics.add_gauge("open_transactions", "Transactions that are open.", lambda: len(service.transactions))

    async def get_ready() -> None:
        try:
            await warm()
            ready.set()
        except Exception:
            logger.exception("the kernels cannot be run, so the server will not report ready")

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(READ_THREADS, "sluicedb-read"))
        tasks = loop.create_task(get_ready()), loop.create_task(service.tidy())
        yield
        for task in tasks:
            task.cancel()
        await service.close()

    def report(make: Callable[[], Response], is_public: bool = False) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            try:
                access.check_request(request.headers, token, is_public)
                return make()
            except (AccessError, ServerBusyError) as error:
                return endpoint.error_response(request, error)

        return answer

    def readiness() -> Response:
        if not ready.is_set():
            raise ServerBusyError("the server is still compiling its kernels")
        return JSONResponse({"result": "ready"})

    async def refuse(request: Request, error: Exception) -> Response:
        """Answer for the router, which found no such path, or no such verb for it."""
        assert isinstance(error, HTTPException)
        kind = NotFoundError if error.status_code == 404 else InputError
        response = endpoint.error_response(request, kind("a call is POST /{collection}/{method}; see /openapi.json"))
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response

    routes = [
        Route("/{collection}/{method}", endpoint, methods=["POST"]),
        Route("/health", report(lambda: JSONResponse({"result": "alive"}), is_public=True)),
        Route("/ready", report(readiness, is_public=True)),
        Route("/metrics", report(lambda: Response(metrics.text(), media_type=CONTENT_TYPE_LATEST))),
        Route("/openapi.json", report(lambda: JSONResponse(openapi.describe()))),
    ]
    app = Starlette(routes=routes, lifespan=lifespan, exception_handlers={HTTPException: refuse})
    app.router.redirect_slashes = False
    return app
