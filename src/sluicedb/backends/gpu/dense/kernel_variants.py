"""Which kernels a layout runs, in which variants and grids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sluicedb.backends.gpu.dense import rescoring, thresholds
from sluicedb.backends.gpu.dense.layout import RANKED, SOLO_BATCH, Layout, code_width
from sluicedb.backends.gpu.dense.quantise import prepare_queries
from sluicedb.backends.gpu.dense.scan import scan
from sluicedb.backends.gpu.runtime.launch import Variant
from sluicedb.backends.gpu.runtime.vendors import BATCHES, DIMS, SCORING_REGISTERS, GpuTarget, scan_tile
from sluicedb.backends.gpu.selection import merging
from sluicedb.backends.protocols.backend import OffloadMode, Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv, power_of_two
from sluicedb.core.vectors import VectorSpec


def kernels(layout: Layout) -> dict[str, tuple[Variant, tuple[int, ...]]]:
    """The variant and grid of each kernel of a pass."""
    spec, job, tile, crew, units = layout.spec, layout.job, layout.tile, layout.crew, layout.target.units
    bits, bounds = int(layout.plan.tier if layout.screened else Tier.FLOAT), f"int{8 * layout.bound_bytes}"
    scoring: dict[str, Any] = {
        "vectors": "int8" if layout.by_ceilings else spec.dtype,
        "bounds": bounds,
        "DIM": spec.dim,
        "METRIC": spec.metric,
        "ROWS": crew.rows,
        "BLOCK": crew.block,
        "warps": crew.warps,
        "registers": SCORING_REGISTERS,
    }
    coding: dict[str, Any] = {
        "coded": "float16" if layout.in_halves else "float32" if bits == 32 else "int8",
        "METRIC": spec.metric,
        "BITS": bits,
        "CODED": layout.coded,
    }
    warps = min(4, crew.warps)
    words = 32 * warps
    columns = min(128 * warps, max(128, power_of_two(layout.coded)))
    # Programs for each query that fill the card, or that share the work should this one query pass many rows.
    busy = max(min(units, 32 // crew.warps, cdiv(layout.places, 8192)), 2 * crew.per_unit * units // job.batch)
    expected = min(layout.places, max(2 * layout.plan.candidates << layout.depth, units * crew.rows // 2))
    last = rescoring.rescore if job.threshold is None else rescoring.collect
    steps = {
        "prepare": (prepare_queries.variant(**coding, DIM=spec.dim, COLUMNS=columns, warps=warps), (job.batch,)),
        "rescore": (
            last.variant(**scoring, REFINES=layout.refinable),
            (min(cdiv(expected, crew.rows), busy), job.batch),
        ),
    }
    if job.k > RANKED:
        runs = layout.sorted_keys // merging.RUN.value, job.batch
        steps["sort"] = merging.sort_runs.variant(BITS=merging.RUN_BITS, warps=128 // layout.target.lanes), runs
        steps["merge"] = merging.merge.variant(warps=8), runs
        steps["unpack"] = merging.unpack.variant(METRIC=spec.metric), (cdiv(job.k, merging.RUN.value), job.batch)
    if layout.screened:
        screen = scan.variant(
            **coding, bounds=bounds, codes=spec.dtype if bits == 32 else "int8", WIDTH=layout.width, ROWS=tile.rows,
            QUERIES=tile.queries, STEP=tile.step, RESIDENT=tile.resident, BY_LIST=layout.listed, warps=tile.warps,
            stages=tile.stages, registers=tile.registers,
        )  # fmt: skip
        across = cdiv(job.batch, tile.queries)
        steps["scan"] = screen, (across, max(1, min(layout.groups // tile.rows, units * tile.per_unit // across)))
        steps["sweep"] = (
            rescoring.sweep.variant(bounds=bounds, WORDS=words, warps=warps),
            (cdiv(layout.groups, 32 * words), job.batch),
        )
    if layout.peaks_apart:
        bundles = cdiv(layout.stripes, thresholds.BUNDLE.value if layout.run == 1 else 1)
        steps["peaks"] = thresholds.find_peaks.variant(bounds=bounds, warps=1), (bundles, job.batch)
    if layout.seeded:
        programs = min(cdiv(layout.stripes << layout.depth, crew.rows), busy) if layout.peaks_apart else layout.stripes
        steps["seed"] = thresholds.seed.variant(**scoring), (programs, job.batch)
    return steps


def kindred(layout: Layout, batch: int) -> Iterator[Variant]:
    """The variants for any number of rows, any k and up to twice this batch, under the same kind of filter."""
    sizes = [size for size in (1, *(most + 1 for most in BATCHES[:-1]), SOLO_BATCH) if size <= 2 * batch]
    for tier in Tier:
        for size in sizes:
            job = layout.job._replace(
                slots=4096, eligible=4096, batch=size, k=RANKED + 1 if layout.job.threshold is None else 1
            )
            other = replace(layout, job=job, plan=layout.plan._replace(tier=tier), depth=0)
            yield from (variant for variant, _ in kernels(other).values())


def variants(target: GpuTarget) -> Iterator[Variant]:
    """The scan at every tile, with the widest rows that get it, and then the other kernels of a pass."""

    def steps(
        spec: VectorSpec, tier: Tier, batch: int, k: int = 10, least: float | None = None,
        away: OffloadMode = OffloadMode.NOTHING, listed: bool = False,
    ) -> dict[str, Variant]:  # fmt: skip
        layout = Layout(target, spec, SearchJob(10**5, 10**5, batch, k, least), Plan(tier, 100, away), 2, listed)
        return {name: variant for name, (variant, _) in kernels(layout).items()}

    for tier, metric, dtype, dims in (
        (Tier.INT4, "l2", "float16", DIMS),
        (Tier.INT8, "l2", "float16", DIMS),
        (Tier.FLOAT, "l2", "float32", DIMS[15::16]),
        (Tier.FLOAT, "l2", "float32", DIMS[-2:-1]),  # an odd width, which is loaded an item at a time
    ):
        widest = {scan_tile(target, tier, code_width(dim, tier), size): (dim, size) for dim in dims for size in BATCHES}
        yield from (steps(VectorSpec(dim, metric, dtype), tier, batch)["scan"] for dim, batch in widest.values())
    yield from (steps(VectorSpec(DIMS[-1], "cosine", "float16"), Tier.FLOAT, batch)["scan"] for batch in BATCHES)
    spec = VectorSpec(384, "l2", "float16")
    yield steps(spec, Tier.INT8, 64, listed=True)["scan"]
    for sizes in ((1, 1, 0.0), (1, 10), (64, 100, None, OffloadMode.VECTORS), (4096, 4096)):
        yield from (variant for name, variant in steps(spec, Tier.INT8, *sizes).items() if name != "scan")
