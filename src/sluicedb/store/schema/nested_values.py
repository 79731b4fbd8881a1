"""Check Python's values, and lay them out as a column of the kind "json"."""

import itertools
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.store.schema.nested import COUNT_BITS, IN_NUMBER, NODE, Nodes, Tag, bits_of, column_of
from sluicedb.store.schema.times import RowNamer

MAX_DEPTH = 64
MAX_INTEGER_BITS = 4096  # converting an integer to text takes quadratic time
BLOCK_ROWS = 2**13  # which are laid out at a time, to bound the memory of their lists
ALLOWED = "numbers, text, booleans, dates, timestamps, bytes, UUIDs, decimals, lists and dicts can be stored"
# In the order in which `isinstance` must try them.
TAG_OF_CLASS: dict[type, int] = {
    type(None): Tag.NULL, dict: Tag.DICT, list: Tag.LIST, bool: Tag.BOOLEAN, int: Tag.INTEGER, float: Tag.FLOAT,
    datetime: Tag.TIMESTAMP, date: Tag.DATE, str: Tag.TEXT, bytes: Tag.BYTES, UUID: Tag.UUID, Decimal: Tag.DECIMAL,
}  # fmt: skip
CONTAINERS = frozenset({dict, list})
PLAIN = frozenset({type(None), bool, int, float, str, bytes, date, UUID})  # which need no look at each value


def encode(values: list[Any], name_row: RowNamer, to_python: Callable[[Any], Any]) -> Any:
    """Make an array of the kind "json". `to_python` converts any value that is not of one of Python's own classes."""
    starts = range(0, max(1, len(values)), BLOCK_ROWS)
    blocks = [_encode_block(values[start : start + BLOCK_ROWS], start, name_row, to_python) for start in starts]
    return blocks[0] if len(blocks) == 1 else pa.concat_arrays(blocks)


def _encode_block(values: list[Any], first: int, name_row: RowNamer, to_python: Callable[[Any], Any]) -> Any:
    encoder, offsets = _Encoder(to_python), [0]
    for row, value in enumerate(values, first):
        try:
            encoder.add(value)
        except (TypeError, ValueError) as error:
            error_class = InputTypeError if isinstance(error, TypeError) else InputError
            raise error_class(f"{name_row(row)}{error}") from None
        offsets.append(len(encoder.values))
    ends = np.array(offsets)
    return column_of(encoder.finish(lambda node: name_row(first + int(ends.searchsorted(node, "right")) - 1)), ends)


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

    def finish(self, name_node: RowNamer) -> Nodes:
        """Return the nodes. The values of each tag are converted together."""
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
                numbers[chosen] = bits_of(tag, pa.array(values[chosen].tolist(), IN_NUMBER[tag][0]))
            elif tag > Tag.LIST:
                sources[chosen] = sum(map(len, pieces)) + np.arange(len(chosen))
                pieces.append(_contents(tag, values, chosen, name_node))
        if not all(issubclass(each, str) for each in set(map(type, self._keys))):
            node, key = next(item for item in enumerate(self._keys) if not isinstance(item[1], str))
            raise InputTypeError(f"{name_node(node)} has a dict with the key {key!r:.60}, but keys must be text")
        return Nodes(_text(self._keys, name_node), tags, numbers, pa.concat_arrays(pieces).take(sources))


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
