"""Each database behind the same few calls, in its embedded mode. Searches return ids and metadata, but no vectors."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import sluicedb

BUCKETS = 10_000


class Data(NamedTuple):
    """The rows that every database is given."""

    vectors: NDArray[np.float32]
    metadata: Any  # an Arrow table; ids are row numbers

    def row(self, at: int) -> dict[str, Any]:
        return dict(self.metadata.slice(at, 1).to_pylist()[0])


Span = tuple[int, int] | None  # a filter: the buckets from the first up to the second


class Sluice:
    """A sluicedb collection."""

    def __init__(self, folder: Path) -> None:
        self.db = sluicedb.open(folder, device="cpu")

    def load(self, data: Data) -> None:
        self.db.add(np.arange(len(data.vectors)), data.vectors, data.metadata)

    def search(self, query: NDArray[Any], k: int, span: Span) -> list[int]:
        found = self.db.search(query, k, where=span and {"bucket": {"$gte": span[0], "$lt": span[1]}})
        return [name for name, _ in zip(found.ids, found.metadata, strict=True)]

    def upsert(self, name: int, vector: NDArray[Any], row: dict[str, Any]) -> None:
        self.db.upsert(name, vector, row)


class Lance:
    """Flat search. The rows have unit length, so it may use the dot product, which is less work than cosine."""

    def __init__(self, folder: Path) -> None:
        import lancedb

        self.db = lancedb.connect(folder)
        self.table: Any = self.db.open_table("rows") if (folder / "rows.lance").exists() else None

    def load(self, data: Data) -> None:
        vectors = pa.FixedSizeListArray.from_arrays(data.vectors.reshape(-1), data.vectors.shape[1])
        table = data.metadata.append_column("id", [np.arange(len(vectors))]).append_column("vector", [vectors])
        self.table = self.db.create_table("rows", table)

    def search(self, query: NDArray[Any], k: int, span: Span) -> list[int]:
        search = self.table.search(query).distance_type("dot").limit(k)
        search = search.select([*(name for name in self.table.schema.names if name != "vector"), "_distance"])
        if span:
            search = search.where(f"bucket >= {span[0]} AND bucket < {span[1]}", prefilter=True)
        return [row["id"] for row in search.to_list()]

    def upsert(self, name: int, vector: NDArray[Any], row: dict[str, Any]) -> None:
        rows = pa.Table.from_pylist([{**row, "id": name, "vector": vector}], self.table.schema)
        self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(rows)


class IndexedLance(Lance):
    """With B-trees on the id and on the filter's field."""

    def load(self, data: Data) -> None:
        super().load(data)
        for column in "id", "bucket":
            self.table.create_scalar_index(column)


class SqliteVec:
    """A vec0 table with the filter's field as a metadata column, through APSW, with synced commits."""

    def __init__(self, folder: Path) -> None:
        import apsw
        import sqlite_vec

        folder.mkdir(exist_ok=True)
        self.db = apsw.Connection(str(folder / "rows.sqlite"))
        self.db.enable_load_extension(True)
        self.db.load_extension(sqlite_vec.loadable_path())
        self.db.execute("PRAGMA synchronous = FULL; PRAGMA mmap_size = 4000000000").fetchall()

    def load(self, data: Data) -> None:
        columns = f"vector float[{data.vectors.shape[1]}], bucket integer, +price float, +label text, +flag integer"
        self.db.execute(f"CREATE VIRTUAL TABLE rows USING vec0({columns}, +year integer)")
        rows = zip(*(column.to_pylist() for column in data.metadata.columns), strict=True)
        with self.db:
            self.db.executemany(self._insert, ((at, data.vectors[at].tobytes(), *row) for at, row in enumerate(rows)))
        self.db.execute("PRAGMA journal_mode = WAL").fetchall()

    def search(self, query: NDArray[Any], k: int, span: Span) -> list[int]:
        select = "SELECT rowid, distance, bucket, price, label, flag, year FROM rows WHERE vector MATCH ? AND k = ?"
        where = " AND bucket >= ? AND bucket < ?" if span else ""
        return [row[0] for row in self.db.execute(select + where, (query.tobytes(), k, *(span or ())))]

    def upsert(self, name: int, vector: NDArray[Any], row: dict[str, Any]) -> None:
        with self.db:
            self.db.execute("DELETE FROM rows WHERE rowid = ?", (name,))
            self.db.execute(self._insert, (name, vector.tobytes(), *row.values()))

    _insert = "INSERT INTO rows (rowid, vector, bucket, price, label, flag, year) VALUES (?, ?, ?, ?, ?, ?, ?)"


CONTENDERS: dict[str, Any] = {
    "sluicedb": Sluice,
    "lancedb": Lance,
    "lancedb-btree": IndexedLance,
    "sqlite-vec": SqliteVec,
}
