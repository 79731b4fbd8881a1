"""One shard, as a worker holds it. Row numbers in requests count within the shard, and ids across the whole index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.cluster.sources import RowSpan
from sluicedb.cluster.storage import PartitionSettings, read_partition
from sluicedb.core import ranking
from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import InputError, OutOfMemoryError
from sluicedb.core.ranking import FlatHits
from sluicedb.core.results import Hits
from sluicedb.core.types import DeviceLike, Placement
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import partitioning
from sluicedb.dense.accessors import Memory
from sluicedb.dense.index import Index, append_or_raise
from sluicedb.dense.joins import pieces
from sluicedb.dense.snapshot import version_of
from sluicedb.dense.version import DenseVersion
from sluicedb.partition.state import Partition


@dataclass(frozen=True)
class ShardSettings:
    """What every shard of an index is built with."""

    spec: VectorSpec
    device: str
    vectors_on: Placement
    partition: PartitionSettings | None = None


@dataclass(frozen=True)
class PackedRows:
    """The rows of one shard that a filter names, in the form that is sent to its worker."""

    packed: NDArray[Any]  # int32 row numbers within the shard, rising; or uint8 with a bit for each row

    def unpack(self, count: int) -> NDArray[Any]:
        """The row numbers, or a mask over the shard's `count` rows."""
        return np.unpackbits(self.packed, count=count).view(bool) if self.packed.dtype == np.uint8 else self.packed

    def contains(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each of `rows`, numbered within the shard, is named.

        As `np.packbits` lays them out, row r is in byte `r // 8`, and is bit `r % 8` counted from the highest.
        """
        if self.packed.dtype == np.uint8:
            return np.asarray(self.packed[rows >> 3] << (rows & 7) & 128, bool)
        narrow = rows.astype(np.int32)
        return np.asarray(self.packed.searchsorted(narrow, "right") > self.packed.searchsorted(narrow))


ShardFilter = dict[str, PackedRows]  # under "exclude" and "only", where those were given


class _PreallocatedIndex(Index):
    """An index whose size is known before its rows arrive, so that it never grows.

    Its rows are appended to a draft version, which is sketched and published once, when all of them are there.
    """

    def __init__(self, settings: ShardSettings, device: DeviceLike, capacity: int) -> None:
        super().__init__(*settings.spec, device, vectors_on=settings.vectors_on)
        with self._writing() as version:
            self.draft = DenseVersion.new(version.backend, settings.spec, capacity, version.vectors_on)

    def append_to_draft(self, batch: NDArray[Any], first_row: int) -> None:
        """`first_row` is the shard's first row in the whole index, by which an error names a bad vector."""
        with self._writing():
            self.draft = append_or_raise(self.draft, batch, first=first_row + self.draft.slots)
            self._backend.wait()  # the next batch may come on another thread

    def publish_draft(self, stored: tuple[Partition, partitioning.StoredPartition] | None) -> None:
        with self._writing():
            self._publish(partitioning.from_store(self.draft, *stored) if stored else self.draft)
            del self.draft


class Shard:
    """One shard. It is loaded by `begin`, any number of `fill` and `finish`, and then searched."""

    def begin(self, settings: ShardSettings, rows: range, local_rank: int, free_bytes: float) -> None:
        """Allocate the shard on the GPU that `local_rank` picks, unless it needs more host memory than is free."""
        spec, self._rows, self._checksum = settings.spec, rows, xxhash.xxh3_64()
        self._partition = settings.partition
        self._index = _PreallocatedIndex(settings, pick_device(settings.device, local_rank), len(rows))
        on_cpu = self._index.device == "cpu"
        on_host = on_cpu or self._index.draft.table.vectors_on != "device"
        needed = len(rows) * (on_host * spec.row_bytes + on_cpu * (spec.dim * 3 // 2 + 32))  # with both sketches
        _require_free(needed + (self._partition_bytes() if settings.partition else 0), free_bytes)

    def fill(self, spans: Sequence[RowSpan]) -> None:
        """Read the next rows and append them."""
        index = self._index
        for span in spans:
            name, stop = span.source if isinstance(span.source, str) else "vectors", index.draft.slots + len(span)
            for batch in map(np.ascontiguousarray, span.read(span)):
                if batch.shape[1] != index.dim:
                    raise InputError(f"{name} has vectors of {batch.shape[1]} components, not {index.dim}")
                self._checksum.update(batch.view(np.uint8).data)
                index.append_to_draft(batch, self._rows.start)
            if index.draft.slots != stop:
                raise InputError(f"{name} has changed: it no longer has {span.stop:,} rows")

    def finish(self, saved: str | None = None) -> tuple[int, str, Memory]:
        """Make the shard searchable. Returns a checksum of the rows as they were read, the device and the memory.

        `saved` is a file of just this shard's rows, whose lists spare it the clustering.
        """
        index, wanted = self._index, self._partition
        stored = read_partition(saved, wanted) if saved and wanted else None
        index.publish_draft(stored)
        if wanted and not stored:
            index.partition(wanted.lists)
        return self._checksum.intdigest(), str(index.device), index.memory()

    def partition(self, wanted: PartitionSettings, free_bytes: float) -> Memory:
        """Cluster the shard's rows, unless it was loaded with these settings. Returns its memory."""
        if wanted != self._partition:
            _require_free(self._partition_bytes(), free_bytes)
            self._index.partition(wanted.lists)
            self._partition = wanted
        return self._index.memory()

    def search(
        self, queries: NDArray[Any], k: int, filter: ShardFilter, groups: NDArray[Any] | None = None,
        recall: float | None = None,
    ) -> Hits:  # fmt: skip
        """The shard's best k rows or groups for each query, padded."""
        scores, ids = self._index.search(queries, k, groups=groups, recall=recall, **self._unpack(filter))
        return Hits(scores, np.where(ids < 0, ids, ids + self._rows.start))

    def range_hits(
        self, queries: NDArray[Any], threshold: float, filter: ShardFilter, extent: int, recall: float | None = None
    ) -> tuple[FlatHits, int]:
        """Range-search the first `extent` rows, for as many of the queries as fill one piece.

        Returns the hits, in no order, and how many queries were answered. With a recall, later rows may come too.
        """
        version, extent, held, total = version_of(self._index), min(extent, len(self._rows)), [], 0
        with version.backend.guard():
            allowed, eligible = version.eligible(**self._unpack(filter))
            similarity = pieces.similarity_threshold(version, threshold)
            if pieces.probes_ranges(version, eligible, recall):
                found = pieces.collect_at_recall(version, allowed, eligible, queries, similarity, recall)
            else:
                eligible = extent if allowed is None else version.backend.count(allowed[:extent])
                exact = pieces.collect(version, allowed, extent, eligible, queries, similarity)
                found = ((hits._replace(queries=hits.queries + first), first + count) for first, count, hits in exact)
            for hits, answered in found:
                positions, scores, ids = map(to_numpy, hits)
                held.append(FlatHits(positions, scores, ids + self._rows.start))
                if (total := total + len(ids)) >= pieces.PIECE_HITS and answered:
                    break
        hits = ranking.concatenate(held)
        return hits.take(hits.queries < answered), answered

    def gather(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        return to_numpy(self._index.gather(rows))

    def save(self, path: str) -> None:
        self._index.save(path)

    def _partition_bytes(self) -> int:
        """The most host memory that the shard's lists take."""
        return (self._index.device == "cpu") * len(self._rows) * (self._index.dim + 96)

    def _unpack(self, filter: ShardFilter) -> dict[str, Any]:
        """The filter as the keyword arguments `exclude` and `only`."""
        return {name: filter[name].unpack(len(self._rows)) if name in filter else None for name in ("exclude", "only")}


def _require_free(needed: int, free_bytes: float) -> None:
    """Without this check, a lost shard could bring down each other worker in turn."""
    if needed > free_bytes:
        raise OutOfMemoryError(
            f"a shard needs {needed:,} bytes, and its worker's memory_limit leaves {max(free_bytes, 0):,.0f}; "
            "add workers, or start them with memory_limit=0"
        )


def pick_device(device: str, local_rank: int) -> str:
    """Resolve "auto" and "cuda" so that workers that see the same GPUs take them in turn."""
    if device not in ("auto", "cuda") or not choose(device)[1].startswith("cuda"):
        return device
    import torch

    return f"cuda:{local_rank % torch.cuda.device_count()}"
