"""Two one-thread workers against one, on this machine."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import distributed
import numpy as np

import sluicedb
from benchmarks import corpora
from benchmarks.command import Command
from benchmarks.machines import Host
from benchmarks.report import OURS, Report, Timing
from benchmarks.timing import measure, median_ms, once_ms
from benchmarks.truth import exact_search
from sluicedb.cluster import ShardedIndex

DIM, K, CHECKED = 384, 10, 16
NAMES = {1: "one worker", 2: OURS}
HOST = Host()
CASES = ["search/100000", "search/1000000", "joins/40000", "overhead/2", "overhead/16", "overhead/64"]  # rows or shards


class Bench:
    """The cases, each run on one cluster and added to one report."""

    def __init__(self, client: Any, folder: Path, report: Report, seconds: float) -> None:
        self.client, self.folder, self.report, self.seconds = client, folder, report, seconds

    def search(self, rows: int) -> None:
        corpus, path = corpora.gaussian(HOST, rows, DIM, "float32"), self.folder / "rows.npy"
        np.save(path, corpus.rows)
        want = exact_search(HOST, corpus.rows, corpus.queries[:CHECKED], K, "cosine")
        queries, batches = corpus.queries, {size: corpus.batches(size) for size in (1, 256)}
        del corpus
        timings: dict[object, dict[str, Timing]] = {"load": {}, 1: {}, 256: {}}
        for shards, name in NAMES.items():
            index, ms = once_ms(
                HOST, partial(ShardedIndex.build, path, device="cpu", client=self.client, shards=shards)
            )
            with index:
                timings["load"][name] = Timing(ms, 1)
                _require_equal([each[:CHECKED] for each in index.search(queries[:256], K)], want)
                for size, inputs in batches.items():
                    timings[size][name] = measure(HOST, index.search, inputs, self.seconds)
        for work, found in timings.items():
            what = "build from a .npy file" if work == "load" else f"search, batch {work}"
            with self.report.case(f"{rows:,} rows", what) as result:
                result.timings = found

    def joins(self, rows: int) -> None:
        vectors = corpora.gaussian(HOST, rows, DIM, "float32").rows
        one = sluicedb.Index.build(vectors, device="cpu")
        calls: dict[str, Callable[[Any], Any]] = {
            f"knn_graph({K})": lambda index: index.knn_graph(K),
            "pairs(0.22)": lambda index: index.pairs(0.22),
        }
        for work, call in calls.items():
            with self.report.case(f"{rows:,} rows", work) as result:
                want = call(one)
                for shards, name in NAMES.items():
                    with ShardedIndex.build(vectors, device="cpu", client=self.client, shards=shards) as index:
                        found, ms = once_ms(HOST, partial(call, index))
                    result.timings[name] = Timing(ms, 1)
                    _require_equal(found, want)

    def overhead(self, shards: int) -> None:
        """With one row in each shard, the time is that of the messages and the merge."""
        corpus = corpora.gaussian(HOST, shards, DIM, "float32")
        with (
            self.report.case(f"{shards} shards", "search, one row a shard") as result,
            ShardedIndex.build(corpus.rows, device="cpu", client=self.client, shards=shards) as index,
        ):
            for size in (1, 64, 1024):
                result.figures[f"ms at batch {size}"] = median_ms(HOST, index.search, corpus.batches(size), 0.5)

    def warm_up(self) -> None:
        """Have both workers load their modules and kernels."""
        np.save(self.folder / "rows.npy", HOST.normal(4000, DIM, 0))
        with ShardedIndex.build(self.folder / "rows.npy", device="cpu", client=self.client) as index:
            index.knn_graph(K)
            index.pairs(0.22)


def _require_equal(found: Any, want: Any) -> None:
    if not all(np.array_equal(got, wanted) for got, wanted in zip(found, want, strict=True)):
        raise AssertionError("the sharded index gave a wrong answer")


def main() -> int:
    command = Command("cluster", __doc__, seconds=2.0, devices=["cpu"])
    command.add_argument("--direct", action="store_true", help="connect to the workers, not through the scheduler")
    run = command.start()
    cases = run.select(CASES)
    with (
        tempfile.TemporaryDirectory() as folder,
        distributed.LocalCluster(
            processes=True, host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1
        ) as cluster,
        distributed.Client(cluster, direct_to_workers=run.options.direct) as client,
    ):
        bench = Bench(client, Path(folder), run.report, run.options.seconds)
        bench.warm_up()
        for work, size in (case.split("/") for case in cases):
            getattr(bench, work)(run.scaled(int(size)))
    return run.finish([f"distributed {distributed.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
