"""`kmeans` finds good centroids, and its labels and inertia are exactly those of the centroids that it returns."""

import numpy as np
import pytest
from helpers import METRICS, gaussian

from sluicedb import InputError, kmeans, reference
from sluicedb.backends.cpu import lists
from sluicedb.clustering.seeding import shuffled_sample
from sluicedb.host import threads


def blobs(rng, count, rows, dim=32):
    centres, which = 10 * rng.standard_normal((count, dim)), rng.integers(count, size=rows)
    return (centres[which] + rng.standard_normal((rows, dim))).astype(np.float32), which


def assert_consistent(found, rows, metric, weights=1):
    scores, ids = (part[:, 0] for part in reference.search(found.centroids, rows, 1, metric))
    assert found.labels.dtype == np.int64 and found.labels.tolist() == ids.tolist()
    best = {"l2": 0, "cosine": 1, "dot": np.linalg.norm(rows.astype(np.float64), axis=1)}[metric]
    losses = (best - scores.astype(np.float64)) * (-1 if metric == "l2" else 1)
    assert found.inertia == pytest.approx((weights * losses.clip(0)).sum(), rel=1e-9)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_separate_blobs_are_found(device, rng, metric):
    rows, which = blobs(rng, 12, 6000)
    found = kmeans(rows, 12, metric, device=device)
    assert found.centroids.shape == (12, 32) and found.centroids.dtype == np.float32
    assert len({*zip(found.labels, which, strict=True)}) == len({*found.labels}) == 12
    assert metric == "l2" or np.allclose(np.linalg.norm(found.centroids, axis=1), 1)
    assert_consistent(found, rows, metric)


@pytest.mark.compiled
def test_a_seed_gives_the_same_bits_with_any_threads(device, rng):
    rows, weights = gaussian(rng, 20_000), rng.random(20_000)
    first = kmeans(rows, 20, weights=weights, seed=5, device=device)
    with threads.limit(1):
        again = kmeans(rows, 20, weights=weights, seed=5, device=device)
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first.centroids, kmeans(rows, 20, weights=weights, seed=6, device=device).centroids)


@pytest.mark.compiled
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_centroids_are_weighted_means(device, rng, scale):
    rows, _ = blobs(rng, 4, 500)
    weights = rng.integers(5, size=500) * scale
    rows[weights == 0] += 1000
    found = kmeans(rows, 4, weights=weights, device=device)
    means = [np.average(rows[mask], 0, weights[mask]) for mask in found.labels == np.arange(4)[:, None]]
    np.testing.assert_allclose(found.centroids, means, atol=1e-4)
    assert_consistent(found, rows, "l2", weights)


@pytest.mark.compiled
def test_a_heavy_row_is_not_lost_in_sampling_and_refine_uses_every_row(device, rng):
    rows, weights = gaussian(rng, 50_000), np.ones(50_000)
    rows[123], weights[123] = 100, 50_000
    mean = np.average(rows, 0, weights)
    np.testing.assert_allclose(kmeans(rows, 1, weights=weights, device=device).centroids[0], mean, rtol=0.05)
    np.testing.assert_allclose(kmeans(rows, 1, weights=weights, refine=1, device=device).centroids[0], mean, rtol=1e-5)


def test_sampled_weights_keep_their_sums(rng):
    weights, totals = rng.pareto(1.5, 200) * (np.arange(200) % 4 > 0), np.zeros(200)
    for _ in range(3000):
        chosen, raised = shuffled_sample(200, 50, weights, rng)
        totals[chosen] += raised * weights.max() / 3000
    assert not totals[::4].any()
    np.testing.assert_allclose(totals.reshape(10, 20).sum(1), weights.reshape(10, 20).sum(1), rtol=0.03)


@pytest.mark.compiled
@pytest.mark.parametrize("screened", [False, True])
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_the_objective_is_as_good_as_that_of_faiss(device, rng, monkeypatch, metric, screened):
    faiss = pytest.importorskip("faiss")
    monkeypatch.setattr(lists.Kernels, "screened_size", 0 if screened else np.inf)
    rows = gaussian(rng, 20_000)[:, :32] / np.arange(1, 33, dtype=np.float32) ** 0.5
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    peer = faiss.Kmeans(32, 64, spherical=metric == "cosine")
    peer.train(rows)
    scores = peer.assign(rows)[0]
    assert kmeans(rows, 64, metric, device=device).inertia <= (scores if metric == "l2" else 1 - scores).sum()


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_degenerate_inputs(device, rng, metric):
    rows = gaussian(rng, 40)[:, :32]
    assert sorted(kmeans(rows, 40, metric, device=device).labels) == list(range(40))
    copies = kmeans(rows[:3].repeat(50, 0), 8, metric, device=device)
    assert len({*copies.labels}) == 3 and copies.inertia < 1e-3
    for hard in np.stack([rows[0], -rows[0]]), rows * np.float32(1e17), rows * np.float32(1e-20):
        assert_consistent(kmeans(hard, len(hard) // 2, metric, device=device), hard, metric)


@pytest.mark.compiled
def test_tensors_and_other_types(device, rng):
    torch = pytest.importorskip("torch")
    rows = blobs(rng, 3, 300)[0].round()
    want = kmeans(rows, 3, device=device)
    found = kmeans(torch.tensor(rows, dtype=torch.float16, device=device), 3, device=device)
    assert found.labels.device.type == found.centroids.device.type == torch.device(device).type
    for other in found, kmeans(rows.astype(np.int16), 3, device=device), kmeans(rows.tolist(), 3, device=device):
        assert other.labels.tolist() == want.labels.tolist() and other.inertia == want.inertia


@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
def test_the_first_bad_row_is_named_whether_or_not_it_is_sampled(device, rng, metric):
    for bad in [31_234], range(31_234, 40_000):
        rows = rng.standard_normal((40_000, 32), np.float32)
        rows[bad, 1] = np.nan
        with pytest.raises(InputError, match=r"^vectors\[31234\] holds NaN"):
            kmeans(rows, 2, metric, device=device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": 0}, "clusters must be at least 1"),
        ({"clusters": 4}, "clusters is 4, but there are only 3 vectors"),
        ({"vectors": [1, 2]}, r"shape \(rows, dim\)"),
        ({"metric": "hamming"}, "metric must be"),
        ({"metric": "cosine"}, r"vectors\[1\] is a zero vector"),
        ({"seed": -1}, "seed must not be negative"),
        ({"weights": [1, 1]}, r"weights must have shape \(3,\)"),
        ({"weights": [1, -1, np.nan]}, r"weights\[1\] is -1"),
        ({"weights": [1, 1, np.inf]}, r"weights\[2\] is inf"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"weights": [0, 1, 0]}, "only 1 vectors with a positive weight"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        kmeans(**{"vectors": [[1], [0], [2]], "clusters": 2, "device": "cpu", **options})
