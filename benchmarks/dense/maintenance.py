"""What an index costs besides searching: building it, adding to it, and its memory."""

import statistics
from functools import partial

import sluicedb
from benchmarks.corpora import QUERIES, Corpus
from benchmarks.machines import Array, Machine
from benchmarks.timing import call_times

ADDS = 1000
ROWS_PER_ADD = 50
SCRATCH_SHAPES = [(1, 10), (64, 10), (64, 1024), (QUERIES, 10)]  # batch, k
BYTES_PER_HIT = 12


def build(machine: Machine, corpus: Corpus, metric: str) -> dict[str, float]:
    """From rows already on the device. The first build also compiles kernels and maps fresh memory."""
    first, *later = call_times(machine, partial(_index, machine, metric), iter([corpus.rows] * 4))
    return {"first build, ms": 1000 * first, "later builds, median ms": 1000 * statistics.median(later)}


def add(machine: Machine, corpus: Corpus, metric: str) -> dict[str, float]:
    """Small adds to an index of 70% of the rows. The mean includes every time that the index grew."""
    held = len(corpus.rows) * 7 // 10
    starts = range(held, len(corpus.rows) - ROWS_PER_ADD + 1, ROWS_PER_ADD)[:ADDS]
    batches = [corpus.rows[start : start + ROWS_PER_ADD] for start in starts]
    rehearsal = _index(machine, metric, corpus.rows[: held // 100])  # compiles the kernels
    for batch in batches[:32]:
        rehearsal.add(batch)
    index = _index(machine, metric, corpus.rows[:held])
    times = list(call_times(machine, index.add, iter(batches)))
    return {
        f"adding {ROWS_PER_ADD} rows to {held:,}, mean ms of {len(times):,}": 1000 * statistics.mean(times),
        "slowest add, ms": 1000 * max(times),
    }


def memory(machine: Machine, corpus: Corpus, metric: str) -> dict[str, float]:
    """Scratch is the allocator's peak during a search, less the result."""
    index = _index(machine, metric, corpus.rows)
    scratch = 0
    for batch, k in SCRATCH_SHAPES:
        search = partial(index.search, corpus.queries[:batch], k)
        search()  # keeps the compiler's memory out of it
        scratch = max(scratch, machine.peak_bytes(search) - batch * k * BYTES_PER_HIT)
    used = index.memory()
    return {
        "sketches, bytes a row": used.sketches / len(index),
        "bookkeeping, bytes a row": used.bookkeeping / len(index),
        f"peak search scratch up to batch {QUERIES:,}, MB": scratch / 1e6,
        "the index's limit on scratch, MB": used.scratch / 1e6,
    }


def _index(machine: Machine, metric: str, rows: Array) -> sluicedb.Index:
    return sluicedb.Index.build(rows, metric=metric, device=machine.device)


MEASURES = {"build": build, "add": add, "memory": memory}
