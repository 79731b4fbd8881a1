"""IVF-PQ indexes with the same lists and code size, all under l2, and otherwise with their own defaults."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite.binding import get_host_cpu_features

import sluicedb
from benchmarks.machines import Array, Machine

K = 10
ADDED = 2**27  # components that a peer is given at a time


class Sizes(NamedTuple):
    """The sizes that every contender's index is built with."""

    lists: int
    subvectors: int  # of 8 bits


Search = Callable[[Array, int], Array]  # the ids of the best K rows, from queries and a number of probes
Build = Callable[[Machine, Array, Sizes], Search]


def ours(machine: Machine, rows: Array, sizes: Sizes, keep_vectors: bool = False) -> Search:
    index = sluicedb.IVFPQ.build(rows, "l2", *sizes, keep_vectors=keep_vectors, device=machine.device)
    return lambda queries, probes: index.search(queries, K, probes).ids


def refined(machine: Machine, rows: Array, sizes: Sizes) -> Search:
    return ours(machine, rows, sizes, keep_vectors=True)


def flashlib(machine: Machine, rows: Array, sizes: Sizes) -> Search:
    from flashlib.primitives.ivf_pq import flash_ivf_pq_build, flash_ivf_pq_search

    index = flash_ivf_pq_build(rows, sizes.lists, m=sizes.subvectors)
    return lambda queries, probes: flash_ivf_pq_search(index, queries, K, nprobe=probes)[1]


def faiss_gpu(machine: Machine, rows: Array, sizes: Sizes) -> Search:
    """Tables are float16, which is faster, and which codes of 96 bytes need."""
    import faiss
    import faiss.contrib.torch_utils  # makes the indexes take device tensors

    resources, config = faiss.StandardGpuResources(), faiss.GpuIndexIVFPQConfig()
    config.useFloat16LookupTables = config.usePrecomputedTables = True
    index = faiss.GpuIndexIVFPQ(resources, rows.shape[1], *sizes, 8, faiss.METRIC_L2, config)
    index.referenced_objects = [resources]
    return _filled(index, rows, machine.to_numpy(_training_rows(rows, sizes)))


def faiss_cpu(machine: Machine, rows: Array, sizes: Sizes) -> Search:
    """Without the reordering of codewords that the factory adds by default, which takes long and is not used."""
    index = _faiss().index_factory(rows.shape[1], f"IVF{sizes.lists},PQ{sizes.subvectors}np")
    return _filled(index, rows, _training_rows(rows, sizes))


def fast_scan(machine: Machine, rows: Array, sizes: Sizes) -> Search:
    """Twice the subvectors, with 4 bits each, of residuals."""
    index = _faiss().index_factory(rows.shape[1], f"IVF{sizes.lists},PQ{2 * sizes.subvectors}x4fsr")
    return _filled(index, rows, _training_rows(rows, sizes))


def _faiss() -> Any:
    # The OpenBLAS in Faiss's wheel is older than recent processors, and picks a far slower kernel on them.
    if get_host_cpu_features().get("avx512vl"):
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    import faiss

    return faiss


def _training_rows(rows: Array, sizes: Sizes) -> Array:
    """No fewer than Faiss would sample."""
    return rows[:: max(1, len(rows) // (256 * max(256, sizes.lists)))]


def _filled(index: Any, rows: Array, training: Array) -> Search:
    index.train(training)
    for start in range(0, len(rows), step := ADDED // rows.shape[1]):
        index.add(rows[start : start + step])

    def search(queries: Array, probes: int) -> Array:
        index.nprobe = probes
        return index.search(queries, K)[1]

    return search


OURS, REFINED, EXACT = "sluicedb", "sluicedb, refined", "sluicedb, exact"
PEERS: dict[str, dict[str, Build]] = {
    "cuda": {"FlashLib": flashlib, "Faiss": faiss_gpu},
    "cpu": {"Faiss": faiss_cpu, "Faiss fast scan": fast_scan},
}
