"""Rows in memory: what callers pass, checked and converted, on its way to the log or a segment."""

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
from sluicedb.store.schema import ids as id_arrays
from sluicedb.store.schema import text_sparse as terms
from sluicedb.store.schema.fields import ID, SPARSE, TEXT, Schema, metadata_columns, metadata_rows
from sluicedb.store.schema.kinds import KINDS, ArrowTable, Column, single_array

CHUNK_WEIGHT = 2**24
IPC_OPTIONS = pa.ipc.IpcWriteOptions()  # without any, environment variables could change the format


def weight(count: int, spec: VectorSpec, column_bytes: Any) -> Any:
    """The size of rows, as segments are planned. Columns count for more: unlike vectors, they are built in memory."""
    return count * spec.row_bytes + 16 * (column_bytes + 16 * count)


def chunk_rows(count: int, total_weight: int) -> int:
    """How many of these rows to handle at a time."""
    return max(1, count * CHUNK_WEIGHT // max(1, total_weight))


def row_bytes(table: ArrowTable, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """About how many bytes each of these rows has in a table's columns."""
    sizes = np.zeros(len(rows), np.int64)
    for values in table.columns:
        sizes += _bytes_between(single_array(values), rows, rows + 1)
    return sizes


def _bytes_between(values: Column, starts: NDArray[Any], stops: NDArray[Any]) -> Any:
    sizes = 8 * (stops - starts).astype(np.int64)
    if pa.types.is_struct(values.type):
        return sum(_bytes_between(member, starts, stops) for member in values.flatten())
    if pa.types.is_large_string(values.type) and len(values):
        offsets = np.frombuffer(values.buffers()[1], np.int64)[values.offset :]
        return sizes + offsets[stops] - offsets[starts]
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        offsets = values.offsets.to_numpy()
        return sizes + _bytes_between(values.values, offsets[starts], offsets[stops])
    return sizes


def slices_by_size(sizes: NDArray[np.int64], limit: int) -> Iterator[slice]:
    """Runs of neighbours whose sizes add up to `limit` at most. One that is larger is a run of its own."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")))
        yield slice(start, stop)
        start = stop


def chunk_spans(column_bytes: NDArray[np.int64], spec: VectorSpec) -> Iterator[slice]:
    """Which rows to handle at a time, given the bytes that each has in its columns."""
    return slices_by_size(np.asarray(weight(1, spec, column_bytes)), CHUNK_WEIGHT)


class Rows(NamedTuple):
    columns: ArrowTable  # the ids, then any of the text, the sparse vectors and the fields; never a slice
    vectors: NDArray[Any]


@dataclass(frozen=True)
class WriteBatch:
    """One call's rows. Everything but the values of the vectors has been checked."""

    schema: Schema  # once these rows are in
    ids: Column
    fields: dict[str, Column]
    vectors: Array
    terms: dict[str, Column]  # the text and the sparse vectors, if given

    @classmethod
    def parse(
        cls, schema: Schema, ids: Any, vectors: Any, metadata: Any = None, text: Any = None, sparse: Any = None
    ) -> "WriteBatch":
        names, given = id_arrays.parse(ids, schema.ids), {}
        if text is not None:
            given[TEXT] = terms.text_column(text)
        if sparse is not None:
            given[SPARSE] = terms.sparse_column(sparse)
        array = _no_vectors(schema, len(names), bool(given)) if vectors is None else _vectors(schema, vectors)
        for noun, values in ("vectors", array), ("texts", given.get(TEXT)), ("sparse vectors", given.get(SPARSE)):
            if values is not None and len(values) != len(names):
                raise InputError(f"got {len(names)} ids but {len(values)} {noun}")
        fields = metadata_columns(as_rows(ids, metadata), len(names), names)
        if len(names):
            schema = schema.admitting(fields)
            if schema.ids is None:
                dtype = schema.dtype or natural_dtype(array)
                schema = replace(schema, dim=array.shape[1], dtype=dtype, ids=KINDS[names.type])
            if not all(name in schema.names for name in given):
                schema = replace(schema, text=schema.text or TEXT in given, sparse=schema.sparse or SPARSE in given)
            fields = {name: schema.exactly(name, values) for name, values in fields.items()}
        return cls(schema, names, fields, array, given)

    def chunks(self, first: int) -> Iterator[Rows]:
        """The rows as they will be stored: copies, as the caller may refill its buffers. Errors count from `first`."""
        count, columns = len(self.ids), pa.table({ID: self.ids, **self.terms, **self.fields})
        step = chunk_rows(count, weight(count, self.schema.spec, columns.nbytes)) if count > 1 else 1
        for start in range(0, count, step):
            given = self.vectors[start : start + step]
            stored = self._stored(given, start, first) if self.schema.dim else given
            yield Rows(copied(columns.slice(start, step)), stored)

    def _stored(self, given: Array, start: int, first: int) -> Array:
        cpu, spec = choose("cpu")[0], self.schema.spec
        stored = cpu.empty(tuple(given.shape), spec.dtype)
        cpu.assign(stored, given)
        good = bounds.acceptable(cpu.squares(stored), spec.metric == "cosine")
        if not good.all():
            bad = int(np.argmin(good))
            why, name = checks.fault(given[bad], spec.dtype, spec.metric), self.ids[start + bad].as_py()
            raise InputError(f"vectors[{first + start + bad}] (id {name!r:.60}) {why}. Nothing was written.")
        return stored


def _vectors(schema: Schema, vectors: Any) -> Array:
    array = as_array(vectors, "vectors")
    if schema.dim == 0:
        raise InputError("this collection takes no vectors, because its first rows had none. Nothing was written.")
    if schema.dim is None and array.ndim not in (1, 2):
        raise InputError(f"vectors must have shape (dim,) or (rows, dim), not {tuple(array.shape)}")
    return checks.matrix(array, schema.dim or checks.dimension(array.shape[-1] or 1), "vectors")


def _no_vectors(schema: Schema, count: int, has_terms: bool) -> Array:
    if count and schema.dim:
        raise InputError(f"each row of this collection needs a vector of {schema.dim} numbers. Nothing was written.")
    if count and not has_terms:
        raise InputTypeError("rows need at least one of vectors, text and sparse. Nothing was written.")
    return np.empty((count, 0), np.float32)


def as_rows(ids: Any, metadata: Any) -> Any:
    """Beside a lone id, a dict is that row's metadata and not a dict of columns."""
    return [metadata] if id_arrays.is_one(ids) and isinstance(metadata, dict) else metadata_rows(metadata)


def copied(table: ArrowTable) -> ArrowTable:
    """In one chunk, and sharing no memory: a column can keep alive all of the batch that it came in."""
    return pa.table([pa.concat_arrays(values.chunks) for values in table.columns], schema=table.schema)


def write_table(table: ArrowTable, sink: Any) -> None:
    """It must not be a slice of another, because Arrow would pad that with its neighbours' bytes."""
    with pa.ipc.new_stream(sink, table.schema, options=IPC_OPTIONS) as stream:
        stream.write_table(table)


def read_table(data: Any) -> ArrowTable:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
