"""Listen on a socket, and run the application on Uvicorn until a signal stops it."""

import socket
import sys

import uvicorn

from sluicedb.server import access
from sluicedb.server.app import Warm, make_app
from sluicedb.server.service import Service

KEEP_ALIVE_SECONDS = 75  # longer than proxies usually keep a connection
MAX_DESCRIPTORS = 10_240  # the most that macOS grants


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is too low: each connection takes a descriptor, and each open collection eight."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            wanted = max(soft, MAX_DESCRIPTORS) if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Server(uvicorn.Server):
    """Listens from the moment that it is made. `run` answers requests until SIGTERM, SIGINT or `should_exit`."""

    def __init__(self, service: Service, host: str, port: int, token: str | None, warm: Warm) -> None:
        access.check_address(host, token)
        config = uvicorn.Config(
            make_app(service, token, warm),
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(service.limits.wait_seconds),
        )
        super().__init__(config)
        self._service, is_ipv6 = service, ":" in host
        address = "127.0.0.1" if host.lower() == "localhost" else host, port
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        self._socket = socket.create_server(address, family=family, backlog=config.backlog)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
        self.url = f"http://{f'[{host}]' if is_ipv6 else host}:{self._socket.getsockname()[1]}"

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run([self._socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A client can no longer commit once its connection closes, and other writers must not wait for it."""
        await self._service.transactions.stop()
        await super().shutdown(sockets)
