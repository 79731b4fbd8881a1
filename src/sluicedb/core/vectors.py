"""Take dense vectors in, as rows to store or as queries, and find the first that cannot be used."""

from collections.abc import Iterable, Iterator, ValuesView
from types import TracebackType
from typing import Any, NamedTuple, Self

from sluicedb.core import bounds, checks
from sluicedb.core.arrays import STORAGE, Array, as_array, dtype_name, like, to_numpy
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import InputError
from sluicedb.core.results import Hits
from sluicedb.core.sizes import CHUNK_BYTES, slices


class VectorSpec(NamedTuple):
    """What kind of vectors an index holds: their width, their metric, and the type in which they are stored."""

    dim: int
    metric: str
    dtype: str

    @classmethod
    def checked(cls, dim: Any, metric: Any, dtype: Any) -> Self:
        """Make one from a caller's or a file's values, which raise if they are not valid."""
        return cls(checks.dimension(dim), checks.metric_name(metric), checks.storage_name(dtype))

    @property
    def row_bytes(self) -> int:
        """The size of one stored vector."""
        return self.dim * STORAGE[self.dtype]


class BadRow(Exception):
    """The vector at `position` in a write fails `bounds.acceptable`. The index that catches it says why."""

    def __init__(self, position: int) -> None:
        self.position = position


class BadQuery(Exception):
    """A kernel found a query that fails `bounds.acceptable`. `QueryBatch` catches it, and says which and why."""


def chunks(count: int, spec: VectorSpec) -> Iterator[slice]:
    """Ranges of rows small enough to convert or copy without much memory."""
    return slices(count, CHUNK_BYTES // (4 * spec.dim + 16))


def batches_of(vectors: Any) -> Iterable[Any]:
    """Treat a caller's vectors as batches: an array, or a list of single vectors, is one batch."""
    vectors = list(vectors) if isinstance(vectors, ValuesView) else vectors
    if isinstance(vectors, list | tuple):
        return vectors if vectors and as_array(vectors[0], "vectors").ndim == 2 else [vectors]
    is_array = any(hasattr(vectors, protocol) for protocol in ("__array__", "__dlpack__", "__array_interface__"))
    is_stream = isinstance(vectors, Iterable) and not isinstance(vectors, str | bytes | memoryview)
    return vectors if is_stream and not is_array else [vectors]


def natural_dtype(array: Array) -> str:
    """The type in which to store an array by default: its own if that is float16 or bfloat16, and otherwise float32."""
    name = dtype_name(array.dtype)
    return name if name in STORAGE else "float32"


class QueryBatch:
    """A caller's dense queries. As a context, it turns a BadQuery into an error that names the first bad one.

    Attributes
    ----------
    given : object
        What the caller passed, which decides the kind of array that results come in.
    batch : array [count, dim]
    single : bool
        Whether the caller passed one vector, and so gets 1-D results.
    """

    def __init__(self, backend: ArrayBackend, spec: VectorSpec, queries: Any) -> None:
        array, self._backend, self._spec, self.given = as_array(queries, "queries"), backend, spec, queries
        self.batch = checks.matrix(array, spec.dim, "queries")
        self.count: int = self.batch.shape[0]
        self.single = self.batch is not array and self.count == 1

    def hits(self, scores: Array, ids: Array) -> Hits:
        """Wrap results in the kind of array that the queries came in."""
        given = self.given
        if type(ids) is not type(given) or ids.device != given.device:
            scores, ids = like(scores, given), like(ids, given)
        return tuple.__new__(Hits, (scores, ids))  # in half the time of its own constructor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if kind is BadQuery and (position := first_bad_query(self._backend, self._spec, self.batch)) is not None:
            why = checks.fault(self.batch[position], "float32", self._spec.metric)
            raise InputError(f"queries[{position}] {why}") from None


def check_queries(backend: ArrayBackend, spec: VectorSpec, queries: Array) -> None:
    """Raise BadQuery for a bad query now, for callers that cannot leave it to a search kernel."""
    if first_bad_query(backend, spec, queries) is not None:
        raise BadQuery


def first_bad_query(backend: ArrayBackend, spec: VectorSpec, queries: Array) -> int | None:
    """The position of the first query that fails `bounds.acceptable`, if any does."""
    for part in chunks(len(queries), spec):
        narrow = backend.empty((part.stop - part.start, spec.dim), "float32")
        backend.assign(narrow, queries[part])
        good = to_numpy(bounds.acceptable(backend.squares(narrow), spec.metric == "cosine"))
        if not good.all():
            return int(part.start + good.argmin())
    return None
