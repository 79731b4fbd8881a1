"""Which columns of a file are the id, the vector, the text, the sparse vector and the fields, and of what kinds."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.formats.exported_schema import ExportedSchema
from sluicedb.store.query.results import CLASH_PREFIX
from sluicedb.store.schema.fields import DEFAULT_VECTOR, MAX_FIELDS, SPARSE, TEXT, unknown_name_error
from sluicedb.store.schema.kinds import JSON, Column
from sluicedb.store.schema.row_tables import VECTOR_NAMES as VECTOR_NAMES

ID_NAMES = ("id", "_id")
SPARSE_NAMES = ("sparse", "sparse_values", "sparse_vector")
SPELT_KINDS = ("bytes", "uuid", "decimal", JSON)  # which CSV and JSON can only hold in a spelling of ours
BATCH_BYTES = 2**24  # about how much of a file is read at a time
PANDAS_INDEX_PREFIX = "__index_level_"  # how pandas names an index in Parquet
PANDAS_INDEX = f"{PANDAS_INDEX_PREFIX}0__"


Vectors = NDArray[Any] | list[NDArray[Any] | None]  # a list if any row lacks its vector, or the rows have matrices


class RowBatch(NamedTuple):
    """Consecutive rows of a file, as every reader yields them."""

    ids: Column  # None if the file has none
    vectors: Vectors | None  # of the default vector field
    fields: dict[str, Column]  # with any text and sparse vectors, under their stored names
    rows: int  # how many
    progress: float  # the share of the file that has been read
    start: str  # where the rows begin, for errors, such as "line 12"
    named_vectors: Mapping[str, Vectors] = {}

    def part(self, span: slice) -> Self:
        """Some consecutive rows of the batch."""
        ids, vectors = (None if values is None else values[span] for values in (self.ids, self.vectors))
        fields = {name: values[span] for name, values in self.fields.items()}
        named = {name: values[span] for name, values in self.named_vectors.items()}
        return self._replace(ids=ids, vectors=vectors, fields=fields, named_vectors=named, rows=span.stop - span.start)


@dataclass(frozen=True)
class ColumnMapping:
    """What the import's options, the collection and the file's exported schema say about a file's columns.

    A column is a name in the file, and a field is a name in the collection. A column option that is None stands for
    the usual names.
    """

    id_column: str | None = None
    vector_column: str | None = None
    text_column: str | None = None  # "" for none
    sparse_column: str | None = None
    has_vectors: bool = True  # False for the table that goes with an array
    needs_vectors: bool = True  # False if text or sparse vectors will do
    vector_fields: Sequence[str] = ()  # the collection's named ones, each read from the column of its name
    matrix_fields: Sequence[str] = ()  # those of them that have a matrix for each row
    vectors_optional: bool = False  # whether a row may lack its default vector
    skip: Sequence[str] = ()
    declared_kinds: dict[str, str] = field(default_factory=dict)  # by column, from --type
    stored_kinds: dict[str, str] = field(default_factory=dict)  # of the fields that the collection already has
    stored_id_kind: str | None = None
    usual_ids: Sequence[str] = ID_NAMES
    encoding: str = "utf-8-sig"
    passage_size: int = 0  # the most characters in a passage of a document, or 0 for no limit
    seen: set[str] = field(default_factory=set)  # the columns met so far; copies of the mapping share this set
    exported_fields: dict[str, str] = field(default_factory=dict)  # by column, from the file's exported schema
    exported_kinds: dict[str, str] = field(default_factory=dict)  # likewise
    exported_vectors: Sequence[str] = ()  # the columns of vectors that it lists

    def with_schema(self, schema: ExportedSchema | None) -> Self:
        """A copy that also follows what `export` recorded in a file, if it recorded anything."""
        if schema is None:
            return self
        optional = self.vectors_optional or bool(schema.vectors)
        return replace(
            self,
            exported_fields=schema.fields,
            exported_kinds=schema.kinds,
            exported_vectors=list(schema.vectors),
            vectors_optional=optional,
        )

    def find_id(self, names: Sequence[str]) -> str | None:
        """The column of ids. It is an error if the option names one that is not there."""
        found = self._find(names, self.id_column, self.usual_ids)
        if found is None and self.id_column:
            raise unknown_name_error("column", self.id_column, names)
        return found

    def find_vector(self, names: Sequence[str]) -> list[str]:
        """The column of vectors, or a column for each component if the option is a pattern. Empty if there is none."""
        if not self.has_vectors:
            return []
        found = self._find(names, self.vector_column or None, VECTOR_NAMES)
        if found or not self.vector_column:
            return [found] if found else []
        return [name for name in names if name != PANDAS_INDEX and fnmatch.fnmatchcase(name, self.vector_column)]

    def find_named_vectors(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self.vector_fields and name not in self.skip]

    def find_text(self, names: Sequence[str]) -> str | None:
        return self._find(names, self.text_column, ["text"])

    def find_sparse(self, names: Sequence[str]) -> str | None:
        return self._find(names, self.sparse_column, SPARSE_NAMES)

    @cached_property
    def is_whole(self) -> Callable[[str], bool]:
        """A cached test of whether an object is one value, and not a column with a dotted name for each member."""
        return lru_cache(MAX_FIELDS)(self._is_whole)

    def _is_whole(self, column: str) -> bool:
        """An object is split if it is `metadata` or holds named vectors, or if an option or a field names a member."""
        name = self._field_name(column)
        if self.find_sparse([column]) or self.declared_kind(column, name) or column in self.exported_fields:
            return True
        if f"{column}." == CLASH_PREFIX or (self.vector_fields and column == DEFAULT_VECTOR):
            return False
        options = self.id_column, self.vector_column, self.text_column, self.sparse_column
        starts = f"{column}.", f"{name}."
        named = [each for each in (*options, *self.skip, *self.declared_kinds) if each and each.startswith(starts)]
        if self.stored_kinds.get(name) == JSON:
            if named:
                raise InputError(f"the collection keeps {name!r} whole, so no option can name its member {named[0]!r}")
            return True
        return not named and not any(each.startswith(starts) for each in self.stored_kinds)

    def member_name(self, prefix: str, member: str) -> str:
        """The column for a member of an object that is split. `prefix` is empty, or the object's name and a dot."""
        if prefix != f"{DEFAULT_VECTOR}." or not self.vector_fields:
            return prefix + member
        if member not in (*self.vector_fields, DEFAULT_VECTOR, *self.skip):
            raise InputError(f"{unknown_name_error('vector field', member, self.vector_fields)}; see --vector-field")
        return member

    def is_searchable(self, names: Sequence[str]) -> bool:
        """Whether these columns give rows something to search by. A table beside an array file needs nothing."""
        if not self.has_vectors or self.find_vector(names) or self.find_named_vectors(names):
            return True
        return not self.needs_vectors and bool(self.find_text(names) or self.find_sparse(names))

    def is_skipped(self, column: str) -> bool:
        """Whether --skip names this column, its field, or an object that holds it."""
        return _is_within(column, self.skip) or _is_within(self._field_name(column), self.skip)

    def is_unused_index(self, column: str) -> bool:
        """Whether a column is an unnamed pandas index that nothing asks for. Readers drop one that holds integers."""
        wanted = self.id_column, *self.declared_kinds, *self.exported_fields
        return column.startswith(PANDAS_INDEX_PREFIX) and column not in wanted

    def no_vector_error(self, names: Sequence[str]) -> InputError:
        listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
        wanted = repr(self.vector_column) if self.vector_column else "'vector' or 'embedding'"
        options = "--vector-column"
        if not self.needs_vectors:
            wanted, options = f"{wanted} or {self.text_column or 'text'!r}", f"{options} or --text-column"
        return InputError(f"no column is named {wanted}; pass {options} with one of: {listed}")

    def field_names(self, names: Sequence[str], taken: Sequence[str | None]) -> dict[str, str]:
        """Map each column that is neither taken nor skipped to its field, and note all the columns as seen.

        The members of a `metadata` object lose that prefix, unless they would then clash with another column.
        """
        found = (self.find_text(names), TEXT), (self.find_sparse(names), SPARSE)
        fields = {column: name for column, name in found if column}
        taken = [*taken, *fields, *self.find_named_vectors(names)]
        for name in names:
            bare = self._field_name(name)
            self.seen.update((name, bare))
            if name not in taken and not self.is_skipped(name):
                would_clash = bare not in taken and (bare in names or name in self.stored_kinds)
                fields[name] = name if would_clash and name not in self.exported_fields else bare
                if fields[name] in (TEXT, SPARSE):
                    raise InputError(f"{name!r} cannot name a field, because it starts with $; see --skip")
        return fields

    def check_options(self) -> None:
        """After reading, refuse options that named no column: a misspelt --skip would let in what it should not."""
        for name in (*self.skip, *self.declared_kinds):
            if not any(_is_within(column, [name]) for column in self.seen):
                raise unknown_name_error("column", name, sorted(self.seen))
        for option in filter(None, (self.text_column, self.sparse_column)):
            if self._find(list(self.seen), option, ()) is None:
                raise unknown_name_error("column", option, sorted(self.seen))

    def is_absent_object(self, column: str) -> bool:
        """Whether a column of nothing but nulls stands for a missing object, and not for a field."""
        has_members = f"{column}." == CLASH_PREFIX or any(name.startswith(f"{column}.") for name in self.seen)
        return has_members and column not in self.exported_fields

    def declared_kind(self, column: str, name: str | None) -> str | None:
        """The kind that --type gives a column, under its own name or its field's."""
        return self.declared_kinds.get(column) or self.declared_kinds.get(name or "")

    def kind(self, column: str, name: str | None) -> str | None:
        """The kind that a column must be read as, if any. `name` is its field, or None for the ids."""
        if name in (TEXT, SPARSE):
            return "text"
        stored = self.stored_id_kind if name is None else self.stored_kinds.get(name)
        exported = self.exported_kinds.get(column)
        if (
            stored == JSON or exported in SPELT_KINDS
        ):  # the first takes any kind, and the others have their own spelling
            stored = None
        known = self.declared_kind(column, name), stored, exported
        return next((kind for kind in known if kind and not kind.endswith("null")), None)

    def _field_name(self, column: str) -> str:
        return self.exported_fields.get(column, column.removeprefix(CLASH_PREFIX))

    def _find(self, names: Sequence[str], option: str | None, usual: Sequence[str]) -> str | None:
        """The column that an option names, or else one with a usual name that is neither skipped nor a known field."""
        if option is None:
            free = [
                name
                for name in names
                if name not in (*self.skip, *self.vector_fields) and name not in self.exported_fields
            ]
            return _first_match(free, usual)
        return _first_match(names, [option, CLASH_PREFIX + option]) if option else None


def _first_match(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first wanted name that is there exactly, or else the first that is there in another letter case."""
    exact = (name for name in wanted if name in names)
    loose = (name for want in wanted for name in names if name.casefold() == want.casefold())
    return next(exact, None) or next(loose, None)


def _is_within(name: str, parents: Sequence[str]) -> bool:
    """Whether a dotted name is one of `parents`, or nested in one."""
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)
