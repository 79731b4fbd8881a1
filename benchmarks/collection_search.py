"""Text, hybrid, approximate and filtered search through a collection, beside the bare indexes and LanceDB.

The texts are real, and the vectors are made up. Only the cases of filters take `--device cuda`.
"""

import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import sluicedb
from benchmarks.collection import HOST, Figures, K, in_a_folder, run_case, seconds
from benchmarks.collection_filters import nested, new_filter
from benchmarks.command import Run
from benchmarks.ivfpq.__main__ import clustered
from benchmarks.real_corpus import passages
from benchmarks.report import OURS
from benchmarks.timing import median_ms

QUERIES = 256
BARE, LANCE = "bare index", "lancedb"
SECONDS = 0.6


class Rows:
    """The last passages and vectors are held out as queries."""

    def __init__(self, run: Run) -> None:
        texts = passages(run.options.share)
        self.texts, self.questions = texts[: run.scaled(len(texts) - QUERIES)], texts[-QUERIES:]
        vectors = clustered(HOST, len(self.texts) + QUERIES)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)  # so that a peer may use the dot product
        self.vectors, self.queries = vectors[:-QUERIES], vectors[-QUERIES:]
        self.ids = np.arange(len(self.texts))
        self.buckets = np.random.default_rng(0).integers(100, size=len(self.ids))

    def load(self, folder: Path, vectors: bool) -> Any:
        db = sluicedb.open(folder, device="cpu")
        db.add(self.ids, self.vectors if vectors else None, {"bucket": self.buckets}, self.texts)
        return db

    def load_lance(self, folder: Path, vectors: bool) -> Any:
        """With the same terms as ours: no stemming, and no stop words."""
        import lancedb

        columns = {"id": self.ids, "bucket": self.buckets, "text": self.texts}
        if vectors:
            columns["vector"] = pa.FixedSizeListArray.from_arrays(self.vectors.reshape(-1), self.vectors.shape[1])
        table = lancedb.connect(folder).create_table("rows", pa.table(columns))
        table.create_index("text", config=lancedb.index.FTS(stem=False, remove_stop_words=False))
        return table


def ours(db: Any, **options: Any) -> list[int]:
    found = db.search(k=K, **options)
    return [name for name, _, _ in zip(found.ids, found.text, found.metadata, strict=True)]


def lance(search: Any) -> list[int]:
    return [row["id"] for row in search.select(["id", "text", "bucket"]).limit(K).to_list()]


def times(searches: dict[str, Callable[[int], Any]]) -> dict[str, float]:
    return {name: median_ms(HOST, search, range(QUERIES), SECONDS) for name, search in searches.items()}


def overlap(search: Callable[[int], Sequence[int]], right: Sequence[Sequence[int]]) -> float:
    return statistics.mean(len(set(search(at)) & set(best)) / len(best) for at, best in enumerate(right))


def require(search: Callable[[int], list[int]], right: Sequence[list[int]]) -> None:
    for at, best in enumerate(right):
        if search(at) != best:
            raise SystemExit(f"query {at} was answered with {search(at)}, but the right ids are {best}")


def timed(figures: dict[str, float], name: str, make: Callable[[], Any]) -> Any:
    made = []
    figures[name] = seconds(lambda: made.append(make()))
    os.sync()
    return made[0]


def text(folder: Path, rows: Rows) -> Figures:
    sluicedb.TextIndex.build(rows.questions, device="cpu").search("a")  # loads the kernels
    load: dict[str, float] = {}
    db = timed(load, OURS, partial(rows.load, folder / OURS, False))
    index = timed(load, BARE, partial(sluicedb.TextIndex.build, rows.texts, device="cpu"))
    table = timed(load, LANCE, partial(rows.load_lance, folder / LANCE, False))
    asked, figures = rows.questions, {"Load and index, s": load}
    for label, limit in ("Search", None), ("Filter keeps 10%", 10):
        where, only = (None, None) if limit is None else ({"bucket": {"$lt": limit}}, rows.buckets < limit)

        def theirs(at: int, limit: int | None = limit) -> list[int]:
            search = table.search(asked[at], query_type="fts")
            return lance(search if limit is None else search.where(f"bucket < {limit}", prefilter=True))

        searches = {
            OURS: lambda at, where=where: ours(db, text=asked[at], where=where),
            BARE: lambda at, only=only: index.search(asked[at], K, only=only).ids.tolist(),
            LANCE: theirs,
        }
        right = [searches[BARE](at) for at in range(32)]
        require(searches[OURS], right)
        figures[f"{label}, ms"] = times(searches)
        figures[f"{label}, share of the exact hits"] = {OURS: 1, LANCE: overlap(theirs, right)}
    batch = {OURS: lambda _: db.search(text=asked, k=K).ids, BARE: lambda _: index.search(asked, K)}
    figures[f"A batch of {QUERIES}, ms"] = times(batch)

    def upsert(at: int) -> None:
        db.upsert(at, None, {"bucket": 0}, asked[at])

    figures["One-row upsert, ms"] = times({OURS: upsert})
    figures["One-row upsert, then a search, ms"] = times({OURS: lambda at: (upsert(at), ours(db, text=asked[at]))})
    return figures


def hybrid(folder: Path, rows: Rows) -> Figures:
    """LanceDB fuses only the best k of each search."""
    db, table = rows.load(folder / OURS, True), rows.load_lance(folder / LANCE, True)
    dense, words = sluicedb.Index.build(rows.vectors, device="cpu"), sluicedb.TextIndex.build(rows.texts, device="cpu")
    os.sync()

    def bare(at: int, depth: int) -> list[int]:
        scores: Counter[int] = Counter()
        for hits in dense.search(rows.queries[at], depth), words.search(rows.questions[at], depth):
            scores.update({row: 1 / (60 + rank) for rank, row in enumerate(hits.ids.tolist(), 1)})
        return sorted(scores, key=lambda row: (-scores[row], row))[:K]

    def fused(at: int, depth: int) -> list[int]:
        return ours(db, vector=rows.queries[at], text=rows.questions[at], depth=depth)

    def theirs(at: int) -> list[int]:
        return lance(
            table.search(query_type="hybrid").vector(rows.queries[at]).text(rows.questions[at]).distance_type("dot")
        )

    figures = {}
    for depth in 100, K:
        searches = {OURS: partial(fused, depth=depth), BARE: partial(bare, depth=depth)}
        require(searches[OURS], right := [bare(at, depth) for at in range(8)])
        figures[f"Hybrid, depth {depth}, ms"] = times(searches | {LANCE: theirs} if depth == K else searches)
    return figures | {f"Depth {K}, share of the exact hits": {OURS: 1, LANCE: overlap(theirs, right)}}


def approximate(folder: Path, rows: Rows) -> Figures:
    db, build = rows.load(folder / OURS, True), dict[str, float]()
    timed(build, OURS, db.create_index)
    index, right = sluicedb.Index.build(rows.vectors, device="cpu"), db.search(rows.queries, K).ids
    timed(build, BARE, index.partition)
    searches = {
        OURS: lambda at: ours(db, vector=rows.queries[at], approximate=True),
        BARE: lambda at: index.search(rows.queries[at], K, recall=0.95).ids.tolist(),
        "sluicedb, exact": lambda at: ours(db, vector=rows.queries[at]),
    }
    batches = {
        OURS: lambda _: db.search(rows.queries, K, approximate=True).ids,
        BARE: lambda _: index.search(rows.queries, K, recall=0.95),
        "sluicedb, exact": lambda _: db.search(rows.queries, K).ids,
    }
    return {
        "Build, s": build,
        "Recall": {name: overlap(search, right) for name, search in searches.items()},
        "Search, ms": times(searches),
        f"A batch of {QUERIES}, ms": times(batches),
    }


def main() -> int:
    cases = {case.__name__: case for case in (text, hybrid, approximate)}
    of_filters = {case.__name__: case for case in (nested, new_filter)}
    command = in_a_folder("collection_search", __doc__, ("cpu", "cuda"))
    command.add_argument("--share", type=Path, default=Path("/usr/share"), help="where the dictionaries are installed")
    run = command.start()
    os.environ.setdefault("LANCEDB_LOG", "error")  # it would print a warning with each search
    names = run.select([*cases, *of_filters])
    if with_texts := [name for name in names if name in cases]:
        rows = Rows(run)
        print(f"{len(rows.ids):,} rows")
        for name in with_texts:
            run_case(run, name, partial(cases[name], rows=rows))
    for name in filter(of_filters.__contains__, names):
        run_case(run, name, partial(of_filters[name], run=run))
    return 0


if __name__ == "__main__":
    sys.exit(main())
