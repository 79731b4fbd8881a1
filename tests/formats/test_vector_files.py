"""Files of vectors import as the libraries that people use save them."""

import gzip
import sys
import tracemalloc
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from cli_fixtures import assert_refused, stored, succeeds, written
from safetensors.numpy import save_file

from sluicedb.core import memory
from sluicedb.formats import array_archives, csv_reader, readers, vector_text
from sluicedb.formats.column_mapping import ColumnMapping

VECTORS = np.arange(1, 16, dtype=np.float32).reshape(5, 3) / 4
BYTES = np.uint8([[0, 1, 255], [7, 8, 9]])


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    for module in array_archives, csv_reader, vector_text:
        monkeypatch.setattr(module, "BATCH_BYTES", 40)


def numbered(vectors):
    return [(at, row, {}) for at, row in enumerate(vectors.tolist())]


def save_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, compression="gzip")


SAVERS = {
    "unnamed.npz": lambda name: np.savez(name, VECTORS),
    "fortran.npz": lambda name: np.savez_compressed(name, x=np.asfortranarray(VECTORS.astype(">f8"))),
    "a.safetensors": lambda name: save_file({"weight": VECTORS}, name),
    "bfloat16.safetensors": lambda name: save_file({"embeddings": VECTORS.astype(ml_dtypes.bfloat16)}, name),
    "a.h5": lambda name: save_hdf5(name, **{"group/x": VECTORS}),
    "savetxt.csv": lambda name: np.savetxt(name, VECTORS, delimiter=","),
    "savetxt.txt.gz": lambda name: np.savetxt(name, VECTORS, header="x y z"),
    "projector.tsv": lambda name: pd.DataFrame(VECTORS).to_csv(name, sep="\t", header=False, index=False),
    "pandas.csv": lambda name: pd.DataFrame(VECTORS).to_csv(name, index=False),
    "quoted.csv": lambda name: pd.DataFrame(VECTORS).to_csv(
        name, sep=";", header=False, index=False, quoting=1, encoding="utf-8-sig", lineterminator="\r\n"
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_saved_vectors_import_alone_or_beside_a_table(run, name):
    SAVERS[name](name)
    succeeds(run("import", "db", name))
    assert stored() == numbered(VECTORS)
    succeeds(run("import", "named", name, "--metadata", written("m.csv", "key\na\nb\nc\nd\ne"), "--id-column", "key"))
    assert stored("named") == [(key, row, {}) for key, row in zip("abcde", VECTORS.tolist(), strict=True)]
    assert_refused(run("import", "short", name, "--metadata", written("m.csv", "x\n1\n2")), "5 vectors", "2 rows")


@pytest.mark.parametrize("name", ["unnamed.npz", "a.safetensors", "a.h5"])
def test_a_truncated_archive_is_refused(run, name):
    SAVERS[name](name)
    assert_refused(run("import", "db", written(name, Path(name).read_bytes()[:-9])), name, "truncated")


@pytest.mark.parametrize(
    ("name", "vectors", "data"),
    [
        ("a.bvecs", BYTES, b"".join(np.int32(3).tobytes() + row.tobytes() for row in BYTES)),
        ("a.u8bin", BYTES, np.uint32(BYTES.shape).tobytes() + BYTES.tobytes()),
        ("a.i8bin", BYTES.view(np.int8), np.uint32(BYTES.shape).tobytes() + BYTES.tobytes()),
    ],
    ids=range(3),
)
def test_files_of_bytes(run, name, vectors, data):
    succeeds(run("import", "db", written(name, data)))
    assert stored() == numbered(vectors)
    assert "1.000000" in succeeds(run("search", "db", "--queries", name, "--device", "cpu"))
    assert_refused(run("import", "cut", written(name, data[:-1])), "truncated")


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_arrays_beside_the_vectors_are_columns(run, name):
    if name == "a.npz":
        np.savez(name, embeddings=VECTORS[:2], ids=["é", "b"], year=[2020, 2021], text=[b"owl", b"kite"])
    else:
        save_hdf5(name, embeddings=VECTORS[:2], ids=["é", "b"], year=[2020, 2021], text=np.array([b"owl", b"kite"]))
    succeeds(run("import", "db", name))
    assert stored() == [
        ("é", VECTORS[0].tolist(), {"year": 2020, "$text": "owl"}),
        ("b", VECTORS[1].tolist(), {"year": 2021, "$text": "kite"}),
    ]
    assert_refused(run("import", "other", name, "--metadata", written("m.csv", "year\n1\n2")), "both have", "'year'")


def test_the_array_of_vectors_is_chosen_by_name(run):
    save_hdf5("ann.hdf5", train=VECTORS, test=VECTORS[:2], neighbors=np.zeros((2, 4), int))
    result = run("import", "db", "ann.hdf5")
    assert "neighbors, test" in result.err
    assert stored() == numbered(VECTORS)
    np.savez("a.npz", a=VECTORS, b=VECTORS[:2])
    assert_refused(run("import", "other", "a.npz"), "--vector-column", "'b' (2, 3)")
    succeeds(run("import", "other", "a.npz", "--vector-column", "b", "--skip", "a"))
    assert stored("other") == numbered(VECTORS[:2])


def test_pickles_are_never_loaded(run):
    np.savez("a.npz", vectors=VECTORS, names=np.array(list("abcde"), object))
    assert_refused(run("import", "db", "a.npz"), "pickled", "--skip names")
    succeeds(run("import", "db", "a.npz", "--skip", "names"))
    assert stored() == numbered(VECTORS)


def test_hdf5_reads_no_other_file(run):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", VECTORS.shape, "f4", external=[(written("raw", VECTORS.tobytes()), 0, VECTORS.nbytes)])
    assert_refused(run("import", "db", "a.h5"), "other files")


@pytest.mark.parametrize(("name", "module"), [("a.h5", "h5py"), ("a.safetensors", "safetensors")])
def test_a_missing_library_names_its_extra(run, monkeypatch, name, module):
    SAVERS[name](name)
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(run("import", "db", name), "sluicedb[formats]")


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.safetensors"])
def test_an_archive_is_not_read_whole(run, monkeypatch, name):
    monkeypatch.setattr(array_archives, "BATCH_BYTES", 2**17)
    monkeypatch.setattr(memory, "LARGE_BYTES", 2**17)
    vectors = np.ones((2**13, 256), np.float32)
    {"a.npz": np.savez_compressed, "a.h5": save_hdf5}.get(name, lambda name, x: save_file({"x": x}, name))(
        name, x=vectors
    )
    tracemalloc.start()
    try:
        rows = sum(len(batch.vectors) for batch in readers.read_batches(Path(name), None, ColumnMapping(), None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == len(vectors)
    assert peak < vectors.nbytes / 4


WORDS = ["the", ",", '"', "1990", "nan", ". . .", "\x85", "#"]


@pytest.mark.parametrize(("name", "header", "end"), [("glove.txt", "", "\n"), ("wiki.vec.gz", "8 2\n", " \n")])
def test_word_vectors(run, name, header, end):
    data = (header + "".join(f"{word} {at}.5 -1e-0{end}" for at, word in enumerate(WORDS))).encode()
    succeeds(run("import", "db", written(name, gzip.compress(data) if header else data)))
    assert stored() == [(word, [at + 0.5, -1], {}) for at, word in enumerate(WORDS)]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.txt", "a 0.5 1\nb 0.5\n", ["line 2", "2 numbers"]),
        ("a.txt", "a 0.5 1\nb 0.5 1 2\n", ["line 2", "2 numbers"]),
        ("a.txt", "a 0.5 1\nb 0.5 x\n", ["line 2", "'x'"]),
        ("a.vec", "3 2\na 0.5 1\nb 0.5 1\n", ["3 words", "has 2"]),
        ("a.vec", "hello", ["a word and its numbers"]),
        ("a.csv", "0.5,1\n0.5,1,2\n", ["3"]),
        ("a.csv", "0.5,1,2\n0.5,,2\n", ["line 2", "not a number"]),
        ("a.csv", "0,5;1,5\n0,25;2,5\n", ["decimal commas"]),
        ("a.csv", "0,1\n5,6\n", ["may be a header", "--vector-column"]),
        ("a.csv", "7,0.5,1.5\n9,2.5,0.5\n", ["--id-column 1", "--vector-column '*'"]),
    ],
)
def test_text_that_is_not_plainly_vectors_is_refused(run, name, text, words):
    assert_refused(run("import", "db", written(name, text)), *words)


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("1,2,3\n4,5,6\n", [], [(0, [1, 2, 3]), (1, [4, 5, 6])]),
        ("7,0.5,1.5\n9,2.5,0.5\n", ["--id-column", "1"], [(7, [0.5, 1.5]), (9, [2.5, 0.5])]),
        ("7,0.5,1.5\n9,2.5,0.5\n", ["--vector-column", "*"], [(0, [7, 0.5, 1.5]), (1, [9, 2.5, 0.5])]),
        ("0,1\n5,6\n", ["--vector-column", "*", "--first-id", "3"], [(3, [5, 6])]),
    ],
)
def test_options_settle_rows_of_numbers(run, text, options, rows):
    succeeds(run("import", "db", written("a.csv", text), *options))
    assert stored() == [(*row, {}) for row in rows]


@pytest.mark.parametrize("comment", ["", "# made by savetxt\n"])
@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", "n/a", ""])
def test_a_first_row_with_a_bad_cell_is_neither_a_comment_nor_a_header(run, comment, cell):
    name = written("a.csv", f"{comment}{cell},1.5,2.5\n0.5,1.5,2.5\n")
    assert_refused(run("import", "db", name), f"line {1 + bool(comment)} has {cell!r} among its numbers")


def test_empty_rows_among_rows_of_numbers_are_dropped(run):
    succeeds(run("import", "db", written("a.csv", ",\n0.5,1.5\n,\n2.5,3.5\n,\n")))
    assert stored() == [(0, [0.5, 1.5], {}), (1, [2.5, 3.5], {})]
