"""An embedded vector database whose searches are exact, yet faster than a full scan."""

from importlib import import_module
from typing import Any

from sluicedb import ops
from sluicedb.dense.index import Index
from sluicedb.dense.pieces import Segment
from sluicedb.dense.rowset import RowSet
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.snapshot import Memory, Snapshot
from sluicedb.files import FormatError
from sluicedb.hits import Hits, Pairs
from sluicedb.store import open as open

__all__ = ["FormatError", "Hits", "Index", "Memory", "Pairs", "RowSet", "Searcher", "Segment", "Snapshot", "ops"]
__version__ = "0.1.0"

# These bring in SciPy or kernels of their own, which a dense search should not wait for.
_ON_DEMAND = {
    "IVFPQ": "ivfpq.index",
    "SparseIndex": "sparse.index",
    "SparseMatrix": "sparse.matrix",
    "TextIndex": "sparse.text",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'sluicedb' has no attribute {name!r}")
    return getattr(import_module(f"sluicedb.{_ON_DEMAND[name]}"), name)
