"""Commands that look after a collection, from `info` to `restore`, or the installation: `doctor`."""

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Argument, Exit, Option

import sluicedb
from sluicedb.cli.options import Database, Device, Json, Timeout, VectorField, open_existing, vector_field_of
from sluicedb.cli.terminal import console, print_json, print_line, print_outcome, printable, progress, table

PACKAGES = ("sluicedb", "numpy", "numba", "llvmlite", "torch", "triton")


def info(database: Database, as_json: Json = False) -> None:
    """Describe a collection."""
    with open_existing(database) as db:
        details = db.info()
    if as_json:
        print_json(asdict(details))
        return
    lines = table("", "", header=False)
    for name, value in asdict(details).items():
        if name not in ("fields", "vectors"):
            lines.add_row("size" if name == "bytes" else name.replace("_", " "), _describe(name, value))
    console().print(lines)
    if details.fields or details.vectors:
        fields = table("field", "kind")
        for name, kind in details.fields.items():
            fields.add_row(printable(name), kind)
        for name, vector in details.vectors.items():
            many = "{vectors:,} vectors" if vector.get("multi") else "vector"
            fields.add_row(printable(name), (many + " of {dim} {dtype}, {metric}, in {rows:,} rows").format(**vector))
        console().line()
        console().print(fields)


def _describe(name: str, value: Any) -> str:
    """Format one attribute of `Collection.info` for people."""
    if value is None:
        return "not settled yet" if name in ("dim", "dtype", "ids") else "none"
    if isinstance(value, list):
        return printable(", ".join(value)) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{key} {number:.6g}" for key, number in value.items() if number is not None)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return decimal(value) if name == "bytes" else f"{value:,}" if isinstance(value, int) else printable(value)


def index(
    database: Database,
    recall: Annotated[float, Option(help="The share of the exact hits that --approximate finds.")] = 0.95,
    lists: Annotated[int | None, Option(help="Lists in each segment; chosen from its rows unless given.")] = None,
    drop: Annotated[bool, Option("--drop", help="Remove the index instead.")] = False,
    vector_field: VectorField = None,
    device: Device = "auto",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Partition the vectors for `search --recall` and `--approximate`. Later writes keep it current."""
    with open_existing(database, device, read_only=False, timeout=timeout) as db:
        name, _ = vector_field_of(db.info(), vector_field)
        if drop:
            db.drop_index(field=vector_field)
        else:
            db.create_index(recall, lists=lists, field=vector_field)
        details = db.info()
    settings = details.vectors[name]["index"] if name in details.vectors else details.index
    print_outcome(as_json, {"index": settings}, f"Index: {_describe('index', settings)}")


def compact(database: Database, timeout: Timeout = None, as_json: Json = False) -> None:
    """Merge segments, and erase deleted rows from the disk."""
    with open_existing(database, read_only=False, timeout=timeout) as db, progress("Compacting", measured=False):
        before = db.info()
        db.compact()
        after = db.info()
    sentence = f"Erased {before.dead_rows:,} dead rows. Size: {decimal(before.bytes)}, now {decimal(after.bytes)}."
    values = {"erased_rows": before.dead_rows, "bytes_before": before.bytes, "bytes": after.bytes}
    print_outcome(as_json, values, sentence)


def backup(
    database: Database, target: Annotated[Path, Argument(help="A new or empty folder.")], as_json: Json = False
) -> None:
    """Copy a collection as it is at one moment, even while it is being written."""
    with open_existing(database) as db, progress("Copying", measured=False):
        db.backup(target)
    with open_existing(target) as copy:
        details = copy.info()
    sentence = f"Copied {details.rows:,} rows, {decimal(details.bytes)}, to {target}"
    print_outcome(as_json, {"rows": details.rows, "bytes": details.bytes}, sentence)


def restore(
    database: Database,
    source: Annotated[Path, Argument(metavar="BACKUP", help="A folder that `sluicedb backup` made.")],
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Replace everything in a collection by a backup. Programs that have it open follow."""
    with open_existing(database, read_only=False, timeout=timeout) as db, progress("Restoring", measured=False):
        before = len(db)
        db.restore(source)
        rows = len(db)
    sentence = f"Restored {rows:,} rows from {source}, in place of {before:,}."
    print_outcome(as_json, {"rows": rows, "rows_before": before}, sentence)


def verify(database: Database, as_json: Json = False) -> None:
    """Check every stored byte against its checksum."""
    with open_existing(database) as db, progress("Verifying", measured=False):
        db.verify()
        details = db.info()
    sentence = f"No damage in {details.rows:,} rows, {decimal(details.bytes)}."
    print_outcome(as_json, {"verified": True, "rows": details.rows, "bytes": details.bytes}, sentence)


def doctor() -> None:
    """Name the backend and why, and check its kernels."""
    print_line(f"Python {platform.python_version()} on {platform.platform()}")
    print_line(", ".join(f"{package} {_package_version(package)}" for package in PACKAGES))
    chosen = sluicedb.Index(1).device
    print_line(f'device="auto" picks {chosen}: {chosen.reason}')

    failures = sum(_run_self_checks(device) for device in dict.fromkeys(["cpu", str(chosen)]))
    console().line()
    if failures:
        print_line(f"Checks failed: {failures}.", style="bold red")
        raise Exit(1)
    print_line("Every check passed.", style="bold green")


def _package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _run_self_checks(device: str) -> int:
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
