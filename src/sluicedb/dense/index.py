"""The exact dense index: everything that writes one."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import VectorSpec
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name
from sluicedb.core.write_lock import WriteLock
from sluicedb.dense import placement, storage
from sluicedb.dense.directory import Directory
from sluicedb.dense.intake import batches_of, distinct_rows, named_rows, natural_dtype
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.state import BadRow, State
from sluicedb.selfcheck import dense


class Index(Snapshot):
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
        spec = VectorSpec(checks.dimension(dim), checks.metric_name(metric), checks.storage_name(dtype))
        backend, chosen = choose(device)
        with backend.guard():
            super().__init__(State.new(backend, spec, 0, placement.checked(vectors_on)), chosen)
        self._directory = Directory()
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
            raise ValueError(f"vectors must have shape (rows, dim), but got {got}; Index(dim) makes an empty index")
        stored = natural_dtype(first) if dtype is None else dtype
        index = cls(first.shape[-1], metric, stored, device, vectors_on=vectors_on)
        with index._writing() as state:
            if reserve is not None:
                if (room := checks.positive(reserve, "reserve")) > checks.MAX_ROWS:
                    raise ValueError(f"an index holds at most {checks.MAX_ROWS:,} rows, but reserve is {room:,}")
                state = State.new(state.backend, state.table.spec, room, vectors_on)
            for batch in itertools.chain([first], batches):
                if dtype is None and index.dtype not in ("float32", natural_dtype(batch)):
                    raise ValueError(
                        f"the batch at vectors[{state.row_count}] is {dtype_name(batch.dtype)}, but the first was "
                        f"{index.dtype}; pass dtype to choose one"
                    )
                state = appended(state, checks.matrix(batch, index.dim, "vectors"), first=state.row_count)
            index._publish(state)
        return index

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "auto", *, vectors_on: str = "auto") -> Self:
        """Open what `save` wrote, on any device. Raises FormatError if the file is damaged or too new."""
        index = cls(1, device=device, vectors_on=vectors_on)
        with index._writing() as state:
            index._publish(storage.load(state.backend, path, vectors_on))
        return index

    def add(self, vectors: Any) -> range:
        """Append one vector or a batch, and return the new row numbers."""
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as state:
            rows = range(state.row_count, state.row_count + len(batch))
            state = appended(state, batch)
            self._publish(state)
        return rows

    def update(self, rows: Any, vectors: Any) -> None:
        """Give existing rows new vectors."""
        if isinstance(rows, set | frozenset) and len(rows) > 1:
            raise TypeError("rows must be in the order of the vectors, and a set has no order")
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as state:
            numbers = named_rows(rows, state.row_count)
            if len(numbers) != len(batch):
                raise ValueError(f"got {len(numbers)} rows but {len(batch)} vectors")
            distinct, times = np.unique(numbers, return_counts=True)
            if len(distinct) < len(numbers):
                raise ValueError(f"rows names row {distinct[times.argmax()]} more than once")
            state = appended(state.mark_deleted(self._directory.find(state, numbers)), batch, numbers)
            self._publish(state)

    def remove(self, rows: Any) -> None:
        """Remove rows. Their numbers are not used again."""
        with self._writing() as state:
            state = state.mark_deleted(self._directory.find(state, distinct_rows(rows, state.row_count))).compacted()
            self._publish(state)

    @contextmanager
    def _writing(self) -> Iterator[State]:
        with self._write_lock.held(), self._state.backend.guard():
            yield self._state

    def _publish(self, state: State) -> None:
        """Make a version current, first sketching its table if that is new."""
        if state.slots:
            dense.require_sound(state.backend, state.table.spec, state.table.vectors_on)
        had_rows = self._state.slots > 0
        moved = state.table is not self._state.table or not had_rows
        current = state.with_sketches() if moved else state
        state.backend.wait()
        self._state = current
        if moved and had_rows and current.lacks_sketches:  # the old table's release may have made room
            with suppress(MemoryError), state.backend.guard():
                self._state = current = state
                current = state.with_sketches()
                state.backend.wait()
                self._state = current


def appended(state: State, batch: Array, rows: NDArray[np.int64] | None = None, first: int = 0) -> State:
    try:
        return state.append(batch, rows) if len(batch) else state
    except BadRow as bad:
        why = checks.fault(batch[bad.position], state.table.spec.dtype, state.table.spec.metric)
        outcome = "added" if rows is None else "updated"
        raise ValueError(f"vectors[{first + bad.position}] {why}. Nothing was {outcome}.") from None
