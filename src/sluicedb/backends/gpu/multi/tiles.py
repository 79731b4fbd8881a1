"""The variants of the multi-vector kernels for a GPU, a kind of vector and a number of query rows."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from sluicedb.backends.gpu.dense.layout import code_width
from sluicedb.backends.gpu.dense.quantise import prepare_queries
from sluicedb.backends.gpu.multi.maxsim import bound_documents, score_documents, sum_rows
from sluicedb.backends.gpu.runtime.launch import Variant
from sluicedb.backends.gpu.runtime.vendors import SCORING_REGISTERS, GpuTarget
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv, power_of_two
from sluicedb.core.vectors import VectorSpec

QUERY_TILES = (32, 64, 128)
SCORED_QUERIES = 32  # rows of one query, in a program of `score_documents`


class BoundTile(NamedTuple):
    """The shape of a program of `bound_documents`."""

    rows: int  # slots
    queries: int  # query rows
    queries_first: bool
    warps: int
    per_unit: int  # programs for each multiprocessor
    registers: int | None = None


class MultiVariants(NamedTuple):
    """The kernels of one pass."""

    prepare: Variant
    bound: Variant
    sum_bounds: Variant
    score: Variant
    sum_scores: Variant


def bound_tile(target: GpuTarget, query_rows: int) -> BoundTile:
    """The tile for documents that so many query rows share."""
    queries = next((size for size in QUERY_TILES if query_rows <= size), QUERY_TILES[-1])
    if target.family == "interpreter":
        return BoundTile(128, queries, queries_first=queries > 32, warps=4, per_unit=2)
    if target.family == "sm_90" and queries > 32:
        return BoundTile(32, queries, queries_first=True, warps=4, per_unit=40)
    if target.nvidia:
        return BoundTile(32, 32, queries_first=True, warps=1, per_unit=64)
    return BoundTile(64, 32, queries_first=False, warps=4, per_unit=48)


def query_width(dim: int) -> int:
    """Bytes in a quantised query row."""
    return cdiv(dim, 32) * 32


@functools.cache
def pass_variants(target: GpuTarget, spec: VectorSpec, tile: BoundTile) -> MultiVariants:
    interpreted, width = target.family == "interpreter", code_width(spec.dim, Tier.INT8)
    dtypes: dict[str, Any] = {"vectors": spec.dtype, "codes": "int8", "quantised": "int8"}
    codes: dict[str, Any] = {
        "WIDTH": width, "QUERY_WIDTH": query_width(spec.dim), "STEP": min(128, max(32, power_of_two(width)))
    }  # fmt: skip
    summed: dict[str, Any] = {"quantised": "int8", "DOCUMENTS": 256 if interpreted else 32}
    return MultiVariants(
        prepare=prepare_queries.variant(
            quantised="int8", DIM=spec.dim, METRIC=spec.metric, BITS=8, QUERY_WIDTH=query_width(spec.dim),
            COLUMNS=min(512, max(128, power_of_two(spec.dim))), OWN_CODES="",
        ),
        bound=bound_documents.variant(
            **dtypes, **codes, ROWS=tile.rows, QUERIES=tile.queries, QUERIES_FIRST=tile.queries_first, warps=tile.warps,
            registers=tile.registers,
        ),
        sum_bounds=sum_rows.variant(**summed, ARE_BOUNDS=True),
        score=score_documents.variant(
            **dtypes, **codes, DIM=spec.dim, METRIC=spec.metric, ROWS=128, QUERIES=SCORED_QUERIES,
            warps=4 if target.nvidia else 256 // target.lanes, registers=SCORING_REGISTERS,
        ),
        sum_scores=sum_rows.variant(**summed, ARE_BOUNDS=False),
    )  # fmt: skip


def variants(target: GpuTarget) -> Iterator[Variant]:
    """What the compile tests cover."""
    for spec in map(VectorSpec._make, ((9, "l2", "float32"), (128, "dot", "float16"), (200, "cosine", "bfloat16"))):
        for query_rows in QUERY_TILES:
            yield from pass_variants(target, spec, bound_tile(target, query_rows))
