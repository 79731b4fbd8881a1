"""Vector fields: how a caller declares one, and how the vectors of a write are checked and converted."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends import choose
from sluicedb.core import checks, sequences
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.matrices import Matrices, MatrixSpec, read_matrices, settings_of, spec_from
from sluicedb.core.types import Metric, StorageType
from sluicedb.core.vectors import BadRow, VectorSpec, store_rows
from sluicedb.store.schema import matrices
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
    multi : bool
        Give each row a matrix of one or more vectors, such as ColBERT's or ColPali's, and search as a
        `MultiVectorIndex` does. Such a field must have a name, and hold floats.
    """

    dim: int
    metric: Metric = "cosine"
    dtype: StorageType | None = None
    _: KW_ONLY
    multi: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.multi, bool | np.bool_):
            raise InputTypeError(f"multi must be True or False, not {self.multi!r:.60}")
        spec = VectorSpec.checked(self.dim, self.metric, self.dtype, any_type=not self.multi)
        for name, value in (spec._asdict() | {"multi": bool(self.multi)}).items():
            object.__setattr__(self, name, value)


def stored_settings(declared: Vector) -> dict[str, Any]:
    """A declaration as a schema holds it."""
    return settings_of(spec_from(**vars(declared)))


def settings_in(described: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a vector field's settings out of what `Info` says of it."""
    return {key: described[key] for key in (*VectorSpec._fields, "multi") if key in described}


def declaration(schema: Schema, name: str) -> Vector:
    """The declaration of a vector field that exists."""
    return Vector(**settings_of(schema.specs[name]))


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
        if declared.multi:
            raise InputError(f"the default field {name!r} has one vector for each row; give this one another name")
        return replace(schema, **stored_settings(declared))
    if name in RESERVED_NAMES:
        raise InputError(f"{name!r} cannot name a vector field, because results have a column of that name")
    if name in schema.fields:
        raise InputError(f"{name!r} cannot name a vector field, because it names a metadata field")
    if len(schema.vectors) >= MAX_VECTOR_FIELDS:
        raise InputError(f"a collection has at most {MAX_VECTOR_FIELDS} named vector fields")
    return replace(schema, vectors={**schema.vectors, str.__str__(name): stored_settings(declared)})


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
    values: NDArray[Any]  # [len(rows), dim], or `matrices.Cells`
    cleared: Positions = NO_ROWS  # in an update, the rows that lose their vector

    def filter(self, wanted: NDArray[np.bool_]) -> "VectorRows":
        """Keep the rows that a mask selects, and number them as they are among the selected ones."""
        kept = wanted[self.rows]
        return VectorRows((wanted.cumsum() - 1)[self.rows[kept]], self.values[kept])


class GivenVectors(NamedTuple):
    """One field's vectors as the caller gave them. Their shape has been checked, but not their values."""

    label: str  # what errors call them
    rows: Positions  # those that have a vector, ascending
    array: Array  # [len(rows), dim], or `matrices.Cells`
    is_multi: bool = False

    @classmethod
    def parse(cls, values: Any, spec: VectorSpec, count: int, label: str, optional: bool) -> Self:
        """Check the vectors of `count` rows. If they are `optional`, any or all of them may be None."""
        present, values = drop_missing(values, count) if optional else (None, values)
        dim, is_multi = spec.dim or None, isinstance(spec, MatrixSpec)
        rows = None if present is None else np.flatnonzero(present)
        if is_multi:
            array = matrices.as_cells(read_matrices(values, dim, label, rows)[0] if rows is None or len(rows) else ())
        elif rows is None or len(rows):
            array = as_array(values, label)
            if dim is None and array.ndim not in (1, 2):
                raise InputError(f"{label} must have shape (dim,) or (rows, dim), not {tuple(array.shape)}")
            array = checks.matrix(array, dim or checks.dimension(array.shape[-1] or 1), label)
        else:
            array = np.empty((0, dim or 0), np.float32)
        rows = np.arange(len(array)) if rows is None else rows
        if (given := len(rows if present is None else present)) != count or len(rows) != len(array):
            raise InputError(f"got {count} ids but {given} {'matrices in ' * is_multi}{label}")
        return cls(label, rows, array, is_multi)

    @property
    def vector_count(self) -> int:
        return int(matrices.lengths_of(self.array).sum()) if self.is_multi else len(self.rows)

    def matrix_bytes(self, count: int, spec: VectorSpec) -> Positions | None:
        """The stored size of the matrix of each of `count` rows. None if these are single vectors."""
        if not self.is_multi:
            return None
        sizes = np.zeros(count, np.int64)
        sizes[self.rows] = matrices.lengths_of(self.array) * spec.row_bytes
        return sizes

    def convert(self, span: slice, spec: VectorSpec, ids: Column, first: int) -> VectorRows:
        """Copy the vectors of a span of rows in the stored dtype, and raise for the first that cannot be searched.

        The result's rows count from the start of the span. Errors number the rows from `first`.
        """
        start, stop = self.rows.searchsorted((span.start, span.stop)).tolist()
        cpu, given = choose("cpu")[0], self.array[start:stop]
        if start == stop:
            return VectorRows(NO_ROWS, matrices.empty_values(0, spec))
        joined = Matrices.join(list(given)) if self.is_multi else None
        vectors = given if joined is None else joined.vectors
        stored = cpu.empty((len(vectors), spec.dim), spec.dtype)
        try:
            store_rows(cpu, spec, stored, vectors)
        except BadRow as bad:
            at, *within = (bad.position,) if joined is None else joined.locate(bad.position)
            row, why = int(self.rows[start + at]), checks.fault(given[at][(*within,)], spec.dtype, spec.metric)
            place = f"{self.label}[{first + row}]{within or ''} (id {ids[row].as_py()!r:.60})"
            raise InputError(f"{place} {why}. Nothing was written.") from None
        values = stored if joined is None else matrices.split(stored, joined.offsets)
        return VectorRows(self.rows[start:stop] - span.start, values)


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
        return {name: GivenVectors.parse(vectors, schema.spec_of(name), count, "vectors", False)}
    parsed = {}
    for key, values in vectors.items():
        name = schema.named_vector_field(key)
        parsed[name] = GivenVectors.parse(values, schema.spec_of(name), count, f"vectors[{name!r}]", True)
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
