"""The benchmark of real embeddings judges answers rightly, tunes its peers fairly, and outlives their failures."""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import sluicedb


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: import_module(f"benchmarks.{name}")


@pytest.fixture
def file(tmp_path):
    rows = np.random.default_rng(0).standard_normal((12_000, 16))
    rows[10_001:10_020] = rows[0] = rows[10_000]  # the first query's best twenty tie
    np.save(tmp_path / "rows.npy", (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float16))
    return tmp_path / "rows.npy"


@pytest.fixture
def run_benchmark(module, file, monkeypatch):
    def run(*arguments):
        saved = file.with_suffix(".json")
        monkeypatch.setattr(sys, "argv", ["", str(file), "--seconds", "0", "--json", str(saved), *arguments])
        status = module("embeddings.__main__").main()
        return status, {result["case"]: result for result in json.loads(saved.read_text())["results"]}

    monkeypatch.setattr(module("machines").Host, "settle", lambda machine: None)
    return run


@pytest.mark.parametrize("needed", [1, 7, 128, 129, 700, 1000])
def test_the_effort_found_is_within_four_percent_of_the_least(module, needed):
    effort, recall = module("embeddings.approximate").least_effort(lambda e: 0.99 if e >= needed else 0.9, 1, 128, 1000)
    assert needed <= effort <= needed * 1.04
    assert recall == 0.99


def test_a_recall_out_of_reach_gives_the_greatest_effort(module):
    assert module("embeddings.approximate").least_effort(lambda effort: 0.9, 1, 128, 1000) == (1000, 0.9)


def test_recall_counts_ties_but_no_repeat_padding_or_worse_row(module, file):
    cases, machine = module("embeddings.cases"), module("machines").Host()
    case = cases.cases("cpu")[0]
    judge = module("embeddings.judge").Judge(machine, cases.Embeddings(machine, file, 2000), [case], "dot")
    for found, recall in (range(10, 20), 1), ([0, 0, -1, 2000, 500, 1, 2, 3, 4, 5], 0.6):
        assert judge.recall(case, np.array([0]), np.array([found]), "l2") == recall


def test_a_missing_peer_is_skipped(run_benchmark, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    status, results = run_benchmark("b64", "--peers", "faiss,numpy,hnsw")
    assert status == 0
    assert {name: t["agreement"] for name, t in results["rows/b64"]["timings"].items()} == {"sluicedb": 1, "numpy": 1}
    assert set(results["rows/build"]["skipped"]) == {"faiss", "hnsw"}


def test_a_wrong_answer_fails_the_run_and_gets_no_time(run_benchmark, monkeypatch):
    search = sluicedb.Index.search
    monkeypatch.setattr(sluicedb.Index, "search", lambda index, queries, k: search(index, queries[::-1], k))
    status, results = run_benchmark("b64", "--peers", "none")
    assert status == 1
    assert "differ from the float64 reference" in results["rows/b64"]["error"]
    assert results["rows/b64"]["timings"] == {}
