"""A server's JSON, its reports, its tenants, and its life from the start to a signal."""

import asyncio
import base64
import itertools
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import PATIENCE, in_forked_child, not_on_windows, run_python
from server_kit import TOKEN, call, refusal, request, serving, serving_in_a_process, wait_until

import sluicedb
from sluicedb.dense import query_filters
from sluicedb.remote.methods import METHODS
from sluicedb.server import warming

CHECKS = ["not_a_server_error", "status_code_conformance", "content_type_conformance", "response_schema_conformance"]


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path / "served") as server:
        yield server


def test_the_json_of_a_session(server):
    packed = {"dtype": "float32", "shape": [1, 2], "data": base64.b64encode(np.float32([0, 2])).decode()}
    metadata = {"at": {"$timestamp": "2024-05-01T12:00:00Z"}, "odd": {"$items": [["$set", 1]]}}
    assert call(server, "/db/open", metric="dot") is None
    call(server, "/db/add", ids=[{"id": "a", "vector": [1, 0], "text": "owl"}])
    call(server, "/db/upsert", ids=["b"], vectors={"$array": packed}, metadata=[metadata])
    metadata["at"]["$timestamp"] = "2024-05-01T12:00:00+00:00"
    hit = {"id": "b", "score": 2.0, "metadata": metadata, "text": None}
    assert call(server, "/db/search", vector=[0, 1], k=1) == [hit]
    assert call(server, "/db/search", vector=[[0, 1]], k=1) == [[hit]]
    assert call(server, "/db/get", ids="a") == [{"id": "a", "metadata": {}, "text": "owl", "vector": [1.0, 0.0]}]
    assert call(server, "/db/pairs", threshold=0) == {"left": ["a"], "right": ["b"], "scores": [0.0]}
    groups = {"labels": [0, 0], "keep": ["a"], "drop": ["b"], "ids": ["a", "b"]}
    assert call(server, "/db/duplicates", threshold=0) == groups
    assert call(server, "/db/knn_graph", k=1) == {"ids": ["a", "b"], "neighbours": [[1], [0]], "scores": [[0.0], [0.0]]}
    assert call(server, "/db/info")["rows"] == 2 and call(server, "/db/properties")["device"] == "cpu"
    lines = request(server, "POST", "/db/batches", {"size": 1}).data.splitlines()
    assert [json.loads(line)["result"][0]["id"] for line in lines] == ["a", "b"]
    assert refusal(request(server, "POST", "/db/get", {"ids": "c"})) == (404, "NotFoundError")
    metrics = request(server, "GET", "/metrics").data.decode()
    assert 'sluicedb_requests_total{method="search",status="200"} 2.0' in metrics
    assert "sluicedb_open_collections 1.0" in metrics


def test_the_manuals_example_runs(server):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1].replace("http://127.0.0.1:8420", server.url), {})
    for path, body in re.findall(r"^post (\S+) '(.*)'$", page, re.MULTILINE):
        answer = request(server, "POST", f"/new-{path}", json.loads(body))
    assert f"# {answer.data.decode()}\n" in page


def test_the_description_has_every_method_and_parameter(server):
    paths = request(server, "GET", "/openapi.json").json()["paths"]
    for name, method in METHODS.items():
        body = paths[f"/{{collection}}/{name}"]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert list(body["properties"]) == list(method.parameters) and all(body["properties"].values()), name


def test_it_is_ready_only_when_warm(tmp_path):
    warmed = threading.Event()
    with serving(tmp_path, warm=lambda: asyncio.to_thread(warmed.wait, PATIENCE)) as server:
        statuses = [request(server, "GET", path).status for path in ("/health", "/ready")]
        warmed.set()
        assert statuses == [200, 503]
        wait_until(lambda: request(server, "GET", "/ready").status == 200)


def test_tenants_beyond_the_limit_are_closed_but_not_while_in_use(tmp_path):
    def visit(number):
        with sluicedb.connect(f"{server.url}/tenant{number % 12}") as db:
            db.add(number, [1.0])
            return len(db)

    with serving(tmp_path, open_collections=2) as server, sluicedb.connect(f"{server.url}/held") as held:
        with held.transaction(), ThreadPoolExecutor(4) as pool:
            held.add(1, [1.0])
            assert min(pool.map(visit, range(12))) == 1 and set(pool.map(visit, range(12, 24))) == {2}
        wait_until(lambda: len(server.service.tenants) <= 2)
        assert len(held) == 1


def test_an_idle_tenant_gives_its_files_back(tmp_path):
    def open_files():
        return [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    with serving(tmp_path, idle_collection_seconds=0.1) as server, sluicedb.connect(f"{server.url}/db") as db:
        db.add(1, [1.0])
        wait_until(lambda: not len(server.service.tenants) and not open_files())
        assert len(db) == 1


@not_on_windows("a folder with open files cannot be removed")
def test_a_folder_that_is_replaced_is_opened_again(server):
    with sluicedb.connect(f"{server.url}/db") as db:
        db.add(1, [1.0])
        shutil.rmtree(server.folder / "db")
        sluicedb.open(server.folder / "db", device="cpu").close()
        with pytest.raises(sluicedb.FormatError):
            len(db)
        assert len(db) == 0


@pytest.mark.slow
def test_a_silent_clients_transaction_is_undone_and_a_slow_ones_is_not(tmp_path):
    with serving(tmp_path, idle_transaction_seconds=1) as server, sluicedb.connect(f"{server.url}/db") as db:
        header = {"sluicedb_transaction": call(server, "/db/begin")["id"]}
        assert request(server, "POST", "/db/add", {"ids": 1, "vectors": [1]}, **header).status == 200
        with db.transaction():  # it waits for the other
            time.sleep(2.5)
            db.add(2, [1.0])
        for method in "count", "commit":
            assert refusal(request(server, "POST", f"/db/{method}", **header)) == (409, "ConcurrencyError")
        assert db.select().ids == [2]


def test_a_writer_that_waits_too_long_is_told(tmp_path):
    with serving(tmp_path, wait_seconds=0.2) as server, sluicedb.connect(f"{server.url}/db") as db:
        call(server, "/db/begin")
        with pytest.raises(sluicedb.LockTimeoutError):
            db.add(1, [1.0])


def test_an_iterator_that_is_dropped_frees_its_request(server):
    with sluicedb.connect(f"{server.url}/db") as db:
        db.add(range(4096), np.ones((4096, 1024), np.float32))
        assert len(next(db.batches(size=256))) == 256
        wait_until(lambda: b"sluicedb_requests_under_way 0.0" in request(server, "GET", "/metrics").data)


def test_a_server_that_has_gone_is_a_server_error(tmp_path):
    with serving(tmp_path) as server:
        db = sluicedb.connect(f"{server.url}/db")
    with socket_held(server), pytest.raises(sluicedb.ServerError, match="no answer") as raised:
        db.add(1, [1.0])
    assert "may or may not" not in str(raised.value)


def socket_held(server):
    """Keep a server's port, without listening, so that nothing else can be reached there."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", int(server.url.rpartition(":")[2])))
    return held


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_client_has_its_own_connections(server):
    def local_ports():
        assert len(db) == 0
        return [each.sock.getsockname()[1] for each in db._transport._resources().connections.pool.queue if each]

    with sluicedb.connect(f"{server.url}/db") as db:
        assert set(in_forked_child(local_ports)[0]).isdisjoint(local_ports())


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGTERM"])
@not_on_windows("it has neither signal")
def test_no_acknowledged_write_is_lost_to_a_signal(tmp_path, signal_name):
    acknowledged, numbers = [], itertools.count(0, 3)

    def write(in_transaction):
        db = sluicedb.connect(f"{process.url}/db", TOKEN, metric="l2")
        with db, suppress(sluicedb.ServerError, sluicedb.ConcurrencyError):
            for first in numbers:
                ids = np.arange(first, first + 3)
                vectors = ids.astype(np.float32).repeat(4096).reshape(3, -1)
                db.add_batches(zip(ids, vectors, strict=True) if in_transaction else [(ids, vectors)])
                acknowledged.extend(ids.tolist())
                assert db.search(vectors[0], 1).ids == [first]

    with serving_in_a_process(tmp_path, SLUICEDB_TOKEN=TOKEN) as process, ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, number == 0) for number in range(6)]
        try:
            wait_until(lambda: len(acknowledged) > 900 or any(each.done() for each in writers))
        finally:
            process.send_signal(getattr(signal, signal_name))
        assert process.wait(PATIENCE) == -getattr(signal, signal_name)
        assert [each.result() for each in writers] and process.stderr.read() == ""
    with sluicedb.open(tmp_path / "db", device="cpu") as db:
        db.verify()
        rows = db.select(vectors=True)
    assert len(acknowledged) > 900 and set(acknowledged) <= set(rows.ids) and (rows.ids == rows.vectors.T).all()
    assert set(np.bincount(np.array(rows.ids) // 3)) <= {0, 3}, "a write is whole or absent"
    if signal_name == "SIGTERM":
        assert set(rows.ids) == set(acknowledged), "a write that was started is finished and answered"


@pytest.mark.slow
@not_on_windows("it has no such limit")
def test_the_command_serves_many_tenants_under_a_low_limit_on_open_files(tmp_path):
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as held:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, before[1]))
            process = held.enter_context(serving_in_a_process(tmp_path))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
        for number in range(200):
            with sluicedb.connect(f"{process.url}/tenant{number}") as db:
                db.add(number, text="owl")
        assert psutil.Process(process.pid).num_fds() < 700


@pytest.mark.slow
def test_warming_searches_under_different_filters_at_each_batch_size(monkeypatch):
    """A CPU has no other kernels for that, so the test below would not miss it."""
    batches, nearest = [], query_filters.nearest

    def watched(version, allowed, eligible, queries, shape, each=None, rejected=0):
        batches.extend([len(queries)] if each else [])
        return nearest(version, allowed, eligible, queries, shape, each, rejected)

    monkeypatch.setattr(query_filters, "nearest", watched)
    warming._use_small_collection(sluicedb.Vector(64), "cpu")
    assert set(batches) == set(warming.BATCHES[1:])


@pytest.mark.slow
def test_warming_leaves_nothing_to_compile(tmp_path):
    with sluicedb.open(tmp_path / "served/db", 128, "dot", "float16", "cpu") as db:
        db.add(1, np.ones(128))
    code = """if True:
        import asyncio, sys, numpy as np, sluicedb
        from numba.core import event
        from sluicedb.server import limits, tenants, warming
        from pathlib import Path
        served = tenants.Tenants(Path(sys.argv[1]).resolve(), limits.Limits(), "cpu", "auto", True)
        asyncio.run(warming.warm(served, for_growth=True))
        vectors = np.random.default_rng(0).standard_normal((40_000, 128), np.float32) / np.arange(1, 129)
        with event.install_recorder("numba:compiler_lock") as compiling:
            with sluicedb.open(Path(sys.argv[1], "db"), device="cpu") as db:
                db.upsert(range(40_000), vectors, {"n": np.arange(40_000)}, ["an owl"] * 40_000)
                db.upsert(0, vectors[0], text="a kite")
                for batch, where in (1, None), (20, {"n": {"$lt": 500}}):
                    db.search(vectors[:batch], where=where, text=["owl"] * batch)
                db.search(vectors[:2], where=[{"n": {"$gt": 500}}, {"n": {"$gt": 900}}])
                db.create_index()
                db.search(vectors[:3], recall=0.9)
        print(len(compiling.buffer))"""
    assert run_python(code, tmp_path / "served") == "0"


@pytest.mark.slow
def test_schemathesis_finds_no_fault(server, tmp_path):
    pytest.importorskip("schemathesis")
    call(server, "/db/open")
    call(server, "/db/add", ids=[1, 2], vectors=[[1, 0], [0, 1]], metadata={"n": [1, 2]}, text=["owl", "kite"])
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.collection" = "db"\n[checks]\nenabled = false\n'
        + "".join(f"{check}.enabled = true\n" for check in CHECKS)
    )
    description = request(server, "GET", "/openapi.json").json()
    del description["paths"]["/{collection}/begin"]  # every later write would wait for it
    for path in description["paths"].values():
        path.get("post", {}).get("parameters", [None, None]).pop()  # an id of no transaction would end each call early
    (tmp_path / "openapi.json").write_text(json.dumps(description))
    options = ["--url", server.url, "--max-examples", "15", "--phases", "fuzzing", "--generation-deterministic"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", *options, "--suppress-health-check=all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-8000:] + done.stderr
