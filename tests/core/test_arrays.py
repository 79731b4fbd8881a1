"""Any kind of array goes in, is never changed or kept, and decides the kind that comes out."""

import numpy as np
import pytest
from helpers import DTYPES, WIDTH, Model, assert_exact, assert_same, compiled, expected, gaussian, on_host, plans

from sluicedb import Index, ops


class OnlyDLPack:
    """An array of some library that we know nothing about."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def of_type(dtype):
    return lambda array: array.astype(dtype)


NUMPY_FORMS = {
    "fortran": np.asfortranarray,
    "every other column": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "every other row": lambda array: np.repeat(array, 2, axis=0)[::2],
    "negative strides": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "misaligned": misaligned,
    "read-only": read_only,
    "lists": lambda array: array.tolist(),
    "tuples": lambda array: tuple(map(tuple, array.tolist())),
    "list of rows": list,
    "dlpack": OnlyDLPack,
    "strided dlpack": lambda array: OnlyDLPack(np.asfortranarray(array)),
    **{name: of_type(name) for name in ["float64", "longdouble", "int8", "uint16", "int64", ">f4", ">f8", ">i4"]},
}


def fixed_size_lists(pa, array):
    return pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array.shape[1])


ARROW_FORMS = {
    "fixed-size lists": fixed_size_lists,
    "lists": lambda pa, array: pa.array(array.tolist()),
    "large lists": lambda pa, array: pa.array(array.tolist(), pa.large_list(pa.float32())),
    "slice of fixed-size lists": lambda pa, array: fixed_size_lists(pa, np.pad(array, [(2, 1), (0, 0)]))[2:-1],
    "slice of lists": lambda pa, array: pa.array([[9.0], *array.tolist(), None])[1:-1],
    "chunks": lambda pa, array: pa.chunked_array([fixed_size_lists(pa, part) for part in np.split(array, [1])]),
    "tensors": lambda pa, array: pa.FixedShapeTensorArray.from_numpy_ndarray(array),
}

TORCH_FORMS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.T.contiguous().T,
    "every other column": lambda tensor: tensor.repeat_interleave(2, dim=1)[:, ::2],
    "odd offset": lambda tensor: tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor),
    "requires grad": lambda tensor: tensor.requires_grad_(),
    "float64": lambda tensor: tensor.double(),
    "int32": lambda tensor: tensor.int(),
}


@pytest.fixture
def place(device):
    """Where torch keeps this device's tensors."""
    return "cuda" if device == "cuda" else "cpu"


def assert_accepted(device, rng, convert):
    """Build, add, update and search through `convert`, with values that every number type holds. Returns the hits."""
    rows, fresh, queries = (rng.integers(1, 100, (count, WIDTH)).astype(np.float32) for count in (9, 2, 3))
    index = Index.build(convert(rows[:5]), "l2", device=device)
    index.add(convert(rows[5:]))
    index.update([6, 1], convert(fresh))
    hits = index.search(convert(queries), 9)
    assert index.dtype == "float32"
    assert_same(hits, Model(rows, "l2").update([6, 1], fresh).search(queries, 9))
    return hits.scores, hits.ids, hits.counts


@pytest.mark.parametrize(
    "form", [form if form in ("negative strides", ">f4") else compiled(form) for form in NUMPY_FORMS]
)
def test_numpy_lists_and_dlpack(device, rng, form):
    assert all(type(part) is np.ndarray for part in assert_accepted(device, rng, NUMPY_FORMS[form]))


@pytest.mark.compiled
@pytest.mark.parametrize("form", ARROW_FORMS)
def test_arrow(device, rng, form):
    pa = pytest.importorskip("pyarrow")
    parts = assert_accepted(device, rng, lambda array: ARROW_FORMS[form](pa, array))
    assert all(type(part) is np.ndarray for part in parts)


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_torch_in_gives_torch_out(device, place, rng, torch, form):
    parts = assert_accepted(device, rng, lambda array: TORCH_FORMS[form](torch.tensor(array, device=place)))
    assert [(type(part), part.device.type, part.requires_grad) for part in parts] == [(torch.Tensor, place, False)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(("index_on", "tensors_on"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_hits_go_to_the_device_of_the_queries(rng, torch, index_on, tensors_on):
    parts = assert_accepted(index_on, rng, lambda array: torch.tensor(array, device=tensors_on))
    assert [part.device.type for part in parts] == [tensors_on] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("index_on", ["cuda", "cpu"])
def test_dlpack_from_the_gpu_gives_numpy(rng, torch, index_on):
    parts = assert_accepted(index_on, rng, lambda array: OnlyDLPack(torch.tensor(array, device="cuda")))
    assert all(type(part) is np.ndarray for part in parts)


def test_torch_out_for_one_query_and_for_no_hits(device, place, rng, torch):
    rows = gaussian(rng, 5)
    query = torch.tensor(rows[2], device=place)
    for index, want in [(Index.build(rows, device=device), [2]), (Index(WIDTH, device=device), [])]:
        scores, ids = index.search(query, 1)
        assert (scores.dtype, ids.dtype, ids.device.type, ids.tolist()) == (torch.float32, torch.int64, place, want)


@pytest.mark.oldest
@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(("dtype", "metric"), [("float16", "dot"), ("bfloat16", "l2")])
def test_half_precision_is_kept(device, place, rng, request, library, dtype, metric):
    def convert(array):
        if library == "numpy":
            return np.asfortranarray(array)
        torch = request.getfixturevalue("torch")
        return torch.tensor(array.astype(np.float32), dtype=getattr(torch, dtype), device=place)

    rows, queries = gaussian(rng, 9, dtype=dtype), gaussian(rng, 2, dtype=dtype)
    index = Index.build(convert(rows), metric, device=device)
    assert index.dtype == dtype
    assert_same(index.search(convert(queries), 9), expected(rows, queries, 9, metric))


@pytest.mark.compiled
def test_big_endian_float16_is_float16(device, rng):
    rows = gaussian(rng, 9, dtype="float16")
    index = Index.build(rows.astype(">f2"), "dot", device=device)
    assert index.dtype == "float16"
    assert_exact(index, rows, gaussian(rng, 2), 9)


@pytest.mark.compiled
@pytest.mark.parametrize("given", DTYPES)
@pytest.mark.parametrize(("stored", "metric"), [("float32", "cosine"), ("float16", "dot"), ("bfloat16", "l2")])
def test_any_precision_goes_into_any_other(device, rng, given, stored, metric):
    rows, index = gaussian(rng, 9, dtype=given), Index(WIDTH, metric, stored, device)
    index.add(rows)
    Model(rows.astype(np.float32).astype(DTYPES[stored]), metric).assert_describes(index, gaussian(rng, 2))


def test_float64_is_rounded_to_float32_before_scoring(device, rng):
    rows = rng.standard_normal((9, WIDTH))
    queries = rows[:2] * (1 + 2.0**-40)
    hits = Index.build(rows, "l2", device=device).search(queries, 9)
    assert_same(hits, expected(rows.astype(np.float32), queries, 9, "l2"))
    assert hits.scores[:, 0].tolist() == [0, 0]


@pytest.mark.compiled
def test_a_memory_mapped_file(device, rng, tmp_path):
    rows = gaussian(rng, 9)
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert_same(Index.build(mapped, device=device).search(mapped, 3), expected(rows, rows, 3, "cosine"))


@pytest.mark.oldest
@pytest.mark.parametrize(
    "rows",
    [[[1, 2], None], [[1, 2], [3, None]], [[1, 2, 3], [4]], [["1", "2"]]],
    ids=["null row", "null component", "ragged", "text"],
)
def test_arrow_arrays_that_are_not_matrices(rows):
    pa = pytest.importorskip("pyarrow")
    index = Index(2, "dot", device="cpu")
    with pytest.raises((TypeError, ValueError)):
        index.add(pa.array(rows))
    assert index.row_count == 0


def test_a_null_in_fixed_size_lists_is_not_skipped_or_read():
    pa = pytest.importorskip("pyarrow")
    rows = pa.FixedSizeListArray.from_arrays(pa.array([1.0, 2, 3, 4, 5, 6]), 2, mask=pa.array([False, True, False]))
    with pytest.raises(ValueError):
        Index.build(rows, device="cpu")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_callers_arrays_are_neither_changed_nor_kept(device, place, rng, request, library):
    originals = [gaussian(rng, 64), gaussian(rng, 4), np.array([65, 2]), gaussian(rng, 2), gaussian(rng, 2)]
    if library == "numpy":
        arrays = [original.copy() for original in originals]
    else:
        arrays = [request.getfixturevalue("torch").tensor(original, device=place) for original in originals]
    first, more, numbers, fresh, queries = arrays
    index = Index.build(first, device=device)
    index.add(more)
    index.update(numbers, fresh)
    index.search(queries, exclude=numbers)
    for array, original in zip(arrays, originals, strict=True):
        np.testing.assert_array_equal(on_host(array), original)
        array[:] = 1
    first, more, numbers, fresh, queries = originals
    Model(first, "cosine").add(more).update(numbers, fresh).assert_describes(index, queries)


@pytest.mark.compiled
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_hits_are_not_overwritten_by_later_searches(device, place, rng, request, library):
    rows, batches = gaussian(rng, 1000), [gaussian(rng, 2) for _ in range(5)]
    index, wanted = Index.build(rows, device=device), [expected(rows, batch, 10, "cosine") for batch in batches]
    if library == "torch":
        batches = [request.getfixturevalue("torch").tensor(batch, device=place) for batch in batches]
    for plan in plans(index):
        for hits, want in zip([index.search(batch) for batch in batches], wanted, strict=True):
            assert_same(hits, want, plan)
            assert hits.counts.tolist() == [10, 10]
            hits.scores[:] = hits.ids[:] = 0


def test_a_mask_of_integers_is_not_taken_for_row_numbers(device, rng):
    rows, mask = gaussian(rng, 6), np.array([0, 0, 1, 1, 0, 1], np.uint8)
    index = Index.build(rows, device=device)
    for call in (lambda: index.search(rows, only=mask), lambda: index.remove(mask)):
        with pytest.raises(TypeError, match="boolean"):
            call()
    with pytest.raises(TypeError, match="no order"):
        index.update({1, 4}, rows[:2])
    with pytest.raises(IndexError, match=r"only\[6\] is 6"):
        index.search(rows, only=range(10**12))
    assert len(index) == 6


def test_a_list_of_tensors_and_one_arrow_row(rng, torch):
    pa = pytest.importorskip("pyarrow")
    rows = [row.bfloat16().requires_grad_() for row in torch.from_numpy(gaussian(rng, 5))]
    index = Index.build(rows, device="cpu")
    assert index.dtype == "bfloat16"
    column = pa.array([row.tolist() for row in rows], pa.list_(pa.float32(), len(rows[0])))
    assert index.search(column[3], 1, exclude=pa.array([])).ids.tolist() == [3]


def test_a_list_of_unsigned_64_bit_integers_is_not_rounded():
    assert ops.argmax([2**63, 2**63 + 1, 1]) == 1
