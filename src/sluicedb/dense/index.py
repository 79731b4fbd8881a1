"""The exact dense index: everything that writes one."""

import itertools
import os
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import distinct_rows, named_rows
from sluicedb.core.vectors import BadRow, VectorSpec, batches_of, natural_dtype
from sluicedb.core.versioned import IndexWriter, WriteLock
from sluicedb.dense import placement, storage
from sluicedb.dense.slot_map import SlotMap
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.version import DenseVersion


class Index(Snapshot, IndexWriter[DenseVersion]):
    """Exact nearest-neighbour search over dense vectors. Ids are row numbers, which removal does not change.

    Any number of threads may search while another writes. A write that raises changes nothing. `vectors_on` keeps
    the vectors on the "device", in "host" memory or on "disk"; "auto" picks the nearest that has room.
    """

    def __init__(
        self,
        dim: int,
        metric: str = "cosine",
        dtype: Any = "float32",
        device: Any = "auto",
        *,
        vectors_on: str = "auto",
    ) -> None:
        spec = VectorSpec.checked(dim, metric, dtype)
        backend, chosen = choose(device)
        with backend.guard():
            super().__init__(DenseVersion.new(backend, spec, 0, placement.checked(vectors_on)), chosen)
        self._slot_map = SlotMap()
        self._write_lock = WriteLock()

    @classmethod
    def build(
        cls,
        vectors: Any,
        metric: str = "cosine",
        dtype: Any = None,
        device: Any = "auto",
        *,
        vectors_on: str = "auto",
        reserve: int | None = None,
    ) -> Self:
        """An index of an array's rows, or of those of an iterable of batches.

        float16 and bfloat16 keep their type, and all else becomes float32, unless `dtype` says otherwise. `reserve` is
        the number of rows to make room for at once, which spares batches the copies of a growing index.
        """
        batches = (as_array(batch, "vectors") for batch in batches_of(vectors))
        first = next((batch for batch in batches if tuple(batch.shape) != (0,)), None)
        if first is None or first.ndim not in (1, 2):
            got = "nothing" if first is None else f"shape {tuple(first.shape)}"
            raise InputError(f"vectors must have shape (rows, dim), but got {got}; Index(dim) makes an empty index")
        stored = natural_dtype(first) if dtype is None else dtype
        index = cls(first.shape[-1], metric, stored, device, vectors_on=vectors_on)
        with index._writing() as version:
            if reserve is not None:
                if (room := checks.positive(reserve, "reserve")) > checks.MAX_ROWS:
                    raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows, but reserve is {room:,}")
                version = DenseVersion.new(version.backend, version.table.spec, room, vectors_on)
            for batch in itertools.chain([first], batches):
                if dtype is None and index.dtype not in ("float32", natural_dtype(batch)):
                    raise InputError(
                        f"the batch at vectors[{version.row_count}] is {dtype_name(batch.dtype)}, but the first was "
                        f"{index.dtype}; pass dtype to choose one"
                    )
                version = appended(version, checks.matrix(batch, index.dim, "vectors"), first=version.row_count)
            index._publish(version)
        return index

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "auto", *, vectors_on: str = "auto") -> Self:
        """Open what `save` wrote, on any device. Raises FormatError if the file is damaged or too new."""
        index = cls(1, device=device, vectors_on=vectors_on)
        with index._writing() as version:
            index._publish(storage.load(version.backend, path, vectors_on))
        return index

    def add(self, vectors: Any) -> range:
        """Append one vector or a batch, and return the new row numbers."""
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            rows = range(version.row_count, version.row_count + len(batch))
            version = appended(version, batch)
            self._publish(version)
        return rows

    def update(self, rows: Any, vectors: Any) -> None:
        """Give existing rows new vectors."""
        if isinstance(rows, set | frozenset) and len(rows) > 1:
            raise InputTypeError("rows must be in the order of the vectors, and a set has no order")
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            numbers = named_rows(rows, version.row_count)
            if len(numbers) != len(batch):
                raise InputError(f"got {len(numbers)} rows but {len(batch)} vectors")
            distinct, times = np.unique(numbers, return_counts=True)
            if len(distinct) < len(numbers):
                raise InputError(f"rows names row {distinct[times.argmax()]} more than once")
            version = appended(version.mark_deleted(self._slot_map.find(version, numbers)), batch, numbers)
            self._publish(version)

    def remove(self, rows: Any) -> None:
        """Remove rows. Their numbers are not used again."""
        with self._writing() as version:
            version = version.mark_deleted(
                self._slot_map.find(version, distinct_rows(rows, version.row_count))
            ).compacted()
            self._publish(version)

    def _publish(self, version: DenseVersion) -> None:
        """Make a version current, first sketching its table if that is new."""
        if version.slots:
            version.require_checked_kernels()
        had_rows = self._version.slots > 0
        moved = version.table is not self._version.table or not had_rows
        current = version.with_sketches() if moved else version
        version.backend.wait()
        self._version = current
        if moved and had_rows and current.lacks_sketches:  # the old table's release may have made room
            with suppress(MemoryError), version.backend.guard():
                self._version = current = version
                current = version.with_sketches()
                version.backend.wait()
                self._version = current


def appended(
    version: DenseVersion, batch: Array, rows: NDArray[np.int64] | None = None, first: int = 0
) -> DenseVersion:
    try:
        return version.append(batch, rows) if len(batch) else version
    except BadRow as bad:
        why = checks.fault(batch[bad.position], version.table.spec.dtype, version.table.spec.metric)
        outcome = "added" if rows is None else "updated"
        raise InputError(f"vectors[{first + bad.position}] {why}. Nothing was {outcome}.") from None
