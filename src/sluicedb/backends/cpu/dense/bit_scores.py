"""The Hamming distance of every row from every query. The screen's products are those, so nothing is rescored."""

import numpy as np

from sluicedb.backends.cpu.dense.bit_counts import BITS_PER_NS
from sluicedb.backends.cpu.dense.packing import eligible_mask, new_tile_terms, pack_tile, tile_to_read
from sluicedb.backends.cpu.dense.products import QUERY_BLOCK, TILE_ROWS, multiply_tile, new_products
from sluicedb.backends.cpu.dense.search import new_tile_codes, prepare, screen_of
from sluicedb.backends.cpu.dense.views import ALL_ALLOWED, Positions, SketchView, TableView
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier
from sluicedb.host import threads
from sluicedb.host.intrinsics import claims, view_as
from sluicedb.host.jit import Fields
from sluicedb.host.parallel_kernel import parallel_kernel

SPAN = 1024  # slots that a thread claims at a time


@parallel_kernel
def _score_spans(
    cursor: Array, table_fields: Fields, sketch_fields: Fields, position_fields: Fields, codes: Array, batch: int,
    out: Array, tile_codes: Array,
) -> None:  # fmt: skip
    """Score the spans that this thread claims, for the queries whose `codes` are given."""
    table, sketch, positions = TableView(*table_fields), SketchView(*sketch_fields), Positions(*position_fields)
    tile, products = tile_to_read(sketch, tile_codes, new_tile_terms()), new_products()
    for start in claims(cursor, positions.length, SPAN):
        for first in range(start, min(start + SPAN, positions.length), TILE_ROWS):
            eligible = eligible_mask(positions.allowed, first, positions.length)
            pack_tile(table, sketch, positions, first, tile)
            for block in range(0, batch, QUERY_BLOCK):
                count = min(QUERY_BLOCK, batch - block)
                multiply_tile(tile.codes, 0, codes, block, count, products, table.bits)
                for q in range(count):
                    similarities = view_as(products[q], np.int32)
                    for i in range(TILE_ROWS):
                        if eligible >> i & 1:
                            out[block + q, table.rows[first + i]] = -similarities[i]


def bit_scores(table: Table, slots: int, allowed: Array | None, queries: Array, out: Array) -> None:
    """`Backend.scores` under hamming."""
    screen, positions = screen_of(table, Tier.BITS), Positions(slots, ALL_ALLOWED if allowed is None else allowed)
    given = screen.table, screen.sketch, tuple(positions), prepare(screen, queries).codes, len(queries), out
    nanoseconds = slots * len(queries) * (1 + 8 * screen.dim / BITS_PER_NS)
    threads.run_parallel(_score_spans, given, nanoseconds, own=threads.PerThread(new_tile_codes, *screen.tile))
