"""What Faiss has and this module does not: placeholders for those names, and errors that name an alternative."""

import functools
import re
from typing import NoReturn

from sluicedb.faiss.common.errors import UnsupportedError

_SCOPE = "It has IndexFlat, IndexPQ, IndexIVFPQ and the other IVF, HNSW and scalar kinds, under L2 and inner product"

# Each pattern covers a family's names, factory strings and file tags. The first match counts.
_ALTERNATIVES = {
    "[Bb]inary|^IB|^B(Flat|IVF|HNSW|Hash)|LSH|^IxHe$|hamming": (
        "Use IndexBinaryFlat or index_binary_factory(d, 'BIVF1024'), which search by Hamming distance"
    ),
    "HNSW[A-Z2]|2Level|NSG|NNDescent|Cagra|PiPNN|^IHN|^INS|^INN": (
        "Use IndexFlat, which here is exact without reading every vector, or IndexIVFFlat for approximate search"
    ),
    r"IVFPQR|PQ\d+\+\d|^I[vw]QR$|RefinePanorama": "Use IndexRefineFlat, as in 'IVF1024,PQ32,RFlat'",
    "^IndexRefine$": "Call it on base_index, or use sluicedb.IVFPQ, which rescores its hits exactly by default",
    "^IndexShards$": "index_gpu_to_cpu joins the shards into one index",
    "ITQ|Hadamard|^HR|^Viq|^balanced_bins$": "Use PCAMatrix with random_rotation, or OPQMatrix",
    r"RaBitQ|Residual|Additive|LocalSearch|^(P?RQ|P?LSQ)\d": "Use IndexPQ or IndexIVFPQ",
    r"SQFastScan|SQ\w+fs|^SQ\d?(tq|eden)|^qtype$": "Use IndexScalarQuantizer with QT_8bit or QT_4bit",
    "FastScan": "Use IndexPQFastScan or IndexIVFPQFastScan",
    "^rangestat$": "Use RS_minmax, RS_meanstd or RS_quantiles",
    "MultiIndex|^IMI|Dedup|^IwFd$|^Imiq$": "Use IndexIVFFlat or IndexIVFPQ with a flat quantizer",
    "ShardsIVF|Proxy": "Use IndexShards or IndexReplicas",
    "OnDisk|ondisk|^ilod$": "Use sluicedb.Index(vectors_on='disk') for a corpus larger than memory",
    "^(IvFl|IvFL|IvPQ|IxPQ|IxPo|IwSQ)$": "That is a format of early Faiss: read and write it again with a recent Faiss",
    "^METRIC_": "Use METRIC_L2 or METRIC_INNER_PRODUCT; for cosine, call normalize_L2 first",
    "Clustering|^SuperK": "Use Kmeans",
    "^(Mapped)?FileIO": "Pass the path to read_index or write_index",
    "^ZeroCopyIO": "Use deserialize_index",
    "^(read|write)_ProductQuantizer$": "Pickle the ProductQuantizer, or write an IndexPQ",
    "InvertedLists|^rev_swig_ptr$": "reconstruct_n gives an index's vectors, and quantizer.assign their lists",
    "^numeric_type$": "Leave it out: vectors of any real type are converted to float32",
    "^(frozen|int)_centroids$": "Train without it, and set Kmeans.centroids afterwards",
    "^nbits$": "Use nbits of at most 8, with a larger M",
    "AutoTune|Criterion|OperatingPoint": "Use sluicedb.IVFPQ, whose tune(recall=0.95) picks the probes",
}

# These names can be imported, and raise when they are called. Each of the first group follows the word "Index".
_INDEXES = """
    2Layer AdditiveQuantizer AdditiveQuantizerFastScan BinaryFromFloat BinaryHNSWCagra BinaryHash BinaryMultiHash
    BinaryReplicas BinaryShards EDEN FastScan Flat1D FlatIPPanorama FlatL2Panorama FlatPanorama HNSW2Level HNSWCagra
    HNSWFlatPanorama HNSWRaBitQ IVFAdditiveQuantizer IVFAdditiveQuantizerFastScan IVFEDEN IVFFastScan IVFFlatDedup
    IVFFlatPanorama IVFIndependentQuantizer IVFLocalSearchQuantizer IVFLocalSearchQuantizerFastScan IVFPQR
    IVFProductLocalSearchQuantizer IVFProductLocalSearchQuantizerFastScan IVFProductResidualQuantizer
    IVFProductResidualQuantizerFastScan IVFRaBitQ IVFRaBitQFastScan IVFResidualQuantizer IVFResidualQuantizerFastScan
    IVFSQFastScan IVFSpectralHash LSH Lattice LocalSearchQuantizer LocalSearchQuantizerFastScan NNDescent NNDescentFlat
    NSG NSGFlat NSGPQ NSGSQ NeuralNetCodec PiPNN PiPNNFlat PiPNNSQ ProductLocalSearchQuantizer
    ProductLocalSearchQuantizerFastScan ProductResidualQuantizer ProductResidualQuantizerFastScan Proxy QINCo RaBitQ
    RaBitQFastScan Random RefinePanorama Residual ResidualQuantizer ResidualQuantizerFastScan RowwiseMinMax
    RowwiseMinMaxBase RowwiseMinMaxFP16 SQFastScan ShardsIVF SplitVectors
"""
_OTHERS = """
    AdditiveCoarseQuantizer AdditiveQuantizer LocalSearchCoarseQuantizer LocalSearchQuantizer MultiIndexQuantizer
    MultiIndexQuantizer2 ProductAdditiveQuantizer ProductLocalSearchQuantizer ProductResidualQuantizer RaBitQuantizer
    ResidualCoarseQuantizer ResidualQuantizer NSG

    HadamardRotation ITQMatrix ITQTransform

    knn_hamming

    IVFRaBitQSearchParameters RaBitQSearchParameters SearchParametersPiPNN SearchParametersResidualCoarseQuantizer
    IDSelectorTranslated

    Clustering1D ProgressiveDimClustering SuperKMeans SuperKmeans

    ArrayInvertedLists InvertedLists OnDiskInvertedLists downcast_InvertedLists

    FileIOReader FileIOWriter MappedFileIOReader ZeroCopyIOReader read_ProductQuantizer write_ProductQuantizer
    rev_swig_ptr

    AutoTuneCriterion IntersectionCriterion OneRecallAtRCriterion OperatingPoints
"""
PLACEHOLDER_NAMES = frozenset([*(f"Index{kind}" for kind in _INDEXES.split()), *_OTHERS.split()])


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
    return type(name, (_Placeholder,), {})
