"""The full scan: every row's score with float32 sums, on the matrix units.

16-bit rows are multiplied as they are stored, by 16-bit pieces that add up to the query. Where there is TF32, float32
rows and queries are each split in two. A score that float32 cannot be trusted with is first written as NaN, and
`repair` then works it out exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.dense.masks import filter_of
from sluicedb.backends.gpu.dense.scan import columns_of
from sluicedb.backends.gpu.runtime.launch import (
    F32,
    F64,
    I32,
    U8,
    Int,
    Long,
    Pointer,
    Tile,
    Variant,
    current_stream,
    device_function,
    formulas,
    kernel,
)
from sluicedb.backends.gpu.runtime.vendors import SCORING_REGISTERS, GpuTarget, scores_tile
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec

PIECES = {"float32": 1, "tf32": 2, "float16": 2, "bfloat16": 3}


@device_function
def _nearest_tf32(value: Tile) -> Tile:
    return ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@kernel(unaligned=("queries", "verdicts"))
def split_queries(
    queries: F32, wide: F64, pieces: Pointer, terms: F64, doubts: I32, verdicts: I32,
    DIM: tl.constexpr, METRIC: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """A query's terms are its squared norm and the factor that undoes its scaling, which is by a power of two."""
    q, one = tl.program_id(0).to(tl.int64), tl.zeros((1,), tl.int32)
    squares = tl.sum(ordered_sums(queries + q * DIM + one, one == 0, wide, DIM, "")[1])
    good = formulas.acceptable(squares, METRIC == "cosine")
    norm = tl.where(squares > 0, tl.sqrt(squares), 1.0)
    unit = (norm.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True) * 2.0**-14
    for base in range(0, DIM, 512):
        columns = base + tl.arange(0, 512)
        values = tl.load(queries + q * DIM + columns, columns < tl.where(good, DIM, 0), 0.0).to(tl.float64)
        tl.store(wide + q * DIM + columns, values, columns < DIM)
        rest = tl.where(values == 0, 0.0, values / unit).to(tl.float32)
        for piece in tl.static_range(PIECES):
            part = rest.to(pieces.dtype.element_ty)
            if pieces.dtype.element_ty == tl.float32 and PIECES == 2:
                part = _nearest_tf32(part)
            tl.store(pieces + (q * PIECES + piece) * DIM + columns, part, columns < DIM)
            rest -= part.to(tl.float32)
    if METRIC == "cosine":
        factor = unit / norm
    else:
        factor = tl.where(formulas.float_is_safe(norm), unit, float("nan"))
    tl.store(terms + 2 * q, squares)
    tl.store(terms + 2 * q + 1, factor)
    tl.store(doubts + q, 0)
    tl.store(verdicts + q, tl.where(good, 0, 1))


@kernel(unaligned=("out",), fused=True)
def score_rows(
    vectors: Pointer, norms: F32, rows: I32, allowed: U8, filtered: Int, slots: Long,
    pieces: Pointer, terms: F64, doubts: I32, batch: Int, out: F32, out_stride: Long,
    DIM: tl.constexpr, METRIC: tl.constexpr, PIECES: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(batch, QUERIES)
    queries = tl.program_id(0) % across * QUERIES + tl.arange(0, QUERIES)
    slot = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    asked, inside, every = queries < batch, slot < slots, tl.full((ROWS,), True, tl.int1)
    norm, row = tl.load(norms + slot, inside, 1.0), tl.load(rows + slot, inside, 0)
    wanted = inside & (tl.load(allowed + slot, tl.where(filtered != 0, inside, False), 1) != 0)
    product = tl.zeros((ROWS, QUERIES), tl.float32)
    for column in range(0, DIM, STEP):
        x = columns_of(vectors + slot * DIM, every, column, DIM, STEP).to(pieces.dtype.element_ty)
        for piece in tl.static_range(PIECES):
            q = columns_of(pieces + (queries * PIECES + piece) * DIM, asked, column, DIM, STEP)
            if PRECISION == "tf32":
                if piece == 0:
                    product = tl.dot(x - _nearest_tf32(x), q.T, product, input_precision=PRECISION)
                product = tl.dot(_nearest_tf32(x), q.T, product, input_precision=PRECISION)
            else:
                product = tl.dot(x, q.T, product, input_precision=PRECISION)
    squares = tl.load(terms + 2 * queries, asked, 0.0).to(tl.float32)[None, :]
    product *= tl.load(terms + 2 * queries + 1, asked, 0.0).to(tl.float32)[None, :]
    score, trusted = formulas.float_score(product, norm[:, None], squares, METRIC == "cosine", METRIC == "l2")
    score, stored = tl.where(trusted, score, float("nan")), wanted[:, None] & asked[None, :]
    if tl.max(tl.max((stored & (score != score)).to(tl.int32), 1)) != 0:
        tl.store(doubts + queries, 1, asked)
    tl.store(out + row[:, None] + queries[None, :] * out_stride, score, stored)


@kernel(unaligned=("out",))
def repair(
    vectors: Pointer, rows: I32, allowed: U8, filtered: Int, slots: Long,
    wide: F64, terms: F64, doubts: I32, out: F32, out_stride: Long,
    DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    q = tl.program_id(1).to(tl.int64)
    end = tl.where(tl.load(doubts + q) != 0, slots, 0)
    for start in range(tl.program_id(0).to(tl.int64) * ROWS, end, tl.num_programs(0) * ROWS):
        slot = start + tl.arange(0, ROWS).to(tl.int64)
        live = slot < slots
        live &= tl.load(allowed + slot, tl.where(filtered != 0, live, False), 1) != 0
        places = out + q * out_stride + tl.load(rows + slot, live, 0)
        score = tl.load(places, live, 0.0)
        if tl.max((score != score).to(tl.int32)) != 0:
            similarity = similarities(
                vectors + slot * DIM, score != score, wide + q * DIM, tl.load(terms + 2 * q), DIM, METRIC
            )
            tl.store(places, tl.abs(similarity) if METRIC == "l2" else similarity, score != score)


@functools.cache
def _variants(target: GpuTarget, spec: VectorSpec, batch: int) -> tuple[str, Variant, Variant, Variant]:
    kind = target.product_type(spec.dtype)
    tile, precision = scores_tile(target, spec, batch), "tf32" if kind == "float32" and target.has_tf32 else "ieee"
    count = PIECES["tf32" if precision == "tf32" else kind]
    shared: dict[str, Any] = {"vectors": spec.dtype, "DIM": spec.dim, "METRIC": spec.metric}
    shape = {"ROWS": tile.rows, "QUERIES": tile.queries, "STEP": tile.step, "warps": tile.warps, "stages": tile.stages}
    return (
        kind,
        split_queries.variant(pieces=kind, DIM=spec.dim, METRIC=spec.metric, PIECES=count),
        score_rows.variant(**shared, **shape, pieces=kind, PIECES=count, PRECISION=precision),
        repair.variant(**shared, ROWS=target.rows_scored, warps=8, registers=SCORING_REGISTERS),
    )


def variants(target: GpuTarget) -> Iterator[Variant]:
    for spec in (
        VectorSpec(384, "cosine", "float16"),
        VectorSpec(384, "l2", "float32"),
        VectorSpec(767, "dot", "bfloat16"),
    ):
        for batch in (1, 32, 64):
            yield from _variants(target, spec, batch)[1:]


def score_batch(
    target: GpuTarget, table: Table, slots: int, allowed: torch.Tensor | None, queries: torch.Tensor, out: torch.Tensor,
    verdicts: int,
) -> None:  # fmt: skip
    (batch, dim), device = queries.shape, queries.device
    kind, split, score, redo = _variants(target, table.spec, min(batch, 64))
    stream, tile = current_stream(device), score.constants
    scratch = [
        torch.empty(batch * size, dtype=dtype, device=device)
        for size, dtype in (
            (dim, torch.float64),
            (tile["PIECES"] * dim, getattr(torch, kind)),
            (2, torch.float64),
            (1, torch.int32),
        )
    ]
    wide, pieces, terms, doubts = (part.data_ptr() for part in scratch)
    vectors, rows = table.vectors.data_ptr(), (table.rows.data_ptr(), *filter_of(allowed, wide), slots)
    split.bind(batch)(stream, queries.data_ptr(), wide, pieces, terms, doubts, verdicts)
    score.bind(cdiv(slots, tile["ROWS"]) * cdiv(batch, tile["QUERIES"]))(
        stream, vectors, table.norms.data_ptr(), *rows, pieces, terms, doubts, batch, out.data_ptr(), out.stride(0)
    )
    redo.bind(cdiv(4 * target.units, batch), batch)(
        stream, vectors, *rows, wide, terms, doubts, out.data_ptr(), out.stride(0)
    )
