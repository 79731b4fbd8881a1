"""Search made-up postings on a backend, and say how the answers differ from NumPy's: "" if they do not."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.segment import SparseSegment
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.sparse.vectors import read_vectors

TERMS = "abcde"


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "sparse search", partial(trial, backend, False)
    yield "BM25 search", partial(trial, backend, True)


def trial(backend: Backend, text: bool) -> str:
    """A GPU gets enough tiles to screen them. All terms but the last are common enough for a column of codes."""
    rows, k = 2601 if backend.name == "interpreter" else 50_001, 2
    rng = np.random.default_rng(0)
    table: Array = rng.integers(1, 9, (rows + 2, len(TERMS))) * (
        rng.random((rows + 2, len(TERMS))) < [0.4, 0.4, 0.4, 0.4, 0.04]
    )
    table[rows:, ::2], allowed = 3, rng.random(rows) < 0.8
    if text:
        texts = [list("".join(map(str.__mul__, TERMS, counts))) for counts in table.tolist()]
        bm25, postings = BM25(), Postings.from_texts(texts[:rows], Tokenizer())
        queries, counts = TermQueries.from_texts(texts[rows:], Tokenizer()), table[:rows]
        lengths = counts.sum(1, keepdims=True)
        values: Array = counts / (counts + (bm25.k1 * (1 - bm25.b) + bm25.k1 * bm25.b / lengths.mean() * lengths))
        weights: Array = table[rows:] * [math.log1p((rows - size + 0.5) / (size + 0.5)) for size in (counts > 0).sum(0)]
    else:
        table = (table * rng.standard_normal(table.shape)).astype(np.float32).astype(np.float64)
        bm25, postings = None, Postings.from_vectors(read_vectors(table[:rows], "vectors"))
        values, weights = table[:rows], table[rows:]
        queries = TermQueries.from_vectors(read_vectors(weights, "queries"))
    sums = (weights[:, None] * values).cumsum(2)[..., -1].astype(np.float32)
    sums[~(allowed & ((weights != 0) @ (values != 0).T))] = -np.inf
    best = np.argsort(-sums, stable=True)[:, :k]
    scores, ids = map(
        to_numpy, InvertedIndex(backend, [SparseSegment(postings)], bm25).search_on_trust(queries, k, [allowed])
    )
    right = np.array_equal(ids, best) and np.array_equal(scores, np.take_along_axis(sums, best, 1))
    return "" if right else f"the best {k} of {rows} {'texts' if text else 'sparse vectors'} are wrong"
