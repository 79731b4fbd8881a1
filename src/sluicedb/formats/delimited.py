"""Read CSV. One pass decides each column's kind, and a second converts."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.formats import cells, vectors
from sluicedb.formats.layout import BATCH_BYTES, INDEX, Layout, Piece
from sluicedb.store.kinds import Column
from sluicedb.store.schema import SPARSE

DELIMITERS = ",;\t|"
TITLE_LINES = 20  # how far down the header may be


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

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

    def columns(self, *names: str) -> Column:
        """Their cells, row by row."""
        places = {name: at for at, name in enumerate(self.names)}
        return self.texts.take(np.add.outer(self.rows * len(self.names), [places[name] for name in names]).ravel())

    def place(self, row: int) -> str:
        return f"line {self.lines[self.rows[row]]:,}"


def read(path: Path, layout: Layout) -> Iterator[Piece]:
    csv.field_size_limit(2**28)
    header = _header(path, layout)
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
            raise ValueError(f"{block.place(pc.index(ids.is_null(), True).as_py())} has no id")
        matrix = vectors.matrix(_vectors(block, vector_columns), block.place) if vector_columns else None
        named = {str(name): column for name, column in values.items()}
        yield Piece(ids, matrix, named, len(block.rows), block.progress, block.place(0))


def _check_components(names: list[str]) -> None:
    """The columns of a vector have one name, but for a number in one place."""
    pieces = [re.split(r"(\d+)", name) for name in names]  # numbers are at the odd places
    varied: set[int] = set()
    for name, own in zip(names, pieces, strict=True):
        varied |= {at for at, pair in enumerate(itertools.zip_longest(own, pieces[0])) if pair[0] != pair[1]}
        if len(varied) > 1 or any(at % 2 == 0 for at in varied):
            raise ValueError(
                f"--vector-column matches {names[0]!r} and {name!r}, but the names of components may differ only by "
                "one number; narrow the pattern, as in 'v[0-9]*'"
            )


def _kinds(path: Path, layout: Layout, header: Header, fields: dict[str, str | None]) -> dict[str, str]:
    known = {column: layout.kind(column, name) for column, name in fields.items()}
    # A field of integers may widen to floats, unless an option says otherwise.
    loose = [c for c, kind in known.items() if kind == "integer" and fields[c] and c not in layout.declared]
    tallies = {column: cells.Tally(column) for column, kind in known.items() if kind is None or column in loose}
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
        return pc.if_else(pc.equal(texts, ""), None, cells.unguarded(texts))
    return cells.converted(texts, kind, column, block.place)


def _vectors(block: Block, columns: list[str]) -> Column:
    if len(columns) == 1:
        return vectors.lists(block.columns(*columns), block.place)
    try:
        values = cells.converted(block.columns(*columns), "float", "", str)
    except ValueError:
        for name in columns:  # for an error that names the column
            cells.converted(block.columns(name), "float", name, block.place)
        raise
    return pa.FixedSizeListArray.from_arrays(values, len(columns))


def _header(path: Path, layout: Layout) -> Header:
    """The first line that names something to search by, if it must; or a wider one below it that names the ids too."""
    with path.open(encoding=layout.encoding, newline="") as file:
        top = enumerate(itertools.islice(file, TITLE_LINES), 1)
        lines = [(number, line) for number, line in top if line.strip().strip(f"{DELIMITERS} ")]
    headers = []
    for number, line in lines:
        splits = {
            delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in DELIMITERS
        }
        for delimiter in sorted(DELIMITERS, key=lambda delimiter: -len(splits[delimiter])):
            names = cells.unguarded(pa.array([name.strip() for name in splits[delimiter]], pa.string())).to_pylist()
            headers.append(Header(number, delimiter, [names[0] or INDEX, *names[1:]]))
    if not headers:
        raise ValueError("it is empty")
    wanted_id = (layout.id_column or "id").casefold()
    usable = [header for header in headers if layout.is_searchable(header.names)]
    if not usable:
        raise layout.no_vector(headers[0].names)
    with_ids = (header for header in usable if wanted_id in map(str.casefold, header.names))
    widest = (h for h in with_ids if all(above.width < h.width for above in usable if above.line < h.line))
    header = next(widest, usable[0])
    if repeated := [name for name, times in Counter(header.names).items() if name and times > 1]:
        raise ValueError(f"line {header.line} names the column {repeated[0]!r} twice")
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
            raise ValueError(f"the row at line {line:,} has a stray or unclosed quote ({error})") from None
    yield from _filled(header, texts, lines, 1.0)


def _fitted(row: list[str], line: int, width: int) -> list[str]:
    """A row of the wrong width may only be empty, or end in empty cells."""
    if any(map(str.strip, row if len(row) < width else row[width:])):
        hint = "; a cell that holds the separator needs quotes" if len(row) > width else ""
        raise ValueError(f"line {line:,} has {len(row)} cells, but the header has {width}{hint}")
    return (row + [""] * width)[:width]


def _filled(header: Header, texts: list[str], lines: list[int], progress: float) -> Iterator[Block]:
    """The rows that are not empty, if there are any."""
    trimmed = pc.utf8_trim_whitespace(pa.array(texts, pa.large_string()))
    filled = pc.binary_length(trimmed).to_numpy().reshape(-1, len(header.names)) > 0
    for row, at in np.argwhere(filled & [not name for name in header.names])[:1]:
        raise ValueError(f"line {lines[row]:,} has a value in column {at + 1}, which has no name")
    if len(rows := np.flatnonzero(filled.any(axis=1))):
        yield Block(header.names, trimmed, rows, lines, progress)
