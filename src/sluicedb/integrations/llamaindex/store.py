"""`SluiceVectorStore`, which maps each call of LlamaIndex to one of a collection."""

import asyncio
from collections.abc import Sequence
from typing import Any

from sluicedb.core import extras
from sluicedb.core.checks import DISTANCES
from sluicedb.core.errors import InputError
from sluicedb.core.types import PathLike
from sluicedb.integrations import stores
from sluicedb.store.collection import Collection

with extras.importing("llamaindex"):
    from llama_index.core.bridge.pydantic import PrivateAttr
    from llama_index.core.schema import BaseNode
    from llama_index.core.vector_stores.types import (
        BasePydanticVectorStore,
        MetadataFilters,
        VectorStoreQuery,
        VectorStoreQueryMode,
        VectorStoreQueryResult,
    )

    from sluicedb.integrations.llamaindex.conversions import to_metadata, to_nodes, to_text, to_where

# The query itself gives the others.
SEARCH_OPTIONS = stores.parameter_names(
    Collection.search, "self", "vector", "k", "text", "sparse", "where", "only", "fields", "weights"
)
TEXT_MODES = (VectorStoreQueryMode.TEXT_SEARCH, VectorStoreQueryMode.SPARSE)
MODES = (VectorStoreQueryMode.DEFAULT, VectorStoreQueryMode.HYBRID, *TEXT_MODES)
_REMEDIES = {
    "where filter": "pass filters=, a MetadataFilters",
    "uri path persist_dir collection_name table_name": "pass collection=, a folder",
}


class SluiceVectorStore(BasePydanticVectorStore):
    """Nodes, their metadata and their embeddings, kept durably in a collection and searched exactly.

    Each async method runs the plain one on a thread.

    Parameters
    ----------
    collection : Collection or path
        An open collection, or a folder to open or create one in.
    **settings
        Passed to `sluicedb.open`, if `collection` is a folder.

    Raises
    ------
    InputTypeError
        For a keyword that `sluicedb.open` does not take, or for any setting beside an open collection.
    """

    stores_text: bool = True
    _collection: Collection = PrivateAttr()

    def __init__(self, collection: Collection | PathLike, **settings: object) -> None:
        stores.check_keywords(settings, stores.SETTINGS, type(self).__name__, _REMEDIES)
        super().__init__(stores_text=True)
        self._collection = stores.open_collection(collection, settings)

    @classmethod
    def class_name(cls) -> str:
        """The name under which LlamaIndex serialises the store."""
        return "SluiceVectorStore"

    @property
    def client(self) -> Collection:
        """The collection."""
        return self._collection

    def add(self, nodes: Sequence[BaseNode], **unused: object) -> list[str]:
        """Store all of some nodes, or none. Each replaces any node that has its id.

        Parameters
        ----------
        nodes : sequence of BaseNode
            Each needs an embedding.
        **unused
            LlamaIndex passes on the keywords of `insert`, which are for others.

        Returns
        -------
        list of str
            The nodes' ids.
        """
        db, ids = self._collection, [node.node_id for node in nodes]
        for node in nodes:
            if node.embedding is None:
                raise InputError(f"the node {node.node_id!r:.60} has no embedding. Nothing was written.")
        vectors = {stores.embedding_field(db).name: [node.embedding for node in nodes]}
        db.upsert(stores.to_ids(db, ids), vectors, list(map(to_metadata, nodes)), list(map(to_text, nodes)))
        return ids

    def query(self, query: VectorStoreQuery, **options: Any) -> VectorStoreQueryResult:
        """Find the best nodes by embedding, by BM25 of the query's words, or by both.

        Parameters
        ----------
        query : VectorStoreQuery
            An empty `node_ids` or `doc_ids` leaves no node out, since that is what LlamaIndex's retriever passes.
        **options
            Those of `Collection.search` that the query does not give, such as `group_by` or `approximate`.

        Returns
        -------
        VectorStoreQueryResult
            Higher similarities are better. Under "l2", a search by embedding gives 1 / (1 + squared distance).
        """
        stores.check_keywords(options, SEARCH_OPTIONS, "a query", _REMEDIES)
        db, mode, k = self._collection, VectorStoreQueryMode(query.mode), query.similarity_top_k
        if mode not in MODES:
            raise InputError(f"the store has no mode {mode.value!r}; it has {', '.join(each.value for each in MODES)}")
        if mode not in TEXT_MODES:
            field = query.embedding_field or stores.embedding_field(db).name
            options["vector"] = {field: _required(query.query_embedding, "query_embedding", mode)}
        if mode != VectorStoreQueryMode.DEFAULT:
            options["text"] = _required(query.query_str, "query_str", mode)
            k = (query.sparse_top_k if mode in TEXT_MODES else query.hybrid_top_k) or k
        if mode == VectorStoreQueryMode.HYBRID and query.alpha is not None:
            options["weights"] = [query.alpha, 1 - query.alpha]
        only = stores.possible_ids(db, query.node_ids) if query.node_ids else None
        found = db.search(k=k, where=to_where(query.filters, query.doc_ids), only=only, **options)
        scores = found.scores
        if scores and mode == VectorStoreQueryMode.DEFAULT and db.vector_fields[field].metric in DISTANCES:
            scores = [1 / (1 + distance) for distance in scores]
        return VectorStoreQueryResult(to_nodes(found), scores, list(map(str, found.ids)))

    def get_nodes(self, node_ids: list[str] | None = None, filters: MetadataFilters | None = None) -> list[BaseNode]:
        """Fetch the nodes that have one of some ids, pass filters, or both. With neither, fetch all.

        Parameters
        ----------
        node_ids : list of str, optional
        filters : MetadataFilters, optional

        Returns
        -------
        list of BaseNode
            Without their embeddings, and in the order of `node_ids` or else of writing.
        """
        db, where = self._collection, to_where(filters)
        if node_ids is None:
            return to_nodes(db.select(where))
        ids = stores.possible_ids(db, node_ids)
        if where is not None:
            passing = set(db.select(where, fields=[]).ids)
            ids = [name for name in ids if name in passing]
        return to_nodes(db.get(ids, missing_ok=True))

    def delete(self, ref_doc_id: str, **unused: object) -> None:
        """Delete the nodes of one document.

        Parameters
        ----------
        ref_doc_id : str
        **unused
            LlamaIndex passes on the keywords of `delete_ref_doc`, which are for others.
        """
        if ref_doc_id is None:
            raise InputError("delete needs the id of a document. Nothing was deleted.")
        self._collection.delete(where=to_where(None, [ref_doc_id]))

    def delete_nodes(
        self, node_ids: list[str] | None = None, filters: MetadataFilters | None = None, **unknown: object
    ) -> None:
        """Delete the nodes that have one of some ids, pass filters, or both. With neither, it raises InputError.

        Parameters
        ----------
        node_ids : list of str, optional
        filters : MetadataFilters, optional
        **unknown
            Refused, since ignoring another store's keyword could delete the wrong nodes.
        """
        stores.check_keywords(unknown, ("node_ids", "filters"), "delete_nodes", _REMEDIES)
        ids = None if node_ids is None else stores.possible_ids(self._collection, node_ids)
        self._collection.delete(ids, to_where(filters))

    def clear(self) -> None:
        """Delete every node."""
        with self._collection.transaction():
            self._collection.delete(self._collection.select(fields=[]).ids)

    async def async_add(self, nodes: Sequence[BaseNode], **unused: object) -> list[str]:
        """The async form of `add`."""
        return await asyncio.to_thread(self.add, nodes)

    async def aquery(self, query: VectorStoreQuery, **options: Any) -> VectorStoreQueryResult:
        """The async form of `query`."""
        return await asyncio.to_thread(self.query, query, **options)

    async def aget_nodes(
        self, node_ids: list[str] | None = None, filters: MetadataFilters | None = None
    ) -> list[BaseNode]:
        """The async form of `get_nodes`."""
        return await asyncio.to_thread(self.get_nodes, node_ids, filters)

    async def adelete(self, ref_doc_id: str, **unused: object) -> None:
        """The async form of `delete`."""
        await asyncio.to_thread(self.delete, ref_doc_id)

    async def adelete_nodes(
        self, node_ids: list[str] | None = None, filters: MetadataFilters | None = None, **unknown: object
    ) -> None:
        """The async form of `delete_nodes`."""
        await asyncio.to_thread(self.delete_nodes, node_ids, filters, **unknown)

    async def aclear(self) -> None:
        """The async form of `clear`."""
        await asyncio.to_thread(self.clear)


def _required(value: Any, name: str, mode: VectorStoreQueryMode) -> Any:
    if value is None:
        raise InputError(f"a query in the mode {mode.value!r} needs {name}")
    return value
