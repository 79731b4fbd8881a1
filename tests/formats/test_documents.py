"""Text and Markdown files import as passages."""

import json
from pathlib import Path

import pytest
from cli_fixtures import assert_refused, stored, succeeds, written

from sluicedb.formats import documents

GUIDE = """---
title: Birds
---
# Birds

## Owls

They hunt at night.

```sh
# not a heading
```

Kites
-----
They soar.
"""


@pytest.fixture
def notes(run):
    for name, text in {
        "birds/guide.md": GUIDE,
        "_todo.TXT": "# Buy seed\n",
        ".git/a.md": "x",
        "a.png": "x",
        "empty.md": "",
    }.items():
        Path("notes", name).parent.mkdir(parents=True, exist_ok=True)
        written(f"notes/{name}", text)


def passages():
    return [(name, row["line"], row.get("heading"), row["$text"]) for name, _, row in stored()]


@pytest.mark.parametrize("saved", [GUIDE, "\ufeff" + GUIDE.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_a_folder_becomes_passages_under_their_headings(run, notes, saved):
    written("notes/birds/guide.md", saved)
    succeeds(run("import", "db", "notes"))
    assert passages() == [
        ("_todo.TXT#1", 1, None, "# Buy seed"),
        ("birds/guide.md#1", 1, "Owls", GUIDE[: GUIDE.index("\n\nKites")]),
        ("birds/guide.md#2", 14, "Kites", "Kites\n-----\nThey soar."),
    ]
    found = json.loads(succeeds(run("search", "db", "soar", "--json", "--device", "cpu")))
    assert found["metadata"] == [[{"source": "birds/guide.md", "line": 14, "heading": "Kites"}]]


def test_a_size_of_zero_keeps_files_whole(run, notes):
    succeeds(run("import", "db", "notes/birds/guide.md", "--passage-size", "0"))
    assert passages() == [("guide.md#1", 1, None, GUIDE.strip())]


@pytest.mark.parametrize("size", [1, 7, 40, 600])
def test_passages_fit_and_lose_nothing(run, monkeypatch, size):
    monkeypatch.setattr(documents, "BATCH_BYTES", 40_000)
    text = "Chapter 1\n\n" + "One sentence here. Another\nfollows it.\n\n" * 5 + "x" * 90 + " 猫が好き。" * 9
    succeeds(run("import", "db", written("a.txt", text), "--passage-size", str(size)))
    assert "".join("".join(row[3].split()) for row in passages()) == "".join(text.split())
    for _, line, _, passage in passages():
        assert 0 < len(passage) <= size
        assert passage.split("\n")[0] in text.split("\n")[line - 1]
    assert size != 40 or "One sentence here. Another\nfollows it." in [row[3] for row in passages()]


def test_importing_again_leaves_no_passage_of_an_older_version(run, notes):
    succeeds(run("import", "db", "notes"))
    succeeds(run("import", "db", written("other.md", "Kept.")))
    written("notes/birds/guide.md", "Shorter.")
    written("notes/_todo.TXT", "")
    assert_refused(run("import", "db", "notes"), "already exists")
    succeeds(run("import", "db", "notes", "--upsert"))
    assert [(row[0], row[3]) for row in passages()] == [("other.md#1", "Kept."), ("birds/guide.md#1", "Shorter.")]


def test_a_collection_of_other_vectors_takes_no_documents(run, notes):
    succeeds(run("import", "db", written("a.csv", "id,vector\na,1 0")))
    assert_refused(run("import", "db", "notes"), "only text", "--embed")


def test_a_file_that_cannot_be_read_is_named(run, notes, monkeypatch):
    written("notes/old.txt", "café".encode("cp1252"))
    assert_refused(run("import", "db", "notes"), "old.txt", "--encoding")
    written("notes/old.txt", "cafe".encode("utf-16-le"))
    assert_refused(run("import", "db", "notes"), "old.txt", "UTF-16")
    monkeypatch.setattr(documents, "MAX_CHARACTERS", 50)
    assert_refused(run("import", "db", "notes"), "guide.md", "more than 50")
    Path("nothing").mkdir()
    assert_refused(run("import", "db", "nothing"), ".parquet", ".md")
    assert not Path("db").exists()
