"""Train on an array or a stream, and add all its rows."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, is_tensor, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.vectors import BadRow, VectorSpec, batches_of, chunks, natural_dtype
from sluicedb.dense.accessors import gather
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq import search, training
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.kmeans import sample_numbers
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.version import IVFPQVersion, refusal

STREAM_ROWS = 2**19  # an iterable's first rows, on which to train while the rest are still to come


def built(
    backend: Backend, vectors: Any, metric: str, place: str, kept: bool, lists: Any, *choices: Any
) -> IVFPQVersion:
    """`choices` are the arguments of `training.train` that follow `lists`."""
    source = batches_of(vectors)
    batches = _matrices(source, kept)
    wanted = max(STREAM_ROWS, 0 if lists is None else training.ROWS_PER_LIST * checks.positive(lists, "lists"))
    first = _first_rows(batches, wanted, copy=not isinstance(source, list | tuple))
    quantiser, seen = _trained(backend, first, wanted, metric, lists, *choices)
    spec = VectorSpec(quantiser.dim, metric, natural_dtype(first[0]))
    stored = DenseVersion.new(backend, spec, sum(map(len, first)) if kept else 0, place)
    settings = search.default_probes(quantiser.lists), search.DEFAULT_REFINE if kept else 0
    version = IVFPQVersion(InvertedLists.empty(Coder(backend, quantiser)), stored, kept, *settings)
    version = version.extended(itertools.chain(first, batches))
    return _retrained(version.vectors, lists, *choices) if kept and len(version.lists) > seen else version


def _retrained(stored: DenseVersion, lists: Any, *choices: Any) -> IVFPQVersion:
    """Trained on a sample of all the stored rows, as the start of a stream may be unlike the rest."""
    backend, count, spec = stored.backend, stored.slots, stored.table.spec
    lists = lists or training.default_lists(count)
    sample = gather(stored, sample_numbers(count, training.sample_size(count, lists), 0))
    coder = Coder(backend, training.train(backend, sample, spec.metric, lists, *choices))
    filed = InvertedLists.empty(coder)
    with progress("Encoding", count) as advance:
        for part in chunks(count, spec):
            filed = filed.append(*coder.encode(stored.table.vectors[part], advance))
    return IVFPQVersion(filed, stored, True, search.default_probes(coder.quantiser.lists), search.DEFAULT_REFINE)


def _matrices(source: Iterable[Any], one_type: bool) -> Iterator[Array]:
    """Each batch as [rows, dim]."""
    batches = (as_array(batch, "vectors") for batch in source)
    first = next((batch for batch in batches if tuple(batch.shape) != (0,)), None)
    if first is None or first.ndim not in (1, 2):
        got = "nothing" if first is None else f"shape {tuple(first.shape)}"
        raise InputError(f"vectors must have shape (rows, dim), with at least one row to train on, but got {got}")
    dim, dtype = checks.dimension(first.shape[-1]), natural_dtype(first)
    for batch in itertools.chain([first], batches):
        if one_type and len(batch) and dtype not in ("float32", natural_dtype(batch)):
            raise InputError(f"a batch is {natural_dtype(batch)}, but the first was {dtype}; give them all one type")
        yield checks.matrix(batch, dim, "vectors")


def _first_rows(batches: Iterator[Array], wanted: int, copy: bool) -> list[Array]:
    """Batches until they have so many rows between them. A stream's need a `copy`, as it may refill one buffer."""
    held: list[Array] = []
    for batch in batches:
        if (wanted := wanted - len(batch)) <= 0:
            return [*held, batch]  # the stream does not move on until this one has been added
        held.append((batch.clone() if is_tensor(batch) else batch.copy()) if copy else batch)
    return held


def _trained(backend: Backend, batches: list[Array], most: int, metric: str, *choices: Any) -> tuple[Quantiser, int]:
    """Also how many rows it drew on. Only the last batch can have more than `most`, and it may not fit in memory."""
    rows = batches[0] if len(batches) == 1 else np.concatenate([to_numpy(batch[:most]) for batch in batches])
    try:
        return training.train(backend, rows, metric, *choices), len(rows)
    except BadRow as bad:
        raise refusal(rows[bad.position], bad.position, "float32", metric) from None
