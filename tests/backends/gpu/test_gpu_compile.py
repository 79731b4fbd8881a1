"""Every kernel compiles for NVIDIA and AMD GPUs that are not there, fits them, and uses their matrix units."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gpu_compile
import pytest
from gpu_compile import FAMILIES, LDS_SUMS, PROJECTIONS, SCANS

from sluicedb.core.arrays import STORAGE
from sluicedb.core.bounds import Tier
from sluicedb.core.checks import MAX_DIM, METRICS
from sluicedb.core.vectors import VectorSpec

pytestmark = pytest.mark.triton

UNLISTED = ("sm_86", "sm_120", "gfx1201")  # a GPU with less shared memory, and two that `vendors` does not know
SCREENS = ("scan.scan", "pca_scan.scan_planes")


@pytest.fixture
def vendors(device):
    from sluicedb.backends.gpu.runtime import vendors

    return vendors


def compile_for(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only slows the compilers
    command = [sys.executable, gpu_compile.__file__, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def faults(report, target, vendors):
    if report["kernel"] in SCANS and report["spilled"]:
        yield f"spills {report['spilled']} bytes"
    if report["shared"] > target.shared_bytes:
        yield f"needs {report['shared']} bytes of shared memory"
    if report["threads"] > vendors.MOST_THREADS:
        yield f"has {report['threads']} threads"
    if report["fused"]:
        yield f"fuses {report['fused']} float64 multiplies with adds"
    factors = report["choices"].get("pieces")
    if report["kernel"] == "scan.scan" and report["choices"].get("BITS") == 32:
        factors = report["choices"]["quantised"]  # Radeons' matrix units must not multiply float32, even in pieces
    if report["dots"] != "none":
        units = "vector" if factors == "float32" and not target.has_float32_matrices else "matrix"
        if report["dots"] != units and report["kernel"] not in PROJECTIONS:
            yield f"multiplies on the {report['dots']} units"
    if target.family == "gfx90a" and factors == "float16":
        yield "multiplies float16, whose subnormals this family drops"


def assert_sound(reports, target, vendors):
    assert reports
    found = [f"{r['kernel']} {fault} with {r['choices']}" for r in reports for fault in faults(r, target, vendors)]
    assert not found, "\n".join([f"on {target.family}:", *found])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_fit(vendors, family):
    reports = compile_for(family)
    assert_sound(reports, vendors.GpuTarget(family, 100), vendors)
    assert all(report["dots"] != "none" for report in reports if report["kernel"] in SCREENS)
    direct = {LDS_SUMS} if vendors.direct_load_bytes(family) else set()
    direct |= {*SCREENS, "scan.scan_pages"} if vendors.dots_load_directly(family) else set()
    assert {report["kernel"] for report in reports if report["direct_loads"]} == direct
    # A product of two float32 is exact in float64, so fusing can change only the squared differences of l2.
    assert all(report["fused"] == 0 for report in reports if report["kernel"] == "rescoring.rescore")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", SCREENS)
def test_the_screen_fits_other_gpus(vendors, kernel):
    reports = compile_for(*UNLISTED, "--only", kernel)
    for family in UNLISTED:
        assert_sound([r for r in reports if r["family"] == family], vendors.GpuTarget(family, 100), vendors)


@pytest.mark.quick
@pytest.mark.parametrize("release", ["3.6.0", "3.7.1", "3.8.0", "3.9.0"])
def test_only_marked_kernels_load_into_the_lds_whatever_the_knob_says(vendors, monkeypatch, release):
    """Triton 3.8 turns such loads on for gfx950, and leaves a barrier out of them."""
    import triton
    from triton.backends.compiler import GPUTarget

    from sluicedb.backends.gpu.dense import full_scores, scan
    from sluicedb.backends.gpu.runtime import triton_internals

    def knob(*_, **__):
        return triton.knobs.amd.use_async_copy

    def knobs_here_and_in_another_thread(*_, **__):
        with ThreadPoolExecutor(1) as pool:
            return knob(), pool.submit(knob).result()

    found = gpu_compile.variants_by_kernel(vendors.GpuTarget("gfx950", 100))
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(triton, "compile", knobs_here_and_in_another_thread)
    monkeypatch.setattr(triton_internals, "ast_source", lambda *_: None)
    for setting in (False, True):
        with triton.knobs.amd.scope():
            triton.knobs.amd.use_async_copy = setting
            for kernel, direct in ((scan.scan, release == "3.9.0"), (full_scores.score_rows, False)):
                assert found[kernel][0].compile(GPUTarget("hip", "gfx950", 64)) == (direct, setting)
            assert knob() == setting


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_is_listed(vendors, family):
    found = gpu_compile.variants_by_kernel(vendors.GpuTarget(family, 100))
    unlisted = [gpu_compile.name_of(kernel) for kernel, variants in found.items() if not variants]
    assert not unlisted, "yield these from a `variants(target)` function in their module"
    assert {gpu_compile.name_of(kernel) for kernel in found} > SCANS - {LDS_SUMS}


def test_each_family_compiles_each_kernel_and_each_tile_of_the_column_sums(vendors):
    from sluicedb.backends.gpu import column_dot

    for target in (vendors.GpuTarget(family, 100) for family in FAMILIES):
        chosen = list(gpu_compile.chosen(target))
        assert {variant.kernel for variant in chosen} == set(gpu_compile.variants_by_kernel(target))
        tiles = {(v.constants["ROWS"], v.constants["COLUMNS"]) for v in chosen if v.kernel is column_dot.column_sums}
        assert tiles >= {column_dot.TALL, column_dot.USUAL, column_dot.FLAT}


@pytest.mark.quick
def test_a_new_kernel_is_found_without_being_listed(vendors, monkeypatch):
    from sluicedb.backends.gpu.dense import exact_score
    from sluicedb.backends.gpu.runtime import launch

    newcomer = launch.kernel()(exact_score.squared_norms.jit.fn)
    monkeypatch.setattr(exact_score, "newcomer", newcomer, raising=False)
    assert gpu_compile.variants_by_kernel(vendors.GpuTarget("gfx942", 100))[newcomer] == []


@pytest.mark.parametrize("family", [*FAMILIES, *UNLISTED])
def test_every_tile_is_listed(vendors, family):
    from sluicedb.backends.gpu.dense import full_scores, layout, scan

    def shape(tile):
        return tile.rows, tile.queries, tile.step, tile.warps, tile.stages

    def listed(kernel, *more):
        return {
            (
                *(v.constants[name] for name in ("ROWS", "QUERIES", "STEP")),
                v.warps,
                v.stages,
                *map(v.constants.get, more),
            )
            for v in found[kernel]
        }

    target, batches = vendors.GpuTarget(family, 100), (1, 16, 17, 32, 33, 64, 65, 128, 129, 4096)
    found, dims = gpu_compile.variants_by_kernel(target), [*range(1, 1100), *range(1100, MAX_DIM, 61), MAX_DIM]
    widths = {(tier, layout.code_width(dim, tier)) for tier in (Tier.INT4, Tier.INT8, Tier.FLOAT) for dim in dims}
    tiles = {(tier, vendors.scan_tile(target, tier, width, batch)) for tier, width in widths for batch in batches}
    if target.screens_halves:
        tiles |= {(Tier.FLOAT, vendors.halves_tile(target, dim, batch)) for dim in dims[3::4] for batch in batches}
    ends = batches[0], batches[-1]  # the scan of bits is listed only at its narrowest and widest tiles
    tiles |= {(1, vendors.bits_tile(target, width, batch)) for width in (32, 128, 193) for batch in ends}
    tiles |= {(Tier.INT8, vendors.bytes_tile(target, "int8", 511, batch)) for batch in ends}
    assert {(*shape(tile), tile.resident, tier) for tier, tile in tiles} == listed(scan.scan, "RESIDENT", "BITS")
    specs = [VectorSpec(dim, metric, dtype) for dim in dims[::25] for metric in METRICS for dtype in STORAGE]
    full = {shape(vendors.scores_tile(target, spec, batch)) for spec in specs for batch in batches}
    assert full == listed(full_scores.score_rows)
