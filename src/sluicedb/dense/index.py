"""`Index`: a `Snapshot` with the ways to make, load and change a dense index."""

import itertools
from contextlib import suppress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, dtype_name
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import distinct_rows, named_rows
from sluicedb.core.types import (
    DeviceLike,
    Metric,
    PathLike,
    Placement,
    RowNumbers,
    StorageType,
    VectorBatches,
    VectorsLike,
)
from sluicedb.core.vectors import BadRow, VectorSpec, batches_of, natural_dtype
from sluicedb.core.versioned import IndexWriter, WriteLock
from sluicedb.dense import partitioning, placement, storage
from sluicedb.dense.slot_map import SlotMap
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.version import DenseVersion


class Index(Snapshot, IndexWriter[DenseVersion]):
    """Exact nearest-neighbour search over dense vectors. The constructor makes an empty index.

    Ids are row numbers, which removal does not change. Any number of threads may search while another writes. A write
    that raises changes nothing.

    Parameters
    ----------
    dim : int
        Components in a vector, from 1 to 65,536. Under hamming they are bytes, each with eight bits.
    metric : "cosine", "dot", "l2" or "hamming"
        Under l2 a score is the squared distance, and under hamming the bits that differ, so lower is better.
    dtype : "float32", "float16", "bfloat16", "int8" or "uint8", optional
        How the vectors are stored. By default that is float32 or, under hamming, uint8.
    device : "auto", "cpu", "cuda" or "cuda:N"
        "auto" takes a GPU if one works.
    vectors_on : "auto", "device", "host" or "disk"
        Where the vectors are kept. "auto" picks the first of those places that has space.

    Raises
    ------
    DeviceError
        If the device that was named cannot be used.
    """

    def __init__(
        self,
        dim: int,
        metric: Metric = "cosine",
        dtype: StorageType | None = None,
        device: DeviceLike = "auto",
        *,
        vectors_on: Placement = "auto",
    ) -> None:
        spec = VectorSpec.checked(dim, metric, dtype, any_type=True)
        backend, chosen = choose(device)
        with backend.guard():
            super().__init__(DenseVersion.new(backend, spec, 0, placement.check_place(vectors_on)), chosen)
        self._slot_map = SlotMap()
        self._write_lock = WriteLock()

    @classmethod
    def build(
        cls,
        vectors: VectorBatches,
        metric: Metric = "cosine",
        dtype: StorageType | None = None,
        device: DeviceLike = "auto",
        *,
        vectors_on: Placement = "auto",
        reserve: int | None = None,
    ) -> Self:
        """Make an index of some vectors.

        Parameters
        ----------
        vectors : array of shape (n_rows, dim), or an iterable of such batches
            Under hamming they are bits, packed as by `np.packbits`.
        metric : "cosine", "dot", "l2" or "hamming"
            Under l2 a score is the squared distance, and under hamming the bits that differ, so lower is better.
        dtype : "float32", "float16", "bfloat16", "int8" or "uint8", optional
            By default float16 and bfloat16 keep their type, bits are uint8, and all else becomes float32. The integer
            types take only whole numbers in their range.
        device : "auto", "cpu", "cuda" or "cuda:N"
            "auto" takes a GPU if one works.
        vectors_on : "auto", "device", "host" or "disk"
            Where the vectors are kept. "auto" picks the first of those places that has space.
        reserve : int, optional
            Rows to allocate at once, which spares a stream of batches the copies of a growing index.

        Returns
        -------
        Index

        Raises
        ------
        InputError
            If a vector has the wrong width, holds NaN or infinity, does not fit `dtype`, or is zero under cosine.
        OutOfMemoryError
            If the vectors do not fit where `vectors_on` asks.
        """
        batches = (as_array(batch, "vectors") for batch in batches_of(vectors))
        first = next((batch for batch in batches if tuple(batch.shape) != (0,)), None)
        if first is None or first.ndim not in (1, 2):
            got = "nothing" if first is None else f"shape {tuple(first.shape)}"
            raise InputError(f"vectors must have shape (rows, dim), but got {got}; Index(dim) makes an empty index")
        stored = natural_dtype(first, metric) if dtype is None else dtype
        index = cls(first.shape[-1], metric, stored, device, vectors_on=vectors_on)
        with index._writing() as version:
            if reserve is not None:
                if (capacity := checks.positive(reserve, "reserve")) > checks.MAX_ROWS:
                    raise InputError(f"an index holds at most {checks.MAX_ROWS:,} rows, but reserve is {capacity:,}")
                version = DenseVersion.new(version.backend, version.spec, capacity, vectors_on)
            for batch in itertools.chain([first], batches):
                if dtype is None and index.dtype not in ("float32", natural_dtype(batch, metric)):
                    raise InputError(
                        f"the batch at vectors[{version.row_count}] is {dtype_name(batch.dtype)}, but the first was "
                        f"{index.dtype}; pass dtype to choose one"
                    )
                version = append_or_raise(version, checks.matrix(batch, index.dim, "vectors"), first=version.row_count)
            index._publish(version)
        return index

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto", *, vectors_on: Placement = "auto") -> Self:
        """Open what `save` wrote, on any device.

        Parameters
        ----------
        path : str or Path
        device : "auto", "cpu", "cuda" or "cuda:N"
            "auto" takes a GPU if one works.
        vectors_on : "auto", "device", "host" or "disk"
            Where the vectors are kept. "auto" picks the first of those places that has space.

        Returns
        -------
        Index

        Raises
        ------
        FormatError
            If the file is damaged, is not an index, or is in a newer format.
        """
        index = cls(1, device=device, vectors_on=vectors_on)
        with index._writing() as version:
            index._publish(storage.load(version.backend, path, vectors_on))
        return index

    def add(self, vectors: VectorsLike) -> range:
        """Append one vector or a batch.

        Parameters
        ----------
        vectors : array of shape (dim,) or (n_rows, dim)

        Returns
        -------
        range
            The new row numbers.

        Raises
        ------
        InputError
            If a vector has the wrong width, holds NaN or infinity, does not fit `dtype`, or is zero under cosine.
        """
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            self._publish(append_or_raise(version, batch))
        return range(version.row_count, version.row_count + len(batch))

    def update(self, rows: RowNumbers, vectors: VectorsLike) -> None:
        """Give existing rows new vectors.

        Parameters
        ----------
        rows : row numbers
            Each at most once, in the order of the vectors.
        vectors : array of shape (dim,) or (n_rows, dim)

        Raises
        ------
        InputError
            If a vector has the wrong width, holds NaN or infinity, does not fit `dtype`, or is zero under cosine.
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed.
        """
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
            version = append_or_raise(version.mark_deleted(self._slot_map.find(version, numbers)), batch, numbers)
            self._publish(version)

    def remove(self, rows: RowNumbers) -> None:
        """Remove rows. Their numbers are not used again.

        Parameters
        ----------
        rows : row numbers

        Raises
        ------
        RowIndexError
            If a row was never added.
        NotFoundError
            If a row has been removed already.
        """
        with self._writing() as version:
            slots = self._slot_map.find(version, distinct_rows(rows, version.row_count))
            self._publish(version.mark_deleted(slots).compacted())

    def partition(self, lists: int | None = None) -> None:
        """Cluster the rows into lists, so that a search with `recall` can read only those near its query.

        Later writes keep the lists current, and `save` stores them. Searches without `recall` stay exact.

        Parameters
        ----------
        lists : int, optional
            How many, up to 32,000. By default it follows the number of rows.

        Raises
        ------
        InputError
            If the vectors are bytes or bits.
        OutOfMemoryError
            If there is no room for a second copy of the sketch.
        """
        lists = partitioning.check_lists(lists)
        with self._writing() as version:
            super()._publish(partitioning.partitioned(version, lists))

    def _publish(self, version: DenseVersion) -> None:
        """Make a version current, first sketching its table if that is new, and updating its partition."""
        if version.slots:
            version.require_checked_kernels()
        start = self._version.slots
        had_rows = start > 0
        moved = version.table is not self._version.table or not had_rows
        current = partitioning.after_write(_sketched(version) if moved else version, start)
        super()._publish(current)
        if moved and had_rows and current.lacks_sketches:  # the old table's release may have freed enough memory
            with suppress(MemoryError), version.backend.guard():
                self._version = current = version  # releases the partial sketches
                super()._publish(partitioning.after_write(_sketched(version), start))


def partition_if_it_pays(index: Index, queries: int, recall: float | None) -> None:
    """Partition an index that is about to answer so many queries, if that saves time and there is memory for it."""
    if partitioning.pays(index._version, queries, recall):
        with suppress(MemoryError):
            index.partition()


def _sketched(version: DenseVersion) -> DenseVersion:
    """Sketch a version's table. If it gains a PCA sketch, there are further kernels to check."""
    version = version.with_sketches()
    if version.table.pca:
        version.require_checked_kernels()
    return version


def append_or_raise(
    version: DenseVersion, batch: Array, rows: NDArray[np.int64] | None = None, first: int = 0
) -> DenseVersion:
    """Append a batch, and turn a bad vector into a user's error. `first` is the batch's place in the input."""
    try:
        return version.append(batch, rows) if len(batch) else version
    except BadRow as bad:
        why = checks.fault(batch[bad.position], version.spec.dtype, version.spec.metric)
        outcome = "added" if rows is None else "updated"
        raise InputError(f"vectors[{first + bad.position}] {why}. Nothing was {outcome}.") from None
