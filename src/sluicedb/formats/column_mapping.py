"""Which columns of a file are the id, the vector, the text, the sparse vector and the fields."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from sluicedb.core.errors import InputError
from sluicedb.formats.export_metadata import Origin
from sluicedb.store.query.results import CLASH_PREFIX
from sluicedb.store.schema.fields import MAX_FIELDS, SPARSE, TEXT, unknown_name_error
from sluicedb.store.schema.kinds import Column

VECTOR_NAMES = ("vector", "embedding", "vectors", "embeddings", "emb", "values")
SPARSE_NAMES = ("sparse", "sparse_values", "sparse_vector")
BATCH_BYTES = 2**24
INDEX_PREFIX = "__index_level_"  # how pandas names an index in Parquet
INDEX = f"{INDEX_PREFIX}0__"


class Piece(NamedTuple):
    """Consecutive rows of a file."""

    ids: Column  # None if the file has none
    vectors: NDArray[Any] | None
    fields: dict[str, Column]  # with any text and sparse vectors, under their stored names
    rows: int
    progress: float  # the share of the file that has been read
    start: str  # where they begin, such as "line 12"

    def cut(self, start: int, stop: int) -> "Piece":
        """Some of the rows of a piece that has ids and no vectors."""
        fields = {name: values[start:stop] for name, values in self.fields.items()}
        return self._replace(ids=self.ids[start:stop], fields=fields, rows=min(stop, self.rows) - start)


@dataclass(frozen=True)
class Layout:
    """What the options and the collection say about a file's columns."""

    id_column: str | None = None
    vector_column: str | None = None
    text_column: str | None = None  # "" for none
    sparse_column: str | None = None
    has_vectors: bool = True  # False for the table that goes with an array
    needs_vectors: bool = True  # False if text or sparse vectors will do
    skip: Sequence[str] = ()
    declared: dict[str, str] = field(default_factory=dict)  # kinds, by --type
    held: dict[str, str] = field(default_factory=dict)  # kinds in the collection
    held_ids: str | None = None
    encoding: str = "utf-8-sig"
    seen: set[str] = field(default_factory=set)  # the columns met so far
    recorded: dict[str, str] = field(default_factory=dict)  # each column's field, if the file says
    recorded_kinds: dict[str, str] = field(default_factory=dict)  # and its kind

    def following(self, origin: Origin | None) -> Self:
        """With what a file records about the collection that it was exported from."""
        return replace(self, recorded=origin.fields, recorded_kinds=origin.kinds) if origin else self

    def find_id(self, names: Sequence[str]) -> str | None:
        found = self._find(names, self.id_column, ["id"])
        if found is None and self.id_column:
            raise unknown_name_error("column", self.id_column, names)
        return found

    def find_vector(self, names: Sequence[str]) -> list[str]:
        """One column, or one for each component if the option is a pattern. Empty if there is none."""
        if not self.has_vectors:
            return []
        found = self._find(names, self.vector_column or None, VECTOR_NAMES)
        pattern = self.vector_column or "/"
        return [found] if found else [name for name in names if name != INDEX and fnmatch.fnmatchcase(name, pattern)]

    def find_text(self, names: Sequence[str]) -> str | None:
        return self._find(names, self.text_column, ["text"])

    def find_sparse(self, names: Sequence[str]) -> str | None:
        return self._find(names, self.sparse_column, SPARSE_NAMES)

    @cached_property
    def is_sparse(self) -> Callable[[str], bool]:
        """Whether an object under this name is a sparse vector, and not nested fields."""
        return lru_cache(MAX_FIELDS)(lambda name: bool(self.find_sparse([name])))

    def is_searchable(self, names: Sequence[str]) -> bool:
        """Whether these columns have something to search by, if they must."""
        if not self.has_vectors or self.find_vector(names):
            return True
        return not self.needs_vectors and bool(self.find_text(names) or self.find_sparse(names))

    def is_skipped(self, column: str) -> bool:
        return _within(column, self.skip) or _within(self._bare(column), self.skip)

    def is_spare_index(self, column: str) -> bool:
        """Whether pandas added the column, and nothing asks for it. If it holds integers, it only counts rows."""
        return column.startswith(INDEX_PREFIX) and column not in (self.id_column, *self.declared, *self.recorded)

    def no_vector(self, names: Sequence[str]) -> ValueError:
        listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
        wanted = repr(self.vector_column) if self.vector_column else "'vector' or 'embedding'"
        options = "--vector-column"
        if not self.needs_vectors:
            wanted, options = f"{wanted} or {self.text_column or 'text'!r}", f"{options} or --text-column"
        return InputError(f"no column is named {wanted}; pass {options} with one of: {listed}")

    def field_names(self, names: Sequence[str], taken: Sequence[str | None]) -> dict[str, str]:
        """Each remaining column's field. The members of a `metadata` object lose that prefix."""
        found = (self.find_text(names), TEXT), (self.find_sparse(names), SPARSE)
        fields = {column: name for column, name in found if column}
        taken = [*taken, *fields]
        for name in names:
            bare = self._bare(name)
            self.seen.update((name, bare))
            if name not in taken and not self.is_skipped(name):
                whole = name not in self.recorded and bare not in taken and (bare in names or name in self.held)
                fields[name] = name if whole else bare
                if fields[name] in (TEXT, SPARSE):
                    raise InputError(f"{name!r} cannot name a field, because it starts with $; see --skip")
        return fields

    def check_options(self) -> None:
        """Once the file has been read: a misspelt --skip would let in what it was meant to keep out."""
        for name in (*self.skip, *self.declared):
            if not any(_within(column, [name]) for column in self.seen):
                raise unknown_name_error("column", name, sorted(self.seen))
        for option in filter(None, (self.text_column, self.sparse_column)):
            if self._find(list(self.seen), option, ()) is None:
                raise unknown_name_error("column", option, sorted(self.seen))

    def is_absent_object(self, column: str) -> bool:
        """Whether a column of nothing but nulls stands for a missing object, and not for a field."""
        has_members = f"{column}." == CLASH_PREFIX or any(name.startswith(f"{column}.") for name in self.seen)
        return has_members and column not in self.recorded

    def declared_kind(self, column: str, name: str | None) -> str | None:
        return self.declared.get(column) or self.declared.get(name or "")

    def kind(self, column: str, name: str | None) -> str | None:
        """The kind that a column must be read as, if any. The ids have no field name."""
        if name in (TEXT, SPARSE):
            return "text"
        held = self.held_ids if name is None else self.held.get(name)
        known = self.declared_kind(column, name), held, self.recorded_kinds.get(column)
        return next((kind for kind in known if kind and not kind.endswith("null")), None)

    def _bare(self, column: str) -> str:
        return self.recorded.get(column, column.removeprefix(CLASH_PREFIX))

    def _find(self, names: Sequence[str], option: str | None, usual: Sequence[str]) -> str | None:
        """The column that an option names, or else one with a usual name that is neither skipped nor a known field."""
        if option is None:
            return _named([name for name in names if name not in self.skip and name not in self.recorded], usual)
        return _named(names, [option, CLASH_PREFIX + option]) if option else None


def _named(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    exact = (name for name in wanted if name in names)
    loose = (name for want in wanted for name in names if name.casefold() == want.casefold())
    return next(exact, None) or next(loose, None)


def _within(name: str, parents: Sequence[str]) -> bool:
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)
