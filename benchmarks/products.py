"""Time sparse products beside cuSPARSE on a GPU, or SciPy on the CPU."""

import sys
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import scipy

from benchmarks.command import Command
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Report, Result, Timing
from benchmarks.timing import measure
from sluicedb import SparseMatrix
from sluicedb.ops import csc_matvec

Call = Callable[[Array], Any]
BAND = 200


class ProductCase(NamedTuple):
    """How to make a square sparse matrix and its operand."""

    pattern: str
    side: int = 2_000_000
    entries: int = 100_000_000  # drawn; repeats are then dropped
    dtype: str = "float32"
    columns: int = 0  # of the operand, or 0 for a vector

    def __str__(self) -> str:
        operand = f"-k{self.columns}" if self.columns else ""
        return f"{self.pattern}/{self.side}x{self.entries // self.side}-{self.dtype}{operand}"


CASES = [
    *(ProductCase(pattern) for pattern in ("uniform", "hot-rows", "long-columns", "shuffled-hot-rows", "banded")),
    *(ProductCase("uniform", dtype=dtype) for dtype in ("float64", "complex64")),
    ProductCase("uniform", 8_000_000),
    ProductCase("uniform", 30_000_000),
    ProductCase("uniform", 200_000, 10_000_000),
    ProductCase("uniform", 50_000, 1_000_000),
    ProductCase("uniform", 1000, 10_000),
    *(ProductCase("uniform", 1_000_000, 20_000_000, columns=columns) for columns in (4, 8, 64)),
]


class Contender(NamedTuple):
    """A library's product, and the conversions to and from its own arrays."""

    call: Call
    there: Call = lambda x: x  # makes its kind of array from the machine's, outside the timing
    back: Call = lambda x: x


class Csc(NamedTuple):
    """The three arrays of a matrix in compressed sparse column format."""

    values: Array
    indices: Array
    pointers: Array


def make(machine: Machine, case: ProductCase) -> Csc:
    """A skewed axis draws `side * u**4` for uniform u, so its first eight lines get one draw in 22 at a side of 2M."""
    xp, side, device = machine.xp, case.side, machine.device
    rng = np.random.default_rng(0) if xp is np else xp.Generator(device).manual_seed(0)

    def draw(count: int, skewed: bool = False) -> Array:
        u = rng.random(case.entries) if xp is np else xp.rand(case.entries, generator=rng, device=device, dtype=float)
        for _ in range(2 * skewed):
            u *= u
        u *= count
        return xp.asarray(u, dtype=xp.int64)

    keys = draw(side, case.pattern == "long-columns")
    rows = (keys + draw(BAND)) % side if case.pattern == "banded" else draw(side, "hot-rows" in case.pattern)
    if case.pattern == "shuffled-hot-rows":
        rows = xp.asarray(np.random.default_rng(0).permutation(side), device=device)[rows]
    keys *= side
    keys += rows
    del rows
    if xp is np:  # np.unique hashes, which is many times slower
        keys.sort()
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
    else:
        keys = keys.unique()
    pointers = xp.searchsorted(keys, xp.arange(side + 1, device=device) * side)
    keys %= side
    indices = xp.asarray(keys, dtype=xp.int32)
    del keys
    return Csc(numbers(machine, len(indices), 1, case.dtype)[:, 0], indices, xp.asarray(pointers, dtype=xp.int32))


def numbers(machine: Machine, rows: int, columns: int, dtype: str) -> Array:
    values = machine.normal(rows, columns, 1)
    values = values + 1j * machine.normal(rows, columns, 2) if "complex" in dtype else values
    return machine.xp.asarray(values, dtype=getattr(machine.xp, dtype))


def wrap(machine: Machine, arrays: Csc) -> Any:
    shape = (len(arrays.pointers) - 1,) * 2
    if machine.xp is np:
        return scipy.sparse.csc_array(tuple(arrays), shape)
    return machine.xp.sparse_csc_tensor(*arrays[::-1], shape, check_invariants=False)


def peers(machine: Machine, matrix: Any, layout: str) -> dict[str, Contender]:
    """On a GPU, both of the ways to call cuSPARSE from Python."""
    if machine.xp is np:
        return {"SciPy": Contender(matrix.asformat(layout).__matmul__)}
    torch, matrix = machine.xp, matrix if layout == "csc" else matrix.to_sparse_csr()
    calls = {"torch": Contender(matrix.__matmul__)}
    if find_spec("cupy"):
        import cupy
        import cupyx.scipy.sparse

        csc = layout == "csc"
        positions = (
            (matrix.row_indices(), matrix.ccol_indices()) if csc else (matrix.col_indices(), matrix.crow_indices())
        )
        arrays = tuple(cupy.from_dlpack(array) for array in (matrix.values(), *positions))
        theirs = getattr(cupyx.scipy.sparse, f"{layout}_matrix")(arrays, shape=tuple(matrix.shape))
        theirs.has_canonical_format = True
        calls["CuPy"] = Contender(theirs.__matmul__, cupy.from_dlpack, torch.from_dlpack)
    return calls


class ProductComparison:
    """Each answer is checked against sums in double precision, and then timed."""

    def __init__(self, machine: Machine, case: ProductCase, seconds: float) -> None:
        self.machine, self.seconds, xp = machine, seconds, machine.xp
        arrays, x = make(machine, case), numbers(machine, case.side, case.columns or 1, case.dtype)
        self.matrix, self.x = wrap(machine, arrays), x if case.columns else x[:, 0]
        wide = xp.complex128 if "complex" in case.dtype else xp.float64
        last = xp.asarray(x[:, -1], dtype=wide, copy=True)
        self.truth = wrap(machine, arrays._replace(values=xp.asarray(arrays.values, dtype=wide))) @ last
        sizes = wrap(machine, arrays._replace(values=abs(arrays.values))) @ abs(x[:, -1])
        self.tolerance = sizes * 16 * np.finfo(case.dtype).eps

    def time(self, name: str, contender: Contender) -> Timing:
        call, there, back = contender
        x = there(self.x)
        answer = back(call(x)).reshape(len(self.truth), -1)[:, -1]
        agreement = float(self.machine.to_numpy(abs(answer - self.truth) <= self.tolerance).mean())
        if name == OURS and agreement < 1:
            raise AssertionError("the sums differ from those in double precision")
        return measure(self.machine, call, [x], self.seconds, agreement)

    def time_peers(self, layout: str, result: Result) -> None:
        for name, contender in peers(self.machine, self.matrix, layout).items():
            with result.skipping(name):
                result.timings[name] = self.time(name, contender)


def run_case(machine: Machine, case: ProductCase, report: Report, seconds: float) -> None:
    comparison, name = ProductComparison(machine, case, seconds), str(case)
    with report.case(name, "prepared, against CSC") as prepared:
        start = time.perf_counter()
        matrix = SparseMatrix(comparison.matrix, machine.device)
        prepared.figures = {"ms to prepare": 1000 * (time.perf_counter() - start)}
        prepared.figures |= {"million entries": matrix.nnz / 1e6, "bytes an entry": matrix.nbytes / matrix.nnz}
        prepared.timings[OURS] = comparison.time(OURS, Contender(matrix.__matmul__))
        del matrix
        comparison.time_peers("csc", prepared)
    if prepared.error:
        return
    with report.case(name, "prepared, against CSR") as result:
        result.timings[OURS] = prepared.timings[OURS]
        comparison.time_peers("csr", result)
    if not case.columns:
        with report.case(name, "one-shot, against CSC") as result:
            ours = Contender(lambda x: csc_matvec(comparison.matrix, x))
            result.timings = prepared.timings | {OURS: comparison.time(OURS, ours)}


def main() -> int:
    run = Command("products", __doc__, seconds=0.1).start()
    warnings.filterwarnings("ignore", "Sparse (CS. tensor support is in beta|invariant checks)")
    for case in run.select(CASES):
        side = run.scaled(case.side)
        case = case._replace(side=side, entries=case.entries * side // case.side)
        run_case(run.machine, case, run.report, run.options.seconds)
    return run.finish([f"SciPy {scipy.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
