"""What a server refuses: other machines without a token, web pages, paths, and requests beyond its limits."""

import http.client
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from cli_fixtures import assert_refused
from helpers import PATIENCE, not_on_windows
from server_kit import TOKEN, call, refusal, request, serving, wait_until

import sluicedb
from sluicedb.cli import main
from sluicedb.server import access

MESSAGEPACK = "application/msgpack"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = {"body_bytes": 2**20, "k": 50, "batch": 4, "rows": 100, "conditions": 20}
    with serving(tmp_path_factory.mktemp("outer") / "served", **limits) as server:
        with sluicedb.connect(f"{server.url}/db", metric="l2") as db:
            db.add(range(101), np.ones((101, 2)), {"n": range(101)}, ["owl"] * 101)
        yield server


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.invalid", "127.0.0.1.invalid"])
def test_another_address_needs_a_token(host, run, monkeypatch):
    monkeypatch.delenv("SLUICEDB_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    assert_refused(run("serve", "served", "--host", host), "needs a token")
    for weak in "", "short":
        monkeypatch.setenv("SLUICEDB_TOKEN", weak)
        assert_refused(run("serve", "served", "--host", host), "token must")
    access.check_address(host, TOKEN)


def test_a_token_is_needed_for_all_but_health(tmp_path):
    with serving(tmp_path, TOKEN) as server:
        for wrong in None, TOKEN[:-1], TOKEN + "x":
            with pytest.raises(sluicedb.AccessError):
                sluicedb.connect(f"{server.url}/db", wrong)
        assert list(tmp_path.iterdir()) == []
        for path in "/metrics", "/openapi.json":
            assert refusal(request(server, "GET", path, authorization="Bearer \xe9")) == (401, "AccessError")
            assert request(server, "GET", path, authorization=f"bearer {TOKEN}", host="db.invalid").status == 200
        assert request(server, "GET", "/health").status == 200
        with sluicedb.connect(f"{server.url}/db", TOKEN) as db:
            assert len(db) == 0 and TOKEN not in repr(db)


@pytest.mark.parametrize(
    "headers",
    [
        *({"origin": origin} for origin in ("http://page.invalid", "null", "http://127.0.0.1:3000")),
        *({"host": host} for host in ("page.invalid", "localhost.page.invalid:80", "127.0.0.1:80@page.invalid", "")),
    ],
    ids=str,
)
def test_a_web_page_cannot_use_it(server, headers):
    assert refusal(request(server, "POST", "/db/delete", {"ids": 1}, **headers)) == (403, "AccessError")
    assert refusal(request(server, "GET", "/metrics", **headers)) == (403, "AccessError")
    assert call(server, "/db/count") == 101


def test_loopback_names_are_taken_and_forms_are_not(server):
    for host in "localhost", "LOCALHOST:1", "[::1]:8420", "127.0.0.1":
        assert request(server, "POST", "/db/count", host=host).status == 200
    assert request(server, "POST", "/db/delete", body=b'{"ids": 1}', content_type="text/plain").status == 400
    assert request(server, "GET", "/db/compact").status == 405


@pytest.mark.parametrize(
    "name", ["%2e%2e", "..%2fx", "..%5cx", "%2fx", "~", ".x", "x.", "C:x", "nul", "x%00", "x%0a", "x" * 129]
)
def test_a_name_cannot_leave_the_folder(server, name):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", f"/{name}/open")
    assert connection.getresponse().status in (400, 404)
    connection.close()
    assert [path.name for path in (*server.folder.parent.iterdir(), *server.folder.iterdir())] == ["served", "db"]


@not_on_windows("making a link needs a privilege")
def test_a_link_cannot_either(tmp_path):
    sluicedb.open(tmp_path / "private", device="cpu").close()
    with serving(tmp_path / "served") as server:
        (server.folder / "link").symlink_to(tmp_path / "private")
        for method in "open", "count":
            assert refusal(request(server, "POST", f"/link/{method}")) == (400, "InputError")


@not_on_windows("making a link needs a privilege")
def test_a_link_to_itself_is_no_collection(tmp_path):
    with serving(tmp_path / "served") as server:
        (server.folder / "loop").symlink_to("loop")
        assert refusal(request(server, "POST", "/loop/count")) == (404, "PathNotFoundError")
        assert refusal(request(server, "POST", "/loop/open")) == (500, "StorageError")  # a fault of the disk


def test_no_request_names_a_path_and_no_answer_shows_one(server, tmp_path):
    for method in "backup", "restore", "close", "_latest":
        assert request(server, "POST", f"/db/{method}", {"path": str(tmp_path / "x")}).status == 404
    assert request(server, "POST", "/db/open", {"path": str(tmp_path / "x")}).status == 400
    with sluicedb.connect(f"{server.url}/db") as db:
        for use in lambda: db.backup(tmp_path / "x"), lambda: db.restore(tmp_path), lambda: db.path:
            with pytest.raises(sluicedb.InputError, match="not served"):
                use()
    assert list(tmp_path.iterdir()) == []
    message = request(server, "POST", "/db/open", {"metric": "dot"}).json()["message"]
    assert message == "the collection at db has metric='l2', not 'dot'"


def test_only_open_makes_a_collection(server):
    assert refusal(request(server, "POST", "/typo/add", {"ids": 1, "vectors": [1]})) == (404, "PathNotFoundError")
    assert not (server.folder / "typo").exists() and len(server.service.tenants) <= 1


@pytest.mark.parametrize(
    ("method", "arguments", "status", "words"),
    [
        ("search", {"vector": [1, 1], "k": 51}, 400, "limit of 50"),
        ("search", {"vector": [1, 1], "offset": 41}, 400, "limit of 50"),
        ("search", {"vector": [1, 1], "text": "owl", "depth": 51}, 400, "limit of 50"),
        ("search", {"vector": {"vector": [[1, 1]] * 5}}, 400, "5 queries"),
        ("search", {"text": ["owl"] * 5}, 400, "5 queries"),
        ("search", {"vector": [[1, 1]] * 3, "k": 40}, 413, "100 rows"),
        ("search_range", {"vector": [1, 1], "threshold": 1}, 413, "100 rows"),
        ("select", {}, 413, "batches"),
        ("batches", {"size": 101}, 413, "lower size"),
        ("pairs", {"threshold": 1}, 413, "pair_batches"),
        ("duplicates", {"threshold": 1}, 413, "100 rows"),
        ("knn_graph", {"k": 51}, 400, "limit of 50"),
        ("knn_graph", {"k": 1}, 413, "100 rows"),
        ("count", {"where": {"$or": [{"n": 1}] * 20}}, 400, "20 conditions"),
        ("get", {"ids": [1] * 40_000}, 400, "32,768 values"),
        ("get", {"ids": {"$array": {"dtype": "int8", "shape": [1, 60_000], "data": "A" * 80_000}}}, 400, "32,768"),
        ("search", {"text": "an owl " * 40_000}, 400, "32,768 values"),
        ("get", {"ids": "x" * 2**20}, 413, "1,048,576"),
        ("get", {"ids": {"$array": {"dtype": "int8", "shape": [2**40, 0], "data": ""}}}, 400, "$array"),
        ("get", {"ids": {"$array": {"dtype": "O", "shape": [1], "data": "AAAAAAAAAAA="}}}, 400, "$array"),
        ("get", {"ids": {"$uuid": 1}}, 400, "$uuid"),
        ("get", {"idz": 1}, 400, "did you mean 'ids'"),
        ("get", {"ids": 1, "missing_ok": "false"}, 400, "True or False"),
        ("create_index", {"recall": {"$integer": "9" * 400}}, 400, "too large"),
        ("search", {"vector": [[1], [[1], 1]]}, 400, "vector[1] has 2 components"),
        ("open", {"dtype": "f4,("}, 400, "dtype must be"),
        ("open", {"dtype": {"$vector": {"dim": 2}}}, 400, "dtype must be"),
        ("get", {}, 400, "needs the argument 'ids'"),
        ("get", [1], 400, "must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_excessive_request_is_refused_in_both_formats(server, method, arguments, status, words):
    for content_type, write in ("application/json", json.dumps), (MESSAGEPACK, msgpack.packb):
        response = request(server, "POST", f"/db/{method}", body=write(arguments), content_type=content_type)
        assert response.status == status and words in response.json()["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"\xff",
        b"[" * 10_000,
        b"\x91" * 10_000,
        b"1" * 5000,
        b"\xdd\x7f\xff\xff\xff",
        b"\x81\x01\x01",
        b"\x81\x90\x01",
    ],
    ids=len,
)
def test_a_malformed_body_is_refused(server, body):
    for content_type in "application/json", MESSAGEPACK:
        assert request(server, "POST", "/db/count", body=body, content_type=content_type).status == 400


def test_a_body_of_unknown_length_is_cut_off(server):
    pieces = (b" " * 2**16 for _ in range(17))
    assert request(server, "POST", "/db/count", body=pieces, content_type="application/json").status == 413


def test_bodies_that_stall_are_bounded_in_size_and_time(tmp_path):
    with serving(tmp_path, body_bytes=2**17, wait_seconds=0.5) as server:
        connections = [http.client.HTTPConnection(server.url.removeprefix("http://")) for _ in range(5)]
        for connection in connections:
            connection.request("POST", "/db/open", b" " * 120_000, {"content-length": "120001"})
        assert sorted(connection.getresponse().status for connection in connections) == [400] * 4 + [503]
        for connection in connections:
            connection.close()


def test_small_bodies_of_many_values_count_as_large(tmp_path, monkeypatch):
    waiting, release, ids = [], threading.Event(), [0] * 30_000
    monkeypatch.setattr(sluicedb.Collection, "get", lambda *_, ids: waiting.append(1) or release.wait(PATIENCE))
    with serving(tmp_path, body_bytes=2**20) as server, ThreadPoolExecutor() as pool:
        call(server, "/db/open")
        slow = [pool.submit(call, server, "/db/get", ids=ids) for _ in range(4)]
        try:
            wait_until(lambda: len(waiting) == 4)
            assert refusal(request(server, "POST", "/db/get", {"ids": ids})) == (503, "ServerBusyError")
            assert call(server, "/db/count") == 0
        finally:
            release.set()
        assert all(each.result() for each in slow) and call(server, "/db/get", ids=ids)


def test_a_full_queue_is_a_quick_503(tmp_path, monkeypatch):
    waiting, release = [], threading.Event()
    monkeypatch.setattr(sluicedb.Collection, "verify", lambda _: waiting.append(1) or release.wait(PATIENCE))
    with serving(tmp_path, queue=2) as server, sluicedb.connect(f"{server.url}/db") as db, ThreadPoolExecutor() as pool:
        slow = [pool.submit(db.verify) for _ in range(2)]
        try:
            wait_until(lambda: len(waiting) == 2)
            with pytest.raises(sluicedb.ServerBusyError):
                db.count()
            assert request(server, "POST", "/db/count").headers["retry-after"] == "1"
            assert request(server, "GET", "/health").status == 200
        finally:
            release.set()
        assert all(each.result() for each in slow) and db.count() == 0


def test_an_answer_that_would_not_fit_in_memory_is_refused(tmp_path, monkeypatch):
    with serving(tmp_path) as server, sluicedb.connect(f"{server.url}/db") as db:
        db.add(range(3000), np.ones((3000, 1024), np.float32))
        monkeypatch.setattr("sluicedb.core.memory.free_host_bytes", lambda: 40_000_000)
        with pytest.raises(sluicedb.OutOfMemoryError, match="in a message"):
            db.select(vectors=True)
        response = request(server, "POST", "/db/select", {"vectors": True, "limit": 800})
        assert refusal(response) == (413, "OutOfMemoryError") and len(db.select(vectors=True, limit=800)) == 800


def test_a_read_only_server(tmp_path):
    sluicedb.open(tmp_path / "db", device="cpu").close()
    with serving(tmp_path, read_only=True) as server, sluicedb.connect(f"{server.url}/db") as db:
        with pytest.raises(sluicedb.ReadOnlyError):
            db.add(1, [1.0])
        with pytest.raises(sluicedb.PathNotFoundError):
            sluicedb.connect(f"{server.url}/new")


def test_a_fault_of_the_server_shows_no_detail(server, monkeypatch, caplog):
    monkeypatch.setattr(sluicedb.Collection, "verify", lambda _: {}["secret"])
    response = request(server, "POST", "/db/verify")
    assert refusal(response) == (500, "ServerError") and b"secret" not in response.data and "secret" in caplog.text


def test_the_commands_log_says_why_a_request_failed(server, monkeypatch, capsys):
    monkeypatch.setattr(sluicedb.Collection, "verify", lambda _: {}["the cause"])
    monkeypatch.setattr(sys.modules[main.__module__], "app", lambda *_, **__: request(server, "POST", "/db/verify"))
    main([])
    assert "KeyError: 'the cause'" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["photos", "http://127.0.0.1:8420", "http://127.0.0.1:x/db", "http://a:b@127.0.0.1/db"])
def test_a_bad_url_or_token_is_refused_before_any_request(url, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it tried to connect"))
    with pytest.raises(sluicedb.InputError, match="url must be like"):
        sluicedb.connect(url)
    with pytest.raises(sluicedb.InputError, match="token must"):
        sluicedb.connect("http://127.0.0.1:8420/db", "a\r\nheader: b")
