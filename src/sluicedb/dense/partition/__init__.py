"""Approximate search: the exact screen and rescoring, over only the lists of rows that are near a query.

`clusters` finds the lists' centroids, and `lists` orders a copy of the sketch by them. `calibration` measures how far
a query must probe for each recall. `upkeep` makes a `Partition` of those, and keeps it current as rows are written.
`search` decides between probing and an exact search. `backends.protocols.partition` describes the probing itself.
"""
