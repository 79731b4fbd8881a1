"""`sluicedb duplicates`: list the pairs of rows that are nearly the same."""

import itertools
import json
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from sluicedb.cli.options import Database, Device, Json, VectorsOn, Where, open_existing, parse_where
from sluicedb.cli.terminal import TABLE_ROWS, activity_bar, id_column, number_column, print_json, print_rows
from sluicedb.core import memory
from sluicedb.core.errors import InputError
from sluicedb.formats.json_text import to_json

DUPLICATE_COSINE = 0.99


def duplicates(
    database: Database,
    threshold: Annotated[
        float | None, typer.Option(help=f"The worst score to report; {DUPLICATE_COSINE} under cosine unless given.")
    ] = None,
    where: Where = None,
    device: Device = "auto",
    vectors_on: VectorsOn = "auto",
    as_json: Json = False,
) -> None:
    """List every pair of rows that are nearly the same, the closest first."""
    with open_existing(database, device, vectors_on=vectors_on) as db, ExitStack() as stack:
        metric = db.metric
        if threshold is None and metric != "cosine":
            raise InputError(f"under {metric}, what is near depends on the data; pass --threshold")
        threshold, total = DUPLICATE_COSINE if threshold is None else threshold, 0
        files = {name: stack.enter_context(memory.spool()) for name in ("left", "right", "scores")}
        rows: list[list[Any]] = []
        with activity_bar("Comparing"):
            for batch in db.pair_batches(threshold, where=parse_where(where), ordered=True):
                total += len(batch.left)
                first = itertools.islice(zip(*batch, strict=True), TABLE_ROWS - len(rows))
                rows += ([left, right, f"{score:#.7g}"] for left, right, score in first)
                if as_json:  # JSON gives each column whole, so the columns wait in files, a line for each batch
                    for file, values in zip(files.values(), batch, strict=True):
                        file.write(f"{to_json(values)}\n".encode())
        if as_json:
            for file in files.values():
                file.seek(0)
            print_json({"metric": metric, **{name: map(json.loads, file) for name, file in files.items()}})
        else:
            print_rows([id_column("earlier"), id_column("later"), number_column(metric)], rows, total, "pairs")
