"""A LangChain vector store over a collection."""

from sluicedb.integrations.langchain.store import SluiceVectorStore

__all__ = ["SluiceVectorStore"]
