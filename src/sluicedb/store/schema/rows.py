"""Rows in memory: a caller's arguments, checked and cut into chunks on their way to the log or a segment.

Chunks and segments are sized by *weight*: the bytes of the vectors plus a multiple of the bytes of the other columns.
Those count for more because a segment builds them in memory, whereas it streams its vectors to the disk.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import bounds, checks
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.vectors import VectorSpec, natural_dtype
from sluicedb.store.schema import runs
from sluicedb.store.schema.columns import (
    compact_columns,
    id_column,
    normalise_metadata,
    sparse_column,
    text_column,
)
from sluicedb.store.schema.fields import ID, SPARSE, TEXT, Schema
from sluicedb.store.schema.kinds import KINDS, ArrowTable, Column
from sluicedb.store.schema.tables import row_bytes as row_bytes

CHUNK_WEIGHT = 2**24
IPC_OPTIONS = pa.ipc.IpcWriteOptions()  # without any, environment variables could change the format


def weight(count: int, spec: VectorSpec, column_bytes: Any) -> Any:
    """The weight of `count` rows whose columns take `column_bytes`, which is a number or an array of them."""
    return count * spec.row_bytes + 16 * (column_bytes + 16 * count)


def chunk_rows(count: int, total_weight: int) -> int:
    """How many rows make one chunk, if `count` rows weigh `total_weight`."""
    return max(1, count * CHUNK_WEIGHT // max(1, total_weight))


def slices_by_size(sizes: NDArray[np.int64], limit: int) -> Iterator[slice]:
    """Cut items into consecutive slices whose sizes add up to at most `limit`. A larger item gets its own slice."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")))
        yield slice(start, stop)
        start = stop


def chunk_slices(column_bytes: NDArray[np.int64], spec: VectorSpec) -> Iterator[slice]:
    """Cut rows into chunks, given the bytes that each row has in its columns."""
    return slices_by_size(np.asarray(weight(1, spec, column_bytes)), CHUNK_WEIGHT)


class RowChunk(NamedTuple):
    """Some rows, in the form in which they are stored."""

    columns: ArrowTable  # the ids, then any of the text, the sparse vectors and the fields; see `write_table`
    vectors: NDArray[Any]  # [rows, dim], of the collection's dtype


@dataclass(frozen=True)
class WriteBatch:
    """The arguments of one `add` or `upsert`. All is checked but the vectors' values, which `chunks` checks."""

    schema: Schema  # the collection's schema once these rows are in it
    ids: Column
    fields: dict[str, Column]
    vectors: Array
    text_and_sparse: dict[str, Column]  # the text and the sparse vectors, if given

    @classmethod
    def parse(
        cls, schema: Schema, ids: Any, vectors: Any, metadata: Any = None, text: Any = None, sparse: Any = None
    ) -> "WriteBatch":
        """Check and convert a caller's arguments, and work out what they add to the schema."""
        id_values, given = id_column(ids, schema.ids), {}
        if text is not None:
            given[TEXT] = text_column(text)
        if sparse is not None:
            given[SPARSE] = sparse_column(sparse)
        array = _no_vectors(schema, len(id_values), bool(given)) if vectors is None else _check_vectors(schema, vectors)
        for noun, values in ("vectors", array), ("texts", given.get(TEXT)), ("sparse vectors", given.get(SPARSE)):
            if values is not None and len(values) != len(id_values):
                raise InputError(f"got {len(id_values)} ids but {len(values)} {noun}")
        fields = compact_columns(normalise_metadata(ids, metadata), id_values, schema.fields)
        if len(id_values):
            schema = schema.with_fields(fields)
            if schema.ids is None:
                dtype = schema.dtype or natural_dtype(array)
                schema = replace(schema, dim=array.shape[1], dtype=dtype, ids=KINDS[id_values.type])
            if not all(name in schema.names for name in given):
                schema = replace(schema, text=schema.text or TEXT in given, sparse=schema.sparse or SPARSE in given)
            fields = {name: schema.cast_exactly(name, values) for name, values in fields.items()}
        return cls(schema, id_values, fields, array, given)

    def chunks(self, first: int) -> Iterator[RowChunk]:
        """Yield the rows as they will be stored. Errors number the rows from `first`.

        Each chunk is a copy, because the caller may refill its buffers, and a slice would keep the whole batch in
        memory.
        """
        count, columns = len(self.ids), pa.table({ID: self.ids, **self.text_and_sparse, **self.fields})
        step = chunk_rows(count, weight(count, self.schema.spec, columns.nbytes)) if count > 1 else 1
        for start in range(0, count, step):
            given = self.vectors[start : start + step]
            stored = self._convert_vectors(given, start, first) if self.schema.dim else given
            copies = list(map(runs.copy, columns.slice(start, step).columns))
            yield RowChunk(pa.Table.from_arrays(copies, columns.column_names), stored)

    def _convert_vectors(self, given: Array, start: int, first: int) -> Array:
        """Round a chunk's vectors to the stored dtype, and raise for the first that cannot be searched."""
        cpu, spec = choose("cpu")[0], self.schema.spec
        stored = cpu.empty(tuple(given.shape), spec.dtype)
        cpu.assign(stored, given)
        good = bounds.acceptable(cpu.squares(stored), spec.metric == "cosine")
        if not good.all():
            bad = int(np.argmin(good))
            why, name = checks.fault(given[bad], spec.dtype, spec.metric), self.ids[start + bad].as_py()
            raise InputError(f"vectors[{first + start + bad}] (id {name!r:.60}) {why}. Nothing was written.")
        return stored


def _check_vectors(schema: Schema, vectors: Any) -> Array:
    """Return the caller's vectors as a matrix of the collection's width, or of any width if that is not settled."""
    array = as_array(vectors, "vectors")
    if schema.dim == 0:
        raise InputError("this collection takes no vectors, because its first rows had none. Nothing was written.")
    if schema.dim is None and array.ndim not in (1, 2):
        raise InputError(f"vectors must have shape (dim,) or (rows, dim), not {tuple(array.shape)}")
    return checks.matrix(array, schema.dim or checks.dimension(array.shape[-1] or 1), "vectors")


def _no_vectors(schema: Schema, count: int, has_text_or_sparse: bool) -> Array:
    """Return a matrix of no columns, after checking that these rows may do without vectors."""
    if count and schema.dim:
        raise InputError(f"each row of this collection needs a vector of {schema.dim} numbers. Nothing was written.")
    if count and not has_text_or_sparse:
        raise InputTypeError("rows need at least one of vectors, text and sparse. Nothing was written.")
    return np.empty((count, 0), np.float32)


def write_table(table: ArrowTable, sink: Any) -> None:
    """Write an Arrow IPC stream. The table must not be a slice, which Arrow would pad with its neighbours' bytes."""
    with pa.ipc.new_stream(sink, table.schema, options=IPC_OPTIONS) as stream:
        stream.write_table(table)


def read_table(data: Any) -> ArrowTable:
    """Read an Arrow IPC stream from a buffer, without copying it."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
