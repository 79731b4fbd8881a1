"""Read CSV. One pass decides each column's kind, and a second converts."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.formats import text_cells
from sluicedb.formats import vector_columns as vectors
from sluicedb.formats.column_mapping import BATCH_BYTES, INDEX, Layout, Piece
from sluicedb.formats.export_metadata import NOTE, Origin, from_json
from sluicedb.store.schema.fields import SPARSE
from sluicedb.store.schema.kinds import Column

DELIMITERS = ",;\t|"
NOTE_START = NOTE + ' {"'
TITLE_LINES = 20  # how far down the header may start
HEADER_CHARACTERS = 2**16  # how much further it may go on


class Header(NamedTuple):
    line: int  # its last, as a name may hold a line break
    delimiter: str
    names: list[str]
    note: str | None  # what `export` recorded. A file that has one is read verbatim: its spaces are data

    @property
    def origin(self) -> Origin | None:
        return from_json(self.note.removeprefix(NOTE)) if self.note else None

    @property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet pads a title with."""
        return sum(map(bool, self.names))


class Block(NamedTuple):
    names: list[str]
    texts: Column  # every cell, row by row
    rows: NDArray[np.int64]  # those that count
    lines: list[int]
    progress: float
    verbatim: bool

    def columns(self, *names: str) -> Column:
        """Their cells, row by row."""
        places = {name: at for at, name in enumerate(self.names)}
        return self.texts.take(np.add.outer(self.rows * len(self.names), [places[name] for name in names]).ravel())

    def place(self, row: int) -> str:
        return f"line {self.lines[self.rows[row]]:,}"


def read(path: Path, layout: Layout) -> Iterator[Piece]:
    header = _header(path, layout)
    layout = layout.following(header.origin)
    names = [name for name in header.names if name]
    id_column, vector_columns = layout.find_id(names), layout.find_vector(names)
    _check_components(vector_columns)
    spelling = {name.casefold(): name for name in layout.held if name not in names}
    fields: dict[str, str | None] = {
        column: name if name in layout.held else spelling.get(name.casefold(), name)
        for column, name in layout.field_names(names, [id_column, *vector_columns]).items()
    }
    if id_column:
        fields[id_column] = None
    kinds = _kinds(path, layout, header, fields)
    if kinds.get(INDEX) in ("integer", "null") and layout.is_spare_index(INDEX):
        del kinds[INDEX]
    for block in _blocks(path, layout, header):
        values = {fields[column]: _values(block, column, fields[column], kind) for column, kind in kinds.items()}
        ids = values.pop(None, None)
        if ids is not None and ids.null_count:
            raise InputError(f"{block.place(pc.index(ids.is_null(), True).as_py())} has no id")
        matrix = vectors.matrix(_vectors(block, vector_columns), block.place) if vector_columns else None
        named = {str(name): column for name, column in values.items()}
        yield Piece(ids, matrix, named, len(block.rows), block.progress, block.place(0))


def origins(path: Path, layout: Layout) -> list[Origin]:
    """What the note in the header says, if there is one."""
    header = _noted(_candidates(path, layout))
    return [header.origin] if header and header.origin else []


def _check_components(names: list[str]) -> None:
    """The columns of a vector have one name, but for a number in one place."""
    pieces = [re.split(r"(\d+)", name) for name in names]  # numbers are at the odd places
    varied: set[int] = set()
    for name, own in zip(names, pieces, strict=True):
        varied |= {at for at, pair in enumerate(itertools.zip_longest(own, pieces[0])) if pair[0] != pair[1]}
        if len(varied) > 1 or any(at % 2 == 0 for at in varied):
            raise InputError(
                f"--vector-column matches {names[0]!r} and {name!r}, but the names of components may differ only by "
                "one number; narrow the pattern, as in 'v[0-9]*'"
            )


def _kinds(path: Path, layout: Layout, header: Header, fields: dict[str, str | None]) -> dict[str, str]:
    known = {column: layout.kind(column, name) for column, name in fields.items()}
    # A field of integers may widen to floats, unless an option says otherwise.
    loose = [c for c, kind in known.items() if kind == "integer" and fields[c] and c not in layout.declared]
    tallies = {column: text_cells.Tally(column) for column, kind in known.items() if kind is None or column in loose}
    for block in _blocks(path, layout, header) if tallies else ():
        for column, tally in tallies.items():
            tally.add(block.columns(column), block.place)
    found = {column: tally.kind() if fields[column] else tally.id_kind() for column, tally in tallies.items()}
    return {
        column: "float" if found.get(column) == "float" else kind or found[column] for column, kind in known.items()
    }


def _values(block: Block, column: str, name: str | None, kind: str) -> Column:
    texts = block.columns(column)
    if name == SPARSE:
        return vectors.sparse(texts, column, block.place)
    if kind == "text":
        return pc.if_else(pc.equal(texts, ""), None, text_cells.unguarded(texts, block.verbatim))
    return text_cells.converted(texts, kind, column, block.place)


def _vectors(block: Block, columns: list[str]) -> Column:
    if len(columns) == 1:
        return vectors.lists(block.columns(*columns), block.place)
    try:
        values = text_cells.converted(block.columns(*columns), "float", "", str)
    except ValueError:
        for name in columns:  # for an error that names the column
            text_cells.converted(block.columns(name), "float", name, block.place)
        raise
    return pa.FixedSizeListArray.from_arrays(values, len(columns))


def _candidates(path: Path, layout: Layout) -> Iterator[Header]:
    """Each of the first lines, split by each separator, the one that gives the most names first."""
    csv.field_size_limit(2**28)
    with path.open(encoding=layout.encoding, newline="") as file:
        lines = [*itertools.islice(file, TITLE_LINES), *file.readlines(HEADER_CHARACTERS)]
    for at, line in enumerate(lines[:TITLE_LINES]):
        if line.strip().strip(f"{DELIMITERS} "):
            splits = [_split(lines, at, delimiter) for delimiter in DELIMITERS]
            yield from sorted(splits, key=lambda header: -len(header.names))


def _split(lines: list[str], start: int, delimiter: str) -> Header:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    given = next(reader)
    note = next((name for name in given if name.startswith(NOTE_START)), None)
    first, *others = text_cells.unguarded(
        pa.array(given if note else map(str.strip, given), pa.large_string())
    ).to_pylist()
    names = ["" if name == note else name for name in (first or INDEX, *others)]
    return Header(start + reader.line_num, delimiter, names, note)


def _noted(headers: Iterable[Header]) -> Header | None:
    """Below a line that names the ids, what looks like a note is a row's text."""
    header = next((header for header in headers if header.note or "id" in header.names), None)
    return header if header and header.note else None


def _header(path: Path, layout: Layout) -> Header:
    """The first line that names something to search by, if it must; or a wider one below it that names the ids too."""
    headers = list(_candidates(path, layout))
    headers = [noted] if (noted := _noted(headers)) else [header for header in headers if not header.note]
    if not headers:
        raise InputError("it is empty")
    wanted_id = (layout.id_column or "id").casefold()
    usable = [header for header in headers if layout.is_searchable(header.names)]
    if not usable:
        raise layout.no_vector(headers[0].names)
    with_ids = (header for header in usable if wanted_id in map(str.casefold, header.names))
    widest = (h for h in with_ids if all(above.width < h.width for above in usable if above.line < h.line))
    header = next(widest, usable[0])
    if repeated := [name for name, times in Counter(header.names).items() if name and times > 1]:
        raise InputError(f"line {header.line} names the column {repeated[0]!r} twice")
    return header


def _blocks(path: Path, layout: Layout, header: Header) -> Iterator[Block]:
    texts: list[str] = []
    lines: list[int] = []
    width, size, done = len(header.names), path.stat().st_size, 0
    with path.open("rb") as raw, io.TextIOWrapper(raw, layout.encoding, newline="") as file:
        body = itertools.islice(file, header.line, None)
        reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        line = first = header.line + 1
        try:
            for row in reader:
                texts += row if len(row) == width else _fitted(row, line, width)
                lines.append(line)
                line = first + reader.line_num
                if 64 * len(texts) > BATCH_BYTES or (not len(lines) % 16 and raw.tell() - done > BATCH_BYTES):
                    done = raw.tell()
                    yield from _filled(header, texts, lines, done / size)
                    texts, lines = [], []
        except csv.Error as error:
            raise InputError(f"the row at line {line:,} has a stray or unclosed quote ({error})") from None
    yield from _filled(header, texts, lines, 1.0)


def _fitted(row: list[str], line: int, width: int) -> list[str]:
    """A row of the wrong width may only be empty, or end in empty cells."""
    if any(map(str.strip, row if len(row) < width else row[width:])):
        hint = "; a cell that holds the separator needs quotes" if len(row) > width else ""
        raise InputError(f"line {line:,} has {len(row)} cells, but the header has {width}{hint}")
    return (row + [""] * width)[:width]


def _filled(header: Header, texts: list[str], lines: list[int], progress: float) -> Iterator[Block]:
    """The rows that are not empty, if there are any."""
    given, verbatim = pa.array(texts, pa.large_string()), header.note is not None
    trimmed = given if verbatim else pc.utf8_trim_whitespace(given)
    filled = pc.binary_length(trimmed).to_numpy().reshape(-1, len(header.names)) > 0
    for row, at in np.argwhere(filled & [not name for name in header.names])[:1]:
        raise InputError(f"line {lines[row]:,} has a value in column {at + 1}, which has no name")
    if len(rows := np.flatnonzero(filled.any(axis=1))):
        yield Block(header.names, trimmed, rows, lines, progress, verbatim)
