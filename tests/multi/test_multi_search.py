"""A multi-vector search gives the reference's hits, whatever the data, the batch and the filter."""

import corpora
import numpy as np
import pytest
from helpers import assert_same, compiled, mask_of, on_host
from multi_kit import assert_maxsim, cut, matrices

import sluicedb as sdb
from sluicedb import backends, reference
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.matrices import Matrices
from sluicedb.multi import search

METRICS = ("dot", "cosine", "l2")


@pytest.fixture(autouse=True)
def screened(monkeypatch):
    """Score so few documents at first that a small index is screened, and often needs the second round."""
    monkeypatch.setattr(search, "FIRST_SCORED", 0)


def ceilings_of(index, queries):
    documents = index._version.documents
    kernels = backends.kernels(documents.backend, "multi")
    with documents.backend.guard():
        prepared = kernels.prepare(documents.table, Matrices.join(queries))
        ceilings = kernels.ceilings(documents.table, prepared, documents.spans[None])
        kernels.finish(prepared)
    return on_host(ceilings)


def test_the_reference_sums_the_best_match_of_each_row(rng):
    documents, queries = matrices(rng, 5), matrices(rng, 2, longest=70)
    dots = [[(query @ document.T).max(1).sum() for document in documents] for query in queries]
    distances = [[((q[:, None] - d) ** 2).sum(2).min(1).sum() for d in documents] for q in queries]
    assert reference.maxsim_scores(documents, queries, "dot") == pytest.approx(np.array(dots), rel=1e-5)
    assert reference.maxsim_scores(documents, queries, "l2") == pytest.approx(np.array(distances), rel=1e-5)


@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("metric", "dtype", "dim"),
    [
        ("dot", "float16", 128),
        ("l2", "float32", 150),
        compiled("cosine", "bfloat16", 64),
        compiled("dot", "float32", 1),
    ],
)
def test_hits_are_exact(device, rng, sized, metric, dtype, dim):
    documents = matrices(rng, sized(50, 5), dim, longest=150, dtype=numpy_dtype(dtype))
    index = sdb.MultiVectorIndex.build(documents, metric, device=device)
    assert (index.dtype, index.dim, index.vector_count) == (dtype, dim, sum(map(len, documents)))
    for rows in sized([(32,), (1,), (7, 33), (70, 1, 31, 64)], [(3,), (1, 34)]):
        queries = [rng.standard_normal((count, dim), np.float32) for count in rows]
        wide = reference.maxsim_scores(documents, queries, metric)
        for k in sized((1, 10, 500), (1,)):
            assert_same(index.search(queries, k), reference.best(wide, k, metric))


@pytest.mark.kernels
@pytest.mark.compiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", corpora.CORPORA)
def test_hard_data_is_never_above_its_ceiling(device, rng, name, metric):
    vectors, asked = corpora.make(name, rng, 600, 40, width=64)
    documents, queries = cut(rng, vectors, 50), cut(rng, asked, 3)
    index = sdb.MultiVectorIndex.build(documents, metric, device=device)
    wide = reference.maxsim_scores(documents, queries, metric)
    assert (ceilings_of(index, queries) >= (-wide if metric == "l2" else wide).astype(np.float32)).all()
    assert_maxsim(index.search(queries, 4), documents, queries, 4, metric)


@pytest.mark.parametrize("metric", ["l2", compiled("dot")])
def test_the_best_match_is_found_among_vectors_that_the_sketch_cannot_tell_apart(device, rng, sized, metric):
    documents = [np.repeat(rng.standard_normal((count, 20)), sized(70, 6), 0) for count in (1, 3, 2)]
    documents = [np.float32(each + 1e-4 * rng.standard_normal(each.shape)) for each in documents]
    index, queries = sdb.MultiVectorIndex.build(documents, metric, device=device), matrices(rng, 1, longest=40)
    assert_maxsim(index.search(queries, 3), documents, queries, 3, metric)


@pytest.mark.compiled
def test_ceilings_are_close_to_the_scores(device, rng):
    documents, queries = matrices(rng, 60, 128, longest=200), matrices(rng, 3, 128, longest=40)
    index = sdb.MultiVectorIndex.build(documents, "cosine", device=device)
    slack = ceilings_of(index, queries) - reference.maxsim_scores(documents, queries, "cosine")
    assert (slack.max(1) < [0.05 * len(query) for query in queries]).all()


@pytest.mark.compiled
def test_sums_beyond_float32_are_infinite_and_still_hits(device):
    documents = [np.float32([[sign * 9e17]]) for sign in (1, -1, 1, -1, -1, -1)]
    queries = [np.full((500, 1), 9e17, np.float32)]
    for metric in "dot", "l2":
        index = sdb.MultiVectorIndex.build(documents, metric, device=device)
        for k in 1, 6:
            assert_maxsim(index.search(queries, k), documents, queries, k, metric)


def test_a_query_at_the_centre_has_bounds_that_overflow(device):
    documents = [np.float32([[value, 0], [-value, 0]]) for value in (4e8, 3e8, 1e8, 2e8)]
    index, queries = sdb.MultiVectorIndex.build(documents, "l2", device=device), [np.zeros((1, 2), np.float32)]
    assert_maxsim(index.search(queries, 1), documents, queries, 1, "l2")


@pytest.mark.quick
def test_one_query_gives_flat_hits_and_ties_go_to_the_lower_row(device):
    index = sdb.MultiVectorIndex.build([[[1, 1]], *[[[1, 0], [0, 2]]] * 3], device=device)
    scores, ids = index.search([[3, 0], [0, 1]], 1)
    assert (scores.tolist(), ids.tolist()) == ([5], [1])


@pytest.mark.parametrize("metric", ["dot", compiled("l2")])
def test_filters_that_all_queries_share(device, rng, sized, metric):
    count = sized(200, 10)
    documents, queries = matrices(rng, count), matrices(rng, 2, longest=sized(40, 2))
    index = sdb.MultiVectorIndex.build(documents, metric, device=device)
    some, others = rng.choice(count, count // 2), rng.random(count) < 0.3
    for filters, eligible in (
        ({"only": some}, mask_of(some, count)),
        ({"only": some, "exclude": others}, mask_of(some, count) & ~others),
        ({"only": [3]}, mask_of([3], count)),
        ({"only": []}, np.zeros(count, bool)),
    ):
        hits = index.search(queries, 2, **filters)
        assert hits.ids.shape == (2, 2)
        assert_maxsim(hits, documents, queries, 2, metric, eligible)
        assert index.search(queries[0], 2, **filters).ids.tolist() == [row for row in hits.ids[0] if row >= 0]


@pytest.mark.parametrize("k", [2, compiled(30)])
def test_a_filter_for_each_query(device, rng, sized, k):
    count = sized(90, 9)
    documents, queries = matrices(rng, count), matrices(rng, 4, longest=sized(70, 2))
    index, live = sdb.MultiVectorIndex.build(documents, device=device), np.arange(count) % 8 != 0
    index.remove(np.flatnonzero(~live))
    lists = [[], rng.integers(-1, count, count).tolist(), [count - 1, 1, 1, 0], []]
    matrix, labels, own = rng.integers(-1, count, (4, count // 2)), rng.integers(0, 2, count), np.array([0, 1, 7, 0])
    masks = [np.array([np.isin(np.arange(count), rows) for rows in each]) for each in (lists, matrix)]
    same, by_label = labels == own[:, None], sdb.SameLabel(labels, own)
    for filters, eligible in (
        ({"only": lists}, masks[0]),
        ({"only": matrix, "exclude": lists}, masks[1] & ~masks[0]),
        ({"exclude": matrix, "only": labels == 1}, ~masks[1] & (labels == 1)),
        ({"only": by_label, "exclude": [1]}, same & (np.arange(count) != 1)),
        ({"exclude": by_label}, ~same),
        ({"only": [[]] * 4}, False),
    ):
        assert_maxsim(index.search(queries, k, **filters), documents, queries, k, "dot", eligible & live)
    assert sorted(index.search(queries[0], 5, only=[[2, 1, 0, 1]]).ids.tolist()) == [1, 2]


@pytest.mark.compiled
def test_passes_and_parts_do_not_change_the_hits(device, rng, monkeypatch):
    documents, queries = matrices(rng, 70), matrices(rng, 9, longest=50)
    index, lists = sdb.MultiVectorIndex.build(documents, device=device), [range(q * q % 30) for q in range(9)]
    monkeypatch.setattr(search, "PASS_ROWS", 40)
    if device != "cpu":
        monkeypatch.setattr("sluicedb.backends.gpu.multi.MOST_VALUES", 333)
        monkeypatch.setattr("sluicedb.backends.gpu.multi.MOST_PROGRAMS", 200)
    assert_maxsim(index.search(queries, 5), documents, queries, 5, "dot")
    masks = np.array([mask_of(list(rows), 70) for rows in lists])
    assert_maxsim(index.search(queries, 5, only=lists), documents, queries, 5, "dot", masks)


@pytest.mark.compiled
def test_many_documents_on_all_threads(device, rng, monkeypatch):
    monkeypatch.undo()
    documents, queries = matrices(rng, 3000, 64, longest=20), matrices(rng, 5, 64, longest=45)
    documents[1500] = rng.standard_normal((3000, 64), np.float32)
    assert_maxsim(sdb.MultiVectorIndex.build(documents, device=device).search(queries), documents, queries, 10, "dot")


@pytest.mark.compiled
def test_tensors_give_tensors_on_their_device(device, rng, torch):
    documents, queries = matrices(rng, 30, dtype="float16"), rng.standard_normal((3, 5, 20), np.float32)
    index = sdb.MultiVectorIndex.build([torch.from_numpy(each).to(device) for each in documents], device=device)
    hits = index.search(torch.from_numpy(queries).to(device).requires_grad_(), 4)
    assert (hits.ids.device.type, index.dtype) == (device, "float16")
    assert_maxsim(hits, documents, queries, 4, "dot")


def test_an_empty_index_and_an_empty_batch(device):
    index = sdb.MultiVectorIndex(2, device=device)
    assert (index.search([[1, 0]]).ids.shape, index.search([[[1, 0]]]).ids.shape) == ((0,), (1, 0))
    with pytest.raises(sdb.InputError, match=r"queries\[0\] holds NaN"):
        index.search([[np.nan, 0]])
    index.add([[1, 0]])
    assert index.search([]).ids.shape == index.search(np.empty((0, 3, 2))).ids.shape == (0, 1)


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([[[1, 0]], [[1, 0], [0, np.inf]]], r"queries\[1\]\[1\] holds infinity"),
        ([[1, 0], [0, 0]], r"queries\[1\] is a zero vector"),
        ([[[1, 0]], []], r"queries\[1\] has no rows"),
        ([1, 0], r"queries must be a matrix of shape \(rows, 2\), not \(2,\)"),
        (np.ones((2, 3, 4)), r"queries\[0\] must be a matrix of shape \(rows, 2\), not \(3, 4\)"),
    ],
)
def test_a_bad_query_is_named(device, queries, message):
    index = sdb.MultiVectorIndex.build([[[1, 0]], [[1, 1]], [[0, 1]]], "cosine", device=device)
    with pytest.raises(sdb.InputError, match=message):
        index.search(queries, 1)
    assert index.search([[0, 1]], 1).ids.tolist() == [2]
