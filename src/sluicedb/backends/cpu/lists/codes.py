"""Pack and decode codes, write them into the pages of the lists, and read them back.

A code is a stream of bits, least significant first, with one *label* for each subvector: the number of its codeword.
`insert` and `read_codes` match the array operations of `ivfpq.pages` bit for bit.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.cpu.dense.exact_score import squared_norm
from sluicedb.backends.cpu.lists import arguments
from sluicedb.backends.cpu.lists.arguments import COPY_WIDTH, PAGE, ListsView, PreparedQuantiser, as_writeable
from sluicedb.backends.protocols.lists import CodeSpec, InsertBatch, Pages
from sluicedb.core.arrays import Array
from sluicedb.core.memory import require
from sluicedb.core.sizes import cdiv
from sluicedb.host import threads
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, Vector, emitter, f32
from sluicedb.host.intrinsics import claims, prefetch, view_as
from sluicedb.host.jit import DOT, L2, Fields, Integer, helper, inlined_helper
from sluicedb.host.parallel_kernel import parallel_kernel

SPAN = 512  # rows that a thread claims at a time
PREFETCH_ROWS = 8

CodeSizes = tuple[int, int, int]  # see `QuantiserView.sizes`
BitStream = tuple[int, int, int]  # the index of the next byte, the bits left over from the last, and their number


@inlined_helper
def next_label(codes: Array, stream: BitStream, stride: Integer, bits: int) -> tuple[int, BitStream]:
    """Read one label from a code whose bytes are `stride` apart."""
    at, held, count = stream
    if count < bits:
        at, held, count = at + stride, held | np.int64(codes[np.uint64(at)]) << count, count + 8  # type: ignore[assignment]
    return held & (1 << bits) - 1, (at, held >> bits, count - bits)


@emitter
def _copy_floats(builder: Builder, source: ArrayAccess, start: Int64, target: ArrayAccess, at: Int64) -> None:
    target.store(source.load(Vector(f32, COPY_WIDTH), start), at)


@helper
def decode(codes: Array, start: int, stride: Integer, codewords: Array, sizes: CodeSizes, out: Array) -> None:
    """Write the codewords of the code `codes[start::stride]` side by side into `out`, from `new_decode_buffer`."""
    subvectors, bits, width = sizes
    if bits == 8 and width <= COPY_WIDTH:  # the usual code, in half the steps
        for part in range(subvectors):
            _copy_floats(codewords, ((part << 8) + codes[np.uint64(start + part * stride)]) * width, out, part * width)
        return
    stream = start, 0, 0
    for part in range(subvectors):
        label, stream = next_label(codes, stream, stride, bits)
        source = ((part << bits) + label) * width
        _copy_floats(codewords, source, out, part * width)
        for column in range(COPY_WIDTH, width, COPY_WIDTH):
            _copy_floats(codewords, source + column, out, part * width + column)


def new_decode_buffer(spec: CodeSpec) -> NDArray[np.float32]:
    return np.empty(spec.subvectors * spec.width + COPY_WIDTH, np.float32)


@parallel_kernel
def _decode_rows(
    cursor: Array, codes: Array, code_size: int, codewords: Array, sizes: CodeSizes, out: Array, buffer: Array
) -> None:
    for start in claims(cursor, len(out), SPAN):
        for i in range(start, min(start + SPAN, len(out))):
            decode(codes, i * code_size, np.int64(1), codewords, sizes, buffer)
            for j in range(out.shape[1]):
                out[i, j] = buffer[j]


def decode_residuals(prepared: PreparedQuantiser, codes: Array) -> Array:
    spec, view, flat = prepared.arrays.spec, prepared.view, as_writeable(codes).reshape(-1)
    rows = np.empty((len(codes), spec.dim), np.float32)
    given = flat, spec.code_size, view.codewords, view.sizes, rows
    threads.run_parallel(_decode_rows, given, rows.size, own=threads.PerThread(new_decode_buffer, spec))
    return rows


@parallel_kernel
def _pack_rows(cursor: Array, labels: Array, bits: int, out: Array) -> None:
    """`out` starts as zeros."""
    for start in claims(cursor, len(out), PAGE):
        for part in range(len(labels)):
            byte, shift = part * bits >> 3, part * bits & 7
            for i in range(start, min(start + PAGE, len(out))):
                out[i, byte] |= labels[part, i] << shift
                if shift + bits > 8:
                    out[i, byte + 1] |= labels[part, i] >> (8 - shift)


def pack(labels: Array, spec: CodeSpec) -> Array:
    codes = np.zeros((labels.shape[1], spec.code_size), np.uint8)
    threads.run_parallel(_pack_rows, (labels, spec.bits, codes), labels.size)
    return codes


@parallel_kernel
def _insert(
    cursor: Array, quantiser: arguments.QuantiserView, shifted_centroids: Array, lists: ListsView,
    batch_fields: Fields, own: Fields,
) -> None:  # fmt: skip
    """Insert rows in order of list, and raise this thread's `radii`. `row` is the start of `decoded`, as [1, dim]."""
    batch, (_, bits, _), (radii, decoded, row) = InsertBatch(*batch_fields), quantiser.sizes, own
    count, size, dim, components = len(batch.order), batch.codes.shape[1], row.shape[1], row[0]
    zero: Integer = np.int64(0)
    for start in claims(cursor, count, SPAN):
        for i in range(start, min(start + SPAN, count)):
            at, later = batch.order[i], batch.order[min(i + PREFETCH_ROWS, count - 1)]
            prefetch(batch.codes, later, 0)
            prefetch(batch.list_ids, later, 0)
            prefetch(batch.rows, later, 0)
            list_id, code = batch.list_ids[at], batch.codes[at]
            position = i + batch.offsets[list_id]
            page, lane = np.int64(lists.page_table[lists.page_starts[list_id] + position // PAGE]), position % PAGE
            if bits:
                target = lists.codes[page * lists.page_bytes + lane :]
                for byte in range(size):
                    target[np.uint64(byte * PAGE)] = code[byte]
                decode(code, zero, np.int64(1), quantiser.codewords, quantiser.sizes, decoded)
            else:
                target, centroid = lists.codes[page * lists.page_bytes + lane * size :], quantiser.centroids[list_id]
                for byte in range(size):
                    target[byte] = code[byte]
                vector = view_as(code, np.float32)
                for j in range(dim):
                    components[j] = vector[j] - centroid[j]
            squares = squared_norm(row, zero)  # of the residual
            radii[list_id] = max(radii[list_id], math.sqrt(squares) if squares >= 0 else math.inf)
            if quantiser.metric != DOT and quantiser.residual:
                shifted = shifted_centroids[list_id]
                for j in range(dim):
                    components[j] += shifted[j]
                squares = squared_norm(row, zero)
            term = -squares / 2 if quantiser.metric == L2 else 1 / math.sqrt(squares) if squares > 1e-60 else 0.0
            lists.rows[page, lane], lists.terms[page, lane] = batch.rows[at], 0.0 if quantiser.metric == DOT else term


def insert(prepared: PreparedQuantiser, pages: Pages, batch: InsertBatch, radii: Array) -> Array:
    spec, shifted, count = prepared.arrays.spec, prepared.arrays.shifted_centroids, len(batch.order)
    lists, codes, order, offsets = arguments.view_of(pages, spec), as_writeable(batch.codes), batch.order, batch.offsets
    batch = InsertBatch(np.array(batch.list_ids, np.int32), codes, np.array(batch.rows, np.int32), order, offsets)

    def new_scratch() -> Fields:
        decoded = new_decode_buffer(spec)
        return radii.copy(), decoded, decoded[None, : spec.dim]

    given, own = (prepared.view, shifted, lists, batch[:]), threads.PerThread(new_scratch)
    threads.run_parallel(_insert, given, count * (20 + spec.dim), cdiv(count, SPAN), own)
    return functools.reduce(np.maximum, [own_radii for own_radii, _, _ in own.copies])


@parallel_kernel
def _read_codes(cursor: Array, codes: Array, transposed: bool, slots: Array, out: Array) -> None:
    size = out.shape[1]
    for start in claims(cursor, len(slots), SPAN):
        for i in range(start, min(start + SPAN, len(slots))):
            code, lane = out[i], slots[i] % PAGE
            source = codes[(slots[i] - lane) * size + lane * (1 if transposed else size) :]
            if transposed:
                for byte in range(size):
                    code[byte] = source[np.uint64(byte * PAGE)]
            else:
                for byte in range(size):
                    code[byte] = source[byte]


def read_codes(pages: Pages, spec: CodeSpec, slots: NDArray[np.int64]) -> Array:
    require(len(slots) * spec.code_size)
    codes, out = arguments.view_of(pages, spec).codes, np.empty((len(slots), spec.code_size), np.uint8)
    nanoseconds = out.size / (2 if spec.bits else 8)
    threads.run_parallel(_read_codes, (codes, spec.bits > 0, slots, out), nanoseconds)
    return out
