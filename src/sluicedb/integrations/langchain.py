"""A LangChain vector store over a collection."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import sluicedb
from sluicedb import checks, extras
from sluicedb.arrays import Array, as_array, to_numpy
from sluicedb.dense.state import runs
from sluicedb.sparse import fusion
from sluicedb.store.collection import Collection, Where
from sluicedb.store.results import Found, Records

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.runnables.config import run_in_executor
    from langchain_core.vectorstores import VectorStore

Scored = list[tuple[Document, float]]

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")


class SluiceVectorStore(VectorStore):
    """Documents, their metadata and their embeddings, kept durably in a collection and searched exactly.

    `collection` is an open one, or a folder to open with `settings`. Searches take `filter`, which is a collection's
    `where`, `hybrid=True` to rank by the query's words as well, and the other options of `Collection.search`.
    """

    def __init__(
        self,
        embedding: Embeddings,
        collection: Collection | str | os.PathLike[str],
        *,
        relevance_score_fn: Callable[[float], float] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(collection, Collection) and settings:
            raise TypeError(f"the collection is open already; pass {', '.join(settings)} to sluicedb.open")
        self.collection = collection if isinstance(collection, Collection) else sluicedb.open(collection, **settings)
        self._embedding, self._relevance = embedding, relevance_score_fn

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **arguments: Any,
    ) -> Self:
        """A store with these texts added. `arguments` are the constructor's, so they must include `collection`."""
        store = cls(embedding, **arguments)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    def add_texts(  # type: ignore[override]
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        batch_size: int = 4096,
    ) -> list[str]:
        """Embed texts, `batch_size` at a time, and store all or none. Each replaces any document with its id."""
        texts = _listed(texts, "texts")
        given = [None] * len(texts) if ids is None else _listed(ids, "ids")
        for name, values in (("ids", given), ("metadatas", metadatas or texts)):
            if len(values) != len(texts):
                raise ValueError(f"got {len(texts)} texts but {len(values)} {name}")
        names = [str(uuid.uuid4()) if name is None else name for name in given]
        parts = runs(len(texts), checks.positive(batch_size, "batch_size"))
        if vectors := [as_array(self._embedding.embed_documents(texts[part]), "embeddings") for part in parts]:
            self.collection.upsert(self._keys(names), np.concatenate(vectors), metadatas or None, text=texts)
        return names

    def delete(self, ids: list[str] | None = None, *, filter: Where = None) -> bool:  # type: ignore[override]
        """Delete by id, by filter or by both. With neither it raises, where some stores would delete everything."""
        self.collection.delete(None if ids is None else self._keys(_listed(ids, "ids")), filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        """Those that exist, in the order asked, each once."""
        fits = _is_int64 if self.collection.id_kind == "integer" else lambda key: isinstance(key, str)
        keys = self._keys(list(dict.fromkeys(_listed(ids, "ids"))))
        return _documents(self.collection.get(list(filter(fits, keys)), missing_ok=True))

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        """The exact best k documents, or all that are eligible."""
        return _documents(self._search(*self._asked(query, **options), k))

    def similarity_search_with_score(self, query: str, k: int = 4, **options: Any) -> Scored:
        """With the collection's scores: a cosine or a dot product, a squared distance under l2, or a fused score."""
        found = self._search(*self._asked(query, **options), k)
        return list(zip(_documents(found), found.scores, strict=True))

    def similarity_search_by_vector(self, embedding: list[float], k: int = 4, **options: Any) -> list[Document]:
        """The same for a query that is embedded already."""
        return _documents(self._search(embedding, options, k))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        """Of the best `fetch_k`, k that are near the query and, as `lambda_mult` falls to 0, far from each other."""
        vector, options = self._asked(query, **options)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **options)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        """The same for a query that is embedded already."""
        if not 0 <= lambda_mult <= 1:
            raise ValueError(f"lambda_mult must be from 0 to 1, not {lambda_mult}")
        found = self._search(embedding, options, max(checks.positive(k, "k"), checks.positive(fetch_k, "fetch_k")))
        records = self.collection.get(found.ids, missing_ok=True)  # another writer may just have deleted one
        if not len(records):
            return []
        hits = dict(zip(found.ids, zip(found.ids, found.text, found.metadata, strict=True), strict=True))
        chosen = _varied(to_numpy(_query(embedding)), records.vectors, lambda_mult, k)
        return [_document(*hits[records.ids[at]]) for at in chosen]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """For unit vectors, each metric's is the cosine, or 0 if that is negative."""
        is_distance = self.collection.metric == "l2"
        return self._relevance or (lambda score: min(1.0, max(0.0, 1 - score / 2 if is_distance else score)))

    def _similarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: Any) -> Scored:
        fused = ["text"] * bool(options.get("hybrid") or options.get("text") is not None)
        fused += ["sparse"] * (options.get("sparse") is not None)
        if not fused:
            return super()._similarity_search_with_relevance_scores(query, k, **options)
        best = sum(fusion.checked_weights(options.get("weights"), ["vector", *fused])) / (fusion.CONSTANT + 1)
        found = self.similarity_search_with_score(query, k, **options)
        return [(document, min(1.0, score / best)) for document, score in found]

    async def _asimilarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: Any) -> Scored:
        return await run_in_executor(None, self._similarity_search_with_relevance_scores, query, k, **options)

    def _asked(self, query: str, hybrid: bool = False, **options: Any) -> tuple[list[float], dict[str, Any]]:
        return self._embedding.embed_query(query), {"text": query, **options} if hybrid else options

    def _search(self, vector: Any, options: dict[str, Any], k: int) -> Found:
        others = {name: value for name, value in options.items() if name != "filter"}
        if others.get("exclude") is not None:
            others["exclude"] = self._keys(_listed(others["exclude"], "exclude"))
        return self.collection.search(_query(vector), k, where=options.get("filter"), **others)

    def _keys(self, ids: list[Any]) -> list[Any]:
        """LangChain's ids are text, but a collection made elsewhere may have integers."""
        if self.collection.id_kind != "integer":
            return ids
        return [int(name) if isinstance(name, str) and WHOLE_NUMBER.fullmatch(name) else name for name in ids]


def _listed(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, str):
        raise TypeError(f"{name} must be a list, not the one text {values!r:.60}")
    return list(values)


def _is_int64(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63


def _query(embedding: Any) -> Array:
    if (vector := as_array(embedding, "embedding")).ndim != 1:
        raise ValueError(f"embedding must be one vector, not of shape {tuple(vector.shape)}")
    return vector


def _documents(rows: Found | Records) -> list[Document]:
    return list(map(_document, rows.ids, rows.text, rows.metadata))


def _document(name: Any, text: str | None, metadata: dict[str, Any]) -> Document:
    return Document(text or "", id=str(name), metadata=metadata)


def _varied(query: NDArray[Any], vectors: NDArray[Any], weight: float, k: int) -> list[int]:
    """Maximal marginal relevance, by cosine. LangChain's function picks the same, but finds each cosine k times."""
    rows = np.concatenate([query[None], vectors], dtype=np.float64)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(norms, norms, 1)[:, None]

    def cosines(row: int) -> NDArray[np.float64]:
        return np.asarray(np.einsum("ij,j->i", rows[1:], rows[row]))  # unlike BLAS, it gives equal rows equal sums

    relevance, redundancy = cosines(0), np.full(len(vectors), -np.inf)
    chosen = [int(relevance.argmax())]
    while len(chosen) < min(k, len(vectors)):
        redundancy = np.maximum(redundancy, cosines(chosen[-1] + 1))
        gains = weight * relevance - (1 - weight) * redundancy
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
    return chosen
