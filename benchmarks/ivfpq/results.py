"""Tables and a plot of the measurements."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.ivfpq.contenders import EXACT, OURS, REFINED
from benchmarks.report import Result, Timing, figure, table

PROBES = 32  # in the tables


class Point(NamedTuple):
    """One measurement of one contender."""

    data: str
    contender: str
    batch: int  # 0 for a build
    probes: int
    ms: float
    recall: float
    peak_mb: float | None = None


def comparisons(points: Sequence[Point]) -> list[Result]:
    """For the sweep: codes against the peers' codes, with recall as the share that was right."""
    found: dict[tuple[str, int], Result] = {}
    for point in (point for point in points if point.probes in (0, PROBES)):
        name = f"{point.data.partition(',')[0]}/{f'b{point.batch}' if point.batch else 'build'}"
        result = found.setdefault((point.data, point.batch), Result(name, point.data))
        if point.contender in (EXACT, REFINED):
            result.figures[f"{point.contender}, ms"] = point.ms
        else:
            result.timings[point.contender] = Timing(point.ms, point.recall if point.batch else 1, point.peak_mb)
    return list(found.values())


def markdown(points: Sequence[Point]) -> str:
    """For each contender, its time and, in brackets, that over ours."""
    shown = [point for point in points if point.probes in (0, PROBES)]
    ours = {(point.data, point.batch): point.ms for point in shown if point.contender == OURS}
    batches = sorted({point.batch for point in shown}, key=lambda batch: (not batch, -batch))
    rows = []
    for data, name in dict.fromkeys((point.data, point.contender) for point in shown):
        own = {point.batch: point for point in shown if (point.data, point.contender) == (data, name)}
        cells = {
            batch: figure(point.ms) + ("" if name == OURS else f" ({point.ms / ours[data, batch]:.1f})")
            for batch, point in own.items()
        }
        rows.append([data, name, f"{own[max(own)].recall:.3f}", *(cells.get(batch, "") for batch in batches)])
    return table(["Data", "Index"], ["Recall", *(f"Batch {batch:,}" if batch else "Build" for batch in batches)], rows)


def plot(panels: Mapping[str, Sequence[Point]], path: Path) -> None:
    """Throughput in the largest batch against recall, with a panel for each title."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    drawing, colours = Figure(figsize=(4.2 * len(panels), 3.6), layout="constrained"), {}
    for axes, (title, points) in zip(drawing.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        batch = max(point.batch for point in points)
        for name in dict.fromkeys(point.contender for point in points):
            curve = [(p.recall, 1000 * batch / p.ms) for p in points if (p.contender, p.batch) == (name, batch)]
            colour = colours.setdefault(name, f"C{len(colours)}")
            style = {"marker": "*", "markersize": 11, "linestyle": ""} if name == EXACT else {"marker": "."}
            axes.plot(*zip(*curve, strict=True), color=colour, label=name, **style)
        axes.set_title(title, fontsize="medium")
        axes.set(xlabel="Recall of the best 10", ylabel="Queries a second", yscale="log")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sluicedb"}):
        drawing.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
