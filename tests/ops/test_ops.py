"""topk, argmax, argmin and column_dot, against NumPy's stable sort and float64 sums."""

import doctest
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sluicedb import backends, ops
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.host import threads

WIDTHS = ["int8", "float16", "float32", "float64"]
NAN, INF = float("nan"), float("inf")


@pytest.fixture
def put(device, monkeypatch):
    """Moves a NumPy array to where `ops` will run on it with the device under test."""
    backend = backends.choose(device)[0]
    if device == "interpreter":
        monkeypatch.setattr(ops, "_backend", lambda array: backend)
    return backend.put


def best_first(x, largest):
    if x.dtype.kind in "biu":
        return np.argsort(~x if largest else x, stable=True)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    return np.argsort(-wide if largest else wide, stable=True)


def assert_selects(array, ks, directions=(True, False)):
    x = to_numpy(array).copy()
    for largest in directions:
        order = best_first(x, largest)
        for k in ks:
            values, indices = map(to_numpy, ops.topk(array, k, largest))
            assert indices.dtype == np.int64
            np.testing.assert_array_equal(indices, order[..., :k], f"k={k}, largest={largest}", strict=True)
            assert values.astype(x.dtype).tobytes() == np.take_along_axis(x, indices, -1).tobytes()
            assert values.dtype.name == x.dtype.name
        first = to_numpy((ops.argmax if largest else ops.argmin)(array))
        np.testing.assert_array_equal(first, order[..., 0], strict=True)
    assert to_numpy(array).tobytes() == x.tobytes()


def any_bits(rng, shape, dtype):
    """Every kind of value: both ends of the range, both zeros, subnormals, infinities, and NaN of either sign."""
    kind = numpy_dtype(dtype)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    x = rng.integers(0, 256, (*shape[:-1], shape[-1] * kind.itemsize), np.uint8).view(kind)
    special = [0.0, -0.0, INF, -INF, NAN, -NAN] if "float" in dtype else [0, np.iinfo(kind).min, np.iinfo(kind).max]
    spots = rng.random(shape) < 0.04
    x[spots] = rng.choice(np.array(special, kind), spots.sum())
    return x


def awkward_rows(rng, length, dtype):
    """Random, rising, falling, all equal, few values, the best last, and hardly any numbers."""
    noise = (30 * rng.standard_normal(length)).clip(-120, 120)
    last, scarce = np.zeros(length), np.full(length, NAN if "float" in dtype else -128.0)
    last[-1], scarce[rng.integers(0, length, 3)] = 1, -5
    rows = [noise, np.sort(noise), np.sort(noise)[::-1], np.ones(length), rng.integers(0, 3, length), last, scarce]
    return np.stack(rows).astype(dtype)


@pytest.mark.quick
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ops.FLOATS + ops.INTEGERS)
def test_every_type_is_ordered_over_its_whole_range(put, rng, sized, dtype):
    assert_selects(put(any_bits(rng, (5, 16), dtype)), [16])
    assert_selects(put(any_bits(rng, (sized(40, 1), 1500), dtype)), sized([1, 10, 100, 1500], [12]))


def test_ties_go_to_the_lower_index(put):
    x = put(np.array([7, 1, 7, 7, 0, 7], np.float32))
    for k in range(1, 5):
        assert ops.topk(x, k)[1].tolist() == [0, 2, 3, 5][:k]
    assert ops.topk(put(np.ones(100_000, np.float32)), 5)[1].tolist() == [0, 1, 2, 3, 4]
    assert ops.topk(put(np.array([-0.0, 0.0, -0.0], np.float32)), 3)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ops.FLOATS)
def test_nan_ranks_after_every_number(put, dtype):
    x = np.array([*itertools.permutations([NAN, 5, INF, -INF]), [NAN] * 4, [-INF] * 4]).astype(numpy_dtype(dtype))
    assert ops.topk(put(x), 4)[1][0].tolist() == [2, 1, 3, 0]
    assert ops.topk(put(x), 4, largest=False)[1][0].tolist() == [3, 1, 2, 0]
    assert_selects(put(x), [4])


@pytest.mark.parametrize("width", [256, 257, 1024])
def test_half_precision_is_repeatable(put, rng, sized, width):
    x = rng.permutation(width).astype(np.float16)
    for _ in range(sized(20, 1)):
        assert ops.topk(put(x), 8)[1].tolist() == np.argsort(-x)[:8].tolist()


@pytest.mark.parametrize("length", [1, 2, 31, 33, 63, 65])
def test_rows_about_as_long_as_a_wave(put, rng, length):
    assert_selects(put(awkward_rows(rng, length, "float32")), [3, 100], [True])


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("length", [100, 1024, 4097, 16_384, 100_003, 400_000])
def test_awkward_rows_at_every_size(put, rng, dtype, length):
    ks = [1, 16, 17, 100, 200, 500, 1024, 1025, 2049, 4096, 4097, 30_000, length - 1]
    assert_selects(put(awkward_rows(rng, length, dtype)), ks, [length % 2 == 0])


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("shape", [(70_001, 3), (40_000, 50), (3000, 200), (2500, 1000), (600, 5000), (1, 3_000_001)])
def test_many_rows_and_long_rows(put, rng, dtype, shape):
    assert_selects(put((40 * rng.standard_normal(shape)).clip(-127, 127).astype(dtype)), [2, 40, 700, 1500], [True])


@pytest.mark.triton
@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize("dtype", ["float16", "int64"])
@pytest.mark.parametrize(("held", "fan", "length", "k"), [(128, 4, 2101, 32), (1024, 16, 20_000, 50), (256, 4, 200, 9)])
def test_tournaments_of_several_levels(put, device, rng, monkeypatch, lanes, dtype, held, fan, length, k):
    from sluicedb.backends.gpu.runtime import vendors
    from sluicedb.backends.gpu.selection import topk

    bracket = next(b for b in topk._tournament_shapes(length, k, k) if (b.held, b.fan) == (held, fan))
    monkeypatch.setattr(vendors.GpuTarget, "lanes", lanes)
    monkeypatch.setattr(topk, "SMALL", 0)
    monkeypatch.setattr(topk, "_tournament_shapes", lambda *_: [bracket])
    monkeypatch.setattr(topk, "_bind", topk._bind.__wrapped__)
    x = awkward_rows(rng, length, dtype)[lanes == 64 :: 2]
    np.testing.assert_array_equal(to_numpy(ops.topk(put(x), k)[1]), best_first(x, True)[:, :k])


@pytest.mark.triton
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "int64"])
def test_radix_selection(put, rng, monkeypatch, dtype):
    from sluicedb.backends.gpu.selection import topk

    monkeypatch.setattr(topk, "SORTED_WHOLE", 0)
    monkeypatch.setattr(topk, "_tournament_shapes", lambda *_: [])
    monkeypatch.setattr(topk, "_bind", topk._bind.__wrapped__)
    x = any_bits(rng, (2, 4500), dtype)
    x[1] = rng.choice(x[1, :5], 4500)
    np.testing.assert_array_equal(to_numpy(ops.topk(put(x), 1100)[1]), best_first(x, True)[:, :1100])


@pytest.mark.parametrize("rows", [1, 2])
def test_large_k(put, rng, rows):
    assert_selects(put(awkward_rows(rng, 5000, "float32")[4::-4][:rows]), [2048, 2049, 5000], [False])


def test_a_long_row_is_shared_out(put, rng):
    x = rng.integers(0, 1000, (2, 70_001)).astype(np.float32)
    x[1, -1] = 1000
    assert ops.argmax(put(x)).tolist() == x.argmax(1).tolist()


@pytest.mark.parametrize("dtype", WIDTHS)
def test_argmax_reaches_both_ends_of_rows_at_any_address(put, dtype):
    length = 301
    places = [*range(40), *range(length - 56, length)]
    x = put(np.append(0, np.eye(length)[places]).astype(dtype))[1:].reshape(-1, length)
    assert ops.argmax(x).tolist() == places


def test_views_and_extra_axes(put, rng):
    x = put(rng.integers(0, 50, (3, 2, 48)).astype(np.float32))
    for view in (x, x[..., 1:], x[..., :32], x[:, 1, ::2], x[0].T, x[1, 1, 3:], x.swapaxes(0, 1)):
        assert_selects(view, [3], [True])


def test_empty_arrays(put):
    for shape, kept in [((0, 9), (0, 4)), ((3, 0), (3, 0)), ((0,), (0,))]:
        assert [tuple(out.shape) for out in ops.topk(put(np.zeros(shape, np.float32)), 4)] == [kept, kept]
        zeros = put(np.zeros(shape, np.float32))
        np.testing.assert_array_equal(
            to_numpy(ops.column_dot(zeros, zeros)), np.zeros(shape[1:], np.float32), strict=True
        )
    assert ops.argmax(put(np.zeros((2, 0, 9)))).shape == (2, 0)


def test_any_host_array(rng, torch):
    x = rng.standard_normal((4, 100))
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)
    for array in (x.astype(">f8"), np.asfortranarray(x), x[::-1, ::-1], frozen, unaligned):
        assert_selects(array, [5])
        np.testing.assert_allclose(ops.column_dot(array, array), (array * array).sum(0), rtol=1e-14)
    assert ops.argmin([3, 1, 2]) == 1
    for dtype in (torch.bfloat16, torch.float32, torch.int32):
        tensor = torch.from_numpy(10 * x).to(dtype).requires_grad_(dtype.is_floating_point)
        values, indices = ops.topk(tensor, 3)
        assert torch.equal(values, tensor.topk(3).values)
        assert torch.equal(ops.argmax(tensor), indices[:, 0])
        assert isinstance(ops.column_dot(tensor, x), torch.Tensor)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.topk([1, 2], 0), ValueError, "k must be at least 1"),
        (lambda: ops.topk([1, 2], 1.5), TypeError, "k must be an integer"),
        (lambda: ops.topk([1, 2], 1, -1), TypeError, "largest must be True or False"),
        (lambda: ops.topk(3.0, 1), ValueError, "at least one axis"),
        (lambda: ops.topk([1j], 1), TypeError, "real numbers"),
        (lambda: ops.argmax(["a"]), TypeError, "real numbers"),
        (lambda: ops.argmax(np.zeros(2, numpy_dtype("bfloat16")).astype("float8_e5m2")), TypeError, "not float8_e5m2"),
        (lambda: ops.argmin(np.zeros((2, 0))), ValueError, "an empty row"),
        (
            lambda: ops.column_dot(np.ones((2, 3)), np.ones((2, 1))),
            ValueError,
            r"same shape, not \(2, 3\) and \(2, 1\)",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def assert_dots(put, a, b):
    """Small whole numbers, whose sums are exact in any order, so that one item missed or repeated shows."""
    wide = any(x.dtype.name not in ops.FLOATS[:3] for x in (a, b))
    sums = np.asarray((a.astype(np.float64) * b.astype(np.float64)).sum(0), np.float64 if wide else np.float32)
    np.testing.assert_array_equal(to_numpy(ops.column_dot(put(a), put(b))), sums, strict=True)


@pytest.mark.quick
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("left", "right"), [*zip(ops.FLOATS, ops.FLOATS, strict=True), ("float16", "float32"), ("int8", "bfloat16")]
)
def test_column_dot_of_each_type(put, rng, left, right):
    a, b = rng.integers(-100, 100, (2, 1100, 24))
    assert_dots(put, a.astype(numpy_dtype(left)), b.astype(numpy_dtype(right)))


@pytest.mark.parametrize("shape", [(1,), (5003,), (1, 7), (3, 2500), (40, 33), (4099, 3), (1031, 257), (50, 3, 4)])
def test_column_dot_of_any_shape(put, rng, shape):
    assert_dots(put, *rng.integers(-9, 10, (2, *shape)).astype(np.float32))


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(3_000_001,), (700_001, 5), (20_000, 256), (5001, 999), (300, 20_001), (5, 700_003)])
def test_column_dot_of_large_arrays(put, rng, shape, dtype):
    assert_dots(put, *rng.integers(-3, 4, (2, *shape), np.int8).astype(dtype))


def test_column_dot_is_accurate_and_repeatable(put, rng, sized, monkeypatch):
    a, b = rng.standard_normal((2, sized(200_001, 2001), 13), np.float32)
    first, products = to_numpy(ops.column_dot(put(a), put(b))), a.astype(np.float64) * b
    assert (np.abs(first - products.sum(0)) <= 2.0**-23 * np.abs(products).sum(0)).all()
    shifted = put(np.append(np.float32(0), a))[1:].reshape(a.shape)
    monkeypatch.setattr(threads, "CORES", 1)
    for same in [put(a)] * sized(10, 1) + [shifted, put(np.ascontiguousarray(a.T)).T]:
        assert to_numpy(ops.column_dot(same, put(b))).tobytes() == first.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_column_dot_keeps_nan_and_infinity_to_their_columns(put, dtype):
    a = np.ones((2000, 3), dtype)
    a[-1, 0], a[7, 2] = NAN, INF
    np.testing.assert_array_equal(to_numpy(ops.column_dot(put(a), put(a))), [NAN, 2000, INF])


@pytest.mark.compiled
def test_concurrent_callers(put, rng):
    arrays = [put(rng.standard_normal((8, 50_000), np.float32)) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda array: assert_selects(array, [20], [True]), arrays))


def test_docstring_examples():
    results = doctest.testmod(ops)
    assert results.attempted and not results.failed
