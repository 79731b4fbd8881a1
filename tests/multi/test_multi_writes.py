"""Building a multi-vector index, changing it, and its file."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import mask_of
from multi_kit import assert_maxsim, matrices

import sluicedb as sdb
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.files.container import saving
from sluicedb.multi import index as index_module
from sluicedb.multi import storage, version

RELEASED = Path(__file__).parents[1] / "data" / "multi-1.sluice"  # written once, and never again


def stored(index, rows=None):
    return [each.tolist() for each in index.get(range(index.row_count) if rows is None else rows)]


def test_documents_come_in_any_form(rng, torch, monkeypatch):
    monkeypatch.setattr(index_module, "STREAMED_DOCUMENTS", 2)
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    documents = matrices(rng, 5, dim=3)
    lists, tensors = [each.tolist() for each in documents], list(map(torch.from_numpy, documents))
    column = pa.array(lists, pa.list_(pa.list_(pa.float32(), 3)))
    for given in (
        tuple(documents), iter(documents), lists, tensors, [*tensors[:2], *lists[2:]], column, column.to_pandas(),
        pa.chunked_array([column[:2], column[2:]]), polars.Series(lists), pandas.Series(documents),
        torch.nested.nested_tensor(tensors, layout=torch.jagged), dict(enumerate(documents)).values(),
    ):  # fmt: skip
        assert stored(sdb.MultiVectorIndex.build(given, device="cpu")) == lists, type(given)
    cube = rng.standard_normal((4, 2, 3), np.float32)
    assert stored(sdb.MultiVectorIndex.build(cube, device="cpu")) == cube.tolist()
    assert stored(sdb.MultiVectorIndex.build(cube[0], device="cpu")) == cube[:1].tolist()


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([[[1, 0]], [[1, 0], [np.nan, 0]]], r"documents\[1\]\[1\] holds NaN. Nothing was added"),
        ([[1, 0], [7e4, 0]], r"documents\[1\] holds 70000.0, beyond float16"),
        ([[[1, 0]], np.empty((0, 2))], r"documents\[1\] has no rows"),
        ([[[1, 0]], None], r"documents\[1\] is missing"),
        (pa.array([[[1, 0]], None]), r"documents\[1\] is missing"),
        (pa.array([[[1, 0]], [[1, 0], [1]]]), r"documents\[1\]\[1\] has 1 components"),
        ([[[1, 0]], [[1, 0, 0]]], r"documents\[1\] must be a matrix of shape \(rows, 2\)"),
        ("text", "documents must be a matrix or a sequence of matrices"),
    ],
)
def test_a_bad_document_is_named_and_nothing_is_added(documents, message):
    index = sdb.MultiVectorIndex.build([[[1, 2]]], dtype="float16", device="cpu")
    with pytest.raises(sdb.SluiceError, match=message):
        index.add(documents)
    assert index.add([[3, 4], [5, 6]]) == range(1, 2)
    assert stored(index) == [[[1, 2]], [[3, 4], [5, 6]]]


def test_building_refuses_what_it_would_have_to_guess_or_round(monkeypatch):
    monkeypatch.setattr(index_module, "STREAMED_DOCUMENTS", 2)
    half = np.ones((1, 2), np.float16)
    for documents, message in (
        ([], "width is unknown"),
        ([half, half.astype(np.float32)], r"documents\[1\] is float32, but the first was float16"),
        (iter([half] * 3 + [half * np.inf]), r"documents\[3\]\[0\] holds infinity"),
        (iter([half] * 3 + [half.T]), r"documents\[3\] must be a matrix"),
    ):
        with pytest.raises(sdb.InputError, match=message):
            sdb.MultiVectorIndex.build(documents, device="cpu")


@pytest.mark.compiled
def test_a_random_history(device, rng, monkeypatch):
    monkeypatch.setattr(version, "CHUNK_BYTES", 10_000)
    index, documents, live, past = sdb.MultiVectorIndex(20, "l2", device=device), [], [], []
    queries = matrices(rng, 2)
    for step in range(24):
        if step % 3 < 2:
            new = matrices(rng, rng.integers(1, 70), longest=30)
            assert index.add(new) == range(len(documents), len(documents) + len(new))
            live, documents = [*live, *range(len(documents), len(documents) + len(new))], documents + new
        else:
            gone = rng.choice(live, len(live) if step == 11 else rng.integers(len(live)), replace=False)
            index.remove(gone)
            live = sorted({*live} - {*gone})
        past.append((index.snapshot(), documents, live))
    for snapshot, documents, live in past:
        assert (len(snapshot), stored(snapshot, live)) == (len(live), [documents[row].tolist() for row in live])
        assert_maxsim(snapshot.search(queries, 3), documents, queries, 3, "l2", mask_of(live, len(documents)))
    assert index._version.vectors.slots <= 1.5 * index.vector_count


def test_a_removed_row_stays_removed(rng):
    index = sdb.MultiVectorIndex.build(matrices(rng, 3), device="cpu")
    index.remove([1, 1])
    for call in index.remove, index.get:
        with pytest.raises(sdb.NotFoundError, match="row 1 has been removed"):
            call([0, 1])
        with pytest.raises(sdb.RowIndexError):
            call([3])
    assert len(index) == 2
    index.remove([0, 2])
    with pytest.raises(sdb.NotFoundError):
        index.get([0])


def test_a_write_without_memory_for_the_sketch_changes_nothing(rng, monkeypatch):
    documents, queries = matrices(rng, 90), matrices(rng, 1)
    index = sdb.MultiVectorIndex.build(documents, device="cpu")
    monkeypatch.setattr(version, "add_sketches", lambda backend, table, *_, **__: table)
    with pytest.raises(sdb.OutOfMemoryError):
        index.add(documents)
    index.remove(range(60))  # which would otherwise move the rest
    assert_maxsim(index.search(queries, 3), documents, queries, 3, "dot", np.arange(90) >= 60)


@pytest.mark.compiled
def test_searches_run_while_another_thread_writes(device, rng):
    documents, queries = matrices(rng, 400), matrices(rng, 2)
    index = sdb.MultiVectorIndex.build(documents[:100], device=device)

    def search(_):
        snapshot = index.snapshot()
        return len(snapshot), snapshot.search(queries)

    with ThreadPoolExecutor(3) as pool:
        found = pool.map(search, range(20))
        for start in range(100, 400, 20):
            index.add(documents[start : start + 20])
        for count, hits in found:
            assert_maxsim(hits, documents[:count], queries, 10, "dot")


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_file_keeps_the_documents_and_their_rows(device, rng, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(version, "CHUNK_BYTES", 3000)
    documents, queries = matrices(rng, 40, dtype=numpy_dtype(dtype)), matrices(rng, 2)
    index = sdb.MultiVectorIndex.build(documents, "l2", device=device)
    index.remove([0, 7, 39])
    index.save(tmp_path / "index")
    loaded = sdb.MultiVectorIndex.load(tmp_path / "index", device)
    assert (len(loaded), loaded.row_count, loaded.dtype, loaded.metric) == (37, 40, dtype, "l2")
    assert_maxsim(loaded.search(queries, 40), documents, queries, 40, "l2", ~mask_of([0, 7, 39], 40))
    assert loaded.add(documents[0]) == range(40, 41)
    sdb.MultiVectorIndex(3, device=device).save(tmp_path / "index")
    assert sdb.MultiVectorIndex.load(tmp_path / "index", device).dim == 3


@pytest.mark.oldest
def test_multi_format_1():
    index = sdb.MultiVectorIndex.load(RELEASED, device="cpu")
    assert (len(index), index.row_count, index.dtype) == (2, 3, "float16")
    assert stored(index, [0, 2]) == [[[1, 0], [0, 2]], [[1, 1], [-1, 0], [0.5, 0]]]
    hits = index.search([[3, 0], [0, 1]])
    assert (hits.ids.tolist(), hits.scores.tolist()) == ([0, 2], [5, 4])


def test_any_damage_to_a_file_is_reported(tmp_path):
    data, path = RELEASED.read_bytes(), tmp_path / "index"
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(sdb.FormatError):
                sdb.MultiVectorIndex.load(path, device="cpu")


@pytest.mark.parametrize(
    ("rows", "lengths", "vectors"),
    [([1, 0], [1, 1], [1, 1]), ([0, 2], [1, 1], [1, 1]), ([0, 1], [3, -1], [1, 1]), ([0, 1], [1, 1], [1, np.nan])],
)
def test_blocks_that_pass_their_checksums_are_still_checked(tmp_path, rows, lengths, vectors):
    header = {"dim": 1, "metric": "dot", "dtype": "float32", "rows": 2, "row_count": 2, "vectors": 2}
    with saving(tmp_path / "index", storage.FORMAT, header) as blocks:
        for array in np.int32(rows), np.int32(lengths), np.float32(vectors):
            blocks.write(array)
    with pytest.raises(sdb.FormatError, match="is damaged"):
        sdb.MultiVectorIndex.load(tmp_path / "index", device="cpu")


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_stream_may_fill_one_buffer_again_and_again(monkeypatch, as_tensor):
    monkeypatch.setattr(index_module, "STREAMED_DOCUMENTS", 2)
    buffer = (pytest.importorskip("torch") if as_tensor else np).zeros((3, 2))

    class Loader:
        def __iter__(self):
            for rows in 1, 2, 3:
                buffer[:] = rows
                yield buffer[:rows]

    index = sdb.MultiVectorIndex.build(Loader(), device="cpu")
    index.add(iter(Loader()))
    assert stored(index) == [[[rows, rows]] * rows for rows in (1, 2, 3)] * 2


@pytest.mark.parametrize("matrices_first", [0, 2])
def test_vectors_in_a_stream_are_not_taken_for_a_document(monkeypatch, matrices_first):
    monkeypatch.setattr(index_module, "STREAMED_DOCUMENTS", 2)
    with pytest.raises(ValueError, match=rf"documents\[{matrices_first}\] must be a matrix"):
        sdb.MultiVectorIndex.build(iter([np.eye(2)] * matrices_first + list(np.eye(2))), device="cpu")


def test_vectors_beside_a_missing_matrix_are_not_taken_for_one(tmp_path):
    with sdb.open(tmp_path, device="cpu", vectors={"words": sdb.Vector(2, multi=True)}) as db:
        for given in [None, [1, 2]], [None, [1, 2], [3, 4]], pa.array([None, [1, 2]]):
            with pytest.raises(ValueError, match=r"vectors\['words'\]\[1\] must be a matrix"):
                db.add(range(len(given)), {"words": given})
        assert len(db) == 0
