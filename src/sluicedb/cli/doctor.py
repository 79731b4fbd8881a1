"""`sluicedb doctor`: which backend is in use, and whether its kernels are right on this hardware."""

import platform
from importlib import metadata

import typer

import sluicedb
from sluicedb.cli.terminal import console, print_line

PACKAGES = ("sluicedb", "numpy", "numba", "llvmlite", "torch", "triton")


def doctor() -> None:
    """Name the backend and why, and check its kernels."""
    print_line(f"Python {platform.python_version()} on {platform.platform()}")
    print_line(", ".join(f"{package} {_version(package)}" for package in PACKAGES))
    chosen = sluicedb.Index(1).device
    print_line(f'device="auto" picks {chosen}: {chosen.reason}')

    failures = sum(_check(device) for device in dict.fromkeys(["cpu", str(chosen)]))
    console().line()
    if failures:
        print_line(f"Checks failed: {failures}.", style="bold red")
        raise typer.Exit(1)
    print_line("Every check passed.", style="bold green")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _check(device: str) -> int:
    """Run the self-checks on a device, print each as it ends, and return how many failed."""
    from sluicedb.selfcheck import doctor as selfcheck

    console().line()
    print_line(f"{device}: {sluicedb.Index(1, device=device).device.hardware}", style="bold")
    failures = 0
    for check in selfcheck.run(device):
        line = f"{check.name}: {check.detail}" if check.detail else check.name
        print_line(f"{'pass' if check.passed else 'FAIL'} {line}", style=None if check.passed else "red")
        failures += not check.passed
    return failures
