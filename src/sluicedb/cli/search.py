"""`sluicedb search` and `sluicedb duplicates`."""

import itertools
import json
import re
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Column

from sluicedb.cli.embedding import MODEL_NAMES, Embedder
from sluicedb.cli.options import Database, Device, Json, Place, VectorsOn, Where, open_existing, parse_where
from sluicedb.cli.terminal import TABLE_ROWS, number_column, print_json, print_rows, waiting
from sluicedb.core import memory
from sluicedb.core.errors import InputError
from sluicedb.core.files.paths import local_path
from sluicedb.formats.json_text import distinct, to_json

if TYPE_CHECKING:
    from sluicedb.store.collection import Collection
    from sluicedb.store.query.results import Found, Info

HITS = 10
TABLE_FIELDS, FIELDS_BESIDE_TEXT = 6, 2
SCORES = {"text": "bm25", "sparse": "dot"}
DUPLICATE_COSINE = 0.99


class By(StrEnum):
    words = "words"
    meaning = "meaning"
    both = "both"


def search(
    database: Database,
    question: Annotated[str | None, typer.Argument(help="Words to search for, in quotes.")] = None,
    by: Annotated[
        By | None, typer.Option(help="How to match the question; both if the collection has the demo's model.")
    ] = None,
    vector: Annotated[str | None, typer.Option(help="A query, as numbers: 0.1,0.2,0.3")] = None,
    like: Annotated[str | None, typer.Option(help="Search with this id's vector, and leave it out.")] = None,
    queries: Annotated[Path | None, typer.Option(help="A .npy, .fvecs or .fbin file of queries.")] = None,
    sparse: Annotated[str | None, typer.Option(help='A sparse query, as JSON: {"7": 0.5, "12": 2}')] = None,
    weights: Annotated[
        list[str] | None, typer.Option("--weight", help="KIND=NUMBER, such as text=2, in a fused search. Repeatable.")
    ] = None,
    k: Annotated[int | None, typer.Option("-k", min=1, help=f"Hits for each query; {HITS} unless given.")] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Instead of -k: every row that scores this or better.")
    ] = None,
    where: Where = None,
    exclude: Annotated[list[str] | None, typer.Option(help="An id to leave out. Repeatable.")] = None,
    group_by: Annotated[str | None, typer.Option(help="Give the best row for each value of this field.")] = None,
    fields: Annotated[list[str] | None, typer.Option("--field", help="A field to show. Repeatable.")] = None,
    approximate: Annotated[bool, typer.Option("--approximate", help="Use what `sluicedb index` made.")] = False,
    device: Device = "auto",
    vectors_on: VectorsOn = Place.auto,
    as_json: Json = False,
) -> None:
    """Find a collection's best rows for a question, a vector or a sparse vector, or for several of them together."""
    from sluicedb.store.schema.fields import unknown_name_error

    vectors = sum(query is not None for query in (vector, like, queries))
    if vectors > 1 or not (vectors or question is not None or sparse is not None):
        raise typer.BadParameter("give a question, --sparse, or one of --vector, --like and --queries")
    if by and (question is None or (vectors and by != By.words)):
        raise typer.BadParameter("--by needs a question, and only --by words can go with a vector")
    if threshold is not None and (k or group_by or weights or approximate):
        raise typer.BadParameter("--threshold cannot go with -k, --group-by, --weight or --approximate")
    with open_existing(database, device, vectors_on=vectors_on.value) as db, waiting("Searching"):
        facts, known, asked = db.info(), list(db.fields), {}
        for name in fields or []:
            if name not in known:
                raise unknown_name_error("field", name, known)
        left_out = _ids(db, [*(exclude or []), *([] if like is None else [like])])
        if vectors:
            asked["vector"] = _like(db, left_out[-1]) if like is not None else _queries(vector, queries)
        if question is not None:
            asked |= _question(question, By.words if vectors else by, facts)
        if sparse is not None:
            asked["sparse"] = _sparse(sparse)
        metric = "fused" if len(asked) > 1 else SCORES.get(next(iter(asked)), facts.metric)
        scope: dict[str, Any] = {"where": parse_where(where), "exclude": left_out}
        if threshold is None:
            found = db.search(
                k=k or HITS, **asked, **scope, group_by=group_by, weights=_weights(weights), approximate=approximate
            )
        elif list(asked) == ["vector"]:
            found = db.search_range(asked["vector"], threshold, **scope)
        else:
            raise typer.BadParameter("--threshold is for a search by vector alone, or --by meaning")
    if as_json:
        metadata: Any = found.metadata
        if fields:
            metadata = ([[{n: v for n, v in row.items() if n in fields} for row in rows]] for rows in metadata)
        text = {"text": found.text} if facts.text else {}
        print_json({"metric": metric, "ids": found.ids, "scores": found.scores, "metadata": metadata, **text})
    else:
        _print_hits(found, metric, facts.text, fields or known[: FIELDS_BESIDE_TEXT if facts.text else TABLE_FIELDS])


def _print_hits(found: "Found", metric: str, has_text: bool, shown: list[str]) -> None:
    many = len(found.ids) > 1
    rows = (
        [*[query] * many, rank, name, f"{score:#.7g}", *[text or ""] * has_text, *(row.get(n, "") for n in shown)]
        for query, hits in enumerate(zip(found.ids, found.scores, found.text, found.metadata, strict=True))
        for rank, name, score, text, row in zip(itertools.count(1), *hits)
    )
    columns: list[Any] = [
        *[number_column("query")] * many,
        number_column("rank"),
        _id_column("id"),
        number_column(metric),
        *["text"] * has_text,
        *shown,
    ]
    print_rows(columns, rows, sum(map(len, found.ids)), "hits")


def duplicates(
    database: Database,
    threshold: Annotated[
        float | None, typer.Option(help=f"The worst score to report; {DUPLICATE_COSINE} under cosine unless given.")
    ] = None,
    where: Where = None,
    device: Device = "auto",
    vectors_on: VectorsOn = Place.auto,
    as_json: Json = False,
) -> None:
    """List every pair of rows that are nearly the same, the closest first."""
    with open_existing(database, device, vectors_on=vectors_on.value) as db, ExitStack() as stack:
        metric = db.metric
        if threshold is None and metric != "cosine":
            raise InputError(f"under {metric}, what is near depends on the data; pass --threshold")
        least, total = DUPLICATE_COSINE if threshold is None else threshold, 0
        files = {name: stack.enter_context(memory.spool()) for name in ("left", "right", "scores")}
        rows: list[list[Any]] = []
        with waiting("Comparing"):
            for batch in db.pair_batches(least, where=parse_where(where), ordered=True):
                total += len(batch.left)
                first = itertools.islice(zip(*batch, strict=True), TABLE_ROWS - len(rows))
                rows += ([left, right, f"{score:#.7g}"] for left, right, score in first)
                if as_json:  # which gives each column whole, so they wait in files, a line for each batch
                    for file, values in zip(files.values(), batch, strict=True):
                        file.write(f"{to_json(values)}\n".encode())
        if as_json:
            for file in files.values():
                file.seek(0)
            print_json({"metric": metric, **{name: map(json.loads, file) for name, file in files.items()}})
        else:
            print_rows([_id_column("earlier"), _id_column("later"), number_column(metric)], rows, total, "pairs")


def _id_column(header: str) -> Column:
    return Column(header, overflow="fold")


def _ids(db: "Collection", texts: list[str]) -> list[Any]:
    if db.info().ids != "integer":
        return texts
    for text in texts:
        if not re.fullmatch(r"-?[0-9]+", text):
            raise InputError(f"this collection's ids are integers, and {text!r} is not one")
    return list(map(int, texts))


def _like(db: "Collection", name: Any) -> Any:
    if db.dim == 0:
        raise InputError("--like needs vectors, and this collection has none")
    try:
        return db.get([name]).vectors
    except KeyError as error:
        raise InputError(error.args[0]) from None


def _question(question: str, by: By | None, facts: "Info") -> dict[str, Any]:
    by = by or (By.words if facts.model not in MODEL_NAMES else By.both if facts.text else By.meaning)
    question = question.encode(errors="replace").decode()  # bytes that were not text in the terminal's encoding
    if not question.strip():
        raise InputError("the question is empty")
    if by != By.words and facts.model not in MODEL_NAMES:
        raise InputError(f"--by {by} needs a collection that was imported with --embed")
    if by != By.meaning and facts.ids and not facts.text:
        raise InputError("this collection has no text to search; import some with --text-column, or pass --vector")
    vector = {} if by == By.words else {"vector": Embedder().embed([question])}
    return vector if by == By.meaning else {**vector, "text": [question]}


def _sparse(text: str) -> Any:
    from sluicedb.formats import vector_columns as vectors

    return vectors.sparse([text], "--sparse", None)


def _weights(options: list[str] | None) -> dict[str, float] | None:
    try:
        pairs = [(name, float(number)) for name, number in (option.split("=") for option in options or [])]
    except ValueError:
        raise InputError(f"--weight needs KIND=NUMBER, such as text=2, but got {' and '.join(options or [])}") from None
    return distinct(pairs) or None


def _queries(vector: str | None, file: Path | None) -> Any:
    import pyarrow as pa

    from sluicedb.formats import array_files
    from sluicedb.formats import vector_columns as vectors

    if file:
        return array_files.mapped(local_path(file, "--queries"))
    return vectors.lists(pa.array([vector]), lambda _: "--vector")
