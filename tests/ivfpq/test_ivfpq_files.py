"""Saved indexes, and the page of the docs."""

import json

import numpy as np
import pytest
from helpers import DTYPES, assert_same
from ivfpq_kit import PARTS, blobs

from sluicedb import IVFPQ, FormatError, Index
from sluicedb.core.files.container import BlockReader, BlockWriter
from sluicedb.ivfpq.storage import FORMAT

HEADER, CENTROIDS, CODEBOOKS, ROWS, LISTS, CODES, VECTORS = range(7)


@pytest.fixture
def path(rng, tmp_path):
    IVFPQ.build(blobs(rng, 40), "l2", 2, PARTS, 4, device="cpu").save(tmp_path / "index")
    return tmp_path / "index"


def rewrite(path, change):
    """Change the blocks of a file, and give them the right checksums."""
    with path.open("rb") as file:
        reader, blocks = BlockReader(file, FORMAT), []
        while reader.left:
            blocks.append(reader.read())
    change(blocks)
    with path.open("wb") as file:
        writer = BlockWriter(file, FORMAT)
        for block in blocks:
            writer.write(block)


def rewrite_header(path, fields):
    def change(blocks):
        blocks[HEADER] = np.frombuffer(json.dumps(json.loads(blocks[HEADER].tobytes()) | fields).encode(), np.uint8)

    rewrite(path, change)


@pytest.mark.compiled
@pytest.mark.parametrize(("dtype", "keep_vectors"), [("float32", False), ("float16", True), ("bfloat16", True)])
def test_a_loaded_index_carries_on_where_it_was(device, rng, tmp_path, monkeypatch, dtype, keep_vectors):
    monkeypatch.setattr("sluicedb.core.vectors.CHUNK_BYTES", 10_000)
    rows = blobs(rng, 1003).astype(DTYPES[dtype])
    index = IVFPQ.build(rows, "l2", 8, PARTS, keep_vectors=keep_vectors, device=device)
    for gone in ([1002], range(1, 900), [0, *range(900, 1002), *range(1003, 1013)]):
        index.remove(gone)
        index.save(tmp_path / "index")
        loaded = IVFPQ.load(tmp_path / "index", device)
        assert repr(loaded) == repr(index)
        assert loaded.add(rows[:5]) == index.add(rows[:5])
        assert_same(loaded.search(rows[:5], exclude=[3]), index.search(rows[:5], exclude=[3]))
        with pytest.raises(KeyError, match="removed"):
            loaded.remove(gone)


@pytest.mark.compiled
def test_a_loaded_index_is_still_tuned(device, rng, tmp_path):
    index, queries = IVFPQ.build(blobs(rng, 5000), "l2", 64, PARTS, device=device), blobs(rng, 200)
    index.tune(0.8)
    for write in lambda: None, lambda: index.remove(range(0, 5000, 2)), lambda: index.add(blobs(rng, 500)):
        write()
        index.save(tmp_path / "index")
        loaded = IVFPQ.load(tmp_path / "index", device)
        assert (loaded.probes, loaded.refine) == (index.probes, index.refine)
        for k in 1, 10, 200:
            assert_same(loaded.search(queries, k), index.search(queries, k))


def test_settings_that_were_saved_without_their_tuning_are_not_trusted(rng, tmp_path):
    rows, queries, path = blobs(rng, 3000), blobs(rng, 100), tmp_path / "index"
    IVFPQ.build(rows, "l2", 64, PARTS, device="cpu").save(path)
    rewrite_header(path, {"probes": 1, "refine": 1})
    loaded, true = IVFPQ.load(path, "cpu"), Index.build(rows, "l2", device="cpu").search(queries)
    assert_same(loaded.search(queries), true)
    assert (loaded.search(queries, probes=loaded.probes).ids != true.ids).any()
    loaded.save(path)
    assert_same(IVFPQ.load(path, "cpu").search(queries), true)


def test_damage_anywhere_is_reported(path):
    sound = path.read_bytes()
    for at in range(0, len(sound), 97):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(FormatError):
                IVFPQ.load(path, "cpu")


@pytest.mark.parametrize(
    "fields",
    [
        {"rows": 2**31 - 1, "row_count": 2**31 - 1},
        {"rows": 39},
        {"row_count": 39},
        {"lists": 10**12},
        {"bits": 10**12},
        {"subvectors": 0},
        {"refine": -1},
        {"kept": False},
        {"dim": "22"},
        {"probing": []},
        {"tuned": None},
        {"tuned": {"levels": [[1, 0, 4, None]], "row_count": 40, "sizes": [40, 40]}},
        {"tuned": {"levels": [[1, 1, 4]], "row_count": 40, "sizes": [40, 40]}},
        {"tuned": {"levels": [], "row_count": 41, "sizes": [40, 40]}},
        {"tuned": {"levels": [], "row_count": 40, "sizes": [40]}},
    ],
    ids=str,
)
def test_a_wrong_header_is_refused(path, fields):
    rewrite_header(path, fields)
    with pytest.raises(FormatError, match="is damaged"):
        IVFPQ.load(path, "cpu")


@pytest.mark.parametrize(
    ("block", "value"), [(CENTROIDS, np.nan), (CODEBOOKS, np.inf), (ROWS, 1), (ROWS, -1), (LISTS, 2), (VECTORS, np.nan)]
)
def test_wrong_contents_are_refused(path, block, value):
    rewrite(path, lambda blocks: blocks[block].view(np.int32 if isinstance(value, int) else np.float32).put(0, value))
    with pytest.raises(FormatError, match="is damaged"):
        IVFPQ.load(path, "cpu")


def test_the_two_kinds_of_file_are_told_apart(path):
    with pytest.raises(FormatError, match="not a sluicedb index"):
        Index.load(path, "cpu")
    Index.build(np.eye(3), device="cpu").save(path)
    with pytest.raises(FormatError, match="not a sluicedb IVFPQ index"):
        IVFPQ.load(path, "cpu")
