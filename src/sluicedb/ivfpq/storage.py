"""Save and load an index: a JSON header, the centroids, the codebooks, then the live rows in runs of rising number.

A run is a block of row numbers, one of list numbers, one of codes and, if they are kept, one of vectors.
"""

import json
import math
import operator
import os
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.errors import FormatError
from sluicedb.core.files.container import BlockReader, FileFormat, loading, saving
from sluicedb.core.vectors import BadRow, VectorSpec, chunks
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.deletions import Deletions
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.places import Places
from sluicedb.ivfpq.quantiser import MAX_BITS, Quantiser
from sluicedb.ivfpq.search import DEFAULT_REFINE, default_probes
from sluicedb.ivfpq.version import IVFPQVersion, Tuned

FORMAT = FileFormat(b"SLUICEPQ", 1, "IVFPQ index")
COUNTS = ("lists", "subvectors", "bits", "probes", "refine", "rows", "row_count")


def save(version: IVFPQVersion, path: str | os.PathLike[str]) -> None:
    lists = replace(version.lists, places=Places())  # so that the map from rows to slots is dropped again
    vectors, quantiser = version.vectors, lists.coder.quantiser
    sizes = quantiser.lists, quantiser.subvectors, quantiser.bits
    counts = dict(zip(COUNTS, (*sizes, version.probes, version.refine, len(lists), lists.row_count), strict=True))
    header = {**vectors.table.spec._asdict(), "kept": version.kept, "probing": quantiser.probing, **counts}
    if version.tuned:
        header["tuned"] = version.tuned.stored()
    assert quantiser.codebooks is not None
    with saving(path, FORMAT, header) as blocks:
        for array in (quantiser.centroids, quantiser.codebooks):
            blocks.write(array)
        live = lists.live_rows()
        for part in chunks(len(live), vectors.table.spec):
            rows = live[part]
            for block in (rows.astype(np.int32), *map(to_numpy, lists.export(rows))):
                blocks.write(block)
            if version.kept:
                blocks.write(to_numpy(vectors.table.vectors[vectors.slots_of(vectors.backend.put(rows))]))


def load(backend: Backend, path: str | os.PathLike[str], vectors_on: str) -> IVFPQVersion:
    with loading(path, FORMAT) as blocks:
        try:
            return _read(backend, blocks, vectors_on)
        except FormatError:
            raise
        except BadRow:
            raise blocks.damaged("it holds a vector that is not valid") from None
        except (KeyError, TypeError, ValueError) as error:
            raise blocks.damaged(f"its contents are not valid ({error})") from error


def _read(backend: Backend, blocks: BlockReader, vectors_on: str) -> IVFPQVersion:
    header = json.loads(blocks.read().tobytes())
    spec = VectorSpec.checked(header["dim"], header["metric"], header["dtype"])
    count, subvectors, bits, probes, refine, live, row_count = (operator.index(header[name]) for name in COUNTS)
    kept = header["kept"] is True
    if min(count, subvectors, bits, probes) < 1 or bits > MAX_BITS or refine < 0 or (refine and not kept):
        raise blocks.damaged("a size in its header is out of range")
    centroids = _block(blocks, "float32", count, spec.dim)
    codebooks = _block(blocks, "float32", subvectors, 1 << bits, -(-spec.dim // subvectors))
    quantiser = Quantiser(spec.metric, centroids, codebooks, probing=header["probing"])
    size = quantiser.code_size
    if not 0 <= live <= row_count <= checks.MAX_ROWS or live * (8 + size + kept * spec.row_bytes) > blocks.left:
        raise blocks.damaged(f"it is too short for {live} rows, so it may be truncated")

    vectors = replace(DenseVersion.new(backend, spec, live * kept, vectors_on), row_count=row_count * kept)
    rows, owners, codes = np.empty(live, np.int64), np.empty(live, np.int32), backend.empty((live, size), "uint8")
    done = 0
    while done < live:
        numbers = blocks.read().view(np.int32)
        if not 0 < len(numbers) <= live - done:
            raise blocks.damaged("its blocks do not match its header")
        part, done = slice(done, done + len(numbers)), done + len(numbers)
        rows[part], owners[part] = numbers, _block(blocks, "int32", len(numbers))
        codes[part] = backend.put(_block(blocks, "uint8", len(numbers), size))
        if kept:
            vectors = vectors.append(_block(blocks, spec.dtype, len(numbers), spec.dim), numbers)
    if blocks.left:
        raise blocks.damaged(f"{blocks.left} bytes follow its last block")
    if (np.diff(rows, prepend=-1, append=row_count) <= 0).any() or ((owners < 0) | (owners >= count)).any():
        raise blocks.damaged("a row or list number is repeated or out of range")
    lists = InvertedLists.empty(Coder(backend, quantiser), Deletions.all_but(backend, rows, row_count))
    lists = lists.bulk_load(np.bincount(owners, minlength=count), [(rows, owners, codes)], row_count)
    tuned = Tuned.restored(header["tuned"], lists, rows, owners, kept) if "tuned" in header else None
    if not tuned and (probes, refine) != (default_probes(count), DEFAULT_REFINE * kept):
        tuned = Tuned((), row_count, lists.sizes, lists.sizes)  # it was tuned, but to a recall that cannot be trusted
    return IVFPQVersion(lists, vectors, kept, min(probes, count), refine, tuned)


def _block(blocks: BlockReader, dtype: str, *shape: int) -> NDArray[Any]:
    data, kind = blocks.read(), numpy_dtype(dtype)
    if len(data) != math.prod(shape) * kind.itemsize:
        raise blocks.damaged("its blocks do not match its header")
    return data.view(kind).reshape(shape)
