"""Check every kernel of a backend against the reference, on the hardware at hand."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sluicedb import ops
from sluicedb.backends import choose
from sluicedb.backends.gate import brief
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.vectors import VectorSpec
from sluicedb.selfcheck import ivfpq, multi, partition, postings, primitives, products, query_filters
from sluicedb.selfcheck.dense import DenseChecks, SearchCase, describe
from sluicedb.selfcheck.pca import PcaChecks

# These sizes are chosen to reach every kernel, and each width of tile.
ROWS = 5000
SPECS = (VectorSpec(128, "cosine", "float16"), VectorSpec(640, "dot", "bfloat16"), VectorSpec(37, "l2", "float32"))
BYTE_SPECS = (VectorSpec(128, "dot", "int8"), VectorSpec(61, "cosine", "uint8"), VectorSpec(61, "hamming", "uint8"))
SEARCHES = ((1, 10, 1.0), (20, 3, 0.2), (70, 3, 0.7), (300, 3, 1.0), (3, 2500, 0.7))
PCA_SPECS = ((SPECS[0], (1, 2)), (SPECS[1], (4,)), (VectorSpec(523, "l2", "float32"), (3, 5)))  # and each tier's planes
PCA_SEARCHES = (*SEARCHES[:3], (512, 3, 1.0))
FILTERED = ((SPECS[0], ()), PCA_SPECS[0])  # which are also searched with a filter for each query
SELECTIONS = (((300, 21), 5), ((4, 50_001), 50), ((4, 65_536), 10), ((2, 600_001), 5000))  # shape and k
SUMS = ((1031, 40), (20_001, 100), (5, 3001))
FAMILIES = (products, postings, multi, ivfpq)


class CheckResult(NamedTuple):
    """One line of `sluicedb doctor`'s report."""

    name: str
    passed: bool
    detail: str


def run(device: str) -> Iterator[CheckResult]:
    """Check exact and approximate dense search, the primitives, and then the sparse, multi-vector and IVF-PQ kernels.

    A kernel that fails to compile or run is a failed check.
    """
    backend = choose(device)[0]
    for spec in SPECS:
        yield from _searches(backend, spec, "device", SEARCHES)
    for spec in BYTE_SPECS:
        yield from _searches(backend, spec, "device", SEARCHES[:3])
    yield from _searches(backend, SPECS[0], "host", SEARCHES[:1])
    for spec, planes in PCA_SPECS:
        yield from _searches(backend, spec, "device", PCA_SEARCHES, planes)
    yield from _searches(backend, SPECS[0], "host", SEARCHES[:1], (1,))
    for spec, probed in ((SPECS[2], ()), PCA_SPECS[0]):
        name = f"{describe(spec)}, approximate search{' in the pca tiers' if probed else ''}"
        yield _attempt(backend, name, partial(partition.first_use, backend, spec, "device", probed))
    for dtype, largest in (("float16", True), ("float32", False), ("int64", True)):
        order = ops._order(numpy_dtype(dtype), largest)
        tops = (partial(primitives.topk, backend, dtype, order, shape, k) for shape, k in SELECTIONS)
        yield _attempt(backend, f"topk, {dtype}", *tops)
        firsts = (partial(primitives.argmax, backend, dtype, order, shape) for shape, _ in SELECTIONS)
        yield _attempt(backend, f"{'argmax' if largest else 'argmin'}, {dtype}", *firsts)
    for dtype, out in (("float16", "float32"), ("float64", "float64")):
        sums = (partial(primitives.column_dot, backend, dtype, dtype, out, shape) for shape in SUMS)
        yield _attempt(backend, f"column_dot, {dtype}", *sums)
    for family in FAMILIES:
        yield from (_attempt(backend, name, check) for name, check in family.checks(backend))


def _searches(
    backend: Backend, spec: VectorSpec, place: str, searches: Sequence[SearchCase], planes: tuple[int, ...] = ()
) -> Iterator[CheckResult]:
    """Check every tier of one spec, its range search and its full scan. With `planes`, check those PCA tiers."""
    name = describe(spec) + ("" if place == "device" else f", vectors on the {place}")
    make = partial(PcaChecks, planes) if planes else DenseChecks
    batches = [batch for batch, _, _ in searches]
    try:
        dense = make(backend, spec, ROWS, max(4, *batches), place)
    except Exception as error:
        yield CheckResult(name, False, brief(error))
        return
    for tier in dense.tiers:
        checks = partial(dense.bounds, tier), partial(dense.search, tier, searches)
        yield _attempt(backend, f"{name}, {tier.name.lower()} tier", *checks)
    yield _attempt(backend, f"{name}, range search{' in the pca tiers' if planes else ''}", dense.search_range)
    if place == "device" and (spec, planes) in FILTERED:
        filtered = (partial(query_filters.search, dense, kind, batches[:1]) for kind in query_filters.kinds(backend))
        yield _attempt(backend, f"{name}, a filter for each query{' in the pca tiers' if planes else ''}", *filtered)
    if not planes:
        yield _attempt(backend, f"{name}, full scan", partial(dense.scores, batches))


def _attempt(backend: Backend, name: str, *checks: Callable[[], str]) -> CheckResult:
    """Run some checks, and report their faults and errors as one result."""
    faults = []
    for check in checks:
        try:
            with backend.guard():
                faults.append(check())
        except Exception as error:
            faults.append(brief(error))
    return CheckResult(name, not any(faults), "; ".join(dict.fromkeys(filter(None, faults))))
