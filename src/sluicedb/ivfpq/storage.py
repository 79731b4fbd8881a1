"""Save and load an index: a JSON header, the centroids, the codebooks, then the live rows in chunks of rising number.

A chunk is a block of row numbers, one of list ids, one of codes and, if they are kept, one of vectors. docs/ivfpq.md
has the layout.
"""

import math
from dataclasses import replace
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.errors import FormatError
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.core.sizes import cdiv
from sluicedb.core.types import PathLike
from sluicedb.core.vectors import BadRow, VectorSpec, chunks
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.deletions import Deletions
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.pages import Int32s, Int64s, RowLocator
from sluicedb.ivfpq.quantiser import MAX_BITS, Quantiser
from sluicedb.ivfpq.search import DEFAULT_REFINE, default_probes
from sluicedb.ivfpq.tuned_search import TunedLevel
from sluicedb.ivfpq.version import IVFPQVersion, TuningRecord

FORMAT = FileFormat(b"SLUICEPQ", 1, "IVFPQ index")
COUNTS = ("lists", "subvectors", "bits", "probes", "refine", "rows", "row_count")  # the header's integers


def save(version: IVFPQVersion, path: PathLike) -> None:
    """Write a version's live rows to a file, atomically."""
    lists = replace(version.lists, locator=RowLocator())  # so that the index does not keep the map that this fills
    vectors, quantiser = version.vectors, lists.coder.quantiser
    sizes = quantiser.lists, quantiser.subvectors, quantiser.bits
    counts = dict(zip(COUNTS, (*sizes, version.probes, version.refine, len(lists), lists.row_count), strict=True))
    header = {**vectors.spec._asdict(), "kept": version.keeps_vectors, "probing": quantiser.probing, **counts}
    if tuning := version.tuning:
        header["tuned"] = {"levels": tuning.levels, "row_count": tuning.row_count, "sizes": tuning.sizes.tolist()}
    assert quantiser.codebooks is not None
    with saving(path, FORMAT, header) as blocks:
        for array in (quantiser.centroids, quantiser.codebooks):
            blocks.write(array)
        live_rows = lists.live_rows()
        for part in chunks(len(live_rows), vectors.spec):
            rows = live_rows[part]
            for block in (rows.astype(np.int32), *map(to_numpy, lists.export(rows))):
                blocks.write(block)
            if version.keeps_vectors:
                blocks.write(to_numpy(vectors.table.vectors[vectors.slots_of(vectors.backend.put(rows))]))


def load(backend: Backend, path: PathLike, vectors_on: str) -> IVFPQVersion:
    """Read what `save` wrote. A file whose checksums hold but whose values cannot be used raises FormatError too."""
    with loading(path, FORMAT) as blocks:
        try:
            return _read_version(backend, blocks, vectors_on)
        except FormatError:
            raise
        except BadRow:
            raise blocks.damaged("it holds a vector that is not valid") from None
        except (KeyError, TypeError, ValueError) as error:
            raise blocks.damaged(f"its contents are not valid ({error})") from error


def _read_version(backend: Backend, blocks: BlockReader, vectors_on: str) -> IVFPQVersion:
    """Each size is checked against the length of the file before anything of that size is allocated."""
    with blocks.header() as header:
        spec = VectorSpec.checked(header["dim"], header["metric"], header["dtype"])
        list_count, subvectors, bits, probes, refine, live, row_count = (index(header[key]) for key in COUNTS)
        kept, probing = header["kept"] is True, header["probing"]
    if min(list_count, subvectors, bits, probes) < 1 or bits > MAX_BITS or refine < 0 or (refine and not kept):
        raise blocks.damaged("a size in its header is out of range")
    centroids = _read_array(blocks, "float32", list_count, spec.dim)
    codebooks = _read_array(blocks, "float32", subvectors, 1 << bits, cdiv(spec.dim, subvectors))
    quantiser = Quantiser(spec.metric, centroids, codebooks, probing=probing)
    size = quantiser.code_size
    if not 0 <= live <= row_count <= checks.MAX_ROWS or live * (8 + size + kept * spec.row_bytes) > blocks.left:
        raise blocks.damaged(f"it is too short for {live} rows, so it may be truncated")

    vectors = replace(DenseVersion.new(backend, spec, live * kept, vectors_on), row_count=row_count * kept)
    rows, list_ids, codes = np.empty(live, np.int64), np.empty(live, np.int32), backend.empty((live, size), "uint8")
    done = 0
    while done < live:
        numbers = blocks.read().view(np.int32)
        if not 0 < len(numbers) <= live - done:
            raise blocks.damaged("its blocks do not match its header")
        part, done = slice(done, done + len(numbers)), done + len(numbers)
        rows[part], list_ids[part] = numbers, _read_array(blocks, "int32", len(numbers))
        codes[part] = backend.put(_read_array(blocks, "uint8", len(numbers), size))
        if kept:
            vectors = vectors.append(_read_array(blocks, spec.dtype, len(numbers), spec.dim), numbers)
    if (np.diff(rows, prepend=-1, append=row_count) <= 0).any() or ((list_ids < 0) | (list_ids >= list_count)).any():
        raise blocks.damaged("a row or list number is repeated or out of range")
    lists = InvertedLists.empty(Coder(backend, quantiser), Deletions.all_but(backend, rows, row_count))
    lists = lists.bulk_load(np.bincount(list_ids, minlength=list_count), [(rows, list_ids, codes)], row_count)

    tuning = _read_tuning(header["tuned"], lists, rows, list_ids, kept) if "tuned" in header else None
    if not tuning and (probes, refine) != (default_probes(list_count), DEFAULT_REFINE * kept):
        # The file has tuned settings but no levels, so their recall is not known. Without levels, searches are exact.
        tuning = TuningRecord((), row_count, lists.sizes)
    return IVFPQVersion(lists, vectors, kept, min(probes, list_count), refine, tuning)


def _read_tuning(
    stored: dict[str, Any], lists: InvertedLists, rows: Int64s, list_ids: Int32s, kept: bool
) -> TuningRecord:
    """Check the header's "tuned" against the live rows and their list ids. Raises ValueError, TypeError or KeyError."""
    levels = tuple(
        TunedLevel(index(k), index(probes), index(candidates), None if radius is None else float(radius))
        for k, probes, candidates, radius in stored["levels"]
    )
    row_count, sizes = index(stored["row_count"]), np.array(stored["sizes"])
    remaining = np.bincount(list_ids[rows < row_count], minlength=lists.list_count)
    valid = all(min(k, probes) > 0 and (count >= k if kept else count == 0) for k, probes, count, _ in levels)
    if not (valid and row_count <= lists.row_count and sizes.shape == remaining.shape and all(remaining <= sizes)):
        raise ValueError("its tuning does not match its rows")
    return TuningRecord(levels, row_count, sizes, None if all(remaining == sizes) else remaining)


def _read_array(blocks: BlockReader, dtype: str, *shape: int) -> NDArray[Any]:
    """Read the next block as an array of this type and shape."""
    data, kind = blocks.read(), numpy_dtype(dtype)
    if len(data) != math.prod(shape) * kind.itemsize:
        raise blocks.damaged("its blocks do not match its header")
    return data.view(kind).reshape(shape)
