"""Corpora that get a PCA sketch, and fixtures that let small ones have it."""

import functools

import numpy as np
import pytest
from corpora import powers_of_ten
from helpers import DTYPES

from sluicedb import Index
from sluicedb.core.bounds import PCA_TIERS
from sluicedb.dense import audit, pca

# Every width compiles GPU kernels of its own, so most tests share these. No tile or vector length divides them.
NARROW = 202  # where the PCA sketch is the only one, and has all four tiers
WIDE = 522  # where it stands beside the 8-bit sketch

CORPORA = {}


@pytest.fixture
def few_rows_suffice(monkeypatch):
    """A table of any length gets a basis, if its rows suit one."""
    monkeypatch.setattr(pca, "MIN_ROWS_PER_DIM", 0)
    monkeypatch.setattr(pca, "MIN_TRAINING_ROWS_PER_DIM", 6)
    monkeypatch.setattr(pca, "CALIBRATION_ROWS", 1024)


@pytest.fixture
def any_rows_suffice(few_rows_suffice, monkeypatch):
    """So do rows that vary in all directions alike."""
    monkeypatch.setattr(pca, "MAX_TAIL", 1)


def pca_tiers(index):
    return [tier for tier in audit.tiers(index) if tier in PCA_TIERS]


def build(rows, metric, device, **options):
    """An index that is sure to have a PCA sketch."""
    index = Index.build(rows, metric, device=device, **options)
    assert pca_tiers(index), "these rows got no PCA sketch"
    return index


@functools.cache
def directions(width):
    """The principal components of every corpus here, as rows, with the largest first."""
    return np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0]


def make(name, rng, count, batch, width=NARROW, dtype="float32"):
    """As `corpora.make`. A corpus maps rows and queries like embeddings, in principal coordinates, to harder ones."""
    spread = (np.arange(width) + 3.0) ** (-0.5 if width <= NARROW else -0.6)
    rows, queries = (rng.standard_normal((size, width)) * spread + 0.1 for size in (count, batch))
    rows, queries = (part @ directions(width) for part in CORPORA[name](rng, rows, queries))
    rows, queries = rows.astype(DTYPES[dtype]), queries.astype(np.float32)
    if batch > 1:
        queries[-1] = rows[rng.integers(count)]
    return rows, queries


def corpus(function):
    CORPORA[function.__name__] = function
    return function


@corpus
def embeddings(rng, rows, queries):
    return rows, queries


@corpus
def outlier_rows(rng, rows, queries):
    """The first and last rows, and others that share tiles with ordinary ones, are too long, or too far outside."""
    rows[::53] *= rng.uniform(1, 4, (len(rows[::53]), 1))
    rows[7::101] = rows[7::101, ::-1]
    rows[[0, -1]] *= [[3], [1000]]
    queries[0] = rows[7]
    return rows, queries


@corpus
def clipped_components(rng, rows, queries):
    """Some rows are of the usual length, but lie along one direction of a later plane, beyond the highest level."""
    rows[::150] = 0.1
    rows[::150, 70] += rng.uniform(-1.5, 1.5, len(rows[::150]))
    queries[:2] = 0.1
    queries[:2, 70] += [2, -2][: len(queries)]
    return rows, queries


@corpus
def queries_outside(rng, rows, queries):
    """Only the tails tell the rows apart."""
    rows, queries = rows - 0.1, queries - 0.1
    rows[:, -10:] *= 0.1
    queries[:, :-10] = 0
    return rows, queries


@corpus
def low_rank(rng, rows, queries):
    """The tails are made of rounding error, and so are the scores of the first query."""
    rows[:, 9:] = queries[0, :9] = 0
    return rows, queries


@corpus
def faint_tails(rng, rows, queries):
    """A tail is about the least that a difference of squared norms can show in float32, and decides the order."""
    rows[:, 40:] *= 3e-4
    queries[:, :40] *= 1e-6
    return rows, queries


@corpus
def one_direction(rng, rows, queries):
    return rows[0] + rows[:, :1] * rows[1], queries


@corpus
def duplicates(rng, rows, queries):
    return rng.choice(rows[:30], len(rows)), queries


@corpus
def far_centre(rng, rows, queries):
    return rows + 3000, queries + 3000


@corpus
def no_centre(rng, rows, queries):
    rows[1::2] = -rows[:-1:2]
    return rows, queries


@corpus
def huge_norms(rng, rows, queries):
    return 1e14 * rows, powers_of_ten(rng, queries, 10, 17)


@corpus
def tiny_norms(rng, rows, queries):
    """Scores are subnormal or zero."""
    return 1e-14 * rows, powers_of_ten(rng, queries, -36, -14)


@corpus
def mixed_norms(rng, rows, queries):
    rows[::9] = powers_of_ten(rng, rows[::9], -15, 15)
    return rows, powers_of_ten(rng, queries, -15, 15)
