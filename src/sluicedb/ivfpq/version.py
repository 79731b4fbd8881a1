"""An IVFPQ index as of one write."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sluicedb import checks
from sluicedb.arrays import Array
from sluicedb.dense.state import BadRow, State
from sluicedb.ivfpq import search
from sluicedb.ivfpq.lists import Lists
from sluicedb.progress import progress

FEW_ROWS = 4096  # a filter that leaves so few is answered from the kept vectors alone
CODES_PER_ROW = 200  # scanning so many codes takes longer than scoring one of those


@dataclass(frozen=True)
class Version:
    lists: Lists
    vectors: State  # it has no sketches, and no rows unless they are `kept`
    kept: bool
    probes: int
    refine: int  # 0 for none

    def extended(self, batches: Any) -> Self:
        """With the rows of some 2-D arrays. A bad row raises ValueError."""
        coder, vectors, coded, done = self.lists.coder, self.vectors, [], 0
        for batch in filter(len, batches):
            try:
                vectors = vectors.append(batch) if self.kept else vectors
                with progress("Encoding", len(batch)) as advance:
                    coded.append(coder.encode(batch, advance))
            except BadRow as bad:
                dtype = vectors.table.form.dtype if self.kept else "float32"
                raise refusal(batch[bad.position], done + bad.position, dtype, coder.quantiser.metric) from None
            done += len(batch)
        if not coded:
            return self
        lists, codes = coded[0] if len(coded) == 1 else map(coder.backend.xp.concatenate, zip(*coded, strict=True))
        del coded
        return replace(self, lists=self.lists.extended(lists, codes), vectors=vectors)

    def search(
        self, queries: Array, k: int, probes: int | None, refine: int, allowed: Array | None, eligible: int
    ) -> tuple[Array, Array]:
        """Padded scores and ids. `allowed` leaves out removed rows. Raises BadQuery."""
        lists = self.lists
        if probes is None:
            if refine and allowed is not None and 0 < eligible <= min(FEW_ROWS, len(lists) // CODES_PER_ROW):
                return search.among(self.vectors, queries, lists.backend.xp.where(allowed)[0], k)
            # A filter leaves fewer rows in each list, and the nearest of them further away.
            probes = -(-self.probes * len(lists) // eligible) if eligible else 1
        if refine and eligible:
            return search.rescored(lists, self.vectors, queries, k, refine, probes, allowed, eligible)
        return search.filled(lists, queries, k, probes, allowed, eligible)

    def refinement(self, refine: Any) -> int:
        """A caller's `refine`, as the number of candidates for each hit, or 0."""
        if refine is None:
            return self.refine
        if isinstance(refine, bool | np.bool_):
            refine = (self.refine or search.REFINE) * bool(refine)
        if isinstance(refine, int | np.integer) and refine <= 0:
            if refine:
                raise ValueError(f"refine must be at least 1, or 0 for none, not {refine}")
            return 0
        if not self.kept:
            raise ValueError("refine needs the vectors, and this index was built with keep_vectors=False")
        return checks.positive(refine, "refine")


def refusal(vector: Array, position: int, dtype: str, metric: str) -> ValueError:
    return ValueError(f"vectors[{position}] {checks.fault(vector, dtype, metric)}. Nothing was added.")
