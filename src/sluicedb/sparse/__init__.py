"""Exact search of sparse vectors (`SparseIndex`) and of texts (`TextIndex`), on one inverted index.

`vectors` and `tokens` read the input, and `postings` inverts it into a list of rows for each term. A `segment` adds the
mask of live rows. `search` queries several segments as one index, through the backend's kernels. `base` holds what the
two public classes share: writes, merging and filters.
"""
