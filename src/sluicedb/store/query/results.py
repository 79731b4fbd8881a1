"""What a collection's reads return. Each result has its own copy of its rows, and makes lists or tables on demand."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.ranking import FlatHits
from sluicedb.core.tables import AS_ARROW, python_bytes, to_list
from sluicedb.core.versioned import lazy
from sluicedb.store.schema import kinds, runs
from sluicedb.store.schema.exposed import StoredTabular, public_column
from sluicedb.store.schema.fields import DEFAULT_VECTOR, ID, SPARSE, TEXT
from sluicedb.store.schema.kinds import Column, Positions
from sluicedb.store.schema.vectors import VectorRows
from sluicedb.store.storage.version import CollectionVersion

Id: TypeAlias = int | str | UUID
Metadata: TypeAlias = dict[str, Any]  # a row's fields
Value = TypeVar("Value")
PerHit: TypeAlias = list[Value] | Any  # a batch gives a list of such lists, which no checker can tell from the call

CLASH_PREFIX = "metadata."
ROW_COLUMNS = ("id", "vector", "text", "sparse")
FEW_CELLS = 64  # up to this many values are read faster one by one than by Arrow's `take`
MAX_GROWTH = 512  # the most bytes that Python takes for one value of an Arrow column, or for one byte of it


class _ResultColumns:
    """A copy of some rows' columns. A few values are held as lists and more as Arrow; either converts on demand."""

    def __init__(self, version: CollectionVersion, positions: Positions, sparse: bool) -> None:
        self._schema, self.count, self._large = version.schema, len(positions), False
        names = self._schema.names if sparse else self._schema.of_hits.names
        if (cells := self.count * len(names)) > FEW_CELLS:
            table, size = version.table(positions, sparse)
            self._values: dict[str, list[Any] | Column] = dict(zip(names, table.columns, strict=True))
            self._large = MAX_GROWTH * (size + cells) >= memory.LARGE_BYTES  # so conversions need the memory guard
            return
        self._values = {name: [] for name in names}
        for position in positions.tolist():
            at = bisect.bisect(version.starts, position) - 1
            version.parts[at].append_cells(self._schema, position - version.starts[at], self._values)

    def to_list(self, name: str) -> list[Any]:
        """Return a column as a new list, which the caller may change."""
        values = self._values.get(name)
        if isinstance(values, list):
            return [_copy(value) if type(value) in (list, dict) else value for value in values]
        if values is None:
            return [None] * self.count
        return self._as_python(runs.plain(values))

    def _as_python(self, values: Column) -> list[Any]:
        return to_list(values) if self._large else cast("list[Any]", values.to_pylist())

    def to_dicts(self) -> list[Metadata]:
        """Return the fields of each row. A null and an absent value are the same thing, and are left out."""
        if self._large:
            columns = [runs.stored_values(self._values[name]) for name in self._schema.fields]
            columns = [values for values in columns if values.null_count < len(values)]
            entries = sum(32 * (len(values) - values.null_count) + python_bytes(values) for values in columns)
            memory.require((208 if columns else 80) * self.count + entries, "the dicts of metadata", AS_ARROW)
        rows: list[Metadata] = [{} for _ in range(self.count)]
        for name in self._schema.fields:
            values = self._values[name]
            if not isinstance(values, list) and runs.is_encoded(values):
                owners, found = runs.present(values)
                for at, value in zip(owners.tolist(), self._as_python(found), strict=True):
                    rows[at][name] = value
            elif getattr(values, "null_count", 0) < self.count:
                for row, value in zip(rows, self.to_list(name), strict=True):
                    if value is not None:
                        row[name] = value
        return rows

    def to_arrow(self) -> dict[str, Column]:
        """Return every column as Arrow, the ids first."""
        columns = {}
        for name, values in self._values.items():
            if isinstance(values, list):
                arrow = self._schema.type(name)
                values = pa.array(values, arrow) if name == SPARSE else kinds.array(values, kinds.KINDS[arrow])
            columns[name] = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
        return columns


def _copy(value: Any) -> Any:
    """Copy the lists and dicts in a value."""
    if type(value) is dict:
        return {key: _copy(member) for key, member in value.items()}
    return list(map(_copy, value)) if type(value) is list else value


class Records(StoredTabular):
    """Stored rows, as `Collection.get` and `Collection.batches` return them. `len` counts the rows.

    Each list is made when it is first read, and raises OutOfMemoryError if it would not fit in memory.

    Attributes
    ----------
    ids : list of int, str or UUID
    vectors : ndarray of shape (rows, dim), dict of those, or None
        The vectors as they are stored: None if the collection has none, and a dict by field if it has named fields.
        If any row lacks a field's vector, a list that has an array or None for each row takes the array's place.
    metadata : list of dict
    text : list of str or None
    sparse : list of dict
    """

    def __init__(self, version: CollectionVersion, positions: Positions) -> None:
        self._columns = _ResultColumns(version, positions, sparse=True)
        schema = version.schema
        fields = [*[DEFAULT_VECTOR] * (schema.dim is None and not schema.vectors), *schema.specs]
        self._vectors = {name: version.vectors(positions, name) for name in fields}
        by_field = {name: _by_row(each, len(positions)) for name, each in self._vectors.items()}
        self.vectors: NDArray[Any] | Any = by_field if schema.vectors else by_field.get(DEFAULT_VECTOR)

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
            become float32.
        """
        columns = self._columns.to_arrow()
        own = {"id": columns.pop(ID)}
        own |= {name: _vector_column(each, len(self)) for name, each in self._vectors.items()}
        return _make_table(own, columns, ROW_COLUMNS)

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

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} rows>"


def _by_row(vectors: VectorRows, count: int) -> NDArray[Any] | list[NDArray[Any] | None]:
    """One field's vectors as a matrix or, if any of `count` rows lacks one, as a list."""
    if len(vectors.rows) == count:
        return vectors.values
    memory.require(8 * count + 160 * len(vectors.rows), "a list of vectors", memory.FEWER_ROWS)
    rows: list[NDArray[Any] | None] = [None] * count
    for row, vector in zip(vectors.rows.tolist(), vectors.values, strict=True):
        rows[row] = vector
    return rows


def _vector_column(vectors: VectorRows, count: int) -> Column:
    """One field's vectors as Arrow, which has no bfloat16. A row that lacks one is null."""
    rows, values, missing = vectors.rows, vectors.values, None
    dtype = np.dtype(np.float16 if values.dtype == np.float16 else np.float32)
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

    Attributes
    ----------
    ids : list of int, str or UUID
    scores : list of float
    metadata : list of dict
    text : list of str or None
    """

    def __init__(self, version: CollectionVersion, hits: FlatHits, query_count: int, single: bool) -> None:
        self._columns = _ResultColumns(version, hits.ids, sparse=False)
        self._scores, self._queries, self._query_count, self._single = hits.scores, hits.queries, query_count, single

    @lazy
    def ids(self) -> PerHit[Id]:
        """Each hit's id."""
        return self._by_query(self._columns.to_list(ID))

    @lazy
    def scores(self) -> PerHit[float]:
        """Each hit's score. Higher is better, except in a search by vector alone under the metric "l2"."""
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

    def __len__(self) -> int:
        return len(self._scores) if self._single else self._query_count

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


@dataclass(frozen=True)
class Info:
    """A collection's settings and sizes as of one commit, as `Collection.info` returns them.

    Attributes
    ----------
    rows : int
        The number of live rows.
    dim : int or None
        The width of the default vector field: 0 if there is none, and None until that is settled.
    metric : {"cosine", "dot", "l2"}
    dtype : str or None
        The type in which vectors are stored, or None until that is settled.
    ids : {"integer", "text", "uuid"} or None
        The kind of the ids, or None until the first write.
    fields : dict of str to str
        The kind of each metadata field.
    text : bool
        Whether any write has had text.
    sparse : bool
        Whether any write has had sparse vectors.
    stemmer : str or None
        The language in which text is stemmed.
    model : str or None
        The label of the model that made the vectors.
    declared : list of str
        The fields whose kinds were declared, and so never widen.
    tokenizer : int
        The version of the rules by which text is split into terms. See `Tokenizer`.
    vectors : dict of str to dict
        For each named vector field, its `dim`, `metric` and `dtype`, the `rows` that have it, and its `index`.
    index : dict or None
        The `lists`, `subvectors`, `bits`, `probes`, `refine` and `recall` of the default vector field's index.
    segments : int
        The number of segment files.
    logged_rows : int
        Rows that are in the log, and not yet in a segment.
    dead_rows : int
        Rows that were deleted or replaced, but are still on disk.
    bytes : int
        The size of the folder's files.
    format : int
        The version of the stored format.
    """

    rows: int
    dim: int | None
    metric: str
    dtype: str | None
    ids: str | None
    fields: dict[str, str]
    text: bool
    sparse: bool
    stemmer: str | None
    model: str | None
    declared: list[str]
    tokenizer: int
    vectors: dict[str, dict[str, Any]]
    index: dict[str, float | None] | None
    segments: int
    logged_rows: int
    dead_rows: int
    bytes: int
    format: int


def _make_table(own: dict[str, Any], columns: dict[str, Column], reserved: Iterable[str] = ()) -> pa.Table:
    """Put a result's `own` columns before the stored ones. A field whose name is taken or reserved gets a prefix.

    Text and sparse vectors are stored under names that start with "$", which the table leaves off.
    """
    table = dict(own)
    for name, values in columns.items():
        while name in table or name in reserved:
            name = CLASH_PREFIX + name
        table[name.removeprefix("$")] = public_column(values)
    return pa.table(table)
