"""Let a scan apply each query's labels or masks, so that a rejected row raises no group's bound.

`tag_positions` writes a *tag* for each position and each query, which one instruction can compare. Under labels, it
is a float32: the label's place among the sorted labels of the queries, or -1 if no query has it. Under masks, it is the
int64 of a position's bits, or of a query's one bit. A position that no query may return gets NaN, or no bits.

TESTS is a `FilterKind`, or 0 in a scan that reads no tags.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.dense.arguments import GroupBounds
from sluicedb.backends.gpu.dense.group_scoring import allowed_slots
from sluicedb.backends.gpu.dense.masks import SlotFilter
from sluicedb.backends.gpu.dense.query_filters.row_tests import BITS, VALUE, QueryTests
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Tile, device_function, kernel
from sluicedb.backends.protocols.backend import FilterKind

OWN_LABEL, MASKS = (tl.constexpr(int(kind)) for kind in (FilterKind.OWN_LABEL, FilterKind.MASKS))
TAGGED = tl.constexpr(512)  # tags that a program writes. A scan's tile divides it


class ScanTags(NamedTuple):
    """The output of `tag_positions`. A scan that reads no tags takes any valid addresses."""

    of_positions: F32  # in whole tiles. Under masks, this and the next hold int64
    of_queries: F32  # [batch]


@device_function
def tag_pointer(tags: Tile, TESTS: tl.constexpr) -> Tile:
    """A field of `ScanTags`, as a pointer to the type that it holds."""
    if TESTS == MASKS:
        tags = tags.to(tl.pointer_type(tl.int64))
    return tags


@device_function
def passes(of_position: Tile, of_query: Tile, TESTS: tl.constexpr) -> Tile:
    """Whether a query accepts a position, given their tags. Unlike `!=`, the two comparisons are false for NaN."""
    if TESTS == MASKS:
        accepted = of_position & of_query != 0
    elif TESTS == OWN_LABEL:
        accepted = of_position == of_query
    else:
        accepted = (of_position < of_query) | (of_position > of_query)
    return accepted


@kernel(unaligned=("each",))
def tag_positions(
    rows: I32, allowed: SlotFilter, screen: GroupBounds, each: QueryTests, labels: I64, batch: Int, padded: Long,
    out: F32, TESTS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the tags of `padded` positions to `out`, and then those of the queries, whose sorted `labels` are given."""
    at = tl.program_id(0).to(tl.int64) * TAGGED + tl.arange(0, TAGGED)
    if tl.program_id(0).to(tl.int64) * TAGGED < padded:
        slot, live = allowed_slots(screen, allowed, at.to(tl.int32), at < screen.positions)
        word = tl.load(each.tags + tl.load(rows + slot, live, 0), live, 0)
    else:
        live = at - padded < batch
        word = tl.load(each.tests + 4 * (at - padded) + (BITS if TESTS == MASKS else VALUE), live, 0)
    if TESTS == MASKS:
        tag = word
    else:
        last, length = tl.zeros((TAGGED,), tl.int32), batch  # a binary search for the last label not above `word`
        while length > 1:
            half = length >> 1
            last = tl.where(tl.load(labels + last + half) <= word, last + half, last)
            length -= half
        tag = tl.where(live, tl.where(tl.load(labels + last) == word, last, -1).to(tl.float32), float("nan"))
    tl.store(tag_pointer(out, TESTS) + at, tag)
