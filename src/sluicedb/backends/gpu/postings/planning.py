"""What the host works out for the GPU's sparse kernels: a segment's sketch, and a plan for each batch of queries.

The *sketch* has a dense column of int8 codes for each common term. A *plan* is a flat array of 64-bit integers and
floats, for one segment. It has TERM_FIELDS rows with an item for each query term:

- START and END bound the term's posting list.
- ORDER puts each query's terms that are read from their lists first. It holds their positions within the query.
- COLUMN and FACTOR fill the rest of the query's items: a column of the sketch, and what its codes are multiplied by.

Then come QUERY_FIELDS rows with an item for each query:

- LISTED counts the terms that are read from their lists.
- SCALE turns a similarity into the screen's integer.
- ERROR is the most by which a sum of those integers can be wrong.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.protocols.postings import PostingLists
from sluicedb.core.arrays import Array
from sluicedb.host.jit import kernel

MAX_CODE = 127  # codes run from minus this to this
START, END, ORDER, COLUMN, FACTOR, TERM_FIELDS = range(6)
LISTED, SCALE, ERROR, QUERY_FIELDS = range(4)


class GpuPostings(NamedTuple):
    """A segment's lists and its sketch, prepared for a GPU."""

    host: PostingLists
    columns: Array  # int32 [terms], on the host: each term's column of the sketch, or -1
    steps: Array  # float64 [common terms], on the host: the value of a code of 1 in each column
    rows: Array  # this and the next two are device copies of the host's arrays
    values: Array
    lengths: Array
    sketch: Array  # int8 [common terms, rows padded to whole tiles], on the device


@kernel
def fill_sketch(starts: Array, rows: Array, values: Array, list_ids: Array, steps: Array, codes: Array) -> None:
    """Quantise some lists into `codes`, [lists, rows], which starts as zeros."""
    for column, list_id in enumerate(list_ids):
        for at in range(starts[list_id], starts[list_id + 1]):
            codes[column, rows[at]] = np.rint(values[at] / steps[column])


@kernel
def fill_plan(
    starts: Array, extremes: Array, text: bool, columns: Array, steps: Array, list_ids: Array, pointers: Array,
    weights: Array, integers: Array, reals: Array,
) -> None:  # fmt: skip
    """Write a plan. `integers` and `reals` are int64 and float64 views of it, and it starts as zeros."""
    terms, queries = len(list_ids), len(pointers) - 1
    for query in range(queries):
        first, stop = pointers[query], pointers[query + 1]
        low, high, magnitude, error = first, stop, 0.0, 0.0  # the two kinds of term fill from either end
        for i in range(first, stop):
            list_id, column = list_ids[i], -1
            if list_id >= 0:
                integers[START * terms + i], integers[END * terms + i] = starts[list_id], starts[list_id + 1]
                largest = 1.0 if text else max(abs(extremes[list_id, 0]), abs(extremes[list_id, 1]), 2.0**-60)
                magnitude, column = magnitude + abs(weights[i]) * largest, columns[list_id]
            if column < 0:
                integers[ORDER * terms + low], low = i - first, low + 1
            else:
                high -= 1
                integers[COLUMN * terms + high], reals[FACTOR * terms + high] = column, weights[i] * steps[column]
                error += 0.0 if text else abs(weights[i]) * steps[column] / 2
        if magnitude > 0:
            # No sum leaves int32, and no scaled weight leaves float32. Truncating a factor to an integer loses less
            # than MAX_CODE, and float32 loses less than 2**12 on what all the terms add together.
            scale, at = 2.0**30 / magnitude, TERM_FIELDS * terms + query
            integers[at + LISTED * queries], reals[at + SCALE * queries] = low - first, scale
            reals[at + ERROR * queries] = error * scale + (MAX_CODE + 1) * (stop - first) + 2**12
