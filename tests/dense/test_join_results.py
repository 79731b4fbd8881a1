"""The forms of the joins' results: flat arrays behind a range search's list, sparse matrices, and filtered graphs."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from helpers import assert_same, gaussian
from scipy.sparse.csgraph import connected_components

from sluicedb import Hits, Index, InputTypeError, Pairs, RangeHits, SameLabel, reference

POINTS = [[0], [9], [3], [3], [8], [50]]


def ids_of(found):
    return [hits.ids.tolist() for hits in found]


@pytest.mark.compiled
@pytest.mark.parametrize("as_tensor", [False, True])
def test_flat_arrays_over_several_pieces(device, limit_pieces, as_tensor):
    limit_pieces(3, 2)
    queries = np.array([[2], [30], [9], [0], [20]], np.float32)
    if as_tensor:
        queries = pytest.importorskip("torch").tensor(queries, device=device)
    index = Index.build(POINTS, "l2", device=device)
    found = index.search_range(queries, 4)
    assert all(type(part) is type(queries) for part in (found.ids, found.scores, found.counts, found.offsets))
    assert (found.ids.tolist(), found.scores.tolist()) == ([2, 3, 0, 1, 4, 0], [1, 1, 4, 0, 1, 0])
    assert (found.counts.tolist(), found.offsets.tolist()) == ([3, 0, 2, 1, 0], [0, 3, 3, 5, 6, 6])
    assert ids_of(found) == [[2, 3, 0], [], [1, 4], [0], []]
    empty = index.search_range(queries[:0], 4)
    assert empty == [] and empty.offsets.tolist() == [0] and type(empty.ids) is type(queries)


USES = {
    "loop": lambda found: found,
    "list": list,
    "slice": lambda found: found[:],
    "index": lambda found: [found[0], found[-1]],
    "unpack": lambda found: [*found],
    "add": lambda found: found + [],  # noqa: RUF005
    "add to": lambda found: [] + found,  # noqa: RUF005
    "extend another": lambda found: (other := [], other.extend(found))[0],
    "reverse": lambda found: [*reversed(found)][::-1],
    "sort": lambda found: (found.sort(key=lambda hits: -len(hits.ids)), found)[1],
    "pop": lambda found: [found.pop(0), found.pop()],
    "copy": copy.deepcopy,
    "pickle": lambda found: pickle.loads(pickle.dumps(found)),
}


@pytest.mark.parametrize("use", USES)
def test_hits_of_tensors_are_a_list_whatever_reads_them_first(use):
    torch = pytest.importorskip("torch")
    found = RangeHits(torch.zeros(3), torch.tensor([5, 6, 7]), torch.tensor([2, 1]))
    assert isinstance(found, list) and len(found) == 2 and found != []
    found = RangeHits(found.scores, found.ids, found.counts)
    assert ids_of(USES[use](found)) == [[5, 6], [7]]


@pytest.mark.parametrize("change", ["pop", "reverse"])
def test_a_changed_list_of_hits_is_copied_as_it_is(change):
    found = Index.build(POINTS, "l2", device="cpu").search_range([[0], [50]], 1)
    assert copy.deepcopy(found).ids.tolist() == [0, 5]
    getattr(found, change)()
    for other in copy.copy(found), copy.deepcopy(found), pickle.loads(pickle.dumps(found)):
        assert ids_of(other) == ids_of(found) != [[0], [5]]


def test_a_list_of_hits_can_be_rebuilt_by_its_type():
    found = Index.build(POINTS, "l2", device="cpu").search_range([[0], [50]], 1)
    report = dataclasses.make_dataclass("Report", ["found"])(found)
    assert ids_of(dataclasses.asdict(report)["found"]) == [[0], [5]]


def test_range_hits_as_a_sparse_matrix():
    found = Index.build(POINTS, "l2", device="cpu").search_range([[2], [30], [9]], 4)
    matrix = found.to_scipy(6)
    assert matrix.toarray().tolist() == [[4, 0, 1, 1, 0, 0], [0] * 6, [0, 0, 0, 0, 1, 0]] and matrix.nnz == 5
    matrix.sort_indices()
    assert found.scores.tolist() == [1, 1, 4, 0, 1] and found.to_scipy().shape == (3, 5)


def test_pairs_that_a_caller_derives_keep_their_row_numbers_in_a_sparse_matrix():
    pairs = Index.build(POINTS, "l2", device="cpu").pairs(1)
    assert dict(pairs._replace(scores=pairs.scores + 1).to_scipy().todok())[1, 4] == 2
    assert dict(Pairs(*(values[1:] for values in pairs)).to_scipy().todok()) == {(2, 3): 0, (3, 2): 0}
    for ids in 6, set(range(6)), [[1]]:
        with pytest.raises(InputTypeError, match="ids must"):
            pairs.to_scipy(ids)


def test_pairs_as_a_sparse_matrix():
    index = Index.build(POINTS, "l2", device="cpu")
    for pairs in index.pairs(1), next(index.pair_batches(1)), pickle.loads(pickle.dumps(index.pairs(1))):
        matrix = pairs.to_scipy()
        assert matrix.shape == (6, 6) and matrix.dtype == np.float32
        assert dict(matrix.todok()) == {(1, 4): 1, (4, 1): 1, (2, 3): 0, (3, 2): 0}
        assert connected_components(matrix)[1].tolist() == index.duplicates(1).labels.tolist()
    assert index.pairs(-1).to_scipy().shape == (6, 6)
    assert index.pairs(1).to_scipy([4, 3, 2, 1]).toarray()[0].tolist() == [0, 0, 0, 1]


def test_pairs_of_ids_as_a_sparse_matrix():
    pairs = Pairs(["c", "a"], ["a", "b"], [0.75, 0.5])
    assert pairs.to_scipy().toarray().tolist() == [[0, 0.5, 0.75], [0.5, 0, 0], [0.75, 0, 0]]
    assert pairs.to_scipy(["z", "c", "b", "a"]).toarray()[3].tolist() == [0, 0.75, 0.5, 0]
    assert Pairs([], [], []).to_scipy(["a"]).shape == (1, 1)
    with pytest.raises(ValueError, match="'b' is in a pair, but not in ids"):
        pairs.to_scipy(["a", "c"])
    with pytest.raises(ValueError, match="ids has 'a' twice"):
        pairs.to_scipy(["a", "b", "c", "a"])


def test_a_graph_and_hits_as_sparse_matrices():
    index = Index.build(POINTS, "l2", device="cpu")
    index.remove([5])
    matrix = index.knn_graph(2).to_scipy()
    assert matrix.shape == (6, 6) and matrix.indptr.tolist() == [0, 2, 4, 6, 8, 10, 10]
    assert (matrix.indices[4:6].tolist(), matrix.data[4:6].tolist()) == ([3, 0], [0, 9])
    assert index.search([10], 2).to_scipy(6).toarray().tolist() == [[0, 1, 0, 0, 4, 0]]
    with pytest.raises(ValueError, match="columns is 3, but the hits need 5"):
        index.search([10], 2).to_scipy(3)


@pytest.mark.compiled
def test_a_graph_of_some_rows(device, rng):
    rows, some, labels = gaussian(rng, 200), rng.random(200) < 0.4, rng.integers(3, size=200)
    index = Index.build(rows, device=device)
    index.remove([3])
    index.update([5], rows[5])

    def expected(eligible, allowed=True):
        eligible = eligible & (np.arange(200) != 3)
        allowed = allowed & eligible & eligible[:, None] & ~np.eye(200, dtype=bool)
        scores, ids = reference.best(
            np.where(allowed, reference.wide_scores(rows, rows, "cosine"), -np.inf), 5, "cosine"
        )
        return Hits(scores, np.where(scores > -np.inf, ids, -1))

    assert_same(index.knn_graph(5, only=some), expected(some))
    assert_same(index.knn_graph(5, exclude=np.flatnonzero(some)), expected(~some))
    assert_same(index.knn_graph(5, only=some, exclude=SameLabel(labels)), expected(some, labels != labels[:, None]))
    assert_same(index.knn_graph(5, exclude=some, only=SameLabel(labels)), expected(~some, labels == labels[:, None]))
    for count in 0, 1, 5:
        assert_same(index.knn_graph(5, only=range(count)), expected(np.arange(200) < count))
    with pytest.raises(TypeError, match="one set of rows for the whole graph"):
        index.knn_graph(5, exclude=np.zeros((200, 1), int))
