"""Save and load an index: a JSON header, then the live rows' numbers and vectors in alternating blocks.

A partitioned index is in version 2, whose header also has the partition. If that has lists, three more blocks follow:
the centroids, their lengths, and each row's list. Any other index is in version 1.

Sketches are not saved. They are quick to rebuild, and their layout differs between backends.
"""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.core.types import (
    PathLike,
)
from sluicedb.core.vectors import BadRow, VectorSpec
from sluicedb.dense import partitioning
from sluicedb.dense.version import DenseVersion
from sluicedb.partition.calibration import Calibration
from sluicedb.partition.state import Partition

FORMAT = FileFormat(b"SLUICEDX", 2, "index")


def save(version: DenseVersion, path: PathLike) -> None:
    """Write a version's live rows to `path`."""
    table, partition, stored = version.table, version.partition, partitioning.to_store(version)
    header: dict[str, Any] = {**table.spec._asdict(), "rows": version.live, "row_count": version.row_count}
    if partition:
        header["partition"] = {"asked_lists": partition.asked_lists, "writes_left": partition.writes_left}
        header["partition"]["calibration"] = stored and stored.calibration._asdict()
    with saving(path, FORMAT if partition else FORMAT._replace(version=1), header) as blocks:
        for pick in version.live_chunks():
            if len(rows := pick(table.rows)):
                blocks.write(to_numpy(rows))
                blocks.write(to_numpy(pick(table.vectors)))
        for array in (stored.centroids, stored.lengths, stored.labels) if stored else ():
            blocks.write(array)


def load(backend: Backend, path: PathLike, vectors_on: str) -> DenseVersion:
    """Read a saved index into a new version, which has no sketches yet."""
    with loading(path, FORMAT) as blocks:
        spec, live, row_count, partition = read_header(blocks)
        version = replace(DenseVersion.new(backend, spec, live, vectors_on), row_count=row_count)
        while version.slots < live:
            numbers, vectors = blocks.read(), blocks.read()
            count = len(numbers) // 4
            if len(numbers) % 4 or not 0 < count <= live - version.slots or len(vectors) != count * spec.row_bytes:
                raise blocks.damaged("its blocks do not match its header")
            rows = numbers.view(np.int32)
            if rows.min() < 0 or rows.max() >= row_count:
                raise blocks.damaged("a row number is out of range")
            try:
                version = version.append(vectors.view(numpy_dtype(spec.dtype)).reshape(count, spec.dim), rows)
            except BadRow as bad:
                raise blocks.damaged(f"row {rows[bad.position]} is not a valid vector") from None
        if not version.in_order and not np.diff(np.sort(to_numpy(version.table.rows[:live]))).all():
            raise blocks.damaged("a row number is repeated")
        if partition and partition.calibration:
            return partitioning.from_store(version, partition, read_lists(blocks, spec, live, partition.calibration))
    return replace(version, partition=partition)


def read_lists(
    blocks: BlockReader, spec: VectorSpec, rows: int, calibration: Calibration
) -> partitioning.StoredPartition:
    """Read the three blocks that follow the rows."""
    centroids, lengths, labels = blocks.read(), blocks.read(), blocks.read()
    lists = len(lengths) // 4
    if (len(centroids), len(lengths), len(labels)) == (4 * lists * spec.dim, 4 * lists, 2 * rows):
        floats = centroids.view(np.float32).reshape(lists, spec.dim), lengths.view(np.float32)
        stored = partitioning.StoredPartition(*floats, labels.view(np.int16), calibration)
        if stored.is_valid():
            return stored
    raise blocks.damaged("its partition does not match its rows")


def read_header(blocks: BlockReader) -> tuple[VectorSpec, int, int, Partition | None]:
    """Return the spec, the number of live rows, the number of rows ever added, and the partition without lists."""
    with blocks.header() as header:
        live, row_count = operator.index(header["rows"]), operator.index(header["row_count"])
        spec = VectorSpec.checked(header["dim"], header["metric"], header["dtype"], any_type=True)
        partition = None
        if entry := header.get("partition"):
            measured = Calibration.checked(**entry["calibration"]) if entry["calibration"] else None
            asked, left = partitioning.check_lists(entry["asked_lists"]), operator.index(entry["writes_left"])
            partition = Partition(asked, left, calibration=measured)
    if not 0 <= live <= row_count <= checks.MAX_ROWS or live * spec.row_bytes > blocks.left:
        raise blocks.damaged(f"it is too short for {live} rows, so it may be truncated")
    return spec, live, row_count, partition
