"""The collection: a folder of rows, each an id with any of a vector, text, a sparse vector and metadata."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from sluicedb.core import checks
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError, PathNotFoundError, ReadOnlyError
from sluicedb.core.files.paths import local_path
from sluicedb.core.results import Pairs
from sluicedb.dense.accessors import Memory
from sluicedb.store.query import filters, search
from sluicedb.store.query.placement import Placement
from sluicedb.store.query.results import Found, Info, Records
from sluicedb.store.query.scope import Scope
from sluicedb.store.schema import ids as id_arrays
from sluicedb.store.schema import settings
from sluicedb.store.schema.fields import Schema
from sluicedb.store.schema.ids import Positions
from sluicedb.store.storage import catalogue
from sluicedb.store.storage.backup import back_up
from sluicedb.store.storage.changes import Change, located
from sluicedb.store.storage.commits import Manifest
from sluicedb.store.storage.folder import Folder
from sluicedb.store.storage.handle import Handle, explain_descriptors
from sluicedb.store.storage.reader import Reader
from sluicedb.store.storage.version import Version
from sluicedb.store.storage.writer import Writer

Where = dict[str, Any] | None
Result = TypeVar("Result")


class Collection:
    """Made by `sluicedb.open`. Any number of threads and processes may use one folder at once.

    Each read sees every write that finished before it began, and no part of any other. Each write is all or nothing,
    and on disk when it returns.
    """

    def __init__(
        self, path: str | os.PathLike[str], device: Any, vectors_on: Any, read_only: bool, timeout: Any, **given: Any
    ) -> None:
        wanted, self._placement = settings.checked(given), Placement(device, vectors_on)
        folder, timeout, self._read_only = Folder(path), settings.timeout(timeout), read_only
        try:
            if not folder.catalogue.exists():
                folder.check_unused()
                if not read_only:
                    folder.create(Manifest(Schema(**{"metric": "cosine", **wanted}), []).encode(), timeout)
                elif not folder.catalogue.exists():
                    raise PathNotFoundError(f"there is no collection at {folder.path}")
            self._handle = Handle(folder, self._placement.backend, timeout)
        except OSError as error:
            explain_descriptors(error)
            raise
        try:
            if settings.unsettled(self._latest().schema, wanted, self.path) and not read_only:
                self._apply(lambda change: change.settle(settings.unsettled(change.schema, wanted, self.path)))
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
        """What the vectors are stored as, or None until that is settled."""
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

    def add(self, ids: Any, vectors: Any = None, metadata: Any = None, text: Any = None, sparse: Any = None) -> None:
        """Store new rows. An id that exists already, or comes twice, is an error.

        `metadata` is a list of dicts, a dict of columns or an Arrow table; beside a lone id, it is one dict.
        `text` has a str or None for each row, and `sparse` is a sparse matrix or a dict {index: weight} for each.
        Either every row of a collection has a vector or none has, as its first write settles.
        """
        self.add_batches([(ids, vectors, metadata, text, sparse)])

    def upsert(self, ids: Any, vectors: Any = None, metadata: Any = None, text: Any = None, sparse: Any = None) -> None:
        """Store rows, each replacing whole any row with its id. Of an id that comes twice, the last is kept."""
        self.add_batches([(ids, vectors, metadata, text, sparse)], upsert=True)

    def add_batches(self, batches: Iterable[tuple[Any, ...] | Records], *, upsert: bool = False) -> int:
        """Stream tuples of `add`'s arguments, or Records, in as one write. Returns the count."""

        def tuples() -> Iterator[tuple[Any, ...]]:
            for one in batches:
                self._handle.check_open()
                yield one.as_batch() if isinstance(one, Records) else one

        return self._apply(lambda change: change.insert(tuples(), upsert)).count

    def update_metadata(self, ids: Any, metadata: Any) -> None:
        """Set the given fields of existing rows, and keep their others. None clears a field."""
        self._apply(lambda change: change.update(ids, metadata))

    def delete(self, ids: Any = None, where: Where = None) -> int:
        """Delete the rows that have these ids, or pass this filter, or both. Returns how many there were."""

        def describe(change: Change) -> None:
            version = change.version
            condition = filters.parse(where, version.schema)
            if condition is None and (ids is None or where is not None):
                raise InputError("delete needs ids or a filter that is not empty. Nothing was deleted.")
            if ids is None:
                positions = version.matching(condition)
            else:
                found = version.find(id_arrays.parse(ids, version.schema.ids, ordered=False))
                positions = np.unique(found[found >= 0])
                if condition is not None:
                    positions = positions[np.isin(positions, version.matching(condition))]
            change.delete(positions)

        return len(self._apply(describe).dead())

    def get(self, ids: Any, *, missing_ok: bool = False) -> Records:
        """The rows with these ids, in the order asked. A missing one is a KeyError, or is left out if `missing_ok`."""
        version = self._latest()
        names = id_arrays.parse(ids, version.schema.ids, ordered=False)
        positions = version.find(names) if missing_ok else located(version, names)
        return _records(version, positions[positions >= 0])

    def count(self, where: Where = None) -> int:
        """How many rows pass a filter, or how many there are."""
        version = self._latest()
        condition = filters.parse(where, version.schema)
        return version.live if condition is None else sum(selection.size for selection in version.select(condition))

    def batches(self, where: Where = None, size: int = 4096) -> Iterator[Records]:
        """The rows in the order they were written, as of this call. Writes may go on meanwhile."""
        version, size = self._latest(), checks.positive(size, "size")
        positions = version.matching(filters.parse(where, version.schema))

        def batch(start: int) -> Records:
            for segment in version.segments:
                segment.file.check_unaltered()
            return _records(version, positions[start : start + size])

        return (batch(start) for start in range(0, len(positions), size))

    def search(
        self,
        vector: Any = None,
        k: int = 10,
        *,
        text: Any = None,
        sparse: Any = None,
        where: Where = None,
        exclude: Any = None,
        group_by: str | None = None,
        weights: Any = None,
        depth: int | None = None,
        approximate: bool = False,
        probes: int | None = None,
        refine: int | None = None,
    ) -> Found:
        """The exact best k rows for one query or for each of a batch. Ties go to the row written earlier.

        `text` ranks by BM25, and `sparse` by dot product. Given more than one of these and `vector`, the best `depth`
        rows of each (100, or k if that is more) are fused by reciprocal rank, with `weights` such as {"text": 2}.

        `where` and `exclude` (ids) apply before the best are chosen. With `group_by`, the hits are the best row of
        each of the k best values of that field; a row without a value is a group of its own.

        Only `approximate=True` uses what `create_index` made, with its tuned `probes` and `refine` unless given.
        """
        scope = self._scope(where, exclude)
        rankings = search.rankings(scope.version, vector, text, sparse, approximate, probes, refine)
        return search.search(scope, rankings, k, group_by, weights, depth)

    def search_range(self, vector: Any, threshold: float, *, where: Where = None, exclude: Any = None) -> Found:
        """Every row that scores `threshold` or better."""
        return search.search_range(self._scope(where, exclude), vector, threshold)

    def pairs(self, threshold: float, *, where: Where = None, exclude: Any = None) -> Pairs:
        """Every pair of rows that score `threshold` or better with each other, once."""
        return search.pairs(self._scope(where, exclude), threshold)

    def pair_batches(
        self, threshold: float, *, where: Where = None, exclude: Any = None, ordered: bool = False
    ) -> Iterator[Pairs]:
        """The same pairs in batches of bounded size, as of this call. Writes may go on meanwhile.

        They come in no promised order. If `ordered`, all are found first, and sorted as `pairs` in a temporary file.
        """
        return search.pair_batches(self._scope(where, exclude), threshold, ordered)

    def create_index(
        self, recall: float | None = 0.95, *, lists: int | None = None, subvectors: int | None = None, bits: int = 8
    ) -> None:
        """Train an IVF-PQ index for `search(..., approximate=True)`, in place of any other. Writes keep it current.

        Searches find the share `recall` of the exact hits, unless that is None. The sizes are `IVFPQ`'s.
        """
        from sluicedb.store.query.approximate import trained

        train = partial(trained, self._placement, recall, (lists, subvectors, bits))
        self._write(lambda writer: writer.replace_index(train))

    def drop_index(self) -> None:
        """Remove what `create_index` made, if anything."""
        self._write(lambda writer: writer.replace_index(lambda *_: None))

    def memory(self) -> Memory:
        """The bytes of the vectors and their sketches, and where they are. It loads them as a search would."""
        return self._placement.memory(self._latest())

    def compact(self) -> None:
        """Merge segments, and erase every byte of deleted and replaced rows from the folder's files."""
        self._write(Writer.compact)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the collection as it is now, without its dead rows, to a new or empty folder. Writes may go on."""
        target = local_path(path).resolve()
        self._handle.afresh(lambda reader: back_up(reader, target, self._placement.backend))

    def verify(self) -> None:
        """Read all stored bytes afresh. Raises FormatError, which names the first damaged file."""
        self._handle.afresh(Reader.verify)

    def info(self) -> Info:
        """The collection's settings, fields and sizes, as of one commit."""
        version = self._latest()
        return Info(
            rows=version.live,
            **asdict(version.schema),
            index=version.index.described() if version.index else None,
            segments=len(version.segments),
            logged_rows=version.starts[-1] - version.log.start,
            dead_rows=version.starts[-1] - version.live,
            bytes=self._handle.size(),
            format=catalogue.VERSION,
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
            ids = id_arrays.parse([name], version.schema.ids)
        except (TypeError, ValueError):  # it could not have been stored
            return False
        return bool(version.find(ids)[0] >= 0)

    def __repr__(self) -> str:
        return f"<Collection at {str(self.path)!r}, {'closed' if self._handle.closed else f'on {self.device}'}>"

    def _latest(self) -> Version:
        return self._handle.latest()

    def _write(self, work: Callable[[Writer], Result]) -> Result:
        self._handle.check_open()
        if self._read_only:
            raise ReadOnlyError(f"{self.path} was opened with read_only=True")
        return self._handle.write(work)

    def _apply(self, describe: Callable[[Change], object]) -> Change:
        return self._write(lambda writer: writer.apply(describe))

    def _scope(self, where: Where, exclude: Any) -> Scope:
        version = self._latest()
        scope = Scope.passing(version, self._placement, filters.parse(where, version.schema))
        if exclude is None:
            return scope
        return scope.without(version.find(id_arrays.parse(exclude, version.schema.ids, "exclude", False)))


def _records(version: Version, positions: Positions) -> Records:
    return Records(version.columns(positions), None if version.schema.dim == 0 else version.vectors(positions))
