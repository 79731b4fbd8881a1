"""Train a collection's IVF-PQ index, and search it."""

from dataclasses import replace
from typing import Any

from sluicedb.core import checks
from sluicedb.core.arrays import Array
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError
from sluicedb.core.ranking import FlatHits
from sluicedb.core.vectors import QueryBatch
from sluicedb.dense.index import version_of
from sluicedb.dense.search import nearest
from sluicedb.ivfpq import search, training, tuning
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.kmeans import sample_numbers
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.tuned_search import TunedLevel, TunedSearch
from sluicedb.store.indexes import ivfpq
from sluicedb.store.indexes.ivfpq import Approximation, Book, Codes, NewPath
from sluicedb.store.query.placement import Placement
from sluicedb.store.query.rankers import ByVector, Ranking, dense
from sluicedb.store.query.scope import Scope, Target
from sluicedb.store.schema.fields import Schema
from sluicedb.store.storage.segments import Segment
from sluicedb.store.storage.version import Version

REPORTED_HITS = 10  # the k whose settings `info` shows
PROBED_SHARE = 1 / 4  # of the lists, beyond which an exact search is the quicker


def trained(
    placement: Placement, recall: Any, sizes: tuple[Any, Any, Any], version: Version, new_path: NewPath
) -> Approximation:
    """From a sample of the live rows. Its `probes` and `refine` are those that the largest segment needs."""
    schema, backend, (lists, subvectors, bits) = dense(version.schema), placement.backend, sizes
    if recall is not None and not tuning.is_recall(recall):
        raise InputError(f"recall must be a number above 0 and at most 1, or None, not {recall!r}")
    if not version.live:
        raise InputError("an index is trained on the collection's rows, so it needs at least one")
    largest = max(version.segments, key=lambda segment: segment.count)
    lists = training.default_lists(min(version.live, largest.count)) if lists is None else lists
    lists, subvectors, bits = training.choose_sizes(version.live, schema.spec.dim, lists, subvectors, bits)
    picked = sample_numbers(version.live, training.sample_size(version.live, lists), 0)
    with backend.guard():
        sample = version.vectors(version.matching(None)[picked])
        book = Book.written(training.train(backend, sample, schema.metric, lists, subvectors, bits), new_path())
        index = Approximation(book, search.default_probes(lists), search.DEFAULT_REFINE, recall and float(recall))
        index = index.covering(version.segments, backend, new_path)
        if recall is None or largest.name not in index.codes:
            return index
        levels = _levels(index.codes[largest.name])
        probes, refine = tuning.settings_for(levels, REPORTED_HITS) or (lists, index.refine)
        return replace(index, probes=probes, refine=refine)


def tuned_levels(coder: Coder, segment: Segment, owners: Array, codes: Array, recall: float) -> tuple[TunedLevel, ...]:
    """Each segment is tuned on its own rows, as they may be unlike those that the quantiser was trained on."""
    exact = segment.snapshot or segment.load(Device(coder.backend.name), "disk")
    most_probes = max(1, int(PROBED_SHARE * coder.quantiser.lists))
    return tuning.tune(InvertedLists.empty(coder).add(owners, codes), exact, recall, REPORTED_HITS, most_probes)


def _levels(codes: Codes) -> tuple[TunedLevel, ...]:
    """Codes that were stored without any are not known to reach a recall, so their segment is searched exactly."""
    return tuple(TunedLevel(*level) for level in codes.file.header.get("levels", ()))


class Approximately(ByVector):
    """Candidates are always rescored from the stored vectors, so their scores compare with those of exact parts."""

    def __init__(self, schema: Schema, vector: Any, index: Approximation, probes: Any, refine: Any) -> None:
        super().__init__(schema, vector)
        self._index, self._probes = index, None if probes is None else checks.positive(probes, "probes")
        self._refine = None if refine is None else checks.positive(refine, "refine")

    def alone(self, query: int) -> Ranking:
        return Approximately(self._schema, self.batch[query : query + 1], self._index, self._probes, self._refine)

    def best_groups(self, scope: Scope, k: int, field: str) -> FlatHits:
        return Ranking.best_groups(self, scope, k, field)

    def _in_part(self, scope: Scope, target: Target, k: int, field: str | None) -> FlatHits:
        (part, start, _, size), index = target.selection, self._index
        tuned = index.recall is not None and self._probes is None and self._refine is None
        # A filter leaves fewer rows in each list, and the nearest of them further away.
        probes = self._probes or round(index.probes * part.count / size)
        codes = index.codes.get(part.name) if isinstance(part, Segment) else None
        levels = _levels(codes) if codes and tuned else ()
        few_probes = levels if tuned else probes <= PROBED_SHARE * index.book.file.header["lists"]
        worthwhile = self._probes or (size >= ivfpq.LEAST_ROWS and few_probes)
        if not (codes and self.count and worthwhile):
            return super()._in_part(scope, target, k, field)
        backend, state = scope.placement.backend, version_of(scope.snapshot(target))

        def exact(queries: Array) -> tuple[Array, Array]:
            return nearest(state, target.only, size, queries, (len(queries), k))

        with backend.guard(), QueryBatch(state.backend, state.spec, self.batch) as asked:
            lists = codes.lists(index.book.coder(backend))
            if tuned:
                job = TunedSearch(lists, state, k, target.only, size, exact, part.count)
                return FlatHits.from_padded(*job.run(levels, asked.batch), start)
            candidates = k * (self._refine or index.refine)
            hits = search.search_and_rescore(lists, state, asked.batch, k, candidates, probes, target.only, size)
            return FlatHits.from_padded(*hits, start)
