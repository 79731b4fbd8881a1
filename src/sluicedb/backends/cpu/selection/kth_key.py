"""Select the k highest of some integer keys, for top-k and for search.

`find_threshold` bisects on the value of the k-th key, and counts the keys above each guess with a vector loop, so no
key is moved. `list_selected` then lists the positions that pass. `store_keys` and `max_key` read floats or integers as
keys, in the way that `protocols.backend.Order` describes.
"""

from numba.core import cgutils

from sluicedb.core.arrays import Array
from sluicedb.host import codegen
from sluicedb.host.codegen import LOOP_LANES, ArrayAccess, Builder, Int64, Value, Vector, emitter, i64
from sluicedb.host.intrinsics import lowest_bit
from sluicedb.host.jit import Integer, helper

OrderValues = tuple[Value, Value]  # the fields of an `Order`: infinity and flip


def _splat_item(builder: Builder, value: Int64, array: ArrayAccess) -> Value:
    """A vector of `value`, narrowed to the type of an array's items."""
    return codegen.splat(builder, builder.trunc(value, array.item), LOOP_LANES)


def _load_keys(builder: Builder, items: ArrayAccess, order: OrderValues, position: Value, mask: Value | None) -> Value:
    """Load a vector of items as keys. NaN and the lanes outside `mask` get the lowest key."""
    bits = items.masked_load(mask, Vector(items.item, LOOP_LANES), position)
    infinity, flip = (_splat_item(builder, field, items) for field in order)
    top = (1 << items.item.width - 1) - 1
    sign, magnitude = codegen.constant_vector(bits.type, ~top), codegen.constant_vector(bits.type, top)
    split = builder.select(builder.icmp_signed("==", infinity, magnitude), sign, bits.type(None))  # integers stay put
    keys = builder.xor(builder.select(builder.icmp_signed("<", bits, split), builder.sub(sign, bits), bits), flip)
    is_number = builder.icmp_signed("<=", builder.and_(bits, magnitude), infinity)
    return builder.select(is_number if mask is None else builder.and_(is_number, mask), keys, sign)


def _compare(builder: Builder, keys: ArrayAccess, op: str, pivot: Int64, position: Value, mask: Value | None) -> Int64:
    """Compare a vector of keys with a pivot, and return a bit for each lane in `mask` that passes."""
    values = keys.masked_load(mask, Vector(keys.item, LOOP_LANES), position)
    passed = builder.icmp_signed(op, values, _splat_item(builder, pivot, keys))
    return codegen.mask_bits(builder, passed if mask is None else builder.and_(passed, mask))


@emitter
def store_keys(
    builder: Builder, items: ArrayAccess, start: Int64, stop: Int64, order: OrderValues, out: ArrayAccess
) -> None:
    """Write the keys of `items[start:stop]` to the front of `out`, which must have capacity for LOOP_LANES more."""

    def body(position: Value, mask: Value | None) -> None:
        out.store(_load_keys(builder, items, order, position, mask), builder.sub(position, start))

    codegen.for_each_vector(builder, start, stop, body)


@emitter
def max_key(builder: Builder, items: ArrayAccess, start: Int64, stop: Int64, order: OrderValues) -> Int64:
    """The highest key of `items[start:stop]`."""
    item = items.item
    best = cgutils.alloca_once_value(builder, codegen.constant_vector(Vector(item, LOOP_LANES), -(1 << item.width - 1)))

    def body(position: Value, mask: Value | None) -> None:
        keys, so_far = _load_keys(builder, items, order, position, mask), builder.load(best)
        builder.store(builder.select(builder.icmp_signed(">", keys, so_far), keys, so_far), best)

    codegen.for_each_vector(builder, start, stop, body)
    highest = codegen.call(builder, f"llvm.vector.reduce.smax.v{LOOP_LANES}{item}", item, builder.load(best))
    return builder.sext(highest, i64)


@emitter
def count_above(builder: Builder, keys: ArrayAccess, count: Int64, pivot: Int64) -> Int64:
    """How many of the first `count` keys exceed a pivot."""
    total = cgutils.alloca_once_value(builder, i64(0))

    def body(position: Value, mask: Value | None) -> None:
        above = _compare(builder, keys, ">", pivot, position, mask)
        builder.store(builder.add(builder.load(total), builder.ctpop(above)), total)

    codegen.for_each_vector(builder, i64(0), count, body)
    return builder.load(total)


@emitter
def _mask_at_least(builder: Builder, keys: ArrayAccess, start: Int64, stop: Int64, threshold: Int64) -> Int64:
    """A bit for each key of `keys[start:stop]` that reaches a threshold. The range holds at most 64 keys."""
    word = cgutils.alloca_once_value(builder, i64(0))

    def body(position: Value, mask: Value | None) -> None:
        passed = _compare(builder, keys, ">=", threshold, position, mask)
        builder.store(builder.or_(builder.load(word), builder.shl(passed, builder.sub(position, start))), word)

    codegen.for_each_vector(builder, start, stop, body)
    return builder.load(word)


@helper
def find_threshold(keys: Array, count: int, k: int, most: int, top: Integer) -> tuple[int, int]:
    """Find a cut that selects between k and `most` of the first `count` keys. `top` is the highest key of their type.

    Returns a threshold and a number of ties. The cut selects every key above the threshold, and up to that number of
    the keys that equal it. The further `most` is above k, the sooner the bisection ends.
    """
    high = max_key(keys, 0, count, (top, 0))
    low = high if k == 1 else ~max_key(keys, 0, count, (top, -1))
    at_least_low, above_high = count, 0
    while at_least_low > most and low < high:
        middle = (low & high) + ((low ^ high) >> 1)  # their mean, without overflow
        above = count_above(keys, count, middle)
        if above >= k:
            low, at_least_low = middle + 1, above
        else:
            high, above_high = middle, above
    return low, k - above_high if at_least_low > most else most


@helper
def list_selected(keys: Array, count: int, threshold: int, ties: int, positions: Array) -> int:
    """List the positions of the keys above `threshold` and of the first `ties` that equal it, and return their number.

    `positions` must have capacity for one more than that number.
    """
    listed = 0
    for start in range(0, count, 64):
        word = _mask_at_least(keys, start, min(start + 64, count), threshold)
        while word:
            position = start + lowest_bit(word)
            word &= word - 1
            tied = keys[position] == threshold
            positions[listed] = position
            listed += not tied or ties > 0
            ties -= tied
    return listed
