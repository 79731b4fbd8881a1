"""Exact dense search on the CPU.

A search enters at `search`, which asks `costs` for a route, splits the queries into passes, and runs each
pass with one of two kernels, `scan` or `two_pass`. Both multiply 64 rows at a time (`products` or `amx`) from the codes
that `quantise` or `pca_quantise` made, turn the products into bounds (`tile`), and give the candidates to
`exact_score`. Stored bytes and bits are their own codes: `stored_bytes` reads them, and `bit_counts`
compares bits. `views` describes the arguments that the kernels share.
"""
