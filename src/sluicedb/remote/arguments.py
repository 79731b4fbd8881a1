"""Turn a caller's arguments, from any of the libraries that a collection takes, into a request's body."""

import math
from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from sluicedb.core import sequences
from sluicedb.core.arrays import as_array, dtype_name, is_tensor, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.matrices import holds_matrices, split_arrow
from sluicedb.products.compressed import is_sparse
from sluicedb.remote import values
from sluicedb.sparse.vectors import read_vectors
from sluicedb.store.schema import kinds
from sluicedb.store.schema.nested_values import ALLOWED

VECTORS = ("vector", "vectors")  # the parameters that take dense vectors
ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__")


def encode(arguments: Mapping[str, Any]) -> bytes:
    """The body of a request. It raises for a value that no collection takes."""
    try:
        tree = {name: _Converter(name).tree(value) for name, value in arguments.items()}
        return values.write(tree, values.MESSAGEPACK)
    except RecursionError:
        raise InputError("an argument is nested too deep, or holds itself") from None


class _Converter:
    """Converts the values of one argument."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._gap = math.nan if name == "where" else None  # a filter refuses a gap in data, and matches with None

    def tree(self, value: Any) -> Any:
        if self._name == "sparse" and sequences.is_sequence(value) and not isinstance(value, list | tuple):
            value = _sparse_dicts(value)
        return values.to_tree(value, self._convert)

    def _convert(self, value: Any) -> Any:
        return values.to_tree(self._plain(value), self._convert)

    def _plain(self, value: Any) -> Any:
        """One step from another library's value towards those that `to_tree` knows."""
        if is_sparse(value):
            return _sparse_dicts(value)
        if is_tensor(value):
            return to_numpy(as_array(value, self._name))
        if sequences.is_table(value):
            return to_numpy(as_array(value, self._name))
        if not sequences.is_sequence(value) and (np.isscalar(value) or not _is_array(value) or np.ndim(value) == 0):
            return self._scalar(value)
        if sequences.is_arrow(value := sequences.to_native(value)):
            return self._arrow(value)
        if np.ma.is_masked(value) and self._name not in VECTORS:
            return [self._gap if each is None else each for each in value.tolist()]
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSUTMm":
            return sequences.to_list(value)
        if not _is_array(value):
            return list(value)
        array = to_numpy(as_array(value, self._name))
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        return native if dtype_name(native.dtype) in values.ARRAY_TYPES else native.astype(np.float64)

    def _arrow(self, column: Any) -> Any:
        if self._name in VECTORS and holds_matrices(column.type):
            return split_arrow(column, self._name)
        if self._name in VECTORS and not column.null_count:
            return as_array(column, self._name)
        if pa.types.is_integer(column.type) and not column.null_count:
            return column.to_numpy()
        return [self._gap if each is None else each for each in kinds.column(column, self._name).to_pylist()]

    def _scalar(self, value: Any) -> Any:
        try:
            plain = kinds.to_python(value)
        except ValueError as error:
            raise InputError(f"a value in {self._name}{error}") from None
        if plain is None:
            return math.nan if isinstance(value, float | np.floating) else self._gap
        if type(plain) is not type(value) or isinstance(plain, date):
            return plain
        if isinstance(plain, str | int | bytes):  # a subclass, such as an enum
            return str.__str__(plain) if isinstance(plain, str) else int(plain) if isinstance(plain, int) else plain[:]
        raise InputTypeError(f"{self._name} holds a {type(value).__name__}; {ALLOWED}")


def _is_array(value: Any) -> bool:
    return any(hasattr(value, protocol) for protocol in ARRAY_PROTOCOLS)


def _sparse_dicts(value: Any) -> Any:
    """Sparse vectors in any form, as dicts of indices and values."""
    rows = read_vectors(value, "sparse", optional=True)
    indices, weights = (np.split(each, rows.pointers[1:])[:-1] for each in (rows.terms, rows.weights))
    dicts = [{"indices": at, "values": each} for at, each in zip(indices, weights, strict=True)]
    return dicts[0] if rows.single else dicts
