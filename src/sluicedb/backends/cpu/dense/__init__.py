"""Exact dense search on the CPU."""
