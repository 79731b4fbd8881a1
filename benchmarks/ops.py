"""Time sluicedb.ops beside torch on a GPU, or NumPy on the CPU."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.command import Command, Run
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Result
from benchmarks.timing import measure, median_ms
from sluicedb import ops

CHECKED_ROWS = 64


class OpCase(NamedTuple):
    """An operation, and the array that it is given."""

    op: str
    rows: int
    columns: int
    k: int = 1
    dtype: str = "float32"
    data: str = "normal"  # or "rising", or "equal"

    def __str__(self) -> str:
        k = f"-k{self.k}" if self.op == "topk" else ""
        return f"{self.op}/{self.rows}x{self.columns}{k}-{self.dtype}-{self.data}"

    def scaled(self, run: Run) -> "OpCase":
        if self.rows > self.columns:
            return self._replace(rows=run.scaled(self.rows))
        return self._replace(columns=run.scaled(self.columns, max(self.k, 100)))


LARGE = [(1, 2**24), (64, 2**18), (1024, 2**17), (400, 50_257), (4096, 4096), (16_384, 1024)]
CASES = [
    *(OpCase("topk", *shape, k) for shape in LARGE for k in (10, 100, 1024)),
    *(OpCase("topk", *shape) for shape in [(262_144, 64, 8), (2**20, 16, 4), (3, 7_000_001, 300), (1700, 10_000, 50)]),
    *(OpCase("topk", *shape) for shape in [(4096, 4096, 256), (256, 100_000, 500)]),
    *(OpCase("topk", 64, 2**18, k, dtype) for dtype in ("float16", "float64", "int32") for k in (10, 1024)),
    *(OpCase("topk", 64, 2**18, k, data=data) for data in ("rising", "equal") for k in (10, 1024)),
    *(
        OpCase("topk", *shape)
        for shape in [(1, 100, 5), (1, 10_000, 10), (32, 32_000, 50), (8, 5000, 2000), (1, 10**6, 100)]
    ),
    *(
        OpCase("topk", *shape)
        for shape in [(64, 2**18, 4096), (64, 2**18, 20_000), (1, 2**24, 10**5), (4096, 4096, 2048)]
    ),
    *(
        OpCase("topk", *shape)
        for shape in [(32, 32_768, 5000), (40, 30_000, 5000), (8, 5000, 3000), (4096, 4096, 3000), (1, 10**6, 10**6)]
    ),
    OpCase("topk", 64, 2**18, 20_000, "float16"),
    *(OpCase("argmax", *shape) for shape in [*LARGE, (262_144, 64), (2**22, 5), (1, 1000), (32, 32_000)]),
    *(
        OpCase("argmax", *shape, dtype=dtype)
        for shape in [(1024, 2**17), (4000, 50_257)]
        for dtype in ("float16", "float64")
    ),
    *(OpCase("column_dot", 2**20, 256, dtype=dtype) for dtype in ("float32", "float16")),
    *(
        OpCase("column_dot", *shape)
        for shape in [(2**27, 1), (50_000_001, 3), (200_003, 777), (3000, 50_257), (8, 2**24)]
    ),
    OpCase("column_dot", 2**19, 256, dtype="float64"),
    OpCase("column_dot", 1000, 64),
]


def make(machine: Machine, case: OpCase, seed: int) -> Array:
    xp, x = machine.xp, machine.normal(case.rows, case.columns, seed)
    if case.data == "rising":
        x = np.sort(x) if xp is np else x.sort().values
    x = xp.ones_like(x) if case.data == "equal" else x * 10**6 if "int" in case.dtype else x
    return xp.asarray(x, dtype=getattr(xp, case.dtype))


def numpy_topk(x: Array, k: int) -> tuple[Array, Array]:
    chosen = np.argpartition(x, -k)[:, -k:]
    values = np.take_along_axis(x, chosen, 1)
    order = np.argsort(values)[:, ::-1]
    return np.take_along_axis(values, order, 1), np.take_along_axis(chosen, order, 1)


def compare_selection(machine: Machine, case: OpCase, result: Result, seconds: float) -> None:
    x, k, xp = make(machine, case, 0), case.k, machine.xp
    step = math.ceil(case.rows / CHECKED_ROWS)
    truth = xp.argsort(-x[::step], stable=True)[:, :k]
    peer = numpy_topk if xp is np else xp.topk
    contenders: dict[str, Callable[[Array], Array]]
    if case.op == "topk":
        contenders = {OURS: lambda x: ops.topk(x, k)[1], xp.__name__: lambda x: peer(x, k)[1]}
    else:
        contenders = {OURS: ops.argmax, xp.__name__: lambda x: xp.argmax(x, -1)}
    for name, call in contenders.items():
        agreement = float(machine.to_numpy((call(x)[::step].reshape(-1, k) == truth).all(1)).mean())
        if name == OURS and agreement < 1:
            raise AssertionError("the indices differ from those of a stable sort")
        result.timings[name] = measure(machine, call, [x], seconds, agreement)


def compare_column_dot(machine: Machine, case: OpCase, result: Result, seconds: float) -> None:
    size = 2 * case.rows * case.columns * np.dtype(case.dtype).itemsize
    one_read = read_ms(machine, size, seconds)
    a, b, xp = make(machine, case, 0), make(machine, case, 1), machine.xp
    columns = slice(None, None, math.ceil(case.columns / 8))
    products = xp.asarray(a[:, columns], dtype=xp.float64, copy=True)
    products *= b[:, columns]
    truth, tolerance = products.sum(0), 2.0**-22 * xp.abs(products, out=products).sum(0)
    del products
    peer = (lambda a: np.einsum("ij,ij->j", a, b)) if xp is np else (lambda a: xp.linalg.vecdot(a, b, dim=0))
    for name, call in {OURS: lambda a: ops.column_dot(a, b), xp.__name__: peer}.items():
        agreement = float(machine.to_numpy(abs(call(a)[columns] - truth) <= tolerance).mean())
        if name == OURS and agreement < 1:
            raise AssertionError("the sums differ from float64's")
        result.timings[name] = measure(machine, call, [a], seconds, agreement)
    result.figures["GB/s"] = size / result.timings[OURS].ms / 1e6
    result.figures["% of read bandwidth"] = 100 * one_read / result.timings[OURS].ms


def read_ms(machine: Machine, size: int, seconds: float) -> float:
    """The quickest way at hand to read this many bytes once, on all cores."""
    xp = machine.xp
    x = xp.ones(size // 4, dtype=xp.float32, device=machine.device)
    halves = x[: len(x) // 2], x[len(x) // 2 :]
    readers = [ops.argmax, xp.sum, lambda _: xp.dot(*halves)]
    return min(median_ms(machine, reader, [x], seconds) for reader in readers)


def main() -> int:
    run = Command("ops", __doc__, seconds=0.1).start()
    for case in (case.scaled(run) for case in run.select(CASES)):
        with run.report.case(str(case), case.op) as result:
            compare = compare_column_dot if case.op == "column_dot" else compare_selection
            compare(run.machine, case, result, run.options.seconds)
    return run.finish([f"NumPy {np.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
