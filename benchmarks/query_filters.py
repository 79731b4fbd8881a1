"""Check, then time, searches with a filter for each query, beside the same batch unfiltered and a masked product."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import sluicedb
from benchmarks import corpora
from benchmarks.command import Command
from benchmarks.machines import Array, Machine
from benchmarks.report import OURS, Result
from benchmarks.timing import call_times, measure
from benchmarks.truth import exact_search

DIM, K, CHECKED, TURNS = 384, 10, 4, 13
ROWS, BATCH = {"cuda": 1_000_000, "cpu": 200_000}, {"cuda": 4096, "cpu": 1024}
PRODUCTS_AT_ONCE = {"cuda": 2**29, "cpu": 2**25}
# "near" classes hold a query's best rows, as in mining hard negatives. "random" ones have nothing to do with the rows.
CASES: tuple[str, ...] = ("exclude/near10", "exclude/near100", "exclude/near1000", "exclude/random1000")
CASES += ("exclude/near50000", "exclude/list32", "only/near100", "only/near50000", "only/list1000")


def classes(machine: Machine, rows: Array, kind: str, size: int) -> Array:
    """A label for each row, in classes of about `size`. A near class is the rows nearest to one that was picked."""
    count = max(2, len(rows) // size)
    if kind == "random":
        return machine.xp.asarray(np.random.default_rng(0).integers(0, count, len(rows)), device=machine.device)
    centres = sluicedb.Index.build(rows[:: len(rows) // count][:count], device=machine.device)
    return centres.search(rows, 1).ids[:, 0] + 0  # which makes it contiguous


def masked_product(
    machine: Machine, rows: Array, queries: Array, name: str, named: Array | sluicedb.SameLabel
) -> Array:
    """Multiply in the rows' type, overwrite the scores that a filter rules out, and select."""
    xp, step, found = machine.xp, max(1, PRODUCTS_AT_ONCE[machine.device] // len(rows)), []
    for at in (slice(start, start + step) for start in range(0, len(queries), step)):
        scores = xp.asarray(queries[at], dtype=rows.dtype) @ rows.T
        if isinstance(named, sluicedb.SameLabel):
            compare = xp.equal if xp is np else xp.eq
            same = compare(named.label_of_row, xp.asarray(named.label_of_query)[at, None])
            scores[same if name == "exclude" else ~same] = -np.inf
            found.append(machine.largest(scores, K))
            continue
        lines = xp.arange(len(scores), device=machine.device)[:, None]
        if name == "exclude":
            scores[lines, named[at]] = -np.inf
            found.append(machine.largest(scores, K))
        else:
            found.append(named[at][lines, machine.largest(scores[lines, named[at]], K)])
    return xp.concat(found)


def compare(
    machine: Machine, index: sluicedb.Index, rows: Array, case: str, seconds: float, with_peer: bool, result: Result
) -> None:
    xp, (name, form), batch = machine.xp, case.split("/"), min(BATCH[machine.device], len(rows))
    kind = form.rstrip("0123456789")
    size = int(form.removeprefix(kind))
    picked = xp.asarray(np.random.default_rng(1).choice(len(rows), batch, replace=False), device=machine.device)
    queries = xp.asarray(rows[picked], dtype=xp.float32)
    labels = None if kind == "list" else classes(machine, rows, kind, size)
    named = index.search(queries, size).ids if labels is None else sluicedb.SameLabel(labels, labels[picked])

    def search(queries: Array) -> sluicedb.Hits:
        return index.search(queries, K, **{name: named})

    hits = search(queries)
    for q in range(0, batch, batch // CHECKED):
        numbers = xp.arange(len(rows), device=machine.device)
        listed = xp.isin(numbers, named[q]) if labels is None else labels == labels[picked[q]]
        eligible = numbers[listed if name == "only" else ~listed]
        scores, places = exact_search(machine, rows[eligible], queries[q : q + 1], min(K, len(eligible)), "cosine")
        for got, want in zip(hits, (scores[0], machine.to_numpy(eligible)[places[0]]), strict=True):
            if not np.array_equal(machine.to_numpy(got[q])[: len(want)], want):
                raise AssertionError(f"query {q} differs from the float64 reference")
    result.timings[OURS] = measure(machine, search, [queries], seconds)
    calls = iter([search, partial(index.search, k=K)] * TURNS)  # in turns, so that both meet the same noise
    filtered, plain = np.reshape(list(call_times(machine, lambda call: call(queries), calls)), (TURNS, 2))[2:].T
    result.figures["unfiltered, ms"] = 1000 * float(np.median(plain))
    result.figures["times unfiltered"] = float(np.median(filtered / plain))
    if not with_peer:
        return
    with result.skipping(peer := f"masked {xp.__name__}"):
        ours, theirs = machine.to_numpy(hits.ids), machine.to_numpy(masked_product(machine, rows, queries, name, named))
        agreement = float((ours[:, :, None] == theirs[:, None]).any(2)[ours >= 0].mean())
        result.timings[peer] = measure(
            machine, lambda some: masked_product(machine, rows, some, name, named), [queries], seconds, agreement
        )


def main() -> int:
    command = Command("query_filters", __doc__, seconds=0.3)
    command.add_argument("--real", type=Path, help="a file of unit-length rows, in place of made-up ones")
    command.add_argument("--peers", help='"none" leaves out the masked product')
    run = command.start()
    machine, cases, count = run.machine, run.select(CASES), run.scaled(ROWS[run.machine.device])
    dtype = "float16" if machine.device == "cuda" else "float32"
    if run.options.real:
        rows = machine.xp.asarray(np.load(run.options.real, "r")[:count].astype(dtype), device=machine.device)
    else:
        rows = corpora.gaussian(machine, count, DIM, dtype).rows
    index = sluicedb.Index.build(rows, device=machine.device)
    work = f"{len(rows):,} x {rows.shape[1]} {dtype}; batch {min(BATCH[machine.device], len(rows))}, k={K}"
    for case in cases:
        with run.report.case(case, work) as result:
            compare(machine, index, rows, case, run.options.seconds, bool(run.peers({"masked": None})), result)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
