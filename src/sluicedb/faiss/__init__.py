"""A drop-in for Faiss, over sluicedb's indexes: `import sluicedb.faiss as faiss`.

docs/faiss.md lists what is there and how it differs. The code is laid out as follows.

    flat, pq, ivf, scalar_quantizer, coded/    the indexes that hold vectors
    idmap, hnsw, wrappers/, transforms/        those that wrap others, and what they apply
    binary/     the indexes of packed bits
    base/       what they share: the public methods (`index`), and the `hooks` that `stored` and `wrapper` implement
    kinds/      the registry: each kind's factory string, reader and writer, for `factory` and `files`
    storage/    what an index holds: a version of a sluicedb index, and the ids of its rows
    io/         the fields of Faiss's files, and streams
    common/     errors, checks of arguments, and placeholders for what only Faiss has

Pickles from version 0.1.0 name classes by the modules at this level, so those modules must keep their names.
"""

# ruff: noqa: I001 (the lists of names are wrapped like `__all__`)
import sys
import warnings
from importlib import import_module
from typing import Any

from sluicedb.backends import choose
from sluicedb.faiss import devices
from sluicedb.faiss.base.index import FileCodec, Index, downcast_index
from sluicedb.faiss.base.stored import IndexFlatCodes
from sluicedb.faiss.binary.files import (
    deserialize_index_binary, index_binary_factory, read_index_binary, serialize_index_binary, write_index_binary,
)  # fmt: skip
from sluicedb.faiss.binary.indexes import (
    BinaryCodec, IndexBinary, IndexBinaryFlat, IndexBinaryHNSW, IndexBinaryIDMap, IndexBinaryIDMap2, IndexBinaryIVF,
    clone_binary_index, downcast_IndexBinary,
)  # fmt: skip
from sluicedb.faiss.clustering import Clustering, ClusteringIterationStats, Kmeans
from sluicedb.faiss.coded.fast_scan import IndexIVFPQFastScan, IndexPQFastScan
from sluicedb.faiss.coded.ivf_scalar import IndexIVFScalarQuantizer
from sluicedb.faiss.common import unsupported
from sluicedb.faiss.common.arguments import (
    METRIC_INNER_PRODUCT, METRIC_L2, OTHER_METRICS, Float16, Float32, Int8, UInt8,
)  # fmt: skip
from sluicedb.faiss.common.errors import NoGpuError, UnknownNameError
from sluicedb.faiss.common.swig import copy_array_to_vector, swig_ptr, vector_to_array
from sluicedb.faiss.devices import (
    GpuIndex, clone_index, get_compile_options, get_num_gpus, index_cpu_to_all_gpus, index_cpu_to_gpus_list,
    omp_get_max_threads, omp_set_num_threads,
)  # fmt: skip
from sluicedb.faiss.distances import knn, knn_gpu, normalize_L2, pairwise_distances
from sluicedb.faiss.factory import ParameterSpace, index_factory
from sluicedb.faiss.files import (
    IO_FLAG_MMAP, IO_FLAG_MMAP_IFC, IO_FLAG_ONDISK_SAME_DIR, IO_FLAG_PQ_SKIP_SDC_TABLE, IO_FLAG_READ_ONLY,
    IO_FLAG_SKIP_IVF_DATA, IO_FLAG_SKIP_PRECOMPUTE_TABLE, IO_FLAG_SKIP_STORAGE, deserialize_index, read_VectorTransform,
    read_index, serialize_index, write_VectorTransform, write_index,
)  # fmt: skip
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.hnsw import HNSW, IndexHNSW, IndexHNSWFlat, IndexHNSWPQ, IndexHNSWSQ
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.io.streams import (
    BufferedIOReader, BufferedIOWriter, IOReader, IOWriter, PyCallbackIOReader, PyCallbackIOWriter, VectorIOReader,
    VectorIOWriter,
)  # fmt: skip
from sluicedb.faiss.ivf import IndexIVFFlat, IndexIVFPQ, extract_index_ivf, merge_into, try_extract_index_ivf
from sluicedb.faiss.ivf_base import DirectMap, IndexIVF
from sluicedb.faiss.parameters import (
    ClusteringInitMethod_AFK_MC2, ClusteringInitMethod_KMEANS_PLUS_PLUS, ClusteringInitMethod_RANDOM,
    ClusteringParameters, IVFPQSearchParameters, IndexRefineSearchParameters, SearchParameters, SearchParametersHNSW,
    SearchParametersIVF, SearchParametersPQ, SearchParametersPreTransform,
)  # fmt: skip
from sluicedb.faiss.pq import IndexPQ, ProductQuantizer
from sluicedb.faiss.results import ResultHeap, merge_knn_results
from sluicedb.faiss.scalar_quantizer import IndexScalarQuantizer, ScalarQuantizer
from sluicedb.faiss.selectors import (
    IDSelector, IDSelectorAll, IDSelectorAnd, IDSelectorArray, IDSelectorBatch, IDSelectorBitmap, IDSelectorNot,
    IDSelectorOr, IDSelectorRange, IDSelectorXOr, PyCallbackIDSelector,
)  # fmt: skip
from sluicedb.faiss.transforms.basic import (
    CenteringTransform, NormalizationTransform, RemapDimensionsTransform, VectorTransform, downcast_VectorTransform,
)  # fmt: skip
from sluicedb.faiss.transforms.linear import LinearTransform, OPQMatrix, PCAMatrix, RandomRotationMatrix
from sluicedb.faiss.wrappers.pre_transform import IndexPreTransform
from sluicedb.faiss.wrappers.refine import IndexRefine, IndexRefineFlat
from sluicedb.faiss.wrappers.shards import IndexReplicas, IndexShards

# The version of Faiss that this module follows, since callers compare it to see what they may use.
FAISS_VERSION_MAJOR, FAISS_VERSION_MINOR, FAISS_VERSION_PATCH = 1, 16, 1
__version__ = f"{FAISS_VERSION_MAJOR}.{FAISS_VERSION_MINOR}.{FAISS_VERSION_PATCH}"

IVFSearchParameters, SearchParametersIVFPQ = SearchParametersIVF, IVFPQSearchParameters
vector_float_to_array = vector_to_array
FileCodec.serialize, FileCodec.deserialize = serialize_index, deserialize_index
BinaryCodec.serialize, BinaryCodec.deserialize = serialize_index_binary, deserialize_index_binary
globals().update(OTHER_METRICS)  # libraries build tables of these, though an index refuses them

__all__ = [
    "FAISS_VERSION_MAJOR", "FAISS_VERSION_MINOR", "FAISS_VERSION_PATCH", "HNSW", "IO_FLAG_MMAP", "IO_FLAG_MMAP_IFC",
    "IO_FLAG_ONDISK_SAME_DIR", "IO_FLAG_PQ_SKIP_SDC_TABLE", "IO_FLAG_READ_ONLY", "IO_FLAG_SKIP_IVF_DATA",
    "IO_FLAG_SKIP_PRECOMPUTE_TABLE", "IO_FLAG_SKIP_STORAGE", "METRIC_INNER_PRODUCT", "METRIC_L2", "BufferedIOReader",
    "BufferedIOWriter", "CenteringTransform", "Clustering", "ClusteringInitMethod_AFK_MC2",
    "ClusteringInitMethod_KMEANS_PLUS_PLUS", "ClusteringInitMethod_RANDOM", "ClusteringIterationStats",
    "ClusteringParameters", "DirectMap", "Float16", "Float32", "GpuIndex", "IDSelector", "IDSelectorAll",
    "IDSelectorAnd", "IDSelectorArray", "IDSelectorBatch", "IDSelectorBitmap", "IDSelectorNot", "IDSelectorOr",
    "IDSelectorRange", "IDSelectorXOr", "IOReader", "IOWriter", "IVFPQSearchParameters", "IVFSearchParameters", "Index",
    "IndexBinary", "IndexBinaryFlat", "IndexBinaryHNSW", "IndexBinaryIDMap", "IndexBinaryIDMap2", "IndexBinaryIVF",
    "IndexFlat", "IndexFlatCodes", "IndexFlatIP", "IndexFlatL2", "IndexHNSW", "IndexHNSWFlat", "IndexHNSWPQ",
    "IndexHNSWSQ", "IndexIDMap", "IndexIDMap2", "IndexIVF", "IndexIVFFlat", "IndexIVFPQ", "IndexIVFPQFastScan",
    "IndexIVFScalarQuantizer", "IndexPQ", "IndexPQFastScan", "IndexPreTransform", "IndexRefine", "IndexRefineFlat",
    "IndexRefineSearchParameters", "IndexReplicas", "IndexScalarQuantizer", "IndexShards", "Int8", "Kmeans",
    "LinearTransform", "NormalizationTransform", "OPQMatrix", "PCAMatrix", "ParameterSpace", "ProductQuantizer",
    "PyCallbackIDSelector", "PyCallbackIOReader", "PyCallbackIOWriter", "RandomRotationMatrix",
    "RemapDimensionsTransform", "ResultHeap", "ScalarQuantizer", "SearchParameters", "SearchParametersHNSW",
    "SearchParametersIVF", "SearchParametersIVFPQ", "SearchParametersPQ", "SearchParametersPreTransform", "UInt8",
    "VectorIOReader", "VectorIOWriter", "VectorTransform", "clone_binary_index", "clone_index", "copy_array_to_vector",
    "deserialize_index", "deserialize_index_binary", "downcast_IndexBinary", "downcast_VectorTransform",
    "downcast_index", "extract_index_ivf", "get_compile_options", "get_num_gpus", "index_binary_factory",
    "index_cpu_to_all_gpus", "index_cpu_to_gpus_list", "index_factory", "install", "knn", "knn_gpu", "merge_into",
    "merge_knn_results", "normalize_L2", "omp_get_max_threads", "omp_set_num_threads", "pairwise_distances",
    "read_VectorTransform", "read_index", "read_index_binary", "serialize_index", "serialize_index_binary", "swig_ptr",
    "try_extract_index_ivf", "vector_float_to_array", "vector_to_array", "write_VectorTransform", "write_index",
    "write_index_binary",
]  # fmt: skip

# Programs test for these with `hasattr` to learn whether Faiss has a GPU, so they exist only where there is one.
# GpuIndex is always there, because it serves only in `isinstance`.
GPU_NAMES = frozenset([
    "GpuClonerOptions", "GpuIndexFlat", "GpuIndexFlatConfig", "GpuIndexFlatIP", "GpuIndexFlatL2", "GpuIndexIVF",
    "GpuIndexIVFFlat", "GpuIndexIVFFlatConfig", "GpuIndexIVFPQ", "GpuIndexIVFPQConfig", "GpuIndexIVFScalarQuantizer",
    "GpuIndexIVFScalarQuantizerConfig", "GpuMultipleClonerOptions", "GpuParameterSpace", "INDICES_32_BIT",
    "INDICES_64_BIT", "INDICES_CPU", "INDICES_IVF", "StandardGpuResources", "index_cpu_to_gpu", "index_gpu_to_cpu",
])  # fmt: skip
GPU_PLACEHOLDER_NAMES = frozenset([
    "GpuIndexBinaryFlat", "GpuResourcesVector", "index_cpu_to_gpu_multiple",
    "index_cpu_to_gpu_multiple_py",
])  # fmt: skip
# Faiss's submodules, from which libraries import and which its pickles name. Each is `sluicedb.faiss` itself.
SUBMODULES = (
    "array_conversions", "extra_wrappers", "gpu_wrappers", "loader", "swigfaiss", "swigfaiss_avx2", "swigfaiss_avx512",
    "swigfaiss_avx512_spr", "swigfaiss_sve",
)  # fmt: skip

# Which other names exist depends on whether there is a GPU, and finding that out may import torch. So they, and the
# full list of names, are looked up only when they are asked for.
_DEFINED = [*globals().pop("__all__"), *OTHER_METRICS]

for _name in _DEFINED:  # so that a pickle names this package, and not the module that a class is written in
    if isinstance(globals().get(_name), type):
        globals()[_name].__module__ = __name__


def __getattr__(name: str) -> Any:
    """Look up the placeholders, the names for GPUs and the submodules."""
    if name in unsupported.PLACEHOLDER_NAMES:
        return unsupported.placeholder(name)
    if name in GPU_NAMES or name in GPU_PLACEHOLDER_NAMES:
        if not devices.get_num_gpus():
            raise NoGpuError(
                f"sluicedb.faiss has {name} only where there is a GPU, and {choose('auto')[1].reason}; "
                "test get_num_gpus() first"
            )
        return getattr(devices, name) if name in GPU_NAMES else unsupported.placeholder(name)
    if name in SUBMODULES:
        return sys.modules[__name__]
    if name == "contrib":
        return import_module(f"{__name__}.contrib")
    if name == "__all__":
        return [public for public in __dir__() if public != "__version__"]
    raise UnknownNameError(str(unsupported.error(name, name)))


def __dir__() -> list[str]:
    for_gpus = GPU_NAMES | GPU_PLACEHOLDER_NAMES if devices.get_num_gpus() else ()
    return sorted({*_DEFINED, *unsupported.PLACEHOLDER_NAMES, *for_gpus, "__version__"})


def install() -> None:
    """Make `import faiss` give `sluicedb.faiss` for the rest of this process. Nothing on disk changes.

    Call it before anything imports Faiss itself. It gives a RuntimeWarning otherwise.
    """
    package = sys.modules[__name__]
    if sys.modules.get("faiss") not in (None, package):
        warnings.warn(
            "Faiss itself was imported before sluicedb.faiss.install(). Code that imported it keeps it, "
            "and indexes of one do not work with functions of the other.",
            RuntimeWarning,
            stacklevel=2,
        )
    sys.modules.update({"faiss": package, "faiss.contrib": package.contrib})
    sys.modules.update({f"faiss.{name}": package for name in SUBMODULES})
    sys.modules.update({f"faiss.contrib.{name}": getattr(package.contrib, name) for name in package.contrib.MODULES})
