"""Two one-thread workers against one, on this machine: `python -m benchmarks.cluster`."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distributed
import numpy as np

import sluicedb
from benchmarks import corpora
from benchmarks.machines import Host
from benchmarks.report import OURS, Report, Timing
from benchmarks.timing import median_ms
from benchmarks.truth import exact_search
from sluicedb.cluster import ShardedIndex

DIM, K, CHECKED = 384, 10, 16
NAMES = {1: "one worker", 2: OURS}
HOST = Host()


class Bench:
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
            HOST.settle()
            start = time.perf_counter()
            with ShardedIndex.build(path, device="cpu", client=self.client, shards=shards) as index:
                timings["load"][name] = Timing(1000 * (time.perf_counter() - start), 1)
                _require_equal([each[:CHECKED] for each in index.search(queries[:256], K)], want)
                for size, inputs in batches.items():
                    timings[size][name] = Timing(median_ms(HOST, index.search, inputs, self.seconds), 1)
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
                        start = time.perf_counter()
                        found = call(index)
                        result.timings[name] = Timing(1000 * (time.perf_counter() - start), 1)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000], help="for searches")
    parser.add_argument("--join-rows", type=int, nargs="*", default=[40_000])
    parser.add_argument("--shards", type=int, nargs="*", default=[2, 16, 64], help="for the cost of a call")
    parser.add_argument("--direct", action="store_true", help="connect to the workers, not through the scheduler")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timing")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    report = Report(sluicedb.Index(1, device="cpu").device.hardware, options.json)
    with (
        tempfile.TemporaryDirectory() as folder,
        distributed.LocalCluster(
            processes=True, host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1
        ) as cluster,
        distributed.Client(cluster, direct_to_workers=options.direct) as client,
    ):
        bench = Bench(client, Path(folder), report, options.seconds)
        bench.warm_up()
        for rows in options.rows:
            bench.search(rows)
        for rows in options.join_rows:
            bench.joins(rows)
        for shards in options.shards:
            bench.overhead(shards)
    print(report.markdown([f"distributed {distributed.__version__}"]))
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
