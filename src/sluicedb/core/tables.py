"""Turn results into Arrow, pandas, Polars and HTML tables, within free memory."""

import html
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sluicedb.core import memory

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

SHOWN_ROWS, SHOWN_COLUMNS, SHOWN_CHARACTERS = 20, 20, 200
AS_ARROW = f"use to_arrow(), or {memory.FEWER_ROWS}"


class Tabular:
    """The base of results that convert to tables. They also work as Arrow streams, and show as tables in a notebook."""

    __slots__ = ()

    def to_arrow(self) -> "pa.Table":
        """Make an Arrow table of the result.

        Returns
        -------
        pyarrow.Table
        """
        raise NotImplementedError

    def to_pandas(self) -> "pd.DataFrame":
        """Convert `to_arrow()` for pandas. Integers with gaps stay integers, which floats could round.

        Returns
        -------
        pandas.DataFrame
        """
        return to_frame(self.to_arrow())

    def to_polars(self) -> "pl.DataFrame":
        """Convert `to_arrow()` for Polars.

        Returns
        -------
        polars.DataFrame
        """
        table = self.to_arrow()
        memory.require(2 * table.nbytes, "a DataFrame", AS_ARROW)
        return import_module("polars").from_arrow(table)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _repr_html_(self) -> str:
        table = self.to_arrow()
        names = table.column_names[:SHOWN_COLUMNS]
        rows = [row.values() for row in table.select(names).slice(0, SHOWN_ROWS).to_pylist()]
        return html_table(names, rows, f"{table.num_rows:,} rows, {table.num_columns:,} columns")


def to_frame(table: "pa.Table") -> "pd.DataFrame":
    """Convert an Arrow table for pandas, if it fits in memory."""
    memory.require(sum(map(_pandas_bytes, table.columns)), "a DataFrame", AS_ARROW)
    frame = table.to_pandas(integer_object_nulls=True)
    for field in table.schema:
        if getattr(getattr(field.type, "value_type", None), "tz", None):  # Arrow drops the zone inside a list
            frame[field.name] = import_module("pandas").Series(table[field.name].to_pylist(), dtype=object)
    return frame


def to_list(values: Any) -> list[Any]:
    """Convert an Arrow column to Python objects, if they fit in memory."""
    memory.require(python_bytes(values), "Python's lists of the values", AS_ARROW)
    listed: list[Any] = values.to_pylist()
    return listed


def python_bytes(values: Any) -> int:
    """The most that an Arrow column takes as Python's objects, with the lists that point to them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    size, present = 24 * len(values), len(values) - int(values.null_count)
    if isinstance(values.type, pa.BaseExtensionType):  # its storage is converted, and then makes other objects
        chunks = getattr(values, "chunks", [values])
        return 128 * present + sum(python_bytes(chunk.storage) for chunk in chunks)
    if pa.types.is_large_binary(values.type):
        return int(size + 48 * present + values.nbytes)
    if pa.types.is_struct(values.type):  # a sparse vector, which is made as lists and then as a dict
        return size + 448 * present + 2 * sum(map(python_bytes, values.flatten()))
    if hasattr(values.type, "value_type"):
        return size + 96 * present + python_bytes(pc.list_flatten(values))
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        ascii_only = pc.all(pc.string_is_ascii(values)).as_py()  # one wide character widens all of a str
        return int(size + (64 * present + values.nbytes if ascii_only else 96 * present + 4 * values.nbytes))
    return size + (48 if pa.types.is_temporal(values.type) else 32) * present


def _pandas_bytes(values: Any) -> int:
    """The most that a column takes in pandas: numbers are copied, vectors become arrays, and the rest objects."""
    import pyarrow as pa

    if pa.types.is_large_string(values.type) and import_module("pandas").Series([""]).dtype != object:
        return 0  # pandas 3 keeps text in Arrow's buffers
    if pa.types.is_fixed_size_list(values.type):
        return int(128 * len(values) + values.nbytes)
    return int(values.nbytes) if pa.types.is_primitive(values.type) and not values.null_count else python_bytes(values)


def html_table(names: Iterable[object], rows: Iterable[Iterable[object]], note: str) -> str:
    """An HTML table with a note beneath it. Every value is escaped."""
    lines = "".join([_html_row("th", names), *(_html_row("td", row) for row in rows)])
    # The classes keep MathJax from reading dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{lines}</table><small>{html.escape(note)}</small>'


def _html_row(tag: str, values: Iterable[Any]) -> str:
    texts = ("" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value) for value in values)
    cut = (text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..." for text in texts)
    return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in cut)}</tr>"
