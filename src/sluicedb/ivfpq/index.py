"""The public approximate index. It checks arguments and publishes versions; `ivfpq.version` does the searching."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sluicedb.backends import choose
from sluicedb.core import checks
from sluicedb.core.arrays import Array, as_array
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError, InputTypeError
from sluicedb.core.filters import RowFilter, distinct_rows, eligible_mask, row_mask
from sluicedb.core.results import Hits
from sluicedb.core.types import DeviceLike, Metric, PathLike, Placement, RowNumbers, VectorBatches, VectorsLike
from sluicedb.core.vectors import QueryBatch
from sluicedb.core.versioned import IndexReader, IndexWriter, WriteLock
from sluicedb.dense.placement import check_place
from sluicedb.dense.slot_map import SlotMap
from sluicedb.dense.snapshot import Snapshot
from sluicedb.ivfpq import building, storage, tuning
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.search import DEFAULT_REFINE
from sluicedb.ivfpq.tuning import Tuning
from sluicedb.ivfpq.version import EligibleRows, IVFPQVersion, TuningRecord


@dataclass(frozen=True)
class IVFPQMemory:
    """The bytes that an `IVFPQ` holds. All but the vectors are on its device.

    Attributes
    ----------
    codes : int
        The codes of the live rows.
    quantiser : int
        The centroids and codebooks, with the copies that the kernels read.
    vectors : int
        The kept vectors of the live rows.
    bookkeeping : int
        Row numbers, norms and the table of each list's pages.
    spare : int
        Capacity for later rows, and removed rows that have not been cleared out yet.
    scratch : int
        The most that one search takes while it runs, beyond 100 MB of candidates.
    vectors_on : str
        Where the vectors are: "device", "host" or "disk".
    """

    codes: int
    quantiser: int
    vectors: int
    bookkeeping: int
    spare: int
    scratch: int
    vectors_on: str

    @property
    def total(self) -> int:
        """What the index holds between searches, so without `scratch`."""
        return self.codes + self.quantiser + self.vectors + self.bookkeeping + self.spare


class IVFPQ(IndexReader[IVFPQVersion], IndexWriter[IVFPQVersion]):
    """Approximate nearest-neighbour search over compressed vectors. Get one from `build` or `load`.

    Each vector is stored as a product-quantised code in the inverted list of its nearest centroid, and a search reads
    only the lists nearest to the query. `lists` and `probes` are Faiss's `nlist` and `nprobe`.

    Ids are row numbers, which removal does not change. Any number of threads may search while another writes. A write
    that raises changes nothing.

    Examples
    --------
    >>> vectors = np.random.default_rng(0).standard_normal((2000, 32), dtype=np.float32)
    >>> index = IVFPQ.build(vectors, metric="cosine")
    >>> index.search(vectors[7], k=1).ids.tolist()
    [7]
    """

    def __init__(self, version: IVFPQVersion, device: Device | None = None) -> None:
        if not isinstance(version, IVFPQVersion) or device is None:
            raise InputTypeError("an IVFPQ has to be trained: make one with IVFPQ.build(vectors) or IVFPQ.load(path)")
        super().__init__(version, device)
        self._slot_map, self._write_lock = SlotMap(), WriteLock()
        self._publish(version)

    @classmethod
    def build(
        cls,
        vectors: VectorBatches,
        metric: Metric = "cosine",
        lists: int | None = None,
        subvectors: int | None = None,
        bits: int = 8,
        keep_vectors: bool = True,
        *,
        device: DeviceLike = "auto",
        seed: int = 0,
        vectors_on: Placement = "auto",
    ) -> Self:
        """Train on a sample of some vectors, and add them all.

        Parameters
        ----------
        vectors : array of shape (rows, dim), or an iterable of such batches
            The rows, which are numbered from 0. An array may be a memory map.
        metric : {"cosine", "dot", "l2"}
            How rows are scored. "l2" is the squared distance.
        lists : int, optional
            How many inverted lists there are (Faiss's `nlist`). Training needs at least a row for each. The default is
            a power of two near the square root of twice the rows.
        subvectors : int, optional
            How many parts a vector is split into (Faiss's `M`). The default is one for every 4 components, or for
            fewer below 32 dimensions.
        bits : int
            The bits that encode each subvector, from 4 to 8. A code takes `subvectors * bits` bits.
        keep_vectors : bool
            Also store the rows as given, so that searches can rescore their candidates exactly.
        device : str or torch.device
            "auto", "cpu", "cuda" or "cuda:N".
        seed : int
            The same rows, seed and device give the same index.
        vectors_on : {"auto", "device", "host", "disk"}
            Where the kept vectors go. "auto" picks the nearest place with enough free memory.

        Returns
        -------
        IVFPQ

        Raises
        ------
        InputError
            If a vector is not valid, a size is out of range, or there are fewer rows than lists.
        InputTypeError
            If an argument has the wrong type.
        DeviceError
            If the device cannot be used.
        OutOfMemoryError
            If the index does not fit.
        """
        options = building.TrainingOptions(checks.metric_name(metric), lists, subvectors, bits, seed)
        place = check_place(vectors_on)
        if not isinstance(keep_vectors, bool | np.bool_):
            raise InputTypeError(f"keep_vectors must be True or False, not {keep_vectors!r}")
        backend, chosen = choose(device)
        with backend.guard():
            return cls(building.build(backend, vectors, options, bool(keep_vectors), place), chosen)

    @classmethod
    def load(cls, path: PathLike, device: DeviceLike = "auto", *, vectors_on: Placement = "auto") -> Self:
        """Open what `save` wrote, with its tuning, on any device.

        Parameters
        ----------
        path : str or path
            The file.
        device : str or torch.device
            "auto", "cpu", "cuda" or "cuda:N".
        vectors_on : {"auto", "device", "host", "disk"}
            Where the kept vectors go.

        Returns
        -------
        IVFPQ

        Raises
        ------
        FormatError
            If the file is damaged, is not an IVFPQ index, or is in a newer format.
        OSError
            If the file cannot be read.
        """
        backend, chosen = choose(device)
        with backend.guard():
            return cls(storage.load(backend, path, check_place(vectors_on)), chosen)

    @property
    def quantiser(self) -> Quantiser:
        """The centroids and codebooks, with the numbers of `lists`, `subvectors` and `bits`, and the `code_size`."""
        return self._version.lists.coder.quantiser

    @property
    def dim(self) -> int:
        """How many components a vector has."""
        return self.quantiser.dim

    @property
    def metric(self) -> str:
        """One of "cosine", "dot" and "l2"."""
        return self.quantiser.metric

    @property
    def probes(self) -> int:
        """The default number of lists to read (Faiss's `nprobe`). `tune` sets it to what its k needs."""
        return self._version.probes

    @property
    def refine(self) -> int:
        """The default number of candidates to rescore for each hit. `tune` sets it to what its k needs."""
        return self._version.refine

    def __repr__(self) -> str:
        quantiser, kept = self.quantiser, "kept" if self._version.keeps_vectors else "not kept"
        return (
            f"<IVFPQ: {len(self):,} x {self.dim}, {self.metric}, {quantiser.lists:,} lists, "
            f"{quantiser.subvectors} x {quantiser.bits} bits, vectors {kept}, on {self.device}>"
        )

    def search(
        self,
        queries: VectorsLike,
        k: int = 10,
        probes: int | None = None,
        refine: int | bool | None = None,
        *,
        exclude: RowFilter | None = None,
        only: RowFilter | None = None,
    ) -> Hits:
        """Find about the k nearest rows to each query.

        After `tune`, a search that gives neither `probes` nor `refine` does whatever reaches the tuned recall.

        Parameters
        ----------
        queries : array of shape (dim,) or (n_queries, dim)
            One query or a batch.
        k : int
            Hits for each query.
        probes : int, optional
            How many of the nearest lists each query reads (Faiss's `nprobe`). A query reads more if it must to have k
            hits.
        refine : int or bool, optional
            The best `k * refine` rows by their codes are rescored from the kept vectors. With 0 or False, the scores
            are those of the decoded rows.
        exclude : row numbers, boolean mask or RowSet, optional
            Rows to leave out. It applies before the best are chosen, so k is still filled.
        only : row numbers, boolean mask or RowSet, optional
            The only rows that may be returned.

        Returns
        -------
        Hits
            `scores` and `ids`, best first. Ties go to the lower row.

        Raises
        ------
        InputError
            If a query is not valid, a setting is out of range, or `refine` is given and the vectors are not kept.
        RowIndexError
            If a filter names a row that was never added.
        OutOfMemoryError
            If the hits would not fit.
        """
        version, k = self._version, checks.positive(k, "k")
        tuned = version.tuning is not None and probes is None and refine is None
        refine = version.refine if refine is None else _check_refine(version, refine)
        probes = None if probes is None else checks.positive(probes, "probes")
        with self._backend.guard(), QueryBatch(self._backend, version.vectors.spec, queries) as asked:
            rows = _eligible_rows(version, exclude, only)
            wanted = min(k, rows.total if asked.single else version.live)
            if tuned and rows.total:
                scores, ids = version.search_tuned(asked.batch, wanted, rows)
            else:  # even with no row to return, a search runs, to check the queries
                scores, ids = version.search(asked.batch, max(1, wanted), probes, refine, rows)
            if asked.single:
                scores, ids = scores[0], ids[0]
            return asked.hits(scores, ids) if wanted else asked.hits(scores[..., :0], ids[..., :0])

    def tune(
        self, recall: float = 0.95, k: int = 10, *, queries: VectorsLike | None = None, exact: Snapshot | None = None
    ) -> Tuning:
        """Make later searches find a given share of the exact hits, as cheaply as they can.

        Every k up to 128, or up to `k` if that is more, gets settings of its own. What they do not cover is searched
        exactly: a larger k, a filter that leaves out a query's nearest rows, and rows added after this call.

        Parameters
        ----------
        recall : float
            The share of the exact hits to find, on average over queries. It is above 0 and at most 1.
        k : int
            The number of hits whose settings are returned, and become the index's `probes` and `refine`.
        queries : array of shape (n_queries, dim), optional
            The queries to measure with. The default is a sample of the rows.
        exact : Index or Snapshot, optional
            An exact index of the same rows. An index built with `keep_vectors=False` needs one.

        Returns
        -------
        Tuning

        Raises
        ------
        InputError
            If there are too few queries or rows to measure with, if `exact` is missing or holds other rows, or if the
            vectors are not kept and the codes cannot reach the recall. Nothing is changed.
        """
        if not tuning.is_recall(recall):
            raise InputError(f"recall must be a number above 0 and at most 1, not {recall!r}")
        k = checks.positive(k, "k")
        with self._writing() as version:
            lists, exact = version.lists, _exact_snapshot(version, self._device, exact)
            levels = tuning.tune(lists, exact, float(recall), k, queries, version.keeps_vectors)
            probes, refine = tuning.settings_for(levels, k) or (lists.list_count, version.refine)
            record = TuningRecord(levels, lists.row_count, lists.sizes)
            self._publish(replace(version, probes=probes, refine=refine, tuning=record))
        return Tuning(probes, refine, float(recall))

    def add(self, vectors: VectorsLike) -> range:
        """Append rows. The quantiser stays as it was trained.

        Parameters
        ----------
        vectors : array of shape (dim,) or (rows, dim)
            One vector or a batch.

        Returns
        -------
        range
            The new row numbers.

        Raises
        ------
        InputError
            If a vector is not valid. Nothing is added.
        OutOfMemoryError
            If the rows do not fit. Nothing is added.
        """
        batch = checks.matrix(as_array(vectors, "vectors"), self.dim, "vectors")
        with self._writing() as version:
            self._publish(version.append([batch]))
        return range(version.row_count, version.row_count + len(batch))

    def remove(self, rows: RowNumbers) -> None:
        """Remove rows. Their numbers are not used again.

        Parameters
        ----------
        rows : int or row numbers
            The rows to remove.

        Raises
        ------
        RowIndexError
            If a row was never added. Nothing is removed.
        NotFoundError
            If a row has been removed already. Nothing is removed.
        """
        with self._writing() as version:
            numbers, vectors = distinct_rows(rows, version.row_count), version.vectors
            lists = version.lists.remove(numbers)
            if version.keeps_vectors:
                vectors = vectors.mark_deleted(self._slot_map.find(vectors, numbers)).compacted()
            record = version.tuning and version.tuning.remove(version.lists, numbers)
            self._publish(replace(version, lists=lists, vectors=vectors, tuning=record))

    def save(self, path: PathLike) -> None:
        """Write one file, atomically and durably: if this fails, what was at `path` is still there.

        Parameters
        ----------
        path : str or path
            The file to write or replace.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        with self._backend.guard():
            storage.save(self._version, path)

    def memory(self) -> IVFPQMemory:
        """Count the bytes that the index holds, by kind.

        Returns
        -------
        IVFPQMemory
        """
        version = self._version
        lists, table, kept = version.lists, version.vectors.table, version.vectors.live
        pages, coder = lists.pages, lists.coder
        tables = _nbytes(pages.sizes, pages.page_starts, pages.page_table, pages.margins, lists.deletions.delete_epochs)
        slots = _nbytes(pages.codes, pages.rows, pages.terms, table.vectors, table.norms, table.rows, table.deleted)
        codes, vectors = lists.live * coder.spec.code_size, kept * table.spec.row_bytes
        per_row = 8 * lists.live + 12 * kept  # a code has a row number and a term, and a vector has three such values
        spare, scratch = slots - codes - vectors - per_row, coder.kernels.scratch_bytes
        return IVFPQMemory(codes, coder.nbytes, vectors, tables + per_row, spare, scratch, table.vectors_on)


def _nbytes(*buffers: Array) -> int:
    return sum(int(buffer.nbytes) for buffer in buffers)


def _check_refine(version: IVFPQVersion, refine: int | bool) -> int:
    """Turn a caller's `refine` into the number of candidates for each hit, or 0 for no rescoring."""
    if isinstance(refine, bool | np.bool_):
        refine = (version.refine or DEFAULT_REFINE) if refine else 0
    if isinstance(refine, int | np.integer) and refine <= 0:
        if refine:
            raise InputError(f"refine must be at least 1, or 0 for none, not {refine}")
        return 0
    if not version.keeps_vectors:
        raise InputError("refine needs the vectors, and this index was built with keep_vectors=False")
    return checks.positive(refine, "refine")


def _eligible_rows(version: IVFPQVersion, exclude: RowFilter | None, only: RowFilter | None) -> EligibleRows:
    """Combine a caller's filters with the live rows. Without a filter there is no mask."""
    lists = version.lists
    if exclude is None and only is None:
        return EligibleRows(None, lists.live)
    live_mask = lists.live_mask if lists.live < lists.row_count else None
    mask = eligible_mask(row_mask(lists.backend, lists.row_count, exclude, only), live_mask)
    return EligibleRows(mask, lists.backend.count(mask))


def _exact_snapshot(version: IVFPQVersion, device: Device, exact: Snapshot | None) -> Snapshot:
    """What tuning compares with: the caller's exact index, if it has the same rows, or else the kept vectors."""
    if exact is None:
        if not version.keeps_vectors:
            raise InputError("this index was built with keep_vectors=False, so pass exact=, an Index of the same rows")
        return Snapshot(version.vectors, device)
    if not isinstance(exact, Snapshot):
        raise InputTypeError(f"exact must be an Index, not {type(exact).__name__}")
    exact, spec, live = exact.snapshot(), version.vectors.spec, version.live
    if (exact.dim, exact.metric, len(exact), exact.row_count) != (spec.dim, spec.metric, live, version.row_count):
        raise InputError(f"exact must hold the same {live:,} rows under {spec.metric}, but is {exact!r}")
    return exact
