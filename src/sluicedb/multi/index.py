"""`MultiVectorIndex`: exact search of documents that each have a matrix of vectors."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, dtype_name, like, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.filters import SearchFilter, distinct_rows, named_rows, row_mask, split_filters
from sluicedb.core.matrices import Matrices, read_matrices
from sluicedb.core.results import Hits
from sluicedb.core.types import AnyArray, DeviceLike, Metric, PathLike, RowNumbers, StorageType
from sluicedb.core.vectors import BadRow, VectorSpec, is_stream, natural_dtype
from sluicedb.core.versioned import IndexReader, IndexWriter, WriteLock
from sluicedb.dense import accessors
from sluicedb.multi import storage
from sluicedb.multi.search import Documents, MatrixQueries, nearest
from sluicedb.multi.version import MultiVersion, document_chunks, require_checked_kernels

MatricesLike: TypeAlias = AnyArray | Sequence[AnyArray]
STREAMED_DOCUMENTS = 256  # that are taken from an iterator at a time


class MultiVectorSnapshot(IndexReader[MultiVersion]):
    """A multi-vector index as it was at one moment. `MultiVectorIndex.snapshot` makes one."""

    @property
    def dim(self) -> int:
        """The width of the vectors."""
        return self._version.spec.dim

    @property
    def metric(self) -> str:
        """How a query's row is scored against a document's: "cosine", "dot" or "l2"."""
        return self._version.spec.metric

    @property
    def dtype(self) -> str:
        """The type in which the vectors are stored."""
        return self._version.spec.dtype

    @property
    def vector_count(self) -> int:
        """How many vectors the documents have in all."""
        return self._version.vectors.live

    def __repr__(self) -> str:
        size = f"{len(self):,} documents, {self.vector_count:,} x {self.dim:,} {self.dtype}"
        return f"<{type(self).__name__}: {size}, {self.metric}, on {self.device}>"

    def search(
        self,
        queries: MatricesLike,
        k: int = 10,
        *,
        exclude: SearchFilter | None = None,
        only: SearchFilter | None = None,
    ) -> Hits:
        """Find the exact k best documents. A score is the sum, over the query's rows, of each row's best match.

        Parameters
        ----------
        queries : array of shape (rows, dim), or a batch: an array (n_queries, rows, dim) or a sequence of matrices
            Queries may differ in their number of rows. Torch queries give tensors on their device.
        k : int
            Hits for each query. There is no upper limit.
        exclude : row numbers, boolean mask or RowSet, or a list of rows for each query, or SameLabel, optional
            Documents to leave out. Filters apply before selection, and change no score.
        only : as `exclude`, optional
            The only documents that may be hits. No others are read, so this reranks another search's candidates.

        Returns
        -------
        Hits
            Best first, with ties going to the lower row. One query gives 1-D arrays. A batch gives arrays of shape
            (queries, min(k, len(index))), padded with id -1 and the worst infinity.

        Raises
        ------
        InputError
            If a query has no rows, or a row has the wrong width, holds NaN or infinity, or is zero under cosine.
        """
        version, k = self._version, checks.positive(k, "k")
        backend, batch = version.backend, MatrixQueries(queries, version.spec, "queries")
        with backend.guard():
            exclude, only, own = split_filters(backend, version.row_count, len(batch.matrices), exclude, only)
            documents = version.documents.allowed_by(row_mask(backend, version.row_count, exclude, only))
            scores, ids = nearest(documents, batch, min(k, len(documents.rows) if batch.single else version.live), own)
            if batch.single:
                scores, ids = (scores[ids >= 0], ids[ids >= 0]) if own else (scores[0], ids[0])
            given = batch.matrices[0] if batch.matrices else queries
            return Hits(like(scores, given), like(ids, given))

    def get(self, rows: RowNumbers) -> list[NDArray[Any]]:
        """Copy some documents, as they are stored.

        Parameters
        ----------
        rows : row numbers

        Returns
        -------
        list of arrays of shape (rows, dim)

        Raises
        ------
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed.
        """
        version = self._version
        with version.backend.guard():
            spans = to_numpy(version.spans[version.positions_of(named_rows(rows, version.row_count))])
            lengths = (spans[:, 1] - spans[:, 0]).astype(np.int64)
            memory.require(int(lengths.sum()) * version.spec.row_bytes, "the documents", "get fewer at a time")
            return [each for part in document_chunks(lengths, version.spec) for each in version.gather(spans[part])]

    def memory(self) -> accessors.Memory:
        """Report the bytes that the index holds on its device.

        Returns
        -------
        Memory
        """
        version = self._version
        report, lists = accessors.memory(version.vectors), int(version.spans.nbytes + version.rows.nbytes)
        return replace(report, bookkeeping=report.bookkeeping + lists, on_device=report.on_device + lists)

    def snapshot(self) -> "MultiVectorSnapshot":
        """Take a read-only view that later writes do not change. It copies nothing.

        Returns
        -------
        MultiVectorSnapshot
        """
        return MultiVectorSnapshot(self._version, self._device)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there.

        Parameters
        ----------
        path : str or path-like
            The file to write or replace. Removed documents are not written.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        with self._backend.guard():
            storage.save(self._version, path)


class MultiVectorIndex(MultiVectorSnapshot, IndexWriter[MultiVersion]):
    """Exact late-interaction search (MaxSim) of documents with several vectors each, as ColBERT and ColPali make them.

    Ids are the documents' row numbers, which removal keeps. Any number of threads may search while another writes. A
    write that raises changes nothing.

    Parameters
    ----------
    dim : int
        The width of the vectors.
    metric : "dot", "cosine" or "l2"
        Under l2 a score is the sum of each query row's least squared distance, so lower is better.
    dtype : "float32", "float16" or "bfloat16"
        The type in which the vectors are stored.
    device : "auto", "cpu", "cuda" or "cuda:N"
        "auto" takes a GPU if one works.

    Examples
    --------
    >>> index = MultiVectorIndex.build([[[1, 0], [0, 2]], [[1, 1]]], device="cpu")
    >>> index.search([[3, 0], [0, 1]])
    Hits(scores=array([5., 4.], dtype=float32), ids=array([0, 1]))
    """

    def __init__(
        self, dim: int, metric: Metric = "dot", dtype: StorageType = "float32", device: DeviceLike = "auto"
    ) -> None:
        spec, (backend, chosen) = VectorSpec.checked(dim, metric, dtype), choose(device)
        with backend.guard():
            super().__init__(MultiVersion.new(backend, spec), chosen)
        self._write_lock = WriteLock()

    @classmethod
    def build(
        cls, documents: MatricesLike | Iterable[AnyArray], metric: Metric = "dot", dtype: StorageType | None = None,
        device: DeviceLike = "auto",
    ) -> Self:  # fmt: skip
        """Make an index of some documents.

        Parameters
        ----------
        documents : sequence or iterable of arrays of shape (rows, dim), or an array of shape (n_documents, rows, dim)
            Each has at least one row. Leave padding out, as every row counts.
        metric : "dot", "cosine" or "l2"
        dtype : "float32", "float16" or "bfloat16", optional
            By default float16 and bfloat16 keep their type, and all else becomes float32.
        device : "auto", "cpu", "cuda" or "cuda:N"
            "auto" takes a GPU if one works.

        Returns
        -------
        MultiVectorIndex

        Raises
        ------
        InputError
            If a document has no rows, or a vector has the wrong width, holds NaN or infinity, overflows `dtype`, or is
            zero under cosine.
        OutOfMemoryError
            If the vectors and their sketch do not fit on the device.
        """
        streamed = is_stream(documents) and not isinstance(documents, Mapping)
        stream = iter(cast(Iterable[Any], documents) if streamed else ())
        first = itertools.islice(stream, STREAMED_DOCUMENTS) if streamed else documents
        matrices, single = read_matrices(first, None, "documents")
        if not matrices:
            raise InputError(
                "documents is empty, so their width is unknown; MultiVectorIndex(dim) makes an empty index"
            )
        index = cls(matrices[0].shape[1], metric, natural_dtype(matrices[0]) if dtype is None else dtype, device)
        with index._writing() as version:
            version = MultiVersion.new(version.backend, version.spec, sum(matrix.shape[0] for matrix in matrices))
            while matrices:
                count = version.row_count
                if dtype is None and index.dtype != "float32":
                    _refuse_other_types(matrices, index.dtype, count)
                version = _appended(version, matrices, None if single else count)
                numbers = range(version.row_count, version.row_count + STREAMED_DOCUMENTS)
                matrices = read_matrices(itertools.islice(stream, len(numbers)), index.dim, "documents", numbers)[0]
            index._publish(version)
        return index

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto") -> Self:
        """Open what `save` wrote, on any device.

        Parameters
        ----------
        path : str or path-like
        device : "auto", "cpu", "cuda" or "cuda:N"
            "auto" takes a GPU if one works.

        Returns
        -------
        MultiVectorIndex

        Raises
        ------
        FormatError
            If the file is damaged, too new, or holds another kind of index.
        """
        index = cls(1, device=device)
        with index._writing() as version:
            index._publish(storage.load(version.backend, path))
        return index

    def add(self, documents: MatricesLike) -> range:
        """Append one document or several.

        Parameters
        ----------
        documents : array of shape (rows, dim), or several as `build` takes them

        Returns
        -------
        range
            The new row numbers.

        Raises
        ------
        InputError
            As for `build`. Nothing is added then.
        """
        matrices, single = read_matrices(documents, self.dim, "documents")
        with self._writing() as version:
            self._publish(_appended(version, matrices, None if single else 0))
        return range(version.row_count, version.row_count + len(matrices))

    def remove(self, rows: RowNumbers) -> None:
        """Remove documents. Their numbers are not used again.

        Parameters
        ----------
        rows : row numbers

        Raises
        ------
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed already. Nothing is removed then.
        """
        with self._writing() as version:
            self._publish(version.remove(distinct_rows(rows, version.row_count)).compacted())

    def _publish(self, version: MultiVersion) -> None:
        if version.live:
            require_checked_kernels(version.backend, version.spec)
        super()._publish(version.sketched())


def documents_of(index: MultiVectorSnapshot) -> Documents:
    """An index's current documents, for the parts of this package that work below its public calls."""
    return index._version.documents


def _refuse_other_types(matrices: list[Array], stored: str, first: int) -> None:
    """Raise for a matrix that would be rounded only because the first document had a 16-bit type."""
    for at, matrix in enumerate(matrices, first):
        if natural_dtype(matrix) != stored:
            raise InputError(
                f"documents[{at}] is {dtype_name(matrix.dtype)}, but the first was {stored}; pass dtype to choose one"
            )


def _appended(version: MultiVersion, matrices: list[Array], first: int | None) -> MultiVersion:
    """Append documents in chunks. Errors number them from `first`, which is None for one that came alone."""
    for part in document_chunks(np.array([matrix.shape[0] for matrix in matrices], np.int64), version.spec):
        chunk = Matrices.join(matrices[part])
        try:
            version = version.append(chunk)
        except BadRow as bad:
            at, row = chunk.locate(bad.position)
            why = checks.fault(matrices[part.start + at][row], version.spec.dtype, version.spec.metric)
            document = "" if first is None else [first + part.start + at]
            raise InputError(f"documents{document}[{row}] {why}. Nothing was added.") from None
    return version
