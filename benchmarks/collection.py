"""Collections beside other embedded databases. Each case prints a Markdown table."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import sluicedb
from benchmarks import corpora, truth
from benchmarks.collection_peers import BUCKETS, CONTENDERS, Data, Sluice, Span
from benchmarks.command import Command, Run
from benchmarks.machines import Host
from benchmarks.report import OURS, Report, Result, Timing, figure
from benchmarks.timing import median_ms

ROWS, K = 1_000_000, 10
CHECKED = 2
SHARES = {"50%": 0.5, "1%": 0.01, "0.01%": 0.0001}
HOST = Host()
TO_MS = {", ms": lambda ms: ms, ", s": lambda s: 1000 * s, " a second": lambda rate: 1000 / rate}
FIRST_ANSWER = "import sluicedb, sys; db = sluicedb.open(sys.argv[1], device='cpu'); print(db.search([1] * db.dim).ids)"
LANCE_IMPORT = """import lancedb, pyarrow as pa, pyarrow.parquet as pq, sys
file = pq.ParquetFile(sys.argv[2], buffer_size=2**20, pre_buffer=False)
batches = pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches(10_000, use_threads=False))
lancedb.connect(sys.argv[1]).create_table("rows", batches)"""

Figures = dict[str, dict[str, float]]  # by measure, then by column


def make_data(rows: int, dim: int) -> tuple[Data, Any]:
    corpus, rng = corpora.gaussian(HOST, rows, dim, "float32"), np.random.default_rng(0)
    labels = pa.array([f"label-{number}" for number in range(1000)])
    metadata = {
        "bucket": rng.integers(BUCKETS, size=rows),
        "price": rng.random(rows),
        "label": labels.take(rng.integers(1000, size=rows)),
        "flag": rng.random(rows) < 0.5,
        "year": rng.integers(1990, 2030, size=rows),
    }
    return Data(corpus.rows, pa.table(metadata)), corpus.queries


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def right_ids(data: Data, queries: Any, span: Span) -> list[list[int]]:
    buckets = data.metadata["bucket"].to_numpy()
    rows = np.flatnonzero((buckets >= span[0]) & (buckets < span[1])) if span else np.arange(len(buckets))
    vectors = data.vectors[rows] if span else data.vectors
    return list(rows[truth.exact_search(HOST, vectors, queries[:CHECKED], K, "cosine")[1]].tolist())


def check(name: str, found: Iterable[list[int]], want: list[list[int]]) -> None:
    """Peers round differently, so their order is not held against them."""
    for got, right in zip(found, want, strict=True):
        if got != right if name == OURS else sorted(got) != sorted(right):
            raise SystemExit(f"{name} answered {got}, but the right ids are {right}")


def search_ms(db: Any, queries: Any, spans: list[Span], duration: float = 0.5) -> float:
    asked = list(zip(queries[:64], itertools.cycle(spans), strict=False))
    return median_ms(HOST, lambda pair: db.search(pair[0], K, pair[1]), asked, duration)


def upsert_rate(db: Any, data: Data, names: Iterable[int], limit: float = float("inf")) -> float:
    """Each row is written again with its own values, so that the right answers stay the same."""
    spent, done = 0.0, 0
    for name in names:
        spent, done = spent + seconds(partial(db.upsert, name, data.vectors[name], data.row(name))), done + 1
        if spent > limit:
            break
    return done / spent


def first_answer_seconds(folder: Path) -> float:
    command = [sys.executable, "-c", FIRST_ANSWER, str(folder)]
    return statistics.median(
        seconds(partial(subprocess.run, command, check=True, capture_output=True)) for _ in range(3)
    )


def race(folder: Path, rows: int, dim: int, names: list[str]) -> Figures:
    """Searches and one-row upserts, on the same rows in each database. The filter changes with each search."""
    (data, queries), figures = make_data(rows, dim), {}
    dbs = {name: CONTENDERS[name](folder / name) for name in names}
    figures["Load, once, s"] = {name: seconds(partial(db.load, data)) for name, db in dbs.items()}
    print(figures, file=sys.stderr)
    os.sync()
    for label, share in {"unfiltered": 0, **SHARES}.items():
        width = round(share * BUCKETS)
        spans: list[Span] = [(first, first + width) for first in range(64)] if share else [None]
        want = right_ids(data, queries, spans[0])
        for name, db in dbs.items():
            check(name, (db.search(query, K, spans[0]) for query in queries[:CHECKED]), want)
        figures[f"Search, {label}, ms"] = {name: search_ms(db, queries, spans) for name, db in dbs.items()}
        print(label, figures[f"Search, {label}, ms"], file=sys.stderr)
        if share:
            figures[f"Search, {label}, the same filter again, ms"] = {OURS: search_ms(dbs[OURS], queries, spans[:1])}
        else:
            figures |= beside_an_index(dbs[OURS], data, queries)
    picked = np.random.default_rng(1).integers(rows, size=5000).tolist()
    figures["One-row upserts a second"] = {name: upsert_rate(db, data, picked, 3) for name, db in dbs.items()}
    for name, db in dbs.items():
        check(name, (db.search(query, K, spans[0]) for query in queries[:CHECKED]), want)
    figures["New process to first answer, s"] = {OURS: first_answer_seconds(folder / OURS)}
    return figures


def beside_an_index(ours: Sluice, data: Data, queries: Any) -> Figures:
    """The two take turns, so that a drift in the machine's speed falls on both."""
    index = sluicedb.Index.build(data.vectors, device="cpu")
    turns = [
        (search_ms(ours, queries, [None], 0.3), median_ms(HOST, partial(index.search, k=K), queries[:64], 0.3))
        for _ in range(7)
    ]
    collection, bare = map(statistics.median, zip(*turns, strict=True))
    return {"The same, in turns with a bare Index, ms": {OURS: collection}, "The bare Index, ms": {OURS: bare}}


def bulk(folder: Path, rows: int, dim: int, names: list[str]) -> Figures:
    """Loading from memory, and streaming from a Parquet file, each three times in turns."""
    names = [name for name in names if name in (OURS, "lancedb")]  # `race` times the slower loaders once
    (data, queries), times = make_data(rows, dim), {name: [] for name in names}
    want = right_ids(data, queries, None)
    for name in 3 * names:
        db = CONTENDERS[name](folder / name)
        times[name].append(seconds(partial(db.load, data)))
        check(name, [db.search(queries[0], K, None)], want[:1])
        del db
        shutil.rmtree(folder / name)
        os.sync()
    vectors = pa.FixedSizeListArray.from_arrays(data.vectors.reshape(-1), dim)
    table = data.metadata.append_column("id", [np.arange(rows)]).append_column("vector", [vectors])
    pq.write_table(table, folder / "rows.parquet", use_dictionary=False, compression="none")
    os.sync()
    file, runs = str(folder / "rows.parquet"), {name: [] for name in names}
    for name in 3 * names:
        command = ["-m", "sluicedb", "import"] if name == OURS else ["-c", LANCE_IMPORT]
        runs[name].append(watched([sys.executable, *command, str(folder / name), file]))
        check(name, [CONTENDERS[name](folder / name).search(queries[0], K, None)], want[:1])
        shutil.rmtree(folder / name)
        os.sync()
    return {
        "Bulk load from memory, s": {name: statistics.median(each) for name, each in times.items()},
        "The slowest of those loads, s": {name: max(each) for name, each in times.items()},
        "A new process imports Parquet, s": {name: sorted(each)[1][0] for name, each in runs.items()},
        "The slowest of those imports, s": {name: max(each)[0] for name, each in runs.items()},
        "Its peak memory, mapped files aside, MB": {name: max(p for _, p in runs[name]) / 1e6 for name in names},
    }


def watched(command: list[str]) -> tuple[float, int]:
    """A command's seconds, and the most memory that it held which no file backs."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, peak


def costs(db: Sluice, data: Data, queries: Any) -> dict[str, float]:
    spans: list[Span] = [(first, first + BUCKETS // 100) for first in range(64)]
    check(OURS, (db.search(query, K, spans[0]) for query in queries[:CHECKED]), right_ids(data, queries, spans[0]))
    info, picked = db.db.info(), np.random.default_rng(2).integers(len(data.vectors), size=2100).tolist()
    return {
        "Search, unfiltered, ms": search_ms(db, queries, [None]),
        "Search, 1%, ms": search_ms(db, queries, spans),
        "Search, 1%, the same filter again, ms": search_ms(db, queries, spans[:1]),
        "New process to first answer, s": first_answer_seconds(db.db.path),
        "Size, MB": info.bytes / 1e6,
        "Segments": info.segments,
        "One-row upsert, mean ms": 1000 / upsert_rate(db, data, picked),
    }


def scale(folder: Path, rows: int, dim: int, names: list[str]) -> Figures:
    """Ten times the rows, at a twelfth of the width."""
    columns = {}
    for count in rows, 10 * rows:
        (data, queries), db = make_data(count, dim // 12), Sluice(folder / str(count))
        Sluice(folder / f"warm-{count}").load(Data(data.vectors[:50_000], data.metadata[:50_000]))
        columns[f"{count:,} x {dim // 12}"] = {
            "Bulk load, s": seconds(partial(db.load, data)),
            **costs(db, data, queries),
        }
    return transposed(columns)


def ageing(folder: Path, rows: int, dim: int, names: list[str]) -> Figures:
    """Before and after a tenth of the rows are replaced one at a time."""
    (data, queries), db = make_data(rows, dim), Sluice(folder / OURS)
    db.load(data)
    before = costs(db, data, queries)
    rate = upsert_rate(db, data, np.random.default_rng(3).permutation(rows)[: rows // 10].tolist())
    after = costs(db, data, queries) | {"All those upserts, mean ms": 1000 / rate}
    return transposed({"fresh": before, f"after {rows // 10:,} upserts": after})


def transposed(columns: Figures) -> Figures:
    measures = dict.fromkeys(measure for column in columns.values() for measure in column)
    return {m: {name: column[m] for name, column in columns.items() if m in column} for m in measures}


def record(report: Report, case: str, figures: Figures) -> None:
    """For the sweep: a time that another database has too is a comparison, and the rest are figures."""
    for measure, row in figures.items():
        result, unit = Result(case, measure), next((unit for unit in TO_MS if measure.endswith(unit)), None)
        if unit and row.keys() & CONTENDERS.keys() > {OURS}:
            result.work = measure.removesuffix(unit)
            result.timings = {name: Timing(TO_MS[unit](row[name]), 1) for name in row if name in CONTENDERS}
        result.figures = {name: value for name, value in row.items() if name not in result.timings}
        report.add(result)


def run_case(run: Run, name: str, case: Callable[[Path], Figures]) -> None:
    with tempfile.TemporaryDirectory(dir=run.options.folder) as folder:
        figures = case(Path(folder))
    show(figures)
    record(run.report, name, figures)


def in_a_folder(name: str, about: str | None, devices: Sequence[str] = ("cpu",)) -> Command:
    command = Command(name, about, devices=devices)
    command.add_argument("--folder", type=Path, help="scratch space, on the disk to be measured")
    return command


def show(figures: Figures) -> None:
    columns = list(dict.fromkeys(name for row in figures.values() for name in row))
    print(f"\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for measure, row in figures.items():
        print(f"| {measure} | {' | '.join(figure(row[name]) if name in row else '' for name in columns)} |", flush=True)


def main() -> int:
    cases = {case.__name__: case for case in (race, bulk, scale, ageing)}
    command = in_a_folder("collection", __doc__)
    command.add_argument("--dim", type=int, default=384)
    command.add_argument("--peers", help="comma-separated names, or 'none' (default: all)")
    run = command.start()
    rows, names = run.scaled(ROWS, 10 * BUCKETS), list(dict.fromkeys([OURS, *run.peers(CONTENDERS)]))
    for name in run.select(cases):
        run_case(run, name, partial(cases[name], rows=rows, dim=run.options.dim, names=names))
    return 0


if __name__ == "__main__":
    sys.exit(main())
