"""Cut a write that is large, or comes as a table, into batches that each fit in a request.

The client does what a collection does first: it checks the rows against the schema, and converts them chunk by chunk.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any
from uuid import UUID

import numpy as np

from sluicedb.core import sequences
from sluicedb.core.errors import RequestError
from sluicedb.remote import arguments
from sluicedb.remote.methods import METHODS
from sluicedb.store.query.info import Info
from sluicedb.store.schema import runs
from sluicedb.store.schema.columns import id_column, metadata_columns, normalise_metadata
from sluicedb.store.schema.fields import ID, SPARSE, TEXT, Schema
from sluicedb.store.schema.rows import RowChunk, WriteBatch
from sluicedb.store.schema.vectors import VectorRows, settings_in

FEW_ROWS = 1024
FEW_BYTES = 2**20  # so few that they cannot hold more values than a server takes
MAX_CELLS = 2**19  # a chunk is sized by its bytes, in which booleans and missing values count for next to nothing


def small_body(given: tuple[Any, ...]) -> bytes | None:
    """The body of a request with the arguments of `add` as they are, unless they are many or need the schema."""
    ids, _, metadata, text, _ = (*given, None, None, None)[:5]
    if any(isinstance(each, Iterator) for each in (*given, *_members(given[1]), *_members(metadata))):
        return None  # it can be read only once
    if isinstance(ids, list | range) or (isinstance(ids, np.ndarray) and ids.ndim == 1):
        if len(ids) > FEW_ROWS or (len(ids) and isinstance(ids[0], Mapping)):
            return None
    elif not isinstance(ids, int | str | UUID):
        return None
    columns = [text, *_members(metadata)]
    if is_table(metadata) or any(sequences.is_arrow(sequences.to_native(column)) for column in columns):
        return None
    try:
        body = arguments.encode(dict(zip(METHODS["add"].parameters, given, strict=False)))
    except RequestError:  # `pieces` raises it again, with the row
        return None
    return body if len(body) <= FEW_BYTES else None


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else ()


def is_table(metadata: Any) -> bool:
    """Whether metadata comes in some form other than Python's lists and dicts."""
    return not isinstance(metadata, list | tuple | Mapping | None)


def as_dicts(ids: Any, metadata: Any, held: Mapping[str, str]) -> list[dict[str, Any]]:
    """Turn a table of metadata into a dict for each row. `held` has the kinds of the collection's fields."""
    names = id_column(ids, None)
    columns = metadata_columns(normalise_metadata(ids, metadata), names, held)
    lists = {name: sequences.to_list(values) for name, values in columns.items()}
    return [{name: values[row] for name, values in lists.items()} for row in range(len(names))]


def pieces(info: Info, batches: Iterable[tuple[Any, ...]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the arguments of one `add` after another, each with its number of rows."""
    settings = {field.name: getattr(info, field.name) for field in fields(Schema)}
    settings["vectors"] = {name: settings_in(each) for name, each in info.vectors.items()}
    schema, first = Schema(**settings), 0
    for given in batches:
        batch = WriteBatch.parse(schema, *given)
        for chunk in batch.chunks(first):
            numbers = np.arange(chunk.columns.num_rows) // (MAX_CELLS // chunk.columns.num_columns)
            for number in range(numbers[-1] + 1):
                piece = chunk.filter(numbers == number) if numbers[-1] else chunk
                yield piece.columns.num_rows, _as_arguments(piece)
        schema, first = batch.schema, first + len(batch.ids)


def _as_arguments(chunk: RowChunk) -> dict[str, Any]:
    columns = {name: runs.plain(chunk.columns[name]) for name in chunk.columns.column_names}
    own = {"ids": columns.pop(ID), "text": columns.pop(TEXT, None), "sparse": columns.pop(SPARSE, None)}
    vectors = {name: _by_row(each, chunk.columns.num_rows) for name, each in chunk.vectors.items()}
    return own | {"vectors": vectors, "metadata": columns}


def _by_row(vectors: VectorRows, count: int) -> Any:
    if len(vectors.rows) == count:
        return vectors.values
    present = dict(zip(vectors.rows.tolist(), vectors.values, strict=True))
    return [present.get(row) for row in range(count)]
