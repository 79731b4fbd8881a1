"""Readers, writers and pipes."""

import io
import os
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import faiss_kit as kit
import numpy as np
import pytest
from faiss_kit import filled
from helpers import PATIENCE, gaussian

import sluicedb
import sluicedb.faiss as faiss


def as_bytes(index):
    return faiss.serialize_index(index).tobytes()


@pytest.fixture
def index(rng):
    return filled(faiss, "IDMap,IVF6,Flat", gaussian(rng, 500))  # more than a pipe holds


@pytest.mark.parametrize("most", [3, 10**9])
@pytest.mark.parametrize("wrapped", [lambda reader: reader, faiss.BufferedIOReader])
def test_a_reader_takes_the_index_and_no_byte_more(wrapped, most, rng):
    descriptions = kit.PLAIN + kit.MAPPED
    indexes = [filled(faiss, description, gaussian(rng, 40)) for description in descriptions]
    indexes[2].set_direct_map_type(faiss.DirectMap.Hashtable)
    files = [as_bytes(each) for each in [*indexes, *(faiss.index_factory(kit.D, text) for text in descriptions)]]
    stream = io.BytesIO(b"".join(data + b"between" for data in files))
    reader = wrapped(faiss.PyCallbackIOReader(lambda size: stream.read(min(size, most))))
    for data in files:
        assert as_bytes(faiss.read_index(reader)) == data
        assert reader.read_bytes(7) == b"between"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("by_path", [False, True])
def test_an_index_is_read_from_a_pipe_that_stays_open(by_path, index, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(2) as pool, path.open("r+b", buffering=0) as pipe:
        pool.submit(lambda: (faiss.write_index(index, path), pipe.write(b"tail")))
        reading = pool.submit(faiss.read_index, path if by_path else faiss.PyCallbackIOReader(pipe.read))
        assert as_bytes(reading.result(PATIENCE)) == as_bytes(index) and pipe.read(4) == b"tail"
    assert path.is_fifo()


def test_a_stream_that_ends_early_or_claims_too_much_is_refused(index):
    data = as_bytes(index)
    for damaged in data[:-1], data[:50], data.replace(np.int64(500).tobytes(), np.int64(2**50).tobytes()):
        with pytest.raises(sluicedb.FormatError, match="truncated"):
            faiss.read_index(faiss.PyCallbackIOReader(io.BytesIO(damaged).read))


def test_a_callback_s_own_error_is_not_blamed_on_the_file():
    (closed := io.BytesIO()).close()
    with pytest.raises(ValueError, match="closed file") as raised:
        faiss.read_index(faiss.PyCallbackIOReader(closed.read))
    assert raised.type is ValueError
    for callback, message in (io.StringIO("text").read, "must return bytes"), (lambda _: bytes(99), "asked for 4"):
        with pytest.raises(RuntimeError, match=message):
            faiss.read_index(faiss.PyCallbackIOReader(callback))


@pytest.mark.parametrize("answer", [None, True, 0, 5, 10**9])
def test_what_a_writer_s_callback_returns_changes_nothing(answer, index):
    pieces = []
    faiss.write_index(index, faiss.PyCallbackIOWriter(lambda piece: pieces.append(piece) or answer, 999))
    assert b"".join(pieces) == as_bytes(index) and max(map(len, pieces)) == 999


def test_a_writer_may_compress(index):
    file, compressor = io.BytesIO(), zlib.compressobj()
    faiss.write_index(index, faiss.PyCallbackIOWriter(lambda piece: file.write(compressor.compress(piece))))
    assert zlib.decompress(file.getvalue() + compressor.flush()) == as_bytes(index)


def test_an_unbuffered_file_that_takes_a_part_is_given_the_rest(index):
    class Slow(io.RawIOBase):
        def write(self, piece):
            return kept.write(piece[:99])

    kept = io.BytesIO()
    faiss.write_index(index, faiss.BufferedIOWriter(faiss.PyCallbackIOWriter(Slow().write)))
    assert kept.getvalue() == as_bytes(index)


@pytest.mark.parametrize("method", ["send", "sendall"])
def test_an_index_crosses_a_socket(method, index):
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, near, far:
        near.settimeout(PATIENCE), far.settimeout(PATIENCE)
        pool.submit(faiss.write_index, index, faiss.PyCallbackIOWriter(getattr(near, method)))
        assert as_bytes(faiss.read_index(faiss.PyCallbackIOReader(far.recv))) == as_bytes(index)


def test_reading_and_writing_agree_on_what_a_path_means(index, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    faiss.write_index(index, "~/index.faiss")
    assert as_bytes(faiss.read_index("~/index.faiss")) == (tmp_path / "index.faiss").read_bytes()
    for call in faiss.read_index, lambda path: faiss.write_index(index, path):
        with pytest.raises(RuntimeError, match="local files"):
            call("s3://bucket/index.faiss")


def test_a_block_size_below_1_is_refused():
    for stream in faiss.PyCallbackIOReader, faiss.PyCallbackIOWriter:
        for size in 0, -1:
            with pytest.raises(ValueError, match="bs must be at least 1"):
                stream(len, size)


def test_a_writer_counts_bytes_and_not_elements():
    pieces, values = [], np.arange(10, dtype=np.float32)
    assert faiss.PyCallbackIOWriter(pieces.append, 3).write_bytes(values) == 40
    assert b"".join(pieces) == values.tobytes() and max(map(len, pieces)) == 3
