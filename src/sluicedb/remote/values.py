"""Write values as JSON or MessagePack, and read them back unchanged.

Both formats carry the same tree. A value that they lack is a dict with one *label*, as in `Records.to_list`. A dict
that looks like one, or whose keys are not all text, is written as {"$items": [[key, value], ...]}.
"""

import base64
import json
import math
from collections.abc import Callable, Mapping, Set
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks, extras, memory
from sluicedb.core.arrays import dtype_name, numpy_dtype
from sluicedb.core.errors import InputError, SluiceError
from sluicedb.store.query.filters import Lenient
from sluicedb.store.schema import json_text, times
from sluicedb.store.schema.vectors import Vector, stored_settings

with extras.importing("client"):
    import msgpack

JSON, MESSAGEPACK = "application/json", "application/msgpack"
RESULT = "$result"  # the label of the objects that only a server sends
ARRAY_TYPES = (
    *("float32", "float16", "bfloat16", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
COPIES = 4  # of an array, on its way to a socket
UNCHANGED = frozenset({type(None), bool, int, str, bytes})

Readers = Mapping[str, Callable[[Any], Any]]


def to_tree(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Put labels in place of what a message cannot hold. `convert` returns the tree of any value of another type."""
    if type(value) in UNCHANGED:
        return value
    if isinstance(value, list):
        classes = set(map(type, value))
        if classes <= UNCHANGED or (classes == {float} and math.isfinite(sum(value))):
            return value
        return [to_tree(each, convert) for each in value]
    if isinstance(value, dict | Mapping):
        if all(type(key) is str for key in value) and not (len(value) == 1 and next(iter(value)) in LABELS):
            tree = {key: to_tree(member, convert) for key, member in value.items()}
        else:
            tree = {"$items": [[to_tree(key, convert), to_tree(member, convert)] for key, member in value.items()]}
        return {"$lenient": tree} if isinstance(value, Lenient) else tree
    if type(value) is np.ndarray and value.ndim and value.dtype.isnative and dtype_name(value.dtype) in ARRAY_TYPES:
        memory.require(COPIES * value.nbytes, "an array in a message", memory.FEWER_ROWS)
        return {"$array": {"dtype": dtype_name(value.dtype), "shape": value.shape, "data": value.tobytes()}}
    if type(value) is float or (isinstance(value, UUID | Decimal | date) and not hasattr(value, "nanosecond")):
        return json_text.to_plain(value)
    if type(value) is tuple or isinstance(value, set | frozenset):
        return {"$set" if isinstance(value, Set) else "$tuple": to_tree(list(value), convert)}
    if isinstance(value, Vector):
        return {"$vector": stored_settings(value)}
    return convert(value)


def write(tree: Any, media_type: str) -> bytes:
    """Serialise a tree. Text that is not valid Unicode is kept, for the collection to refuse."""
    if media_type == JSON:
        return json.dumps(tree, separators=(",", ":"), default=json_text.to_plain).encode()
    data: bytes = msgpack.packb(tree, default=lambda large: {"$integer": str(large)}, unicode_errors="surrogatepass")
    return data


def read(data: bytes | bytearray, media_type: str, most: int) -> tuple[Any, int]:
    """Read a client's message, which may hold at most `most` values. Also returns how many it has."""
    left = most

    def spend(count: int) -> None:
        nonlocal left
        if (left := left - count) < 0:
            raise too_many_values(most)

    def read_list(values: list[Any]) -> list[Any]:
        spend(len(values))
        return values

    def read_dict(members: dict[str, Any]) -> Any:
        spend(len(members))
        return from_labelled(members, READERS)

    try:
        if media_type == JSON:
            spend(sum(map(data.count, b",[{")))  # JSON has no hook for lists, but each value follows one of these
            return json.loads(data, object_hook=lambda members: from_labelled(members, READERS)), most - left
        limits = {"max_array_len": min(most, len(data)), "max_map_len": min(most, len(data)), "max_ext_len": 0}
        hooks = {"object_hook": read_dict, "list_hook": read_list}
        return msgpack.unpackb(data, unicode_errors="surrogatepass", **hooks, **limits), most - left
    except SluiceError:
        raise
    except (ValueError, RecursionError) as error:
        if "exceeds max_" in str(error) and len(data) > most:
            raise too_many_values(most) from None
        raise InputError(f"the body cannot be read as {media_type}: {str(error) or type(error).__name__}") from None


def too_many_values(most: int) -> InputError:
    return InputError(f"the request has more than {most:,} values; send fewer rows, or vectors as $array")


def from_labelled(members: dict[str, Any], readers: Readers) -> Any:
    """The value that a dict stands for, once its own members have been read."""
    if len(members) != 1 or (label := next(iter(members))) not in readers:
        return members
    try:
        return readers[label](members[label])
    except SluiceError:
        raise
    except (ValueError, TypeError, ArithmeticError, LookupError):
        raise InputError(
            f"{members[label]!r:.60} is not a valid {label}; a dict of your own with that one key is written "
            f'{{"$items": [["{label}", value]]}}'
        ) from None


def _of(kind: type, make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A reader that takes only one type."""

    def checked(value: Any) -> Any:
        if type(value) is not kind:
            raise TypeError
        return make(value)

    return checked


def _read_time(text: str, is_date: bool) -> date:
    """Python's own spelling is taken as it is, so that the collection can name the row of a time that it refuses."""
    if (given := (date if is_date else datetime).fromisoformat(text)).isoformat() == text:
        return given
    if (value := times.from_text(text, is_date, "a time in the request")) is None:
        raise ValueError
    return value


def _read_array(parts: dict[str, Any]) -> NDArray[Any]:
    dtype, shape, data = parts["dtype"], parts["shape"], parts["data"]
    data = base64.b64decode(data, validate=True) if type(data) is str else data
    if dtype not in ARRAY_TYPES or type(data) is not bytes or not 0 < len(shape) <= 3 or min(shape) < 0:
        raise ValueError
    if not data and math.prod(filter(None, shape)) > checks.MAX_DIM:  # such as a billion rows of no components
        raise ValueError
    array = np.frombuffer(data, np.uint8 if dtype == "bool" else numpy_dtype(dtype)).reshape(shape)
    return array.astype(numpy_dtype(dtype))


READERS: Readers = {
    **{label: _of(str, reader) for label, (_, _, reader) in json_text.LABELS.items()},
    "$date": _of(str, lambda text: _read_time(text, True)),
    "$timestamp": _of(str, lambda text: _read_time(text, False)),
    "$integer": _of(str, int),
    "$array": _of(dict, _read_array),
    "$items": _of(list, dict),
    json_text.WRAPPED: _of(list, lambda pair: dict([pair])),
    "$set": _of(list, set),
    "$tuple": _of(list, tuple),
    "$lenient": _of(dict, Lenient),
    "$vector": _of(dict, lambda settings: Vector(**settings)),
}
LABELS = frozenset({*READERS, RESULT})
