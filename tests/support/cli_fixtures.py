"""Runs the command line in this process, and reads back what it did."""

from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from store_model import contents

import sluicedb
from sluicedb.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


def assert_refused(result, *words):
    """The command failed with a one-line error that has all these words."""
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: ")
    assert result.err.count("\n") == 1
    for word in words:
        assert word in result.err


def stored(folder="db"):
    with sluicedb.open(folder, device="cpu", read_only=True) as db:
        return contents(db)


def written(name, data):
    """Write a file, and return its name."""
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def succeeds(result):
    """The output of a command that must have succeeded."""
    assert (result.status, result.err) == (0, "")
    return result.out


def parquet_of(values, column="x"):
    """Write a Parquet file of one row with this column, and return its name."""
    pq.write_table(pa.table({"id": [1], "vector": [[1.0, 0]], column: values}), "a.parquet")
    return "a.parquet"


def xs():
    """The field "x" of each stored row."""
    return [fields.get("x") for _, _, fields in stored()]
