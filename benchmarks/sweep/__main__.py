"""Time every feature beside its best peer, and list the worst multiples first."""

import argparse
import sys
from pathlib import Path

import sluicedb
from benchmarks.machines import Accelerator, Host, Machine
from benchmarks.report import Report
from benchmarks.sweep import dense, features
from benchmarks.sweep.cells import cells

PEERS = {"cpu": "faiss,numpy", "cuda": "torch,faiss"}  # FlashLib compiles for each shape


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("cases", nargs="*", help="features, or parts of the names of dense searches (default: all)")
    parser.add_argument("--device", choices=list(PEERS), required=True)
    parser.add_argument("--peers", help="for dense search, separated by commas")
    parser.add_argument("--seconds", type=float, default=0.1, help="spent on each timing, beyond three calls")
    parser.add_argument("--json", type=Path, help="also write the results here, after every case")
    options = parser.parse_intermixed_args()
    machine: Machine = Host() if options.device == "cpu" else Accelerator(options.device)
    report = Report(sluicedb.Index(1, device=machine.device).device.hardware, options.json)

    for cell in cells(options.device):
        name = f"search/{cell}"
        if any(part in name for part in options.cases or [""]):
            with report.case(name, "") as result:
                dense.race(machine, cell, (options.peers or PEERS[options.device]).split(","), options.seconds, result)
    for feature in features.FEATURES[options.device]:
        if feature in (options.cases or [feature]):
            report.results += features.run(feature, options.device)
    report.results.sort(key=lambda result: result.multiple or 0)
    print(report.markdown(machine.libraries()))
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
