"""Transforms of vectors, for use alone or in an `IndexPreTransform`. They run on the CPU."""
