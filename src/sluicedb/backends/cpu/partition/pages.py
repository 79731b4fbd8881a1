"""Fill an ordered sketch, and screen its pages for the queries that probe them, as `dense.scan` screens a table."""

import numpy as np

from sluicedb.backends.cpu.dense import amx
from sluicedb.backends.cpu.dense.packing import copy_codes
from sluicedb.backends.cpu.dense.scan import ScanOutput, Span, drain, screen_span
from sluicedb.backends.cpu.dense.views import Positions, PreparedQueries, SketchView, TableView
from sluicedb.backends.cpu.partition.routing import Members
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import claims
from sluicedb.host.jit import Fields
from sluicedb.host.parallel_kernel import parallel_kernel

TOGETHER = 128  # queries whose codes are gathered for a page at a time
COPY_SPAN = 1024  # rows that a thread claims at a time
LOOKAHEAD = 2  # rows


@parallel_kernel
def copy_rows(cursor: Array, source: Array, target: Array, slots: Array, start: int) -> None:
    """`PartitionKernels.copy_codes`, for codes that are laid out as in `SketchView`."""
    for first in claims(cursor, len(slots), COPY_SPAN):
        for i in range(first, min(first + COPY_SPAN, len(slots))):
            copy_codes(source, slots[i], slots[min(i + LOOKAHEAD, len(slots) - 1)], start + i, target)


@parallel_kernel
def scan_pages(
    cursor: Array, pages: Array, member_fields: Fields, may_use_amx: bool, table_fields: Fields, sketch_fields: Fields,
    position_fields: Fields, query_fields: Fields, output_fields: Fields, own: Fields,
) -> int:  # fmt: skip
    """Search the pages that this thread claims, and return how many rows it rescored.

    `own` has the scratch of `screen_span`, and room for the codes of TOGETHER queries.
    """
    table, sketch, positions = TableView(*table_fields), SketchView(*sketch_fields), Positions(*position_fields)
    queries, output, members = PreparedQueries(*query_fields), ScanOutput(*output_fields), Members(*member_fields)
    (buffers, codes), queued, rescored = own, np.int64(0), 0
    if may_use_amx:
        amx.configure()
    for turn in claims(cursor, members.counts[len(members.counts) - 1], 1):
        page = pages[members.pages[turn]]
        start, stop, number = np.int64(page[0]), min(page[1], positions.length), page[2]
        for first in range(0, members.counts[number] if start < stop else 0, TOGETHER):
            which = members.queries[number][first : min(first + TOGETHER, members.counts[number])]
            for i in range(len(which)):
                source, target = queries.codes[which[i]], codes[i]
                for j in range(len(target)):
                    target[j] = source[j]
            span = Span(start, stop, which, codes, may_use_amx and len(which) >= amx.MIN_BATCH)
            queued, scored = screen_span(table, sketch, positions, queries, output, buffers, span, queued)
            rescored += scored
    if may_use_amx:
        amx.release()
    return rescored + drain(table, queries, output, buffers[1], queued, np.int64(0))[1]
