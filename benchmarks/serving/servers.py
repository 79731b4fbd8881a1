"""sluicedb's server and Chroma's, each in a process of its own on loopback, and one plain HTTP client for both."""

import asyncio
import base64
import json
import os
import re
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import urllib3

import sluicedb
from benchmarks.machines import Array
from benchmarks.serving.callers import Served, in_tasks
from sluicedb.core.sizes import slices

HOST, K = "127.0.0.1", 10
FIELDS = {"hundredth": 100, "tenth": 10}  # a row has a random one of this many values in each
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def metadata_of(count: int) -> dict[str, Array]:
    return {name: np.random.default_rng(values).integers(values, size=count) for name, values in FIELDS.items()}


class Server(ABC):
    """A server with one collection, under cosine. A row's id is its number."""

    ready_path: str
    search_path: str

    def __init__(self, folder: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.folder, self.port = folder, probe.getsockname()[1]
        self.http = urllib3.HTTPConnectionPool(HOST, self.port, retries=False)

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def load(self, rows: Array) -> None:
        """Store the rows that the collection does not have yet."""

    @abstractmethod
    def search_body(self, query: list[float], where: dict[str, int] | None) -> dict[str, Any]:
        """A request for the ids, scores and metadata of the best K."""

    @abstractmethod
    def ids_of(self, answer: Any) -> list[int]: ...

    @contextmanager
    def running(self) -> Iterator[Self]:
        self.folder.mkdir(parents=True, exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("CHROMA", "SLUICEDB"))}
        environment["ANONYMIZED_TELEMETRY"] = "False"
        with subprocess.Popen(self.command(), env=environment, stdout=subprocess.DEVNULL) as self.process:
            try:
                while not self._is_ready():
                    if self.process.poll() is not None:
                        raise RuntimeError(f"the server exited with status {self.process.returncode}")
                    time.sleep(0.2)
                yield self
            finally:
                self.process.terminate()

    def own_megabytes(self) -> float:
        """Its resident memory, less the mapped files where the system says how much those are."""
        memory = psutil.Process(self.process.pid).memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    def call(self, verb: str, path: str, body: Any = None) -> Any:
        if (response := self.http.request(verb, path, json=body)).status >= 300:
            raise RuntimeError(f"{path} gave {response.status}: {response.data[:200]!r}")
        return response.json()

    def searched(self, queries: Array, where: list[dict[str, int] | None], clients: int, seconds: float) -> Served:
        """Search from many connections. Requests are written beforehand, so the client takes little of the cores."""
        head = f"POST {self.search_path} HTTP/1.1\r\nhost: {HOST}\r\ncontent-type: application/json\r\n"
        bodies = [json.dumps(self.search_body(*each)) for each in zip(queries.tolist(), where, strict=True)]
        requests = [f"{head}content-length: {len(body)}\r\n\r\n{body}".encode() for body in bodies]

        async def search(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, number: int) -> bytes:
            writer.write(requests[number])
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(CONTENT_LENGTH.search(headers)[1]))
            if not headers.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"a search gave {headers[:12]!r}: {body[:200]!r}")
            return body

        async def run() -> Served:
            connections = [await asyncio.open_connection(HOST, self.port) for _ in range(clients)]
            try:
                return await in_tasks([partial(search, *each) for each in connections], len(requests), seconds)
            finally:
                for _, writer in connections:
                    writer.close()

        served = asyncio.run(run())
        return served._replace(answers={at: self.ids_of(json.loads(body)) for at, body in served.answers.items()})

    def _is_ready(self) -> bool:
        with suppress(urllib3.exceptions.HTTPError):
            return self.http.request("GET", self.ready_path).status == 200
        return False


class Ours(Server):
    ready_path, search_path = "/ready", "/rows/search"

    def __init__(self, folder: Path, device: str) -> None:
        super().__init__(folder)
        self.device = device

    def command(self) -> list[str]:
        return [
            sys.executable,
            "-m",
            "sluicedb",
            "serve",
            str(self.folder),
            f"--port={self.port}",
            "--device",
            self.device,
        ]

    def load(self, rows: Array) -> None:
        self.db = sluicedb.connect(f"http://{HOST}:{self.port}/rows")
        if not len(self.db):
            self.db.add(range(len(rows)), rows, metadata_of(len(rows)))

    def search_body(self, query: list[float], where: dict[str, int] | None) -> dict[str, Any]:
        return {"vector": query, "k": K, "where": where}

    def ids_of(self, answer: Any) -> list[int]:
        return [hit["id"] for hit in answer["result"]]


class Chroma(Server):
    """With its default HNSW settings."""

    ready_path = "/api/v2/heartbeat"
    collections = "/api/v2/tenants/default_tenant/databases/default_database/collections"

    def __init__(self, folder: Path, program: Path) -> None:
        super().__init__(folder)
        self.program = program

    def command(self) -> list[str]:
        return [str(self.program), "run", "--path", str(self.folder), "--host", HOST, "--port", str(self.port)]

    def load(self, rows: Array) -> None:
        settings = {"name": "rows", "configuration": {"hnsw": {"space": "cosine"}}, "get_or_create": True}
        path = f"{self.collections}/{self.call('POST', self.collections, settings)['id']}"
        self.search_path, metadata, held = f"{path}/query", metadata_of(len(rows)), self.call("GET", f"{path}/count")
        for span in slices(len(rows), 5000):
            if numbers := range(max(span.start, held), span.stop):
                body = {
                    "ids": list(map(str, numbers)),
                    "embeddings": [base64.b64encode(rows[at].astype("<f4")).decode() for at in numbers],
                    "metadatas": [{name: int(values[at]) for name, values in metadata.items()} for at in numbers],
                }
                self.call("POST", f"{path}/add", body)

    def search_body(self, query: list[float], where: dict[str, int] | None) -> dict[str, Any]:
        return {"query_embeddings": [query], "n_results": K, "where": where, "include": ["distances", "metadatas"]}

    def ids_of(self, answer: Any) -> list[int]:
        return list(map(int, answer["ids"][0]))
