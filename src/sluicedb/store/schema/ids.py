"""Ids as Arrow arrays, and the 64-bit keys by which segments look them up."""

import itertools
import os
from collections.abc import Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema import kinds
from sluicedb.store.schema.kinds import KINDS, TYPES, Column

Positions = NDArray[np.int64]  # indexes into a collection's rows, a part's rows or a batch

HASHED_AT_ONCE = 2**16


def is_single(ids: Any) -> bool:
    """Whether the caller gave one id, and not a sequence of them."""
    if isinstance(ids, str | int | list):  # the usual forms, which are quick to tell
        return not isinstance(ids, list)
    return not (sequences.is_sequence(ids) or sequences.is_table(ids) or isinstance(ids, dict))


def parse(ids: Any, id_kind: str | None, name: str = "ids", ordered: bool = True) -> Column:
    """Convert one id or many to an Arrow array. They must be of `id_kind`, unless that is None.

    `ordered` refuses a set, for calls in which each id must line up with a vector or a value.
    """
    if is_single(ids):
        ids = [ids]
    elif isinstance(ids, Set) and not ordered:
        ids = list(ids)
    if isinstance(ids, list | tuple) and ids and isinstance(ids[0], os.PathLike):
        raise InputTypeError(f"{name} must be integers or text, not paths; pass str(path)")
    array = kinds.column(ids, name)
    if not len(array):
        return pa.array([], TYPES[id_kind or "integer"])
    if array.null_count:
        raise InputError(f"{name}[{pc.index(array.is_null(), True).as_py()}] is missing")
    kind = KINDS[array.type]
    if kind not in ("integer", "text"):
        raise InputTypeError(f"{name} must be integers or text, not {kind} ({array[0].as_py()!r:.60})")
    if id_kind not in (None, kind):
        raise InputTypeError(f"this collection's ids are {id_kind}, but {name} has {kind} ({array[0].as_py()!r:.60})")
    return array


def keys(ids: Column) -> Positions:
    """Return each id's key. An integer is its own key. Text is hashed, so two ids may share a key."""
    if ids.type == pa.int64():
        return np.asarray(ids.to_numpy())
    chunks = (ids.slice(start, HASHED_AT_ONCE).to_numpy(False) for start in range(0, len(ids), HASHED_AT_ONCE))
    encoded = map(str.encode, itertools.chain.from_iterable(chunks))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(ids)).view(np.int64)


def earlier_repeats(ids: Column) -> Positions:
    """Return the index of each id that occurs again later in the array."""
    if len(ids) < 2 or (ids.type == pa.int64() and _are_distinct(keys(ids))):  # quicker than hashing
        return np.empty(0, np.int64)
    encoded = kinds.single_array(ids).dictionary_encode()
    if len(encoded.dictionary) == len(ids):
        return np.empty(0, np.int64)
    codes, places = encoded.indices.to_numpy(), np.arange(len(ids))
    last = np.zeros(len(encoded.dictionary), np.int64)
    np.maximum.at(last, codes, places)
    return np.flatnonzero(last[codes] != places)


def _are_distinct(numbers: Positions) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all() or np.diff(np.sort(numbers)).all())
