"""The command line that every benchmark shares, so that the sweep can drive them all in one way."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks.machines import Accelerator, Host, Machine
from benchmarks.report import Report
from sluicedb import backends

T = TypeVar("T")


class Command(argparse.ArgumentParser):
    """Add any options of the benchmark's own, then `start`."""

    def __init__(
        self, name: str, about: str | None, seconds: float | None = None, devices: Sequence[str] = ("cpu", "cuda")
    ) -> None:
        """A benchmark with no `seconds` sets the length of each timing itself."""
        super().__init__(f"python -m benchmarks.{name}", description=about)
        self.add_argument("cases", nargs="*", help="names, or parts of names (default: all)")
        self.add_argument("--list", action="store_true", help="print the names of those cases, and stop")
        self.add_argument("--device", choices=devices, default=devices[0])
        self.add_argument("--scale", type=float, default=1.0, help="multiplies the rows, for a quick try")
        self.add_argument("--json", type=Path, help="also write the results here, after every case")
        if seconds:
            self.add_argument("--seconds", type=float, default=seconds, help="spent on each timing, beyond three calls")

    def start(self) -> "Run":
        return Run(self, self.parse_intermixed_args())


class Run:
    """One run of a benchmark: its parsed options, its machine and its report."""

    def __init__(self, command: Command, options: argparse.Namespace) -> None:
        self._command, self.options = command, options
        self.machine: Machine = Host() if options.device == "cpu" else Accelerator(options.device)
        self.report = Report(backends.choose(options.device)[1].hardware, options.json)

    def select(self, cases: Iterable[T]) -> list[T]:
        """Those asked for, each going by its `str`. A whole name stands for that case alone."""
        named, chosen = {str(case): case for case in cases}, set[str]()
        for part in self.options.cases or [""]:
            found = [part] if part in named else [name for name in named if part in name]
            if not found:
                self._command.error(f"no case has {part!r} in its name; the cases are {' '.join(named)}")
            chosen.update(found)
        if self.options.list:
            print(*(name for name in named if name in chosen), sep="\n")
            self._command.exit()
        return [case for name, case in named.items() if name in chosen]

    def scaled(self, rows: int, least: int = 2000) -> int:
        return max(min(rows, least), round(rows * self.options.scale))

    def peers(self, known: Mapping[str, T]) -> dict[str, T]:
        """Those that a `--peers` option names, with commas between them. All by default, and none for "none"."""
        wanted = known if self.options.peers is None else self.options.peers.split(",")
        if unknown := set(wanted) - {*known, "none", ""}:
            self._command.error(f"no peer is named {min(unknown)!r}; there are {','.join(known)}")
        return {name: known[name] for name in wanted if name in known}

    def finish(self, libraries: Iterable[str] = ()) -> int:
        """Print the tables, and return the exit status."""
        print(self.report.markdown(list(dict.fromkeys([*libraries, *self.machine.libraries()]))))
        return int(self.report.failed)
