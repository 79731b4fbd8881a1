"""The results of searches and joins."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sluicedb.core import checks, memory, sequences
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.tables import Tabular
from sluicedb.core.types import ArrayOrTensor

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_array


class _Hits(NamedTuple):
    scores: ArrayOrTensor
    ids: ArrayOrTensor


class _Pairs(NamedTuple):
    left: ArrayOrTensor
    right: ArrayOrTensor
    scores: ArrayOrTensor


class _Duplicates(NamedTuple):
    labels: Any
    keep: Any
    drop: Any
    ids: Any


class _Graph(NamedTuple):
    ids: list[Any]
    neighbours: Array
    scores: Array


class Hits(_Hits, Tabular):
    """The result of a search, best first: NumPy arrays or, for torch queries, tensors. It unpacks as `scores, ids`.

    A batch gives arrays of shape (n_queries, min(k, rows)), padded with id -1 and the worst infinity where a filter
    leaves too few rows. One query gives 1-D arrays without padding.

    Attributes
    ----------
    scores : float32 array
    ids : int64 array
        Row numbers.
    """

    __slots__ = ()

    @property
    def counts(self) -> ArrayOrTensor:
        """How many hits each query has."""
        return (self.ids >= 0).sum(-1)

    def to_arrow(self) -> "pa.Table":
        """Make a table with a row for each hit, and none for padding.

        Returns
        -------
        pyarrow.Table
            The columns are `query` (its position in the batch), `id` and `score`.
        """
        import pyarrow as pa

        scores, ids = (np.atleast_2d(to_numpy(part)) for part in self)
        memory.require(40 * ids.size, "a table of the hits", "use ids and scores as they are")
        real = ids >= 0
        return pa.table({"query": np.nonzero(real)[0], "id": ids[real], "score": scores[real]})

    def to_scipy(self, columns: int | None = None) -> "csr_array":
        """Make a sparse matrix of the scores, with a row for each query and a column for each id.

        Parameters
        ----------
        columns : int, optional
            Its width, such as the index's `row_count`. By default it is square, as a graph is, unless an id needs more.

        Returns
        -------
        scipy.sparse.csr_array
            A row's entries are stored best first. Padding is left out, and a score of 0 is stored.
        """
        scores, ids = (np.atleast_2d(to_numpy(part)) for part in self)
        require_sparse_hits(ids.size)
        real = ids >= 0
        return sparse_hits(scores[real], ids[real], real.sum(1), columns)


class Pairs(_Pairs, Tabular):
    """Pairs of rows that reach a threshold. It unpacks as `left, right, scores`.

    An index gives NumPy arrays. A collection gives lists of ids and scores, with the closest pair first.

    Attributes
    ----------
    left, right : int64 arrays, or lists of ids
        The left row of a pair has the lower number or, in a collection, was written earlier.
    scores : float32 array, or list of float
    """

    _row_count: int | None = None

    def to_arrow(self) -> "pa.Table":
        """Make a table with a row for each pair.

        Returns
        -------
        pyarrow.Table
            The columns are `left`, `right` and `score`.
        """
        import pyarrow as pa

        if isinstance(self.left, list) and self.left:  # these lists share their ids, and a table repeats them
            text = sum(len(name.encode()) for side in self[:2] for name in side) if type(self.left[0]) is str else 0
            memory.require(2 * (24 * len(self.left) + text), "a table of the pairs", "make one of each of pair_batches")
        return pa.table({"left": self.left, "right": self.right, "score": self.scores})

    def to_scipy(self, ids: Iterable[Any] | None = None) -> "csr_array":
        """Make a symmetric sparse matrix of the scores, as `scipy.sparse.csgraph` takes.

        Parameters
        ----------
        ids : sequence, optional
            The id that each row and column stands for. By default they are all of an index's row numbers or, for a
            collection, the ids that are in some pair, sorted. `Pairs` that you make of arrays have the row numbers up
            to their highest.

        Returns
        -------
        scipy.sparse.csr_array
            It has each pair twice. A score of 0 is stored.

        Raises
        ------
        InputError
            If `ids` has one twice, or lacks one that is in a pair.
        """
        from scipy.sparse import csr_array

        memory.require(96 * len(self.left), "a sparse matrix of the pairs", "make one of each of pair_batches")
        if ids is None and not isinstance(self.left, list):
            left, right = to_numpy(self.left), to_numpy(self.right)
            size = self._row_count or int(max(left.max(initial=-1), right.max(initial=-1))) + 1
        elif ids is not None and not sequences.is_ordered(ids):
            raise InputTypeError(f"ids must be a sequence with an id for each row, such as range(n), not {ids!r:.60}")
        else:
            sides = [sequences.to_list(side) for side in self[:2]]
            names = sorted({*sides[0], *sides[1]}) if ids is None else sequences.to_list(ids)
            size, (left, right) = len(names), _places(sides, names)
        ends = np.concatenate([left, right]), np.concatenate([right, left])
        return _narrowed(csr_array((np.tile(np.asarray(self.scores, np.float32), 2), ends), (size, size)))


class Duplicates(_Duplicates, Tabular):
    """Groups of rows that pairs connect. A row that is in no pair is a group of its own.

    An index gives int64 NumPy arrays of row numbers. A collection gives lists, with its rows in the order written.

    Attributes
    ----------
    labels : array or list of int
        The group of each of `ids`, from 0, so `keep[label]` is its first row. A removed or filtered row has -1.
    keep : row numbers or ids
        The first row of each group.
    drop : row numbers or ids
        The other rows of the groups.
    ids : row numbers or ids
        All of an index's row numbers, or the ids of the rows that a collection compared.
    """

    __slots__ = ()

    def to_arrow(self) -> "pa.Table":
        """Make a table with a row for each that was compared.

        Returns
        -------
        pyarrow.Table
            The columns are `id`, `label`, and `keep`, which is true for the first row of each group.
        """
        import pyarrow as pa

        labels = np.asarray(self.labels, np.int64)
        keep = np.diff(np.maximum.accumulate(labels), prepend=-1) > 0
        return pa.table({"id": self.ids, "label": labels, "keep": keep}).filter(pa.array(labels >= 0))


class Graph(_Graph, Tabular):
    """The nearest neighbours of a collection's rows.

    Attributes
    ----------
    ids : list of int, str or UUID
        The rows, in the order written.
    neighbours : int64 array of shape (len(ids), k)
        Each row's best other rows, best first, as positions in `ids`.
    scores : float32 array of shape (len(ids), k)
    """

    __slots__ = ()

    def to_arrow(self) -> "pa.Table":
        """Make a table with a row for each edge.

        Returns
        -------
        pyarrow.Table
            The columns are `id`, `neighbour` (an id) and `score`.
        """
        import pyarrow as pa

        edges, ids = Hits(self.scores, self.neighbours).to_arrow(), pa.array(self.ids)
        memory.require(2 * len(edges) * ids.nbytes // max(1, len(ids)), "a table of the graph", "use to_scipy()")
        return pa.table({"id": ids.take(edges["query"]), "neighbour": ids.take(edges["id"]), "score": edges["score"]})

    def to_scipy(self) -> "csr_array":
        """Make a square sparse matrix of the scores, whose rows and columns stand for `ids`.

        Returns
        -------
        scipy.sparse.csr_array
            A row's entries are stored best first. A score of 0 is stored.
        """
        return Hits(self.scores, self.neighbours).to_scipy()


def with_row_count(pairs: Pairs, row_count: int) -> Pairs:
    """Note how many row numbers the index of some pairs has, which is the size of their sparse matrix."""
    pairs._row_count = row_count
    return pairs


def require_sparse_hits(count: int) -> None:
    """Raise OutOfMemoryError unless a sparse matrix of so many hits can be made."""
    memory.require(24 * count, "a sparse matrix of the hits", "use ids and scores as they are")


def sparse_hits(scores: Array, ids: Array, counts: Array, columns: int | None) -> "csr_array":
    """Wrap flat NumPy arrays of hits, `counts` for each query, as `Hits.to_scipy` describes."""
    from scipy.sparse import csr_array

    needed = int(ids.max(initial=-1)) + 1
    width = max(len(counts), needed) if columns is None else checks.integer(columns, "columns")
    if width < needed:
        raise InputError(f"columns is {width:,}, but the hits need {needed:,}")
    return _narrowed(csr_array((scores, ids, np.concatenate([[0], counts.cumsum()])), (len(counts), width)))


def _places(sides: list[list[Any]], ids: list[Any]) -> list[Array]:
    """The position in `ids` of each id on both sides of some pairs."""
    try:
        places = {name: at for at, name in enumerate(ids)}
    except TypeError as error:
        raise InputTypeError(f"ids must hold integers, text or UUIDs: {error}") from None
    if len(places) < len(ids):
        raise InputError(f"ids has {next(name for at, name in enumerate(ids) if places[name] != at)!r:.60} twice")
    try:
        return [np.array([places[name] for name in side], np.int64) for side in sides]
    except KeyError as error:
        raise InputError(f"{error.args[0]!r:.60} is in a pair, but not in ids") from None


def _narrowed(matrix: "csr_array") -> "csr_array":
    """Give a matrix int32 indices if they fit, as parts of SciPy and scikit-learn take no others."""
    if max(matrix.nnz, *matrix.shape) < 2**31:
        matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return matrix


def empty_hits(backend: ArrayBackend, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Allocate scores and ids. Both are counted at once, as neither takes memory until it is filled."""
    if backend.xp is np:
        memory.require_hits(math.prod(shape))
    return backend.empty(shape, "float32"), backend.empty(shape, "int64")


def worst_score(metric: str) -> float:
    """The score that pads hits."""
    return float("inf" if metric in DISTANCES else "-inf")
