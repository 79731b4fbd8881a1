"""Check and embed the batches of rows that `readers` yields, and write them into a collection."""

from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from sluicedb.core.errors import FormatError, InputError
from sluicedb.core.sizes import slices
from sluicedb.formats.column_mapping import ColumnMapping, RowBatch
from sluicedb.formats.documents import PASSAGE_ID
from sluicedb.formats.exported_schema import ExportedSchema
from sluicedb.store.collection import Collection
from sluicedb.store.schema.fields import DEFAULT_VECTOR, SPARSE, TEXT, unknown_name_error
from sluicedb.store.schema.kinds import KINDS, TYPES
from sluicedb.store.schema.vectors import Vector

EMBEDDED_ROWS = 512  # rows embedded and then written at a time


def common_settings(path: Path, schemas: Sequence[ExportedSchema], names: Sequence[str]) -> dict[str, str]:
    """Those of the named settings that the schemas record. It is an error if they disagree."""
    settings = {}
    for name in names:
        values = sorted({schema.settings[name] for schema in schemas if name in schema.settings})
        if len(values) > 1:
            advice = "import them into separate collections" if name == "model" else f"pass --{name}"
            raise InputError(f"{path}: its files differ in {name} ({', '.join(values)}); {advice}")
        if values:
            settings[name] = values[0]
    return settings


def parse_type_option(option: str) -> tuple[str, str]:
    """Split the value of --type into a column and a kind."""
    column, _, kind = option.rpartition("=")
    if not column:
        raise InputError(f"--type is {option!r}; it needs COLUMN=KIND, such as zip=text")
    if kind not in (valid := [name for name in TYPES if not name.endswith("null")]):
        raise unknown_name_error("kind", kind, valid)
    return column, kind


def parse_vector_field_option(option: str) -> tuple[str, Vector]:
    """Split the value of --vector-field into a name and a declaration."""
    name, _, settings = option.rpartition("=")
    dim, *others = settings.split(",")
    if multi := others[-1:] == ["multi"]:
        others.pop()
    if not name or not dim.isdecimal() or len(others) > 2:
        form = "NAME=DIM[,METRIC[,DTYPE]][,multi]"
        raise InputError(f"--vector-field is {option!r}; it needs {form}, such as image=512,dot")
    return name, replace(Vector(int(dim), *cast(list[Any], others)), multi=multi)


def common_vectors(path: Path, schemas: Sequence[ExportedSchema]) -> dict[str, Vector]:
    """The vector fields that the schemas record. It is an error if they disagree about a named one."""
    fields: dict[str, Vector] = {}
    for name, spec in (item for schema in schemas for item in schema.vectors.items()):
        if fields.setdefault(name, Vector(**spec)) != Vector(**spec) and name != DEFAULT_VECTOR:
            raise InputError(f"{path}: its files differ in the vector field {name!r}; import them one by one")
    return fields


def declared_fields(schemas: Sequence[ExportedSchema], overridden: Container[object]) -> dict[str, str]:
    """The kind of each field that all the schemas declare alike, unless its column or its name is `overridden`."""
    each = [
        {schema.fields[column]: schema.kinds[column] for column in schema.declared if column not in overridden}
        for schema in schemas
    ]
    return {
        name: kind
        for name, kind in (each[0].items() if each else ())
        if name not in overridden and all(other.get(name) == kind for other in each)
    }


def read_ahead(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """Pass batches through, and decode the next on another thread while each is written."""
    with ThreadPoolExecutor(1) as pool:
        batch = next(batches, None)  # on this thread, where it can be interrupted: for CSV it takes a whole pass
        while batch is not None:
            coming = pool.submit(lambda: next(batches, None))
            yield batch
            batch = coming.result()


def refuse_stray_vectors(batches: Iterator[RowBatch], path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Pass batches through, unless they lack vectors and have a field that looks like vectors under another name."""
    for batch in batches:
        for name, values in batch.fields.items() if batch.vectors is None and not batch.named_vectors else ():
            if KINDS.get(values.type) == "list of float" and not mapping.declared_kind(name, name):
                raise InputError(
                    f"{path} has no column 'vector', but {name!r} holds lists of floats; pass --vector-column {name}, "
                    f"or keep it as a field with --type '{name}=list of float'"
                )
        yield batch


def embed_batches(
    batches: Iterator[RowBatch], path: Path, embed: Callable[..., Any], required: bool, show: Callable[[float], None]
) -> Iterator[RowBatch]:
    """Give vectors, made from the text, to batches that have none. With `required`, a batch must not have its own.

    Embedding is the slow part, so the progress bar moves with each text: `embed(texts, advance)` returns the vectors,
    and calls `advance(1)` as it finishes each.
    """
    done, share_of_row = 0.0, 0.0

    def advance(rows: int) -> None:
        nonlocal done
        show(done := done + rows * share_of_row)

    for batch in batches:
        if batch.vectors is not None:
            if required:
                raise InputError(f"--embed makes vectors, but {path} has its own; leave their column out with --skip")
            done = batch.progress
            yield batch
            continue
        if TEXT not in batch.fields:
            raise InputError(f"{path} has no column 'text' to embed; pass --text-column")
        share_of_row = (batch.progress - done) / batch.rows
        for part in slices(batch.rows, EMBEDDED_ROWS):
            rows = batch.part(part)
            texts = rows.fields[TEXT].to_pylist()
            for name, text in zip(rows.ids, texts, strict=True):
                if not isinstance(text, str) or not text.strip():
                    raise InputError(f"{path}: the row with the id {name!s:.60} has no text to embed")
            vectors = embed(texts, advance)  # which moves `done` on
            yield rows._replace(vectors=vectors, progress=done)


def write_batches(
    db: Collection, path: Path, batches: Iterator[RowBatch], upsert: bool, show: Callable[[float], None]
) -> int:
    """Add all the batches as one write, and return the number of rows. `show` is told the share that is done.

    An error that the collection finds in a batch is prefixed with the place in the file where that batch starts.
    """
    start = None

    def arguments() -> Iterator[tuple[Any, ...]]:
        nonlocal start
        for batch in batches:
            start, fields = batch.start, dict(batch.fields)
            text, sparse = fields.pop(TEXT, None), fields.pop(SPARSE, None)
            vectors: Any = batch.vectors
            if batch.named_vectors or isinstance(vectors, list):
                vectors = {**batch.named_vectors, **({} if vectors is None else {DEFAULT_VECTOR: vectors})}
            yield batch.ids, vectors, fields, text, sparse
            start = None
            show(batch.progress)

    try:
        return db.add_batches(arguments(), upsert=upsert)
    except (ValueError, TypeError) as error:
        if start is None or isinstance(error, FormatError):
            raise
        raise InputError(f"{path}, at or after {start}: {error}") from error


def replace_documents(
    db: Collection, path: Path, names: Sequence[str], batches: Iterator[RowBatch], show: Callable[[float], None]
) -> int:
    """Upsert the passages of the named documents, and delete those that only their older versions had.

    Call it in a transaction, so that readers see the old passages or the new, and never a mixture.
    """
    sources, stored = set(names), (str(name) for batch in db.batches() for name in batch.ids)
    outdated = {name for name in stored if (found := PASSAGE_ID.fullmatch(name)) and found[1] in sources}

    def noted() -> Iterator[RowBatch]:
        for batch in batches:
            outdated.difference_update(batch.ids.to_pylist())
            yield batch

    count = write_batches(db, path, noted(), True, show)
    if outdated:
        db.delete(outdated)
    return count
