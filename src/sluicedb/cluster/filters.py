"""Check `exclude` and `only` once, on the client, and give each shard its own part of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import to_numpy
from sluicedb.core.filters import RowFilter, check_filter, distinct_rows


@dataclass(frozen=True)
class PackedRows:
    """The rows of one shard that a filter names, in the form that is sent to its worker."""

    packed: NDArray[Any]  # int32 row numbers within the shard, rising; or uint8 with a bit for each row

    def unpack(self, count: int) -> NDArray[Any]:
        """The row numbers, or a mask over the shard's `count` rows."""
        return np.unpackbits(self.packed, count=count).view(bool) if self.packed.dtype == np.uint8 else self.packed

    def contains(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each of `rows`, numbered within the shard, is named."""
        if self.packed.dtype == np.uint8:
            return np.asarray(self.packed[rows >> 3] << (rows & 7) & 128, bool)
        narrow = rows.astype(np.int32)
        return np.asarray(self.packed.searchsorted(narrow, "right") > self.packed.searchsorted(narrow))


ShardFilter = dict[str, PackedRows]  # under "exclude" and "only", where those were given


def split(shards: list[range], **given: RowFilter | None) -> list[ShardFilter]:
    """Turn `exclude` and `only`, which name rows of the whole index, into a filter for each shard."""
    count, filters = shards[-1].stop, [ShardFilter() for _ in shards]
    for name, value in given.items():
        if value is not None:
            array = to_numpy(check_filter(value, name, count))
            array = array if array.dtype == bool else distinct_rows(array, count)
            for shard_filter, rows in zip(filters, shards, strict=True):
                shard_filter[name] = _pack(array, rows)
    return filters


def eligible_rows(shard_filter: ShardFilter, shard: range, part: slice) -> NDArray[np.int64]:
    """The rows in one part of a shard that pass its filter, as row numbers of the whole index."""
    rows = np.arange(part.start, min(part.stop, len(shard)))
    for name, named in shard_filter.items():
        rows = rows[named.contains(rows) == (name == "only")]
    return rows + shard.start


def _pack(array: NDArray[Any], rows: range) -> PackedRows:
    """Cut one shard's part out of a mask, or out of rising row numbers."""
    if array.dtype == bool:
        return PackedRows(np.packbits(array[rows.start : rows.stop]))
    start, stop = array.searchsorted([rows.start, rows.stop])
    return PackedRows((array[start:stop] - rows.start).astype(np.int32))
