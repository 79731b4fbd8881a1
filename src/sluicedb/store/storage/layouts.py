"""A layout is what a manifest describes: segments with their live rows, and indexes, all as open files.

The functions here make the next layout from a version, and write whatever new files it needs as drafts. They commit
nothing.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.errors import InputError
from sluicedb.core.files.sections import ListedFile
from sluicedb.store.indexes.partitions import NewPath, PartitionIndex
from sluicedb.store.schema.fields import Schema, check_field_names, unknown_name_error
from sluicedb.store.schema.vectors import declaration, with_vector_field, without_vector_field
from sluicedb.store.storage import segments
from sluicedb.store.storage.catalogue import Head
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.commits import Manifest
from sluicedb.store.storage.layers.layered import LayeredPart, Mask
from sluicedb.store.storage.layers.patches import StoredPatch
from sluicedb.store.storage.log import WriteLog, update_parts
from sluicedb.store.storage.parts import StoredSegment
from sluicedb.store.storage.version import CollectionVersion, files_of

Value = TypeVar("Value")
MaskedSegments = list[tuple[LayeredPart, Mask]]  # segments, and which of their rows are live


class Layout(NamedTuple):
    """The whole state of a collection whose log is empty."""

    schema: Schema
    segments: MaskedSegments
    indexes: Mapping[str, PartitionIndex]  # by vector field

    @property
    def files(self) -> list[ListedFile]:
        return files_of([segment for segment, _ in self.segments], self.indexes)

    def version(self, head: Head) -> CollectionVersion:
        return CollectionVersion(head, self.schema, WriteLog(self.segments), self.indexes)

    def indexed(self, backend: Backend, new_path: NewPath) -> "Layout":
        """Return the layout with a partition for each large block of an indexed field, and for no others."""
        indexes = {}
        for field, index in self.indexes.items():
            blocks = (block for segment, _ in self.segments for block in segment.stored_blocks(field))
            indexes[field] = index.for_blocks(blocks, backend, new_path)
        return self._replace(indexes=indexes)

    def manifest(self) -> Manifest:
        listed = []
        for each, is_live in self.segments:
            entry = {
                **each.segment.listed.reference,
                "renamed": each.segment.renamed,
                "vectors": {name: [one.listed.reference for one in each.stored_blocks(name)] for name in each.vectors},
                "patches": {
                    name: [{**one.listed.reference, "key": one.key} for one in each.stored_patches(name)]
                    for name in each.patches
                },
            }
            listed.append((entry, is_live))
        return Manifest(self.schema, listed, {name: index.manifest_entry() for name, index in self.indexes.items()})


def flushed(change: Change, new_path: NewPath) -> Layout:
    """Write the log and then a change to files: their rows to new segments, and their updates to layers."""
    version, chunks = change.version, change.chunks
    parts = update_parts(version.layered, change.update, change.schema) if change.update else version.layered

    def remaining() -> Mask:
        is_live = version.live_mask(0, version.starts[-1])
        is_live[change.deleted()] = False
        return is_live

    if version.log.count:
        chunks = itertools.chain(parts[-1].chunks(remaining()[version.starts[-2] :]), chunks)
    new = segments.write(chunks, lambda: change.schema, new_path)
    is_live = np.concatenate([remaining()[: version.log.start], np.ones(sum(each.count for each in new), bool)])
    repeats = segments.superseded_rows([each.segment for each in new])
    change.check_repeats([each.segment for each in new], repeats)
    is_live[repeats + version.log.start] = False
    kept = _with_live_rows(parts[: len(version.segments)] + new, is_live)
    stored = segments.store_layers([segment for segment, _ in kept], change.schema, new_path)
    return Layout(change.schema, [(each, mask) for each, (_, mask) in zip(stored, kept, strict=True)], version.indexes)


def current(version: CollectionVersion) -> Layout:
    """The layout of a version whose log is empty."""
    masked = _with_live_rows(version.segments, version.live_mask(0, version.log.start))
    return Layout(version.schema, masked, version.indexes)


def rewritten(parts: Iterable[tuple[LayeredPart, Mask]], schema: Schema, new_path: NewPath) -> MaskedSegments:
    """Write the live rows of these parts to new segments, which have no patches and one block for each field."""
    chunks = (rows for part, is_live in parts for rows in part.chunks(is_live))
    return [(each, np.ones(each.count, bool)) for each in segments.write(chunks, lambda: schema, new_path)]


def copied(source: CollectionVersion, new_path: NewPath) -> Layout:
    """Copy the live rows and the index settings of a version, which may be another collection's."""
    parts = _with_live_rows(source.layered, source.live_mask(0, source.starts[-1]))
    indexes = {field: replace(index, partitions={}) for field, index in source.indexes.items()}
    return Layout(source.schema, rewritten(parts, source.schema, new_path), indexes)


def renamed(version: CollectionVersion, old: str, new: str | None, new_path: NewPath) -> Layout:
    """Rename a field of either sort, or drop it if `new` is None. No row is rewritten, though the log is flushed."""
    schema, is_vector = _renamed_schema(version.schema, old, new), old not in version.schema.fields
    layout, masked = flushed(Change(version), new_path), []
    for each, is_live in layout.segments:
        base, columns, vectors = each.segment, each.patches, each.vectors
        if is_vector:
            vectors = _rename_key(vectors, old, new)
        else:
            columns = _rename_key(columns, old, new)
            if new is not None and new in columns:
                columns[new] = tuple(StoredPatch(one.listed, one.key, new) for one in each.stored_patches(old))
            base = StoredSegment(base.listed, base.renaming(old, new))
        masked.append((LayeredPart(base, columns, vectors, schema), is_live))
    return Layout(schema, masked, _rename_key(layout.indexes, old, new) if is_vector else layout.indexes)


def _renamed_schema(schema: Schema, old: str, new: str | None) -> Schema:
    """Raise unless `old` is a field, and `new` is None or a free name. A metadata field of that name comes first."""
    if not isinstance(old, str) or (old not in schema.fields and old not in schema.specs):
        raise unknown_name_error("field", old, [*schema.fields, *schema.specs])
    if new is not None:
        check_field_names([new])
        if new in (schema.fields if old in schema.fields else schema.specs) or new in schema.vectors:
            raise InputError(f"there is a field {new!r} already; drop or rename that one first")
    if old in schema.fields:
        declared = list(_rename_key(dict.fromkeys(schema.declared), old, new))
        return replace(schema, fields=_rename_key(schema.fields, old, new), declared=declared)
    without = without_vector_field(schema, old)
    return without if new is None else with_vector_field(without, new, declaration(schema, old))


def _rename_key(items: Mapping[str, Value], old: str, new: str | None) -> dict[str, Value]:
    names = (new if name == old else name for name in items)
    return {name: value for name, value in zip(names, items.values(), strict=True) if name is not None}


def _with_live_rows(parts: list[LayeredPart], is_live: Mask) -> MaskedSegments:
    """Pair each part that has live rows with its share of a mask over all of their rows."""
    masks = np.split(is_live, np.cumsum([part.count for part in parts], dtype=np.int64))
    return [(part, mask) for part, mask in zip(parts, masks, strict=False) if mask.any()]
