"""`sluicedb export`: write a collection's rows to one file."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import typer

from sluicedb.cli.options import Database, Json, Where, open_existing, parse_where
from sluicedb.cli.terminal import print_json, print_line, progress
from sluicedb.core.errors import InputError, PathExistsError
from sluicedb.core.files.paths import local_path, replacing

if TYPE_CHECKING:
    from sluicedb.formats.export_metadata import Origin
    from sluicedb.store.collection import Collection

BATCH_ROWS = 2**14
BATCH_COMPONENTS = 2**22
WRITTEN_BYTES = 2**26  # of text and fields, formatted at a time

Recording = Literal["always", "never", "if needed"]  # when a file says what collection it came from


def export(
    database: Database,
    file: Annotated[Path, typer.Argument(help="A .parquet, .jsonl or .csv file to write.")],
    where: Where = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    plain: Annotated[bool, typer.Option("--plain", help="Record nothing for `sluicedb import` in the file.")] = False,
    as_json: Json = False,
) -> None:
    """Write a collection's rows to a file, in the order they were written."""
    from sluicedb.formats.notes import NoteNeeded
    from sluicedb.formats.writers import WRITERS

    file = local_path(file, "the file")
    if (suffix := file.suffix.lower()) not in WRITERS:
        raise InputError(f"the name {file} must end in one of {', '.join(WRITERS)}")
    if file.exists() and not force:
        raise PathExistsError(f"{file} exists; pass --force to replace it")
    condition = parse_where(where)
    with open_existing(database) as db, progress("Exporting") as show:
        record: Recording = "never" if plain else "always" if suffix == ".parquet" else "if needed"
        try:
            written = _write(db, condition, file, show, record)
        except NoteNeeded:  # the note goes at the top, so the file is begun again
            written = _write(db, condition, file, show, "always")
    if as_json:
        print_json({"exported": written})
    else:
        print_line(f"Exported {written:,} rows to {file}")


def _write(db: "Collection", where: Any, file: Path, show: Callable[[float], None], record: Recording) -> int:
    """Write one snapshot, and count its rows. With "if needed", this raises NoteNeeded or records nothing."""
    from sluicedb.formats.notes import watched
    from sluicedb.formats.writers import WRITERS
    from sluicedb.store.schema.rows import row_bytes, slices_by_size

    total, batches = db.count(where), db.batches(where, min(BATCH_ROWS, BATCH_COMPONENTS // (db.dim or 1)))
    first = next(batches, None) or db.get([])
    head, suffix, written = first.to_arrow(), file.suffix.lower(), 0
    origin = _origin(db, head)

    def tables() -> Iterator[Any]:
        nonlocal written
        for batch in itertools.chain([first], batches):
            table = batch.to_arrow()
            for span in slices_by_size(row_bytes(table, np.arange(len(table))), WRITTEN_BYTES):
                yield table[span]
                written += span.stop - span.start
                show(written / max(1, total))

    rows = watched(tables(), origin, suffix == ".csv") if record == "if needed" and len(head) else tables()
    with replacing(file) as out:
        WRITERS[suffix](out, rows, head, origin if record == "always" else None)
    return written


def _origin(db: "Collection", head: Any) -> "Origin":
    from sluicedb.formats.export_metadata import SETTINGS, Origin
    from sluicedb.store.query.results import ROW_COLUMNS
    from sluicedb.store.schema.kinds import KINDS

    facts, columns = db.info(), [name for name in head.column_names if name not in ROW_COLUMNS]
    settings = {name: value for name in SETTINGS if (value := getattr(facts, name))}
    kinds = {column.name: KINDS.get(column.type, "text") for column in head.schema if column.name != "vector"}
    # A field that was added since the snapshot comes last, and has no column.
    return Origin(settings, dict(zip(columns, facts.fields, strict=False)), kinds)
