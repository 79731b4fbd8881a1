"""What a collection's reads return. Each holds its own copy of the rows, and makes lists or tables when asked."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sluicedb.core import memory
from sluicedb.core.tables import AS_ARROW, Tabular
from sluicedb.core.versioned import lazy
from sluicedb.store.query.columns import Columns
from sluicedb.store.schema.fields import ID, SPARSE, TEXT
from sluicedb.store.schema.kinds import ArrowTable, Column

CLASH_PREFIX = "metadata."
ROW_COLUMNS = ("id", "vector", "text", "sparse")


class Records(Tabular):
    """Stored rows: `ids`, `vectors` as stored, and lists of `metadata`, `text` and `sparse`."""

    def __init__(self, columns: Columns, vectors: NDArray[Any] | None) -> None:
        self._columns = columns
        self.vectors: Any = vectors  # None in a collection that has none

    @lazy
    def ids(self) -> list[Any]:
        return self._columns.listed(ID)

    @lazy
    def metadata(self) -> list[dict[str, Any]]:
        return self._columns.dicts()

    @lazy
    def text(self) -> list[str | None]:
        return self._columns.listed(TEXT)

    @lazy
    def sparse(self) -> list[dict[int, float]]:
        """Each row's weights by index."""
        rows = self._columns.listed(SPARSE)
        return [dict(zip(row["indices"], row["values"], strict=True)) if row else {} for row in rows]

    def to_arrow(self) -> ArrowTable:
        """`id`, those of `vector`, `text` and `sparse` that the collection has, then the fields."""
        columns = self._columns.arrow()
        own = {"id": columns.pop(ID)}
        if self.vectors is not None:  # Arrow has no bfloat16
            if self.vectors.dtype not in (np.float16, np.float32):
                memory.require(4 * self.vectors.size, "the vectors as float32", memory.FEWER_ROWS)
            values = self.vectors if self.vectors.dtype == np.float16 else self.vectors.astype(np.float32, copy=False)
            own["vector"] = pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), max(1, values.shape[1]))
        return _flat(own, columns, ROW_COLUMNS)

    def as_batch(self) -> tuple[Any, ...]:
        """The arguments of an `add` of these rows."""
        columns = self._columns.arrow()
        return self.ids, self.vectors, self.metadata, columns.get(TEXT), columns.get(SPARSE)

    def __len__(self) -> int:
        return self._columns.count

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} rows>"


class Found(Tabular):
    """Hits, best first. `ids`, `scores`, `metadata` and `text` are lists for one query, lists of lists for a batch."""

    def __init__(
        self, columns: Columns, scores: NDArray[np.float32], queries: NDArray[np.int64], batch: int, single: bool
    ) -> None:
        self._columns, self._scores, self._queries = columns, scores, queries
        self._batch, self._single = batch, single

    @lazy
    def ids(self) -> list[Any]:
        return self._by_query(self._columns.listed(ID))

    @lazy
    def scores(self) -> list[Any]:
        memory.require(48 * len(self._scores), "a list of scores", AS_ARROW)
        return self._by_query(self._scores.tolist())

    @lazy
    def metadata(self) -> list[Any]:
        return self._by_query(self._columns.dicts())

    @lazy
    def text(self) -> list[Any]:
        return self._by_query(self._columns.listed(TEXT))

    def to_arrow(self) -> ArrowTable:
        """A row for each hit: `query` (its place in the batch), `id`, `score` and any `text`, then the fields."""
        columns = self._columns.arrow()
        return _flat({"query": self._queries, "id": columns.pop(ID), "score": self._scores}, columns)

    def __len__(self) -> int:
        return len(self._scores) if self._single else self._batch

    def __repr__(self) -> str:
        if self._single and len(self._scores) <= 20:
            return f"Found(ids={self.ids}, scores={self.scores})"
        return f"<Found: {len(self._scores):,} hits for {self._batch:,} queries>"

    def _by_query(self, values: list[Any]) -> list[Any]:
        if self._single:
            return values
        memory.require(8 * len(values) + 128 * self._batch, "a list for each query", AS_ARROW)
        ends = self._queries.searchsorted(np.arange(self._batch + 1)).tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(ends)]


@dataclass(frozen=True)
class Info:
    """A collection at one moment. None stands for what the first write will settle."""

    rows: int
    dim: int | None  # 0 if rows have no vectors
    metric: str
    dtype: str | None
    ids: str | None  # "integer" or "text"
    fields: dict[str, str]
    text: bool
    sparse: bool
    stemmer: str | None
    model: str | None
    index: dict[str, Any] | None  # the sizes and settings of what `create_index` made
    segments: int
    logged_rows: int  # not yet in a segment
    dead_rows: int  # deleted or replaced, but still on disk
    bytes: int
    format: int


def _flat(own: dict[str, Any], columns: dict[str, Column], reserved: Iterable[str] = ()) -> ArrowTable:
    """A field that has the name of one of our columns, or a reserved one, gets a prefix."""
    table = dict(own)
    for name, values in columns.items():
        while name in table or name in reserved:
            name = CLASH_PREFIX + name
        table[name.removeprefix("$")] = values
    return pa.table(table)
