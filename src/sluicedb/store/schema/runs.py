"""Keep a field that few rows have as a run-end encoded column, so that space and time follow its values.

Each value is a run of one row, and each gap between values is a run of null. Arrow cannot take rows from such a column,
and its `null_count` is always 0, so a stored table's fields are read through this module or `Schema.values`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.sizes import ranges
from sluicedb.core.versioned import lazy

Column = Any  # a pyarrow.Array or ChunkedArray
Positions = NDArray[np.int64]  # indexes into a collection's rows, a part's rows or a batch

ROWS_PER_VALUE, MIN_ROWS = 8, 256  # a column is encoded if it has the first for each value, and the second to spare
TAKE = pc.get_function("take")


def single_array(values: Column) -> Column:
    """Return a column as one array. Unlike `combine_chunks`, this does not copy a column of one chunk."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def is_encoded(values: Column) -> bool:
    return isinstance(values.type, pa.RunEndEncodedType)


def is_rare(present: int, count: int) -> bool:
    """Whether a column of `count` rows that has `present` values is encoded."""
    return count >= ROWS_PER_VALUE * present + MIN_ROWS


def present(values: Column) -> tuple[Positions, Column]:
    """The rows of any column that have a value, and those values."""
    values = single_array(values)
    if not is_encoded(values):
        if not values.null_count:
            return np.arange(len(values)), values
        rows = values.is_valid().to_numpy(zero_copy_only=False).nonzero()[0]
        return rows, take_rows(values, rows)
    first, length = values.find_physical_offset(), values.find_physical_length()
    runs, found = present(values.values.slice(first, length))
    return values.run_ends.to_numpy()[first + runs].astype(np.int64) - (1 + values.offset), found


def stored_values(values: Column) -> Column:
    """A plain column that has every value of this one, and perhaps nulls, but does not say in which rows."""
    return present(values)[1] if is_encoded(values) else values


def from_present(rows: Positions, values: Column, count: int) -> Column:
    """Make a column of `count` rows that has these values in these ascending rows, encoded if they are few."""
    if not is_rare(len(rows), count):
        return spread(rows, values, count)
    edges = np.empty(2 * len(rows) + 2, np.int32)  # of a gap and a value in turn, and then of the last gap
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, rows, rows + 1, count
    kept = (edges[1:] != edges[:-1]).nonzero()[0]
    runs = TAKE.call([values, pa.array(kept >> 1, mask=kept & 1 == 0)])
    return pa.RunEndEncodedArray.from_arrays(pa.array(edges[1:][kept]), runs)


def spread(rows: Positions, values: Column, count: int) -> Column:
    """Make a plain column of `count` rows that has these values in these ascending rows."""
    if len(rows) in (0, count):
        return values if len(rows) else pa.nulls(count, values.type)
    sources = np.full(count, -1)
    sources[rows] = np.arange(len(rows))
    return values.take(pa.array(sources, mask=sources < 0))


def plain(values: Column) -> Column:
    """Decode a column if it is encoded."""
    return spread(*present(values), len(values)) if is_encoded(values) else values


def compact(values: Column) -> Column:
    """Encode a plain column if few of its rows have a value."""
    count = len(values)
    return from_present(*present(values), count) if is_rare(count - values.null_count, count) else values


def copy(values: Column) -> Column:
    """Copy a slice of a column, so that it holds no other row's bytes."""
    if not is_encoded(values):
        return pa.concat_arrays(values.chunks)
    rows, found = present(values)
    return from_present(rows, pa.concat_arrays([found]), len(values))


def join(pieces: Sequence[tuple[int, Column]], count: int) -> Column:
    """Make a column of `count` rows from columns of one type of value, each with its first row. The rest is null."""
    if len(pieces) == 1 and len(pieces[0][1]) == count and is_encoded(pieces[0][1]):
        return pieces[0][1]
    if sum(len(values) for _, values in pieces) == count and not any(is_encoded(values) for _, values in pieces):
        chunks = [chunk for _, values in pieces for chunk in getattr(values, "chunks", [values])]
        return compact(pa.chunked_array(chunks, pieces[0][1].type))
    found = [(start, *present(values)) for start, values in pieces]
    rows = np.concatenate([start + rows for start, rows, _ in found])
    return from_present(rows, pa.concat_arrays([values for _, _, values in found]), count)


def take_rows(values: Any, rows: NDArray[np.integer]) -> Any:
    """Do `values.take(rows)` on a table or a plain column. For a few rows, that method spends half its time parsing."""
    if not isinstance(values, pa.Table) or not (table := TableRows(values)).encoded:
        return TAKE.call([values, pa.array(rows)])
    taken = table.take(rows.astype(np.int64, copy=False))
    columns = dict(zip(taken.column_names, taken.columns, strict=True))
    for name in table.encoded.keys() - columns.keys():
        columns[name] = nulls(len(rows), table.encoded[name].type.value_type)
    return pa.table({name: columns[name] for name in values.column_names})


def nulls(count: int, arrow: Any) -> Column:
    """A column that has no value."""
    return from_present(np.empty(0, np.int64), pa.nulls(0, arrow), count)


class TableRows:
    """Takes rows from a table, in time that follows the values of those rows. Keep one to take from a table often."""

    def __init__(self, table: Any) -> None:
        types = zip(table.column_names, table.schema.types, strict=True)
        self.encoded = {name: table[name] for name, arrow in types if isinstance(arrow, pa.RunEndEncodedType)}
        self.plain = table.select([n for n in table.column_names if n not in self.encoded]) if self.encoded else table

    @lazy
    def _cells(self) -> tuple[list[tuple[str, Column]], Positions, NDArray[np.int16], NDArray[np.int32]]:
        """The values of each encoded column. Then, for all of them in order of row: the row, column and index."""
        rows, values = zip(*map(present, self.encoded.values()), strict=True)
        counts = np.array(list(map(len, rows)))
        order = (every_row := np.concatenate(rows)).argsort(kind="stable")
        columns, indexes = np.arange(len(rows), dtype=np.int16).repeat(counts), ranges(0 * counts, counts)
        named = list(zip(self.encoded, values, strict=True))
        return named, every_row[order], columns[order], indexes[order].astype(np.int32)

    def take(self, rows: Positions) -> Any:
        """Copy these rows. An encoded column in which none of them has a value is left out."""
        taken = TAKE.call([self.plain, pa.array(rows)])
        if not self.encoded:
            return taken
        named, cell_rows, cell_columns, cell_indexes = self._cells
        firsts = cell_rows.searchsorted(rows)
        cells = ranges(firsts, counts := cell_rows.searchsorted(rows, "right") - firsts)
        new_rows, order = np.arange(len(rows)).repeat(counts), cell_columns[cells].argsort(kind="stable")
        numbers, starts = np.unique(cell_columns[cells[order]], return_index=True)
        columns = dict(zip(taken.column_names, taken.columns, strict=True))
        for number, chosen in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            name, values = named[number]
            columns[name] = from_present(new_rows[chosen], take_rows(values, cell_indexes[cells[chosen]]), len(rows))
        return pa.table(columns)
