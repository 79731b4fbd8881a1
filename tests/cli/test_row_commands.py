"""`get` and `delete`, and the program's own options."""

import json
from pathlib import Path

import pytest
from cli_fixtures import assert_refused, stored, succeeds

import sluicedb
from sluicedb.cli import COMMANDS

pytestmark = pytest.mark.oldest


@pytest.fixture
def library(run):
    with sluicedb.open("db", dtype="bfloat16", device="cpu") as db:
        metadata = [{"year": 2020, "tag": "a\x1b[2J"}, {"year": 2021}, {"year": 2021}]
        db.add([-1, 2, 3], [[1, 0], [0, 1], [1, 0.5]], metadata, ["owl", None, "kite"], [{7: 0.5}, None, None])


def got(run, *options):
    return json.loads(succeeds(run("get", "db", "--json", *options)))


def test_get_gives_rows_in_the_order_asked(run, library):
    assert got(run, "3", "2") == [
        {"id": 3, "text": "kite", "metadata": {"year": 2021}},
        {"id": 2, "text": None, "metadata": {"year": 2021}},
    ]
    assert got(run, "--vectors", "--field", "year", "--", "-1") == [
        {"id": -1, "text": "owl", "vector": [1, 0], "sparse": {"7": 0.5}, "metadata": {"year": 2020}}
    ]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ([], [-1, 2, 3]),
        (["--limit", "2"], [-1, 2]),
        (["--where", '{"year": 2021}'], [2, 3]),
        (["--where", '{"year": 1}'], []),
        (["9", "3", "--missing-ok"], [3]),
    ],
)
def test_get_chooses_rows(run, library, options, ids):
    assert [row["id"] for row in got(run, *options)] == ids


def test_get_prints_a_table_that_a_terminal_does_not_obey(run, library):
    header, first, *others = succeeds(run("get", "db")).splitlines()
    assert header.split() == ["id", "text", "year", "tag"]
    assert first.split() == ["-1", "owl", "2020", r"a\x1b[2J"]
    assert len(others) == 2


def test_get_refuses_what_is_not_there(run, library):
    assert_refused(run("get", "db", "3", "9"), "no row for the id 9", "--missing-ok")
    assert_refused(run("get", "db", "x"), "integers")
    assert_refused(run("get", "db", "--field", "yaer"), "did you mean 'year'")
    assert run("get", "db", "3", "--where", "{}").status == 2


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["2", "9"], [-1, 3]),
        (["--where", '{"year": 2021}'], [-1]),
        (["--where", '{"year": 2021}', "--", "-1", "3"], [-1, 2]),
    ],
)
def test_delete(run, library, options, left):
    assert json.loads(succeeds(run("delete", "db", "--json", *options))) == {
        "deleted": 3 - len(left),
        "rows": len(left),
    }
    assert [name for name, _, _ in stored()] == left


def test_a_mistake_deletes_nothing(run, library):
    assert run("delete", "db").status == 2
    for where, words in ("{}", "not empty"), ("null", "an object"), ("", "JSON"), ('{"yaer": null}', "'year'"):
        assert_refused(run("delete", "db", "--where", where), words)
        assert_refused(run("delete", "db", "2", "--where", where), words)
    assert len(stored()) == 3
    assert_refused(run("delete", "typo", "1"), "no collection")
    assert not Path("typo").exists()


def test_version(run):
    assert succeeds(run("--version")) == f"sluicedb {sluicedb.__version__}\n"


def test_help_has_each_whole_summary(run):
    shown = " ".join(succeeds(run("--help")).split())
    assert "Exact vector search" in shown
    for name, command in COMMANDS.items():
        assert f"{name} {command.__doc__}" in shown
