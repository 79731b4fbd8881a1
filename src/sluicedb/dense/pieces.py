"""Pieces for callers who do their own scoring or selection."""

import math
from typing import Any, NamedTuple

from sluicedb.core import checks
from sluicedb.core.arrays import Array, is_tensor, like, to_numpy
from sluicedb.core.hits import worst_score
from sluicedb.dense.filters import slot_mask
from sluicedb.dense.search import Queries, check_queries
from sluicedb.dense.state import State
from sluicedb.host.memory import FEWER_ROWS, require


class Segment(NamedTuple):
    """Stored vectors [n, dim], contiguous, and the row number (int32) of each, which is -1 for one that is gone."""

    vectors: Array
    rows: Array


def scores(state: State, asked: Queries, exclude: Any) -> Array:
    backend, spec, allowed = state.backend, state.table.spec, slot_mask(state, exclude, None)
    if not getattr(asked.given, "is_cuda", False):
        require(4 * asked.count * state.row_count, "the scores", "score fewer queries at a time")
    out = backend.empty((asked.count, state.row_count), "float32")
    if allowed is not None or state.slots != state.row_count:
        out[:] = worst_score(spec.metric)
    if not state.slots:
        check_queries(state, asked.batch)
    step = min(1024, 2**22 // spec.dim)
    for start in range(0, asked.count if state.slots else 0, step):
        backend.scores(state.table, state.slots, allowed, asked.batch[start : start + step], out[start:])
    return like(out[0] if asked.single else out, asked.given)


def gather(state: State, rows: Any) -> Array:
    array = checks.listing(rows, "rows", state.row_count)
    if not getattr(rows, "is_cuda", False):
        require(math.prod(array.shape) * (state.table.spec.row_bytes + 24), "the vectors", FEWER_ROWS)
    numbers = state.backend.put(checks.row_numbers(array.reshape(-1), state.row_count, "rows"))
    slots = state.slots_of(numbers)
    if slots is not numbers and (slots < 0).any():
        raise KeyError(f"row {to_numpy(numbers[slots < 0])[0]} has been removed")
    vectors = state.table.vectors[slots].reshape(*array.shape, state.table.spec.dim)
    state.backend.wait()  # another thread may free the table
    return like(vectors, rows)


def segments(state: State) -> list[Segment]:
    if state.table.vectors_on != "device" and is_tensor(state.table.rows):
        raise ValueError(
            f"segments are views on the GPU, but the vectors are on {state.table.vectors_on!r}; use gather, or build "
            'the index with vectors_on="device"'
        )
    vectors, rows = state.table.vectors[: state.slots], state.table.rows[: state.slots]
    if state.alive is not None:
        rows = state.backend.xp.where(state.alive, rows, -1)
    if not is_tensor(vectors):  # torch has no read-only tensors
        vectors.flags.writeable = rows.flags.writeable = False
    return [Segment(vectors, rows)] if state.slots else []
