"""Vector fields: how a caller declares one, and how the vectors of a write are checked and converted."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks, sequences
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.types import Metric, StorageType
from sluicedb.core.vectors import BadRow, VectorSpec, store_rows
from sluicedb.store.schema.fields import DEFAULT_VECTOR, Schema, check_field_names
from sluicedb.store.schema.kinds import Column, Positions

MAX_VECTOR_FIELDS = 64
RESERVED_NAMES = ("id", "text", "sparse")  # these name other columns of a result, and other rankings of a search
NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Vector:
    """The declaration of a vector field, for `sluicedb.open` and `Collection.add_field`.

    Parameters
    ----------
    dim : int
        The width of the vectors. Under "hamming" it counts bytes, each with eight bits.
    metric : {"cosine", "dot", "l2", "hamming"}
        How they are scored. "l2" is the squared distance, and "hamming" the number of bits that differ.
    dtype : {"float32", "float16", "bfloat16", "int8", "uint8"} or a NumPy or torch dtype, optional
        The type in which they are stored. By default that is float32 or, under "hamming", uint8.
    """

    dim: int
    metric: Metric = "cosine"
    dtype: StorageType | None = None

    def __post_init__(self) -> None:
        for name, value in VectorSpec.checked(self.dim, self.metric, self.dtype, any_type=True)._asdict().items():
            object.__setattr__(self, name, value)


def declaration(schema: Schema, name: str) -> Vector:
    """The declaration of a vector field that exists."""
    return Vector(**schema.specs[name]._asdict())


def with_vector_field(schema: Schema, name: str, declared: Vector) -> Schema:
    """Return the schema with this field. Raises if the field exists with other settings, or its name is taken."""
    check_field_names([name])
    if not isinstance(declared, Vector):
        raise InputTypeError(f"the vector field {name!r} needs a sluicedb.Vector, such as Vector(512)")
    if name in schema.specs:
        if (held := declaration(schema, name)) != declared:
            raise InputError(f"the vector field {name!r} is {held}, not {declared}")
        return schema
    if name == DEFAULT_VECTOR:
        return replace(schema, **asdict(declared))
    if name in RESERVED_NAMES:
        raise InputError(f"{name!r} cannot name a vector field, because results have a column of that name")
    if name in schema.fields:
        raise InputError(f"{name!r} cannot name a vector field, because it names a metadata field")
    if len(schema.vectors) >= MAX_VECTOR_FIELDS:
        raise InputError(f"a collection has at most {MAX_VECTOR_FIELDS} named vector fields")
    return replace(schema, vectors={**schema.vectors, str.__str__(name): asdict(declared)})


def with_vector_fields(schema: Schema, declared: object) -> Schema:
    """Return the schema with the fields that `open` was given."""
    if not isinstance(declared, Mapping | None):
        raise InputTypeError(f'vectors must be a dict such as {{"image": sluicedb.Vector(512)}}, not {declared!r:.60}')
    for name, vector in (declared or {}).items():
        schema = with_vector_field(schema, name, vector)
    return schema


def without_vector_field(schema: Schema, name: str) -> Schema:
    """Return the schema without this field. The label `model` describes the default field, and goes with it."""
    if name == DEFAULT_VECTOR:
        return replace(schema, dim=0, model=None)
    return replace(schema, vectors={other: spec for other, spec in schema.vectors.items() if other != name})


class VectorRows(NamedTuple):
    """One field's vectors for some rows, in the form in which they are stored."""

    rows: Positions  # those that have a vector
    values: NDArray[Any]  # [len(rows), dim]
    cleared: Positions = NO_ROWS  # in an update, the rows that lose their vector

    def filter(self, wanted: NDArray[np.bool_]) -> "VectorRows":
        """Keep the rows that a mask selects, and number them as they are among the selected ones."""
        kept = wanted[self.rows]
        return VectorRows((wanted.cumsum() - 1)[self.rows[kept]], self.values[kept])


class GivenVectors(NamedTuple):
    """One field's vectors as the caller gave them. Their shape has been checked, but not their values."""

    label: str  # what errors call them
    rows: Positions  # those that have a vector, ascending
    array: Array  # [len(rows), dim]

    @classmethod
    def parse(cls, values: Any, dim: int | None, count: int, label: str, optional: bool) -> Self:
        """Check the vectors of `count` rows. If they are `optional`, any or all of them may be None."""
        present, values = drop_missing(values, count) if optional else (None, values)
        if present is None or present.any():
            array = as_array(values, label)
            if dim is None and array.ndim not in (1, 2):
                raise InputError(f"{label} must have shape (dim,) or (rows, dim), not {tuple(array.shape)}")
            array = checks.matrix(array, dim or checks.dimension(array.shape[-1] or 1), label)
        else:
            array = np.empty((0, dim or 0), np.float32)
        rows = np.arange(len(array)) if present is None else np.flatnonzero(present)
        if (given := len(rows if present is None else present)) != count or len(rows) != len(array):
            raise InputError(f"got {count} ids but {given} {label}")
        return cls(label, rows, array)

    def convert(self, span: slice, spec: VectorSpec, ids: Column, first: int) -> VectorRows:
        """Copy the vectors of a span of rows in the stored dtype, and raise for the first that cannot be searched.

        The result's rows count from the start of the span. Errors number the rows from `first`.
        """
        start, stop = self.rows.searchsorted((span.start, span.stop)).tolist()
        cpu, given = choose("cpu")[0], self.array[start:stop]
        stored = cpu.empty((stop - start, spec.dim), spec.dtype)
        if start < stop:
            try:
                store_rows(cpu, spec, stored, given)
            except BadRow as bad:
                row = int(self.rows[start + bad.position])
                why, name = checks.fault(given[bad.position], spec.dtype, spec.metric), ids[row].as_py()
                raise InputError(f"{self.label}[{first + row}] (id {name!r:.60}) {why}. Nothing was written.") from None
        return VectorRows(self.rows[start:stop] - span.start, stored)


def parse_vectors(schema: Schema, vectors: Any, count: int) -> dict[str, GivenVectors]:
    """Check the argument `vectors` of a write: None, an array for the default field, or a dict by field."""
    if vectors is None:
        return {}
    if not isinstance(vectors, Mapping):
        if schema.dim == 0 and not schema.vectors:
            raise InputError(
                "this collection takes no vectors, because its first rows had none; add_field can give it a vector "
                "field. Nothing was written."
            )
        name = schema.vector_field()
        return {name: GivenVectors.parse(vectors, schema.spec_of(name).dim or None, count, "vectors", False)}
    parsed = {}
    for key, values in vectors.items():
        name = schema.named_vector_field(key)
        parsed[name] = GivenVectors.parse(values, schema.spec_of(name).dim or None, count, f"vectors[{name!r}]", True)
    return parsed


def drop_missing(values: Any, count: int) -> tuple[NDArray[np.bool_] | None, Any]:
    """Return a mask of the rows that are not None, and their vectors. The mask is None if no row is missing."""
    if values is None:
        return np.zeros(count, bool), None
    native = sequences.to_native(values) if sequences.is_sequence(values) else values
    if sequences.is_arrow(native) and not sequences.is_table(native) and native.null_count:
        return native.is_valid().to_numpy(zero_copy_only=False), native.drop_null()
    if isinstance(native, list | tuple) or (isinstance(native, np.ndarray) and native.dtype == object):
        present = np.array([each is not None for each in native], bool)
        if not present.all():
            return present, [each for each in native if each is not None]
    return None, values
