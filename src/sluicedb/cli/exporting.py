"""`sluicedb export`: write a collection's rows to one file."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from sluicedb.cli.options import Database, Json, Where, open_existing, parse_where
from sluicedb.cli.terminal import print_json, print_line, progress
from sluicedb.files import replacing

BATCH_ROWS = 2**14
BATCH_COMPONENTS = 2**22


def export(
    database: Database,
    file: Annotated[Path, typer.Argument(help="A .parquet, .jsonl or .csv file to write.")],
    where: Where = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a collection's rows to a file, in the order they were written."""
    from sluicedb.formats.origin import SETTINGS, Origin
    from sluicedb.formats.writers import WRITERS
    from sluicedb.store.results import ROW_COLUMNS

    if (write := WRITERS.get(file.suffix.lower())) is None:
        raise ValueError(f"the name {file} must end in one of {', '.join(WRITERS)}")
    if file.exists() and not force:
        raise FileExistsError(f"{file} exists; pass --force to replace it")
    condition, written = parse_where(where), 0
    with open_existing(database) as db, progress("Exporting") as show:
        total, batches = db.count(condition), db.batches(condition, min(BATCH_ROWS, BATCH_COMPONENTS // (db.dim or 1)))
        first = next(batches, None) or db.get([])
        head, facts = first.to_arrow(), db.info()
        columns = [name for name in head.column_names if name not in ROW_COLUMNS]
        settings = {name: value for name in SETTINGS if (value := getattr(facts, name))}
        # A field that was added since the snapshot comes last, and has no column.
        origin = Origin(settings, dict(zip(columns, facts.fields, strict=False)))

        def tables() -> Iterator[Any]:
            nonlocal written
            for batch in itertools.chain([first], batches):
                yield batch.to_arrow()
                written += len(batch)
                show(written / max(1, total))

        with replacing(file) as out:
            write(out, tables(), origin.attached(head))
    if as_json:
        print_json({"exported": written})
    else:
        print_line(f"Exported {written:,} rows to {file}")
