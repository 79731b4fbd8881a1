"""Store the CPU's sketches beside a segment's vectors, and search them where they lie.

They are derived data. A release that changes their layout or meaning raises `VERSION`, and sketches older segments
again from their vectors.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.backends.protocols.backend import ALIGN, Backend, Sketch, Table
from sluicedb.core.bounds import Tier
from sluicedb.core.files.sections import SectionFile, SectionWriter
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.planner import Planner
from sluicedb.dense.sketches import SAMPLE_ROWS, add_sketches
from sluicedb.dense.version import DenseVersion

VERSION = 1
CHUNK_COMPONENTS = 2**22


def write(sections: SectionWriter, vectors: NDArray[Any], spec: VectorSpec) -> dict[str, Any]:
    """Sketch a chunk at a time, and return what the segment's header must say about it."""
    cpu, count = choose("cpu")[0], len(vectors)
    step = min(_capacity(count), _capacity(CHUNK_COMPONENTS // spec.dim))
    table = _frame(cpu, vectors, spec, step)
    with sections.streaming("sketch/centre") as file:
        file.write(table.centre.tobytes())
    for name, buffer in _buffers(table):
        sections.reserve(name, buffer.nbytes // step * _capacity(count))
    for start in range(0, count, step):
        part = vectors[start : start + step]
        if len(part) < step:
            for _, buffer in _buffers(table):
                buffer[:] = 0
        cpu.assign(table.norms[: len(part)], np.sqrt(cpu.squares(part)))
        for tier in table.sketches:
            cpu.sketch(replace(table, vectors=part), tier, 0, len(part))
        for name, buffer in _buffers(table):
            by_row = buffer.reshape(step, -1)
            sections.fill(name, start * by_row[0].nbytes, by_row[: _capacity(len(part))])
    ratios = {str(int(tier)): sketch.ratio for tier, sketch in table.sketches.items()}
    return {"version": VERSION, "centre_norm": table.centre_norm, "ratios": ratios}


def mapped(file: SectionFile, vectors: NDArray[Any], spec: VectorSpec, cramped: bool) -> DenseVersion | None:
    """The segment as the CPU backend searches it, or None if its sketches are of another version.

    If memory is `cramped`, each candidate may cost a read from the disk, and 4 bits let far too many through.
    """
    header, cpu, count = file.header.get("sketch", {}), choose("cpu")[0], len(vectors)
    if header.get("version") != VERSION:
        return None

    def floats(name: str) -> NDArray[np.float32]:
        return file.read(f"sketch/{name}").view(np.float32).reshape(capacity)

    sketches, capacity = {}, _capacity(count)
    for bits, ratio in header["ratios"].items():
        if (tier := Tier(int(bits))) == Tier.INT4 and cramped:
            continue
        codes = file.read(f"sketch/{bits}/codes").view(np.int8).reshape(cpu.code_shape(capacity, spec.dim, tier))
        sketches[tier] = Sketch(codes, floats(f"{bits}/scale"), floats(f"{bits}/error"), ratio)
    table = Table(
        spec, vectors, floats("norms"), np.arange(capacity, dtype=np.int32), np.empty(0, np.int32),
        file.read("sketch/centre").view(np.float64).reshape(spec.dim), header["centre_norm"],
        floats("lean"), sketches,
    )  # fmt: skip
    return DenseVersion(cpu, table, Planner(cpu, table), slots=count, row_count=count)


def _capacity(count: int) -> int:
    return -(-count // ALIGN) * ALIGN


def _frame(cpu: Backend, vectors: NDArray[Any], spec: VectorSpec, capacity: int) -> Table:
    """Zeroed buffers for one chunk, with a centre and ratios that suit all the vectors."""
    picked = np.random.default_rng(0).choice(len(vectors), min(len(vectors), SAMPLE_ROWS, capacity), replace=False)
    rows, norms = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    sample = Table(spec, vectors[picked], norms, rows, rows[:0], np.zeros(spec.dim), bias=norms.copy())
    table = add_sketches(cpu, sample, len(picked))
    for _, buffer in _buffers(table):
        buffer[:] = 0
    return table


def _buffers(table: Table) -> Iterator[tuple[str, NDArray[Any]]]:
    yield "sketch/norms", table.norms
    yield "sketch/lean", table.bias
    for tier, sketch in table.sketches.items():
        for name in ("codes", "scale", "error"):
            yield f"sketch/{int(tier)}/{name}", getattr(sketch, name)
