"""The self-check of a backend's sparse and BM25 search against NumPy."""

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

TERMS, DENSITIES = "abcde", [0.4, 0.4, 0.4, 0.4, 0.04]  # each term, and the share of the rows that have it


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    """The named checks that `sluicedb doctor` runs."""
    yield "sparse search", partial(check_search, backend, text=False)
    yield "BM25 search", partial(check_search, backend, text=True)


def check_search(backend: Backend, text: bool) -> str:
    """Run two filtered queries on random vectors or texts. Describes a wrong answer, or returns "".

    There are enough rows for a GPU to screen its tiles, and all terms but the last are common enough to be sketched.
    """
    rows, k, rng = 2601 if backend.name == "interpreter" else 50_001, 2, np.random.default_rng(0)
    shape = rows + 2, len(TERMS)  # the last two rows are the queries
    table: Array = rng.integers(1, 9, shape) * (rng.random(shape) < DENSITIES)
    table[rows:, ::2] = 3  # so that no query is empty
    eligible = rng.random(rows) < 0.8
    if text:
        texts = [list("".join(map(str.__mul__, TERMS, counts))) for counts in table.tolist()]
        bm25, postings = BM25(), Postings.from_texts(texts[:rows], Tokenizer())
        queries, counts = TermQueries.from_texts(texts[rows:], Tokenizer()), table[:rows]
        lengths = counts.sum(1, keepdims=True)
        values: Array = counts / (counts + (bm25.k1 * (1 - bm25.b) + bm25.k1 * bm25.b / lengths.mean() * lengths))
        weights: Array = table[rows:] * [math.log1p((rows - size + 0.5) / (size + 0.5)) for size in (counts > 0).sum(0)]
    else:
        table = (table * rng.standard_normal(shape)).astype(np.float32).astype(np.float64)
        bm25, postings = None, Postings.from_vectors(read_vectors(table[:rows], "vectors"))
        values, weights = table[:rows], table[rows:]
        queries = TermQueries.from_vectors(read_vectors(weights, "queries"))
    sums = (weights[:, None] * values).cumsum(2)[..., -1].astype(np.float32)  # unlike `sum`, this adds in order
    sums[~(eligible & ((weights != 0) @ (values != 0).T))] = -np.inf
    best, index = np.argsort(-sums, stable=True)[:, :k], InvertedIndex(backend, [SparseSegment(postings)], bm25)
    scores, ids = map(to_numpy, index.search(queries, k, [eligible], gated=False))
    right = np.array_equal(ids, best) and np.array_equal(scores, np.take_along_axis(sums, best, 1))
    return "" if right else f"the best {k} of {rows} {'texts' if text else 'sparse vectors'} are wrong"
