"""Servers for the tests. Each listens on a free port of loopback."""

import asyncio
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from helpers import PATIENCE

for package in "starlette", "uvicorn", "prometheus_client", "msgpack", "urllib3":
    pytest.importorskip(package)

import urllib3  # noqa: E402

from sluicedb.server.limits import Limits  # noqa: E402
from sluicedb.server.running import Server  # noqa: E402
from sluicedb.server.service import Service  # noqa: E402
from sluicedb.server.tenants import Tenants  # noqa: E402

TOKEN = "a-token-for-the-tests"


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(folder, token=None, read_only=False, warm=lambda: asyncio.sleep(0), **limits):
    """A server on a thread of this process. It has `url`, `folder` and `service`."""
    folder.mkdir(exist_ok=True)
    limits = Limits(**limits)
    service = Service(Tenants(folder.resolve(), limits, "cpu", "auto", read_only), limits)
    server = Server(service, "127.0.0.1", 0, token, warm)
    server.folder, server.service = folder, service
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join(PATIENCE)
        assert not thread.is_alive()


@contextmanager
def serving_in_a_process(folder, *options, **environment):
    """Run the command. Gives the process, which has `url`."""
    command = [sys.executable, "-m", "sluicedb", "serve", str(folder), "--port", "0", "--device", "cpu", *options]
    inherited = {name: value for name, value in os.environ.items() if name != "SLUICEDB_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=inherited | environment) as process:
        try:
            process.url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            yield process
        finally:
            process.kill()


def request(server, verb, path, json=None, body=None, **headers):
    """Send plain HTTP, as a client in another language would. The path goes as it is written."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with urllib3.connection_from_url(server.url, retries=False, timeout=PATIENCE) as pool:
        return pool.request(verb, path, body=body, json=json, headers=headers)


def call(server, path, **arguments):
    """The result of a call in JSON that must succeed."""
    response = request(server, "POST", path, arguments)
    assert response.status == 200, response.data
    return response.json()["result"]


def refusal(response):
    return response.status, response.json()["error"]
