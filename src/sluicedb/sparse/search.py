"""Search several segments as one inverted index.

The host looks each query term up in every segment's vocabulary. For texts it also turns the document frequencies of
the live rows into BM25's weights, so no stored posting depends on other rows. The backend's kernels then sum the lists
and select the best rows.
"""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb import backends
from sluicedb.backends import gate
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.postings import LengthNorm, PostingsKernels, SegmentScan, SparseJob
from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.results import empty_hits
from sluicedb.core.versioned import lazy
from sluicedb.host.buffers import as_read_only
from sluicedb.host.postings import add_list_sizes, count_reached, idf_weights
from sluicedb.sparse.segment import SparseSegment
from sluicedb.sparse.tokens import TextsLike, Tokenizer, token_lists
from sluicedb.sparse.vectors import SparseRows
from sluicedb.sparse.vocabulary import IntegerVocabulary, Vocabulary, WordVocabulary

MAX_K1 = 1e6

Masks = Sequence[Array | None] | None  # a mask over each segment's rows


@dataclass(frozen=True)
class BM25:
    """The parameters of the BM25 formula.

    Attributes
    ----------
    k1 : float
        From 0 to 1,000,000. The higher it is, the longer repeats of a term go on raising a text's score.
    b : float
        From 0 to 1. The higher it is, the more a long text is marked down.
    """

    k1: float = 1.2
    b: float = 0.75

    def __post_init__(self) -> None:
        for name, value, highest in (("k1", self.k1, MAX_K1), ("b", self.b, 1)):
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise InputTypeError(f"{name} must be a number, not {value!r}")
            if not 0 <= (value if isinstance(value, int) else float(value)) <= highest:
                raise InputError(f"{name} must be between 0 and {highest:,.0f}, not {value}")
            object.__setattr__(self, name, float(value))


class TermQueries(NamedTuple):
    """A batch of queries in CSR form. Each query's terms ascend, which fixes the order in which a score is summed."""

    pointers: NDArray[np.int64]  # query i has the terms from pointers[i] up to pointers[i + 1]
    terms: Vocabulary
    weights: NDArray[np.float64]  # for a text, how often the query has the term
    single: bool  # whether the caller gave one query, and not a batch of one

    @classmethod
    def from_vectors(cls, rows: SparseRows) -> "TermQueries":
        terms = IntegerVocabulary(as_read_only(rows.terms, np.int64))
        return cls(np.array(rows.pointers, np.int64), terms, rows.weights.astype(np.float64), rows.single)

    @classmethod
    def from_texts(cls, texts: TextsLike, tokenizer: Tokenizer, name: str = "queries") -> "TermQueries":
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
        terms = WordVocabulary.from_strings(words)
        return cls(np.array(pointers, np.int64), terms, np.array(repeats, np.float64), isinstance(texts, str))


class InvertedIndex:
    """Segments laid end to end, on one backend. It never changes, so it is one version of a public index.

    With `bm25` the segments hold texts, and BM25's statistics are those of all their live rows.
    """

    def __init__(self, backend: Backend, segments: Sequence[SparseSegment], bm25: BM25 | None = None) -> None:
        self.backend, self.segments, self.bm25 = backend, tuple(segments), bm25
        *firsts, self.row_count = itertools.accumulate((segment.row_count for segment in segments), initial=0)
        self.placed = list(zip(firsts, segments, strict=True))  # each segment, after the id of its row 0
        self.live = sum(segment.live for segment in segments)
        self.kernels: PostingsKernels = backends.kernels(backend, "postings")

    def search(self, queries: TermQueries, k: int, eligible: Masks = None, gated: bool = True) -> tuple[Array, Array]:
        """Return scores and ids as the backend's arrays, with up to k columns, padded with minus infinity and -1.

        `eligible` has a mask for each segment, which must leave out its deleted rows. None, for the whole or for a
        segment, stands for all live rows. Call this within the backend's guard. Untried hardware must first pass a
        self-check, whose own search is not `gated`.
        """
        if gated and not self.backend.tried:
            gate.require(self.backend, "postings:check_search", self.bm25 is not None)
        backend, scans, sizes = self.backend, [], np.zeros(len(queries.weights), np.int64)
        for at, (first, segment) in enumerate(self.placed):
            if segment.live and (postings := segment.postings).vocabulary.size:
                list_ids = postings.vocabulary.find(queries.terms)
                if self.bm25 is None:  # the sizes only estimate the work, so deleted rows may count
                    add_list_sizes(postings.lists.starts, list_ids, sizes)
                else:
                    segment.add_frequencies(list_ids, sizes)
                mask = backend.put(eligible[at]) if eligible and eligible[at] is not None else segment.mask_on(backend)
                scans.append(SegmentScan(postings.lists_on(backend), first, mask, list_ids))
        most_hits, reached = count_reached(queries.pointers, sizes)
        if not most_hits:
            return empty_hits(backend, (len(queries.pointers) - 1, 0))
        weights, length_norm = queries.weights, (0.0, 0.0)
        if self.bm25 is not None:
            weights, (texts, length_norm) = np.empty(len(sizes)), self._text_statistics
            idf_weights(queries.weights, sizes, texts, weights)
        job = SparseJob(queries.pointers, weights, length_norm, min(k, most_hits, self.live), reached)
        return self.kernels.search(scans, job)

    @lazy
    def _text_statistics(self) -> tuple[int, LengthNorm]:
        """The number of live texts, and BM25's length normalisation for their mean length."""
        assert self.bm25 is not None
        texts, tokens = map(sum, zip(*(segment.text_totals for segment in self.segments), strict=True))
        return texts, (self.bm25.k1 * (1 - self.bm25.b), self.bm25.k1 * self.bm25.b / (tokens / texts))
