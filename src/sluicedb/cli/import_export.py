"""`sluicedb import` and `export`: stream a file into a collection, and a collection into a file."""

import functools
import io
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import sluicedb
from sluicedb.cli.embedding import MODEL, MODEL_NAMES, Embedder
from sluicedb.cli.options import Database, DtypeChoice, Json, MetricChoice, Timeout, Where, open_existing, parse_where
from sluicedb.cli.terminal import print_json, print_line, print_outcome, progress
from sluicedb.core.errors import InputError, PathExistsError
from sluicedb.core.files.paths import local_path

PASSAGE_SIZE = 600  # about the 128 tokens that the model of --embed reads
FILE_HELP = (
    "A table (.parquet, .arrow, .feather, .jsonl, .json, .csv), vectors (.npy, .npz, .safetensors, .h5, .fvecs, "
    ".bvecs, .fbin, .u8bin, GloVe text), or a folder of Parquet, Arrow, text or Markdown files."
)


def import_file(
    database: Database,
    file: Annotated[Path, Argument(help=FILE_HELP)],
    metric: Annotated[MetricChoice | None, Option(help="For a new collection; the file's, else cosine.")] = None,
    dtype: Annotated[DtypeChoice | None, Option(help="For a new collection; the file's unless given.")] = None,
    upsert: Annotated[bool, Option("--upsert", help="Replace rows whose ids exist, instead of failing.")] = False,
    id_column: Annotated[str | None, Option(help="The column of ids, if it is not 'id'.")] = None,
    vector_column: Annotated[str | None, Option(help="The column of vectors; in CSV also a pattern: 'v*'.")] = None,
    vector_fields: Annotated[
        list[str] | None,
        Option("--vector-field", help="COLUMN=DIM[,METRIC[,DTYPE]][,multi], for named vectors. Repeatable."),
    ] = None,
    text_column: Annotated[str | None, Option(help="The column of text to search, if it is not 'text'.")] = None,
    sparse_column: Annotated[str | None, Option(help="The sparse vectors, if not in 'sparse'.")] = None,
    embed: Annotated[bool, Option("--embed", help="Make vectors from the text, with the demo's model.")] = False,
    stemmer: Annotated[str | None, Option(help="The text's language, such as english, to match stems.")] = None,
    first_id: Annotated[int | None, Option(help="Number rows that have no ids from here.")] = None,
    metadata: Annotated[Path | None, Option(help="A table with a row for each vector of a file of vectors.")] = None,
    types: Annotated[list[str] | None, Option("--type", help="COLUMN=KIND, such as zip=text. Repeatable.")] = None,
    skip: Annotated[list[str] | None, Option(help="A column to leave out. Repeatable.")] = None,
    encoding: Annotated[str, Option(help="Of any text file.")] = "utf-8-sig",
    passage_size: Annotated[
        int, Option(min=0, help="Most characters in a document's row; 0 for whole files.")
    ] = PASSAGE_SIZE,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Import a file into a collection, making the collection if need be. All rows go in, or none."""
    from sluicedb.formats import importing, readers
    from sluicedb.formats.column_mapping import PANDAS_INDEX, SPARSE_NAMES, ColumnMapping
    from sluicedb.store.schema.fields import DEFAULT_VECTOR
    from sluicedb.store.storage.folder import Folder
    from sluicedb.store.storage.handle import remove_on_failure

    file, metadata = local_path(file, "the file"), metadata and local_path(metadata, "--metadata")
    declared = dict(map(importing.parse_type_option, types or []))
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise InputError(f"--encoding is {encoding!r}, which is not a text encoding that Python knows") from None

    settings: dict[str, Any] = {"metric": metric, "dtype": dtype, "stemmer": stemmer, "model": MODEL if embed else None}
    schemas = readers.read_schemas(file, encoding)
    asked = dict(map(importing.parse_vector_field_option, vector_fields or []))
    recorded = {
        name: each for name, each in importing.common_vectors(file, schemas).items() if name not in (skip or ())
    }
    default = recorded.pop(DEFAULT_VECTOR, None)
    fixed_kinds = {}
    if not Folder(database).catalogue.exists():
        overridden = {*declared, *(skip or ()), *asked, id_column, vector_column, text_column, sparse_column}
        fixed_kinds = importing.declared_fields(schemas, overridden)
        unset = [name for name, value in settings.items() if value is None]
        settings |= importing.common_settings(file, schemas, unset)
        if default and not vector_column:  # the first rows may lack the vector that would settle its width
            settings["dim"] = default.dim
    elif embed:  # an existing collection may name the same model without its revision
        with open_existing(database) as db:
            if (model := db.info().model) in MODEL_NAMES:
                settings["model"] = model
    with (
        remove_on_failure(database),
        sluicedb.open(database, device="cpu", timeout=timeout, **settings) as db,
        progress("Importing") as show,
        ExitStack() as stack,
    ):
        held = db.info().vectors
        new_fields = {name: each for name, each in recorded.items() if name not in held} | asked
        documents = readers.document_names(file, encoding) if upsert else []
        if new_fields or documents or fixed_kinds:
            stack.enter_context(db.transaction())
        for name, declaration in new_fields.items():
            db.add_field(name, declaration)
        before = db.info()
        mapping = ColumnMapping(
            PANDAS_INDEX if id_column == "" else id_column,
            vector_column,
            _column_option(text_column, ["text"], before.text, before.fields),
            _column_option(sparse_column, SPARSE_NAMES, before.sparse, before.fields),
            needs_vectors=bool(
                vector_column or (before.dim and not before.vectors and before.model not in MODEL_NAMES)
            ),
            vector_fields=list(before.vectors),
            matrix_fields=[name for name, each in before.vectors.items() if each.get("multi")],
            vectors_optional=bool(before.vectors),
            skip=skip or (),
            declared_kinds=declared,
            stored_kinds=before.fields,
            stored_id_kind=before.ids,
            encoding=encoding,
            passage_size=passage_size,
        )
        batches = importing.read_ahead(readers.read_batches(file, metadata, mapping, first_id))
        if before.model in MODEL_NAMES:
            embedder = functools.cache(Embedder)  # the model loads only if it is needed
            batches = importing.embed_batches(batches, file, lambda *given: embedder().embed(*given), embed, show)
        elif before.dim is None and not schemas:
            batches = importing.refuse_stray_vectors(batches, file, mapping)
        if documents:
            count = importing.replace_documents(db, file, documents, batches, show)
        else:
            count = importing.write_batches(db, file, batches, upsert, show)
        if missing := [name for name in asked if name not in mapping.seen]:
            raise InputError(f"--vector-field names {missing[0]!r}, but {file} has no such column")
        for name, kind in fixed_kinds.items():  # after the rows, so that the fields keep their order
            if db.fields.get(name) in (kind, "null", None):  # a file without a schema may have widened it
                db.add_field(name, kind)
        stack.close()
        after = db.info()
    if as_json:
        shown = ("rows", "metric", "dtype", "ids", "fields", "dim", "text", "sparse", "model", "vectors")
        print_json({"imported": count, **{name: getattr(after, name) for name in shown}})
    else:
        kinds: dict[str, object] = {
            f"vectors of {after.dim} dimensions": after.dim,
            **{f"vectors in {name}": True for name in after.vectors},
            "text": after.text,
            "sparse vectors": after.sparse,
        }
        contents = " and ".join(name for name, present in kinds.items() if present)
        lacking = "" if after.dim or after.vectors else " but no dense vectors"
        print_line(f"Imported {count:,} rows. {database} now has {after.rows:,}, with {contents}{lacking}.")
        if after.dim:
            print_line(f"metric: {after.metric}, dtype: {after.dtype}{f', model: {after.model}' * bool(after.model)}")
        print_line(", ".join(f"{name}: {kind}" for name, kind in [("ids", after.ids), *after.fields.items()]))


def _column_option(option: str | None, usual: Sequence[str], in_use: bool, fields: dict[str, str]) -> str | None:
    """Return a column option, or "" (no such column) if the collection already has the usual name as a field."""
    return "" if option is None and not in_use and any(name.casefold() in usual for name in fields) else option


def export(
    database: Database,
    file: Annotated[Path, Argument(help="A .parquet, .jsonl or .csv file to write.")],
    where: Where = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    plain: Annotated[bool, Option("--plain", help="Record nothing for `sluicedb import` in the file.")] = False,
    as_json: Json = False,
) -> None:
    """Write a collection's rows to a file, in the order they were written."""
    from sluicedb.formats import exporting

    file = local_path(file, "the file")
    if file.suffix.lower() not in exporting.WRITERS:
        raise InputError(f"the name {file} must end in one of {', '.join(exporting.WRITERS)}")
    if file.exists() and not force:
        raise PathExistsError(f"{file} exists; pass --force to replace it")
    condition = parse_where(where)
    with open_existing(database) as db, progress("Exporting") as show:
        written = exporting.export(db, condition, file, plain, show)
    print_outcome(as_json, {"exported": written}, f"Exported {written:,} rows to {file}")
