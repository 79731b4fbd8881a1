"""What Faiss has and this module does not: placeholders for those names, and errors that name an alternative."""

import functools
import re
from typing import NoReturn

from sluicedb.faiss.common.errors import UnsupportedError

_SCOPE = "It has IndexFlat, IndexIVFFlat, IndexPQ, IndexIVFPQ and IndexIDMap, under L2 and inner product"

# Each pattern covers a family's names, factory strings and file tags. The first match counts.
_ALTERNATIVES = {
    "[Bb]inary|^IB|^B(Flat|IVF|HNSW|Hash)|LSH|^IxHe$|hamming": (
        "Unpack the bits to 0 and 1 and use IndexFlatL2, whose distance is then the Hamming distance"
    ),
    "HNSW|NSG|NNDescent|Cagra|PiPNN|^IHN|^INS|^INN": (
        "Use IndexFlat, which here is exact without reading every vector, or IndexIVFFlat for approximate search"
    ),
    r"Refine|RFlat|IVFPQR|PQ\d+\+\d|^IxRF$|^I[vw]QR$": "Use sluicedb.IVFPQ, which rescores its hits exactly by default",
    r"FastScan|\dfs|^IPfs$|^IwPf$": "Use IndexPQ or IndexIVFPQ with nbits=4, such as 'IVF1024,PQ32x4'",
    "L2norm|Normalization": "Call normalize_L2 on the vectors and the queries, or use sluicedb.Index(metric='cosine')",
    "OPQ|PCA|ITQ|Transform|Rotation|^RR|^Pad|^IxPT$": (
        "Transform the vectors and the queries first, say with scikit-learn's PCA, and use IndexIVFPQ or IndexFlat"
    ),
    r"RaBitQ|Residual|Additive|LocalSearch|^(P?RQ|P?LSQ)\d": "Use IndexPQ or IndexIVFPQ",
    "ScalarQuantizer|^SQ|^IxSQ$|^IwS[qQ]$": (
        "Use sluicedb.Index(dtype='float16') for half the memory, or IndexPQ(d, d, 8) for a byte a component"
    ),
    "MultiIndex|^IMI|Dedup|^IwFd$|^Imiq$": "Use IndexIVFFlat or IndexIVFPQ with a flat quantizer",
    "Shards|Replicas|Proxy": "Use sluicedb.cluster.ShardedIndex",
    "OnDisk|ondisk|^ilod$": "Use sluicedb.Index(vectors_on='disk') for a corpus larger than memory",
    "^(IvFl|IvFL|IvPQ|IxPQ|IxPo)$": "That is a format of early Faiss: read it and write it again with a recent Faiss",
    "^METRIC_": "Use METRIC_L2 or METRIC_INNER_PRODUCT; for cosine, call normalize_L2 first",
    "Clustering|^SuperK": "Use Kmeans",
    "^(Mapped)?FileIO": "Pass the path to read_index or write_index",
    "^(Vector|ZeroCopy)IO": "Use serialize_index and deserialize_index",
    "^(read|write)_ProductQuantizer$": "Pickle the ProductQuantizer, or write an IndexPQ",
    "^copy_array_to_vector$": "Use deserialize_index for bytes, and add_with_ids for ids",
    "InvertedLists|^rev_swig_ptr$": "reconstruct_n gives an index's vectors, and quantizer.assign their lists",
    "^numeric_type$": "Leave it out: vectors of any real type are converted to float32",
    "^(frozen|int)_centroids$": "Train without it, and set Kmeans.centroids afterwards",
    "^weights$": "Repeat or resample the rows in proportion to their weights",
    "^nbits$": "Use nbits of at most 8, with a larger M",
    "AutoTune|Criterion|OperatingPoint": "Use sluicedb.IVFPQ, whose tune(recall=0.95) picks the probes",
}

# These names can be imported, and raise when they are called. Each of the first group follows the word "Index".
_INDEXES = """
    2Layer AdditiveQuantizer AdditiveQuantizerFastScan Binary BinaryFlat BinaryFromFloat BinaryHNSW BinaryHNSWCagra
    BinaryHash BinaryIDMap BinaryIDMap2 BinaryIVF BinaryMultiHash BinaryReplicas BinaryShards EDEN FastScan Flat1D
    FlatIPPanorama FlatL2Panorama FlatPanorama HNSW HNSW2Level HNSWCagra HNSWFlat HNSWFlatPanorama HNSWPQ HNSWRaBitQ
    HNSWSQ IVFAdditiveQuantizer IVFAdditiveQuantizerFastScan IVFEDEN IVFFastScan IVFFlatDedup IVFFlatPanorama
    IVFIndependentQuantizer IVFLocalSearchQuantizer IVFLocalSearchQuantizerFastScan IVFPQFastScan IVFPQR
    IVFProductLocalSearchQuantizer IVFProductLocalSearchQuantizerFastScan IVFProductResidualQuantizer
    IVFProductResidualQuantizerFastScan IVFRaBitQ IVFRaBitQFastScan IVFResidualQuantizer IVFResidualQuantizerFastScan
    IVFSQFastScan IVFScalarQuantizer IVFSpectralHash LSH Lattice LocalSearchQuantizer LocalSearchQuantizerFastScan
    NNDescent NNDescentFlat NSG NSGFlat NSGPQ NSGSQ NeuralNetCodec PQFastScan PiPNN PiPNNFlat PiPNNSQ PreTransform
    ProductLocalSearchQuantizer ProductLocalSearchQuantizerFastScan ProductResidualQuantizer
    ProductResidualQuantizerFastScan Proxy QINCo RaBitQ RaBitQFastScan Random Refine RefineFlat RefinePanorama Replicas
    Residual ResidualQuantizer ResidualQuantizerFastScan RowwiseMinMax RowwiseMinMaxBase RowwiseMinMaxFP16 SQFastScan
    ScalarQuantizer Shards ShardsIVF SplitVectors
"""
_OTHERS = """
    AdditiveCoarseQuantizer AdditiveQuantizer LocalSearchCoarseQuantizer LocalSearchQuantizer MultiIndexQuantizer
    MultiIndexQuantizer2 ProductAdditiveQuantizer ProductLocalSearchQuantizer ProductResidualQuantizer RaBitQuantizer
    ResidualCoarseQuantizer ResidualQuantizer ScalarQuantizer HNSW NSG

    CenteringTransform HadamardRotation ITQMatrix ITQTransform LinearTransform NormalizationTransform OPQMatrix
    PCAMatrix RandomRotationMatrix RemapDimensionsTransform VectorTransform downcast_VectorTransform
    read_VectorTransform write_VectorTransform

    clone_binary_index deserialize_index_binary downcast_IndexBinary index_binary_factory knn_hamming read_index_binary
    serialize_index_binary write_index_binary

    IVFRaBitQSearchParameters IndexRefineSearchParameters RaBitQSearchParameters SearchParametersHNSW
    SearchParametersPiPNN SearchParametersPreTransform SearchParametersResidualCoarseQuantizer IDSelectorTranslated

    Clustering Clustering1D ProgressiveDimClustering SuperKMeans SuperKmeans

    ArrayInvertedLists InvertedLists OnDiskInvertedLists downcast_InvertedLists

    FileIOReader FileIOWriter MappedFileIOReader VectorIOReader VectorIOWriter ZeroCopyIOReader read_ProductQuantizer
    write_ProductQuantizer copy_array_to_vector rev_swig_ptr

    AutoTuneCriterion IntersectionCriterion OneRecallAtRCriterion OperatingPoints
"""
PLACEHOLDER_NAMES = frozenset([*(f"Index{kind}" for kind in _INDEXES.split()), *_OTHERS.split()])

# Libraries build tables of these constants when they are imported, so they must exist though their class does not work.
_QUANTIZER_TYPES = (
    "8bit", "4bit", "8bit_uniform", "4bit_uniform", "fp16", "8bit_direct", "6bit", "bf16", "8bit_direct_signed",
)  # fmt: skip
_CONSTANTS = {"ScalarQuantizer": {f"QT_{name}": number for number, name in enumerate(_QUANTIZER_TYPES)}}


def alternative(name: str) -> str | None:
    """What to use in place of a Faiss name, factory token or file tag, or None if its family is not known."""
    return next((advice for pattern, advice in _ALTERNATIVES.items() if re.search(pattern, name)), None)


def error(feature: str, name: str = "") -> UnsupportedError:
    """Make the error for a missing `feature`. `name` is the Faiss name, token or tag that selects the advice."""
    return UnsupportedError(f"sluicedb.faiss does not have {feature}. {alternative(name) or _SCOPE}.")


class _Placeholder:
    """Stands for a class or function that only Faiss has. Calling it raises NotImplementedError."""

    def __new__(cls, *arguments: object, **options: object) -> NoReturn:
        raise error(cls.__name__, cls.__name__)


@functools.cache
def placeholder(name: str) -> type:
    """Make a class that works in an annotation or an `isinstance` test, and raises if it is called."""
    return type(name, (_Placeholder,), _CONSTANTS.get(name, {}))
