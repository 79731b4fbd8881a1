"""Files that earlier releases wrote keep opening. To add a format's fixture, call `write` once, and never again."""

from pathlib import Path

import numpy as np
import pytest

import sluicedb as sdb

pytestmark = pytest.mark.oldest

DATA = Path(__file__).parents[1] / "data"
ROWS = np.stack([np.arange(80.0), np.arange(80.0) % 7, np.ones(80), np.zeros(80)], axis=1)


def write():
    built = {
        "sparse": sdb.SparseIndex.build([{2: 3, 9: 1}, {2: 9}, {9: -2, 40: 1}], device="cpu"),
        "text": sdb.TextIndex.build(["owl barn", "gone", "Owl nest"], device="cpu"),
        "ivfpq": sdb.IVFPQ.build(ROWS, "l2", lists=2, subvectors=2, bits=5, device="cpu"),
    }
    for kind, index in built.items():
        index.remove([1])
        index.save(DATA / f"{kind}-1.sluice")


def test_sparse_format_1():
    index = sdb.SparseIndex.load(DATA / "sparse-1.sluice", device="cpu")
    hits = index.search({9: 10, 2: 1})
    assert (len(index), index.row_count, hits.ids.tolist(), hits.scores.tolist()) == (2, 3, [0, 2], [13, -20])


def test_text_format_1():
    index = sdb.TextIndex.load(DATA / "text-1.sluice", device="cpu")
    assert (len(index), index.row_count, index.search("owl gone").ids.tolist()) == (2, 3, [0, 2])
    assert index.search("nest").scores.tolist() == pytest.approx([np.log(2) / 2.2])


def test_ivfpq_format_1():
    index = sdb.IVFPQ.load(DATA / "ivfpq-1.sluice", device="cpu")
    hits = index.search(ROWS[0], 2, probes=2)
    assert (len(index), index.row_count, hits.ids.tolist(), hits.scores.tolist()) == (79, 80, [0, 2], [0, 8])
