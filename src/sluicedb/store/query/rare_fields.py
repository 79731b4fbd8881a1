"""Read many fields that few rows have, in time that follows the values read and not the number of fields.

Taking rows from a column costs tens of microseconds however few they are. So the values of all such fields are put in
one array for each kind, in order of row, and a read takes from those arrays.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from sluicedb.core.sizes import ranges
from sluicedb.store.schema import kinds, runs
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import Column, Positions
from sluicedb.store.storage.layers.patches import PatchedPart
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion

MANY_FIELDS = 32  # up to this many are read column by column
SMALL_PART = 4096  # in fewer rows than this, a field that is rare in the collection may be stored plainly


class Cells(NamedTuple):
    """Values of one kind, each with its row and the number of its field."""

    rows: Positions
    fields: Positions
    values: Column


class RareFields(NamedTuple):
    """The rare ones among the fields that a read wants. A field's number is its place among all that are wanted."""

    others: Schema  # the wanted columns that are not rare
    sources: dict[CollectionPart, tuple[Positions, list[Cells]]]  # for each part: what its cells' numbers stand for

    @classmethod
    def of(cls, version: CollectionVersion, wanted: Schema) -> Self | None:
        """Returns None unless many of the wanted fields are rare."""
        if len(wanted.fields) <= MANY_FIELDS:
            return None
        return version.cache.get(("rare fields", *wanted.names), lambda: [cls._find(version, wanted)])[0]

    @classmethod
    def _find(cls, version: CollectionVersion, wanted: Schema) -> Self | None:
        bases = [part.base if isinstance(part, PatchedPart) else part for part in version.parts]
        common = {name for part in version.parts if isinstance(part, PatchedPart) for name in part.patches}
        common.update(name for base in bases if base.count >= SMALL_PART for name in base.rows.plain.column_names)
        rare = ({name for base in bases for name in base.rows.encoded} - common) & wanted.fields.keys()
        if len(rare) <= MANY_FIELDS:
            return None
        numbers, sources = {name: at for at, name in enumerate(wanted.fields)}, {}
        for part, base in zip(version.parts, bases, strict=True):
            held = tuple((name, wanted.fields[name]) for name in base.columns.column_names if name in rare)
            cells = base.paths.get(("cells", held), partial(_by_row, base, held))
            sources[part] = np.array([numbers[name] for name, _ in held], np.int64), cells
        return cls(
            replace(wanted, fields={name: kind for name, kind in wanted.fields.items() if name not in rare}), sources
        )

    def take(self, version: CollectionVersion, positions: Positions) -> Iterator[Cells]:
        """Copy the values of these rows. The cells' rows are indexes into `positions`."""
        pieces, order = version.split(positions)
        indexes, done = np.arange(len(positions)) if order is None else order.argsort(), 0
        for part, rows in pieces:
            numbers, stored = self.sources[part]
            for each in stored:
                firsts = each.rows.searchsorted(rows)
                if len(chosen := ranges(firsts, counts := each.rows.searchsorted(rows, "right") - firsts)):
                    owners = indexes[done : done + len(rows)].repeat(counts)
                    yield Cells(owners, numbers[each.fields[chosen]], runs.take_rows(each.values, chosen))
            done += len(rows)


def _by_row(part: CollectionPart, fields: tuple[tuple[str, str], ...]) -> list[Cells]:
    """All of a part's values of some fields, which are given with their kinds, in order of row."""
    by_kind: dict[str, list[Cells]] = defaultdict(list)
    for number, (name, kind) in enumerate(fields):
        rows, values = runs.present(part.columns[name])
        if len(rows):
            by_kind[kind].append(Cells(rows, np.full(len(rows), number), kinds.widen(values, kind)))
    return [_joined(each) for each in by_kind.values()]


def _joined(cells: list[Cells]) -> Cells:
    """Join cells of one kind, in order of row."""
    rows, fields, values = zip(*cells, strict=True)
    order = (every := np.concatenate(rows)).argsort(kind="stable")
    return Cells(every[order], np.concatenate(fields)[order], runs.take_rows(pa.concat_arrays(values), order))


def to_columns(wanted: Schema, cells: list[Cells], count: int) -> dict[str, Column]:
    """Make a column of `count` rows for each wanted field. Those that have no cells share an empty one."""
    empty = {kind: runs.nulls(count, kinds.TYPES[kind]) for kind in set(wanted.fields.values())}
    columns, names = {name: empty[kind] for name, kind in wanted.fields.items()}, list(wanted.fields)
    for arrow in {each.values.type for each in cells}:
        rows, fields, values = _joined([each for each in cells if each.values.type == arrow])
        order = fields.argsort(kind="stable")
        numbers, starts = np.unique(fields[order], return_index=True)
        for number, chosen in zip(numbers.tolist(), np.split(order, starts[1:]), strict=True):
            columns[names[number]] = runs.from_present(rows[chosen], runs.take_rows(values, chosen), count)
    return columns


def fill(
    dicts: list[dict[str, object]],
    names: list[str],
    cells: list[Cells],
    others: dict[str, tuple[Positions | None, Column]],
) -> None:
    """Put cells, and the `others` with the rows that they cover, in each row's dict, in the order of `names`."""
    for name, (covered, column) in others.items():
        at, values = runs.present(column)
        cells = [*cells, Cells(at if covered is None else covered[at], np.full(len(at), names.index(name)), values)]
    rows, fields = np.concatenate([each.rows for each in cells]), np.concatenate([each.fields for each in cells])
    order, values = fields.argsort(kind="stable"), [value for each in cells for value in each.values.to_pylist()]
    for row, field, at in zip(rows[order].tolist(), fields[order].tolist(), order.tolist(), strict=True):
        dicts[row][names[field]] = values[at]
