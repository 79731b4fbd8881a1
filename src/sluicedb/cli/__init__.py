"""The `sluicedb` command. Each subcommand is a function whose docstring is its help.

A subcommand's module is named after it, except that `maintenance` holds info, index, compact, verify and backup.
These modules leave slow imports, such as PyArrow's, until their command runs.
"""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from sluicedb.cli import demo, doctor, duplicates, export, import_file, knn, maintenance, search
from sluicedb.cli.terminal import print_line, show_warnings

# What bad input, a missing extra, the disk, the network or the device can raise. Anything else is a bug of ours.
USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, ImportError, RuntimeError)

app = typer.Typer(
    help="Exact vector search, faster than a full scan.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("import")(import_file.import_file)
ON_COLLECTIONS = search.search, duplicates.duplicates, export.export, *maintenance.COMMANDS
for command in *ON_COLLECTIONS, demo.demo, knn.knn, doctor.doctor:
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Without `arguments` it reads the command line, and tunes the process's garbage collector."""
    if arguments is None:  # the collector's walks over what Numba and PyArrow import would take a third of the time
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    try:
        with show_warnings():
            app(arguments, prog_name="sluicedb")
    except USER_ERRORS as error:
        print_line(f"error: {str(error) or type(error).__name__}", style="red", stderr=True)
        sys.exit(1)
