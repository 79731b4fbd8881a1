"""What every method of the store starts from: the collection, the model, and conversions between their terms."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sluicedb.core import extras
from sluicedb.integrations.langchain.arguments import to_list
from sluicedb.store.collection import Collection
from sluicedb.store.methods.arguments import Where
from sluicedb.store.query.filters import Lenient
from sluicedb.store.query.results import Found, Records

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore

WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
UUID_TEXT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class StoreBase(VectorStore):
    """A collection and the model that embeds its documents."""

    collection: Collection
    _embedding: Embeddings
    _relevance: Callable[[float], float] | None

    @property
    def embeddings(self) -> Embeddings:
        """The model."""
        return self._embedding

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
        kind, keys = self.collection.id_kind, self._collection_ids(to_list(ids, "ids"))
        possible = dict.fromkeys(key for key in keys if _is_of_kind(key, kind))
        return to_documents(self.collection.get(list(possible), missing_ok=True))

    def _collection_ids(self, ids: list[Any]) -> list[Any]:
        """Convert LangChain's ids, which are text, for a collection that was made elsewhere with integers or UUIDs."""
        kind = self.collection.id_kind
        ids = [str(name) if isinstance(name, uuid.UUID) else name for name in ids]
        if kind not in ("integer", "uuid"):
            return ids
        form, convert = (WHOLE_NUMBER, int) if kind == "integer" else (UUID_TEXT, uuid.UUID)
        return [convert(name) if isinstance(name, str) and form.fullmatch(name) else name for name in ids]


def _is_of_kind(key: Any, kind: str | None) -> bool:
    if kind == "integer":
        return isinstance(key, int | np.integer) and not isinstance(key, bool) and -(2**63) <= int(key) < 2**63
    return isinstance(key, uuid.UUID if kind == "uuid" else str)


def to_where(filter: Where) -> Where:
    """LangChain has no schema, so in its filters a field that no document has yet is missing, and not an error."""
    return Lenient(filter) if isinstance(filter, Mapping) else filter


def to_documents(rows: Found | Records) -> list[Document]:
    return [
        Document(text or "", id=str(name), metadata=metadata)
        for name, text, metadata in zip(rows.ids, rows.text, rows.metadata, strict=True)
    ]
