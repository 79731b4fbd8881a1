"""A drop-in for Faiss, over sluicedb's indexes: `import sluicedb.faiss as faiss`.

docs/faiss.md lists what is there and how it differs. The code is laid out as follows.

    flat, pq, ivf, idmap    the kinds of index
    base/                   what they share: searching (`index`), writing (`writes`) and `training`
    storage/                what an index holds: a version of a sluicedb index, and the ids of its rows
    io/                     Faiss's file format
    common/                 errors, checks of arguments, and stand-ins for what only Faiss has

Pickles from version 0.1.0 name classes by the modules at this level, so those modules must keep their names.
"""

# ruff: noqa: I001 (the lists of names are wrapped like `__all__`)
from typing import Any

from sluicedb.faiss import namespace
from sluicedb.faiss.base.index import Index, IndexFlatCodes, downcast_index
from sluicedb.faiss.clustering import Kmeans
from sluicedb.faiss.common.arguments import (
    METRIC_INNER_PRODUCT, METRIC_L2, OTHER_METRICS, Float16, Float32, Int8, UInt8,
)  # fmt: skip
from sluicedb.faiss.common.swig import swig_ptr, vector_to_array
from sluicedb.faiss.devices import (
    GpuIndex, clone_index, get_compile_options, get_num_gpus, index_cpu_to_all_gpus, index_cpu_to_gpus_list,
    omp_get_max_threads, omp_set_num_threads,
)  # fmt: skip
from sluicedb.faiss.distances import knn, knn_gpu, normalize_L2, pairwise_distances
from sluicedb.faiss.factory import ParameterSpace, index_factory
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io.reading import (
    IO_FLAG_MMAP, IO_FLAG_MMAP_IFC, IO_FLAG_ONDISK_SAME_DIR, IO_FLAG_PQ_SKIP_SDC_TABLE, IO_FLAG_READ_ONLY,
    IO_FLAG_SKIP_IVF_DATA, IO_FLAG_SKIP_PRECOMPUTE_TABLE, IO_FLAG_SKIP_STORAGE, deserialize_index, read_index,
)  # fmt: skip
from sluicedb.faiss.io.streams import (
    BufferedIOReader, BufferedIOWriter, IOReader, IOWriter, PyCallbackIOReader, PyCallbackIOWriter,
)  # fmt: skip
from sluicedb.faiss.io.writing import serialize_index, write_index
from sluicedb.faiss.ivf import (
    DirectMap, IndexIVF, IndexIVFFlat, IndexIVFPQ, extract_index_ivf, merge_into, try_extract_index_ivf,
)  # fmt: skip
from sluicedb.faiss.namespace import install
from sluicedb.faiss.parameters import (
    ClusteringInitMethod_AFK_MC2, ClusteringInitMethod_KMEANS_PLUS_PLUS, ClusteringInitMethod_RANDOM,
    ClusteringParameters, IVFPQSearchParameters, SearchParameters, SearchParametersIVF, SearchParametersPQ,
)  # fmt: skip
from sluicedb.faiss.pq import IndexPQ, ProductQuantizer
from sluicedb.faiss.selectors import (
    IDSelector, IDSelectorAll, IDSelectorAnd, IDSelectorArray, IDSelectorBatch, IDSelectorBitmap, IDSelectorNot,
    IDSelectorOr, IDSelectorRange, IDSelectorXOr, PyCallbackIDSelector,
)  # fmt: skip

# The version of Faiss that this module follows, since callers compare it to see what they may use.
FAISS_VERSION_MAJOR, FAISS_VERSION_MINOR, FAISS_VERSION_PATCH = 1, 16, 1
__version__ = f"{FAISS_VERSION_MAJOR}.{FAISS_VERSION_MINOR}.{FAISS_VERSION_PATCH}"

IVFSearchParameters, SearchParametersIVFPQ = SearchParametersIVF, IVFPQSearchParameters
vector_float_to_array = vector_to_array
globals().update(OTHER_METRICS)  # libraries build tables of these, though an index refuses them

__all__ = [
    "FAISS_VERSION_MAJOR", "FAISS_VERSION_MINOR", "FAISS_VERSION_PATCH", "IO_FLAG_MMAP", "IO_FLAG_MMAP_IFC",
    "IO_FLAG_ONDISK_SAME_DIR", "IO_FLAG_PQ_SKIP_SDC_TABLE", "IO_FLAG_READ_ONLY", "IO_FLAG_SKIP_IVF_DATA",
    "IO_FLAG_SKIP_PRECOMPUTE_TABLE", "IO_FLAG_SKIP_STORAGE", "METRIC_INNER_PRODUCT", "METRIC_L2", "BufferedIOReader",
    "BufferedIOWriter", "ClusteringInitMethod_AFK_MC2", "ClusteringInitMethod_KMEANS_PLUS_PLUS",
    "ClusteringInitMethod_RANDOM", "ClusteringParameters", "DirectMap", "Float16", "Float32", "GpuIndex", "IDSelector",
    "IDSelectorAll", "IDSelectorAnd", "IDSelectorArray", "IDSelectorBatch", "IDSelectorBitmap", "IDSelectorNot",
    "IDSelectorOr", "IDSelectorRange", "IDSelectorXOr", "IOReader", "IOWriter", "IVFPQSearchParameters",
    "IVFSearchParameters", "Index", "IndexFlat", "IndexFlatCodes", "IndexFlatIP", "IndexFlatL2", "IndexIDMap",
    "IndexIDMap2", "IndexIVF", "IndexIVFFlat", "IndexIVFPQ", "IndexPQ", "Int8", "Kmeans", "ParameterSpace",
    "ProductQuantizer", "PyCallbackIDSelector", "PyCallbackIOReader", "PyCallbackIOWriter", "SearchParameters",
    "SearchParametersIVF", "SearchParametersIVFPQ", "SearchParametersPQ", "UInt8", "clone_index", "deserialize_index",
    "downcast_index", "extract_index_ivf", "get_compile_options", "get_num_gpus", "index_cpu_to_all_gpus",
    "index_cpu_to_gpus_list", "index_factory", "install", "knn", "knn_gpu", "merge_into", "normalize_L2",
    "omp_get_max_threads", "omp_set_num_threads", "pairwise_distances", "read_index", "serialize_index", "swig_ptr",
    "try_extract_index_ivf", "vector_float_to_array", "vector_to_array", "write_index",
]  # fmt: skip

# Which other names exist depends on whether there is a GPU, and finding that out may import torch. So they, and the
# full list of names, are looked up only when they are asked for.
_DEFINED = [*globals().pop("__all__"), *OTHER_METRICS]

for _name in _DEFINED:  # so that a pickle names this package, and not the module that a class is written in
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__


def __getattr__(name: str) -> Any:
    return namespace.look_up(name, _DEFINED)


def __dir__() -> list[str]:
    return [*namespace.public_names(_DEFINED), "__version__"]
