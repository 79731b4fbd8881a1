"""Train a collection's IVF-PQ index, and search it."""

import numbers
from dataclasses import replace
from typing import Any

from sluicedb import checks
from sluicedb.dense.search import Queries
from sluicedb.dense.snapshot import state_of
from sluicedb.ivfpq import search, training, tuning
from sluicedb.ivfpq.kmeans import sample_numbers
from sluicedb.store import approximation
from sluicedb.store.approximation import Approximation, Book, NewPath
from sluicedb.store.placement import Placement
from sluicedb.store.ranked import Ranked
from sluicedb.store.rankings import ByVector, Ranking, dense
from sluicedb.store.schema import Schema
from sluicedb.store.scope import Scope, Target
from sluicedb.store.segments import Segment
from sluicedb.store.version import Version

TUNED_HITS = 10
PROBED_SHARE = 1 / 4  # of the lists, beyond which an exact search is the quicker


def trained(
    placement: Placement, recall: Any, sizes: tuple[Any, Any, Any], version: Version, new_path: NewPath
) -> Approximation:
    """From a sample of the live rows. It is tuned on the largest segment, whose neighbours are the hardest to find."""
    schema, backend, (lists, subvectors, bits) = dense(version.schema), placement.backend, sizes
    if recall is not None and (
        isinstance(recall, bool) or not isinstance(recall, numbers.Real) or not 0 < float(recall) <= 1
    ):
        raise ValueError(f"recall must be a number above 0 and at most 1, or None, not {recall!r}")
    if not version.live:
        raise ValueError("an index is trained on the collection's rows, so it needs at least one")
    largest = max(version.segments, key=lambda segment: segment.count)
    lists = training.default_lists(min(version.live, largest.count)) if lists is None else lists
    lists, subvectors, bits = training.sizes(version.live, schema.form.dim, lists, subvectors, bits)
    picked = sample_numbers(version.live, training.wanted_rows(version.live, lists), 0)
    with backend.guard():
        sample = version.vectors(version.matching(None)[picked])
        book = Book.written(training.train(backend, sample, schema.metric, lists, subvectors, bits), new_path())
        index = Approximation(book, search.default_probes(lists), search.REFINE)
        index = index.covering(version.segments, backend, new_path)
        if recall is None or largest.name not in index.codes:
            return index
        filed, exact = index.codes[largest.name].lists(book.coder(backend)), placement.snapshot(version, largest)
        return replace(index, **tuning.tune(filed, exact, None, TUNED_HITS, float(recall), True)._asdict())


class Approximately(ByVector):
    """Candidates are always rescored from the stored vectors, so their scores compare with those of exact parts."""

    def __init__(self, schema: Schema, vector: Any, index: Approximation, probes: Any, refine: Any) -> None:
        super().__init__(schema, vector)
        self._index, self._probes = index, None if probes is None else checks.positive(probes, "probes")
        self._refine = index.refine if refine is None else checks.positive(refine, "refine")

    def alone(self, query: int) -> Ranking:
        return Approximately(self._schema, self.batch[query : query + 1], self._index, self._probes, self._refine)

    def best_groups(self, scope: Scope, k: int, field: str) -> Ranked:
        return Ranking.best_groups(self, scope, k, field)

    def _in_part(self, scope: Scope, target: Target, k: int, field: str | None) -> Ranked:
        (part, start, _, size), index = target.selection, self._index
        # A filter leaves fewer rows in each list, and the nearest of them further away.
        probes = self._probes or round(index.probes * part.count / size)
        codes = index.codes.get(part.name) if isinstance(part, Segment) else None
        worthwhile = size >= approximation.LEAST_ROWS and probes <= PROBED_SHARE * index.book.file.header["lists"]
        if codes is None or not self.count or not (self._probes or worthwhile):
            return super()._in_part(scope, target, k, field)
        backend, state = scope.placement.backend, state_of(scope.snapshot(target))
        with backend.guard(), Queries(state, self.batch) as asked:
            lists = codes.lists(index.book.coder(backend))
            hits = search.rescored(lists, state, asked.batch, k, self._refine, probes, target.only, size)
            return Ranked.unpadded(*hits, start)
