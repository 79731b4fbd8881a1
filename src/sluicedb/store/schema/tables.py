"""Join stored tables, which may differ in their columns and in how each is encoded, and measure their rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.store.schema import kinds, runs
from sluicedb.store.schema.kinds import KINDS, ArrowTable, ArrowType, Column, Positions


def as_type(values: Column, arrow: ArrowType) -> Column:
    """Widen a stored column, plain or encoded, to the Arrow type of a kind that holds its own."""
    if not runs.is_encoded(values):
        return values if values.type == arrow else kinds.widen(runs.single_array(values), KINDS[arrow])
    if values.type.value_type == arrow:
        return values
    rows, found = runs.present(values)
    return runs.from_present(rows, kinds.widen(found, KINDS[arrow]), len(values))


def concatenate(tables: Sequence[ArrowTable], wanted: pa.Schema) -> ArrowTable:
    """Join tables into one that has the wanted columns. Those of fields that few rows have are encoded."""
    if all(table.schema == wanted for table in tables):
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables) if tables else wanted.empty_table()
    pieces: dict[str, list[tuple[int, Column]]] = defaultdict(list)
    count = 0
    for table in tables:
        for name, values in zip(table.column_names, table.columns, strict=True):
            pieces[name].append((count, values))
        count += table.num_rows
    empty: dict[ArrowType, Column] = {}  # columns without values share their memory
    columns = {}
    for name, arrow in zip(wanted.names, wanted.types, strict=True):
        if name in pieces:
            columns[name] = runs.join([(start, as_type(values, arrow)) for start, values in pieces[name]], count)
        else:
            columns[name] = empty[arrow] if arrow in empty else empty.setdefault(arrow, runs.nulls(count, arrow))
        if name.startswith("$"):  # the text and the sparse vectors, which postings are built from
            columns[name] = runs.plain(columns[name])
    return pa.table(columns)


def row_bytes(table: ArrowTable, rows: Positions | None = None) -> NDArray[np.int64]:
    """Estimate the bytes of these rows, or of all: 8 for each value and each list element, plus those of any text."""
    sizes, rare = np.zeros(table.num_rows if rows is None else len(rows), np.int64), []
    starts, stops = (slice(len(sizes)), slice(1, len(sizes) + 1)) if rows is None else (rows, rows + 1)
    for values in table.columns:
        if runs.is_encoded(values):
            rare.append(runs.present(values))
        else:
            sizes += 8 + variable_bytes(runs.single_array(values), starts, stops)
    if rare:
        every = np.zeros(table.num_rows, np.int64)
        for owners, found in rare:
            every[owners] += 24 + variable_bytes(found, slice(len(found)), slice(1, len(found) + 1))
        sizes += every[starts]
    return sizes


def variable_bytes(values: Column, starts: NDArray[Any] | slice, stops: NDArray[Any] | slice) -> Any:
    """The bytes of the text and list elements in each range of values. For a fixed-width type this is a plain 0."""
    values = kinds.storage(values)
    if pa.types.is_struct(values.type):
        return sum(variable_bytes(member, starts, stops) for member in values.flatten())
    if values.type in (pa.large_string(), pa.large_binary()) and len(values):
        offsets = np.frombuffer(values.buffers()[1], np.int64)[values.offset :]
        return offsets[stops] - offsets[starts]
    if (pa.types.is_list(values.type) or pa.types.is_large_list(values.type)) and len(values):
        offsets = values.offsets.to_numpy()
        first, last = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
        element = 8 * max(1, values.type.value_type.num_fields)
        return element * (last - first) + variable_bytes(values.values, first, last)
    return 0
