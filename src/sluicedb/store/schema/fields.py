"""A collection's schema: the settings that `open` gives it, its kind of id, and the kind of each metadata field."""

import difflib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from sluicedb.core import checks, sequences
from sluicedb.core.errors import InputError, InputTypeError, RequestError
from sluicedb.core.matrices import MatrixSpec, spec_from
from sluicedb.core.vectors import VectorSpec, default_dtype
from sluicedb.core.versioned import lazy
from sluicedb.sparse.tokens import Tokenizer
from sluicedb.store.schema import kinds, runs, tables
from sluicedb.store.schema.kinds import JSON, KINDS, TYPES, ArrowTable, ArrowType, Column

ID, TEXT, SPARSE = "$id", "$text", "$sparse"  # no field's name starts with $
SPARSE_TYPE = pa.struct([("indices", pa.large_list(pa.int64())), ("values", pa.large_list(pa.float32()))])
MAX_FIELDS = 1024
DEFAULT_VECTOR = "vector"  # the name of the vector field that `dim`, `metric` and `dtype` describe


@dataclass(frozen=True)
class Schema:
    """What a collection holds. It is stored as JSON under these attribute names, so they must not change.

    A setting is None until the first write settles it. Later writes can add fields or widen their kinds, and stored
    tables are converted when they are read.
    """

    metric: str
    dim: int | None = None  # 0 if there is no default vector field
    dtype: str | None = None
    ids: str | None = None  # "integer", "text" or "uuid"
    fields: dict[str, str] = field(default_factory=dict)  # the kind of each metadata field
    text: bool = False  # whether any write has had text
    sparse: bool = False  # whether any write has had sparse vectors
    stemmer: str | None = None
    model: str | None = None
    declared: list[str] = field(default_factory=list)  # the fields whose kinds never widen
    tokenizer: int = 1  # the version of the rules by which text is split
    vectors: dict[str, dict[str, Any]] = field(default_factory=dict)  # the named vector fields, from `settings_of`

    @lazy
    def names(self) -> list[str]:
        """The name of every column, in the stored order."""
        return [ID, *[TEXT] * self.text, *[SPARSE] * self.sparse, *self.fields]

    @lazy
    def of_hits(self) -> Self:
        """The schema of the columns that a search returns, which are all but the sparse vectors."""
        return replace(self, sparse=False) if self.sparse else self

    @lazy
    def arrow_schema(self) -> pa.Schema:
        """The Arrow schema of all the columns."""
        return pa.schema([(name, self.type(name)) for name in self.names])

    @lazy
    def spec(self) -> VectorSpec:
        """That of the default vector field."""
        return VectorSpec(self.dim or 0, self.metric, self.dtype or default_dtype(self.metric))

    @lazy
    def specs(self) -> dict[str, VectorSpec]:
        """Every vector field whose width is settled, the default one first."""
        named = {name: spec_from(**spec) for name, spec in self.vectors.items()}
        return {DEFAULT_VECTOR: self.spec, **named} if self.dim else named

    @lazy
    def vector_bytes(self) -> int:
        """The bytes of the vectors of a row that has them all. A matrix counts as one vector."""
        return sum(spec.row_bytes for spec in self.specs.values())

    @lazy
    def text_tokenizer(self) -> Tokenizer:
        """What splits this collection's text and queries into terms."""
        return Tokenizer(self.stemmer, version=self.tokenizer)

    def narrowed(self, fields: object) -> Self:
        """Return the schema with only the metadata fields that a caller lists, in that order. None keeps them all."""
        if fields is None:
            return self
        if not isinstance(fields, str) and not sequences.is_sequence(fields):
            raise InputTypeError(f"fields must be a list of names of metadata fields, not {fields!r:.60}")
        names = [fields] if isinstance(fields, str) else sequences.to_list(fields)
        chosen = [(self.kind(name), str.__str__(name)) for name in names]
        return replace(self, fields={name: kind for kind, name in chosen})

    def spec_of(self, name: str) -> VectorSpec:
        """That of a field from `vector_field`. Its `dim` is 0 if no write has settled that."""
        return self.specs.get(name, self.spec)

    def vector_field(self, name: object = None) -> str:
        """Return the vector field that a call is for. None means the default field or, without one, the only field."""
        if name is not None:
            return self.named_vector_field(name)
        if self.dim or (self.dim is None and not self.vectors):
            return DEFAULT_VECTOR
        if not self.vectors:
            raise InputError("this collection has no vectors; search it by text= or sparse=")
        if len(self.vectors) > 1:
            raise InputError(f"there is no default vector field, so name one of {', '.join(map(repr, self.vectors))}")
        return next(iter(self.vectors))

    def single_vector_field(self, name: object, use: str) -> str:
        """As `vector_field`, for a `use` that takes no field of matrices."""
        if isinstance(self.spec_of(found := self.vector_field(name)), MatrixSpec):
            raise InputError(f"{use} needs one vector for each row, but the field {found!r} has multi=True")
        return found

    def named_vector_field(self, name: object) -> str:
        """Return a caller's name of a vector field as plain text, or raise if there is no such field."""
        if not isinstance(name, str) or not (name in self.specs or (name == DEFAULT_VECTOR and self.dim is None)):
            error = unknown_name_error("vector field", name, list(self.specs))
            raise InputError(f"{error}. add_field(name, sluicedb.Vector(dim)) makes one")
        return str.__str__(name)

    def kind(self, name: object) -> str:
        """Return the kind of a field that a caller names, or raise if there is no such field."""
        if self.ids is None and isinstance(name, str):  # no row has ever been stored, so no field is a mistake yet
            return self.fields.get(name, "null")
        if not isinstance(name, str) or name not in self.fields:
            raise InputError(f"{unknown_name_error('field', name, list(self.fields))}{self._advice(name)}")
        return self.fields[name]

    def _advice(self, name: object) -> str:
        """What to do instead, if a name that is no metadata field stands for something else that rows have."""
        if not isinstance(name, str):
            return ""
        if name == "id":
            return ". Ids always come with a result; choose rows by id with get, or a search's only and exclude"
        if name == "text":
            return '. Text always comes with a result; filter by it with {"$text": {"$phrase": "some words"}}'
        if name in self.specs:
            return f". {name!r} is a vector field; get and select(vectors=True) return it"
        if parent := self.parent_of(name):
            return f". Only a whole field can be named here, such as {parent!r}"
        return ""

    def parent_of(self, path: str) -> str | None:
        """The field of the kind "json" that a dotted path reaches into, if any."""
        parents = (name for name, kind in self.fields.items() if kind == JSON and path.startswith(f"{name}."))
        return max(parents, key=len, default=None)

    def type(self, name: str) -> ArrowType:
        """Return the Arrow type of any column."""
        if name in (TEXT, SPARSE):
            return TYPES["text"] if name == TEXT else SPARSE_TYPE
        return TYPES[(self.ids or "integer") if name == ID else self.fields[name]]

    def with_fields(self, columns: Mapping[str, Column]) -> Self:
        """Return the schema with the fields that these columns add or widen, or `self` if there are none."""
        fields = dict(self.fields)
        for name, given in columns.items():
            held, values = fields.get(name, "null"), runs.stored_values(given)
            kind = kinds.unify(held, "null" if values.null_count == len(values) else KINDS[values.type])
            fields[name] = JSON if kinds.would_round(values, kind) else kind
            if fields[name] != held and name in self.declared:
                raise _declared_kind_error(name, held, given)
        if fields == self.fields:
            return self
        check_field_names(list(fields))
        for name in fields.keys() & self.vectors.keys():
            raise InputError(
                f"{name!r} is a vector field, so give it in vectors, not in metadata. Nothing was written."
            )
        return replace(self, fields=fields)

    def with_declared_field(self, name: str, kind: object) -> Self:
        """Return the schema with a metadata field that always has this kind."""
        if not isinstance(kind, str) or kind not in TYPES or kind.endswith("null"):
            raise unknown_name_error("kind", kind, [each for each in TYPES if not each.endswith("null")])
        check_field_names([name])
        schema, held = self.with_fields({name: pa.nulls(0)}), self.fields.get(name, "null")
        if held != kind and (not held.endswith("null") or kinds.unify(held, kind) != kind):
            raise InputError(f"the field {name!r} holds {held} already, not {kind}")
        return replace(
            schema, fields=schema.fields | {name: kind}, declared=list(dict.fromkeys([*self.declared, name]))
        )

    def cast_exactly(self, name: str, values: Column) -> Column:
        """Convert a column that `with_fields` has seen to its field's kind."""
        return tables.as_type(values, self.type(name))

    def stored(self, table: ArrowTable, name: str) -> Column | None:
        """A column of a stored table as it is, perhaps encoded or of an earlier kind. None if the table lacks it."""
        return None if (at := table.schema.get_field_index(name)) < 0 else table.column(at)

    def values(self, table: ArrowTable, name: str) -> Column:
        """Read a stored column as a plain one of its present kind. A table that is older than the field gives nulls."""
        arrow = self.type(name)
        if (stored := self.stored(table, name)) is None:
            return pa.chunked_array([pa.nulls(table.num_rows, arrow)])
        if stored.type == arrow:
            return stored
        return pa.chunked_array([runs.plain(tables.as_type(stored, arrow))])  # only a deleted row can be rounded

    def concatenate(self, stored: Sequence[ArrowTable], arrow_schema: pa.Schema = None) -> ArrowTable:
        """Join stored tables. The result has the columns of `arrow_schema`, or else those that any table has."""
        if arrow_schema is None:
            present = {ID, *(name for table in stored for name in table.schema.names)}
            arrow_schema = pa.schema([(name, self.type(name)) for name in self.names if name in present])
        return tables.concatenate(stored, arrow_schema)


def _declared_kind_error(name: str, kind: str, given: Column) -> RequestError:
    """The error for a column that does not fit a declared kind. It names the first value that does not."""
    rows, values = runs.present(given)
    for row, value in zip(rows.tolist(), values.to_pylist(), strict=True):
        if kinds.unify(kind, got := kinds.kind_of(value, name)) != kind:
            found = f"metadata[{name!r}][{row}] is {got} ({value!r:.60})"
            return InputTypeError(f"the field {name!r} is declared as {kind}, but {found}. Nothing was written.")
    return InputError(f"the field {name!r} is declared as {kind}, which cannot hold a very large integer exactly")


def unknown_name_error(what: str, name: object, valid: Sequence[str]) -> InputError:
    """The error for a name that is not among the valid ones. It suggests the nearest, and lists them all."""
    near = difflib.get_close_matches(str(name)[:200], valid, 1)
    choices = f"the {what}s are {', '.join(map(repr, valid))}" if valid else f"there are no {what}s yet"
    return InputError(f"there is no {what} {name!r}{f' (did you mean {near[0]!r}?)' if near else ''}; {choices}")


def check_field_names(names: Sequence[Any]) -> None:
    """Raise if there are too many names, or if one is not valid or comes twice."""
    if len(names) > MAX_FIELDS:
        raise InputError(f"this would make {len(names):,} fields; a collection has at most {MAX_FIELDS:,}")
    for name in names:
        if not isinstance(name, str):
            raise InputTypeError(f"a field's name must be text, not {name!r}")
        if not name or name.startswith("$") or "\0" in name or name.encode(errors="ignore").decode() != name:
            raise InputError(f"{name!a} cannot name a field: it must be valid text, not empty, and not start with $")
    if len(set(names)) < len(names):
        raise InputError(f"the field {next(name for name in names if names.count(name) > 1)!r} is given twice")


def check_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the settings that a collection keeps for good, and drop those that are None."""
    settings = {name: value for name, value in given.items() if value is not None}
    if "dim" in settings:
        settings["dim"] = checks.dimension(settings["dim"])
    if "metric" in settings:
        checks.metric_name(settings["metric"], checks.ALL_METRICS)
    if "dtype" in settings:
        settings["dtype"] = checks.storage_name(settings["dtype"], settings.get("metric"))
    if "stemmer" in settings:
        Tokenizer(settings["stemmer"])  # raises for an unknown language, or if the stemmer is not installed
    if not isinstance(model := settings.get("model", ""), str):
        raise InputTypeError(f"model must be the name of the model that makes the vectors, not {model!r:.60}")
    return settings


def check_timeout(seconds: object) -> float | None:
    """Validate `timeout`, which belongs to one handle and is not stored."""
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise InputTypeError(f"timeout must be a number of seconds, or None to wait without limit, not {seconds!r:.60}")
    try:
        if float(seconds) >= 0:
            return float(seconds)
    except OverflowError:
        raise InputError("timeout is beyond the range of a float; give None to wait without limit") from None
    raise InputError(f"timeout must be 0 or more seconds, or None to wait without limit, not {seconds!r}")


def missing_settings(schema: Schema, wanted: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the wanted settings that the collection has no value for yet.

    Raises if the collection has a different value for one, or if it already holds rows that were written without it.
    """
    too_late = {"stemmer": schema.text, "model": schema.ids is not None}
    for name, value in wanted.items():
        if (stored := getattr(schema, name)) != value and (stored is not None or too_late.get(name)):
            raise InputError(f"the collection at {path} has {name}={stored!r}, not {value!r}")
    if "dtype" in wanted:
        checks.storage_name(wanted["dtype"], schema.metric)
    return {name: value for name, value in wanted.items() if getattr(schema, name) is None}
