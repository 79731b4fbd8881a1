"""Measure recall against exact search, then time building and searching, beside the peers."""

import argparse
import gc
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import sluicedb
from benchmarks.command import Command
from benchmarks.ivfpq import contenders, results
from benchmarks.ivfpq.contenders import EXACT, OURS, PEERS, REFINED, Build, K, Search, Sizes
from benchmarks.ivfpq.results import PROBES, Point
from benchmarks.machines import Array, Machine
from benchmarks.report import describe
from benchmarks.timing import measure, once_ms
from sluicedb.ivfpq.training import default_lists, default_subvectors

BATCHES = {"cuda": (10_000, 256, 1), "cpu": (1000, 1)}
CURVE = (4, 8, 16, 32, 64, 128)
WARM_ROWS = 10_000  # Faiss warns of fewer
CHECKED = 2000  # queries whose recall is measured
CLUSTERED_ROWS, CLUSTERED_DIM, CLUSTERS = 10_000_000, 96, 1000


def clustered(machine: Machine, count: int) -> Array:
    """Overlapping Gaussian clusters whose variance falls off from one dimension to the next, as embeddings' does."""
    xp, step = machine.xp, 2**18
    spread = xp.asarray(
        (1 + np.arange(CLUSTERED_DIM) * 37 % CLUSTERED_DIM) ** -0.5, dtype=xp.float32, device=machine.device
    )
    centres = machine.normal(CLUSTERS, CLUSTERED_DIM, 0)
    rows = xp.empty((count, CLUSTERED_DIM), dtype=xp.float32, device=machine.device)
    for seed, start in enumerate(range(0, count, step), 1):
        chosen = np.random.default_rng(seed).integers(CLUSTERS, size=min(step, count - start))
        noise = machine.normal(len(chosen), CLUSTERED_DIM, seed)
        rows[start : start + step] = (centres[xp.asarray(chosen, device=machine.device)] + 0.7 * noise) * spread
    return rows


class IvfpqComparison:
    """One corpus, whose last rows are held out as the queries."""

    def __init__(self, machine: Machine, name: str, values: Array, options: argparse.Namespace) -> None:
        self.machine, self.options, self.batches = machine, options, BATCHES[machine.device]
        self.rows, self.queries = values[: -self.batches[0]], values[-self.batches[0] :]
        self.sizes = Sizes(default_lists(len(self.rows)), default_subvectors(values.shape[1]))
        self.name = f"{name}, {len(self.rows):,} x {values.shape[1]}, IVF{self.sizes.lists} PQ{self.sizes.subvectors}"

    def run(self, peers: dict[str, Build]) -> Iterator[Point]:
        exact = sluicedb.Index.build(self.rows, "l2", device=self.machine.device)
        self.truth = self.machine.to_numpy(exact.search(self.queries[:CHECKED], K).ids)
        builds: dict[str, Build] = {OURS: contenders.ours}
        if not self.options.codes_only:
            builds[REFINED] = contenders.refined
            yield from self._searches(EXACT, lambda queries, _, index=exact: index.search(queries, K).ids, (0,))
        del exact
        for name, build in (builds | peers).items():
            try:
                yield from self._contender(name, build)
            except Exception as error:
                if name not in peers:
                    raise
                print(f"{name} skipped: {describe(error)}", file=sys.stderr)
            gc.collect()

    def _contender(self, name: str, build: Build) -> Iterator[Point]:
        self.machine.settle()
        if self.machine.device == "cpu" or name == "Faiss":  # only to load the library and its kernels
            build(self.machine, self.rows[:WARM_ROWS], self.sizes._replace(lists=16))
        else:  # kernels may be compiled for each size
            build(self.machine, self.rows, self.sizes)
        search, ms = once_ms(self.machine, partial(build, self.machine, self.rows, self.sizes))
        yield Point(self.name, name, 0, 0, ms, 0)
        yield from self._searches(name, search, CURVE if self.options.curve else (PROBES,))

    def _searches(self, name: str, search: Search, curve: tuple[int, ...]) -> Iterator[Point]:
        for probes in curve:
            found = self.machine.to_numpy(search(self.queries, probes)[:CHECKED])
            recall = float((found[:, :, None] == self.truth[:, None]).any(1).mean())
            for batch in self.batches if probes in (0, PROBES) else self.batches[:1]:
                inputs = [self.queries[at : at + batch] for at in range(0, len(self.queries) - batch + 1, batch)]
                timing = measure(self.machine, partial(_call, search, probes), inputs[:256], self.options.seconds)
                yield Point(self.name, name, batch, probes, timing.ms, recall, timing.peak_mb)


def _call(search: Search, probes: int, queries: Array) -> Array:
    return search(queries, probes)


def draw(svg: Path, *sources: Path) -> None:
    """A panel for each corpus of each file."""
    panels: dict[str, list[Point]] = {}
    for saved in (json.loads(source.read_text()) for source in sources):
        for point in (Point(*values) for values in saved["points"]):
            panels.setdefault(f"{point.data}\n{saved['hardware']}", []).append(point)
    results.plot(panels, svg)


def main() -> int:
    command = Command("ivfpq", __doc__, seconds=0.2)
    command.add_argument("--peers", help="comma-separated names, or 'none' (default: all of the device's)")
    command.add_argument("--real", type=Path, help="a .npy file of embeddings, as benchmarks.real_corpus makes")
    command.add_argument("--curve", action="store_true", help=f"also time other numbers of probes than {PROBES}")
    command.add_argument("--codes-only", action="store_true", help="do not time refined search and exact search")
    command.add_argument("--plot", type=Path, nargs="+", metavar="FILE", help="draw an SVG file from some JSON files")
    run = command.start()
    options, machine, points = run.options, run.machine, list[Point]()
    if options.plot:
        draw(*options.plot)
        return 0
    peers, run.report.extras["points"] = run.peers(PEERS[machine.device]), points
    for name in run.select(["real", "clustered"]):
        if name == "clustered":
            values = clustered(machine, run.scaled(CLUSTERED_ROWS, WARM_ROWS) + BATCHES[machine.device][0])
        elif options.real:
            values = machine.xp.asarray(np.load(options.real), dtype=machine.xp.float32, device=machine.device)
        else:
            print("real: skipped, since --real names no file", file=sys.stderr)
            continue
        for point in IvfpqComparison(machine, name, values, options).run(peers):
            print(*point, sep="; ", file=sys.stderr, flush=True)
            points.append(point)
            run.report.results = results.comparisons(points)
            run.report.save()
    print(f"Hardware: {run.report.hardware}. Libraries: {', '.join(machine.libraries())}.\n")
    print(f"Milliseconds with {PROBES} probes, and in brackets the multiple of {OURS}'s.\n")
    print(results.markdown(points))
    return 0


if __name__ == "__main__":
    sys.exit(main())
