"""A LangChain vector store over a collection."""

import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

import sluicedb
from sluicedb.core import checks, extras
from sluicedb.core.arrays import Array, as_array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import slices
from sluicedb.core.types import PathLike
from sluicedb.integrations import langchain_arguments as arguments
from sluicedb.integrations.langchain_arguments import check_search_options, to_list
from sluicedb.sparse import fusion
from sluicedb.store.collection import Collection
from sluicedb.store.methods.arguments import MetadataLike, Where
from sluicedb.store.query.results import Found, Records
from sluicedb.store.schema.rows import WriteBatch

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.runnables.config import run_in_executor
    from langchain_core.vectorstores import VectorStore

Metadatas = MetadataLike | Iterable[Mapping[str, object]] | None
Scored = list[tuple[Document, float]]
Result = TypeVar("Result")

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
BATCH_SIZE = 4096
UNIT_TOLERANCE = 0.005  # a unit vector that is rounded to bfloat16 changes its length by less
ADD_OPTIONS = "ids", "batch_size", "current_time"  # the time-weighted retriever passes on its own `current_time`


class NotADocumentError(InputTypeError, AttributeError):
    """Something else was passed in place of a `Document`. LangChain's own stores raise AttributeError for that."""


class _PendingDocuments(NamedTuple):
    """Documents that have been checked, and are ready to embed."""

    ids: list[Any]
    texts: list[str]
    metadata: Any
    batches: list[list[str]]  # the texts, as the model is given them


class SluiceVectorStore(VectorStore):
    """Documents, their metadata and their embeddings, kept durably in a collection and searched exactly.

    The async methods await the model's async calls, and use the collection on a thread.

    Parameters
    ----------
    embedding : Embeddings
        The model.
    collection : Collection or path
        An open collection, or a folder to open or create one in.
    relevance_score_fn : callable, optional
        Turns a score into a relevance from 0 to 1. By default, the relevance is the cosine, or 0 if that is negative.
    **settings
        Passed to `sluicedb.open`, if `collection` is a folder.

    Attributes
    ----------
    collection : Collection

    Raises
    ------
    InputTypeError
        For a keyword that `sluicedb.open` does not take, or for any setting beside an open collection.
    """

    def __init__(
        self,
        embedding: Embeddings,
        collection: Collection | PathLike,
        *,
        relevance_score_fn: Callable[[float], float] | None = None,
        **settings: object,
    ) -> None:
        arguments.check_keywords(settings, ("relevance_score_fn", *arguments.SETTINGS), type(self).__name__)
        if isinstance(collection, Collection) and settings:
            raise InputTypeError(f"the collection is open already; pass {', '.join(settings)} to sluicedb.open")
        opening: dict[str, Any] = settings
        self.collection = collection if isinstance(collection, Collection) else sluicedb.open(collection, **opening)
        self._embedding, self._relevance = embedding, relevance_score_fn

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], embedding: Embeddings, metadatas: Metadatas = None, **options: object
    ) -> Self:
        """Open a store and add texts to it.

        Parameters
        ----------
        texts, metadatas
            As for `add_texts`.
        embedding : Embeddings
        **options
            Those of `add_texts` and of the constructor. `collection` is required.

        Returns
        -------
        SluiceVectorStore

        Raises
        ------
        InputError, InputTypeError
            As the constructor and `add_texts` do.
        """
        store, add_options = cls._open(embedding, options)
        store.add_texts(texts, metadatas, **add_options)
        return store

    @classmethod
    async def afrom_texts(
        cls, texts: Iterable[str], embedding: Embeddings, metadatas: Metadatas = None, **options: object
    ) -> Self:
        """The async form of `from_texts`.

        Parameters
        ----------
        texts, embedding, metadatas, **options
            As for `from_texts`.

        Returns
        -------
        SluiceVectorStore
        """
        store, add_options = await run_in_executor(None, cls._open, embedding, options)
        await store.aadd_texts(texts, metadatas, **add_options)
        return store

    @classmethod
    def from_documents(cls, documents: Iterable[Document], embedding: Embeddings, **options: object) -> Self:
        """Open a store and add documents to it.

        Parameters
        ----------
        documents : iterable of Document
        embedding : Embeddings
        **options
            As for `from_texts`, which also lists the errors.

        Returns
        -------
        SluiceVectorStore
        """
        return cls.from_texts(embedding=embedding, **_text_arguments(documents, options))

    @classmethod
    async def afrom_documents(cls, documents: Iterable[Document], embedding: Embeddings, **options: object) -> Self:
        """The async form of `from_documents`.

        Parameters
        ----------
        documents, embedding, **options
            As for `from_documents`.

        Returns
        -------
        SluiceVectorStore
        """
        return await cls.afrom_texts(embedding=embedding, **_text_arguments(documents, options))

    @classmethod
    def _open(cls, embedding: Embeddings, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Take those of `add_texts` out of `options`, and make a store with the rest. Returns it and those taken."""
        if "collection" not in options:
            raise InputTypeError(f"{cls.__name__} keeps its documents on disk; pass collection=, a folder")
        add_options = {name: options.pop(name) for name in ADD_OPTIONS if name in options}
        return cls(embedding, **options), add_options

    @property
    def embeddings(self) -> Embeddings:
        """The model."""
        return self._embedding

    def add_texts(self, texts: Iterable[str], metadatas: Metadatas = None, **options: object) -> list[str]:
        """Embed texts, and store all of them or none. Everything is checked before the first is embedded.

        Parameters
        ----------
        texts : iterable of str
        metadatas : list of dict, or table, optional
            The metadata of each text.
        **options
            `ids` has an id for each text. A text replaces any document with its id, and gets a UUID if its id is None
            or empty. `batch_size` is how many texts the model is given at a time.

        Returns
        -------
        list of str
            The ids.

        Raises
        ------
        InputError, InputTypeError
            If the lengths differ, the collection refuses a value, or the model's vectors have another width.
        ReadOnlyError
            If the collection is read-only.
        """
        new = self._prepare(texts, metadatas, options)
        embed = self._embedding.embed_documents
        return self._write(new, [self._check_batch(embed(batch), batch) for batch in new.batches])

    async def aadd_texts(self, texts: Iterable[str], metadatas: Metadatas = None, **options: object) -> list[str]:
        """The async form of `add_texts`.

        Parameters
        ----------
        texts, metadatas, **options
            As for `add_texts`.

        Returns
        -------
        list of str
        """
        new, vectors = await run_in_executor(None, self._prepare, texts, metadatas, options), []
        for batch in new.batches:
            embedded = await self._embedding.aembed_documents(batch)
            vectors.append(await run_in_executor(None, self._check_batch, embedded, batch))
        return await run_in_executor(None, self._write, new, vectors)

    def add_documents(self, documents: Iterable[Document], **options: object) -> list[str]:
        """`add_texts` for the texts and metadata of documents.

        Parameters
        ----------
        documents : iterable of Document
        **options
            As for `add_texts`, which also lists the errors. The documents' own ids are used unless `ids` are given.

        Returns
        -------
        list of str
            The ids.
        """
        return self.add_texts(**_text_arguments(documents, options))

    async def aadd_documents(self, documents: Iterable[Document], **options: object) -> list[str]:
        """The async form of `add_documents`.

        Parameters
        ----------
        documents, **options
            As for `add_documents`.

        Returns
        -------
        list of str
        """
        return await self.aadd_texts(**_text_arguments(documents, options))

    def _prepare(self, texts: Any, metadatas: Any, options: dict[str, Any]) -> _PendingDocuments:
        """Raise whatever the write would raise for anything but the vectors, so that no embedding is wasted."""
        arguments.check_keywords(options, ADD_OPTIONS, "adding")
        size = checks.positive(BATCH_SIZE if options.get("batch_size") is None else options["batch_size"], "batch_size")
        texts, metadata, given = arguments.check_documents(texts, metadatas, options.get("ids"))
        ids = [str(uuid.uuid4()) if name is None else name for name in given]
        if texts:
            self.collection.add_batches([])  # which raises if the collection is read-only
            schema = self.collection._latest().schema
            no_vectors_yet = np.broadcast_to(np.float32(1), (len(texts), schema.dim or 1))
            WriteBatch.parse(schema, self._collection_ids(ids), no_vectors_yet, metadata, texts)
        return _PendingDocuments(ids, texts, metadata, [texts[part] for part in slices(len(texts), size)])

    def _check_batch(self, embedded: Any, texts: list[str]) -> NDArray[Any]:
        """Convert what the model gave for a batch, so that a model of the wrong width stops at its first."""
        vectors, dim = to_numpy(as_array(embedded, "embeddings")), self.collection.dim
        if vectors.ndim != 2 or vectors.shape != (len(texts), dim or vectors.shape[1]):
            raise InputError(
                f"the model gave embeddings of shape {vectors.shape} for {len(texts)} texts, but the collection needs "
                f"({len(texts)}, {dim or 'dim'}); use the model that it was made with. Nothing was written."
            )
        return vectors

    def _write(self, new: _PendingDocuments, vectors: list[NDArray[Any]]) -> list[str]:
        if vectors:
            self.collection.upsert(self._collection_ids(new.ids), np.concatenate(vectors), new.metadata, text=new.texts)
        return new.ids

    def delete(self, ids: list[str] | None = None, *, filter: Where = None, **unknown: object) -> bool:
        """Delete the documents that have one of some ids, match a filter, or both.

        Parameters
        ----------
        ids : list of str, optional
        filter : dict, optional
            A collection's `where`.
        **unknown
            Refused, since ignoring another store's keyword could delete the wrong documents.

        Returns
        -------
        bool
            Always True.

        Raises
        ------
        InputError
            If neither `ids` nor `filter` is given, where some stores would delete everything.
        """
        arguments.check_keywords(unknown, ("ids", "filter"), "delete")
        self.collection.delete(None if ids is None else self._collection_ids(to_list(ids, "ids")), filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        """Fetch documents.

        Parameters
        ----------
        ids : sequence of str

        Returns
        -------
        list of Document
            Those that exist, in the order asked, each once.
        """
        fits = _is_int64 if self.collection.id_kind == "integer" else lambda key: isinstance(key, str)
        keys = self._collection_ids(to_list(ids, "ids"))
        return _to_documents(self.collection.get(list(dict.fromkeys(filter(fits, keys))), missing_ok=True))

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
        return list(compress(_to_documents(found), passing))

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
        return list(compress(zip(_to_documents(found), found.scores, strict=True), passing))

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
        ids = list(compress(found.ids, passing))
        records = self.collection.get(ids, missing_ok=True)  # another writer may just have deleted one
        if not len(records):
            return []
        hits = dict(zip(found.ids, zip(found.ids, found.text, found.metadata, strict=True), strict=True))
        chosen = _maximal_marginal_relevance(to_numpy(_query_vector(embedding)), records.vectors, lambda_mult, k)
        return [_to_document(*hits[records.ids[at]]) for at in chosen]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """LangChain's hook for turning a score into a relevance.

        By default that is the cosine that the score stands for, or 0 if the cosine is negative. Under dot and l2 it
        holds only for unit vectors.
        """
        is_l2 = self.collection.metric == "l2"
        return self._relevance or (lambda score: min(1.0, max(0.0, 1 - score / 2 if is_l2 else score)))

    def _similarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: object) -> Scored:
        """LangChain's hook behind `similarity_search_with_relevance_scores`."""
        options = check_search_options(options, query)
        return self._search_with_relevance(self._embedding.embed_query(query), k, **options)

    async def _asimilarity_search_with_relevance_scores(self, query: str, k: int = 4, **options: object) -> Scored:
        return await self._asearch(self._search_with_relevance, query, options, k)

    def _search_with_relevance(self, vector: Any, k: int, **options: object) -> Scored:
        found = self._search(vector, k, options)[0]
        return list(zip(_to_documents(found), self._relevances(vector, found, options), strict=True))

    def _relevances(self, vector: Any, found: Found, options: dict[str, Any]) -> list[float]:
        """The relevance of each hit, from 0 to 1. In a hybrid search it is a share of the best possible score."""
        if rankings := [name for name in ("text", "sparse") if options.get(name) is not None]:
            weights = fusion.read_weights(options.get("weights"), ["vector", *rankings])
            best = sum(weights) / (fusion.RANK_CONSTANT + 1)  # of a document that is first in every ranking
            return [min(1.0, score / best) for score in found.scores]
        if self._relevance is None and (metric := self.collection.metric) != "cosine" and len(found.ids):
            _require_unit_length(to_numpy(_query_vector(vector))[None], "the query's", metric)
            _require_unit_length(self.collection.get(found.ids, missing_ok=True).vectors, "a document's", metric)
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
        if passed.get("exclude") is not None:
            passed["exclude"] = self._collection_ids(to_list(passed["exclude"], "exclude"))
        found = self.collection.search(_query_vector(vector), k, where=options.get("filter"), **passed)
        if (threshold := options.get("score_threshold")) is None:
            return found, repeat(True)
        if self._relevance is None and not threshold <= 1:
            raise InputError(f"score_threshold is the least relevance, from 0 to 1, not a distance such as {threshold}")
        return found, [relevance >= threshold for relevance in self._relevances(vector, found, options)]

    def _collection_ids(self, ids: list[Any]) -> list[Any]:
        """Convert LangChain's ids, which are text, for a collection that was made elsewhere with integer ids."""
        if self.collection.id_kind != "integer":
            return ids
        return [int(name) if isinstance(name, str) and WHOLE_NUMBER.fullmatch(name) else name for name in ids]


def _text_arguments(documents: Iterable[Document], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `add_texts` for some documents."""
    given = to_list(documents, "documents")
    if not all(hasattr(each, "page_content") for each in given):
        raise NotADocumentError("documents must be LangChain Documents; for plain text use add_texts or from_texts")
    ids = [each.id for each in given] if options.get("ids") is None else options["ids"]
    texts, metadatas = [each.page_content for each in given], [each.metadata for each in given]
    return dict(texts=texts, metadatas=metadatas, **options | {"ids": ids})


def _is_int64(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63


def _query_vector(embedding: Any) -> Array:
    if (vector := as_array(embedding, "embedding")).ndim != 1:
        raise InputError(f"embedding must be one vector, not of shape {tuple(vector.shape)}")
    return vector


def _to_documents(rows: Found | Records) -> list[Document]:
    return list(map(_to_document, rows.ids, rows.text, rows.metadata))


def _to_document(name: Any, text: str | None, metadata: dict[str, Any]) -> Document:
    return Document(text or "", id=str(name), metadata=metadata)


def _require_unit_length(vectors: NDArray[Any], what: str, metric: str) -> None:
    """Raise unless every vector has length 1. Otherwise scores have no fixed range, and no relevance follows."""
    lengths = np.linalg.norm(np.asarray(vectors, np.float64), axis=1)
    if len(others := lengths[np.abs(lengths - 1) > UNIT_TOLERANCE]):
        raise InputError(
            f"relevance under {metric} needs embeddings of length 1, but {what} has length {others[0]:.4g}; use a "
            "collection with metric='cosine', give the store a relevance_score_fn, or call "
            "similarity_search_with_score for the raw scores"
        )


def _maximal_marginal_relevance(query: NDArray[Any], vectors: NDArray[Any], weight: float, k: int) -> list[int]:
    """Pick k vectors one by one, each for its cosine with the query, less its highest cosine with those picked before.

    `weight` is the share of the first term. LangChain's function picks the same, but finds each cosine k times.
    """
    rows = np.concatenate([query[None], vectors], dtype=np.float64)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(norms, norms, 1)[:, None]

    def cosines(row: int) -> NDArray[np.float64]:
        return np.asarray(np.einsum("ij,j->i", rows[1:], rows[row]))  # unlike BLAS, it gives equal rows equal sums

    relevance, redundancy = cosines(0), np.full(len(vectors), -np.inf)
    chosen = [int(relevance.argmax())]
    while len(chosen) < min(k, len(vectors)):
        redundancy = np.maximum(redundancy, cosines(chosen[-1] + 1))
        marginal = weight * relevance - (1 - weight) * redundancy
        marginal[chosen] = -np.inf
        chosen.append(int(marginal.argmax()))
    return chosen
