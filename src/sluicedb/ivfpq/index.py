"""The approximate dense index."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from sluicedb.backends import choose
from sluicedb.core import checks, filters
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import distinct_rows
from sluicedb.core.results import Hits
from sluicedb.core.rowset import RowSet
from sluicedb.core.vectors import QueryBatch
from sluicedb.core.versioned import WriteLock
from sluicedb.dense import placement
from sluicedb.dense.index import Snapshot
from sluicedb.dense.slot_map import SlotMap
from sluicedb.ivfpq import storage, tuning
from sluicedb.ivfpq.building import built
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.tuning import Tuning
from sluicedb.ivfpq.version import IVFPQVersion, Tuned


@dataclass(frozen=True)
class IVFPQMemory:
    """The bytes that an index holds. All but the vectors are on its device."""

    codes: int
    quantiser: int
    vectors: int
    bookkeeping: int  # row numbers, norms and the chains of pages
    spare: int  # room for later rows, and removed rows that have not been cleared out yet
    scratch: int  # the most that one search takes while it runs, beyond 100 MB of candidates
    vectors_on: str

    @property
    def total(self) -> int:
        """What the index holds between searches, so without `scratch`."""
        return self.codes + self.quantiser + self.vectors + self.bookkeeping + self.spare


class IVFPQ:
    """Approximate nearest-neighbour search over compressed vectors. Get one from `build` or `load`.

    Ids are row numbers, which removal does not change. Any number of threads may search while another writes. A write
    that raises changes nothing.
    """

    def __init__(self, version: IVFPQVersion, device: Any = None) -> None:
        if not isinstance(version, IVFPQVersion):
            raise InputTypeError("an IVFPQ has to be trained: make one with IVFPQ.build(vectors) or IVFPQ.load(path)")
        self._version, self._backend = version, version.vectors.backend
        self._device: Device = device
        self._directory = SlotMap()
        self._write_lock = WriteLock()
        self._backend.wait()

    @classmethod
    def build(
        cls,
        vectors: Any,
        metric: str = "cosine",
        lists: int | None = None,
        subvectors: int | None = None,
        bits: int = 8,
        keep_vectors: bool = True,
        *,
        device: Any = "auto",
        seed: int = 0,
        vectors_on: str = "auto",
    ) -> Self:
        """Train on a sample of the rows of an array, or of an iterable of batches, and add them all.

        A code takes `subvectors * bits` bits. `keep_vectors` also stores the rows as given, for exact rescoring, in the
        place that `vectors_on` names. The same rows, seed and device give the same index.
        """
        metric, place = checks.metric_name(metric), placement.check_place(vectors_on)
        if not isinstance(keep_vectors, bool | np.bool_):
            raise InputTypeError(f"keep_vectors must be True or False, not {keep_vectors!r}")
        backend, chosen = choose(device)
        with backend.guard():
            return cls(
                built(backend, vectors, metric, place, bool(keep_vectors), lists, subvectors, bits, seed), chosen
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "auto", *, vectors_on: str = "auto") -> Self:
        """Open what `save` wrote, on any device. Raises FormatError if the file is damaged or too new."""
        backend, chosen = choose(device)
        with backend.guard():
            return cls(storage.load(backend, path, placement.check_place(vectors_on)), chosen)

    @property
    def quantiser(self) -> Quantiser:
        """The centroids and codebooks, with the numbers of `lists`, `subvectors` and `bits`, and the `code_size`."""
        return self._version.lists.coder.quantiser

    @property
    def dim(self) -> int:
        return self.quantiser.dim

    @property
    def metric(self) -> str:
        return self.quantiser.metric

    @property
    def device(self) -> Device:
        return self._device

    @property
    def row_count(self) -> int:
        """How many rows were ever added, which is the length of a mask."""
        return self._version.lists.row_count

    @property
    def probes(self) -> int:
        """The default number of lists to read. `tune` sets it to what its k needs."""
        return self._version.probes

    @property
    def refine(self) -> int:
        """The default number of candidates for each hit. `tune` sets it to what its k needs."""
        return self._version.refine

    def __len__(self) -> int:
        return len(self._version.lists)

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("an index cannot be pickled or copied; use save and IVFPQ.load")

    def __repr__(self) -> str:
        quantiser, kept = self.quantiser, "kept" if self._version.kept else "not kept"
        return (
            f"<IVFPQ: {len(self):,} x {self.dim}, {self.metric}, {quantiser.lists:,} lists, "
            f"{quantiser.subvectors} x {quantiser.bits} bits, vectors {kept}, on {self.device}>"
        )

    def search(
        self,
        queries: Any,
        k: int = 10,
        probes: int | None = None,
        refine: int | None = None,
        *,
        exclude: Any = None,
        only: Any = None,
    ) -> Hits:
        """About the best k rows for one query or for each of a batch, from its `probes` nearest lists.

        The best `k * refine` rows by their codes are rescored exactly. With `refine=0` the scores are those of the
        decoded rows. A query probes further if it must to have k hits. `exclude` and `only` are as for `Index`.
        After `tune`, a search that gives neither `probes` nor `refine` takes whatever reaches the tuned recall.
        """
        version, k = self._version, checks.positive(k, "k")
        tuned = version.tuned is not None and probes is None and refine is None
        lists, refine = version.lists, version.refinement(refine)
        probes = None if probes is None else checks.positive(probes, "probes")
        with self._backend.guard(), QueryBatch(version.vectors.backend, version.vectors.spec, queries) as asked:
            allowed, eligible = _allowed(lists, exclude, only)
            wanted = min(k, eligible if asked.single else len(lists))
            if tuned and eligible:
                scores, ids = version.search_tuned(asked.batch, wanted, allowed, eligible)
            else:
                scores, ids = version.search(asked.batch, max(1, wanted), probes, refine, allowed, eligible)
            if asked.single:
                scores, ids = scores[0], ids[0]
            return asked.hits(scores, ids) if wanted else asked.hits(scores[..., :0], ids[..., :0])

    def tune(self, recall: float = 0.95, k: int = 10, *, queries: Any = None, exact: Snapshot | None = None) -> Tuning:
        """Make searches find the share `recall` of the exact hits, and return the `probes` and `refine` for this k.

        Every k up to 128, or up to `k` if that is more, gets the cheapest settings that do. What they do not cover is
        searched exactly: a larger k, a filter that leaves out a query's nearest rows, and rows added after this call.

        It measures with `queries`, or with a sample of the rows. An index without its vectors needs `exact`, an `Index`
        of the same rows, and raises ValueError, changing nothing, if its codes cannot reach the recall.
        """
        if not tuning.is_recall(recall):
            raise InputError(f"recall must be a number above 0 and at most 1, not {recall!r}")
        k = checks.positive(k, "k")
        with self._writing() as version:
            lists, truth, every_list = version.lists, _truth(version, self._device, exact), self.quantiser.lists
            levels = tuning.tune(lists, truth, float(recall), k, every_list, queries, version.kept)
            probes, refine = tuning.settings_for(levels, k) or (every_list, version.refine)
            tuned = Tuned(levels, lists.row_count, lists.sizes, lists.sizes)
            self._version = replace(version, probes=probes, refine=refine, tuned=tuned)
        return Tuning(probes, refine, float(recall))

    def add(self, vectors: Any) -> range:
        """Append one vector or a batch, and return the new row numbers. The quantiser stays as it was trained."""
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            self._publish(version.extended([batch]))
        return range(version.lists.row_count, version.lists.row_count + len(batch))

    def remove(self, rows: Any) -> None:
        """Remove rows. Their numbers are not used again."""
        with self._writing() as version:
            gone, vectors = distinct_rows(rows, version.lists.row_count), version.vectors
            lists = version.lists.remove(gone)
            if version.kept:
                vectors = vectors.mark_deleted(self._directory.find(vectors, gone)).compacted()
            tuned = version.tuned and version.tuned.without(version.lists, gone)
            self._publish(replace(version, lists=lists, vectors=vectors, tuned=tuned))

    def row_set(self) -> RowSet:
        """An empty set of row numbers on the index's device, for `exclude` and `only`."""
        return RowSet(self._backend, lambda: self.row_count)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there."""
        with self._backend.guard():
            storage.save(self._version, path)

    def memory(self) -> IVFPQMemory:
        version = self._version
        lists, table, coder = version.lists, version.vectors.table, version.lists.coder
        pages, kept = lists.pages, version.vectors.live
        chains = _bytes(pages.sizes, pages.first, pages.order, pages.margins, lists.removals.stamps)
        held = chains + _bytes(
            pages.codes, pages.rows, pages.terms, table.vectors, table.norms, table.rows, table.deleted
        )
        codes, vectors = len(lists) * coder.quantiser.code_size, kept * table.spec.row_bytes
        bookkeeping = chains + 8 * len(lists) + 12 * kept
        spare = held - codes - vectors - bookkeeping
        return IVFPQMemory(
            codes, coder.nbytes, vectors, bookkeeping, spare, coder.kernels.scratch_bytes, table.vectors_on
        )

    @contextmanager
    def _writing(self) -> Iterator[IVFPQVersion]:
        with self._write_lock.held(), self._backend.guard():
            yield self._version

    def _publish(self, version: IVFPQVersion) -> None:
        self._backend.wait()
        self._version = version


def _bytes(*buffers: Array) -> int:
    return sum(int(buffer.nbytes) for buffer in buffers)


def _allowed(lists: InvertedLists, exclude: Any, only: Any) -> tuple[Array | None, int]:
    """A boolean for each row, or None without a filter, and how many live rows are eligible."""
    if exclude is None and only is None:
        return None, len(lists)
    mask = filters.row_mask(lists.backend, lists.row_count, exclude, only)
    if len(lists) < lists.row_count:
        mask &= lists.present
    return mask, lists.backend.count(mask)


def _truth(version: IVFPQVersion, device: Device, exact: Snapshot | None) -> Snapshot:
    if exact is None:
        if not version.kept:
            raise InputError("this index was built with keep_vectors=False, so pass exact=, an Index of the same rows")
        return Snapshot(version.vectors, device)
    if not isinstance(exact, Snapshot):
        raise InputTypeError(f"exact must be an Index, not {type(exact).__name__}")
    exact, lists, spec = exact.snapshot(), version.lists, version.vectors.table.spec
    if (exact.dim, exact.metric, len(exact), exact.row_count) != (spec.dim, spec.metric, len(lists), lists.row_count):
        raise InputError(f"exact must hold the same {len(lists):,} rows under {spec.metric}, but is {exact!r}")
    return exact
