"""Scan lists of product-quantised codes, for one query at a time.

1. The query's products with all the codewords form a table for each subvector, which is rounded to bytes.
2. `lookup_tables` sums those over each page, which gives every row an upper and a lower bound on its estimate. The k-th
   best lower bound so far is the threshold, and a row whose upper bound reaches it joins a queue of candidates.
3. The queue is drained when it is full, and at the end. If many of its rows still reach the threshold, they get tighter
   bounds from the unrounded tables. That leaves little more than k rows to be decoded and scored exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from sluicedb.backends.cpu.dense.exact_score import similarity, squared_norm, widen
from sluicedb.backends.cpu.lists import arguments, pools
from sluicedb.backends.cpu.lists.arguments import LOW_BITS, PAGE, ListsView, QuantiserView, SearchBatch, is_eligible
from sluicedb.backends.cpu.lists.codes import decode, new_decode_buffer, next_label
from sluicedb.backends.cpu.lists.lookup_tables import LOOKUPS_PER_NS, bound_page
from sluicedb.backends.cpu.lists.panels import fill_table
from sluicedb.backends.cpu.runtime.scratch import borrow
from sluicedb.backends.cpu.selection.heap import key_similarity
from sluicedb.backends.protocols.lists import CONSTANT, LINEAR, SQUARE, CodeSpec
from sluicedb.core.arrays import Array
from sluicedb.host import threads
from sluicedb.host.buffers import FLOAT32, empty_aligned, padded_dim
from sluicedb.host.intrinsics import claims, lowest_bit, prefetch
from sluicedb.host.jit import COSINE, L2, Fields, Integer, helper, inlined_helper
from sluicedb.host.parallel_kernel import parallel_kernel

ENTRY_ERROR = 0.51  # the most that a byte entry is off, in steps: a half, and a little for the float32 sums
QUEUE = 1024  # the queue holds this many candidates, and 16 more for each hit

SLOT, LIST_ID = range(2)  # the columns of `ScanScratch.queue`
BOUND, CENTROID_PRODUCT, SLACK = range(3)  # the columns of `ScanScratch.queue_terms`


class ScanScratch(NamedTuple):
    """One thread's buffers."""

    products: Array  # float32 [subvectors, entries]: the unrounded tables
    minima: Array  # float32 [subvectors]: each table's lowest product
    tables: Array  # uint8 [subvectors + 7, entries]: steps above those minima. The last 7 tables are zeros
    bounds: Array  # float32 [PAGE]: the upper bounds of the current page
    lower_bounds: Array  # int64: a pool of the best lower bounds
    queue: Array  # int64 [capacity, 2]
    queue_terms: Array  # float64 [capacity, 3]
    query: Array  # float64 [1, padded dim]
    decoded: Array  # float32: what `decode` writes to
    row: Array  # float32 [1, dim]: a view of the start of `decoded`


def _new_scratch(spec: CodeSpec, k: int) -> Fields:
    decoded, entries, capacity = new_decode_buffer(spec), max(PAGE, 1 << spec.bits), QUEUE + 16 * min(k, 2**14)
    tables = empty_aligned((spec.subvectors + 7, entries), np.dtype(np.uint8))
    tables[spec.subvectors :] = 0
    return ScanScratch(
        empty_aligned((spec.subvectors, entries), FLOAT32), np.empty(spec.subvectors, FLOAT32), tables,
        np.empty(PAGE, FLOAT32), pools.new_pools(1, k)[0], np.empty((capacity, 2), np.int64), np.empty((capacity, 3)),
        np.empty((1, padded_dim(spec.dim))), decoded, decoded[None, : spec.dim],
    )[:]  # fmt: skip


@helper
def _make_tables(quantiser: QuantiserView, shifted: Array, q: int, scratch: ScanScratch) -> tuple[float, float]:
    """Fill in query q's tables. A sum of byte entries stands for `offset + step * sum`; returns step and offset."""
    products, minima, tables = scratch.products, scratch.minima, scratch.tables
    subvectors, bits, _ = quantiser.sizes
    widest = offset = 0.0
    for part in range(subvectors):
        minima[part], highest = fill_table(quantiser.codeword_panels, part, shifted, q, products)
        widest, offset = max(widest, highest - minima[part]), offset + minima[part]
    step = max(widest / 255, 2.0**-120)
    scale = np.float32(1 / step)
    for part in range(subvectors):
        lowest = minima[part]
        for j in range(1 << bits):
            tables[part, j] = np.int32((products[part, j] - lowest) * scale + np.float32(0.5))
    return step, offset


@helper
def _sum_products(codes: Array, start: int, bits: int, products: Array) -> float:
    """Sum the unrounded entries for the code in a page whose first byte is `codes[start]`."""
    stream, one, other = (start, 0, 0), np.float32(0), np.float32(0)
    for part in range(len(products)):
        label, stream = next_label(codes, stream, np.int64(PAGE), bits)
        one, other = other, one + products[part, np.uint64(label)]  # two chains of additions overlap
    return np.float64(one) + other


@helper
def _as_estimate(value: float, shifted_squares: float, metric: int) -> float:
    """Put a similarity on the scale of the estimates."""
    return (value + shifted_squares) / 2 if metric == L2 else value


@inlined_helper
def _offer_lower_bound(pool: Array, upper: float, error: float, slot: Integer, threshold: float) -> float:
    """Add the lower bound of a row whose estimate is off by at most `error` to a pool. Returns the new threshold."""
    lower = np.float64(np.float32(upper - 2 * error))
    if lower > threshold and pools.offer(pool, lower, slot & LOW_BITS, np.bool_(False)):
        return max(threshold, pools.threshold_of(pool))
    return threshold


@helper
def _tighten(quantiser: QuantiserView, lists: ListsView, scratch: ScanScratch, queued: int, threshold: float) -> float:
    """Bound the queue's rows from the unrounded tables, if over 1.5 k of them still pass. Returns the new threshold."""
    pool, terms, cosine = scratch.lower_bounds, scratch.queue_terms, quantiser.metric == COSINE
    _, bits, _ = quantiser.sizes
    pools.trim(pool, np.int64(0))
    threshold, passing = max(threshold, pools.threshold_of(pool)), 0
    for i in range(queued):
        passing += terms[i, BOUND] >= threshold
    if 2 * passing <= 3 * pools.k_of(pool):
        return threshold
    pool[pools.COUNT] = 0  # so that no row counts twice
    for i in range(queued):
        if terms[i, BOUND] >= threshold:
            slot, slack = scratch.queue[i, SLOT], terms[i, SLACK]
            start, term = slot // PAGE * lists.page_bytes + slot % PAGE, lists.terms[slot // PAGE, slot % PAGE]
            product = _sum_products(lists.codes, start, bits, scratch.products) + terms[i, CENTROID_PRODUCT] + slack
            terms[i, BOUND] = product * term if cosine else product + term
            threshold = _offer_lower_bound(pool, terms[i, BOUND], slack * term if cosine else slack, slot, threshold)
    pools.trim(pool, np.int64(0))
    return max(threshold, pools.threshold_of(pool))


@helper
def _drain(
    quantiser: QuantiserView, lists: ListsView, scratch: ScanScratch, queued: int, hits: Array, shared: bool,
    threshold: float, norms: tuple[float, float],
) -> float:  # fmt: skip
    """Score the queue's rows that can still be hits, and add them to the pool `hits`. Returns the new threshold.

    `norms` is the squared norms of the query as given and as shifted.
    """
    threshold = _tighten(quantiser, lists, scratch, queued, threshold)
    row, (squares, shifted_squares) = scratch.row[0], norms
    zero: Integer = np.int64(0)
    for i in range(queued):
        if scratch.queue_terms[i, BOUND] >= threshold:
            slot, centroid = scratch.queue[i, SLOT], quantiser.centroids[scratch.queue[i, LIST_ID]]
            start = slot // PAGE * lists.page_bytes + slot % PAGE
            decode(lists.codes, start, np.int64(PAGE), quantiser.codewords, quantiser.sizes, scratch.decoded)
            for j in range(len(row)):
                row[j] += centroid[j]
            value = similarity(scratch.row, zero, scratch.query, zero, squares, quantiser.metric)
            value = 0.0 if math.isnan(value) else value  # a zero vector has no cosine
            if pools.offer(hits, value, np.int64(lists.rows[slot // PAGE, slot % PAGE]), shared):
                threshold = max(threshold, _as_estimate(pools.threshold_of(hits), shifted_squares, quantiser.metric))
    return threshold


@parallel_kernel
def _scan(
    cursor: Array, quantiser_fields: Fields, list_fields: Fields, batch_fields: Fields, shares: int, buffers: Fields
) -> None:
    """Each query's lists are split into `shares` equal parts, and a thread claims one share of one query at a time."""
    quantiser, lists, batch = QuantiserView(*quantiser_fields), ListsView(*list_fields), SearchBatch(*batch_fields)
    scratch, sizes, (subvectors, _, _) = ScanScratch(*buffers), quantiser.sizes, quantiser.sizes
    probed, allowed, queue, terms = batch.probed, batch.allowed, scratch.queue, scratch.queue_terms
    shared, cosine, lower_bounds = shares > 1, quantiser.metric == COSINE, scratch.lower_bounds
    for task in claims(cursor, len(probed) * shares, 1):
        q, share = task // shares, task % shares
        hits = batch.pools[q]
        queued: Integer = np.int64(0)
        lower_bounds[pools.COUNT] = lower_bounds[pools.THRESHOLD] = 0
        widen(batch.queries, q, scratch.query[0])
        _, shifted_squares = norms = squared_norm(batch.queries, q), squared_norm(batch.shifted, q)
        step, offset = _make_tables(quantiser, batch.shifted, q, scratch)
        threshold = _as_estimate(batch.threshold, shifted_squares, quantiser.metric)
        for j in range(probed.shape[1]):
            list_id, next_list = probed[q, j] & LOW_BITS, probed[q, min(j + 1, probed.shape[1] - 1)] & LOW_BITS
            margins, first, size = lists.margins[list_id], lists.page_starts[list_id], lists.sizes[list_id]
            slack = math.sqrt(shifted_squares) * margins[LINEAR] + margins[CONSTANT] + shifted_squares * margins[SQUARE]
            centroid_product = (np.float64(key_similarity(probed[q, j])) - quantiser.bias[list_id]) * quantiser.residual
            error = slack + ENTRY_ERROR * step * subvectors
            base, page_count = centroid_product + offset + error, -(-size // PAGE)
            start, stop = page_count * share // shares, page_count * (share + 1) // shares
            after_last = min(lists.page_starts[next_list], len(lists.page_table) - 1)
            for i in range(start, stop):
                page, left = np.int64(lists.page_table[first + i]), size - i * PAGE
                next_page = np.int64(lists.page_table[first + i + 1 if i + 1 < stop else after_last])
                for byte in range(0, 4 * PAGE, 64):
                    prefetch(lists.terms, next_page, byte)
                factors = np.float32(step), np.float32(base), np.float32(threshold)
                lanes = -1 if left >= PAGE else (1 << left) - 1
                lanes &= bound_page(lists, page, next_page, scratch.tables, sizes, factors, cosine, scratch.bounds)
                while lanes:
                    lane = lowest_bit(lanes)
                    lanes &= lanes - 1
                    if (len(allowed) or len(lists.delete_epochs)) and not is_eligible(lists, allowed, page, lane):
                        continue
                    bound, slot = np.float64(scratch.bounds[lane]), page * PAGE + lane
                    row_error = error * lists.terms[page, lane] if cosine else error
                    threshold = _offer_lower_bound(lower_bounds, bound, row_error, slot, threshold)
                    queue[queued, SLOT], queue[queued, LIST_ID], terms[queued, BOUND] = slot, list_id, bound
                    terms[queued, CENTROID_PRODUCT], terms[queued, SLACK] = centroid_product, slack
                    queued += 1
                    if queued == len(queue):
                        threshold = _drain(quantiser, lists, scratch, queued, hits, shared, threshold, norms)
                        queued = np.int64(0)
        _drain(quantiser, lists, scratch, queued, hits, shared, threshold, norms)


def scan(prepared: arguments.PreparedQuantiser, lists: ListsView, batch: SearchBatch, k: int) -> None:
    """Bring each query's best k rows into its pool. Threads share a query only if the batch leaves cores idle."""
    spec, (count, probes) = prepared.arrays.spec, batch.probed.shape
    lookup_ns = PAGE * len(lists.page_table) * probes / len(lists.sizes) * spec.subvectors / LOOKUPS_PER_NS
    query_ns = lookup_ns + (spec.dim << spec.bits) / 16 + k * (200 + spec.dim)  # with its tables and exact scores
    shares = max(1, min(threads.CORES // count, int(lookup_ns // threads.MIN_NS_PER_THREAD)))
    with borrow(_new_scratch, spec, k) as own:
        given = prepared.view[:], lists[:], batch[:], shares
        threads.run_parallel(_scan, given, count * query_ns, count * shares, own)
