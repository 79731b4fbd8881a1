"""Turn `exclude` and `only` into the one mask over slots that the kernels take."""

from typing import Any

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, dtype_name
from sluicedb.core.sizes import slices
from sluicedb.dense.rowset import RowSet
from sluicedb.dense.state import State


def allowed_slots(state: State, exclude: Any, only: Any) -> tuple[Array | None, int]:
    """A boolean for each slot, or None if all may be returned, and how many may."""
    if exclude is None and only is None:
        return state.alive, state.live
    mask = slot_mask(state, exclude, only)
    return mask, state.backend.count(mask)


def slot_mask(state: State, exclude: Any, only: Any) -> Array | None:
    """The mask alone. For row sets and masks on the device, this does not wait for it."""
    mask = row_mask(state.backend, state.row_count, exclude, only)
    if mask is None:
        return state.alive
    if state.in_order:
        mask = mask[: state.slots]
    else:
        by_row, mask = mask, state.backend.empty((state.slots,), "bool")
        for part in slices(state.slots):
            mask[part] = by_row[state.table.rows[part]]
    if state.alive is not None:
        mask &= state.alive
    return mask


def row_mask(backend: Backend, row_count: int, exclude: Any, only: Any) -> Array:
    """A new boolean for each row number, removed or not, or None without a filter."""
    mask = None if only is None else _picked(backend, row_count, only, "only", True)
    if exclude is not None:
        others = _picked(backend, row_count, exclude, "exclude", False)
        mask = others if mask is None else mask & others
    return mask


def _picked(backend: Backend, row_count: int, value: Any, name: str, named: bool) -> Array:
    """A new mask over rows that is `named` for those that `value` picks out."""
    array = value.mask(row_count) if isinstance(value, RowSet) else checks.selection(value, name, row_count)
    if dtype_name(array.dtype) == "bool":
        if len(array) != row_count:
            raise ValueError(f"a mask for {name} needs one entry for each of {row_count} rows, not {len(array)}")
        return backend.put(array) == named
    rows = checks.row_numbers(array, row_count, name)
    checks.refuse_numeric_mask(rows, row_count, name)
    mask = backend.empty((row_count,), "bool")
    mask[:] = not named
    mask[backend.put(rows)] = named
    return mask
