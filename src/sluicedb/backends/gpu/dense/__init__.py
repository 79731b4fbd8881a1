"""Exact dense search on a GPU."""
