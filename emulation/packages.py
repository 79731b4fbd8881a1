"""Where the emulated systems are kept, and the wheels that their Pythons need."""

import os
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

ROOT = Path(__file__).parents[1]
HOME = Path(os.environ.get("SLUICEDB_EMULATION") or Path.home() / ".cache" / "sluicedb-emulation")
PYTHON_VERSION = "3.11"
TEST_PACKAGES = ("hypothesis", "pytest", "pytest-timeout")


def set_up_once(folder: Path, set_up: Callable[[], None]) -> None:
    """Call `set_up` to fill a folder, unless an earlier call has finished."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "ready").exists():
            print(f"Setting up {folder}", file=sys.stderr)
            set_up()
            (folder / "ready").touch()


def install_wheels(folder: Path, platforms: Iterable[str], *more: str) -> None:
    """Install the package's dependencies and pytest, as built for another platform, unless those are there already."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *TEST_PACKAGES, *more]
    record = folder / "requirements.txt"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if record.exists() and record.read_text().split("\n") == requirements:
            return
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-compile", "--target", folder]
        command += ["--no-warn-conflicts", "--only-binary=:all:", f"--python-version={PYTHON_VERSION}"]
        subprocess.run([*command, *(f"--platform={name}" for name in platforms), *requirements], check=True)
        record.write_text("\n".join(requirements))
