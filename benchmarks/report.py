"""Results: a line as each case ends, a JSON file that is always up to date, and Markdown tables at the end."""

import json
import math
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OURS = "sluicedb"
LEGEND = "Median milliseconds, and in brackets the share of checked answers that were right."


@dataclass(frozen=True)
class Timing:
    """One contender's median time in one case."""

    ms: float
    agreement: float  # the share of checked answers that were right
    peak_mb: float | None = None  # held by one call, as `Machine.peak_bytes` counts
    note: str = ""  # the setting that it was timed at, or how its time was found

    def __str__(self) -> str:
        share = "100%" if self.agreement == 1 else f"{min(self.agreement, 0.999):.1%}"
        return f"{figure(self.ms)} ({share}{'; ' * bool(self.note)}{self.note})"


@dataclass
class Result:
    """One case: a comparison of contenders' times, or figures about sluicedb alone."""

    case: str
    work: str
    timings: dict[str, Timing] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)  # the name carries the unit
    skipped: dict[str, str] = field(default_factory=dict)  # why each absent peer is absent
    error: str | None = None

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Result":
        """From an entry of a report's JSON file."""
        timings = {name: Timing(**timing) for name, timing in saved["timings"].items()}
        return cls(saved["case"], saved["work"], timings, saved["figures"], saved["skipped"], saved["error"])

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.timings if name != OURS), key=lambda n: self.timings[n].ms, default=None)

    @property
    def multiple(self) -> float | None:
        """The fastest peer's time over ours."""
        peer = self.fastest_peer
        return self.timings[peer].ms / self.timings[OURS].ms if peer and OURS in self.timings else None

    @contextmanager
    def skipping(self, name: str) -> Iterator[None]:
        """An error leaves a peer out of the comparison. One from sluicedb fails the case."""
        try:
            yield
        except Exception as error:
            if name == OURS:
                raise
            self.skipped[name] = describe(error)

    def remarks(self) -> list[str]:
        skips = [f"{peer} skipped: {why}" for peer, why in self.skipped.items()]
        return [*skips, f"FAILED: {self.error}"] if self.error else skips

    def __str__(self) -> str:
        parts = [f"{self.multiple:.2f}x"] if self.multiple else []
        parts += [f"{name} {timing}" for name, timing in self.timings.items()]
        parts += [f"{name}: {figure(value)}" for name, value in self.figures.items()]
        return f"{self.case:<17} " + "; ".join(parts + self.remarks())


class Report:
    """Progress goes to standard error, so that standard output is only the Markdown."""

    def __init__(self, hardware: str, json_path: Path | None) -> None:
        self.hardware = hardware
        self.json_path = json_path
        self.legend = LEGEND
        self.results: list[Result] = []
        self.extras: dict[str, Any] = {}  # more for the JSON file

    @contextmanager
    def case(self, name: str, work: str) -> Iterator[Result]:
        """Collect one case's result. An exception fails this case and lets the rest run."""
        result = Result(name, work)
        start = time.perf_counter()
        try:
            yield result
        except Exception as error:
            traceback.print_exc(limit=-4)
            result.error = describe(error)
        print(f"{result}  [{time.perf_counter() - start:.1f} s]", file=sys.stderr, flush=True)
        self.add(result)

    def add(self, result: Result) -> None:
        self.results.append(result)
        self.save()

    def save(self) -> None:
        if self.json_path:
            results = [asdict(each) | {"multiple": each.multiple} for each in self.results]
            saved = {"hardware": self.hardware, "results": results, **self.extras}
            self.json_path.write_text(json.dumps(saved, indent=1, default=float))

    @property
    def failed(self) -> bool:
        return any(result.error for result in self.results)

    def markdown(self, libraries: Sequence[str]) -> str:
        """Every contender's time, in the order of the cases."""
        parts = [self._heading(libraries)]
        if timed := [result for result in self.results if result.timings]:
            names = list(dict.fromkeys(name for result in timed for name in result.timings))
            rows = (
                [r.case, r.work, *(str(r.timings.get(n, "")) for n in names), f"{r.multiple:.2f}" if r.multiple else ""]
                for r in timed
            )
            parts += [self.legend, table(["Case", "Work"], [*names, "Multiple of the fastest peer"], rows)]
        return "\n\n".join([*parts, *self._others()])

    def ranking(self, libraries: Sequence[str]) -> str:
        """Ends with sluicedb beside the fastest peer of each case, the worst multiple first. Those with none follow."""
        rows = []
        for r in sorted((r for r in self.results if OURS in r.timings), key=lambda r: r.multiple or math.inf):
            pair = [r.timings[OURS], r.timings.get(r.fastest_peer or "")]
            times = [str(timing or "") for timing in pair]
            peaks = [f"{timing.peak_mb:,.2f}" if timing and timing.peak_mb is not None else "" for timing in pair]
            rows.append(
                [r.case, r.work, r.fastest_peer or "", f"{r.multiple:.2f}" if r.multiple else "", *times, *peaks]
            )
        ranked = table(["Case", "Work", "Fastest peer"], ["Multiple", OURS, "The peer", "Peak MB", "The peer's"], rows)
        memory = "Peak MB is what one call allocates through Python, NumPy or torch, and so leaves out Faiss's own."
        return "\n\n".join([self._heading(libraries), *self._others(), f"{LEGEND} {memory}", ranked])

    def _heading(self, libraries: Sequence[str]) -> str:
        return f"Hardware: {self.hardware}. Libraries: {', '.join(libraries)}."

    def _others(self) -> Iterator[str]:
        if figures := [[r.case, r.work, name, figure(x)] for r in self.results for name, x in r.figures.items()]:
            yield table(["Case", "Work", "Figure"], ["Value"], figures)
        if remarks := [f"- {result.case}: {remark}" for result in self.results for remark in result.remarks()]:
            yield "\n".join(remarks)


def table(text_columns: Sequence[str], number_columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(text_columns) + ["--:"] * len(number_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in [[*text_columns, *number_columns], rule, *rows])


def figure(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
