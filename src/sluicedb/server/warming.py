"""Compile, or load from the cache, the kernels that a folder's collections will need."""

import logging
import tempfile
from collections.abc import Callable

import numpy as np

import sluicedb
from sluicedb.core.errors import SluiceError
from sluicedb.server.tenants import Tenants
from sluicedb.store.collection import Collection
from sluicedb.store.methods.arguments import Where
from sluicedb.store.schema.vectors import Vector

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)  # a GPU has a kernel for each class of batch size
SAMPLE_ROWS = 6000
MAX_COLLECTIONS = 16

logger = logging.getLogger("sluicedb")


def warm(tenants: Tenants, device: str, is_stopping: Callable[[], bool] = bool) -> None:
    """Search the latest collections, and write and search a scratch one for each kind of vector that they have.

    With no collection, the kind is float32 under cosine. A collection that fails is logged, and holds up no other.
    """
    kinds: set[Vector] = set()
    for name in tenants.latest_names()[:MAX_COLLECTIONS]:
        try:
            with tenants.open(name, {"read_only": True}) as db:
                for field, kind in db.vector_fields.items():
                    if not is_stopping():
                        kinds.add(kind)
                        _search(db, field, kind)
        except SluiceError as error:
            logger.warning("cannot warm %r: %s", name, error)
    for kind in kinds or [Vector(384)]:
        if not is_stopping():
            _use_scratch_collection(kind, device)


def _use_scratch_collection(kind: Vector, device: str) -> None:
    count = min(SAMPLE_ROWS, 2**23 // kind.dim)
    words, sparse = [f"word{row % 100}" for row in range(count)], [{row % 100: 1.0} for row in range(count)]
    with (
        tempfile.TemporaryDirectory(prefix="sluicedb-") as folder,
        sluicedb.open(folder, kind.dim, kind.metric, kind.dtype, device) as db,
    ):
        db.add(range(count), _vectors(count, kind), {"part": np.arange(count) % 100}, words, sparse)
        db.compact()
        db.upsert(0, _vectors(1, kind), text="word0", sparse={0: 1.0})  # this row stays in the log
        for where in None, {"part": 0}, {"part": {"$gte": 10}}:
            _search(db, "vector", kind, where)
            db.search(text="word0", sparse={0: 1.0}, where=where)
        db.search_range(_vectors(1, kind), 0.99)


def _search(db: Collection, field: str, kind: Vector, where: Where = None) -> None:
    for batch in BATCHES:
        db.search({field: _vectors(batch, kind)}, 10, where=where)
    db.search({field: _vectors(1, kind)}, 100, where=where)


def _vectors(count: int, kind: Vector) -> np.ndarray:
    return np.random.default_rng(count).standard_normal((count, kind.dim), np.float32)
