"""Compile a kernel so that workers can call it without Python.

Python calls a small entry function once. That stores the arguments in a *frame* on its stack, and gives `workers.share`
the address of the frame and that of a function which calls the kernel with them. Both addresses are found at run time,
so the machine code can be cached on disk.
"""

import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.codegen import ArrayAccess, Builder, Value, i64
from sluicedb.host.jit import Fields, helper, kernel
from sluicedb.host.workers import SHARE, share

FAILED = 1  # the item of the cursor that is set if the kernel raised an exception

_pack: Any = None  # each kernel's copy of `_entry` has its own, from `_packer`


def _entry(board: Array, threads: int, cursor: Array, arguments: Fields, own: Fields, addresses: Array) -> int:
    function, frame = _pack((cursor, arguments, own, addresses))
    return share(board, function, frame, threads)


def parallel_kernel(function: Callable[..., int | None]) -> Callable[..., int]:
    """Compile a function for `threads.run_parallel`. It takes a cursor first, and returns an integer or nothing."""
    entry = FunctionType(_entry.__code__, {**globals(), "_pack": _packer(helper(function))}, function.__name__)
    entry.__module__, entry.__doc__ = function.__module__, function.__doc__
    entry.__qualname__ = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
    return kernel(entry)


def _packer(body: Any) -> Any:
    """An intrinsic that stores a frame, and returns the addresses of a `SHARE` function for `body` and of the frame."""

    def resolve(typing_context: Value, frame: Value) -> Value:
        cursor, arguments, own, _ = frame
        callee = typing_context.resolve_value_type(body)
        signature = typing_context.resolve_function_type(callee, (cursor, *arguments, *own), {})

        def generate(context: Value, builder: Builder, _: Value, values: Value) -> Value:
            function = _define_share(context, builder.module, frame, context.get_function(callee, signature), signature)
            stored = cgutils.alloca_once_value(builder, values[0])
            return cgutils.pack_array(builder, [builder.ptrtoint(function, i64), builder.ptrtoint(stored, i64)])

        return types.UniTuple(types.int64, 2)(frame), generate

    return codegen.intrinsic(resolve)


def _define_share(context: Value, module: Value, frame: Value, emit_call: Value, signature: Value) -> Value:
    """Define the function that each thread calls with the frame's address and its own number."""
    # The call returns from its function if the kernel raises, so that function must follow Numba's convention.
    inner = ir.Function(module, context.call_conv.get_function_type(types.int64, [frame, types.int64]), "run_body")
    builder = ir.IRBuilder(inner.append_basic_block())
    fields, thread = context.call_conv.decode_arguments(builder, [frame, types.int64], inner)
    cursor, arguments, own, addresses = cgutils.unpack_tuple(builder, fields)
    table = ArrayAccess(context, builder, frame[3], addresses)
    own = _rebase(context, builder, frame[2], own, (table.load(i64, thread, column) for column in itertools.count()))
    shared, scratch = cgutils.unpack_tuple(builder, arguments), cgutils.unpack_tuple(builder, own)
    result = emit_call(builder, [cursor, *shared, *scratch])
    counted = signature.return_type != types.none
    total = context.cast(builder, result, signature.return_type, types.int64) if counted else i64(0)
    context.call_conv.return_value(builder, total)

    outer = ir.Function(module, SHARE, "run_share")
    builder, (address, thread) = ir.IRBuilder(outer.append_basic_block()), outer.args
    fields = builder.load(builder.inttoptr(address, context.get_value_type(frame).as_pointer()))
    status, total = context.call_conv.call_function(builder, inner, types.int64, [frame, types.int64], [fields, thread])
    with builder.if_then(status.is_error, likely=False):
        ArrayAccess(context, builder, frame[0], builder.extract_value(fields, 0)).store(i64(1), FAILED)
    builder.ret(total)
    inner.linkage = outer.linkage = "internal"
    return outer


def _rebase(context: Value, builder: Builder, kind: Value, value: Value, addresses: Iterator[Value]) -> Value:
    """A copy of a value in which each array, at any depth of tuples, has its data at the next of `addresses`."""
    if isinstance(kind, types.BaseTuple):
        for i, field in enumerate(kind):
            moved = _rebase(context, builder, field, builder.extract_value(value, i), addresses)
            value = builder.insert_value(value, moved, i)
    elif isinstance(kind, types.Array):
        struct = cgutils.alloca_once_value(builder, value)
        array = context.make_array(kind)(context, builder, ref=struct)
        array.data = builder.inttoptr(next(addresses), array.data.type)
        value = builder.load(struct)
    return value
