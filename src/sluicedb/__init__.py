"""An embedded vector database whose searches are exact, yet faster than a full scan."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sluicedb import ops
from sluicedb.core.errors import FormatError
from sluicedb.core.results import Hits, Pairs
from sluicedb.core.rowset import RowSet
from sluicedb.dense.accessors import Memory, Segment
from sluicedb.dense.index import Index, Snapshot
from sluicedb.dense.searcher import Searcher
from sluicedb.store import open as open

if TYPE_CHECKING:
    from sluicedb.ivfpq.index import IVFPQ
    from sluicedb.products.matrix import SparseMatrix
    from sluicedb.sparse.text_index import TextIndex
    from sluicedb.sparse.vector_index import SparseIndex
    from sluicedb.store.collection import Collection

__all__ = [
    "IVFPQ", "Collection", "FormatError", "Hits", "Index", "Memory", "Pairs", "RowSet", "Searcher", "Segment",
    "Snapshot", "SparseIndex", "SparseMatrix", "TextIndex", "ops",
]  # fmt: skip
__version__ = "0.1.0"

# These bring in PyArrow, SciPy or kernels of their own, which a dense search should not wait for.
_ON_DEMAND = {
    "Collection": "store.collection",
    "IVFPQ": "ivfpq.index",
    "SparseIndex": "sparse.vector_index",
    "SparseMatrix": "products.matrix",
    "TextIndex": "sparse.text_index",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'sluicedb' has no attribute {name!r}")
    return getattr(import_module(f"sluicedb.{_ON_DEMAND[name]}"), name)
