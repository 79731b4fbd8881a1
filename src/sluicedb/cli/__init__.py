"""The `sluicedb` command. Each subcommand has its own module, which leaves slow imports until it runs."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from sluicedb.cli.demo import demo
from sluicedb.cli.doctor import doctor
from sluicedb.cli.exporting import export
from sluicedb.cli.importing import import_file
from sluicedb.cli.knn import knn
from sluicedb.cli.searching import duplicates, search
from sluicedb.cli.terminal import USER_ERRORS, print_error, printing_notices
from sluicedb.cli.upkeep import backup, compact, index, info, verify

app = typer.Typer(
    help="Exact vector search, faster than a full scan.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("import")(import_file)
for command in (search, duplicates, info, export, index, compact, verify, backup, demo, knn, doctor):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Without `arguments` it reads the command line, and has the process to itself."""
    if arguments is None:  # walking the objects that Numba and PyArrow make on import would take a third of the time
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    try:
        with printing_notices():
            app(arguments, prog_name="sluicedb")
    except USER_ERRORS as error:
        print_error(error)
        sys.exit(1)
