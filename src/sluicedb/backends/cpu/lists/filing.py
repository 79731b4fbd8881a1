"""Write codes into their slots, with the terms of `ivfpq.filing`, and read them out again."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.dense.exact_score import squared_norm
from sluicedb.backends.cpu.lists.fields import PAGE, SPAN, decode
from sluicedb.backends.cpu.lists.views import Prepared, Shelf, Words, flat_codes, new_row, plain, shelf_of
from sluicedb.backends.protocols.lists import CodeSpec, InsertBatch, Pages
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require
from sluicedb.host import threads
from sluicedb.host.intrinsics import fetch_add, prefetch, view_as
from sluicedb.host.jit import DOT, L2, Integer, kernel

AHEAD = 8  # rows


@kernel
def _file(
    cursor: Array, book: Words, shifted: Array, shelf: Shelf, owners: Array, codes: Array, numbers: Array,
    ranking: Array, leaps: Array, reach: Array, words: Array, row: Array,
) -> None:  # fmt: skip
    """`row` is the start of `words`, as [1, dim]."""
    size, dim, flat = codes.shape[1], row.shape[1], row[0]
    zero: Integer = np.int64(0)
    while True:
        start = fetch_add(cursor, SPAN)
        if start >= len(ranking):
            break
        for i in range(start, min(start + SPAN, len(ranking))):
            at, later = ranking[i], ranking[min(i + AHEAD, len(ranking) - 1)]
            prefetch(codes, later, 0)
            prefetch(owners, later, 0)
            prefetch(numbers, later, 0)
            owner, code = owners[at], codes[at]
            place = i + leaps[owner]
            page, lane = np.int64(shelf.order[shelf.first[owner] + place // PAGE]), place % PAGE
            if book.sizes[1]:
                target = shelf.codes[page * shelf.page_bytes + lane :]
                for byte in range(size):
                    target[np.uint64(byte * PAGE)] = code[byte]
                decode(code, zero, np.int64(1), book.words, book.sizes, words)
            else:
                target, anchor = shelf.codes[page * shelf.page_bytes + lane * size :], book.anchors[owner]
                for byte in range(size):
                    target[byte] = code[byte]
                whole = view_as(code, np.float32)
                for j in range(dim):
                    flat[j] = whole[j] - anchor[j]
            squares = squared_norm(row, zero)
            reach[owner] = max(reach[owner], math.sqrt(squares) if squares >= 0 else math.inf)
            if book.metric != DOT and book.residual:
                centroid = shifted[owner]
                for j in range(dim):
                    flat[j] += centroid[j]
                squares = squared_norm(row, zero)
            term = -squares / 2 if book.metric == L2 else 1 / math.sqrt(squares) if squares > 1e-60 else 0.0
            shelf.rows[page, lane], shelf.terms[page, lane] = numbers[at], 0.0 if book.metric == DOT else term


def file(prepared: Prepared, pages: Pages, new: InsertBatch, reach: Array) -> Array:
    shape = prepared.book.shape
    owners, codes = np.array(new.owners, np.int32), plain(new.codes)
    shelf, numbers = shelf_of(pages, shape), np.array(new.rows, np.int32)

    def work(cursor: Array) -> Array:
        mine, words = reach.copy(), new_row(shape)
        _file(
            cursor, prepared.words, prepared.book.shifted, shelf, owners, codes, numbers, new.ranking, new.leaps, mine,
            words, words[None, : shape.dim],
        )  # fmt: skip
        return mine

    return functools.reduce(
        np.maximum, threads.run_parallel(work, len(codes) * (20 + shape.dim), -(-len(codes) // SPAN))
    )


@kernel
def _fetch(cursor: Array, codes: Array, across: bool, slots: Array, out: Array) -> None:
    size = out.shape[1]
    while True:
        start = fetch_add(cursor, SPAN)
        if start >= len(slots):
            break
        for i in range(start, min(start + SPAN, len(slots))):
            code, lane = out[i], slots[i] % PAGE
            source = codes[(slots[i] - lane) * size + lane * (1 if across else size) :]
            if across:
                for byte in range(size):
                    code[byte] = source[np.uint64(byte * PAGE)]
            else:
                for byte in range(size):
                    code[byte] = source[byte]


def fetch(pages: Pages, shape: CodeSpec, slots: NDArray[np.int64]) -> Array:
    require(len(slots) * shape.code_size)
    codes, out = flat_codes(pages, shape), np.empty((len(slots), shape.code_size), np.uint8)
    threads.run_parallel(
        lambda cursor: _fetch(cursor, codes, shape.bits > 0, slots, out), out.size / (2 if shape.bits else 8)
    )
    return out
