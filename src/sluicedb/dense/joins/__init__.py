"""The searches whose answer is not one top k: `ranges`, `pairs`, `duplicates` and the neighbour `graph`.

`methods` has their public forms. They work in `pieces`, so that only the result grows with the input.
"""
