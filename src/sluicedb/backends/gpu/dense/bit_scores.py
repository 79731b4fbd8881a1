"""The Hamming distance of every row from every query."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import similarities
from sluicedb.backends.gpu.dense.masks import UNFILTERED, SlotFilter, slot_filter
from sluicedb.backends.gpu.runtime.launch import F32, I32, U8, Long, Variant, current_stream, kernel
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.sizes import cdiv


@kernel(unaligned=("queries", "out"))
def score_bits(
    vectors: U8, rows: I32, allowed: SlotFilter, slots: Long, queries: F32, out: F32, out_stride: Long,
    DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Write each allowed slot's distance to the column of its row in `out`. The grid is tiles of slots by queries."""
    q, slot = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = slot < slots
    live &= tl.load(allowed.slots + slot, tl.where(allowed.kind != UNFILTERED, live, False), 1) != 0
    distance = tl.abs(similarities(vectors + slot * DIM, live, queries + q * DIM, 0.0, DIM, "hamming"))
    tl.store(out + q * out_stride + tl.load(rows + slot, live, 0), distance, live)


def bit_scores(
    target: GpuTarget, table: Table, slots: int, allowed: torch.Tensor | None, queries: torch.Tensor, out: torch.Tensor
) -> None:
    """Queue the scoring of a table's first `slots` slots, for queries whose bytes are given as float32."""
    _variant(target, table.spec.dim).bind(cdiv(slots, target.rows_scored), len(queries))(
        current_stream(out.device), vectors=table.vectors.data_ptr(), rows=table.rows.data_ptr(), slots=slots,
        allowed=slot_filter(allowed, table.rows.data_ptr()), queries=queries.data_ptr(), out=out.data_ptr(),
        out_stride=out.stride(0),
    )  # fmt: skip


def _variant(target: GpuTarget, dim: int) -> Variant:
    return score_bits.variant(DIM=dim, ROWS=target.rows_scored)


def variants(target: GpuTarget) -> Iterator[Variant]:
    yield from (_variant(target, dim) for dim in (7, 128))
