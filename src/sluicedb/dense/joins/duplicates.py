"""The connected groups of the pairs that reach a threshold, without listing the pairs within a large group.

A row with many hits is a *leader*. Its hits are one group, so they need only be compared with the rows outside it, and
by the triangle inequality only with those near the leader. The rows that they reach are the next layer of a
breadth-first search. A layer is *settled* once it has been so compared, and no later search reads it.

Leaders are looked for in a random sample, which almost surely meets every large group. An ordinary self-join then finds
the pairs of the rows that are not settled. So the sample decides only how long this takes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.checks import DISTANCES
from sluicedb.core.filters import RowFilter
from sluicedb.core.progress import progress
from sluicedb.core.ranking import FlatHits, concatenate
from sluicedb.core.results import Duplicates, Pairs
from sluicedb.dense.joins.pairs import pair_pieces
from sluicedb.dense.joins.pieces import collect, most_queries, similarity_threshold
from sluicedb.dense.version import DenseVersion

Items = NDArray[np.int64]  # the rows of all the blocks are numbered from 0, one block after another

MANY = 256  # hits that make a row a leader, and the fewest rows of a layer that is settled
SAMPLE_SHARE, MAX_SAMPLE = 64, 2**14  # one row in so many is tried as a leader, up to this many
SLACK = 2.0**-20  # relative, for the rounding of scores and norms to float32
MIN_BUFFERED = 2**18  # links that wait to be merged


class Groups:
    """The connected components of a graph whose edges come in pieces. It holds about one edge for each node at most."""

    def __init__(self, count: int) -> None:
        self._labels, self._count = np.arange(count, dtype=np.int32), 0
        self._waiting: list[NDArray[np.int32]] = []

    def link(self, left: Items, right: Items) -> None:
        ends = np.stack([self._labels[left], self._labels[right]])
        self._waiting.append(ends := ends[:, ends[0] != ends[1]])
        self._count += ends.shape[1]
        if self._count >= max(MIN_BUFFERED, len(self._labels)):
            self._merge()

    def link_pairs(self, pieces: Iterable[tuple[Pairs, float]]) -> None:
        """Link the `pair_pieces` of a self-join."""
        before = 0.0
        with progress("Finding duplicates", 1) as advance:
            for piece, done in pieces:
                self.link(piece.left, piece.right)
                advance(done - before)
                before = done

    def of(self, nodes: Items) -> tuple[Items, NDArray[np.bool_]]:
        """Number the groups of some nodes in the order in which they first appear, and mark those first nodes."""
        self._merge()
        _, firsts, labels = np.unique(self._labels[nodes], return_index=True, return_inverse=True)
        is_first = np.zeros(len(nodes), bool)
        is_first[firsts] = True
        return (is_first.cumsum() - 1)[firsts][labels], is_first

    def _merge(self) -> None:
        from scipy.sparse import coo_array, csgraph

        if self._count:
            ends, size = np.concatenate(self._waiting, 1), len(self._labels)
            graph = coo_array((np.ones(self._count, bool), tuple(ends)), (size, size))
            self._labels = csgraph.connected_components(graph, directed=False)[1][self._labels]
        self._waiting, self._count = [], 0


def of_index(
    version: DenseVersion, threshold: float, exclude: RowFilter | None, only: RowFilter | None, recall: float | None
) -> Duplicates:
    """See `Snapshot.duplicates`."""
    eligible, groups = np.zeros(version.row_count, bool), Groups(version.row_count)
    with version.backend.guard():
        eligible[to_numpy(version.table.rows[version.slots_in(version.slot_mask(exclude, only))])] = True
    unsettled = settle_large_groups([version], eligible, np.arange(version.row_count), threshold, groups)
    left = None if np.count_nonzero(unsettled) == version.live else unsettled
    groups.link_pairs(pair_pieces(version, threshold, None, left, recall))
    rows, labels = np.flatnonzero(eligible), np.full(version.row_count, -1)
    labels[rows], is_first = groups.of(rows)
    return Duplicates(labels, rows[is_first], rows[~is_first], np.arange(version.row_count))


def settle_large_groups(
    blocks: Sequence[DenseVersion], eligible: NDArray[np.bool_], nodes: Items, threshold: float, groups: Groups
) -> NDArray[np.bool_]:
    """Link the large groups among the `eligible` items, each as its entry in `nodes`. Returns those not settled."""
    search, rng = _Search.of(blocks, threshold), np.random.default_rng(0)
    unsettled, items = eligible.copy(), np.flatnonzero(eligible)
    sample = rng.choice(items, min(len(items) // SAMPLE_SHARE, MAX_SAMPLE), replace=False)
    with blocks[0].backend.guard(), progress("Finding copies", len(sample)) as advance:
        for batch in search.growing(sample):
            tried = batch[unsettled[batch]]
            counts = np.zeros(len(tried), np.int64)
            for hits in search.hits(tried, unsettled, search.similarity):
                counts += np.bincount(hits.queries, minlength=len(tried))
            for leader in tried[counts >= MANY]:
                if unsettled[leader]:
                    for layer in _layers(search, leader, unsettled, rng):
                        groups.link(nodes[layer], np.broadcast_to(nodes[leader], len(layer)))
            advance(len(batch))
    return unsettled


def _layers(search: "_Search", leader: int, unsettled: NDArray[np.bool_], rng: np.random.Generator) -> Iterator[Items]:
    """Yield the layers of a leader's group, and take each large one out of `unsettled`."""
    unsettled[leader] = False
    layer = concatenate(search.hits(np.array([leader]), unsettled, search.similarity))
    yield layer.ids
    while len(layer.ids) >= MANY:
        unsettled[layer.ids] = False
        near = concatenate(search.hits(np.array([leader]), unsettled, search.reach(leader, layer)))
        unreached = np.zeros_like(unsettled)
        unreached[near.ids] = True
        for batch in search.growing(rng.permutation(layer.ids)):
            if not unreached.any():
                break
            for hits in search.hits(batch, unreached, search.similarity):
                unreached[hits.ids] = False
        layer = near.take(~unreached[near.ids])
        yield layer.ids


class _Search(NamedTuple):
    """Range searches of several blocks, whose queries and hits are items."""

    blocks: Sequence[DenseVersion]
    starts: Items  # of each block, and the end of the last
    similarity: float  # the lowest of a pair
    norms: NDArray[np.float64]  # of the items, under dot

    @classmethod
    def of(cls, blocks: Sequence[DenseVersion], threshold: float) -> "_Search":
        similarity = similarity_threshold(blocks[0], threshold)
        starts = np.cumsum([0, *(block.row_count for block in blocks)])
        norms = np.zeros(starts[-1] * (blocks[0].spec.metric == "dot"))
        for block, start in zip(blocks, starts, strict=False) if len(norms) else ():
            with block.backend.guard():
                live = block.slots_in(block.live_mask)
                norms[to_numpy(block.table.rows[live]) + start] = to_numpy(block.table.norms[live])
        return cls(blocks, starts, similarity, norms)

    def growing(self, items: Items) -> Iterator[Items]:
        """Split queries into batches that double. The hits of one thin out those of the next, if they are many."""
        start, most = 0, most_queries(self.blocks[0])
        while start < len(items):
            yield items[start : (start := start + min(start + 1, most))]

    def hits(self, queries: Items, among: NDArray[np.bool_], similarity: float) -> Iterator[FlatHits]:
        """Yield the hits of some items in bounded pieces, on the host and in no order."""
        if not len(queries):
            return
        vectors = self._vectors(queries)
        for block, start in zip(self.blocks, self.starts, strict=False):
            allowed, eligible = block.eligible(None, among[start : start + block.row_count])
            for first, _, found in collect(block, allowed, block.slots, eligible, vectors, similarity):
                numbers, scores, rows = map(to_numpy, found)
                yield FlatHits(numbers + first, scores, rows + start)

    def reach(self, leader: int, layer: FlatHits) -> float:
        """The lowest similarity to the leader of a row that is in a pair with some row of a layer of its hits."""
        metric, tiny = self.blocks[0].spec.metric, float(np.finfo(np.float32).tiny)
        if metric in DISTANCES:
            distances = float(layer.scores.max()), -self.similarity
            lowest = -(sum(math.sqrt(max(0, square) + tiny) for square in distances) ** 2) * (1 + SLACK)
        elif metric == "cosine":  # the distance of two unit vectors is the root of 2 less twice their cosine
            cosines = float(layer.scores.min()), self.similarity
            lowest = 1 - sum(math.sqrt(max(0, 2 - 2 * cosine) + SLACK) for cosine in cosines) ** 2 / 2
        else:  # a product with a row of the layer differs from the leader's by at most their distance times the norm
            squares = (self.norms[layer.ids] ** 2 + self.norms[leader] ** 2) * (1 + SLACK) - 2 * layer.scores
            radius = math.sqrt(max(0, squares.max()) + tiny)
            lowest = self.similarity - abs(self.similarity) * SLACK - radius * self.norms.max() * (1 + SLACK) - tiny
        with np.errstate(over="ignore"):
            return float(np.nextafter(np.float32(lowest), np.float32(-np.inf)))

    def _vectors(self, items: Items) -> Array:
        """The stored vectors of some items, on the device."""
        backend, owners = self.blocks[0].backend, self.starts.searchsorted(items, "right") - 1
        found, places = [], np.argsort(np.argsort(owners, stable=True))
        for at in np.unique(owners).tolist():
            block, rows = self.blocks[at], backend.put(items[owners == at] - self.starts[at])
            found.append(backend.put(block.table.vectors[block.slots_of(rows)]))
        return found[0] if len(found) == 1 else backend.xp.concatenate(found)[backend.put(places)]
