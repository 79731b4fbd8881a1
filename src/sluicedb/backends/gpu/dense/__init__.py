"""Exact dense search on the GPU.

A batch of queries is searched in one or more *passes*. The kernels of a pass run with no decision on the host:

1. `quantise.prepare_queries` checks and quantises the queries.
2. `scan.scan` screens every row, and keeps the highest bound in each *group* of rows.
3. `thresholds.seed` scores about 2k groups with high bounds. The k-th best of their scores is the query's threshold.
4. `rescoring.list_candidates` lists the other groups whose bounds reach the threshold.
5. `rescoring.rescore` scores their rows, and picks the best k. If k is large, the kernels of `hits` sort those.

In a PCA tier, `pca_quantise.project_queries` follows step 1, `pca_scan.scan_planes` takes the place of step 2, and
`pca_candidates.split_candidates` follows step 4. If queries have their own labels or masks, `tag_positions` of
`query_filters` follows step 1.

`layout` sizes a pass and `costs` chooses among layouts. `arguments` describes what the kernels take, `pipeline`
launches them, and `search` runs the passes of a batch. A *position* is a slot or, if the filter is a list of slots, an
index into that list.
"""
