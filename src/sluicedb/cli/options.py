"""Options that several commands share, as annotations that Typer reads."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import sluicedb
from sluicedb.core.errors import InputError
from sluicedb.formats.json_text import parse_json

MetricChoice = Literal["cosine", "dot", "l2"]
DtypeChoice = Literal["float32", "float16", "bfloat16"]
PlacementChoice = Literal["auto", "device", "host", "disk"]

VectorsOn = Annotated[PlacementChoice, Option(help="Where to keep the vectors while searching.")]
K = Annotated[int, Option("-k", min=1, help="Hits for each query.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N. AMD GPUs are also cuda.")]
Database = Annotated[Path, Argument(help="The collection's folder.")]
Fields = Annotated[list[str] | None, Option("--field", help="A field to show. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Timeout = Annotated[float | None, Option(min=0, help="Seconds to wait for another writer; without limit unless given.")]
Where = Annotated[str | None, Option(help='A filter, as JSON: {"year": {"$gte": 2020}}')]


def open_existing(
    path: Path, device: str = "cpu", read_only: bool = True, vectors_on: str = "auto", timeout: float | None = None
) -> "sluicedb.Collection":
    """Open a collection, and never create one."""
    if not read_only:
        sluicedb.open(path, device=device, read_only=True).close()  # a mistyped path must not become a collection
    return sluicedb.open(path, device=device, read_only=read_only, vectors_on=vectors_on, timeout=timeout)


def parse_where(text: str | None) -> Any:
    """Parse the JSON of --where."""
    try:
        condition = None if text is None else parse_json(text)
    except ValueError as error:
        advice = "put it in single quotes: '{\"year\": 2020}'"
        raise InputError(f"--where is not valid JSON ({error}); {advice}") from None
    if text is not None and condition is None:
        raise InputError('--where is null; it needs an object, such as {"year": 2020}')
    return condition


def parse_ids(db: "sluicedb.Collection", texts: list[str]) -> list[Any]:
    """Turn ids from the command line into the kind that the collection has."""
    if db.info().ids != "integer":
        return texts
    for text in texts:
        if not re.fullmatch(r"-?[0-9]+", text):
            raise InputError(f"this collection's ids are integers, and {text!r} is not one")
    return list(map(int, texts))


def check_fields(db: "sluicedb.Collection", names: list[str] | None) -> None:
    """Refuse a --field that the collection does not have."""
    from sluicedb.store.schema.fields import unknown_name_error

    known = list(db.fields)
    for name in names or []:
        if name not in known:
            raise unknown_name_error("field", name, known)
