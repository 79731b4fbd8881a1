"""Exact dense search on the CPU.

A search enters at `search`, which asks `costs` for a route, splits the queries into passes, and runs each
pass with one of two kernels, `scan` or `two_pass`. Both bound 64 rows at a time (`tile`) from the codes that `quantise`
made, and give the candidates to `exact_score`. `views` describes the arguments that the kernels share.
"""
