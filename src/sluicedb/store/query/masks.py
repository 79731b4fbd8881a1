"""Evaluate a parsed filter as a boolean mask over the rows of each part."""

import functools
import operator
from collections.abc import Iterator
from functools import partial

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.core.errors import InputError
from sluicedb.core.sizes import slices
from sluicedb.sparse.tokens import ARROW_BATCH
from sluicedb.sparse.vocabulary import WordVocabulary
from sluicedb.store.query import comparisons
from sluicedb.store.query.comparisons import Mask, Place, TestedValues, put
from sluicedb.store.query.filters import CONNECTIVES, Filter
from sluicedb.store.schema import paths
from sluicedb.store.schema.fields import TEXT, Schema
from sluicedb.store.schema.kinds import take_rows
from sluicedb.store.schema.paths import FieldPath
from sluicedb.store.storage.layers.layered import LayeredPart
from sluicedb.store.storage.layers.patches import PatchedPart
from sluicedb.store.storage.parts import CollectionPart
from sluicedb.store.storage.version import CollectionVersion, PartSelection


def select(version: CollectionVersion, where: Filter | None) -> list[PartSelection]:
    """Return the live rows that pass a filter, for each part that has any."""
    return version.live_rows if where is None else version.cache.get(where, lambda: list(_select(version, where)))


def _select(version: CollectionVersion, where: Filter) -> Iterator[PartSelection]:
    for part, start, is_live, live in version.live_rows:
        mask = part_mask(where, version.layered_at(start), version.schema, None)
        if size := int(np.count_nonzero(mask := mask if live == part.count else mask & is_live)):
            yield PartSelection(part, start, mask, size)


def part_mask(where: Filter, layered: LayeredPart, schema: Schema, place: Place) -> Array:
    """Mask the part's rows, live or deleted, that pass. It is cached, so after a write only new rows are tested."""
    try:
        if where.tests_vectors:  # an update of vectors keeps the part, and so its cache
            return _with_vectors(where, layered, schema, place)
        return layered.part.cache.get((where, place), partial(evaluate, where, layered.part, schema, place))
    except UnicodeEncodeError as error:
        raise InputError(f"the filter has {error.object!a:.60}, which is not valid text") from None


def evaluate(where: Filter, part: CollectionPart, schema: Schema, place: Place) -> Array:
    """As `part_mask`, for a filter that tests no vectors. The mask is new."""
    test, values, path, _ = where
    if test in CONNECTIVES:
        return _connected(test, (evaluate(each, part, schema, place) for each in values))
    if isinstance(part, PatchedPart):  # the base and each patch keep their own caches
        mask = evaluate(where, part.base, schema, place)
        for patch in part.patches.get(TEXT if test == "$phrase" else path.field, ()):
            mask[put(patch.changed, place)] = evaluate(where, patch, schema, place)
        return mask
    if test == "$phrase":
        return put(_with_phrase(part, schema, values[0]), place)
    if test in ("$exists", "$empty"):
        return ~part.paths.get((test, path, place), lambda: put(~_by_presence(part, schema, path, test), place))
    tested = part.paths.get(path, partial(_prepare, part, schema, path))
    found = [mask for each in tested if (mask := each.rows(test, values, place)) is not None]
    return functools.reduce(operator.ior, found) if found else put(np.zeros(part.count, bool), place)


def _with_vectors(where: Filter, layered: LayeredPart, schema: Schema, place: Place) -> Array:
    """As `evaluate`, for any filter."""
    if not where.tests_vectors:
        return evaluate(where, layered.part, schema, place)
    if where.operator in CONNECTIVES:
        return _connected(where.operator, (_with_vectors(each, layered, schema, place) for each in where.operands))
    mask = np.zeros(layered.count, bool)
    for block, current in layered.current_blocks(where.path.field):
        mask[block.rows_of(np.arange(block.count) if current is None else np.flatnonzero(current))] = True
    return put(mask, place)


def _connected(connective: str, masks: Iterator[Array]) -> Array:
    """Combine new masks, in the place of the first."""
    mask = functools.reduce(operator.iand if connective == "$and" else operator.ior, masks)
    return ~mask if connective == "$not" else mask


def _prepare(part: CollectionPart, schema: Schema, path: FieldPath) -> list[TestedValues]:
    return [comparisons.prepare(leaves, part.count) for leaves in paths.leaves(schema, part.columns, path)]


def _by_presence(part: CollectionPart, schema: Schema, path: FieldPath, test: str) -> Mask:
    """Mask the rows that pass "$exists" or "$empty"."""
    mask = np.full(part.count, test == "$empty")
    find = paths.present_rows if test == "$exists" else paths.non_empty_rows
    mask[find(schema, part.columns, path)] = test == "$exists"
    return mask


def _with_phrase(part: CollectionPart, schema: Schema, text: str) -> Mask:
    """The postings give the rows that have all of a phrase's terms, and the texts of those are then read."""
    phrase, mask = schema.text_tokenizer.phrase(text), np.zeros(part.count, bool)
    for block in part.postings_blocks(TEXT, schema):
        lists, found = block.postings.lists, block.postings.vocabulary.find(WordVocabulary.from_strings(phrase.terms))
        if (found < 0).any():
            continue
        counts = np.zeros(lists.row_count, np.int32)
        for at in found.tolist():
            counts[lists.rows[lists.starts[at] : lists.starts[at + 1]]] += 1
        rows = ((counts == len(found)) & (lists.lengths > 0)).nonzero()[0] + block.start
        for batch in slices(len(rows), ARROW_BATCH):
            texts = take_rows(part.columns[TEXT], rows[batch]).to_pylist()
            mask[rows[batch]] = list(map(phrase.is_in, texts))
    return mask
