"""Convert stored columns to the Arrow types and pandas columns that results hand out."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import pyarrow as pa

from sluicedb.core import memory
from sluicedb.core.tables import Tabular, to_frame, to_list
from sluicedb.store.schema import json_text, nested, runs
from sluicedb.store.schema.kinds import Column

if TYPE_CHECKING:
    import pandas as pd

JSON_TEXT = pa.json_(pa.large_string())


def public_column(values: Column) -> Column:
    """Give a stored column a type that other libraries know.

    The kind "json" becomes Arrow's JSON text, as `json_text` writes it. Decimals become Arrow's, with one scale for the
    column, or JSON text if none of Arrow's holds them all.
    """
    if runs.is_encoded(values):
        memory.require(16 * len(values), "a column of the table", memory.FEWER_ROWS)
        values = runs.plain(values)
    if values.type not in (nested.JSON, nested.DECIMAL):
        return values
    found = to_list(values)
    if values.type == nested.DECIMAL:
        with suppress(ValueError, TypeError, OverflowError):
            return pa.array(found, pa.decimal128(1) if values.null_count == len(values) else None)
    texts = [None if value is None else json_text.dumps(value) for value in found]
    return JSON_TEXT.wrap_array(pa.array(texts, pa.large_string()))


class StoredTabular(Tabular):
    """The base of results that hold a collection's rows."""

    __slots__ = ()

    def to_pandas(self) -> "pd.DataFrame":
        """Convert `to_arrow()` for pandas. Integers with gaps stay integers, and JSON text becomes Python's values.

        Returns
        -------
        pandas.DataFrame
        """
        frame = to_frame(table := self.to_arrow())
        for field in table.schema:
            if field.type in (JSON_TEXT, pa.uuid()):  # older releases of pyarrow give a UUID's bytes
                values = to_list(table[field.name])
                if field.type == JSON_TEXT:
                    values = [text and json_text.loads(text) for text in values]
                frame[field.name] = import_module("pandas").Series(values, dtype=object)
        return frame
