"""What is measured, and on which rows. A case is named for its file and its work, such as `dict384/b64`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from benchmarks.machines import Array, Machine

HELD_OUT = 10_000  # the first rows of a file are its queries
FEWEST_ROWS = 2000
K = 10
RECALLS = (0.95, 0.99)
LARGE_BATCH = {"cuda": 10_000, "cpu": 2000}
SHORT_BATCH = 1000
SINGLE_QUERIES = 1000
CHUNK = 2**16  # rows that one thread widens at a time

Source = Literal["held out", "short", "rows"]


@dataclass(frozen=True)
class Case:
    """Searches of the first `count` queries from `source`, `batch` at a time."""

    name: str
    source: Source
    count: int
    batch: int
    k: int = K
    recall: float | None = None  # at which sluicedb too is timed. Without one, it is exact

    @property
    def headline(self) -> bool:
        """Whether the approximate indexes take part. The other exact cases are beside the fastest full scan."""
        return self.source == "held out" and self.k == K

    @property
    def work(self) -> str:
        at = f", recall {self.recall}" if self.recall else ""
        if self.source == "rows":
            return f"knn_graph({K}){at}"
        return f"batch {self.batch:,}{' of short questions' * (self.source == 'short')}, k={self.k}{at}"


def cases(device: str) -> list[Case]:
    large = LARGE_BATCH[device]
    return [
        Case("large", "held out", large, large),
        Case("b64", "held out", large, 64),
        Case("b1", "held out", SINGLE_QUERIES, 1),
        Case("short", "short", SHORT_BATCH, SHORT_BATCH),
        Case("k100", "held out", large, large, 100),
        Case("graph", "rows", large, large, K + 1),  # a search for a row also finds the row itself
        *(Case(f"large@{recall}", "held out", large, large, recall=recall) for recall in RECALLS),
        *(Case(f"b1@{recall}", "held out", SINGLE_QUERIES, 1, recall=recall) for recall in RECALLS),
        Case(f"graph@{RECALLS[0]}", "rows", large, large, K + 1, RECALLS[0]),
    ]


def short_file(path: Path) -> Path:
    return path.with_name(f"{path.stem}-short.npy")


def open_rows(path: Path) -> NDArray[np.float16]:
    """Map a file of embeddings, having checked that it is of the kind that `benchmarks.real_corpus` writes."""
    values = np.load(path, mmap_mode="r")
    if values.ndim != 2 or values.dtype != np.float16 or len(values) < HELD_OUT + FEWEST_ROWS:
        raise ValueError(
            f"it holds {values.dtype} of shape {values.shape}, not {HELD_OUT + FEWEST_ROWS:,} or more float16 rows"
        )
    if not np.allclose(np.linalg.norm(values[:FEWEST_ROWS].astype(np.float32), axis=1), 1, atol=0.01):
        raise ValueError("its rows are not of unit length, so the contenders' metrics would rank them differently")
    return values


class Embeddings:
    """One file's rows, on the machine that searches them, and its queries, on the host."""

    def __init__(self, machine: Machine, path: Path, rows: int) -> None:
        values, large = open_rows(path), LARGE_BATCH[machine.device]
        self.stored = values[HELD_OUT : HELD_OUT + rows]
        self.rows = place(machine, self.stored)
        sources = {"held out": values[:large], "rows": self.stored[:large]}
        if short_file(path).exists():
            sources["short"] = np.load(short_file(path))[:SHORT_BATCH]
        self.queries = {source: np.asarray(queries, np.float32) for source, queries in sources.items()}

    def __str__(self) -> str:
        count, dim = self.rows.shape
        return f"{count:,} x {dim} {str(self.rows.dtype).removeprefix('torch.')}"


def place(machine: Machine, stored: NDArray[Any]) -> Array:
    """The rows as float16 on a GPU, or as float32 on the CPU."""
    if machine.device != "cpu":
        return machine.xp.asarray(np.array(stored), device=machine.device)
    rows = np.empty(stored.shape, np.float32)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda at: np.copyto(rows[at : at + CHUNK], stored[at : at + CHUNK]), range(0, len(rows), CHUNK)))
    return rows
