"""Build columns of the kind "json" from Arrow's own types, by array operations and without Python's objects."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core.sizes import ranges
from sluicedb.store.schema import nested, runs
from sluicedb.store.schema.nested import COUNT_BITS, IN_NUMBER, Nodes, Tag
from sluicedb.store.schema.runs import Column, Positions

TAG_OF_TYPE = {arrow: tag for tag, (arrow, _) in IN_NUMBER.items()} | {pa.null(): Tag.NULL}
TAG_OF_TYPE |= {pa.large_string(): Tag.TEXT, pa.large_binary(): Tag.BYTES}
TAG_OF_TYPE |= {pa.uuid(): Tag.UUID, nested.DECIMAL: Tag.DECIMAL}


def of_scalars(values: Column) -> Column:
    """Convert an array of any stored kind but a list."""
    if values.type == nested.JSON:
        return values
    (rows, found), tag = runs.present(values), TAG_OF_TYPE[values.type]
    keys, sizes = pa.repeat(pa.scalar("", pa.large_string()), len(rows)), np.zeros(len(values), np.int64)
    numbers, contents, sizes[rows] = np.zeros(len(rows), np.int64), keys.view(pa.large_binary()), 1
    if tag in IN_NUMBER:
        numbers[:] = nested.bits_of(tag, found)
    elif tag != Tag.NULL:
        contents = (found.storage if tag in (Tag.UUID, Tag.DECIMAL) else found).cast(pa.large_binary())
    return nested.column_of(Nodes(keys, np.full(len(rows), tag, np.int8), numbers, contents), _offsets(sizes))


def of_structs(structs: Column, members: list[Column]) -> Column:
    """Make a dict of each row of an array of structs. `members` are its members, of the kind "json"."""
    is_valid, width = structs.is_valid().to_numpy(zero_copy_only=False), len(members)
    rows, names = is_valid.nonzero()[0], pa.array([member.name for member in structs.type], pa.large_string())
    chosen = (rows[:, None] + len(structs) * np.arange(width)).reshape(-1), np.tile(np.arange(width), len(rows))
    children = pa.concat_arrays([pa.nulls(0, nested.JSON), *members])
    return of_containers(structs, is_valid * width, children, names, chosen)


def of_containers(
    parents: Column,
    counts: Positions,
    children: Column,
    keys: Column | None = None,
    chosen: tuple[Positions, Positions] | None = None,
) -> Column:
    """Make a list of each row of `parents` that is not null or, given a key for each child, a dict.

    `children` is of the kind "json", and has `counts` values for each row. A row's nodes are the container, then the
    first node of each child, its *head*, and then the other nodes of each child, its *tail*.

    `chosen` has each child's index in `children` and in `keys`, if those are not in order. That saves copying them.
    """
    is_valid = parents.is_valid().to_numpy(zero_copy_only=False)
    nodes, roots = nested.nodes_of(children)
    tails = np.maximum(np.diff(children.storage.offsets.to_numpy()) - 1, 0) if len(children) else roots
    if chosen is not None:
        roots, tails = roots[chosen[0]], tails[chosen[0]]
    tails_before = _offsets(tails)
    row_tails_before = tails_before[_offsets(counts)]
    offsets = _offsets(is_valid + counts + np.diff(row_tails_before))
    heads = ranges(offsets[:-1] + 1, counts)
    tail_starts = (offsets[:-1] + 1 + counts - row_tails_before[:-1]).repeat(counts) + tails_before[:-1]

    blank = len(nodes.tags)  # the index of a node of None, which is put after the children's
    sources = np.full(offsets[-1], blank)
    sources[heads] = np.where(roots < 0, blank, roots)
    sources[ranges(tail_starts, tails)] = ranges(roots + 1, tails)
    tags, numbers = np.append(nodes.tags, np.int8(Tag.NULL))[sources], np.append(nodes.numbers, 0)[sources]
    numbers[heads] += np.where(tails > 0, tail_starts - heads - 1, 0) << COUNT_BITS  # a tail came right after its head
    tags[containers := offsets[:-1][is_valid]] = Tag.LIST if keys is None else Tag.DICT
    numbers[containers] = 1 << COUNT_BITS | counts[is_valid].astype(np.int64)
    contents = pa.concat_arrays([nodes.contents, pa.array([b""], pa.large_binary())]).take(sources)
    every_key = [nodes.keys, pa.array([""], pa.large_string())]
    if keys is not None:
        every_key.append(keys)
        sources[heads] = blank + 1 + (np.arange(len(heads)) if chosen is None else chosen[1])
    return nested.column_of(Nodes(pa.concat_arrays(every_key).take(sources), tags, numbers, contents), offsets)


def _offsets(sizes: NDArray[Any]) -> Positions:
    return np.concatenate([[0], sizes.cumsum(dtype=np.int64)])
