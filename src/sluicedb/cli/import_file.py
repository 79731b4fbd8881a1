"""`sluicedb import`: stream a file into a collection, as one write."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sluicedb
from sluicedb.cli.embedding import MODEL, MODEL_NAMES, Embedder
from sluicedb.cli.options import Database, Dtype, Json, Metric, Timeout, open_existing
from sluicedb.cli.terminal import print_json, print_line, progress
from sluicedb.core.errors import InputError
from sluicedb.core.files.paths import local_path

if TYPE_CHECKING:
    from sluicedb.formats.column_mapping import Layout, Piece
    from sluicedb.store.collection import Collection

EMBEDDED_ROWS = 512


def import_file(
    database: Database,
    file: Annotated[Path, typer.Argument(help=".npy, .fvecs, .fbin, .jsonl, .csv, .parquet, or a folder of Parquet.")],
    metric: Annotated[Metric | None, typer.Option(help="For a new collection; the file's, or else cosine.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="For a new collection; the file's unless given.")] = None,
    upsert: Annotated[bool, typer.Option("--upsert", help="Replace rows whose ids exist, instead of failing.")] = False,
    id_column: Annotated[str | None, typer.Option(help="The column of ids, if it is not 'id'.")] = None,
    vector_column: Annotated[
        str | None, typer.Option(help="The column of vectors; in CSV also a pattern: 'v*'.")
    ] = None,
    text_column: Annotated[str | None, typer.Option(help="The column of text to search, if it is not 'text'.")] = None,
    sparse_column: Annotated[str | None, typer.Option(help="That of sparse vectors, if it is not 'sparse'.")] = None,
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
    from sluicedb.formats.column_mapping import INDEX, SPARSE_NAMES, Layout
    from sluicedb.formats.readers import common_settings, origins, pieces
    from sluicedb.store.storage.folder import Folder
    from sluicedb.store.storage.handle import remove_on_failure

    file, metadata = local_path(file, "the file"), metadata and local_path(metadata, "--metadata")
    declared = dict(map(_declared, types or []))
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise InputError(f"--encoding is {encoding!r}, which is not a text encoding that Python knows") from None

    settings: dict[str, Any] = {"metric": metric and metric.value, "dtype": dtype and dtype.value}
    settings |= {"stemmer": stemmer, "model": MODEL if embed else None}
    exports = origins(file, encoding)
    if not Folder(database).catalogue.exists():
        settings |= common_settings(file, exports, [name for name, value in settings.items() if value is None])
    elif embed:
        with open_existing(database) as db:
            if (model := db.info().model) in MODEL_NAMES:
                settings["model"] = model
    id_column = INDEX if id_column == "" else id_column
    settings["timeout"] = timeout
    with (
        remove_on_failure(database),
        sluicedb.open(database, device="cpu", **settings) as db,
        progress("Importing") as show,
    ):
        before = db.info()
        layout = Layout(
            id_column,
            vector_column,
            _unless_a_field(text_column, ["text"], before.text, before.fields),
            _unless_a_field(sparse_column, SPARSE_NAMES, before.sparse, before.fields),
            needs_vectors=bool(vector_column or (before.dim and before.model not in MODEL_NAMES)),
            skip=skip or (),
            declared=declared,
            held=before.fields,
            held_ids=before.ids,
            encoding=encoding,
        )
        rows = _read_ahead(pieces(file, metadata, layout, first_id))
        if before.model in MODEL_NAMES:
            rows = _embedded(rows, file, embed, show)
        elif before.dim is None and not exports:
            rows = _without_stray_vectors(rows, file, layout)
        count = _load(db, file, rows, upsert, show)
        after = db.info()
    if as_json:
        shown = ("rows", "metric", "dtype", "ids", "fields", "dim", "text", "sparse", "model")
        print_json({"imported": count, **{name: getattr(after, name) for name in shown}})
    else:
        kinds = {f"vectors of {after.dim} dimensions": after.dim, "text": after.text, "sparse vectors": after.sparse}
        held = " and ".join(name for name, present in kinds.items() if present)
        lacking = "" if after.dim else " but no dense vectors"
        print_line(f"Imported {count:,} rows. {database} now has {after.rows:,}, with {held}{lacking}.")
        if after.dim:
            print_line(f"metric: {after.metric}, dtype: {after.dtype}{f', model: {after.model}' * bool(after.model)}")
        print_line(", ".join(f"{name}: {kind}" for name, kind in [("ids", after.ids), *after.fields.items()]))


def _unless_a_field(option: str | None, usual: Sequence[str], in_use: bool, fields: dict[str, str]) -> str | None:
    """A column that the collection has taken as a field before goes on being one."""
    return "" if option is None and not in_use and any(name.casefold() in usual for name in fields) else option


def _embedded(pieces: Iterator["Piece"], file: Path, asked: bool, show: Callable[[float], None]) -> Iterator["Piece"]:
    """With vectors made from the text where the file has none. The bar moves with each text."""
    from sluicedb.store.schema.fields import TEXT

    load, done, share_of_row = functools.cache(Embedder), 0.0, 0.0

    def advance(rows: int) -> None:
        nonlocal done
        show(done := done + rows * share_of_row)

    for piece in pieces:
        if piece.vectors is not None:
            if asked:
                raise InputError(f"--embed makes vectors, but {file} has its own; leave their column out with --skip")
            done = piece.progress
            yield piece
            continue
        if TEXT not in piece.fields:
            raise InputError(f"{file} has no column 'text' to embed; pass --text-column")
        share_of_row = (piece.progress - done) / piece.rows
        for start in range(0, piece.rows, EMBEDDED_ROWS):
            part = piece.cut(start, start + EMBEDDED_ROWS)
            texts = part.fields[TEXT].to_pylist()
            for name, text in zip(part.ids, texts, strict=True):
                if not isinstance(text, str) or not text.strip():
                    raise InputError(f"{file}: the row with the id {name!s:.60} has no text to embed")
            vectors = load().embed(texts, advance)
            yield part._replace(vectors=vectors, progress=done)


def _without_stray_vectors(pieces: Iterator["Piece"], file: Path, layout: "Layout") -> Iterator["Piece"]:
    """A column of vectors with an unusual name must not leave the collection without any, for good."""
    from sluicedb.store.schema.kinds import KINDS

    for piece in pieces:
        for name, values in piece.fields.items() if piece.vectors is None else ():
            if KINDS.get(values.type) == "list of float" and not layout.declared_kind(name, name):
                raise InputError(
                    f"{file} has no column 'vector', but {name!r} holds lists of floats; pass --vector-column {name}, "
                    f"or keep it as a field with --type '{name}=list of float'"
                )
        yield piece


def _load(db: "Collection", file: Path, pieces: Iterator["Piece"], upsert: bool, show: Callable[[float], None]) -> int:
    """An error that the collection finds in a piece is told where in the file that piece starts."""
    from sluicedb.store.schema.fields import SPARSE, TEXT

    start = None

    def batches() -> Iterator[tuple[Any, ...]]:
        nonlocal start
        for piece in pieces:
            start, fields = piece.start, dict(piece.fields)
            text, sparse = fields.pop(TEXT, None), fields.pop(SPARSE, None)
            yield piece.ids, piece.vectors, fields, text, sparse
            start = None
            show(piece.progress)

    try:
        return db.add_batches(batches(), upsert=upsert)
    except (ValueError, TypeError) as error:
        if start is None or isinstance(error, sluicedb.FormatError):
            raise
        raise InputError(f"{file}, at or after {start}: {error}") from error


def _read_ahead(pieces: Iterator["Piece"]) -> Iterator["Piece"]:
    """Decode the next piece while this one is written."""
    with ThreadPoolExecutor(1) as pool:
        piece = next(pieces, None)  # on this thread, where it can be interrupted: for CSV it takes a whole pass
        while piece is not None:
            coming = pool.submit(lambda: next(pieces, None))
            yield piece
            piece = coming.result()


def _declared(option: str) -> tuple[str, str]:
    from sluicedb.store.schema.fields import unknown_name_error
    from sluicedb.store.schema.kinds import TYPES

    column, _, kind = option.rpartition("=")
    if not column:
        raise InputError(f"--type is {option!r}; it needs COLUMN=KIND, such as zip=text")
    if kind not in TYPES or kind.endswith("null"):
        raise unknown_name_error("kind", kind, [name for name in TYPES if not name.endswith("null")])
    return column, kind
