"""Bind a layout's kernels once, and launch them for each pass."""

import itertools
import math
from typing import NamedTuple

import torch

from sluicedb.backends.gpu.dense.kernel_variants import kernels
from sluicedb.backends.gpu.dense.layout import RANKED, Buffers, Layout
from sluicedb.backends.gpu.dense.masks import filter_of
from sluicedb.backends.gpu.dense.rescoring import BEST_KEYS, HITS, IN_PLACE
from sluicedb.backends.gpu.dense.scan import float_rounding
from sluicedb.backends.gpu.runtime.launch import Launch
from sluicedb.backends.gpu.selection.merging import RUN_BITS
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.bounds import Tier


class Corpus(NamedTuple):
    """What every pass of one search reads."""

    table: Table
    allowed: torch.Tensor | None  # a mask or, if the layout is listed, the slots that it allows
    least: float = -math.inf  # the lowest similarity wanted


class Pass:
    """The kernels of one layout, bound to the current device. It holds no memory, so threads can share it."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.batch = layout, layout.job.batch
        self.launch: dict[str, Launch] = {
            name: variant.bind(*grid) for name, (variant, grid) in kernels(layout).items()
        }
        *offsets, self.size = itertools.accumulate(layout.sizes, initial=0)
        self.offsets = Buffers(*offsets)
        self._tier, self._k = layout.plan.tier, layout.job.k
        self._unscreened = 0 if layout.screened else layout.places
        self._grouping = layout.places, layout.tile.rows.bit_length() - 1, layout.depth
        self._scoring_key = self._tier, layout.by_ceilings
        # Ranking takes 32 keys at a step, and one more step costs less than selecting them more closely.
        self._ending = (
            (layout.sorted_keys, IN_PLACE.value) if self._k > RANKED else (self._k + 22 + self._k // 8, HITS.value)
        )

    def screen(self, stream: int, base: int, corpus: Corpus, queries: int, verdicts: int) -> None:
        """Prepare the queries and, unless the tier is exact, fill in their bounds. Scratch is at `base`."""
        table, at = corpus.table, self.offsets
        centring, scanned = table.cache.get(self._tier) or table.cache.setdefault(self._tier, self._scanned(table))
        coded, factors, counts = base + at.coded, base + at.factors, base + at.counts
        self.launch["prepare"](
            stream, queries, *centring, base + at.wide, coded, base + at.terms, factors, counts, self._unscreened,
            corpus.least, verdicts,
        )  # fmt: skip
        if scanned:
            layout = self.layout
            self.launch["scan"](
                stream, *scanned, *filter_of(corpus.allowed, base), layout.places, coded, factors, counts, self.batch,
                base + at.bounds, layout.groups, layout.depth,
            )  # fmt: skip

    def list_candidates(self, stream: int, base: int, corpus: Corpus) -> tuple[int, ...]:
        """Returns the first arguments of the kernel that scores them, for one of the methods below."""
        layout, table, at, key = self.layout, corpus.table, self.offsets, self._scoring_key
        scored, fine = table.cache.get(key) or table.cache.setdefault(key, self._scored(table))
        counts, bounds, entries = base + at.counts, base + at.bounds, base + at.entries
        scoring = (
            stream, *scored, *filter_of(corpus.allowed, base), *self._grouping, base + at.wide, base + at.coded,
            base + at.terms, counts, bounds, layout.groups,
        )  # fmt: skip
        if seed := self.launch.get("seed"):
            peaks, stripes = base + at.peaks, layout.stripes
            if layout.peaks_apart:
                self.launch["peaks"](stream, bounds, layout.groups, peaks, stripes, layout.run)
            seed(*scoring, base + at.kept, layout.room, self._k, peaks, stripes, int(layout.peaks_apart))
        if sweep := self.launch.get("sweep"):
            sweep(stream, bounds, layout.groups, counts, entries, layout.entry_room)
        return *scoring, entries, layout.entry_room, int(fine and layout.refining)

    def rescore(self, listing: tuple[int, ...], base: int, scores: int, ids: int, stride: int, report: int) -> None:
        """Turn the candidates into hits. Without a `report`, it goes where the scan has finished reading."""
        at, room, k = self.offsets, self.layout.room, self._k
        self.launch["rescore"](
            *listing, base + at.kept, room, k, *self._ending, scores, ids, stride, report or base + at.factors
        )
        if k > RANKED:
            stream, width, runs, merged = listing[0], self.layout.sorted_keys, base + at.runs, base + at.merged
            self.launch["sort"](stream, base + at.kept, room, base + at.counts, runs)
            for bits in range(RUN_BITS, (width - 1).bit_length()):
                self.launch["merge"](stream, runs, bits, merged)
                runs, merged = merged, runs
            self.launch["unpack"](stream, runs, width, k, scores, ids, stride)

    def select(self, listing: tuple[int, ...], base: int, keys: int, report: int) -> None:
        """In place of `rescore`: the keys of each query's best k, in no order."""
        k, kept = self._k, base + self.offsets.kept
        self.launch["rescore"](*listing, kept, self.layout.room, k, k, BEST_KEYS.value, keys, keys, k, report)

    def collect(self, listing: tuple[int, ...], *outputs: int) -> None:
        self.launch["rescore"](*listing, *outputs)

    def _scanned(self, table: Table) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """What preparing the queries, and then the scan, take from a table."""
        sketch, centre = table.sketches.get(self._tier), table.centre.data_ptr()
        if sketch is None:
            rounding, read = float_rounding(table.spec.dim, self.layout.in_halves), (table.vectors, *[table.norms] * 3)
            return (centre, 0.0, 0.0, rounding, rounding), _addresses(*read) if self.layout.screened else ()
        norm, fine = table.centre_norm, table.sketches.get(Tier.INT8, sketch)
        centring = centre, norm, 1 / norm if norm else 0.0, sketch.ratio, fine.ratio
        return centring, _addresses(sketch.codes, sketch.scale, table.bias, sketch.error)

    def _scored(self, table: Table) -> tuple[tuple[int, ...], bool]:
        """What scoring takes from a table, and whether that includes an 8-bit sketch that goes with the queries."""
        fine = table.sketches.get(Tier.INT8) if self._tier in table.sketches else None
        if fine is None:
            return _addresses(table.vectors, *[table.rows] * 5), False
        vectors = fine.codes if self.layout.by_ceilings else table.vectors
        return _addresses(vectors, table.rows, fine.codes, fine.scale, table.bias, fine.error), True


def _addresses(*buffers: torch.Tensor) -> tuple[int, ...]:
    return tuple(buffer.data_ptr() for buffer in buffers)
