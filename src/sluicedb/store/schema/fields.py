"""What a collection holds, and tables of ids and metadata that follow it."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.store.schema import kinds
from sluicedb.store.schema.kinds import KINDS, TYPES, ArrowTable, ArrowType, Column

ID, TEXT, SPARSE = "$id", "$text", "$sparse"  # no field's name starts with $
SPARSE_TYPE = pa.struct([("indices", pa.large_list(pa.int64())), ("values", pa.large_list(pa.float32()))])
MAX_FIELDS = 1024


@dataclass(frozen=True)
class Schema:
    """None stands for what the first write will settle."""

    metric: str
    dim: int | None = None  # 0 if rows have no vectors
    dtype: str | None = None
    ids: str | None = None
    fields: dict[str, str] = field(default_factory=dict)
    text: bool = False  # whether any write has brought some
    sparse: bool = False
    stemmer: str | None = None
    model: str | None = None

    @lazy
    def names(self) -> list[str]:
        """Every column, in the stored order."""
        return [ID, *[TEXT] * self.text, *[SPARSE] * self.sparse, *self.fields]

    @lazy
    def hit_names(self) -> list[str]:
        """The columns that a search returns."""
        return [name for name in self.names if name != SPARSE]

    @lazy
    def layout(self) -> Any:
        """An Arrow schema."""
        return self.layout_of(self.names)

    @lazy
    def hit_layout(self) -> Any:
        return self.layout_of(self.hit_names)

    def layout_of(self, names: Sequence[str]) -> Any:
        return pa.schema([(name, self.type(name)) for name in names])

    @lazy
    def spec(self) -> VectorSpec:
        return VectorSpec(self.dim or 0, self.metric, self.dtype or "float32")

    def kind(self, name: Any) -> str:
        if self.ids is None and isinstance(name, str):  # no row has ever been stored, so no field is a mistake yet
            return "null"
        if not isinstance(name, str) or name not in self.fields:
            raise unknown_name_error("field", name, list(self.fields))
        return self.fields[name]

    def type(self, name: str) -> ArrowType:
        if name in (TEXT, SPARSE):
            return TYPES["text"] if name == TEXT else SPARSE_TYPE
        return TYPES[(self.ids or "integer") if name == ID else self.fields[name]]

    def admitting(self, columns: Mapping[str, Column]) -> Self:
        """With the fields that these columns add or widen."""
        fields = dict(self.fields)
        for name, values in columns.items():
            held, kind = fields.get(name, "null"), KINDS[values.type]
            both = kinds.unify(held, "null" if values.null_count == len(values) else kind)
            if both is None:
                value = values.drop_null()[0].as_py()
                raise InputTypeError(f"the field {name!r} holds {held}, but got {kind} ({value!r:.60})")
            fields[name] = both
        if fields == self.fields:
            return self
        _check_names(list(fields))
        return replace(self, fields=fields)

    def exactly(self, name: str, values: Column) -> Column:
        """A column as its field's kind. Raises if that would round an integer."""
        arrow = self.type(name)
        if values.type == arrow:
            return values
        try:
            return pa.nulls(len(values), arrow) if values.null_count == len(values) else values.cast(arrow)
        except pa.ArrowInvalid as error:
            raise InputError(f"the field {name!r} cannot hold both floats and very large integers: {error}") from None

    def values(self, table: ArrowTable, name: str) -> Column:
        """A field of a stored table, which may be older than the field or than its present kind."""
        arrow = self.type(name)
        if (at := table.schema.get_field_index(name)) < 0:
            return pa.chunked_array([pa.nulls(table.num_rows, arrow)])
        stored = table.column(at)
        return stored if stored.type == arrow else stored.cast(arrow, safe=False)  # only a dead row can be rounded

    def joined(self, tables: Sequence[ArrowTable], layout: Any = None) -> ArrowTable:
        """Stored tables as one. It has the columns of `layout`, or else those that any of them has."""
        if layout is None:
            present = {ID, *(name for table in tables for name in table.schema.names)}
            layout = self.layout_of([name for name in self.names if name in present])
        alike = [table if table.schema == layout else self._conformed(table, layout) for table in tables]
        return alike[0] if len(alike) == 1 else pa.concat_tables(alike) if alike else layout.empty_table()

    def _conformed(self, table: ArrowTable, layout: Any) -> ArrowTable:
        return pa.table([self.values(table, name) for name in layout.names], schema=layout)


def unknown_name_error(what: str, name: Any, valid: Sequence[str]) -> ValueError:
    near = difflib.get_close_matches(str(name), valid, 1)
    choices = f"the {what}s are {', '.join(map(repr, valid))}" if valid else f"there are no {what}s yet"
    return InputError(f"there is no {what} {name!r}{f' (did you mean {near[0]!r}?)' if near else ''}; {choices}")


def metadata_columns(metadata: Any, count: int, ids: Column = None) -> dict[str, Column]:
    """A list of dicts, a dict of columns, a data frame or an Arrow table, as columns of `count` values.

    A pandas index that has a name is a column too, unless it holds the `ids`.
    """
    if metadata is None:
        return {}
    if isinstance(metadata := metadata_rows(metadata), list):
        named = _transposed(metadata, count)
    elif isinstance(metadata, Mapping):
        named = list(metadata.items())
    elif sequences.is_table(metadata):
        named = sequences.named_columns(metadata) + _index_columns(metadata, ids)
    elif sequences.is_arrow(metadata) and pa.types.is_struct(metadata.type):
        named = list(zip([member.name for member in metadata.type], metadata.flatten(), strict=True))
    elif isinstance(metadata, np.ndarray) and metadata.dtype.names:
        named = [(name, metadata[name]) for name in metadata.dtype.names]
    else:
        got = type(metadata).__name__
        raise InputTypeError(f"metadata must be a list of dicts, a dict of columns or an Arrow table, not {got}")
    _check_names([name for name, _ in named])
    columns = {name: kinds.column(values, f"metadata[{name!r}]") for name, values in named}
    for name, values in columns.items():
        if len(values) != count:
            raise InputError(f"got {count} ids but {len(values)} values for the field {name!r}")
    return columns


def metadata_rows(metadata: Any) -> Any:
    """Any sequence of dicts as a list. Metadata that comes by column stays so."""
    if metadata is None or isinstance(metadata, list | dict):
        return metadata
    metadata = sequences.to_native(metadata)
    by_column = sequences.is_arrow(metadata) or (isinstance(metadata, np.ndarray) and metadata.dtype.names)
    return list(metadata) if sequences.is_ordered(metadata) and not by_column else metadata


def _index_columns(table: Any, ids: Column) -> list[tuple[Any, Column]]:
    if not sequences.is_instance(table, "pandas", "DataFrame"):
        return []
    levels = [
        (name, kinds.column(table.index.get_level_values(at), f"metadata's index {name!r}"))
        for at, name in enumerate(table.index.names)
        if name is not None and name not in table.columns
    ]
    return [(name, values) for name, values in levels if ids is None or not values.equals(ids)]


def _transposed(rows: Sequence[Any], count: int) -> list[tuple[Any, list[Any]]]:
    if len(rows) != count:
        raise InputError(f"got {count} ids but metadata for {len(rows)} rows")
    dicts: list[Any] = [{} if row is None else row for row in rows]
    for at, row in enumerate(dicts):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise InputTypeError(f"metadata[{at}] must be a dict or None, not {type(row).__name__}")
    names = list(dict.fromkeys(name for row in dicts for name in row))
    _check_names(names)
    return [(name, [row.get(name) for row in dicts]) for name in names]


def _check_names(names: Sequence[Any]) -> None:
    if len(names) > MAX_FIELDS:
        raise InputError(f"this would make {len(names):,} fields; a collection has at most {MAX_FIELDS:,}")
    for name in names:
        if not isinstance(name, str):
            raise InputTypeError(f"a field's name must be text, not {name!r}")
        if not name or name.startswith("$") or "\0" in name or name.encode(errors="ignore").decode() != name:
            raise InputError(f"{name!a} cannot name a field: it must be valid text, not empty, and not start with $")
    if len(set(names)) < len(names):
        raise InputError(f"the field {next(name for name in names if names.count(name) > 1)!r} is given twice")
