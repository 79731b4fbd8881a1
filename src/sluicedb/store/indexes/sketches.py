"""Store the CPU's sketches as sections of a segment's file, and map them again.

Sketches are derived data. A release that changes their layout or meaning raises `VERSION`, and older segments are then
sketched again from their vectors, in memory.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import ALIGN, Sketch
from sluicedb.core.bounds import Tier
from sluicedb.core.files.sections import SectionFile, SectionWriter
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.mapped import StoredSketches, sketch_in_chunks

VERSION = 1
CHUNK_COMPONENTS = 2**22


def write(out: SectionWriter, vectors: NDArray[Any], spec: VectorSpec) -> dict[str, Any]:
    """Write the sketches of one or more vectors in bounded memory. Returns the `sketch` entry of the file's footer."""
    capacity = _capacity(len(vectors))
    step = min(capacity, _capacity(CHUNK_COMPONENTS // spec.dim))
    for start, chunk in zip(range(0, capacity, step), sketch_in_chunks(vectors, spec, step), strict=True):
        if not start:
            out.add_arrays({"sketch/centre": chunk.centre})
        for name, buffer in _sections(chunk):
            by_row = buffer.reshape(step, -1)
            if not start:
                out.reserve(name, capacity * by_row[0].nbytes)
            out.fill(name, start * by_row[0].nbytes, by_row[: capacity - start])
    ratios = {str(int(tier)): sketch.ratio for tier, sketch in chunk.sketches.items()}
    return {"version": VERSION, "centre_norm": chunk.centre_norm, "ratios": ratios}


def read(file: SectionFile, spec: VectorSpec, low_memory: bool) -> StoredSketches | None:
    """Map a segment's sketches. Returns None if they are of another version.

    With `low_memory`, the int4 tier is left out: it passes many candidates, and each may cost a read from the disk.
    """
    header, capacity, sketches = file.header.get("sketch", {}), _capacity(file.header["rows"]), {}
    if header.get("version") != VERSION:
        return None

    def floats(name: str) -> NDArray[np.float32]:
        return file.read(f"sketch/{name}").view(np.float32).reshape(capacity)

    for bits, ratio in header["ratios"].items():
        if (tier := Tier(int(bits))) != Tier.INT4 or not low_memory:
            shape = choose("cpu")[0].code_shape(capacity, spec.dim, tier)
            codes = file.read(f"sketch/{bits}/codes").view(np.int8).reshape(shape)
            sketches[tier] = Sketch(codes, floats(f"{bits}/scale"), floats(f"{bits}/error"), ratio)
    centre = file.read("sketch/centre").view(np.float64).reshape(spec.dim)
    return StoredSketches(floats("norms"), centre, header["centre_norm"], floats("lean"), sketches)


def _capacity(count: int) -> int:
    return cdiv(count, ALIGN) * ALIGN


def _sections(stored: StoredSketches) -> Iterator[tuple[str, NDArray[Any]]]:
    """The arrays that have an entry for each row, under their names in the file. "lean" is the bias."""
    yield "sketch/norms", stored.norms
    yield "sketch/lean", stored.bias
    for tier, sketch in stored.sketches.items():
        for name, array in ("codes", sketch.codes), ("scale", sketch.scale), ("error", sketch.error):
            yield f"sketch/{int(tier)}/{name}", array
