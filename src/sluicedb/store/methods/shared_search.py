"""How a collection's search shares a scan: with those by the same vector field and options, whatever their filters."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import sequences
from sluicedb.core.errors import RequestError
from sluicedb.core.matrices import MatrixSpec
from sluicedb.core.ranking import FlatHits, ranks
from sluicedb.host.shared_scans import MAX_K, SCALARS, Search
from sluicedb.store.query import filters
from sluicedb.store.query.filters import Filter
from sluicedb.store.query.pages import Page
from sluicedb.store.query.results import Found
from sluicedb.store.schema.fields import TEXT
from sluicedb.store.storage.version import CollectionVersion

OWN_OPTIONS = ("where", "offset", "fields")  # which may differ among searches that share
ALONE = ("text", "sparse", "exclude", "only", "group_by")  # a search with any of these does not share
MAX_FILTER_SIZE = 256
MAX_FILTER_KEYS = 16  # in all of a filter's dicts. Each test may read a whole column, while the others wait


class CollectionSearch(Search[Found]):
    """`owner` is a Collection, and `options` has every keyword of its `search`."""

    __slots__ = ("field",)

    field: str | None  # the name in a dict of queries, which a caller that has been cancelled is free to change

    def alone(self) -> Found:
        version, options = self.owner._latest(), dict(self.options)
        where, fields = filters.parse_each(options.pop("where"), version.schema), options.pop("fields")
        page, wanted = Page.of_search(self.k, options.pop("offset")), version.schema.narrowed(fields)
        hits, count, single = self.owner._rank(version, self.queries, page, where, **options)
        return Found(version, hits, count, single, wanted)

    def key(self) -> Hashable:
        """With any option but its own, such as `approximate`, fewer hits may not be the first of more."""
        queries, options, field = self.queries, self.options, None
        if type(queries) is dict and len(queries) == 1:
            ((field, queries),) = queries.items()
            if type(field) is not str:
                return None
        others = {name: value for name, value in options.items() if name not in OWN_OPTIONS and value is not None}
        offset, where = options["offset"], options["where"]
        if any(name in ALONE or type(value) not in SCALARS for name, value in others.items()):
            return None
        if not (where is None or (isinstance(where, dict) and _is_quick(where))) or not self.take_queries(queries):
            return None
        if type(offset) is not int or not 0 <= offset <= MAX_K - self.k or not self.owner._handle.is_shareable():
            return None
        self.field, is_plain = field, all(value is False for value in others.values())
        return field, repr(sorted(others.items())), None if is_plain else self.k + offset

    def together(self, searches: Sequence[Self], batch: NDArray[np.float32], spans: list[slice]) -> Sequence[object]:
        version = self.owner._latest()
        if isinstance(version.schema.spec_of(version.schema.vector_field(self.field)), MatrixSpec):
            return [None] * len(searches)  # each caller's rows are one query, so they cannot be stacked
        where: list[Filter | None] = []
        refused = set()
        for search in searches:
            try:
                where += [filters.parse(search.options["where"], version.schema)] * len(search.batch)
            except RequestError:
                where += [None] * len(search.batch)
                refused.add(search)
        queries = batch if self.field is None else {self.field: batch}
        page = Page(max(search.k + search.options["offset"] for search in searches), 0)
        others = {name: value for name, value in self.options.items() if name not in OWN_OPTIONS}
        hits, _, _ = self.owner._rank(version, queries, page, where, **others)
        ends = hits.queries.searchsorted(np.arange(len(batch) + 1)).tolist()
        return [
            None if search in refused else (version, hits.take(slice(ends[span.start], ends[span.stop])), span.start)
            for search, span in zip(searches, spans, strict=True)
        ]

    def finish(self, part: tuple[CollectionVersion, FlatHits, int]) -> Found:
        version, hits, first_query = part
        first, wanted = self.options["offset"], version.schema.narrowed(self.options["fields"])
        if len(self.batch) == 1:
            hits = hits.take(slice(first, first + self.k))
        else:
            hits = hits.take(((places := ranks(hits.queries)) >= first) & (places < first + self.k))
        own = FlatHits(hits.queries - first_query, hits.scores.copy(), hits.ids)
        return Found(version, own, len(self.batch), self.single, wanted)


def _is_quick(where: dict[str, Any]) -> bool:
    """Whether a filter is small, holds only values that can be read twice, and does not read the rows' text."""
    waiting: list[Any] = [where]
    keys = 0
    for value in waiting:
        if isinstance(value, dict) and ((keys := keys + len(value)) > MAX_FILTER_KEYS or TEXT in value):
            return False
        if isinstance(value, dict | list | tuple | set):
            if len(waiting) + len(value) > MAX_FILTER_SIZE:
                return False
            waiting += value.values() if isinstance(value, dict) else value
        elif type(value) not in SCALARS and sequences.is_sequence(value):
            return False
    return True
