"""Save and load an index: a JSON header, then the live rows' numbers and vectors in alternating blocks.

Sketches are not saved. They are quick to rebuild, and their layout differs between backends.
"""

import operator
from dataclasses import replace

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.core.types import (
    PathLike,
)
from sluicedb.core.vectors import BadRow, VectorSpec
from sluicedb.dense.version import DenseVersion

FORMAT = FileFormat(b"SLUICEDX", 1, "index")


def save(version: DenseVersion, path: PathLike) -> None:
    """Write a version's live rows to `path`."""
    table = version.table
    header = {**table.spec._asdict(), "rows": version.live, "row_count": version.row_count}
    with saving(path, FORMAT, header) as blocks:
        for pick in version.live_chunks():
            if len(rows := pick(table.rows)):
                blocks.write(to_numpy(rows))
                blocks.write(to_numpy(pick(table.vectors)))


def load(backend: Backend, path: PathLike, vectors_on: str) -> DenseVersion:
    """Read a saved index into a new version, which has no sketches yet."""
    with loading(path, FORMAT) as blocks:
        spec, live, row_count = read_header(blocks)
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
    return version


def read_header(blocks: BlockReader) -> tuple[VectorSpec, int, int]:
    """Return the spec, the number of live rows, and the number of rows ever added."""
    with blocks.header() as header:
        live, row_count = operator.index(header["rows"]), operator.index(header["row_count"])
        spec = VectorSpec.checked(header["dim"], header["metric"], header["dtype"])
    if not 0 <= live <= row_count <= checks.MAX_ROWS or live * spec.row_bytes > blocks.left:
        raise blocks.damaged(f"it is too short for {live} rows, so it may be truncated")
    return spec, live, row_count
