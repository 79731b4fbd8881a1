"""Run doctor's checks, some tests or a script on an emulated target.

    python -m emulation gfx942 doctor                 every check
    python -m emulation gfx1151 doctor topk "l2, "    those whose names contain any of these
    python -m emulation arm pytest tests/ops -k topk
    python -m emulation windows script.py ARGUMENTS

An AMD GPU is the device "interpreter". On the other targets the device is "cpu".
"""

import argparse
import os
import shutil
import subprocess
import sys

from emulation import amd, arm, windows
from emulation.packages import ROOT


def python_for(target: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that start a target's Python, which is set up if need be."""
    if target == "windows":
        return windows.python()
    if target in arm.PROCESSORS:
        return arm.python(target)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")
    return [sys.executable], environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m emulation", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=[*amd.FAMILIES, *arm.PROCESSORS, "windows"])
    parser.add_argument("job", help="doctor, pytest, or the path of a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    python, environment = python_for(given.target)
    command = [*python, "-u", "-X", "faulthandler", "-m", "emulation.jobs", given.target, given.job, *given.arguments]
    if given.target != "windows":
        os.execve(command[0], command, environment)

    # Python does not start under Wine with some kinds of file for its streams, so it gets pipes.
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, bufsize=0, env=environment, **streams) as process:
        process.stdin.close()
        shutil.copyfileobj(process.stdout, open(sys.stdout.fileno(), "wb", buffering=0, closefd=False))  # noqa: SIM115
    return process.returncode


sys.exit(main())
