"""Check dense search on made-up rows. Each check describes the first fault that it finds, or returns ""."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from sluicedb import reference
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import Array, numpy_dtype
from sluicedb.core.bounds import Tier
from sluicedb.core.checks import BYTE_RANGES, DISTANCES
from sluicedb.core.device import Device
from sluicedb.core.errors import OutOfMemoryError
from sluicedb.core.results import Hits
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.version import DenseVersion

SearchCase = tuple[int, int, float]  # batch, k, and the share of rows that a filter allows

QUICK_ROWS = 2501
DISTINCT = 40  # queries, which a larger batch repeats
# These reach a GPU's narrowest and widest tile, both rescoring layouts, the merges and both kinds of filter.
QUICK_SEARCHES: tuple[SearchCase, ...] = ((2, 10, 1.0), (33, 10, 0.2), (260, 600, 0.9))
CPU_BOUND_BATCHES = (1, 4, DISTINCT)  # each has a loop of its own, and the last goes to AMX where there is that


def first_use(backend: Backend, spec: VectorSpec, place: str) -> str:
    """Check the kernels that an index of this spec will use, with its vectors in `place`."""
    return quick_check(DenseChecks, backend, spec, place, QUICK_SEARCHES)


def quick_check(
    make: Callable[..., "DenseChecks"], backend: Backend, spec: VectorSpec, place: str, searches: Sequence[SearchCase]
) -> str:
    """Run the checks that `make` gives. Wide vectors get fewer rows, about 2**20 components' worth."""
    batches = [batch for batch, _, _ in searches]
    checks = make(backend, spec, min(QUICK_ROWS, 70 + 2**20 // spec.dim), max(batches), place)
    for tier in checks.tiers:
        if fault := checks.bounds(tier) or checks.search(tier, searches):
            return f"with {checks.name}, in the {tier.name.lower()} tier, {fault}"
    fault = checks.search_range() or checks.scores(batches)
    return fault and f"with {checks.name}, {fault}"


def describe(spec: VectorSpec) -> str:
    return f"{spec.metric}, {spec.dtype}, {spec.dim} wide"


class DenseChecks:
    """A small index and its reference scores.

    The rows include duplicates, and components that are subnormal in float16, which some matrix units drop.
    """

    def __init__(self, backend: Backend, spec: VectorSpec, rows: int, batch: int, place: str = "device") -> None:
        values = self._values(rows + min(batch, DISTINCT), spec.dim)
        if spec.of_bytes:
            values = _as_bytes(values, spec, rows)
        else:
            values[5:rows:50] *= 2.0**-16
        self.vectors, self.queries = values[:rows].astype(numpy_dtype(spec.dtype)), values[rows:]
        self.vectors[::97] = self.queries[0] = self.vectors[0]
        repeats = np.arange(batch) % DISTINCT
        self.true_scores = reference.wide_scores(self.vectors, self.queries, spec.metric)[repeats]
        self.queries = self.queries[repeats]
        self.similarities = -self.true_scores if spec.metric in DISTANCES else self.true_scores
        with backend.guard():
            version = self._sketched(DenseVersion.new(backend, spec, rows, place).append(self.vectors))
        if version.lacks_sketches:
            raise OutOfMemoryError(f"out of memory on {backend.name} while checking its kernels. Nothing was changed.")
        self.name, self.index = describe(spec), Snapshot(version, Device(backend.name))
        self.backend, self.tiers = backend, audit.tiers(self.index)

    def _values(self, count: int, dim: int) -> Array:
        """The rows and then the queries, in float32."""
        values = np.random.default_rng(0).standard_normal((count, dim), np.float32) + 0.5
        return values + np.copysign(np.float32(0.25), values)

    def _sketched(self, version: DenseVersion) -> DenseVersion:
        return version.with_sketches()

    def bounds(self, tier: Tier) -> str:
        """No bound may be below the true similarity."""
        on_disk = self.index.memory().vectors_on == "disk"  # where no kernel can read the vectors
        if tier == Tier.EXACT or (on_disk and tier in (Tier.FLOAT, Tier.BYTES, Tier.BITS)):
            return ""
        for batch in CPU_BOUND_BATCHES if self.backend.name == "cpu" else (4,):
            if not (audit.upper_bounds(self.index, self.queries[:batch], tier) >= self.similarities[:batch]).all():
                return "a bound is below the true score"
        return ""

    def search(self, tier: Tier, searches: Iterable[SearchCase]) -> str:
        """Hits in one tier must equal the reference's, bit for bit. Every case runs, so that every kernel does."""
        fault = ""
        with audit.forced(self.index, tier):
            for batch, k, share in searches:
                only = None if share == 1 else np.arange(len(self.vectors)) % 10 < 10 * share
                scores, ids = reference.best(self.true_scores[:batch], k, self.index.metric, only)
                hits, found = self.index.search(self.queries[:batch], k, only=only), ids.shape[1]
                if not _identical(Hits(hits.scores[:, :found], hits.ids[:, :found]), scores, ids):
                    fault = fault or f"the hits differ from the reference's at batch {batch}, k={k}"
        return fault

    def search_range(self) -> str:
        """The hits of a range search must equal the reference's, bit for bit, in every tier."""
        scores, ids = reference.best(self.true_scores[:2], len(self.vectors), self.index.metric)
        threshold = scores[1, len(self.vectors) // 20]
        inside = scores <= threshold if self.index.metric in DISTANCES else scores >= threshold
        for tier in self.tiers:
            with audit.forced(self.index, tier):
                found = cast(list[Hits], self.index.search_range(self.queries[:2], float(threshold)))
            for hits, query_scores, query_ids, kept in zip(found, scores, ids, inside, strict=True):
                if not _identical(hits, query_scores[kept], query_ids[kept]):
                    return "the hits of a range search differ from the reference's"
        return ""

    def scores(self, batches: Iterable[int]) -> str:
        """A full scan's scores may be off by no more than a float32 sum that truncates."""
        rows, queries = (np.linalg.norm(part.astype(np.float64), axis=1) for part in (self.vectors, self.queries))
        sizes: dict[str, Array] = {"cosine": 1, "dot": np.outer(queries, rows), "l2": np.add.outer(queries, rows) ** 2}
        sizes["hamming"] = 0
        allowed = np.broadcast_to(sizes[self.index.metric], self.true_scores.shape) * (self.index.dim + 64) * 2.0**-23
        for batch in batches:
            if not (abs(self.index.scores(self.queries[:batch]) - self.true_scores[:batch]) <= allowed[:batch]).all():
                return f"the full scan's scores are off by more than rounding at batch {batch}"
        return ""


def _as_bytes(values: Array, spec: VectorSpec, rows: int) -> Array:
    """Spread float32 values over a type of byte, to both its ends. Only the queries of bits are whole numbers too."""
    lowest, highest = BYTE_RANGES[spec.dtype]
    spread = (values * 64 + (lowest + 96)).clip(lowest, highest)
    whole = slice(None if spec.metric == "hamming" else rows)
    spread[whole] = spread[whole].round()
    spread[:, 0] += spread[:, 0] == 0  # no vector is zero
    return spread


def _identical(hits: Hits, scores: Array, ids: Array) -> bool:
    return np.array_equal(hits.ids, ids) and bool(hits.scores.tobytes() == scores.tobytes())
