"""Writing rows: adding, replacing, updating and deleting them, alone or in a transaction."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

import numpy as np

from sluicedb.core import sequences
from sluicedb.core.errors import InputError, InputTypeError, StorageError
from sluicedb.store.methods.arguments import Ids, MetadataLike, Rows, SparseVectors, Texts, Vectors, Where
from sluicedb.store.methods.base import CollectionBase
from sluicedb.store.query import filters, masks
from sluicedb.store.query.results import Records
from sluicedb.store.schema.columns import id_column, normalise_metadata
from sluicedb.store.schema.kinds import Positions
from sluicedb.store.schema.row_tables import combined, holds_rows
from sluicedb.store.schema.updates import NewValues
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.version import CollectionVersion, positions_of


class WritingMethods(CollectionBase):
    """The methods that change rows."""

    def add(
        self,
        ids: Ids | Rows,
        vectors: Vectors | None = None,
        metadata: MetadataLike | None = None,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
    ) -> None:
        """Store new rows.

        Parameters
        ----------
        ids : int, str, a sequence of either, or a table
            All 64-bit integers, all text or all UUIDs, as the first write settles. A data frame, Arrow table, DuckDB
            relation or list of dicts holds whole rows: `id`, and any of `vector`, `text`, `sparse` and the named vector
            fields. Its other columns are metadata. The arguments below may give what it lacks.
        vectors : array of shape (dim,) or (rows, dim), or a dict of those, optional
            An array is for the default vector field, and a dict is by field. In a dict, a field may be left out, and
            a list may have None for each row that lacks the vector.
        metadata : list of dicts, dict of columns, data frame or Arrow table, optional
            The rows' fields. Beside a single id, it is one dict.
        text : str, or a sequence of str or None, optional
            Each row's text, for search by BM25.
        sparse : sparse matrix, or a dict {index: weight} or None for each row, optional
            Each row's sparse vector.

        Raises
        ------
        DuplicateIdError
            If an id is in the collection already, or comes twice.
        InputError
            If the lengths differ, or a value cannot be stored exactly or searched.
        """
        self.add_batches([(ids, vectors, metadata, text, sparse)])

    def upsert(
        self,
        ids: Ids | Rows,
        vectors: Vectors | None = None,
        metadata: MetadataLike | None = None,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
    ) -> None:
        """Store rows, each replacing the whole of any row that has its id.

        Parameters
        ----------
        ids : int, str, a sequence of either, or a table
            Of an id that comes twice, the last row is kept.
        vectors : array of shape (dim,) or (rows, dim), or a dict of those, optional
        metadata : list of dicts, dict of columns, data frame or Arrow table, optional
        text : str, or a sequence of str or None, optional
        sparse : sparse matrix, or a dict {index: weight} or None for each row, optional
            All as for `add`. A replaced row keeps nothing that is not given again.

        Raises
        ------
        InputError
            If the lengths differ, or a value cannot be stored exactly or searched.
        """
        self.add_batches([(ids, vectors, metadata, text, sparse)], upsert=True)

    def add_batches(self, batches: Iterable[tuple[object, ...] | Rows], *, upsert: bool = False) -> int:
        """Store a stream of batches as one write, in bounded memory.

        Parameters
        ----------
        batches : iterable of tuples, tables or Records
            Each tuple holds the arguments of `add`, in order. If the iterable raises, nothing is written.
        upsert : bool
            Replace rows as `upsert` does.

        Returns
        -------
        int
            The number of rows in the batches.

        Raises
        ------
        DuplicateIdError
            If an id is in the collection already or comes twice, unless `upsert` is set.
        InputError
            If a batch's lengths differ, or a value cannot be stored exactly or searched.
        """
        given = each_batch(batches)
        source_errors: list[OSError] = []

        def tuples() -> Iterator[tuple[object, ...]]:
            try:
                for batch in given:
                    self._handle.check_open()
                    yield batch
            except OSError as error:
                source_errors.append(error)
                raise

        try:
            return self._apply(lambda change: change.insert(tuples(), upsert)).count
        except StorageError as error:
            if error.__cause__ not in source_errors:
                raise
        raise source_errors[0]  # the caller's own error, which must not pass for one of the collection's

    def update(
        self,
        ids: Ids | None = None,
        where: Where = None,
        metadata: MetadataLike | None = None,
        vectors: Vectors | None = None,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
    ) -> int:
        """Change some values of the rows that have these ids, or that pass this filter, or both if both are given.

        What is not given stays, and is not written again. A row keeps its place in the write order.

        Parameters
        ----------
        ids : int, str, or a sequence of either, optional
            Values that are given for each row need them.
        where : dict, optional
            A filter, as for `search`.
        metadata : dict, list of dicts, data frame or Arrow table, optional
            The fields to set. One dict is for every row, and the other forms have a row for each id. None clears a
            field.
        vectors : array of shape (dim,) or (rows, dim), or a dict of those, optional
            A vector for each id, as for `add`. In a dict, None removes a field's vector from one row or from all.
        text : str, or a sequence of str or None, optional
            One text for every row, or a text for each id. None in a sequence removes that row's text.
        sparse : sparse matrix, or a dict {index: weight} or None for each row, optional

        Returns
        -------
        int
            The number of rows chosen.

        Raises
        ------
        NotFoundError
            If an id has no row.
        DuplicateIdError
            If an id comes twice.
        InputError
            If no rows or no values are given, the filter is empty or not valid, the lengths differ, or a value cannot
            be stored exactly or searched.
        """
        if metadata is None and vectors is None and text is None and sparse is None:
            raise InputTypeError("update needs metadata, vectors, text or sparse; to clear a field, give it None")
        each_row, shared = (None, metadata) if isinstance(metadata, Mapping) else (metadata, None)
        given = NewValues(each_row, shared, vectors, text, sparse)

        def describe(change: Change) -> None:
            change.set_values(ids, _passing(change.version, ids, where, "update"), given)

        return self._apply(describe).count

    def update_metadata(self, ids: Ids, metadata: MetadataLike) -> None:
        """Set some fields of existing rows, as `update` does. Here, a dict beside several ids is a dict of columns.

        Parameters
        ----------
        ids : int, str, or a sequence of either
        metadata : list of dicts, dict of columns, data frame or Arrow table
            The fields to set, as for `add`. None clears a field.

        Raises
        ------
        NotFoundError
            If an id has no row.
        DuplicateIdError
            If an id comes twice.
        InputError
            If the lengths differ, or a value cannot be stored exactly.
        """
        if metadata is None:
            raise InputTypeError("update_metadata needs metadata; to clear a field, give it the value None")
        given = NewValues(normalise_metadata(ids, metadata))
        self._apply(lambda change: change.set_values(ids, None, given))

    def delete(self, ids: Ids | None = None, where: Where = None) -> int:
        """Delete the rows that have these ids, or that pass this filter, or both if both are given.

        Parameters
        ----------
        ids : int, str, or a sequence or set of either, optional
            Ids that have no row are ignored.
        where : dict, optional
            A filter, as for `search`.

        Returns
        -------
        int
            The number of rows deleted.

        Raises
        ------
        InputError
            If neither is given, or the filter is empty or not valid.
        """

        def describe(change: Change) -> None:
            version, passing = change.version, _passing(change.version, ids, where, "delete")
            if ids is not None:
                found = version.find(id_column(ids, version.schema.ids, ordered=False))
                found = np.unique(found[found >= 0])
                change.delete(found if passing is None else found[np.isin(found, passing)])
            elif passing is not None:
                change.delete(passing)

        return len(self._apply(describe).deleted())

    def transaction(self) -> AbstractContextManager[None]:
        """Make the writes of a `with` block one commit. If the block raises, none of them happens.

        Reads through this handle inside the block see its writes so far. Other threads, tasks and handles see none of
        them until the block ends, and other writers wait. A write that raises changes nothing, and the block may go on.
        A transaction inside another is undone alone if it raises, and is otherwise committed with the outer one.

        Returns
        -------
        context manager

        Raises
        ------
        ConcurrencyError
            If the block calls `compact`, `create_index` or `drop_index`, or writes through another handle.

        Examples
        --------
        >>> with db.transaction():
        ...     db.delete(where={"source": "a.md"})
        ...     db.add(ids, vectors, metadata)
        """
        return self._writable().transaction()


def _passing(version: CollectionVersion, ids: Ids | None, where: Where, verb: str) -> Positions | None:
    """The positions of the rows that pass a write's filter, or None if it has only ids."""
    if (condition := filters.parse(where, version.schema)) is not None:
        return positions_of(masks.select(version, condition))
    if ids is None or where is not None:
        raise InputError(f"{verb} needs ids or a filter that is not empty. Nothing was {verb}d.")
    return None


def each_batch(batches: Iterable[object]) -> Iterator[tuple[object, ...]]:
    """The arguments of `add` for each item of `add_batches`."""
    if isinstance(batches, Records) or sequences.is_table(batches):
        batches = [batches]
    if not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__"):
        raise InputTypeError(f"batches must be an iterable of tuples or Records, not {type(batches).__name__}")
    return map(_batch_arguments, batches)


def _batch_arguments(batch: object) -> tuple[object, ...]:
    """Turn one item of `add_batches` into the arguments of `add`."""
    if isinstance(batch, Records):
        return batch.as_batch()
    if holds_rows(batch):
        return batch, None
    if not isinstance(batch, Iterable) or not 2 <= len(arguments := tuple(batch)) <= 5:
        raise InputTypeError(
            "each batch must be Records, a table, or a tuple of 2 to 5 arguments of add. Nothing was written."
        )
    if isinstance(arguments[0], Records):
        return combined(arguments[0].as_batch(), arguments[1:])
    return arguments
