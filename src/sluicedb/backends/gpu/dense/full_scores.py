"""The full scan: every row's score with float32 sums, on the matrix units.

16-bit rows are multiplied as they are stored, by 16-bit pieces that add up to the query. Where there is TF32, float32
rows and queries are each split in two. A score that float32 cannot be trusted with is first written as NaN, and
`repair` then works it out exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from sluicedb.backends.gpu.dense.arguments import TableArrays, table_arrays
from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.dense.masks import UNFILTERED, SlotFilter, slot_filter
from sluicedb.backends.gpu.dense.scan import load_columns
from sluicedb.backends.gpu.runtime import launch
from sluicedb.backends.gpu.runtime.launch import F32, F64, I32, Int, Long, Pointer, Tile, device_function, formulas
from sluicedb.backends.gpu.runtime.vendors import SCORING_REGISTERS, GpuTarget, scores_tile
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

PIECES = {"float32": 1, "tf32": 2, "float16": 2, "bfloat16": 3}  # that a query is split into, by their type


class SplitQueries(NamedTuple):
    """What `split_queries` works out for each query."""

    components: F64  # [batch, dim]
    pieces: Pointer  # [batch, PIECES, dim], which add up to the query times a power of two
    terms: F64  # [batch, 2], the squared norm, and the factor that undoes that scaling
    needs_repair: I32  # [batch], 1 if some score was written as NaN


@device_function
def _nearest_tf32(value: Tile) -> Tile:
    """Round float32 values to the 10 bits of mantissa that TF32 keeps.

    It adds half of the lowest bit that is kept, and then clears the 13 bits below that one.
    """
    return ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@launch.kernel(unaligned=("queries", "verdicts"))
def split_queries(
    queries: F32, out: SplitQueries, verdicts: I32, DIM: tl.constexpr, METRIC: tl.constexpr, PIECES: tl.constexpr
) -> None:
    """Check and split `queries` [batch, DIM], one to a program. A bad query gets a verdict of 1.

    The query is divided by `unit`: its norm with the 52 bits of mantissa cleared, which is a power of two, over 2^14.
    That is exact, and brings the norm to between 2^14 and 2^15, within the range of float16.
    """
    q, one = tl.program_id(0).to(tl.int64), tl.zeros((1,), tl.int32)
    squares = tl.sum(ordered_sums(queries + q * DIM + one, one == 0, out.components, DIM, "")[1])
    good = formulas.acceptable(squares, METRIC == "cosine")
    norm = tl.where(squares > 0, tl.sqrt(squares), 1.0)
    unit = (norm.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True) * 2.0**-14
    for base in range(0, DIM, 512):
        columns = base + tl.arange(0, 512)
        values = tl.load(queries + q * DIM + columns, columns < tl.where(good, DIM, 0), 0.0).to(tl.float64)
        tl.store(out.components + q * DIM + columns, values, columns < DIM)
        rest = tl.where(values == 0, 0.0, values / unit).to(tl.float32)
        for piece in tl.static_range(PIECES):
            part = rest.to(out.pieces.dtype.element_ty)
            if out.pieces.dtype.element_ty == tl.float32 and PIECES == 2:
                part = _nearest_tf32(part)
            tl.store(out.pieces + (q * PIECES + piece) * DIM + columns, part, columns < DIM)
            rest -= part.to(tl.float32)
    if METRIC == "cosine":
        factor = unit / norm
    else:
        factor = tl.where(formulas.float_is_safe(norm), unit, float("nan"))
    tl.store(out.terms + 2 * q, squares)
    tl.store(out.terms + 2 * q + 1, factor)
    tl.store(out.needs_repair + q, 0)
    tl.store(verdicts + q, tl.where(good, 0, 1))


@launch.kernel(unaligned=("out",), fused=True)
def score_rows(
    table: TableArrays, allowed: SlotFilter, slots: Long, queries: SplitQueries, batch: Int, out: F32, out_stride: Long,
    DIM: tl.constexpr, METRIC: tl.constexpr, PIECES: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write each allowed slot's score to the column of its row in `out` [batch, out_stride], a tile to a program."""
    across = tl.cdiv(batch, QUERIES)
    q = tl.program_id(0) % across * QUERIES + tl.arange(0, QUERIES)
    slot = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    asked, inside, every = q < batch, slot < slots, tl.full((ROWS,), True, tl.int1)
    norm, row = tl.load(table.norms + slot, inside, 1.0), tl.load(table.rows + slot, inside, 0)
    wanted = inside & (tl.load(allowed.slots + slot, tl.where(allowed.kind != UNFILTERED, inside, False), 1) != 0)
    product = tl.zeros((ROWS, QUERIES), tl.float32)
    for column in range(0, DIM, STEP):
        x = load_columns(table.vectors + slot * DIM, every, column, DIM, STEP).to(queries.pieces.dtype.element_ty)
        for piece in tl.static_range(PIECES):
            y = load_columns(queries.pieces + (q * PIECES + piece) * DIM, asked, column, DIM, STEP)
            if PRECISION == "tf32":
                if piece == 0:
                    product = tl.dot(x - _nearest_tf32(x), y.T, product, input_precision=PRECISION)
                product = tl.dot(_nearest_tf32(x), y.T, product, input_precision=PRECISION)
            else:
                product = tl.dot(x, y.T, product, input_precision=PRECISION)
    squares = tl.load(queries.terms + 2 * q, asked, 0.0).to(tl.float32)[None, :]
    product *= tl.load(queries.terms + 2 * q + 1, asked, 0.0).to(tl.float32)[None, :]
    score, trusted = formulas.float_score(product, norm[:, None], squares, METRIC == "cosine", METRIC == "l2")
    score, stored = tl.where(trusted, score, float("nan")), wanted[:, None] & asked[None, :]
    if tl.max(tl.max((stored & (score != score)).to(tl.int32), 1)) != 0:
        tl.store(queries.needs_repair + q, 1, asked)
    tl.store(out + row[:, None] + q[None, :] * out_stride, score, stored)


@launch.kernel(unaligned=("out",))
def repair(
    table: TableArrays, allowed: SlotFilter, slots: Long, queries: SplitQueries, out: F32, out_stride: Long,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Replace each NaN that `score_rows` wrote by the exact score. The grid is shares of the slots by queries."""
    q = tl.program_id(1).to(tl.int64)
    end = tl.where(tl.load(queries.needs_repair + q) != 0, slots, 0)
    for start in range(tl.program_id(0).to(tl.int64) * ROWS, end, tl.num_programs(0) * ROWS):
        slot = start + tl.arange(0, ROWS).to(tl.int64)
        live = slot < slots
        live &= tl.load(allowed.slots + slot, tl.where(allowed.kind != UNFILTERED, live, False), 1) != 0
        scores = out + q * out_stride + tl.load(table.rows + slot, live, 0)
        score = tl.load(scores, live, 0.0)
        if tl.max((score != score).to(tl.int32)) != 0:
            query, squares = queries.components + q * DIM, tl.load(queries.terms + 2 * q)
            similarity = similarities(table.vectors + slot * DIM, score != score, query, squares, DIM, METRIC)
            tl.store(scores, tl.abs(similarity) if METRIC == "l2" else similarity, score != score)


@functools.cache
def _variants(
    target: GpuTarget, spec: VectorSpec, batch: int
) -> tuple[str, launch.Variant, launch.Variant, launch.Variant]:
    """The dtype of the queries' pieces, and the variants of the three kernels."""
    kind = target.product_type(spec.dtype)
    tile, precision = scores_tile(target, spec, batch), "tf32" if kind == "float32" and target.has_tf32 else "ieee"
    count = PIECES["tf32" if precision == "tf32" else kind]
    both: dict[str, Any] = {"vectors": spec.dtype, "codes": "int8", "pieces": kind, "DIM": spec.dim}
    shape = {"ROWS": tile.rows, "QUERIES": tile.queries, "STEP": tile.step, "warps": tile.warps, "stages": tile.stages}
    return (
        kind,
        split_queries.variant(pieces=kind, DIM=spec.dim, METRIC=spec.metric, PIECES=count),
        score_rows.variant(**both, **shape, METRIC=spec.metric, PIECES=count, PRECISION=precision),
        repair.variant(**both, METRIC=spec.metric, ROWS=target.rows_scored, warps=8, registers=SCORING_REGISTERS),
    )


def variants(target: GpuTarget) -> Iterator[launch.Variant]:
    for spec in ((384, "cosine", "float16"), (384, "l2", "float32"), (767, "dot", "bfloat16")):
        for batch in (1, 32, 64):
            yield from _variants(target, VectorSpec(*spec), batch)[1:]


def score_batch(
    target: GpuTarget, table: Table, slots: int, allowed: torch.Tensor | None, queries: torch.Tensor, out: torch.Tensor,
    verdicts: int,
) -> None:  # fmt: skip
    """Queue the scoring of a table's first `slots` slots for float32 queries. `verdicts` is an address."""
    (batch, dim), device = queries.shape, queries.device
    kind, split, score, redo = _variants(target, table.spec, min(batch, 64))
    stream, tile = launch.current_stream(device), score.constants
    parts = (dim, torch.float64), (tile["PIECES"] * dim, getattr(torch, kind)), (2, torch.float64), (1, torch.int32)
    scratch = [torch.empty(batch * size, dtype=dtype, device=device) for size, dtype in parts]
    pieces = SplitQueries(*(part.data_ptr() for part in scratch))
    split.bind(batch)(stream, queries=queries.data_ptr(), out=pieces, verdicts=verdicts)
    common: dict[str, Any] = {"table": table_arrays(table, Tier.FLOAT), "allowed": slot_filter(allowed, pieces.terms)}
    common |= {"slots": slots, "queries": pieces, "out": out.data_ptr(), "out_stride": out.stride(0)}
    score.bind(cdiv(slots, tile["ROWS"]) * cdiv(batch, tile["QUERIES"]))(stream, **common, batch=batch)
    redo.bind(cdiv(4 * target.units, batch), batch)(stream, **common)
