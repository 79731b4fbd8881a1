"""Full scans by other libraries, each in the fastest form that we know. A peer imports its library when built."""

import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from llvmlite.binding import get_host_cpu_features

from benchmarks.machines import Array


class Peer(Protocol):
    """Another library's exact search, built from the rows."""

    metric: str  # what it ranks by; its answers are judged by that
    library: str

    def prepare(self, queries: Array) -> Array:
        """Convert float32 queries to the type it wants. Not timed."""

    def search(self, queries: Array, k: int) -> Array:
        """The ids of the best k rows for each query."""


class TorchScan:
    """A matrix product and `topk`, in blocks."""

    metric = "dot"
    SCORES = 2**30  # held at a time

    def __init__(self, rows: Array) -> None:
        import torch

        self.torch = torch
        self.library = f"torch {torch.__version__}"
        self.rows = rows
        self.columns = rows.T

    def prepare(self, queries: Array) -> Array:
        return queries.to(self.rows.dtype)

    def search(self, queries: Array, k: int) -> Array:
        step = self.SCORES // len(queries)
        if step >= len(self.rows):
            return (queries @ self.columns).topk(k).indices
        scores, ids = [], []
        for start in range(0, len(self.rows), step):
            block = queries @ self.columns[:, start : start + step]
            best = block.topk(min(k, block.shape[1]), sorted=False)
            scores.append(best.values)
            ids.append(best.indices + start)
        return self.torch.cat(ids, 1).gather(1, self.torch.cat(scores, 1).topk(k).indices)


class FlashLib:
    """Compiles a kernel for each shape. Its autotuner, off by default and 30 to 90 s a shape, is left off."""

    metric = "l2"
    LARGEST_K = 128

    def __init__(self, rows: Array) -> None:
        import flashlib

        self.knn = flashlib.flash_knn
        self.library = f"FlashLib {flashlib.__version__}"
        self.rows = rows

    def prepare(self, queries: Array) -> Array:
        return queries.to(self.rows.dtype)

    def search(self, queries: Array, k: int) -> Array:
        if k > self.LARGEST_K:
            raise ValueError(f"not run above k={self.LARGEST_K}, since its kernel holds each top k in registers")
        return self.knn(queries, self.rows, k, return_distances=False)  # distances would cost it a second kernel


class FaissGpu:
    """Faiss's flat index on a GPU."""

    metric = "dot"

    def __init__(self, rows: Array) -> None:
        import faiss
        import faiss.contrib.torch_utils  # makes the indexes take device tensors

        self.library = f"Faiss {faiss.__version__}"
        self.resources = faiss.StandardGpuResources()
        config = faiss.GpuIndexFlatConfig()
        config.useFloat16 = rows.element_size() == 2
        self.index: Any = faiss.GpuIndexFlatIP(self.resources, rows.shape[1], config)
        for chunk in rows.split(2**28 // rows.shape[1]):
            self.index.add(chunk.float())

    def prepare(self, queries: Array) -> Array:
        return queries

    def search(self, queries: Array, k: int) -> Array:
        return self.index.search(queries, k)[1]


def import_faiss() -> Any:
    """The OpenBLAS in Faiss's wheel is older than recent processors, and unless told picks a far slower kernel."""
    features = get_host_cpu_features()
    if features.get("avx2"):
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX" if features.get("avx512vl") else "Haswell")
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    import faiss

    return faiss


class FaissCpu:
    """Faiss's flat index on the CPU."""

    metric = "dot"

    def __init__(self, rows: Array) -> None:
        faiss = import_faiss()
        self.library = f"Faiss {faiss.__version__}"
        self.index: Any = faiss.IndexFlatIP(rows.shape[1])
        self.index.add(rows)

    def prepare(self, queries: Array) -> Array:
        return queries

    def search(self, queries: Array, k: int) -> Array:
        return self.index.search(queries, k)[1]


class NumpyScan:
    """A matrix product in blocks. The first block gives a threshold that few later scores pass."""

    metric = "dot"
    library = f"NumPy {np.__version__}"
    SCORES = 2**21  # held at a time, unless that would be fewer than 16,384 a query

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def prepare(self, queries: Array) -> Array:
        return queries

    def search(self, queries: Array, k: int) -> Array:
        batch = len(queries)
        if batch == 1:
            scores = self.rows @ queries[0]
            best = scores.argpartition(-k)[-k:]
            return best[scores[best].argsort()[::-1]][None]
        step = max(self.SCORES // batch, 16_384, k)
        buffer = np.empty((step, batch), np.float32)
        places, values = [], []
        for start in range(0, len(self.rows), step):
            block = self.rows[start : start + step]
            scores = np.matmul(block, queries.T, out=buffer[: len(block)])
            if start == 0:
                threshold = self._threshold(scores, k)
            passed = np.flatnonzero(scores >= threshold)
            places.append(passed + start * batch)
            values.append(scores.ravel()[passed])
        row, query = np.divmod(np.concatenate(places), batch)
        order = np.argsort(4.0 * query - np.concatenate(values))  # by query, then score: those of unit rows span 2
        firsts = np.searchsorted(query[order], np.arange(batch))
        return row[order[firsts[:, None] + np.arange(k)]]

    @staticmethod
    def _threshold(scores: Array, k: int) -> Array:
        """For each column, a score that k rows reach. Taking maxima of groups first spares most of the partition."""
        groups = min(16 * k, len(scores))
        maxima = scores[: len(scores) // groups * groups].reshape(-1, groups, scores.shape[1]).max(0)
        return np.partition(maxima, -k, axis=0)[-k]


PEERS: dict[str, dict[str, Callable[[Array], Peer]]] = {
    "cuda": {"torch": TorchScan, "flashlib": FlashLib, "faiss": FaissGpu},
    "cpu": {"faiss": FaissCpu, "numpy": NumpyScan},
}
