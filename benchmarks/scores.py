"""Check, then time, `index.scores` beside a matrix product, and a searcher beside plain `search`."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import sluicedb
from benchmarks import corpora
from benchmarks.command import Command
from benchmarks.machines import Array, Machine
from benchmarks.ops import read_ms
from benchmarks.report import OURS, Report, Result
from benchmarks.timing import measure, median_ms
from benchmarks.truth import exact_search
from sluicedb import reference

DIM, K = 384, 10
SCANNED_ROWS = {"cuda": 4_000_000, "cpu": 1_000_000}
SEARCHED_ROWS = {"100k": 100_000, "1m": 1_000_000}
CHECKED_ROWS = 2000
TOLERANCE = (DIM + 16) * 2.0**-23  # the most that float32 sums can put a cosine out by

Scan = Callable[[Array], Array]


def product_scans(machine: Machine, rows: Array) -> dict[str, Scan]:
    """Cosines with float32 queries and sums, as the array library gives them. Row norms are worked out beforehand."""
    xp, name = machine.xp, machine.xp.__name__
    step = 2**18 if machine.device == "cuda" else 2**12
    blocks = [slice(start, start + step) for start in range(0, len(rows), step)]
    inverse_norms = 1 / xp.concat([xp.linalg.norm(xp.asarray(rows[at], dtype=xp.float32), axis=1) for at in blocks])
    unscaling = inverse_norms * 2.0**-14

    def unit(queries: Array) -> Array:
        return queries / xp.linalg.norm(queries, axis=1, keepdims=True)

    def whole(queries: Array) -> Array:
        products = unit(queries) @ rows.T
        products *= inverse_norms
        return products

    def widened(queries: Array) -> Array:
        out, queries = xp.empty((len(queries), len(rows)), dtype=xp.float32, device=machine.device), unit(queries)
        for at in blocks:
            xp.multiply(queries @ xp.asarray(rows[at], dtype=xp.float32).T, inverse_norms[at], out=out[:, at])
        return out

    def split(queries: Array) -> Array:
        """Two float16 pieces carry 22 bits of a query, and let the rows be multiplied as they are stored."""
        scaled = unit(queries) * 2**14
        high = scaled.half()
        products = xp.mm(xp.cat([high, (scaled - high).half()]), rows.T, out_dtype=xp.float32)
        return products[: len(queries)].add_(products[len(queries) :]).mul_(unscaling)

    if rows.dtype == xp.float32:
        return {name: whole}
    return {name: widened} | ({"torch, split queries": split} if machine.device == "cuda" else {})


def errors(machine: Machine, scan: Scan, rows: Array, queries: Array) -> Array:
    """How far the scores of some rows, spread from the first to the last, are from float64's."""
    sample = machine.xp.asarray(np.linspace(0, len(rows) - 1, CHECKED_ROWS).astype(np.int64), device=machine.device)
    want = reference.wide_scores(machine.to_numpy(rows[sample]), machine.to_numpy(queries), "cosine")
    return np.abs(machine.to_numpy(scan(queries)[:, sample]) - want)


def compare_scans(
    machine: Machine, rows: Array, scans: dict[str, Scan], batch: int, seconds: float, result: Result
) -> None:
    batches = [machine.normal(batch, DIM, 1000 + seed) for seed in range(4)]  # they need all of float32's bits
    for name, scan in scans.items():
        with result.skipping(name):
            missed = errors(machine, scan, rows, batches[0])
            if name == OURS and not missed.max() <= TOLERANCE:
                raise AssertionError(f"a score is {missed.max():.3g} from the float64 reference")
            result.timings[name] = measure(machine, scan, batches, seconds, float((missed <= TOLERANCE).mean()))
            result.figures[f"{name}'s largest error, in 2^-24"] = float(missed.max() * 2**24)


def run_scores(machine: Machine, dtype: str, count: int, seconds: float, report: Report) -> None:
    rows = corpora.gaussian(machine, count, DIM, dtype).rows
    ceiling = rows.nbytes / read_ms(machine, rows.nbytes, seconds)
    scans = {OURS: sluicedb.Index.build(rows, device=machine.device).scores, **product_scans(machine, rows)}
    for batch in (1, 8, 64):
        with report.case(f"scores/{dtype}/b{batch}", f"{count:,} x {DIM} {dtype}; batch {batch}") as result:
            compare_scans(machine, rows, scans, batch, seconds, result)
            percent_a_byte = 100 / ceiling / result.timings[OURS].ms
            result.figures["read bandwidth, GB/s"] = ceiling / 1e6
            result.figures["rows read, % of it"] = rows.nbytes * percent_a_byte
            result.figures["with the scores written, % of it"] = (rows.nbytes + 4 * batch * count) * percent_a_byte


def replayed(machine: Machine, searcher: sluicedb.Searcher, example: Array) -> Callable[[Array], sluicedb.Hits]:
    """The searcher as a CUDA graph. Each call pays for copying its queries into the graph's input."""
    queries, graph = example.clone(), machine.xp.cuda.CUDAGraph()
    searcher(queries)
    with machine.xp.cuda.graph(graph):
        hits = searcher(queries)

    def call(batch: Array) -> sluicedb.Hits:
        queries.copy_(batch)
        graph.replay()
        return hits

    return call


def run_searcher(machine: Machine, name: str, count: int, seconds: float, report: Report) -> None:
    dtype = "float16" if machine.device == "cuda" else "float32"
    corpus = corpora.gaussian(machine, count, DIM, dtype)
    index = sluicedb.Index.build(corpus.rows, device=machine.device)
    truth = exact_search(machine, corpus.rows, corpus.queries[:8], K, "cosine")
    for batch in (1, 8):
        with report.case(f"searcher/{name}/b{batch}", f"{count:,} x {DIM} {dtype}; batch {batch}, k={K}") as result:
            batches, searcher = corpus.batches(batch), index.searcher(batch, K)
            calls = {"index.search": partial(index.search, k=K), "searcher, called": searcher}
            if machine.device == "cuda":
                calls["searcher, replayed as a graph"] = replayed(machine, searcher, batches[-1])
            for way, call in calls.items():
                for start, queries in zip(range(0, 8, batch), batches, strict=False):
                    for got, want in zip(call(queries), truth, strict=True):
                        if not np.array_equal(machine.to_numpy(got), want[start : start + batch]):
                            raise AssertionError(f"{way} differs from the float64 reference")
                result.figures[f"{way}, ms"] = median_ms(machine, call, batches, seconds)


def main() -> int:
    run = Command("scores", __doc__, seconds=0.3).start()
    scanned = SCANNED_ROWS[run.machine.device]
    cases = {f"scores/{dtype}": (run_scores, dtype, scanned) for dtype in ("float16", "float32")}
    cases |= {f"searcher/{name}": (run_searcher, name, count) for name, count in SEARCHED_ROWS.items()}
    for compare, name, count in map(cases.__getitem__, run.select(cases)):
        compare(run.machine, name, run.scaled(count, CHECKED_ROWS), run.options.seconds, run.report)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
