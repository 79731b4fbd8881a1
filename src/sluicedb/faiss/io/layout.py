"""The tags and fixed fields of Faiss's index files.

All numbers are little-endian, and nothing is padded. A *vector* here is an 8-byte count followed by that many values.
Every index starts with a four-byte tag and `HEADER`. What follows depends on the tag:

    flat      a vector of the float32 components
    PQ        the product quantizer, a vector of the codes, `PQ_MODE`
    IVF       nlist, nprobe, the quantizer as a flat index, the direct map, and the lists;
              IVF-PQ has by_residual, code_size and the product quantizer before the lists
    id map    the inner index, a vector of the ids

A product quantizer is d, M, nbits and a vector of its codebooks. The lists are the tag `LISTS`, nlist, code_size and a
table of sizes, and then for each list that is not empty, its codes followed by its ids.
"""

from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2

FLAT = {METRIC_INNER_PRODUCT: b"IxFI", METRIC_L2: b"IxF2"}
OTHER_FLAT, ID_MAP, ID_MAP_2, PQ, IVF_FLAT, IVF_PQ = b"IxFl", b"IxMp", b"IxM2", b"IxPq", b"IwFl", b"IwPQ"
LISTS = b"ilar"
FULL, SPARSE = b"full", b"sprs"  # a table of sizes has one for every list, or pairs of a list id and a size

# Formats for `struct`.
HEADER = "iqqqBi"  # d, ntotal, two fillers, is_trained, metric
FILLER = 2**20
PQ_MODE = "iBi"  # search_type, encode_signs, polysemous_ht

# Kinds that Faiss writes and this module does not read.
UNSUPPORTED = {
    b"IHNf": "IndexHNSWFlat", b"IHNp": "IndexHNSWPQ", b"IHNs": "IndexHNSWSQ", b"IHN2": "IndexHNSW2Level",
    b"INSf": "IndexNSGFlat", b"IxPT": "IndexPreTransform (OPQ, PCA or L2norm)", b"IxRF": "IndexRefine",
    b"IxSQ": "IndexScalarQuantizer", b"IwSq": "IndexIVFScalarQuantizer", b"IwSQ": "IndexIVFScalarQuantizer",
    b"IwQR": "IndexIVFPQR", b"IwFd": "IndexIVFFlatDedup", b"IPfs": "IndexPQFastScan", b"IwPf": "IndexIVFPQFastScan",
    b"IxHe": "IndexLSH", b"Imiq": "MultiIndexQuantizer", b"IBxF": "IndexBinaryFlat", b"IBwF": "IndexBinaryIVF",
    b"IBHf": "IndexBinaryHNSW", b"IvFl": "the legacy IndexIVFFlat", b"IvFL": "the legacy IndexIVFFlat",
    b"IvPQ": "the legacy IndexIVFPQ", b"IxPQ": "the legacy IndexPQ", b"IxPo": "the legacy IndexPQ",
    b"ilod": "OnDiskInvertedLists", b"il00": "an IVF index that was saved without its lists",
}  # fmt: skip
