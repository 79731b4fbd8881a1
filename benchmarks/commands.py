"""Time from process start to first answer on the CPU, and `sluicedb knn`, beside scripts that use Faiss."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sluicedb
from benchmarks.report import OURS, Report, Timing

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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    report = Report(HARDWARE, parser.parse_args().json)
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        np.save(folder / "rows.npy", rng.standard_normal((10_000, 384), np.float32))
        with report.case("first answer", "10,000 x 384 from a .npy file") as result:
            result.figures["cold caches, ms"] = milliseconds(folder, ["-c", OUR_ANSWER], 1, NUMBA_CACHE_DIR=name)
            result.timings[OURS] = Timing(milliseconds(folder, ["-c", OUR_ANSWER], NUMBA_CACHE_DIR=name), 1.0)
            result.timings["faiss"] = Timing(milliseconds(folder, ["-c", FAISS_ANSWER]), 1.0)
        for count in (3000, 47_000):
            np.save(folder / "rows.npy", rng.standard_normal((count, 200), np.float32))
            with report.case(f"knn/{count}", f"{count:,} x 200, each row a query") as result:
                ours = milliseconds(folder, ["-m", "sluicedb", "knn", "rows.npy", "rows.npy", "--output", "ours.npz"])
                theirs = milliseconds(folder, ["-c", FAISS_GRAPH])
                same = np.sort(np.load(folder / "ours.npz")["ids"]) == np.sort(np.load(folder / "theirs.npy"))
                if (agreement := same.all(1).mean()) < 0.99:
                    raise AssertionError(f"only {agreement:.0%} of the answers are the same as Faiss's")
                result.timings = {OURS: Timing(ours, 1.0), "faiss": Timing(theirs, agreement)}
    print(report.markdown([f"NumPy {np.__version__}"]))
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
