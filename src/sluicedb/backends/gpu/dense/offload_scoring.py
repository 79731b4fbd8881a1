"""Score candidates from vectors that are off the card."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.runtime.host_memory import runs_of
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Pointer, Variant, current_stream, kernel
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.gpu.selection.keys import NO_KEY, key_row, rank_key
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec


@kernel(unaligned=("queries", "candidates", "owners", "keys"))
def score_candidates(
    vectors: Pointer, gathered: Int, rows: I32, queries: F32, candidates: I64, owners: I32, first: Long, each: Long,
    count: Long, keys: I64, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """From keys of slots to those of their rows' scores. `vectors` holds every slot, or the `gathered` candidates.

    Each query has `each` candidates, which are numbered from `first`. If that is 0, `owners` names their queries.
    """
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    candidate = tl.load(candidates + at, at < count, NO_KEY)
    live, slot = candidate != NO_KEY, key_row(candidate)
    q = tl.where(
        each > 0, (first + at) // tl.maximum(each, 1), tl.load(owners + at, tl.where(each > 0, False, live), 0)
    )
    query = queries + tl.where(live, q, 0) * DIM
    squares = ordered_sums(query, live, query, DIM, "")[1]
    similarity = similarities(
        vectors + tl.where(gathered != 0, at, slot) * DIM, live, query[:, None], squares, DIM, METRIC
    )
    tl.store(keys + at, tl.where(live, rank_key(similarity, tl.load(rows + slot, live, 0)), NO_KEY), at < count)


def exact_keys(
    target: GpuTarget, table: Table, queries: torch.Tensor, candidates: torch.Tensor, owners: torch.Tensor | None = None
) -> torch.Tensor:
    """For [queries, n] candidates, or for a list of them with the int32 position of each one's query."""
    keys, listed, variant = torch.empty_like(candidates), candidates.view(-1), _scoring(target, table.spec)
    gathered = table.vectors.address is None
    for part in runs_of(0, len(listed), table.spec.row_bytes if gathered else 1):
        vectors, count = table.vectors, part.stop - part.start
        if gathered:
            vectors = vectors[torch.where(listed[part] == NO_KEY.value, 0, ~listed[part] & (2**31 - 1))]
        variant.bind(cdiv(count, target.rows_scored))(
            current_stream(keys.device), vectors.data_ptr(), int(gathered), table.rows.data_ptr(), queries.data_ptr(),
            listed[part].data_ptr(), (table.rows if owners is None else owners[part]).data_ptr(), part.start,
            candidates.shape[1] if owners is None else 0, count, keys.data_ptr() + 8 * part.start,
        )  # fmt: skip
    return keys


def _scoring(target: GpuTarget, spec: VectorSpec) -> Variant:
    return score_candidates.variant(
        vectors=spec.dtype, DIM=spec.dim, METRIC=spec.metric, ROWS=target.rows_scored, warps=8
    )


def variants(target: GpuTarget) -> Iterator[Variant]:
    yield _scoring(target, VectorSpec(384, "l2", "float16"))
