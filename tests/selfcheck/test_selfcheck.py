"""An untried kind of CPU or GPU must agree with the reference before it answers, and `doctor` checks every kernel."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import gpu_compile
import numpy as np
import pytest
from helpers import gaussian

from sluicedb import Index, SameLabel, backends, ops, reference
from sluicedb.backends import gate
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.vectors import VectorSpec
from sluicedb.dense import audit
from sluicedb.host import source_checksum
from sluicedb.selfcheck import dense, doctor, pca, primitives, query_filters


@pytest.fixture
def untried(device, monkeypatch, tmp_path):
    """The backend under test, as if its family had never been run."""
    backend = backends.choose(device)[0]
    monkeypatch.setattr(type(backend), "tried", False)
    monkeypatch.setattr(gate, "_faults", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if device == "interpreter":
        monkeypatch.setattr(dense, "QUICK_ROWS", 500)
        monkeypatch.setattr(dense, "QUICK_SEARCHES", ((2, 10, 1.0),))
        monkeypatch.setattr(ops, "_backend", lambda array: backend)
    return backend


@pytest.fixture
def plant(device, untried, monkeypatch):
    """plant(module, name, function) puts a faulty device function in the way of the interpreter."""
    if device != "interpreter":
        pytest.skip("a compiled kernel cannot be altered")
    return lambda module, name, function: monkeypatch.setattr(f"sluicedb.backends.gpu.{module}.{name}", function)


@pytest.fixture
def require(untried, monkeypatch):
    """require(function, *arguments) passes a made-up check through the gate."""

    def run(function, *arguments):
        monkeypatch.setattr(primitives, "made_up", function, raising=False)
        gate.require(untried, "primitives:made_up", *arguments)

    return run


def refused(fault):
    return pytest.raises(RuntimeError, match=f'has not been tested on.*{fault}.*(device="cpu"|NUMBA_CPU_NAME)')


@pytest.mark.triton
def test_an_untried_gpu_is_checked_once_for_each_spec(device, untried, rng, monkeypatch, tmp_path):
    checked, quick = [], dense.first_use
    monkeypatch.setattr(dense, "first_use", lambda *arguments: checked.append(arguments[1]) or quick(*arguments))
    rows, queries = gaussian(rng, 200)[:, :24], gaussian(rng, 2)[:, :24]
    index = Index.build(rows[:150], "l2", device=device)
    index.add(rows[150:])
    Index.build(rows, "dot", "float16", device="cpu").save(tmp_path / "saved")
    Index.load(tmp_path / "saved", device=device)
    assert checked == [VectorSpec(24, "l2", "float32"), VectorSpec(24, "dot", "float16")]
    np.testing.assert_array_equal(index.search(queries, 5).ids, reference.search(rows, queries, 5, "l2")[1])


def test_a_pass_is_remembered_on_disk_until_the_compiler_or_the_source_changes(untried, monkeypatch, require):
    runs = []

    def sound(backend, width):
        runs.append(width)
        return ""

    def in_a_new_process(width):
        gate._faults.clear()
        require(sound, width)

    for width in (1, 1, 2):
        in_a_new_process(width)
    assert runs == [1, 2]
    monkeypatch.setattr(untried, "toolchain", "another compiler")
    in_a_new_process(1)
    monkeypatch.setattr(source_checksum, "package_checksum", lambda: "other source")
    in_a_new_process(1)
    assert runs == [1, 2, 1, 1]


def test_a_fault_is_not_remembered_as_a_pass(untried, require):
    for _ in range(2):
        gate._faults.clear()
        with refused("a fault"):
            require(lambda backend: "a fault")


def test_a_cache_that_cannot_be_written_only_costs_time(untried, tmp_path):
    (tmp_path / "cache").touch()
    assert Index.build(np.eye(3), device=untried.name).search([0, 1, 0], 1).ids.tolist() == [1]


@pytest.mark.compiled
def test_an_untried_cpu_that_drops_half_of_a_sum_is_refused(untried, monkeypatch):
    """LLVM 22 does this on 256-bit SVE to an int64 sum of bytes."""
    if untried.name != "cpu":
        pytest.skip("concerns the CPU")
    from sluicedb.backends.cpu.dense import quantise, search, views

    def halving(*arguments):
        good, queries = quantise.prepare_for_scan(*arguments), views.PreparedQueries(*arguments[-1])
        queries.terms["shift"] //= 2
        return good

    monkeypatch.setattr(search, "prepare_for_scan", halving)
    with refused("in the int8 tier"):
        Index.build(np.eye(3), device="cpu")


@pytest.mark.compiled
def test_an_untried_cpu_with_wrong_pca_products_is_refused_once_an_index_has_that_sketch(untried, rng, monkeypatch):
    if untried.name != "cpu":
        pytest.skip("concerns the CPU")
    from sluicedb.backends.cpu.dense import search

    def zeroing(screen, *arguments, prepare=search.prepare):
        queries = prepare(screen, *arguments)
        if screen.planes:
            queries.codes.view(np.int8)[:, :32] = 0
        return queries

    monkeypatch.setattr(search, "prepare", zeroing)
    rows = gaussian(rng, 24_000, 92) * 0.9 ** np.arange(92, dtype=np.float32)
    index = Index.build(rows[:1000], device="cpu")
    with refused("in the pca_1 tier"):
        index.add(rows[1000:])
    assert len(index) == 1000


@pytest.mark.triton
@pytest.mark.parametrize(("version", "tried"), [("3.6.0", True), ("3.9.0+git12ab", True), ("3.10.0", False)])
def test_a_gpu_is_tried_only_with_a_triton_that_has_run_on_it(device, monkeypatch, version, tried):
    from sluicedb.backends.gpu.runtime.vendors import GpuTarget

    monkeypatch.setattr("triton.__version__", version)
    assert (GpuTarget("sm_90", 132).tried, GpuTarget("sm_80", 108).tried) == (tried, False)


def test_tried_hardware_is_not_checked(device, monkeypatch):
    if not backends.choose(device)[0].tried:
        pytest.skip("this processor is an untried one")
    monkeypatch.setattr(dense, "first_use", lambda backend, spec: "a fault")
    assert Index.build(np.eye(3), device=device).search([0, 1, 0], 1).ids.tolist() == [1]


@pytest.mark.quick
@pytest.mark.triton
def test_a_wrong_dot_is_refused_even_if_the_gpu_was_picked_automatically(plant, untried, monkeypatch):
    from sluicedb.backends.gpu.dense.scan import _multiply

    def drops_signs(x, first, second, high, low, bits, *more):
        return _multiply(x & 127 if bits == 8 else x, first, second, high, low, bits, *more)

    plant("dense.scan", "_multiply", drops_signs)
    monkeypatch.setattr(backends, "_automatic", lambda: (untried, "a GPU is available"))
    index = Index(24)
    for _ in range(2):
        with refused("cosine, float32, 24 wide, in the int8 tier"):
            index.add(np.eye(24))
    assert len(index) == 0


@pytest.mark.triton
def test_a_bound_that_leaves_out_its_error_is_refused(device, plant):
    from sluicedb.backends.gpu.dense.scan import tile_bounds

    def too_tight(product, terms, query_terms, *constants):
        bias, weight, shift = query_terms
        return tile_bounds(product, terms, (bias, weight * 2.0**-30, shift), *constants)

    plant("dense.scan", "tile_bounds", too_tight)
    with refused("a bound is below the true score"):
        Index.build(np.eye(24), "dot", device=device)


@pytest.mark.triton
def test_rescoring_that_is_off_in_the_last_bit_is_refused(device, plant):
    from sluicedb.backends.gpu.dense.exact_score import similarities

    plant("dense.group_scoring", "similarities", lambda *arguments: similarities(*arguments) * (1 + 2.0**-23))
    with refused("the hits differ"):
        Index.build(np.eye(24), device=device)


@pytest.mark.triton
def test_a_full_scan_that_drops_subnormals_is_refused(device, plant):
    import triton.language as tl

    from sluicedb.backends.gpu.dense.scan import load_columns

    def flushing(*arguments):
        x = load_columns(*arguments)
        return tl.where(tl.abs(x) < 2.0**-14, tl.full(x.shape, 0, x.dtype), x)

    plant("dense.full_scores", "load_columns", flushing)
    with refused("the full scan's scores are off"):
        Index.build(np.eye(24), "dot", "float16", device=device)


@pytest.mark.triton
def test_a_scan_that_rejects_the_wrong_labels_is_refused_at_the_first_such_search(device, plant, monkeypatch):
    monkeypatch.setattr(query_filters, "QUICK_ROWS", 500)
    monkeypatch.setattr(query_filters, "BATCHES", (2,))
    plant("dense.scan", "passes", lambda of_position, of_query, tests: of_position > of_query)
    index = Index.build(np.eye(24), device=device)
    with refused("under a filter for each query"):
        index.search(np.eye(24)[:2], exclude=SameLabel(np.arange(24), [0, 1]))


PRIMITIVES = {
    "topk": (lambda x: ops.topk(x, 2)[1], [1, 2], lambda out: (out[0], out[1].flip(-1))),
    "argmax": (ops.argmin, 0, lambda out: out + 1),
    "column_dot": (lambda x: ops.column_dot(x, x), 14, lambda out: out * 0.999),
}


@pytest.mark.triton
@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives_are_checked_too(untried, monkeypatch, name):
    (call, expected, spoil), sound = PRIMITIVES[name], getattr(untried, name)
    assert to_numpy(call(untried.put(np.array([1, 3, 2], np.float32)))).tolist() == expected
    monkeypatch.setattr(untried, name, lambda *arguments: spoil(sound(*arguments)))
    with refused("float16.* wrong"):
        call(untried.put(np.array([1, 3, 2], np.float16)))


def test_threads_share_one_check_and_none_gets_past_it(untried, require):
    runs, start = [], Barrier(8)

    def faulty(backend):
        runs.append(np.sort(np.random.default_rng(0).random(10**6)))  # which lets the other threads run
        return "a fault"

    def use(_):
        start.wait()
        with refused("a fault"):
            require(faulty)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(8)))
    assert len(runs) == 1


def test_a_check_that_could_not_run_is_tried_again(untried, require):
    outcomes = [MemoryError("full"), ValueError("at line 3:\ncannot select"), None]

    def flaky(backend):
        if error := outcomes.pop(0):
            raise error
        return ""

    with pytest.raises(MemoryError):
        require(flaky)
    with refused("ValueError: cannot select"):
        require(flaky)
    require(flaky)
    assert not outcomes


@pytest.mark.compiled
@pytest.mark.parametrize("dim", [1, 2, 33, 4100])
@pytest.mark.parametrize(("metric", "dtype"), [("cosine", "float16"), ("dot", "bfloat16"), ("l2", "float32")])
def test_sound_kernels_pass_the_quick_check(device, dim, metric, dtype):
    assert dense.first_use(backends.choose(device)[0], VectorSpec(dim, metric, dtype), "device") == ""


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("spec", "place", "planes"),
    [(VectorSpec(92, "l2", "float32"), "device", (1, 2)), (VectorSpec(1100, "cosine", "float16"), "host", (8,))],
)
def test_sound_pca_kernels_pass_the_quick_check(device, spec, place, planes):
    assert pca.first_use(backends.choose(device)[0], spec, place, planes) == ""


@pytest.mark.compiled
@pytest.mark.parametrize("planes", [(), (1, 2)])
def test_sound_kernels_pass_the_check_of_filters_for_each_query(device, planes):
    backend, spec = backends.choose(device)[0], VectorSpec(92, "l2", "float32")
    for kind in query_filters.kinds(backend):
        assert query_filters.first_use(backend, spec, "device", planes, kind) == ""


@pytest.mark.compiled
@pytest.mark.parametrize(("spec", "planes"), doctor.PCA_SPECS)
def test_the_checked_pca_tiers_rule_out_most_rows_and_have_outliers(device, spec, planes):
    """Or a wrong product would not show."""
    checks = pca.PcaChecks(planes, backends.choose(device)[0], spec, 2000, 4)
    for tier in checks.tiers:
        bounds = audit.upper_bounds(checks.index, checks.queries, tier)
        assert (bounds >= checks.similarities.max(axis=1, keepdims=True)).mean() < 0.25
        assert checks.index._version.table.pca.outliers[:2000].any()


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", [*ops.FLOATS, *ops.INTEGERS])
def test_sound_primitives_pass_with_every_dtype(device, dtype):
    backend = backends.choose(device)[0]
    for largest in (True, False):
        order = ops._order(numpy_dtype(dtype), largest)
        assert primitives.topk(backend, dtype, order) == primitives.argmax(backend, dtype, order) == ""
    if dtype in ops.FLOATS:
        assert primitives.column_dot(backend, dtype, "float64", "float64") == ""


@pytest.mark.slow
@pytest.mark.compiled
def test_sound_kernels_pass_the_whole_check(device):
    checks = list(doctor.run(device))
    assert [check for check in checks if not check.passed] == []
    for subject in ("int8 tier", "pca_2 tier", "range search", "full scan", "topk", "argmax", "argmin", "column_dot"):
        assert any(subject in check.name for check in checks)


@pytest.mark.triton
def test_the_whole_check_launches_every_kernel_and_notices_if_they_do_nothing(device, plant, untried, monkeypatch):
    """Only the kernel that admits rows runs, and the others leave zeros behind."""
    import torch

    from sluicedb.backends.gpu import column_dot
    from sluicedb.backends.gpu.dense import exact_score, masks
    from sluicedb.backends.gpu.partition.pipeline import ProbePass
    from sluicedb.backends.gpu.runtime import launch, workspace
    from sluicedb.backends.gpu.selection import topk
    from sluicedb.backends.gpu.selection.argmax import _bind
    from sluicedb.partition import clusters

    launched, bind = set(), launch.Variant.bind

    def idle(variant, *grid, **fixed):
        real = variant.kernel in (exact_score.squared_norms, masks.count_allowed)
        run = bind(variant, *grid, **fixed) if real else lambda *_, **__: None
        return lambda *arguments, **named: launched.add(variant.kernel) or run(*arguments, **named)

    monkeypatch.setattr(launch.Variant, "bind", idle)
    monkeypatch.setattr(doctor, "FAMILIES", ())  # which stop at their first fault
    monkeypatch.setattr(torch, "empty", torch.zeros)
    monkeypatch.setattr(workspace.PinnedStatus, "check", lambda *_: None)
    monkeypatch.setattr(untried, "_passes", untried._bind)  # no cache may keep an idle launch
    plant("selection.argmax", "_bind", _bind.__wrapped__)
    plant("dense.masks", "_bind", masks._bind.__wrapped__)
    monkeypatch.setattr(clusters.kernels_for(untried), "_pass", ProbePass)
    plant("selection.topk", "_bind", topk._bind.__wrapped__)
    plant("column_dot", "_bind", column_dot._bind.__wrapped__)
    assert [check.name for check in doctor.run(device) if check.passed] == []
    assert unlaunched(untried, launched, in_families=False) == []


def unlaunched(backend, launched, in_families):
    families = tuple(f"sluicedb.backends.gpu.{name}" for name in ("products", "postings", "multi", "lists"))
    kernels = [kernel for kernel in gpu_compile.variants_by_kernel(backend.target) if kernel not in launched]
    return [gpu_compile.name_of(one) for one in kernels if one.jit.fn.__module__.startswith(families) == in_families]


@pytest.mark.quick
@pytest.mark.triton
def test_the_other_families_pass_their_checks_and_launch_every_kernel(device, monkeypatch):
    from sluicedb.backends.gpu.runtime.launch import Variant

    if device == "cuda":
        pytest.skip("only the interpreter reads a variant's signature at each launch")
    backend, launched, signature = backends.choose(device)[0], set(), Variant.signature.fget
    monkeypatch.setattr(Variant, "signature", property(lambda one: launched.add(one.kernel) or signature(one)))
    assert [name for family in doctor.FAMILIES for name, check in family.checks(backend) if check()] == []
    assert unlaunched(backend, launched, in_families=True) == []
