"""What an approximate search needs from a backend, and the buffers that it hands it.

A search *probes* some of a partition's lists, and returns the exact best k of their eligible rows. It takes two rounds:

1. Each list gets a *score*, which is the 8-bit screen's estimate of the query's similarity to its centroid. The first
   round probes the best lists, down to the *level* of score at which they hold enough eligible rows.
2. The second goes on down to `bounds.lowest_probed`, which is lower the further away the k-th best row so far is.

The lists that a query probes depend on nothing but itself, so a backend must give it the same scores in any batch.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from sluicedb.backends.protocols.backend import SearchJob, Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import Tier

MAX_LISTS = 32_000  # so that a list's number fits an int16
PAGE_ROWS = 1024  # a longer list is screened in several pages


class Router(NamedTuple):
    """Centroids, as the first `lists` rows of a table. Only its 8-bit sketch is read, which has no errors."""

    table: Table
    lists: int


class Routing(NamedTuple):
    """How some queries rank the lists."""

    scores: Array  # float32 [queries, lists]
    levels: Array  # float32 [queries]
    units: Array  # float64 [queries], the similarity that a score of 1 stands for


@dataclass(frozen=True)
class OrderedSketch:
    """A copy of a table's sketch, in which each list's rows are adjacent. A row's place in it is its *position*.

    Rows that were written since it was ordered follow, each at the position of its own slot. They make one more list,
    the *unsorted* list, which the first round always probes.

    Attributes
    ----------
    table : Table
        Only its sketch is by position, and that has just the `tiers`.
    tiers : tuple of Tier
        The narrowest first.
    slots : int32 [capacity]
        The slot at each position.
    pages : int32 [pages, 3]
        Each page's first position, its end, and its list. The last pages reach past the filled slots.
    first_pages : int32 [lists + 2]
        List i has the pages from `first_pages[i]` up to `first_pages[i + 1]`.
    """

    table: Table
    tiers: tuple[Tier, ...]
    slots: Array
    pages: Array
    first_pages: Array


class FirstRound(NamedTuple):
    """What sets a query's level. If `all_rows` is not `rows`, there is a filter, and `bounds.opposed_level` applies."""

    sizes: Array  # float32, about how many eligible rows each list has. Zeros pad it to a multiple of ALIGN
    rows: int  # how many of those are enough
    all_sizes: Array  # the same, with the rows that are not eligible
    all_rows: int


class Probing(NamedTuple):
    """How far one search goes."""

    first: FirstRound
    margin: float  # this and the next are as in `bounds.lowest_probed`
    radius: float
    share: float  # of the rows, that a query is expected to read. It affects only speed
    floors: Array | None  # float32 [queries], the lowest similarity that each wants


class PartitionKernels(Protocol):
    """The kernels that assign rows to lists, order a sketch by them, and probe them."""

    overhead_rows: int  # an exact search would screen so many rows in the time that probing takes to start
    row_cost: float  # and so many in the time that it takes for each row of a list

    def nearest_lists(self, router: Router, rows: Array) -> Array:
        """The list with the highest score for each of some valid rows, as int16."""

    def route(self, router: Router, queries: Array, first: FirstRound) -> Routing:
        """What `probe` would work out first for some valid queries."""

    def copy_codes(self, source: Array, target: Array, slots: Array, start: int) -> None:
        """Copy the codes of some `slots` to the positions from `start` on. Both arrays' first axis is their planes."""

    def probe(
        self, router: Router, ordered: OrderedSketch, probing: Probing, allowed: Array | None, queries: Array,
        job: SearchJob, width: int,
    ) -> tuple[Array, Array, list[int]]:  # fmt: skip
        """Return the scores and ids [queries, width] of which the first `job.k` are set, and padded. Raises BadQuery.

        `allowed` has a boolean for each slot, or is None for all. A query with no floor, whose first round finds fewer
        than k rows, stops there. The third value lists those queries.
        """
