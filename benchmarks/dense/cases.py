"""What is measured. A case is named for its data set and its work, such as `10m/b64-k100`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Search:
    """A batch of queries, each for k hits."""

    batch: int
    k: int = 10

    def __str__(self) -> str:
        return f"b{self.batch}" if self.k == 10 else f"b{self.batch}-k{self.k}"


Work: TypeAlias = Search | Literal["build", "add", "memory"]


@dataclass(frozen=True)
class DataSet:
    """How to make a corpus, and what to measure on it."""

    name: str
    kind: Literal["Gaussian", "unprunable"]
    rows: int
    dim: int
    dtype: str
    work: Sequence[Work]

    def case(self, work: Work) -> str:
        return f"{self.name}/{work}"

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.dim} {self.dtype}, {self.kind}"


ONE = [Search(1)]
TWO = [Search(1), Search(64)]
THREE = [Search(1), Search(64), Search(1024)]
LARGE_K = [Search(64, 100), Search(64, 1024)]
MAINTENANCE: list[Work] = ["build", "add", "memory"]

DATA_SETS = {
    "cuda": [
        DataSet(
            "10m", "Gaussian", 10_000_000, 384, "float16", [*map(Search, (1, 8, 64, 1024)), *LARGE_K, *MAINTENANCE]
        ),
        DataSet("1m", "Gaussian", 1_000_000, 384, "float16", ONE),
        DataSet("100k", "Gaussian", 100_000, 384, "float16", ONE),
        DataSet("768d", "Gaussian", 4_600_000, 768, "float16", TWO),
        DataSet("1536d", "Gaussian", 2_300_000, 1536, "float16", TWO),
        DataSet("unprunable", "unprunable", 2_000_000, 384, "float16", THREE),
    ],
    "cpu": [
        DataSet("1m", "Gaussian", 1_000_000, 384, "float32", [*THREE, *MAINTENANCE]),
        DataSet("10k", "Gaussian", 10_000, 384, "float32", ONE),
        DataSet("unprunable", "unprunable", 1_000_000, 384, "float32", THREE),
    ],
}


def names(data_sets: Sequence[DataSet]) -> list[str]:
    return [data.case(work) for data in data_sets for work in data.work]
