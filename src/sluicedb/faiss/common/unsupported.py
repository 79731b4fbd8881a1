"""What Faiss has and this module does not, and the nearest thing that sluicedb has."""

import re

SCOPE = "It has IndexFlat, IndexIVFFlat, IndexPQ, IndexIVFPQ and IndexIDMap, under L2 and inner product"

# Each pattern covers a family's names, factory strings and file tags. The first match counts.
_NEAREST = {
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


def nearest(name: str) -> str | None:
    return next((advice for pattern, advice in _NEAREST.items() if re.search(pattern, name)), None)


def refusal(thing: str, name: str) -> NotImplementedError:
    """The error, which is a RuntimeError as Faiss's are, for a `thing` whose family is known by `name`."""
    return NotImplementedError(f"sluicedb.faiss does not have {thing}. {nearest(name) or SCOPE}.")
