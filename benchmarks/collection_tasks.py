"""Five everyday calls on a collection beside LanceDB: a sorted page, counts by value, a nested filter, an update of one
field, and replacing a document's chunks. The rows are made up, and every answer is checked.

Each call has a filter or rows that no earlier call had. LanceDB is timed without and with scalar indexes. It cannot
group, so its columns go to Arrow's `group_by` or to DuckDB.
"""

import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import lancedb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lancedb.index import BTree
from lancedb.query import ColumnOrdering

import sluicedb
from benchmarks import corpora
from benchmarks.collection import HOST, Figures, in_a_folder, run_case, seconds
from benchmarks.collection_filters import photos
from benchmarks.report import OURS

PAGE, OFFSET, CHUNKS, BATCHES = 50, 100, 20, 25  # an update changes one batch, so 40,000 rows of a million
SHOWN = ["price", "label"]
CALLS = 7  # of which the first is reported apart


def make_rows(count: int, dim: int) -> pa.Table:
    rng, ids = np.random.default_rng(1), np.arange(count)
    vectors = corpora.gaussian(HOST, count, dim, "float32").rows
    columns = {
        "id": ids,
        "vector": pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), dim),
        "price": rng.random(count),
        "label": pa.array([f"label-{number}" for number in range(100)]).take(rng.integers(100, size=count)),
        "batch": rng.permutation(count) % BATCHES,
        "flag": np.zeros(count, bool),
        "source": pa.array([f"{number}.md" for number in range(count // CHUNKS + 1)]).take(ids // CHUNKS),
    }
    made = photos(count)
    return pa.table(columns | {name: made[name] for name in made.column_names})


class Sluice:
    """Each call takes a number, which picks its filter."""

    def __init__(self, folder: Path, rows: pa.Table) -> None:
        self.db = sluicedb.open(folder, device="cpu")
        self.db.add(rows)

    def page(self, at: int) -> list[int]:
        return [row.id for row in self.db.select({"bucket": {"$gte": at}}, "price", True, PAGE, OFFSET, SHOWN)]

    def count_by(self, at: int) -> dict[str, int]:
        return self.db.count_by("label", {"bucket": {"$gte": at}})

    def nested(self, at: int) -> int:
        return self.db.count({"exif.camera.make": f"make-{at}", "exif.iso": {"$gte": 100 * at}})

    def update(self, at: int) -> int:
        return self.db.update(where={"batch": at}, metadata={"flag": True})

    def replace(self, source: str, chunks: pa.Table) -> None:
        with self.db.transaction():
            self.db.delete(where={"source": source})
            self.db.add(chunks)

    def ids(self, field: str, value: Any) -> list[int]:
        return self.db.select({field: value}, "id", fields=[]).ids


class Lance:
    """A document is deleted and then added, which is two commits and not atomic."""

    def __init__(self, folder: Path, rows: pa.Table) -> None:
        self.table = lancedb.connect(folder).create_table("rows", rows)

    def page(self, at: int) -> list[int]:
        order = [ColumnOrdering(column_name="price", ascending=False)]
        return [
            row["id"] for row in self._scan(at, ["id", *SHOWN]).order_by(order).offset(OFFSET).limit(PAGE).to_list()
        ]

    def count_by(self, at: int) -> dict[str, int]:
        return counted(self._scan(at, ["label"]).to_arrow())

    def nested(self, at: int) -> int:
        return self.table.count_rows(f"exif.camera.make = 'make-{at}' AND exif.iso >= {100 * at}")

    def update(self, at: int) -> int:
        return self.table.update(f"batch = {at}", {"flag": True}).rows_updated

    def replace(self, source: str, chunks: pa.Table) -> None:
        self.table.delete(f"source = '{source}'")
        self.table.add(chunks)

    def ids(self, field: str, value: Any) -> list[int]:
        query = self.table.search().where(f"{field} = {value!r}").select(["id"]).limit(None)
        return sorted(query.to_arrow()["id"].to_pylist())

    def _scan(self, at: int, columns: list[str]) -> Any:
        return self.table.search().where(f"bucket >= {at}").select(columns).limit(None)


class DuckLance(Lance):
    """DuckDB sorts and groups the columns that LanceDB streams."""

    def page(self, at: int) -> list[int]:
        rows = duckdb.from_arrow(self._scan(at, ["id", *SHOWN]).to_batches())
        return [row[0] for row in rows.order("price DESC").limit(PAGE, OFFSET).fetchall()]

    def count_by(self, at: int) -> dict[str, int]:
        return dict(duckdb.from_arrow(self._scan(at, ["label"]).to_batches()).aggregate("label, count(*)").fetchall())


class IndexedLance(Lance):
    """With B-trees for the selective filters. The other filters keep nearly every row."""

    def __init__(self, folder: Path, rows: pa.Table) -> None:
        super().__init__(folder, rows)
        for column in "source", "batch", "exif.camera.make":
            self.table.create_index(column, config=BTree())


class MergingLance(Lance):
    """A document is replaced in one commit, by `merge_insert`."""

    def replace(self, source: str, chunks: pa.Table) -> None:
        merge = self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        merge.when_not_matched_by_source_delete(f"source = '{source}'").execute(chunks)


CONTENDERS = {OURS: Sluice, "lancedb": MergingLance, "lancedb-btree": IndexedLance, "lancedb + duckdb": DuckLance}


def counted(rows: pa.Table) -> dict[str, int]:
    groups = rows.group_by("label").aggregate([([], "count_all")])
    return dict(zip(groups["label"].to_pylist(), groups["count_all"].to_pylist(), strict=True))


def check(name: str, task: str, got: object, want: object) -> None:
    if got != want:
        raise SystemExit(f"{task}: {name} answered {got!r:.200}, but the right answer is {want!r:.200}")


def tasks(folder: Path, count: int, dim: int) -> Figures:
    rows, dbs, load = make_rows(count, dim), dict[str, Any](), dict[str, float]()
    for name, contender in CONTENDERS.items():
        load[name] = seconds(lambda name=name, make=contender: dbs.update({name: make(folder / name, rows)}))
    figures, plain = {"Load, s": load}, rows.drop_columns("vector")

    def compare(task: str, call: Callable[[Any, int], object], right: Callable[[int], object]) -> None:
        """The databases take turns, so that a drift in the machine's speed falls on all."""
        times, answers = {name: [] for name in dbs}, list(map(right, range(CALLS)))
        for at, (name, db) in itertools.product(range(CALLS), dbs.items()):
            os.sync()  # so that one's synced commit does not wait for the files that another left unsynced
            start = time.perf_counter()
            got = call(db, at)
            times[name].append(1000 * (time.perf_counter() - start))
            check(name, task, got, answers[at])
        figures[f"{task}, ms"] = {name: statistics.median(each[1:]) for name, each in times.items()}
        figures[f"{task}, the first call, ms"] = {name: each[0] for name, each in times.items()}

    def passing(at: int) -> pa.Table:
        return plain.select(["id", *SHOWN]).filter(pc.greater_equal(plain["bucket"], at))

    def page(at: int) -> list[int]:
        kept = passing(at)
        return kept["id"].to_numpy()[np.argsort(-kept["price"].to_numpy())[OFFSET : OFFSET + PAGE]].tolist()

    def nested(at: int) -> int:
        is_make = pc.field("exif", "camera", "make") == f"make-{at}"
        return plain.filter(is_make & (pc.field("exif", "iso") >= 100 * at)).num_rows

    batches = plain["batch"].to_numpy()
    compare("A sorted page", lambda db, at: db.page(at), page)
    compare("Counts by value", lambda db, at: db.count_by(at), lambda at: counted(passing(at)))
    compare("A nested filter", lambda db, at: db.nested(at), nested)

    old = [rows.take(at * CHUNKS + np.arange(CHUNKS)) for at in range(CALLS)]  # LanceDB fails on sliced structs
    new = [chunks.set_column(0, "id", pc.add(chunks["id"], count)) for chunks in old]
    compare(f"Replace {CHUNKS} chunks", lambda db, at: db.replace(f"{at}.md", new[at]), lambda _: None)
    compare(f"Update {count // BATCHES:,} rows", lambda db, at: db.update(at), lambda at: int((batches == at).sum()))
    flagged = np.flatnonzero(batches < CALLS)
    flagged = sorted(np.where(flagged < CALLS * CHUNKS, flagged + count, flagged).tolist())
    for name, db in dbs.items():
        check(name, "The updated rows", db.ids("flag", True), flagged)
        for at, chunks in enumerate(new):
            check(name, "The new chunks", db.ids("source", f"{at}.md"), chunks["id"].to_pylist())
    return figures


def main() -> int:
    command = in_a_folder("collection_tasks", __doc__)
    command.add_argument("--dim", type=int, default=384)
    run = command.start()
    for name in run.select(["tasks"]):
        run_case(run, name, partial(tasks, count=run.scaled(1_000_000), dim=run.options.dim))
    return 0


if __name__ == "__main__":
    sys.exit(main())
