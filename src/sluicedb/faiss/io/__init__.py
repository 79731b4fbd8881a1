"""Faiss's index file format. `layout` describes it."""
