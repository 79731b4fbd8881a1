"""Take sparse vectors in, in any of the forms that encoders give them."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks, sequences
from sluicedb.core.arrays import Array, as_array, dtype_name, to_numpy, too_large
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.host.buffers import as_read_only
from sluicedb.host.postings import survey
from sluicedb.products import compressed
from sluicedb.products.compressed import is_sparse

MAX_TERM = 2**63 - 1
MAX_NORM = 1e18  # as for a dense `dot`, so that every score fits float32
FORMS = "a SciPy or torch sparse array, a dict {term: weight}, a dict with 'indices' and 'values', or a list of these"


class SparseRows(NamedTuple):
    """Rows in CSR form. Each has ascending, distinct terms and no weight of zero. They may be the caller's arrays."""

    pointers: NDArray[np.int64]
    terms: NDArray[Any]  # int32 or int64
    weights: NDArray[np.float32]
    single: bool = False  # they came as one vector, not as a batch of one


def read_vectors(value: Any, name: str, dim: int | None = None, optional: bool = False) -> SparseRows:
    """One vector or a batch, checked. Repeated terms add up. If `optional`, None in a list is an empty vector."""
    pointers, terms, weights, single = _entries(value, name, dim, optional)
    pointers, terms = (
        as_read_only(pointers, np.int64),
        as_read_only(terms, np.int32 if terms.dtype == np.int32 else np.int64),
    )
    bags, tidy = _checked(SparseRows(pointers, terms, weights, single), name)
    return bags if tidy else _checked(_summed(bags), name)[0]


def width_of(value: Any) -> int | None:
    """The number of terms that an array has room for. Dicts have no such number."""
    value = value[0] if isinstance(value, list | tuple) and value and is_sparse(value[0]) else value
    value = as_array(value, "vectors") if sequences.is_table(value) and len(value.columns) == 1 else value
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return int(shape[-1]) if len(shape) == 2 or (len(shape) == 1 and is_sparse(value)) else None


def _checked(bags: SparseRows, name: str) -> tuple[SparseRows, bool]:
    with np.errstate(over="ignore", under="ignore"):
        narrow = as_read_only(bags.weights, np.float32)
    bad, tidy = survey(bags.pointers, bags.terms, narrow, MAX_NORM)
    if bad >= 0:
        weights = bags.weights[bags.pointers[bad] : bags.pointers[bad + 1]]
        raise InputError(f"{name}[{bad}] {checks.fault(weights, 'float32', 'dot')}")
    return bags._replace(weights=narrow), tidy


def _summed(bags: SparseRows) -> SparseRows:
    import scipy.sparse

    arrays = bags.weights.astype(np.float64), bags.terms.copy(), bags.pointers.copy()
    matrix = scipy.sparse.csr_array(arrays, shape=(len(bags.pointers) - 1, min(MAX_TERM, int(bags.terms.max()) + 1)))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return SparseRows(
        as_read_only(matrix.indptr, np.int64), as_read_only(matrix.indices, bags.terms.dtype), matrix.data, bags.single
    )


def _entries(value: Any, name: str, dim: int | None, optional: bool) -> SparseRows:
    """As they came: in any order, and of any integer and real types."""
    value = _unpacked(value)
    if is_sparse(value):
        matrix = compressed.read(value, name).on_host()  # first, as each check would wait for a GPU
        _refuse_width(matrix.shape[1], name, dim)
        compressed.check(matrix, name)
        matrix = matrix if matrix.layout == "csr" else compressed.regrouped(matrix)
        return SparseRows(matrix.pointers, matrix.indices, _reals(matrix.values, name), value.ndim == 1)
    if isinstance(value, Mapping):
        return _from_mappings([value], name, dim, False)._replace(single=True)
    if isinstance(value, list | tuple):
        if value and all(map(is_sparse, value)):
            return _stacked(value, name, dim)
        if not value or any(isinstance(row, Mapping) or row is None for row in value):
            return _from_mappings(value, name, dim, optional)
        if _is_pairs(value) or any(map(_is_pairs, value)):
            raise InputTypeError(f"{name} seems to hold (term, weight) pairs; pass dict(pairs) for each vector")
        if isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "__len__"):
            raise InputTypeError(
                f"{name} could be two dense vectors or one sparse one; pass a list, or dict(indices=..., values=...)"
            )
    elif not any(hasattr(value, protocol) for protocol in ("__array__", "__dlpack__", "__array_interface__")):
        raise InputTypeError(f"{name} must be {FORMS}, not {type(value).__name__}")
    return _from_dense(to_numpy(as_array(value, name)), name, dim)


def _unpacked(value: Any) -> Any:
    """A column of maps, structs or objects as a list of Python's values."""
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
    """A dict by term would keep only the last of a repeated one."""
    if len(vector := dict(pairs)) == len(pairs):
        return vector
    return {"indices": [term for term, _ in pairs], "values": [weight for _, weight in pairs]}


def _is_pairs(value: Any) -> bool:
    """As gensim and `dict.items` give them. They would pass for a batch of dense vectors of two terms."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, tuple) and len(first) == 2 and isinstance(first[0], int | np.integer)


def _from_dense(array: NDArray[Any], name: str, dim: int | None) -> SparseRows:
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must have one or two axes, not shape {array.shape}")
    _refuse_width(array.shape[-1], name, dim)
    batch = np.atleast_2d(array)
    rows, terms = batch.nonzero()
    return SparseRows(rows.searchsorted(np.arange(len(batch) + 1)), terms, batch[rows, terms], array.ndim == 1)


def _stacked(vectors: Sequence[Any], name: str, dim: int | None) -> SparseRows:
    runs = [_entries(vector, f"{name}[{at}]", dim, False) for at, vector in enumerate(vectors)]
    pointers = np.concatenate([[0], *(np.diff(run.pointers) for run in runs)]).cumsum()
    return SparseRows(
        pointers, np.concatenate([run.terms for run in runs]), np.concatenate([run.weights for run in runs])
    )


def _from_mappings(vectors: Sequence[Any], name: str, dim: int | None, optional: bool) -> SparseRows:
    terms: list[Any] = []
    weights: list[Any] = []
    pointers = [0]
    for row, vector in enumerate(vectors):
        if isinstance(vector, Mapping):
            keys, values = _pair(vector, f"{name}[{row}]")
            terms += keys
            weights += values
        elif vector is not None or not optional:
            raise InputTypeError(f"{name}[{row}] must be a dict, such as {{7: 0.5}}, not {vector!r:.40}")
        pointers.append(len(terms))
    for items, kinds, wanted in ((terms, int | np.integer, "integers"), (weights, int | float | np.number, "numbers")):
        wrong = {
            kind for kind in set(map(type, items)) if not issubclass(kind, kinds) or kind in (bool, np.timedelta64)
        }
        if wrong:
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
        bags = SparseRows(np.array(pointers), numbers, _reals(weights, name))
    except ValueError:  # which counts entries, not vectors
        row = bisect_right(pointers, weights.index(max(weights, key=too_large))) - 1
        raise InputError(f"{name}[{row}] holds an integer that is too large for any float") from None
    order = np.lexsort((numbers, np.repeat(np.arange(len(vectors)), np.diff(bags.pointers))))
    return bags._replace(terms=numbers[order], weights=bags.weights[order])


def _pair(vector: Mapping[Any, Any], name: str) -> tuple[Any, Any]:
    if len(vector) != 2 or "indices" not in vector or "values" not in vector:
        return vector.keys(), vector.values()
    terms, weights = (to_numpy(as_array(vector[key], f"{name}[{key!r}]")) for key in ("indices", "values"))
    if terms.ndim != 1 or terms.shape != weights.shape:
        raise InputError(
            f"{name} needs an index for each value, but their shapes are {terms.shape} and {weights.shape}"
        )
    return terms.tolist(), weights.tolist()


def _reals(values: Array, name: str) -> NDArray[Any]:
    if getattr(values, "dtype", np.dtype(float)).kind == "c":
        raise InputTypeError(f"{name} must hold real numbers, not {dtype_name(values.dtype)}")
    return to_numpy(as_array(values, name))


def _refuse_width(width: int, name: str, dim: int | None) -> None:
    if dim is not None and width != dim:
        raise InputError(f"{name} must have {dim:,} columns, as the index has, not {width:,}")
