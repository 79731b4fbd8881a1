"""Reading and writing files, and reading damaged ones."""

import io
import pickle
import struct
from pathlib import Path

import faiss_kit as kit
import numpy as np
import psutil
import pytest
from faiss_kit import assert_equal, filled
from helpers import gaussian, in_forked_child

import sluicedb
import sluicedb.faiss as faiss
from sluicedb.faiss import kinds
from sluicedb.faiss.io.layout import FLOAT_TAGS
from sluicedb.faiss.storage.stores import FlatStore

CAP = 2**28  # bytes of address space for the reader, beyond what the process has; the files are about 1,000 long
TRIALS = 400
COUNTS = [0, 1, 2, 255, 2**16, 2**24, 2**27, 2**31 - 1, 2**31, 2**32, 2**40, 2**61, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
TAGS = [*kinds.READERS, b"ilar", b"ilbl", b"il00", b"full", b"sprs", b"Pcam", b"PcAm", b"LTra", b"VCnt", b"VNrm"]
TAGS += FLOAT_TAGS
SMALL = ["Flat", "IDMap2,Flat", "PQ2x3", "IVF3,Flat", "IVF16,Flat", "IVF3,PQ2x3", "IDMap,IVF3,PQ2x3", "untrained"]
MORE = [
    "SQ6", "SQfp16", "IVF3,SQ4", "IVF3,SQbf16", "PQ2x4fs", "IVF3,PQ2x4fsr", "IDMap,IVF3,Flat,Refine(SQ8)",
    "Pad6,PCA4,L2norm,RR,IDMap,Flat", "HNSW4", "HNSW4 by Faiss", "IVF3_HNSW4,Flat by Faiss", "IDMap,BFlat",
    "BIVF3_HNSW4 by Faiss", "SQ8", "SQ8_direct_signed",
]  # fmt: skip


def small_file(description, rng):
    if description == "untrained":
        return faiss.serialize_index(faiss.index_factory(4, "IVF3,PQ2x3")).tobytes()
    rows = gaussian(rng, 20, 4)
    library = pytest.importorskip("faiss") if "by Faiss" in description else faiss  # which writes a graph
    description = description.split()[0]
    if "B" in description:
        return library.serialize_index_binary(kit.filled_binary(library, description, np.uint8(rows > 0))).tobytes()
    if library is not faiss:
        return library.serialize_index(filled(library, description, rows)).tobytes()
    index = filled(faiss, description, rows, faiss.METRIC_INNER_PRODUCT if description == "SQ8" else faiss.METRIC_L2)
    if description == "IVF16,Flat":  # few lists in use, ids of its own, and a table of them
        index.set_direct_map_type(faiss.DirectMap.Hashtable)
        index.remove_ids(range(16))
    elif description == "IVF3,Flat":
        index.make_direct_map()
    return faiss.serialize_index(index).tobytes()


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, kind = int(rng.integers(len(data) + 1)), rng.integers(6)
        if kind == 0:
            data[at : at + 1] = rng.bytes(1)
        elif kind == 1:
            del data[at : at + rng.integers(1, 17)]
        elif kind == 2:
            data[at:at] = data[: rng.integers(1, 60)]
        elif kind == 3:
            found = [data.find(tag, at // 2) for tag in TAGS]
            at = max(0, rng.choice([place for place in found if place >= 0] or [0]))
            data[at : at + 4] = TAGS[rng.integers(len(TAGS))]
        else:
            data[at : at + 8] = struct.pack("<Q", COUNTS[rng.integers(len(COUNTS))])
    return bytes(data)


def inflated(data):
    """Each thing that may be a count, made huge, alone and together with every field that equals it."""
    for at in range(len(data) - 7):
        field = data[at : at + 8]
        if 0 < int.from_bytes(field[:4], "little") < 200:
            for count in 2**29, 2**62 + int.from_bytes(field[:4], "little"):
                yield data[:at] + struct.pack("<Q", count) + data[at + 8 :]
                if data.find(field) == at:
                    yield data.replace(field, struct.pack("<Q", count))


def accepted(data):
    """Whether the reader takes this. If it does, the index must work and must survive being written again."""
    suffix = "_binary" if data.startswith(b"IB") else ""
    read, write = (getattr(faiss, name + suffix) for name in ("deserialize_index", "serialize_index"))
    try:
        index = read(data)
    except (sluicedb.FormatError, NotImplementedError) as error:
        assert isinstance(error, RuntimeError) and str(error).isprintable()
        return False
    again = read(write(index))
    assert (again.ntotal, again.is_trained) == (index.ntotal, index.is_trained)
    if index.is_trained:
        query = np.ones((1, index.d // 8 if suffix else index.d), np.uint8)
        try:
            scores = index.search(query, 3)[0]
        except sluicedb.SluiceError as error:  # a file may hold nprobe = 0, or a matrix that makes the query too long
            assert "nprobe must be" in str(error) or (b"IxPT" in data and "norm" in str(error))
            return True
        assert np.isfinite(scores).all()
        np.testing.assert_array_equal(again.search(query, 3)[0], scores)
    return True


@pytest.mark.parametrize("description", SMALL + [pytest.param(each, marks=pytest.mark.slow) for each in MORE])
def test_a_damaged_file_is_refused_or_works_within_a_memory_cap(description, rng):
    resource = pytest.importorskip("resource")
    data = small_file(description, rng)
    assert accepted(data)  # which also loads the kernels
    files = [*inflated(data), *(mutated(data, rng) for _ in range(TRIALS))]

    def read_all():
        faiss.omp_set_num_threads(1)  # a new thread's stack and arena would count
        cap = psutil.Process().memory_info().vms + CAP
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        assert not any(accepted(data[:length]) for length in range(0, len(data), 3))
        return sum(map(accepted, files))

    taken, exit_code = in_forked_child(read_all)
    assert exit_code == 0 and 0 < taken < len(files)


@pytest.mark.parametrize(
    ("description", "old", "new", "message"),
    [
        ("Flat", struct.pack("<Q", 80), struct.pack("<Q", 2**40), "number of floats"),
        ("Flat", b"IxF2", b"\x1b[2J", r"'\\x1b\[2J' is not the tag"),
        ("Flat", b"IxF2", b"IvPQ", "legacy IndexIVFPQ.*recent Faiss"),
        ("IDMap2,Flat", b"IxF2", b"IxMp", "inside an id map"),
        ("PQ2x3", struct.pack("<3Q", 4, 2, 3), struct.pack("<3Q", 4, 3, 3), "multiple"),
        ("IVF3,Flat", b"IxF2", b"IwFl", "quantizer"),
        ("IVF3,Flat", b"ilar", b"il00", "without its lists"),
        ("IVF3,Flat", b"ilar" + struct.pack("<2Q", 3, 16), b"ilar" + struct.pack("<2Q", 3, 8), "code_size"),
        ("IVF3,Flat", b"IwFl" + struct.pack("<iq", 4, 20), b"IwFl" + struct.pack("<iq", 4, 19), "sum of the lists"),
    ],
)
def test_the_reader_says_what_is_wrong(description, old, new, message, rng):
    data = small_file(description, rng)
    assert old in data
    with pytest.raises(RuntimeError, match=message):
        faiss.deserialize_index(data.replace(old, new))


@pytest.mark.parametrize("description", ["Flat", "IVF3,Flat", "PQ2x3"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_file_with_a_bad_number_is_refused(description, value, rng):
    index = filled(faiss, description, gaussian(rng, 20, 4))
    data, number = faiss.serialize_index(index).tobytes(), index.reconstruct_n(5, 1)[0, 1].tobytes()
    assert number in data
    with pytest.raises(sluicedb.FormatError):
        faiss.deserialize_index(data.replace(number, np.float32(value).tobytes()))


@pytest.mark.parametrize("description", ["Flat", "IDMap,IVF6,PQ7x4"])
def test_paths_and_streams_hold_the_same_bytes(description, rng, tmp_path):
    rows, path, stream = gaussian(rng, 100), tmp_path / "данные 検索.faiss", io.BytesIO()
    index = filled(faiss, description, rows)
    faiss.write_index(index, path)
    faiss.write_index(index, faiss.BufferedIOWriter(faiss.PyCallbackIOWriter(stream.write, 999)))
    assert path.read_bytes() == stream.getvalue() == faiss.serialize_index(index).tobytes()
    stream.seek(0)
    for source in path, str(path), faiss.BufferedIOReader(faiss.PyCallbackIOReader(stream.read)):
        assert_equal(faiss.read_index(source, faiss.IO_FLAG_MMAP).search(rows, 3), index.search(rows, 3))


def test_a_failed_write_leaves_the_old_file(rng, tmp_path, monkeypatch):
    index, path = filled(faiss, "Flat", gaussian(rng, 9)), tmp_path / "index.faiss"
    path.write_bytes(b"old")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(FlatStore, "batches", full_disk)
    with pytest.raises(RuntimeError, match="No space"):
        faiss.write_index(index, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match=r"absent\.faiss"):
        faiss.read_index(tmp_path / "absent.faiss")


def test_a_file_of_several_pieces_after_removals(rng, monkeypatch):
    monkeypatch.setattr("sluicedb.core.vectors.CHUNK_BYTES", 40 * 4 * kit.D)
    rows = gaussian(rng, 200)
    index = filled(faiss, "Flat", rows)
    for want in rows, rows[1::2]:
        np.testing.assert_array_equal(faiss.deserialize_index(faiss.serialize_index(index)).reconstruct_n(), want)
        index.remove_ids(range(0, 200, 2))


@pytest.mark.parametrize("description", [*kit.PLAIN[1:], "IDMap2,IVF6,Flat"])
@pytest.mark.parametrize("piece", [1, 17, 70])
def test_lists_are_read_written_and_copied_in_pieces(description, piece, rng, monkeypatch):
    rows = gaussian(rng, 120)
    index = filled(faiss, description, rows)
    index.remove_ids(index.search(rows[:1], 9)[1][0])
    data, want = faiss.serialize_index(index), index.search(rows, 3)
    monkeypatch.setattr("sluicedb.backends.cpu.lists.Kernels.chunk_bytes", piece * (4 * kit.D + 64))
    for twin in faiss.deserialize_index(data), faiss.clone_index(index):
        np.testing.assert_array_equal(faiss.serialize_index(twin), data)
        assert_equal(twin.search(rows, 3), want)


def test_a_file_has_the_quantizer_that_the_index_searches_with(rng):
    index = filled(faiss, "IVF6,Flat", gaussian(rng, 100))
    before = faiss.serialize_index(index)
    index.quantizer.metric_type = faiss.METRIC_INNER_PRODUCT  # which an index that holds vectors does not follow
    np.testing.assert_array_equal(faiss.serialize_index(index), before)


def test_pickles_from_the_first_release_load_and_answer_as_they_did():
    saved = pickle.loads((Path(__file__).parents[1] / "data/faiss-1.pickle").read_bytes())
    x, (model, assigned), (params, selected) = saved["x"], saved["kmeans"], saved["params"]
    assert len({type(index) for index, _ in saved["indexes"]}) == 8
    for index, hits in saved["indexes"]:
        kit.assert_equal(index.search(x, 3), hits)
        assert type(index).__module__ == "sluicedb.faiss"  # which is what a new pickle names
    kit.assert_equal(model.assign(x), assigned)
    kit.assert_equal(saved["indexes"][2][0].search(x, 3, params=params), selected)
