"""`sluicedb export`: write a collection's rows to one file."""

from pathlib import Path
from typing import Annotated

import typer

from sluicedb.cli.options import Database, Json, Where, open_existing, parse_where
from sluicedb.cli.terminal import print_outcome, progress
from sluicedb.core.errors import InputError, PathExistsError
from sluicedb.core.files.paths import local_path


def export(
    database: Database,
    file: Annotated[Path, typer.Argument(help="A .parquet, .jsonl or .csv file to write.")],
    where: Where = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    plain: Annotated[bool, typer.Option("--plain", help="Record nothing for `sluicedb import` in the file.")] = False,
    as_json: Json = False,
) -> None:
    """Write a collection's rows to a file, in the order they were written."""
    from sluicedb.formats import exporting
    from sluicedb.formats.writers import WRITERS

    file = local_path(file, "the file")
    if file.suffix.lower() not in WRITERS:
        raise InputError(f"the name {file} must end in one of {', '.join(WRITERS)}")
    if file.exists() and not force:
        raise PathExistsError(f"{file} exists; pass --force to replace it")
    condition = parse_where(where)
    with open_existing(database) as db, progress("Exporting") as show:
        written = exporting.export(db, condition, file, plain, show)
    print_outcome(as_json, {"exported": written}, f"Exported {written:,} rows to {file}")
