"""Check every kernel of a backend against the reference, on the hardware at hand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sluicedb import ops
from sluicedb.backends import choose
from sluicedb.backends.gate import brief
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import numpy_dtype
from sluicedb.core.bounds import Tier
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

Check = Callable[[], str]  # describes the first fault that it finds, or returns ""


class CheckResult(NamedTuple):
    """One line of `sluicedb doctor`'s report."""

    name: str
    passed: bool
    detail: str


def run(device: str, only: Sequence[str] = ("",)) -> Iterator[CheckResult]:
    """Check exact and approximate dense search, the primitives, and then the sparse, multi-vector and IVF-PQ kernels.

    A check runs if its name contains any text in `only`. A kernel that fails to compile or run is a failed check.
    """

    def wanted(name: str) -> bool:
        return any(text in name for text in only)

    backend = choose(device)[0]
    searches = partial(_searches, backend, wanted)
    for spec in SPECS:
        yield from searches(spec, "device", SEARCHES)
    for spec in BYTE_SPECS:
        yield from searches(spec, "device", SEARCHES[:3])
    yield from searches(SPECS[0], "host", SEARCHES[:1])
    for spec, planes in PCA_SPECS:
        yield from searches(spec, "device", PCA_SEARCHES, planes)
    yield from searches(SPECS[0], "host", SEARCHES[:1], (1,))
    yield from (_attempt(backend, name, *checks) for name, checks in _other_checks(backend) if wanted(name))


def _other_checks(backend: Backend) -> Iterator[tuple[str, Iterable[Check]]]:
    """All but exact dense search: each name, and the checks that it stands for."""
    for spec, probed in ((SPECS[2], ()), PCA_SPECS[0]):
        name = f"{describe(spec)}, approximate search{' in the pca tiers' if probed else ''}"
        yield name, [partial(partition.first_use, backend, spec, "device", probed)]
    for dtype, largest in (("float16", True), ("float32", False), ("int64", True)):
        order = ops._order(numpy_dtype(dtype), largest)
        yield f"topk, {dtype}", [partial(primitives.topk, backend, dtype, order, shape, k) for shape, k in SELECTIONS]
        firsts = [partial(primitives.argmax, backend, dtype, order, shape) for shape, _ in SELECTIONS]
        yield f"{'argmax' if largest else 'argmin'}, {dtype}", firsts
    for dtype, out in (("float16", "float32"), ("float64", "float64")):
        sums = [partial(primitives.column_dot, backend, dtype, dtype, out, shape) for shape in SUMS]
        yield f"column_dot, {dtype}", sums
    for family in FAMILIES:
        yield from ((name, [check]) for name, check in family.checks(backend))


def _searches(
    backend: Backend,
    wanted: Callable[[str], bool],
    spec: VectorSpec,
    place: str,
    searches: Sequence[SearchCase],
    planes: tuple[int, ...] = (),
) -> Iterator[CheckResult]:
    """Check every tier of one spec, its range search and its full scan. With `planes`, check those PCA tiers."""
    name = describe(spec) + ("" if place == "device" else f", vectors on the {place}")
    make, among = (partial(PcaChecks, planes), " in the pca tiers") if planes else (DenseChecks, "")
    of_tier = {tier: f"{name}, {tier.name.lower()} tier" for tier in Tier}
    ranges, filters = f"{name}, range search{among}", f"{name}, a filter for each query{among}"
    scans, batches = f"{name}, full scan", [batch for batch, _, _ in searches]
    if not any(map(wanted, (*of_tier.values(), ranges, filters, scans))):  # making the index takes seconds
        return
    try:
        dense = make(backend, spec, ROWS, max(4, *batches), place)
    except Exception as error:
        yield CheckResult(name, False, brief(error))
        return
    checks: dict[str, Iterable[Check]] = {
        of_tier[tier]: (partial(dense.bounds, tier), partial(dense.search, tier, searches)) for tier in dense.tiers
    }
    checks[ranges] = [dense.search_range]
    if place == "device" and (spec, planes) in FILTERED:
        kinds = query_filters.kinds(backend)
        checks[filters] = [partial(query_filters.search, dense, kind, batches[:1]) for kind in kinds]
    if not planes:
        checks[scans] = [partial(dense.scores, batches)]
    yield from (_attempt(backend, title, *checks[title]) for title in checks if wanted(title))


def _attempt(backend: Backend, name: str, *checks: Check) -> CheckResult:
    """Run some checks, and report their faults and errors as one result."""
    faults = []
    for check in checks:
        try:
            with backend.guard():
                faults.append(check())
        except Exception as error:
            faults.append(brief(error))
    return CheckResult(name, not any(faults), "; ".join(dict.fromkeys(filter(None, faults))))
