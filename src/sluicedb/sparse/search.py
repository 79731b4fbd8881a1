"""Search several runs of postings as one index."""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.postings import Kernels, Request, Scan
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.host import postings as build
from sluicedb.host.buffers import as_read_only
from sluicedb.sparse.segment import SparseSegment
from sluicedb.sparse.texts import token_lists
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.sparse.vectors import SparseRows
from sluicedb.sparse.vocabulary import Numbers, Vocabulary, Words

MAX_K1 = 1e6


@dataclass(frozen=True)
class BM25:
    """`k1` sets how long repeats of a term go on counting, and `b` how much a long text is marked down."""

    k1: float = 1.2
    b: float = 0.75

    def __post_init__(self) -> None:
        for name, value, highest in (("k1", self.k1, MAX_K1), ("b", self.b, 1)):
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise InputTypeError(f"{name} must be a number, not {value!r}")
            if not 0 <= float(value) <= highest:
                raise InputError(f"{name} must be between 0 and {highest:,.0f}, not {value}")
            object.__setattr__(self, name, float(value))


class TermQueries(NamedTuple):
    """Query i has the terms from `pointers[i]` up to `pointers[i + 1]`, in the ascending order of the sum."""

    pointers: NDArray[np.int64]
    terms: Vocabulary
    weights: NDArray[np.float64]  # for a text, how often it has the term
    single: bool

    @classmethod
    def from_vectors(cls, bags: SparseRows) -> "TermQueries":
        terms = Numbers(as_read_only(bags.terms, np.int64))
        return cls(np.array(bags.pointers, np.int64), terms, bags.weights.astype(np.float64), bags.single)

    @classmethod
    def from_texts(cls, texts: Any, tokenizer: Tokenizer, name: str = "queries") -> "TermQueries":
        words: list[str] = []
        repeats: list[int] = []
        pointers = [0]
        for tokens in token_lists(texts, tokenizer, name):
            counts = dict.fromkeys(sorted(tokens), 0)  # several times quicker than a Counter
            for token in tokens:
                counts[token] += 1
            words += counts
            repeats += counts.values()
            pointers.append(len(words))
        return cls(np.array(pointers, np.int64), Words.of(words), np.array(repeats, np.float64), isinstance(texts, str))


class InvertedIndex:
    """Parts laid end to end. With `bm25` they hold texts, and its statistics are those of all their live rows."""

    def __init__(self, backend: Backend, parts: Sequence[SparseSegment], bm25: BM25 | None = None) -> None:
        self.backend, self.parts, self.bm25 = backend, tuple(parts), bm25
        *self.firsts, self.row_count = itertools.accumulate((part.count for part in parts), initial=0)
        self.live = sum(part.live for part in parts)
        self.kernels: Kernels = backends.kernels(backend, "postings")
        self._formula: tuple[int, float, float] | None = None

    def search(
        self, queries: TermQueries, k: int, allowed: Sequence[Array | None] | None = None
    ) -> tuple[Array, Array]:
        """Scores and ids as the backend's arrays, with up to k columns, padded with minus infinity and -1.

        `allowed` has a mask over each part's rows, or None for all. Call this within the backend's guard.
        """
        if not self.backend.tried:
            gate.require(self.backend, "postings:trial", self.bm25 is not None)
        return self.search_on_trust(queries, k, allowed)

    def search_on_trust(
        self, queries: TermQueries, k: int, allowed: Sequence[Array | None] | None = None
    ) -> tuple[Array, Array]:
        """The same, without first trying out an untried kind of GPU."""
        backend, scans, sizes = self.backend, [], np.zeros(len(queries.weights), np.int64)
        for at, part in enumerate(self.parts):
            if part.live and part.postings.vocabulary.size:
                places, mask = part.postings.vocabulary.find(queries.terms), part.mask_on(backend)
                if self.bm25 is None:
                    build.add_sizes(part.postings.lists.starts, places, sizes)
                else:
                    part.add_sizes(places, sizes)
                if allowed is not None and allowed[at] is not None:
                    mask = backend.put(allowed[at]) if mask is None else backend.put(allowed[at]) & mask
                scans.append(Scan(part.postings.on(backend), self.firsts[at], mask, places))
        most, postings = build.most_hits(queries.pointers, sizes)
        if not most:
            shape = len(queries.pointers) - 1, 0
            return backend.empty(shape, "float32"), backend.empty(shape, "int64")
        weights, base, slope = queries.weights, 0.0, 0.0
        if self.bm25 is not None:
            weights, (texts, base, slope) = np.empty(len(sizes)), self._statistics(self.bm25)
            build.weigh(queries.weights, sizes, texts, weights)
        request = Request(queries.pointers, weights, (base, slope), min(k, most, self.live), postings)
        return self.kernels.search(scans, request)

    def _statistics(self, bm25: BM25) -> tuple[int, float, float]:
        if self._formula is None:
            texts, tokens = map(sum, zip(*(part.totals() for part in self.parts), strict=True))
            self._formula = texts, bm25.k1 * (1 - bm25.b), bm25.k1 * bm25.b / (tokens / texts)
        return self._formula
