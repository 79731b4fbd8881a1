"""`sluicedb serve`."""

import functools
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sluicedb.backends import choose
from sluicedb.cli.options import Device, VectorsOn
from sluicedb.cli.terminal import print_line
from sluicedb.core.errors import PathNotFoundError
from sluicedb.core.files.paths import resolved_path


def serve(
    folder: Annotated[Path, Argument(help="The folder whose subfolders are the collections.")],
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8420,
    token_file: Annotated[Path | None, Option(help="A file that holds the token, in place of SLUICEDB_TOKEN.")] = None,
    read_only: Annotated[bool, Option("--read-only", help="Refuse writes and new collections.")] = False,
    device: Device = "auto",
    vectors_on: VectorsOn = "auto",
    max_body: Annotated[int, Option(min=64, help="The largest request, in MiB.")] = 64,
    max_k: Annotated[int, Option(min=10, help="The most hits for a query, with its offset.")] = 10_000,
    max_batch: Annotated[int, Option(min=1, help="The most queries in a search.")] = 1024,
    max_queue: Annotated[int, Option(min=1, help="The most requests under way.")] = 1024,
    max_open: Annotated[int, Option(min=1, help="The most idle collections that stay open.")] = 64,
    warm_only: Annotated[
        bool, Option("--warm-only", help="Compile the kernels for these collections, and exit.")
    ] = False,
) -> None:
    """Serve each subfolder as a collection over HTTP."""
    import asyncio

    from sluicedb.server import access, warming
    from sluicedb.server.limits import MEBIBYTE, Limits
    from sluicedb.server.running import Server, raise_descriptor_limit
    from sluicedb.server.service import Service
    from sluicedb.server.tenants import Tenants

    token = os.environ.get(access.TOKEN_VARIABLE) if token_file is None else token_file.read_text("utf-8").strip()
    access.check_address(host, token)
    folder, (_, chosen) = resolved_path(folder), choose(device)
    if not folder.is_dir() and (read_only or not folder.parent.is_dir()):
        raise PathNotFoundError(f"there is no folder {folder}")
    folder.mkdir(exist_ok=True)
    limits = Limits(max_body * MEBIBYTE, max_k, max_batch, max_queue, max_open)
    tenants = Tenants(folder, limits, device, vectors_on, read_only or warm_only)
    if warm_only:
        asyncio.run(warming.warm(tenants, for_growth=True))
        return
    raise_descriptor_limit()
    server = Server(Service(tenants, limits), host, port, token, functools.partial(warming.warm, tenants))
    print_line(f"Serving {folder} at {server.url} on {chosen}", stderr=True)
    server.run()
