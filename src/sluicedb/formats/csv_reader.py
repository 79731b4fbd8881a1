"""Read CSV: find the header and the separator, decide each column's kind in one pass, and convert in a second."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.formats import column_values, text_cells
from sluicedb.formats.column_mapping import BATCH_BYTES, PANDAS_INDEX, ColumnMapping, RowBatch, Vectors
from sluicedb.formats.exported_schema import SCHEMA_KEY, ExportedSchema, from_json
from sluicedb.formats.text_files import open_text
from sluicedb.store.schema.fields import SPARSE
from sluicedb.store.schema.kinds import Column

DELIMITERS = ",;\t|"
SCHEMA_START = SCHEMA_KEY + ' {"'
TITLE_LINES = 20  # how far down the header may start
HEADER_CHARACTERS = 2**16  # how much further it may go on
FieldNames = dict[str, str | None]  # each column's field, and None for the ids


class CsvHeader(NamedTuple):
    """A line that may be the header, split by one separator. A column to be ignored has an empty name."""

    line: int  # the number of its last line, as a name may hold a line break
    delimiter: str
    names: list[str]
    schema_cell: str | None  # what `export` recorded. A file that has one is read verbatim: its spaces are data

    @property
    def schema(self) -> ExportedSchema | None:
        return from_json(self.schema_cell.removeprefix(SCHEMA_KEY)) if self.schema_cell else None

    @property
    def width(self) -> int:
        """The number of names, without the empty cells that a spreadsheet pads a title with."""
        return sum(map(bool, self.names))


class CsvBlock(NamedTuple):
    """The cells of consecutive rows, as text."""

    names: list[str]
    texts: Column  # every cell, row by row
    rows: NDArray[np.int64]  # the positions of the rows that are not empty
    lines: list[int]  # each row's line number
    progress: float  # the share of the file that has been read
    verbatim: bool  # whether the cells were left untrimmed

    def columns(self, *names: str) -> Column:
        """The cells of these columns, row by row."""
        positions = {name: at for at, name in enumerate(self.names)}
        return self.texts.take(np.add.outer(self.rows * len(self.names), [positions[name] for name in names]).ravel())

    def name_row(self, row: int) -> str:
        return f"line {self.lines[self.rows[row]]:,}"


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield a file's rows in batches."""
    header = _find_header(path, mapping)
    mapping = mapping.with_schema(header.schema)
    names = [name for name in header.names if name]
    id_column, vector_names = mapping.find_id(names), mapping.find_vector(names)
    _check_components(vector_names)
    # A column matches a field that the collection has in any letter case.
    spelling = {name.casefold(): name for name in mapping.stored_kinds if name not in names}
    fields: FieldNames = {
        column: name if name in mapping.stored_kinds else spelling.get(name.casefold(), name)
        for column, name in mapping.field_names(names, [id_column, *vector_names]).items()
    }
    if id_column:
        fields[id_column] = None
    kinds = _infer_kinds(path, mapping, header, fields)
    if kinds.get(PANDAS_INDEX) in ("integer", "null") and mapping.is_unused_index(PANDAS_INDEX):
        del kinds[PANDAS_INDEX]
    for block in _read_blocks(path, mapping, header):
        values = {fields[column]: _parse_column(block, column, fields[column], kind) for column, kind in kinds.items()}
        ids = values.pop(None, None)
        if ids is not None and ids.null_count:
            raise InputError(f"{block.name_row(pc.index(ids.is_null(), True).as_py())} has no id")
        matrix = _to_vectors(block, vector_names, mapping.vectors_optional) if vector_names else None
        others = {
            name: column_values.to_named(_filled_cells(block, name), name, mapping, block.name_row)
            for name in mapping.find_named_vectors(names)
        }
        named = {str(name): column for name, column in values.items()}
        yield RowBatch(ids, matrix, named, len(block.rows), block.progress, block.name_row(0), others)


def read_schemas(path: Path, mapping: ColumnMapping) -> list[ExportedSchema]:
    """The schema that `export` recorded in the header, if there is one."""
    header = _exported_header(_header_candidates(path, mapping))
    return [header.schema] if header and header.schema else []


def _check_components(names: list[str]) -> None:
    """Check that the columns of a vector's components have the same name, apart from one number."""
    parts = [re.split(r"(\d+)", name) for name in names]  # numbers are at the odd positions
    varied: set[int] = set()
    for name, own in zip(names, parts, strict=True):
        varied |= {at for at, pair in enumerate(itertools.zip_longest(own, parts[0])) if pair[0] != pair[1]}
        if len(varied) > 1 or any(at % 2 == 0 for at in varied):
            raise InputError(
                f"--vector-column matches {names[0]!r} and {name!r}, but the names of components may differ only by "
                "one number; narrow the pattern, as in 'v[0-9]*'"
            )


def _infer_kinds(path: Path, mapping: ColumnMapping, header: CsvHeader, fields: FieldNames) -> dict[str, str]:
    """Decide each column's kind. This reads the whole file, unless every kind is known already."""
    known = {column: mapping.kind(column, name) for column, name in fields.items()}
    # A field of integers may widen to floats, unless an option says otherwise.
    may_widen = {column for column, name in fields.items() if name and column not in mapping.declared_kinds}
    unsettled = [name for name, kind in known.items() if kind is None or (kind == "integer" and name in may_widen)]
    inferences = {column: text_cells.KindInference(column) for column in unsettled}
    for block in _read_blocks(path, mapping, header) if inferences else ():
        for column, inference in inferences.items():
            inference.add(block.columns(column), block.name_row)
    found = {column: each.kind() if fields[column] else each.id_kind() for column, each in inferences.items()}
    return {name: "float" if found.get(name) == "float" else kind or found[name] for name, kind in known.items()}


def _parse_column(block: CsvBlock, column: str, name: str | None, kind: str) -> Column:
    """Parse one column of a block as `kind`. `name` is its field, or None for the ids."""
    texts = block.columns(column)
    if name == SPARSE:
        return column_values.to_sparse(texts, column, block.name_row)
    if kind == "text":
        return pc.if_else(pc.equal(texts, ""), None, text_cells.unescape_formulas(texts, block.verbatim))
    if kind == "decimal":  # which `export` writes as text, so a minus sign has an apostrophe
        texts = text_cells.unescape_formulas(texts)
    return text_cells.parse(texts, kind, column, block.name_row)


def _to_vectors(block: CsvBlock, columns: list[str], optional: bool) -> Vectors:
    """Parse one field's vectors. If they are `optional`, an empty cell in a column of whole vectors stands for none."""
    if optional and len(columns) == 1:
        return column_values.to_optional_vectors(_filled_cells(block, columns[0]), columns[0], block.name_row)
    return column_values.to_matrix(_parse_vectors(block, columns), block.name_row)


def _filled_cells(block: CsvBlock, column: str) -> Column:
    """A column's cells, with null for an empty one."""
    cells = block.columns(column)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _parse_vectors(block: CsvBlock, columns: list[str]) -> Column:
    """Make lists of numbers from one column of whole vectors, or from a column for each component."""
    if len(columns) == 1:
        return column_values.parse_lists(block.columns(*columns), block.name_row)
    try:
        values = text_cells.parse(block.columns(*columns), "float", "", str)
    except ValueError:
        for name in columns:  # for an error that names the column
            text_cells.parse(block.columns(name), "float", name, block.name_row)
        raise
    return pa.FixedSizeListArray.from_arrays(values, len(columns))


def _header_candidates(path: Path, mapping: ColumnMapping) -> Iterator[CsvHeader]:
    """Split each of the first lines by each separator. For a line, the split with the most names comes first."""
    csv.field_size_limit(2**28)
    with open_text(path, mapping.encoding, newline="") as (file, _):
        lines = [*itertools.islice(file, TITLE_LINES), *file.readlines(HEADER_CHARACTERS)]
    for at, line in enumerate(lines[:TITLE_LINES]):
        if line.strip().strip(f"{DELIMITERS} "):
            splits = [_split_header(lines, at, delimiter) for delimiter in DELIMITERS]
            yield from sorted(splits, key=lambda header: -len(header.names))


def _split_header(lines: list[str], start: int, delimiter: str) -> CsvHeader:
    """Read the line at `start` as a header. An unnamed first column is taken for pandas' index."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    given = next(reader)
    schema_cell = next((name for name in given if name.startswith(SCHEMA_START)), None)
    cells = pa.array(given if schema_cell else map(str.strip, given), pa.large_string())
    first, *others = text_cells.unescape_formulas(cells).to_pylist()
    names = ["" if name == schema_cell else name for name in (first or PANDAS_INDEX, *others)]
    return CsvHeader(start + reader.line_num, delimiter, names, schema_cell)


def _exported_header(headers: Iterable[CsvHeader]) -> CsvHeader | None:
    """The header with an exported schema, if any. Below a line that names the ids, such a cell is only a row's text."""
    header = next((header for header in headers if header.schema_cell or "id" in header.names), None)
    return header if header and header.schema_cell else None


def _find_header(path: Path, mapping: ColumnMapping) -> CsvHeader:
    """Choose the header: the first line that names something to search by.

    A line below it wins if it also names the ids and is wider than the usable lines above, which are then titles.
    """
    headers = list(_header_candidates(path, mapping))
    exported = _exported_header(headers)
    headers = [exported] if exported else [header for header in headers if not header.schema_cell]
    if not headers:
        raise InputError("it is empty")
    wanted_ids = {name.casefold() for name in ([mapping.id_column] if mapping.id_column else mapping.usual_ids)}
    usable = [header for header in headers if mapping.is_searchable(header.names)]
    if not usable:
        raise mapping.no_vector_error(headers[0].names)
    with_ids = (header for header in usable if wanted_ids.intersection(map(str.casefold, header.names)))
    widest = (h for h in with_ids if all(above.width < h.width for above in usable if above.line < h.line))
    header = next(widest, usable[0])
    if repeated := [name for name, times in Counter(header.names).items() if name and times > 1]:
        raise InputError(f"line {header.line} names the column {repeated[0]!r} twice")
    return header


def _read_blocks(path: Path, mapping: ColumnMapping, header: CsvHeader) -> Iterator[CsvBlock]:
    """Yield the rows below the header, about BATCH_BYTES at a time.

    A block ends when that much of the file has been read, which is looked at every 16 rows, or when its cells would
    take that much as Python strings, at about 64 bytes each.
    """
    texts: list[str] = []
    lines: list[int] = []
    width, done = len(header.names), 0
    with open_text(path, mapping.encoding, newline="") as (file, progress):
        position = cast(BinaryIO, file.buffer).tell  # in the decompressed bytes
        body = itertools.islice(file, header.line, None)
        reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        line = first = header.line + 1
        try:
            for row in reader:
                texts += row if len(row) == width else _fit_row(row, line, width)
                lines.append(line)
                line = first + reader.line_num
                if 64 * len(texts) > BATCH_BYTES or (not len(lines) % 16 and position() - done > BATCH_BYTES):
                    done = position()
                    yield from _to_block(header, texts, lines, progress())
                    texts, lines = [], []
        except csv.Error as error:
            raise InputError(f"the row at line {line:,} has a stray or unclosed quote ({error})") from None
    yield from _to_block(header, texts, lines, 1.0)


def _fit_row(row: list[str], line: int, width: int) -> list[str]:
    """Pad or cut a row to the header's width. Only an empty row may be short, and only empty cells may be cut."""
    if any(map(str.strip, row if len(row) < width else row[width:])):
        hint = "; a cell that holds the separator needs quotes" if len(row) > width else ""
        raise InputError(f"line {line:,} has {len(row)} cells, but the header has {width}{hint}")
    return (row + [""] * width)[:width]


def _to_block(header: CsvHeader, texts: list[str], lines: list[int], progress: float) -> Iterator[CsvBlock]:
    """Yield one block of these rows, unless all of them are empty."""
    given, verbatim = pa.array(texts, pa.large_string()), header.schema_cell is not None
    trimmed = given if verbatim else pc.utf8_trim_whitespace(given)
    filled = pc.binary_length(trimmed).to_numpy().reshape(-1, len(header.names)) > 0
    for row, at in np.argwhere(filled & [not name for name in header.names])[:1]:
        raise InputError(f"line {lines[row]:,} has a value in column {at + 1}, which has no name")
    if len(rows := np.flatnonzero(filled.any(axis=1))):
        yield CsvBlock(header.names, trimmed, rows, lines, progress, verbatim)
