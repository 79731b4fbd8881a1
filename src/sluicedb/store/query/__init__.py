"""Filters, searches and their results.

`filters` parses a `where` dict and evaluates it on each part of a version. The rows that pass make a `scope`. `search`
finds the top k of a scope, and `joins` finds all of its rows or pairs that reach a threshold. Both find positions,
whose rows `results` copies for the caller.
"""
