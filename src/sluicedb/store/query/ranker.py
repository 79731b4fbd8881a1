"""A `Ranker` finds the best rows of a scope for one kind of query.

The ids in its `FlatHits` are positions. A row scores the same bits in any part, and positions are in write order, so
merging the parts' hits by score and then by position gives what one index of all the rows would.
"""

from abc import ABC, abstractmethod

import numpy as np

from sluicedb.core import memory
from sluicedb.core.ranking import FlatHits, concatenate, first_group_depth, score_keys
from sluicedb.store.query import groups
from sluicedb.store.query.scope import SearchScope
from sluicedb.store.schema.paths import resolve

RANKED_BYTES = 96  # a hit of one part, and the scratch to merge it with those of the others
GROUPED_BYTES = 144  # a hit, its group's label, and the scratch to sort them


class Ranker(ABC):
    """Ranks rows for a batch of queries. Grouped search is built here on `top_k`."""

    count: int  # the number of queries
    single: bool  # whether the caller gave one query, and not a batch

    @abstractmethod
    def top_k(self, scope: SearchScope, k: int) -> FlatHits:
        """Find each query's best k rows, or all that are eligible if there are fewer."""

    @abstractmethod
    def for_queries(self, queries: list[int]) -> "Ranker":
        """Return a ranker for just some of the queries."""

    def check(self) -> None:  # noqa: B027
        """Raise for a bad query that only a search would otherwise find."""

    def top_groups(self, scope: SearchScope, k: int, field: str) -> FlatHits:
        """Find the best row of each of each query's k best groups."""
        return best_of_groups(scope, self.cover_groups(scope, first_group_depth(k), k, field), field).first(k)

    def cover_groups(self, scope: SearchScope, depth: int, k: int, field: str) -> FlatHits:
        """Find each query's best `depth` rows and, if those make fewer than k groups, the best row of each next group.

        Each further search leaves out the groups found so far, so it finds at least one more.
        """
        rounds = [hits := self.top_k(scope, depth)]
        found = np.bincount(best_of_groups(scope, hits, field).queries, minlength=self.count)
        ends = hits.queries.searchsorted(np.arange(self.count + 1))
        for query in np.flatnonzero((np.diff(ends) == depth) & (found < k)):
            ranker, rest, missing = self.for_queries([int(query)]), scope, k - int(found[query])
            last = hits.take(slice(ends[query], ends[query + 1]))
            while missing and len(last.queries) == depth:
                rest = rest.without_groups(field, last.ids)
                last = ranker.top_k(rest, depth)
                more = best_of_groups(scope, last, field).first(missing)
                rounds.append(more._replace(queries=more.queries + query))
                missing -= len(more.queries)
        hits = concatenate(rounds)
        return hits.take(np.argsort(hits.queries, kind="stable"))


def best_of_groups(scope: SearchScope, hits: FlatHits, field: str) -> FlatHits:
    """Keep each query's first hit with each value of `field`."""
    memory.require_hits(len(hits.queries), GROUPED_BYTES)
    if not len(hits.queries):
        return hits
    values = groups.values_at(scope.version, hits.ids, resolve(scope.version.schema, field))
    return hits.best_of_groups(groups.labels(values))


def merge_overlapping(found: list[FlatHits], metric: str) -> FlatHits:
    """Merge hits of sets of rows that do not follow one another, such as a part and its layers."""
    hits = concatenate(found)
    return hits.take(np.lexsort((hits.ids, score_keys(hits.scores, metric), hits.queries)))
