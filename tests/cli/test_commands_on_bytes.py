"""The command line on vectors of bytes and of bits."""

import json

import numpy as np
import pytest
from cli_fixtures import assert_refused, stored, succeeds

import sluicedb
from sluicedb import reference

ROWS = np.random.default_rng(0).integers(256, size=(30, 5), dtype=np.uint8)


def test_knn_counts_bits(run):
    np.save("a.npy", ROWS)
    found = json.loads(succeeds(run("knn", "a.npy", "a.npy", "--metric", "hamming", "--device", "cpu", "--json")))
    scores, ids = reference.search(ROWS, ROWS, 10, "hamming")
    assert (found["ids"], found["scores"]) == (ids.tolist(), scores.tolist())
    assert_refused(run("knn", "a.npy", "a.npy", "--dtype", "int8", "--device", "cpu"), "from -128 to 127")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize(("options", "dtype"), [(("--metric", "hamming"), "uint8"), (("--dtype", "int8"), "int8")])
def test_an_export_comes_back_whole(run, suffix, options, dtype):
    np.save("a.npy", ROWS.view(dtype))
    succeeds(run("import", "db", "a.npy", *options))
    assert run("export", "db", f"a.{suffix}").status == 0
    succeeds(run("import", "copy", f"a.{suffix}"))
    assert stored("copy") == [(at, row, {}) for at, row in enumerate(ROWS.view(dtype).tolist())]
    with sluicedb.open("db", device="cpu") as db, sluicedb.open("copy", device="cpu") as copy:
        assert (copy.metric, copy.info().dtype) == (db.metric, dtype)


def test_get_prints_bytes_as_integers(run):
    np.save("a.npy", ROWS)
    succeeds(run("import", "db", "a.npy", "--metric", "hamming"))
    assert f'"vector": {ROWS[0].tolist()}' in succeeds(run("get", "db", "0", "--vectors", "--json"))
