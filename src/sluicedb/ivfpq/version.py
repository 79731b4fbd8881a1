"""An IVFPQ index as of one write."""

import operator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import checks
from sluicedb.core.arrays import Array, to_numpy
from sluicedb.core.errors import InputError
from sluicedb.core.progress import progress
from sluicedb.core.vectors import BadRow
from sluicedb.dense.search import nearest
from sluicedb.dense.version import DenseVersion
from sluicedb.ivfpq import search
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.places import Integers
from sluicedb.ivfpq.tuned_search import TunedLevel, TunedSearch

FEW_ROWS = 4096  # a filter that leaves so few is answered from the kept vectors alone
CODES_PER_ROW = 200  # scanning so many codes takes longer than scoring one of those


class Tuned(NamedTuple):
    """What `tune` found, and the rows that it measured on."""

    levels: tuple[TunedLevel, ...]
    row_count: int
    sizes: Integers  # how many of them each list held
    remaining: Integers  # and how many of those have not been removed

    def stored(self) -> dict[str, Any]:
        return {"levels": self.levels, "row_count": self.row_count, "sizes": self.sizes.tolist()}

    @classmethod
    def restored(
        cls, stored: Any, lists: InvertedLists, rows: Integers, owners: NDArray[np.int32], kept: bool
    ) -> "Tuned":
        """From `stored`, and the live rows with their lists. Raises ValueError, TypeError or KeyError."""
        levels = tuple(
            TunedLevel(
                operator.index(k), operator.index(probes), operator.index(count), None if far is None else float(far)
            )
            for k, probes, count, far in stored["levels"]
        )
        row_count, sizes = operator.index(stored["row_count"]), np.array(stored["sizes"])
        remaining = np.bincount(owners[rows < row_count], minlength=len(lists.filled))
        sound = all(min(k, probes) > 0 and (count >= k if kept else count == 0) for k, probes, count, _ in levels)
        if not (sound and row_count <= lists.row_count and sizes.shape == remaining.shape and all(remaining <= sizes)):
            raise InputError("its tuning does not match its rows")
        return cls(levels, row_count, sizes, sizes if all(remaining == sizes) else remaining)

    def without(self, lists: InvertedLists, rows: Integers) -> "Tuned":
        """After the removal of some live rows of `lists`."""
        owners = lists.locate(rows[rows < self.row_count])[0]
        return self._replace(remaining=self.remaining - np.bincount(owners, minlength=len(self.sizes)))


Rows = tuple[Array | None, int]  # a boolean for each row number, or None for all live rows, and how many that is


@dataclass(frozen=True)
class IVFPQVersion:
    lists: InvertedLists
    vectors: DenseVersion  # it has no sketches, and no rows unless they are `kept`
    kept: bool
    probes: int
    refine: int  # 0 for none
    tuned: Tuned | None = None
    _derived: dict[str, tuple[Rows, Rows]] = field(default_factory=dict, init=False)

    def extended(self, batches: Any) -> Self:
        """With the rows of some 2-D arrays. A bad row raises ValueError."""
        coder, vectors, coded, done = self.lists.coder, self.vectors, [], 0
        for batch in filter(len, batches):
            try:
                vectors = vectors.append(batch) if self.kept else vectors
                with progress("Encoding", len(batch)) as advance:
                    coded.append(coder.encode(batch, advance))
            except BadRow as bad:
                dtype = vectors.table.spec.dtype if self.kept else "float32"
                raise refusal(batch[bad.position], done + bad.position, dtype, coder.quantiser.metric) from None
            done += len(batch)
        if not coded:
            return self
        lists, codes = coded[0] if len(coded) == 1 else map(coder.backend.xp.concatenate, zip(*coded, strict=True))
        del coded
        return replace(self, lists=self.lists.append(lists, codes), vectors=vectors)

    def search(
        self, queries: Array, k: int, probes: int | None, refine: int, allowed: Array | None, eligible: int
    ) -> tuple[Array, Array]:
        """Padded scores and ids, by fixed settings. `allowed` leaves out removed rows. Raises BadQuery."""
        lists = self.lists
        if probes is None:
            if refine and allowed is not None and self._are_few(eligible):
                return self._exactly(k, allowed, eligible, queries)
            # A filter leaves fewer rows in each list, and the nearest of them further away.
            probes = -(-self.probes * len(lists) // eligible) if eligible else 1
        if refine and eligible:
            return search.search_and_rescore(lists, self.vectors, queries, k, k * refine, probes, allowed, eligible)
        return search.search_until_full(lists, queries, k, probes, allowed, eligible)

    def search_tuned(self, queries: Array, k: int, allowed: Array | None, eligible: int) -> tuple[Array, Array]:
        """The same at the tuned recall. Rows added since may be of any kind, so they are searched exactly."""
        assert self.tuned is not None
        lists, (levels, row_count, sizes, remaining) = self.lists, self.tuned
        survival = None if remaining is sizes else np.maximum(remaining, sizes == 0) / np.maximum(sizes, 1)

        def among_tuned(rows: Rows, searched: Rows) -> tuple[Array, Array]:
            exact = partial(self._exactly, k, *rows)
            mask = None if rows is searched else rows[0]
            job = TunedSearch(lists, self.vectors, k, mask, rows[1], exact, searched[1], searched[0], survival)
            return job.run(levels, queries)

        def passing(rows: Rows) -> Rows:
            if allowed is None:
                return rows
            return (allowed, eligible) if rows[0] is None else (mask := allowed & rows[0], lists.backend.count(mask))

        if lists.row_count == row_count or not self.kept:
            return among_tuned(passing(every := (None, len(lists))), every)
        older, newer = self._split_at(row_count)
        found = among_tuned(passing(older), older), map(to_numpy, self._exactly(k, *passing(newer), queries))
        scores, ids = map(np.hstack, zip(*found, strict=True))
        order = (scores if self.vectors.table.spec.metric == "l2" else -scores).argsort(axis=1, kind="stable")[:, :k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)

    def _exactly(self, k: int, allowed: Array | None, eligible: int, queries: Array) -> tuple[Array, Array]:
        """The exact best k or, without the vectors, the best k codes of all the lists."""
        lists, vectors = self.lists, self.vectors
        if not self.kept:
            return search.search_until_full(lists, queries, k, len(lists.filled), allowed, eligible)
        if allowed is not None and self._are_few(eligible):
            return search.among(vectors, queries, lists.backend.xp.where(allowed)[0], k)
        vectors.require_checked_kernels()
        return nearest(vectors, *vectors.eligible(None, allowed), queries, (len(queries), k))

    def _are_few(self, rows: int) -> bool:
        return 0 < rows <= min(FEW_ROWS, len(self.lists) // CODES_PER_ROW)

    def _split_at(self, row: int) -> tuple[Rows, Rows]:
        """The live rows before the first that was added after tuning, and the rest."""
        if "split" not in self._derived:
            backend, present = self.lists.backend, self.lists.present
            older = present & (backend.xp.arange(len(present), device=present.device) < row)
            newer, count = present ^ older, backend.count(older)
            backend.wait()
            self._derived.setdefault("split", ((older, count), (newer, len(self.lists) - count)))
        return self._derived["split"]

    def refinement(self, refine: Any) -> int:
        """A caller's `refine`, as the number of candidates for each hit, or 0."""
        if refine is None:
            return self.refine
        if isinstance(refine, bool | np.bool_):
            refine = (self.refine or search.DEFAULT_REFINE) * bool(refine)
        if isinstance(refine, int | np.integer) and refine <= 0:
            if refine:
                raise InputError(f"refine must be at least 1, or 0 for none, not {refine}")
            return 0
        if not self.kept:
            raise InputError("refine needs the vectors, and this index was built with keep_vectors=False")
        return checks.positive(refine, "refine")


def refusal(vector: Array, position: int, dtype: str, metric: str) -> ValueError:
    return InputError(f"vectors[{position}] {checks.fault(vector, dtype, metric)}. Nothing was added.")
