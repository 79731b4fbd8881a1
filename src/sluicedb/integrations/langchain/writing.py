"""Adding and deleting documents."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks, extras
from sluicedb.core.arrays import as_array, to_numpy
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.sizes import slices
from sluicedb.core.types import VectorsLike
from sluicedb.integrations import stores
from sluicedb.integrations.langchain import arguments
from sluicedb.integrations.langchain.arguments import to_list
from sluicedb.integrations.langchain.base import StoreBase, to_where
from sluicedb.store.methods.arguments import MetadataLike, Where
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.rows import WriteBatch

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.runnables.config import run_in_executor

Metadatas = MetadataLike | Iterable[Mapping[str, object]] | None

BATCH_SIZE = 4096
ADD_OPTIONS = "ids", "batch_size", "current_time"  # the time-weighted retriever passes on its own `current_time`


class NotADocumentError(InputTypeError, AttributeError):
    """Something else was passed in place of a `Document`. LangChain's own stores raise AttributeError for that."""


class _PendingDocuments(NamedTuple):
    """Documents whose ids, texts and metadata line up."""

    ids: list[Any]
    texts: list[str]
    metadata: Any

    @classmethod
    def read(cls, texts: Any, metadatas: Any, ids: Any) -> Self:
        """Line up a caller's arguments, and give a UUID to each text that has no id."""
        texts, metadata, given = arguments.check_documents(texts, metadatas, ids)
        return cls([str(uuid.uuid4()) if name is None else name for name in given], texts, metadata)


class WritingMethods(StoreBase):
    """The methods that change documents."""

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
        new, batches = self._prepare(texts, metadatas, options)
        embed = self._embedding.embed_documents
        return self._write(new, [self._check_batch(embed(batch), batch) for batch in batches])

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
        new, batches = await run_in_executor(None, self._prepare, texts, metadatas, options)
        vectors = []
        for batch in batches:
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
        return self.add_texts(**text_arguments(documents, options))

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
        return await self.aadd_texts(**text_arguments(documents, options))

    def add_embeddings(
        self,
        text_embeddings: Iterable[tuple[str, VectorsLike]] | None = None,
        metadatas: Metadatas = None,
        ids: Iterable[str | None] | None = None,
        *,
        texts: Iterable[str] | None = None,
        embeddings: VectorsLike | None = None,
    ) -> list[str]:
        """Store texts that are embedded already, all of them or none. The model is not called.

        Parameters
        ----------
        text_embeddings : iterable of (str, list of float), optional
            Each text with its embedding, as LangChain's `FAISS` store takes them.
        metadatas, ids
            As for `add_texts`, which also lists the errors.
        texts : iterable of str, optional
        embeddings : array of shape (texts, dim), optional
            These two take the place of `text_embeddings`, as in LangChain's `PGVector` store.

        Returns
        -------
        list of str
            The ids.
        """
        texts, embeddings = arguments.texts_and_embeddings(text_embeddings, texts, embeddings)
        new = _PendingDocuments.read(texts, metadatas, ids)
        if new.texts or len(as_array(embeddings, "embeddings")):
            self._upsert(new, embeddings)
        return new.ids

    async def aadd_embeddings(
        self,
        text_embeddings: Iterable[tuple[str, VectorsLike]] | None = None,
        metadatas: Metadatas = None,
        ids: Iterable[str | None] | None = None,
        *,
        texts: Iterable[str] | None = None,
        embeddings: VectorsLike | None = None,
    ) -> list[str]:
        """The async form of `add_embeddings`.

        Parameters
        ----------
        text_embeddings, metadatas, ids, texts, embeddings
            As for `add_embeddings`.

        Returns
        -------
        list of str
        """
        add = self.add_embeddings
        return await run_in_executor(None, add, text_embeddings, metadatas, ids, texts=texts, embeddings=embeddings)

    def _prepare(
        self, texts: Any, metadatas: Any, options: dict[str, Any]
    ) -> tuple[_PendingDocuments, list[list[str]]]:
        """Check the documents first, so that no embedding is wasted. Also returns the texts in batches."""
        arguments.check_keywords(options, ADD_OPTIONS, "adding")
        size = checks.positive(BATCH_SIZE if options.get("batch_size") is None else options["batch_size"], "batch_size")
        new = _PendingDocuments.read(texts, metadatas, options.get("ids"))
        if new.texts:
            self._check_write(new)
        return new, [new.texts[part] for part in slices(len(new.texts), size)]

    def _check_write(self, new: _PendingDocuments) -> None:
        """Raise what the write would raise for anything but the vectors."""
        collection = self.collection
        collection.add_batches([])  # which raises if the collection is read-only
        stores.embedding_field(collection)
        info = collection.info()
        schema = Schema(info.metric, dim=0, ids=collection.id_kind, fields=info.fields, declared=info.declared)
        WriteBatch.parse(schema, stores.to_ids(self.collection, new.ids), {}, new.metadata, new.texts)

    def _check_batch(self, embedded: Any, texts: list[str]) -> NDArray[Any]:
        """Convert what the model gave for a batch, so that a model of the wrong width stops at its first."""
        vectors, dim = to_numpy(as_array(embedded, "embeddings")), stores.embedding_field(self.collection).dim
        if vectors.ndim != 2 or vectors.shape != (len(texts), dim or vectors.shape[1]):
            raise InputError(
                f"the model gave embeddings of shape {vectors.shape} for {len(texts)} texts, but the collection needs "
                f"({len(texts)}, {dim or 'dim'}); use the model that it was made with. Nothing was written."
            )
        return vectors

    def _write(self, new: _PendingDocuments, vectors: list[NDArray[Any]]) -> list[str]:
        if vectors:
            self._upsert(new, np.concatenate(vectors))
        return new.ids

    def _upsert(self, new: _PendingDocuments, embeddings: Any) -> None:
        vectors = {stores.embedding_field(self.collection).name: as_array(embeddings, "embeddings")}
        self.collection.upsert(stores.to_ids(self.collection, new.ids), vectors, new.metadata, text=new.texts)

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
        self.collection.delete(
            None if ids is None else stores.to_ids(self.collection, to_list(ids, "ids")), to_where(filter)
        )
        return True


def text_arguments(documents: Iterable[Document], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `add_texts` for some documents."""
    given = to_list(documents, "documents")
    if not all(hasattr(each, "page_content") for each in given):
        raise NotADocumentError("documents must be LangChain Documents; for plain text use add_texts or from_texts")
    ids = [each.id for each in given] if options.get("ids") is None else options["ids"]
    texts, metadatas = [each.page_content for each in given], [each.metadata for each in given]
    return dict(texts=texts, metadatas=metadatas, **options | {"ids": ids})
