"""Options that several commands share, as annotations that Typer reads."""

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
        return None if text is None else parse_json(text)
    except ValueError as error:
        advice = "put it in single quotes: '{\"year\": 2020}'"
        raise InputError(f"--where is not valid JSON ({error}); {advice}") from None
