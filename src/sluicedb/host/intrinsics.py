"""Operations for kernels that Numba does not offer on the CPU: atomics, prefetches, bit masks and stack arrays."""

import functools
import math
from typing import Annotated

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model

from sluicedb.host import codegen
from sluicedb.host.buffers import CACHE_LINE
from sluicedb.host.codegen import ArrayAccess, Boolean, Builder, Float64, Int64, Value, Vector, emitter, i8, i64

UNTOUCHED = -(2**63)  # the bits of -0.0, which marks a float64 sum that nothing has been added to


class _Claims(types.SimpleIteratorType):  # type: ignore[misc]
    """The Numba type of what `claims` returns. A value is three int64: the cursor's address, the stop and the step."""


register_model(_Claims)(lambda manager, _: models.UniTupleModel(manager, types.UniTuple(types.int64, 3)))
Claims = Annotated[Value, _Claims("claims", types.int64)]


@emitter
def claims(builder: Builder, cursor: ArrayAccess, stop: Int64, step: Int64) -> Claims:
    """Iterate over those numbers of `range(0, stop, step)` that this thread claims from the cursor of `threads`.

    Each step of the loop adds to the cursor atomically, so every number goes to just one of the threads that share it.
    """
    return cgutils.pack_array(builder, [builder.ptrtoint(cursor.at(i64), i64), stop, step])


@lower_builtin("iternext", _Claims)  # type: ignore[untyped-decorator]
def _next_claim(context: Value, builder: Builder, signature: Value, arguments: Value) -> Value:
    """Emit one step of a loop over `claims`: the next number, and whether it is below the stop."""
    address, stop, step = cgutils.unpack_tuple(builder, arguments[0])
    number = builder.atomic_rmw("add", builder.inttoptr(address, i64.as_pointer()), step, "monotonic")
    return cgutils.make_anonymous_struct(builder, [number, builder.icmp_signed("<", number, stop)])


@emitter
def fetch_add(builder: Builder, counter: ArrayAccess, step: Int64) -> Int64:
    """Atomically add to the first item of an int64 array, and return the value that it had."""
    return builder.atomic_rmw("add", counter.at(i64), step, "monotonic")


@emitter
def atomic_load(builder: Builder, array: ArrayAccess, position: Int64) -> Int64:
    """An item of an int64 array as it is now. A plain read may be moved out of a loop that waits for it to change."""
    return builder.load_atomic(array.at(i64, position), "monotonic", 8)


@emitter
def atomic_exchange(builder: Builder, array: ArrayAccess, position: Int64, value: Int64) -> Int64:
    """Swap a value into an int64 array, with the memory ordering that taking or releasing a lock needs."""
    return builder.atomic_rmw("xchg", array.at(i64, position), value, "acq_rel")


@emitter
def pause(builder: Builder) -> None:
    """Tell the processor that this thread is spinning, so that it leaves more of a shared core to the other thread."""
    if builder.module.triple.startswith("x86"):
        codegen.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif builder.module.triple.startswith(("aarch64", "arm64")):
        codegen.call(builder, "llvm.aarch64.hint", ir.VoidType(), codegen.i32(1))  # `yield`


@emitter
def prefetch(builder: Builder, array: ArrayAccess, row: Int64, byte: Int64) -> None:
    """Prefetch the cache line that is `byte` bytes past the start of `array[row]`. It may be outside the array."""
    codegen.emit_prefetch(builder, builder.gep(array.at(i8, row), [byte]))


@emitter
def lowest_bit(builder: Builder, word: Int64) -> Int64:
    """The position of the lowest set bit, or 64 if there is none."""
    return builder.cttz(word, codegen.i1(0))


@emitter
def popcount(builder: Builder, word: Int64) -> Int64:
    """The number of set bits."""
    return builder.ctpop(word)


@emitter
def branchless_select(builder: Builder, condition: Boolean, if_true: Int64, if_false: Int64) -> Int64:
    """A conditional move that LLVM will not turn into a branch. Use it where a branch would often be mispredicted."""
    chosen = builder.select(condition, if_true, if_false)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@emitter
def pack_flags(builder: Builder, flags: ArrayAccess, start: Int64, mask: Int64) -> Int64:
    """Whether each of the 64 bytes from `flags[start]` on has any bit of `mask`, as the bits of a word."""
    values = builder.and_(flags.load(Vector(i8, 64), start), codegen.splat(builder, builder.trunc(mask, i8), 64))
    return builder.bitcast(builder.icmp_unsigned("!=", values, values.type(None)), i64)


@emitter
def touched_sums_mask(builder: Builder, sums: ArrayAccess, start: Int64, threshold: Float64) -> Int64:
    """A bit for each of the 64 float64 sums from `start` on that is not UNTOUCHED and reaches the threshold."""
    values, words = sums.load(Vector(codegen.f64, 64), start), Vector(i64, 64)
    touched = builder.icmp_signed("!=", builder.bitcast(values, words), codegen.constant_vector(words, UNTOUCHED))
    high_enough = builder.fcmp_ordered(">=", values, codegen.splat(builder, threshold, 64))
    return builder.bitcast(builder.and_(touched, high_enough), i64)


def _array_at(context: Value, builder: Builder, kind: Value, data: Value, shape: list[Value]) -> Value:
    """A C-ordered array of the Numba type `kind`, over memory that the array does not own."""
    item, struct = context.get_data_type(kind.dtype), cgutils.alloca_once(builder, context.get_value_type(kind))
    array, size = context.make_array(kind)(context, builder, ref=struct), i64(context.get_abi_sizeof(item))
    strides = [functools.reduce(builder.mul, shape[axis + 1 :], size) for axis in range(len(shape))]
    start = builder.bitcast(data, item.as_pointer())
    context.populate_array(array, data=start, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return builder.load(struct)


def stack_allocator(dtype: str, *shape: int) -> Value:
    """Make a function for kernels that returns an uninitialised array, which lasts until its caller returns."""
    kind = types.Array(getattr(types, dtype), len(shape), "C")

    def generate(context: Value, builder: Builder, signature: Value, arguments: Value) -> Value:
        data = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), math.prod(shape))
        data.align = CACHE_LINE
        return _array_at(context, builder, kind, data, [i64(length) for length in shape])

    return codegen.intrinsic(lambda _: (kind(), generate))


@codegen.intrinsic
def view_as(_: Value, array: Value, dtype: Value) -> Value:
    """The same as `array.view(dtype)` for a contiguous 1-D array, which takes Numba far longer to compile."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Value, builder: Builder, signature: Value, arguments: Value) -> Value:
        given = context.make_array(array)(context, builder, arguments[0])
        length = builder.udiv(builder.mul(given.nitems, i64(array.dtype.bitwidth)), i64(kind.dtype.bitwidth))
        return _array_at(context, builder, kind, given.data, [length])

    return kind(array, dtype), generate
