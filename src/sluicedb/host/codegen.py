"""Tools for writing LLVM IR by hand, where Numba has no way to express an instruction or a vector loop.

Functions that take a `builder` run while a kernel is being compiled. They emit instructions, and their arguments and
results are LLVM values. `emitter` turns such a function into one that a kernel can call.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

Builder = Any  # an `llvmlite.ir.IRBuilder`
Value = Any  # an LLVM value or type, or a Numba type
LoopBody = Callable[[Value, Value | None], None]  # see `for_each_vector`

# LLVM scalars and pairs of them, as the parameters and results of an `emitter`.
Int64 = Annotated[Value, types.int64]
Float32 = Annotated[Value, types.float32]
Float64 = Annotated[Value, types.float64]
Boolean = Annotated[Value, types.boolean]
Float32Pair = Annotated[Value, types.UniTuple(types.float32, 2)]
Float64Pair = Annotated[Value, types.UniTuple(types.float64, 2)]

i1, i8, i16, i32, i64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
f32, f64, Vector = ir.FloatType(), ir.DoubleType(), ir.VectorType

LOOP_LANES = 16  # items in each step of `for_each_vector`


class ArrayAccess:
    """Emits loads and stores of any LLVM type at an index of a Numba array whose last axis is contiguous.

    Indices that are left out are zero, and `skip` is a further offset in bytes. Nothing is checked against the shape.
    """

    def __init__(self, context: Value, builder: Builder, kind: Value, array: Value) -> None:
        self._builder, self._array = builder, context.make_array(kind)(context, builder, array)
        self.dtype, self.item = kind.dtype, context.get_data_type(kind.dtype)  # an item's type in Numba and in LLVM
        self._strides = cgutils.unpack_tuple(builder, self._array.strides)
        self._strides[-1] = i64(context.get_abi_sizeof(self.item))
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def at(self, kind: Value, *index: Value, skip: int = 0) -> Value:
        """The address of an item, as a pointer to `kind`."""
        builder, offset = self._builder, i64(skip)
        for position, stride in zip(index, self._strides, strict=False):
            offset = builder.add(offset, builder.mul(i64(position) if isinstance(position, int) else position, stride))
        start = builder.bitcast(self._array.data, i8.as_pointer())
        return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())

    def load(self, kind: Value, *index: Value, skip: int = 0) -> Value:
        return self._builder.load(self.at(kind, *index, skip=skip), align=1)

    def masked_load(self, mask: Value | None, kind: Value, *index: Value) -> Value:
        """Load a vector. Lanes outside `mask` are not read and become zero. A mask of None loads every lane."""
        if mask is None:
            return self.load(kind, *index)
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return call(self._builder, name, kind, self.at(kind, *index), i32(1), mask, kind(None))

    def store(self, value: Value, *index: Value, skip: int = 0) -> None:
        self._builder.store(value, self.at(value.type, *index, skip=skip), align=1)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's own form of intrinsic: `function` takes Numba types, and returns a signature and a code generator.

    Prefer `emitter`, unless the result's type depends on those of the arguments.
    """
    return numba.extending.intrinsic(prefer_literal=True)(function)


def emitter(emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, a, b)` callable from a kernel as `emit(a, b)`. The instructions that it emits are inlined.

    The annotations of `emit` are the signature. `Int64`, `Float64` and `Boolean` convert an argument to that type, and
    `int` takes a literal, which arrives as a Python int. Any other argument keeps its type: an array arrives as an
    `ArrayAccess`, and a tuple or NamedTuple as one of the same kind. The result is an annotated scalar or None.
    """
    _, *hints, result = emit.__annotations__.values()

    def generate(context: Value, builder: Builder, signature: Value, arguments: Value) -> Value:
        given = zip(hints, signature.args, arguments, strict=True)
        return emit(builder, *(k.literal_value if h is int else _unwrap(context, builder, k, v) for h, k, v in given))

    @functools.wraps(emit)
    def resolve(_: Value, *kinds: Value) -> Value:
        if any(hint is int and not isinstance(kind, types.Literal) for hint, kind in zip(hints, kinds, strict=True)):
            return None
        return _numba_type(result, types.void)(*map(_numba_type, hints, kinds)), generate

    return intrinsic(resolve)


def _numba_type(hint: object, default: Value) -> Value:
    return getattr(hint, "__metadata__", [default])[0]


def _unwrap(context: Value, builder: Builder, kind: Value, value: Value) -> Value:
    """An argument of Numba type `kind` in the form that an `emitter` takes it."""
    if isinstance(kind, types.BaseTuple):
        fields = [_unwrap(context, builder, field, builder.extract_value(value, i)) for i, field in enumerate(kind)]
        return kind.instance_class(*fields) if isinstance(kind, types.BaseNamedTuple) else tuple(fields)
    return ArrayAccess(context, builder, kind, value) if isinstance(kind, types.Array) else value


def call(builder: Builder, name: str, result: Value, *arguments: Value) -> Value:
    """Call the LLVM intrinsic `name`, whose result has the type `result`."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def splat(builder: Builder, value: Value, lanes: int) -> Value:
    """A vector with `value` in every lane."""
    first = builder.insert_element(Vector(value.type, lanes)(None), value, i32(0))
    return builder.shuffle_vector(first, first, Vector(i32, lanes)(None))


def constant_vector(kind: Value, value: float) -> Value:
    """A constant of the vector type `kind` with `value` in every lane."""
    return kind([value] * kind.count)


def lane_numbers(numbers: range | list[int]) -> Value:
    """A constant vector of int32, such as the lanes that `shuffle_vector` is to pick."""
    return Vector(i32, len(numbers))(list(numbers))


def first_lanes(builder: Builder, count: Value, lanes: int) -> Value:
    """A mask of the first `count` of so many lanes."""
    return builder.icmp_signed("<", lane_numbers(range(lanes)), splat(builder, builder.trunc(count, i32), lanes))


def mask_bits(builder: Builder, mask: Value) -> Int64:
    """A word with a bit for each lane of a mask, such as a comparison of two vectors gives."""
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), i64)


def for_each_vector(builder: Builder, start: Value, stop: Value, body: LoopBody, lanes: int = LOOP_LANES) -> None:
    """Emit `body(position, mask)` for each `lanes` items of a range. Only a last, short step has a mask."""
    left = builder.and_(builder.sub(stop, start), i64(lanes - 1))
    whole = builder.sub(stop, left)
    with cgutils.for_range_slice(builder, start, whole, i64(lanes)) as (position, _):
        body(position, None)
    with builder.if_then(builder.icmp_signed("!=", left, i64(0))):
        body(whole, first_lanes(builder, left, lanes))


def emit_prefetch(builder: Builder, address: Value) -> None:
    """Prefetch a cache line for reading. The address need not be valid."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, i32(0), i32(2), i32(1))
