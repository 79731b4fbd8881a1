"""`SluiceVectorStore` and the ways to open one. Its other methods are in `writing` and `searching`."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from sluicedb.core import extras
from sluicedb.core.errors import InputTypeError
from sluicedb.core.types import PathLike
from sluicedb.integrations import stores
from sluicedb.integrations.langchain import arguments
from sluicedb.integrations.langchain.searching import SearchingMethods
from sluicedb.integrations.langchain.writing import ADD_OPTIONS, Metadatas, WritingMethods, text_arguments
from sluicedb.store.collection import Collection

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.runnables.config import run_in_executor


class SluiceVectorStore(WritingMethods, SearchingMethods):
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
        arguments.check_keywords(settings, ("relevance_score_fn", *stores.SETTINGS), type(self).__name__)
        self.collection = stores.open_collection(collection, settings)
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
        return cls.from_texts(embedding=embedding, **text_arguments(documents, options))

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
        return await cls.afrom_texts(embedding=embedding, **text_arguments(documents, options))

    @classmethod
    def _open(cls, embedding: Embeddings, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Take those of `add_texts` out of `options`, and make a store with the rest. Returns it and those taken."""
        if "collection" not in options:
            raise InputTypeError(f"{cls.__name__} keeps its documents on disk; pass collection=, a folder")
        add_options = {name: options.pop(name) for name in ADD_OPTIONS if name in options}
        return cls(embedding, **options), add_options
