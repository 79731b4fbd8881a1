"""A dense table's rows in lists, so that a search can screen only those near its query.

`clusters` finds the lists' centroids, and `lists` orders a copy of the sketch by them. `calibration` measures how far
a query must probe for each recall, and `state` holds all three. `dense.partitioning` keeps them current as rows are
written, `dense.approximate` searches them, and `backends.protocols.partition` describes the probing itself.
"""
