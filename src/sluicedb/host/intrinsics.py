"""Atomics, prefetches, bit counts and arrays on the stack, which Numba does not offer on the CPU."""

import functools
import math

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sluicedb.host.buffers import LINE
from sluicedb.host.jit import Addresses, Value, Vector, call, i1, i8, i32, i64, intrinsic


@intrinsic
def fetch_add(_: Value, counter: Value, step: Value) -> Value:
    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        address = Addresses(context, builder, counter, arguments[0]).at(i64)
        return builder.atomic_rmw("add", address, arguments[1], "monotonic")

    return types.int64(counter, types.int64), generate


@intrinsic
def exchange(_: Value, array: Value, position: Value, value: Value) -> Value:
    """Swap a value into an int64 array, with the ordering that taking or releasing a lock needs."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        address = Addresses(context, builder, array, arguments[0]).at(i64, arguments[1])
        return builder.atomic_rmw("xchg", address, arguments[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate


def hint(builder: Value, address: Value) -> None:
    """Emit a prefetch for reading. The address need not be valid."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, i32(0), i32(2), i32(1))


@intrinsic
def prefetch(_: Value, array: Value, row: Value, byte: Value) -> Value:
    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        address = builder.gep(Addresses(context, builder, array, arguments[0]).at(i8, arguments[1]), [arguments[2]])
        hint(builder, address)

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def lowest_bit(_: Value, word: Value) -> Value:
    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return builder.cttz(arguments[0], i1(0))

    return types.int64(types.int64), generate


@intrinsic
def pack_flags(_: Value, flags: Value, start: Value) -> Value:
    """64 booleans as the bits of a word."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        values = Addresses(context, builder, flags, arguments[0]).load(Vector(i8, 64), arguments[1])
        return builder.bitcast(builder.icmp_unsigned("!=", values, values.type(None)), i64)

    return types.int64(flags, types.int64), generate


def _array_at(context: Value, builder: Value, kind: Value, data: Value, shape: list[Value]) -> Value:
    item, array = context.get_data_type(kind.dtype), context.make_array(kind)(context, builder)
    size = i64(context.get_abi_sizeof(item))
    strides = [functools.reduce(builder.mul, shape[axis + 1 :], size) for axis in range(len(shape))]
    start = builder.bitcast(data, item.as_pointer())
    context.populate_array(array, data=start, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


def on_stack(dtype: Value, *shape: int) -> Value:
    """An intrinsic that makes an uninitialised array, which lasts until its caller returns."""
    kind = types.Array(dtype, len(shape), "C")

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        data = cgutils.alloca_once(builder, context.get_data_type(dtype), math.prod(shape))
        data.align = LINE
        return _array_at(context, builder, kind, data, [i64(length) for length in shape])

    return intrinsic(lambda _: (kind(), generate))


@intrinsic
def viewed(_: Value, array: Value, dtype: Value) -> Value:
    """As `array.view(dtype)` for a contiguous 1-D array, which takes Numba far longer to compile."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        given = context.make_array(array)(context, builder, arguments[0])
        length = builder.udiv(builder.mul(given.nitems, i64(array.dtype.bitwidth)), i64(kind.dtype.bitwidth))
        return _array_at(context, builder, kind, given.data, [length])

    return kind(array, dtype), generate
