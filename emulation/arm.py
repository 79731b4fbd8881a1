"""Debian's arm64 Python under QEMU's user-mode emulator.

Nothing is installed on the system. apt gets a state folder of its own, its packages are only unpacked, and no binfmt
handler or foreign architecture is added.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from emulation.packages import HOME, PYTHON_VERSION, ROOT, install_wheels, set_up_once

FOLDER = HOME / "arm"
PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")
BASE_FEATURES = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc asimddp"


class Processor(NamedTuple):
    """What QEMU emulates, and what /proc/cpuinfo says of it."""

    model: str
    features: str
    part: int


PROCESSORS = {
    # A Graviton 3. QEMU's own pointer authentication is the quicker, and a Graviton has no SME.
    "arm": Processor("max,pauth-impdef=on,sve256=on,sme=off", f"{BASE_FEATURES} sve i8mm bf16", 0xD40),
    "arm-n1": Processor("neoverse-n1", BASE_FEATURES, 0xD0C),
}


def python(target: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that start Python on one of the PROCESSORS."""
    set_up_once(FOLDER / "debian", _unpack_debian)
    install_wheels(FOLDER / "site", PLATFORMS)
    set_up_once(FOLDER / target, lambda: _describe(FOLDER / target, PROCESSORS[target]))
    unwanted = ("OPENBLAS_CORETYPE", "PYTHONDONTWRITEBYTECODE")  # one names an x86 processor, and one is slow here
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT / "src", ROOT, FOLDER / "site")))
    environment["PYTHONHOME"] = str(FOLDER / "debian" / "root" / "usr")
    environment["PYTHONPYCACHEPREFIX"] = str(FOLDER / "bytecode")
    environment["NUMBA_CACHE_DIR"] = str(FOLDER / target / "numba")
    return [str(FOLDER / target / "python")], environment


def _unpack_debian() -> None:
    """Unpack Python and the libraries that it needs, and QEMU for this machine."""
    folder, state = FOLDER / "debian", FOLDER / "debian" / "apt"
    archives = state / "cache" / "archives"
    for needed in (state / "lists" / "partial", archives / "partial"):
        needed.mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    host = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    options = [f"Dir::State={state}", f"Dir::State::status={state / 'status'}", f"Dir::Cache={state / 'cache'}"]
    options += ["APT::Architecture=arm64", "APT::Architectures::=arm64", f"APT::Architectures::={host}"]
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", *(f"-o{option}" for option in options)]
    subprocess.run([*apt, "update"], check=False)  # a third party's source may have no arm64
    wanted = f"python{PYTHON_VERSION}", "libstdc++6"
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *wanted], check=True)
    subprocess.run([*apt, "download", f"qemu-user-static:{host}"], cwd=archives, check=True)
    for package in archives.glob("*.deb"):
        subprocess.run(
            ["dpkg", "-x", package, state if package.name.startswith("qemu") else folder / "root"], check=True
        )
    shutil.copy(state / "usr" / "bin" / "qemu-aarch64-static", folder / "qemu")
    shutil.rmtree(state)


def _describe(folder: Path, processor: Processor) -> None:
    """Make the folder in which QEMU looks for every path first, and a script that starts Python there."""
    root, debian = folder / "root", FOLDER / "debian"
    shutil.rmtree(root, ignore_errors=True)
    (root / "proc").mkdir(parents=True)
    for name in ("lib", "usr"):
        (root / name).symlink_to(debian / "root" / name)

    # QEMU 7.2 would show the host's file, in which LLVM finds no Arm features.
    fields = {"processor": 0, "Features": processor.features, "CPU implementer": "0x41", "CPU architecture": 8}
    fields |= {"CPU variant": "0x1", "CPU part": hex(processor.part)}
    (root / "proc" / "cpuinfo").write_text("".join(f"{name}\t: {value}\n" for name, value in fields.items()))

    # -0 makes this script `sys.executable`, so that child interpreters are emulated too.
    script, interpreter = folder / "python", root / "usr" / "bin" / f"python{PYTHON_VERSION}"
    command = debian / "qemu", "-cpu", processor.model, "-L", root, "-0", script, interpreter
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
