"""Measure the recall that each request gets on real embeddings, for several kinds of queries, filters and writes.

Name a .npy file as benchmarks.real_corpus makes it, and then one of the same width from other text.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import sluicedb
from benchmarks.command import Command
from benchmarks.embeddings.cases import HELD_OUT, open_rows, short_file
from benchmarks.machines import Array

REQUESTS = (0.8, 0.9, 0.95, 0.99, 0.999)
QUERIES = 1000
COPY_NOISE = 0.3  # the norm of what is added to a row
NORM_SPREAD = 0.3  # of the logarithms of the rows' norms, under dot and l2

Trial = tuple[str, sluicedb.Index, Array, dict[str, Any]]  # its name, and a search's index, queries and options


def trials(rows: Array, held_out: Array, short: Array, other: Array, device: str) -> Iterator[Trial]:
    rng, queries = np.random.default_rng(0), held_out[:QUERIES]

    def partitioned(vectors: Array, metric: str) -> sluicedb.Index:
        index = sluicedb.Index.build(vectors, metric, "float16", device)
        index.partition()
        return index

    index = partitioned(rows, "cosine")
    copies = rows[:QUERIES] + rng.standard_normal(queries.shape) * COPY_NOISE / np.sqrt(rows.shape[1])
    for name, asked in ("held-out rows", queries), ("short questions", short), ("near-copies", copies):
        yield from ((f"{name}, k={k}", index, asked, {"k": k}) for k in (1, 10, 100))
    yield "text of another kind", index, other[:QUERIES], {}
    leading = np.linalg.svd(held_out - held_out.mean(0), full_matrices=False)[2][0]
    along, extreme = rows @ leading, held_out[np.argsort(held_out @ leading)[-QUERIES:]]
    yield "a random half of the rows", index, queries, {"only": rng.random(len(rows)) < 0.5}
    yield "the half nearest to the queries", index, extreme, {"only": along > np.median(along)}
    yield "the half furthest from them", index, extreme, {"only": along < np.median(along)}
    norms = rng.lognormal(0, NORM_SPREAD, (len(rows), 1)).astype(np.float32)
    for metric in "dot", "l2":
        yield f"{metric}, with rows of many lengths", partitioned(rows * norms, metric), queries, {}
    half = min(len(rows), len(other) - HELD_OUT)
    index, fifths = partitioned(rows[:half], "cosine"), np.array_split(other[HELD_OUT:][:half], 5)
    for count, more in enumerate(fifths, 1):
        index.add(more)
        if count in (1, 5):
            yield f"new queries, after adding {20 * count}% of another kind", index, other[:QUERIES], {}


def main() -> int:
    command = Command("recall", __doc__)
    run = command.start()
    if len(paths := [Path(name) for name in run.options.cases]) != 2:
        command.error("name two .npy files")
    values = open_rows(paths[0])
    values, short = values[: HELD_OUT + run.scaled(len(values) - HELD_OUT)], np.load(short_file(paths[0]))
    rows, held_out, other = (
        part.astype(np.float32) for part in (values[HELD_OUT:], values[:HELD_OUT], open_rows(paths[1])[: len(values)])
    )
    for name, index, queries, options in trials(rows, held_out, short, other, run.machine.device):
        with run.report.case(name, f"{len(index):,} rows, {len(queries):,} queries") as result:
            exact = index.search(queries, **options).ids
            for request in REQUESTS:
                found = index.search(queries, recall=request, **options).ids
                result.figures[f"at {request}"] = (exact[:, :, None] == found[:, None]).any(2).mean()
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
