"""Exact search of real embeddings beside full scans and approximate indexes: `python -m benchmarks.embeddings -h`."""
