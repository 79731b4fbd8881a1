"""Approximate search with an inverted file of product-quantised codes (IVF-PQ).

Training runs k-means on a sample to find one centroid for each inverted list, and then on each subvector of the
residuals to find the codebooks (`training`, `quantiser`). A row is stored in the list of its nearest
centroid, as the numbers of the codewords nearest to its residual (`coder`, `lists`, `pages`, `deletions`).

A search reads only the lists nearest to the query, and may then rescore its best candidates from the stored vectors
(`search`). Tuning measures how many lists and candidates a given recall takes (`tuning`), and
`tuned_search` falls back to exact search wherever that measurement does not apply.

`index` has the public class, whose immutable `version` comes from `building` or `storage`. The Faiss module
uses the layers below those directly.
"""
