"""Training: k-means under Faiss's options, and the base of the indexes whose codes depend on it."""

from abc import abstractmethod
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering import kmeans
from sluicedb.clustering.seeding import check_weights
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.types import AnyArray
from sluicedb.faiss.base.hooks import Codes
from sluicedb.faiss.base.stored import StoredIndex
from sluicedb.faiss.common import arguments, unsupported
from sluicedb.faiss.common.errors import ArgumentError, FaissError, FaissValueError
from sluicedb.faiss.parameters import ClusteringParameters
from sluicedb.faiss.storage.scaled_store import ScaledStore
from sluicedb.faiss.storage.stores import CodedStore
from sluicedb.faiss.storage.version import IndexStore
from sluicedb.ivfpq.quantiser import Quantiser


class CodedIndex(StoredIndex):
    """An index that must be trained, and keeps codes in a `CodedStore`.

    Faiss lets a program change an index's `quantizer` and `pq` objects directly. The store works from a copy of what
    they held, a `Quantiser`. While the index is empty, each write first checks whether they have changed since that
    copy was made, and if so makes a new store.
    """

    __slots__ = ()

    @abstractmethod
    def _training_state(self) -> tuple[object, ...] | None:
        """Objects that are replaced whenever a quantizer changes, or None if a quantizer is not trained."""

    @abstractmethod
    def _make_quantiser(self) -> Quantiser:
        """Copy what the quantizers hold now."""

    @abstractmethod
    def _train_quantizers(self, x: Array) -> None: ...

    def _train(self, x: Array) -> None:
        arguments.check_rows(self._backend, x)
        with self._writing():
            self._require_empty("train it again")
            self._train_quantizers(x)
            self._start_store()

    def _set_trained(self, trained: bool) -> None:
        with self._writing() as version:
            if not trained:
                self._require_empty("mark it as untrained")
                self._publish(version.reset(None))
            elif version.store is None:
                self._start_store()

    def _check_mergeable(self, other: object) -> None:
        store = self._require_store(self._version)
        same_kind = other if isinstance(other, CodedIndex) and other._STORES_IDS == self._STORES_IDS else None
        if same_kind is None or not _same_training(store, same_kind._version.store):
            raise FaissError(
                f"cannot merge {other!r} into {self!r}: they must be of one kind and share their training, "
                "so train one index and fill copies made by clone_index"
            )

    def _require_empty(self, action: str) -> None:
        if size := self.ntotal:
            raise FaissError(f"the index holds {size} vectors, coded with its present training; reset() it to {action}")

    def _start_store(self) -> None:
        """Publish an empty store with the quantizers' present training. The caller holds the write lock."""
        if (state := self._training_state()) is None:
            raise FaissError("the index's quantizers are not trained; call train(x)")
        self._publish(self._version.reset(self._empty_store(state)))

    def _empty_store(self, state: tuple[object, ...]) -> IndexStore:
        """Hook: make a store from a copy of the quantizers."""
        return CodedStore.empty(self._backend, self._make_quantiser(), state)

    def _coded_store(self) -> CodedStore:
        self._follow_quantizers()
        store = self._require_store(self._version)
        assert isinstance(store, CodedStore)
        return store

    def _encode(self, x: Array) -> Codes:
        list_ids, codes = map(to_numpy, self._coded_store().encode(x))
        return np.hstack([list_ids.astype("<u4")[:, None].view(np.uint8)[:, : self._list_id_bytes()], codes])

    def _decode(self, codes: Codes) -> Array:
        store, width = self._coded_store(), self._list_id_bytes()
        list_ids = codes[:, :width] @ 256 ** np.arange(width)
        if (beyond := list_ids >= store.quantiser.lists).any():
            at = beyond.argmax()
            raise FaissValueError(f"codes[{at}] names list {list_ids[at]}, and the index has {store.quantiser.lists}")
        return store.decode(list_ids.astype(np.int32), np.ascontiguousarray(codes[:, width:]))

    def _follow_quantizers(self) -> None:
        if self._quantizers_changed():  # otherwise no lock is taken, so a signal handler can save or clone the index
            with self._writing():
                if self._quantizers_changed():
                    self._start_store()

    def _quantizers_changed(self) -> bool:
        """Whether the index is trained and empty, and the caller has changed its quantizers since."""
        _, store, own_ids, _ = self._version
        if own_ids.count or not isinstance(store, CodedStore | ScaledStore) or not (state := self._training_state()):
            return False
        return any(now is not then for now, then in zip(state, store.trained_from, strict=True))


def _same_training(first: object, second: object) -> bool:
    """Whether both are coded stores, and a code means the same in each."""
    if not (isinstance(first, CodedStore) and isinstance(second, CodedStore) and first.codec == second.codec):
        return False
    fields = "metric", "residual", "filing", "centroids", "codebooks"
    return all(np.array_equal(getattr(first.quantiser, name), getattr(second.quantiser, name)) for name in fields)


def training_sample(x: Array, k: int, cp: ClusteringParameters, seed: int | None = None) -> Array:
    """Check the options, and draw as many rows of `x` as k centroids need."""
    arguments.integer(cp.niter, "niter")
    for option in ("int_centroids", "frozen_centroids"):
        if getattr(cp, option):
            raise unsupported.error(f"{option} for training", option)
    if len(x) < k:
        raise FaissError(f"the number of training points ({len(x)}) must be at least the number of clusters ({k})")
    size = k * arguments.positive(cp.max_points_per_centroid, "max_points_per_centroid")
    return kmeans.sample(x, size, choose_seed(cp) if seed is None else seed)


def choose_seed(cp: ClusteringParameters) -> int:
    """`cp.seed`, or a random seed if that is negative."""
    return cp.seed if arguments.integer(cp.seed, "seed") >= 0 else int(np.random.default_rng().integers(2**31))


def run_kmeans(
    backend: Backend, x: Array, k: int, cp: ClusteringParameters, start: Array | None = None,
    weights: AnyArray | None = None,
) -> tuple[NDArray[np.float32], list[float]]:  # fmt: skip
    """Run k-means `cp.nredo` times, from the centroids `start` if given, which may be fewer than k.

    Returns the best run's centroids and, as Faiss does, the objective after each iteration of all runs up to that one.
    """
    seed, sign, shares = choose_seed(cp), -1 if cp.spherical else 1, None
    rows = training_sample(x, k, cp, seed)
    if weights is not None:
        try:
            shares = check_weights(weights, len(x))
        except InputError as error:
            raise ArgumentError(str(error)) from None
        if not (shares := kmeans.sample(shares, len(rows), seed)).any():
            raise ArgumentError("the sampled rows all have weight 0; raise max_points_per_centroid, or drop such rows")
    if len(rows) == k:  # each row is its own centroid
        return np.array(to_numpy(rows), np.float32), [0.0]
    if start is not None and len(start) < k:
        start = np.concatenate([start, to_numpy(kmeans.sample(rows, k - len(start), seed))])
    train = partial(kmeans.kmeans, iterations=cp.niter, spherical=cp.spherical, start=start, weights=shares)
    with arguments.guard_rows(backend, rows):
        runs = [train(backend, rows, k, seed=seed + run) for run in range(arguments.positive(cp.nredo, "nredo"))]
    best = int(np.argmin([sign * run.objectives[-1] if run.objectives else 0 for run in runs]))
    return runs[best].centroids, [value for run in runs[: best + 1] for value in _until_converged(run.objectives, cp)]


def _until_converged(objectives: list[float], cp: ClusteringParameters) -> list[float]:
    """The objectives up to the first that repeats, where Faiss stops. A sum of squares that rounded below 0 is 0."""
    stop = next((at + 1 for at in range(1, len(objectives)) if objectives[at] == objectives[at - 1]), None)
    return [value if cp.spherical else max(0.0, value) for value in objectives[:stop]]
