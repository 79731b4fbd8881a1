"""Which kernels a layout runs, in which variants and grids."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sluicedb.backends.gpu.dense import hits, masks, pca_candidates, pca_quantise, pca_scan, rescoring, thresholds
from sluicedb.backends.gpu.dense.layout import MOST_RANKED, ONE_WARP_BATCH, SUBGROUPS, PassLayout, code_width, subgroups
from sluicedb.backends.gpu.dense.quantise import prepare_bits, prepare_queries
from sluicedb.backends.gpu.dense.query_filters.scan_tags import TAGGED, tag_positions
from sluicedb.backends.gpu.dense.scan import scan
from sluicedb.backends.gpu.runtime.launch import Variant
from sluicedb.backends.gpu.runtime.vendors import (
    BATCHES,
    DIMS,
    PCA_BATCHES,
    SCORING_REGISTERS,
    GpuTarget,
    pca_tile,
    scan_tile,
)
from sluicedb.backends.protocols.backend import MAX_PLANES, PLANE, FilterKind, OffloadMode, Plan, SearchJob
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv, power_of_two
from sluicedb.core.vectors import VectorSpec

FEW_PROJECTED = 256  # up to this many, each query or row is projected by a program of its own
BYTE_SPECS = [(384, "cosine", "int8"), (511, "l2", "uint8"), (1024, "dot", "uint8")]  # whose scans the tests compile
BYTE_SPECS += [(384, "cosine", "uint8"), (768, "l2", "int8"), (511, "l2", "int8"), (384, "l2", "int8")]
BYTE_SPECS += [(dim, "hamming", "uint8") for dim in (32, 128, 193)]


def pass_kernels(layout: PassLayout) -> dict[str, tuple[Variant, tuple[int, ...], dict[str, int]]]:
    """For each kernel of a pass, its variant, its grid, and the arguments that the layout fixes.

    `expected` is about how many rows a query rescores, and `busy` is the most programs that it gets for that.
    """
    spec, job, tile, config, units = layout.spec, layout.job, layout.tile, layout.rescoring, layout.target.units
    bits, bounds = layout.bits, f"int{8 * layout.bound_bytes}"
    dtypes: dict[str, Any] = {"codes": "int8", "quantised": "int8", "bounds": bounds}  # of all kernels after the scan
    scoring: dict[str, Any] = {**dtypes, "vectors": "int32" if layout.by_ceilings else spec.dtype, "DIM": spec.dim}
    scoring |= {"METRIC": spec.metric, "ROWS": config.rows, "BLOCK": config.block, "SUBGROUP": layout.subgroup}
    scoring |= {"warps": config.warps, "registers": SCORING_REGISTERS, "TESTED": bool(job.filter_kind)}
    coding: dict[str, Any] = {"METRIC": spec.metric, "BITS": bits, "QUERY_WIDTH": layout.query_width}
    coding["quantised"] = "float16" if layout.in_halves else "float32" if bits == 32 else "int8"
    warps = min(4, config.warps)
    columns = min(128 * warps, max(128, power_of_two(layout.query_width)))
    # Programs for each query that fill the GPU, or that share the work should this one query pass many rows.
    busy = max(min(units, 32 // config.warps, cdiv(layout.positions, 8192)), 2 * config.per_unit * units // job.batch)
    expected = min(layout.positions, max(2 * layout.rows_rescored, units * config.rows // 2))
    if bits == 1:
        prepare = prepare_bits.variant(quantised="int8", DIM=spec.dim, QUERY_WIDTH=layout.query_width, COLUMNS=128)
    else:
        own_codes = spec.dtype if layout.own_codes else ""
        prepare = prepare_queries.variant(**coding, DIM=spec.dim, COLUMNS=columns, OWN_CODES=own_codes, warps=warps)
    last_kernel = rescoring.rescore if job.threshold is None else rescoring.collect
    last = last_kernel.variant(**scoring, REFINES=layout.refinable)
    steps = {
        "prepare": (prepare, (job.batch,), {"candidates": 0 if layout.screened else layout.positions}),
        "rescore": (last, (min(cdiv(expected, config.rows), busy), job.batch), {}),
    }
    if job.k > MOST_RANKED:
        runs, unpack = (layout.sorted_keys // hits.RUN.value, job.batch), hits.unpack.variant(METRIC=spec.metric)
        sort = hits.sort_runs.variant(quantised="int8", BITS=hits.RUN_BITS, warps=128 // layout.target.lanes)
        steps |= {"sort": (sort, runs, {}), "merge": (hits.merge.variant(warps=8), runs, {})}
        steps["unpack"] = unpack, (cdiv(job.k, hits.RUN.value), job.batch), {"stride": layout.sorted_keys, "k": job.k}
    if layout.subgroup:
        steps |= {"rescore": (last, (layout.task_capacity + job.batch,), {}), **_pca_kernels(layout, dtypes, warps)}
        busy = max(1, 2 * config.per_unit * units // job.batch)
    elif layout.screened:
        read = spec.dtype if bits == 32 or layout.own_codes else "int8"
        screen = scan.variant(
            **coding, bounds=bounds, vectors=read, codes=read, WIDTH=layout.width, OWN_CODES=layout.own_codes,
            ROWS=tile.rows, QUERIES=tile.queries, STEP=tile.step, RESIDENT=tile.resident, BY_LIST=layout.listed,
            TESTS=layout.scan_tests, PRECISION=layout.target.screen_precision,
            warps=tile.warps, stages=tile.stages, registers=tile.registers,
        )  # fmt: skip
        across = cdiv(job.batch, tile.queries)
        shares = max(1, min(layout.blocks, units * tile.per_unit // across))
        steps["scan"] = screen, (across, shares), {"batch": job.batch}
    if layout.scan_tests:
        tagging, fixed = tag_positions.variant(bounds=bounds, TESTS=layout.scan_tests), {"padded": layout.tagged}
        steps["tag"] = tagging, (cdiv(layout.tagged + job.batch, TAGGED.value),), {"batch": job.batch, **fixed}
    if layout.screened:
        words = 32 * warps
        listing = rescoring.list_candidates.variant(**dtypes, WORDS=words, warps=warps)
        steps["list"] = listing, (cdiv(layout.groups, 32 * words), job.batch), {}
    programs = stripes = layout.stripes
    if layout.separate_peaks:
        grid = cdiv(stripes, thresholds.SHORT_STRIPES.value if layout.run_length == 1 else 1), job.batch
        fixed = {"stripes": stripes, "run": layout.run_length}
        steps["peaks"] = thresholds.find_peaks.variant(bounds=bounds, ERASE=not layout.subgroup, warps=1), grid, fixed
        if layout.highest_peaks:
            finding = thresholds.find_highest_peaks.variant(bounds=bounds, warps=1)
            steps["peaks"] = finding, (job.batch,), {"stripes": stripes}
        programs = min(cdiv(stripes * layout.rows_read, config.rows), busy)
    if layout.seeded:
        fixed = {"k": job.k, "stripes": stripes, "have_peaks": int(layout.separate_peaks)}
        steps["seed"] = thresholds.seed.variant(**scoring), (programs, job.batch), fixed
    return steps


def _pca_kernels(
    layout: PassLayout, dtypes: dict[str, Any], warps: int
) -> dict[str, tuple[Variant, tuple[int, ...], dict[str, int]]]:
    """The kernels that only a PCA tier has, as in `pass_kernels`."""
    spec, job, tile, planes = layout.spec, layout.job, layout.tile, layout.plan.planes
    rows, step, columns = (1, 512, 16) if job.batch <= FEW_PROJECTED else (32, 16, PLANE)
    project = pca_quantise.project_queries.variant(
        **dtypes, DIM=spec.dim, METRIC=spec.metric, ROWS=rows, STEP=layout.target.columns_projected(step),
        COLUMNS=PLANE if layout.target.family == "interpreter" else columns, warps=4 if rows == 1 else 8,
    )  # fmt: skip
    kind = masks.SLOT_LIST if layout.listed else masks.SLOT_MASK if layout.masked else masks.UNFILTERED
    screen = pca_scan.scan_planes.variant(
        **dtypes, PLANES=planes, ROWS=tile.rows, QUERIES=tile.queries, SUBGROUP=layout.subgroup,
        FILTER=kind.value, TESTS=layout.scan_tests, NVIDIA=layout.target.nvidia, warps=tile.warps,
        stages=tile.stages, registers=tile.registers,
    )  # fmt: skip
    split = pca_candidates.split_candidates.variant(**dtypes, BLOCK=256 * warps, SUBGROUP=layout.subgroup, warps=warps)
    runs, parts = layout.width // project.constants["COLUMNS"], max(4, 2 * layout.target.units // job.batch)
    return {
        "project": (project, (runs, cdiv(job.batch, rows)), {"batch": job.batch, "planes": planes}),
        "scan_planes": (screen, (layout.blocks * cdiv(job.batch, tile.queries),), {"batch": job.batch}),
        "split": (split, (parts, job.batch), {"share": layout.task_rows}),
    }


def related_variants(layout: PassLayout, batch: int) -> Iterator[Variant]:
    """The variants that later searches are likely to need: any tier, size and k, and up to twice this batch."""
    sizes = [size for size in (1, *(most + 1 for most in BATCHES[:-1]), ONE_WARP_BATCH) if size <= 2 * batch]
    k = MOST_RANKED + 1 if layout.job.threshold is None else 1
    tiers = [(Tier.EXACT, 0), (layout.spec.stored_tier, 0), *(() if layout.spec.of_bytes else layout.plan.sketched)]
    for (tier, planes), size in itertools.product(tiers, sizes):
        job = layout.job._replace(slots=4096, eligible=4096, batch=size, k=k)
        for rows in subgroups(size) if planes else (0,):
            other = replace(layout, job=job, plan=layout.plan._replace(tier=tier, planes=planes), subgroup=rows)
            yield from (variant for variant, _, _ in pass_kernels(replace(other, group_bits=0)).values())


def variants(target: GpuTarget) -> Iterator[Variant]:
    """What the compile tests cover: the scan at every tile, with the widest rows that get it, and the other kernels."""

    def steps(
        spec: VectorSpec, tier: Tier, batch: int, k: int = 10, threshold: float | None = None,
        offload: OffloadMode = OffloadMode.NOTHING, *, listed: bool = False, planes: int = 0, masked: bool = False,
        subgroup: int = 0, kind: FilterKind = FilterKind.NONE,
    ) -> dict[str, Variant]:  # fmt: skip
        job = SearchJob(slots=10**5, eligible=10**5, batch=batch, k=k, threshold=threshold, filter_kind=kind)
        layout = PassLayout(target, spec, job, Plan(tier, 100, offload, planes), 2, listed, False, masked, subgroup)
        return {name: variant for name, (variant, _, _) in pass_kernels(layout).items()}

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
    for sizes in ((1, 1, 0.0), (1, 10), (64, 100, None, OffloadMode.VECTORS), (512, 10), (4096, 4096)):
        yield from (variant for name, variant in steps(spec, Tier.INT8, *sizes).items() if name != "scan")
        others = steps(spec, Tier.PCA_1, *sizes, planes=3, subgroup=4)
        yield from (variant for name, variant in others.items() if name != "scan_planes")
    for batch, kind in itertools.product((1, 512), (FilterKind.OTHER_LABELS, FilterKind.OWN_LABEL, FilterKind.MASKS)):
        flat = steps(spec, Tier.INT8, batch, kind=kind)
        projected = steps(spec, Tier.PCA_1, batch, planes=4, subgroup=4, kind=kind)
        yield from (found[name] for found in (flat, projected) for name in ("seed", "rescore", "tag"))
        yield from (flat["scan"], projected["scan_planes"])
    for dim, metric, dtype in BYTE_SPECS:
        of_bytes = VectorSpec(dim, metric, dtype)
        yield from (steps(of_bytes, of_bytes.stored_tier, batch)["scan"] for batch in (BATCHES[0], BATCHES[-1]))
    for of_bytes in VectorSpec(100, "l2", "uint8"), VectorSpec(37, "hamming", "uint8"):
        yield from steps(of_bytes, of_bytes.stored_tier, 1, listed=True).values()
    shapes = itertools.product(range(1, MAX_PLANES + 1), PCA_BATCHES, SUBGROUPS)
    for planes, batch, rows in {(pca_tile(target, *shape), shape[2]): shape for shape in shapes}.values():
        yield steps(spec, Tier.PCA_1, batch, planes=planes, subgroup=rows)["scan_planes"]
    for listed, batch in itertools.product((False, True), (1, PCA_BATCHES[-1])):
        yield steps(spec, Tier.PCA_1, batch, listed=listed, planes=4, masked=True, subgroup=4)["scan_planes"]
