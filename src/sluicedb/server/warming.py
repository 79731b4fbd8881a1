"""Load a folder's latest collections, and compile, or read from the cache, the kernels that they will need."""

import asyncio
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sluicedb
from sluicedb.backends import choose
from sluicedb.core.checks import BYTE_RANGES
from sluicedb.core.errors import SluiceError
from sluicedb.core.sizes import slices
from sluicedb.dense import pca
from sluicedb.server.tenants import Tenants
from sluicedb.store.collection import Collection
from sluicedb.store.schema.fields import DEFAULT_VECTOR
from sluicedb.store.schema.vectors import Vector, stored_settings

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)  # a GPU has a kernel for each class of batch size
SAMPLE_ROWS, SAMPLE_COMPONENTS = 6000, 2**23
MAX_COLLECTIONS = 16
CLASSES = 16  # values of a scratch collection's one metadata field
USUAL_KIND = Vector(384)
MATRIX_FIELD = "matrices"  # of a scratch collection

logger = logging.getLogger("sluicedb")


async def warm(tenants: Tenants, for_growth: bool = False) -> None:
    """Search the latest collections, and write and search a scratch one for each kind of vector that they have.

    `for_growth` adds the kernels that only a large collection needs. A collection that fails holds up no other.
    """
    kinds: set[Vector] = set()
    device = tenants.device
    for name in reversed((await asyncio.to_thread(tenants.latest_names))[:MAX_COLLECTIONS]):
        try:
            async with tenants.using(name) as (db, _):
                for field, kind in (await asyncio.to_thread(getattr, db, "vector_fields")).items():
                    kinds.add(kind)
                    await asyncio.to_thread(_search, db, field, kind)
        except SluiceError as error:
            logger.warning("cannot warm %r: %s", name, error)
    for kind in kinds or [USUAL_KIND]:
        await asyncio.to_thread(_use_matrices if kind.multi else _use_small_collection, kind, device)
        if for_growth and not kind.multi and kind.dim <= pca.MAX_DIM and kind.dtype not in BYTE_RANGES:
            await asyncio.to_thread(_use_large_collection, kind, device)


def _use_small_collection(kind: Vector, device: str) -> None:
    count = min(SAMPLE_ROWS, SAMPLE_COMPONENTS // kind.dim)
    words, sparse = [f"word{row % 100}" for row in range(count)], [{row % 100: 1.0} for row in range(count)]
    with _scratch(kind, device) as db:
        db.add(range(count), _vectors(count, kind), _classes(range(count)), words, sparse)
        db.compact()
        db.upsert(0, _vectors(1, kind), text="word0", sparse={0: 1.0})  # this row stays in the log
        _search(db, DEFAULT_VECTOR, kind)
        _search_under_different_filters(db, kind)
        db.search(text="word0", sparse={0: 1.0})
        db.search_range(_vectors(1, kind), 0.99)


def _use_matrices(kind: Vector, device: str) -> None:
    count = min(SAMPLE_ROWS, SAMPLE_COMPONENTS // kind.dim)
    with _scratch(kind, device) as db:
        db.add(range(count), _vectors(count, kind)[:, None])
        db.compact()
        db.upsert(0, _vectors(1, kind))
        _search(db, MATRIX_FIELD, kind)


def _use_large_collection(kind: Vector, device: str) -> None:
    """Use enough rows for a PCA sketch, which vary mostly in a few directions. A CPU's kernels suit any width."""
    kind = Vector(min(kind.dim, USUAL_KIND.dim), kind.metric, kind.dtype) if choose(device)[1] == "cpu" else kind
    numbers, spread = range(pca.MIN_ROWS_PER_DIM * kind.dim), np.float32(0.01) ** np.linspace(0, 1, kind.dim, dtype="f")
    batches = (numbers[span] for span in slices(len(numbers), SAMPLE_COMPONENTS // kind.dim))
    with _scratch(kind, device) as db:
        db.add_batches((ids, _vectors(len(ids), kind, ids.start) * spread, _classes(ids)) for ids in batches)
        db.compact()
        _search(db, DEFAULT_VECTOR, kind)
        _search_under_different_filters(db, kind)
        db.create_index()
        _search(db, DEFAULT_VECTOR, kind)


@contextmanager
def _scratch(kind: Vector, device: str) -> Iterator[Collection]:
    settings: dict[str, Any] = {"vectors": {MATRIX_FIELD: kind}} if kind.multi else stored_settings(kind)
    with (
        tempfile.TemporaryDirectory(prefix="sluicedb-") as folder,
        sluicedb.open(folder, device=device, **settings) as db,
    ):
        yield db


def _search(db: Collection, field: str, kind: Vector) -> None:
    """Search all rows, most of them and a few. Stored vectors as queries get the plans that real queries do."""
    rows = db.select(limit=max(BATCHES), fields=[], vectors=True)
    stored = rows.vectors[field] if isinstance(rows.vectors, dict) else rows.vectors
    queries = np.vstack([*(each for each in stored if each is not None), _vectors(max(BATCHES), kind)])
    filters: list[dict[str, Any]] = [{}, {"exclude": rows.ids[:1]}, {"only": rows.ids}]
    info = db.info()
    if info.index if field == DEFAULT_VECTOR else info.vectors[field]["index"]:
        filters += [options | {"recall": 0.9} for options in filters]
    for options in filters:
        for batch, k in *((batch, 10) for batch in BATCHES), (1, 100):
            db.search({field: queries[:batch]}, k, **options)


def _search_under_different_filters(db: Collection, kind: Vector) -> None:
    """Search as callers with different filters do when they share a scan, for which a GPU has other kernels."""
    for batch in BATCHES[1:]:
        db.search(_vectors(batch, kind), where=[{"class": {"$ne": query % CLASSES}} for query in range(batch)])


def _classes(ids: range) -> dict[str, NDArray[np.int64]]:
    return {"class": np.array(ids) % CLASSES}


def _vectors(count: int, kind: Vector, seed: int = 0) -> NDArray[np.float32]:
    random, shape = np.random.default_rng(seed), (count, kind.dim)
    if kind.dtype in BYTE_RANGES:
        return random.integers(1, 128, shape).astype(np.float32)
    return random.standard_normal(shape, np.float32)
