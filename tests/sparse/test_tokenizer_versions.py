"""Version 2 of the tokenizer, and that whatever was stored under version 1 keeps its terms."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sluicedb
from sluicedb import TextIndex, Tokenizer
from sluicedb.sparse import tokens

TEXTS = ["café in C++", "cafe in C", "C# in a cafe"]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("Crème BRÛLÉE, Việt, Łódź, Ærø, İstanbul", "creme brulee viet lodz aero istanbul"),
        ("Ελλάδα ΐ", "ελλαδα \u03b9"),
        ("שָׁלוֹם", "שלום"),
        ("مُحَمَّد أحمد", "محمد احمد"),
        ("ёлка за́мок мой її", "елка замок мой її"),
        ("हिन्दी が", "हिन्दी が"),
        ("C++, c#; F#. g++ C++17 C", "c++ c# f# g++ c++ 17 c"),
        ("a++b issue#4 main.c#L4 1++ ## x+++", "a b issue 4 main c l4 1 x"),
        ("é C++と\uff23\uff03", "e c++ と c#"),
    ],
)
def test_version_2(text, want):
    assert Tokenizer(version=2)(text) == want.split()


@settings(deadline=None)
@given(st.text("cC1 _#+.", max_size=8))
def test_ascii_is_split_as_any_other_text_is(text):
    assert Tokenizer(version=2)(f"{text} é") == [*Tokenizer(version=2)(text), "e"]


def test_a_saved_index_keeps_its_version(tmp_path):
    for options, want in ({}, [0]), ({"tokenizer_version": 2}, [0, 1, 2]):
        TextIndex.build(TEXTS, device="cpu", **options).save(tmp_path / "index")
        assert sorted(TextIndex.load(tmp_path / "index", "cpu").search("café").ids) == want
    with pytest.raises(ValueError, match="1 or 2"):
        Tokenizer(version=3)


@pytest.mark.parametrize("version", tokens.VERSIONS)
def test_a_collection_keeps_the_version_that_it_was_made_with(folder, monkeypatch, version):
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "LATEST", version)
        sluicedb.open(folder, device="cpu").close()
    index = TextIndex.build(TEXTS, tokenizer_version=version, device="cpu")
    with sluicedb.open(folder, device="cpu") as db:
        db.add(range(3), text=TEXTS)
        db.compact()
        assert len(db.search(text="c++")) == (3 if version == 1 else 1)
        for query in "café", "c++ cafe":
            assert db.search(text=query).scores == index.search(query).scores.tolist()
