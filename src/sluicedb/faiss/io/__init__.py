"""Faiss's index file format."""
