"""Check `exclude` and `only` once, on the client, and give each shard its own part."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.rowset import RowSet


@dataclass(frozen=True)
class Part:
    """The rows of one shard that a filter names, as row numbers within the shard or as a bit for each row."""

    packed: NDArray[Any]

    def unpacked(self, count: int) -> NDArray[Any]:
        return np.unpackbits(self.packed, count=count).view(bool) if self.packed.dtype == np.uint8 else self.packed

    def names(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        if self.packed.dtype == np.uint8:
            return np.asarray(self.packed[rows >> 3] << (rows & 7) & 128, bool)
        narrow = rows.astype(np.int32)
        return np.asarray(self.packed.searchsorted(narrow, "right") > self.packed.searchsorted(narrow))


Filter = dict[str, Part]  # by the name of the argument


def split(shards: list[range], **given: Any) -> list[Filter]:
    named = {name: _checked(value, name, shards[-1].stop) for name, value in given.items() if value is not None}
    return [{name: _part(array, rows) for name, array in named.items()} for rows in shards]


def eligible_rows(filter: Filter, shard: range, part: slice) -> NDArray[np.int64]:
    """Those in one part of a shard that pass its filter, as row numbers of the whole index."""
    rows = np.arange(part.start, min(part.stop, len(shard)))
    for name, named in filter.items():
        rows = rows[named.names(rows) == (name == "only")]
    return rows + shard.start


def _checked(value: Any, name: str, count: int) -> NDArray[Any]:
    """A mask, or rising row numbers."""
    array = to_numpy(value.mask(count) if isinstance(value, RowSet) else checks.selection(value, name, count))
    if array.dtype == bool:
        if len(array) != count:
            raise InputError(f"a mask for {name} needs one entry for each of {count} rows, not {len(array)}")
        return array
    rows = checks.row_numbers(array, count, name)
    checks.refuse_numeric_mask(rows, count, name)
    return np.unique(rows)


def _part(array: NDArray[Any], rows: range) -> Part:
    if array.dtype == bool:
        return Part(np.packbits(array[rows.start : rows.stop]))
    start, stop = array.searchsorted([rows.start, rows.stop])
    return Part((array[start:stop] - rows.start).astype(np.int32))
