"""Convert columns of dense and sparse vectors, with errors that name the place in the file."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.formats.json_text import parse_json
from sluicedb.formats.text_cells import PATTERNS, first_failure, matches
from sluicedb.store.schema.columns import sparse_column
from sluicedb.store.schema.kinds import Column
from sluicedb.store.schema.times import RowNamer

DECIMAL_COMMAS = r"[^.]*(\d,\d[^.]* | [^.]*\d,\d)[^.]*"


def parse_lists(cells: Column, name_row: RowNamer) -> Column:
    """Parse text such as "[1, 2]", "1,2" or "[1 2]" into lists of numbers."""
    bare = pc.utf8_trim(cells.fill_null(""), "[](){} \t\r\n")
    if (row := pc.index(bare, "").as_py()) >= 0:
        raise InputError(f"{name_row(row)} has no vector")
    commas = pc.any(pc.match_substring(bare, ",")).as_py()
    if (row := pc.index(matches(bare, DECIMAL_COMMAS), True).as_py()) >= 0:
        raise InputError(f"the vector at {name_row(row)} may have decimal commas; write numbers as 0.25")
    split = pc.split_pattern(bare, ",") if commas else pc.ascii_split_whitespace(bare)
    texts = pc.ascii_trim_whitespace(split.flatten())
    try:
        return pa.ListArray.from_arrays(split.offsets, texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        at = first_failure(texts, lambda part: part.cast(pa.float64()))
        row = pc.list_parent_indices(split)[at].as_py()
        raise InputError(
            f"the vector at {name_row(row)} has {texts[at].as_py()!r:.40}, which is not a number"
        ) from None


def to_matrix(lists: Column, name_row: RowNamer) -> NDArray[Any]:
    """Turn lists of numbers, which must be equally long and without nulls, into a [rows, dim] array."""
    widths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if not widths.all():
        raise InputError(f"{name_row(int(widths.argmin()))} has no vector")
    if len(odd := np.flatnonzero(widths != widths[0])):
        raise InputError(f"{name_row(int(odd[0]))} has {widths[odd[0]]} components, but {name_row(0)} has {widths[0]}")
    values = lists.flatten()
    if values.null_count:
        raise InputError(
            f"the vector at {name_row(pc.index(values.is_null(), True).as_py() // widths[0])} has a null or NaN"
        )
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(len(lists), -1)


def to_sparse(values: Any, name: str, name_row: RowNamer | None) -> Column:
    """Make a column of sparse vectors from JSON text, parsed JSON or Arrow."""
    if sequences.is_arrow(values := sequences.to_native(values)) and values.type == pa.large_string():
        values = values.to_pylist()
    try:
        if isinstance(values, list):
            values = [_sparse_vector(value, row) for row, value in enumerate(values)]
        return sparse_column(values)
    except (TypeError, ValueError) as error:
        problem = re.sub(
            r"^sparse(\[(\d+)\])?", lambda at: f" at {name_row(int(at[2]))}" if name_row and at[2] else "", str(error)
        )
        raise InputError(f"the sparse vector in {name!r}{problem}") from None


def _sparse_vector(value: Any, row: int) -> Any:
    """Parse one sparse vector. JSON can only write the indices of {"7": 0.5} as text, so they become integers."""
    try:
        value = parse_json(value or "null") if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"sparse[{row}] is not valid JSON ({error})") from None
    if not isinstance(value, dict | None):
        raise InputTypeError(f'sparse[{row}] must be an object, such as {{"7": 0.5}}, not {value!r:.40}')
    return value and {int(key) if re.fullmatch(PATTERNS["integer"], key) else key: each for key, each in value.items()}
