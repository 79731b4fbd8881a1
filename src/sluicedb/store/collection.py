"""`Collection`, a folder of rows that each have an id and any of vectors, text, a sparse vector and metadata.

This module opens, describes and closes one. Its other methods are in `methods`.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from sluicedb.core.device import Device
from sluicedb.core.errors import PathNotFoundError
from sluicedb.core.types import DeviceLike, PathLike, Placement
from sluicedb.sparse import tokens
from sluicedb.store.methods.fields import FieldMethods
from sluicedb.store.methods.maintenance import MaintenanceMethods
from sluicedb.store.methods.reading import ReadingMethods
from sluicedb.store.methods.searching import SearchingMethods
from sluicedb.store.methods.writing import WritingMethods
from sluicedb.store.query.scope import VectorPlacement
from sluicedb.store.schema.fields import Schema, check_settings, check_timeout, missing_settings
from sluicedb.store.schema.vectors import Vector, declaration, with_vector_fields
from sluicedb.store.storage.commits import Manifest
from sluicedb.store.storage.folder import Folder
from sluicedb.store.storage.handle import Handle, raise_storage_error


class Collection(WritingMethods, ReadingMethods, SearchingMethods, FieldMethods, MaintenanceMethods):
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
    path, device, vectors_on, read_only, timeout, vectors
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
        vectors: Mapping[str, Vector] | None = None,
    ) -> None:
        wanted, self._placement = check_settings(settings), VectorPlacement(device, vectors_on)
        folder, timeout, self._read_only = Folder(path), check_timeout(timeout), read_only

        def with_settings(schema: Schema) -> Schema:
            schema = with_vector_fields(schema, vectors)
            return replace(schema, **missing_settings(schema, wanted, folder.path))

        try:
            if not folder.catalogue.exists():
                folder.check_unused()
                if not read_only:
                    first = with_settings(Schema(wanted.get("metric", "cosine"), tokenizer=tokens.LATEST))
                    folder.create(Manifest(first, []).encode(), timeout)
                elif not folder.catalogue.exists():
                    raise PathNotFoundError(f"there is no collection at {folder.path}")
            self._handle = Handle(folder, self._placement.backend, timeout)
        except OSError as error:
            raise_storage_error(error)
            raise
        try:
            if with_settings(stored := self._latest().schema) != stored and not read_only:
                self._change_schema(with_settings)
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> Path:
        """The collection's folder."""
        return self._handle.folder.path

    @property
    def dim(self) -> int | None:
        """The width of the default vector field: 0 if there is none, and None until that is settled."""
        return self._latest().schema.dim

    @property
    def metric(self) -> str:
        """The metric of the default vector field: one of "cosine", "dot", "l2" and "hamming"."""
        return self._latest().schema.metric

    @property
    def dtype(self) -> str | None:
        """The type in which the default vector field is stored, or None until that is settled."""
        return self._latest().schema.dtype

    @property
    def id_kind(self) -> str | None:
        """One of "integer", "text" and "uuid", or None until the first write."""
        return self._latest().schema.ids

    @property
    def fields(self) -> dict[str, str]:
        """The kind of each metadata field, such as "integer" or "list of text"."""
        return dict(self._latest().schema.fields)

    @property
    def vector_fields(self) -> dict[str, Vector]:
        """The settings of each vector field. The default one, if there is one, is named "vector"."""
        schema = self._latest().schema
        return {name: declaration(schema, name) for name in schema.specs}

    @property
    def device(self) -> Device:
        """Where this handle searches, such as "cpu" or "cuda:0". Its `reason` says why."""
        return self._placement.device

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

    def __repr__(self) -> str:
        return f"<Collection at {str(self.path)!r}, {'closed' if self._handle.closed else f'on {self.device}'}>"
