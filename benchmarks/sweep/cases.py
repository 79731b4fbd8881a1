"""The dense searches of the sweep."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SearchCase:
    """A corpus, and one search of it."""

    rows: int
    dim: int
    batch: int
    k: int = 10
    metric: str = "cosine"
    dtype: str = "float32"
    allowed: float = 1.0  # the share of rows that a filter lets through
    removed: float = 0.0
    foreign: bool = False  # torch queries on the CPU, and NumPy queries on a GPU

    def __str__(self) -> str:
        parts = [f"{self.rows}x{self.dim}/b{self.batch}", f"k{self.k}", self.metric, self.dtype]
        parts += [f"only{self.allowed:g}"] * (self.allowed < 1) + [f"removed{self.removed:g}"] * (self.removed > 0)
        return "-".join(parts + ["foreign"] * self.foreign)


def search_cases(device: str) -> list[SearchCase]:
    """One size is varied at a time, round a corpus that is 25 times larger on a GPU."""
    scale, dtype = (1, "float32") if device == "cpu" else (25, "float16")
    usual = SearchCase(210_000 * scale, 100, 17, dtype=dtype)
    widths = {3: 310_000, 100: 210_000, 1000: 53_000, 4096: 13_000}
    return [
        *(replace(usual, rows=n * scale, dim=dim, batch=b) for dim, n in widths.items() for b in (2, 17, 300)),
        *(replace(usual, k=k) for k in (1, 700, 50_000)),
        replace(usual, batch=2, k=50_000),
        *(replace(usual, metric=m, dtype=d) for m, d in (("dot", "float16"), ("l2", "bfloat16"), ("l2", "float32"))),
        *(replace(usual, allowed=share) for share in (0.5, 0.01, 0.0005)),
        *(replace(usual, removed=share) for share in (0.3, 0.9)),
        replace(usual, foreign=True),
        *(replace(usual, rows=1000, batch=batch) for batch in (2, 17, 300, 100_000)),
        replace(usual, rows=1000, batch=2, foreign=True),
        replace(usual, rows=1000, batch=100_000, k=1),
        replace(usual, rows=1000, dim=3, batch=100_000),
        replace(usual, rows=1000, dim=1000, batch=300),
        replace(usual, rows=20_000, batch=300, k=700),
        replace(usual, rows=50_000_000, dim=3 if device == "cpu" else 100, batch=2),
    ]
