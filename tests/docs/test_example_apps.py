"""The photo album and the question answerer in examples/, with simple stand-ins for their models."""

import os
import re
import runpy
import time
from pathlib import Path

import numpy as np
import pytest

import sluicedb

EXAMPLES = Path(__file__).parents[2] / "examples"
RED, GREEN, BLUE, ORANGE, PURPLE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 128, 0), (128, 0, 255)


class Album:
    """A folder of photos of one colour each, which is also their embedding."""

    def __init__(self, root, capsys):
        self.image = pytest.importorskip("PIL.Image")
        self.main = runpy.run_path(str(EXAMPLES / "photo_album.py"))["main"]
        self.db, self.folder, self.capsys, self.embedded = root / "db", root / "photos", capsys, []

    def put(self, name, colour, taken=None):
        path, exif = self.folder / name, self.image.Exif()
        path.parent.mkdir(parents=True, exist_ok=True)
        if taken:
            exif[0x8769] = {0x9003: f"{taken}:06:01 12:00:00"}
        self.image.new("RGB", (8, 8), colour).save(path, exif=exif)
        return path

    def embed(self, image):
        self.embedded.append(image.getpixel((0, 0)))
        return self.embedded[-1]

    def run(self, *arguments):
        """The names in each list that it prints."""
        self.embedded.clear()
        self.main(self.db, self.folder, *arguments, embed=self.embed)
        out, self.errors = self.capsys.readouterr()
        return [re.findall(r"'(.*?)'", part) for part in out.split(":\n")[1:]]


@pytest.fixture
def album(tmp_path, capsys):
    album = Album(tmp_path, capsys)
    album.put("coast/red.png", RED, taken=2019)
    album.put("coast/red copy.JPG", (250, 10, 0), taken=2021)
    album.put("hills/orange.png", ORANGE, taken=2022)
    os.utime(album.put("purple.png", PURPLE), (0, time.mktime((2020, 6, 1, 0, 0, 0, 0, 0, 0))))
    return album


def test_the_album_finds_duplicates_likenesses_and_the_best_of_each_album(album):
    assert album.run() == [["coast/red copy.JPG", "coast/red.png"]]
    query = album.folder / "coast/red.png"
    alike, best = album.run(query)
    assert alike == ["coast/red.png", "coast/red copy.JPG", "hills/orange.png", "purple.png"]
    assert best == ["coast/red.png", "hills/orange.png", "purple.png"]
    assert album.run(query, "2021") == [["coast/red copy.JPG", "hills/orange.png"]] * 2
    with sluicedb.open(album.db) as db:
        assert [row["year"] for row in db.get(alike).metadata] == [2019, 2021, 2022, 2020]


def test_the_album_follows_its_folder_and_embeds_only_what_changed(album):
    album.run()
    (album.folder / "coast/red copy.JPG").unlink()
    (album.folder / "hills/orange.png").write_text("no longer a photo")
    album.put("purple.png", BLUE)
    album.put("woods/green.png", GREEN)
    assert album.run() == [[]]
    assert album.embedded == [BLUE, GREEN] and "skipped 'hills/orange.png'" in album.errors

    album.folder = album.folder / "mistyped"
    with pytest.raises(SystemExit, match="no photos"):
        album.run()
    with sluicedb.open(album.db) as db:
        assert len(db) == 3
        np.testing.assert_array_equal(db.get(["coast/red.png", "purple.png"]).vectors, [RED, BLUE])


def test_questions_are_answered_by_meaning_and_by_words_as_the_files_change(tmp_path, capsys):
    pytest.importorskip("Stemmer")
    main, folder, embedded = runpy.run_path(str(EXAMPLES / "question_answering.py"))["main"], tmp_path / "notes", []

    def embed(texts):
        embedded.extend(texts)
        return [[len(re.findall(topic, text)) for topic in ("cat|kitten", "tea|drink")] + [0.1] for text in texts]

    def ask(question, folder=folder):
        embedded.clear()
        main(tmp_path / "db", folder, question, embed=embed)
        return capsys.readouterr().out.split("\n\n")[0]

    folder.mkdir()
    (folder / "home.md").write_text("Green tea is mild.\n\n\nThe cat sleeps\nall day.\n")
    (folder / "work.txt").write_text("Nothing much.\n\nPrinters jam on damp paper.\n")
    assert ask("Any kitten?") == "'home.md', line 4: 'The cat sleeps all day.'"
    assert ask("Printer jammed?") == "'work.txt', line 3: 'Printers jam on damp paper.'"
    assert embedded == ["Printer jammed?"]

    (folder / "work.txt").unlink()
    (folder / "home.md").write_text("Green tea is mild.\n\n" + "word " * 120 + "kitten")
    assert ask("Any cat?") == "'home.md', line 3: 'kitten'"
    assert embedded == [" ".join(["word"] * 120), "kitten", "Any cat?"]
    with pytest.raises(SystemExit, match="no text"):
        ask("Any cat?", folder / "mistyped")
    with sluicedb.open(tmp_path / "db") as db:
        assert len(db) == 3
