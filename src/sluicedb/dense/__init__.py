"""Exact search over dense vectors.

`snapshot` has the public reads, and `index` adds the writes. An index is a chain of immutable versions (`version`) over
a table of buffers, which `placement` allocates and `sketches` quantises. `search` runs a top-k search with the tier
that the `planner` picks, and `groups`, `joins` and `searcher` build on it.
"""
