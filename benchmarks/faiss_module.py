"""Check, then time, the same calls through `sluicedb.faiss` and through Faiss, on the CPU.

Both search one index, which Faiss reads from our file, so recall is the same and the answers can be compared.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np

import sluicedb.faiss as ours
from benchmarks.command import Command, Run
from benchmarks.dense.peers import FaissCpu
from benchmarks.machines import Array, Host
from benchmarks.report import OURS, Result, Timing
from benchmarks.timing import measure, once_ms

DIM, K, BATCH, QUERIES = 128, 10, 256, 1024
SIZES = {"small": (10_000, 64, 8), "large": (500_000, 1024, 32)}  # rows, lists, probes
KINDS = {
    "flat": "Flat",
    "idmap": "IDMap2,Flat",
    "ivfflat": "IVF{lists},Flat",
    "pq": "PQ32np",
    "ivfpq": "IVF{lists},PQ32np",
}
LEAST_AGREEMENT = 0.99  # Faiss sums in float32, which reorders near ties
HOST = Host()


@cache
def libraries() -> dict[str, ModuleType]:
    FaissCpu(np.zeros((1, 1), np.float32))  # which imports Faiss with its fastest BLAS kernels
    return {OURS: ours, "faiss": importlib.import_module("faiss")}


@cache
def clustered(count: int) -> tuple[Array, Array]:
    """Rows and queries round 2,000 overlapping centres, with a spread that falls off as that of embeddings does."""
    centres = HOST.normal(2000, DIM, 0)
    values = HOST.normal(count + QUERIES, DIM, 1)
    values += centres[np.random.default_rng(2).integers(len(centres), size=len(values))]
    values *= (1 + np.arange(DIM, dtype=np.float32) / 8) ** -0.5
    return values[:count], values[count:]


def overlap(found: Array, want: Array) -> float:
    return float(np.mean([np.isin(mine, other).mean() for mine, other in zip(found, want, strict=True)]))


class FaissComparison:
    """One kind and size of index, in both libraries."""

    def __init__(self, size: str, kind: str, run: Run) -> None:
        count, lists, self.probes = SIZES[size]
        self.rows, self.queries = clustered(run.scaled(count, 10_000))
        self.description, self.seconds = KINDS[kind].format(lists=lists), run.options.seconds

    def added(self, index: Any, rows: Array) -> Any:
        if "IDMap" in self.description:
            index.add_with_ids(rows, 3 * np.arange(index.ntotal, index.ntotal + len(rows)))
        else:
            index.add(rows)
        return index

    def built(self, library: ModuleType, rows: Array) -> Any:
        index = library.index_factory(DIM, self.description)
        index.train(rows)
        if "IVF" in self.description:
            index.nprobe = self.probes
        return self.added(index, rows)

    @cached_property
    def indexes(self) -> dict[str, Any]:
        index = self.built(ours, self.rows)
        return {OURS: index, "faiss": libraries()["faiss"].deserialize_index(ours.serialize_index(index))}

    def batches(self, size: int) -> list[Array]:
        return [self.queries[start : start + size] for start in range(0, QUERIES, size)][:32]

    def compare(self, result: Result, calls: dict[str, Callable[[Array], Array]], batches: Sequence[Array]) -> None:
        """Each call gives ids for each query of a batch."""
        checked = batches[: -(-32 // len(batches[0]))]
        agreement = overlap(*([ids for batch in checked for ids in call(batch) if len(ids)] for call in calls.values()))
        if agreement < LEAST_AGREEMENT:
            raise AssertionError(f"only {agreement:.1%} of the ids are Faiss's")
        for name, call in calls.items():
            result.timings[name] = measure(HOST, call, batches, self.seconds, agreement)

    def search(self, result: Result, batch: int) -> None:
        calls = {name: lambda x, index=index: index.search(x, K)[1] for name, index in self.indexes.items()}
        self.compare(result, calls, self.batches(batch))

    def selector(self, result: Result) -> None:
        """One query among a tenth of the ids, with another selector than the last search had."""
        sets = [np.random.default_rng(seed).choice(len(self.rows), len(self.rows) // 10) for seed in range(2)]
        batches = self.batches(1)
        turns = {id(batch): turn % 2 for turn, batch in enumerate(batches)}

        def call(name: str) -> Callable[[Array], Array]:
            library, index = libraries()[name], self.indexes[name]
            kind = partial(library.SearchParametersIVF, nprobe=self.probes) if "IVF" in self.description else None
            options = [(kind or library.SearchParameters)(sel=library.IDSelectorBatch(ids)) for ids in sets]
            return lambda x: index.search(x, K, params=options[turns[id(x)]])[1]

        self.compare(result, {name: call(name) for name in self.indexes}, batches)

    def range(self, result: Result) -> None:
        """A threshold that the median query's hundredth hit meets."""
        threshold = float(np.median(self.indexes[OURS].search(self.queries[:BATCH], 100)[0][:, -1]))

        def call(index: Any, x: Array) -> Array:
            lims, _, ids = index.range_search(x, threshold)
            return [ids[: lims[32]]]

        self.compare(result, {name: partial(call, index) for name, index in self.indexes.items()}, self.batches(BATCH))

    def knn(self, result: Result, batch: int) -> None:
        calls = {name: lambda x, f=library: f.knn(x, self.rows, K)[1] for name, library in libraries().items()}
        self.compare(result, calls, self.batches(batch))

    def build(self, result: Result) -> None:
        """Each trains and fills its own index, once. The share in brackets is the recall of that index."""
        truth = ours.knn(self.queries[:BATCH], self.rows, K)[1] * (3 if "IDMap" in self.description else 1)
        self.built(ours, self.rows[:2000])  # loads the kernels
        for name, library in libraries().items():
            index, ms = once_ms(HOST, partial(self.built, library, self.rows))
            result.timings[name] = Timing(ms, overlap(index.search(self.queries[:BATCH], K)[1], truth))

    def change(self, result: Result, prepare: Callable[[ModuleType, Any], Callable[[Array], Any]]) -> None:
        """Time a call that gives an index, once that index has been seen to answer as Faiss's does."""
        calls = {name: prepare(libraries()[name], index) for name, index in self.indexes.items()}
        agreement = overlap(*(call(self.queries[:1]).search(self.queries[:32], K)[1] for call in calls.values()))
        if agreement < LEAST_AGREEMENT:
            raise AssertionError(f"afterwards only {agreement:.1%} of the ids are Faiss's")
        for name, call in calls.items():
            result.timings[name] = measure(HOST, call, self.batches(1), self.seconds / 4, agreement)

    def add(self, result: Result) -> None:
        self.change(result, lambda library, index: partial(self.added, library.clone_index(index)))

    def remove(self, result: Result) -> None:
        """One id from the middle."""

        def prepare(library: ModuleType, original: Any) -> Callable[[Array], Any]:
            index, step = library.clone_index(original), 3 if "IDMap" in self.description else 1
            ids = iter(np.arange(len(self.rows) // 4, len(self.rows))[:, None] * step)
            return lambda _: (index.remove_ids(next(ids)), index)[1]

        self.change(result, prepare)

    def read(self, result: Result) -> None:
        data = ours.serialize_index(self.indexes[OURS])
        self.change(result, lambda library, _: lambda _: library.deserialize_index(data))

    def write(self, result: Result) -> None:
        def call(name: str, _: int) -> Array:
            return libraries()[name].serialize_index(self.indexes[name])

        self.same(result, {name: partial(call, name) for name in self.indexes}, [0])

    def reconstruct(self, result: Result) -> None:
        indexes = {name: libraries()[name].clone_index(index) for name, index in self.indexes.items()}
        for index in indexes.values() if "IVF" in self.description else ():
            index.make_direct_map()
        keys = range(0, len(self.rows), 3 * (len(self.rows) // 1000))
        self.same(result, {name: index.reconstruct for name, index in indexes.items()}, keys)

    def same(self, result: Result, calls: dict[str, Callable[[int], Array]], inputs: Sequence[int]) -> None:
        """Time calls that give equal arrays."""
        if not all(np.array_equal(*(call(value) for call in calls.values())) for value in inputs):
            raise AssertionError("the result is not Faiss's")
        for name, call in calls.items():
            result.timings[name] = measure(HOST, call, inputs, self.seconds / 4, 1.0)


WORK: dict[str, Callable[[FaissComparison, Result], None]] = {
    "b1": partial(FaissComparison.search, batch=1),
    f"b{BATCH}": partial(FaissComparison.search, batch=BATCH),
    "selector": FaissComparison.selector,
    "range": FaissComparison.range,
    "knn-b1": partial(FaissComparison.knn, batch=1),
    f"knn-b{BATCH}": partial(FaissComparison.knn, batch=BATCH),
    "add": FaissComparison.add,
    "remove": FaissComparison.remove,
    "reconstruct": FaissComparison.reconstruct,
    "read": FaissComparison.read,
    "write": FaissComparison.write,
    "build": FaissComparison.build,
}


def applies(kind: str, work: str) -> bool:
    """Faiss's IndexPQ takes no selector and needs minutes for a large range search, and knn needs no index."""
    return kind == "flat" or not (work.startswith("knn") or (kind == "pq" and work in ("selector", "range")))


def main() -> int:
    command = Command("faiss_module", __doc__, seconds=0.2, devices=["cpu"])
    command.add_argument("--threads", type=int, default=ours.omp_get_max_threads(), help="for both libraries")
    run = command.start()
    options, case_of = run.options, lru_cache(1)(partial(FaissComparison, run=run))
    names = [f"{s}/{k}/{w}" for s in SIZES for k in KINDS for w in WORK if applies(k, w)]
    for library in libraries().values():
        library.omp_set_num_threads(options.threads)
    run.report.hardware += f"; {ours.omp_get_max_threads()} in use"
    for name in run.select(names):
        size, kind, work = name.split("/")
        case = case_of(size, kind)
        with run.report.case(name, f"{case.description}, {len(case.rows):,} x {DIM}") as result:
            WORK[work](case, result)
    return run.finish([f"Faiss {libraries()['faiss'].__version__}"])


if __name__ == "__main__":
    sys.exit(main())
