"""The hits of a batch of queries, and how those of several parts become one list.

A row scores the same bits in any part, and positions are in write order, so ranking by score and then by position
gives what one index of all the rows would.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.store.schema.ids import Positions
from sluicedb.store.schema.kinds import Column, single_array

Scores = NDArray[np.float32]

RANKED_BYTES = 96  # a hit of one part, and the room to merge it with those of the others


def loss(scores: Scores, metric: str) -> Scores:
    return scores if metric == "l2" else -scores


def numbered(values: Column) -> Positions:
    """A number for each distinct value, below twice their count. Each null gets one of its own."""
    values = single_array(values)
    if values.type == pa.float64():
        values = pc.add(values, 0.0)  # -0.0 becomes 0.0
    numbers = values.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)
