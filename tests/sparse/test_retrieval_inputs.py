"""What the sparse and text indexes take, refuse and keep: forms of input, tokens, files, threads and memory."""

import json
import pickle
import subprocess
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import assert_same, in_forked_child
from retrieval_model import Model, token_rows, vector_rows

from sluicedb import FormatError, Index, SparseIndex, TextIndex
from sluicedb.core.errors import InputTypeError, MissingExtraError
from sluicedb.sparse.postings import TEXT_ARRAYS, Postings
from sluicedb.sparse.tokens import Tokenizer

TABLE = np.float32([[0, 2, 0, -1], [0, 0, 0, 0], [3, 1, 0, 0]])
DICTS = [{3: -1, 1: 2}, {}, {0: 3.0, np.int16(1): np.float16(1)}]
PAIRS = [{"indices": list(row), "values": [float(weight) for weight in row.values()]} for row in DICTS]
FORMS = {
    "csr": lambda: scipy.sparse.csr_matrix(TABLE),
    "csc": lambda: scipy.sparse.csc_array(TABLE.astype(np.int8)),
    "coo": lambda: scipy.sparse.coo_array(([1.0, -1, 3, 1, 1], ([0, 0, 2, 2, 0], [1, 3, 0, 1, 1])), shape=(3, 4)),
    "rows": lambda: [scipy.sparse.coo_array(row) for row in TABLE],
    "dense": lambda: np.asfortranarray(TABLE.astype(">f8")),
    "lists": TABLE.tolist,
    "dicts": lambda: DICTS,
    "objects": lambda: np.array(DICTS),
    "pairs": lambda: PAIRS,
    "arrow structs": lambda: pa.array([{**row, "indices": list(map(int, row["indices"]))} for row in PAIRS]),
    "arrow maps": lambda: pa.array([[(3, -1), (1, 2)], [], [(0, 3), (1, 1)]], pa.map_(pa.int32(), pa.float32())),
}
WANT = Model(DICTS).search(DICTS, 3)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_vectors(form):
    assert_same(SparseIndex.build(FORMS[form](), device="cpu").search(FORMS[form]()), WANT)


def test_streams_of_batches_and_of_dicts():
    batches = (scipy.sparse.csr_array(TABLE[run]) for run in (slice(0, 1), slice(1, 3)))
    assert_same(SparseIndex.build(batches, device="cpu").search(DICTS), WANT)
    assert_same(SparseIndex.build(iter(DICTS), device="cpu").search(DICTS), WANT)
    with pytest.raises(ValueError, match=r"vectors\[3:\]\[0\] holds NaN"):
        SparseIndex.build(iter([TABLE, TABLE * np.nan]), device="cpu")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_in_gives_torch_out(device, torch):
    table = torch.tensor(TABLE, device="cuda" if device == "cuda" else "cpu")
    index = SparseIndex.build(table.to_sparse_csr(), device=device)
    for queries in (table.to_sparse_csr(), table.to_sparse_csc(), table.bfloat16().to_sparse()):
        hits = index.search(queries, only=torch.ones(3, dtype=torch.bool, device=table.device))
        assert hits.ids.device == hits.scores.device == table.device
        assert_same(hits, WANT)
    assert_same(index.search(table[0].to_sparse()), (WANT[0][0, :2], WANT[1][0, :2]))


def test_the_callers_arrays_are_neither_changed_nor_kept():
    for terms in ([1, 0], [0, 1]):
        matrix = scipy.sparse.csr_array((np.float32([2, 2]), np.int32(terms), np.int64([0, 2])), shape=(1, 2))
        index = SparseIndex.build(matrix, device="cpu")
        assert matrix.indices.tolist() == terms
        matrix.data[:], matrix.indices[:] = 0, 0
        assert index.search({1: 1}).scores.tolist() == [2]


def malformed():
    matrix = scipy.sparse.csr_array(TABLE)
    matrix.indices[-1] = 4
    return matrix


@pytest.mark.parametrize(
    ("vectors", "error", "message"),
    [
        ([{1: 1}, {2: np.nan}], ValueError, r"\[1\] holds NaN"),
        ([{1: 1e39}], ValueError, r"\[0\] holds 1e\+39, beyond float32"),
        ([{}, {1: 9e17, 2: 9e17}], ValueError, r"\[1\] has norm"),
        ({"indices": [1, 1, 1], "values": [5e17] * 3}, ValueError, r"\[0\] has norm"),
        ([{}, {4: 1}], ValueError, r"\[1\] has the term 4, but terms run from 0 to 3"),
        ({-1: 1}, ValueError, "has the term -1"),
        ({2**70: 1}, ValueError, "has the term"),
        ({1.5: 1}, TypeError, "terms must be integers"),
        ({"owl": 1}, TypeError, "terms must be integers"),
        ({1: "2"}, TypeError, "weights must be numbers"),
        ({1: np.complex64(1j)}, TypeError, "real numbers"),
        ([{1: 1}, None], TypeError, r"\[1\] must be a dict"),
        ({"indices": [1, 2], "values": [1]}, ValueError, "an index for each value"),
        (([0, 1, 2, 3], [1, 1, 1, 1]), TypeError, "two dense vectors or one sparse one"),
        ([(1, 0.5), (3, 2.0)], TypeError, r"pass dict\(pairs\)"),
        (((1, 0.5), (3, 2.0), (4, 1.0)), TypeError, r"pass dict\(pairs\)"),
        ([((1, 0.5),)], TypeError, r"pass dict\(pairs\)"),
        ([[], [(1, 0.5), (3, 2.0)]], TypeError, r"pass dict\(pairs\)"),
        (scipy.sparse.csr_array(TABLE[:, :3]), ValueError, "must have 4 columns"),
        (scipy.sparse.csr_array(TABLE * 1j), TypeError, "real numbers"),
        ([{0: 1, 1: 2}, {2: -(10**400)}], ValueError, r"\[1\] holds an integer that is too large"),
        ([[0, 1, 0, 0], [0, 0, 10**400, 0]], ValueError, r"\[1\] holds an integer that is too large"),
        (malformed(), ValueError, "outside its 4 columns"),
        (np.zeros((1, 1, 4)), ValueError, "one or two axes"),
        ("owl", TypeError, "must be a SciPy or torch sparse array"),
    ],
)
def test_bad_vectors_are_refused_whole(vectors, error, message):
    index = SparseIndex.build(TABLE, device="cpu")
    for call in (index.add, index.search):
        with pytest.raises(error, match=message):
            call(vectors)
    assert index.row_count == 3
    assert_same(index.search(DICTS), WANT)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: index.add(["a", None]), TypeError, r"texts\[1\] must be a string or a list of tokens"),
        (lambda index: index.add([["a"], ["b", 7]]), TypeError, r"texts\[1\] holds 7"),
        (lambda index: index.add(b"owl"), TypeError, "not bytes"),
        (lambda index: index.add({"owl", "barn"}), TypeError, "not set"),
        (lambda index: index.add(pa.table({"text": ["owl"]})), TypeError, "not Table"),
        (lambda index: index.search(3), TypeError, "queries must be a string"),
        (lambda index: index.search("owl", 0), ValueError, "k must be at least 1"),
        (lambda index: index.search("owl", only=[3]), IndexError, "only 3 rows"),
        (lambda index: index.search("owl", exclude=[True]), ValueError, "one entry for each of 3 rows"),
        (lambda index: index.remove([0, 1]), KeyError, "row 1 has been removed"),
        (lambda index: index.remove([0, 3]), IndexError, "only 3 rows"),
        (pickle.dumps, TypeError, "cannot be pickled"),
        (lambda _: TextIndex(k1=-1), ValueError, "k1 must be between"),
        (lambda _: TextIndex(k1=10**400), ValueError, "k1 must be between"),
        (lambda _: TextIndex(b=np.nan), ValueError, "b must be between"),
        (lambda _: TextIndex(b="1"), TypeError, "b must be a number"),
        (lambda _: TextIndex(stopwords="english"), TypeError, "a collection of words"),
        (lambda _: TextIndex(stemmer=True), TypeError, "name of a language"),
        (lambda _: SparseIndex(0), ValueError, "dim must be at least 1"),
    ],
)
def test_other_bad_input_changes_nothing(call, error, message):
    index = TextIndex.build(["owl", "barn", "owl barn"], device="cpu")
    index.remove(1)
    with pytest.raises(error, match=message):
        call(index)
    assert (len(index), index.row_count, index.search("owl").ids.tolist()) == (2, 3, [0, 2])


def test_every_form_of_texts():
    texts = ["Owl barn", "", "owl's nest"]
    want = TextIndex.build(texts, device="cpu").search(texts)
    for form in (iter, np.array, pa.array, lambda texts: pa.chunked_array([list(map(Tokenizer(), texts))])):
        assert_same(TextIndex.build(form(texts), device="cpu").search(form(texts)), want)


def test_tokens_are_used_as_they_are(tmp_path):
    tokens = ["", "a", "a\0", "A", "a b", "é", "e\u0301", "\ud800", "\uffff", "🙂", "007", "7"]
    TextIndex.build([[token] for token in tokens], device="cpu").save(tmp_path / "данные 検索")
    hits = TextIndex.load(tmp_path / "данные 検索", "cpu").search([[token] for token in tokens], 2)
    assert hits.ids.tolist() == [[row, -1] for row in range(len(tokens))]


@pytest.mark.parametrize(
    ("text", "query", "stranger"),
    [
        ("Die Straße", "STRASSE", "strass"),
        ("ΟΔΟΣ", "οδος", "οδο"),
        ("İstanbul", "istanbul", "stanbul"),
        ("un cafe\u0301 noir", "CAFÉ", "cafe"),
        ("\uff21\uff22 ﬁne", "ab", "a"),
        ("co\u00adoperate", "cooperate", "operate"),
        ("Привет, мир!", "МИР", "ми"),
        ("यह हिन्दी है", "हिन्दी", "ह"),
        ("مرحبا بالعالم", "مرحبا", "م"),
        ("مكـــتب", "مكتب", "تب"),
        ("我住在北京市的iPhone店", "北京", "上海"),
        ("我住在北京市的iPhone店", "iphone", "phone"),
        ("吾輩は猫である", "猫", "犬"),
        ("ｶﾞｲﾄﾞを読む", "ガイド", "カイト"),
        ("학교에서 공부한다", "학교", "병원"),
        ("ฉันชอบภาษาไทยมาก", "ภาษา", "แมว"),
        ("ខ្ញុំស្រឡាញ់ភាសាខ្មែរ", "ភាសា", "ឆ្កែ"),
        ("so good👍🏽", "👍", "👎"),
        ("a\0b\ud800c\u200bd", "c", "cd"),
    ],
)
def test_words_are_found_in_any_script_case_and_form(text, query, stranger):
    for form in ("NFC", "NFD", "NFKD"):
        index = TextIndex.build(["other", unicodedata.normalize(form, text)], device="cpu")
        assert index.search([query, stranger]).ids.tolist() == [[1, -1], [-1, -1]]


def test_signs_do_not_join_the_word_beside_them():
    assert Tokenizer()("Java™ №5 ①Intro 1½") == ["java", "tm", "no", "5", "1", "intro", "1", "1", "2"]
    assert Tokenizer()("m² H₂O 5㎏ Ⓗⓘ") == ["m2", "h2o", "5kg", "hi"]


def test_a_long_run_of_marks_is_cut_short():
    """Sorting a million of them, as normalisation does, would take many minutes."""
    for marks in ("\u0301\u0316", "\u0301\uff9e", "\u0301\u200d\u0316"):
        word, other = Tokenizer()(f"q{marks * 500_000} owl")
        assert (len(word) <= 31, other) == (True, "owl")


def test_ascii_is_split_as_other_text_is():
    text = "".join(f"aB{chr(code)}9" for code in range(128))
    assert [*Tokenizer()(text), "é"] == Tokenizer()(text + " é")


def test_stemming_and_stopwords_are_saved(tmp_path):
    pytest.importorskip("Stemmer")
    texts = ["The owls nested", "the barn"]
    TextIndex.build(texts, k1=2, b=0.5, stemmer="english", stopwords=["THE"], device="cpu").save(tmp_path / "index")
    index = TextIndex.load(tmp_path / "index", "cpu")
    with ThreadPoolExecutor(1) as other_thread:
        hits = other_thread.submit(index.search, ["the nesting owl"]).result()
    assert_same(hits, Model([["owl", "nest"], ["barn"]], True, 2, 0.5).search([["nest", "owl"]], 2))
    with pytest.raises(ValueError, match="stemmer must be one of"):
        Tokenizer("klingon")


def test_a_missing_stemmer_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "Stemmer", None)
    with pytest.raises(MissingExtraError, match=r"sluicedb\[stem\]"):
        Tokenizer("english")


def test_a_stopword_of_several_tokens_is_left_out_only_whole():
    tokenizer = Tokenizer(stopwords=["Won't", "o'clock", "the.", "東京", "'"])
    saved = tokenizer.settings()
    for one in (tokenizer, Tokenizer.from_settings(saved)):
        assert one("Won't the clock? She won\u2019t, at 5 o'clock") == ["clock", "she", "at", "5"]
        assert one("she won the 東京 cup") == ["she", "won", "東", "京", "cup"]
    assert Tokenizer.from_settings(saved | {"stopwords": ["won't"]})("won't") == ["won", "t"]  # as its texts were split


def test_stems_of_another_release_are_warned_of_until_the_index_is_built_again(tmp_path, monkeypatch):
    pytest.importorskip("Stemmer")
    with monkeypatch.context() as earlier:
        earlier.setattr("sluicedb.sparse.tokens.stemmer_release", lambda: "1.0")
        TextIndex.build(["owls"], stemmer="english", device="cpu").save(tmp_path / "index")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"stemmed by PyStemmer 1\.0"):
            TextIndex.load(tmp_path / "index", "cpu").save(tmp_path / "index")


def test_damaged_files_are_refused(tmp_path):
    path = tmp_path / "index"
    TextIndex.build(["owl barn", "owl"], device="cpu").save(path)
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for data in [*flipped, *(whole[:size] for size in range(len(whole))), whole + b"\0"]:
        path.write_bytes(data)
        with pytest.raises(FormatError):
            TextIndex.load(path, "cpu")
    Index(2, device="cpu").save(path)
    with pytest.raises(FormatError, match="not a sluicedb sparse index"):
        SparseIndex.load(path, "cpu")


@pytest.mark.parametrize("name", TEXT_ARRAYS)
@pytest.mark.parametrize("change", [lambda array: array[:-1], lambda array: array[::-1], lambda array: array * 0])
def test_a_file_with_good_checksums_and_bad_arrays_is_refused(tmp_path, monkeypatch, name, change):
    index, arrays = TextIndex.build(["owl barn barn", "owl", "a a a a"], device="cpu"), Postings.arrays
    monkeypatch.setattr(Postings, "arrays", lambda self: arrays(self) | {name: change(arrays(self)[name])})
    index.save(tmp_path / "index")
    with pytest.raises(FormatError):
        TextIndex.load(tmp_path / "index", "cpu")


def test_removed_texts_are_not_saved(tmp_path):
    index = TextIndex.build(["owl"] * 99 + ["secret"], device="cpu")
    index.remove(99)
    index.save(tmp_path / "index")
    assert b"secret" not in (tmp_path / "index").read_bytes()
    loaded = TextIndex.load(tmp_path / "index", "cpu")
    assert loaded.add("barn") == range(100, 101)
    with pytest.raises(KeyError):
        loaded.remove(99)


def test_memory_and_repr(device, rng):
    rows = vector_rows(rng, 1000, 20, 500)
    index = SparseIndex.build(rows, 500, device)
    full = index.memory()
    assert (full.postings, full.spare, full.host > 0) == (8 * sum(map(len, rows)), 0, device != "cpu")
    index.remove(range(100))
    assert index.memory().spare == pytest.approx(full.postings / 10, abs=1)
    index.remove(range(100, 600))
    assert (index.memory().postings, index.memory().spare) == (8 * sum(map(len, rows[600:])), 0)
    assert repr(index.snapshot()) == f"<SparseSnapshot: 400 x 500, on {index.device}>"
    assert repr(TextIndex(device="cpu")) == "<TextIndex: 0 texts, BM25 with k1=1.2 and b=0.75, on cpu>"


@pytest.mark.compiled
def test_each_search_sees_one_version(device, rng):
    rows = token_rows(rng, 3004, 8, 50)
    queries, rows = rows[:4], rows[4:]
    index, done = TextIndex.build(rows[:2000], device=device), threading.Event()

    def answer():
        return tuple(array.tobytes() for array in index.search(queries))

    def read():
        seen = {answer()}
        while not done.is_set():
            seen.add(answer())
        return seen

    versions = {answer()}
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for start in range(2000, 3000, 100):
                index.add(rows[start : start + 100])
                versions.add(answer())
                index.remove(range(start - 2000, start - 1900))
                versions.add(answer())
        finally:
            done.set()
    assert set().union(*(reader.result() for reader in readers)) <= versions


@pytest.mark.filterwarnings("ignore:.*fork")
def test_search_and_add_after_fork(rng):
    rows = token_rows(rng, 5000, 8, 50)
    index = TextIndex.build(rows, device="cpu")
    want = index.search(rows[:2000])
    (hits, added), code = in_forked_child(lambda: (index.search(rows[:2000]), index.add(rows)))
    assert_same(hits, want)
    assert (added, code) == (range(5000, 10_000), 0)


def test_the_cpu_path_imports_no_torch():
    code = """import json, sys, sluicedb
ids = sluicedb.TextIndex.build(["owl"], device="cpu").search("owl").ids.tolist()
print(json.dumps([ids, "torch" in sys.modules]))"""
    assert json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) == [
        [0],
        False,
    ]


@pytest.mark.parametrize("text", [None, b"owl", 7, ["owl"]])
def test_a_tokenizer_refuses_what_is_not_a_string(text):
    with pytest.raises(InputTypeError, match="text must be a string"):
        Tokenizer()(text)
