"""Corpora that strain a bound or a selection. Each maps standard normal rows and queries to harder ones."""

import numpy as np
from helpers import DTYPES, WIDTH

CORPORA = {}


def corpus(function):
    CORPORA[function.__name__] = function
    return function


def make(name, rng, count, batch, width=WIDTH, dtype="float32"):
    """Rows of the storage type and float32 queries, valid under every metric. The last query is one of the rows."""
    rows, queries = CORPORA[name](rng, rng.standard_normal((count, width)), rng.standard_normal((batch, width)))
    rows, queries = rows.astype(DTYPES[dtype]), queries.astype(np.float32)
    rows[~rows.astype(bool).any(axis=1), 0] = 1
    queries[~queries.any(axis=1), 0] = 1
    queries[-1] = rows[rng.integers(count)]
    return rows, queries


def powers_of_ten(rng, array, low, high):
    return array * 10.0 ** rng.uniform(low, high, (len(array), 1))


def unit(array):
    return array / np.linalg.norm(array, axis=1, keepdims=True)


@corpus
def gaussian(rng, rows, queries):
    return rows, queries


@corpus
def clusters(rng, rows, queries):
    """Like real embeddings: a common direction, then topics, then noise."""
    topics = 3 * rows[0] + rows[:12]
    return tuple(unit(rng.choice(topics, len(noise)) + 0.3 * noise) for noise in (rows, queries))


@corpus
def offset(rng, rows, queries):
    return rows + 30_000, queries + 30_000


@corpus
def distant_queries(rng, rows, queries):
    """The query's constant term dwarfs what tells rows apart, and cosine and dot scores are all negative."""
    return rows + 100, queries - 1e6


@corpus
def central_queries(rng, rows, queries):
    """Queries along the centre, so that nothing is left of them to quantise."""
    rows = rows + 2
    return rows, np.outer(np.resize([1, -1, 0.5], len(queries)), rows.mean(axis=0))


@corpus
def zero_centre(rng, rows, queries):
    rows = np.round(8 * rows)
    rows[1::2] = -rows[:-1:2]
    return rows, queries


@corpus
def outlier_row(rng, rows, queries):
    rows[len(rows) // 3] *= 1e12
    return rows, queries


@corpus
def outlier_dimensions(rng, rows, queries):
    rows[:, 0] *= 1000
    rows[:, -1] += 5000
    queries[::2, 0] = 0
    queries[1::2, -1] *= 1000
    return rows, queries


@corpus
def mixed_norms(rng, rows, queries):
    return powers_of_ten(rng, rows, -15, 15), powers_of_ten(rng, queries, -15, 15)


@corpus
def largest_norms(rng, rows, queries):
    """Just inside the limit, with half the queries opposite the centre: distances reach 4e36."""
    queries = queries + 3
    queries[::2] *= -1
    return 0.99e18 * unit(rows + 3), 0.99e18 * unit(queries)


@corpus
def subnormal_products(rng, rows, queries):
    """Ordinary float32 components whose products, and so whose scores, are subnormal or zero."""
    return 1e-22 * rows, powers_of_ten(rng, queries, -24, -21)


@corpus
def subnormal_rows(rng, rows, queries):
    return powers_of_ten(rng, rows, -44, -38), powers_of_ten(rng, queries, 0, 15)


@corpus
def subnormal_queries(rng, rows, queries):
    return 1e10 * rows, powers_of_ten(rng, queries, -44, -38)


@corpus
def duplicates(rng, rows, queries):
    return rng.choice(rows[:7], len(rows)), queries


@corpus
def identical(rng, rows, queries):
    return np.broadcast_to(rows[0], rows.shape), queries


@corpus
def last_bits(rng, rows, queries):
    """Rows a few float32 steps apart, whose float64 scores differ but round to a handful of values."""
    return rows[0] * (1 + 2e-7 * rows), queries


@corpus
def small_integers(rng, rows, queries):
    """Sketches can hold these without error, which leaves the bound no slack, and ties are everywhere."""
    return np.sign(np.round(rows)), np.sign(np.round(queries))


@corpus
def one_hot(rng, rows, queries):
    return tuple(np.where(noise == noise.max(axis=1, keepdims=True), 1.0, 0.0) for noise in (rows, -queries))


@corpus
def orthogonal(rng, rows, queries):
    """The first query's products cancel, so that its scores are made of rounding error."""
    direction = unit(queries[:1])
    return rows - rows @ direction.T @ direction, queries


@corpus
def aligned_errors(rng, rows, queries):
    """One component sets the scale and the rest round to zero, all with one pattern of signs.

    The quantisation error of each side then points along the other side, where Cauchy-Schwarz is an equality.
    """
    signs = np.sign(rows[0])
    rows = signs * rng.uniform(0, 0.5, (len(rows), 1)) / rng.choice([7, 127], (len(rows), 1))
    rows[:, 0] = rng.choice([0, 1], len(rows))
    rows[1::2] = -rows[:-1:2]
    queries = signs * rng.uniform(0.4, 0.5, (len(queries), 1)) / 127
    queries[:, 0] = 0
    queries[::2, -1] = 1
    return rows, queries


@corpus
def best_last(rng, rows, queries):
    """Each row beats all before it, so that a threshold taken from earlier rows prunes nothing."""
    trend = np.outer(np.linspace(-3, 3, len(rows)), queries[0])
    return unit(rows[0] + trend + 1e-4 * rows), unit(queries[0] + 0.01 * queries)


@corpus
def best_first(rng, rows, queries):
    rows, queries = best_last(rng, rows, queries)
    return rows[::-1].copy(), queries
