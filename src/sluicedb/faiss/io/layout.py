"""What all of Faiss's index files share.

All numbers are little-endian, and nothing is padded. A *vector* here is an 8-byte count followed by that many values.
Every index starts with a four-byte tag and `HEADER`. The modules of `faiss.kinds` say what follows each tag.
"""

import struct

from sluicedb.faiss.common.arguments import METRIC_INNER_PRODUCT, METRIC_L2

FLAT = {METRIC_INNER_PRODUCT: b"IxFI", METRIC_L2: b"IxF2"}
HEADER = "iq16sBi"  # for `struct`: d, ntotal, the note, is_trained, metric
NO_NOTE = struct.pack("<2q", 2**20, 2**20)  # Faiss writes these 16 bytes, and ignores them when it reads
HNSW_NOTE = b"HNSW"  # starts the note of an index that stands for an HNSW index
MAX_DEPTH = 32  # of indexes inside indexes

# For each tag of a binary index, that of the like index of floats.
FLOAT_TAGS = {b"IBxF": b"IxF2", b"IBwF": b"IwFl", b"IBHf": b"IHNf", b"IBMp": b"IxMp", b"IBM2": b"IxM2"}

# What Faiss writes and this module does not read.
UNSUPPORTED = {
    b"IHN2": "IndexHNSW2Level", b"INSf": "IndexNSGFlat", b"IwSQ": "the legacy IndexIVFScalarQuantizer",
    b"IwQR": "IndexIVFPQR", b"IwFd": "IndexIVFFlatDedup", b"Viqt": "ITQTransform", b"Viqm": "ITQMatrix",
    b"IxHe": "IndexLSH", b"Imiq": "MultiIndexQuantizer", b"IBHh": "IndexBinaryHash",
    b"IvFl": "the legacy IndexIVFFlat", b"IvFL": "the legacy IndexIVFFlat",
    b"IvPQ": "the legacy IndexIVFPQ", b"IxPQ": "the legacy IndexPQ", b"IxPo": "the legacy IndexPQ",
    b"ilod": "OnDiskInvertedLists", b"il00": "an IVF index that was saved without its lists",
    b"null": "an HNSW index that was saved without its vectors",
}  # fmt: skip
