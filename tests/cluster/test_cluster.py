"""A sharded index on two worker processes answers as one index does, whatever happens to the workers."""

import gc
import os
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cluster_fixtures import assert_same_pairs, started, tied
from helpers import PATIENCE, WIDTH, assert_same, expected, gaussian, run_python
from partition_fixtures import recall_of, topics

from sluicedb import FormatError, Index, SluiceError
from sluicedb.cluster import ShardedIndex, ShardLost, dask_internals, placement, scatter_gather, sources, storage
from sluicedb.cluster.dask_internals import call_actor
from sluicedb.cluster.shard import Shard
from sluicedb.dense.joins import pieces as joins

pytestmark = pytest.mark.filterwarnings("ignore:Port 8787 is already in use")


@pytest.fixture(scope="module")
def cluster():
    one = Index.build(gaussian(np.random.default_rng(0), 600), device="cpu")
    one.knn_graph(3), one.pairs(0.5)  # compiled once here, or each worker would compile the kernels again
    with started(2) as client:
        yield client


@pytest.fixture
def client(cluster):
    cluster.cluster.scale(2)
    cluster.wait_for_workers(2, PATIENCE)
    return cluster


@pytest.fixture(params=["through the scheduler", "direct", "Client.run"])
def route(request, client, monkeypatch):
    """Each way in which a call reaches a shard. The last is taken with an untested release of Dask."""
    monkeypatch.setattr(client, "direct_to_workers", request.param == "direct")
    monkeypatch.setattr(dask_internals, "TESTED_RELEASES", () if request.param == "Client.run" else ("",))
    return request.param


def sharded(vectors, client, metric="cosine", **options):
    return ShardedIndex.build(vectors, metric, device="cpu", client=client, **options)


def both(vectors, client, metric="cosine", **options):
    return sharded(vectors, client, metric, **options), Index.build(vectors, metric, device="cpu")


def assert_holds(index, vectors):
    np.testing.assert_array_equal(index.gather(range(len(index))), vectors, strict=True)
    assert_same(index.search(vectors[::50], 9), expected(vectors, vectors[::50], 9, index.metric))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def actor_count(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.state.actors)).values())


def write_parquet(path, vectors, column="embedding", **options):
    lists = pa.FixedSizeListArray.from_arrays(pa.array(vectors.reshape(-1)), vectors.shape[1])
    pq.write_table(pa.table({"id": np.arange(len(vectors)), column: lists}), path, **options)


def die_in(client, address, method):
    """Make a worker's process die at once, in the middle of its next such call."""

    def arm():
        real = getattr(Shard, method)
        setattr(Shard, method, lambda *arguments: (real(*arguments), os.kill(os.getpid(), signal.SIGKILL)))

    client.run(arm, workers=[address])


@pytest.mark.parametrize(("metric", "shards"), [("cosine", None), ("dot", 7), ("l2", 3)])
def test_every_call_equals_one_index(client, rng, metric, shards):
    vectors = tied(rng, 601)
    many, one = both(vectors, client, metric, shards=shards)
    queries, mask = np.vstack([vectors[:5], gaussian(rng, 5)]), rng.random(601) < 0.5
    threshold, seen = one.search(queries[0], 30).scores[-1], one.row_set()
    seen.add([0, 300, 600])
    assert (len(many), many.dim, many.metric, many.dtype) == (601, WIDTH, metric, "float32")
    for filters in (
        {},
        {"only": mask},
        {"exclude": mask, "only": range(250, 601)},
        {"only": [600, 3, 3, 599]},
        {"exclude": seen},
        {"only": []},
    ):
        for asked, k in ((queries, 1), (queries, 10), (queries, 1000), (queries[0], 10), (queries[:0], 3)):
            assert_same(many.search(asked, k, **filters), one.search(asked, k, **filters), f"{filters}, k={k}")
        for asked, groups in ((queries, rng.integers(40, size=601)), (queries[0], np.arange(601) % 3)):
            assert_same(many.search(asked, 8, groups=groups, **filters), one.search(asked, 8, groups=groups, **filters))
        found, want = (index.search_range(queries, threshold, **filters) for index in (many, one))
        for hits, wanted in zip(found, want, strict=True):
            assert_same(hits, wanted)
        assert_same_pairs(many.pairs(threshold, **filters), one.pairs(threshold, **filters))
    assert_same(many.search_range(queries[0], threshold), one.search_range(queries[0], threshold))
    for k in (3, 1000):
        assert_same(many.knn_graph(k), one.knn_graph(k))


def test_ties_between_shards_go_to_the_lower_row(client):
    index = sharded(np.ones((1000, WIDTH)), client, shards=5)
    np.testing.assert_array_equal(index.search(np.ones(WIDTH), 450).ids, np.arange(450))
    np.testing.assert_array_equal(index.knn_graph(3).ids[[0, 2, 999]], [[1, 2, 3], [0, 1, 3], [0, 1, 2]])


def test_work_in_many_small_pieces_gives_the_same(client, rng, monkeypatch):
    monkeypatch.setattr(scatter_gather, "MESSAGE_COMPONENTS", 40 * WIDTH)
    monkeypatch.setattr(sources, "PIECE_BYTES", 200 * WIDTH)
    vectors, mask = tied(rng, 200), rng.random(200) < 0.6
    many, one = both([vectors[:90], vectors[90:91], vectors[91:]], client, shards=3)
    assert_same(many.search(vectors, 5, exclude=mask), one.search(vectors, 5, exclude=mask))
    assert_same(many.knn_graph(4), one.knn_graph(4))
    assert_same(many.search_range(vectors, 0.2)[-1], one.search_range(vectors, 0.2)[-1])
    for filters in ({}, {"only": mask, "exclude": range(50, 130)}):
        assert_same_pairs(many.pairs(-np.inf, **filters), one.pairs(-np.inf, **filters))
    assert sum(len(piece.left) for piece in many.pair_batches(0.2)) == len(one.pairs(0.2).left)


def test_a_shard_with_very_many_hits_sends_them_in_pieces(client, rng):
    def set_piece_hits(hits):
        joins.PIECE_HITS = hits

    many, one = both(tied(rng, 200), client)
    client.run(set_piece_hits, 1000)
    try:
        assert max(len(piece.left) for piece in many.pair_batches(-1)) <= 2000
        assert_same_pairs(many.pairs(-1), one.pairs(-1))
    finally:
        client.run(set_piece_hits, joins.PIECE_HITS)


def test_fewer_rows_than_workers(client, rng):
    vector = gaussian(rng, 1)
    many, one = both(vector, client)
    assert [shard.rows for shard in many.shards()] == [range(1)]
    assert_same(many.search(vector, 5), one.search(vector, 5))
    assert_same(many.knn_graph(5), one.knn_graph(5))
    assert_same_pairs(many.pairs(-1), one.pairs(-1))


def test_tensors_in_give_tensors_out(client, rng, torch):
    vectors = torch.as_tensor(tied(rng, 100))
    many, one = both(vectors, client)
    hits = many.search(vectors[:3], 4, exclude=torch.arange(100) % 2 == 0)
    assert isinstance(hits.ids, torch.Tensor) and isinstance(many.search_range(vectors[0], 0.9).ids, torch.Tensor)
    assert_same(hits, one.search(vectors[:3], 4, exclude=range(0, 100, 2)))


@pytest.mark.parametrize(("release", "supported"), [("2026.11.0", True), ("2026.11.3", True), ("2027.1.0", False)])
def test_private_messages_go_only_to_tested_releases_of_dask(client, rng, monkeypatch, release, supported):
    sent = []
    monkeypatch.setattr("distributed.__version__", release)
    monkeypatch.setattr(dask_internals, "call_actor", lambda *message: sent.append(message) or call_actor(*message))
    vectors = tied(rng, 100)
    assert_holds(sharded(vectors, client), vectors)
    assert bool(sent) == supported


def test_errors_come_back_and_shards_are_freed_by_any_route(client, rng, route):
    vectors = gaussian(rng, 10)
    sharded(vectors, client).close()
    vectors[7, 0] = np.nan
    with pytest.raises(ValueError, match=r"vectors\[7\] holds NaN"):
        sharded(vectors, client)
    gc.collect()
    eventually(lambda: not actor_count(client))


def test_many_threads_search_at_once(client, rng, route):
    vectors = tied(rng, 500)
    many, one = both(vectors, client)
    with ThreadPoolExecutor(6) as pool:
        for row, hits in enumerate(pool.map(many.search, vectors[:30])):
            assert_same(hits, one.search(vectors[row]))


def test_a_shard_that_its_worker_no_longer_has_is_loaded_again(client, rng, route):
    vectors = tied(rng, 100)
    index = sharded(vectors, client)
    locations = index._shards._locations
    locations[0] = locations[0]._replace(address=locations[1].address)  # as when a worker restarts on its old port
    assert_holds(index, vectors)


def test_ctrl_c_stops_a_call_and_the_index_goes_on(client, rng):
    def hold_next_search():
        def held_up(*arguments):
            Shard.search = real
            os.kill(parent, signal.SIGINT)
            Shard.go_on.wait(PATIENCE)

        real, Shard.search, Shard.go_on = Shard.search, held_up, threading.Event()

    vectors, parent = tied(rng, 100), os.getpid()
    index = sharded(vectors, client, shards=1)
    address, handler = index.shards()[0].worker, signal.signal(signal.SIGINT, signal.default_int_handler)
    client.run(hold_next_search, workers=[address])
    try:
        with pytest.raises(KeyboardInterrupt):
            index.knn_graph(3)
    finally:
        signal.signal(signal.SIGINT, handler)
        client.run(lambda: Shard.go_on.set(), workers=[address])
    assert_holds(index, vectors)


def test_workers_read_their_own_rows_from_files(client, rng, tmp_path, monkeypatch):
    vectors = tied(rng, 700)
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    np.save("first.npy", np.asfortranarray(vectors[:100], ">f8"))
    write_parquet("parts/2.parquet", vectors[100:500], row_group_size=64)
    write_parquet("parts/3.parquet", vectors[:0])
    write_parquet("parts/10.parquet", vectors[500:], "vector")
    assert_holds(sharded(["first.npy", Path("parts")], client, shards=3), vectors)

    write_parquet("named.parquet", vectors, "clip")
    index = sharded("named.parquet", client, column="clip", vectors_on="disk")
    assert_holds(index, vectors)
    assert len({shard.worker for shard in index.shards()}) == 2
    assert {(shard.device, shard.memory.vectors_on) for shard in index.shards()} == {("cpu", "disk")}


def test_a_stream_may_reuse_its_buffer(client, rng):
    vectors, buffer = tied(rng, 90), np.empty((30, WIDTH), np.float32)
    assert_holds(sharded((np.add(part, 0, out=buffer) for part in np.split(vectors, 3)), client), vectors)


def test_saved_shards_reopen_in_any_number(client, rng, tmp_path):
    vectors, folder = tied(rng, 500), tmp_path / "данные 検索"
    sharded(vectors, client, "l2", shards=3).save(folder)
    (folder / "notes.txt").write_text("mine")
    for shards in (1, None, 5):
        index = ShardedIndex.load(folder, "cpu", client=client, shards=shards)
        assert (index.metric, len(index.shards())) == ("l2", shards or 2)
        assert_holds(index, vectors)
        index.save(folder)
        assert len(list(folder.iterdir())) == (shards or 2) + 2
    client.cancel([location.actor for location in index._shards._locations.values()])
    assert_holds(index, vectors)  # from the files that replaced those it was loaded from


@pytest.mark.slow
def test_partitioned_shards_get_the_recall_and_keep_their_lists(client, rng, tmp_path):
    vectors, queries = topics(rng, 60_000), topics(rng, 500)
    index, one = both(vectors, client)
    one.partition()
    one.search(queries, recall=0.8)  # compiled once here
    exact, before = one.search(queries).ids, index.shards()[0].memory.sketches
    np.testing.assert_array_equal(index.search(queries, recall=0.8).ids, exact)
    index.partition()
    assert index.shards()[0].memory.sketches > before
    found = index.search(queries, recall=0.8)
    assert 0.79 <= recall_of(found.ids, exact) < 1
    np.testing.assert_array_equal(index.search(queries).ids, exact)
    assert 0.79 <= recall_of(index.knn_graph(3, recall=0.8).ids, one.knn_graph(3).ids) < 1
    some, every = (set(zip(*each, strict=True)) for each in (index.pairs(0.88, recall=0.8), one.pairs(0.88)))
    assert some < every and len(some) >= 0.79 * len(every)
    client.cancel([index._shards._locations[0].actor])
    assert_same(index.search(queries, recall=0.8), found)

    index.save(tmp_path)
    spans = storage.read_manifest(str(tmp_path))[2]
    assert storage.file_with_rows(spans, range(30_000, 60_000)) == spans[1].source
    assert len(storage.read_partition(spans[1].source, storage.PartitionSettings(None))[1].labels) == 30_000
    assert storage.read_partition(spans[1].source, storage.PartitionSettings(9)) is None
    assert_same(ShardedIndex.load(tmp_path, "cpu", client=client).search(queries, recall=0.8), found)
    whole = ShardedIndex.load(tmp_path, "cpu", client=client, shards=1)
    assert_same(whole.search(queries, recall=0.8), one.search(queries, recall=0.8))
    for call in lambda: index.partition(0), lambda: index.search(queries, recall=2):
        with pytest.raises(ValueError, match=r"lists|recall"):
            call()


def test_a_save_goes_home_and_removes_only_what_a_killed_one_left(client, rng, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    vectors, folder = tied(rng, 50), tmp_path / "saved"
    (index := sharded(vectors, client)).save("~/saved")
    ended = run_python("from sluicedb.cluster import storage; print(storage.new_save_token())")
    killed, running = (folder / f"{token}-0.sluice" for token in (ended, storage.new_save_token()))
    killed.touch()
    running.touch()
    index.save("~/saved")
    assert running.exists() and not killed.exists()
    assert_holds(ShardedIndex.load("~/saved", "cpu", client=client), vectors)
    with pytest.raises(ValueError, match="s3://bucket/x"):
        index.save("s3://bucket/x")


def test_the_first_format_opens(client):
    """`shards-1` is these rows, saved in three shards."""
    index = ShardedIndex.load(Path(__file__).parents[1] / "data" / "shards-1", "cpu", client=client)
    assert (index.metric, len(index)) == ("l2", 20)
    assert_holds(index, (np.arange(20 * 6).reshape(20, 6) ** 2 % 251).astype(np.float32) / 16)


def test_narrow_vectors_keep_their_type(client, rng, tmp_path):
    vectors = tied(rng, 50, "bfloat16")
    sharded(vectors, client, shards=1).save(tmp_path)
    index = ShardedIndex.load(tmp_path, "cpu", client=client)
    np.testing.assert_array_equal(index.gather(range(50)), vectors, strict=True)


def test_a_shard_is_read_from_the_middle_of_a_saved_file(client, rng, tmp_path):
    def set_chunk(size):
        from sluicedb.core import vectors

        vectors.CHUNK_BYTES, before = size, vectors.CHUNK_BYTES
        return before

    vectors = tied(rng, 500)
    index, (before, _) = sharded(vectors, client, shards=1), client.run(set_chunk, 20_000).values()
    try:
        index.save(tmp_path)
    finally:
        client.run(set_chunk, before)
    assert_holds(ShardedIndex.load(tmp_path, "cpu", client=client, shards=3), vectors)


def test_damage_is_reported_and_a_failed_save_changes_nothing(client, rng, tmp_path):
    vectors, folder = tied(rng, 100), tmp_path / "saved"
    index = sharded(vectors, client)
    index.save(folder)
    files = sorted(folder.iterdir())

    def fail_once():
        def full(shard, path):
            Shard.save = real
            raise OSError("No space left on device")

        real, Shard.save = Shard.save, full

    client.run(fail_once, workers=[index.shards()[1].worker])
    with pytest.raises(OSError, match="No space left"):
        index.save(folder)
    assert sorted(folder.iterdir()) == files
    for file in files:
        whole = file.read_bytes()
        for broken in (whole[:-3], whole[:-1] + bytes([whole[-1] ^ 1])):
            file.write_bytes(broken)
            with pytest.raises(FormatError, match=file.name):
                ShardedIndex.load(folder, "cpu", client=client)
        file.write_bytes(whole)
    assert_holds(ShardedIndex.load(folder, "cpu", client=client), vectors)
    with pytest.raises(FileNotFoundError, match="no sharded index"):
        ShardedIndex.load(tmp_path, client=client)
    (tmp_path / "manifest").write_text("mine")
    with pytest.raises(FileExistsError):
        index.save(tmp_path)


def test_bad_calls_raise_what_one_index_raises(client, rng):
    vectors = tied(rng, 100)
    many, one = both(vectors, client)
    for call in (
        lambda index: index.search(np.vstack([vectors, np.zeros(WIDTH)])),
        lambda index: index.search(vectors[:, 1:]),
        lambda index: index.search(vectors, 0),
        lambda index: index.search(vectors, only=[3, 100]),
        lambda index: index.search(vectors, exclude=np.ones(50, bool)),
        lambda index: index.search(vectors, exclude=np.ones(100, int)),
        lambda index: index.search(vectors, groups=np.ones(50, int)),
        lambda index: index.search_range(vectors, "1"),
        lambda index: index.pair_batches(np.nan),
        lambda index: index.pair_batches(0.5, only=[-1]),
        lambda index: index.knn_graph(0),
        lambda index: index.gather([100]),
    ):
        with pytest.raises((ValueError, TypeError, IndexError)) as want:
            call(one)
        with pytest.raises(want.type, match=re.escape(str(want.value))):
            call(many)


def test_bad_sources_are_refused_and_leave_nothing_behind(client, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vectors = gaussian(rng, 100)
    vectors[77, 3] = np.nan
    np.save("nan.npy", vectors)
    np.save("narrow.npy", vectors[:, :9])
    np.save("half.npy", vectors.astype(np.float16))
    np.save("objects.npy", np.array([[1.0]], object))
    write_parquet("named.parquet", vectors, "clip")
    pq.write_table(pa.table({"vector": [[1.0, 2.0], [1.0, 2.0], [3.0, 4.0], None]}), "null.parquet")
    pq.write_table(pa.table({"vector": [[1.0, 2.0], [3.0]]}), "ragged.parquet")
    Path("text.parquet").write_text("not Parquet")
    for source, options, kind, message in (
        (vectors, {}, ValueError, r"vectors\[77\] holds NaN"),
        ("nan.npy", {}, ValueError, r"vectors\[77\] holds NaN"),
        (["nan.npy", "narrow.npy"], {}, ValueError, "narrow.npy has vectors of 9 components"),
        (["half.npy", "nan.npy"], {}, ValueError, "pass dtype"),
        ("objects.npy", {}, ValueError, "not a .npy file of numbers"),
        ("absent.npy", {}, FileNotFoundError, "absent.npy"),
        ("named.parquet", {}, ValueError, "pass column= with one of .*clip"),
        ("null.parquet", {}, ValueError, "row 4 of .*null.parquet has no vector"),
        ("ragged.parquet", {}, ValueError, "ragged.parquet"),
        ("text.parquet", {}, ValueError, "text.parquet"),
        (vectors[:0], {}, ValueError, "no rows"),
        (vectors[:5], {"shards": 0}, ValueError, "shards"),
        (vectors[:5], {"vectors_on": "tape"}, ValueError, "vectors_on"),
    ):
        with pytest.raises(kind, match=message):
            sharded(source, client, **options)
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        sharded(vectors, "an address")
    gc.collect()
    eventually(lambda: not actor_count(client))


def test_shards_are_freed_with_their_index_or_its_client(client, rng):
    def watch(dask_worker):
        dask_worker.watched = weakref.WeakSet(actor._shard for actor in dask_worker.state.actors.values())

    vectors = gaussian(rng, 10)
    gc.collect()
    eventually(lambda: not actor_count(client))
    with sharded(vectors, client) as index:
        assert actor_count(client) == 2
        client.run(watch)
    eventually(lambda: not any(client.run(lambda dask_worker: len(dask_worker.watched)).values()))
    with pytest.raises(ValueError, match="closed"):
        index.search(vectors)

    sharded(vectors, client)
    eventually(lambda: not actor_count(client))

    with type(client)(client.cluster, set_as_default=False) as other:
        index = sharded(vectors, other)
    eventually(lambda: not actor_count(client))
    with pytest.raises(RuntimeError, match="client is closed"):
        index.search(vectors)


def test_the_index_opens_no_port_and_the_cluster_only_loopback_ones(client, rng):
    def listening():
        pids = [os.getpid(), *client.run(os.getpid).values()]
        return {c.laddr for pid in pids for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}

    before = listening()
    index = sharded(gaussian(rng, 10), client)
    index.knn_graph(2)
    assert listening() == before and {address.ip for address in before} == {"127.0.0.1"}


def test_a_shard_that_would_get_its_worker_killed_is_refused(client, rng):
    def set_limit(limit, dask_worker):
        dask_worker.memory_manager.memory_limit, before = limit, dask_worker.memory_manager.memory_limit
        return before

    before = max(client.run(set_limit, 2**30).values())
    try:
        with pytest.raises(MemoryError, match="memory_limit"):
            sharded(np.broadcast_to(gaussian(rng, 1), (6_000_000, WIDTH)), client)
    finally:
        client.run(set_limit, before)


def test_a_worker_killed_mid_query_costs_no_hit_and_a_changed_source_raises(client, rng, tmp_path):
    vectors = tied(rng, 600)
    for name in ("kept", "changed", "gone"):
        np.save(tmp_path / f"{name}.npy", vectors)
    kept, changed, gone = (sharded(tmp_path / f"{name}.npy", client) for name in ("kept", "changed", "gone"))
    array = vectors.copy()
    from_array, from_changed_array = sharded(vectors, client), sharded(array, client)
    array[-1, 0] += 1
    np.save(tmp_path / "changed.npy", array)
    (tmp_path / "gone.npy").unlink()

    victim = kept.shards()[1].worker
    die_in(client, victim, "search")
    assert_same(kept.search(vectors[:40], 10), expected(vectors, vectors[:40], 10, "cosine"))
    assert victim not in client.nthreads()
    assert_holds(from_array, vectors)
    for index, why in ((changed, "has changed"), (from_changed_array, "has changed"), (gone, "gone.npy")):
        with pytest.raises(ShardLost, match=why):
            index.search(vectors[0])
    np.save(tmp_path / "gone.npy", vectors)
    assert_holds(gone, vectors)

    client.wait_for_workers(2, PATIENCE)  # its nanny starts another
    kept.rebalance()
    assert {shard.worker for shard in kept.shards()} == set(client.nthreads())
    assert sorted(each.local_rank for each in placement.running_workers(kept._shards.caller).values()) == [0, 1]
    assert_holds(kept, vectors)


def test_a_worker_killed_mid_query_costs_no_hit_on_the_public_route(client, rng, monkeypatch):
    monkeypatch.setattr(dask_internals, "TESTED_RELEASES", ())
    vectors = tied(rng, 100)
    index = sharded(vectors, client)
    die_in(client, victim := index.shards()[1].worker, "search")
    assert_holds(index, vectors)
    assert victim not in client.nthreads()


def test_a_worker_killed_while_loading_and_then_none_left(client, rng, monkeypatch):
    monkeypatch.setattr(client, "direct_to_workers", True)
    vectors, victim = tied(rng, 300), max(client.nthreads())
    die_in(client, victim, "fill")
    index = sharded(vectors, client)
    assert victim not in {shard.worker for shard in index.shards()}
    assert_holds(index, vectors)

    client.wait_for_workers(2, PATIENCE)
    monkeypatch.setattr(placement, "WORKER_WAIT_SECONDS", 0)
    client.cluster.scale(0)
    eventually(lambda: not client.nthreads())
    with pytest.raises(ShardLost, match="the cluster has none") as lost:
        index.search(vectors[0])
    assert isinstance(lost.value, SluiceError) and isinstance(lost.value, RuntimeError)


@pytest.mark.parametrize(("metric", "dtype"), [("hamming", None), ("l2", "int8")])
def test_bytes_and_bits_are_sharded_and_saved(client, rng, tmp_path, metric, dtype):
    vectors = rng.integers(128, size=(300, 6), dtype=np.uint8)
    many, one = both(vectors, client, metric, dtype=dtype)
    many.save(tmp_path / "index")
    many, threshold = ShardedIndex.load(tmp_path / "index", "cpu", client=client), one.search(vectors[0]).scores[-1]
    with pytest.raises(ValueError, match="always searched exactly"):
        many.partition()
    assert_holds(many, vectors.astype(dtype or "uint8"))
    assert_same(many.knn_graph(3), one.knn_graph(3))
    assert_same_pairs(many.pairs(threshold), one.pairs(threshold))
