"""Take dense vectors in, as rows to store or as queries, and find the first that cannot be used."""

from collections.abc import Iterable, Iterator, ValuesView
from types import TracebackType
from typing import Any, NamedTuple, Self

from sluicedb.core import bounds, checks
from sluicedb.core.arrays import STORAGE, Array, as_array, dtype_name, like, to_numpy
from sluicedb.core.bounds import Tier
from sluicedb.core.device import ArrayBackend
from sluicedb.core.errors import InputError
from sluicedb.core.results import Hits
from sluicedb.core.sizes import CHUNK_BYTES, slices


class VectorSpec(NamedTuple):
    """What kind of vectors an index holds: their width, their metric, and the type in which they are stored.

    Under hamming the width counts bytes, each of which has eight of a vector's bits.
    """

    dim: int
    metric: str
    dtype: str

    @classmethod
    def checked(cls, dim: Any, metric: Any, dtype: Any, *, any_type: bool = False) -> Self:
        """Make one from a caller's or a file's values, which raise if they are not valid. `dtype` may be None.

        Only floats are valid, unless `any_type` admits bytes and bits too, as the exact search of single vectors does.
        """
        metrics, types = (checks.ALL_METRICS, (*STORAGE,)) if any_type else (checks.METRICS, (*checks.LARGEST,))
        dim, metric = checks.dimension(dim), checks.metric_name(metric, metrics)
        return cls(dim, metric, default_dtype(metric) if dtype is None else checks.storage_name(dtype, metric, types))

    @property
    def row_bytes(self) -> int:
        """The size of one stored vector."""
        return self.dim * STORAGE[self.dtype]

    @property
    def of_bytes(self) -> bool:
        """Whether the vectors are stored as int8 or uint8, as packed bits are too. Such rows get no sketch's codes."""
        return self.dtype in checks.BYTE_RANGES

    @property
    def stored_tier(self) -> Tier:
        """The quickest tier that screens the rows as they are stored."""
        return Tier.BITS if self.metric == "hamming" else Tier.BYTES if self.of_bytes else Tier.FLOAT


class BadRow(Exception):
    """The vector at `position` in a write cannot be stored, or could not be searched. Whoever catches it says why."""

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
    return vectors if is_stream(vectors) else [vectors]


def is_stream(value: Any) -> bool:
    """Whether a value is an iterable that is no array, list or text, such as a generator or a data loader."""
    is_array = any(hasattr(value, protocol) for protocol in ("__array__", "__dlpack__", "__array_interface__"))
    return isinstance(value, Iterable) and not (is_array or isinstance(value, list | tuple | str | bytes | memoryview))


def default_dtype(metric: str) -> str:
    """The type in which to store vectors if nothing else decides it."""
    return "uint8" if metric == "hamming" else "float32"


def natural_dtype(array: Array, metric: str = "dot") -> str:
    """The type in which to store an array by default: its own if that is float16 or bfloat16, or else the metric's."""
    name = dtype_name(array.dtype)
    return name if name in ("float16", "bfloat16") and metric != "hamming" else default_dtype(metric)


def store_rows(backend: ArrayBackend, spec: VectorSpec, stored: Array, vectors: Array) -> Array:
    """Copy a caller's vectors into `stored`, and return their squared norms. Raises BadRow for the first bad one."""
    backend.assign(stored, vectors)
    squares = backend.squares(stored)
    good, misfit = bounds.acceptable(squares, spec.metric == "cosine"), checks.first_misfit(vectors, spec.dtype)
    if not good[:misfit].all():
        raise BadRow(int(to_numpy(good).argmin()))
    if misfit is not None:
        raise BadRow(misfit)
    return squares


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
        for part in chunks(self.count, spec) if spec.metric == "hamming" else ():  # kernels take any bits as good
            if (misfit := checks.first_misfit(self.batch[part], spec.dtype)) is not None:
                why = checks.fault(self.batch[part][misfit], spec.dtype, spec.metric)
                raise InputError(f"queries[{part.start + misfit}] {why}")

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
