"""Which tables get a PCA sketch, what it costs in memory, and what happens when learning it fails."""

import numpy as np
import pytest
from helpers import assert_exact, gaussian, on_host
from pca_fixtures import NARROW, WIDE, build, make, pca_tiers

from sluicedb import Index, backends
from sluicedb.backends.protocols.backend import SearchJob
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.dense import audit, pca

pytestmark = pytest.mark.compiled


def has_only_other_sketches(index):
    return Tier.INT8 in audit.tiers(index) and not pca_tiers(index)


def steep(rng, count, width, dtype="float32"):
    """Rows that vary in a few dozen directions."""
    return (gaussian(rng, count, width) * 0.95 ** np.arange(width, dtype=np.float32) + 0.1).astype(dtype)


def test_an_index_gains_the_sketch_as_it_grows_with_no_step_by_the_user(device, rng):
    rows = steep(rng, 30_000, 92)
    index = Index.build(rows[:15_000], "l2", device=device)
    assert has_only_other_sketches(index)
    index.add(rows[15_000:])
    assert audit.tiers(index)[2:] == PCA_TIERS[:2]
    assert_exact(index, rows, rows[:2] + np.float32(0.01), 10)


def test_rows_that_vary_in_all_directions_alike_keep_the_other_sketches(device, rng):
    assert has_only_other_sketches(Index.build(gaussian(rng, 30_000, 92), "l2", device=device))


def test_the_planner_takes_a_pca_tier_for_rows_that_suit_it(device, rng):
    rows = steep(rng, 100_000, 92)
    index = build(rows, "l2", device)
    index.search(rows[:512])
    assert index._version.planner.plan(SearchJob(len(rows), len(rows), 512, 10)).tier in PCA_TIERS


@pytest.mark.parametrize(("width", "learnt"), [(91, False), (92, True), (pca.MAX_DIM + 1, False)])
def test_the_widths_that_get_a_basis(rng, few_rows_suffice, width, learnt):
    assert bool(pca_tiers(Index.build(steep(rng, 300, width), device="cpu"))) == learnt


@pytest.mark.parametrize("count", [1, 2, 3, 65])
def test_very_few_rows(device, rng, any_rows_suffice, count):
    rows, queries = make("embeddings", rng, count, 2)
    assert_exact(Index.build(rows, "l2", device=device), rows, queries, 2)


@pytest.mark.parametrize("size", [0, 1e-22, 1e17])
def test_rows_of_too_little_or_too_much_spread_keep_the_other_sketches(device, rng, any_rows_suffice, size):
    rows, queries = make("embeddings", rng, 301, 2)
    index = Index.build(rows * np.float32(size), "dot", device=device)
    assert has_only_other_sketches(index)
    assert_exact(index, rows * np.float32(size), queries, 5)


def test_each_tier_reads_more_and_leaves_less(device, rng, few_rows_suffice):
    basis = build(make("embeddings", rng, 3001, 1)[0], "l2", device)._version.table.pca.basis
    assert basis.planes == dict(zip(PCA_TIERS, (1, 2, 3, 4), strict=True))
    shares = list(basis.tail_shares.values())
    assert shares == sorted(shares, reverse=True) and shares[-1] < 1e-6


@pytest.mark.parametrize("name", ["embeddings", "low_rank", "duplicates"])
def test_the_matrix_lengthens_no_vector(device, rng, few_rows_suffice, name):
    matrix = on_host(build(make(name, rng, 501, 1)[0], "l2", device)._version.table.pca.basis.matrix)
    assert 0.999 < np.linalg.norm(np.concatenate(matrix, axis=1).astype(np.float64), 2) <= 1
    assert not matrix[:, :, -1].any()


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_matrix_that_might_lengthen_a_vector_is_not_used(device, rng, few_rows_suffice, monkeypatch, factor):
    sound = pca._matrix
    monkeypatch.setattr(pca, "_matrix", lambda *arguments: sound(*arguments) * factor)
    assert has_only_other_sketches(Index.build(make("embeddings", rng, 501, 1)[0], "l2", device=device))


def test_few_ordinary_rows_are_outliers(device, rng, few_rows_suffice):
    rows, _ = make("outlier_rows", rng, 5001, 1)
    outliers = on_host(build(rows, "l2", device)._version.table.pca.outliers)[: len(rows)]
    assert outliers[-1] == 0b1111 and (outliers != 0).mean() < 0.04


@pytest.mark.parametrize("vectors_on", ["device", "host"])
@pytest.mark.parametrize("width", [92, 129, NARROW, 449, 513, WIDE])
def test_sketches_keep_to_their_budget(device, rng, any_rows_suffice, width, vectors_on):
    """Rows that no basis suits take the most planes. A plane is mostly empty just past a multiple of 64."""
    rows = gaussian(rng, 2048, width, "float16")
    index = Index.build(rows, device=device, vectors_on=vectors_on)
    memory = index.memory()
    assert pca_tiers(index) or vectors_on == "host"
    assert memory.total == memory.vectors + memory.sketches + memory.bookkeeping + memory.spare
    assert rows.size <= memory.sketches <= 1.5 * rows.size + 32 * len(rows)


def test_sketches_shrink_on_rows_that_suit_a_basis(device, rng, few_rows_suffice):
    rows = steep(rng, 2048, 640, "float16")
    flat = Index.build(gaussian(rng, 2048, 640, "float16"), device=device)
    assert build(rows, "cosine", device).memory().sketches < 0.8 * flat.memory().sketches


@pytest.mark.parametrize(("width", "metric", "dtype"), [(NARROW, "l2", "float32"), (WIDE, "cosine", "float16")])
def test_an_index_works_without_memory_for_the_sketch(device, rng, few_rows_suffice, monkeypatch, width, metric, dtype):
    backend = backends.choose(device)[0]
    empty, refused = backend.empty, []

    def short(shape, dtype, *spare):
        if dtype == "int8" and shape[2:] == (64,) and shape[0] <= 8:
            refused.append(shape)
            raise MemoryError
        return empty(shape, dtype, *spare)

    monkeypatch.setattr(backend, "empty", short)
    rows, queries = make("embeddings", rng, 1001, 2, width, dtype)
    index = Index.build(rows, metric, device=device)
    assert refused and has_only_other_sketches(index)
    assert_exact(index, rows, queries, 10)
