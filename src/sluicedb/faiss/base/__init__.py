"""The base classes of the Faiss indexes."""
