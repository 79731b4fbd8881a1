"""A drop-in for Faiss, over sluicedb's indexes: `import sluicedb.faiss as faiss`. docs/faiss.md has the differences."""

from typing import TYPE_CHECKING

from sluicedb.faiss import absent
from sluicedb.faiss.arguments import METRIC_INNER_PRODUCT, METRIC_L2, OTHER_METRICS
from sluicedb.faiss.brute import knn, knn_gpu, normalize_L2, pairwise_distances
from sluicedb.faiss.clustering import Kmeans
from sluicedb.faiss.devices import (
    INDICES_32_BIT,
    INDICES_64_BIT,
    INDICES_CPU,
    GpuClonerOptions,
    GpuIndex,
    GpuIndexFlat,
    GpuIndexFlatIP,
    GpuIndexFlatL2,
    GpuIndexIVF,
    GpuIndexIVFFlat,
    GpuIndexIVFPQ,
    StandardGpuResources,
    clone_index,
    get_num_gpus,
    index_cpu_to_all_gpus,
    index_cpu_to_gpu,
    index_cpu_to_gpus_list,
    index_gpu_to_cpu,
)
from sluicedb.faiss.factory import index_factory
from sluicedb.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from sluicedb.faiss.idmap import IndexIDMap, IndexIDMap2
from sluicedb.faiss.index import Index
from sluicedb.faiss.index import checked as downcast_index
from sluicedb.faiss.installing import install
from sluicedb.faiss.ivf import DirectMap, IndexIVF, IndexIVFFlat, IndexIVFPQ, extract_index_ivf, try_extract_index_ivf
from sluicedb.faiss.omp import omp_get_max_threads, omp_set_num_threads
from sluicedb.faiss.parameters import (
    ClusteringParameters,
    ParameterSpace,
    SearchParameters,
    SearchParametersIVF,
    SearchParametersPQ,
)
from sluicedb.faiss.pq import IndexPQ, ProductQuantizer
from sluicedb.faiss.reading import (
    IO_FLAG_MMAP,
    IO_FLAG_MMAP_IFC,
    IO_FLAG_ONDISK_SAME_DIR,
    IO_FLAG_READ_ONLY,
    deserialize_index,
    read_index,
)
from sluicedb.faiss.selectors import (
    IDSelector,
    IDSelectorAll,
    IDSelectorAnd,
    IDSelectorArray,
    IDSelectorBatch,
    IDSelectorBitmap,
    IDSelectorNot,
    IDSelectorOr,
    IDSelectorRange,
    IDSelectorXOr,
    PyCallbackIDSelector,
)
from sluicedb.faiss.streams import BufferedIOReader, BufferedIOWriter, PyCallbackIOReader, PyCallbackIOWriter
from sluicedb.faiss.vectors import swig_ptr, vector_to_array
from sluicedb.faiss.writing import serialize_index, write_index

__version__ = "1.16.1"  # the Faiss that this follows, since callers compare it to see what they may use

GpuMultipleClonerOptions = GpuIndexFlatConfig = GpuIndexIVFFlatConfig = GpuIndexIVFPQConfig = GpuClonerOptions
GpuParameterSpace = ParameterSpace
SearchParametersIVFPQ = IVFPQSearchParameters = SearchParametersIVF
globals().update(OTHER_METRICS)  # callers keep tables of these; an index refuses them

__all__ = [
    "INDICES_32_BIT",
    "INDICES_64_BIT",
    "INDICES_CPU",
    "IO_FLAG_MMAP",
    "IO_FLAG_MMAP_IFC",
    "IO_FLAG_ONDISK_SAME_DIR",
    "IO_FLAG_READ_ONLY",
    "METRIC_INNER_PRODUCT",
    "METRIC_L2",
    "BufferedIOReader",
    "BufferedIOWriter",
    "ClusteringParameters",
    "DirectMap",
    "GpuClonerOptions",
    "GpuIndex",
    "GpuIndexFlat",
    "GpuIndexFlatConfig",
    "GpuIndexFlatIP",
    "GpuIndexFlatL2",
    "GpuIndexIVF",
    "GpuIndexIVFFlat",
    "GpuIndexIVFFlatConfig",
    "GpuIndexIVFPQ",
    "GpuIndexIVFPQConfig",
    "GpuMultipleClonerOptions",
    "GpuParameterSpace",
    "IDSelector",
    "IDSelectorAll",
    "IDSelectorAnd",
    "IDSelectorArray",
    "IDSelectorBatch",
    "IDSelectorBitmap",
    "IDSelectorNot",
    "IDSelectorOr",
    "IDSelectorRange",
    "IDSelectorXOr",
    "IVFPQSearchParameters",
    "Index",
    "IndexFlat",
    "IndexFlatIP",
    "IndexFlatL2",
    "IndexIDMap",
    "IndexIDMap2",
    "IndexIVF",
    "IndexIVFFlat",
    "IndexIVFPQ",
    "IndexPQ",
    "Kmeans",
    "ParameterSpace",
    "ProductQuantizer",
    "PyCallbackIDSelector",
    "PyCallbackIOReader",
    "PyCallbackIOWriter",
    "SearchParameters",
    "SearchParametersIVF",
    "SearchParametersIVFPQ",
    "SearchParametersPQ",
    "StandardGpuResources",
    "clone_index",
    "deserialize_index",
    "downcast_index",
    "extract_index_ivf",
    "get_num_gpus",
    "index_cpu_to_all_gpus",
    "index_cpu_to_gpu",
    "index_cpu_to_gpus_list",
    "index_factory",
    "index_gpu_to_cpu",
    "install",
    "knn",
    "knn_gpu",
    "normalize_L2",
    "omp_get_max_threads",
    "omp_set_num_threads",
    "pairwise_distances",
    "read_index",
    "serialize_index",
    "swig_ptr",
    "try_extract_index_ivf",
    "vector_to_array",
    "write_index",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__ = absent.attribute
