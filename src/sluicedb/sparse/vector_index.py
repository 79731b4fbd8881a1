"""Exact search of sparse vectors."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError
from sluicedb.core.results import Hits
from sluicedb.sparse import storage
from sluicedb.sparse.base import Reader, Writer
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import InvertedIndex, TermQueries
from sluicedb.sparse.vectors import MAX_TERM, read_vectors, width_of

STREAMED_DICTS = 2**14  # read at a time


class SparseSnapshot(Reader):
    """A sparse index as it was at one moment. Later writes do not show in it."""

    def __init__(self, corpus: InvertedIndex, device: Device, dim: int | None) -> None:
        Reader.__init__(self, corpus, device)
        self._dim = dim

    @property
    def dim(self) -> int | None:
        """Terms are below this. With None they may be any integers from 0 to 2**63 - 1."""
        return self._dim

    def __repr__(self) -> str:
        shape = "rows" if self.dim is None else f"x {self.dim:,}"
        return f"<{type(self).__name__}: {len(self):,} {shape}, on {self.device}>"

    def search(self, queries: Any, k: int = 10, *, exclude: Any = None, only: Any = None) -> Hits:
        """The k rows with the highest dot product, among those that share a term with the query.

        A dict or a 1-D array is one query, and all else is a batch. Ties go to the lower row. `exclude` and `only` are
        row numbers, masks of length `row_count` or row sets, and apply before the best are chosen.
        """
        return self._search(
            TermQueries.from_vectors(read_vectors(queries, "queries", self.dim)), queries, k, exclude, only
        )

    def snapshot(self) -> "SparseSnapshot":
        """A read-only view that later writes do not change. It copies nothing."""
        return SparseSnapshot(self._corpus, self._device, self.dim)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there."""
        storage.save(storage.SPARSE, {"dim": self.dim}, self._corpus, path)


class SparseIndex(SparseSnapshot, Writer):
    """Exact search of sparse vectors, such as SPLADE's, by dot product. Ids are row numbers, which removal keeps.

    A vector is a row of a SciPy or torch sparse array, a dict {term: weight}, or a dict with "indices" and "values".
    Any number of threads may search while another writes. A write that raises changes nothing.

    >>> SparseIndex.build([{2: 3, 9: 1}, {4: 1}], device="cpu").search({9: 10, 2: 1})
    Hits(scores=array([13.], dtype=float32), ids=array([0]))
    """

    def __init__(self, dim: int | None = None, device: Any = "auto") -> None:
        self._dim = _checked(dim)
        backend, chosen = choose(device)
        Writer.__init__(self, InvertedIndex(backend, []), chosen)

    @classmethod
    def build(cls, vectors: Any, dim: int | None = None, device: Any = "auto") -> Self:
        """An index of some vectors, or of an iterator of batches. Arrays give `dim` by their width."""
        batches = _batches(vectors)
        first: Any = next(batches, [])
        index, runs, count = cls(width_of(first) if dim is None else dim, device), [], 0
        for batch in itertools.chain([first], batches):
            name = f"vectors[{count}:]" if count else "vectors"
            runs.append(Postings.from_vectors(read_vectors(batch, name, index.dim)))
            count += runs[-1].count
        index._append(runs[0] if len(runs) == 1 else Postings.merge([(run, None) for run in runs]))
        return index

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "auto") -> Self:
        """Open what `save` wrote, on any device. Raises FormatError if the file is damaged or too new."""
        index = cls(device=device)
        index._dim, parts = storage.load(storage.SPARSE, path, lambda header: _checked(header["dim"]))
        with index._writing():
            index._publish(parts)
        return index

    def add(self, vectors: Any) -> range:
        """Append one vector or a batch, and return the new row numbers."""
        return self._append(Postings.from_vectors(read_vectors(vectors, "vectors", self.dim)))


def _checked(dim: Any) -> int | None:
    number = None if dim is None else checks.positive(dim, "dim")
    if number is not None and number > MAX_TERM:
        raise InputError(f"dim is {number:,}; the limit is 2**63 - 1")
    return number


def _batches(vectors: Any) -> Iterator[Any]:
    if not isinstance(vectors, Iterator):
        yield vectors
        return
    for dicts, items in itertools.groupby(vectors, lambda item: isinstance(item, Mapping)):
        if not dicts:
            yield from items
        while batch := list(itertools.islice(items, STREAMED_DICTS)):
            yield batch
