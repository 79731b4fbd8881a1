"""Store the CPU's sketches as sections of a segment's file or, ordered by list, of a partition's, and map them again.

Sketches are derived data. A release that changes their layout or meaning raises `VERSION`, and older segments are then
sketched again from their vectors, in memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import ALIGN, PLANE, PcaBasis, PcaScales, PcaSketch, PlaneLimits, Sketch, Table
from sluicedb.backends.protocols.partition import OrderedSketch
from sluicedb.core.bounds import Tier
from sluicedb.core.files.sections import SectionFile, SectionWriter
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.mapped import StoredSketches, sketch_in_chunks
from sluicedb.partition.lists import copy_sketch, empty_copy

VERSION = 2
READABLE = (1, VERSION)  # the first has no PCA sketch, and so always has the 8-bit one
CHUNK_COMPONENTS = 2**22

Section = tuple[str, NDArray[Any]]


def write(out: SectionWriter, vectors: NDArray[Any], spec: VectorSpec, only: Tier | None = None) -> dict[str, Any]:
    """Write the sketches of one or more vectors in bounded memory. Returns the `sketch` entry of the file's footer."""
    capacity = _capacity(len(vectors))
    step = min(capacity, _capacity(CHUNK_COMPONENTS // spec.dim))
    for start, chunk in zip(range(0, capacity, step), sketch_in_chunks(vectors, spec, step, only), strict=True):
        if not start:
            out.add_arrays({"sketch/centre": chunk.centre})
        _write_chunk(out, [("sketch/norms", chunk.norms[None]), *_sections(chunk)], start, step, capacity)
    ratios = {str(int(tier)): sketch.ratio for tier, sketch in chunk.sketches.items()}
    header = {"version": VERSION, "centre_norm": chunk.centre_norm, "ratios": ratios}
    if chunk.pca:
        basis = chunk.pca.basis
        out.add_arrays({"sketch/pca/matrix": basis.matrix, "sketch/pca/limits": basis.limits})
        tiers = [[int(tier), planes, basis.tail_shares[tier]] for tier, planes in basis.planes.items()]
        header["pca"] = {"scales": basis.scales._asdict(), "tiers": tiers}
    return header


def is_old(file: SectionFile) -> bool:
    """Whether a file has sketches of an earlier version."""
    return bool(file.header.get("sketch", {}).get("version", VERSION) < VERSION)


def write_ordered(out: SectionWriter, table: Table, slots: NDArray[np.int32]) -> list[int]:
    """Write the copy of a CPU table's sketch that a partition probes, in the order of `slots`. Returns its tiers."""
    cpu, capacity = choose("cpu")[0], _capacity(len(slots)) + ALIGN  # the CPU reads a whole tile from any position
    step = min(capacity, _capacity(CHUNK_COMPONENTS // table.spec.dim))
    copy, tiers = empty_copy(cpu, table, step)
    for start in range(0, capacity, step):
        some = slots[start : start + step]
        for buffer in copy.sketch_buffers if len(some) < step else ():  # the padding is stored too
            buffer[:] = 0
        copy_sketch(cpu, table, OrderedSketch(copy, tiers, some, None, None), 0, len(some))
        _write_chunk(out, _sections(copy), start, step, capacity)
    return [int(tier) for tier in tiers]


def _write_chunk(out: SectionWriter, arrays: Iterable[Section], start: int, step: int, capacity: int) -> None:
    """Write `step` rows of each array, from row `start` of a section that has `capacity` rows in each plane."""
    for name, planes in arrays:
        row_bytes = planes[0].nbytes // step
        if not start:
            out.reserve(name, len(planes) * capacity * row_bytes)
        for number, plane in enumerate(planes):
            out.fill(name, (number * capacity + start) * row_bytes, plane.reshape(step, -1)[: capacity - start])


def read_ordered(file: SectionFile, table: Table, tiers: tuple[Tier, ...]) -> Table:
    """Map what `write_ordered` wrote for a table."""
    capacity = _capacity(file.header["rows"]) + ALIGN
    if table.pca:
        pca = _read_pca_codes(file, table.pca.basis, table.planes_of(tiers[-1]), capacity)
        return replace(table, pca=pca, sketches={}, bias=None)
    sketch = _read_sketch(file, Tier.INT8, table.sketches[Tier.INT8].ratio, table.spec.dim, capacity)
    return replace(table, sketches={Tier.INT8: sketch}, bias=_floats(file, "lean", capacity))


def read(file: SectionFile, spec: VectorSpec, low_memory: bool) -> StoredSketches | None:
    """Map a segment's sketches. Returns None if they are of another version.

    With `low_memory`, only the tightest tier is kept: the others pass more candidates, and each may cost a read from
    the disk.
    """
    header, capacity, sketches = file.header.get("sketch", {}), _capacity(file.header["rows"]), {}
    if header.get("version") not in READABLE:
        return None
    for bits, ratio in header["ratios"].items():
        if (tier := Tier(int(bits))) != Tier.INT4 or not low_memory:
            sketches[tier] = _read_sketch(file, tier, ratio, spec.dim, capacity)
    centre = file.read("sketch/centre").view(np.float64).reshape(spec.dim)
    pca = None
    if "pca" in header and not (low_memory and sketches):
        tiers = header["pca"]["tiers"][-1 if low_memory else 0 :]
        pca = _read_pca(file, PcaScales(**header["pca"]["scales"]), tiers, spec.dim, capacity)
    bias = _floats(file, "lean", capacity) if sketches else None
    return StoredSketches(_floats(file, "norms", capacity), centre, header["centre_norm"], bias, sketches, pca)


def _floats(file: SectionFile, name: str, capacity: int) -> NDArray[np.float32]:
    return file.read(f"sketch/{name}").view(np.float32).reshape(capacity)


def _read_sketch(file: SectionFile, tier: Tier, ratio: float, dim: int, capacity: int) -> Sketch:
    bits, shape = int(tier), choose("cpu")[0].code_shape(capacity, dim, tier)
    codes = None if tier == Tier.BYTES else file.read(f"sketch/{bits}/codes").view(np.int8).reshape(shape)
    return Sketch(codes, _floats(file, f"{bits}/scale", capacity), _floats(file, f"{bits}/error", capacity), ratio)


def _read_pca(file: SectionFile, scales: PcaScales, tiers: list[Any], dim: int, capacity: int) -> PcaSketch:
    """Each of `tiers` has a tier's value, its number of planes and its tail's share."""
    basis = PcaBasis(
        matrix=file.read("sketch/pca/matrix").view(np.float32).reshape(-1, dim + 1, PLANE),
        limits=file.read("sketch/pca/limits").view(np.float64).reshape(-1, len(PlaneLimits._fields)),
        scales=scales,
        planes={Tier(tier): planes for tier, planes, _ in tiers},
        tail_shares={Tier(tier): share for tier, _, share in tiers},
    )
    return _read_pca_codes(file, basis, len(basis.matrix), capacity)


def _read_pca_codes(file: SectionFile, basis: PcaBasis, planes: int, capacity: int) -> PcaSketch:
    codes = file.read("sketch/pca/codes").view(np.int8).reshape(planes, capacity, PLANE)
    return PcaSketch(basis, codes, file.read("sketch/pca/outliers").reshape(capacity))


def _capacity(count: int) -> int:
    return cdiv(count, ALIGN) * ALIGN


def _sections(stored: StoredSketches | Table) -> Iterator[Section]:
    """The sketches' arrays that have an entry for each row, under their names in the file. "lean" is the bias.

    Each has a first axis of planes, of which only the PCA sketch's codes have more than one.
    """
    if stored.bias is not None:
        yield "sketch/lean", stored.bias[None]
    for tier, sketch in stored.sketches.items():
        for name, array in ("codes", sketch.codes), ("scale", sketch.scale), ("error", sketch.error):
            if array is not None:
                yield f"sketch/{int(tier)}/{name}", array[None]
    if stored.pca:
        yield "sketch/pca/codes", stored.pca.codes
        yield "sketch/pca/outliers", stored.pca.outliers[None]
