"""Searching: for the best rows, by a threshold, and among the rows themselves."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from sluicedb.core import checks
from sluicedb.core.ranking import FlatHits
from sluicedb.core.results import Duplicates, Graph, Pairs
from sluicedb.core.versioned import lazy
from sluicedb.host.shared_scans import SharedScans, with_defaults
from sluicedb.store.methods.arguments import Fields, Ids, Queries, SparseVectors, Texts, Where
from sluicedb.store.methods.base import CollectionBase
from sluicedb.store.methods.shared_search import CollectionSearch
from sluicedb.store.query import filters, joins
from sluicedb.store.query.filters import Filter, Filters
from sluicedb.store.query.pages import Page
from sluicedb.store.query.ranker import Ranker
from sluicedb.store.query.results import Found
from sluicedb.store.query.scope import SearchScope
from sluicedb.store.query.search import find_by_filter, find_page, make_rankers
from sluicedb.store.schema.columns import id_column
from sluicedb.store.storage.version import CollectionVersion


class SearchingMethods(CollectionBase):
    """The methods that score rows."""

    def search(
        self,
        vector: Queries | None = None,
        k: int = 10,
        *,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
        where: Where | Sequence[Where] = None,
        exclude: Ids | None = None,
        only: Ids | None = None,
        offset: int = 0,
        fields: Fields = None,
        group_by: str | None = None,
        weights: Mapping[str, float] | Sequence[float] | None = None,
        depth: int | None = None,
        recall: float | None = None,
        approximate: bool = False,
    ) -> Found:
        """Find the best k rows for one query, or for each of a batch. They are exact unless you ask otherwise.

        Give at least one of `vector`, `text` and `sparse`. With several, their rankings are fused: a row scores the sum
        of `weight / (60 + rank)` over the rankings that hold it.

        Parameters
        ----------
        vector : array of shape (dim,) or (n_queries, dim), or a dict of those, optional
            Rank by the default vector field or, for a dict, by each field that it names. Only rows that have the
            field's vector are hits. For a field with `multi=True`, one query is a matrix of shape (rows, dim), and a
            batch is a sequence of those.
        k : int
            Hits per query.
        text : str or list of str, optional
            Rank by BM25. Only rows that share a term with the query are hits.
        sparse : dict {index: weight}, list of those, or sparse matrix, optional
            Rank by dot product. Only rows that share an index with the query are hits.
        where : dict, or a list with a dict or None for each query, optional
            A filter on the metadata, such as `{"year": {"$gte": 2020}}`. The operators are `$eq`, `$ne`, `$gt`, `$gte`,
            `$lt`, `$lte`, `$in`, `$nin`, `$contains`, `$prefix`, `$exists`, `$empty`, `$and`, `$or` and `$not`. It
            applies before the best are chosen.
        exclude : int, str, or a sequence or set of either, optional
            Ids to leave out, also before the best are chosen.
        only : int, str, or a sequence or set of either, optional
            The ids to search among. Those that have no row are ignored.
        offset : int
            How many of the best hits to pass over. Pages of one size never repeat or skip a hit, unless rows are
            written between them or the search is approximate.
        fields : str or list of str, optional
            The metadata fields to return. By default, all.
        group_by : str, optional
            Return the best row of each of the k best values of this field. A row without a value is its own group.
        weights : dict or sequence of float, optional
            For fusion, the weight of each ranking, such as `{"text": 2}`. The default is 1. A vector in a dict goes by
            the name of its field.
        depth : int, optional
            For fusion, how many ranks of each ranking are summed: 100 by default, and never fewer than k.
        recall : float, optional
            The share of the exact hits by vector that is enough, on average. It saves time once `create_index` is
            called. Scores are still exact.
        approximate : bool
            Unless `recall` is given, use the one that `create_index` was given.

        Returns
        -------
        Found
            `ids`, `scores`, `metadata` and `text`, best first. Ties go to the row that was written earlier.

        Raises
        ------
        InputError
            If a query or the filter is not valid, the collection has nothing of the kind to search, or an option does
            not apply to this search.
        """
        options = {
            "text": text, "sparse": sparse, "where": where, "exclude": exclude, "only": only, "offset": offset,
            "fields": fields, "group_by": group_by, "weights": weights, "depth": depth, "approximate": approximate,
            "recall": recall,
        }  # fmt: skip
        return self._scans.run(CollectionSearch(self, vector, k, options))

    async def asearch(self, vector: Queries | None = None, k: int = 10, **options: object) -> Found:
        """The async form of `search`, which runs on another thread. Tasks share scans, and can be cancelled.

        Parameters
        ----------
        vector, k, **options
            As for `search`. Leave them unchanged until this returns.

        Returns
        -------
        Found
        """
        search = CollectionSearch(self, vector, k, with_defaults(SearchingMethods.search, options))
        return await self._scans.run_async(search)

    def search_range(
        self,
        vector: Queries,
        threshold: float,
        *,
        where: Where = None,
        exclude: Ids | None = None,
        only: Ids | None = None,
        fields: Fields = None,
    ) -> Found:
        """Find every row that scores `threshold` or better.

        Parameters
        ----------
        vector : array of shape (dim,) or (n_queries, dim), or a dict of one field and such an array
        threshold : float
            The lowest score wanted or, under "l2" (squared) or "hamming", the highest distance.
        where : dict, optional
            A filter, as for `search`.
        exclude : int, str, or a sequence or set of either, optional
            Ids to leave out.
        only : int, str, or a sequence or set of either, optional
            The ids to search among.
        fields : str or list of str, optional
            The metadata fields to return. By default, all.

        Returns
        -------
        Found
            The hits, best first.

        Raises
        ------
        InputError
            If a query, the threshold or the filter is not valid, or the collection has no vectors.
        """
        scope = self._scope(where, exclude, only)
        return joins.search_range(scope, vector, threshold, scope.version.schema.narrowed(fields))

    def pairs(
        self,
        threshold: float,
        *,
        where: Where = None,
        exclude: Ids | None = None,
        field: str | None = None,
        recall: float | None = None,
    ) -> Pairs:
        """Find every pair of rows whose vectors score `threshold` or better with each other.

        Parameters
        ----------
        threshold : float
            The lowest score wanted or, under "l2" (squared) or "hamming", the highest distance.
        where : dict, optional
            A filter that both rows must pass, as for `search`.
        exclude : int, str, or a sequence or set of either, optional
            Ids to leave out.
        field : str, optional
            The vector field, if it is not the default one.
        recall : float, optional
            The share of the exact pairs that is enough, on average. Without an index, large segments are clustered
            for this call.

        Returns
        -------
        Pairs
            The lists `left`, `right` and `scores`: each pair once, the closest first, the earlier row on the left.

        Raises
        ------
        InputError
            If the threshold or the filter is not valid, or the collection has no vectors.
        OutOfMemoryError
            If the pairs would not fit in memory. `pair_batches` has no such limit.
        """
        scope = self._scope(where, exclude)
        field = scope.version.schema.single_vector_field(field, "pairs")
        return joins.pairs(scope, field, threshold, checks.recall(recall))

    def pair_batches(
        self,
        threshold: float,
        *,
        where: Where = None,
        exclude: Ids | None = None,
        ordered: bool = False,
        field: str | None = None,
        recall: float | None = None,
    ) -> Iterator[Pairs]:
        """Iterate over the result of `pairs` in batches of bounded size, as of this call. Writes may go on meanwhile.

        Parameters
        ----------
        threshold : float
        where : dict, optional
        exclude : int, str, or a sequence or set of either, optional
            All as for `pairs`.
        ordered : bool
            Find all the pairs first, and sort them as `pairs` does in a temporary file. By default, any order may come.
        field : str, optional
            The vector field, if it is not the default one.
        recall : float, optional
            As for `pairs`.

        Returns
        -------
        iterator of Pairs

        Raises
        ------
        InputError
            If the threshold or the filter is not valid, or the collection has no vectors.
        """
        scope = self._scope(where, exclude)
        field = scope.version.schema.single_vector_field(field, "pair_batches")
        return joins.pair_batches(scope, field, threshold, checks.recall(recall), ordered)

    def duplicates(
        self,
        threshold: float,
        *,
        where: Where = None,
        exclude: Ids | None = None,
        field: str | None = None,
        recall: float | None = None,
    ) -> Duplicates:
        """Group the rows that a chain of `pairs` connects. Memory is linear in the rows, however many pairs there are.

        Parameters
        ----------
        threshold : float
        where : dict, optional
        exclude : int, str, or a sequence or set of either, optional
        field : str, optional
        recall : float, optional
            All as for `pairs`. A pair that a `recall` misses may split a group.

        Returns
        -------
        Duplicates
            The `ids` of the eligible rows that have a vector, their `labels`, and the ids to `keep` and to `drop`.

        Raises
        ------
        InputError
            If the threshold or the filter is not valid, or the collection has no vectors.
        """
        scope = self._scope(where, exclude)
        field = scope.version.schema.single_vector_field(field, "duplicates")
        return joins.duplicates(scope, field, threshold, checks.recall(recall))

    def knn_graph(
        self,
        k: int,
        *,
        where: Where = None,
        exclude: Ids | None = None,
        only: Ids | None = None,
        field: str | None = None,
        recall: float | None = None,
    ) -> Graph:
        """Find the k best other rows for every row that has a vector.

        Parameters
        ----------
        k : int
            Neighbours for each row, or all the other rows if those are fewer.
        where : dict, optional
            A filter that both a row and its neighbours must pass, as for `search`.
        exclude, only : int, str, or a sequence or set of either, optional
            Ids to leave out of the graph, and the only ones to put in it.
        field : str, optional
            The vector field, if it is not the default one.
        recall : float, optional
            The share of the exact neighbours that is enough, on average. It saves time once `create_index` is called.

        Returns
        -------
        Graph
            `ids`, and each one's `neighbours` and `scores`. Ties go to the row that was written earlier.

        Raises
        ------
        InputError
            If the filter is not valid, or the collection has no vectors.
        OutOfMemoryError
            If the graph would not fit in memory.
        """
        scope = self._scope(where, exclude, only)
        field = scope.version.schema.single_vector_field(field, "knn_graph")
        return joins.knn_graph(scope, field, checks.positive(k, "k"), checks.recall(recall))

    @lazy
    def _scans(self) -> SharedScans:
        return SharedScans()

    def _rank(
        self, version: CollectionVersion, vector: Queries | None, page: Page, where: Filters,
        *, text: object, sparse: object, exclude: Ids | None, only: Ids | None, group_by: str | None, weights: object,
        depth: int | None, approximate: bool, recall: float | None,
    ) -> tuple[FlatHits, int, bool]:  # fmt: skip
        """Search with parsed filters. Returns the hits, the number of queries, and whether that is one vector."""
        scope_of = self._scopes(version, exclude, only)
        rankers = make_rankers(version, (vector, text, sparse), approximate, recall)

        def find(scope: SearchScope, rankers: dict[str, Ranker]) -> FlatHits:
            return find_page(scope, rankers, page, group_by, weights, depth)

        if isinstance(where, list):
            plain = page if group_by is None and weights is None and depth is None else None
            hits = find_by_filter(find, scope_of, where, rankers, plain)
        else:
            hits = find(scope_of(where), rankers)
        return hits, next(iter(rankers.values())).count, all(ranker.single for ranker in rankers.values())

    def _scope(self, where: Where, exclude: Ids | None, only: Ids | None = None) -> SearchScope:
        """The rows of the latest version that pass `where`, are in any `only`, and are not in `exclude`."""
        version = self._latest()
        return self._scopes(version, exclude, only)(filters.parse(where, version.schema))

    def _scopes(
        self, version: CollectionVersion, exclude: Ids | None, only: Ids | None
    ) -> Callable[[Filter | None], SearchScope]:
        """Look the ids up once, and return what makes the scope of a filter."""
        kind = version.schema.ids
        within = None if only is None else version.find(id_column(only, kind, "only", ordered=False))
        without = None if exclude is None else version.find(id_column(exclude, kind, "exclude", ordered=False))

        def scope_of(where: Filter | None) -> SearchScope:
            scope = SearchScope.from_filter(version, self._placement, where)
            scope = scope if within is None else scope.within(within)
            return scope if without is None else scope.without(without)

        return scope_of
