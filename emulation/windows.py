"""conda-forge's Windows Python with PyPI's Windows wheels, under Wine."""

import os
import shutil
import subprocess
from pathlib import Path

from emulation.packages import HOME, PYTHON_VERSION, ROOT, install_wheels, set_up_once

FOLDER = HOME / "windows"
TOOLS = {"wine": "Debian's packages wine and wine64 have it", "micromamba": "it fetches Python from conda-forge"}


def python() -> tuple[list[str], dict[str, str]]:
    """The command and the environment that start Python."""
    for tool, advice in TOOLS.items():
        if not shutil.which(tool):
            raise SystemExit(f"This needs {tool} on the PATH: {advice}.")
    installed = FOLDER / "conda" / "python"
    set_up_once(installed.parent, lambda: _install_python(installed))
    install_wheels(FOLDER / "site", ["win_amd64"], "colorama")  # pip evaluates markers for the host, so would skip it
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {
        "WINEPREFIX": str(FOLDER / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",  # no .NET or browser, and Microsoft's own C runtime
        "WINEPATH": _on_drive(installed / "Library" / "bin"),
        "PYTHONPATH": ";".join(map(_on_drive, (ROOT / "src", ROOT, FOLDER / "site"))),
        "PYTHONPYCACHEPREFIX": _on_drive(FOLDER / "bytecode"),
        "NUMBA_CACHE_DIR": _on_drive(FOLDER / "numba"),
    }
    return ["wine", str(installed / "python.exe")], environment


def _install_python(folder: Path) -> None:
    command = ["micromamba", "create", "--quiet", "--yes", "--root-prefix", folder.parent / "cache", "--prefix", folder]
    subprocess.run([*command, "--platform=win-64", "--channel=conda-forge", f"python={PYTHON_VERSION}"], check=True)


def _on_drive(path: Path) -> str:
    """Wine shows the whole file system as the drive Z."""
    return f"Z:{path}".replace("/", "\\")
