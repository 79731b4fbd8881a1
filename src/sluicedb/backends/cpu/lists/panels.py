"""Float32 products of a panel, which holds vectors side by side in the lanes of registers, with a few plain vectors."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from sluicedb.backends.cpu import isa
from sluicedb.backends.cpu.jit import Addresses, Value, Vector, call, f32, filled, i32, i64, intrinsic, splat
from sluicedb.backends.cpu.memory import aligned

WIDTH = isa.REGISTERS * isa.LANES  # vectors in a panel
GROUP = 4  # plain vectors at a time
FLOATS, INTS = Vector(f32, WIDTH), Vector(i32, WIDTH)


def as_panels(vectors: NDArray[Any]) -> NDArray[np.float32]:
    """[..., count, dim] as [..., panels, dim, WIDTH]. Copies of the last vector fill the last panel."""
    *outer, count, dim = vectors.shape
    panels = aligned((*outer, -(-count // WIDTH), dim, WIDTH), np.dtype(np.float32))
    whole = vectors[..., np.arange(panels.shape[-3] * WIDTH).clip(None, count - 1), :]
    panels[...] = whole.reshape(*outer, -1, WIDTH, dim).swapaxes(-1, -2)
    return panels


def _products(builder: Value, panel: Value, plain: list[Value], dim: Value, starts: list[Value]) -> list[Value]:
    """Emit `start + panel · vector` for the plain vector at each address."""
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, dim) as loop:
        line = builder.load(builder.gep(panel, [loop.index]), align=4)
        for address, total in zip(plain, sums, strict=True):
            factor = splat(builder, builder.load(builder.gep(address, [loop.index])), WIDTH)
            builder.store(call(builder, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, line, factor, builder.load(total)), total)
    return [builder.load(total) for total in sums]


def arrays_of(context: Value, builder: Value, signature: Value, arguments: Value) -> list[Value]:
    """The arguments, with `Addresses` in place of arrays."""
    return [
        Addresses(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


@intrinsic
def best_centroids(
    _: Value, tile: Value, part: Value, centroids: Value, bias: Value, labels: Value, merits: Value
) -> Value:
    """For a panel of rows [parts, width, WIDTH], the first of a part's centroids with the best product plus bias."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        tile, part, centroids, bias, labels, merits = arrays_of(context, builder, signature, arguments)
        best = cgutils.alloca_once_value(builder, filled(FLOATS, float("-inf")))
        label = cgutils.alloca_once_value(builder, INTS(None))
        with cgutils.for_range_slice(builder, i64(0), centroids.shape[1], i64(GROUP)) as (first, _):
            numbers = [builder.add(first, i64(i)) for i in range(GROUP)]
            plain = [centroids.at(f32, part, number) for number in numbers]
            starts = [splat(builder, bias.load(f32, part, number), WIDTH) for number in numbers]
            sums = _products(builder, tile.at(FLOATS, part), plain, centroids.shape[2], starts)
            for number, total in zip(numbers, sums, strict=True):
                better = builder.fcmp_ordered(">", total, builder.load(best))
                builder.store(builder.select(better, total, builder.load(best)), best)
                mine = splat(builder, builder.trunc(number, i32), WIDTH)
                builder.store(builder.select(better, mine, builder.load(label)), label)
        labels.store(builder.load(label), 0)
        merits.store(builder.load(best), 0)

    return types.void(tile, types.int64, centroids, bias, labels, merits), generate


@intrinsic
def rank_panel(_: Value, panels: Value, panel: Value, bias: Value, queries: Value, query: Value, out: Value) -> Value:
    """Fill in `out` [queries, lists] for one panel of centroids and GROUP queries."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        panels, panel, bias, queries, query, out = arrays_of(context, builder, signature, arguments)
        numbers, column = [builder.add(query, i64(i)) for i in range(GROUP)], builder.mul(panel, i64(WIDTH))
        plain = [queries.at(f32, number) for number in numbers]
        sums = _products(builder, panels.at(FLOATS, panel), plain, panels.shape[1], [FLOATS(None)] * GROUP)
        for number, total in zip(numbers, sums, strict=True):
            out.store(builder.fadd(total, bias.load(FLOATS, column)), number, column)

    return types.void(panels, types.int64, bias, queries, types.int64, out), generate


@intrinsic
def tabulate(_: Value, panels: Value, part: Value, queries: Value, query: Value, out: Value) -> Value:
    """Fill `out[part]` with the products of a subvector and its codewords. Returns the lowest and the highest."""
    result = types.UniTuple(types.float32, 2)

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        panels, part, queries, query, out = arrays_of(context, builder, signature, arguments)
        width = panels.shape[2]
        ends = {
            name: (test, cgutils.alloca_once_value(builder, filled(FLOATS, float(start))))
            for name, test, start in (("fmin", "<", "inf"), ("fmax", ">", "-inf"))
        }
        with cgutils.for_range(builder, panels.shape[1]) as loop:
            plain = [queries.at(f32, query, builder.mul(part, width))]
            (total,) = _products(builder, panels.at(FLOATS, part, loop.index), plain, width, [FLOATS(None)])
            out.store(total, part, builder.mul(loop.index, i64(WIDTH)))
            for test, end in ends.values():
                held = builder.load(end)
                builder.store(builder.select(builder.fcmp_ordered(test, total, held), total, held), end)
        folded = [
            call(builder, f"llvm.vector.reduce.{name}.v{WIDTH}f32", f32, builder.load(ends[name][1])) for name in ends
        ]
        for value in folded:
            value.fastmath.add("nnan")
        return context.make_tuple(builder, result, folded)

    return result(panels, types.int64, queries, types.int64, out), generate
