"""Exact keyword search, ranked by BM25."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Self

from sluicedb.backends import choose
from sluicedb.core.device import Device
from sluicedb.core.results import Hits
from sluicedb.sparse import storage
from sluicedb.sparse.base import Reader, Writer
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.tokens import Tokenizer


class TextSnapshot(Reader):
    """A text index as it was at one moment. Later writes do not show in it."""

    def __init__(self, corpus: InvertedIndex, device: Device, tokenizer: Tokenizer) -> None:
        Reader.__init__(self, corpus, device)
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        """Call it on a string to see its tokens."""
        return self._tokenizer

    @property
    def bm25(self) -> BM25:
        """The formula's `k1` and `b`."""
        assert self._corpus.bm25 is not None
        return self._corpus.bm25

    def __repr__(self) -> str:
        formula = f"BM25 with k1={self.bm25.k1:g} and b={self.bm25.b:g}"
        return f"<{type(self).__name__}: {len(self):,} texts, {formula}, on {self.device}>"

    def search(self, queries: Any, k: int = 10, *, exclude: Any = None, only: Any = None) -> Hits:
        """The k texts with the highest BM25 score, among those that share a token with the query.

        A string is one query. A batch is a sequence of strings or of lists of tokens. Ties go to the lower row.
        `exclude` and `only` are row numbers, masks of length `row_count` or row sets. They change no score.
        """
        return self._search(TermQueries.from_texts(queries, self._tokenizer), None, k, exclude, only)

    def snapshot(self) -> "TextSnapshot":
        """A read-only view that later writes do not change. It copies nothing."""
        return TextSnapshot(self._corpus, self._device, self._tokenizer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there."""
        settings = {**asdict(self.bm25), "tokenizer": self._tokenizer.settings()}
        storage.save(storage.TEXT, settings, self._corpus, path)


class TextIndex(TextSnapshot, Writer):
    """Exact keyword search with Lucene's BM25. Ids are row numbers, which removal keeps.

    A text is a string, or a list of tokens, which are used as they are. `stemmer` and `stopwords` are those of
    `Tokenizer`. After any adds and removes, scores are those of a fresh index of the same texts. Any number of threads
    may search while another writes. A write that raises changes nothing.

    >>> TextIndex.build(["owl barn", "owl nest"], device="cpu").search("Nest").ids
    array([1])
    """

    def __init__(
        self,
        *,
        k1: float = BM25.k1,
        b: float = BM25.b,
        stemmer: str | None = None,
        stopwords: Iterable[str] = (),
        device: Any = "auto",
    ) -> None:
        bm25, self._tokenizer = BM25(k1, b), Tokenizer(stemmer, stopwords)
        backend, chosen = choose(device)
        Writer.__init__(self, InvertedIndex(backend, [], bm25), chosen)

    @classmethod
    def build(
        cls,
        texts: Any,
        *,
        k1: float = BM25.k1,
        b: float = BM25.b,
        stemmer: str | None = None,
        stopwords: Iterable[str] = (),
        device: Any = "auto",
    ) -> Self:
        """An index of any iterable of texts."""
        index = cls(k1=k1, b=b, stemmer=stemmer, stopwords=stopwords, device=device)
        index.add(texts)
        return index

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "auto") -> Self:
        """Open what `save` wrote, on any device. Raises FormatError if the file is damaged or too new."""
        index = cls(device=device)
        (bm25, index._tokenizer), parts = storage.load(
            storage.TEXT,
            path,
            lambda saved: (BM25(saved["k1"], saved["b"]), Tokenizer.from_settings(saved["tokenizer"])),
        )
        with index._writing() as corpus:
            index._corpus = InvertedIndex(corpus.backend, [], bm25)
            index._publish(parts)
        return index

    def add(self, texts: Any) -> range:
        """Append one string or an iterable of texts, and return the new row numbers."""
        return self._append(Postings.from_texts(texts, self._tokenizer))
