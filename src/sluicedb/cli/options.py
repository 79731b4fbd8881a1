"""Options that several commands share, as annotations that Typer reads."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

from typer import Argument, Option

import sluicedb
from sluicedb.core.errors import InputError
from sluicedb.formats.json_text import parse_json

ID_PATTERNS = {
    "integer": ("integers", r"-?[0-9]+", int),
    "uuid": ("UUIDs", r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", UUID),
}

MetricChoice = Literal["cosine", "dot", "l2", "hamming"]
DtypeChoice = Literal["float32", "float16", "bfloat16", "int8", "uint8"]
PlacementChoice = Literal["auto", "device", "host", "disk"]

VectorsOn = Annotated[PlacementChoice, Option(help="Where to keep the vectors while searching.")]
K = Annotated[int, Option("-k", min=1, help="Hits for each query.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N. AMD GPUs are also cuda.")]
Database = Annotated[Path, Argument(help="The collection's folder.")]
Fields = Annotated[list[str] | None, Option("--field", help="A field or dotted path to show. Repeatable.")]
VectorField = Annotated[str | None, Option(help="A named vector field to use, in place of the default one.")]
Recall = Annotated[float | None, Option(help="The share of the exact answer that is enough, such as 0.95.")]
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
    kind = db.id_kind
    if kind not in ID_PATTERNS:
        return texts
    noun, pattern, parse = ID_PATTERNS[kind]
    for text in texts:
        if not re.fullmatch(pattern, text):
            raise InputError(f"this collection's ids are {noun}, and {text!r} is not one")
    return list(map(parse, texts))


def vector_field_of(info: "sluicedb.Info", option: str | None) -> tuple[str, str]:
    """The name and metric of the vector field that --vector-field names, or else of the default or the only one."""
    from sluicedb.store.schema.fields import DEFAULT_VECTOR, unknown_name_error

    metrics = {name: each["metric"] for name, each in info.vectors.items()}
    if info.dim or not metrics:
        metrics[DEFAULT_VECTOR] = info.metric
    if option is None and DEFAULT_VECTOR not in metrics and len(metrics) > 1:
        raise InputError(f"there is no default vector field; pass --vector-field with one of {', '.join(metrics)}")
    name = option or (DEFAULT_VECTOR if DEFAULT_VECTOR in metrics else next(iter(metrics)))
    if name not in metrics:
        raise unknown_name_error("vector field", name, list(metrics))
    return name, metrics[name]


def check_fields(db: "sluicedb.Collection", names: list[str] | None) -> None:
    """Refuse a --field that the collection does not have."""
    from sluicedb.store.schema.fields import unknown_name_error

    fields = db.fields
    for name in names or []:
        if not any(
            name == field or (kind == "json" and name.startswith(f"{field}.")) for field, kind in fields.items()
        ):
            raise unknown_name_error("field", name, list(fields))


def pick_fields(metadata: dict[str, Any], names: list[str] | None) -> dict[str, Any]:
    """The values of a row at the dotted paths of --field, or all its fields if that is not given."""
    if not names:
        return metadata
    return {name: value for name in names if (value := _at_path(metadata, name)) is not None}


def field_cells(metadata: dict[str, Any], names: list[str]) -> list[Any]:
    """A cell of a table for each name, which is empty where the row has no value."""
    values = pick_fields(metadata, names)
    return [values.get(name, "") for name in names]


def _at_path(value: Any, path: str) -> Any:
    """Follow a path through dicts, whose keys may have dots, and through a list to each of its elements."""
    if isinstance(value, list):
        return [found for each in value if (found := _at_path(each, path)) is not None] or None
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    inner = (_at_path(member, path[len(key) + 1 :]) for key, member in value.items() if path.startswith(f"{key}."))
    return next((found for found in inner if found is not None), None)
