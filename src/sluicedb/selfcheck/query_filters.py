"""Check searches that have a filter for each query, on the rows of other checks."""

from collections.abc import Iterable

import numpy as np

from sluicedb import reference
from sluicedb.backends.protocols.backend import Backend, FilterKind, QueryFilter
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.filters import Labels, RowLists
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit
from sluicedb.dense.query_filters import Scope, filter_of_masks, kernel_filter
from sluicedb.dense.search import nearest
from sluicedb.dense.snapshot import version_of
from sluicedb.selfcheck.dense import QUICK_ROWS, DenseChecks
from sluicedb.selfcheck.pca import PcaChecks

BATCHES = (2, 512)  # these reach a GPU's narrowest and widest tile
CLASSES, K = 11, 5  # even the smallest index has K rows in each class
MASKS = 35  # so that both halves of a word are tested


def first_use(backend: Backend, spec: VectorSpec, place: str, planes: tuple[int, ...], kind: FilterKind) -> str:
    """Check one kind of filter, for an index of this spec whose PCA tiers read so many `planes`, if it has any."""
    sizes = backend, spec, min(QUICK_ROWS, 200 + 2**20 // spec.dim), max(BATCHES), place
    dense = PcaChecks(planes, *sizes) if planes else DenseChecks(*sizes)
    fault = search(dense, kind, BATCHES)
    return fault and f"with {dense.name}, {fault}"


def kinds(backend: Backend) -> list[FilterKind]:
    """The kinds of filter that a backend takes."""
    return [kind for kind in FilterKind if kind and (kind != FilterKind.OWN_LABEL or backend.name != "cpu")]


def search(dense: DenseChecks, kind: FilterKind, batches: Iterable[int]) -> str:
    """In every tier, the hits must equal the reference's, bit for bit. A query's best row decides its filter."""
    version, metric = version_of(dense.index), dense.index.metric
    for batch in batches:
        allowed, each = _made_up_filter(dense, kind, dense.similarities[:batch].argmax(1))
        scores = np.where(allowed, dense.true_scores[:batch], np.inf if metric in DISTANCES else -np.inf)
        right: tuple[Array, ...] = reference.best(scores, K, metric)
        for tier in dense.tiers:
            with audit.forced(dense.index, tier):
                found = nearest(version, None, version.slots, dense.queries[:batch], (batch, K), each)
            if any(to_numpy(got).tobytes() != want.tobytes() for got, want in zip(found, right, strict=True)):
                where = f"in the {tier.name.lower()} tier, at batch {batch}"
                return f"{where}, the hits under a filter for each query differ from the reference's"
    return ""


def _made_up_filter(dense: DenseChecks, kind: FilterKind, best: Array) -> tuple[Array, QueryFilter]:
    """Which rows each query may have, as [queries, rows], and the same for the kernels."""
    version, put, rows = version_of(dense.index), dense.backend.put, np.arange(len(dense.vectors))
    if kind == FilterKind.UNLISTED:
        lists = RowLists(put(best.astype(np.int32)), np.arange(len(best)), np.arange(len(best)) + 1)
        return rows != best[:, None], kernel_filter(version, lists)
    if kind == FilterKind.MASKS:
        masks = rows % MASKS != np.arange(MASKS)[:, None]
        scopes = [Scope(version, put(mask), int(mask.sum())) for mask in masks]
        sharing = [(scope, np.flatnonzero(best % MASKS == at)) for at, scope in enumerate(scopes)]
        return masks[best % MASKS], filter_of_masks(sharing, len(best))
    labels = (rows % CLASSES - 3) << 40  # they differ only in their upper halves
    each = kernel_filter(version, Labels(put(labels), labels[best]))._replace(kind=kind)
    return (labels == labels[best, None]) == (kind == FilterKind.OWN_LABEL), each
