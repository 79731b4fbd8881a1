"""What every method of the store starts from: the collection, the model, and conversions between their terms."""

from collections.abc import Callable, Mapping, Sequence

from sluicedb.core import extras
from sluicedb.integrations import stores
from sluicedb.integrations.langchain.arguments import to_list
from sluicedb.store.collection import Collection
from sluicedb.store.methods.arguments import Where
from sluicedb.store.query.filters import Lenient
from sluicedb.store.query.results import Found, Records

with extras.importing("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore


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
        possible = stores.possible_ids(self.collection, to_list(ids, "ids"))
        return to_documents(self.collection.get(possible, missing_ok=True))


def to_where(filter: Where) -> Where:
    """LangChain has no schema, so in its filters a field that no document has yet is missing, and not an error."""
    return Lenient(filter) if isinstance(filter, Mapping) else filter


def to_documents(rows: Found | Records) -> list[Document]:
    return [
        Document(text or "", id=str(name), metadata=metadata)
        for name, text, metadata in zip(rows.ids, rows.text, rows.metadata, strict=True)
    ]
