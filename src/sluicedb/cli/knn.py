"""`sluicedb knn`: nearest neighbours between two .npy files."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

import sluicedb
from sluicedb.cli.options import Device, DtypeChoice, Json, K, MetricChoice, Recall
from sluicedb.cli.terminal import number_column, print_json, print_line, print_rows
from sluicedb.core import checks
from sluicedb.core.errors import InputError
from sluicedb.core.files.paths import local_path, replacing
from sluicedb.dense.index import partition_if_it_pays
from sluicedb.formats.array_files import map_npy


def knn(
    corpus: Annotated[Path, Argument(help="A .npy file of shape (rows, dim).")],
    queries: Annotated[Path, Argument(help="A .npy file of shape (queries, dim) or (dim,).")],
    k: K = 10,
    metric: Annotated[MetricChoice, Option(help="l2 is the squared distance. hamming takes packed bits.")] = "cosine",
    dtype: Annotated[DtypeChoice | None, Option(help="Store the rows as this type, not the file's.")] = None,
    recall: Recall = None,
    device: Device = "auto",
    as_json: Json = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Write ids and scores to a .npz file.")] = None,
) -> None:
    """Find each query's nearest rows in a corpus: exactly, unless --recall is given."""
    checks.recall(recall)
    corpus, queries = local_path(corpus, "the corpus"), local_path(queries, "the file of queries")
    if output:  # a bad name is refused before the search, and not after it
        if (output := local_path(output, "--output")).suffix != ".npz":
            raise InputError(f"--output is {output}; it needs a name that ends in .npz")
        if not output.parent.is_dir():
            raise InputError(f"--output is {output}, but there is no folder {output.parent}")
    rows, batch = map_npy(corpus), map_npy(queries)
    if rows.ndim != 2:
        raise InputError(f"{corpus} has shape {rows.shape}; a corpus needs (rows, dim)")
    if batch.ndim not in (1, 2) or batch.shape[-1] != rows.shape[1]:
        raise InputError(f"{queries} has shape {batch.shape}; to match {corpus} it needs (queries, {rows.shape[1]})")

    index, batch = sluicedb.Index.build(rows, metric, dtype, device), np.atleast_2d(batch)
    partition_if_it_pays(index, len(batch), recall)
    scores, ids = index.search(batch, k, recall=recall)

    if output:
        with replacing(output) as file:
            np.savez(file, ids=ids, scores=scores)
        print_line(f"Wrote ids and scores of shape {ids.shape} to {output}", stderr=True)
    if as_json:
        lists = {"ids": ([row.tolist()] for row in ids), "scores": ([row.tolist()] for row in scores)}
        print_json({"metric": metric, **lists})
    elif not output:
        hits = ((query, at + 1, ids[query, at], f"{scores[query, at]:#.7g}") for query, at in np.ndindex(ids.shape))
        print_rows([number_column(name) for name in ("query", "rank", "row", metric)], hits, ids.size, "hits")
