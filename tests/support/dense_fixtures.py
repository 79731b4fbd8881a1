"""Dense indexes with a history of writes, and fixtures that send small searches down the paths of huge ones."""

import numpy as np
import pytest
from helpers import Model, compiled

from sluicedb import Index
from sluicedb.core.bounds import Tier
from sluicedb.dense.joins import pieces as joins

# Every metric and storage type, in the combinations whose GPU kernels the search tests compile anyway.
SPECS = [
    ("cosine", "float32"),
    compiled("dot", "float32"),
    compiled("l2", "float32"),
    compiled("dot", "float16"),
    compiled("cosine", "bfloat16"),
    compiled("l2", "bfloat16"),
]
HISTORIES = ["tombstones", compiled("compacted")]


def churned(rng, rows, metric, device, history="tombstones"):
    """An index, and its model, whose rows are not stored in order, and whose first and last have been removed."""
    count, spare = len(rows), len(rows) // 8
    index = Index.build(rows[:1], metric, device=device)
    index.add(rows[1:])  # growing leaves spare capacity, so that the updates do not move the table
    changed, order = rng.permutation(count)[:spare], rng.permutation(count)
    index.update(changed, rows[order[:spare]])  # each is now a copy of another row
    gone = np.union1d(order[-(count // 2 if history == "compacted" else spare) :], [0, count - 1])
    index.remove(gone)
    assert not index._version.in_order and (index._version.deleted == 0) == (history == "compacted")
    return index, Model(rows, metric).update(changed, rows[order[:spare]]).remove(gone)


def place(device):
    """The torch device of the tensors that go with this device."""
    return "cuda" if device == "cuda" else "cpu"


@pytest.fixture
def impose(monkeypatch):
    """impose(index, group_bits, most_queries, **sizes) fixes the layout of that index's searches, and its sizes."""
    from sluicedb.backends.gpu.dense import costs, layout, search

    def impose(index, group_bits, most_queries=4096, subgroup=4, **sizes):
        assert all(hasattr(layout.PassLayout, name) for name in sizes)
        screened = type("Screened", (layout.PassLayout,), sizes)
        unscreened = type("Unscreened", (layout.PassLayout,), {n: sizes[n] for n in sizes.keys() & {"kept_capacity"}})

        def chosen(target, spec, job, plan):
            job = job._replace(batch=min(job.batch, most_queries))
            kind, its_bits = (unscreened, 0) if plan.tier == Tier.EXACT else (screened, group_bits)
            listed = job.eligible * costs.LISTED_SHARE <= job.slots
            return kind(target, spec, job, plan, its_bits, listed, subgroup=subgroup if plan.planes else 0), 1.0

        gpu = index._version.backend
        monkeypatch.setattr(search, "best_layout", chosen)
        monkeypatch.setattr(gpu, "_passes", gpu._bind)  # not through its cache

    return impose


@pytest.fixture
def limit_pieces(monkeypatch):
    """limit_pieces(hits, batch, free) shrinks a join's pieces, its runs of queries, and the memory that it sees."""

    def limit_pieces(hits, batch=joins.PIECE_QUERIES, free=None):
        monkeypatch.setattr(joins, "PIECE_HITS", hits)
        monkeypatch.setattr(joins, "PIECE_QUERIES", batch)
        if free is not None:
            monkeypatch.setattr("sluicedb.core.memory.free_host_bytes", lambda: free)
            monkeypatch.setattr("sluicedb.core.memory.LARGE_BYTES", hits * joins.HIT_BYTES + 1)

    return limit_pieces


def reaching(scores, threshold, metric):
    """A mask of the scores that are at least as good as the threshold."""
    with np.errstate(over="ignore"):
        return scores <= np.float32(threshold) if metric == "l2" else scores >= np.float32(threshold)
