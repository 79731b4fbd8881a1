"""Patches. A patch holds one column's new values for some rows of one part, so that an update rewrites nothing else.

A part has a list of patches for each column that was updated. The last patch that has a row decides its value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sluicedb.core.files.sections import SectionWriter
from sluicedb.core.versioned import lazy
from sluicedb.sparse.postings import Postings
from sluicedb.store.indexes import postings
from sluicedb.store.indexes.postings import PostingsBlock
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import ArrowTable, Column, Positions, single_array, take_rows
from sluicedb.store.schema.rows import read_table, weight, write_table
from sluicedb.store.schema.vectors import NO_ROWS
from sluicedb.store.storage.layers.vector_blocks import match
from sluicedb.store.storage.parts import CollectionPart, SegmentFile

Patches = Mapping[str, tuple["Patch", ...]]  # by column


class Patch(CollectionPart):
    """New values of the column `name`, as a part of its own that filters can test. It has no ids."""

    changed: Positions  # ascending: for each of the patch's rows, the row that it changes
    is_stored = False

    def __init__(self, name: str, count: int, size: int) -> None:
        super().__init__(count, weight(0, 0, size + 8 * count))
        self.name, self.changes = name, count
        self._blocks: list[PostingsBlock] = []

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        return NO_ROWS, NO_ROWS

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        if not self._blocks:
            loaded = self._stored_postings(schema) or postings.build(self.columns[name], name, schema)
            self._blocks = [PostingsBlock(0, self.count, loaded)]
        return self._blocks

    def reopened(self) -> "Patch":
        """The same patch, with none of its stored bytes taken as checked."""
        return self

    def _stored_postings(self, schema: Schema) -> Postings | None:
        return None


class MemoryPatch(Patch):
    """A patch that is still in the log."""

    def __init__(self, name: str, changed: Positions, values: Column) -> None:
        super().__init__(name, len(changed), values.get_total_buffer_size())
        self.changed, self._values = changed, values

    @lazy
    def columns(self) -> ArrowTable:
        return pa.table({self.name: self._values})


class StoredPatch(Patch):
    """The patch that a mapped file holds under the number `key`."""

    is_stored = True

    def __init__(self, listed: SegmentFile, key: int, name: str) -> None:
        self.listed, self.key, sections = listed, key, listed.file.header["sections"]
        super().__init__(name, sections[f"{key}/rows"]["size"] // 8, sections[f"{key}/values"]["size"])

    @lazy
    def changed(self) -> Positions:  # type: ignore[override]
        return self.listed.file.read(f"{self.key}/rows").view(np.int64)

    @lazy
    def columns(self) -> ArrowTable:
        return read_table(self.listed.file.read(f"{self.key}/values")).rename_columns([self.name])

    def reopened(self) -> Patch:
        return StoredPatch(self.listed.reopened(), self.key, self.name)

    def _stored_postings(self, schema: Schema) -> Postings | None:
        return postings.read(self.listed.file, self.name, schema, f"{self.key}/", self.count)


def merge(patches: Sequence[Patch], schema: Schema) -> Patch:
    """Make one patch that has the effect of these."""
    if len(patches) == 1:
        return patches[0]
    name, every = patches[0].name, np.concatenate([patch.changed for patch in patches])
    changed, from_end = np.unique(every[::-1], return_index=True)
    values = pa.concat_arrays([single_array(schema.values(patch.columns, name)) for patch in patches])
    return MemoryPatch(name, changed, take_rows(values, len(every) - 1 - from_end))


def write(out: SectionWriter, key: int, patch: Patch, schema: Schema) -> dict[str, Any]:
    """Add a patch's sections to a file. Returns its share of the `postings` entry of the file's footer."""
    out.add_arrays({"rows": patch.changed}, f"{key}/")
    with out.streaming(f"{key}/values") as file:
        write_table(patch.columns.rename_columns(["values"]), file)
    return postings.write(out, patch.columns, schema, f"{key}/")


class PatchedPart(CollectionPart):
    """A part as its patches leave it. Reading some rows takes time in proportion to those rows.

    Its postings are the base's alone. Whatever uses them must also use those of the patches.
    """

    def __init__(self, base: CollectionPart, patches: Patches, schema: Schema) -> None:
        super().__init__(base.count, base.weight + sum(patch.weight for each in patches.values() for patch in each))
        self.base, self.patches, self._schema = base, patches, schema

    @lazy
    def columns(self) -> ArrowTable:
        return self._overlay(self.base.columns, None, list(self.patches))

    def source_of(self, name: str) -> CollectionPart:
        return self if name in self.patches else self.base

    def take(self, rows: Positions, names: tuple[str, ...] | None = None) -> ArrowTable:
        patched = [name for name in self.patches if names is None or name in names]
        return self._overlay(self.base.take(rows, names), rows, patched)

    def field(self, schema: Schema, name: str, rows: Positions) -> Column:
        return self._patched(self.base.field(schema, name, rows), rows, name, schema)

    def append_cells(self, schema: Schema, row: int, columns: dict[str, list[Any]]) -> None:
        self.base.append_cells(schema, row, columns)
        for name in self.patches.keys() & columns.keys():
            for patch in reversed(self.patches[name]):
                if (slot := int(patch.changed.searchsorted(row))) < patch.count and patch.changed[slot] == row:
                    columns[name].pop()
                    patch.append_cells(schema, slot, {name: columns[name]})
                    break

    def copied_bytes(self, rows: Positions, names: tuple[str, ...]) -> int:
        patches = (patch for name in names for patch in self.patches.get(name, ()))
        patched = sum(patch.copied_bytes(match(patch.changed, rows)[1], (patch.name,)) for patch in patches)
        return self.base.copied_bytes(rows, names) + patched

    def lookup(self, ids: Column, keys: Positions) -> tuple[Positions, Positions]:
        return self.base.lookup(ids, keys)

    def postings_blocks(self, name: str, schema: Schema) -> list[PostingsBlock]:
        return self.base.postings_blocks(name, schema)

    def _overlay(self, table: ArrowTable, rows: Positions | None, names: list[str]) -> ArrowTable:
        """Apply the patches of the named columns to a table of some or all of the base's rows."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name in names:
            columns[name] = self._patched(single_array(self._schema.values(table, name)), rows, name, self._schema)
        return pa.table(columns)

    def _patched(self, values: Column, rows: Positions | None, name: str, schema: Schema) -> Column:
        """Put the base's values and then the patches' end to end, and take each row from the last that has it."""
        pieces, sources, end = [values], np.arange(len(values)), len(values)
        for patch in self.patches.get(name, ()):
            found, slots = (patch.changed, np.arange(patch.count)) if rows is None else match(patch.changed, rows)
            if len(found):
                pieces.append(patch.field(schema, name, slots))
                sources[found] = np.arange(end, end := end + len(found))
        return take_rows(pa.concat_arrays(pieces), sources) if len(pieces) > 1 else values
