"""The few instructions that posting lists need and Numba does not offer."""

from numba import types

from sluicedb.host.jit import Addresses, Value, Vector, f64, filled, i64, intrinsic, splat

UNTOUCHED = -(2**63)  # the bits of -0.0


@intrinsic
def either(_: Value, condition: Value, yes: Value, no: Value) -> Value:
    """A choice without a branch, which LLVM would otherwise make of it, and the processor guess wrong half the time."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic
def count_bits(_: Value, word: Value) -> Value:
    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


@intrinsic
def reaching_flags(_: Value, sums: Value, start: Value, needed: Value) -> Value:
    """A bit for each of 64 sums that has been touched and reaches what is needed."""

    def generate(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        some = Addresses(context, builder, sums, arguments[0]).load(Vector(f64, 64), arguments[1])
        touched = builder.icmp_signed("!=", builder.bitcast(some, Vector(i64, 64)), filled(Vector(i64, 64), UNTOUCHED))
        return builder.bitcast(
            builder.and_(touched, builder.fcmp_ordered(">=", some, splat(builder, arguments[2], 64))), i64
        )

    return types.int64(sums, types.int64, types.float64), generate
