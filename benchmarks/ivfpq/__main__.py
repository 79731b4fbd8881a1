"""Measure recall against exact search, then time building and searching, beside the peers."""

import argparse
import gc
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import sluicedb
from benchmarks.ivfpq import contenders, results
from benchmarks.ivfpq.contenders import EXACT, OURS, PEERS, REFINED, Build, K, Search, Sizes
from benchmarks.ivfpq.results import PROBES, Point
from benchmarks.machines import Accelerator, Array, Host, Machine
from benchmarks.report import describe
from benchmarks.timing import median_ms
from sluicedb.ivfpq.training import default_lists, default_subvectors

BATCHES = {"cuda": (10_000, 256, 1), "cpu": (1000, 1)}
CURVE = (4, 8, 16, 32, 64, 128)
WARM_ROWS = 10_000  # Faiss warns of fewer
CHECKED = 2000  # queries whose recall is measured
CLUSTERED_ROWS, CLUSTERED_DIM, CLUSTERS = 10_000_000, 96, 1000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ivfpq", description=__doc__)
    parser.add_argument("data", nargs="*", help="real, clustered or both (the default)")
    parser.add_argument("--device", choices=list(PEERS))
    parser.add_argument("--peers", help="comma-separated names, or 'none' (default: all of the device's)")
    parser.add_argument("--real", type=Path, help="a .npy file of embeddings, as benchmarks.real_corpus makes")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows of the clustered corpus")
    parser.add_argument("--seconds", type=float, default=0.2, help="spent on each timing, beyond three calls")
    parser.add_argument("--curve", action="store_true", help=f"also time other numbers of probes than {PROBES}")
    parser.add_argument("--codes-only", action="store_true", help="do not time refined search and exact search")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--plot", type=Path, nargs="+", metavar="FILE", help="draw an SVG file from some JSON files")
    options = parser.parse_intermixed_args()
    options.data = options.data or ["real", "clustered"]
    if not options.plot and (not options.device or not set(options.data) <= {"real", "clustered"}):
        parser.error("name a device, and 'real' or 'clustered' data")
    if not options.plot and "real" in options.data and not options.real:
        parser.error("the real data needs --real")
    return options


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


class Race:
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
        self.machine.synchronize()
        start = time.perf_counter()
        search = build(self.machine, self.rows, self.sizes)
        self.machine.synchronize()
        yield Point(self.name, name, 0, 0, 1000 * (time.perf_counter() - start), 0)
        yield from self._searches(name, search, CURVE if self.options.curve else (PROBES,))

    def _searches(self, name: str, search: Search, curve: tuple[int, ...]) -> Iterator[Point]:
        for probes in curve:
            found = self.machine.to_numpy(search(self.queries, probes)[:CHECKED])
            recall = float((found[:, :, None] == self.truth[:, None]).any(1).mean())
            for batch in self.batches if probes in (0, PROBES) else self.batches[:1]:
                inputs = [self.queries[at : at + batch] for at in range(0, len(self.queries) - batch + 1, batch)]
                ms = median_ms(self.machine, partial(_call, search, probes), inputs[:256], self.options.seconds)
                yield Point(self.name, name, batch, probes, ms, recall)


def _call(search: Search, probes: int, queries: Array) -> Array:
    return search(queries, probes)


def draw(svg: Path, *sources: Path) -> None:
    """A panel for each corpus of each file."""
    panels: dict[str, list[Point]] = {}
    for saved in (json.loads(source.read_text()) for source in sources):
        for point in map(Point._make, saved["points"]):
            panels.setdefault(f"{point.data}\n{saved['hardware']}", []).append(point)
    results.plot(panels, svg)


def main() -> None:
    options = parse_arguments()
    if options.plot:
        return draw(*options.plot)
    machine: Machine = Host() if options.device == "cpu" else Accelerator(options.device)
    hardware, points = sluicedb.Index(1, device=machine.device).device.hardware, []
    known = PEERS[options.device]
    peers = (
        known if options.peers is None else {name: known[name] for name in options.peers.split(",") if name != "none"}
    )
    for name in options.data:
        if name == "real":
            values = machine.xp.asarray(np.load(options.real), dtype=machine.xp.float32, device=machine.device)
        else:
            values = clustered(machine, round(CLUSTERED_ROWS * options.scale) + BATCHES[options.device][0])
        for point in Race(machine, name, values, options).run(peers):
            print(*point, sep="; ", file=sys.stderr, flush=True)
            points.append(point)
            if options.json:
                options.json.write_text(json.dumps({"hardware": hardware, "points": points}))
    print(f"Hardware: {hardware}. Libraries: {', '.join(machine.libraries())}.\n")
    print(f"Milliseconds with {PROBES} probes, and in brackets the multiple of {OURS}'s.\n")
    print(results.markdown(points))


if __name__ == "__main__":
    main()
