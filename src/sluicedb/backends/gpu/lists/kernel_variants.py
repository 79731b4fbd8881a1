"""The variant of each kernel for a GPU and a quantiser. Each function here is named after its kernel.

The tile sizes for sm_90 were tuned on that GPU. The others were chosen with the compiler alone, to fit.
"""

import functools
from collections.abc import Iterator
from typing import Any

from sluicedb.backends.gpu.lists import centroids, codes, probing, select
from sluicedb.backends.gpu.lists.scan import scan as scan_kernel
from sluicedb.backends.gpu.runtime.launch import Variant
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.core.sizes import cdiv, power_of_two

PAGE = 128  # slots in a page
MAX_NARROW_WIDTH = 16  # the widest part whose centroids are compared without the matrix units
CENTROID_STEP = 32  # components of the centroids in one dot
HALVES: dict[str, Any] = {"halves": "float16", "half_codebooks": "float16"}  # the types of two fields of groups

# By the number of a list's queries that the scan takes at a time: the columns in one dot, warps, stages and registers.
HOPPER_SCANS = {16: (64, 4, 1, 168), 64: (32, 4, 3, 168)}  # with fewer registers, they spill
UNTUNED_SCANS = {16: (32, 4, 1, 255), 32: (32, 4, 1, 255)}


def _rows(target: GpuTarget, rows: int) -> int:
    """The interpreter's time goes by the number of operations, so it gets taller tiles."""
    return max(rows, 256) if target.family == "interpreter" else rows


def _sizes(spec: CodeSpec) -> dict[str, int]:
    """The constants that describe a quantiser. A variant holds them all, and its kernel takes those that it names."""
    sizes = {"DIM": spec.dim, "CODE_SIZE": spec.code_size, "SUBVECTORS": spec.subvectors, "BITS": spec.bits}
    return sizes | {"WIDTH": spec.width, "PADDED_WIDTH": padded_width(spec), "PADDED_DIM": padded_dim(spec)}


def padded_width(spec: CodeSpec) -> int:
    """The columns that a subvector takes in float16, so that it can be fetched by aligned vector loads."""
    return power_of_two(spec.width) if spec.width < 8 else cdiv(spec.width, 8) * 8


def padded_dim(spec: CodeSpec) -> int:
    """The columns that a whole query takes in float16."""
    return cdiv(spec.subvectors * padded_width(spec), 32) * 32


def scan_tiles(target: GpuTarget) -> dict[int, tuple[int, int, int, int]]:
    return HOPPER_SCANS if target.family in ("sm_90", "interpreter") else UNTUNED_SCANS


def scan(target: GpuTarget, spec: CodeSpec, queries: int, filtered: bool = False) -> Variant:
    step, warps, stages, registers = scan_tiles(target)[queries]
    step = 32 if padded_dim(spec) % step else step
    if not spec.bits:  # float32 rows pass through registers
        step, registers = 32, 255
    return scan_kernel.variant(
        **HALVES, **_sizes(spec), bounds="int16", COSINE=spec.metric == "cosine", PAGE=PAGE, QUERIES=queries, STEP=step,
        FILTERED=filtered, warps=warps, stages=stages, registers=registers,
    )  # fmt: skip


def prepare_queries(target: GpuTarget, spec: CodeSpec) -> Variant:
    return probing.prepare_queries.variant(**HALVES, **_sizes(spec), METRIC=spec.metric, ROWS=_rows(target, 4))


def plan_probes(target: GpuTarget) -> Variant:
    return probing.plan_probes.variant(**HALVES, PAGE=PAGE, ROWS=_rows(target, 4), PROBES=32, warps=128 // target.lanes)


def select_hits(target: GpuTarget, spec: CodeSpec) -> Variant:
    return select.select_hits.variant(
        **HALVES, **_sizes(spec), bounds="bfloat16", METRIC=spec.metric, PAGE=PAGE, ROWS=_rows(target, 16), warps=2,
        registers=255,
    )  # fmt: skip


def rescore(target: GpuTarget, dtype: str, dim: int, metric: str) -> Variant:
    return select.rescore.variant(vectors=dtype, DIM=dim, METRIC=metric, ROWS=_rows(target, 16))


def score_lists(target: GpuTarget, dim: int) -> Variant:
    return centroids.score_lists.variant(
        components=target.product_type("bfloat16"), WIDTH=dim, ROWS=64, COLUMNS=64, STEP=CENTROID_STEP,
        stages=4 if target.family == "sm_90" else 1,
    )  # fmt: skip


@functools.cache
def assign(target: GpuTarget, width: int) -> Variant:
    if width <= MAX_NARROW_WIDTH:
        columns = 256 if target.family == "interpreter" else 1
        return centroids.assign_narrow.variant(components="float32", WIDTH=width, ROWS=1024, COLUMNS=columns)
    rows, warps, stages = (128, 8, 3) if target.family in ("sm_90", "interpreter") else (64, 4, 1)
    return centroids.assign_wide.variant(
        components=target.product_type("bfloat16"), WIDTH=width, ROWS=rows, COLUMNS=rows, STEP=CENTROID_STEP,
        warps=warps, stages=stages,
    )  # fmt: skip


def sum_clusters(target: GpuTarget) -> Variant:
    return centroids.sum_clusters.variant(ROWS=_rows(target, 16))


def pack(target: GpuTarget) -> Variant:
    return codes.pack.variant(ROWS=_rows(target, 64))


def decode(target: GpuTarget, spec: CodeSpec) -> Variant:
    return codes.decode.variant(**_sizes(spec), ROWS=_rows(target, 32))


def variants(target: GpuTarget) -> Iterator[Variant]:
    """A variant of each kernel, and of each tile of the scan, for the tests to compile."""
    usual, odd, flat = CodeSpec("l2", 384, 96, 8), CodeSpec("cosine", 35, 5, 5), CodeSpec("dot", 70, 1, 0)
    few, *more = scan_tiles(target)
    yield from (
        scan(target, odd, few, filtered=True),
        scan(target, flat, few),
        *(scan(target, usual, many) for many in more),
    )
    yield from (prepare_queries(target, usual), plan_probes(target), score_lists(target, 384))
    yield from (select_hits(target, usual), rescore(target, "float16", 384, "l2"))
    yield from (assign(target, 4), assign(target, 384), sum_clusters(target), pack(target), decode(target, odd))
