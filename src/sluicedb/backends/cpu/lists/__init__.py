"""Inverted lists on the CPU. See `backends.lists`."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sluicedb.arrays import Array
from sluicedb.backends.cpu import isa, threads
from sluicedb.backends.cpu.lists import clusters, fields, scan, whole
from sluicedb.backends.cpu.lists.fields import COPIED, PAGE
from sluicedb.backends.cpu.lists.panels import GROUP, WIDTH, as_panels
from sluicedb.backends.cpu.memory import aligned, as_float32, as_stored
from sluicedb.backends.lists import Book, Pages, Shape
from sluicedb.backends.protocol import Backend, BadQuery, Order
from sluicedb.checks import METRICS

HIGHEST_FIRST = Order(0x7F800000, 0)
PASS_BYTES = 2**24
KEPT_BYTES = 2**20
QUEUE = 1024  # rows that may wait, beyond 16 for each hit
EVERY_ROW = np.empty(0, np.bool_)


class Prepared(NamedTuple):
    book: Book
    centroids: Array  # panels
    bias: Array  # minus infinity past the last list
    words: scan.Words


class Desks(threading.local):
    """A thread keeps its last scratch if that is small, because making it takes as long as a small search."""

    made: tuple[Shape, int, scan.Desk] | None = None

    def get(self, shape: Shape, k: int) -> scan.Desk:
        if self.made and self.made[:2] == (shape, k):
            return self.made[2]
        row, entries, queue = _row(shape), max(PAGE, 1 << shape.bits), QUEUE + 16 * min(k, 2**14)
        tables = aligned((shape.subvectors + 7, entries), np.dtype(np.uint8))
        tables[shape.subvectors :] = 0
        desk = scan.Desk(
            aligned((shape.subvectors, entries), np.dtype(np.float32)), np.empty(shape.subvectors, np.float32), tables,
            np.empty(PAGE, np.float32), np.empty(k, np.int64), np.empty((queue, 2), np.int64),
            np.empty((queue, 2), np.float32), _wide(shape.dim), row, row[: shape.dim].reshape(1, -1),
        )  # fmt: skip
        self.made = (shape, k, desk) if sum(part.nbytes for part in desk) <= KEPT_BYTES else None
        return desk


_desks = Desks()


class Kernels:
    page = PAGE
    chunk_bytes = 2**24
    residual_error = anchor_error = 0.0

    nearest = staticmethod(clusters.nearest)
    totals = staticmethod(clusters.totals)

    def __init__(self, backend: Backend) -> None:
        self._backend, self.scratch_bytes = backend, backend.scratch_bytes

    def pack(self, labels: Array, shape: Shape) -> Array:
        codes = np.zeros((labels.shape[1], shape.code_size), np.uint8)
        threads.share(lambda cursor: fields.pack_rows(cursor, labels, shape.bits, codes), labels.size)
        return codes

    def residuals(self, book: Book, codes: Array) -> Array:
        shape, words, flat = book.shape, _words(book), np.require(codes, requirements=("C", "W")).reshape(-1)
        rows = np.empty((len(codes), shape.dim), np.float32)

        def work(cursor: NDArray[np.int64]) -> None:
            fields.decode_rows(cursor, flat, shape.code_size, words, _sizes(shape), _row(shape), rows)

        threads.share(work, rows.size)
        return rows

    def new_codes(self, capacity: int, shape: Shape) -> Array:
        """A line of a page holds the same byte of each code. A scan may read a few lines past the last page."""
        if not shape.bits:
            return self._backend.empty((capacity, PAGE, shape.code_size), "uint8")
        lines = self._backend.empty((capacity * shape.code_size + 8, PAGE), "uint8")
        return lines[:-8].reshape(capacity, shape.code_size, PAGE).swapaxes(1, 2)

    def prepare(self, book: Book) -> Prepared:
        centroids = as_panels(book.shifted)
        bias = np.full(len(centroids) * WIDTH, -np.inf, np.float32)
        bias[: len(book.bias)] = book.bias
        metric, panels = METRICS.index(book.shape.metric), as_panels(book.codebooks)
        words = scan.Words(metric, bool(book.residual), _sizes(book.shape), panels, _words(book), book.anchors, bias)
        return Prepared(book, centroids, bias, words)

    def search(
        self, prepared: Prepared, pages: Pages, allowed: Array | None, queries: Array, k: int, probes: int,
        least: float = -math.inf,
    ) -> tuple[Array, Array]:  # fmt: skip
        shape, batch = prepared.book.shape, len(queries)
        scores, ids = self._backend.empty((batch, k), "float32"), self._backend.empty((batch, k), "int64")
        mask = EVERY_ROW if allowed is None else np.require(allowed, requirements=("C", "W"))
        kept = max(1, min(k, int(pages.depths[probes - 1]) * PAGE))
        step = max(1, PASS_BYTES // (4 * len(prepared.bias) + 12 * probes + 8 * shape.dim + 8 * kept))
        for start in range(0, batch, step):
            part = slice(start, start + step)
            given = as_float32(queries[part])
            moved = np.zeros((-(-len(given) // GROUP) * GROUP, shape.subvectors * shape.width), np.float32)
            if (bad := scan.move(given, prepared.words.metric, prepared.book.origin, moved)) >= 0:
                raise BadQuery(start + bad)
            ranks, probed = self._backend.topk(_ranks(prepared, moved)[: len(given)], probes, HIGHEST_FIRST)
            if shape.bits:
                keys = _scan(prepared, pages, mask, given, moved, probed, ranks, kept, least)
            else:
                keys = whole.scan(pages, prepared.words.metric, mask, given, probed, kept, least)
            keys.sort()
            scan.emit(keys, shape.metric == "l2", scores[part], ids[part])
        return scores, ids

    def refine(
        self, vectors: Array, metric: str, queries: Array, slots: Array, ids: Array, k: int
    ) -> tuple[Array, Array]:
        given, stored, keys = as_float32(queries), as_stored(vectors), self._backend.empty(ids.shape, "int64")

        def work(cursor: NDArray[np.int64]) -> None:
            scan.rescore(cursor, stored, METRICS.index(metric), given, slots, ids, keys, _wide(given.shape[1]))

        threads.share(work, ids.size * (50 + given.shape[1] / 4), len(ids))
        keys.sort()
        scores, best = np.empty((len(ids), k), np.float32), np.empty((len(ids), k), np.int64)
        scan.emit(keys, metric == "l2", scores, best)
        return scores, best


def _ranks(prepared: Prepared, moved: Array) -> Array:
    ranks = np.empty((len(moved), len(prepared.bias)), np.float32)
    threads.share(
        lambda cursor: scan.rank_lists(cursor, prepared.centroids, prepared.bias, moved, ranks),
        ranks.size * moved.shape[1] / isa.FLOAT_PRODUCTS_PER_NS,
        -(-len(moved) // scan.BLOCK),
    )
    return ranks


def _scan(
    prepared: Prepared, pages: Pages, allowed: Array, queries: Array, moved: Array, probed: Array, ranks: Array,
    k: int, least: float,
) -> Array:  # fmt: skip
    """Each query's keys, in no order, among which are its k best."""
    shape, words, (batch, probes) = prepared.book.shape, prepared.words, probed.shape
    shelf = scan.Shelf(
        pages.codes.swapaxes(1, 2).reshape(-1), PAGE * shape.code_size, pages.rows, pages.terms, pages.sizes,
        pages.first, pages.order, pages.margins, allowed,
    )  # fmt: skip
    rows = PAGE * len(pages.order) * probes / len(pages.sizes)
    each = rows * shape.subvectors / fields.LOOKUPS_PER_NS
    shares = max(1, min(threads.CORES // batch, int(each // threads.WORTH_A_THREAD_NS)))
    keys = np.empty((batch, shares, k), np.int64)

    def work(cursor: NDArray[np.int64]) -> None:
        scan.scan(cursor, words, shelf, queries, moved, probed, ranks, least, keys, _desks.get(shape, k))

    threads.share(work, batch * (each + (shape.dim << shape.bits) / 16 + k * shape.dim), batch * shares)
    return keys.reshape(batch, -1)


def _sizes(shape: Shape) -> tuple[int, int, int]:
    return shape.subvectors, shape.bits, shape.width


def _words(book: Book) -> NDArray[Any]:
    return np.concatenate([book.codebooks.reshape(-1), np.zeros(COPIED, np.float32)])


def _row(shape: Shape) -> NDArray[np.float32]:
    return np.empty(shape.subvectors * shape.width + COPIED, np.float32)


def _wide(dim: int) -> NDArray[np.float64]:
    return np.empty((1, -(-dim // 32) * 32))
