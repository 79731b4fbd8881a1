"""An embedded vector database whose searches are exact, yet faster than a full scan."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sluicedb import ops
from sluicedb.core.device import Device
from sluicedb.core.errors import (
    AccessError,
    ClosedError,
    ConcurrencyError,
    DeviceError,
    DuplicateIdError,
    FormatError,
    InputError,
    InputTypeError,
    LockTimeoutError,
    MissingExtraError,
    NotAFolderError,
    NotFoundError,
    OutOfMemoryError,
    PathExistsError,
    PathIsFolderError,
    PathNotFoundError,
    PathPermissionError,
    ReadOnlyError,
    RequestError,
    RowIndexError,
    ServerBusyError,
    ServerError,
    SluiceError,
    StorageError,
)
from sluicedb.core.filters import SameLabel
from sluicedb.core.results import Duplicates, Graph, Hits, Pairs
from sluicedb.core.rowset import RowSet
from sluicedb.dense.accessors import Memory, Segment
from sluicedb.dense.index import Index
from sluicedb.dense.joins.range_hits import RangeHits
from sluicedb.dense.kmeans import Clusters, kmeans
from sluicedb.dense.searcher import Searcher
from sluicedb.dense.snapshot import Snapshot
from sluicedb.remote import connect
from sluicedb.store import open as open

if TYPE_CHECKING:
    from sluicedb.ivfpq.index import IVFPQ, IVFPQMemory
    from sluicedb.ivfpq.quantiser import Quantiser
    from sluicedb.ivfpq.tuning import Tuning
    from sluicedb.multi.index import MultiVectorIndex
    from sluicedb.products.matrix import SparseMatrix
    from sluicedb.sparse.base import SparseMemory
    from sluicedb.sparse.search import BM25
    from sluicedb.sparse.text_index import TextIndex
    from sluicedb.sparse.tokens import Tokenizer
    from sluicedb.sparse.vector_index import SparseIndex
    from sluicedb.store.collection import Collection
    from sluicedb.store.query.info import Info
    from sluicedb.store.query.results import Found, Hit, Record, Records
    from sluicedb.store.schema.vectors import Vector

__all__ = [
    "BM25", "IVFPQ", "AccessError", "ClosedError", "Clusters", "Collection", "ConcurrencyError", "Device",
    "DeviceError", "DuplicateIdError", "Duplicates", "FormatError", "Found", "Graph", "Hit", "Hits", "IVFPQMemory",
    "Index", "Info", "InputError", "InputTypeError", "LockTimeoutError", "Memory", "MissingExtraError",
    "MultiVectorIndex", "NotAFolderError", "NotFoundError", "OutOfMemoryError", "Pairs", "PathExistsError",
    "PathIsFolderError", "PathNotFoundError", "PathPermissionError", "Quantiser", "RangeHits", "ReadOnlyError",
    "Record", "Records", "RequestError", "RowIndexError", "RowSet", "SameLabel", "Searcher", "Segment",
    "ServerBusyError", "ServerError", "SluiceError", "Snapshot", "SparseIndex", "SparseMatrix", "SparseMemory",
    "StorageError", "TextIndex", "Tokenizer", "Tuning", "Vector", "connect", "kmeans", "ops",
]  # fmt: skip
__version__ = "0.1.0"

# These bring in PyArrow, SciPy or kernels of their own, which a dense search should not wait for.
_ON_DEMAND = {
    "IVFPQ": "ivfpq.index",
    "IVFPQMemory": "ivfpq.index",
    "Quantiser": "ivfpq.quantiser",
    "Tuning": "ivfpq.tuning",
    "MultiVectorIndex": "multi.index",
    "SparseMatrix": "products.matrix",
    "SparseMemory": "sparse.base",
    "BM25": "sparse.search",
    "TextIndex": "sparse.text_index",
    "Tokenizer": "sparse.tokens",
    "SparseIndex": "sparse.vector_index",
    "Collection": "store.collection",
    "Found": "store.query.results",
    "Hit": "store.query.results",
    "Info": "store.query.info",
    "Record": "store.query.results",
    "Records": "store.query.results",
    "Vector": "store.schema.vectors",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'sluicedb' has no attribute {name!r}")
    return getattr(import_module(f"sluicedb.{_ON_DEMAND[name]}"), name)
