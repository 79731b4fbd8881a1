"""Follow a dotted path, such as "exif.camera.make", to its values in a stored column.

A path starts with a field's name, and goes on with keys of dicts. It passes through a list to each of its elements, so
a row may have several values at one path. A name or a key may itself have dots.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.core.sizes import ranges, slices
from sluicedb.store.schema import kinds, nested, runs
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import JSON, KINDS, LIST, ArrowTable, Column, Positions
from sluicedb.store.schema.nested import Nodes, Tag

BIG_INTEGER = "big integer"  # the kind of the values of `Leaves` that do not fit in 64 bits
MAX_STEPS = 256
BLOCK_ROWS = 2**14  # which are followed at a time, so that the arrays on the way stay in the cache


class FieldPath(NamedTuple):
    """A field, or a place inside the values of one."""

    field: str
    keys: str | None  # the rest of the path, or None for the field itself
    kind: str  # of the field

    def __str__(self) -> str:
        return self.field if self.keys is None else f"{self.field}.{self.keys}"


class Leaves(NamedTuple):
    """The values at a path that are of one kind, which is neither "json" nor a list."""

    kind: str
    values: Column
    rows: Positions | None  # the row of each value, or None if `values` has a value or a null for every row
    in_list: bool = False  # whether they are elements of a list


def resolve(schema: Schema, name: object, unknown_ok: bool = False) -> FieldPath:
    """Split a caller's path. A field of exactly that name comes first, and then the longest that can hold dicts.

    Raises if there is no such field. With `unknown_ok`, that is a field of the kind "null" instead.
    """
    if isinstance(name, str) and name not in schema.fields:
        if name.count(".") >= MAX_STEPS:
            raise InputError(f"the path {name!r:.60} has more than {MAX_STEPS} steps")
        if name.encode(errors="ignore").decode() != name:
            raise InputError(f"the path {name!a:.60} is not valid text")
        end = len(name)
        while (end := name.rfind(".", 0, end)) > 0:
            if (kind := schema.fields.get(name[:end])) in (JSON, "null", LIST + "null"):
                return FieldPath(name[:end], name[end + 1 :], kind)
        if unknown_ok:
            return FieldPath(name, None, "null")
    return FieldPath(str.__str__(name) if isinstance(name, str) else "", None, schema.kind(name))


def path_column(schema: Schema, table: ArrowTable, path: FieldPath) -> Column:
    """Return a path's values in a stored table, as one plain array with a value or a null for each row.

    A field has its own kind, unless that is "json". Otherwise the kind is the narrowest that changes no value of this
    table, so it may differ between tables; `join_columns` puts those together. A path that passes through a list gives
    a list of all that it reaches.
    """
    if path.keys is None and path.kind not in (JSON, "null"):
        return runs.single_array(schema.values(table, path.field))
    rows, stored = _present(schema, table, path)
    if stored.type != nested.JSON:
        return runs.spread(rows, stored, table.num_rows)
    nodes, roots = nested.nodes_of(stored)
    found, several = _reach(nodes, roots, path.keys)
    owners, tags = _owners(roots, found), np.bincount(nodes.tags[found]).nonzero()[0].tolist()
    if not several and len(tags) == 1 and Tag.LIST < tags[0] < Tag.BIG_INTEGER:
        return runs.spread(rows[owners], nodes.scalars(tags[0], found), table.num_rows)
    if not tags:
        return pa.nulls(table.num_rows)
    decoded, values = nested.decode(nodes), dict[int, list[object]]()
    for owner, node in zip(owners.tolist(), found.tolist(), strict=True):
        values.setdefault(owner, []).append(decoded[node])
    listed = set((roots.searchsorted(np.concatenate([roots[:0], *several]), "right") - 1).tolist())
    each = [found if owner in listed or len(found) > 1 else found[0] for owner, found in values.items()]
    return runs.spread(rows[list(values)], kinds.array(each, JSON), table.num_rows)


def join_columns(columns: list[Column]) -> Column:
    """Put what `path_column` gave for several tables end to end, in a kind that changes no value."""
    found = {KINDS[values.type] for values in columns} - {"null"}
    kind = JSON if len(found) > 1 else next(iter(found), "null")
    return pa.chunked_array([kinds.widen(values, kind) for values in columns], kinds.TYPES[kind])


def present_rows(schema: Schema, table: ArrowTable, path: FieldPath) -> Positions:
    """The rows of a stored table that have anything but None at a path. A row may come more than once."""
    rows, stored = _present(schema, table, path)
    if path.keys is None or not len(rows):
        return rows
    nodes, roots = nested.nodes_of(stored)
    return rows[_owners(roots, _reach(nodes, roots, path.keys)[0])]


def non_empty_rows(schema: Schema, table: ArrowTable, path: FieldPath) -> Positions:
    """As `present_rows`, but empty text and an empty list do not count."""
    rows, stored = _present(schema, table, path)
    if not len(rows):
        return rows
    if (kind := KINDS[stored.type]) == JSON:
        nodes, roots = nested.nodes_of(stored)
        tags = nodes.tags[found := _reach(nodes, roots, path.keys)[0]]
        is_empty = (tags == Tag.LIST) & (nodes.spans(found)[1] == 0)
        is_empty |= (tags == Tag.TEXT) & (np.asarray(pc.binary_length(nodes.contents))[found] == 0)
        return rows[_owners(roots, found[~is_empty])]
    if kind.startswith(LIST):
        return rows[kinds.list_lengths(stored) > 0]
    return rows[np.asarray(pc.binary_length(stored)) > 0] if kind == "text" else rows


def leaves(schema: Schema, table: ArrowTable, path: FieldPath) -> list[Leaves]:
    """The values at a path that are neither dicts nor lists, and the elements of any lists there, by stored kind."""
    stored, count = schema.stored(table, path.field), table.num_rows
    if stored is not None and path.keys is None and _is_scalar(KINDS.get(stored.type, JSON)):
        return [Leaves(KINDS[stored.type], runs.single_array(stored), None)]
    rows, values = _present(schema, table, path)
    if not len(rows):
        return []
    if (kind := KINDS[values.type]) == JSON:
        found = [each._replace(rows=rows[each.rows]) for each in _nested_leaves(values, path.keys)]
    elif kind.startswith(LIST):
        found = [Leaves(kind.removeprefix(LIST), values.flatten(), rows.repeat(kinds.list_lengths(values)), True)]
    else:
        found = [Leaves(kind, values, rows)]
    return [_by_row(each, count) for each in found if each.values.null_count < len(each.values)]


def _is_scalar(kind: str) -> bool:
    return kind not in (JSON, "null") and not kind.startswith(LIST)


def _by_row(found: Leaves, count: int) -> Leaves:
    """Give every row an entry, if many have a value and none has two. That is quicker to test."""
    assert found.rows is not None
    if runs.is_rare(len(found.rows), count) or not np.diff(found.rows).all():
        return found
    return found._replace(values=runs.spread(found.rows, found.values, count), rows=None)


def _present(schema: Schema, table: ArrowTable, path: FieldPath) -> tuple[Positions, Column]:
    """The rows whose value of the path's field could have the path, and those values as they are stored."""
    if (stored := schema.stored(table, path.field)) is not None:
        rows, values = runs.present(stored)
        if path.keys is None or values.type == nested.JSON:
            return rows, values
    return np.empty(0, np.int64), pa.nulls(0)


def _nested_leaves(column: Column, keys: str | None) -> Iterator[Leaves]:
    nodes, roots = nested.nodes_of(column)
    reached = _reach(nodes, roots, keys)[0]
    for found, in_list in (reached, False), (np.sort(_elements(nodes, reached)), True):
        tags = nodes.tags[found]
        for tag in np.bincount(tags).nonzero()[0].tolist():
            if tag > Tag.LIST:
                values = nodes.scalars(tag, chosen := found[tags == tag])
                kind = BIG_INTEGER if tag == Tag.BIG_INTEGER else KINDS[values.type]
                yield Leaves(kind, values, _owners(roots, chosen), in_list)


def _reach(nodes: Nodes, roots: Positions, keys: str | None) -> tuple[Positions, list[Positions]]:
    """Find the nodes at the end of a path that are not None, in ascending order. Also returns the lists on the way."""
    if keys is None or not len(roots):
        return roots, []
    blocks = [_follow(nodes, roots[block], keys.split(".")) for block in slices(len(roots), BLOCK_ROWS)]
    return np.concatenate([found for found, _ in blocks]), [lists for _, passed in blocks for lists in passed]


def _follow(nodes: Nodes, roots: Positions, steps: list[str]) -> tuple[Positions, list[Positions]]:
    """Do `_reach` for some rows.

    `frontier` has the nodes that each number of the path's steps leads to. A key with dots takes several steps at once.
    """
    passed = []
    frontier: dict[int, list[Positions]] = {0: [roots]}
    for done in range(len(steps)):
        if done not in frontier:
            continue
        reached = np.concatenate(frontier.pop(done))
        if len(lists := reached[nodes.tags[reached] == Tag.LIST]):
            passed.append(lists)
            reached = np.concatenate([reached, _elements(nodes, lists)])
        members = ranges(*nodes.spans(reached[nodes.tags[reached] == Tag.DICT]))
        for stop, found in _with_keys(nodes, members, steps, done):
            frontier.setdefault(stop, []).append(found)
    found = np.sort(np.concatenate([roots[:0], *frontier.get(len(steps), [])]), kind="stable")
    return found[nodes.tags[found] != Tag.NULL], passed


def _with_keys(nodes: Nodes, members: Positions, steps: list[str], done: int) -> Iterator[tuple[int, Positions]]:
    """Yield the members of dicts whose key is the next step or several, with the number of steps that are then done."""
    if not len(members):
        return
    _, ends, text = nodes.keys.buffers()  # comparing the keys where they lie is quicker than Arrow's `take`
    offsets = np.frombuffer(ends, np.int64)[nodes.keys.offset :]
    starts = offsets.take(members)
    lengths = offsets[1:].take(members) - starts
    for stop in range(done + 1, len(steps) + 1):
        key = ".".join(steps[done:stop]).encode()
        if len(alike := np.flatnonzero(lengths == len(key))):
            yield stop, members.take(alike)[_has_bytes(text, starts.take(alike), key)]


def _has_bytes(data: pa.Buffer, starts: Positions, wanted: bytes) -> NDArray[np.bool_]:
    """Mask the places in a buffer at which these bytes follow. Up to eight are compared at a time, as one integer."""
    same, done = np.ones(len(starts), bool), 0
    while done < len(wanted):
        size = min(8, 2 ** ((len(wanted) - done).bit_length() - 1))
        words = np.ndarray(data.size - done - size + 1, f"<u{size}", data, done, (1,))  # one at every byte
        same &= words[starts] == int.from_bytes(wanted[done : done + size], "little")
        done += size
    return same


def _owners(roots: Positions, found: Positions) -> Positions:
    """The index of the value that each of some ascending nodes is in."""
    if len(found) == len(roots) and (found >= roots).all() and (found[:-1] < roots[1:]).all():
        return np.arange(len(roots))
    return roots.searchsorted(found, "right") - 1


def _elements(nodes: Nodes, among: Positions) -> Positions:
    """The elements of those nodes that are lists, and of the lists among the elements."""
    found = [among[:0]]
    while len(lists := among[nodes.tags[among] == Tag.LIST]):
        found.append(among := ranges(*nodes.spans(lists)))
    return np.concatenate(found)
