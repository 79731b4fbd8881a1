"""Rows in memory: a caller's arguments, checked and cut into chunks on their way to the log or a segment.

Chunks and segments are sized by *weight*: the bytes of the vectors plus a multiple of the bytes of the other columns.
Those count for more because a segment builds them in memory, whereas it streams its vectors to the disk.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import slices, slices_by_size
from sluicedb.core.vectors import natural_dtype
from sluicedb.store.schema import row_tables, runs
from sluicedb.store.schema.columns import (
    compact_columns,
    id_column,
    normalise_metadata,
    sparse_column,
    text_column,
)
from sluicedb.store.schema.fields import DEFAULT_VECTOR, ID, SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import KINDS, ArrowTable, Column, Positions
from sluicedb.store.schema.matrices import bytes_of
from sluicedb.store.schema.tables import row_bytes as row_bytes
from sluicedb.store.schema.vectors import GivenVectors, VectorRows, parse_vectors

CHUNK_WEIGHT = 2**24
IPC_OPTIONS = pa.ipc.IpcWriteOptions()  # without any, environment variables could change the format


def weight(count: int, vector_bytes: int, column_bytes: int) -> int:
    """The weight of `count` rows that each have `vector_bytes`, and whose columns take `column_bytes` in all."""
    return count * vector_bytes + 16 * (column_bytes + 16 * count)


def chunk_rows(count: int, total_weight: int) -> int:
    """How many rows make one chunk, if `count` rows weigh `total_weight`."""
    return max(1, count * CHUNK_WEIGHT // max(1, total_weight))


def chunk_slices(count: int, step: int, matrix_bytes: Iterable[Positions | None]) -> Iterator[slice]:
    """Cut rows into chunks of `step`, or of fewer where they have matrices, whose sizes are given for each field."""
    sizes = [each for each in matrix_bytes if each is not None]
    return slices_by_size(np.sum(sizes, 0) + CHUNK_WEIGHT // step, CHUNK_WEIGHT) if sizes else slices(count, step)


class RowChunk(NamedTuple):
    """Some rows, in the form in which they are stored."""

    columns: ArrowTable  # the ids, then any of the text, the sparse vectors and the fields; see `write_table`
    vectors: dict[str, VectorRows]  # by field; one that no row has may be absent

    @property
    def size(self) -> int:
        """The bytes of the columns and the vectors."""
        return int(self.columns.get_total_buffer_size() + sum(bytes_of(each.values) for each in self.vectors.values()))

    def filter(self, wanted: NDArray[np.bool_]) -> "RowChunk":
        """Copy the rows that a mask selects."""
        vectors = {name: each.filter(wanted) for name, each in self.vectors.items()}
        return RowChunk(runs.take_rows(self.columns, wanted.nonzero()[0]), vectors)


@dataclass(frozen=True)
class WriteBatch:
    """The arguments of one `add` or `upsert`. All is checked but the vectors' values, which `chunks` checks."""

    schema: Schema  # the collection's schema once these rows are in it
    ids: Column
    fields: dict[str, Column]
    vectors: dict[str, GivenVectors]
    text_and_sparse: dict[str, Column]  # the text and the sparse vectors, if given

    @classmethod
    def parse(
        cls, schema: Schema, ids: Any, vectors: Any, metadata: Any = None, text: Any = None, sparse: Any = None
    ) -> "WriteBatch":
        """Check and convert a caller's arguments, and work out what they add to the schema."""
        if is_table := row_tables.holds_rows(ids):
            ids, vectors, metadata, text, sparse = row_tables.split(schema, ids, vectors, metadata, text, sparse)
        id_values, given = id_column(ids, schema.ids), {}
        if text is not None:
            given[TEXT] = text_column(text)
        if sparse is not None:
            given[SPARSE] = sparse_column(sparse)
        by_field = parse_vectors(schema, vectors, len(id_values))
        for noun, values in ("texts", given.get(TEXT)), ("sparse vectors", given.get(SPARSE)):
            if values is not None and len(values) != len(id_values):
                raise InputError(f"got {len(id_values)} ids but {len(values)} {noun}")
        fields = compact_columns(normalise_metadata(ids, metadata), id_values, schema.fields)
        if vectors is None and len(id_values):
            if is_table:
                row_tables.check_no_stray_vectors(schema, fields)
            _check_no_vectors(schema, bool(given))
        if len(id_values):
            schema = schema.with_fields(fields)
            if schema.ids is None:
                schema = replace(_with_default_vectors(schema, by_field), ids=KINDS[id_values.type])
            if not all(name in schema.names for name in given):
                schema = replace(schema, text=schema.text or TEXT in given, sparse=schema.sparse or SPARSE in given)
            fields = {name: schema.cast_exactly(name, values) for name, values in fields.items()}
        return cls(schema, id_values, fields, {name: each for name, each in by_field.items() if len(each.rows)}, given)

    def chunks(self, first: int) -> Iterator[RowChunk]:
        """Yield the rows as they will be stored. Errors number the rows from `first`.

        Each chunk is a copy, because the caller may refill its buffers, and a slice would keep the whole batch in
        memory.
        """
        count, columns = len(self.ids), pa.table({ID: self.ids, **self.text_and_sparse, **self.fields})
        step = chunk_rows(count, weight(count, self.schema.vector_bytes, columns.nbytes)) if count > 1 else 1
        specs = self.schema.specs
        sizes = [each.matrix_bytes(count, specs[name]) for name, each in self.vectors.items()]
        for span in chunk_slices(count, step, sizes):
            stored = {name: each.convert(span, specs[name], self.ids, first) for name, each in self.vectors.items()}
            copies = list(map(runs.copy, columns.slice(span.start, span.stop - span.start).columns))
            yield RowChunk(pa.Table.from_arrays(copies, columns.column_names), stored)


def _with_default_vectors(schema: Schema, given: dict[str, GivenVectors]) -> Schema:
    """Settle the width and type of the default vector field, as the first write does."""
    if DEFAULT_VECTOR not in given or not len(array := given[DEFAULT_VECTOR].array):
        return replace(schema, dim=schema.dim or 0, dtype=schema.spec.dtype)
    return replace(schema, dim=array.shape[1], dtype=schema.dtype or natural_dtype(array, schema.metric))


def _check_no_vectors(schema: Schema, has_text_or_sparse: bool) -> None:
    """Raise if rows without vectors are more likely a mistake than meant. Among named fields, any may be missing."""
    if schema.dim and not schema.vectors:
        raise InputError(
            f"each row of this collection needs a vector of {schema.dim} numbers, unless vectors={{}} says that it has "
            "none. Nothing was written."
        )
    if not has_text_or_sparse and not schema.vectors:
        raise InputTypeError("rows need at least one of vectors, text and sparse. Nothing was written.")


def write_table(table: ArrowTable, sink: Any) -> None:
    """Write an Arrow IPC stream. The table must not be a slice, which Arrow would pad with its neighbours' bytes."""
    with pa.ipc.new_stream(sink, table.schema, options=IPC_OPTIONS) as stream:
        stream.write_table(table)


def read_table(data: Any) -> ArrowTable:
    """Read an Arrow IPC stream from a buffer, without copying it."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
