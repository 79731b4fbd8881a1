"""What the host works out for the GPU's sparse kernels: columns of codes, and a plan for each batch of queries."""

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.host.jit import kernel

CODES = 127  # either side of zero

# A plan's first rows have an item for each entry of the queries. A screen takes a query's entries in ORDER: first those
# that it reads from their lists, then those that have a COLUMN, whose codes it multiplies by FACTOR.
START, END, ORDER, COLUMN, FACTOR = range(5)
# The others have one for each query: how many entries are of the first kind, the scale that turns a similarity into the
# screen's integer, and the most by which a sum of those can be wrong.
LISTED, SCALE, ERROR = range(3)
BY_ENTRY, BY_QUERY = 5, 3


@kernel
def fill_columns(starts: Array, rows: Array, values: Array, terms: Array, steps: Array, codes: Array) -> None:
    for column, term in enumerate(terms):
        for at in range(starts[term], starts[term + 1]):
            codes[column, rows[at]] = np.rint(values[at] / steps[column])


@kernel
def fill_plan(
    starts: Array, peaks: Array, text: bool, columns: Array, steps: Array, places: Array, pointers: Array,
    weights: Array, integers: Array, reals: Array,
) -> None:  # fmt: skip
    """`integers` and `reals` are views of the same zeros. `columns` has each term's column, or -1."""
    entries, queries = len(places), len(pointers) - 1
    for query in range(queries):
        first, stop = pointers[query], pointers[query + 1]
        low, high, magnitude, error = first, stop, 0.0, 0.0
        for i in range(first, stop):
            term, column = places[i], -1
            if term >= 0:
                integers[START * entries + i], integers[END * entries + i] = starts[term], starts[term + 1]
                peak = 1.0 if text else max(abs(peaks[term, 0]), abs(peaks[term, 1]), 2.0**-60)
                magnitude, column = magnitude + abs(weights[i]) * peak, columns[term]
            if column < 0:
                integers[ORDER * entries + low], low = i - first, low + 1
            else:
                high -= 1
                integers[COLUMN * entries + high], reals[FACTOR * entries + high] = column, weights[i] * steps[column]
                error += 0.0 if text else abs(weights[i]) * steps[column] / 2
        if magnitude > 0:
            # No sum leaves int32, and no scaled weight leaves float32. Cutting a factor to an integer loses less than
            # CODES, and float32 loses less than 2**12 on the similarities of all the entries together.
            scale, at = 2.0**30 / magnitude, BY_ENTRY * entries + query
            integers[at + LISTED * queries], reals[at + SCALE * queries] = low - first, scale
            reals[at + ERROR * queries] = error * scale + (CODES + 1) * (stop - first) + 2**12
