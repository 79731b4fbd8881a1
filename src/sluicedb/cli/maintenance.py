"""`sluicedb info`, `index`, `compact`, `verify` and `backup`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from sluicedb.cli.options import Database, Device, Json, Timeout, open_existing
from sluicedb.cli.terminal import console, print_json, print_line, printable, table, waiting


def info(database: Database, as_json: Json = False) -> None:
    """Describe a collection."""
    with open_existing(database) as db:
        facts = db.info()
    if as_json:
        print_json(asdict(facts))
        return
    lines = table("", "", header=False)
    for name, value in asdict(facts).items():
        if name != "fields":
            lines.add_row("size" if name == "bytes" else name.replace("_", " "), _described(name, value))
    console().print(lines)
    if facts.fields:
        fields = table("field", "kind")
        for name, kind in facts.fields.items():
            fields.add_row(printable(name), kind)
        console().line()
        console().print(fields)


def _described(name: str, value: Any) -> str:
    if value is None:
        return "not settled yet" if name in ("dim", "dtype", "ids") else "none"
    if isinstance(value, dict):
        return ", ".join(f"{key} {number:.6g}" for key, number in value.items() if number is not None)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return decimal(value) if name == "bytes" else f"{value:,}" if isinstance(value, int) else printable(value)


def index(
    database: Database,
    recall: Annotated[float, typer.Option(help="The share of the exact hits to find.")] = 0.95,
    lists: Annotated[int | None, typer.Option(help="Inverted lists; chosen from the rows unless given.")] = None,
    subvectors: Annotated[int | None, typer.Option(help="Fields in a row's code; one for 4 dimensions.")] = None,
    bits: Annotated[int, typer.Option(help="Bits in a field, from 4 to 8.")] = 8,
    drop: Annotated[bool, typer.Option("--drop", help="Remove the index instead.")] = False,
    device: Device = "auto",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Train an IVF-PQ index for `search --approximate`, in place of any other. Later writes keep it current."""
    with open_existing(database, device, read_only=False, timeout=timeout) as db:
        if drop:
            db.drop_index()
        else:
            db.create_index(recall, lists=lists, subvectors=subvectors, bits=bits)
        made = db.info().index
    if as_json:
        print_json({"index": made})
    else:
        print_line(f"Index: {_described('index', made)}")


def compact(database: Database, timeout: Timeout = None, as_json: Json = False) -> None:
    """Merge segments, and erase deleted rows from the disk."""
    with open_existing(database, read_only=False, timeout=timeout) as db, waiting("Compacting"):
        before = db.info()
        db.compact()
        after = db.info()
    if as_json:
        print_json({"erased_rows": before.dead_rows, "bytes_before": before.bytes, "bytes": after.bytes})
    else:
        print_line(f"Erased {before.dead_rows:,} dead rows. Size: {decimal(before.bytes)}, now {decimal(after.bytes)}.")


def backup(
    database: Database,
    target: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Copy a collection as it is at one moment, even while it is being written."""
    with open_existing(database) as db, waiting("Copying"):
        db.backup(target)
    with open_existing(target) as copy:
        facts = copy.info()
    if as_json:
        print_json({"rows": facts.rows, "bytes": facts.bytes})
    else:
        print_line(f"Copied {facts.rows:,} rows, {decimal(facts.bytes)}, to {target}")


def verify(database: Database, as_json: Json = False) -> None:
    """Check every stored byte against its checksum."""
    with open_existing(database) as db, waiting("Verifying"):
        db.verify()
        facts = db.info()
    if as_json:
        print_json({"verified": True, "rows": facts.rows, "bytes": facts.bytes})
    else:
        print_line(f"No damage in {facts.rows:,} rows, {decimal(facts.bytes)}.")
