"""Export a collection to one file, which `import` reads back as the same collection.

Parquet always records the collection's schema. CSV and JSON Lines are first written without it, while the rows are
checked for anything that an import would read differently. If there is any, the file is begun again with the schema,
which goes at its top.

Each of `WRITERS` takes the file, all the tables, the first of them (for its columns), and any schema to record.

A *field* is a collection's metadata field, never an Arrow field. `ExportedSchema` is the recorded schema.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sluicedb.core import sequences
from sluicedb.core.files.paths import replacing
from sluicedb.core.matrices import holds_matrices
from sluicedb.core.sizes import slices_by_size
from sluicedb.formats import text_cells
from sluicedb.formats.column_mapping import SPELT_KINDS, ColumnMapping
from sluicedb.formats.exported_schema import PARQUET_KEY, SCHEMA_KEY, SETTINGS, ExportedSchema
from sluicedb.formats.json_text import as_text, to_json
from sluicedb.store.collection import Collection
from sluicedb.store.query.results import ROW_COLUMNS, Records
from sluicedb.store.schema import times
from sluicedb.store.schema.kinds import JSON, KINDS, LIST, TIMES, ArrowTable, Column, single_array
from sluicedb.store.schema.rows import row_bytes
from sluicedb.store.schema.vectors import settings_in

BATCH_ROWS = 2**14
BATCH_COMPONENTS = 2**22
WRITTEN_BYTES = 2**26  # of text and fields, formatted at a time
DEFAULTS = {"metric": "cosine", "dtype": "float32"}  # what an import assumes of a file without a schema
NOT_TEXT = "|".join(text_cells.PATTERNS.values())  # cells that an import of CSV would not take for plain text
TEXT = pa.large_string()
# The float32 values whose shortest digits do not come back through JSON's numbers: "-0" is the integer 0, and
# "7.038531e-26" is so near a tie that rounding it to a float64 first gives the next float32.
FRAGILE_BITS = np.array([0x80000000, 0x15AE43FD, 0x95AE43FD], np.uint32)

Tables = Iterable[ArrowTable]


class SchemaNeeded(Exception):
    """The rows that are being written would not be imported as they are without a recorded schema."""


class VectorMissing(Exception):
    """A row lacks a vector. Older Arrow releases cannot read a null among Parquet's lists of a fixed size."""


def export(db: Collection, where: Any, path: Path, plain: bool, show: Callable[[float], None]) -> int:
    """Write the rows that pass a filter, and return their number. `show` is told the share that is done.

    A `plain` file never gets the schema.
    """
    suffix = path.suffix.lower()
    write = partial(_write, db, where, path, show)
    try:
        return write(WRITERS[suffix], record=not plain and suffix == ".parquet", check=not plain)
    except SchemaNeeded:
        return write(WRITERS[suffix], record=True, check=False)
    except VectorMissing:
        return write(_write_parquet_with_gaps, record=not plain, check=False)


def _write(
    db: Collection,
    where: Any,
    path: Path,
    show: Callable[[float], None],
    writer: Callable[..., None],
    *,
    record: bool,
    check: bool,
) -> int:
    """Write one snapshot, and return its number of rows.

    With `record`, the file gets the schema. Otherwise, with `check`, this raises SchemaNeeded if it should have had it.
    """
    info = db.info()
    components = (info.dim or 1) + sum(map(_mean_components, info.vectors.values()))
    total, batches = db.count(where), db.batches(where, max(1, min(BATCH_ROWS, BATCH_COMPONENTS // components)))
    first = next(batches, None) or db.get([])
    suffix, written = path.suffix.lower(), 0
    schema = _schema_of(db, first)
    head = _to_table(first, schema, suffix)

    def tables() -> Iterator[ArrowTable]:
        nonlocal written
        for batch in itertools.chain([first], batches):
            table = head if batch is first else _to_table(batch, schema, suffix)
            for span in slices_by_size(row_bytes(table, np.arange(len(table))), WRITTEN_BYTES):
                yield table[span]
                written += span.stop - span.start
                show(written / max(1, total))

    rows = _check_round_trip(tables(), schema, suffix == ".csv") if check and not record and len(head) else tables()
    with replacing(path) as file:
        writer(file, rows, head, schema if record else None)
    return written


def _mean_components(field: dict[str, Any]) -> int:
    """How many numbers a row has in a named vector field, if it has any."""
    return int(field["dim"] * max(1, field.get("vectors", 0) // max(1, field["rows"])))


def _schema_of(db: Collection, first: Records) -> ExportedSchema:
    """Describe a collection, as of the snapshot that the rows `first` are from."""
    head = first.to_arrow()
    info, vector_columns = db.info(), _vector_columns(head)
    columns = [name for name in head.column_names if name not in (*ROW_COLUMNS, *vector_columns)]
    specs = {"vector": asdict(info), **info.vectors} if info.dim else info.vectors
    vectors = {name: settings_in(specs[name]) for name in vector_columns if name in specs}
    settings = {name: value for name in SETTINGS if (value := getattr(info, name))}
    kinds = {column.name: KINDS.get(column.type, "text") for column in head.schema if column.name not in vector_columns}
    # A field that was added since the snapshot comes last, and has no column.
    fields = dict(zip(columns, info.fields, strict=False))
    for column, name in fields.items():  # these two kinds are handed out in other types than they are stored in
        if head[column].type not in KINDS:
            kinds[column] = "decimal" if info.fields[name] == "decimal" else JSON
    declared = [column for column, name in fields.items() if name in info.declared]
    return ExportedSchema(settings, fields, kinds, vectors, declared)


def _vector_columns(table: ArrowTable) -> list[str]:
    return [column.name for column in table.schema if _holds_vectors(column.type)]


def _holds_vectors(arrow: Any) -> bool:
    return bool(pa.types.is_fixed_size_list(arrow.value_type if holds_matrices(arrow) else arrow))


def _to_table(rows: Records, schema: ExportedSchema, suffix: str) -> ArrowTable:
    """Make a table in the types that a format holds. Decimals are always text, as Arrow's share one scale."""
    table = rows.to_arrow()
    for column, kind in schema.kinds.items():
        if kind == "decimal":
            values = [row.get(schema.fields[column]) for row in rows.metadata]
        elif kind in ("uuid", "bytes") and suffix != ".parquet":
            values = table[column].to_pylist()
        else:
            continue
        spell = (lambda data: f"\\x{data.hex()}") if kind == "bytes" and suffix == ".csv" else as_text
        texts = pa.array([None if value is None else spell(value) for value in values], TEXT)
        table = table.set_column(table.column_names.index(column), column, texts)
    return table


def _check_round_trip(tables: Tables, schema: ExportedSchema, is_csv: bool) -> Iterator[ArrowTable]:
    """Pass tables through, and raise SchemaNeeded as soon as they show the need, which may be after the last.

    An import takes a CSV column for text only if most of its cells cannot be anything else. `margins` follows that
    majority for each column. `unseen` has the columns whose kind an import could not tell from the values so far.
    """
    # CSV names every column, but JSON Lines has only those with values, and in both an empty list has no kind.
    unseen = {column for column in schema.fields if not is_csv or schema.kinds[column].startswith(LIST)}
    margins: Counter[str] = Counter()  # for each column, cells that can only be text minus cells that look typed
    for at, table in enumerate(tables):
        if (not at and _columns_need_schema(schema, table.column_names, is_csv)) or _lacks_text_to_search(table):
            raise SchemaNeeded
        if any(name != "vector" or table[name].null_count for name in schema.vectors):
            raise SchemaNeeded
        for column in ("id", *{"text"}.intersection(table.column_names), *schema.fields):
            is_list = pa.types.is_list(table[column].type)
            values = (pc.list_flatten(table[column]) if is_list else table[column]).drop_null()
            if not len(values):
                continue
            unseen.discard(column)
            if values.type == pa.float64() and (is_list or not is_csv) and pc.any(pc.is_inf(values)).as_py():
                raise SchemaNeeded  # JSON writes an infinity as text
            if values.type == TEXT and is_csv and not is_list:
                look_typed = 0 if column == "text" else pc.sum(text_cells.matches(values, NOT_TEXT)).as_py()
                margins[column] += len(values) - 2 * look_typed
                if margins[column] <= 0 or _would_be_trimmed(values):
                    raise SchemaNeeded
        yield table
    if unseen:
        raise SchemaNeeded


def _columns_need_schema(schema: ExportedSchema, columns: list[str], is_csv: bool) -> bool:
    """Whether the settings, or the columns' names and kinds, would be lost whatever the values are."""
    if schema.declared or not schema.settings.items() <= DEFAULTS.items():
        return True
    if not set(SPELT_KINDS).isdisjoint(schema.kinds.values()):
        return True
    mapping, has_vectors = ColumnMapping(), "vector" in columns
    together = mapping.field_names(columns, ["id", "vector"])  # one column's name can change how another's is read
    for column, name in schema.fields.items():
        kind = schema.kinds[column]
        is_time_as_text = kind.removeprefix(LIST) in TIMES and (kind.startswith(LIST) or not is_csv)
        is_like_vector = not has_vectors and (mapping.find_vector([column]) or kind == f"{LIST}float")
        is_renamed = mapping.field_names([column], []) != {column: name} or together.get(column) != name
        is_renamed |= is_csv and column != column.strip()
        if is_time_as_text or is_like_vector or is_renamed or mapping.is_unused_index(column):
            return True
    return False


def _lacks_text_to_search(table: ArrowTable) -> bool:
    """Whether rows may seem to have nothing to search by, or the collection to have no text or no sparse vectors."""
    gaps = [table[column].null_count for column in ("text", "sparse") if column in table.column_names]
    return len(table) in gaps or ("vector" not in table.column_names and all(gaps))


def _would_be_trimmed(texts: Column) -> bool:
    """Whether any text is blank, or starts or ends with white space, which an import of CSV drops."""
    lengths = pc.binary_length(pc.utf8_trim_whitespace(texts))
    return bool(pc.min(lengths).as_py() == 0 or not lengths.equals(pc.binary_length(texts)))


def _write_parquet(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write Parquet, with page checksums. Only fields are dictionary-encoded."""
    fields = [name for name in first.column_names if name not in (*ROW_COLUMNS, *_vector_columns(first))]
    arrow_schema = first.schema.with_metadata({PARQUET_KEY: schema.as_json()}) if schema else first.schema
    with pq.ParquetWriter(file, arrow_schema, use_dictionary=fields, write_page_checksum=True) as out:
        for table in tables:
            if any(table[name].null_count for name in _vector_columns(table)):
                raise VectorMissing
            out.write_table(table)


def _write_parquet_with_gaps(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write Parquet whose vectors are lists of no fixed size."""

    def loosen(table: ArrowTable) -> ArrowTable:
        for name in _vector_columns(table):
            table = table.set_column(table.column_names.index(name), name, _loose_lists(single_array(table[name])))
        return table

    _write_parquet(file, map(loosen, tables), loosen(first), schema)


def _loose_lists(values: Column) -> Column:
    return sequences.with_elements(values, _loose_lists(values.flatten())) if sequences.is_list(values.type) else values


def _write_jsonl(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write JSON Lines. A missing value has no key.

    Each line is put together from one piece for each column, such as `{"id": 7` or `, "year": 2024`, and an ending. The
    id is first and never missing, so its piece opens the object. Any schema is one more member of the first line.
    """
    formatters = {"sparse": _sparse_texts, **dict.fromkeys(_vector_columns(first), _vector_texts)}
    names = sorted(first.column_names, key=lambda name: name in formatters)  # vectors are long, so they go last
    keys = [(", " if at else "{") + f"{to_json(name)}: " for at, name in enumerate(names)]
    schema_member = f', "{SCHEMA_KEY}": {schema.as_json()}' if schema else ""
    for table in tables:
        members = map(_concat, keys, (formatters.get(name, _to_json)(table[name]) for name in names))
        ends = pa.array([schema_member + "}\n", *["}\n"] * (len(table) - 1)], TEXT)
        schema_member = ""
        _write_lines(file, *(member.fill_null("") for member in members), ends)


def _write_csv(file: BinaryIO, tables: Tables, first: ArrowTable, schema: ExportedSchema | None) -> None:
    """Write CSV. Arrow's own writer would write the float 2.0 as 2, and cannot take 2 GB of text at once.

    Any schema is the header of an extra, last column, whose cells are all empty. An import reads such a file
    *verbatim*: it does not trim the cells.
    """
    names = first.column_names + ([f"{SCHEMA_KEY} {schema.as_json()}"] if schema else [])
    file.write(f"{','.join(_to_cells(pa.array(names, TEXT), verbatim=False).to_pylist())}\n".encode())
    for table in tables:
        parts: list[Column | str] = []
        for name in table.column_names:
            if _holds_vectors(table[name].type):  # most of the file, and never with a quote to double
                parts += [",", _concat('"[', _join_numbers(table[name]), ']"').fill_null("")]
            else:
                values = table[name]
                texts = _quote(_sparse_texts(values)) if name == "sparse" else _to_cells(values, verbatim=bool(schema))
                parts += [",", texts.fill_null("")]
        _write_lines(file, *parts[1:], ",\n" if schema else "\n")  # no comma before the first cell


def _write_lines(file: BinaryIO, *parts: Column | str) -> None:
    file.writelines(_concat(*parts).cast(pa.large_binary()).to_pylist())


def _to_cells(values: Column, *, verbatim: bool) -> Column:
    """Format a column as CSV cells, so that each is read back as the same kind.

    `verbatim` says that the file has a schema. Empty text is then escaped, to tell it from a missing value.
    """
    if pa.types.is_list(values.type) or isinstance(values.type, pa.JsonType):
        return _quote(_to_json(values))
    if values.type == TEXT:
        return _quote(text_cells.escape_formulas(values, verbatim))
    if pa.types.is_timestamp(values.type):
        return times.as_text(values)
    texts = values.cast(TEXT)
    return pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0") if values.type == pa.float64() else texts


def _quote(texts: Column) -> Column:
    return _concat('"', pc.replace_substring(texts, '"', '""'), '"')


def _to_json(values: Column) -> Column:
    """Format each value that is not missing as JSON."""
    if isinstance(values.type, pa.JsonType):
        return single_array(values).storage
    rows = values.to_pylist()
    flat = rows and not pa.types.is_list(values.type)
    texts = to_json(rows, "\n")[1:-1].split("\n") if flat else list(map(to_json, rows))
    return pc.if_else(values.is_null(), None, pa.array(texts, TEXT))


def _concat(*texts: Column | str) -> Column:
    """Join columns of text and constant text, row by row. A row is null where any part is.

    Arrow takes its last argument as the separator, which here is empty.
    """
    parts = (pa.scalar(text, TEXT) if isinstance(text, str) else text for text in (*texts, ""))
    return pc.binary_join_element_wise(*parts)


def _vector_texts(vectors: Column) -> Column:
    return _concat("[", _join_numbers(vectors), "]")


def _sparse_texts(sparse: Column) -> Column:
    indices, values = (_join_numbers(pc.struct_field(sparse, name)) for name in ("indices", "values"))
    return _concat('{"indices": [', indices, '], "values": [', values, "]}")


def _join_numbers(lists: Column) -> Column:
    """Format each list's numbers, or each matrix's vectors, with commas between."""
    numbers = (lists := single_array(lists)).flatten()
    if holds_matrices(lists.type):
        texts = _vector_texts(numbers)
    else:
        texts = numbers.cast(TEXT) if pa.types.is_integer(numbers.type) else _float32_texts(numbers.cast(pa.float32()))
    return pc.binary_join(sequences.with_elements(lists, texts), pa.scalar(",", TEXT))


def _float32_texts(numbers: Column) -> Column:
    """Format each float32 with the fewest digits that give it back."""
    texts, values = numbers.cast(TEXT), numbers.to_numpy()
    if not (fragile := np.isin(values.view(np.uint32), FRAGILE_BITS)).any():
        return texts
    return pc.replace_with_mask(texts, fragile, pa.array(map(repr, values[fragile].tolist()), TEXT))


WRITERS = {".parquet": _write_parquet, ".jsonl": _write_jsonl, ".csv": _write_csv}
