"""The other features and interfaces: each one's own benchmark, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.command import Run
from benchmarks.report import Result

EITHER = (
    "dense", "embeddings", "ops", "scores", "joins", "kmeans", "query_filters", "products", "retrieval", "ivfpq",
    "bytes_and_bits",
)  # fmt: skip
FEATURES = {
    "cpu": (
        *EITHER,
        "faiss_module",
        "integrations",
        "cluster",
        "collection",
        "collection_search",
        "collection_tasks",
        "commands",
    ),
    "cuda": (*EITHER, "placement"),
}
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run_feature(run: Run, feature: str, cases: Sequence[str]) -> None:
    """Add the feature's results to the report, and then what its whole process took."""
    options = run.options
    with tempfile.TemporaryDirectory() as folder:
        file, start = Path(folder, "results.json"), time.perf_counter()
        command = [sys.executable, "-m", f"benchmarks.{feature}", *cases, "--json", str(file)]
        command += ["--device", options.device, "--scale", str(options.scale)]
        if options.real:
            real = ["--real", str(options.real)]
            command += {"embeddings": real[1:], "ivfpq": real, "kmeans": real, "bytes_and_bits": real}.get(feature, [])
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        results = [Result.of(found) for found in json.loads(file.read_text())["results"]] if file.exists() else []
    for result in results:
        result.case = f"{feature}/{result.case}"
        run.report.add(result)
    whole = Result(feature, "the whole process, with its peers and data")
    whole.figures = {"s": time.perf_counter() - start, "peak resident MB": usage.ru_maxrss * RSS_UNIT / 1e6}
    if status:
        whole.error = f"exit status {os.waitstatus_to_exitcode(status)}"
    run.report.add(whole)
    print(whole, file=sys.stderr)
