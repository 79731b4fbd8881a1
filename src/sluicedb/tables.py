"""What every result that can be a table has."""

import html
from collections.abc import Iterable
from importlib import import_module
from typing import Any

SHOWN_ROWS, SHOWN_COLUMNS, SHOWN_CHARACTERS = 20, 20, 200


class Tabular:
    """Whatever takes an Arrow stream takes one of these, and a notebook shows it as a table."""

    __slots__ = ()

    def to_arrow(self) -> Any:
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """`to_arrow` as a pandas DataFrame. Integers with gaps stay integers, which floats could round."""
        table = self.to_arrow()
        frame = table.to_pandas(integer_object_nulls=True)
        for field in table.schema:
            if getattr(getattr(field.type, "value_type", None), "tz", None):  # Arrow drops the zone inside a list
                frame[field.name] = import_module("pandas").Series(table[field.name].to_pylist(), dtype=object)
        return frame

    def to_polars(self) -> Any:
        """`to_arrow` as a Polars DataFrame."""
        return import_module("polars").from_arrow(self.to_arrow())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _repr_html_(self) -> str:
        table = self.to_arrow()
        names = table.column_names[:SHOWN_COLUMNS]
        rows = [row.values() for row in table.select(names).slice(0, SHOWN_ROWS).to_pylist()]
        return html_table(names, rows, f"{table.num_rows:,} rows, {table.num_columns:,} columns")


def html_table(names: Iterable[object], rows: Iterable[Iterable[object]], note: str) -> str:
    lines = "".join([_html_row("th", names), *(_html_row("td", row) for row in rows)])
    # The classes keep MathJax from reading dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{lines}</table><small>{html.escape(note)}</small>'


def _html_row(tag: str, values: Iterable[Any]) -> str:
    texts = ("" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value) for value in values)
    cut = (text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..." for text in texts)
    return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in cut)}</tr>"
