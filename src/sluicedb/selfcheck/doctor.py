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
from sluicedb.selfcheck import ivfpq as list_probe
from sluicedb.selfcheck import postings as postings_probe
from sluicedb.selfcheck import primitives, products
from sluicedb.selfcheck.dense import Search, Trial, name_of

# These sizes are chosen to reach every kernel, and each width of tile.
ROWS = 5000
SPECS = (VectorSpec(128, "cosine", "float16"), VectorSpec(640, "dot", "bfloat16"), VectorSpec(37, "l2", "float32"))
SEARCHES = ((1, 10, 1.0), (20, 3, 0.2), (70, 3, 0.7), (300, 3, 1.0), (3, 2500, 0.7))
SELECTIONS = (((300, 21), 5), ((4, 50_001), 50), ((4, 65_536), 10), ((2, 600_001), 5000))  # shape and k
SUMS = ((1031, 40), (20_001, 100), (5, 3001))
FAMILIES = (products, postings_probe, list_probe)


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


def run(device: str) -> Iterator[Check]:
    """The searches of each form, the primitives, then sparse and IVF-PQ kernels.

    A kernel that fails to compile or run is a failed check.
    """
    backend = choose(device)[0]
    for spec in SPECS:
        yield from _searches(backend, spec, "device", SEARCHES)
    yield from _searches(backend, SPECS[0], "host", SEARCHES[:1])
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
        yield from (_attempt(backend, name, trial) for name, trial in family.checks(backend))


def _searches(backend: Backend, spec: VectorSpec, place: str, searches: Sequence[Search]) -> Iterator[Check]:
    name = name_of(spec) + ("" if place == "device" else f", vectors on the {place}")
    batches = [batch for batch, _, _ in searches]
    try:
        trial = Trial(backend, spec, ROWS, max(4, *batches), place)
    except Exception as error:
        yield Check(name, False, brief(error))
        return
    for tier in trial.tiers:
        probes = partial(trial.bounds, tier), partial(trial.search, tier, searches)
        yield _attempt(backend, f"{name}, {tier.name.lower()} tier", *probes)
    yield _attempt(backend, f"{name}, range search", trial.search_range)
    yield _attempt(backend, f"{name}, full scan", partial(trial.scores, batches))


def _attempt(backend: Backend, name: str, *probes: Callable[[], str]) -> Check:
    faults = []
    for run_probe in probes:
        try:
            with backend.guard():
                faults.append(run_probe())
        except Exception as error:
            faults.append(brief(error))
    return Check(name, not any(faults), "; ".join(dict.fromkeys(filter(None, faults))))
