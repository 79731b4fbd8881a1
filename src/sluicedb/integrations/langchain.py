"""A LangChain vector store over a collection."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

import sluicedb
from sluicedb.core import checks, extras
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import slices
from sluicedb.integrations import langchain_arguments as arguments
from sluicedb.integrations import langchain_scores as scoring
from sluicedb.integrations.langchain_arguments import listed, search_options
from sluicedb.store.collection import Collection, Where
from sluicedb.store.query.results import Found, Records
from sluicedb.store.schema.rows import WriteBatch

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.runnables.config import run_in_executor
    from langchain_core.vectorstores import VectorStore

Scored = list[tuple[Document, float]]
Result = TypeVar("Result")

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
BATCH_SIZE = 4096
ADD_OPTIONS = "ids", "batch_size", "current_time"  # the time-weighted retriever passes on its own `current_time`


class _Addition(NamedTuple):
    """Documents that have been checked, and are ready to embed."""

    ids: list[Any]
    texts: list[str]
    metadata: Any
    batches: list[list[str]]


class SluiceVectorStore(VectorStore):
    """Documents, their metadata and their embeddings, kept durably in a collection and searched exactly.

    `collection` is an open one, or a folder to open with `settings`. Searches take `filter`, which is a collection's
    `where`, `hybrid=True` to rank by the query's words as well, `score_threshold` for the least relevance, and the
    other options of `Collection.search`. `relevance_score_fn` turns a score into a relevance from 0 to 1.
    The async methods await the model's async calls, and use the collection on a thread.
    """

    def __init__(
        self,
        embedding: Embeddings,
        collection: Collection | str | os.PathLike[str],
        *,
        relevance_score_fn: Callable[[float], float] | None = None,
        **settings: Any,
    ) -> None:
        arguments.check_keywords(settings, ("relevance_score_fn", *arguments.SETTINGS), type(self).__name__)
        if isinstance(collection, Collection) and settings:
            raise InputTypeError(f"the collection is open already; pass {', '.join(settings)} to sluicedb.open")
        self.collection = collection if isinstance(collection, Collection) else sluicedb.open(collection, **settings)
        self._embedding, self._relevance = embedding, relevance_score_fn

    @classmethod
    def from_texts(cls, texts: Iterable[str], embedding: Embeddings, metadatas: Any = None, **options: Any) -> Self:
        """A store with these texts added. `options` are those of `add_texts` and the constructor, `collection` too."""
        store, adding = cls._opened(embedding, options)
        store.add_texts(texts, metadatas, **adding)
        return store

    @classmethod
    async def afrom_texts(
        cls, texts: Iterable[str], embedding: Embeddings, metadatas: Any = None, **options: Any
    ) -> Self:
        store, adding = await run_in_executor(None, cls._opened, embedding, options)
        await store.aadd_texts(texts, metadatas, **adding)
        return store

    @classmethod
    def from_documents(cls, documents: Iterable[Document], embedding: Embeddings, **options: Any) -> Self:
        """A store with these documents added. `options` are as for `from_texts`."""
        return cls.from_texts(embedding=embedding, **_as_texts(documents, options))

    @classmethod
    async def afrom_documents(cls, documents: Iterable[Document], embedding: Embeddings, **options: Any) -> Self:
        return await cls.afrom_texts(embedding=embedding, **_as_texts(documents, options))

    @classmethod
    def _opened(cls, embedding: Embeddings, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """A store, and the options that are left for `add_texts`."""
        if "collection" not in options:
            raise InputTypeError(f"{cls.__name__} keeps its documents on disk; pass collection=, a folder")
        adding = {name: value for name, value in options.items() if name in ADD_OPTIONS}
        return cls(embedding, **{name: value for name, value in options.items() if name not in adding}), adding

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    def add_texts(self, texts: Iterable[str], metadatas: Any = None, **options: Any) -> list[str]:
        """Embed texts and store all or none. Returns their ids. Everything is checked before the first is embedded.

        `metadatas` has a dict for each text, or is a table. Each text replaces any document with its entry of `ids`,
        and gets a UUID if that is None or empty. The model is given `batch_size` texts at a time.
        """
        new = self._checked(texts, metadatas, options)
        return self._store(new, [self._vectors(self._embedding.embed_documents(some), some) for some in new.batches])

    async def aadd_texts(self, texts: Iterable[str], metadatas: Any = None, **options: Any) -> list[str]:
        new, vectors = await run_in_executor(None, self._checked, texts, metadatas, options), []
        for some in new.batches:
            embedded = await self._embedding.aembed_documents(some)
            vectors.append(await run_in_executor(None, self._vectors, embedded, some))
        return await run_in_executor(None, self._store, new, vectors)

    def add_documents(self, documents: Iterable[Document], **options: Any) -> list[str]:
        """`add_texts` for the documents' texts and metadata. Their own ids are used unless `ids` are given."""
        return self.add_texts(**_as_texts(documents, options))

    async def aadd_documents(self, documents: Iterable[Document], **options: Any) -> list[str]:
        return await self.aadd_texts(**_as_texts(documents, options))

    def _checked(self, texts: Any, metadatas: Any, options: dict[str, Any]) -> _Addition:
        """Raises what the write would raise for anything but the vectors."""
        arguments.check_keywords(options, ADD_OPTIONS, "adding")
        size = checks.positive(BATCH_SIZE if options.get("batch_size") is None else options["batch_size"], "batch_size")
        texts, metadata, given = arguments.documents_to_add(texts, metadatas, options.get("ids"))
        ids = [str(uuid.uuid4()) if name is None else name for name in given]
        if texts:
            self.collection.add_batches([])  # which raises if the collection is read-only
            schema = self.collection._latest().schema
            no_vectors_yet = np.broadcast_to(np.float32(1), (len(texts), schema.dim or 1))
            WriteBatch.parse(schema, self._keys(ids), no_vectors_yet, metadata, texts)
        return _Addition(ids, texts, metadata, [texts[part] for part in slices(len(texts), size)])

    def _vectors(self, embedded: Any, texts: list[str]) -> NDArray[Any]:
        """What the model gave for a batch. A model of the wrong width is stopped at its first."""
        vectors, dim = to_numpy(as_array(embedded, "embeddings")), self.collection.dim
        if vectors.ndim != 2 or vectors.shape != (len(texts), dim or vectors.shape[1]):
            raise InputError(
                f"the model gave embeddings of shape {vectors.shape} for {len(texts)} texts, but the collection needs "
                f"({len(texts)}, {dim or 'dim'}); use the model that it was made with. Nothing was written."
            )
        return vectors

    def _store(self, new: _Addition, vectors: list[NDArray[Any]]) -> list[str]:
        if vectors:
            self.collection.upsert(self._keys(new.ids), np.concatenate(vectors), new.metadata, text=new.texts)
        return new.ids

    def delete(self, ids: list[str] | None = None, *, filter: Where = None, **unknown: Any) -> bool:
        """Delete by id, by filter or by both. With neither it raises, where some stores would delete everything."""
        arguments.check_keywords(unknown, ("ids", "filter"), "delete")
        self.collection.delete(None if ids is None else self._keys(listed(ids, "ids")), filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        """Those that exist, in the order asked, each once."""
        fits = _is_int64 if self.collection.id_kind == "integer" else lambda key: isinstance(key, str)
        keys = self._keys(list(dict.fromkeys(listed(ids, "ids"))))
        return _documents(self.collection.get(list(filter(fits, keys)), missing_ok=True))

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        """The exact best k documents, or all that are eligible."""
        options = search_options(options, query)
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **options)

    async def asimilarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return await self._asearch(self.similarity_search_by_vector, query, options, k)

    def similarity_search_by_vector(self, embedding: list[float], k: int = 4, **options: Any) -> list[Document]:
        """The same for a query that is embedded already."""
        found, passing = self._search(embedding, k, search_options(options))
        return list(compress(_documents(found), passing))

    def similarity_search_with_score(self, query: str, k: int = 4, **options: Any) -> Scored:
        """With the collection's scores: a cosine or a dot product, a squared distance under l2, or a fused score."""
        options = search_options(options, query)
        return self.similarity_search_with_score_by_vector(self._embedding.embed_query(query), k, **options)

    async def asimilarity_search_with_score(self, query: str, k: int = 4, **options: Any) -> Scored:
        return await self._asearch(self.similarity_search_with_score_by_vector, query, options, k)

    def similarity_search_with_score_by_vector(self, embedding: list[float], k: int = 4, **options: Any) -> Scored:
        """The same for a query that is embedded already."""
        found, passing = self._search(embedding, k, search_options(options))
        return list(compress(zip(_documents(found), found.scores, strict=True), passing))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        """Of the best `fetch_k`, k that are near the query and, as `lambda_mult` falls to 0, far from each other."""
        options = search_options(options, query)
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **options)

    async def amax_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        search = self.max_marginal_relevance_search_by_vector
        return await self._asearch(search, query, options, k, fetch_k, lambda_mult)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        """The same for a query that is embedded already."""
        if not 0 <= lambda_mult <= 1:
            raise InputError(f"lambda_mult must be from 0 to 1, not {lambda_mult}")
        fetched = max(checks.positive(k, "k"), checks.positive(fetch_k, "fetch_k"))
        found, passing = self._search(embedding, fetched, search_options(options))
        ids = list(compress(found.ids, passing))
        records = self.collection.get(ids, missing_ok=True)  # another writer may just have deleted one
        if not len(records):
            return []
        hits = dict(zip(found.ids, zip(found.ids, found.text, found.metadata, strict=True), strict=True))
        chosen = scoring.most_varied(to_numpy(_query(embedding)), records.vectors, lambda_mult, k)
        return [_document(*hits[records.ids[at]]) for at in chosen]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        metric = self.collection.metric
        return self._relevance or (lambda score: scoring.cosine_relevance(score, metric))

    def _similarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: Any) -> Scored:
        options = search_options(options, query)
        return self._with_relevance(self._embedding.embed_query(query), k, **options)

    async def _asimilarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: Any) -> Scored:
        return await self._asearch(self._with_relevance, query, options, k)

    def _with_relevance(self, vector: Any, k: int, **options: Any) -> Scored:
        found = self._search(vector, k, options)[0]
        return list(zip(_documents(found), self._relevances(vector, found, options), strict=True))

    def _relevances(self, vector: Any, found: Found, options: dict[str, Any]) -> list[float]:
        if (best := scoring.best_fused_score(options)) is not None:
            return [min(1.0, score / best) for score in found.scores]
        if self._relevance is None and (metric := self.collection.metric) != "cosine" and len(found.ids):
            scoring.require_unit_length(to_numpy(_query(vector))[None], "the query's", metric)
            scoring.require_unit_length(self.collection.get(found.ids, missing_ok=True).vectors, "a document's", metric)
        return list(map(self._select_relevance_score_fn(), found.scores))

    async def _asearch(
        self, by_vector: Callable[..., Result], query: str, options: dict[str, Any], *sizes: float
    ) -> Result:
        options = search_options(options, query)
        return await run_in_executor(None, by_vector, await self._embedding.aembed_query(query), *sizes, **options)

    def _search(self, vector: Any, k: int, options: dict[str, Any]) -> tuple[Found, Iterable[bool]]:
        """The best k, and whether each reaches `score_threshold`."""
        passed = {name: value for name, value in options.items() if name in arguments.COLLECTION_OPTIONS}
        if passed.get("exclude") is not None:
            passed["exclude"] = self._keys(listed(passed["exclude"], "exclude"))
        found = self.collection.search(_query(vector), k, where=options.get("filter"), **passed)
        if (threshold := options.get("score_threshold")) is None:
            return found, repeat(True)
        if self._relevance is None and not threshold <= 1:
            raise InputError(f"score_threshold is the least relevance, from 0 to 1, not a distance such as {threshold}")
        return found, [relevance >= threshold for relevance in self._relevances(vector, found, options)]

    def _keys(self, ids: list[Any]) -> list[Any]:
        """LangChain's ids are text, but a collection made elsewhere may have integers."""
        if self.collection.id_kind != "integer":
            return ids
        return [int(name) if isinstance(name, str) and WHOLE_NUMBER.fullmatch(name) else name for name in ids]


def _as_texts(documents: Iterable[Document], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `add_texts` for some documents."""
    given = listed(documents, "documents")
    ids = [each.id for each in given] if options.get("ids") is None else options["ids"]
    texts, metadatas = [each.page_content for each in given], [each.metadata for each in given]
    return dict(texts=texts, metadatas=metadatas, **options | {"ids": ids})


def _is_int64(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63


def _query(embedding: Any) -> Array:
    if (vector := as_array(embedding, "embedding")).ndim != 1:
        raise InputError(f"embedding must be one vector, not of shape {tuple(vector.shape)}")
    return vector


def _documents(rows: Found | Records) -> list[Document]:
    return list(map(_document, rows.ids, rows.text, rows.metadata))


def _document(name: Any, text: str | None, metadata: dict[str, Any]) -> Document:
    return Document(text or "", id=str(name), metadata=metadata)
