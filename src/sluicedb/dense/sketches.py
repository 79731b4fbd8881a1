"""Choose a table's centre, and give it the sketches that memory allows."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import PLACES, Backend, Sketch, Table
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.dense.placement import scratch_bytes, suits_host

SAMPLE_ROWS = 1024
SAMPLE_COMPONENTS = 2**20
TERM_BYTES = 8  # a row's scale and error, in each sketch
BIAS_BYTES = 4


def wanted_tiers(backend: Backend, table: Table) -> list[Tier]:
    """List the sketches to make, most useful first, within a budget of 1.5 bytes a component plus 32 a row.

    The CPU reads every candidate's vector, and the 4-bit sketch lets too many through for vectors that are on disk.
    """
    dim, paged = table.spec.dim, backend.name == "cpu" and table.vectors_on == "disk"
    tiers, left = [], 1.5 * dim + 32 - BIAS_BYTES
    for tier in (Tier.INT8,) if paged else (Tier.INT8, Tier.INT4):
        left -= math.prod(backend.code_shape(1024, dim, tier)) // 1024 + TERM_BYTES
        if left >= 0:
            tiers.append(tier)
    return tiers


def add_sketches(backend: Backend, table: Table, slots: int) -> Table:
    """Return a table of the same vectors with a fresh centre, and as many of the wanted sketches as fit.

    A sketch that would leave too little memory to search is dropped. Only the first may instead follow the vectors off
    the device.
    """
    if not slots:
        return table
    sample = _sample(backend, table, slots)
    centre = _robust_mean(sample)
    capacity = len(table.rows)
    with suppress(MemoryError):
        draft = replace(table, bias=backend.empty((capacity,), "float32"), sketches={}, codes_on="device")
        draft = replace(draft, centre=backend.put(centre), centre_norm=float(np.linalg.norm(centre)))
        for tier in wanted_tiers(backend, table):
            scale, error = backend.empty((capacity,), "float32"), backend.empty((capacity,), "float32")
            codes, place = _allocate_codes(backend, draft, tier)
            draft = replace(draft, codes_on=place)
            draft.sketches[tier] = Sketch(codes, scale, error, _norm_to_error_ratio(sample - centre, tier))
            backend.sketch(draft, tier, 0, slots)
            table = replace(draft, sketches=dict(draft.sketches))
            if place != "device":
                break
    return table


def _allocate_codes(backend: Backend, table: Table, tier: Tier) -> tuple[Array, str]:
    """Allocate a sketch's codes in the nearest place that has space, no further away than the vectors, and name it."""
    shape = backend.code_shape(len(table.rows), table.spec.dim, tier)
    *nearer, last = PLACES[: 1 if table.sketches else 1 + PLACES.index(table.vectors_on)]
    for place in nearer:
        if place == "device" or suits_host(math.prod(shape)):
            with suppress(MemoryError):
                return backend.keep(shape, "int8", place, scratch_bytes(backend, table)), place
    return backend.keep(shape, "int8", last, scratch_bytes(backend, table)), last


def _sample(backend: Backend, table: Table, slots: int) -> NDArray[np.float64]:
    """A fixed random sample of the rows, made unit under cosine."""
    size = min(slots, SAMPLE_ROWS, SAMPLE_COMPONENTS // table.spec.dim)
    picked = np.random.default_rng(0).choice(slots, size, replace=False)
    sample = to_numpy(table.vectors[backend.put(picked)]).astype(np.float64)
    return sample / _norms(sample)[:, None] if table.spec.metric == "cosine" else sample


def _robust_mean(sample: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of all but outliers, one of which could drag it away from every other row."""
    norms = _norms(sample)
    near = sample[norms <= 4 * _quantile(norms, 0.5)]
    distances = _norms(near - near.mean(axis=0))
    return np.asarray(near[distances <= 4 * _quantile(distances, 0.5)].mean(axis=0))


def _norm_to_error_ratio(residuals: NDArray[np.float64], tier: Tier) -> float:
    """A typical residual's norm over its quantisation error. Any value from 1 is safe; this one is tight."""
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
