"""Faiss's names for the kinds of index that this module lacks. They can be imported, and raise when they are called."""

import functools
from typing import Any, NoReturn

from sluicedb.faiss.common import unsupported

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
NAMES = frozenset([*(f"Index{kind}" for kind in _INDEXES.split()), *_OTHERS.split()])

# Libraries keep tables of these, and name one in the call that is to raise.
_QUANTIZER_TYPES = (
    "8bit", "4bit", "8bit_uniform", "4bit_uniform", "fp16", "8bit_direct", "6bit", "bf16", "8bit_direct_signed",
)  # fmt: skip
_CONSTANTS = {"ScalarQuantizer": {f"QT_{name}": number for number, name in enumerate(_QUANTIZER_TYPES)}}


class _Placeholder:
    def __new__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise unsupported.refusal(cls.__name__, cls.__name__)


@functools.cache
def placeholder(name: str) -> type:
    """A class that works in an annotation or an `isinstance` test, and raises NotImplementedError if it is called."""
    return type(name, (_Placeholder,), _CONSTANTS.get(name, {}))
