"""Turn the rows that a caller names into row numbers, and `exclude` and `only` into the one mask that kernels take."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name, to_numpy
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import InputError
from sluicedb.core.rowset import RowSet
from sluicedb.core.types import RowNumbers

RowFilter: TypeAlias = RowNumbers | RowSet  # an array of booleans, one for each row, is a mask


def eligible_mask(mask: Array | None, live: Array | None) -> Array | None:
    """Combine a filter's mask, which this overwrites, with the mask of live rows. None stands for all true."""
    if mask is None:
        return live
    if live is not None:
        mask &= live
    return mask


def row_mask(backend: ArrayBackend, row_count: int, exclude: RowFilter | None, only: RowFilter | None) -> Array:
    """Make a new boolean for each row number, removed or not, that the filters allow. Without a filter, return None."""
    mask = None if only is None else _mask_of(backend, row_count, only, "only", named=True)
    if exclude is not None:
        others = _mask_of(backend, row_count, exclude, "exclude", named=False)
        mask = others if mask is None else mask & others
    return mask


def check_filter(value: RowFilter, name: str, row_count: int) -> Array:
    """Check the argument `exclude` or `only`, and return it as a boolean mask or as row numbers."""
    array = value.mask(row_count) if isinstance(value, RowSet) else checks.selection(value, name, row_count)
    if dtype_name(array.dtype) != "bool":
        array = checks.row_numbers(array, row_count, name)
        checks.refuse_numeric_mask(array, row_count, name)
    elif len(array) != row_count:
        raise InputError(f"a mask for {name} needs one entry for each of {row_count} rows, not {len(array)}")
    return array


def _mask_of(backend: ArrayBackend, row_count: int, value: RowFilter, name: str, named: bool) -> Array:
    """Make a mask that equals `named` for the rows that a filter names, and its opposite for the others."""
    rows = check_filter(value, name, row_count)
    if dtype_name(rows.dtype) == "bool":
        return backend.put(rows) == named
    mask = backend.empty((row_count,), "bool")
    mask[:] = not named
    mask[backend.put(rows)] = named
    return mask


def named_rows(rows: RowNumbers, row_count: int) -> NDArray[np.int64]:
    """Check the row numbers of a write, and return them in the caller's order."""
    numbers = checks.row_numbers(checks.selection(rows, "rows", row_count), row_count, "rows")
    checks.refuse_numeric_mask(numbers, row_count, "rows")
    return to_numpy(numbers)


def distinct_rows(rows: RowNumbers, row_count: int) -> NDArray[np.int64]:
    """`named_rows`, sorted and without repeats. `np.unique` hashes, which takes tens of times as long as this."""
    numbers = np.sort(named_rows(rows, row_count))
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))
