"""`sluicedb search` and `duplicates`: find a collection's best rows, and its pairs of near-duplicate rows."""

import itertools
import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import sluicedb
from sluicedb.cli.embedding import MODEL_NAMES, Embedder
from sluicedb.cli.options import (
    Database,
    Device,
    Fields,
    Json,
    Recall,
    VectorField,
    VectorsOn,
    Where,
    check_fields,
    field_cells,
    open_existing,
    parse_ids,
    parse_where,
    pick_fields,
    vector_field_of,
)
from sluicedb.cli.terminal import TABLE_ROWS, id_column, number_column, print_json, print_rows, progress, table_fields
from sluicedb.core import memory
from sluicedb.core.errors import InputError
from sluicedb.core.files.paths import local_path
from sluicedb.formats.array_files import map_vectors
from sluicedb.formats.json_text import to_json, unique_keys

DEFAULT_K = 10
DUPLICATE_COSINE = 0.99
SHOWN_IDS = 6  # of a group of duplicates, in a table
SCORE_NAMES = {"text": "bm25", "sparse": "dot"}

MatchBy = Literal["words", "meaning", "both"]  # by BM25, by embedding, or by the two fused


def search(
    database: Database,
    question: Annotated[str | None, Argument(help="Words to search for, in quotes.")] = None,
    by: Annotated[
        MatchBy | None, Option(help="How to match the question; both if the collection has the demo's model.")
    ] = None,
    vector: Annotated[str | None, Option(help="A query, as numbers: 0.1,0.2,0.3")] = None,
    like: Annotated[str | None, Option(help="Search with this id's vector, and leave it out.")] = None,
    queries: Annotated[Path | None, Option(help="A file of queries: .npy, .fvecs, .fbin and the like.")] = None,
    vector_field: VectorField = None,
    sparse: Annotated[str | None, Option(help='A sparse query, as JSON: {"7": 0.5, "12": 2}')] = None,
    weights: Annotated[
        list[str] | None, Option("--weight", help="KIND=NUMBER, such as text=2, in a fused search. Repeatable.")
    ] = None,
    k: Annotated[int | None, Option("-k", min=1, help=f"Hits for each query; {DEFAULT_K} unless given.")] = None,
    threshold: Annotated[float | None, Option(help="Instead of -k: every row that scores this or better.")] = None,
    where: Where = None,
    exclude: Annotated[list[str] | None, Option(help="An id to leave out. Repeatable.")] = None,
    group_by: Annotated[str | None, Option(help="Give the best row for each value of this field.")] = None,
    fields: Fields = None,
    recall: Recall = None,
    approximate: Annotated[bool, Option("--approximate", help="Use the recall given to `sluicedb index`.")] = False,
    device: Device = "auto",
    vectors_on: VectorsOn = "auto",
    as_json: Json = False,
) -> None:
    """Find a collection's best rows for a question, a vector or a sparse vector, or for several of them together."""
    import pyarrow as pa

    from sluicedb.formats import column_values

    vectors = sum(option is not None for option in (vector, like, queries))
    if vectors > 1 or not (vectors or question is not None or sparse is not None):
        raise BadParameter("give a question, --sparse, or one of --vector, --like and --queries")
    if vector_field and not vectors:
        raise BadParameter("--vector-field goes with --vector, --like or --queries")
    if by and (question is None or (vectors and by != "words")):
        raise BadParameter("--by needs a question, and only --by words can go with a vector")
    if threshold is not None and (k or group_by or weights or approximate or recall is not None):
        raise BadParameter("--threshold cannot go with -k, --group-by, --weight, --recall or --approximate")
    with open_existing(database, device, vectors_on=vectors_on) as db, progress("Searching", measured=False):
        info, query = db.info(), dict[str, Any]()
        check_fields(db, fields)
        excluded = parse_ids(db, [*(exclude or []), *([] if like is None else [like])])
        field, vector_metric = vector_field_of(info, vector_field) if vectors else ("vector", info.metric)
        is_multi = info.vectors.get(field, {}).get("multi", False)
        if like is not None:
            query["vector"] = _vector_of(db, excluded[-1], field)
        elif queries:
            query["vector"] = map_vectors(local_path(queries, "--queries"), is_multi)
        elif vector is not None and is_multi:
            query["vector"] = column_values.to_matrices([vector], field, lambda _: "--vector")
        elif vector is not None:
            query["vector"] = column_values.parse_lists(pa.array([vector]), lambda _: "--vector")
        if question is not None:
            query |= _question_query(question, "words" if vectors else by, info)
        if sparse is not None:
            query["sparse"] = column_values.to_sparse([sparse], "--sparse", None)
        metric = "fused" if len(query) > 1 else SCORE_NAMES.get(next(iter(query)), vector_metric)
        if field != "vector":
            query["vector"] = {field: query["vector"]}
        options: dict[str, Any] = {"where": parse_where(where), "exclude": excluded}
        if threshold is None:
            options |= {"group_by": group_by, "weights": _parse_weights(weights), "approximate": approximate}
            options["recall"] = recall
            found = db.search(k=k or DEFAULT_K, **query, **options)
        elif list(query) == ["vector"]:
            found = db.search_range(query["vector"], threshold, **options)
        else:
            raise BadParameter("--threshold is for a search by vector alone, or --by meaning")
    if as_json:
        metadata: Any = found.metadata
        if fields:
            metadata = ([[pick_fields(row, fields) for row in rows]] for rows in metadata)
        text = {"text": found.text} if info.text else {}
        print_json({"metric": metric, "ids": found.ids, "scores": found.scores, "metadata": metadata, **text})
    else:
        _print_hits(found, metric, info.text, fields or table_fields(info))


def _print_hits(found: "sluicedb.Found", metric: str, has_text: bool, shown: list[str]) -> None:
    """Print a table with a row for each hit. The query's number is shown only for a batch."""
    lists: list[Any] = [found.ids, found.scores, found.text, found.metadata]  # each has a list for each query
    many = len(found.ids) > 1
    rows = (
        [*[query] * many, rank, name, f"{score:#.7g}", *[text or ""] * has_text, *field_cells(row, shown)]
        for query, hits in enumerate(zip(*lists, strict=True))
        for rank, name, score, text, row in zip(itertools.count(1), *hits)
    )
    fixed = [*[number_column("query")] * many, number_column("rank"), id_column("id"), number_column(metric)]
    print_rows([*fixed, *["text"] * has_text, *shown], rows, sum(map(len, lists[0])), "hits")


def _vector_of(db: "sluicedb.Collection", name: Any, field: str) -> Any:
    """The stored vector of one id, as a batch of one query."""
    try:
        vectors = db.get([name]).vectors
    except KeyError as error:
        raise InputError(error.args[0]) from None
    if vectors is None:
        raise InputError("--like needs vectors, and this collection has none")
    if (vectors := vectors[field] if isinstance(vectors, dict) else vectors)[0] is None:
        raise InputError(f"the row with the id {name!r:.60} has no vector in {field!r}")
    return vectors


def _question_query(question: str, by: MatchBy | None, info: "sluicedb.Info") -> dict[str, Any]:
    """Turn a question into the `text` and `vector` arguments of `Collection.search`."""
    by = by or ("words" if info.model not in MODEL_NAMES else "both" if info.text else "meaning")
    question = question.encode(errors="replace").decode()  # bytes that were not text in the terminal's encoding
    if not question.strip():
        raise InputError("the question is empty")
    if by != "words" and info.model not in MODEL_NAMES:
        raise InputError(f"--by {by} needs a collection that was imported with --embed")
    if by != "meaning" and info.ids and not info.text:
        raise InputError("this collection has no text to search; import some with --text-column, or pass --vector")
    vector = {} if by == "words" else {"vector": Embedder().embed([question])}
    return vector if by == "meaning" else {**vector, "text": [question]}


def _parse_weights(options: list[str] | None) -> dict[str, float] | None:
    try:
        pairs = [(name, float(number)) for name, number in (option.split("=") for option in options or [])]
    except ValueError:
        raise InputError(f"--weight needs KIND=NUMBER, such as text=2, but got {' and '.join(options or [])}") from None
    return unique_keys(pairs) or None


def duplicates(
    database: Database,
    threshold: Annotated[
        float | None, Option(help=f"The worst score to report; {DUPLICATE_COSINE} under cosine unless given.")
    ] = None,
    groups: Annotated[
        bool, Option("--groups", help="List the groups that the pairs connect, and not the pairs.")
    ] = False,
    where: Where = None,
    recall: Recall = None,
    vector_field: VectorField = None,
    device: Device = "auto",
    vectors_on: VectorsOn = "auto",
    as_json: Json = False,
) -> None:
    """List every pair of rows that are nearly the same, the closest first, or their groups."""
    with open_existing(database, device, vectors_on=vectors_on) as db, ExitStack() as stack:
        _, metric = vector_field_of(db.info(), vector_field)
        if threshold is None and metric != "cosine":
            raise InputError(f"under {metric}, what is near depends on the data; pass --threshold")
        threshold, total = DUPLICATE_COSINE if threshold is None else threshold, 0
        if groups:
            with progress("Comparing", measured=False):
                found = db.duplicates(threshold, where=parse_where(where), field=vector_field, recall=recall)
            _print_groups(found, metric, as_json)
            return
        files = {name: stack.enter_context(memory.spool()) for name in ("left", "right", "scores")}
        rows: list[list[Any]] = []
        with progress("Comparing", measured=False):
            condition = parse_where(where)
            for batch in db.pair_batches(threshold, where=condition, ordered=True, field=vector_field, recall=recall):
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


def _print_groups(found: "sluicedb.Duplicates", metric: str, as_json: bool) -> None:
    """Print the groups that have several rows, the largest first. A group's ids are in the order written."""
    members = defaultdict(list)
    for name, label in zip(found.ids, found.labels, strict=True):
        if name != found.keep[label]:
            members[label].append(name)
    groups = [[found.keep[label], *members[label]] for label in sorted(members, key=lambda at: (-len(members[at]), at))]
    if as_json:
        print_json({"metric": metric, "groups": groups})
    else:
        shown = ([*map(str, ids[:SHOWN_IDS]), *["..."] * (len(ids) > SHOWN_IDS)] for ids in groups)
        rows = ([len(ids), first, ", ".join(others)] for ids, (first, *others) in zip(groups, shown, strict=True))
        print_rows([number_column("rows"), id_column("first"), "others"], rows, len(groups), "groups")
