"""One shard, as a worker holds it. Rows in are numbered within the shard, and ids out across the whole index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.cluster.filters import Filter
from sluicedb.cluster.sources import Span
from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import InputError, OutOfMemoryError
from sluicedb.core.results import Hits
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import joins
from sluicedb.dense.accessors import Memory
from sluicedb.dense.index import Index, append_or_raise
from sluicedb.dense.version import DenseVersion


@dataclass(frozen=True)
class Settings:
    spec: VectorSpec
    device: str
    vectors_on: str


class Matches(NamedTuple):
    """The hits of the first `done` queries of a batch, in flat arrays and in no order."""

    queries: NDArray[Any]
    scores: NDArray[np.float32]
    ids: NDArray[np.int64]
    done: int


class _Sized(Index):
    """An index whose size is known before its rows arrive, so that it never grows."""

    def reserve(self, rows: int) -> DenseVersion:
        with self._writing() as state:
            return DenseVersion.new(state.backend, state.table.spec, rows, state.vectors_on)

    def extend(self, draft: DenseVersion, batch: NDArray[Any], first: int) -> DenseVersion:
        with self._writing():
            draft = append_or_raise(draft, batch, first=first + draft.slots)
            draft.backend.wait()  # the next batch may come on another thread
            return draft

    def finish(self, draft: DenseVersion) -> None:
        with self._writing():
            self._publish(draft)

    def matches(self, queries: NDArray[Any], threshold: float, extent: int, exclude: Any, only: Any) -> Matches:
        state, pieces, total = self._version, [], 0
        with state.backend.guard():
            allowed, _ = state.eligible(exclude, only)
            eligible = extent if allowed is None else state.backend.count(allowed[:extent])
            least = joins.similarity_threshold(state, threshold)
            for first, count, found in joins.collect(state, allowed, extent, eligible, queries, least):
                pieces.append((to_numpy(found.queries) + first, to_numpy(found.scores), to_numpy(found.ids)))
                done, total = first + count, total + found.total
                if total >= joins.PIECE_HITS:
                    break
        asked, scores, ids = map(np.concatenate, zip(*pieces, strict=True))
        return Matches(asked, scores, ids, done)


class Shard:
    """Loaded by `begin`, any number of `fill` and `finish`, and then searched."""

    def begin(self, settings: Settings, rows: range, seat: int, room: float) -> None:
        """`seat` picks a GPU, and `room` is how many bytes of host memory this may take."""
        spec, self._rows, self._checksum = settings.spec, rows, xxhash.xxh3_64()
        device = own_device(settings.device, seat)
        self._index = _Sized(spec.dim, spec.metric, spec.dtype, device, vectors_on=settings.vectors_on)
        self._draft: DenseVersion | None = self._index.reserve(len(rows))
        on_cpu = self._index.device == "cpu"
        mapped = on_cpu or self._draft.table.vectors_on != "device"
        needed = len(rows) * (mapped * spec.row_bytes + on_cpu * (spec.dim * 3 // 2 + 32))  # with both sketches
        if needed > room:  # or a lost shard could bring down each of the other workers in turn
            raise OutOfMemoryError(
                f"a shard needs {needed:,} bytes, and its worker's memory_limit leaves {max(room, 0):,.0f}; "
                "add workers, or start them with memory_limit=0"
            )

    def fill(self, spans: Sequence[Span]) -> None:
        assert self._draft is not None
        for span in spans:
            name, stop = span.source if isinstance(span.source, str) else "vectors", self._draft.slots + len(span)
            for batch in span.read(span):
                if batch.shape[1] != self._index.dim:
                    raise InputError(f"{name} has vectors of {batch.shape[1]} components, not {self._index.dim}")
                batch = np.ascontiguousarray(batch)
                self._checksum.update(batch.view(np.uint8).data)
                self._draft = self._index.extend(self._draft, batch, self._rows.start)
            if self._draft.slots != stop:
                raise InputError(f"{name} has changed: it no longer has {span.stop:,} rows")

    def finish(self) -> tuple[int, str, Memory]:
        """A checksum of the rows as they were read, the device, and the memory held."""
        assert self._draft is not None
        self._index.finish(self._draft)
        self._draft = None
        return self._checksum.intdigest(), str(self._index.device), self._index.memory()

    def search(self, queries: NDArray[Any], k: int, filter: Filter, groups: NDArray[Any] | None = None) -> Hits:
        scores, ids = self._index.search(queries, k, groups=groups, **self._unpacked(filter))
        return Hits(scores, np.where(ids < 0, ids, ids + self._rows.start))

    def matches(self, queries: NDArray[Any], threshold: float, filter: Filter, extent: int) -> Matches:
        """Hits among the first `extent` rows, for as many of the queries as fill one piece."""
        found = self._index.matches(queries, threshold, min(extent, len(self._rows)), **self._unpacked(filter))
        return found._replace(ids=found.ids + self._rows.start)

    def gather(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        return to_numpy(self._index.gather(rows))

    def save(self, path: str) -> None:
        self._index.save(path)

    def _unpacked(self, filter: Filter) -> dict[str, Any]:
        return {"exclude": None, "only": None} | {name: part.unpacked(len(self._rows)) for name, part in filter.items()}


def own_device(device: str, seat: int) -> str:
    """Workers that see the same GPUs take them in turn."""
    if device not in ("auto", "cuda") or not choose(device)[1].startswith("cuda"):
        return device
    import torch

    return f"cuda:{seat % torch.cuda.device_count()}"
