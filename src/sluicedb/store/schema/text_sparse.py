"""Text and sparse vectors as Arrow columns, which is how they are stored."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputTypeError
from sluicedb.sparse.vectors import MAX_TERM, SparseRows, read_vectors
from sluicedb.store.schema import kinds
from sluicedb.store.schema.fields import SPARSE_TYPE
from sluicedb.store.schema.kinds import KINDS, TYPES, Column

PARTS = ["indices", "values"]


def text_column(text: Any) -> Column:
    """One text, or a text or None for each row."""
    is_one = isinstance(text, str | pa.Scalar) and not sequences.is_sequence(text)
    column = kinds.column([text] if is_one else text, "text")
    if column.null_count == len(column):
        return pa.nulls(len(column), TYPES["text"])
    if column.type != TYPES["text"]:
        raise InputTypeError(f"text must be a str or None for each row, not {KINDS[column.type]}")
    return column


def sparse_column(sparse: Any) -> Column:
    """Whatever a `SparseIndex` takes, or an Arrow column of indices and values."""
    if sequences.is_arrow(sparse := sequences.to_native(sparse)) and _is_well_formed(sparse):
        import scipy.sparse

        pointers, indices, values, _ = as_bags(sparse)
        sparse = scipy.sparse.csr_array((values, indices, pointers), shape=(len(sparse), MAX_TERM))
    bags = read_vectors(sparse, "sparse", optional=True)
    lists = [pa.LargeListArray.from_arrays(bags.pointers, values) for values in (bags.terms, bags.weights)]
    return pa.StructArray.from_arrays(lists, PARTS).cast(SPARSE_TYPE)


def as_bags(column: Column) -> SparseRows:
    indices, values = (pc.struct_field(column, name) for name in PARTS)
    pointers = np.concatenate([[0], np.cumsum(_lengths(indices))])
    return SparseRows(pointers, pc.list_flatten(indices).to_numpy(), pc.list_flatten(values).to_numpy())


def _is_well_formed(column: Column) -> bool:
    """Whether it can be read without making a Python object of each entry. That slower way names any fault."""
    if not pa.types.is_struct(column.type) or sorted(field.name for field in column.type) != PARTS:
        return False
    indices, values = (pc.struct_field(column, name) for name in PARTS)
    if not all(pa.types.is_list(each.type) or pa.types.is_large_list(each.type) for each in (indices, values)):
        return False
    terms, weights = pc.list_flatten(indices), pc.list_flatten(values)
    if not pa.types.is_integer(terms.type) or weights.type not in (pa.float32(), pa.float64()):
        return False
    if (
        not len(terms)
        or terms.null_count
        or weights.null_count
        or not np.array_equal(_lengths(indices), _lengths(values))
    ):
        return False
    least, most = pc.min_max(terms).as_py().values()
    return bool(least >= 0 and most < MAX_TERM)


def _lengths(lists: Column) -> NDArray[Any]:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy())
