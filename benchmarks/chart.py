"""Draw a chart from the JSON files of `benchmarks.embeddings`, with a panel for each device and corpus.

By default it is the README's. With --recall, it shows the throughput of the approximate indexes at each recall.
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.embeddings.approximate import APPROXIMATE, RECALL
from benchmarks.embeddings.scans import SCANS
from benchmarks.report import OURS, Result, figure

CASES = ("large", "b64", "b1")
KINDS = {  # each kind of contender, with its colour and its members
    "sluicedb, exact": ("#0b6e99", {OURS}),
    f"the fastest approximate index at recall {RECALL}": ("#c9784a", set().union(*APPROXIMATE.values())),
    "the fastest full scan": ("#8c8c8c", set().union(*SCANS.values())),
}
NAMES = {
    "cagra": "CAGRA",
    "cuvs": "cuVS",
    "faiss": "Faiss",
    "fastscan": "Faiss fast scan",
    "flashlib": "FlashLib",
    "hnsw": "Faiss HNSW",
    "numpy": "NumPy",
    "scann": "ScaNN",
}
COLOURS = {OURS: "#0b6e99", "cagra": "#c9784a", "scann": "#c9784a", "fastscan": "#8c8c8c", "hnsw": "#5b8c3e"}
TICKS = (0.95, 0.98, 0.99, 0.995)
BAR = 1 / (len(KINDS) + 1)


def read(files: list[Path]) -> dict[str, dict[str, list[Result]]]:
    """The results to draw, by hardware and then by corpus."""
    panels: dict[str, dict[str, list[Result]]] = {}
    for file in files:
        run = json.loads(file.read_text())
        for result in map(Result.of, run["results"]):
            corpus, _, case = result.case.partition("/")
            if case in CASES and OURS in result.timings:
                panels.setdefault(run["hardware"], {}).setdefault(corpus, []).append(result)
    return panels


def draw_panel(axes: Axes, title: str, results: list[Result]) -> None:
    for place, (kind, (colour, members)) in enumerate(KINDS.items()):
        for group, result in enumerate(results):
            times = {name: timing.ms for name, timing in result.timings.items() if name in members}
            if name := min(times, key=times.get, default=None):
                speed = result.timings[OURS].ms / times[name]
                bar = axes.barh(group + (place - 1) * BAR, speed, 0.9 * BAR, color=colour, label=kind)
                axes.bar_label(bar, [f"{NAMES.get(name, name)}, {figure(times[name])} ms"], padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), [r.work.partition("; ")[2].rpartition(",")[0] for r in results], fontsize=9)
    axes.set_title(f"{title}: {results[0].work.partition(';')[0]}", fontsize=9, loc="left")
    axes.set(xmargin=0.55, xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(panels: dict[str, dict[str, list[Result]]], out: Path) -> None:
    columns = max(map(len, panels.values()))
    chart = Figure(figsize=(max(8, 4 * columns), 2.6 * len(panels) + 0.6), layout="constrained")
    for line, (hardware, corpora) in zip(
        chart.subfigures(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        line.suptitle(hardware, fontsize=10, weight="bold")
        for column, (corpus, results) in enumerate(corpora.items(), 1):
            draw_panel(line.add_subplot(1, columns, column), corpus, results)
    bars = {bar.get_label(): bar for axes in chart.axes for bar in axes.containers}
    title = "Queries a second on real embeddings, k=10. Longer is faster."
    chart.legend(bars.values(), bars, title=title, frameon=False, fontsize=9, ncols=3, loc="outside lower center")
    save(chart, out)


def draw_curves(files: list[Path], out: Path) -> None:
    runs = [run for run in (json.loads(file.read_text()) for file in files) if run.get("curves")]
    columns = max(len(run["curves"]) for run in runs)
    chart = Figure(figsize=(max(8, 4 * columns), 3 * len(runs)), layout="constrained")
    for line, run in zip(chart.subfigures(len(runs), squeeze=False).flat, runs, strict=True):
        line.suptitle(run["hardware"], fontsize=10, weight="bold")
        for column, (corpus, curves) in enumerate(sorted(run["curves"].items()), 1):
            axes = line.add_subplot(1, columns, column, xscale="logit", yscale="log", xlim=(0.92, 0.997))
            for name, points in curves.items():
                measured = [point for point in points if point[0] < 1]
                axes.plot(*zip(*measured, strict=True), ".-", color=COLOURS[name], label=NAMES.get(name, name))
            axes.set_xticks(TICKS, map(str, TICKS))
            axes.set_xticks([], minor=True)
            axes.set(title=corpus, xlabel="Measured recall, k=10", ylabel="Queries a second" * (column == 1))
            axes.legend(frameon=False, fontsize=8)
    save(chart, out)


def save(chart: Figure, out: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        chart.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--recall", action="store_true")
    parser.add_argument("--out", type=Path, help="default: docs/speed.svg, or docs/recall.svg")
    options = parser.parse_args()
    if options.recall:
        draw_curves(options.files, options.out or Path("docs/recall.svg"))
    elif found := read(options.files):
        draw(found, options.out or Path("docs/speed.svg"))
    else:
        parser.error(f"these files have no time for sluicedb in any of the cases {', '.join(CASES)}")
