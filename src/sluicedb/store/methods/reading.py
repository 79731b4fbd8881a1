"""Reading rows without a search."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from sluicedb.core import checks
from sluicedb.core.sizes import slices
from sluicedb.store.methods.arguments import Fields, Ids, Where
from sluicedb.store.methods.base import CollectionBase
from sluicedb.store.query import counts, filters, masks, ordering
from sluicedb.store.query.pages import Page, check_flag
from sluicedb.store.query.results import Records
from sluicedb.store.schema.columns import id_column
from sluicedb.store.storage.version import positions_of


class ReadingMethods(CollectionBase):
    """The methods that fetch and count rows."""

    def get(self, ids: Ids, *, missing_ok: bool = False) -> Records:
        """Fetch rows by id.

        Parameters
        ----------
        ids : int, str, or a sequence or set of either
        missing_ok : bool
            Leave out the ids that have no row, and do not raise.

        Returns
        -------
        Records
            The rows, in the order asked. A single id gives Records of one row.

        Raises
        ------
        NotFoundError
            If an id has no row, unless `missing_ok` is set.
        """
        version = self._latest()
        wanted = id_column(ids, version.schema.ids, ordered=False)
        if not missing_ok:
            return Records(version, version.locate(wanted))
        positions = version.find(wanted)
        return Records(version, positions[positions >= 0])

    def select(
        self,
        where: Where = None,
        order_by: str | None = None,
        descending: bool = False,
        limit: int | None = None,
        offset: int = 0,
        fields: Fields = None,
        vectors: bool = False,
    ) -> Records:
        """Fetch the rows that pass a filter, or one page of them in some order.

        Parameters
        ----------
        where : dict, optional
            A filter, as for `search`.
        order_by : str, optional
            A field, a dotted path, or "id" if no field has that name. Rows without a value come last, and ties go to
            the row that was written earlier, in either direction. By default, rows come in the order they were written.
        descending : bool
            Put the largest values first or, without `order_by`, the latest rows.
        limit : int, optional
            The most rows to return. By default, all.
        offset : int
            How many rows to pass over first.
        fields : str or list of str, optional
            The metadata fields to return. By default, all.
        vectors : bool
            Return the vectors too.

        Returns
        -------
        Records

        Raises
        ------
        InputError
            If the filter is not valid, a field is unknown, or `limit` or `offset` is negative.
        InputTypeError
            If `order_by` is a field of lists.
        """
        version, page = self._latest(), Page.of_select(limit, offset)
        wanted, vectors = version.schema.narrowed(fields), check_flag(vectors, "vectors")
        passing = masks.select(version, filters.parse(where, version.schema))
        positions = ordering.find_page(version, passing, order_by, check_flag(descending, "descending"), page)
        return Records(version, positions, wanted, vectors)

    def to_arrow(self, where: Where = None, fields: Fields = None, vectors: bool = True) -> pa.Table:
        """Copy the rows into an Arrow table, in the order they were written. `add` and `upsert` take such a table.

        Parameters
        ----------
        where : dict, optional
        fields : str or list of str, optional
        vectors : bool
            All as for `select`.

        Returns
        -------
        pyarrow.Table
            The columns of `Records.to_arrow`.

        Raises
        ------
        OutOfMemoryError
            If the rows would not fit in memory. `batches` has no such limit.
        """
        return self.select(where, fields=fields, vectors=vectors).to_arrow()

    def count_by(self, field: str, where: Where = None) -> dict[Any, int]:
        """Count the rows that have each value of a field.

        Parameters
        ----------
        field : str
            A field or a dotted path. A row with a list counts once for each different element.
        where : dict, optional
            A filter, as for `search`.

        Returns
        -------
        dict
            The number of rows for each value, the commonest first. Rows without a value count under None.

        Raises
        ------
        InputError
            If the field is unknown, or the filter is not valid.
        InputTypeError
            If the values include both True and 1, or False and 0, which a dict cannot keep apart.
        """
        version = self._latest()
        return counts.count_by(version, masks.select(version, filters.parse(where, version.schema)), field)

    def count(self, where: Where = None) -> int:
        """Count the rows that pass a filter.

        Parameters
        ----------
        where : dict, optional
            A filter, as for `search`. Without one, all rows count.

        Returns
        -------
        int

        Raises
        ------
        InputError
            If the filter is not valid.
        """
        version = self._latest()
        condition = filters.parse(where, version.schema)
        return version.live if condition is None else sum(rows.size for rows in masks.select(version, condition))

    def batches(self, where: Where = None, size: int = 4096) -> Iterator[Records]:
        """Iterate over the rows in the order they were written, as of this call. Writes may go on meanwhile.

        Parameters
        ----------
        where : dict, optional
            A filter, as for `search`.
        size : int
            The number of rows in each batch but the last.

        Returns
        -------
        iterator of Records

        Raises
        ------
        InputError
            If the filter is not valid, or `size` is not positive.
        """
        version, size = self._latest(), checks.positive(size, "size")
        positions = positions_of(masks.select(version, filters.parse(where, version.schema)))

        def read(batch: slice) -> Records:
            version.check_unaltered()
            return Records(version, positions[batch])

        return (read(batch) for batch in slices(len(positions), size))

    def __len__(self) -> int:
        return self._latest().live

    def __contains__(self, name: object) -> bool:
        version = self._latest()
        try:
            ids = id_column([name], version.schema.ids)
        except (TypeError, ValueError):  # no such id could have been stored
            return False
        return bool(version.find(ids)[0] >= 0)
