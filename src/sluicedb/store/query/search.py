"""Top-k search of a collection: by vector, by text, by sparse vector, or by several of them fused.

Each query gets a `Ranker`. With one ranker, its hits are the answer. With several, each ranks the same scope to some
depth, and the rankings are combined by reciprocal rank fusion.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from sluicedb.core import checks, memory
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.matrices import MatrixSpec
from sluicedb.core.ranking import FlatHits, concatenate, ranks
from sluicedb.dense.partitioning import check_partitionable
from sluicedb.dense.query_filters import MOST_MASKS
from sluicedb.sparse import fusion
from sluicedb.store.query import groups
from sluicedb.store.query.filters import Filter
from sluicedb.store.query.matrix_search import MatrixRanker
from sluicedb.store.query.pages import Page, check_flag
from sluicedb.store.query.ranker import RANKED_BYTES, Ranker, best_of_groups
from sluicedb.store.query.scope import SearchScope
from sluicedb.store.query.term_search import SparseRanker, TextRanker
from sluicedb.store.query.vector_search import VectorRanker, queries_by_field
from sluicedb.store.schema.fields import DEFAULT_VECTOR
from sluicedb.store.storage.version import CollectionVersion

FUSED_DEPTH = 100
FUSED_BYTES = 144  # a hit of one ranking, and the scratch to sum its shares and sort them


def make_rankers(
    version: CollectionVersion, queries: tuple[object, ...], approximate: object, recall: float | None
) -> dict[str, Ranker]:
    """Make a ranker for each of the `queries` by vector, text and sparse vector that is not None, under that name.

    Each of a dict of vectors gets its own, under its field's name.
    """
    schema, (vector, text, sparse) = version.schema, queries
    rankers: dict[str, Ranker] = {}
    if check_flag(approximate, "approximate") and vector is None:
        raise InputError("approximate=True is for a search by vector; text and sparse searches are always exact")
    recall = checks.recall(recall)
    for field, query in ({} if vector is None else queries_by_field(schema, vector)).items():
        name, index = field if isinstance(vector, Mapping) else "vector", version.indexes.get(field)
        if approximate and not index:
            schema.single_vector_field(field, "approximate=True")
            check_partitionable(schema.spec_of(field))
            how = "create_index(), or `sluicedb index`" if field == DEFAULT_VECTOR else f"create_index(field={field!r})"
            raise InputError(f"approximate=True needs an index; make one with {how}")
        wanted = recall or (index.recall if approximate and index else None)
        is_multi = isinstance(schema.spec_of(field), MatrixSpec)
        rankers[name] = MatrixRanker(schema, field, query) if is_multi else VectorRanker(schema, field, query, wanted)
    if text is not None:
        rankers["text"] = TextRanker(schema, text)
    if sparse is not None:
        rankers["sparse"] = SparseRanker(schema, sparse)
    if not rankers:
        raise InputTypeError("search needs at least one of vector, text and sparse")
    return rankers


def find_page(
    scope: SearchScope, rankers: dict[str, Ranker], page: Page, group_by: str | None, weights: object, depth: int | None
) -> FlatHits:
    """Find a page of each query's best rows or, with `group_by`, of the best rows of its best groups."""
    if group_by is not None:
        groups.check(scope.version.schema, group_by)
    first, *others = rankers.values()
    if others:
        hits = _fuse(scope, rankers, page, group_by, weights, depth)
    elif weights is not None or depth is not None:
        raise InputError("weights and depth are for a search by more than one of vector, text and sparse")
    else:
        hits = first.top_k(scope, page.stop) if group_by is None else first.top_groups(scope, page.stop, group_by)
    return _from_offset(hits, page)


def find_by_filter(
    find: Callable[[SearchScope, dict[str, Ranker]], FlatHits], scope_of: Callable[[Filter | None], SearchScope],
    where: list[Filter | None], rankers: dict[str, Ranker], plain: Page | None,
) -> FlatHits:  # fmt: skip
    """Search with a filter for each query. `find` is called once for each different filter, with its queries.

    `plain` is the page, unless the search groups or fuses. By one vector, different filters may then share a scan.
    """
    for name, ranker in rankers.items():
        if ranker.count != len(where):
            raise InputError(f"where has {len(where)} filters, but the search has {ranker.count} queries by {name}")
    sharing: dict[Filter | None, list[int]] = {}
    for query, each in enumerate(where):
        sharing.setdefault(each, []).append(query)
    if len(sharing) < 2:
        return find(scope_of(next(iter(sharing), None)), rankers)
    found, count = [], 0
    try:
        for hits in _find_in_scopes(find, ((scope_of(each), its) for each, its in sharing.items()), rankers, plain):
            found.append(hits)
            memory.require_hits(count := count + len(hits.ids), RANKED_BYTES)
    except InputError:
        for ranker in rankers.values():
            ranker.check()  # this names a bad query by its place in the whole batch
        raise
    hits = concatenate(found)
    return hits.take(np.argsort(hits.queries, kind="stable"))


def _find_in_scopes(
    find: Callable[[SearchScope, dict[str, Ranker]], FlatHits], scopes: Iterator[tuple[SearchScope, list[int]]],
    rankers: dict[str, Ranker], plain: Page | None,
) -> Iterator[FlatHits]:  # fmt: skip
    """Yield the hits of each scope's queries, or of several scopes' together. At most MOST_MASKS are held at a time."""
    first, *others = rankers.values()
    while some := list(itertools.islice(scopes, MOST_MASKS)):
        if plain and not others and isinstance(first, VectorRanker):
            joins = [first.can_share(scope, len(queries)) for scope, queries in some]
            if sum(joins) > 1:
                yield _from_offset(first.top_k_in_each(list(itertools.compress(some, joins)), plain.stop), plain)
                some = [each for each, joined in zip(some, joins, strict=True) if not joined]
        for scope, queries in some:
            hits = find(scope, {name: ranker.for_queries(queries) for name, ranker in rankers.items()})
            yield hits._replace(queries=np.array(queries)[hits.queries])


def _from_offset(hits: FlatHits, page: Page) -> FlatHits:
    return hits.take(ranks(hits.queries) >= page.offset) if page.offset else hits


def _fuse(
    scope: SearchScope, rankers: dict[str, Ranker], page: Page, group_by: str | None, weights: object, depth: int | None
) -> FlatHits:
    """Fuse the rankings whose weight is not 0, as far as the end of the page.

    A row's score does not depend on the offset, so all pages are cut from one order. A row that lies beyond the end
    of the page in some ranking cannot get onto the page by that rank, because every row before it there scores more.
    """
    if len({ranker.count for ranker in rankers.values()}) > 1:
        counts = " and ".join(f"{ranker.count} by {name}" for name, ranker in rankers.items())
        raise InputError(f"each kind of query must come in the same number, but got {counts}")
    depth = min(max(page.size, FUSED_DEPTH if depth is None else checks.positive(depth, "depth")), checks.MAX_ROWS)
    rankings = []
    for ranker, weight in zip(rankers.values(), fusion.read_weights(weights, list(rankers)), strict=True):
        if weight:
            if group_by is None:
                hits = ranker.top_k(scope, max(depth, page.stop))
            else:
                hits = ranker.cover_groups(scope, depth, page.stop, group_by)
            rankings.append((hits.queries, hits.ids, weight))
            memory.require_hits(sum(len(rows) for _, rows, _ in rankings), FUSED_BYTES)
    hits = FlatHits(*fusion.fuse(rankings, depth))
    return (hits if group_by is None else best_of_groups(scope, hits, group_by)).first(page.stop)
