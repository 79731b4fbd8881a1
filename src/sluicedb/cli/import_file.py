"""`sluicedb import`: stream a file into a collection, as one write."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sluicedb
from sluicedb.cli.embedding import MODEL, MODEL_NAMES, Embedder
from sluicedb.cli.options import Database, DtypeChoice, Json, MetricChoice, Timeout, open_existing
from sluicedb.cli.terminal import print_json, print_line, progress
from sluicedb.core.errors import InputError
from sluicedb.core.files.paths import local_path

if TYPE_CHECKING:
    from sluicedb.formats.column_mapping import RowBatch

EMBEDDED_ROWS = 512  # rows embedded and then written at a time


def import_file(
    database: Database,
    file: Annotated[Path, typer.Argument(help=".npy, .fvecs, .fbin, .jsonl, .csv, .parquet, or a folder of Parquet.")],
    metric: Annotated[MetricChoice | None, typer.Option(help="For a new collection; the file's, else cosine.")] = None,
    dtype: Annotated[DtypeChoice | None, typer.Option(help="For a new collection; the file's unless given.")] = None,
    upsert: Annotated[bool, typer.Option("--upsert", help="Replace rows whose ids exist, instead of failing.")] = False,
    id_column: Annotated[str | None, typer.Option(help="The column of ids, if it is not 'id'.")] = None,
    vector_column: Annotated[
        str | None, typer.Option(help="The column of vectors; in CSV also a pattern: 'v*'.")
    ] = None,
    text_column: Annotated[str | None, typer.Option(help="The column of text to search, if it is not 'text'.")] = None,
    sparse_column: Annotated[str | None, typer.Option(help="The sparse vectors, if not in 'sparse'.")] = None,
    embed: Annotated[bool, typer.Option("--embed", help="Make vectors from the text, with the demo's model.")] = False,
    stemmer: Annotated[str | None, typer.Option(help="The text's language, such as english, to match stems.")] = None,
    first_id: Annotated[int | None, typer.Option(help="Number rows that have no ids from here.")] = None,
    metadata: Annotated[Path | None, typer.Option(help="A table with a row for each vector of an array file.")] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="COLUMN=KIND, such as zip=text. Repeatable.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="A column to leave out. Repeatable.")] = None,
    encoding: Annotated[str, typer.Option(help="Of CSV and JSON Lines.")] = "utf-8-sig",
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Import a file into a collection, making the collection if need be. All rows go in, or none."""
    from sluicedb.formats import importing
    from sluicedb.formats.column_mapping import PANDAS_INDEX, SPARSE_NAMES, ColumnMapping
    from sluicedb.store.storage.folder import Folder
    from sluicedb.store.storage.handle import remove_on_failure

    file, metadata = local_path(file, "the file"), metadata and local_path(metadata, "--metadata")
    declared = dict(map(importing.parse_type_option, types or []))
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise InputError(f"--encoding is {encoding!r}, which is not a text encoding that Python knows") from None

    settings: dict[str, Any] = {"metric": metric, "dtype": dtype, "stemmer": stemmer, "model": MODEL if embed else None}
    schemas = importing.read_schemas(file, encoding)
    if not Folder(database).catalogue.exists():
        unset = [name for name, value in settings.items() if value is None]
        settings |= importing.common_settings(file, schemas, unset)
    elif embed:  # an existing collection may name the same model without its revision
        with open_existing(database) as db:
            if (model := db.info().model) in MODEL_NAMES:
                settings["model"] = model
    with (
        remove_on_failure(database),
        sluicedb.open(database, device="cpu", timeout=timeout, **settings) as db,
        progress("Importing") as show,
    ):
        before = db.info()
        mapping = ColumnMapping(
            PANDAS_INDEX if id_column == "" else id_column,
            vector_column,
            _column_option(text_column, ["text"], before.text, before.fields),
            _column_option(sparse_column, SPARSE_NAMES, before.sparse, before.fields),
            needs_vectors=bool(vector_column or (before.dim and before.model not in MODEL_NAMES)),
            skip=skip or (),
            declared_kinds=declared,
            stored_kinds=before.fields,
            stored_id_kind=before.ids,
            encoding=encoding,
        )
        batches = importing.read_ahead(importing.read_batches(file, metadata, mapping, first_id))
        if before.model in MODEL_NAMES:
            batches = _embed_batches(batches, file, embed, show)
        elif before.dim is None and not schemas:
            batches = importing.refuse_stray_vectors(batches, file, mapping)
        count = importing.write_batches(db, file, batches, upsert, show)
        after = db.info()
    if as_json:
        shown = ("rows", "metric", "dtype", "ids", "fields", "dim", "text", "sparse", "model")
        print_json({"imported": count, **{name: getattr(after, name) for name in shown}})
    else:
        kinds = {f"vectors of {after.dim} dimensions": after.dim, "text": after.text, "sparse vectors": after.sparse}
        contents = " and ".join(name for name, present in kinds.items() if present)
        lacking = "" if after.dim else " but no dense vectors"
        print_line(f"Imported {count:,} rows. {database} now has {after.rows:,}, with {contents}{lacking}.")
        if after.dim:
            print_line(f"metric: {after.metric}, dtype: {after.dtype}{f', model: {after.model}' * bool(after.model)}")
        print_line(", ".join(f"{name}: {kind}" for name, kind in [("ids", after.ids), *after.fields.items()]))


def _column_option(option: str | None, usual: Sequence[str], in_use: bool, fields: dict[str, str]) -> str | None:
    """Return a column option, or "" (no such column) if the collection already has the usual name as a field."""
    return "" if option is None and not in_use and any(name.casefold() in usual for name in fields) else option


def _embed_batches(
    batches: Iterator["RowBatch"], file: Path, required: bool, show: Callable[[float], None]
) -> Iterator["RowBatch"]:
    """Give vectors, made from the text, to batches that have none. With `required`, a batch must not have its own.

    Embedding is the slow part, so the progress bar moves with each text.
    """
    from sluicedb.store.schema.fields import TEXT

    embedder, done, share_of_row = functools.cache(Embedder), 0.0, 0.0  # the model loads only if it is needed

    def advance(rows: int) -> None:
        nonlocal done
        show(done := done + rows * share_of_row)

    for batch in batches:
        if batch.vectors is not None:
            if required:
                raise InputError(f"--embed makes vectors, but {file} has its own; leave their column out with --skip")
            done = batch.progress
            yield batch
            continue
        if TEXT not in batch.fields:
            raise InputError(f"{file} has no column 'text' to embed; pass --text-column")
        share_of_row = (batch.progress - done) / batch.rows
        for start in range(0, batch.rows, EMBEDDED_ROWS):
            part = batch.slice_rows(start, start + EMBEDDED_ROWS)
            texts = part.fields[TEXT].to_pylist()
            for name, text in zip(part.ids, texts, strict=True):
                if not isinstance(text, str) or not text.strip():
                    raise InputError(f"{file}: the row with the id {name!s:.60} has no text to embed")
            vectors = embedder().embed(texts, advance)  # which moves `done` on
            yield part._replace(vectors=vectors, progress=done)
