"""Read text and Markdown files, one or a folder of them, as rows that each hold a passage."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt

from sluicedb.core.errors import InputError
from sluicedb.formats import column_values, table_folders
from sluicedb.formats.column_mapping import BATCH_BYTES, ColumnMapping, RowBatch
from sluicedb.formats.text_files import format_suffix, open_text

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
SUFFIXES = (".txt", ".text", ".rst", *MARKDOWN_SUFFIXES)
MAX_CHARACTERS = 2**24  # in one file, which is read whole
COLUMNS = ("id", "text", "source", "line", "heading")
PASSAGE_ID = re.compile(r"(.*)#[1-9][0-9]*", re.DOTALL)  # a file's name, and the passage's number in it
FRONT_MATTER = re.compile(r"---\n.*?\n---(?=\n|$)", re.DOTALL)
BREAKS = [re.compile(pattern) for pattern in (r"\n[ \t]*\n", r"(?<=[.!?])\s|(?<=\u3002)", r"\n", r"\s")]  # best first
NOT_BLANK = re.compile(r"\S")

_markdown = MarkdownIt("commonmark").disable("inline")


def list_files(path: Path) -> dict[str, Path]:
    """A folder's documents, by their paths within it, without names that start with ".". A file stands for itself."""
    if not path.is_dir():
        return {path.name: path}
    return {file.relative_to(path).as_posix(): file for file in table_folders.find_files(path, SUFFIXES, (".",))}


def read(path: Path, mapping: ColumnMapping) -> Iterator[RowBatch]:
    """Yield the passages in batches."""
    files = list_files(path)
    rows: list[tuple[Any, ...]] = []
    size = 0
    for at, (source, file) in enumerate(files.items()):
        with table_folders.prefix_errors(file, path):
            text = _read_text(file, mapping.encoding)
        passages = _passages(text, format_suffix(file) in MARKDOWN_SUFFIXES, mapping.passage_size)
        for number, (passage, line, heading) in enumerate(passages, 1):
            rows.append((f"{source}#{number}", passage, source, line, heading))
            if (size := size + len(passage) + 256) > BATCH_BYTES // 4:
                yield _to_batch(rows, mapping, at / len(files))
                rows, size = [], 0
    if rows:
        yield _to_batch(rows, mapping, 1.0)


def _read_text(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as file:
        text = file.text.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"it has more than {MAX_CHARACTERS:,} characters; split it into smaller files")
    if "\0" in text:
        raise InputError("it has NUL characters, so it is not text, or is UTF-16; see --encoding")
    return text


def _to_batch(rows: list[tuple[Any, ...]], mapping: ColumnMapping, progress: float) -> RowBatch:
    columns = dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
    return column_values.to_batch(columns, len(rows), mapping, lambda row: f"the passage {rows[row][0]}", progress)


def _passages(text: str, is_markdown: bool, size: int) -> Iterator[tuple[str, int, str | None]]:
    """Yield each passage, the number of its first line, and the heading that it is under. A size of 0 is no limit."""
    sections = _sections(text) if is_markdown and size else {0: None}
    line, counted = 1, 0
    for (start, heading), stop in zip(sections.items(), [*list(sections)[1:], len(text)], strict=True):
        while found := NOT_BLANK.search(text, start, stop):
            first = found.start()
            start = _passage_end(text, first, size) if size and stop - first > size else stop
            line, counted = line + text.count("\n", counted, first), first
            yield text[first:start].rstrip(), line, heading


def _passage_end(text: str, start: int, size: int) -> int:
    """Where to end a passage: at the last of the best kind of break that leaves it at least a third full."""
    for pattern in BREAKS:
        ends = (found.start() for found in pattern.finditer(text, start + size // 3 + 1, start + size + 2))
        if end := max((end for end in ends if end <= start + size), default=0):
            return end
    return start + size


def _sections(text: str) -> dict[int, str | None]:
    """The heading of each section, by where it starts. A heading with nothing under it stays with the next section."""
    line_starts = [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]
    front = found[0] if (found := FRONT_MATTER.match(text)) else ""  # whose last line would read as a heading
    tokens = _markdown.parse("\n" * front.count("\n") + text[len(front) :])
    sections: dict[int, str | None] = {0: None}
    start, has_body = 0, False
    for token, following in itertools.pairwise(tokens):
        if token.level or not token.map:
            continue
        if token.type == "heading_open":
            start = line_starts[token.map[0]] if has_body else start
            sections[start] = following.content
        has_body = token.type != "heading_open"
    return sections
