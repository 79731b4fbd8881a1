"""Reading rows without a search."""

from collections.abc import Iterator

from sluicedb.core import checks
from sluicedb.core.sizes import slices
from sluicedb.store.methods.arguments import Ids, Where
from sluicedb.store.methods.base import CollectionBase
from sluicedb.store.query import filters, masks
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
        positions = version.find(wanted) if missing_ok else version.locate(wanted)
        return Records(version, positions[positions >= 0])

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
