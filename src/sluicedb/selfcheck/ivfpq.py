"""Run a backend's kernels for inverted lists on made-up rows, and compare the results with NumPy's.

Each check returns a description of the first fault, or "" if there is none. A step runs only if the one before was
right, because a wrong label would send the next kernel out of bounds.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sluicedb import reference
from sluicedb.backends.protocols.backend import Backend
from sluicedb.backends.protocols.lists import CodeSpec
from sluicedb.clustering.rows import kernels_for
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.search import search

ROWS, LISTS, K = 300, 3, 5
SPECS = (CodeSpec("l2", 64, 16, 8), CodeSpec("cosine", 35, 5, 5), CodeSpec("dot", 20, 1, 0))
BATCHES = (1, 20, 70)  # between them, they use each tile size of the GPU's scan


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    """The name and the function of each check that `sluicedb doctor` runs."""
    for width in (4, 40):
        yield f"k-means, {width} wide", partial(check_kmeans, backend, width)
    for spec in SPECS:
        code = f"{spec.subvectors} x {spec.bits} bits" if spec.bits else "whole rows"
        yield f"inverted lists, {spec.metric}, {code}", partial(check_search, backend, spec)


def check_kmeans(backend: Backend, width: int) -> str:
    """Check both steps of k-means on parts of `width` components. Small integers have exact sums in any order."""
    kernels, rng, put = kernels_for(backend), np.random.default_rng(0), backend.put
    rows, centroids = (rng.integers(-3, 4, size).astype(np.float32) for size in ((70, 2, width), (2, 9, width)))
    distances = np.stack([((rows - centroids[:, i]) ** 2).sum(2).T for i in range(9)], 2)
    flat = put(rows.reshape(70, -1))
    labels, losses = kernels.assign(flat, put(centroids), put(centroids[:, 0].copy()))
    if not _equal((labels, losses), (distances.argmin(2), distances.min(2))):
        return f"the nearest centroids of {width} components are wrong"
    members = distances.argmin(2)[..., None] == np.arange(9)
    sums, sizes = map(to_numpy, kernels.sum_clusters(flat, labels, 9))
    right = np.allclose(sums, members.swapaxes(1, 2) @ rows.swapaxes(0, 1)) and (sizes == members.sum(1)).all()
    return "" if right else "the sums of clusters are wrong"


def check_search(backend: Backend, spec: CodeSpec) -> str:
    """Check every kernel that lists of this kind use, from encoding to rescoring.

    The expected codes are packed by NumPy: each row's labels end to end, `spec.bits` bits each, the lowest bit first.
    """
    for width in {spec.dim, spec.width}:
        if fault := check_kmeans(backend, width):
            return fault
    rng = np.random.default_rng(0)
    normal: Callable[[tuple[int, int]], Array] = partial(rng.standard_normal, dtype=np.float32)
    centroids, list_ids = normal((LISTS, spec.dim)), rng.integers(LISTS, size=ROWS)
    if spec.bits:
        codewords = normal((1 << spec.bits, spec.subvectors * spec.width))
        codewords[:, spec.dim :] = 0
        codebooks = codewords.reshape(len(codewords), spec.subvectors, -1).swapaxes(0, 1)
        labels = rng.integers(len(codewords), size=(ROWS, spec.subvectors), dtype=np.int32)
        bits = labels[..., None] >> np.arange(spec.bits) & 1
        codes = np.packbits(bits.reshape(ROWS, -1), axis=1, bitorder="little")
        rows = codebooks[np.arange(spec.subvectors), labels].reshape(ROWS, -1)[:, : spec.dim] + centroids[list_ids]
        if not _equal([kernels_for(backend).pack(backend.put(labels.T.copy()), spec)], [codes]):
            return f"fields of {spec.bits} bits are packed wrongly"
    else:
        codebooks, rows = None, normal((ROWS, spec.dim))
        codes = rows.view(np.uint8)
    coder = Coder(backend, Quantiser(spec.metric, centroids, codebooks), self_check=False)
    if not _equal([coder.decode(list_ids, codes)], [rows]):
        return f"codes of {spec.code_size} bytes are decoded wrongly"
    return _check_hits(InvertedLists.empty(coder).add(list_ids, codes), rows, normal((max(BATCHES), spec.dim)))


def _check_hits(lists: InvertedLists, rows: NDArray[np.float32], queries: NDArray[np.float32]) -> str:
    """With every list probed, the hits must be those of an exact search of the decoded `rows`."""
    backend, metric = lists.backend, lists.coder.spec.metric
    unfiltered = [] if backend.name == "interpreter" else [(size, None) for size in BATCHES]  # it is too slow for these
    for size, allowed in [*unfiltered, (1, np.arange(ROWS) % 3 > 0)]:
        batch = queries[:size]
        scores, ids = search(lists, batch, 2 * K, LISTS, None if allowed is None else backend.put(allowed))
        if not _equal((scores, ids), reference.search(rows, batch, 2 * K, metric, allowed)):
            return f"the hits differ for a batch of {size}"
    best = lists.coder.kernels.rescore(backend.put(rows), metric, batch, ids, ids, K)
    return "" if _equal(best, (scores[:, :K], ids[:, :K])) else "the rescored hits differ"


def _equal(found: Iterable[Array], wanted: Iterable[Array]) -> bool:
    return all(np.array_equal(to_numpy(one), to_numpy(other)) for one, other in zip(found, wanted, strict=True))
