"""`TextIndex`: exact keyword search, ranked by BM25."""

from collections.abc import Iterable
from typing import Any, Self

from sluicedb.core.device import Device
from sluicedb.core.filters import RowFilter
from sluicedb.core.results import Hits
from sluicedb.core.types import DeviceLike, PathLike
from sluicedb.sparse import storage
from sluicedb.sparse.base import InvertedReader, InvertedWriter
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import BM25, InvertedIndex, TermQueries
from sluicedb.sparse.tokens import TextsLike, Tokenizer


class TextSnapshot(InvertedReader):
    """A text index as it was at one moment. Later writes do not show in it. `TextIndex.snapshot` makes one."""

    def __init__(self, version: InvertedIndex, device: Device, tokenizer: Tokenizer) -> None:
        InvertedReader.__init__(self, version, device)
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        """What splits texts and queries into tokens. Call it on a string to see them."""
        return self._tokenizer

    @property
    def bm25(self) -> BM25:
        """The formula's `k1` and `b`."""
        assert self._version.bm25 is not None
        return self._version.bm25

    def __repr__(self) -> str:
        formula = f"BM25 with k1={self.bm25.k1:g} and b={self.bm25.b:g}"
        return f"<{type(self).__name__}: {len(self):,} texts, {formula}, on {self.device}>"

    def search(
        self, queries: TextsLike, k: int = 10, *, exclude: RowFilter | None = None, only: RowFilter | None = None
    ) -> Hits:
        """Find the k texts with the highest BM25 score, among those that share a token with the query.

        Parameters
        ----------
        queries : str, or sequence of strings or of lists of tokens
            A string is one query, and any sequence is a batch.
        k : int
            Hits for each query. There is no upper limit.
        exclude : row numbers, boolean mask or RowSet, optional
            Rows to leave out. A mask has length `row_count`. Filters apply before selection, and change no score.
        only : row numbers, boolean mask or RowSet, optional
            The only rows that may be hits.

        Returns
        -------
        Hits
            Best first, with ties going to the lower row. One query gives 1-D arrays. A batch gives arrays of shape
            (queries, min(k, len(index))), padded with id -1 and minus infinity.

        Raises
        ------
        InputTypeError
            If a query is neither a string nor a list of strings.
        """
        return self._search(TermQueries.from_texts(queries, self._tokenizer), None, k, exclude, only)

    def snapshot(self) -> "TextSnapshot":
        """Take a read-only view that later writes do not change. It copies nothing.

        Returns
        -------
        TextSnapshot
        """
        return TextSnapshot(self._version, self._device, self._tokenizer)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there.

        Parameters
        ----------
        path : str or path-like
            The file to write or replace. What removed rows held is not written.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        settings = {"k1": self.bm25.k1, "b": self.bm25.b, "tokenizer": self._tokenizer.settings()}
        storage.save(path, storage.TEXT_FILE, settings, self._version)


class TextIndex(TextSnapshot, InvertedWriter):
    """Exact keyword search with Lucene's BM25. Ids are row numbers, which removal keeps.

    After any adds and removes, scores are those of a fresh index of the same texts. Any number of threads may search
    while another writes. A write that raises changes nothing.

    Parameters
    ----------
    k1 : float
        From 0 to 1,000,000. The higher it is, the longer repeats of a term go on raising a text's score.
    b : float
        From 0 to 1. The higher it is, the more a long text is marked down.
    stemmer : str, optional
        The name of a Snowball stemmer, such as "english". It needs the `stem` extra.
    stopwords : collection of str
        Words to leave out of texts and queries.
    tokenizer_version : {1, 2}
        Version 2, which new collections use, folds accents and vowel points, and keeps C++ and C# apart from C.
    device : str or torch.device
        "auto", "cpu", "cuda" or "cuda:N".

    Examples
    --------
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
        tokenizer_version: int = 1,
        device: DeviceLike = "auto",
    ) -> None:
        bm25, self._tokenizer = BM25(k1, b), Tokenizer(stemmer, stopwords, version=tokenizer_version)
        InvertedWriter.__init__(self, device, bm25)

    @classmethod
    def build(
        cls,
        texts: TextsLike,
        *,
        k1: float = BM25.k1,
        b: float = BM25.b,
        stemmer: str | None = None,
        stopwords: Iterable[str] = (),
        tokenizer_version: int = 1,
        device: DeviceLike = "auto",
    ) -> Self:
        """Make an index of some texts.

        Parameters
        ----------
        texts : iterable of strings or of lists of tokens
            In any form that `add` takes.
        k1 : float
            From 0 to 1,000,000. The higher it is, the longer repeats of a term go on raising a text's score.
        b : float
            From 0 to 1. The higher it is, the more a long text is marked down.
        stemmer : str, optional
            The name of a Snowball stemmer, such as "english". It needs the `stem` extra.
        stopwords : collection of str
            Words to leave out of texts and queries.
        tokenizer_version : {1, 2}
            Version 2, which new collections use, folds accents and vowel points, and keeps C++ and C# apart from C.
        device : str or torch.device
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        TextIndex

        Raises
        ------
        InputTypeError
            If a text is neither a string nor a list of strings.
        """
        index = cls(
            k1=k1, b=b, stemmer=stemmer, stopwords=stopwords, tokenizer_version=tokenizer_version, device=device
        )
        index.add(texts)
        return index

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto") -> Self:
        """Open a file that `save` wrote, on any device.

        Parameters
        ----------
        path : str or path-like
            The saved file.
        device : str or torch.device
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        TextIndex

        Raises
        ------
        FormatError
            If the file is damaged, too new, or holds another kind of index.
        """
        index = cls(device=device)
        (bm25, index._tokenizer), segments = storage.load(path, storage.TEXT_FILE, _read_settings)
        with index._writing():
            index._publish_segments(segments, bm25)
        return index

    def add(self, texts: TextsLike) -> range:
        """Append one text or a batch.

        Parameters
        ----------
        texts : str, or iterable of strings or of lists of tokens
            A string is split by `tokenizer`. A list of tokens is used as it is.

        Returns
        -------
        range
            The new row numbers.

        Raises
        ------
        InputTypeError
            If a text is neither a string nor a list of strings. Nothing is added then.
        """
        return self._append(Postings.from_texts(texts, self._tokenizer))


def _read_settings(header: dict[str, Any]) -> tuple[BM25, Tokenizer]:
    return BM25(header["k1"], header["b"]), Tokenizer.from_settings(header["tokenizer"])
