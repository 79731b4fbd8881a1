"""The exact score, which every backend computes to the same bit: float64, 32 strided partial sums, a halving tree.

A METRIC of "" asks `ordered_sums` for squared norms alone. Such callers pass any pointer as the query, and take the
second result.
"""

from __future__ import annotations

import triton.language as tl

from sluicedb.backends.gpu.runtime.launch import F64, Int, Pointer, Tile, device_function, kernel


@device_function
def sum_by_halves(partial: Tile) -> Tile:
    """Sum [rows, up to 32] to [rows]. Each step adds just two terms, so the compiler cannot reorder the sum."""
    rows: tl.constexpr = partial.shape[0]
    for level in tl.static_range(5):
        if partial.shape[1] > 16 >> level:
            partial = tl.sum(tl.reshape(partial, (rows, 2, 16 >> level)), 1)
    return tl.reshape(partial, (rows,))


@device_function
def _set_bits(byte: Tile) -> Tile:
    """Count the bits of values below 256, by adding up ever wider fields."""
    pairs = byte - (byte >> 1 & 0x55)
    nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return nibbles + (nibbles >> 4) & 15


@device_function
def _differing_bits(starts: Tile, live: Tile, query: Tile, DIM: tl.constexpr) -> Tile:
    """The Hamming distances of the rows at `starts` from a query whose bytes are given as floats."""
    COLUMNS: tl.constexpr = 8 if DIM <= 8 else 32 if DIM <= 32 else 64
    counts = tl.zeros((starts.shape[0], COLUMNS), tl.int32)
    for base in range(0, DIM, COLUMNS):
        columns = base + tl.arange(0, COLUMNS)[None, :]
        inside = (columns < DIM) | (DIM % COLUMNS == 0)
        stored = tl.load(starts[:, None] + columns, live[:, None] & inside, 0)
        counts += _set_bits(stored.to(tl.int32) ^ tl.load(query + columns, inside, 0.0).to(tl.int32))
    return tl.sum(counts, 1)


@device_function
def ordered_sums(starts: Tile, live: Tile, query: Tile, DIM: tl.constexpr, METRIC: tl.constexpr) -> Tile:
    """For the rows at the pointers `starts`, their products with a float64 query, and their squared norms.

    Under l2 the first result is the squared distance. The norms are summed only under cosine, or if METRIC is "", in
    which case the query is not read.
    """
    STRIDES: tl.constexpr = (DIM + 31) // 32 if DIM < 192 else 6  # their loads are in flight together
    SUMS: tl.constexpr = 32 if DIM > 16 else 16 if DIM > 4 else 4  # any others would be zero
    main = tl.zeros((starts.shape[0], SUMS), tl.float64)
    squares = tl.zeros((starts.shape[0], SUMS), tl.float64)
    for base in range(0, DIM, 32 * STRIDES):
        parts = ()
        for stride in tl.static_range(STRIDES):
            columns = base + 32 * stride + tl.arange(0, SUMS)[None, :]
            inside = (columns < DIM) | (DIM % (32 * STRIDES) == 0)
            stored = tl.load(starts[:, None] + columns, live[:, None] & inside, 0.0)
            parts += ((stored, columns, inside),)  # type: ignore[assignment]
        if STRIDES > 1 and METRIC != "":
            tl.debug_barrier()  # or the assembler puts each load off until its turn, to free registers for the query
        for stride in tl.static_range(STRIDES):
            stored, columns, inside = parts[stride]
            x = stored.to(tl.float32).to(tl.float64)  # type: ignore[var-annotated]
            if METRIC != "":
                q = tl.load(tl.broadcast_to(query + columns, x.shape), inside, 0.0)
            if METRIC == "cosine":  # a product of two float32 is exact, so fusing changes no bit
                main, squares = tl.fma(x, q, main), tl.fma(x, x, squares)
            elif METRIC == "dot":
                main += x * q
            elif METRIC == "l2":
                main += (x - q) * (x - q)
            else:
                squares += x * x
    return sum_by_halves(main), sum_by_halves(squares)


@device_function
def similarities(
    starts: Tile, live: Tile, query: Tile, query_squares: Tile, DIM: tl.constexpr, METRIC: tl.constexpr
) -> Tile:
    """The float32 scores of the rows at `starts`, negated if they are distances."""
    if METRIC == "hamming":
        value = -_differing_bits(starts, live, query, DIM)
    else:
        value, squares = ordered_sums(starts, live, query, DIM, METRIC)
    if METRIC == "cosine":
        value /= tl.sqrt(squares * query_squares)
    elif METRIC == "l2":
        value = -value
    return value.to(tl.float32)


@kernel()
def squared_norms(vectors: Pointer, out: F64, count: Int, DIM: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Fill `out` [count] with the squared norms of `vectors` [count, DIM].

    `vectors` may start at any row of an aligned array: no load relies on more alignment than every row has.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tl.store(out + rows, ordered_sums(vectors + rows * DIM, rows < count, out, DIM, "")[1], rows < count)
