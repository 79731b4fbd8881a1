"""A collection's IVF-PQ index: one file with the quantiser, and one with the codes of each large segment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sluicedb.backends.protocols.backend import Backend
from sluicedb.core.arrays import to_numpy
from sluicedb.core.files import sections
from sluicedb.core.files.sections import SectionWriter, Stored
from sluicedb.core.progress import progress
from sluicedb.store.storage.segments import Segment

if TYPE_CHECKING:
    from sluicedb.ivfpq.coder import Coder
    from sluicedb.ivfpq.lists import InvertedLists
    from sluicedb.ivfpq.quantiser import Quantiser

LEAST_ROWS = 2**14  # fewer are searched exactly in about the time that it takes to choose the lists

NewPath = Callable[[], Path]


class Book(Stored):
    """The quantiser. The code that uses it is loaded only by collections that have one."""

    SUFFIX = ".index"
    _coder: "Coder | None" = None

    @classmethod
    def written(cls, quantiser: "Quantiser", path: Path) -> Self:
        header = {
            name: getattr(quantiser, name) for name in ("metric", "probing", "dim", "lists", "subvectors", "bits")
        }
        return cls(path, _write(path, header, centroids=quantiser.centroids, codebooks=quantiser.codebooks))

    def quantiser(self) -> "Quantiser":
        from sluicedb.ivfpq.quantiser import Quantiser

        header = self.file.header
        centroids = self.file.read("centroids").view(np.float32).reshape(header["lists"], -1)
        codebooks = self.file.read("codebooks").view(np.float32).reshape(header["subvectors"], 2 ** header["bits"], -1)
        return Quantiser(header["metric"], centroids, codebooks, probing=header["probing"])

    def coder(self, backend: Backend) -> "Coder":
        if self._coder is None:
            from sluicedb.ivfpq.coder import Coder

            self._coder = Coder(backend, self.quantiser())
        return self._coder


class Codes(Stored):
    """The list and the code of each of a segment's rows, in its order and so in no backend's layout."""

    SUFFIX = ".index"
    _lists: "InvertedLists | None" = None

    @classmethod
    def written(
        cls, coder: "Coder", segment: Segment, recall: float | None, path: Path, advance: Callable[[float], None]
    ) -> Self:
        from sluicedb.store.query.approximate import tuned_levels

        lists, codes = map(to_numpy, coder.encode(segment.vectors(), advance))
        levels = () if recall is None else tuned_levels(coder, segment, lists, codes, recall)
        return cls(path, _write(path, {"rows": segment.count, "levels": levels}, lists=lists, codes=codes))

    def lists(self, coder: "Coder") -> "InvertedLists":
        if self._lists is None:
            from sluicedb.ivfpq.lists import InvertedLists

            owners = self.file.read("lists").view(np.int32)
            self._lists = InvertedLists.empty(coder).add(owners, self.file.read("codes").reshape(len(owners), -1))
        return self._lists


@dataclass(frozen=True)
class Approximation:
    book: Book
    probes: int
    refine: int
    recall: float | None = None  # that each segment is tuned for
    codes: dict[str, Codes] = field(default_factory=dict)  # by the segment's name

    @property
    def files(self) -> list[Stored]:
        return [self.book, *self.codes.values()]

    @property
    def settings(self) -> dict[str, Any]:
        return {"probes": self.probes, "refine": self.refine, "recall": self.recall}

    def described(self) -> dict[str, Any]:
        return {name: self.book.file.header[name] for name in ("lists", "subvectors", "bits")} | self.settings

    def covering(self, segments: Iterable[Segment], backend: Backend, new_path: NewPath) -> Self:
        """With the codes of just these segments."""
        large = [segment for segment in segments if segment.count >= LEAST_ROWS]
        new = [segment for segment in large if segment.name not in self.codes]
        codes = dict(self.codes)
        with backend.guard(), progress("Indexing", sum(segment.count for segment in new)) as advance:
            for segment in new:
                codes[segment.name] = Codes.written(self.book.coder(backend), segment, self.recall, new_path(), advance)
        return replace(self, codes={segment.name: codes[segment.name] for segment in large})

    def copied(self, new_path: NewPath) -> Self:
        """For another folder, whose segments have no codes yet."""
        return replace(self, book=Book.written(self.book.quantiser(), new_path()), codes={})


def _write(path: Path, header: dict[str, Any], **arrays: Any) -> int:
    def fill(writer: SectionWriter) -> dict[str, Any]:
        writer.add_arrays(arrays)
        return header

    return sections.write(path, fill)
