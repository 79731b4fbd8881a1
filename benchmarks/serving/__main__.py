"""Time single queries from many callers: threads and tasks in one process, and clients over HTTP beside Chroma."""

import asyncio
import statistics
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import sluicedb
from benchmarks.command import Command, Run
from benchmarks.embeddings.cases import HELD_OUT, open_rows
from benchmarks.machines import Array
from benchmarks.report import OURS, Result
from benchmarks.serving import over_http
from benchmarks.serving.callers import Served, batch_rate, in_tasks, in_threads, writing
from benchmarks.serving.servers import Chroma, K, Ours, Server

QUERIES, ROUNDS = 2048, 5
IN_PROCESS = [f"{owner}/{how}" for owner in ("index", "collection") for how in ("threads", "tasks", "writer")]
FILTERED = {"http/hundredth": "hundredth", "http/tenth": "tenth", "http/unfiltered": None}
OVER_HTTP = [*FILTERED, "http/writer", "http/soak"]


def load(run: Run) -> tuple[Array, Array]:
    """Rows and queries of unit length, as float32."""
    if path := run.options.real:
        both = np.array(open_rows(path)[: HELD_OUT + run.scaled(len(open_rows(path)) - HELD_OUT)], np.float32)
    else:
        both = np.random.default_rng(0).standard_normal((HELD_OUT + run.scaled(500_000), 384), np.float32)
    both /= np.sqrt(np.vecdot(both, both))[:, None]
    return both[HELD_OUT:], both[:QUERIES]


def share_of_batch(result: Result, run: Run, owner: Any, how: str, rows: Array, queries: Array) -> None:
    """Take turns between batches and single queries, so that both meet the same state of the machine."""
    callers, seconds, search = run.options.callers, run.options.seconds / ROUNDS, partial(owner.search, k=K)
    write = owner.update if isinstance(owner, sluicedb.Index) else owner.upsert

    def singles() -> Served:
        if how == "tasks":
            return asyncio.run(in_tasks([lambda at: owner.asearch(queries[at], K)] * callers, len(queries), seconds))
        return in_threads(lambda at: search(queries[at]), len(queries), callers, seconds)

    for batch in range(1, callers + 1):  # so that nothing is compiled during a timing
        search(queries[:batch])
    batched, rounds = [], []
    for _ in range(ROUNDS):
        batched.append(batch_rate(search, queries, callers, seconds))
        with writing(lambda step: write([step], rows[step])) if how == "writer" else nullcontext():
            rounds.append(singles())
    for at, found in list(rounds[-1].answers.items())[:100]:
        assert list(found.scores) == list(search(queries[at]).scores), "a shared scan gave another answer"
    result.figures = {
        "a second": statistics.median(served.rate for served in rounds),
        "in batches": statistics.median(batched),
        "share": statistics.median(served.rate / rate for served, rate in zip(rounds, batched, strict=True)),
        "one caller": in_threads(lambda at: search(queries[at]), len(queries), 1, seconds).rate,
        "p99 ms": 1000 * float(np.percentile([each for served in rounds for each in served.latencies], 99)),
    }


def main() -> int:
    command = Command("serving", __doc__, seconds=10)
    command.add_argument("--real", type=Path, help="a file from benchmarks.real_corpus, in place of made-up rows")
    command.add_argument("--callers", type=int, help="threads or tasks (default: 32 on a CPU, and 64 on a GPU)")
    command.add_argument("--chroma", type=Path, help="the program `chroma`, from an environment of its own")
    command.add_argument("--keep", type=Path, help="keep the servers' folders here, for another run on the same rows")
    command.add_argument("--soak-seconds", type=float, default=600)
    run = command.start()
    options, on_cpu = run.options, run.options.device == "cpu"
    options.callers = options.callers or (32 if on_cpu else 64)
    names, (rows, queries) = run.select([*IN_PROCESS, *OVER_HTTP]), load(run)
    size, stored = f"{len(rows):,} x {rows.shape[1]}", "float32" if on_cpu else "float16"
    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory()))

        @cache
        def owner_of(kind: str) -> Any:
            if kind == "index":
                return sluicedb.Index.build(rows, dtype=stored, device=options.device)
            db = held.enter_context(sluicedb.open(scratch / "local", dtype=stored, device=options.device))
            db.add(range(len(rows)), rows)
            return db

        @cache
        def server_of(name: str) -> Server:
            folder = (options.keep or scratch) / f"{name}-{len(rows)}"
            server = Ours(folder, options.device) if name == OURS else Chroma(folder, options.chroma)
            held.enter_context(server.running()).load(rows)
            return server

        for name in names:
            kind, how = name.split("/")
            callers = options.callers if name in IN_PROCESS else over_http.CLIENTS
            with run.report.case(name, f"{size}, {callers} callers, k={K}") as result:
                work = partial(over_http.Workload, rows, queries)
                if name in IN_PROCESS:
                    share_of_batch(result, run, owner_of(kind), how, rows, queries)
                elif name in FILTERED:
                    servers = {each: server_of(each) for each in [OURS, *["chroma"] * bool(options.chroma)]}
                    over_http.compare(result, work(FILTERED[name]), servers, options.seconds)
                elif how == "writer":
                    over_http.with_writer(result, work("hundredth"), server_of(OURS), options.seconds)
                else:
                    over_http.soak(result, work("hundredth"), server_of(OURS), options.soak_seconds)
    return run.finish([f"NumPy {np.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
