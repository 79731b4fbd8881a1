"""Convert a caller's metadata, text and sparse vectors to the Arrow columns in which they are stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.sparse.vectors import MAX_TERM, SparseRows, read_vectors
from sluicedb.store.schema import kinds
from sluicedb.store.schema.fields import SPARSE_TYPE, check_field_names
from sluicedb.store.schema.ids import is_single
from sluicedb.store.schema.kinds import KINDS, TYPES, Column, list_lengths

SPARSE_MEMBERS = ["indices", "values"]


def normalise_metadata(ids: Any, metadata: Any) -> Any:
    """Turn metadata that is given by row into a list of dicts, and leave metadata that is given by column as it is.

    Beside a single id, a dict is that row's metadata and not a dict of columns.
    """
    if metadata is None or isinstance(metadata, list | dict):
        return [metadata] if isinstance(metadata, dict) and is_single(ids) else metadata
    metadata = sequences.to_native(metadata)
    by_column = sequences.is_arrow(metadata) or (isinstance(metadata, np.ndarray) and metadata.dtype.names)
    return list(metadata) if sequences.is_ordered(metadata) and not by_column else metadata


def metadata_columns(metadata: Any, ids: Column) -> dict[str, Column]:
    """Convert what `normalise_metadata` returned to columns that have a value for each id.

    A pandas index that has a name is a column too, unless it holds the ids.
    """
    if metadata is None:
        return {}
    if isinstance(metadata, list):
        named = _transpose(metadata, len(ids))
    elif isinstance(metadata, Mapping):
        named = list(metadata.items())
    elif sequences.is_table(metadata):
        named = sequences.named_columns(metadata) + _index_columns(metadata, ids)
    elif sequences.is_arrow(metadata) and pa.types.is_struct(metadata.type):
        named = list(zip([member.name for member in metadata.type], metadata.flatten(), strict=True))
    elif isinstance(metadata, np.ndarray) and metadata.dtype.names:
        named = [(name, metadata[name]) for name in metadata.dtype.names]
    else:
        got = type(metadata).__name__
        raise InputTypeError(f"metadata must be a list of dicts, a dict of columns or an Arrow table, not {got}")
    check_field_names([name for name, _ in named])
    columns = {name: kinds.column(values, f"metadata[{name!r}]") for name, values in named}
    for name, values in columns.items():
        if len(values) != len(ids):
            raise InputError(f"got {len(ids)} ids but {len(values)} values for the field {name!r}")
    return columns


def _index_columns(table: Any, ids: Column) -> list[tuple[Any, Column]]:
    """The named levels of a pandas DataFrame's index, except any that repeats a column's name or holds the ids."""
    if not sequences.is_instance(table, "pandas", "DataFrame"):
        return []
    levels = [
        (name, kinds.column(table.index.get_level_values(at), f"metadata's index {name!r}"))
        for at, name in enumerate(table.index.names)
        if name is not None and name not in table.columns
    ]
    return [(name, values) for name, values in levels if not values.equals(ids)]


def _transpose(rows: list[Any], count: int) -> list[tuple[Any, list[Any]]]:
    """Turn a dict or None for each row into a name and a list of values for each field."""
    if len(rows) != count:
        raise InputError(f"got {count} ids but metadata for {len(rows)} rows")
    dicts: list[Any] = [{} if row is None else row for row in rows]
    for at, row in enumerate(dicts):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise InputTypeError(f"metadata[{at}] must be a dict or None, not {type(row).__name__}")
    names = list(dict.fromkeys(name for row in dicts for name in row))
    check_field_names(names)  # before a list is made for each, since there may be too many
    return [(name, [row.get(name) for row in dicts]) for name in names]


def text_column(text: Any) -> Column:
    """Convert one text, or a text or None for each row."""
    single = isinstance(text, str | pa.Scalar) and not sequences.is_sequence(text)
    column = kinds.column([text] if single else text, "text")
    if column.null_count == len(column):
        return pa.nulls(len(column), TYPES["text"])
    if column.type != TYPES["text"]:
        raise InputTypeError(f"text must be a str or None for each row, not {KINDS[column.type]}")
    return column


def sparse_column(sparse: Any) -> Column:
    """Convert whatever a `SparseIndex` takes, or an Arrow column of structs of indices and values."""
    if sequences.is_arrow(sparse := sequences.to_native(sparse)) and _is_well_formed(sparse):
        import scipy.sparse

        pointers, indices, values, _ = as_sparse_rows(sparse)
        sparse = scipy.sparse.csr_array((values, indices, pointers), shape=(len(sparse), MAX_TERM))
    bags = read_vectors(sparse, "sparse", optional=True)
    lists = [pa.LargeListArray.from_arrays(bags.pointers, values) for values in (bags.terms, bags.weights)]
    return pa.StructArray.from_arrays(lists, SPARSE_MEMBERS).cast(SPARSE_TYPE)


def as_sparse_rows(column: Column) -> SparseRows:
    """Convert a stored column of sparse vectors to compressed sparse rows."""
    indices, values = (pc.struct_field(column, name) for name in SPARSE_MEMBERS)
    pointers = np.concatenate([[0], np.cumsum(list_lengths(indices))])
    return SparseRows(pointers, pc.list_flatten(indices).to_numpy(), pc.list_flatten(values).to_numpy())


def _is_well_formed(column: Column) -> bool:
    """Whether an Arrow column can be converted as arrays. Any other is read entry by entry, which names its fault."""
    if not pa.types.is_struct(column.type) or sorted(field.name for field in column.type) != SPARSE_MEMBERS:
        return False
    indices, values = (pc.struct_field(column, name) for name in SPARSE_MEMBERS)
    if not all(pa.types.is_list(each.type) or pa.types.is_large_list(each.type) for each in (indices, values)):
        return False
    terms, weights = pc.list_flatten(indices), pc.list_flatten(values)
    if not pa.types.is_integer(terms.type) or weights.type not in (pa.float32(), pa.float64()):
        return False
    if not len(terms) or terms.null_count or weights.null_count:
        return False
    lowest, highest = pc.min_max(terms).as_py().values()
    return bool(lowest >= 0 and highest < MAX_TERM) and np.array_equal(list_lengths(indices), list_lengths(values))
