"""Vector loops over a range of a 1-D array, and the ones that read it as keys. See `protocol.Order`."""

from collections.abc import Callable

import numpy as np
from numba import types
from numba.core import cgutils

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.memory import require
from sluicedb.host.jit import Addresses, Value, Vector, call, filled, i16, i32, i64, intrinsic, splat

LANES = 16


def packed(array: Array) -> Array:
    """A C-ordered, aligned NumPy array in the machine's byte order. It is a copy only if it has to be."""
    array = to_numpy(array)
    if (flags := array.flags).c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    require(array.nbytes, "a contiguous copy of the input", "pass a part of it at a time")
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def each_vector(builder: Value, start: Value, stop: Value, body: Callable[[Value, Value], None]) -> None:
    """Emit `body(position, live)` for each LANES items. `live` is None, or a mask for the last few."""
    left = builder.and_(builder.sub(stop, start), i64(LANES - 1))
    whole = builder.sub(stop, left)
    with cgutils.for_range_slice(builder, start, whole, i64(LANES)) as (position, _):
        body(position, None)
    with builder.if_then(builder.icmp_signed("!=", left, i64(0))):
        body(whole, first_lanes(builder, left, LANES))


def first_lanes(builder: Value, count: Value, lanes: int) -> Value:
    numbers = Vector(i32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, i32), lanes))


def load(context: Value, builder: Value, kind: Value, array: Value, position: Value, live: Value) -> Value:
    """LANES items, with zeros where they are not live."""
    vector, addresses = Vector(context.get_data_type(kind.dtype), LANES), Addresses(context, builder, kind, array)
    return addresses.load(vector, position) if live is None else addresses.load_where(live, vector, position)


def _keys(
    context: Value, builder: Value, kind: Value, array: Value, order: Value, position: Value, live: Value
) -> Value:
    bits = load(context, builder, kind, array, position, live)
    item = bits.type.element
    infinity, flip = (splat(builder, builder.trunc(part, item), LANES) for part in cgutils.unpack_tuple(builder, order))
    sign, magnitude = filled(bits.type, -(1 << item.width - 1)), filled(bits.type, (1 << item.width - 1) - 1)
    split = builder.select(builder.icmp_signed("==", infinity, magnitude), sign, bits.type(None))
    keys = builder.xor(builder.select(builder.icmp_signed("<", bits, split), builder.sub(sign, bits), bits), flip)
    number = builder.icmp_signed("<=", builder.and_(bits, magnitude), infinity)
    return builder.select(number if live is None else builder.and_(number, live), keys, sign)


def _narrowed(builder: Value, value: Value, vector: Value) -> Value:
    return splat(builder, builder.trunc(value, vector.type.element), LANES)


@intrinsic
def store_keys(_: Value, x: Value, start: Value, stop: Value, order: Value, out: Value) -> Value:
    """Write the keys of a range to the front of `out`, which has room for LANES more."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        def body(position: Value, live: Value) -> None:
            keys = _keys(context, builder, x, arguments[0], arguments[3], position, live)
            Addresses(context, builder, out, arguments[4]).store(keys, builder.sub(position, arguments[1]))

        each_vector(builder, arguments[1], arguments[2], body)

    return types.void(x, types.int64, types.int64, order, out), generate


@intrinsic
def peak(_: Value, x: Value, start: Value, stop: Value, order: Value) -> Value:
    """The highest key in a range."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        item = context.get_data_type(x.dtype)
        best = cgutils.alloca_once_value(builder, filled(Vector(item, LANES), -(1 << item.width - 1)))

        def body(position: Value, live: Value) -> None:
            keys, held = _keys(context, builder, x, arguments[0], arguments[3], position, live), builder.load(best)
            builder.store(builder.select(builder.icmp_signed(">", keys, held), keys, held), best)

        each_vector(builder, arguments[1], arguments[2], body)
        return builder.sext(call(builder, f"llvm.vector.reduce.smax.v{LANES}{item}", item, builder.load(best)), i64)

    return types.int64(x, types.int64, types.int64, order), generate


@intrinsic
def count_above(_: Value, keys: Value, count: Value, pivot: Value) -> Value:
    """How many of the first `count` keys exceed a pivot."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        total = cgutils.alloca_once_value(builder, i64(0))

        def body(position: Value, live: Value) -> None:
            some = load(context, builder, keys, arguments[0], position, live)
            above = builder.icmp_signed(">", some, _narrowed(builder, arguments[2], some))
            flags = builder.bitcast(above if live is None else builder.and_(above, live), i16)
            builder.store(builder.add(builder.load(total), builder.ctpop(builder.zext(flags, i64))), total)

        each_vector(builder, i64(0), arguments[1], body)
        return builder.load(total)

    return types.int64(keys, types.int64, types.int64), generate


@intrinsic
def reaching(_: Value, keys: Value, start: Value, stop: Value, floor: Value) -> Value:
    """A bit for each key that reaches a floor, in a range of at most 64."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        word = cgutils.alloca_once_value(builder, i64(0))

        def body(position: Value, live: Value) -> None:
            some = load(context, builder, keys, arguments[0], position, live)
            reach = builder.icmp_signed(">=", some, _narrowed(builder, arguments[3], some))
            flags = builder.zext(builder.bitcast(reach if live is None else builder.and_(reach, live), i16), i64)
            builder.store(
                builder.or_(builder.load(word), builder.shl(flags, builder.sub(position, arguments[1]))), word
            )

        each_vector(builder, arguments[1], arguments[2], body)
        return builder.load(word)

    return types.int64(keys, types.int64, types.int64, types.int64), generate
