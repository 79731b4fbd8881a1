"""The Arrow types of the kinds "json" and "decimal", and the conversion of their values to Python's.

A value of the kind "json" is stored as a list of *nodes*: first the value itself, and then everything inside it. The
children of a dict or a list are consecutive nodes. So space follows the values, and array operations can follow a path
through every row at once. docs/collection-format.md has the layout.
"""

from decimal import Decimal
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

COUNT_BITS = 32  # a container's number is the distance to its first child, and in these low bits its count of children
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


def column_of(nodes: Nodes, offsets: NDArray[np.int64]) -> Any:
    """Make an array of the kind "json", given where each row's nodes start and the last end. A null has none."""
    structs = pa.StructArray.from_arrays(nodes, fields=list(NODE))
    return JSON.wrap_array(pa.LargeListArray.from_arrays(offsets, structs, mask=pa.array(offsets[1:] == offsets[:-1])))


def bits_of(tag: int, scalars: Any) -> NDArray[Any]:
    """The numbers of the nodes for an Arrow array, without nulls, of one of the types of IN_NUMBER."""
    return np.asarray(scalars.view(pa.from_numpy_dtype(IN_NUMBER[tag][1])).to_numpy(zero_copy_only=False))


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
