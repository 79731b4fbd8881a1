"""Read text that has a vector on each line and no column names: rows of numbers, or GloVe's and word2vec's words.

A file's layout is decided from its first lines.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from sluicedb.core.errors import InputError
from sluicedb.formats import column_values
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch
from sluicedb.formats.text_files import format_suffix, open_text

WORD_SUFFIXES = (".txt", ".vec")  # whose lines may start with a word
SUFFIXES = (".csv", ".tsv", *WORD_SUFFIXES)
SAMPLE_LINES = 20
FIRST_COLUMN = "1"  # what --id-column calls it
NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)", re.IGNORECASE | re.ASCII)
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # as np.savetxt writes, and not a spreadsheet's #DIV/0!
EMPTY = re.compile(r"[\s,;|]*$")
SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")

NumberedLines = list[tuple[int, str]]


class Layout(NamedTuple):
    header_line: int = 0  # the number of a line to pass over, with all before it
    word_dim: int = 0  # the numbers after the word that starts each line, or 0 if there are no words
    stated_rows: int | None = None  # from word2vec's header
    has_ids: bool = False  # whether each line's first number is its id


def find_layout(path: Path, mapping: ColumnMapping) -> Layout | None:
    """The layout of a file of vectors, or None if it is something else, such as prose or a table with a header."""
    if (suffix := format_suffix(path)) not in SUFFIXES or not path.is_file():
        return None
    with open_text(path, mapping.encoding) as file:
        filled = ((number, line) for number, line in enumerate(file.text, 1) if not EMPTY.match(line))
        lines = list(itertools.islice(filled, SAMPLE_LINES))
    if not lines:
        return None
    if suffix in WORD_SUFFIXES:
        return _word_layout(lines) or _number_layout(lines, mapping)
    if (layout := _number_layout(lines, mapping)) is None:
        _refuse_broken_first_row(lines, mapping)
    return layout


def read(path: Path, mapping: ColumnMapping, layout: Layout) -> Iterator[RowBatch]:
    """Yield a file's rows in batches."""
    first, count = 1, 0
    with open_text(path, mapping.encoding) as file:
        while texts := file.text.readlines(BATCH_BYTES // 4):
            numbered = enumerate(texts, first)
            if lines := [(at, line) for at, line in numbered if at > layout.header_line and not EMPTY.match(line)]:
                yield _to_batch(lines, layout, mapping, file.progress())
            first, count = first + len(texts), count + len(lines)
    if layout.stated_rows not in (None, count):
        raise InputError(f"its first line says {layout.stated_rows:,} words, but it has {count:,}")


def _word_layout(lines: NumberedLines) -> Layout | None:
    """Recognise word2vec's header, which has the numbers of words and of components, or else GloVe's lines."""
    rows = [line.rstrip(" \n").split(" ") for _, line in lines]
    head = rows[0]
    if len(head) == 2 and all(map(INTEGER.fullmatch, head)) and len(rows) > 1 and len(rows[1]) == int(head[1]) + 1:
        return Layout(lines[0][0], int(head[1]), int(head[0]))
    is_vector = len(head) > 2 and all(map(NUMBER.fullmatch, head[1:])) and not all(map(INTEGER.fullmatch, head[1:]))
    has_words = not all(NUMBER.fullmatch(row[0].rstrip(",;") or "0") for row in rows)
    return Layout(word_dim=len(head) - 1) if is_vector and has_words and head[0] != "#" else None


def _number_layout(lines: NumberedLines, mapping: ColumnMapping) -> Layout | None:
    """Recognise rows of numbers. A first row or column that may not be part of the vectors is refused."""
    comments = len(list(itertools.takewhile(lambda line: COMMENT.match(line[1]), lines)))
    rows = [SEPARATOR.split(_bare(line)) for _, line in lines[comments:]]
    if not rows or len(rows[0]) < 2 or not all(map(NUMBER.fullmatch, rows[0])):
        return None
    if len(rows) > 1 and not any(map(NUMBER.fullmatch, rows[1])):  # numbers that name columns of text
        return None
    header_line, width = lines[comments - 1][0] if comments else 0, len(rows[0])
    has_decimals = not all(INTEGER.fullmatch(cell) for row in rows for cell in row[1:])
    if rows[0] in ([str(first + at) for at in range(width)] for first in (0, 1)):
        if mapping.vector_column:
            return None
        if rows[0][0] == "0" and width > 2 and has_decimals:  # how pandas names the columns of an array
            header_line, rows = lines[comments][0], rows[1:]
        elif rows[0][0] == "0" or (width > 8 and has_decimals):
            raise InputError(
                f"line {lines[comments][0]} counts upwards, so it may be a header or a vector; for a header, pass "
                "--vector-column '*' --first-id 0, and for a vector, write one of its numbers with a decimal point"
            )
    if mapping.id_column == FIRST_COLUMN:
        return Layout(header_line, has_ids=True)
    if mapping.vector_column not in (None, "*"):
        return None
    firsts = {row[0] for row in rows}
    are_ids = len(firsts) == len(rows) > 1 and all(map(INTEGER.fullmatch, firsts))
    if are_ids and not mapping.vector_column and not any(INTEGER.fullmatch(row[-1]) for row in rows):
        raise InputError(
            "it has no header, and its first column may be ids or a component; "
            f"for ids, pass --id-column {FIRST_COLUMN}, and for a component, pass --vector-column '*'"
        )
    return Layout(header_line)


def _refuse_broken_first_row(lines: NumberedLines, mapping: ColumnMapping) -> None:
    """Raise if what would be taken for a header, and one of no use, is a row of numbers with one bad cell."""
    number, line = next((each for each in lines if not COMMENT.match(each[1])), lines[0])
    cells = re.split(r"\s*[,;|\t]\s*", _bare(line))
    bad = [cell for cell in cells if not NUMBER.fullmatch(cell)]
    has_decimals = any(NUMBER.fullmatch(cell) and "." in cell for cell in cells)
    if len(bad) == 1 and has_decimals and not mapping.is_searchable(cells):
        raise InputError(f"line {number:,} has {bad[0]!r:.40} among its numbers")


def _bare(line: str) -> str:
    """A line of numbers without quotes, or the empty cells that a spreadsheet leaves at its end."""
    return line.replace('"', "").strip().rstrip(",;|")


def _to_batch(lines: NumberedLines, layout: Layout, mapping: ColumnMapping, progress: float) -> RowBatch:
    def name_row(row: int) -> str:
        return f"line {lines[row][0]:,}"

    ids = None
    if layout.word_dim or layout.has_ids:
        labels, texts = zip(*(_split_id(line, number, layout) for number, line in lines), strict=True)
        as_text = layout.word_dim or mapping.kind(FIRST_COLUMN, None) == "text"
        ids = pa.array(labels, pa.large_string()) if as_text else pa.array(map(int, labels), pa.int64())
    else:
        texts = tuple(_bare(line) for _, line in lines)
    # With semicolons, a comma is a decimal comma, which `parse_lists` refuses if spaces part the numbers.
    spaced = pa.array(
        (text.replace(";", " ").replace("|", " ").replace("\t", " ") for text in texts), pa.large_string()
    )
    vectors = column_values.to_matrix(column_values.parse_lists(spaced, name_row), name_row)
    return RowBatch(ids, vectors, {}, len(lines), progress, name_row(0))


def _split_id(line: str, number: int, layout: Layout) -> tuple[str, str]:
    """Split a line into its id and its components. Some of GloVe's words have spaces in them."""
    if layout.has_ids:
        label, *rest = SEPARATOR.split(_bare(line), 1)
        if not INTEGER.fullmatch(label):
            raise InputError(f"line {number:,} has the id {label!r:.40}, which is not a plain integer; add a header")
        return label, "".join(rest)
    word, *numbers = line.rstrip(" \n").rsplit(" ", layout.word_dim)
    if len(numbers) < layout.word_dim or (" " in word and NUMBER.fullmatch(word.rpartition(" ")[2])):
        raise InputError(f"line {number:,} is not a word and {layout.word_dim} numbers: {line.strip()!r:.40}")
    return word, " ".join(numbers)
