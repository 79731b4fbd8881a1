"""The Arrow types of the kinds "json" and "decimal", and the conversion of Python's values to and from them.

A value of the kind "json" is stored as a list of *nodes*: first the value itself, and then everything inside it. The
children of a dict or a list are consecutive nodes. So space follows the values, and array operations can follow a path
through every row at once. docs/collection-format.md has the layout.
"""

import itertools
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from enum import IntEnum
from typing import Any, NamedTuple, Self
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema.times import RowNamer

MAX_DEPTH = 64
MAX_INTEGER_BITS = 4096  # converting an integer to text takes quadratic time
COUNT_BITS = 32  # a container's number is the distance to its first child, and in these low bits its count of children
ALLOWED = "numbers, text, booleans, dates, timestamps, bytes, UUIDs, decimals, lists and dicts can be stored"
NODE = pa.struct([("key", pa.large_string()), ("tag", pa.int8()), ("number", pa.int64()), ("bytes", pa.large_binary())])


class Tag(IntEnum):
    """What a node holds. The numbers are part of the stored format."""

    NULL = 0
    DICT = 1
    LIST = 2
    BOOLEAN = 3
    INTEGER = 4
    FLOAT = 5
    DATE = 6
    TIMESTAMP = 7
    TIMESTAMP_WITH_ZONE = 8
    TEXT = 9
    BYTES = 10
    UUID = 11
    DECIMAL = 12
    BIG_INTEGER = 13


# These fit in a node's number. Each has its Arrow type, and the NumPy type that has the same bits.
IN_NUMBER: dict[int, tuple[Any, type]] = {
    Tag.BOOLEAN: (pa.bool_(), np.bool_),
    Tag.INTEGER: (pa.int64(), np.int64),
    Tag.FLOAT: (pa.float64(), np.int64),
    Tag.DATE: (pa.date32(), np.int32),
    Tag.TIMESTAMP: (pa.timestamp("us"), np.int64),
    Tag.TIMESTAMP_WITH_ZONE: (pa.timestamp("us", "UTC"), np.int64),
}
# In the order in which `isinstance` must try them.
TAG_OF_CLASS: dict[type, int] = {
    type(None): Tag.NULL, dict: Tag.DICT, list: Tag.LIST, bool: Tag.BOOLEAN, int: Tag.INTEGER, float: Tag.FLOAT,
    datetime: Tag.TIMESTAMP, date: Tag.DATE, str: Tag.TEXT, bytes: Tag.BYTES, UUID: Tag.UUID, Decimal: Tag.DECIMAL,
}  # fmt: skip
CONTAINERS = frozenset({dict, list})
PLAIN = frozenset({type(None), bool, int, float, str, bytes, date, UUID})  # which need no look at each value


class _StoredType(pa.ExtensionType):  # type: ignore[misc]
    """An Arrow extension type without parameters, whose arrays and scalars convert to Python's values."""

    NAME: str
    STORAGE: Any

    def __init__(self) -> None:
        super().__init__(self.STORAGE, self.NAME)

    def __hash__(self) -> int:
        return hash(self.NAME)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> Self:
        return cls()

    def __arrow_ext_class__(self) -> type:
        return _StoredArray

    def __arrow_ext_scalar_class__(self) -> type:
        return _StoredScalar


class _JsonType(_StoredType):
    NAME, STORAGE = "sluicedb.json", pa.large_list(NODE)


class _DecimalType(_StoredType):
    """Decimals are kept as text. Arrow's own have one scale for a column, so 1.1 would come back as 1.10."""

    NAME, STORAGE = "sluicedb.decimal", pa.large_string()


class _StoredArray(pa.ExtensionArray):  # type: ignore[misc]
    def to_pylist(self, **_: object) -> list[Any]:
        if self.type == DECIMAL:
            return [None if text is None else Decimal(text) for text in self.storage.to_pylist()]
        nodes, roots = nodes_of(self)
        values = decode(nodes)
        return [None if root < 0 else values[root] for root in roots.tolist()]


class _StoredScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **_: object) -> Any:
        if not self.is_valid:
            return None
        return Decimal(self.value.as_py()) if self.type == DECIMAL else decode(Nodes.of(self.value.values))[0]


JSON, DECIMAL = _JsonType(), _DecimalType()
pa.register_extension_type(JSON)
pa.register_extension_type(DECIMAL)


class Nodes(NamedTuple):
    """The nodes of some values, end to end."""

    keys: Any  # Arrow text: a node's key in its dict, and otherwise empty
    tags: NDArray[np.int8]
    numbers: NDArray[np.int64]
    contents: Any  # Arrow bytes

    @classmethod
    def of(cls, structs: Any) -> Self:
        """View an Arrow array of NODE."""
        keys, tags, numbers, contents = structs.flatten()
        return cls(keys, tags.to_numpy(), numbers.to_numpy(), contents)

    def spans(self, containers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first child of each of these dicts or lists, and how many it has."""
        numbers = self.numbers[containers]
        return containers + (numbers >> COUNT_BITS), numbers & (2**COUNT_BITS - 1)

    def scalars(self, tag: int, chosen: NDArray[np.int64]) -> Any:
        """The values of nodes that all have this tag, in the Arrow type of their kind. Big integers are decimals."""
        if tag in IN_NUMBER:
            arrow, bits = IN_NUMBER[tag]
            return pa.array(self.numbers[chosen].astype(bits, copy=False)).view(arrow)
        contents = self.contents.take(chosen)
        if tag == Tag.UUID:
            return pa.uuid().wrap_array(contents.cast(pa.binary(16)))
        if tag == Tag.BYTES:
            return contents
        text = contents.view(pa.large_string())
        return text if tag == Tag.TEXT else DECIMAL.wrap_array(text)


def nodes_of(column: Any) -> tuple[Nodes, NDArray[np.int64]]:
    """The nodes of an array of the kind "json", and the index of each row's first node, or -1 for a null."""
    lists = column.storage
    offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int64)
    roots = np.where(offsets[1:] > offsets[:-1], offsets[:-1] - offsets[0], -1)
    return Nodes.of(lists.values[int(offsets[0]) : int(offsets[-1])]), roots


def decode(nodes: Nodes) -> list[Any]:
    """Return the Python value of every node."""
    found = np.empty(len(nodes.tags), object)
    for tag in np.bincount(nodes.tags).nonzero()[0].tolist():
        if tag > Tag.LIST:
            scalars = nodes.scalars(tag, chosen := (nodes.tags == tag).nonzero()[0]).to_pylist()
            found[chosen] = np.fromiter(map(int, scalars) if tag == Tag.BIG_INTEGER else scalars, object, len(chosen))
    values: list[Any] = found.tolist()
    containers = ((nodes.tags == Tag.DICT) | (nodes.tags == Tag.LIST)).nonzero()[0][::-1]  # children come first
    (firsts, counts), keys, are_dicts = nodes.spans(containers), nodes.keys.to_pylist(), nodes.tags == Tag.DICT
    each = (array.tolist() for array in (containers, firsts, firsts + counts, are_dicts[containers]))
    for at, first, stop, is_dict in zip(*each, strict=True):
        values[at] = dict(zip(keys[first:stop], values[first:stop], strict=True)) if is_dict else values[first:stop]
    return values


def encode(values: list[Any], name_row: RowNamer, to_python: Callable[[Any], Any]) -> Any:
    """Make an array of the kind "json". `to_python` converts any value that is not of one of Python's own classes."""
    encoder, offsets = _Encoder(to_python), [0]
    for row, value in enumerate(values):
        try:
            encoder.add(value)
        except (TypeError, ValueError) as error:
            error_class = InputTypeError if isinstance(error, TypeError) else InputError
            raise error_class(f"{name_row(row)}{error}") from None
        offsets.append(len(encoder.values))
    ends = np.array(offsets)
    nodes = encoder.finish(lambda node: name_row(int(ends.searchsorted(node, "right")) - 1))
    return JSON.wrap_array(pa.LargeListArray.from_arrays(ends, nodes, mask=pa.array(ends[1:] == ends[:-1])))


class _Encoder:
    """Lays values out as nodes. Errors begin with the rest of a value's name, such as "['exif'][2] is ..."."""

    def __init__(self, to_python: Callable[[Any], Any]) -> None:
        self._to_python = to_python
        self.values: list[Any] = []  # of each node
        self._keys: list[Any] = []
        self._containers: list[int] = []
        self._spans: list[int] = []  # the number of each container

    def add(self, value: Any) -> None:
        """Add the nodes of one row, which are none for a missing value."""
        if type(value) is not dict and (value := self._to_python(value)) is None:
            return
        self.values.append(value)
        self._keys.append("")
        if type(value) not in PLAIN:
            self._visit(len(self.values) - 1, 0)

    def _visit(self, at: int, depth: int) -> None:
        """Check a node's value, and add its children."""
        values = self.values
        value = values[at]
        if type(value) not in CONTAINERS:
            value = values[at] = self._convert(value)
            if type(value) not in CONTAINERS:
                return
        if depth == MAX_DEPTH:
            raise InputError(f" is nested more than {MAX_DEPTH} deep")
        first, is_dict = len(values), type(value) is dict
        values.extend(value.values() if is_dict else value)
        self._keys.extend(value if is_dict else itertools.repeat("", len(value)))
        self._containers.append(at)
        self._spans.append((first - at) << COUNT_BITS | len(value))
        for child in range(first, len(values)):
            if type(values[child]) not in PLAIN:
                try:
                    self._visit(child, depth + 1)
                except (TypeError, ValueError) as error:
                    step = f"[{self._keys[child] if is_dict else child - first!r:.60}]" if depth < 8 else ""
                    raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{step}{error}") from None

    def _convert(self, value: Any) -> Any:
        value = dict(value) if isinstance(value, Mapping) else self._to_python(value)
        if not isinstance(value, tuple(TAG_OF_CLASS)):
            raise InputTypeError(f" is a {type(value).__name__}; {ALLOWED}")
        return value

    def finish(self, name_node: RowNamer) -> Any:
        """Return the nodes as an Arrow array. The values of each tag are converted together."""
        count, classes = len(self.values), list(map(type, self.values))
        tag_of = {each: next(tag for cls, tag in TAG_OF_CLASS.items() if issubclass(each, cls)) for each in {*classes}}
        tags = np.fromiter(map(tag_of.__getitem__, classes), np.int8, count)
        values = np.fromiter(self.values, object, count)
        _refine(tags, values, name_node)
        numbers, sources, pieces = np.zeros(count, np.int64), np.zeros(count, np.int64), [pa.array([b""], NODE[3].type)]
        numbers[self._containers] = self._spans
        for tag in np.bincount(tags).nonzero()[0].tolist():
            chosen = (tags == tag).nonzero()[0]
            if tag in IN_NUMBER:
                arrow, bits = IN_NUMBER[tag]
                scalars = pa.array(values[chosen].tolist(), arrow)
                numbers[chosen] = scalars.view(pa.from_numpy_dtype(bits)).to_numpy(zero_copy_only=False)
            elif tag > Tag.LIST:
                sources[chosen] = sum(map(len, pieces)) + np.arange(len(chosen))
                pieces.append(_contents(tag, values, chosen, name_node))
        if not all(issubclass(each, str) for each in set(map(type, self._keys))):
            node, key = next(item for item in enumerate(self._keys) if not isinstance(item[1], str))
            raise InputTypeError(f"{name_node(node)} has a dict with the key {key!r:.60}, but keys must be text")
        members = _text(self._keys, name_node), tags, numbers, pa.concat_arrays(pieces).take(sources)
        return pa.StructArray.from_arrays(members, fields=list(NODE))


def _refine(tags: NDArray[np.int8], values: NDArray[Any], name_node: RowNamer) -> None:
    """Correct the tags that depend on more than a value's class: of NaN, big integers and times with a zone."""
    floats, integers, moments = ((tags == tag).nonzero()[0] for tag in (Tag.FLOAT, Tag.INTEGER, Tag.TIMESTAMP))
    tags[floats[np.isnan(values[floats].astype(float))]] = Tag.NULL
    tags[[at for at in moments.tolist() if values[at].utcoffset() is not None]] = Tag.TIMESTAMP_WITH_ZONE
    for at in integers[(values[integers] >= 2**63) | (values[integers] < -(2**63))].tolist():
        if values[at].bit_length() > MAX_INTEGER_BITS:
            raise InputError(f"{name_node(at)} has an integer of over {MAX_INTEGER_BITS:,} bits; store it as bytes")
        tags[at] = Tag.BIG_INTEGER


def _contents(tag: int, every: NDArray[Any], chosen: NDArray[np.int64], name_node: RowNamer) -> Any:
    """The bytes of some nodes' values, which all have this tag."""
    values = every[chosen].tolist()
    if tag in (Tag.BYTES, Tag.UUID):
        return pa.array(values if tag == Tag.BYTES else [value.bytes for value in values], pa.large_binary())
    texts = values if tag == Tag.TEXT else [str(Decimal(value)) for value in values]
    return _text(texts, lambda at: name_node(chosen[at])).view(pa.large_binary())


def _text(values: list[str], name: RowNamer) -> Any:
    try:
        return pa.array(values, pa.large_string())
    except UnicodeEncodeError as error:
        bad = error.object
        raise InputError(
            f"{name(values.index(bad))} has {bad!a:.60}, which is not valid text: {error.reason}"
        ) from None
