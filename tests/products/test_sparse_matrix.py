"""SparseMatrix, against sums in NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from product_cases import PATTERNS, TYPES, as_torch, assert_equal, csc, drawn, malformed, product, whole
from scipy.sparse import linalg

from sluicedb import SparseMatrix, backends
from sluicedb.core.arrays import to_numpy
from sluicedb.host import threads

NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=["small", "large"])
def prepare(request, device, monkeypatch):
    """Makes a SparseMatrix. A GPU lays out a large one differently, and in bands: "large" has it do so for any."""
    if request.param == "large" and device != "cpu":
        from sluicedb.backends.gpu.products import Kernels, staging

        usual = Kernels.prepare
        monkeypatch.setattr(Kernels, "prepare", lambda *arguments, large: usual(*arguments, large=True))
        monkeypatch.setattr(staging, "BAND_ENTRIES", 300 if device == "interpreter" else 300_000)
    return lambda matrix: SparseMatrix(matrix, device)


def transposed(matrix):
    return matrix.T.tocsc()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES)
def test_each_type(device, rng, sized, dtype):
    rows, columns = sized((301, 203), (21, 13))
    given = drawn(rng, (rows, columns), sized(20_001, 150), dtype, "hot rows", "int64")
    matrix, x, z = SparseMatrix(given, device), whole(rng, (columns, 17), dtype), whole(rng, rows, dtype)
    assert (matrix.shape, matrix.T.shape, matrix.dtype) == ((rows, columns), (columns, rows), dtype)
    assert_equal(matrix @ x[:, 0], product(given, x[:, 0]), dtype)
    assert_equal(matrix @ x, product(given, x), dtype)
    assert_equal(matrix.T @ z, product(transposed(given), z), dtype)
    assert_equal(matrix.H @ z, product(transposed(given).conj(), z), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern(prepare, rng, sized, pattern):
    shape = sized((140_011, 70_001), (31, 150))
    given = drawn(rng, shape, sized(400_001, 251), pattern=pattern)
    matrix, x, z = prepare(given), whole(rng, (shape[1], 5)), whole(rng, shape[0])
    assert_equal(matrix @ x[:, 0], product(given, x[:, 0]), "float32")
    assert_equal(matrix @ x, product(given, x), "float32")
    assert_equal(matrix.T @ z, product(transposed(given), z), "float32")


@pytest.mark.sanitize
@pytest.mark.triton
def test_rows_that_end_at_the_edges_of_chunks(prepare, device, rng):
    from sluicedb.backends.gpu.products import staging

    config = staging.staging_config(backends.choose(device)[0].target)
    for chunk in (config.chunk_length(50), config.window // 2):
        counts = [chunk, chunk - 1, 1, 0, 2 * chunk - 1, chunk + 1, chunk - 1]
        given = csc(np.cumsum([0, *counts]), rng.integers(0, 50, sum(counts)), whole(rng, sum(counts)), (50, 7))
        x = whole(rng, (50, 5))
        matrix, wanted = prepare(given.T), product(transposed(given), x)
        assert_equal(matrix @ x[:, 0], wanted[:, 0], "float32")
        assert_equal(matrix @ x, wanted, "float32")


@pytest.mark.sanitize
@pytest.mark.triton
def test_a_window_that_is_as_full_as_it_can_be(prepare, device, rng):
    """Each chunk has one item more than whole sectors in every panel but the first, and no repeats."""
    from sluicedb.backends.gpu.products import staging

    config = staging.staging_config(backends.choose(device)[0].target)
    panels = (config.window // 2 - staging.SECTOR) // (staging.SECTOR - 1)
    width = panels * config.panel
    per = min(config.chunk_length(width) - panels + 1, config.panel)
    row = np.resize([*range(per), *range(2 * config.panel - 1, width, config.panel)], config.chunk_length(width))
    given = csc(np.arange(4) * len(row), np.tile(row, 3), whole(rng, 3 * len(row), "int32"), (width, 3))
    x = whole(rng, width, "int32")
    assert_equal(prepare(given.T) @ x, (given.data * x[given.indices]).reshape(3, -1).sum(1), "int32")


@pytest.mark.quick
@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [0, 1, 4, 5, 16, 33, 70])
def test_operands_of_each_width(device, rng, sized, columns):
    given, x = drawn(rng, (23, 31), sized(9000, 70), pattern="hot rows"), whole(rng, (31, columns))
    assert_equal(SparseMatrix(given, device) @ np.asfortranarray(x), product(given, x), "float32")


@pytest.mark.parametrize(
    ("values", "operand", "result"),
    [
        ("float32", "float64", "float64"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float32", "complex64"),
        ("bool", "float32", "float32"),
        ("int8", "int8", "int32"),
    ],
)
def test_mixed_types_are_promoted(prepare, rng, values, operand, result):
    given, x = drawn(rng, (9, 11), 60, values), whole(rng, (11, 3), operand)
    matrix = prepare(given)
    assert_equal(matrix @ x[:, 0], product(given, x[:, 0]), result)
    assert_equal(matrix @ x, product(given, x), result)


def test_nan_and_infinity_reach_only_the_rows_that_use_them(prepare):
    matrix = prepare(csc([0, 0, 1, 2, 3], [0, 2, 3], [1, 2, 3], (6, 4)))
    x, wanted = np.float32([NAN, INF, 1, NAN]), np.array([INF, 0, 2, NAN, 0, 0])
    assert_equal(matrix @ x, wanted, "float32")
    assert_equal(matrix @ x[:, None].repeat(5, 1), wanted[:, None].repeat(5, 1), "float32")


def test_padding_picks_up_no_nan(prepare, rng, sized):
    """Rows that span pieces, and empty ones, lie among rows that use the first and last columns."""
    given, x = drawn(rng, (sized(9000, 40), 5000), sized(90_000, 300), pattern="hot rows"), whole(rng, 5000)
    ends = csc([0, len(rows := range(1, given.shape[0], 3))], rows, np.ones(len(rows), "float32"), (given.shape[0], 1))
    given, x = scipy.sparse.hstack([ends, given, ends], "csc"), np.float32([NAN, *x, NAN])
    assert_equal(prepare(given) @ x, product(given, x), "float32")


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(4, 4), (0, 4), (4, 0), (0, 0)])
def test_a_matrix_with_no_entries_gives_zeros(prepare, shape):
    matrix = prepare(scipy.sparse.csc_array(shape, dtype="float32"))
    for view in (matrix, matrix.T):
        for more, dtype in (((), "float32"), ((5,), "float32"), ((), "complex64")):
            assert_equal(view @ np.full((view.shape[1], *more), NAN, dtype), np.zeros((view.shape[0], *more)), dtype)


@pytest.mark.compiled
def test_the_same_bits_on_every_run(prepare, rng):
    given = drawn(rng, (3000, 40_000), 1_000_000, pattern="hot rows")
    given.data = rng.normal(size=len(given.data)).astype("float32")
    matrix = prepare(given)
    for x in (rng.standard_normal(40_000, "float32"), rng.standard_normal((40_000, 5), "float32")):
        with threads.limit(1):
            first = prepare(given) @ x
        with ThreadPoolExecutor(3) as pool:
            assert {out.tobytes() for out in pool.map(matrix.dot, [x] * 6)} == {first.tobytes()}
        config = abs(given.copy()) @ abs(x)
        assert (abs(first - given.astype("float64") @ x) <= 8 * np.finfo("float32").eps * config).all()


def test_views_and_the_other_ways_to_multiply(device, rng):
    given, x, z = drawn(rng, (7, 5), 20, "complex64"), whole(rng, 5, "complex64"), whole(rng, (2, 7), "complex64")
    matrix, dense = SparseMatrix(given, device), given.toarray()
    alone = matrix.nbytes
    for found, wanted in [
        (matrix.T.T @ x, dense @ x),
        (matrix.H.H @ x, dense @ x),
        (matrix.H.T @ x, dense.conj() @ x),
        (matrix * x, dense @ x),
        (matrix.rmatmat(z.T), dense.conj().T @ z.T),
        (z @ matrix, z @ dense),
        (z[0] @ matrix, z[0] @ dense),
        ((matrix.H @ matrix) @ x, dense.conj().T @ dense @ x),
        ((2 * matrix - matrix) @ x, dense @ x),
    ]:
        np.testing.assert_array_equal(found, wanted)
    assert matrix.nbytes == matrix.T.nbytes > alone > 0
    assert repr(matrix.T).startswith("<SparseMatrix of 5 x 7 complex64 with 20 entries on ")


@pytest.mark.parametrize("form", ["csc", "csr", "coo"])
def test_the_matrix_is_copied(device, form):
    given = scipy.sparse.csc_array(np.float32([[2, 0], [0, 0], [1, 3]])).asformat(form)
    matrix = SparseMatrix(given, device)
    for array in (given.data, *(given.coords if form == "coo" else (given.indices, given.indptr))):
        array[:] = 0
    assert_equal(matrix @ np.float32([1, 2]), [2, 0, 7], "float32")
    assert_equal(matrix.T @ np.float32([1, 1, 1]), [3, 3], "float32")


def test_tensors_give_tensors(device, rng, torch):
    given, x = drawn(rng, (9, 11), 60), whole(rng, 11)
    for place in {"cpu", "cuda" if device == "cuda" else "cpu"}:
        matrix, tensor = SparseMatrix(as_torch(given).to(place), device), torch.as_tensor(x, device=place)
        for out in (matrix @ tensor, matrix.matvec(tensor), tensor @ matrix.T):
            assert out.device == tensor.device
            assert_equal(out, product(given, x), "float32")
        assert isinstance(matrix @ x, np.ndarray)


def test_bad_input_is_refused(device):
    for given, why in malformed("int64"):
        with pytest.raises(ValueError, match=why):
            SparseMatrix(given, device)
    matrix = SparseMatrix(scipy.sparse.csc_array((3, 2)), device)
    for x in (np.ones(3), np.ones((3, 2)), np.ones((2, 2, 2)), 2.0):
        with pytest.raises(ValueError, match=r"x must have shape \(2,\) or \(2, k\)"):
            matrix @ x
    with pytest.raises(ValueError, match=r"x must have shape \(3,\) or \(k, 3\)"):
        np.ones(2) @ matrix
    with pytest.raises(TypeError, match="x must hold"):
        matrix @ scipy.sparse.csc_array((2, 2))


@pytest.mark.compiled
def test_scipys_solvers(device, rng):
    spread = scipy.sparse.random_array((200, 200), density=0.03, random_state=rng)
    square, b = spread + 6 * scipy.sparse.eye_array(200), rng.normal(size=200)
    symmetric = square @ square.T
    for solver, given in ((linalg.cg, symmetric), (linalg.gmres, square), (linalg.bicg, square + 1j * spread)):
        x, failed = solver(SparseMatrix(given, device), b, rtol=1e-10)
        assert not failed
        np.testing.assert_allclose(given @ x, b, atol=1e-8)
    tall = square.tocsc()[:, :50]
    x = linalg.lsqr(SparseMatrix(tall, device), b, atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(x, np.linalg.lstsq(tall.toarray(), b)[0], atol=1e-8)
    values = np.linalg.svd(square.toarray(), compute_uv=False)[:3]
    np.testing.assert_allclose(np.sort(linalg.svds(SparseMatrix(square, device), 3)[1])[::-1], values)
    np.testing.assert_allclose(linalg.eigsh(SparseMatrix(symmetric, device), 3)[0][::-1], values**2)


@pytest.mark.gpu
def test_streams_and_graphs(rng, torch):
    given = drawn(rng, (50_000, 60_000), 5_000_000, pattern="hot rows")
    matrix, fresh = SparseMatrix(given, "cuda"), torch.as_tensor(whole(rng, 60_000), device="cuda")
    x, stream, graph, wanted = (
        torch.zeros_like(fresh),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
        given @ to_numpy(fresh),
    )
    matrix @ x
    with torch.cuda.graph(graph):
        captured = matrix @ x
    x.copy_(fresh)
    graph.replay()
    assert_equal(captured, wanted, "float32")
    x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        matrix @ x  # so that this stream's memory is there already
        torch.cuda._sleep(10**9)
        x.copy_(fresh)
        found = matrix @ x
        assert not stream.query()
    del matrix
    litter = [torch.zeros(size, device="cuda") for size in (5_000_000, 2_500_000, 50_000) for _ in range(4)]
    stream.synchronize()
    assert_equal(found, wanted, "float32")
    assert not any(array.any() for array in litter)


@pytest.mark.gpu
def test_more_than_two_to_the_31_entries(torch):
    from sluicedb.products.matvec import csc_matvec

    if torch.cuda.mem_get_info()[0] < 100 * 2**30:
        pytest.skip("needs 100 GiB of free GPU memory")
    side, each = 2**15 + 1, 2**16
    pointers, indices = torch.arange(side + 1, device="cuda") * each, torch.arange(each, device="cuda").repeat(side)
    values = torch.ones(side * each, dtype=torch.int32, device="cuda")
    values[-1] = 5
    given = torch.sparse_csc_tensor(pointers, indices, values, (each, side), check_invariants=False)
    assert csc_matvec(given, values[:side])[-2:].tolist() == [side, side + 4]
    assert (SparseMatrix(given.t(), "cuda") @ values[:each])[-2:].tolist() == [each, each + 4]
    del given, indices, values
    torch.cuda.empty_cache()
