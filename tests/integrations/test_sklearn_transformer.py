"""The transformer beside scikit-learn's own."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import gaussian

pytest.importorskip("sklearn")

import scipy.sparse
from partition_fixtures import recall_of, topics
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from sluicedb import SluiceError
from sluicedb.integrations import sklearn as integration
from sluicedb.integrations.sklearn import KNeighborsTransformer

CLOSE = 4 * 2.0**-24  # a few roundings to float32


@pytest.fixture
def width(request, monkeypatch):
    """Up to 8 features go to the tree, however few the samples."""
    if request.param <= 8:
        monkeypatch.setattr(integration, "TREE_GROWTH", 1)
    return request.param


def ours(**parameters):
    return KNeighborsTransformer(device="cpu", **parameters)


def assert_same_graph(found, want):
    assert (type(found), found.shape, found.dtype) == (type(want), want.shape, want.dtype)
    np.testing.assert_array_equal(found.indptr, want.indptr)
    np.testing.assert_array_equal(found.indices, want.indices)
    np.testing.assert_allclose(found.data, want.data, rtol=CLOSE, atol=1e-6)  # scikit-learn's zeros are not exact


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("parameters", [{}, {"metric": "cosine", "mode": "connectivity"}])
def test_it_passes_check_estimator(parameters):
    assert sum(check["status"] == "passed" for check in check_estimator(ours(**parameters))) > 40


@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("width", [8, 70], indirect=True)
def test_graphs_equal_scikit_learns(rng, monkeypatch, metric, mode, width):
    monkeypatch.setattr(integration, "CHUNK_COMPONENTS", 70 * width)
    samples, others = rng.standard_normal((200, width)) + 1, rng.standard_normal((30, width))
    parameters = {"metric": metric, "mode": mode, "n_neighbors": 7, "n_jobs": 1}
    mine, theirs = ours(**parameters), neighbors.KNeighborsTransformer(**parameters)
    assert_same_graph(mine.fit_transform(samples), theirs.fit_transform(samples))
    assert_same_graph(mine.transform(others), theirs.transform(others))
    assert_same_graph(mine.kneighbors_graph(mode=mode), theirs.kneighbors_graph(mode=mode))
    assert mine.effective_metric_ == theirs.effective_metric_
    np.testing.assert_array_equal(mine.get_feature_names_out(), theirs.get_feature_names_out())


def test_it_runs_and_is_pickled_on_any_device(device, rng, sized):
    samples = gaussian(rng, sized(500, 20))
    fitted = pickle.loads(pickle.dumps(KNeighborsTransformer(device=device).fit(samples)))
    distances, indices = fitted.kneighbors(samples[:2], 3)
    want = cdist(samples[:2], samples)
    np.testing.assert_array_equal(indices, want.argsort(axis=1)[:, :3])
    np.testing.assert_allclose(distances, np.sort(want, axis=1)[:, :3], rtol=CLOSE)


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"),
    [(1.7e9, 1, "f8"), (0, 1e-120, "f8"), (0, 1e120, "f8"), (0, 1e-30, "f4"), (0, 1e30, "f4")],
)
@pytest.mark.parametrize("width", [8, 20], indirect=True)
def test_neither_offset_nor_scale_costs_precision(rng, offset, scale, dtype, width):
    samples = (rng.standard_normal((100, width)) * scale + offset).astype(dtype)
    distances, indices = ours().fit(samples).kneighbors()
    want = cdist(samples, samples)
    np.testing.assert_array_equal(indices, want.argsort(axis=1)[:, 1:6])
    np.testing.assert_allclose(distances, np.sort(want, axis=1)[:, 1:6], rtol=CLOSE)


@pytest.mark.parametrize(("values", "width"), [(3, 2), (9, 3), (2, 9)], indirect=["width"])
def test_whole_numbers_keep_their_ties_and_duplicates_their_zeros(rng, values, width):
    samples, fitted = rng.integers(values, size=(200, width)) + 10**10, ours(metric="sqeuclidean")
    graph, want = fitted.fit_transform(samples), cdist(samples, samples, "sqeuclidean")
    np.testing.assert_array_equal(graph.indices.reshape(200, 6), want.argsort(axis=1, kind="stable")[:, :6])
    np.testing.assert_array_equal(graph.data.reshape(200, 6), np.sort(want, axis=1)[:, :6])
    np.fill_diagonal(want, np.inf)
    np.testing.assert_array_equal(fitted.kneighbors()[1], want.argsort(axis=1, kind="stable")[:, :5])


SPREAD_OUT = {
    "far clusters": lambda noise: noise + 1e9 * (np.arange(len(noise)) % 3)[:, None],
    "timestamps in bursts": lambda noise: (
        noise + np.eye(1, noise.shape[1]) * (np.arange(len(noise)) // 20)[:, None] * 1e8
    ),
    "a fill value": lambda noise: np.vstack([np.full_like(noise[:1], 1e30), noise[1:]]),
    "a float32 fill value": lambda noise: np.vstack([np.full_like(noise[:1], 1e36), noise[1:]]).astype("f4"),
    "near copies": lambda noise: noise[np.arange(len(noise)) // 8] + 1e-9 * noise,
    "copies of near copies": lambda noise: (noise[:2][np.arange(len(noise)) % 2] + 1e-9 * noise)[
        np.arange(len(noise)) % 50
    ],
    "two values": lambda noise: np.vstack([noise[:101], 3 + 1e-9 * np.sign(noise[101:, :1]) + 0 * noise[101:]]),
}


@pytest.mark.parametrize("kind", SPREAD_OUT)
@pytest.mark.parametrize("width", [3, 20], indirect=True)
def test_neighbours_that_float32_cannot_tell_apart_are_found(rng, kind, width):
    samples = SPREAD_OUT[kind](rng.standard_normal((200, width)))
    fitted, want = pickle.loads(pickle.dumps(ours().fit(samples))), cdist(samples, samples)
    distances, indices = fitted.kneighbors(samples[1:], 6)
    np.testing.assert_array_equal(indices, want[1:].argsort(axis=1, kind="stable")[:, :6])
    np.testing.assert_allclose(distances, np.sort(want[1:], axis=1)[:, :6], rtol=2.0**-16)
    np.fill_diagonal(want, np.inf)
    np.testing.assert_array_equal(fitted.kneighbors()[1][1:], want[1:].argsort(axis=1, kind="stable")[:, :5])


def test_cosine_finds_neighbours_among_directions_that_all_but_agree(rng):
    samples = (rng.standard_normal((100, 20)) + 1e6).astype("f4")
    units = samples / np.linalg.norm(samples.astype("f8"), axis=1, keepdims=True)
    found = ours(metric="cosine").fit(samples).kneighbors(samples, 4)[1]
    np.testing.assert_array_equal(found, cdist(units, units).argsort(axis=1)[:, :4])


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_a_graph_that_does_not_fit_is_refused(rng, mode, monkeypatch):
    fitted = ours(n_neighbors=1999, mode=mode).fit(samples := gaussian(rng, 2000, 4))
    monkeypatch.setattr("sluicedb.core.memory.free_host_bytes", lambda: 70 * 10**6)
    with pytest.raises(MemoryError, match="lower n_neighbors"):
        fitted.transform(samples)
    assert fitted.transform(samples[:100]).shape == (100, 2000)


def test_the_tree_leaves_many_neighbours_to_the_index(rng):
    samples = rng.integers(40, size=(600, 2))
    fitted, want = ours().fit(samples), cdist(samples[:50], samples).argsort(axis=1, kind="stable")
    assert fitted._tree is not None
    for k in 5, 600:
        np.testing.assert_array_equal(fitted.kneighbors(samples[:50], k)[1], want[:, :k])


def test_cosine_separates_near_copies_and_puts_zero_vectors_at_one():
    angles = np.array([0, 3e-5, 1e-5, np.pi])
    samples = np.vstack([np.c_[np.cos(angles), np.sin(angles)] * 1e200, [0, 0]])
    for fitted in (samples, samples[:4]):
        distances, indices = ours(metric="cosine").fit(fitted).kneighbors([[5, 0], [0, 0]], 4)
        last = (4, 1) if len(fitted) == 5 else (3, 2)
        np.testing.assert_array_equal(indices, [[0, 2, 1, last[0]], [0, 1, 2, 3]])
        np.testing.assert_allclose(distances, [[0, 0.5e-10, 4.5e-10, last[1]], [1] * 4], rtol=CLOSE)


def test_it_feeds_dbscan_and_tsne():
    samples, _ = make_blobs(150, 10, centers=3, random_state=0)
    labels = make_pipeline(ours(n_neighbors=60), DBSCAN(3.5, metric="precomputed")).fit_predict(samples)
    assert labels.max() == 2
    np.testing.assert_array_equal(labels, DBSCAN(3.5).fit_predict(samples))

    tsne = TSNE(perplexity=10, metric="precomputed", init="random", max_iter=300, random_state=0)
    layout = make_pipeline(ours(n_neighbors=31), tsne).fit_transform(samples)[labels >= 0]
    nearest = cdist(layout, layout).argsort(axis=1)[:, 1]
    np.testing.assert_array_equal(labels[labels >= 0][nearest], labels[labels >= 0])


def test_bad_input_is_refused(rng):
    samples = gaussian(rng, 5)
    fitted = ours().fit(samples)
    for call, kind, message in (
        (lambda: fitted.transform(samples), ValueError, "n_neighbors <= n_samples_fit, but n_neighbors = 6"),
        (lambda: fitted.kneighbors(), ValueError, "n_neighbors < n_samples_fit"),
        (lambda: fitted.kneighbors(samples, 0), ValueError, "n_neighbors"),
        (lambda: ours(metric="manhattan").fit(samples), ValueError, "'metric' parameter"),
        (lambda: ours(mode=1).fit(samples), TypeError, "'mode' parameter"),
        (lambda: ours(n_neighbors=2.5).fit(samples), ValueError, "'n_neighbors' parameter"),
        (lambda: ours(n_jobs=0).fit(samples), ValueError, "'n_jobs' parameter"),
        (lambda: ours().fit(samples * np.nan), ValueError, "NaN"),
        (lambda: ours().transform(samples), NotFittedError, "not fitted"),
        (lambda: ours().kneighbors_graph(samples), NotFittedError, "not fitted"),
        (lambda: fitted.kneighbors_graph(samples, 2, "edges"), ValueError, "mode"),
        (lambda: KNeighborsTransformer(device="tpu").fit(samples), ValueError, "device"),
        (lambda: ours().fit(scipy.sparse.csr_array(samples)), TypeError, "dense data is required"),
    ):
        with pytest.raises(kind, match=message) as raised:
            call()
        assert isinstance(raised.value, SluiceError)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_from_the_first_release_load_and_answer_as_they_did():
    euclidean, cosine = pickle.loads((Path(__file__).parents[1] / "data/sklearn-1.pickle").read_bytes())
    for fitted, queries, (distances, indices) in euclidean, cosine:
        np.testing.assert_array_equal(fitted.kneighbors(queries)[1], indices)
        np.testing.assert_allclose(fitted.kneighbors(queries)[0], distances, atol=1e-6)


@pytest.mark.compiled
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_recall_is_met_and_survives_pickling(rng, few_rows_pay, metric):
    samples = topics(rng, 6000)
    exact, fitted = (ours(metric=metric, recall=recall).fit(samples) for recall in (None, 0.8))
    found = fitted.kneighbors()[1]
    assert 0.79 <= recall_of(found, exact.kneighbors()[1]) < 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).kneighbors()[1], found)
    for bad in 0, 1.5, "high", True:
        with pytest.raises(ValueError, match="'recall' parameter"):
            ours(recall=bad).fit(samples)
