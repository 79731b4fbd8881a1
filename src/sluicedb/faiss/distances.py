"""Distances, nearest neighbours and normalisation of plain arrays, with no index to keep."""

import sys

import numpy as np

from sluicedb.backends import normalise_on_cpu
from sluicedb.core import checks, memory
from sluicedb.core.arrays import Array, dtype_name, is_tensor
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.types import ArrayOrTensor, VectorsLike
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.mapped import StoredSketches, snapshot_from_sketches
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.arguments import METRIC_L2, METRIC_NAMES, check_on_host
from sluicedb.faiss.devices import StandardGpuResources, device_name
from sluicedb.faiss.flat import IndexFlat
from sluicedb.faiss.storage.id_table import IdTable
from sluicedb.faiss.storage.subsets import store_in_place
from sluicedb.faiss.storage.version import FaissVersion
from sluicedb.host.buffers import as_float32

MIN_QUERIES_TO_SKETCH = 160  # for fewer, a copy of the rows and its sketches would cost more than they save


def knn(
    xq: VectorsLike, xb: VectorsLike, k: int, metric: int = METRIC_L2, metric_arg: float = 0.0
) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Find the exact k nearest rows of one array to each row of another, on the CPU.

    Parameters
    ----------
    xq : array of shape (nq, d)
        The queries.
    xb : array of shape (nb, d)
        The rows to search.
    k : int
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}
    metric_arg : float
        Has no effect.

    Returns
    -------
    D, I : array of shape (nq, k)
        Distances and row numbers, as `Index.search` gives them.

    Raises
    ------
    ValueError
        If the shapes do not fit, or a row of `xb` has NaN, infinity or a norm above 1e18.
    """
    return _temporary_index(xq, xb, metric, "cpu").search(xq, k)


def knn_gpu(
    res: StandardGpuResources | None,
    xq: VectorsLike,
    xb: VectorsLike,
    k: int,
    D: ArrayOrTensor | None = None,
    I: ArrayOrTensor | None = None,  # noqa: E741
    metric: int = METRIC_L2,
    device: int | str = -1,
    use_cuvs: bool = False,
) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """`knn` on a GPU.

    Parameters
    ----------
    res, use_cuvs
        Not used.
    xq, xb, k, metric
        As for `knn`.
    D, I : array of shape (nq, k), optional
        A float32 and an int64 array to put the results in.
    device : int or str
        A GPU's number or a device's name. By default, the GPU that holds `xb`, or else the current one.

    Returns
    -------
    D, I : array of shape (nq, k)

    Raises
    ------
    RuntimeError
        If there is no such GPU.
    ValueError
        As `knn` does.
    """
    if device == -1:
        device = str(getattr(xb, "device", "")) if getattr(xb, "is_cuda", False) else "cuda"
    return _temporary_index(xq, xb, metric, device_name(device)).search(xq, k, D=D, I=I)


def pairwise_distances(
    xq: VectorsLike, xb: VectorsLike, metric: int = METRIC_L2, metric_arg: float = 0.0
) -> ArrayOrTensor:
    """Score every row of one array against every row of another, on the CPU.

    Parameters
    ----------
    xq : array of shape (nq, d)
    xb : array of shape (nb, d)
    metric : {METRIC_L2, METRIC_INNER_PRODUCT}
    metric_arg : float
        Has no effect.

    Returns
    -------
    array of float32, of shape (nq, nb)
        Squared distances or inner products, summed in float32.

    Raises
    ------
    ValueError
        If the shapes do not fit, or a row has NaN, infinity or a norm above 1e18.
    MemoryError
        If the result would not fit in free memory.
    """
    queries = arguments.matrix(xq, None, "xq")
    rows = arguments.matrix(xb, checks.dimension(queries.shape[1]), "xb")
    count, d = rows.shape
    spec = VectorSpec(d, METRIC_NAMES[arguments.metric_type(metric)], "float32")
    advice = "pass fewer rows of xq at a time, or use knn"
    memory.require(4 * len(queries) * count, f"{len(queries):,} x {count:,} distances", advice)
    check_on_host(queries, "xq")
    vectors, squares = check_on_host(rows, "xb")
    norms = np.sqrt(squares).astype(np.float32)
    no_sketches = StoredSketches(norms, centre=np.zeros(d), centre_norm=0.0, bias=norms[:0], sketches={})
    return snapshot_from_sketches(vectors, spec, no_sketches).scores(queries)


def normalize_L2(x: ArrayOrTensor) -> None:
    """Scale each row to length 1, in place. Rows of zeros stay as they are.

    Parameters
    ----------
    x : ndarray or tensor of float32, of shape (n, d)

    Raises
    ------
    TypeError
        If `x` is not a float32 array.
    ValueError
        If it is read-only, or not two-dimensional.
    """
    if isinstance(x, np.ndarray) and x.dtype == np.float32:
        normalise_on_cpu(rows := as_float32(arguments.matrix(x, None)))
        if not x.flags.carray:  # so `rows` is a copy
            if not x.flags.writeable:
                raise InputError("normalize_L2 works in place, but x is read-only; pass a copy")
            x[...] = rows
    elif is_tensor(x) and dtype_name(x.dtype) == "float32":
        tensor: Array = x
        norms = arguments.matrix(x, None).norm(dim=1, keepdim=True, dtype=sys.modules["torch"].float64)
        tensor.div_(norms.masked_fill_(~(norms > 0), 1))
    else:
        got = dtype_name(x.dtype) if hasattr(x, "dtype") else type(x).__name__
        raise InputTypeError(f"normalize_L2 works in place, so x must be a float32 array, not {got}")


def _temporary_index(xq: VectorsLike, xb: VectorsLike, metric: int, device: str) -> Index:
    """An index of `xb` that suits one search for `xq`."""
    count, d = arguments.matrix(xq, None, "xq").shape
    rows = arguments.matrix(xb, d, "xb")
    if device == "cpu" and count < MIN_QUERIES_TO_SKETCH:
        return _InPlaceIndex(rows, metric)
    index = IndexFlat(d, metric)._copy(device)
    index.add(rows)
    return index


class _InPlaceIndex(IndexFlat):
    """Treats the caller's rows as a single inverted list, so they are searched without being copied."""

    __slots__ = ()

    def __init__(self, rows: Array, metric: int) -> None:
        self._init_state(rows.shape[1], metric)
        store = store_in_place(rows, METRIC_NAMES[self.metric_type], "xb")
        self._publish(FaissVersion(self.metric_type, store, IdTable(len(rows))))
