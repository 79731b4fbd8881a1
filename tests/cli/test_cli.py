import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cli_fixtures import assert_refused

import sluicedb
from sluicedb import reference
from sluicedb.cli.demo import Passage, make_up_rows, read_passages
from sluicedb.cli.embedding import Embedder
from sluicedb.cli.terminal import printable


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    corpus, queries = rng.standard_normal((300, 24), np.float32), rng.standard_normal((3, 24), np.float32)
    np.save(tmp_path / "corpus.npy", corpus)
    np.save(tmp_path / "queries.npy", queries)
    return corpus, queries


KNN = ("knn", "corpus.npy", "queries.npy", "--device", "cpu")


@pytest.mark.oldest
def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "sluicedb", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("demo", "knn", "doctor"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numba", "torch", "onnxruntime", "huggingface_hub"}


def test_printable_spells_out_what_a_terminal_would_obey():
    assert printable("é\x1b[2J\x9b\u202e\udcff\r\n[b]") == r"é\x1b[2J\x9b\u202e\udcff [b]"


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_knn_json_equals_the_reference(run, data, metric):
    result = run(*KNN, "-k", "5", "--metric", metric, "--json")
    scores, ids = reference.search(*data, 5, metric)
    assert result.status == 0
    assert json.loads(result.out) == {"metric": metric, "ids": ids.tolist(), "scores": scores.tolist()}


@pytest.mark.oldest
def test_knn_table_lists_each_hit(run, data):
    header, *lines = run(*KNN, "-k", "2").out.splitlines()
    scores, ids = reference.search(*data, 2, "cosine")
    shown = np.loadtxt(lines)
    assert header.split() == ["query", "rank", "row", "cosine"]
    assert shown[:, :3].tolist() == [[query, rank + 1, ids[query, rank]] for query, rank in np.ndindex(3, 2)]
    np.testing.assert_allclose(shown[:, 3], scores.ravel(), rtol=1e-6)


def test_knn_says_when_the_table_is_cut_short(run, data):
    result = run(*KNN, "-k", "1000")
    assert len(result.out.splitlines()) == 201
    assert "first 200 of 900 hits" in result.err


def test_knn_writes_npz_from_narrowed_rows(run, data):
    corpus, queries = data
    result = run(*KNN, "--dtype", "float16", "--output", "hits.npz")
    scores, ids = reference.search(corpus.astype(np.float16), queries, 10, "cosine")
    assert (result.status, result.out) == (0, "")
    with np.load("hits.npz") as saved:
        np.testing.assert_array_equal(saved["ids"], ids, strict=True)
        np.testing.assert_array_equal(saved["scores"], scores, strict=True)


def test_knn_takes_one_query_and_any_layout(run, data):
    corpus, queries = data
    np.save("corpus.npy", np.asfortranarray(corpus.astype(">f8")))
    np.save("queries.npy", queries[0])
    assert json.loads(run(*KNN, "--json").out)["ids"] == reference.search(corpus, queries[:1], 10, "cosine")[1].tolist()


@pytest.mark.parametrize(("name", "ids"), [("corpus.npy", [[], [], []]), ("queries.npy", [])])
def test_knn_takes_an_array_with_no_rows(run, data, name, ids):
    np.save(name, np.empty((0, 24), np.float32))
    assert json.loads(run(*KNN, "--json").out)["ids"] == ids
    assert run(*KNN).status == 0


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("corpus.npy", np.ones(24), ["corpus.npy", "(24,)"]),
        ("corpus.npy", np.array([[1.0] * 24, [np.nan] * 24]), ["[1]"]),
        ("corpus.npy", np.full((2, 24), "a"), []),
        ("corpus.npy", np.full((2, 24), None), ["corpus.npy is not a .npy file of numbers"]),
        ("queries.npy", np.ones((2, 25)), ["queries.npy", "(2, 25)", "24"]),
        ("queries.npy", np.ones((2, 2, 24)), ["queries.npy"]),
        ("queries.npy", np.zeros((1, 24)), ["[0]"]),
    ],
)
def test_knn_refuses_bad_arrays(run, data, name, array, words):
    np.save(name, array)
    assert_refused(run(*KNN), *words)


@pytest.mark.parametrize("kept", [0, 3, 40, 1000])
def test_knn_refuses_a_truncated_file(run, data, tmp_path, kept):
    path = tmp_path / "corpus.npy"
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(run(*KNN), "corpus.npy is not a .npy file")


@pytest.mark.parametrize("output", ["corpus.npy", "nowhere/hits.npz"])
def test_knn_refuses_a_bad_output_name(run, data, output):
    assert_refused(run(*KNN, "--output", output), output)


def test_knn_refuses_a_missing_file_and_an_unknown_device(run, data):
    assert_refused(run("knn", "absent.npy", "queries.npy"), "absent.npy")
    assert_refused(run("knn", "corpus.npy", "queries.npy", "--device", "abacus"), "abacus")


@pytest.mark.oldest
def test_file_names_are_neither_markup_nor_escapes(run, data, tmp_path):
    name = "[bold]:smile:\x1b[2J.npy"
    (tmp_path / name).write_text("not an array")
    assert_refused(run("knn", name, "queries.npy"), r"[bold]:smile:\x1b[2J.npy")


def test_doctor_names_the_backend_and_passes(run):
    result = run("doctor")
    device = sluicedb.Index(1).device
    assert result.status == 0
    assert f"picks {device}: {printable(device.reason)}" in result.out
    assert f"numpy {np.__version__}" in result.out
    assert "\npass " in result.out


def test_doctor_fails_when_a_check_does(run, monkeypatch):
    checks = [
        SimpleNamespace(name="first", passed=False, detail="row [7] is wrong"),
        SimpleNamespace(name="second", passed=True, detail=""),
    ]
    monkeypatch.setattr("sluicedb.selfcheck.doctor.run", lambda device: iter(checks))
    result = run("doctor")
    assert result.status == 1
    assert "FAIL first: row [7] is wrong\npass second\n" in result.out


def test_docstrings_are_read_without_running_the_source(tmp_path):
    sources = {
        "kit/__init__.py": '"""A kit of small tools.\n\nMore about it."""\nraise SystemExit',
        "kit/saw.py": 'class Saw:\n "Too short."\n async def cut(self):\n  """Cut a plank\n  in two."""',
        "kit/twin.py": '"A kit of small tools."',
        "kit/tests/broken.py": "def (",
        "site-packages/other.py": '"Somebody else wrote this one."',
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    assert list(read_passages(tmp_path)) == [
        Passage("kit", "A kit of small tools."),
        Passage("kit.saw.Saw.cut", "Cut a plank in two."),
    ]


@pytest.fixture
def demo(run, monkeypatch, tmp_path):
    """The demo with the real model, few passages and an empty cache of embeddings."""
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names, **options: tmp_path)
    return lambda *arguments: run("demo", "--limit", "150", "--rows", "2000", "--device", "cpu", *arguments)


def test_demo_answers_by_meaning_and_embeds_once(demo):
    question = "[/b] a base class that cannot be instantiated\x1b"
    first, second = demo(question), demo(question)
    assert first.status == second.status == 0
    assert first.out.startswith(printable(question))
    assert "abstract" in first.out.lower()
    assert "150 passages" in first.out
    assert "2,000 made-up rows" in first.out
    assert "The answers match" in first.out
    assert "Embedding" in first.err
    assert "Embedding" not in second.err
    assert first.out.partition("One search")[0] == second.out.partition("One search")[0]


def test_demo_fails_when_the_answers_differ(demo, monkeypatch):
    search = sluicedb.Index.search
    monkeypatch.setattr(sluicedb.Index, "search", lambda index, queries, k: search(index, -queries, k))
    result = demo()
    assert result.status == 1
    assert "error: the answers differ" in result.err


def test_demo_checks_the_answers_on_made_up_rows_too(demo, monkeypatch):
    build = sluicedb.Index.build
    monkeypatch.setattr(sluicedb.Index, "build", lambda rows, device: build(rows[::-1], device=device))
    result = demo("--limit", "20")
    assert result.status == 1
    assert "20 passages" in result.out
    assert "made-up" not in result.out
    assert "error: the answers differ" in result.err


@pytest.mark.parametrize(
    ("asked", "free_bytes", "made"), [(0, 10**9, []), (2000, 10**9, ["400"]), (2000, 10**6, ["108"]), (2000, 0, [])]
)
def test_demo_makes_up_no_more_rows_than_are_asked_for_or_fit(demo, monkeypatch, asked, free_bytes, made):
    monkeypatch.setattr("sluicedb.cli.demo.free_host_bytes", lambda: free_bytes)
    result = demo("--limit", "20", "--rows", str(asked))
    assert result.status == 0
    assert [line.split()[3] for line in result.out.splitlines() if "made-up rows" in line] == made


def test_made_up_rows_have_the_mean_and_covariance_of_the_real_ones():
    real = (np.random.default_rng(0).standard_normal((500, 96)) * np.linspace(2, 0.2, 96) + 0.5).astype(np.float32)
    real /= np.linalg.norm(real, axis=1, keepdims=True)
    rows = make_up_rows(real, 20_000)
    assert rows.dtype == np.float32
    assert np.allclose(np.linalg.norm(rows, axis=1), 1)
    for statistic in (lambda values: values.mean(axis=0)), (lambda values: np.cov(values.T)):
        assert np.linalg.norm(statistic(rows) - statistic(real)) < 0.1 * np.linalg.norm(statistic(real))


def test_demo_names_its_extra_when_that_is_missing(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert_refused(run("demo"), "sluicedb[demo]")


def test_onnx_runtime_is_imported_with_its_telemetry_off(monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; raise LookupError(os.environ.get('ORT_DISABLE_TELEMETRY'))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    with pytest.raises(LookupError, match=r"^1$"):
        Embedder()
