"""Paths, atomic replacement, and the checksummed container in which indexes are saved."""
