"""The groups of arguments that the kernels of an approximate search share, beyond those of `dense.arguments`."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    AlignedLong,
    Int,
    Long,
    Real,
    Tile,
    device_function,
)
from sluicedb.backends.protocols.partition import PAGE_ROWS

# Two further counts of a `QueryState`: its level, as an ordered int32, and how its search has gone.
LEVEL, OUTCOME = tl.constexpr(14), tl.constexpr(15)
ANSWERED, TOO_FEW, OVERFLOWED = (tl.constexpr(outcome) for outcome in range(3))
NO_PEAK = tl.constexpr(2 - 2**31)  # in a key, in place of the bound of a seed. It is just above that of NO_KEY
TILE_ROWS = tl.constexpr(64)
TILES, WORDS = tl.constexpr(PAGE_ROWS // TILE_ROWS.value), tl.constexpr(PAGE_ROWS // 32)  # in a page


class Routes(NamedTuple):
    """How a pass's queries rank the lists, and the fields of its `Probing`."""

    scores: I32  # [batch, stride], as ordered int32
    stride: AlignedLong
    lists: Int
    terms: F64  # the `QueryState.terms` of the queries as they were prepared for the router
    sizes: F32
    rows: Real
    all_sizes: F32
    all_rows: Real
    margin: Real
    radius: Real


class Members(NamedTuple):
    """The queries that probe each list in one round."""

    queries: I16  # [lists + 1, capacity]
    capacity: Long  # 0 if none is to be kept
    counts: I32  # [lists + 1]


class Pages(NamedTuple):
    """An `OrderedSketch`, of which `filled` positions are in use. Without a PCA sketch, the last two are not read."""

    pages: I32
    slots: I32
    filled: Int
    codes: I8
    plane_bytes: AlignedLong
    outliers: U8


class Tasks(NamedTuple):
    """A scan's work: a page's first position and end, an index into `Members.queries`, and how many follow there."""

    queue: I32  # [pages * tiles of queries, 4]
    total: I32  # [1]


class Bitmaps(NamedTuple):
    """For some pairs of a page and a query, the rows that passed. A query's CANDIDATES counts its bitmaps."""

    words: I32  # [capacity, WORDS], see `position_of_bit`
    starts: I32  # [capacity], the page's first position
    capacity: Int
    of_queries: I32  # [batch, most], each query's bitmaps, with -1 for any that did not fit
    most: Int
    total: I64  # [1], which goes on counting once they are full


class Candidates(NamedTuple):
    """The positions to score, in chunks that each belong to one query."""

    positions: I32  # [capacity], with -1 for padding
    owners: I32  # the query of each chunk
    capacity: Long
    total: I64  # [1], which goes on counting once the list is full


@device_function
def position_of_bit(start: Tile, word: Tile, bit: Tile) -> Tile:
    """From its highest bit down, a word has two adjacent rows of every tile. NVIDIA gives those to one thread."""
    return start + (31 - bit >> 1) * TILE_ROWS + word * 2 + (31 - bit & 1)
