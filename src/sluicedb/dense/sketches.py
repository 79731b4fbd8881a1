"""Choose a table's centre, and give it the sketches that memory allows."""

import functools
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import (
    ALIGN,
    MAX_PLANES,
    PLACES,
    PLANE,
    Backend,
    PcaBasis,
    PcaSketch,
    Sketch,
    Table,
)
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.sizes import cdiv
from sluicedb.dense import pca
from sluicedb.dense.placement import is_offloaded, scratch_bytes, suits_host

SAMPLE_ROWS = 1024
SAMPLE_COMPONENTS = 2**20
TERM_BYTES = 8  # a row's scale and error, in each sketch
BIAS_BYTES = 4
BYTE_RATIO = 4096.0  # the `Sketch.ratio` of rows that are their own codes, and so miss nothing but rounding


def wanted_tiers(backend: Backend, table: Table) -> list[Tier]:
    """List the sketches to make, most useful first, within a budget of 1.5 bytes a component plus 32 a row."""
    if table.spec.of_bytes:
        return [] if table.spec.metric == "hamming" else [Tier.BYTES]
    tiers = [Tier.INT8] if _is_paged(backend, table) else [Tier.INT8, Tier.INT4]
    return [tier for count, tier in enumerate(tiers, 1) if _bytes_left(backend, table, tiers[:count]) >= 0]


def _is_paged(backend: Backend, table: Table) -> bool:
    """Whether each candidate is read from the disk. Only the 8-bit sketch lets few enough through for that."""
    return backend.name == "cpu" and table.vectors_on == "disk"


def _bytes_left(backend: Backend, table: Table, tiers: list[Tier]) -> int:
    """What these sketches leave of a row's budget."""
    dim = table.spec.dim
    used = sum(math.prod(backend.code_shape(1024, dim, tier)) // 1024 + TERM_BYTES for tier in tiers)
    return 3 * dim // 2 + 32 - BIAS_BYTES - used


def add_sketches(backend: Backend, table: Table, slots: int, fill: bool = True, only: Tier | None = None) -> Table:
    """Return a table of the same vectors with a fresh centre, and as many of the wanted sketches as fit.

    If the rows vary mostly in a few directions, they get a PCA sketch. It takes the place of the 4-bit sketch and, if
    it can hold all of a row's components, that of the 8-bit one too. Vectors off the device always need the 8-bit one.
    Bytes get only the terms of their bounds, and bits need none.

    A sketch that would leave too little memory to search is dropped. Only the first may instead follow the vectors off
    the device. Without `fill`, the sketches are left empty, and may be shorter than the `slots` that are sampled.
    With `only`, the table gets that tier's sketch and no other.
    """
    if not slots or table.spec.metric == "hamming":
        return table
    size = min(slots, SAMPLE_ROWS, SAMPLE_COMPONENTS // table.spec.dim)
    sample = to_numpy(_sample(backend, table, np.random.default_rng(0).choice(slots, size, replace=False)))
    centre, capacity, all_planes = _robust_mean(sample), len(table.rows), cdiv(table.spec.dim, PLANE)
    pca_alone = not (only or table.spec.of_bytes or is_offloaded(backend, table)) and all_planes <= MAX_PLANES
    with suppress(MemoryError):
        draft = replace(table, sketches={}, pca=None, codes_on="device")
        draft = replace(draft, centre=backend.put(centre), centre_norm=float(np.linalg.norm(centre)))
        if pca_alone and (projected := _with_pca(backend, draft, slots, all_planes, fill)):
            return projected
        draft = replace(draft, bias=backend.empty((capacity,), "float32"))
        for tier in [only] if only else wanted_tiers(backend, table):
            scale, error = backend.empty((capacity,), "float32"), backend.empty((capacity,), "float32")
            codes, place = _allocate_codes(backend, draft, tier)
            draft = replace(draft, codes_on=place)
            draft.sketches[tier] = Sketch(codes, scale, error, _norm_to_error_ratio(sample - centre, tier))
            if fill:
                backend.sketch(draft, tier, 0, slots)
            table = replace(draft, sketches=dict(draft.sketches))
            if only or place != "device":
                break
            if tier == Tier.INT8 and not pca_alone and not _is_paged(backend, table):
                planes = (_bytes_left(backend, table, [Tier.INT8]) - 1) // PLANE  # one byte marks an outlier
                if projected := _with_pca(backend, table, slots, min(planes, MAX_PLANES), fill):
                    return projected
    return table


def fill_sketches(backend: Backend, table: Table, start: int, stop: int) -> None:
    """Sketch a range of slots, in every sketch that the table has."""
    for tier in table.sketches:
        backend.sketch(table, tier, start, stop)
    if table.pca:
        backend.project(table, start, stop)


def _with_pca(backend: Backend, table: Table, slots: int, max_planes: int, fill: bool) -> Table | None:
    """Add a PCA sketch to a table that has its centre. Returns None if the rows do not suit one, or memory is short."""
    with suppress(MemoryError), backend.guard():
        if basis := pca.learn(backend, table, functools.partial(_sample, backend, table), slots, max_planes):
            return with_basis(backend, table, basis, slots, fill)
    return None


def with_basis(backend: Backend, table: Table, basis: PcaBasis, slots: int, fill: bool = True) -> Table:
    """Add the PCA sketch of a basis to a table."""
    capacity = len(table.rows)
    outliers = backend.empty((capacity,), "uint8")
    codes = backend.empty((len(basis.matrix), capacity, PLANE), "int8", scratch_bytes(backend, table))
    table = replace(table, pca=PcaSketch(basis, codes, outliers))
    if fill:
        codes[:, slots // ALIGN * ALIGN :] = 0  # a GPU screens whole tiles, where stray bytes could pass for good rows
        backend.project(table, 0, slots)
    return table


def _allocate_codes(backend: Backend, table: Table, tier: Tier) -> tuple[Array, str]:
    """Allocate a sketch's codes in the nearest place that has space, no further away than the vectors, and name it."""
    if tier == Tier.BYTES:
        return None, "device"
    shape = backend.code_shape(len(table.rows), table.spec.dim, tier)
    *nearer, last = PLACES[: 1 if table.sketches else 1 + PLACES.index(table.vectors_on)]
    for place in nearer:
        if place == "device" or suits_host(math.prod(shape)):
            with suppress(MemoryError):
                return backend.keep(shape, "int8", place, scratch_bytes(backend, table)), place
    return backend.keep(shape, "int8", last, scratch_bytes(backend, table)), last


def _sample(backend: Backend, table: Table, picked: NDArray[np.int64]) -> Array:
    """The rows in some slots as float64, on the device, made unit under cosine."""
    xp = backend.xp
    rows = xp.asarray(table.vectors[backend.put(picked)], dtype=xp.float64)
    return rows / xp.sqrt((rows * rows).sum(1))[:, None] if table.spec.metric == "cosine" else rows


def _robust_mean(sample: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of all but outliers, one of which could drag it away from every other row."""
    norms = _norms(sample)
    near = sample[norms <= 4 * _quantile(norms, 0.5)]
    distances = _norms(near - near.mean(axis=0))
    return np.asarray(near[distances <= 4 * _quantile(distances, 0.5)].mean(axis=0))


def _norm_to_error_ratio(residuals: NDArray[np.float64], tier: Tier) -> float:
    """A typical residual's norm over its quantisation error. Any value from 1 is safe; this one is tight."""
    if tier == Tier.BYTES:
        return BYTE_RATIO
    residuals = residuals[:128]
    norms = _norms(residuals)
    scale = bounds.row_scale(np.abs(residuals).max(axis=1), norms / np.sqrt(residuals.shape[1]), tier)[:, None]
    missed = _norms(residuals - scale * bounds.level(residuals / scale, tier))
    return float(np.float32(max(1, _quantile(norms / np.maximum(missed, norms / 256 + 1e-300), 0.75))))


def _quantile(values: NDArray[np.float64], share: float) -> float:
    """NumPy's own takes longer than all the rest of a small build."""
    return float(np.sort(values)[int(share * (len(values) - 1))])


def _norms(rows: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))
