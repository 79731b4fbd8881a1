"""What a collection's reads return. Each result has its own copy of its rows, and makes lists or tables on demand."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, overload
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.errors import InputTypeError
from sluicedb.core.ranking import FlatHits
from sluicedb.core.tables import AS_ARROW
from sluicedb.core.versioned import lazy
from sluicedb.store.query.result_columns import Metadata as Metadata
from sluicedb.store.query.result_columns import ResultColumns
from sluicedb.store.schema import json_text, matrices
from sluicedb.store.schema.exposed import StoredTabular, public_column
from sluicedb.store.schema.fields import DEFAULT_VECTOR, ID, SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import Column, Positions
from sluicedb.store.schema.row_tables import CLASH_PREFIX as CLASH_PREFIX
from sluicedb.store.schema.row_tables import ROW_COLUMNS as ROW_COLUMNS
from sluicedb.store.schema.row_tables import needs_prefix
from sluicedb.store.schema.vectors import VectorRows
from sluicedb.store.storage.version import CollectionVersion

Id: TypeAlias = int | str | UUID
Value = TypeVar("Value")
PerHit: TypeAlias = list[Value] | Any  # a batch gives a list of such lists, which no checker can tell from the call

ROW_BYTES = 400  # a Hit or a Record, or the dicts that `to_list` makes of one, without their values


@dataclass(frozen=True, slots=True)
class Hit:
    """One hit of a collection's search, as a loop over `Found` gives it.

    Attributes
    ----------
    id : int, str or UUID
    score : float
    metadata : dict
    text : str or None
    """

    id: Id
    score: float
    metadata: Metadata
    text: str | None


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """One stored row, as a loop over `Records` gives it.

    Attributes
    ----------
    id : int, str or UUID
    vector : ndarray of shape (dim,), dict of those, or None
        A dict by field if the collection has named vector fields. None stands for a vector that the row lacks, or
        that was not asked for. A field with `multi=True` gives a matrix.
    metadata : dict
    text : str or None
    sparse : dict
    """

    id: Id
    vector: NDArray[Any] | Any
    metadata: Metadata
    text: str | None
    sparse: dict[int, float]


class Records(StoredTabular):
    """Stored rows, as `Collection.get`, `select` and `batches` return them.

    `len` counts the rows, and a loop or an index gives a `Record` for each.
    Each list is made when it is first read, and raises OutOfMemoryError if it would not fit in memory.

    Attributes
    ----------
    ids : list of int, str or UUID
    vectors : ndarray of shape (rows, dim), dict of those, or None
        The vectors as they are stored: None if the collection has none or they were not asked for, and a dict by field
        if it has named fields. If any row lacks a field's vector, a list that has an array or None for each row takes
        the array's place. A field with `multi=True` always gives such a list, of matrices.
    metadata : list of dict
    text : list of str or None
    sparse : list of dict
    """

    def __init__(
        self, version: CollectionVersion, positions: Positions, wanted: Schema | None = None, vectors: bool = True
    ) -> None:
        schema = wanted or version.schema
        columns = ResultColumns(version, positions, schema)
        names = (schema.specs or [DEFAULT_VECTOR] * (schema.dim is None)) if vectors else ()
        self._hold(columns, {name: version.vectors(positions, name) for name in names})

    def _hold(self, columns: ResultColumns, vectors: dict[str, VectorRows]) -> None:
        self._columns, self._vectors = columns, vectors
        by_field = {name: _by_row(each, columns.count) for name, each in vectors.items()}
        is_named = columns.schema.vectors and vectors
        self.vectors: NDArray[Any] | Any = by_field if is_named else by_field.get(DEFAULT_VECTOR)

    def __getstate__(self) -> dict[str, Any]:
        vectors = {
            name: [rows, list(values) if matrices.are_cells(values) else values]
            for name, (rows, values, _) in self._vectors.items()
        }
        return {"columns": self._columns.state(), "vectors": vectors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vectors = {
            name: VectorRows(rows, matrices.as_cells(values) if isinstance(values, list) else values)
            for name, (rows, values) in state["vectors"].items()
        }
        self._hold(ResultColumns.from_state(state["columns"]), vectors)

    @lazy
    def ids(self) -> list[Id]:
        """Each row's id."""
        return self._columns.to_list(ID)

    @lazy
    def metadata(self) -> list[Metadata]:
        """Each row's fields, without those that have no value."""
        return self._columns.to_dicts()

    @lazy
    def text(self) -> list[str | None]:
        """Each row's text, or None."""
        return self._columns.to_list(TEXT)

    @lazy
    def sparse(self) -> list[dict[int, float]]:
        """Each row's sparse vector as {index: weight}, which is empty if the row has none."""
        rows = self._columns.to_list(SPARSE)
        return [dict(zip(row["indices"], row["values"], strict=True)) if row else {} for row in rows]

    def to_arrow(self) -> pa.Table:
        """Return the rows as an Arrow table.

        Returns
        -------
        pyarrow.Table
            The column `id`, one for each vector field, those of `text` and `sparse` that the collection has, and then
            the fields. One named `id`, `vector`, `text` or `sparse` gets the prefix "metadata.". bfloat16 vectors
            become float32. In a field with `multi=True`, each row has a list of vectors.
        """
        columns = self._columns.to_arrow()
        own = {"id": columns.pop(ID)}
        own |= {name: self._column(name) for name in self._vectors}
        return _make_table(own, columns, ROW_COLUMNS)

    def to_list(self) -> list[dict[str, Any]]:
        """Return the rows in a form that `json.dumps` takes.

        Returns
        -------
        list of dict
            For each row: `id`, `metadata` and `text`, a list for each vector field that was read, and `sparse` as
            `indices` and `values` if the collection has sparse vectors. A value that JSON lacks is a dict with one key,
            such as `{"$date": "2024-05-01"}`.
        """
        numbers = sum(matrices.numbers_in(each.values) for each in self._vectors.values())
        memory.require(32 * numbers + ROW_BYTES * len(self), "a list of the rows", AS_ARROW)
        columns = {"id": _as_json(self.ids), "metadata": _as_json(self.metadata), "text": self.text}
        columns |= {name: self._column(name).to_pylist() for name in self._vectors}
        if self._columns.schema.sparse:
            columns["sparse"] = [{"indices": list(row), "values": list(row.values())} for row in self.sparse]
        return _as_dicts(columns)

    def as_batch(self) -> tuple[list[Id], Any, list[Metadata], pa.ChunkedArray, pa.ChunkedArray]:
        """Return the arguments of an `add` that would store these rows.

        Returns
        -------
        tuple
            The ids, vectors, metadata, text and sparse vectors. Any that the collection lacks is None.
        """
        columns = self._columns.to_arrow()
        vectors = {DEFAULT_VECTOR: self.vectors} if isinstance(self.vectors, list) else self.vectors
        return self.ids, vectors, self.metadata, columns.get(TEXT), columns.get(SPARSE)

    def __len__(self) -> int:
        return self._columns.count

    def __iter__(self) -> Iterator[Record]:
        return map(self._record, range(len(self)))

    @overload
    def __getitem__(self, at: int) -> Record: ...
    @overload
    def __getitem__(self, at: slice) -> list[Record]: ...
    def __getitem__(self, at: int | slice) -> Record | list[Record]:
        rows = range(len(self))[_checked_index(at)]
        return self._record(rows) if isinstance(rows, int) else list(map(self._record, rows))

    def _column(self, field: str) -> Column:
        rows, values, _ = vectors = self._vectors[field]
        if matrices.are_cells(values):
            return matrices.matrix_column(rows, values, len(self), self._columns.schema.specs[field])
        return _vector_column(vectors, len(self))

    def _record(self, row: int) -> Record:
        if isinstance(self.vectors, dict):
            vector: Any = {name: values[row] for name, values in self.vectors.items()}
        else:
            vector = None if self.vectors is None else self.vectors[row]
        return Record(self.ids[row], vector, self.metadata[row], self.text[row], self.sparse[row])

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} rows>"


def _checked_index(at: int | slice) -> int | slice:
    if not isinstance(at, slice) and not hasattr(at, "__index__"):
        raise InputTypeError(f"a result is indexed by position, not by {at!r:.60}; its columns are attributes")
    return at


def _as_json(values: list[Any]) -> list[Any]:
    return list(map(json_text.to_plain, values))


def _as_dicts(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _by_row(vectors: VectorRows, count: int) -> NDArray[Any] | list[NDArray[Any] | None]:
    """One field's vectors as a matrix or, if any of `count` rows lacks one or they have matrices, as a list."""
    if len(vectors.rows) == count and not matrices.are_cells(vectors.values):
        return vectors.values
    memory.require(8 * count + 160 * len(vectors.rows), "a list of vectors", memory.FEWER_ROWS)
    rows: list[NDArray[Any] | None] = [None] * count
    for row, vector in zip(vectors.rows.tolist(), vectors.values, strict=True):
        rows[row] = vector
    return rows


def _vector_column(vectors: VectorRows, count: int) -> Column:
    """One field's vectors as Arrow, which has no bfloat16. A row that lacks one is null."""
    rows, values, missing = vectors.rows, vectors.values, None
    dtype = np.dtype(np.float32) if values.dtype.name == "bfloat16" else values.dtype
    if values.dtype != dtype or len(rows) < count:
        memory.require(dtype.itemsize * count * values.shape[1], "the vectors as Arrow", memory.FEWER_ROWS)
        values, missing = np.zeros((count, values.shape[1]), dtype), np.ones(count, bool)
        values[rows], missing[rows] = vectors.values, False
    mask = pa.array(missing) if len(rows) < count else None
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), max(1, values.shape[1]), mask=mask)


class Found(StoredTabular):
    """The hits of a collection's search, best first and never padded.

    For one query, each attribute is a list with an entry for each hit, and `len` counts the hits. For a batch, each is
    a list of such lists, and `len` counts the queries. A list is made when it is first read, and raises
    OutOfMemoryError if it would not fit in memory.

    A loop or an index gives a `Hit` for each hit or, for a batch, a list of them for each query.

    Attributes
    ----------
    ids : list of int, str or UUID
    scores : list of float
    metadata : list of dict
    text : list of str or None
    """

    def __init__(
        self, version: CollectionVersion, hits: FlatHits, query_count: int, single: bool, wanted: Schema
    ) -> None:
        self._columns = ResultColumns(version, hits.ids, wanted.of_hits)
        self._scores, self._queries, self._query_count, self._single = hits.scores, hits.queries, query_count, single

    def __getstate__(self) -> dict[str, Any]:
        hits = {"scores": self._scores, "queries": self._queries}
        return {"columns": self._columns.state(), **hits, "query_count": self._query_count, "single": self._single}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._columns = ResultColumns.from_state(state["columns"])
        self._scores, self._queries = state["scores"], state["queries"]
        self._query_count, self._single = state["query_count"], state["single"]

    @lazy
    def ids(self) -> PerHit[Id]:
        """Each hit's id."""
        return self._by_query(self._columns.to_list(ID))

    @lazy
    def scores(self) -> PerHit[float]:
        """Each hit's score. Higher is better, except in a search by vector alone under "l2" or "hamming"."""
        memory.require(48 * len(self._scores), "a list of scores", AS_ARROW)
        return self._by_query(self._scores.tolist())

    @lazy
    def metadata(self) -> PerHit[Metadata]:
        """Each hit's fields, without those that have no value."""
        return self._by_query(self._columns.to_dicts())

    @lazy
    def text(self) -> PerHit[str | None]:
        """Each hit's text, or None."""
        return self._by_query(self._columns.to_list(TEXT))

    def to_arrow(self) -> pa.Table:
        """Return the hits as an Arrow table, with a row for each.

        Returns
        -------
        pyarrow.Table
            The columns `query` (its index in the batch), `id`, `score` and any `text`, and then the fields. A field
            with the name of one of those gets the prefix "metadata.".
        """
        columns = self._columns.to_arrow()
        return _make_table({"query": self._queries, "id": columns.pop(ID), "score": self._scores}, columns)

    def to_list(self) -> PerHit[dict[str, Any]]:
        """Return the hits in a form that `json.dumps` takes.

        Returns
        -------
        list of dict
            The `id`, `score`, `metadata` and `text` of each hit or, for a batch, such a list for each query. A value
            that JSON lacks is a dict with one key, such as `{"$date": "2024-05-01"}`.
        """
        memory.require(ROW_BYTES * len(self._scores), "a list of the hits", AS_ARROW)
        columns = {
            "id": _as_json(self._columns.to_list(ID)),
            "score": _as_json(self._scores.tolist()),
            "metadata": _as_json(self._columns.to_dicts()),
            "text": self._columns.to_list(TEXT),
        }
        return self._by_query(_as_dicts(columns))

    def __len__(self) -> int:
        return len(self._scores) if self._single else self._query_count

    def __iter__(self) -> Iterator[Hit | Any]:
        return map(self._item, range(len(self)))

    def __getitem__(self, at: int | slice) -> Hit | Any:
        items = range(len(self))[_checked_index(at)]
        return self._item(items) if isinstance(items, int) else list(map(self._item, items))

    def _item(self, at: int) -> Hit | list[Hit]:
        values: tuple[Any, ...] = self.ids[at], self.scores[at], self.metadata[at], self.text[at]
        return Hit(*values) if self._single else list(map(Hit, *values))

    def __repr__(self) -> str:
        if self._single and len(self._scores) <= 20:
            return f"Found(ids={self.ids}, scores={self.scores})"
        return f"<Found: {len(self._scores):,} hits for {self._query_count:,} queries>"

    def _by_query(self, values: list[Any]) -> list[Any]:
        """Split a list over all hits into one list for each query, unless the caller gave a single query."""
        if self._single:
            return values
        memory.require(8 * len(values) + 128 * self._query_count, "a list for each query", AS_ARROW)
        ends = self._queries.searchsorted(np.arange(self._query_count + 1)).tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(ends)]


def _make_table(own: dict[str, Any], columns: dict[str, Column], reserved: Iterable[str] = ()) -> pa.Table:
    """Put a result's `own` columns before the stored ones. A field whose name is taken or reserved gets a prefix.

    Text and sparse vectors are stored under names that start with "$", which the table leaves off.
    """
    table, taken = dict(own), {*own, *reserved, *(name[1:] for name in columns if name.startswith("$"))}
    for name, values in columns.items():
        if needs_prefix(name, taken):
            name = CLASH_PREFIX + name
        table[name.removeprefix("$")] = public_column(values)
    return pa.table(table)
