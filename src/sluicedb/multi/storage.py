"""Save and load a multi-vector index: a JSON header, then three blocks for each chunk of live documents.

Those are the documents' row numbers and their lengths, both int32, and their vectors. The sketch is rebuilt.
"""

import operator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.core.matrices import Matrices, offsets_of
from sluicedb.core.types import PathLike
from sluicedb.core.vectors import BadRow, VectorSpec
from sluicedb.multi.version import MultiVersion, document_chunks

FORMAT = FileFormat(b"SLUICEMV", 1, "multi-vector index")


def save(version: MultiVersion, path: PathLike) -> None:
    """Write a version's live documents to `path`."""
    spans, rows = to_numpy(version.spans), to_numpy(version.rows).astype(np.int32)
    lengths = spans[:, 1] - spans[:, 0]
    counts = {"rows": version.live, "row_count": version.row_count, "vectors": version.vectors.live}
    with saving(path, FORMAT, {**version.spec._asdict(), **counts}) as blocks:
        for part in document_chunks(lengths.astype(np.int64), version.spec):
            for array in rows[part], lengths[part], version.gather(spans[part]).vectors:
                blocks.write(array)


def load(backend: Backend, path: PathLike) -> MultiVersion:
    """Read a saved index into a new version, which has no sketch yet."""
    with loading(path, FORMAT) as blocks:
        with blocks.header() as header:
            live, row_count, total = (operator.index(header[key]) for key in ("rows", "row_count", "vectors"))
            spec = VectorSpec.checked(header["dim"], header["metric"], header["dtype"])
        if not 0 <= live <= row_count <= checks.MAX_ROWS or not 0 <= total * spec.row_bytes <= blocks.left:
            raise blocks.damaged(f"it is too short for {total} vectors, so it may be truncated")
        version, last = replace(MultiVersion.new(backend, spec, total), row_count=row_count), -1
        while version.live < live:
            rows, matrices = _read_chunk(blocks, spec)
            if (np.diff(rows, prepend=last, append=row_count) <= 0).any():
                raise blocks.damaged("its row numbers are out of order or out of range")
            try:
                version, last = version.append(matrices, rows), rows[-1]
            except BadRow as bad:
                raise blocks.damaged(f"row {rows[matrices.locate(bad.position)[0]]} has an invalid vector") from None
        if (version.live, version.vectors.live) != (live, total):
            raise blocks.damaged("its blocks do not match its header")
    return version


def _read_chunk(blocks: BlockReader, spec: VectorSpec) -> tuple[NDArray[np.int64], Matrices]:
    rows, lengths, vectors = blocks.read(), blocks.read(), blocks.read()
    if len(rows) == len(lengths) > 0 and not len(rows) % 4 and lengths.view(np.int32).min() > 0:
        offsets = offsets_of(lengths.view(np.int32))
        if len(vectors) == offsets[-1] * spec.row_bytes:
            stored = vectors.view(numpy_dtype(spec.dtype)).reshape(-1, spec.dim)
            return rows.view(np.int32).astype(np.int64), Matrices(stored, offsets)
    raise blocks.damaged("its blocks do not match each other")
