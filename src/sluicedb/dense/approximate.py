"""Search a version at a recall: by probing its lists or, if that would not be quicker, exactly."""

from sluicedb.backends.protocols.backend import SearchJob
from sluicedb.backends.protocols.partition import Probing
from sluicedb.core.arrays import Array, like
from sluicedb.core.results import worst_score
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion
from sluicedb.partition.calibration import USUAL_K
from sluicedb.partition.clusters import kernels_for

MAX_K = 1024  # a search for more hits is exact
SHARE_GROWTH = 0.3  # the share of the rows that is read grows with this power of k
GATHERING_COST = 3  # of an eligible row in an exact search that reads no others, where one of a full scan costs 1


def plan(version: DenseVersion, eligible: int, k: int, recall: float | None) -> tuple[float, float] | None:
    """The margin at which to probe and the share of the rows that it should read, or None for an exact search.

    This does not depend on the size of the batch, so that a query has the same hits in any.
    """
    partition = version.partition
    if recall is None or not (partition and partition.lists and partition.calibration) or not 0 < k <= MAX_K:
        return None
    if not (measured := partition.calibration.for_recall(recall)):
        return None
    (margin, share), lists, thinning = measured, partition.lists, version.slots / eligible
    share = min(1, share * max(1, k * thinning / USUAL_K) ** SHARE_GROWTH)
    read = max(share * version.slots, lists.first_rows(k) * thinning) + version.slots - len(lists.labels)
    kernels = kernels_for(version.backend)
    cost = kernels.row_cost * (read + len(lists)) + kernels.overhead_rows
    return (margin, share) if cost < min(version.slots, GATHERING_COST * eligible) else None


def nearest_at_recall(
    version: DenseVersion, allowed: Array | None, eligible: int, queries: Array, shape: tuple[int, ...],
    recall: float | None, floors: Array | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """As `search.nearest`, but it may miss some hits unless `recall` is None. Raises BadQuery.

    `floors` has a float32 for each query, on the device. Rows whose similarity is below it may be left out too.
    """
    job = SearchJob(version.slots, eligible, queries.shape[0], min(shape[-1], eligible))
    planned, partition = plan(version, eligible, job.k, recall), version.partition
    if not (planned and job.batch and partition and partition.lists and partition.calibration):
        return nearest(version, allowed, eligible, queries, shape)
    (margin, share), lists = planned, partition.lists
    sizes = version.live_list_sizes if allowed is version.live_mask else lists.eligible_sizes(allowed)
    first = lists.first_round(sizes, job.k, job.slots / eligible)
    probing = Probing(first, margin, partition.calibration.radius, share, floors)
    router, kernels = lists.clusters.for_queries, kernels_for(version.backend)
    scores, ids, short = kernels.probe(router, lists.ordered, probing, allowed, queries, job, shape[-1])
    if job.k < shape[-1]:
        scores[:, job.k :], ids[:, job.k :] = worst_score(version.spec.metric), -1
    if short:
        found = nearest(version, allowed, eligible, queries[short], (len(short), shape[-1]))
        scores[short], ids[short] = (like(part, ids) for part in found)
    return (scores, ids) if len(shape) == 2 else (scores[0], ids[0])


def slots_by_list(version: DenseVersion, allowed: Array | None) -> Array:
    """The slots that a mask allows, list by list. As queries in that order, they probe many lists together."""
    assert version.partition is not None
    assert version.partition.lists is not None
    slots = version.backend.xp.asarray(
        version.partition.lists.ordered.slots[: version.slots], dtype=version.backend.xp.int64
    )
    return slots if allowed is None else slots[allowed[slots]]
