"""A vector field's IVF-PQ index: one file with the quantiser, and one file with the codes of each large segment.

The quantiser is trained once. Every commit that writes a large segment encodes the segment with it, and tunes the
search settings on that segment's own rows, which may be unlike those that the quantiser was trained on.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.backend import Backend
from sluicedb.clustering.kmeans import sample_numbers
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.device import Device
from sluicedb.core.errors import InputError
from sluicedb.core.files import sections
from sluicedb.core.files.sections import ListedFile, SectionWriter
from sluicedb.core.progress import progress
from sluicedb.core.vectors import VectorSpec
from sluicedb.core.versioned import lazy
from sluicedb.dense.index import Snapshot
from sluicedb.ivfpq import search, training, tuning
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser
from sluicedb.ivfpq.tuned_search import TunedLevel
from sluicedb.store.schema.kinds import Positions

MIN_ROWS = 2**14  # fewer rows are searched exactly in about the time that it takes to choose the lists to probe
MAX_PROBED_SHARE = 1 / 4  # of the lists, beyond which an exact search is faster
REPORTED_K = 10  # the k whose settings `info` shows

NewPath = Callable[[], Path]  # makes an empty draft file in the collection's folder


class IndexedSegment(Protocol):
    """What the index needs from a stored block of vectors. Here, each such block counts as a segment."""

    name: str
    count: int
    snapshot: Snapshot | None

    def vectors(self) -> NDArray[Any]: ...

    def load(self, device: Device, place: str) -> Snapshot: ...


class QuantiserFile(ListedFile):
    """The centroids and the codebooks."""

    SUFFIX = ".index"
    _coder: Coder | None = None

    @classmethod
    def write(cls, quantiser: Quantiser, path: Path) -> Self:
        names = "metric", "probing", "dim", "lists", "subvectors", "bits"
        header = {name: getattr(quantiser, name) for name in names}
        return cls(path, _write(path, header, centroids=quantiser.centroids, codebooks=quantiser.codebooks))

    def read(self) -> Quantiser:
        header = self.file.header
        centroids = self.file.read("centroids").view(np.float32).reshape(header["lists"], -1)
        codebooks = self.file.read("codebooks").view(np.float32).reshape(header["subvectors"], 2 ** header["bits"], -1)
        return Quantiser(header["metric"], centroids, codebooks, probing=header["probing"])

    def coder(self, backend: Backend) -> Coder:
        """The quantiser on the handle's device, loaded at its first use."""
        if self._coder is None:
            self._coder = Coder(backend, self.read())
        return self._coder


class CodesFile(ListedFile):
    """The list id and code of each row of a segment, in the segment's order so that any backend can load them."""

    SUFFIX = ".index"
    _lists: InvertedLists | None = None

    @classmethod
    def write(
        cls, coder: Coder, segment: IndexedSegment, recall: float | None, path: Path, advance: Callable[[float], None]
    ) -> Self:
        """Encode a segment, and tune it for `recall` unless that is None. `advance` is told how many rows are done."""
        list_ids, codes = map(to_numpy, coder.encode(segment.vectors(), advance))
        levels: tuple[TunedLevel, ...] = ()
        if recall is not None:
            exact = segment.snapshot or segment.load(Device(coder.backend.name), "disk")
            max_probes = max(1, int(MAX_PROBED_SHARE * coder.quantiser.lists))
            levels = tuning.tune(InvertedLists.empty(coder).add(list_ids, codes), exact, recall, REPORTED_K, max_probes)
        return cls(path, _write(path, {"rows": segment.count, "levels": levels}, lists=list_ids, codes=codes))

    @lazy
    def levels(self) -> tuple[TunedLevel, ...]:
        """The tuned settings. Without any, the codes are not known to reach a recall, so the search must be exact."""
        return tuple(TunedLevel(*level) for level in self.file.header.get("levels", ()))

    def lists(self, coder: Coder) -> InvertedLists:
        """The codes in inverted lists on the handle's device, loaded at their first use."""
        if self._lists is None:
            list_ids = self.file.read("lists").view(np.int32)
            self._lists = InvertedLists.empty(coder).add(list_ids, self.file.read("codes").reshape(len(list_ids), -1))
        return self._lists


@dataclass(frozen=True)
class IvfIndex:
    """The index's files and settings, as one manifest lists them."""

    quantiser: QuantiserFile
    probes: int
    refine: int
    recall: float | None = None  # what each segment is tuned for
    codes: dict[str, CodesFile] = field(default_factory=dict)  # by the segment's name

    @property
    def files(self) -> list[ListedFile]:
        return [self.quantiser, *self.codes.values()]

    @property
    def settings(self) -> dict[str, Any]:
        return {"probes": self.probes, "refine": self.refine, "recall": self.recall}

    def manifest_entry(self) -> dict[str, Any]:
        """The index as a manifest stores it."""
        codes = {segment: file.reference for segment, file in self.codes.items()}
        return {"quantiser": self.quantiser.reference, "settings": self.settings, "codes": codes}

    def describe(self) -> dict[str, Any]:
        """The sizes and settings that `Collection.info` shows."""
        return {name: self.quantiser.file.header[name] for name in ("lists", "subvectors", "bits")} | self.settings

    def for_segments(self, segments: Iterable[IndexedSegment], backend: Backend, new_path: NewPath) -> Self:
        """Return the index of just these segments, after encoding each large one that has no codes yet."""
        large = [segment for segment in segments if segment.count >= MIN_ROWS]
        new, codes = [segment for segment in large if segment.name not in self.codes], dict(self.codes)
        with backend.guard(), progress("Indexing", sum(segment.count for segment in new)) as advance:
            for segment in new:
                coder = self.quantiser.coder(backend)
                codes[segment.name] = CodesFile.write(coder, segment, self.recall, new_path(), advance)
        return replace(self, codes={segment.name: codes[segment.name] for segment in large})

    def copy(self, new_path: NewPath) -> Self:
        """Write the quantiser to another collection's folder, and return an index that has no codes yet."""
        return replace(self, quantiser=QuantiserFile.write(self.quantiser.read(), new_path()), codes={})


class TrainingRows(NamedTuple):
    """The field that an index is trained on. All of its rows are in segments."""

    spec: VectorSpec
    segments: Sequence[IndexedSegment]
    live: Positions  # of the live rows that have a vector
    vectors_at: Callable[[Positions], NDArray[Any]]


def train_index(
    backend: Backend, rows: TrainingRows, recall: float | None, sizes: tuple[int | None, ...], new_path: NewPath
) -> IvfIndex:
    """Train a quantiser on a sample of the live rows, and encode the segments.

    `sizes` is the caller's `lists`, `subvectors` and `bits`. The index's `probes` and `refine` are those that the
    largest segment needs.
    """
    if recall is not None and not tuning.is_recall(recall):
        raise InputError(f"recall must be a number above 0 and at most 1, or None, not {recall!r}")
    if not (count := len(rows.live)):
        raise InputError("an index is trained on the collection's rows, so it needs at least one")
    spec, largest = rows.spec, max(rows.segments, key=lambda segment: segment.count)
    lists, subvectors, bits = sizes
    lists = training.default_lists(min(count, largest.count)) if lists is None else lists
    lists, subvectors, bits = training.choose_sizes(count, spec.dim, lists, subvectors, bits)
    with backend.guard():
        sample = rows.vectors_at(rows.live[sample_numbers(count, training.sample_size(count, lists), 0)])
        file = QuantiserFile.write(training.train(backend, sample, spec.metric, lists, subvectors, bits), new_path())
        index = IvfIndex(file, search.default_probes(lists), search.DEFAULT_REFINE, recall and float(recall))
        index = index.for_segments(rows.segments, backend, new_path)
    if recall is None or largest.name not in index.codes:
        return index
    probes, refine = tuning.settings_for(index.codes[largest.name].levels, REPORTED_K) or (lists, index.refine)
    return replace(index, probes=probes, refine=refine)


def _write(path: Path, header: dict[str, Any], **arrays: Array) -> int:
    """Write a section for each array, and return the file's checksum."""

    def fill(out: SectionWriter) -> dict[str, Any]:
        out.add_arrays(arrays)
        return header

    return sections.write(path, fill)
