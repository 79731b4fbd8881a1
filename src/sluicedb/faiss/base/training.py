"""What the IVF and PQ indexes share: training, which their codes depend on."""

from typing import Any

import numpy as np

from sluicedb.core.arrays import Array
from sluicedb.faiss.base.index import Index
from sluicedb.faiss.base.writes import StoredIndex
from sluicedb.faiss.common import arguments
from sluicedb.faiss.common.bad_vectors import check_rows
from sluicedb.faiss.storage.coded_store import CodedStore
from sluicedb.faiss.storage.id_table import Labels
from sluicedb.faiss.storage.version import Contents
from sluicedb.ivfpq.quantiser import Quantiser


class CodedIndex(StoredIndex):
    __slots__ = ("_trained_from",)

    def _sources(self) -> tuple[object, ...] | None:
        """Objects that are replaced when the caller changes the quantizers, or None if those are not ready."""
        raise NotImplementedError

    def _quantiser(self) -> Quantiser:
        raise NotImplementedError

    def _learn(self, x: Array) -> None:
        """Train the quantizers."""
        raise NotImplementedError

    @property
    def is_trained(self) -> bool:
        return self._contents.store is not None

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        """For callers who fill the quantizers themselves."""
        with self._writing() as contents:
            if not trained:
                self._require_empty("mark it as untrained")
                self._contents = Contents(None, Labels(), contents.mapped and Labels())
            elif contents.store is None:
                self._adopt()

    def _train(self, x: Any) -> None:
        rows = check_rows(self._backend, arguments.matrix(x, self._d))
        with self._writing():
            self._require_empty("train it again")
            self._learn(rows)
            self._adopt()

    def check_compatible_for_merge(self, otherIndex: Index) -> None:
        other = otherIndex._view()[0] if isinstance(otherIndex, CodedIndex) else None
        mine = self._trained(self._contents.store)
        if not (
            isinstance(other, CodedStore)
            and isinstance(mine, CodedStore)
            and otherIndex._base.KEEPS_IDS == self.KEEPS_IDS
            and _alike(mine.quantiser, other.quantiser)
        ):
            raise RuntimeError(
                f"cannot merge {otherIndex!r} into {self!r}: they must be of one kind and share their training, "
                "so train one index and fill copies made by clone_index"
            )

    def _require_empty(self, action: str) -> None:
        if count := self._contents.own.count:
            raise RuntimeError(
                f"the index holds {count} vectors, coded with its present training; reset() it to {action}"
            )

    def _adopt(self) -> None:
        sources = self._sources()
        if sources is None:
            raise RuntimeError("the index's quantizers are not trained; call train(x)")
        store = CodedStore.empty(self._backend, self._quantiser())
        self._trained_from, self._contents = sources, Contents(store, Labels(), self._contents.mapped and Labels())

    def _catch_up(self) -> None:
        if self._is_behind():  # otherwise no lock is taken, so that a signal handler can save or clone the index
            with self._writing():
                if self._is_behind():
                    self._adopt()

    def _is_behind(self) -> bool:
        """Whether the index is trained and empty, and the caller has changed its quantizers since."""
        store, labels, _ = self._contents
        sources = None if labels.count or store is None else self._sources()
        return bool(sources and any(now is not then for now, then in zip(sources, self._trained_from, strict=True)))


def _alike(one: Quantiser, other: Quantiser) -> bool:
    return (
        (one.metric, one.residual, one.filing) == (other.metric, other.residual, other.filing)
        and np.array_equal(one.centroids, other.centroids)
        and np.array_equal(np.asarray(one.codebooks), np.asarray(other.codebooks))
    )
