"""Check the kernels of approximate search, whose hits must be the exact best of the lists that the rule picks."""

from collections.abc import Iterable
from operator import ge, gt

import numpy as np

from sluicedb import reference
from sluicedb.backends.protocols.backend import Backend, SearchJob
from sluicedb.backends.protocols.partition import PAGE_ROWS, FirstRound, Probing
from sluicedb.core import bounds
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.results import Hits, worst_score
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense.snapshot import version_of
from sluicedb.partition.clusters import Clusters, kernels_for
from sluicedb.partition.lists import Lists, copy_sketch
from sluicedb.selfcheck.dense import QUICK_ROWS, DenseChecks, SearchCase
from sluicedb.selfcheck.pca import PcaChecks

LISTS, UNSORTED, FIRST_ROWS = 70, 37, 100
MARGIN = 0.05
SEARCHES: tuple[SearchCase, ...] = ((1, 10, 1.0), (40, 3, 0.5), (400, 10, 0.9))  # these reach every tile of a GPU


def first_use(backend: Backend, spec: VectorSpec, place: str, planes: tuple[int, ...]) -> str:
    """Check the kernels for an index of this spec, whose PCA tiers read so many `planes`, if it has any."""
    sizes = backend, spec, min(QUICK_ROWS, 200 + 2**20 // spec.dim), max(SEARCHES)[0], place
    checks = ProbeChecks(PcaChecks(planes, *sizes) if planes else DenseChecks(*sizes))
    routing, probing = checks.routing(), checks.probing(SEARCHES)  # both run, so that every kernel does
    fault = routing or probing
    return fault and f"with {checks.dense.name}, {fault}"


class ProbeChecks:
    """Lists for the rows of other checks. Some rows are the centroids, and one list is made longer than a page."""

    def __init__(self, dense: DenseChecks) -> None:
        self.dense, self.backend, self.version = dense, dense.backend, version_of(dense.index)
        backend, table, count = self.backend, self.version.table, self.version.slots
        centroids = dense.vectors[np.arange(LISTS) * 2 + 2].astype(np.float32)
        with backend.guard():
            clusters = Clusters.of(backend, table, centroids, np.linalg.norm(centroids, axis=1))
            labels = clusters.assign(backend, table, 0, count - UNSORTED)
            self.assigned = np.array(to_numpy(labels))
            labels[: min(count // 2, PAGE_ROWS + 70)] = 3
            self.lists = Lists.of(backend, table, clusters, labels)
            copy_sketch(backend, table, self.lists.ordered, count - UNSORTED, count)

    def routing(self) -> str:
        """A row must join its best list, and the lists' scores must follow the centroids' similarities."""
        clusters, metric, rows = self.lists.clusters, self.dense.index.metric, self.dense.vectors[:LISTS]
        kernels, sizes = kernels_for(self.backend), self.lists.sizes
        first = FirstRound(sizes, FIRST_ROWS, sizes, FIRST_ROWS)
        with self.backend.guard():
            filed, asked = (kernels.route(router, rows, first) for router in (clusters.for_rows, clusters.for_queries))
        if (to_numpy(filed.scores).argmax(1) != self.assigned[:LISTS]).any():
            return "a row was not assigned to its best list"
        scores, levels, units = map(to_numpy, asked)
        true = reference.wide_scores(clusters.centroids, rows.astype(np.float32), metric) * (
            -1 if metric == "l2" else 1
        )
        if np.median(np.ptp(scores * units[:, None] - true, axis=1) / (np.ptp(true, axis=1) + 1e-30)) > 0.25:
            return "the lists' scores are far from their centroids' similarities"
        reached, above = ((compare(scores, levels[:, None]) * to_numpy(sizes)[:LISTS]).sum(1) for compare in (ge, gt))
        return "" if ((reached >= FIRST_ROWS) & (above < FIRST_ROWS)).all() else "a first round has the wrong lists"

    def probing(self, searches: Iterable[SearchCase], margin: float = MARGIN, floors: Array = None) -> str:
        """The hits must equal the reference's among the lists that each query should probe, bit for bit."""
        backend, lists, slots, fault = self.backend, self.lists, self.version.slots, ""
        for batch, k, share in searches:
            only, queries = np.arange(slots) % 10 < 10 * share, self.dense.queries[:batch]
            with backend.guard():
                allowed, lowest = (
                    None if share == 1 else backend.put(only),
                    floors if floors is None else backend.put(floors),
                )
                radius = float(self.version.table.norms[:slots].max())
                first = FirstRound(lists.eligible_sizes(allowed), FIRST_ROWS, lists.sizes, int(FIRST_ROWS / share))
                probing = Probing(first, margin, radius, 0.5, lowest)
                job, router = SearchJob(slots, int(only.sum()), batch, k), lists.clusters.for_queries
                scores, ids, short = kernels_for(backend).probe(
                    router, lists.ordered, probing, allowed, queries, job, k
                )
                right, too_few = self._expected(probing, only, batch, k)
            same = np.array_equal(to_numpy(ids), right.ids) and to_numpy(scores).tobytes() == right.scores.tobytes()
            if not same or sorted(short) != too_few:
                fault = fault or f"probed hits differ from the reference's at batch {batch}, k={k}"
        return fault

    def _expected(self, probing: Probing, only: Array, batch: int, k: int) -> tuple[Hits, list[int]]:
        """The hits by the rule in `protocols.partition`, and the queries whose first round finds too few."""
        dense, metric, router = self.dense, self.dense.index.metric, self.lists.clusters.for_queries
        routing = kernels_for(self.backend).route(router, dense.queries[:batch], probing.first)
        scores, levels, units = map(to_numpy, routing)
        by_row = np.column_stack([scores[:, to_numpy(self.lists.labels)], np.full((batch, UNSORTED), np.inf)])
        floors = np.full(batch, -np.inf) if probing.floors is None else to_numpy(probing.floors)
        similarities = dense.similarities[:batch].astype(np.float32)
        similarities = np.where(only & (similarities >= floors[:, None]), similarities, -np.inf)
        worst = np.maximum(np.sort(np.where(by_row >= levels[:, None], similarities, -np.inf))[:, -k], floors)
        squares = reference.ordered_sum(dense.queries[:batch].astype(np.float64) ** 2)
        found = np.where(worst > -np.inf, worst, 0).astype(np.float64)
        short = bounds.shortfall(found, squares, probing.radius, metric == "cosine", metric == "l2")
        lowest = bounds.lowest_probed(levels.astype(np.float64), units, probing.margin, short * (worst > -np.inf))
        similarities = np.where(by_row >= lowest.astype(np.float32)[:, None], similarities, -np.inf)
        ids = np.argsort(-similarities, stable=True)[:, :k]
        real = np.take_along_axis(similarities, ids, 1) > -np.inf
        best = np.where(real, np.take_along_axis(dense.true_scores[:batch], ids, 1) + 0, worst_score(metric))
        return Hits(best.astype(np.float32), np.where(real, ids, -1)), np.flatnonzero(worst == -np.inf).tolist()
