"""Time every feature beside its best peer, and end with a table of them all, the worst multiple first.

A feature's name runs that benchmark, and FEATURE/PART some of its cases. Other names pick among the dense searches.
"""

import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.command import Command
from benchmarks.sweep import dense, features
from benchmarks.sweep.cases import search_cases

PEERS = {"cpu": "faiss,numpy", "cuda": "torch,faiss"}  # FlashLib compiles for each shape


def main() -> int:
    command = Command("sweep", __doc__, seconds=0.1)
    command.add_argument("--peers", help="for the dense searches, separated by commas")
    command.add_argument("--real", type=Path, help="a .npy file of embeddings, as benchmarks.real_corpus makes")
    run = command.start()
    options, known = run.options, features.FEATURES[run.options.device]
    asked = [name.partition("/") for name in options.cases]
    options.cases = [head if head in known else head + slash + rest for head, slash, rest in asked]
    searches = {f"search/{case}": case for case in search_cases(options.device)}

    # The features go first, while this process holds no corpus.
    for name in run.select([*known, *searches]):
        if name == "embeddings" and not options.real:
            print(f"{name}: skipped, since --real names no file", file=sys.stderr)
            continue
        if name in known:
            features.run_feature(run, name, [rest for head, _, rest in asked if head == name])
            continue
        case = searches[name]
        case = replace(case, rows=run.scaled(case.rows, max(2000, round(3 * case.k / case.allowed))))  # to fill k
        with run.report.case(f"search/{case}", "") as result:
            dense.compare(
                run.machine, case, (options.peers or PEERS[options.device]).split(","), options.seconds, result
            )
    print(run.report.ranking(run.machine.libraries()))
    return int(run.report.failed)


if __name__ == "__main__":
    sys.exit(main())
