"""Test rows against one query's own filter, just before they would be scored."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import I32, I64, Int, Tile, device_function
from sluicedb.backends.protocols import backend

VALUE, BITS, START, STOP = map(tl.constexpr, (backend.VALUE, backend.BITS, backend.START, backend.STOP))


class QueryTests(NamedTuple):
    """A `QueryFilter`, from a pass's first query on. Without one, these are any valid addresses."""

    tests: I64  # [batch, 4]
    tags: I64
    listed: I32
    same: Int  # 1 if the tags that match are accepted, and 0 if those are rejected


@device_function
def accepts(each: QueryTests, q: Tile, row: Tile, live: Tile) -> Tile:
    """Which of some `live` rows pass the filter of the query at index `q`."""
    test = each.tests + 4 * q
    value, bits, start = tl.load(test + VALUE), tl.load(test + BITS), tl.load(test + START)
    tagged = tl.where(bits != 0, live, False)
    live = tl.where(tagged, ((tl.load(each.tags + row, tagged, 0) ^ value) & bits != 0) != (each.same != 0), live)
    length = (tl.load(test + STOP) - start).to(tl.int32)
    if length > 0:
        last = tl.zeros(row.shape, tl.int32)  # a binary search for the last listed row that is not above `row`
        while length > 1:
            half = length >> 1
            last = tl.where(tl.load(each.listed + start + last + half, live, 0) <= row, last + half, last)
            length -= half
        live &= tl.load(each.listed + start + last, live, -1) != row
    return live


def query_tests(each: backend.QueryFilter | None, first: int, unread: int) -> QueryTests:
    """The tests of the queries from `first` on. `unread` is any valid address, which stands for a missing array."""
    if each is None:
        return QueryTests(unread, unread, unread, 0)
    tests, same = each.tests.data_ptr() + 32 * first, int(each.kind == backend.FilterKind.OWN_LABEL)
    return QueryTests(tests, each.tags.data_ptr() or unread, each.listed.data_ptr() or unread, same)
