"""Time `kmeans` beside Faiss or torch. Each trains, and then labels every row; all are judged by one objective."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import sluicedb
from benchmarks.command import Command
from benchmarks.dense.peers import import_faiss
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Timing
from benchmarks.timing import once_ms

ROWS, DIM, TOPICS = 500_000, 384, 5000
CLUSTERS = (64, 256, 1024, 4096)
ITERATIONS, ROWS_PER_CLUSTER = 25, 256  # Faiss's defaults
PIECE = 2**15

Clustering = Callable[[Array, int], tuple[Array, Array]]  # from rows and a count to centroids and labels


def made_up(machine: Machine, count: int) -> Array:
    """Rows scattered about some topics, with a variance that falls from one component to the next."""
    xp = machine.xp
    rows = machine.normal(TOPICS, DIM, 0)[xp.arange(count, device=machine.device) % TOPICS]
    rows += machine.normal(count, DIM, 1)
    return rows / xp.sqrt(xp.arange(DIM, dtype=xp.float32, device=machine.device) + 8)


def with_faiss(kind: str, rows: Array, count: int) -> tuple[Array, Array]:
    peer = getattr(import_faiss(), kind)(rows.shape[1], count, min_points_per_centroid=1)
    peer.train(rows)
    return peer.centroids, peer.assign(rows)[1]


def with_torch(rows: Array, count: int) -> tuple[Array, Array]:
    """Faiss's sample and iterations, with float16 products."""
    import torch

    def nearest(some: Array, centroids: Array) -> Array:
        bias, halves = (-0.5 * (centroids * centroids).sum(1)).half(), centroids.half().T
        return torch.cat([torch.addmm(bias, part.half(), halves).argmax(1) for part in some.split(PIECE)])

    sample = rows[torch.randperm(len(rows), device=rows.device)[: ROWS_PER_CLUSTER * count]]
    centroids, halves = sample[:count], sample.half()
    for _ in range(ITERATIONS):
        labels = nearest(halves, centroids)
        sizes = torch.bincount(labels, minlength=count)[:, None]
        centroids = torch.where(sizes > 0, torch.zeros_like(centroids).index_add_(0, labels, sample) / sizes, centroids)
    return centroids, nearest(rows, centroids)


PEERS: dict[str, dict[str, Clustering]] = {
    "cpu": {"faiss": partial(with_faiss, "Kmeans"), "faiss-super": partial(with_faiss, "SuperKmeans")},
    "cuda": {"torch": with_torch},
}


def objective(machine: Machine, rows: Array, centroids: Array, labels: Array) -> float:
    """The sum of the squared distances from each row to its centroid."""
    gaps = (rows[at : at + PIECE] - centroids[labels[at : at + PIECE]] for at in range(0, len(rows), PIECE))
    return sum(float((gap * gap).sum(1).sum(dtype=machine.xp.float64)) for gap in gaps)


def main() -> int:
    command = Command("kmeans", __doc__)
    command.add_argument("--real", type=Path, help="a .npy file of rows, in place of made-up ones")
    command.add_argument("--peers", help="comma-separated names, or 'none' (default: all)")
    run = command.start()
    machine, counts = run.machine, run.select(CLUSTERS)
    if run.options.real:
        stored = np.load(run.options.real, mmap_mode="r")
        stored = stored[: run.scaled(len(stored), max(counts))]
        rows = machine.xp.asarray(np.array(stored, np.float32), device=machine.device)
    else:
        rows = made_up(machine, run.scaled(ROWS, max(counts)))

    def ours(some: Array, count: int) -> Any:
        return sluicedb.kmeans(some, count, device=machine.device)

    for count in counts:
        with run.report.case(str(count), f"{count:,} clusters of {len(rows):,} x {rows.shape[1]}") as result:
            for name, cluster in {OURS: ours, **run.peers(PEERS[machine.device])}.items():
                with result.skipping(name):
                    cluster(rows if machine.device == "cuda" else rows[: 2 * count], count)  # compiles
                    found, ms = once_ms(machine, partial(cluster, rows, count))
                    value = objective(machine, rows, *found[:2])
                    if name == OURS and not np.isclose(inertia := found.inertia, value, rtol=1e-5):
                        raise AssertionError("the inertia is not that of the centroids and labels")
                    result.timings[name] = Timing(ms, 1, note=f"objective {value / inertia - 1:+.2%}")
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
