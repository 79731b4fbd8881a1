"""Build an index from an array or a stream of batches: train on the first rows, then encode them all.

If a stream goes on past the rows that were trained on, and its vectors are kept, the index is trained and encoded again
from a sample of all of them, because the start of a stream may be unlike the rest.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.kmeans import sample_numbers
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array, is_tensor, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.types import VectorBatches, VectorsLike
from sluicedb.core.vectors import BadRow, VectorSpec, batches_of, chunks, natural_dtype
from sluicedb.dense.accessors import gather
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq import training
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.search import DEFAULT_REFINE, default_probes
from sluicedb.ivfpq.version import IVFPQVersion, bad_row_error

STREAM_ROWS = 2**19  # the fewest rows of a stream that are collected before training


class TrainingOptions(NamedTuple):
    """The caller's arguments for `training.train`, which checks them."""

    metric: str
    lists: int | None
    subvectors: int | None
    bits: int
    seed: int


def build(
    backend: Backend, vectors: VectorBatches, options: TrainingOptions, keep_vectors: bool, vectors_on: str
) -> IVFPQVersion:
    """Make the first version of an index. See `IVFPQ.build`."""
    source = batches_of(vectors)
    batches = _as_matrices(source, one_type=keep_vectors)
    lists = 0 if options.lists is None else checks.positive(options.lists, "lists")
    wanted = max(STREAM_ROWS, training.ROWS_PER_LIST * lists)
    first = _collect_rows(batches, wanted, copy=not isinstance(source, list | tuple))
    quantiser, trained_on = _train_on_batches(backend, first, wanted, options)
    spec = VectorSpec(quantiser.dim, options.metric, natural_dtype(first[0]))
    stored = DenseVersion.new(backend, spec, sum(map(len, first)) if keep_vectors else 0, vectors_on)
    version = _untuned_version(InvertedLists.empty(Coder(backend, quantiser)), stored, keep_vectors)
    version = version.append(itertools.chain(first, batches))
    return _retrain(version.vectors, options) if keep_vectors and version.live > trained_on else version


def _untuned_version(lists: InvertedLists, stored: DenseVersion, keep_vectors: bool) -> IVFPQVersion:
    return IVFPQVersion(lists, stored, keep_vectors, default_probes(lists.list_count), DEFAULT_REFINE * keep_vectors)


def _retrain(stored: DenseVersion, options: TrainingOptions) -> IVFPQVersion:
    """Train on a sample of all the stored rows, and encode them again."""
    backend, count = stored.backend, stored.slots
    options = options._replace(lists=options.lists or training.default_lists(count))
    sample = gather(stored, sample_numbers(count, training.sample_size(count, options.lists), 0))
    coder = Coder(backend, training.train(backend, sample, *options))
    lists = InvertedLists.empty(coder)
    with progress("Encoding", count) as advance:
        for part in chunks(count, stored.spec):
            lists = lists.append(*coder.encode(stored.table.vectors[part], advance))
    return _untuned_version(lists, stored, keep_vectors=True)


def _as_matrices(source: Iterable[VectorsLike], one_type: bool) -> Iterator[Array]:
    """Yield each batch as [rows, dim]. With `one_type`, refuse a batch that the first one's type may not hold."""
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


def _collect_rows(batches: Iterator[Array], wanted: int, copy: bool) -> list[Array]:
    """Take batches until they have `wanted` rows in all. A stream needs `copy`, because it may refill one buffer."""
    held: list[Array] = []
    for batch in batches:
        if (wanted := wanted - len(batch)) <= 0:
            return [*held, batch]  # the last needs no copy: the stream does not move on until it has been added
        held.append((batch.clone() if is_tensor(batch) else batch.copy()) if copy else batch)
    return held


def _train_on_batches(
    backend: Backend, batches: list[Array], max_rows: int, options: TrainingOptions
) -> tuple[Quantiser, int]:
    """Return a quantiser, and how many rows its sample was drawn from.

    Only the last batch can have more than `max_rows`. It may not fit in memory, so no more than that is copied.
    """
    rows = batches[0] if len(batches) == 1 else np.concatenate([to_numpy(batch[:max_rows]) for batch in batches])
    try:
        return training.train(backend, rows, *options), len(rows)
    except BadRow as bad:
        raise bad_row_error(rows[bad.position], bad.position, "float32", options.metric) from None
