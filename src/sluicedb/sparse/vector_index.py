"""`SparseIndex`: exact search of sparse vectors by dot product."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from sluicedb.core import checks
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError
from sluicedb.core.filters import RowFilter
from sluicedb.core.results import Hits
from sluicedb.core.types import DeviceLike, PathLike
from sluicedb.sparse import storage
from sluicedb.sparse.base import InvertedReader, InvertedWriter
from sluicedb.sparse.postings import Postings
from sluicedb.sparse.search import InvertedIndex, TermQueries
from sluicedb.sparse.vectors import MAX_TERM, SparseBatches, SparseLike, read_vectors, width_of

DICTS_PER_BATCH = 2**14  # single vectors that are taken from an iterator at a time


class SparseSnapshot(InvertedReader):
    """A sparse index as it was at one moment. Later writes do not show in it. `SparseIndex.snapshot` makes one."""

    def __init__(self, version: InvertedIndex, device: Device, dim: int | None) -> None:
        InvertedReader.__init__(self, version, device)
        self._dim = dim

    @property
    def dim(self) -> int | None:
        """Terms are below this. With None they may be any integers from 0 to 2**63 - 1."""
        return self._dim

    def __repr__(self) -> str:
        shape = "rows" if self.dim is None else f"x {self.dim:,}"
        return f"<{type(self).__name__}: {len(self):,} {shape}, on {self.device}>"

    def search(
        self, queries: SparseLike, k: int = 10, *, exclude: RowFilter | None = None, only: RowFilter | None = None
    ) -> Hits:
        """Find the k rows with the highest dot product, among those that share a term with the query.

        Parameters
        ----------
        queries : sparse vector or batch of them
            In any form that `SparseIndex.add` takes. A dict or a 1-D array is one query, and all else is a batch.
            Torch queries give tensors on their device.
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
        InputError
            If a query is malformed or not finite, or has a term that is not below `dim`.
        """
        batch = TermQueries.from_vectors(read_vectors(queries, "queries", self.dim))
        return self._search(batch, queries, k, exclude, only)

    def snapshot(self) -> "SparseSnapshot":
        """Take a read-only view that later writes do not change. It copies nothing.

        Returns
        -------
        SparseSnapshot
        """
        return SparseSnapshot(self._version, self._device, self.dim)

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
        storage.save(path, storage.SPARSE_FILE, {"dim": self.dim}, self._version)


class SparseIndex(SparseSnapshot, InvertedWriter):
    """Exact search of sparse vectors, such as SPLADE's, by dot product. Ids are row numbers, which removal keeps.

    Any number of threads may search while another writes. A write that raises changes nothing.

    Parameters
    ----------
    dim : int, optional
        Terms must be below this, and arrays must have this many columns. By default a term is any integer from 0 to
        2**63 - 1.
    device : str or torch.device
        "auto", "cpu", "cuda" or "cuda:N".

    Examples
    --------
    >>> SparseIndex.build([{2: 3, 9: 1}, {4: 1}], device="cpu").search({9: 10, 2: 1})
    Hits(scores=array([13.], dtype=float32), ids=array([0]))
    """

    def __init__(self, dim: int | None = None, device: DeviceLike = "auto") -> None:
        self._dim = _check_dim(dim)
        InvertedWriter.__init__(self, device, None)

    @classmethod
    def build(cls, vectors: SparseBatches, dim: int | None = None, device: DeviceLike = "auto") -> Self:
        """Make an index of some vectors.

        Parameters
        ----------
        vectors : sparse vectors, or an iterator of batches or of dicts
            In any form that `add` takes.
        dim : int, optional
            Terms must be below this. By default it is the width of the first batch, if that is an array.
        device : str or torch.device
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        SparseIndex

        Raises
        ------
        InputError
            If a vector is malformed or not finite, or has a term that is not below `dim`.
        """
        batches = _batches(vectors)
        first: Any = next(batches, [])
        index, built, count = cls(width_of(first) if dim is None else dim, device), [], 0
        for batch in itertools.chain([first], batches):
            name = f"vectors[{count}:]" if count else "vectors"
            built.append(Postings.from_vectors(read_vectors(batch, name, index.dim)))
            count += built[-1].row_count
        index._append(built[0] if len(built) == 1 else Postings.merge([(each, None) for each in built]))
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
        SparseIndex

        Raises
        ------
        FormatError
            If the file is damaged, too new, or holds another kind of index.
        """
        index = cls(device=device)
        index._dim, segments = storage.load(path, storage.SPARSE_FILE, lambda header: _check_dim(header["dim"]))
        with index._writing():
            index._publish_segments(segments, None)
        return index

    def add(self, vectors: SparseLike) -> range:
        """Append one vector or a batch.

        Parameters
        ----------
        vectors : sparse vector or batch of them
            A SciPy or torch sparse array, a dense array, a dict {term: weight}, a dict with "indices" and "values", or
            a list or column of these. Weights become float32, and repeated terms add up.

        Returns
        -------
        range
            The new row numbers.

        Raises
        ------
        InputError
            If a vector is malformed or not finite, or has a term that is not below `dim`. Nothing is added then.
        InputTypeError
            If the vectors are in none of these forms.
        """
        return self._append(Postings.from_vectors(read_vectors(vectors, "vectors", self.dim)))


def _check_dim(dim: int | None) -> int | None:
    if dim is not None and (dim := checks.positive(dim, "dim")) > MAX_TERM:
        raise InputError(f"dim is {dim:,}; the limit is 2**63 - 1")
    return dim


def _batches(vectors: Any) -> Iterator[Any]:
    """Yield an iterator's batches, with its single dicts gathered into lists. Anything else is one batch."""
    if not isinstance(vectors, Iterator):
        yield vectors
        return
    for are_dicts, items in itertools.groupby(vectors, lambda item: isinstance(item, Mapping)):
        if not are_dicts:
            yield from items
        while batch := list(itertools.islice(items, DICTS_PER_BATCH)):
            yield batch
