"""The variant of each kernel for a GPU and a quantiser.

The tiles of sm_90 were tuned on the card. The others were chosen with the compiler alone, to fit.
"""

import functools
from collections.abc import Iterator

from sluicedb.backends.gpu.lists import clusters, fields, scan, select
from sluicedb.backends.gpu.runtime.launch import Variant
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.core.sizes import cdiv, power_of_two

PAGE = 128
NARROW = 16  # the most components in a part whose centroids are compared without the matrix units
CENTROID_STEP = 32

# For so many queries of a list at a time: columns in one dot, warps, stages and registers.
HOPPER_SCANS = {16: (64, 4, 1, 168), 64: (32, 4, 3, 168)}  # fewer registers spill
UNTUNED_SCANS = {16: (32, 4, 1, 255), 32: (32, 4, 1, 255)}


def _rows(target: GpuTarget, rows: int) -> int:
    """The interpreter pays by the operation."""
    return max(rows, 256) if target.family == "interpreter" else rows


def padded_width(shape: CodeSpec) -> int:
    """The columns that a subvector takes in float16, so that it can be fetched in aligned runs."""
    return power_of_two(shape.width) if shape.width < 8 else cdiv(shape.width, 8) * 8


def coded_width(shape: CodeSpec) -> int:
    return cdiv(shape.subvectors * padded_width(shape), 32) * 32


def scan_sizes(target: GpuTarget) -> dict[int, tuple[int, int, int, int]]:
    return HOPPER_SCANS if target.family in ("sm_90", "interpreter") else UNTUNED_SCANS


def scanning(target: GpuTarget, shape: CodeSpec, queries: int, filtered: bool = False) -> Variant:
    step, warps, stages, registers = scan_sizes(target)[queries]
    step = 32 if coded_width(shape) % step else step
    if not shape.bits:  # float32 rows pass through registers
        step, registers = 32, 255
    return scan.scan.variant(
        words="float16", halves="float16", strips="int16", DIM=shape.dim, COSINE=shape.metric == "cosine",
        SIZE=shape.code_size, SUBVECTORS=shape.subvectors, BITS=shape.bits, PADDED=padded_width(shape),
        CODED=coded_width(shape), PAGE=PAGE, QUERIES=queries, STEP=step, FILTERED=filtered, warps=warps, stages=stages,
        registers=registers,
    )  # fmt: skip


def preparing(target: GpuTarget, shape: CodeSpec) -> Variant:
    return scan.prepare.variant(
        halves="float16", DIM=shape.dim, METRIC=shape.metric, WIDTH=shape.width, PADDED=padded_width(shape),
        CODED=coded_width(shape), ROWS=_rows(target, 4),
    )  # fmt: skip


def routing(target: GpuTarget) -> Variant:
    return scan.route.variant(PAGE=PAGE, ROWS=_rows(target, 4), PROBES=32, warps=128 // target.lanes)


def selecting(target: GpuTarget, shape: CodeSpec) -> Variant:
    return select.select.variant(
        strips="bfloat16", DIM=shape.dim, METRIC=shape.metric, SIZE=shape.code_size, BITS=shape.bits, WIDTH=shape.width,
        SUBVECTORS=shape.subvectors, PAGE=PAGE, ROWS=_rows(target, 16), warps=2, registers=255,
    )  # fmt: skip


def refining(target: GpuTarget, dtype: str, dim: int, metric: str) -> Variant:
    return select.refine.variant(vectors=dtype, DIM=dim, METRIC=metric, ROWS=_rows(target, 16))


def ranking(target: GpuTarget, dim: int) -> Variant:
    return clusters.rank_lists.variant(
        pieces=target.product_type("bfloat16"), WIDTH=dim, ROWS=64, COLUMNS=64, STEP=CENTROID_STEP,
        stages=4 if target.family == "sm_90" else 1,
    )  # fmt: skip


@functools.cache
def assigning(target: GpuTarget, width: int) -> Variant:
    if width <= NARROW:
        columns = 256 if target.family == "interpreter" else 1
        return clusters.assign_narrow.variant(pieces="float32", WIDTH=width, ROWS=1024, COLUMNS=columns)
    rows, warps, stages = (128, 8, 3) if target.family in ("sm_90", "interpreter") else (64, 4, 1)
    return clusters.assign_wide.variant(
        pieces=target.product_type("bfloat16"), WIDTH=width, ROWS=rows, COLUMNS=rows, STEP=CENTROID_STEP, warps=warps,
        stages=stages,
    )  # fmt: skip


def adding(target: GpuTarget) -> Variant:
    return clusters.add_up.variant(ROWS=_rows(target, 16))


def packing(target: GpuTarget) -> Variant:
    return fields.pack.variant(ROWS=_rows(target, 64))


def decoding(target: GpuTarget, shape: CodeSpec) -> Variant:
    return fields.decode.variant(
        DIM=shape.dim, SIZE=shape.code_size, SUBVECTORS=shape.subvectors, BITS=shape.bits, WIDTH=shape.width,
        ROWS=_rows(target, 32),
    )  # fmt: skip


def variants(target: GpuTarget) -> Iterator[Variant]:
    usual, odd, whole = CodeSpec("l2", 384, 96, 8), CodeSpec("cosine", 35, 5, 5), CodeSpec("dot", 70, 1, 0)
    few, *more = scan_sizes(target)
    yield from (scanning(target, odd, few, True), scanning(target, whole, few))
    yield from (scanning(target, usual, many) for many in more)
    yield from (preparing(target, usual), routing(target), ranking(target, 384), selecting(target, usual))
    yield from (refining(target, "float16", 384, "l2"), assigning(target, 4), assigning(target, 384), adding(target))
    yield from (packing(target), decoding(target, odd))
