"""A part together with all that is kept beside it: the patches of its columns, and its blocks of vectors.

Patches and blocks are *layers*: an update adds one on top, and the latest wins. Layers are merged as segments are, so a
part has few of them. Those that are still in the log come last in each list.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.files.sections import ListedFile
from sluicedb.store.indexes import sketches
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.rows import RowChunk, chunk_rows, chunk_slices
from sluicedb.store.schema.updates import Update
from sluicedb.store.storage.layers import patches, vector_blocks
from sluicedb.store.storage.layers.patches import MemoryPatch, Patch, PatchedPart, Patches, StoredPatch
from sluicedb.store.storage.layers.vector_blocks import MemoryVectors, StoredVectors, VectorBlock
from sluicedb.store.storage.parts import CollectionPart, StoredSegment

GROWTH = 3.5  # a merge makes a row's segment or layer this many times larger, so a row moves O(log n) times

Blocks = Mapping[str, tuple[VectorBlock, ...]]  # by vector field
Layer = TypeVar("Layer", bound=Patch | VectorBlock)
Mask = NDArray[np.bool_]


def first_to_merge(sizes: Sequence[float], small: float = 0, largest: float = math.inf) -> int:
    """Return the earliest item that should merge with all the later ones, or else the last item.

    Items that together are no more than `small` always merge, and none merge into more than `largest`.
    """
    first, total, biggest = len(sizes) - 1, 0.0, 0.0
    for at in reversed(range(len(sizes))):
        total, biggest = total + sizes[at], max(biggest, sizes[at])
        if total > largest:
            break
        if total <= small or total >= GROWTH * biggest:
            first = at
    return first


def stored_count(layers: Sequence[Patch | VectorBlock]) -> int:
    """How many of the layers are in files."""
    return sum([layer.is_stored for layer in layers])


def add_layers(columns: Patches, vectors: Blocks, update: Update, schema: Schema) -> tuple[Patches, Blocks]:
    """Put an update on top of a part's layers. A mapping that it does not touch is returned as it is."""
    for name, (rows, values) in update.columns.items():
        patch: Patch = MemoryPatch(name, rows, values)
        columns = {**columns, name: _push(columns.get(name, ()), patch, partial(patches.merge, schema=schema))}
    for name, given in update.vectors.items():
        block: VectorBlock = MemoryVectors(schema.specs[name], *given)
        vectors = {**vectors, name: _push(vectors.get(name, ()), block, vector_blocks.merge_in_memory)}
    return columns, vectors


def _push(layers: tuple[Layer, ...], new: Layer, merge: Callable[[Sequence[Layer]], Layer]) -> tuple[Layer, ...]:
    """Add a layer, and merge those in memory if that is due."""
    stored, layers = stored_count(layers), (*layers, new)
    first = stored + first_to_merge([layer.changes for layer in layers[stored:]])
    return layers if first == len(layers) - 1 else (*layers[:first], merge(layers[first:]))


class LayeredPart:
    """A segment or the log's rows as `base`, and its layers. `part` has the columns as the patches leave them."""

    def __init__(self, base: CollectionPart, columns: Patches, vectors: Blocks, schema: Schema) -> None:
        self.base, self.patches, self.vectors, self.count = base, columns, vectors, base.count
        self.part = PatchedPart(base, columns, schema) if columns else base
        self._current: dict[str, list[Mask | None]] = {}

    @property
    def segment(self) -> StoredSegment:
        """The base, where that is known to be a segment."""
        return cast(StoredSegment, self.base)

    @property
    def weight(self) -> int:
        return self.part.weight + sum(block.nbytes for each in self.vectors.values() for block in each)

    @property
    def files(self) -> list[ListedFile]:
        """A segment's file and those of its layers, some of them more than once."""
        layers = (layer for each in (*self.patches.values(), *self.vectors.values()) for layer in each)
        return [self.segment.listed, *(one.listed for one in layers if isinstance(one, StoredPatch | StoredVectors))]

    @property
    def holds_old_values(self) -> bool:
        """Whether a segment's files may have values that were since updated, or that belong to a dropped field."""
        own = any(block.name == self.segment.name for name in self.vectors for block in self.stored_blocks(name))
        dropped = None in self.segment.renamed.values() or (self.segment.has_vectors and not own)
        return bool(self.patches) or dropped or any(len(blocks) > 1 for blocks in self.vectors.values())

    @property
    def has_old_sketches(self) -> bool:
        """Whether rewriting a segment would give any of its vectors a later version of the sketches."""
        return any(sketches.is_old(block.file) for name in self.vectors for block in self.stored_blocks(name))

    def stored_blocks(self, field: str) -> list[StoredVectors]:
        return [block for block in self.vectors.get(field, ()) if isinstance(block, StoredVectors)]

    def stored_patches(self, name: str) -> list[StoredPatch]:
        return [patch for patch in self.patches.get(name, ()) if isinstance(patch, StoredPatch)]

    def updated(self, update: Update, schema: Schema) -> "LayeredPart":
        """Return this part with an update on top."""
        if not update.columns and not update.vectors:
            return self
        new = LayeredPart(self.base, *add_layers(self.patches, self.vectors, update, schema), schema)
        if not update.columns:
            new.part = self.part  # and so its cached filters
        if not update.vectors:
            new._current = self._current
        return new

    def current_blocks(self, field: str) -> list[tuple[VectorBlock, Mask | None]]:
        """A field's blocks, each with a mask of the slots that no later block overrides, or None for all of them."""
        blocks = self.vectors.get(field, ())
        if len(blocks) < 2:
            return [(block, None) for block in blocks]
        if field not in self._current:
            overridden, masks = np.zeros(self.count, bool), []
            for block in reversed(blocks):
                mask = ~(overridden if block.rows is None else overridden[block.rows])
                masks.append(None if mask.all() else mask)
                overridden[slice(None) if block.rows is None else block.changed_rows()] = True
            self._current[field] = masks[::-1]
        return list(zip(blocks, self._current[field], strict=True))

    def eligible_slots(self, field: str, mask: Mask) -> Iterator[tuple[VectorBlock, Mask]]:
        """Turn a mask of rows into a mask of slots for each of a field's blocks. Where they are alike, it is `mask`."""
        for block, current in self.current_blocks(field):
            slots = mask if block.rows is None else mask[block.rows]
            yield block, slots if current is None else slots & current

    def overridden_vectors(self) -> int:
        """The most vectors that any one field stores though later blocks override them."""
        fields = ([mask for _, mask in self.current_blocks(name) if mask is not None] for name in self.vectors)
        return max((sum(len(mask) - int(np.count_nonzero(mask)) for mask in masks) for masks in fields), default=0)

    def chunks(self, is_live: Mask) -> Iterator[RowChunk]:
        """Copy the live rows, in chunks of bounded size."""
        live: Positions = np.flatnonzero(is_live)
        singles = sum(block.count * block.spec.row_bytes for each in self.vectors.values() for block in each)
        sizes = [vector_blocks.matrix_bytes(blocks, live) for blocks in self.vectors.values()]
        for chunk in chunk_slices(len(live), chunk_rows(self.count, self.part.weight + singles), sizes):
            vectors = {name: vector_blocks.gather(blocks, live[chunk]) for name, blocks in self.vectors.items()}
            yield RowChunk(self.part.take(live[chunk]), vectors)

    def reopened(self, schema: Schema) -> "LayeredPart":
        """Open a segment's files again, so that damage done since they were checked does not get new checksums."""
        columns = {name: tuple(one.reopened() for one in layers) for name, layers in self.patches.items()}
        vectors = {name: tuple(one.reopened() for one in layers) for name, layers in self.vectors.items()}
        return LayeredPart(self.segment.reopened(), columns, vectors, schema)
