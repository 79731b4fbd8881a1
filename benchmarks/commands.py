"""Time from process start to first answer on the CPU, and `sluicedb knn`, beside scripts that use Faiss."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sluicedb
from benchmarks.command import Command
from benchmarks.report import OURS, Result, Timing

HARDWARE = sluicedb.Index(1, device="cpu").device.hardware
LOAD = "import numpy as np; x = np.load('rows.npy'); "
OUR_ANSWER = LOAD + "import sluicedb; assert sluicedb.Index.build(x, device='cpu').search(x[7]).ids[0] == 7"
FAISS = LOAD + "import faiss; faiss.normalize_L2(x); index = faiss.IndexFlatIP(x.shape[1]); index.add(x); "
FAISS_ANSWER = FAISS + "assert index.search(x[7:8], 10)[1][0, 0] == 7"
FAISS_GRAPH = FAISS + "np.save('theirs.npy', index.search(x, 10)[1])"


def milliseconds(folder: Path, arguments: list[str], times: int = 3, **variables: str) -> float:
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        environment = {"OPENBLAS_CORETYPE": "SkylakeX"} if "avx512" in HARDWARE else {}
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=folder, env=os.environ | environment | variables, check=True, capture_output=True)
        taken.append(time.perf_counter() - start)
    return 1000 * statistics.median(taken)


def first_answer(folder: Path, result: Result) -> None:
    cache = {"NUMBA_CACHE_DIR": str(folder)}
    result.figures["cold caches, ms"] = milliseconds(folder, ["-c", OUR_ANSWER], 1, **cache)
    result.timings[OURS] = Timing(milliseconds(folder, ["-c", OUR_ANSWER], 3, **cache), 1.0)
    result.timings["faiss"] = Timing(milliseconds(folder, ["-c", FAISS_ANSWER]), 1.0)


def knn(folder: Path, result: Result) -> None:
    ours = milliseconds(folder, ["-m", "sluicedb", "knn", "rows.npy", "rows.npy", "--output", "ours.npz"])
    theirs = milliseconds(folder, ["-c", FAISS_GRAPH])
    same = np.sort(np.load(folder / "ours.npz")["ids"]) == np.sort(np.load(folder / "theirs.npy"))
    if (agreement := same.all(1).mean()) < 0.99:
        raise AssertionError(f"only {agreement:.0%} of the answers are the same as Faiss's")
    result.timings = {OURS: Timing(ours, 1.0), "faiss": Timing(theirs, agreement)}


CASES = {
    "first-answer": (first_answer, 10_000, 384, "one query"),
    "knn/3000": (knn, 3000, 200, "each row a query"),
    "knn/47000": (knn, 47_000, 200, "each row a query"),
}


def main() -> int:
    run = Command("commands", __doc__, devices=["cpu"]).start()
    for name in run.select(CASES):
        compare, rows, dim, work = CASES[name]
        shape = run.scaled(rows), dim
        with (
            tempfile.TemporaryDirectory() as folder,
            run.report.case(name, f"{shape[0]:,} x {dim} from a .npy file, {work}") as result,
        ):
            np.save(Path(folder, "rows.npy"), run.machine.normal(*shape, 0))
            compare(Path(folder), result)
    return run.finish([f"NumPy {np.__version__}"])


if __name__ == "__main__":
    sys.exit(main())
