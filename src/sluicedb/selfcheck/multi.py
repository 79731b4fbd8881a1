"""The self-check of a backend's multi-vector search against NumPy."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sluicedb import backends, reference
from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import numpy_dtype, to_numpy
from sluicedb.core.matrices import Matrices
from sluicedb.core.vectors import VectorSpec
from sluicedb.multi.search import MatrixQueries, nearest
from sluicedb.multi.version import MultiVersion

SPECS = (VectorSpec(128, "dot", "float16"), VectorSpec(150, "l2", "float32"))
LENGTHS = (1, 70, 3, 130, 16, 2)  # of the first documents. The rest have a row or two
BATCHES = ((5,), (33, 9), (9, 40, 30))  # the rows of each query. Between them they reach every tile
DOCUMENTS = 80  # enough to be screened


def checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str]]]:
    """The named checks that `sluicedb doctor` runs."""
    for spec in SPECS:
        yield f"multi-vector search, {spec.metric}, {spec.dtype}", partial(first_use, backend, spec)


def first_use(backend: Backend, spec: VectorSpec) -> str:
    """Check the ceilings and the hits of a few batches. Describes the first fault, or returns ""."""
    rng, interpreted = np.random.default_rng(0), backend.name == "interpreter"
    lengths = LENGTHS[:3] if interpreted else [*LENGTHS, *rng.integers(1, 3, DOCUMENTS)]
    matrices = [(rng.standard_normal((rows, spec.dim)) + 0.5).astype(numpy_dtype(spec.dtype)) for rows in lengths]
    documents = MultiVersion.new(backend, spec).append(Matrices.join(matrices)).sketched().documents
    kernels, sign = backends.kernels(backend, "multi"), -1 if spec.metric == "l2" else 1
    for batch in BATCHES[:1] if interpreted else BATCHES:
        queries = [(rng.standard_normal((rows, spec.dim)) + 0.5).astype(np.float32) for rows in batch]
        wide = reference.maxsim_scores(matrices, queries, spec.metric)
        prepared = kernels.prepare(documents.table, Matrices.join(queries))
        ceilings = to_numpy(kernels.ceilings(documents.table, prepared, documents.spans[None]))
        kernels.finish(prepared)
        if not (ceilings >= (sign * wide).astype(np.float32)).all():
            return f"a document's ceiling is below its score, for queries of {batch} rows"
        scores, ids = map(to_numpy, nearest(documents, MatrixQueries(queries, spec, "queries"), 2))
        best_scores, best_ids = reference.best(wide, 2, spec.metric)
        if not (np.array_equal(scores, best_scores) and np.array_equal(ids, best_ids)):
            return f"the best documents are wrong, for queries of {batch} rows"
    return ""
