"""`Collection`, a folder of rows that each have an id and any of a vector, text, a sparse vector and metadata.

Every read takes the latest version from the handle and works on that alone. Every write describes a `Change`, which the
handle commits under the folder's lock.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from sluicedb.core import checks
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError, InputTypeError, PathNotFoundError, ReadOnlyError, StorageError
from sluicedb.core.files.paths import local_path
from sluicedb.core.results import Pairs
from sluicedb.core.sizes import slices
from sluicedb.core.types import AnyArray, DeviceLike, PathLike, Placement, Result, SupportsArrow, VectorsLike
from sluicedb.dense.accessors import Memory
from sluicedb.sparse import tokens
from sluicedb.store.indexes.ivfpq import IvfIndex, NewPath, TrainingRows, train_index
from sluicedb.store.query import filters, joins, masks
from sluicedb.store.query.results import Found, Id, Info, Records
from sluicedb.store.query.scope import SearchScope, VectorPlacement
from sluicedb.store.query.search import find_top_k, make_rankers
from sluicedb.store.schema.columns import id_column
from sluicedb.store.schema.fields import Schema, check_settings, check_timeout, missing_settings
from sluicedb.store.storage.backup import back_up
from sluicedb.store.storage.changes import Change
from sluicedb.store.storage.commits import Manifest
from sluicedb.store.storage.folder import Folder
from sluicedb.store.storage.handle import Handle, raise_storage_error
from sluicedb.store.storage.reader import CommitReader
from sluicedb.store.storage.version import CollectionVersion, positions_of
from sluicedb.store.storage.writer import CommitWriter

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Ids: TypeAlias = Id | Sequence[Id] | Set[Id] | AnyArray
MetadataLike: TypeAlias = Sequence[Mapping[str, object] | None] | Mapping[str, object] | SupportsArrow
Texts: TypeAlias = str | Sequence[str | None] | AnyArray
SparseVector: TypeAlias = Mapping[int, float] | Mapping[str, AnyArray]  # by index, or as "indices" and "values"
SparseVectors: TypeAlias = "SparseVector | Sequence[SparseVector | None] | sparray | spmatrix | AnyArray"
Where: TypeAlias = Mapping[str, object] | None


class Collection:
    """A handle to a durable collection of rows. `sluicedb.open` makes one.

    Any number of threads and processes may use one folder at once. Each read sees every write that finished before it
    began, and no part of any other. Each write is all or nothing, and is on disk when it returns.

    `len(db)` counts the rows, and `id in db` tests for one. Leaving a `with` block closes the handle.

    Besides the errors that each method lists, any call can raise ClosedError after `close`, FormatError if a file is
    damaged or the folder was replaced, and StorageError if the system cannot read or write it. A write can also raise
    ReadOnlyError, or LockTimeoutError if `open` was given a timeout. An argument of the wrong type raises
    InputTypeError, and a result that would not fit in memory raises OutOfMemoryError.

    Parameters
    ----------
    path, device, vectors_on, read_only, timeout
        As for `sluicedb.open`.
    settings : dict
        The `dim`, `metric`, `dtype`, `stemmer` and `model` of `sluicedb.open`.
    """

    def __init__(
        self,
        path: PathLike,
        settings: Mapping[str, object],
        device: DeviceLike,
        vectors_on: Placement,
        read_only: bool,
        timeout: float | None,
    ) -> None:
        wanted, self._placement = check_settings(settings), VectorPlacement(device, vectors_on)
        folder, timeout, self._read_only = Folder(path), check_timeout(timeout), read_only
        try:
            if not folder.catalogue.exists():
                folder.check_unused()
                if not read_only:
                    folder.create(
                        Manifest(Schema(**{"metric": "cosine", "tokenizer": tokens.LATEST, **wanted}), []).encode(),
                        timeout,
                    )
                elif not folder.catalogue.exists():
                    raise PathNotFoundError(f"there is no collection at {folder.path}")
            self._handle = Handle(folder, self._placement.backend, timeout)
        except OSError as error:
            raise_storage_error(error)
            raise
        try:
            if missing_settings(self._latest().schema, wanted, self.path) and not read_only:
                self._apply(lambda change: change.set_settings(missing_settings(change.schema, wanted, self.path)))
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> Path:
        """The collection's folder."""
        return self._handle.folder.path

    @property
    def dim(self) -> int | None:
        """The width of the vectors: 0 if rows have none, and None until that is settled."""
        return self._latest().schema.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot" and "l2"."""
        return self._latest().schema.metric

    @property
    def dtype(self) -> str | None:
        """The type in which vectors are stored, or None until that is settled."""
        return self._latest().schema.dtype

    @property
    def id_kind(self) -> str | None:
        """Either "integer" or "text", or None until the first write."""
        return self._latest().schema.ids

    @property
    def fields(self) -> dict[str, str]:
        """The kind of each metadata field, such as "integer" or "list of text"."""
        return dict(self._latest().schema.fields)

    @property
    def device(self) -> Device:
        """Where this handle searches, such as "cpu" or "cuda:0". Its `reason` says why."""
        return self._placement.device

    def add(
        self,
        ids: Ids,
        vectors: VectorsLike | None = None,
        metadata: MetadataLike | None = None,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
    ) -> None:
        """Store new rows. Each needs at least one of a vector, text and a sparse vector.

        Parameters
        ----------
        ids : int, str, or a sequence of either
            All 64-bit integers or all text, as the first write settles.
        vectors : array of shape (dim,) or (rows, dim), optional
            Either every row of a collection has a vector or none has, as the first write settles.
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
        ids: Ids,
        vectors: VectorsLike | None = None,
        metadata: MetadataLike | None = None,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
    ) -> None:
        """Store rows, each replacing the whole of any row that has its id.

        Parameters
        ----------
        ids : int, str, or a sequence of either
            Of an id that comes twice, the last row is kept.
        vectors : array of shape (dim,) or (rows, dim), optional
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

    def add_batches(self, batches: Iterable[tuple[object, ...] | Records], *, upsert: bool = False) -> int:
        """Store a stream of batches as one write, in bounded memory.

        Parameters
        ----------
        batches : iterable of tuples or Records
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
        if not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__"):
            raise InputTypeError(f"batches must be an iterable of tuples or Records, not {type(batches).__name__}")
        source_errors: list[OSError] = []

        def tuples() -> Iterator[tuple[object, ...]]:
            try:
                for batch in batches:
                    self._handle.check_open()
                    yield _batch_arguments(batch)
            except OSError as error:
                source_errors.append(error)
                raise

        try:
            return self._apply(lambda change: change.insert(tuples(), upsert)).count
        except StorageError as error:
            if error.__cause__ not in source_errors:
                raise
        raise source_errors[0]  # the caller's own error, which must not pass for one of the collection's

    def update_metadata(self, ids: Ids, metadata: MetadataLike) -> None:
        """Set some fields of existing rows, and keep their others.

        Each row is written again, so this costs what an upsert does, and the row counts as newly written.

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
        self._apply(lambda change: change.update(ids, metadata))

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
            version = change.version
            condition = filters.parse(where, version.schema)
            if condition is None and (ids is None or where is not None):
                raise InputError("delete needs ids or a filter that is not empty. Nothing was deleted.")
            if ids is None:
                positions = positions_of(masks.select(version, condition))
            else:
                found = version.find(id_column(ids, version.schema.ids, ordered=False))
                positions = np.unique(found[found >= 0])
                if condition is not None:
                    positions = positions[np.isin(positions, positions_of(masks.select(version, condition)))]
            change.delete(positions)

        return len(self._apply(describe).deleted())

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

    def search(
        self,
        vector: VectorsLike | None = None,
        k: int = 10,
        *,
        text: Texts | None = None,
        sparse: "SparseVectors | None" = None,
        where: Where = None,
        exclude: Ids | None = None,
        group_by: str | None = None,
        weights: Mapping[str, float] | Sequence[float] | None = None,
        depth: int | None = None,
        approximate: bool = False,
        probes: int | None = None,
        refine: int | None = None,
    ) -> Found:
        """Find the exact best k rows for one query, or for each query of a batch.

        Give at least one of `vector`, `text` and `sparse`. With several, their rankings are fused: a row scores the sum
        of `weight / (60 + rank)` over the rankings that hold it.

        Parameters
        ----------
        vector : array of shape (dim,) or (n_queries, dim), optional
            Rank by the collection's metric.
        k : int
            Hits per query.
        text : str or list of str, optional
            Rank by BM25. Only rows that share a term with the query are hits.
        sparse : dict {index: weight}, list of those, or sparse matrix, optional
            Rank by dot product. Only rows that share an index with the query are hits.
        where : dict, optional
            A filter on the metadata, such as `{"year": {"$gte": 2020}}`. The operators are `$eq`, `$ne`, `$gt`, `$gte`,
            `$lt`, `$lte`, `$in`, `$nin`, `$contains`, `$and`, `$or` and `$not`. It applies before the best are chosen.
        exclude : int, str, or a sequence or set of either, optional
            Ids to leave out, also before the best are chosen.
        group_by : str, optional
            Return the best row of each of the k best values of this field. A row without a value is its own group.
        weights : dict or sequence of float, optional
            For fusion, the weight of each ranking, such as `{"text": 2}`. The default is 1.
        depth : int, optional
            For fusion, the number of rows in each ranking: 100 by default, and never fewer than k.
        approximate : bool
            Search by vector through the index that `create_index` made. Hits may be missed, but scores are exact.
        probes : int, optional
            For approximate search, the number of lists to scan (`nprobe` in Faiss), in place of the tuned settings.
        refine : int, optional
            For approximate search, rescore `refine * k` candidates, in place of the tuned settings.

        Returns
        -------
        Found
            `ids`, `scores`, `metadata` and `text`, best first. Ties go to the row that was written earlier.

        Raises
        ------
        InputError
            If a query or the filter is not valid, the collection has nothing of the kind to search, or an option does
            not apply to this search.
        """
        scope = self._scope(where, exclude)
        rankers = make_rankers(scope.version, (vector, text, sparse), approximate, probes, refine)
        return find_top_k(scope, rankers, k, group_by, weights, depth)

    def search_range(
        self, vector: VectorsLike, threshold: float, *, where: Where = None, exclude: Ids | None = None
    ) -> Found:
        """Find every row that scores `threshold` or better.

        Parameters
        ----------
        vector : array of shape (dim,) or (n_queries, dim)
        threshold : float
            The lowest score wanted or, under "l2", the highest squared distance.
        where : dict, optional
            A filter, as for `search`.
        exclude : int, str, or a sequence or set of either, optional
            Ids to leave out.

        Returns
        -------
        Found
            The hits, best first.

        Raises
        ------
        InputError
            If a query, the threshold or the filter is not valid, or the collection has no vectors.
        """
        return joins.search_range(self._scope(where, exclude), vector, threshold)

    def pairs(self, threshold: float, *, where: Where = None, exclude: Ids | None = None) -> Pairs:
        """Find every pair of rows whose vectors score `threshold` or better with each other.

        Parameters
        ----------
        threshold : float
            The lowest score wanted or, under "l2", the highest squared distance.
        where : dict, optional
            A filter that both rows must pass, as for `search`.
        exclude : int, str, or a sequence or set of either, optional
            Ids to leave out.

        Returns
        -------
        Pairs
            The lists `left`, `right` and `scores`: each pair once, the closest first, the earlier row on the left.

        Raises
        ------
        InputError
            If the threshold or the filter is not valid, or the collection has no vectors.
        OutOfMemoryError
            If the pairs would not fit in memory. `pair_batches` has no such limit.
        """
        return joins.pairs(self._scope(where, exclude), threshold)

    def pair_batches(
        self, threshold: float, *, where: Where = None, exclude: Ids | None = None, ordered: bool = False
    ) -> Iterator[Pairs]:
        """Iterate over the result of `pairs` in batches of bounded size, as of this call. Writes may go on meanwhile.

        Parameters
        ----------
        threshold : float
        where : dict, optional
        exclude : int, str, or a sequence or set of either, optional
            All as for `pairs`.
        ordered : bool
            Find all the pairs first, and sort them as `pairs` does in a temporary file. By default, any order may come.

        Returns
        -------
        iterator of Pairs

        Raises
        ------
        InputError
            If the threshold or the filter is not valid, or the collection has no vectors.
        """
        return joins.pair_batches(self._scope(where, exclude), threshold, ordered)

    def create_index(
        self, recall: float | None = 0.95, *, lists: int | None = None, subvectors: int | None = None, bits: int = 8
    ) -> None:
        """Train an IVF-PQ index for `search(..., approximate=True)`, in place of any other. Writes keep it current.

        Parameters
        ----------
        recall : float or None
            Tune the index so that searches find this share of the exact hits on average. None skips the tuning.
        lists : int, optional
            The number of inverted lists (`nlist` in Faiss). The default suits the largest segment.
        subvectors : int, optional
            The number of codes for each vector. The default is one for about four components.
        bits : int
            The bits in each code.

        Raises
        ------
        InputError
            If an argument is out of range, or the collection has no vectors or too few rows.
        """

        def train(version: CollectionVersion, new_path: NewPath) -> IvfIndex:
            rows = TrainingRows(version.schema, version.segments, positions_of(version.live_rows), version.vectors)
            return train_index(self._placement.backend, rows, recall, (lists, subvectors, bits), new_path)

        self._write(lambda writer: writer.replace_index(train))

    def drop_index(self) -> None:
        """Remove the index that `create_index` made, if there is one."""
        self._write(lambda writer: writer.replace_index(lambda *_: None))

    def memory(self) -> Memory:
        """Report the bytes of the vectors and their sketches, and where they are. This loads them as a search would.

        Returns
        -------
        Memory
        """
        return self._placement.memory(self._latest())

    def compact(self) -> None:
        """Merge segments, and erase every byte of deleted and replaced rows from the folder's files.

        Raises
        ------
        LockTimeoutError
            If another program keeps reading the catalogue, so that SQLite's WAL may still hold deleted rows.
        """
        self._write(CommitWriter.compact)

    def backup(self, path: PathLike) -> None:
        """Copy the collection as it is now, without its deleted rows. Writes may go on meanwhile.

        Parameters
        ----------
        path : str or path-like
            A new or empty folder. The copy appears there whole or not at all.

        Raises
        ------
        PathExistsError
            If `path` is a file, or a folder that is not empty.
        """
        target = local_path(path).resolve()
        self._handle.with_fresh_reader(lambda reader: back_up(reader, target, self._placement.backend))

    def verify(self) -> None:
        """Read every stored byte again, and check it against its checksum.

        Raises
        ------
        FormatError
            If a file is damaged or missing. The message names the first.
        """
        self._handle.with_fresh_reader(CommitReader.verify)

    def info(self) -> Info:
        """Report the collection's settings, fields and sizes, as of one commit.

        Returns
        -------
        Info
        """
        version = self._latest()
        return Info(
            rows=version.live,
            **asdict(version.schema),
            index=version.index.describe() if version.index else None,
            segments=len(version.segments),
            logged_rows=version.starts[-1] - version.log.start,
            dead_rows=version.starts[-1] - version.live,
            bytes=self._handle.size(),
            format=self._handle.format,
        )

    def close(self) -> None:
        """Release memory and files. Nothing is lost if this is never called.

        It never waits, so a signal handler may call it. A write that is under way stops if it is still waiting for its
        turn or for batches, and otherwise finishes.
        """
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._latest().live

    def __contains__(self, name: object) -> bool:
        version = self._latest()
        try:
            ids = id_column([name], version.schema.ids)
        except (TypeError, ValueError):  # no such id could have been stored
            return False
        return bool(version.find(ids)[0] >= 0)

    def __repr__(self) -> str:
        return f"<Collection at {str(self.path)!r}, {'closed' if self._handle.closed else f'on {self.device}'}>"

    def _latest(self) -> CollectionVersion:
        return self._handle.latest()

    def _write(self, work: Callable[[CommitWriter], Result]) -> Result:
        """Call `work` with a writer, under the folder's lock."""
        self._handle.check_open()
        if self._read_only:
            raise ReadOnlyError(f"{self.path} was opened with read_only=True")
        return self._handle.write(work)

    def _apply(self, describe: Callable[[Change], object]) -> Change:
        """Commit the change that `describe` fills in."""
        return self._write(lambda writer: writer.apply(describe))

    def _scope(self, where: Where, exclude: Ids | None) -> SearchScope:
        """The rows of the latest version that pass `where` and are not in `exclude`."""
        version = self._latest()
        scope = SearchScope.from_filter(version, self._placement, filters.parse(where, version.schema))
        if exclude is None:
            return scope
        return scope.without(version.find(id_column(exclude, version.schema.ids, "exclude", ordered=False)))


def _batch_arguments(batch: object) -> tuple[object, ...]:
    """Turn one item of `add_batches` into the arguments of `add`."""
    if isinstance(batch, Records):
        return batch.as_batch()
    if not isinstance(batch, Iterable) or not 2 <= len(arguments := tuple(batch)) <= 5:
        raise InputTypeError("each batch must be Records, or a tuple of 2 to 5 arguments of add. Nothing was written.")
    return arguments
