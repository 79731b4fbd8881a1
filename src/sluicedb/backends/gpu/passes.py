"""Bind a layout's kernels once, and launch them for each pass."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from sluicedb.backends.gpu import survivors
from sluicedb.backends.gpu.launch import Launch, Variant, cdiv, power_of_two
from sluicedb.backends.gpu.layout import Buffers, Layout, code_width
from sluicedb.backends.gpu.quantise import prepare_queries
from sluicedb.backends.gpu.scan import float_rounding, scan
from sluicedb.backends.gpu.vendors import BATCHES, DIMS, Target, scan_tile
from sluicedb.backends.protocol import Away, Form, Job, Plan, Table
from sluicedb.bounds import Tier

SWEEP = 4096
SCORING = {"warps": 8, "registers": 128}  # left alone, the compiler spends twice as many on loading the query early


def kernels(layout: Layout) -> dict[str, tuple[Variant, tuple[int, ...]]]:
    """The variant and grid of each kernel of a pass."""
    form, job, tile, units = layout.form, layout.job, layout.tile, layout.target.units
    bits, bounds = int(layout.plan.tier if layout.screened else Tier.FLOAT), f"int{8 * layout.bound_bytes}"
    rows, columns = layout.target.rows_scored, min(512, max(128, power_of_two(layout.coded)))
    scoring: dict[str, Any] = {
        "vectors": "int8" if layout.by_ceilings else form.dtype,
        "asked": "int8" if layout.by_ceilings else "float64",
        "bounds": bounds,
        "DIM": form.dim,
        "METRIC": form.metric,
        "ROWS": rows,
        **SCORING,
    }
    coding: dict[str, Any] = {
        "coded": "float32" if bits == 32 else "int8",
        "METRIC": form.metric,
        "BITS": bits,
        "CODED": layout.coded,
    }
    busy = max(min(4, units), 4 * units // job.batch)  # programs for each query that fill the card
    expected = min(job.eligible, max(2 * layout.plan.survivors << layout.depth, units * rows // 2))
    last = survivors.rescore if job.least is None else survivors.collect
    steps = {
        "prepare": (prepare_queries.variant(**coding, DIM=form.dim, COLUMNS=columns), (job.batch,)),
        "rescore": (last.variant(**scoring), (min(cdiv(expected, rows), busy), job.batch)),
    }
    if job.k > survivors.RANKED:
        steps["unpack"] = survivors.unpack.variant(METRIC=form.metric), (cdiv(job.k, 1024), job.batch)
    if layout.screened:
        screen = scan.variant(
            **coding, bounds=bounds, codes=form.dtype if bits == 32 else "int8", WIDTH=layout.width, ROWS=tile.rows,
            QUERIES=tile.queries, STEP=tile.step, RESIDENT=tile.resident, warps=tile.warps, stages=tile.stages,
            registers=tile.registers,
        )  # fmt: skip
        across = cdiv(job.batch, tile.queries)
        steps["scan"] = screen, (across, max(1, min(layout.groups // tile.rows, units * tile.per_unit // across)))
        steps["sweep"] = (
            survivors.sweep.variant(bounds=bounds, WORDS=SWEEP // 32),
            (cdiv(layout.groups, SWEEP), job.batch),
        )
    if layout.seeded:
        bundle = _bundle(layout)
        grid = min(cdiv(layout.stripes, bundle), 8 * busy), job.batch
        steps["seed"] = survivors.seed.variant(**scoring, BUNDLE=bundle), grid
    return steps


def _bundle(layout: Layout) -> int:
    """How many stripes a program seeds at once: as few as keep the card busy, but short stripes need many."""
    length, waves = layout.groups // layout.stripes, layout.stripes * layout.job.batch / (2 * layout.target.units)
    if length >= 32 and waves <= 2:
        return 1
    long = length > 256 or layout.depth > 1
    return 8 if length >= 32 and (waves <= 16 or (long and layout.target.units > 1)) else layout.target.rows_scored


class Corpus(NamedTuple):
    """What every pass of one search reads."""

    table: Table
    allowed: torch.Tensor | None
    listed: torch.Tensor | None  # the slots to score, if there is no screen
    least: float = -math.inf  # the lowest gain wanted


class Pass:
    """The kernels of one layout, bound to the current device. It holds no memory, so threads can share it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.launch: dict[str, Launch] = {
            name: variant.bind(*grid) for name, (variant, grid) in kernels(layout).items()
        }
        *offsets, self.size = itertools.accumulate(layout.sizes, initial=0)
        self.offsets = Buffers(*offsets)
        self._listed = 0 if layout.screened else layout.job.eligible

    def screen(self, stream: int, base: int, corpus: Corpus, queries: int, verdicts: int) -> None:
        """Prepare the queries and, unless the tier is exact, fill in their bounds. Scratch is at `base`."""
        layout, table, at = self.layout, corpus.table, self.offsets
        sketch = table.sketches.get(layout.plan.tier)
        norm, ratio = (table.centre_norm, sketch.ratio) if sketch else (0.0, float_rounding(table.form.dim))
        fine = table.sketches[Tier.INT8].ratio if layout.by_ceilings else ratio
        coded, factors, counts = base + at.coded, base + at.factors, base + at.counts
        self.launch["prepare"](
            stream, queries, table.centre.data_ptr(), norm, 1 / norm if norm else 0.0, ratio, fine,
            base + at.wide, coded, base + at.terms, factors, counts, self._listed, corpus.least, verdicts,
        )  # fmt: skip
        if corpus.listed is None:
            rows, sides = (
                (sketch.codes, (sketch.scale, table.lean, sketch.error))
                if sketch
                else (table.vectors, [table.norms] * 3)
            )
            self.launch["scan"](
                stream, rows.data_ptr(), *map(torch.Tensor.data_ptr, sides), *filter_of(corpus.allowed, base),
                layout.job.slots, coded, factors, counts, layout.job.batch,
                base + at.bounds, layout.groups, layout.depth,
            )  # fmt: skip

    def list_survivors(self, stream: int, base: int, corpus: Corpus) -> None:
        layout, at = self.layout, self.offsets
        if "seed" in self.launch:
            self.launch["seed"](
                stream, *self._scoring(base, corpus), base + at.kept, layout.room, layout.job.k, layout.stripes
            )
        if corpus.listed is None:
            self.launch["sweep"](
                stream, base + at.bounds, layout.groups, base + at.counts, base + at.entries, layout.entry_room
            )

    def rescore(
        self, stream: int, base: int, corpus: Corpus, scores: torch.Tensor, ids: torch.Tensor, report: int | None
    ) -> None:
        """Turn the survivors into the first rows of `scores` and `ids`."""
        layout, k, at = self.layout, self.layout.job.k, self.offsets
        hits, ranked = (scores.data_ptr(), ids.data_ptr(), ids.shape[-1]), int(k <= survivors.RANKED)
        self.launch["rescore"](
            stream, *self._scoring(base, corpus), base + at.kept, layout.room, k, *self._entries(base, corpus),
            ranked, *hits, report or base + at.factors,  # which the scan has finished with
        )  # fmt: skip
        if not ranked:
            keys = ids.view(-1, ids.shape[-1])[: layout.job.batch, :k].sort(descending=True).values.contiguous()
            self.launch["unpack"](stream, keys.data_ptr(), k, *hits)

    def select(self, stream: int, base: int, corpus: Corpus, keys: torch.Tensor, report: int) -> None:
        """In place of `rescore`: the keys of each query's best k, in no order."""
        layout, out = self.layout, keys.data_ptr()
        self.launch["rescore"](
            stream, *self._scoring(base, corpus), base + self.offsets.kept, layout.room, layout.job.k,
            *self._entries(base, corpus), 0, out, out, keys.shape[-1], report,
        )  # fmt: skip

    def collect(self, stream: int, base: int, corpus: Corpus, *outputs: int) -> None:
        self.launch["rescore"](stream, *self._scoring(base, corpus), *self._entries(base, corpus), *outputs)

    def _scoring(self, base: int, corpus: Corpus) -> tuple[int, ...]:
        layout, table, at = self.layout, corpus.table, self.offsets
        if layout.by_ceilings:
            fine = table.sketches[Tier.INT8]
            rows, sides = (
                fine.codes,
                (*map(torch.Tensor.data_ptr, (fine.scale, table.lean, fine.error)), base + at.coded),
            )
        else:
            rows, sides = table.vectors, (base, base, base, base + at.wide)
        return (
            rows.data_ptr(), table.rows.data_ptr(), *filter_of(corpus.allowed, base), layout.job.slots,
            layout.tile.rows.bit_length() - 1, layout.depth, *sides, base + at.terms, base + at.counts,
            base + at.bounds, layout.groups,
        )  # fmt: skip

    def _entries(self, base: int, corpus: Corpus) -> tuple[int, int, int]:
        room = self.layout.entry_room
        return (
            (base + self.offsets.entries, room, room) if corpus.listed is None else (corpus.listed.data_ptr(), 0, room)
        )


def filter_of(allowed: torch.Tensor | None, unread: int) -> tuple[int, int]:
    """A kernel's `allowed` and `filtered`. Without a filter, any valid address will do."""
    return (unread, 0) if allowed is None else (allowed.data_ptr(), 1)


def variants(target: Target) -> Iterator[Variant]:
    """The scan at every tile, with the widest rows that get it, and then the other kernels of a pass."""

    def steps(
        form: Form, tier: Tier, batch: int, k: int = 10, least: float | None = None, away: Away = Away.NOTHING
    ) -> dict[str, Variant]:
        layout = Layout(target, form, Job(10**7, 10**7, batch, k, least), Plan(tier, 100, away), 2)
        return {name: variant for name, (variant, _) in kernels(layout).items()}

    for tier, metric, dtype, dims in (
        (Tier.INT4, "l2", "float16", DIMS),
        (Tier.INT8, "l2", "float16", DIMS),
        (Tier.FLOAT, "l2", "float32", DIMS[15::16]),
        (Tier.FLOAT, "l2", "float32", DIMS[-2:-1]),  # an odd width, which is loaded an item at a time
        (Tier.FLOAT, "cosine", "float16", DIMS[-1:]),
    ):
        widest = {scan_tile(target, tier, code_width(dim, tier), size): (dim, size) for dim in dims for size in BATCHES}
        yield from (steps(Form(dim, metric, dtype), tier, batch)["scan"] for dim, batch in widest.values())
    for sizes in ((1, 1, 0.0), (1, 10), (64, 10), (64, 100, None, Away.VECTORS), (4096, 4096)):
        others = steps(Form(384, "l2", "float16"), Tier.INT8, *sizes)
        yield from (variant for name, variant in others.items() if name != "scan")
