"""Searches of plain arrays, with no index to keep."""

from typing import Any

import numpy as np

from sluicedb import bounds, checks
from sluicedb.arrays import Array, is_tensor
from sluicedb.backends import choose
from sluicedb.backends.cpu.memory import as_float32
from sluicedb.backends.protocol import Form
from sluicedb.dense import placement
from sluicedb.dense.planner import Planner
from sluicedb.dense.snapshot import Snapshot
from sluicedb.dense.state import State
from sluicedb.faiss import arguments
from sluicedb.faiss.arguments import METRIC_L2, METRICS
from sluicedb.faiss.contents import Contents
from sluicedb.faiss.devices import device_name
from sluicedb.faiss.flat import FlatStore, IndexFlat
from sluicedb.faiss.labels import Labels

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
    return _borrowed(rows, METRICS[arguments.metric_type(metric)]).scores(queries)


def _index(xq: Any, xb: Any, metric: int, device: str) -> IndexFlat:
    """An index for one search. For a few queries, a copy of xb and its sketches would cost more than they save."""
    count, d = arguments.matrix(xq, None, "xq").shape
    rows, index = arguments.matrix(xb, d, "xb"), IndexFlat(d, metric)
    if device == "cpu" and count < WORTH_SKETCHING:
        index._contents = Contents(FlatStore(_borrowed(rows, METRICS[metric])), Labels(len(rows)))
    else:
        index = index._copy(device)
        index.add(rows)
    return index


def _borrowed(rows: Array, metric: str) -> Snapshot:
    (backend, device), (count, d) = choose("cpu"), rows.shape
    table = placement.allocate(backend, Form(d, metric, "float32"), count, "device", as_float32(rows))
    squares = backend.squares(table.vectors)
    good = bounds.acceptable(squares, False)
    if not good.all():
        raise ValueError(f"xb[{good.argmin()}] {checks.fault(rows[int(good.argmin())], 'float32', metric)}")
    table.norms[:count], table.rows[:count] = np.sqrt(squares), np.arange(count)
    return Snapshot(State(backend, table, Planner(backend, table), slots=count, row_count=count), device)
