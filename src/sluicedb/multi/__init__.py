"""Exact search of documents that each have several vectors, by late interaction (MaxSim).

`version` keeps the documents' vectors in a dense table with the 8-bit sketch. `search` gives every eligible document a
ceiling from that sketch, and scores those whose ceilings reach the k-th best score. `index` is the public class, and
`storage` its file. `mapped` serves collections. `backends.protocols.multi` describes the kernels.
"""
