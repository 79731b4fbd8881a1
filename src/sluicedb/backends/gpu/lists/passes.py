"""Lay out the scratch for a number of queries, and bind the kernels that search for them."""

import itertools
from typing import NamedTuple

from sluicedb.backends.gpu.lists import tiles
from sluicedb.backends.gpu.lists.scan import FACTS, RECORD
from sluicedb.backends.gpu.lists.select import BLOCK, LANES, SPARE
from sluicedb.backends.gpu.lists.tiles import PAGE
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.core.sizes import cdiv

PROGRAMS_PER_UNIT = 16  # of the kernels that take one query at a time
SCANS_PER_UNIT = 256  # enough programs to even out long lists and short ones
PROGRAM_BYTES = 2**26  # the most that those programs have between them


class Job(NamedTuple):
    target: GpuTarget
    shape: CodeSpec
    lists: int
    pages: int  # in all
    longest: int  # the most pages in a list
    depth: int  # pages of strip for each query
    probes: int
    k: int
    filtered: bool
    gamble: bool = False  # `depth` is what queries need on average, and not the most that they can

    @property
    def query_bytes(self) -> int:
        """The scratch for each query, with what ranking the lists takes."""
        ranking = 12 * self.lists + (48 + 4 * RECORD.value) * self.probes
        return int(self.depth * (2 * PAGE + 8) + ranking + 4 * self.shape.dim + 2 * tiles.coded_width(self.shape) + 64)


class Offsets(NamedTuple):
    facts: int
    moved: int
    halves: int
    counts: int
    members: int
    records: int
    visited: int
    strips: int
    keys: int
    notes: int
    decoded: int
    end: int


def key_room(k: int) -> int:
    return int(k + max(k, SPARE.value) + BLOCK.value)


def query_programs(target: GpuTarget, batch: int, each: int) -> int:
    """How many programs to have, if each takes so many bytes."""
    return max(1, min(batch, PROGRAMS_PER_UNIT * target.units, PROGRAM_BYTES // each))


class Pass:
    def __init__(self, job: Job, batch: int) -> None:
        target, shape, pairs = job.target, job.shape, batch * job.probes
        self.grouped = job.gamble or (batch > 1 and 2 * pairs > job.lists)  # or else few probes share a list
        sharing = pairs / job.lists if self.grouped else 1
        sizes = tiles.scan_sizes(target)
        queries = next((size for size in sizes if sharing <= 0.75 * size), max(sizes))
        jobs = job.lists if self.grouped else pairs
        self.shares = min(job.longest, cdiv(2 * job.pages, job.lists), cdiv(SCANS_PER_UNIT * target.units, jobs))
        self.wanted, self.room = job.k + job.k // 8 + 4, key_room(job.k)

        prepare, route, rank = tiles.preparing(target, shape), tiles.routing(target), tiles.ranking(target, shape.dim)
        select = tiles.selecting(target, shape)
        own = 8 * self.room, 4 * (LANES.value + BLOCK.value), 4 * shape.dim * select.constants["ROWS"]
        programs = query_programs(target, batch, sum(own))
        self.prepare = prepare.bind(cdiv(batch, prepare.constants["ROWS"]))
        self.rank = rank.bind(cdiv(batch, rank.constants["ROWS"]) * cdiv(job.lists, rank.constants["COLUMNS"]))
        self.route = route.bind(cdiv(batch, route.constants["ROWS"]))
        self.scan = tiles.scanning(target, shape, queries, job.filtered).bind(jobs * self.shares)
        self.select = select.bind(programs)

        parts = (
            8 * FACTS.value * batch, 4 * shape.dim * batch, 2 * tiles.coded_width(shape) * batch, 4 + 4 * job.lists,
            4 * job.lists * batch * self.grouped, 4 * RECORD.value * pairs, 8 * job.depth * batch,
            2 * PAGE * job.depth * batch, *(size * programs for size in own),
        )  # fmt: skip
        self.offsets = Offsets(0, *itertools.accumulate(cdiv(size, 256) * 256 for size in parts))
