"""Score the members of a group, for the kernels that follow the scan.

They share two tuples. A `corpus` is vectors, rows, allowed, filtered, places, tile_bits, depth and the 8-bit sketch. A
`query` is its float64 components, its squared norm, its codes and its terms. A place is a slot or, if the filter is a
list, a position in that.

When the vectors are not on the card, `vectors` is the 8-bit codes, and a key is made of a ceiling and a slot.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import similarities
from sluicedb.backends.gpu.dense.masks import FLAGGED, LISTING
from sluicedb.backends.gpu.dense.quantise import SQUARES, ceilings
from sluicedb.backends.gpu.runtime.launch import Tile, device_function
from sluicedb.backends.gpu.selection.keys import NO_KEY, rank_key


@device_function
def query_at(wide: Tile, coded: Tile, q: Tile, terms: Tile, DIM: tl.constexpr) -> Tile:
    return wide + q * DIM, tl.load(terms + SQUARES), coded + q * ((DIM + 31) // 32 * 32), terms


@device_function
def member_slots(corpus: Tile, group: Tile, member: Tile, live: Tile) -> Tile:
    """The slots of some members of groups, and which of them may be returned."""
    _, _, allowed, filtered, places, tile_bits, depth, _ = corpus
    group, member = group.to(tl.int32), member.to(tl.int32)
    place = (((group >> tile_bits << depth) + member) << tile_bits) + (group & ((1 << tile_bits) - 1))
    live &= (place >= 0) & (place < tl.cast(places, tl.int32))  # the last block may reach past 2**31
    live &= tl.load(allowed + place, tl.where(filtered == FLAGGED, live, False), 1) != 0
    listed = tl.load(allowed.to(tl.pointer_type(tl.int32)) + place, tl.where(filtered == LISTING, live, False), 0)
    return tl.where(filtered == LISTING, listed, place).to(tl.int64), live


@device_function
def slot_ceilings(corpus: Tile, query: Tile, slot: Tile, live: Tile, DIM: tl.constexpr) -> Tile:
    return ceilings(corpus[7], slot, live, query[2], query[3], DIM)


@device_function
def slot_keys(corpus: Tile, query: Tile, slot: Tile, live: Tile, DIM: tl.constexpr, METRIC: tl.constexpr) -> Tile:
    """NO_KEY where a slot is not live."""
    vectors, rows = corpus[0], corpus[1]
    if vectors.dtype.element_ty == tl.int8:
        keys = rank_key(slot_ceilings(corpus, query, slot, live, DIM), slot)
    else:
        row = tl.load(rows + slot, live, 0)
        keys = rank_key(similarities(vectors + slot * DIM, live, query[0], query[1], DIM, METRIC), row)
    return tl.where(live, keys, NO_KEY)
