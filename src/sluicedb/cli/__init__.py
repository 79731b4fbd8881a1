"""The `sluicedb` command. Each subcommand is a function whose docstring is its help.

A subcommand's module is named after it, except that `search` also holds duplicates, `rows` holds get and delete,
and `maintenance` holds info, index, compact, verify, backup, restore and doctor.
These modules leave slow imports, such as PyArrow's, until their command runs.
"""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

import sluicedb
from sluicedb.cli import demo, import_export, knn, maintenance, rows, search, serve
from sluicedb.cli.terminal import print_line

# What bad input, a missing extra, the disk, the network or the device can raise. Anything else is a bug of ours.
USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, ImportError, RuntimeError)

app = typer.Typer(
    help="Exact vector search, faster than a full scan.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "import": import_export.import_file,
    "search": search.search,
    "get": rows.get,
    "delete": rows.delete,
    "duplicates": search.duplicates,
    "export": import_export.export,
    "info": maintenance.info,
    "index": maintenance.index,
    "compact": maintenance.compact,
    "verify": maintenance.verify,
    "backup": maintenance.backup,
    "restore": maintenance.restore,
    "serve": serve.serve,
    "demo": demo.demo,
    "knn": knn.knn,
    "doctor": maintenance.doctor,
}
for name, command in COMMANDS.items():
    app.command(name, short_help=command.__doc__)(command)  # Typer wraps a summary that it is given, and cuts its own


def _print_version(asked: bool) -> None:
    if asked:
        print_line(f"sluicedb {sluicedb.__version__}")
        raise typer.Exit


@app.callback()
def _program_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


class _WarningHandler(logging.Handler):
    """Prints the library's warnings, such as what a write is waiting for or why a request failed, to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage(), style="yellow", stderr=True)
        if record.exc_info:
            for line in logging.Formatter().formatException(record.exc_info).split("\n"):
                print_line(line, stderr=True)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Without `arguments` it reads the command line, and tunes the process's garbage collector."""
    if arguments is None:  # the collector's walks over what Numba and PyArrow import would take a third of the time
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        for stream in sys.stdout, sys.stderr:  # Windows would give a pipe or a file a code page that lacks most letters
            if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    logger, handler = logging.getLogger("sluicedb"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        app(arguments, prog_name="sluicedb", windows_expand_args=False)  # a query is not a pattern of file names
    except USER_ERRORS as error:
        print_line(f"error: {str(error) or type(error).__name__}", style="red", stderr=True)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
