"""Score candidates from vectors that are off the GPU."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import triton.language as tl

from sluicedb.backends.gpu.dense.exact_score import ordered_sums, similarities
from sluicedb.backends.gpu.runtime.host_memory import row_runs
from sluicedb.backends.gpu.runtime.launch import F32, I32, I64, Int, Long, Pointer, Variant, current_stream, kernel
from sluicedb.backends.gpu.runtime.vendors import GpuTarget
from sluicedb.backends.gpu.selection.keys import NO_KEY, key_row, rank_key
from sluicedb.backends.protocols.backend import Table
from sluicedb.core.sizes import cdiv
from sluicedb.core.vectors import VectorSpec


@kernel(unaligned=("queries", "candidates", "query_of", "keys"))
def score_candidates(
    vectors: Pointer, gathered: Int, rows: I32, queries: F32, candidates: I64, query_of: I32, first: Long, each: Long,
    count: Long, keys: I64, DIM: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Turn `candidates` [count], whose keys name slots, into the `keys` [count] of their rows and exact scores.

    `vectors` holds every slot or, if `gathered`, just the candidates. These are numbered from `first`, and each query
    has `each` of them in turn. If `each` is 0, `query_of` [count] has each candidate's query.
    """
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    candidate = tl.load(candidates + at, at < count, NO_KEY)
    live, slot = candidate != NO_KEY, key_row(candidate)
    listed_query = tl.load(query_of + at, tl.where(each > 0, False, live), 0)
    q = tl.where(each > 0, (first + at) // tl.maximum(each, 1), listed_query)
    query = queries + tl.where(live, q, 0) * DIM
    squares = ordered_sums(query, live, query, DIM, "")[1]
    starts = vectors + tl.where(gathered != 0, at, slot) * DIM
    similarity = similarities(starts, live, query[:, None], squares, DIM, METRIC)
    tl.store(keys + at, tl.where(live, rank_key(similarity, tl.load(rows + slot, live, 0)), NO_KEY), at < count)


def exact_keys(
    target: GpuTarget, table: Table, queries: torch.Tensor, candidates: torch.Tensor, query_of: torch.Tensor | None
) -> torch.Tensor:
    """The exact keys of `candidates` [queries, n], or of a flat list with the int32 index of each one's query.

    Kernels read pinned vectors where they are. Those in a file are gathered by the host, a run at a time.
    """
    keys, listed, variant = torch.empty_like(candidates), candidates.view(-1), _scoring(target, table.spec)
    gathered = table.vectors.address is None
    for part in row_runs(0, len(listed), table.spec.row_bytes if gathered else 1):
        vectors, count = table.vectors, part.stop - part.start
        if gathered:
            vectors = vectors[torch.where(listed[part] == NO_KEY.value, 0, ~listed[part] & (2**31 - 1))]
        variant.bind(cdiv(count, target.rows_scored))(
            current_stream(keys.device), vectors=vectors.data_ptr(), gathered=int(gathered), rows=table.rows.data_ptr(),
            queries=queries.data_ptr(), candidates=listed[part].data_ptr(), first=part.start, count=count,
            query_of=(table.rows if query_of is None else query_of[part]).data_ptr(),
            each=candidates.shape[1] if query_of is None else 0, keys=keys.data_ptr() + 8 * part.start,
        )  # fmt: skip
    return keys


def _scoring(target: GpuTarget, spec: VectorSpec) -> Variant:
    rows = target.rows_scored
    return score_candidates.variant(vectors=spec.dtype, DIM=spec.dim, METRIC=spec.metric, ROWS=rows, warps=8)


def variants(target: GpuTarget) -> Iterator[Variant]:
    yield _scoring(target, VectorSpec(384, "l2", "float16"))
