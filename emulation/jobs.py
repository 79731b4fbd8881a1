"""What `python -m emulation` runs in a target's own Python."""

import gc
import platform
import runpy
import sys
import time
from collections.abc import Sequence

from emulation import amd


def run_doctor(target: str, device: str, wanted: Sequence[str]) -> int:
    """Run the checks whose names contain any of `wanted`, or all of them. Returns the exit status."""
    from sluicedb.backends import choose
    from sluicedb.selfcheck import dense, doctor

    doctor.ROWS = dense.QUICK_ROWS  # half as many, as every row costs emulated time
    backend = choose(device)[0]
    if device == "interpreter":
        backend.name = target  # some checks shrink for the interpreter
    else:
        print(f"{target}: {platform.system()} on {platform.machine()}, {backend.hardware}")
    results, start = [], time.monotonic()
    for check in doctor.run(device, wanted or [""]):
        results.append(check.passed)
        line = f"{check.name}: {check.detail}" if check.detail else check.name
        print(f"{target} {time.monotonic() - start:4.0f} s {'pass' if check.passed else 'FAIL'} {line}")
    print(f"{target}: {sum(results)} of {len(results)} checks passed")
    return 0 if results and all(results) else 1


def main(target: str, job: str, *arguments: str) -> int:
    device = "interpreter" if target in amd.FAMILIES else "cpu"
    if device == "interpreter":
        from emulation.amd.device import install

        install(target)
    if job == "doctor":
        return run_doctor(target, device, arguments)
    if job == "pytest":
        import pytest

        return pytest.main([*arguments, *(["--device", device] if device == "interpreter" else [])])
    sys.argv = [job, *arguments]
    runpy.run_path(job, run_name="__main__")
    return 0


if __name__ == "__main__":
    gc.set_threshold(50_000)  # imports and the compilers make millions of objects, and little garbage
    sys.exit(main(*sys.argv[1:]))
