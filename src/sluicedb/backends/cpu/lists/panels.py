"""Float32 products of a panel, which holds vectors side by side in the lanes of registers, with a few plain vectors."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from sluicedb.backends.cpu.runtime import isa
from sluicedb.host.buffers import empty_aligned
from sluicedb.host.codegen import ArrayAccess, Value, Vector, call, constant_vector, f32, i32, i64, intrinsic, splat

WIDTH = isa.REGISTERS * isa.LANES  # vectors in a panel
GROUP = 4  # plain vectors at a time
FLOATS, INTS = Vector(f32, WIDTH), Vector(i32, WIDTH)


def as_panels(vectors: NDArray[Any]) -> NDArray[np.float32]:
    """[..., count, dim] as [..., panels, dim, WIDTH]. Copies of the last vector fill the last panel."""
    *outer, count, dim = vectors.shape
    panels, full = empty_aligned((*outer, -(-count // WIDTH), dim, WIDTH), np.dtype(np.float32)), count // WIDTH
    across = panels.swapaxes(-1, -2)
    across[..., :full, :, :] = vectors[..., : full * WIDTH, :].reshape(*outer, full, WIDTH, dim)
    across[..., full:, : count % WIDTH, :] = vectors[..., None, full * WIDTH :, :]
    across[..., full:, count % WIDTH :, :] = vectors[..., None, -1:, :]
    return panels


def in_panels(bias: NDArray[np.float32]) -> NDArray[np.float32]:
    """[..., count], with minus infinity for the lanes that fill the last panel."""
    *outer, count = bias.shape
    padded = np.full((*outer, -(-count // WIDTH) * WIDTH), -np.inf, np.float32)
    padded[..., :count] = bias
    return padded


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
        ArrayAccess(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


class _Best:
    """For each lane, the first label with the highest merit so far."""

    def __init__(self, builder: Value) -> None:
        self._builder = builder
        self._places = [
            cgutils.alloca_once_value(builder, each) for each in (INTS(None), constant_vector(FLOATS, -np.inf))
        ]

    def offer(self, label: Value, merits: Value) -> None:
        builder, held = self._builder, self.load()
        better = builder.fcmp_ordered(">", merits, held[1])
        offered = splat(builder, builder.trunc(label, i32), WIDTH), merits
        for place, new, old in zip(self._places, offered, held, strict=True):
            builder.store(builder.select(better, new, old), place)

    def load(self) -> list[Value]:
        return [self._builder.load(place) for place in self._places]


def _reduced(builder: Value, name: str, values: Value) -> Value:
    """Emit the "fmin" or "fmax" of lanes that are not NaN."""
    value = call(builder, f"llvm.vector.reduce.{name}.v{WIDTH}f32", f32, values)
    value.fastmath.add("nnan")
    return value


@intrinsic
def best_centroids(
    _: Value, tile: Value, part: Value, centroids: Value, bias: Value, labels: Value, merits: Value
) -> Value:
    """For a panel of rows [parts, width, WIDTH], the first of a part's centroids with the best product plus bias."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        tile, part, centroids, bias, labels, merits = arrays_of(context, builder, signature, arguments)
        best = _Best(builder)
        with cgutils.for_range_slice(builder, i64(0), centroids.shape[1], i64(GROUP)) as (first, _):
            numbers = [builder.add(first, i64(i)) for i in range(GROUP)]
            plain = [centroids.at(f32, part, number) for number in numbers]
            starts = [splat(builder, bias.load(f32, part, number), WIDTH) for number in numbers]
            sums = _products(builder, tile.at(FLOATS, part), plain, centroids.shape[2], starts)
            for number, total in zip(numbers, sums, strict=True):
                best.offer(number, total)
        for out, values in zip((labels, merits), best.load(), strict=True):
            out.store(values, 0)

    return types.void(tile, types.int64, centroids, bias, labels, merits), generate


@intrinsic
def best_centroid(_: Value, row: Value, part: Value, panels: Value, bias: Value) -> Value:
    """The label that `best_centroids` gives, from the same sums, for one row [parts, width] and panels of centroids."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        row, part, panels, bias = arrays_of(context, builder, signature, arguments)
        best = _Best(builder)
        with cgutils.for_range(builder, panels.shape[1]) as loop:
            first, panel = builder.mul(loop.index, i64(WIDTH)), panels.at(FLOATS, part, loop.index)
            start = bias.load(FLOATS, part, first)
            best.offer(first, _products(builder, panel, [row.at(f32, part)], panels.shape[2], [start])[0])
        firsts, merits = best.load()
        top = builder.fcmp_ordered("==", merits, splat(builder, _reduced(builder, "fmax", merits), WIDTH))
        labels = builder.select(top, builder.add(firsts, INTS(list(range(WIDTH)))), constant_vector(INTS, 2**31 - 1))
        return call(builder, f"llvm.vector.reduce.smin.v{WIDTH}i32", i32, labels)

    return types.int32(row, types.int64, panels, bias), generate


@intrinsic
def rank_panel(_: Value, panels: Value, panel: Value, bias: Value, queries: Value, query: Value, out: Value) -> Value:
    """Fill `out` [GROUP, WIDTH] for one panel of centroids and the queries from `query` on."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        panels, panel, bias, queries, query, out = arrays_of(context, builder, signature, arguments)
        numbers, column = [builder.add(query, i64(i)) for i in range(GROUP)], builder.mul(panel, i64(WIDTH))
        plain = [queries.at(f32, number) for number in numbers]
        sums = _products(builder, panels.at(FLOATS, panel), plain, panels.shape[1], [FLOATS(None)] * GROUP)
        for member, total in enumerate(sums):
            out.store(builder.fadd(total, bias.load(FLOATS, column)), member)

    return types.void(panels, types.int64, bias, queries, types.int64, out), generate


@intrinsic
def ranks_above(_: Value, ranks: Value, member: Value, floor: Value) -> Value:
    """A bit for each of a query's ranks in a panel that is above `floor`, or for all if that is NaN."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        ranks, member, floor = arrays_of(context, builder, signature, arguments)
        flags = builder.fcmp_unordered(">", ranks.load(FLOATS, member), splat(builder, floor, WIDTH))
        return builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), i64)

    return types.int64(ranks, types.int64, types.float32), generate


@intrinsic
def tabulate(_: Value, panels: Value, part: Value, queries: Value, query: Value, out: Value) -> Value:
    """Fill `out[part]` with the products of a subvector and its codewords. Returns the lowest and the highest."""
    result = types.UniTuple(types.float32, 2)

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        panels, part, queries, query, out = arrays_of(context, builder, signature, arguments)
        width = panels.shape[2]
        ends = {
            name: (test, cgutils.alloca_once_value(builder, constant_vector(FLOATS, float(start))))
            for name, test, start in (("fmin", "<", "inf"), ("fmax", ">", "-inf"))
        }
        with cgutils.for_range(builder, panels.shape[1]) as loop:
            plain = [queries.at(f32, query, builder.mul(part, width))]
            (total,) = _products(builder, panels.at(FLOATS, part, loop.index), plain, width, [FLOATS(None)])
            out.store(total, part, builder.mul(loop.index, i64(WIDTH)))
            for test, end in ends.values():
                held = builder.load(end)
                builder.store(builder.select(builder.fcmp_ordered(test, total, held), total, held), end)
        folded = [_reduced(builder, name, builder.load(ends[name][1])) for name in ends]
        return context.make_tuple(builder, result, folded)

    return result(panels, types.int64, queries, types.int64, out), generate
