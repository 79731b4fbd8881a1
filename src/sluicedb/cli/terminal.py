"""Printing. Text from users, files and exceptions goes through `printable`, and no console here reads markup."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Column, Table

import sluicedb
from sluicedb.formats.json_text import as_text, to_json

TABLE_ROWS = 200  # the most that a table shows
TABLE_FIELDS, FIELDS_BESIDE_TEXT = 6, 2
CELL_WIDTH = 50


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: object) -> str:
    """Make text one line, with control characters spelt out so that a terminal cannot act on them."""
    line = " ".join(str(text).split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def print_line(text: object, *, style: str | None = None, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text), style=style, soft_wrap=True)


def table(*columns: Column | str, header: bool = True) -> Table:
    """A table without borders."""
    return Table(*columns, box=None, pad_edge=False, show_header=header)


def table_fields(info: "sluicedb.Info") -> list[str]:
    """The fields that a table of rows shows unless --field names some."""
    return list(info.fields)[: FIELDS_BESIDE_TEXT if info.text else TABLE_FIELDS]


def number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def id_column(header: str) -> Column:
    """A column whose values wrap, because an id that is cut short is of no use."""
    return Column(header, overflow="fold")


def print_rows(columns: Sequence[Column | str], rows: Iterable[Sequence[object]], total: int, noun: str) -> None:
    """Print the first rows of `total` as a table. Columns given by name hold users' values, and are cut to fit."""
    if not total:
        print_line(f"No {noun}.", stderr=True)
        return
    lines = table(*(Column(printable(c), max_width=CELL_WIDTH) if isinstance(c, str) else c for c in columns))
    for row in itertools.islice(rows, TABLE_ROWS):
        cells = zip(columns, row, strict=True)
        lines.add_row(*(_shorten(value) if isinstance(column, str) else printable(value) for column, value in cells))
    console().print(lines)
    if total > TABLE_ROWS:
        print_line(f"These are the first {TABLE_ROWS} of {total:,} {noun}; --json gives all.", stderr=True)


def _shorten(value: object) -> str:
    parts = value if isinstance(value, list) else [value]
    text = ", ".join(
        json.dumps(p, ensure_ascii=False, default=as_text) if isinstance(p, dict | list) else str(p) for p in parts
    )
    return printable(text if len(text) <= 3 * CELL_WIDTH else f"{text[: 3 * CELL_WIDTH - 3]}...")


def print_outcome(as_json: bool, values: object, sentence: str) -> None:
    """Report what a command did, as JSON or as one sentence."""
    if as_json:
        print_json(values)
    else:
        print_line(sentence)


def print_json(value: object) -> None:
    """Print a value as one line of JSON, without holding all its text at once."""
    sys.stdout.writelines(_json_pieces(value))
    print()


def _json_pieces(value: object) -> Iterator[str]:
    """Yield the text of `to_json` in pieces. An iterator stands for a list, and yields lists of that list's items."""
    if isinstance(value, dict):
        yield "{"
        for at, (name, member) in enumerate(value.items()):
            yield f"{', ' * (at > 0)}{to_json(name)}: "
            yield from _json_pieces(member)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for at, run in enumerate(([item] for item in value) if isinstance(value, list) else value):
            yield ", " * (at > 0) + to_json(run)[1:-1]
        yield "]"
    else:
        yield to_json(value)


@contextmanager
def progress(title: str, measured: bool = True) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if standard error is a terminal. The body gets a function to report the share done.

    For work that is not `measured`, the bar only shows that something is happening.
    """
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    screen, columns = console(stderr=True), (title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(title, total=1 if measured else None)
        yield lambda share: bar.update(task, completed=min(share, 0.99))  # at 1 its clock would stop
