"""A LlamaIndex vector store over a collection."""

from sluicedb.integrations.llamaindex.store import SluiceVectorStore

__all__ = ["SluiceVectorStore"]
