"""Functions of plain arrays, with no index to keep."""

import functools
import math
import sys
from typing import Any

import numpy as np

from sluicedb.backends import choose, normalise_on_cpu
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, dtype_name, is_tensor
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import placement
from sluicedb.dense.index import Snapshot
from sluicedb.dense.planner import Planner
from sluicedb.dense.version import DenseVersion
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.writes import StoredIndex
from sluicedb.faiss.common import arguments, bad_vectors
from sluicedb.faiss.common.arguments import METRIC_L2, METRICS
from sluicedb.faiss.devices import device_name
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.storage.coded_store import CodedStore
from sluicedb.faiss.storage.id_table import Labels
from sluicedb.faiss.storage.version import Contents
from sluicedb.host.buffers import as_float32
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser

WORTH_SKETCHING = 160  # queries


def knn(xq: Any, xb: Any, k: int, metric: int = METRIC_L2, metric_arg: float = 0.0) -> tuple[Array, Array]:
    """The exact k nearest rows of xb for each row of xq, as `IndexFlat.search` gives them."""
    return _index(xq, xb, metric, "cpu").search(xq, k)


def knn_gpu(
    res: object, xq: Any, xb: Any, k: int, D: Array = None, I: Array = None, metric: int = METRIC_L2,  # noqa: E741
    device: int | str = -1, use_cuvs: bool = False,
) -> tuple[Array, Array]:  # fmt: skip
    """`knn` on a GPU: by default the one that holds xb, or else the current one."""
    if device == -1:
        device = str(xb.device) if is_tensor(xb) and xb.is_cuda else "cuda"
    return _index(xq, xb, metric, device_name(device)).search(xq, k, D=D, I=I)


def pairwise_distances(xq: Any, xb: Any, metric: int = METRIC_L2, metric_arg: float = 0.0) -> Array:
    """Squared distances or inner products, [len(xq), len(xb)], summed in float32."""
    queries = arguments.matrix(xq, None, "xq")
    rows = arguments.matrix(xb, checks.dimension(queries.shape[1]), "xb")
    (backend, device), (count, d), name = choose("cpu"), rows.shape, METRICS[arguments.metric_type(metric)]
    size, what = 4 * len(queries) * count, f"{len(queries):,} x {count:,} distances"
    memory.require(size, what, "pass fewer rows of xq at a time, or use knn")
    bad_vectors.measured(queries, "xq")
    narrow, squares = bad_vectors.measured(rows, "xb")
    table = placement.allocate(backend, VectorSpec(d, name, "float32"), count, "device", narrow)
    table.norms[:count], table.rows[:count] = np.sqrt(squares), np.arange(count)
    return Snapshot(DenseVersion(backend, table, Planner(backend, table), slots=count, row_count=count), device).scores(
        queries
    )


def normalize_L2(x: Array) -> None:
    """Scale each row of a float32 array to length 1, in place. Zero rows stay zero."""
    if is_tensor(x) and dtype_name(x.dtype) == "float32":
        arguments.matrix(x, None)
        norms = x.norm(dim=1, keepdim=True, dtype=sys.modules["torch"].float64)
        x.div_(norms.masked_fill_(~(norms > 0), 1))
    elif isinstance(x, np.ndarray) and x.dtype == np.float32:
        rows = as_float32(arguments.matrix(x, None))
        normalise_on_cpu(rows)
        if not x.flags.carray:
            x[...] = rows
    else:
        got = dtype_name(x.dtype) if hasattr(x, "dtype") else type(x).__name__
        raise TypeError(f"normalize_L2 works in place, so x must be a float32 array, not {got}")


def _index(xq: Any, xb: Any, metric: int, device: str) -> Index:
    """An index for one search. For a few queries, a copy of xb and its sketches would cost more than they save."""
    count, d = arguments.matrix(xq, None, "xq").shape
    rows = arguments.matrix(xb, d, "xb")
    if device == "cpu" and count < WORTH_SKETCHING:
        return _InPlace(rows, metric)
    index = IndexFlat(d, metric)._copy(device)
    index.add(rows)
    return index


class _InPlace(StoredIndex):
    """Rows as one inverted list, searched where they lie."""

    __slots__ = ()

    def __init__(self, rows: Array, metric: int) -> None:
        self._create(rows.shape[1], metric)
        narrow, squares = bad_vectors.measured(rows, "xb")
        longest = math.sqrt(squares.max(initial=0))
        lists = InvertedLists.wrap_vectors(_one_list(self._d, METRICS[self._metric]), narrow, longest)
        self._contents = Contents(CodedStore(lists, []), Labels(len(rows)))


@functools.lru_cache(8)
def _one_list(d: int, metric: str) -> Coder:
    return Coder(choose("cpu")[0], Quantiser(metric, np.zeros((1, d), np.float32), None))
