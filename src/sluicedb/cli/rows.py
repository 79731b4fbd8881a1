"""`sluicedb get` and `delete`: show and remove a collection's rows, by id or by filter."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from numpy.typing import NDArray
from typer import Argument, BadParameter, Option

import sluicedb
from sluicedb.cli.options import (
    Database,
    Fields,
    Json,
    Timeout,
    Where,
    check_fields,
    field_cells,
    open_existing,
    parse_ids,
    parse_where,
    pick_fields,
)
from sluicedb.cli.terminal import id_column, print_json, print_outcome, print_rows, table_fields
from sluicedb.core.errors import InputError

BATCH_ROWS = 256

Ids = Annotated[list[str] | None, Argument(help="Ids. Put -- before any that starts with a dash.")]


def get(
    database: Database,
    ids: Ids = None,
    where: Where = None,
    limit: Annotated[int | None, Option(min=1, help="Stop after this many rows.")] = None,
    fields: Fields = None,
    vectors: Annotated[bool, Option("--vectors", help="Show the dense and sparse vectors too.")] = False,
    missing_ok: Annotated[bool, Option("--missing-ok", help="Leave out ids that have no row.")] = False,
    as_json: Json = False,
) -> None:
    """Show the rows that have these ids, or that pass a filter, or else all rows."""
    if ids and where is not None:
        raise BadParameter("give ids or --where, but not both")
    with open_existing(database) as db:
        info = db.info()
        check_fields(db, fields)
        if ids:
            try:
                found = db.get(parse_ids(db, ids), missing_ok=missing_ok)
            except KeyError as error:
                raise InputError(f"{error.args[0]}; --missing-ok leaves such ids out") from None
            total, batches = len(found), iter([found])
        else:
            total, batches = db.count(condition := parse_where(where)), db.batches(condition, BATCH_ROWS)
        present = {
            "text": info.text,
            "vector": vectors and info.dim,
            **dict.fromkeys(info.vectors, vectors),
            "sparse": vectors and info.sparse,
        }
        parts = [name for name, wanted in present.items() if wanted]
        rows = itertools.islice(_to_dicts(batches, parts, fields), limit)
        if as_json:
            print_json([row] for row in rows)
            return
        shown = fields or table_fields(info)
        cells = (
            [row["id"], *(row[part] or "" for part in parts), *field_cells(row["metadata"], shown)] for row in rows
        )
        print_rows([id_column("id"), *parts, *shown], cells, min(total, limit or total), "rows")


def _to_dicts(
    batches: Iterable["sluicedb.Records"], parts: list[str], fields: list[str] | None
) -> Iterator[dict[str, Any]]:
    """Yield each row's id, the named `parts` of it, and its metadata, which `fields` may narrow."""
    for batch in batches:
        columns = [_part(batch, part) for part in parts]
        for name, metadata, *values in zip(batch.ids, batch.metadata, *columns, strict=True):
            yield {"id": name, **dict(zip(parts, values, strict=True)), "metadata": pick_fields(metadata, fields)}


def _part(batch: "sluicedb.Records", name: str) -> list[Any]:
    """Each row's text, sparse vector or vector of a field, as JSON can hold it."""
    if name in ("text", "sparse"):
        return batch.text if name == "text" else batch.sparse
    vectors = batch.vectors[name] if isinstance(batch.vectors, dict) else batch.vectors
    return [None if vector is None else _as_numbers(vector) for vector in vectors]


def _as_numbers(vector: NDArray[Any]) -> Any:
    return (vector if vector.dtype.kind in "iu" else vector.astype(float)).tolist()


def delete(
    database: Database, ids: Ids = None, where: Where = None, timeout: Timeout = None, as_json: Json = False
) -> None:
    """Delete the rows that have these ids, or that pass a filter, or both if both are given."""
    if not ids and where is None:
        raise BadParameter("give the ids to delete, or --where")
    condition = parse_where(where)
    with open_existing(database, read_only=False, timeout=timeout) as db:
        deleted = db.delete(parse_ids(db, ids) if ids else None, condition)
        left = len(db)
    print_outcome(
        as_json, {"deleted": deleted, "rows": left}, f"Deleted {deleted:,} rows. {database} now has {left:,}."
    )
