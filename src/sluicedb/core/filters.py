"""Turn the rows that a caller names into row numbers, and `exclude` and `only` into what a search takes.

A filter that all queries share becomes one mask. A filter for each query becomes labels, or a list for each.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks, sequences
from sluicedb.core.arrays import Array, dtype_name, is_tensor, to_numpy
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import InputError, InputTypeError, RowIndexError
from sluicedb.core.rowset import RowSet
from sluicedb.core.types import AnyArray, RowNumbers

RowFilter: TypeAlias = RowNumbers | RowSet  # an array of booleans, one for each row, is a mask


@dataclass(frozen=True, eq=False)
class SameLabel:
    """For each query, the rows that have its label. Pass it as `exclude` or as `only`.

    Parameters
    ----------
    label_of_row : integer array of length `row_count`
        It is not copied if it is int64 and on the index's device.
    label_of_query : integer array with an entry for each query, optional
        `knn_graph` needs none, as its queries are the rows.
    """

    label_of_row: AnyArray
    label_of_query: AnyArray | int | None = None


SearchFilter: TypeAlias = RowFilter | SameLabel  # here row numbers may have two dimensions, or be ragged


class RowLists(NamedTuple):
    """A list of rows for each query. A list is in rising order, and may have repeats and -1."""

    rows: Array  # int32, on the device
    starts: NDArray[np.int64]  # where each query's list begins in `rows`
    stops: NDArray[np.int64]

    def of(self, queries: NDArray[np.int64]) -> "RowLists":
        return RowLists(self.rows, self.starts[queries], self.stops[queries])

    def padded(self, backend: ArrayBackend, queries: NDArray[np.int64]) -> Array:
        """The lists of some queries, as the lines of an int64 matrix. A shorter one repeats its last row."""
        xp, (_, starts, stops) = backend.xp, self.of(queries)
        at = backend.put(starts)[:, None] + xp.arange(int((stops - starts).max()), device=self.rows.device)
        return xp.asarray(self.rows[xp.minimum(at, backend.put(stops - 1)[:, None])], dtype=xp.int64)


class Labels(NamedTuple):
    """A `SameLabel` that has been checked."""

    of_rows: Array  # int64, on the device
    of_queries: NDArray[np.int64]

    def of(self, queries: NDArray[np.int64]) -> "Labels":
        return Labels(self.of_rows, self.of_queries[queries])

    def as_lists(self, backend: ArrayBackend) -> RowLists:
        """Each query's rows. Queries with one label share a list."""
        xp, wanted = backend.xp, backend.put(self.of_queries)
        rows = xp.where(xp.isin(self.of_rows, wanted))[0]
        rows = rows[xp.argsort(self.of_rows[rows], stable=True)]
        starts, stops = (to_numpy(xp.searchsorted(self.of_rows[rows], wanted, side=side)) for side in ("left", "right"))
        return RowLists(xp.asarray(rows, dtype=xp.int32), starts, stops)


class OwnFilter(NamedTuple):
    """Those of `exclude` and `only` that differ from query to query."""

    exclude: Labels | RowLists | None
    only: Labels | RowLists | None

    def of(self, queries: NDArray[np.int64]) -> "OwnFilter":
        """The filter of the queries at some positions."""
        return OwnFilter(*(part and part.of(queries) for part in self))


def is_for_each_query(value: Any) -> bool:
    """Whether `exclude` or `only` is a `SameLabel`, or has a list of rows for each query."""
    if value is None or isinstance(value, SameLabel):
        return value is not None
    if is_tensor(value) or (type(value) is np.ndarray and value.dtype != object):
        return bool(value.ndim > 1)
    value = sequences.to_native(value)
    if sequences.is_arrow(value):
        return sequences.is_list(value.type)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return len(value) > 0 and sequences.is_sequence(value[0])
    return sequences.is_table(value) or getattr(value, "ndim", 1) > 1


def split_filters(
    backend: ArrayBackend, row_count: int, queries: int, exclude: Any, only: Any
) -> tuple[RowFilter | None, RowFilter | None, OwnFilter | None]:
    """Return `exclude` and `only` where all queries share them, and then the others, checked, if there are any."""
    own: list[Labels | RowLists | None] = [None, None]
    for at, (name, value) in enumerate((("exclude", exclude), ("only", only))):
        if isinstance(value, SameLabel):
            own[at] = check_same_label(backend, value, row_count, queries)
        elif is_for_each_query(value):
            own[at] = _row_lists(backend, value, name, row_count, queries)
    return None if own[0] else exclude, None if own[1] else only, OwnFilter(*own) if any(own) else None


def check_same_label(backend: ArrayBackend, given: SameLabel, row_count: int, queries: int) -> Labels:
    """Check a `SameLabel` for so many queries."""
    if given.label_of_query is None:
        raise InputError("a search needs the label of each query too: SameLabel(label_of_row, label_of_query)")
    of_rows = backend.put(check_labels(given.label_of_row, "label_of_row", row_count, "rows"))
    of_queries = to_numpy(check_labels(given.label_of_query, "label_of_query", queries, "queries"))
    return Labels(
        of_rows.contiguous() if is_tensor(of_rows) else np.require(of_rows, None, ["C", "A", "W"]), of_queries
    )


def check_labels(value: Any, name: str, count: int, things: str) -> Array:
    """Check an argument that has an integer for each of so many things, and return it as int64."""
    labels = checks.selection(value, name)
    if len(labels) != count:
        raise InputError(f"{name} needs one entry for each of {count} {things}, not {len(labels)}")
    if len(labels) and not dtype_name(labels.dtype).startswith(("int", "uint", "bool")):
        raise InputTypeError(f"{name} must hold integers, not {dtype_name(labels.dtype)}")
    return labels.long() if is_tensor(labels) else labels.astype(np.int64, copy=False)


def _row_lists(backend: ArrayBackend, value: Any, name: str, row_count: int, queries: int) -> RowLists:
    """Check a matrix of row numbers, which is sorted on the device, or ragged lists, which are sorted on the host."""
    xp, value = backend.xp, sequences.to_native(value)
    ragged = isinstance(value, list | tuple) or sequences.is_arrow(value) or getattr(value, "dtype", None) == "O"
    lists = value if ragged else checks.listing(value, name)
    if len(lists) != queries:
        raise InputError(
            f"{name} must be one-dimensional, or have a list of rows for each of {queries} queries, not {len(lists)}"
        )

    def checked(q: int) -> Array:
        return checks.row_numbers(
            checks.selection(lists[q], f"{name}[{q}]", row_count), row_count, f"{name}[{q}]", True
        )

    if ragged or lists.ndim != 2:
        parts = [np.sort(to_numpy(checked(q))) for q in range(queries)]
        rows = backend.put(np.concatenate([np.empty(0, np.int64), *parts]))
        lengths = np.array([len(part) for part in parts], np.int64)
    else:
        try:
            rows = checks.row_numbers(lists.reshape(-1), row_count, name, padded=True)
        except RowIndexError:
            for q in range(queries):  # which raises again, naming the query
                checked(q)
            raise
        rows, lengths = backend.put(rows).reshape(lists.shape), np.full(queries, lists.shape[1])
        rows = rows.sort(1).values if is_tensor(rows) else np.sort(rows, 1)
    stops = lengths.cumsum()
    return RowLists(xp.asarray(rows.reshape(-1), dtype=xp.int32), stops - lengths, stops)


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
