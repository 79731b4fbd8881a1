"""The cases of `collection_search` that time filters. The rows are made up, and every filter is new."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import sluicedb
from benchmarks import corpora
from benchmarks.collection import HOST, Figures, K, seconds
from benchmarks.command import Run
from benchmarks.report import OURS
from benchmarks.timing import median_ms

LANCE = "lancedb"
BUCKETS, MAKES = 10_000, 1000
SECONDS = 1.0


def photos(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    makes = pa.array([f"make-{number}" for number in range(MAKES)]).take(rng.integers(MAKES, size=rows))
    camera = pa.StructArray.from_arrays([makes, pa.array(rng.random(rows))], ["make", "zoom"])
    exif = pa.StructArray.from_arrays([camera, pa.array(rng.integers(BUCKETS, size=rows))], ["camera", "iso"])
    return pa.table({"bucket": rng.integers(BUCKETS, size=rows), "exif": exif})


def span(at: int, share: float) -> dict[str, int]:
    """A range that keeps about this share of the rows. It comes again only after thousands of others."""
    first = at * 37 % (BUCKETS // 2)
    return {"$gte": first, "$lt": first + max(1, round(share * BUCKETS))}


def each_new(run: Run, call: Callable[[int], Any]) -> float:
    numbers = itertools.count()
    return median_ms(run.machine, lambda _: call(next(numbers)), [None], SECONDS)


def nested(folder: Path, run: Run) -> Figures:
    """A filter on two nested values, beside LanceDB's on a struct column."""
    import lancedb

    rows = run.scaled(1_000_000)
    metadata, corpus = photos(rows), corpora.gaussian(HOST, rows, 32, "float32")
    vectors, query = pa.FixedSizeListArray.from_arrays(corpus.rows.reshape(-1), 32), corpus.queries[0]
    db, lance = sluicedb.open(folder / OURS, metric="l2", device=run.options.device), lancedb.connect(folder / LANCE)
    columns = metadata.append_column("id", pa.array(np.arange(rows))).append_column("vector", vectors)
    load = {OURS: seconds(partial(db.add, range(rows), corpus.rows, metadata))}
    load[LANCE] = seconds(partial(lance.create_table, "rows", columns))
    table = lance.open_table("rows")

    def where(at: int) -> dict[str, Any]:
        return {"exif.camera.make": f"make-{at % MAKES}", "exif.iso": {"$gte": at % (BUCKETS // 2)}}

    def sql(at: int) -> str:
        return f"exif.camera.make = 'make-{at % MAKES}' AND exif.iso >= {at % (BUCKETS // 2)}"

    def our_search(at: int) -> list[Any]:
        found = db.search(query, K, where=where(at))
        return [name for name, _ in zip(found.ids, found.metadata, strict=True)]

    def their_search(at: int) -> list[Any]:
        search = table.search(query).where(sql(at), prefilter=True).select(["id", "bucket", "exif", "_distance"])
        return [row["id"] for row in search.limit(K).to_list()]

    counts = {OURS: lambda at: db.count(where(at)), LANCE: lambda at: table.count_rows(sql(at))}
    first = {name: 1000 * seconds(partial(count, 0)) for name, count in counts.items()}
    if counts[OURS](1) != counts[LANCE](1) or sorted(our_search(1)) != sorted(their_search(1)):
        raise SystemExit("the two databases answered a nested filter differently")
    return {
        "Load, s": load,
        "A process's first count on these paths, ms": first,
        "Count, ms": {name: each_new(run, count) for name, count in counts.items()},
        "Search, ms": {OURS: each_new(run, our_search), LANCE: each_new(run, their_search)},
    }


def new_filter(folder: Path, run: Run) -> Figures:
    """What a filter that has not been met before adds to a search. Run it with `--device cuda`."""
    rows = run.scaled(500_000)
    metadata, corpus = photos(rows), corpora.gaussian(HOST, rows, 384, "float32")
    db, queries = sluicedb.open(folder, device=run.options.device), corpus.queries
    db.add(range(rows), corpus.rows, metadata)
    wheres: dict[str, Callable[[int], Any]] = {
        "No filter": lambda _: None,
        "The same filter again, 1%": lambda _: {"bucket": span(0, 0.01)},
        "A new range, 50%": lambda at: {"bucket": span(at, 0.5)},
        "A new range, 1%": lambda at: {"bucket": span(at, 0.01)},
        "A new range, 0.01%": lambda at: {"bucket": span(at, 0.0001)},
        "A new nested range, 1%": lambda at: {"exif.iso": span(at, 0.01)},
        "A new nested text, 0.1%": lambda at: {"exif.camera.make": f"make-{at % MAKES}"},
    }

    def search(where: Callable[[int], Any], at: int, fields: str | None = None) -> Any:
        return db.search(queries[at % len(queries)], K, where=where(at), fields=fields).ids

    figures: Figures = {}
    with sluicedb.open(folder, device="cpu") as on_cpu:
        for name, where in wheres.items():
            if search(where, 0) != on_cpu.search(queries[0], K, where=where(0)).ids:
                raise SystemExit(f"{name}: the hits differ from those of the CPU")
            figures[f"{name}, ms"] = {OURS: each_new(run, partial(search, where))}
    plain = partial(search, wheres["No filter"], fields="bucket")
    figures["No filter, and no nested field in the hits, ms"] = {OURS: each_new(run, plain)}
    return figures
