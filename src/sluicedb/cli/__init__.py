"""The `sluicedb` command. Each subcommand has its own module, which leaves slow imports until it runs."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from sluicedb.cli import demo, doctor, export, import_file, knn, maintenance, search
from sluicedb.cli.terminal import USER_ERRORS, print_error, printing_notices

app = typer.Typer(
    help="Exact vector search, faster than a full scan.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("import")(import_file.import_file)
for command in (
    search.search,
    search.duplicates,
    maintenance.info,
    export.export,
    maintenance.index,
    maintenance.compact,
    maintenance.verify,
    maintenance.backup,
    demo.demo,
    knn.knn,
    doctor.doctor,
):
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
