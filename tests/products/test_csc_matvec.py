"""csc_matvec, against sums in NumPy."""

import doctest
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from helpers import in_forked_child
from product_cases import PATTERNS, TYPES, as_torch, assert_equal, csc, drawn, malformed, product, whole

from sluicedb import backends
from sluicedb.core.arrays import to_numpy
from sluicedb.core.errors import InputError
from sluicedb.products import matrix as matrix_module
from sluicedb.products import matvec as product_module
from sluicedb.products.matvec import csc_matvec
from sluicedb.selfcheck import products

NAN, INF = float("nan"), float("inf")
SMALL = scipy.sparse.csc_array(np.array([[2, 0], [0, 0], [1, 3]], np.float32))


@pytest.fixture
def put(device, monkeypatch):
    """Moves a SciPy matrix or a NumPy array to where `csc_matvec` will run on it with the device under test."""
    backend = backends.choose(device)[0]
    if device == "interpreter":
        monkeypatch.setattr(backends, "holding", lambda array: backend)

    def move(value):
        if isinstance(value, np.ndarray):
            return backend.put(value)
        return value if device == "cpu" else as_torch(value, backend.put)

    return move


@pytest.mark.sanitize
@pytest.mark.parametrize("position", ["int32", "int64"])
@pytest.mark.parametrize("dtype", TYPES)
def test_each_type(put, rng, sized, dtype, position):
    matrix = drawn(rng, (301, 203), sized(300_001, 1100), dtype, "hot rows", position)
    x, y = whole(rng, 203, dtype), whole(rng, 301, dtype)
    alpha, beta = (2 - 1j, 3j) if "complex" in dtype else (2, -3)
    given = put(matrix), put(x), put(y)
    before = matrix.data.copy(), x.copy(), y.copy()
    assert_equal(csc_matvec(*given[:2], alpha, beta, given[2]), alpha * product(matrix, x) + beta * y, dtype)
    assert_equal(csc_matvec(*given[:2], conj=True), product(matrix.conj(), x), dtype)
    assert all(map(np.array_equal, before, (matrix.data, to_numpy(given[1]), to_numpy(given[2]))))


@pytest.mark.oldest
@pytest.mark.quick
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern(put, rng, sized, pattern):
    for shape, entries in sized([((20_011, 30_001), 700_001), ((300_000, 600_000), 50_000)], [((211, 701), 1537)]):
        matrix, x = drawn(rng, shape, entries, pattern=pattern), whole(rng, shape[1])
        assert_equal(csc_matvec(put(matrix), put(x)), product(matrix, x), "float32")


@pytest.mark.sanitize
@pytest.mark.parametrize("entries", [1, 511, 512, 513, 1024])
def test_entries_at_the_edge_of_a_tile(put, rng, entries):
    for shape in ((1, 1), (7, 511), (7, 512)):
        matrix, x = drawn(rng, shape, entries), whole(rng, shape[1])
        assert_equal(csc_matvec(put(matrix), put(x)), product(matrix, x), "float32")


def test_unsorted_and_repeated_entries_add_up(put):
    assert_equal(csc_matvec(put(csc([0, 3], [2, 0, 2], [1, 5, 3], (3, 1))), np.float32([2])), [10, 0, 8], "float32")


@pytest.mark.parametrize("zero", [0, 0.0, -0.0, np.float32(0)])
def test_y_is_not_read_if_beta_is_zero(put, zero):
    y = put(np.float32([NAN, INF, NAN]))
    assert_equal(csc_matvec(put(SMALL), np.float32([1, 2]), 1, zero, y), [2, 0, 7], "float32")


def test_nan_and_infinity_reach_only_the_rows_that_use_them(put):
    matrix = csc([0, 0, 1, 2, 3], [0, 2, 3], [1, 2, 3], (4, 4))
    assert_equal(csc_matvec(put(matrix), np.float32([NAN, INF, 1, NAN])), [INF, 0, 2, NAN], "float32")
    assert_equal(csc_matvec(put(SMALL), np.complex64([complex(1, INF), 0]))[:1], [complex(2, INF)], "complex64")


@pytest.mark.sanitize
@pytest.mark.parametrize("position", ["int32", "int64"])
def test_malformed_matrices_are_refused(put, position):
    for matrix, why in malformed(position):
        with pytest.raises(ValueError, match=why):
            csc_matvec(put(matrix), np.ones(4, "float32"))


@pytest.mark.sanitize
def test_one_fault_is_found_anywhere_in_a_large_matrix(put, rng, sized):
    matrix, x = drawn(rng, (900, 600), sized(400_000, 1100)), whole(rng, 600)
    for array, bad in ((matrix.indices, 900), (matrix.indptr, -1)):
        for at in (0, 511, 512, len(array) - 1):
            good, array[at] = array[at], bad
            with pytest.raises(ValueError, match=r"^A's"):
                csc_matvec(put(matrix), x)
            array[at] = good
    assert_equal(csc_matvec(put(matrix), x), product(matrix, x), "float32")


@pytest.mark.parametrize("shape", [(4, 4), (0, 4), (4, 0), (0, 0)])
def test_a_matrix_with_no_entries_gives_zeros(put, shape):
    matrix, x, y = put(scipy.sparse.csc_array(shape, dtype="float32")), np.full(shape[1], NAN), np.ones(shape[0])
    assert_equal(csc_matvec(matrix, x), np.zeros(shape[0]), "float64")
    assert_equal(csc_matvec(matrix, x, beta=2, y=y), 2 * y, "float64")


@pytest.mark.parametrize(
    ("values", "operand", "alpha", "result"),
    [
        ("float32", "float64", 1, "float64"),
        ("float64", "float32", 1, "float64"),
        ("float32", "float32", np.float64(0.5), "float32"),
        ("float32", "float32", 1j, "complex64"),
        ("float32", "complex64", 1, "complex64"),
        ("complex64", "float64", 1, "complex128"),
        ("int32", "int32", 0.5, "float64"),
        ("int32", "float32", 1, "float64"),
        ("bool", "float32", 1, "float32"),
        ("int8", "int8", 100, "int32"),
        ("float16", "float16", 1, "float32"),
    ],
)
def test_mixed_types_are_promoted(put, rng, values, operand, alpha, result):
    matrix, x = drawn(rng, (9, 11), 60, values), whole(rng, 11, operand)
    assert_equal(csc_matvec(put(matrix), put(x), alpha), alpha * product(matrix, x), result)


def test_integers_are_exact_and_wrap(put):
    matrix = csc([0, 2], [0, 0], np.int64([2**60 + 1, 2]), (1, 1))
    assert_equal(csc_matvec(put(matrix), [3]), [3 * 2**60 + 9], "int64")
    matrix = csc([0, 2], [0, 0], np.int32([2**31 - 1, 1]), (1, 1))
    assert_equal(csc_matvec(put(matrix), np.int32([1])), [-(2**31)], "int32")


def test_rounding_stays_within_that_of_the_type(put, rng, sized):
    for dtype in ("float32", "float64"):
        matrix, x = drawn(rng, (500, 400), sized(50_000, 1100), dtype), rng.normal(size=400).astype(dtype)
        matrix.data = rng.normal(size=len(matrix.data)).astype(dtype)
        truth, sizes = product(matrix, x.astype(np.longdouble)), abs(matrix.copy()) @ abs(x)
        assert (abs(to_numpy(csc_matvec(put(matrix), x)) - truth) <= 8 * np.finfo(dtype).eps * sizes).all()


@pytest.mark.sanitize
def test_views_of_other_arrays(put, rng):
    matrix, x = drawn(rng, (30, 20), 600), whole(rng, 41)
    assert_equal(csc_matvec(put(matrix), put(x)[1::2]), product(matrix, x[1::2]), "float32")
    assert_equal(csc_matvec(put(matrix), x[:20][::-1].astype(">f4")), product(matrix, x[:20][::-1]), "float32")
    shifted = as_torch(matrix, lambda array: put(np.append(array[:1], array))[1:]) if put(x) is not x else matrix
    assert_equal(csc_matvec(shifted, put(x)[1:21]), product(matrix, x[1:21]), "float32")


def test_tensors_give_tensors(put, rng, torch):
    matrix, x = drawn(rng, (9, 11), 60, "complex64"), whole(rng, 11, "complex64")
    tensor = torch.as_tensor(put(x))
    given = as_torch(matrix, lambda array: torch.as_tensor(put(array)))
    for A, operand in ((given, tensor), (given, x), (matrix, tensor), (given, tensor.clone().requires_grad_())):
        out = csc_matvec(A, operand)
        assert out.device == tensor.device and not out.requires_grad
        assert_equal(out, product(matrix, x), "complex64")
    assert_equal(csc_matvec(given, tensor.conj()), product(matrix, x.conj()), "complex64")
    dense = torch.as_tensor(put(matrix.toarray()))
    for other in (dense.to_sparse(), dense.to_sparse_csr()):
        assert_equal(csc_matvec(other, tensor), product(matrix, x), "complex64")


@pytest.mark.parametrize("form", ["csr", "coo", "bsr", "dia", "lil", "dok"])
def test_other_formats_are_converted(form):
    assert_equal(csc_matvec(scipy.sparse.csc_matrix(SMALL).asformat(form), np.float32([1, 2])), [2, 0, 7], "float32")


def test_other_formats_are_checked_before_they_are_converted():
    rows, entries = SMALL.tocsr(), SMALL.tocoo()
    rows.indices[0], entries.coords[0][0] = 10**9, -5
    with pytest.raises(ValueError, match="row 0 has an entry in column 1000000000, outside its 2 columns"):
        csc_matvec(rows, [1, 2])
    with pytest.raises(ValueError, match="an entry in row -5, outside its 3 rows"):
        csc_matvec(entries, [1, 2])


def test_tensors_that_are_no_plain_matrix_are_refused(torch):
    narrow = as_torch(csc([0, 1], [0], [1], (1, 1), "int16"))
    for given, error, why in (
        (narrow, TypeError, "must be int32 or int64, not int16"),
        (torch.ones(2, 2).to_sparse(1), ValueError, "sparse in both axes"),
        (torch.ones(2, 2).to_sparse_bsr((1, 1)), TypeError, "CSC, CSR or COO layout"),
        (torch.ones(2, 2), TypeError, "or a sparse torch tensor, not Tensor"),
    ):
        with pytest.raises(error, match=why):
            csc_matvec(given, np.ones(given.shape[1]))


def test_unused_entries_after_the_last_pointer_is_ignored():
    assert_equal(csc_matvec(csc([0, 1], [1, 99], [3, NAN], (2, 1)), np.float32([2])), [0, 6], "float32")


@pytest.mark.parametrize(
    ("changes", "error", "why"),
    [
        ({"x": [1, 2, 3]}, ValueError, r"x must have shape \(2,\), one for each column of A, not \(3,\)"),
        ({"x": np.ones((2, 2))}, ValueError, "SparseMatrix multiplies by matrices"),
        ({"x": ["a", "b"]}, TypeError, "x must hold"),
        ({"x": np.ones(2, np.uint64)}, TypeError, "x holds uint64; convert it to int32"),
        ({"y": [1, 2]}, ValueError, r"y must have shape \(3,\)"),
        ({"beta": 2}, ValueError, "beta is 2, but there is no y"),
        ({"alpha": "2"}, TypeError, "alpha must be a number, not str"),
        ({"alpha": np.ones(3)}, TypeError, "alpha must be a number"),
        ({"A": SMALL.astype("int32"), "x": np.int32([1, 2]), "alpha": 2**31}, ValueError, "beyond the range of int32"),
        ({"alpha": 10**400}, InputError, "alpha is too large for any float"),
        ({"beta": -(10**5000), "y": [1, 2, 3]}, InputError, "beta is too large for any float"),
        ({"alpha": Fraction(10**400, 3)}, InputError, "alpha is too large for any float"),
        ({"conj": "no"}, TypeError, "conj must be True or False"),
        ({"A": np.ones((3, 2))}, TypeError, "A must be a SciPy sparse array or a sparse torch tensor, not ndarray"),
        ({"A": scipy.sparse.coo_array([1, 2])}, ValueError, r"A must be a sparse matrix, not of shape \(2,\)"),
        ({"A": scipy.sparse.coo_array((2**40, 2))}, ValueError, "the limit is 2,147,483,647 rows"),
        ({"A": csc([0, 1, 2], [0, 1], [1], (3, 2))}, ValueError, "an index for each value, but has 2 for 1"),
    ],
)
def test_bad_arguments(changes, error, why):
    with pytest.raises(error, match=why):
        csc_matvec(**{"A": SMALL, "x": [1, 2]} | changes)


@pytest.mark.compiled
def test_many_threads(put, rng):
    matrix, operands = drawn(rng, (5000, 4000), 400_000, pattern="hot rows"), whole(rng, (8, 4000))
    given = put(matrix)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: to_numpy(csc_matvec(given, x)), operands))
    assert_equal(np.transpose(found), product(matrix, operands.T), "float32")


def test_a_forked_child(rng):
    matrix, x = drawn(rng, (50, 40), 400_000), whole(rng, 40)
    prepared, wanted = matrix_module.SparseMatrix(matrix, "cpu"), csc_matvec(matrix, x).tolist()
    assert (prepared @ x).tolist() == wanted
    assert in_forked_child(lambda: (csc_matvec(matrix, x).tolist(), (prepared @ x).tolist())) == ((wanted, wanted), 0)


@pytest.mark.compiled
def test_the_self_checks_pass(device):
    backend = backends.choose(device)[0]
    with backend.guard():
        assert [(name, fault) for name, check in products.checks(backend) if (fault := check())] == []


@pytest.mark.triton
def test_an_untried_gpu_whose_kernels_do_nothing_gives_no_answer(device, put, monkeypatch):
    from sluicedb.backends import gate
    from sluicedb.backends.gpu.products import prepared, scatter
    from sluicedb.backends.gpu.runtime import launch

    monkeypatch.setattr(type(backends.choose(device)[0]), "tried", False)
    monkeypatch.setattr(gate, "_faults", {})
    monkeypatch.setattr(launch.Variant, "bind", lambda *_, **__: lambda *_, **__: None)
    for module in (prepared, scatter):
        monkeypatch.setattr(module, "_bind", module._bind.__wrapped__)
    with pytest.raises(RuntimeError, match="a CSC product of float32 with float64 is wrong"):
        csc_matvec(put(SMALL), [1.0, 2.0])
    with pytest.raises(RuntimeError, match="a prepared product of float32 with float64"):
        matrix_module.SparseMatrix(SMALL, device) @ [1.0, 2.0]


def test_the_docstring_examples_run():
    assert [doctest.testmod(module)[:2] for module in (product_module, matrix_module)] == [(0, 2), (0, 3)]


def test_an_integer_factor_of_a_float_product_may_exceed_64_bits(put):
    out = csc_matvec(put(SMALL), put(np.float32([1, 2])), alpha=2**70, beta=2**70, y=put(np.float32([1, 1, 1])))
    assert to_numpy(out).tolist() == [3 * 2**70, 2**70, 8 * 2**70]
