"""Draw the README's chart from the JSON files of `benchmarks.dense`, a panel for each."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import OURS, figure

BATCHES = ("b1", "b64", "b1024")
COLOURS = {OURS: "#0b6e99", "torch": "#c9784a", "numpy": "#c9784a", "flashlib": "#8c8c8c", "faiss": "#b9a44c"}
NAMES = {"flashlib": "FlashLib", "faiss": "Faiss", "numpy": "NumPy"}


def draw(files: list[Path], out: Path) -> None:
    chart = Figure(figsize=(5 * len(files), 3.6), layout="constrained")
    for axes, file in zip(chart.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        run = json.loads(file.read_text())
        data = run["results"][0]["case"].partition("/")[0]
        results = [result for batch in BATCHES for result in run["results"] if result["case"] == f"{data}/{batch}"]
        names = list(results[0]["timings"])
        for place, name in enumerate(names):
            times = [result["timings"][name]["ms"] for result in results]
            speeds = [
                min(t["ms"] for n, t in r["timings"].items() if n != OURS) / ms
                for r, ms in zip(results, times, strict=True)
            ]
            at = [group + place / (len(names) + 1) for group in range(len(results))]
            bars = axes.barh(at, speeds, 0.9 / (len(names) + 1), color=COLOURS[name], label=NAMES.get(name, name))
            axes.bar_label(bars, [f" {figure(ms)} ms" for ms in times], fontsize=8)
        middle = (len(names) - 1) / 2 / (len(names) + 1)
        axes.set_yticks([group + middle for group in range(len(results))], [f"batch {b[1:]}" for b in BATCHES])
        axes.set_title(f"{run['hardware']}\n{results[0]['work'].partition(';')[0]}", fontsize=9)
        axes.set(xlabel="speed, as a multiple of the fastest peer's", xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8, ncols=len(names), loc="upper center", bbox_to_anchor=(0.5, -0.18))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        chart.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/speed.svg"))
    options = parser.parse_args()
    draw(options.files, options.out)
