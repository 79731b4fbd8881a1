"""k-means, and encoding."""

import numpy as np
import pytest
from helpers import compiled
from ivfpq_kit import DIM, blobs, decoded, labels_of, made_up, normal

from sluicedb import backends
from sluicedb.clustering.kmeans import kmeans, sample_numbers
from sluicedb.core.arrays import to_numpy
from sluicedb.ivfpq import training
from sluicedb.ivfpq.coder import Coder


@pytest.fixture
def backend(device):
    return backends.choose(device)[0]


def distances(rows, centroids):
    return ((rows[:, None].astype(np.float64) - centroids) ** 2).sum(2)


@pytest.mark.quick
@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(("dim", "k", "offset"), [(3, 7, 0), (DIM, 131, 0), compiled(DIM, 10, 50_000)])
def test_an_iteration_moves_each_centroid_to_the_mean_of_its_rows(backend, rng, dim, k, offset):
    rows = normal(rng, 333, dim) + offset
    found, squares = kmeans(backend, rows, k, iterations=1, start=rows[:k]), distances(rows, rows[:k])
    means = [rows[squares.argmin(1) == i].mean(0, np.float64) for i in range(k)]
    np.testing.assert_allclose(found.centroids, means, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(found.objectives, [squares.min(1).sum()], rtol=1e-3)


def test_spherical_centroids_are_unit_and_rows_join_them_by_product(backend, rng):
    rows = blobs(rng, 200)
    start = rows[:5] / np.linalg.norm(rows[:5], axis=1, keepdims=True)
    found, products = kmeans(backend, rows, 5, iterations=1, spherical=True, start=rows[:5]), rows @ start.T
    sums = np.array([rows[products.argmax(1) == i].sum(0) for i in range(5)])
    np.testing.assert_allclose(found.centroids, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(found.objectives, [products.max(1).sum()], rtol=1e-4)


@pytest.mark.compiled
def test_the_seed_decides_the_result(backend, rng):
    rows = blobs(rng, 50_000)
    first, again, other = (kmeans(backend, rows, 100, iterations=5, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.centroids, again.centroids)
    assert not np.array_equal(first.centroids, other.centroids)
    assert (np.diff(first.objectives) < 0).all()


def test_empty_clusters_start_again(backend):
    rows = np.repeat(np.eye(3, dtype=np.float32), 30, 0)
    assert kmeans(backend, rows, 3, iterations=5, start=np.zeros((3, 3))).objectives[-1] == 0


@pytest.mark.kernels
@pytest.mark.parametrize("filing", ["l2", "dot"])
@pytest.mark.parametrize(("parts", "residual"), [(6, True), compiled(6, False), compiled(1, True)])
def test_rows_get_their_nearest_centroid_and_codewords(backend, rng, filing, parts, residual):
    quantiser, rows = made_up(rng, parts=parts, lists=9, filing=filing, residual=residual), normal(rng, 100, DIM)
    coder = Coder(backend, quantiser)
    list_ids, codes = map(to_numpy, coder.encode(rows))
    losses = distances(rows, quantiser.centroids) if filing == "l2" else -rows @ quantiser.centroids.T
    np.testing.assert_array_equal(list_ids, losses.argmin(1))
    np.testing.assert_array_equal(to_numpy(coder.assign(rows)), list_ids)
    left = np.pad(rows - quantiser.centroids[list_ids] * residual, [(0, 0), (0, -DIM % parts)]).reshape(100, parts, -1)
    wanted = [distances(left[:, part], book).argmin(1) for part, book in enumerate(quantiser.codebooks)]
    np.testing.assert_array_equal(labels_of(quantiser, codes).T, wanted)


@pytest.mark.compiled
def test_codes_lose_about_as_little_as_those_of_faiss(backend, rng):
    faiss, rows = pytest.importorskip("faiss"), blobs(rng, 12_000, 24, 300)
    theirs = faiss.IndexIVFPQ(faiss.IndexFlatL2(24), 24, 32, 6, 6)
    theirs.train(rows)
    quantiser = training.train(backend, rows, "l2", 32, 6, 6)
    ours = decoded(quantiser, *map(to_numpy, Coder(backend, quantiser).encode(rows)))
    assert ((ours - rows) ** 2).sum() < 1.03 * ((theirs.sa_decode(theirs.sa_encode(rows)) - rows) ** 2).sum()


def test_a_sample_is_spread_over_the_rows():
    numbers = sample_numbers(10**9, 1000, 0)
    assert (numbers // 10**6).tolist() == list(range(1000))
    assert sample_numbers(5, 1000, 0).tolist() == [0, 1, 2, 3, 4]
