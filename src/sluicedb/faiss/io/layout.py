"""The tags and fixed fields of Faiss's index files. All numbers are little-endian, and nothing is padded."""

from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2

FLAT = {METRIC_INNER_PRODUCT: b"IxFI", METRIC_L2: b"IxF2"}
OTHER_FLAT, ID_MAP, ID_MAP_2, PQ, IVF_FLAT, IVF_PQ = b"IxFl", b"IxMp", b"IxM2", b"IxPq", b"IwFl", b"IwPQ"
LISTS, FULL, SPARSE = b"ilar", b"full", b"sprs"

HEADER = "iqqqBi"  # d, ntotal, two fillers, is_trained, metric
FILLER = 2**20
PQ_MODE = "iBi"  # search_type, encode_signs, polysemous_ht

# Kinds that Faiss writes and this module does not read.
OTHERS = {
    b"IHNf": "IndexHNSWFlat", b"IHNp": "IndexHNSWPQ", b"IHNs": "IndexHNSWSQ", b"IHN2": "IndexHNSW2Level",
    b"INSf": "IndexNSGFlat", b"IxPT": "IndexPreTransform (OPQ, PCA or L2norm)", b"IxRF": "IndexRefine",
    b"IxSQ": "IndexScalarQuantizer", b"IwSq": "IndexIVFScalarQuantizer", b"IwSQ": "IndexIVFScalarQuantizer",
    b"IwQR": "IndexIVFPQR", b"IwFd": "IndexIVFFlatDedup", b"IPfs": "IndexPQFastScan", b"IwPf": "IndexIVFPQFastScan",
    b"IxHe": "IndexLSH", b"Imiq": "MultiIndexQuantizer", b"IBxF": "IndexBinaryFlat", b"IBwF": "IndexBinaryIVF",
    b"IBHf": "IndexBinaryHNSW", b"IvFl": "the legacy IndexIVFFlat", b"IvFL": "the legacy IndexIVFFlat",
    b"IvPQ": "the legacy IndexIVFPQ", b"IxPQ": "the legacy IndexPQ", b"IxPo": "the legacy IndexPQ",
    b"ilod": "OnDiskInvertedLists", b"il00": "an IVF index that was saved without its lists",
}  # fmt: skip
