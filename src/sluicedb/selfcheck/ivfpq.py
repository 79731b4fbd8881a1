"""Run a backend's list kernels on made-up rows, and say how they differ from NumPy: "" if they do not.

Each step runs only if the last one was right, since a wrong label would send the next kernel out of bounds.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sluicedb import reference
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.core.arrays import to_numpy
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.rows import kernels_for

ROWS, LISTS, K = 300, 3, 5
SHAPES = (CodeSpec("l2", 64, 16, 8), CodeSpec("cosine", 35, 5, 5), CodeSpec("dot", 20, 1, 0))
BATCHES = (1, 20, 70)  # which reach each tile of the scan


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    for width in (4, 40):
        yield f"k-means, {width} wide", partial(clustering, backend, width)
    for shape in SHAPES:
        code = f"{shape.subvectors} x {shape.bits} bits" if shape.bits else "whole rows"
        yield f"inverted lists, {shape.metric}, {code}", partial(searching, backend, shape)


def clustering(backend: Backend, width: int) -> str:
    """Small whole numbers have exact sums in any order."""
    kernels, rng, put = kernels_for(backend), np.random.default_rng(0), backend.put
    rows, centroids = (rng.integers(-3, 4, size).astype(np.float32) for size in ((70, 2, width), (2, 9, width)))
    distances = np.stack([((rows - centroids[:, i]) ** 2).sum(2).T for i in range(9)], 2)
    flat = put(rows.reshape(70, -1))
    labels, losses = kernels.nearest(flat, put(centroids), put(centroids[:, 0].copy()))
    if not np.array_equal(to_numpy(labels), distances.argmin(2)) or (to_numpy(losses) != distances.min(2)).any():
        return f"the nearest centroids of {width} components are wrong"
    members = distances.argmin(2)[..., None] == np.arange(9)
    sums, sizes = map(to_numpy, kernels.totals(flat, labels, 9))
    right = np.allclose(sums, members.swapaxes(1, 2) @ rows.swapaxes(0, 1)) and (sizes == members.sum(1)).all()
    return "" if right else "the sums of clusters are wrong"


def searching(backend: Backend, shape: CodeSpec) -> str:
    for width in {shape.dim, shape.width}:
        if fault := clustering(backend, width):
            return fault
    rng, put = np.random.default_rng(0), backend.put
    centroids, owners = _normal(rng, LISTS, shape.dim), rng.integers(LISTS, size=ROWS)
    if shape.bits:
        words = _normal(rng, 1 << shape.bits, shape.subvectors * shape.width)
        words[:, shape.dim :] = 0
        books = words.reshape(len(words), shape.subvectors, -1).swapaxes(0, 1)
        coder = Coder(backend, Quantiser(shape.metric, centroids, books), checked=False)
        labels = rng.integers(len(words), size=(ROWS, shape.subvectors), dtype=np.int32)
        bits = labels[..., None] >> np.arange(shape.bits) & 1
        codes = np.packbits(bits.reshape(ROWS, -1), axis=1, bitorder="little")
        rows = books[np.arange(shape.subvectors), labels].reshape(ROWS, -1)[:, : shape.dim] + centroids[owners]
        if not np.array_equal(to_numpy(coder.kernels.pack(put(labels.T.copy()), shape)), codes):
            return f"fields of {shape.bits} bits are packed wrongly"
    else:
        coder, rows = (
            Coder(backend, Quantiser(shape.metric, centroids, None), checked=False),
            _normal(rng, ROWS, shape.dim),
        )
        codes = rows.view(np.uint8)
    if not np.array_equal(to_numpy(coder.decode(owners, codes)), rows):
        return f"codes of {shape.code_size} bytes are decoded wrongly"
    return _hits(InvertedLists.empty(coder).add(owners, codes), rows, _normal(rng, max(BATCHES), shape.dim))


def _hits(lists: InvertedLists, rows: NDArray[np.float32], queries: NDArray[np.float32]) -> str:
    backend, coder, metric = lists.backend, lists.coder, lists.coder.quantiser.metric
    trials = [(batch, None) for batch in BATCHES[: 0 if backend.name == "interpreter" else None]]
    for batch, allowed in [*trials, (1, np.arange(ROWS) % 3 > 0)]:
        some, mask = queries[:batch], None if allowed is None else backend.put(allowed)
        scores, ids = coder.kernels.search(coder.prepared, lists.pages, mask, some, 2 * K, LISTS)
        wanted = reference.search(rows, some, 2 * K, metric, allowed)
        if not (np.array_equal(to_numpy(scores), wanted[0]) and np.array_equal(to_numpy(ids), wanted[1])):
            return f"the hits differ for a batch of {batch}"
    best = coder.kernels.refine(backend.put(rows), metric, some, ids, ids, K)
    right = all(np.array_equal(to_numpy(best[i]), to_numpy((scores, ids)[i][:, :K])) for i in range(2))
    return "" if right else "the rescored hits differ"


def _normal(rng: np.random.Generator, count: int, dim: int) -> NDArray[np.float32]:
    return rng.standard_normal((count, dim), np.float32)
