"""Convert a caller's ids, metadata, text and sparse vectors to the Arrow columns in which they are stored."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.sparse.vectors import MAX_TERM, SparseRows, read_vectors
from sluicedb.store.schema import kinds, runs
from sluicedb.store.schema.fields import SPARSE_TYPE, check_field_names
from sluicedb.store.schema.kinds import JSON, KINDS, TYPES, Column, Positions, list_lengths

ID_KINDS = ("integer", "text", "uuid")
HASHED_AT_ONCE = 2**16
SPARSE_MEMBERS = ["indices", "values"]


def is_single(ids: Any) -> bool:
    """Whether the caller gave one id, and not a sequence of them."""
    if isinstance(ids, str | int | list):  # the usual forms, which are quick to tell
        return not isinstance(ids, list)
    return not (sequences.is_sequence(ids) or sequences.is_table(ids) or isinstance(ids, dict))


def id_column(ids: Any, id_kind: str | None, name: str = "ids", ordered: bool = True) -> Column:
    """Convert one id or many to an Arrow array. They must be of `id_kind`, unless that is None.

    `ordered` refuses a set, for calls in which each id must line up with a vector or a value.
    """
    if is_single(ids):
        ids = [ids]
    elif isinstance(ids, Set) and not ordered:
        ids = list(ids)
    if isinstance(ids, list | tuple) and ids and isinstance(ids[0], os.PathLike):
        raise InputTypeError(f"{name} must be integers, text or UUIDs, not paths; pass str(path)")
    array = kinds.column(ids, name)
    if not len(array):
        return pa.array([], TYPES[id_kind or "integer"])
    if array.null_count:
        raise InputError(f"{name}[{pc.index(array.is_null(), True).as_py()}] is missing")
    kind = KINDS[array.type]
    if kind == JSON:
        _raise_for_odd_id(array.to_pylist(), name)
    if kind not in ID_KINDS:
        raise InputTypeError(f"{name} must be integers, text or UUIDs, not {kind} ({array[0].as_py()!r:.60})")
    if id_kind not in (None, kind):
        raise InputTypeError(f"this collection's ids are {id_kind}, but {name} has {kind} ({array[0].as_py()!r:.60})")
    return array


def _raise_for_odd_id(ids: list[Any], name: str) -> None:
    """Raise for the first id that is too large an integer, or is not of the first one's kind."""
    first = kinds.kind_of(ids[0], name)
    for row, value in enumerate(ids):
        if (kind := kinds.kind_of(value, name)) != first:
            raise InputTypeError(f"{name}[{row}] is {kind} ({value!r:.60}), but earlier values are {first}")
        if kind == "integer" and not -(2**63) <= value < 2**63:
            raise InputError(f"{name}[{row}] is {value!a:.60}, which cannot be stored exactly in 64 bits; use text")


def id_keys(ids: Column) -> Positions:
    """The 64-bit keys by which segments look ids up. An integer is its own key. Others are hashed, and may collide."""
    if ids.type == pa.int64():
        return np.asarray(ids.to_numpy())
    chunks = (ids.slice(start, HASHED_AT_ONCE).to_numpy(False) for start in range(0, len(ids), HASHED_AT_ONCE))
    every = itertools.chain.from_iterable(chunks)
    encoded = map(str.encode, every) if ids.type == TYPES["text"] else every
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(ids)).view(np.int64)


def earlier_repeats(ids: Column) -> Positions:
    """Return the index of each id that occurs again later in the array."""
    if len(ids) < 2 or (ids.type == pa.int64() and _are_distinct(id_keys(ids))):  # quicker than hashing
        return np.empty(0, np.int64)
    encoded = kinds.storage(ids).dictionary_encode()
    if len(encoded.dictionary) == len(ids):
        return np.empty(0, np.int64)
    codes, places = encoded.indices.to_numpy(), np.arange(len(ids))
    last = np.zeros(len(encoded.dictionary), np.int64)
    np.maximum.at(last, codes, places)
    return np.flatnonzero(last[codes] != places)


def _are_distinct(numbers: Positions) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all() or np.diff(np.sort(numbers)).all())


def normalise_metadata(ids: Any, metadata: Any) -> Any:
    """Turn metadata that is given by row into a list of dicts, and leave metadata that is given by column as it is.

    Beside a single id, a dict is that row's metadata and not a dict of columns.
    """
    if metadata is None or isinstance(metadata, list | dict):
        return [metadata] if isinstance(metadata, dict) and is_single(ids) else metadata
    metadata = sequences.to_native(metadata)
    by_column = sequences.is_arrow(metadata) or (isinstance(metadata, np.ndarray) and metadata.dtype.names)
    return list(metadata) if sequences.is_ordered(metadata) and not by_column else metadata


def metadata_columns(metadata: Any, ids: Column, held: Mapping[str, str] | None = None) -> dict[str, Column]:
    """As `compact_columns`, but every column is plain."""
    return {name: runs.plain(values) for name, values in compact_columns(metadata, ids, held or {}).items()}


def compact_columns(metadata: Any, ids: Column, held: Mapping[str, str]) -> dict[str, Column]:
    """Convert what `normalise_metadata` returned to columns that have a row for each id, encoded as in `runs`.

    `held` has the kinds of the collection's fields. A pandas index that has a name is a column too, unless it holds the
    ids.
    """
    if metadata is None:
        return {}
    if isinstance(metadata, list):
        return _columns_of_dicts(metadata, len(ids), held)
    if isinstance(metadata, Mapping):
        named = list(metadata.items())
    elif sequences.is_table(metadata):
        named = sequences.named_columns(metadata) + index_columns(metadata, ids)
    elif sequences.is_arrow(metadata) and pa.types.is_struct(metadata.type):
        named = list(zip([member.name for member in metadata.type], metadata.flatten(), strict=True))
    elif isinstance(metadata, np.ndarray) and metadata.dtype.names:
        named = [(name, metadata[name]) for name in metadata.dtype.names]
    else:
        got = type(metadata).__name__
        raise InputTypeError(f"metadata must be a list of dicts, a dict of columns or an Arrow table, not {got}")
    check_field_names([name for name, _ in named])
    columns = {}
    for name, given in named:
        if len(values := kinds.column(given, f"metadata[{name!r}]", held.get(name))) != len(ids):
            raise InputError(f"got {len(ids)} ids but {len(values)} values for the field {name!r}")
        columns[name] = runs.compact(values)
    return columns


def index_columns(table: Any, ids: Column) -> list[tuple[Any, Column]]:
    """The named levels of a pandas DataFrame's index, except any that repeats a column's name or holds the ids."""
    if not sequences.is_instance(table, "pandas", "DataFrame"):
        return []
    levels = [
        (name, kinds.column(table.index.get_level_values(at), f"metadata's index {name!r}"))
        for at, name in enumerate(table.index.names)
        if name is not None and name not in table.columns
    ]
    return [(name, values) for name, values in levels if not values.equals(ids)]


def _columns_of_dicts(rows: list[Any], count: int, held: Mapping[str, str]) -> dict[str, Column]:
    """Turn a dict or None for each row into a column for each field."""
    if len(rows) != count:
        raise InputError(f"got {count} ids but metadata for {len(rows)} rows")
    dicts: list[Any] = [{} if row is None else row for row in rows]
    for at, row in enumerate(dicts):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise InputTypeError(f"metadata[{at}] must be a dict or None, not {type(row).__name__}")
    counts = Counter(itertools.chain.from_iterable(dicts))
    check_field_names(list(counts))  # before a list is made for each, since there may be too many
    rare: dict[str, list[int]] = {name: [] for name, present in counts.items() if runs.is_rare(present, count)}
    for at, row in enumerate(dicts if rare else ()):
        for name in row:
            if name in rare:
                rare[name].append(at)

    def column(name: str) -> Column:
        label, kind = f"metadata[{name!r}]", held.get(name)
        if name in rare:
            with suppress(TypeError, ValueError):  # the whole column raises it again, with the right row
                found, values = runs.present(kinds.column([dicts[at][name] for at in rare[name]], label, kind))
                return runs.from_present(np.array(rare[name])[found], values, count)
        return runs.compact(kinds.column([row.get(name) for row in dicts], label, kind))

    return {name: column(name) for name in counts}


def text_column(text: Any) -> Column:
    """Convert one text, or a text or None for each row."""
    single = isinstance(text, str | pa.Scalar) and not sequences.is_sequence(text)
    column = kinds.column([text] if single else text, "text", held="text")
    if column.null_count == len(column):
        return pa.nulls(len(column), TYPES["text"])
    if column.type == TYPES[JSON]:
        for row, value in enumerate(column.to_pylist()):
            if not isinstance(value, str | None):
                raise InputTypeError(f"text must be a str or None for each row, but text[{row}] is {value!r:.60}")
    if column.type != TYPES["text"]:
        raise InputTypeError(f"text must be a str or None for each row, not {KINDS[column.type]}")
    return column


def sparse_column(sparse: Any) -> Column:
    """Convert whatever a `SparseIndex` takes, or an Arrow column of structs of indices and values."""
    if sequences.is_arrow(sparse := sequences.to_native(sparse)) and _is_well_formed(sparse):
        import scipy.sparse

        pointers, indices, values, _ = as_sparse_rows(sparse)
        sparse = scipy.sparse.csr_array((values, indices, pointers), shape=(len(sparse), MAX_TERM))
    bags = read_vectors(sparse, "sparse", optional=True)
    lists = [pa.LargeListArray.from_arrays(bags.pointers, values) for values in (bags.terms, bags.weights)]
    return pa.StructArray.from_arrays(lists, SPARSE_MEMBERS).cast(SPARSE_TYPE)


def as_sparse_rows(column: Column) -> SparseRows:
    """Convert a stored column of sparse vectors to compressed sparse rows."""
    indices, values = (pc.struct_field(column, name) for name in SPARSE_MEMBERS)
    pointers = np.concatenate([[0], np.cumsum(list_lengths(indices))])
    return SparseRows(pointers, pc.list_flatten(indices).to_numpy(), pc.list_flatten(values).to_numpy())


def _is_well_formed(column: Column) -> bool:
    """Whether an Arrow column can be converted as arrays. Any other is read entry by entry, which names its fault."""
    if not pa.types.is_struct(column.type) or sorted(field.name for field in column.type) != SPARSE_MEMBERS:
        return False
    indices, values = (pc.struct_field(column, name) for name in SPARSE_MEMBERS)
    if not all(pa.types.is_list(each.type) or pa.types.is_large_list(each.type) for each in (indices, values)):
        return False
    terms, weights = pc.list_flatten(indices), pc.list_flatten(values)
    if not pa.types.is_integer(terms.type) or weights.type not in (pa.float32(), pa.float64()):
        return False
    if not len(terms) or terms.null_count or weights.null_count:
        return False
    lowest, highest = pc.min_max(terms).as_py().values()
    return bool(lowest >= 0 and highest < MAX_TERM) and np.array_equal(list_lengths(indices), list_lengths(values))
