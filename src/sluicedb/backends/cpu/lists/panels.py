"""Float32 dot products of many vectors with a few, for k-means, the coarse search and the lookup tables.

The many are transposed into *panels*: a panel is [dim, PANEL], so that PANEL vectors lie side by side in the lanes of a
few registers. Each component of one of the few is then broadcast and multiplied with a whole row of the panel.
"""

import numpy as np
from numba.core import cgutils
from numpy.typing import NDArray

from sluicedb.backends.cpu.runtime import isa
from sluicedb.core.sizes import cdiv
from sluicedb.host import codegen
from sluicedb.host.buffers import FLOAT32, empty_aligned
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Value, call, constant_vector, emitter, f32, i64, splat

PANEL = isa.REGISTERS * isa.LANES  # vectors in a panel
GROUP = 4  # vectors that are multiplied with a panel at a time
FLOATS, INTS = codegen.Vector(f32, PANEL), codegen.Vector(codegen.i32, PANEL)


def as_panels(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Transpose [..., count, dim] into [..., panels, dim, PANEL]. Copies of the last vector fill the last panel."""
    *outer, count, dim = vectors.shape
    panels, full = empty_aligned((*outer, cdiv(count, PANEL), dim, PANEL), FLOAT32), count // PANEL
    by_vector = panels.swapaxes(-1, -2)
    by_vector[..., :full, :, :] = vectors[..., : full * PANEL, :].reshape(*outer, full, PANEL, dim)
    by_vector[..., full:, : count % PANEL, :] = vectors[..., None, full * PANEL :, :]
    by_vector[..., full:, count % PANEL :, :] = vectors[..., None, -1:, :]
    return panels


def pad_bias(bias: NDArray[np.float32]) -> NDArray[np.float32]:
    """Pad [..., count] to whole panels with minus infinity, so that the copies that fill the last panel never win."""
    *outer, count = bias.shape
    padded = np.full((*outer, cdiv(count, PANEL) * PANEL), -np.inf, np.float32)
    padded[..., :count] = bias
    return padded


def _products(builder: Builder, panel: Value, vectors: list[Value], dim: Value, starts: list[Value]) -> list[Value]:
    """Emit `start + panel · vector` for the vector at each of some addresses."""
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, dim) as loop:
        line = builder.load(builder.gep(panel, [loop.index]), align=4)
        for address, total in zip(vectors, sums, strict=True):
            factor = splat(builder, builder.load(builder.gep(address, [loop.index])), PANEL)
            builder.store(call(builder, f"llvm.fmuladd.v{PANEL}f32", FLOATS, line, factor, builder.load(total)), total)
    return [builder.load(total) for total in sums]


class _RunningArgmax:
    """Emits code that keeps, in each lane, the highest score so far and the first label that had it."""

    def __init__(self, builder: Builder) -> None:
        self._builder, starts = builder, (INTS(None), constant_vector(FLOATS, -np.inf))
        self._variables = [cgutils.alloca_once_value(builder, start) for start in starts]

    def offer(self, label: Value, scores: Value) -> None:
        builder, (old_labels, old_scores) = self._builder, self.labels_and_scores()
        better = builder.fcmp_ordered(">", scores, old_scores)
        labels = splat(builder, builder.trunc(label, codegen.i32), PANEL)
        for variable, new, old in zip(self._variables, (labels, scores), (old_labels, old_scores), strict=True):
            builder.store(builder.select(better, new, old), variable)

    def labels_and_scores(self) -> list[Value]:
        return [self._builder.load(variable) for variable in self._variables]


def _reduce(builder: Builder, operation: str, values: Value) -> Value:
    """Emit the "fmin" or the "fmax" of lanes that are known not to be NaN."""
    value = call(builder, f"llvm.vector.reduce.{operation}.v{PANEL}f32", f32, values)
    value.fastmath.add("nnan")
    return value


@emitter
def label_panel(
    builder: Builder, rows: ArrayAccess, part: Int64, centroids: ArrayAccess, bias: ArrayAccess, labels: ArrayAccess,
    scores: ArrayAccess,
) -> None:  # fmt: skip
    """For each row of the panel `rows[part]`, find the first of `centroids[part]` with the highest product plus bias.

    The number of centroids is a multiple of GROUP. `labels` and `scores` are [PANEL].
    """
    best = _RunningArgmax(builder)
    with cgutils.for_range_slice(builder, i64(0), centroids.shape[1], i64(GROUP)) as (first, _):
        numbers = [builder.add(first, i64(i)) for i in range(GROUP)]
        vectors = [centroids.at(f32, part, number) for number in numbers]
        starts = [splat(builder, bias.load(f32, part, number), PANEL) for number in numbers]
        sums = _products(builder, rows.at(FLOATS, part), vectors, centroids.shape[2], starts)
        for number, total in zip(numbers, sums, strict=True):
            best.offer(number, total)
    for out, values in zip((labels, scores), best.labels_and_scores(), strict=True):
        out.store(values, 0)


@emitter
def label_row(builder: Builder, row: ArrayAccess, part: Int64, panels: ArrayAccess, bias: ArrayAccess) -> Int64:
    """The label that `label_panel` gives, from the same sums, for one row [parts, width] and panels of centroids."""
    best = _RunningArgmax(builder)
    with cgutils.for_range(builder, panels.shape[1]) as loop:
        first, panel = builder.mul(loop.index, i64(PANEL)), panels.at(FLOATS, part, loop.index)
        start = bias.load(FLOATS, part, first)
        best.offer(first, _products(builder, panel, [row.at(f32, part)], panels.shape[2], [start])[0])
    firsts, scores = best.labels_and_scores()
    is_best = builder.fcmp_ordered("==", scores, splat(builder, _reduce(builder, "fmax", scores), PANEL))
    labels = builder.select(is_best, builder.add(firsts, INTS(list(range(PANEL)))), constant_vector(INTS, 2**31 - 1))
    return builder.sext(call(builder, f"llvm.vector.reduce.smin.v{PANEL}i32", codegen.i32, labels), i64)


@emitter
def score_panel(
    builder: Builder, panels: ArrayAccess, panel: Int64, bias: ArrayAccess, queries: ArrayAccess, first: Int64,
    out: ArrayAccess,
) -> None:  # fmt: skip
    """Fill `out` [GROUP, PANEL] with the products plus bias of one panel of centroids and the queries from `first`."""
    vectors = [queries.at(f32, builder.add(first, i64(i))) for i in range(GROUP)]
    sums = _products(builder, panels.at(FLOATS, panel), vectors, panels.shape[1], [FLOATS(None)] * GROUP)
    for i, total in enumerate(sums):
        out.store(builder.fadd(total, bias.load(FLOATS, builder.mul(panel, i64(PANEL)))), i)


@emitter
def lanes_above(builder: Builder, scores: ArrayAccess, row: Int64, threshold: codegen.Float32) -> Int64:
    """A bit for each of `scores[row]` that is above `threshold`, or for all of them if that is NaN."""
    flags = builder.fcmp_unordered(">", scores.load(FLOATS, row), splat(builder, threshold, PANEL))
    return codegen.mask_bits(builder, flags)


@emitter
def fill_table(
    builder: Builder, panels: ArrayAccess, part: Int64, queries: ArrayAccess, q: Int64, out: ArrayAccess
) -> codegen.Float32Pair:
    """Fill `out[part]` with the products of a subvector of query q and its codewords. Returns their min and max."""
    width = panels.shape[2]
    lowest, highest = (cgutils.alloca_once_value(builder, constant_vector(FLOATS, end)) for end in (np.inf, -np.inf))
    with cgutils.for_range(builder, panels.shape[1]) as loop:
        subvector = queries.at(f32, q, builder.mul(part, width))
        (total,) = _products(builder, panels.at(FLOATS, part, loop.index), [subvector], width, [FLOATS(None)])
        out.store(total, part, builder.mul(loop.index, i64(PANEL)))
        for comparison, end in (("<", lowest), (">", highest)):
            held = builder.load(end)
            builder.store(builder.select(builder.fcmp_ordered(comparison, total, held), total, held), end)
    ends = _reduce(builder, "fmin", builder.load(lowest)), _reduce(builder, "fmax", builder.load(highest))
    return cgutils.pack_array(builder, ends)
