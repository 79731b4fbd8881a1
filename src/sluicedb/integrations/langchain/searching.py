"""Searching for documents."""

from collections.abc import Callable, Iterable
from itertools import compress, repeat
from typing import Any, TypeVar

import numpy as np

from sluicedb.core import checks, extras
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.integrations import stores
from sluicedb.integrations.langchain import arguments
from sluicedb.integrations.langchain.arguments import check_search_options, to_list
from sluicedb.integrations.langchain.base import StoreBase, to_documents, to_where
from sluicedb.integrations.langchain.scores import as_signs, maximal_marginal_relevance, require_unit_length
from sluicedb.sparse import fusion
from sluicedb.store.query.results import Found

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.runnables.config import run_in_executor

Scored = list[tuple[Document, float]]
Result = TypeVar("Result")


class SearchingMethods(StoreBase):
    """The methods that rank documents."""

    def similarity_search(self, query: str, k: int = 4, **options: object) -> list[Document]:
        """Find the exact best k documents for a query.

        Parameters
        ----------
        query : str
        k : int
        **options
            `filter` is a collection's `where`. `hybrid=True` ranks by the query's words as well. `score_threshold` is
            the lowest relevance to return. The other options of `Collection.search` are passed on.

        Returns
        -------
        list of Document
            Best first. There are fewer than k only if fewer are eligible.

        Raises
        ------
        InputTypeError
            For another store's keyword. The message names what to use instead.
        InputError
            If the filter or another option is not valid.
        """
        options = check_search_options(options, query)
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **options)

    async def asimilarity_search(self, query: str, k: int = 4, **options: object) -> list[Document]:
        """The async form of `similarity_search`.

        Parameters
        ----------
        query, k, **options
            As for `similarity_search`.

        Returns
        -------
        list of Document
        """
        return await self._asearch(self.similarity_search_by_vector, query, options, k)

    def similarity_search_by_vector(self, embedding: list[float], k: int = 4, **options: object) -> list[Document]:
        """`similarity_search` for a query that is embedded already.

        Parameters
        ----------
        embedding : list of float
        k, **options
            As for `similarity_search`. For a hybrid search, pass the words as `text`.

        Returns
        -------
        list of Document
        """
        found, passing = self._search(embedding, k, check_search_options(options))
        return list(compress(to_documents(found), passing))

    def similarity_search_with_score(self, query: str, k: int = 4, **options: object) -> Scored:
        """`similarity_search`, with the collection's score for each document.

        Parameters
        ----------
        query, k, **options
            As for `similarity_search`, which also lists the errors.

        Returns
        -------
        list of (Document, float)
            The score is a cosine, a dot product, a squared distance under l2, or the fused score of a hybrid search.
        """
        options = check_search_options(options, query)
        return self.similarity_search_with_score_by_vector(self._embedding.embed_query(query), k, **options)

    async def asimilarity_search_with_score(self, query: str, k: int = 4, **options: object) -> Scored:
        """The async form of `similarity_search_with_score`.

        Parameters
        ----------
        query, k, **options
            As for `similarity_search_with_score`.

        Returns
        -------
        list of (Document, float)
        """
        return await self._asearch(self.similarity_search_with_score_by_vector, query, options, k)

    def similarity_search_with_score_by_vector(self, embedding: list[float], k: int = 4, **options: object) -> Scored:
        """`similarity_search_with_score` for a query that is embedded already.

        Parameters
        ----------
        embedding : list of float
        k, **options
            As for `similarity_search_with_score`. For a hybrid search, pass the words as `text`.

        Returns
        -------
        list of (Document, float)
        """
        found, passing = self._search(embedding, k, check_search_options(options))
        return list(compress(zip(to_documents(found), found.scores, strict=True), passing))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: object
    ) -> list[Document]:
        """Find k documents that are near the query and far from each other.

        Parameters
        ----------
        query, k, **options
            As for `similarity_search`, which also lists the errors.
        fetch_k : int
            How many of the nearest documents to choose among.
        lambda_mult : float
            From 0, which weighs only diversity, to 1, which weighs only nearness to the query.

        Returns
        -------
        list of Document
            In the order chosen.
        """
        options = check_search_options(options, query)
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **options)

    async def amax_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: object
    ) -> list[Document]:
        """The async form of `max_marginal_relevance_search`.

        Parameters
        ----------
        query, k, fetch_k, lambda_mult, **options
            As for `max_marginal_relevance_search`.

        Returns
        -------
        list of Document
        """
        search = self.max_marginal_relevance_search_by_vector
        return await self._asearch(search, query, options, k, fetch_k, lambda_mult)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: object
    ) -> list[Document]:
        """`max_marginal_relevance_search` for a query that is embedded already.

        Parameters
        ----------
        embedding : list of float
        k, fetch_k, lambda_mult, **options
            As for `max_marginal_relevance_search`. For a hybrid search, pass the words as `text`.

        Returns
        -------
        list of Document
        """
        if not hasattr(lambda_mult, "__float__"):
            raise InputTypeError(f"lambda_mult must be a number, not {lambda_mult!r}")
        if not 0 <= lambda_mult <= 1:
            raise InputError(f"lambda_mult must be from 0 to 1, not {lambda_mult}")
        fetched = max(checks.positive(k, "k"), checks.positive(fetch_k, "fetch_k"))
        found, passing = self._search(embedding, fetched, check_search_options(options))
        hits = dict(compress(zip(found.ids, to_documents(found), strict=True), passing))
        ids, vectors = self._stored_vectors(list(hits))
        if not ids:
            return []
        query = to_numpy(_query_vector(embedding))
        if self._metric() == "hamming":
            query, vectors = as_signs(query), [None if each is None else as_signs(each) for each in vectors]
        if isinstance(vectors, list):  # a hit by its words alone may have no embedding, and is then like no other
            vectors = np.array([np.zeros(len(query)) if each is None else each for each in vectors], np.float64)
        return [hits[ids[at]] for at in maximal_marginal_relevance(query, vectors, lambda_mult, k)]

    def _stored_vectors(self, ids: list[Any]) -> tuple[list[Any], Any]:
        """Those of some hits' ids that no writer has deleted since, and their vectors, with None for a missing one."""
        records = self.collection.get(ids, missing_ok=True)
        return records.ids, stores.embeddings_of(self.collection, records)

    def _metric(self) -> str:
        return stores.embedding_field(self.collection).metric

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """LangChain's hook for turning a score into a relevance.

        By default that is the cosine that the score stands for, or 0 if the cosine is negative. Under dot and l2 it
        holds only for unit vectors. Under hamming, bits stand for 1 and -1.
        """
        field = stores.embedding_field(self.collection)
        at_right_angles = {"l2": 2, "hamming": 4 * (field.dim or 1)}.get(field.metric)  # the distance whose cosine is 0
        return self._relevance or (
            lambda score: min(1.0, max(0.0, 1 - score / at_right_angles if at_right_angles else score))
        )

    def _similarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: object) -> Scored:
        """LangChain's hook behind `similarity_search_with_relevance_scores`."""
        options = check_search_options(options, query)
        return self._search_with_relevance(self._embedding.embed_query(query), k, **options)

    async def _asimilarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: object) -> Scored:
        return await self._asearch(self._search_with_relevance, query, options, k)

    def _search_with_relevance(self, vector: Any, k: int, **options: object) -> Scored:
        found = self._search(vector, k, options)[0]
        return list(zip(to_documents(found), self._relevances(vector, found, options), strict=True))

    def _relevances(self, vector: Any, found: Found, options: dict[str, Any]) -> list[float]:
        """The relevance of each hit, from 0 to 1. In a hybrid search it is a share of the best possible score."""
        if names := _fused_rankings(options):
            weights = fusion.read_weights(options.get("weights"), names)
            best = sum(weights) / (fusion.RANK_CONSTANT + 1)  # of a document that is first in every ranking
            return [min(1.0, score / best) for score in found.scores]
        if self._relevance is None and len(found.ids) and (metric := self._metric()) in ("dot", "l2"):
            require_unit_length(to_numpy(_query_vector(vector))[None], "the query's", metric)
            require_unit_length(self._stored_vectors(found.ids)[1], "a document's", metric)
        return list(map(self._select_relevance_score_fn(), found.scores))

    async def _asearch(
        self, by_vector: Callable[..., Result], query: str, options: dict[str, Any], *sizes: float
    ) -> Result:
        """Await the query's embedding, and then run a search by vector on a thread."""
        options = check_search_options(options, query)
        return await run_in_executor(None, by_vector, await self._embedding.aembed_query(query), *sizes, **options)

    def _search(self, vector: Any, k: int, options: dict[str, Any]) -> tuple[Found, Iterable[bool]]:
        """The best k hits, and whether each reaches `score_threshold`."""
        passed = {name: value for name, value in options.items() if name in arguments.COLLECTION_OPTIONS}
        for name in "exclude", "only":
            if passed.get(name) is not None:
                passed[name] = stores.to_ids(self.collection, to_list(passed[name], name))
        if isinstance(group := passed.get("group_by"), str) and not self._has_field(group):
            del passed["group_by"]  # a document without a value is its own group
        if "weights" in passed and (names := _fused_rankings(options)):
            passed["weights"] = fusion.read_weights(passed["weights"], names)  # "vector" may not be the field's name
        query = {stores.embedding_field(self.collection).name: _query_vector(vector)}
        found = self.collection.search(query, k, where=to_where(options.get("filter")), **passed)
        if (threshold := options.get("score_threshold")) is None:
            return found, repeat(True)
        if self._relevance is None and not threshold <= 1:
            raise InputError(f"score_threshold is the least relevance, from 0 to 1, not a distance such as {threshold}")
        return found, [relevance >= threshold for relevance in self._relevances(vector, found, options)]

    def _has_field(self, path: str) -> bool:
        return any(path == name or path.startswith(f"{name}.") for name in self.collection.fields)


def _fused_rankings(options: dict[str, Any]) -> list[str]:
    """The names of the rankings of a hybrid search. Any other has none."""
    others = [name for name in ("text", "sparse") if options.get(name) is not None]
    return ["vector", *others] if others else []


def _query_vector(embedding: Any) -> Array:
    if (vector := as_array(embedding, "embedding")).ndim != 1:
        raise InputError(f"embedding must be one vector, not of shape {tuple(vector.shape)}")
    return vector
