"""The other features and interfaces: each one's own benchmark, in a process of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import Result, Timing

EITHER = ("ops", "scores", "joins", "products", "retrieval", "ivfpq")  # these take --device
FEATURES = {
    "cpu": (*EITHER, "faiss_module", "integrations", "cluster", "collection", "collection_search", "commands"),
    "cuda": (*EITHER, "placement"),
}
IN_A_FOLDER = ("collection", "collection_search")  # these print tables of their own


def run(feature: str, device: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        options = [folder] if feature in IN_A_FOLDER else ["--json", str(file)]
        options += ["--device", device] if feature in EITHER else []
        output = None if feature in IN_A_FOLDER else subprocess.DEVNULL
        status = subprocess.run([sys.executable, "-m", f"benchmarks.{feature}", *options], stdout=output).returncode
        for found in json.loads(file.read_text())["results"] if file.exists() else []:
            timings = {name: Timing(**timing) for name, timing in found["timings"].items()}
            yield Result(f"{feature}/{found['case']}", found["work"], timings, found["figures"], found["skipped"])
    if status:
        yield Result(feature, "", error=f"exit status {status}")
