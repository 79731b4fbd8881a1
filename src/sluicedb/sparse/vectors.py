"""Read sparse vectors, in any of the forms that encoders give them, into checked CSR arrays."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks, sequences
from sluicedb.core.arrays import Array, as_array, dtype_name, to_numpy, too_large
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.types import AnyArray
from sluicedb.host.buffers import as_read_only
from sluicedb.host.postings import check_rows
from sluicedb.products.compressed import SparseArray, check_structure, is_sparse, read_compressed, switch_layout

SparseVector: TypeAlias = Mapping[int, float] | Mapping[str, AnyArray] | SparseArray | AnyArray
SparseLike: TypeAlias = SparseVector | Sequence[SparseVector]  # one vector or a batch
SparseBatches: TypeAlias = SparseLike | Iterator[SparseLike]

MAX_TERM = 2**63 - 1
MAX_NORM = 1e18  # as for a dense `dot`, so that every score fits float32
FORMS = "a SciPy or torch sparse array, a dict {term: weight}, a dict with 'indices' and 'values', or a list of these"


class SparseRows(NamedTuple):
    """Sparse vectors in CSR form. The arrays may be the caller's own, so never write to them.

    Once `read_vectors` has returned them, each row has ascending, distinct terms and no weight of zero.
    """

    pointers: NDArray[np.int64]  # row i has the entries from pointers[i] up to pointers[i + 1]
    terms: NDArray[Any]  # int32 or int64
    weights: NDArray[np.float32]
    single: bool = False  # whether the caller gave one vector, and not a batch of one


def read_vectors(value: Any, name: str, dim: int | None = None, optional: bool = False) -> SparseRows:
    """Read and check one vector or a batch. Errors call the argument `name`.

    Repeated terms add up, and terms must be below `dim`. If `optional`, None in a list is an empty vector.
    """
    pointers, terms, weights, single = _to_csr(value, name, dim, optional)
    terms = as_read_only(terms, np.int32 if terms.dtype == np.int32 else np.int64)
    rows, canonical = _check_weights(SparseRows(as_read_only(pointers, np.int64), terms, weights, single), name)
    return rows if canonical else _check_weights(_canonicalise(rows), name)[0]


def width_of(value: Any) -> int | None:
    """The number of columns of vectors that come as an array, or None for dicts, which have no such number."""
    value = value[0] if isinstance(value, list | tuple) and value and is_sparse(value[0]) else value
    value = as_array(value, "vectors") if sequences.is_table(value) and len(value.columns) == 1 else value
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return int(shape[-1]) if len(shape) == 2 or (len(shape) == 1 and is_sparse(value)) else None


def _check_weights(rows: SparseRows, name: str) -> tuple[SparseRows, bool]:
    """Round weights to float32 and check each row's norm. Also returns whether the rows are already canonical."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = as_read_only(rows.weights, np.float32)
    bad, canonical = check_rows(rows.pointers, rows.terms, narrow, MAX_NORM)
    if bad >= 0:
        weights = rows.weights[rows.pointers[bad] : rows.pointers[bad + 1]]
        raise InputError(f"{name}[{bad}] {checks.fault(weights, 'float32', 'dot')}")
    return rows._replace(weights=narrow), canonical


def _canonicalise(rows: SparseRows) -> SparseRows:
    """Sort each row's terms, add up repeated ones in float64, and drop weights of zero."""
    import scipy.sparse

    arrays = rows.weights.astype(np.float64), rows.terms.copy(), rows.pointers.copy()
    matrix = scipy.sparse.csr_array(arrays, shape=(len(rows.pointers) - 1, min(MAX_TERM, int(rows.terms.max()) + 1)))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    pointers, terms = as_read_only(matrix.indptr, np.int64), as_read_only(matrix.indices, rows.terms.dtype)
    return SparseRows(pointers, terms, matrix.data, rows.single)


def _to_csr(value: Any, name: str, dim: int | None, optional: bool) -> SparseRows:
    """Convert any form of input to CSR. Terms may still be unsorted or repeated, and of any integer type."""
    value = _unpack_column(value)
    if is_sparse(value):
        matrix = read_compressed(value, name).to_host()  # first, as each check would wait for a GPU
        _check_width(matrix.shape[1], name, dim)
        check_structure(matrix, name)
        matrix = matrix if matrix.layout == "csr" else switch_layout(matrix)
        return SparseRows(matrix.pointers, matrix.indices, _real_array(matrix.values, name), value.ndim == 1)
    if isinstance(value, Mapping):
        return _from_mappings([value], name, dim, optional=False)._replace(single=True)
    if isinstance(value, list | tuple):
        if value and all(map(is_sparse, value)):
            return _from_sparse_list(value, name, dim)
        if not value or any(isinstance(row, Mapping) or row is None for row in value):
            return _from_mappings(value, name, dim, optional)
        if isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "__len__"):
            raise InputTypeError(
                f"{name} could be two dense vectors or one sparse one; pass a list, or dict(indices=..., values=...)"
            )
        if _is_pairs(value) or any(map(_is_pairs, value)):
            raise InputTypeError(f"{name} seems to hold (term, weight) pairs; pass dict(pairs) for each vector")
    elif not any(hasattr(value, protocol) for protocol in ("__array__", "__dlpack__", "__array_interface__")):
        raise InputTypeError(f"{name} must be {FORMS}, not {type(value).__name__}")
    return _from_dense(to_numpy(as_array(value, name)), name, dim)


def _unpack_column(value: Any) -> Any:
    """Turn a column of maps, structs or objects into a list of Python's values. All else is left as it is."""
    if type(value) is dict or is_sparse(value):
        return value
    value = sequences.to_native(value)
    if sequences.is_arrow(value):
        from pyarrow import types

        if types.is_map(value.type):
            return [None if pairs is None else _from_pairs(pairs) for pairs in value.to_pylist()]
        return value.to_pylist() if types.is_struct(value.type) or value.null_count == len(value) else value
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return list(value)
    return value


def _from_pairs(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Turn an Arrow map into a dict. If a term repeats, use indices and values, so that no weight is lost."""
    if len(vector := dict(pairs)) == len(pairs):
        return vector
    return {"indices": [term for term, _ in pairs], "values": [weight for _, weight in pairs]}


def _is_pairs(value: Any) -> bool:
    """Whether these are (term, weight) pairs, as gensim gives. They would pass for dense vectors of two terms."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, tuple) and len(first) == 2 and isinstance(first[0], int | np.integer)


def _from_dense(array: NDArray[Any], name: str, dim: int | None) -> SparseRows:
    """Keep the non-zero items of a dense vector or batch."""
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must have one or two axes, not shape {array.shape}")
    _check_width(array.shape[-1], name, dim)
    batch = np.atleast_2d(array)
    rows, terms = batch.nonzero()
    return SparseRows(rows.searchsorted(np.arange(len(batch) + 1)), terms, batch[rows, terms], array.ndim == 1)


def _from_sparse_list(vectors: Sequence[Any], name: str, dim: int | None) -> SparseRows:
    """Put the rows of several sparse arrays end to end."""
    parts = (_to_csr(vector, f"{name}[{at}]", dim, optional=False) for at, vector in enumerate(vectors))
    pointers, terms, weights, _ = zip(*parts, strict=True)
    return SparseRows(np.concatenate([[0], *map(np.diff, pointers)]).cumsum(), np.hstack(terms), np.hstack(weights))


def _from_mappings(vectors: Sequence[Any], name: str, dim: int | None, optional: bool) -> SparseRows:
    """Convert a list of dicts, with each row sorted by term. An error names the first row that has a bad item."""
    terms: list[Any] = []
    weights: list[Any] = []
    pointers = [0]
    for row, vector in enumerate(vectors):
        if isinstance(vector, Mapping):
            keys, values = _terms_and_weights(vector, f"{name}[{row}]")
            terms += keys
            weights += values
        elif vector is not None or not optional:
            raise InputTypeError(f"{name}[{row}] must be a dict, such as {{7: 0.5}}, not {vector!r:.40}")
        pointers.append(len(terms))
    for items, kinds, wanted in ((terms, int | np.integer, "integers"), (weights, int | float | np.number, "numbers")):
        if wrong := {t for t in set(map(type, items)) if not issubclass(t, kinds) or t in (bool, np.timedelta64)}:
            at = next(at for at, item in enumerate(items) if type(item) in wrong)
            row, what = bisect_right(pointers, at) - 1, "terms" if items is terms else "weights"
            raise InputTypeError(f"{name}[{row}] holds {items[at]!r:.40}, but {what} must be {wanted}")
    highest = MAX_TERM if dim is None else dim - 1
    if terms and not 0 <= min(terms) <= max(terms) <= highest:
        at = next(at for at, term in enumerate(terms) if not 0 <= term <= highest)
        row = bisect_right(pointers, at) - 1
        raise InputError(f"{name}[{row}] has the term {terms[at]}, but terms run from 0 to {highest:,}")
    numbers = np.array(terms, np.int64)
    try:
        rows = SparseRows(np.array(pointers), numbers, _real_array(weights, name))
    except ValueError:  # its message would number the entry, and not the vector
        row = bisect_right(pointers, weights.index(max(weights, key=too_large))) - 1
        raise InputError(f"{name}[{row}] holds an integer that is too large for any float") from None
    order = np.lexsort((numbers, np.repeat(np.arange(len(vectors)), np.diff(rows.pointers))))
    return rows._replace(terms=numbers[order], weights=rows.weights[order])


def _terms_and_weights(vector: Mapping[Any, Any], name: str) -> tuple[Any, Any]:
    """The terms and weights of a dict {term: weight}, or of a dict with "indices" and "values"."""
    if len(vector) != 2 or "indices" not in vector or "values" not in vector:
        return vector.keys(), vector.values()
    terms, weights = (to_numpy(as_array(vector[key], f"{name}[{key!r}]")) for key in ("indices", "values"))
    if terms.ndim != 1 or terms.shape != weights.shape:
        shapes = f"{terms.shape} and {weights.shape}"
        raise InputError(f"{name} needs an index for each value, but their shapes are {shapes}")
    return terms.tolist(), weights.tolist()


def _real_array(values: Array, name: str) -> NDArray[Any]:
    if getattr(values, "dtype", np.dtype(float)).kind == "c":
        raise InputTypeError(f"{name} must hold real numbers, not {dtype_name(values.dtype)}")
    return to_numpy(as_array(values, name))


def _check_width(width: int, name: str, dim: int | None) -> None:
    if dim is not None and width != dim:
        raise InputError(f"{name} must have {dim:,} columns, as the index has, not {width:,}")
