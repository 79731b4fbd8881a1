"""Columns of dense and sparse vectors, with errors that say where in the file."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.formats.json_text import parse_json
from sluicedb.formats.text_cells import SHAPES, first_failure, matches
from sluicedb.store.schema import text_sparse
from sluicedb.store.schema.kinds import Column
from sluicedb.store.schema.times import RowNamer

DECIMAL_COMMAS = r"[^.]*(\d,\d[^.]* | [^.]*\d,\d)[^.]*"


def lists(cells: Column, place: RowNamer) -> Column:
    """Lists of numbers from text such as "[1, 2]", "1,2" or "[1 2]"."""
    bare = pc.utf8_trim(cells.fill_null(""), "[](){} \t\r\n")
    if (row := pc.index(bare, "").as_py()) >= 0:
        raise InputError(f"{place(row)} has no vector")
    commas = pc.any(pc.match_substring(bare, ",")).as_py()
    if (row := pc.index(matches(bare, DECIMAL_COMMAS), True).as_py()) >= 0:
        raise InputError(f"the vector at {place(row)} may have decimal commas; write numbers as 0.25")
    pieces = pc.split_pattern(bare, ",") if commas else pc.ascii_split_whitespace(bare)
    texts = pc.ascii_trim_whitespace(pieces.flatten())
    try:
        return pa.ListArray.from_arrays(pieces.offsets, texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        at = first_failure(texts, lambda part: part.cast(pa.float64())) or 0
        row = pc.list_parent_indices(pieces)[at].as_py()
        raise InputError(f"the vector at {place(row)} has {texts[at].as_py()!r:.40}, which is not a number") from None


def matrix(lists: Column, place: RowNamer) -> NDArray[Any]:
    """Lists of numbers as an array."""
    widths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if not widths.all():
        raise InputError(f"{place(int(widths.argmin()))} has no vector")
    if len(odd := np.flatnonzero(widths != widths[0])):
        raise InputError(f"{place(int(odd[0]))} has {widths[odd[0]]} components, but {place(0)} has {widths[0]}")
    values = lists.flatten()
    if values.null_count:
        raise InputError(
            f"the vector at {place(pc.index(values.is_null(), True).as_py() // widths[0])} has a null or NaN"
        )
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(len(lists), -1)


def sparse(values: Any, name: str, place: RowNamer | None) -> Column:
    """From JSON text, parsed JSON or Arrow. JSON can only write the indices of {"7": 0.5} as text."""
    if sequences.is_arrow(values := sequences.to_native(values)) and values.type == pa.large_string():
        values = values.to_pylist()
    try:
        if isinstance(values, list):
            values = [_sparse_vector(value, row) for row, value in enumerate(values)]
        return text_sparse.sparse_column(values)
    except (TypeError, ValueError) as error:
        problem = re.sub(
            r"^sparse(\[(\d+)\])?", lambda at: f" at {place(int(at[2]))}" if place and at[2] else "", str(error)
        )
        raise InputError(f"the sparse vector in {name!r}{problem}") from None


def _sparse_vector(value: Any, row: int) -> Any:
    try:
        value = parse_json(value or "null") if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"sparse[{row}] is not valid JSON ({error})") from None
    if not isinstance(value, dict | None):
        raise InputTypeError(f'sparse[{row}] must be an object, such as {{"7": 0.5}}, not {value!r:.40}')
    return value and {int(key) if re.fullmatch(SHAPES["integer"], key) else key: each for key, each in value.items()}
