"""Time approximate and exact search as clustered rows grow from 1M to 50M. The rows are made up, and 128 wide."""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import sluicedb
from benchmarks.command import Command
from benchmarks.machines import Array, Machine
from benchmarks.timing import call_times, once_ms
from sluicedb.core.arrays import to_numpy

SIZES = {"1m": 10**6, "10m": 10**7, "50m": 5 * 10**7}
WIDTH, TOPICS, CHUNK = 128, 10_000, 10**6
BATCH, K, RECALL = 10_000, 10, 0.95


def clustered(machine: Machine, count: int, seed: int) -> Iterator[Array]:
    """Float16 rows that each mix two topics with noise, so that their clusters overlap as those of embeddings do."""
    import torch

    normal = partial(torch.randn, device=machine.device, generator=(random := torch.Generator(machine.device)))
    random.manual_seed(0)
    spread = (torch.arange(WIDTH, device=machine.device) + 4.0) ** -0.7
    topics = normal(TOPICS, WIDTH)
    random.manual_seed(seed)
    for start in range(0, count, CHUNK):
        size = min(CHUNK, count - start)
        first, second = topics[torch.randint(TOPICS, (2, size), device=machine.device, generator=random)]
        yield ((first + 0.5 * second + 0.5 * normal(size, WIDTH)) * spread).half()


def main() -> int:
    run = Command("growth", __doc__, devices=("cuda", "cpu")).start()
    machine = run.machine
    queries = next(clustered(machine, run.scaled(BATCH), 1)).float()
    for name in run.select(SIZES):
        rows = run.scaled(SIZES[name])
        with run.report.case(name, f"{rows:,} x {WIDTH} float16; batch {len(queries):,}, k={K}") as result:
            index = sluicedb.Index.build(clustered(machine, rows, 2), device=machine.device, reserve=rows)
            index.partition()  # compiles the kernels
            result.figures["partition, s"] = once_ms(machine, index.partition)[1] / 1000
            found = {}
            for label, recall in ("exact", None), (f"recall={RECALL}", RECALL):
                search = partial(index.search, k=K, recall=recall)
                found[recall] = to_numpy(search(queries).ids)
                for size in len(queries), 1:
                    batches = [queries[:size]] * 4 if size > 1 else queries[:200, None]
                    times = list(call_times(machine, search, batches))
                    result.figures[f"{label}, batch {size:,}, ms"] = 1000 * float(np.median(times))
            result.figures["measured recall"] = (found[None][:, :, None] == found[RECALL][:, None]).any(2).mean()
            del index, search
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
