"""The registry of the kinds of index. To add a kind, write its class and list a `Kind` for it here.

A factory string goes to the first kind whose pattern matches it, so the order says how wrappers nest.
"""

from sluicedb.faiss.kinds import codes, fast_scan, hnsw, lists, transforms, wrappers

KINDS = (
    wrappers.ID_MAP,
    wrappers.REFINE,
    transforms.PRE_TRANSFORM,
    hnsw.GRAPH,
    codes.FLAT,
    codes.PQ,
    codes.SCALAR,
    lists.IVF_FLAT,
    lists.IVF_PQ,
    lists.IVF_SCALAR,
    fast_scan.FAST_SCAN,
    fast_scan.IVF_FAST_SCAN,
)
READERS = {tag: kind.read for kind in KINDS for tag in kind.tags}
WRITERS = {kind.cls: kind.write for kind in KINDS}
