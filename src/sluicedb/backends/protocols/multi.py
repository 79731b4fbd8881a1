"""What a multi-vector search needs from a backend.

The documents' vectors are the rows of a `Table` that has the 8-bit sketch. A *span* is the first slot of a document and
the slot after its last, as two int32. An empty span stands for no document, and its results are NaN.

A document's similarity is the sum, over the query's rows, of each row's highest float32 similarity with any of the
document's vectors. It is summed as `reference.ordered_sum` does, and rounded to float32. Its *ceiling* is the same sum
of the ceilings of each row's highest bound, and is never below the similarity. docs/exactness.md has the proof.
"""

from typing import Any, Protocol

from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.matrices import Matrices


class MultiKernels(Protocol):
    """The `Kernels` class of a backend's `multi` package."""

    def prepare(self, table: Table, queries: Matrices) -> Any:
        """Quantise one or more queries for a table. A bad row raises BadQuery, here or in `finish`."""

    def ceilings(self, table: Table, queries: Any, spans: Array) -> Array:
        """Float32 [queries, n], for contiguous `spans` of shape [1, n, 2] that all share, or [queries, n, 2]."""

    def similarities(self, table: Table, queries: Any, spans: Array) -> Array:
        """Float32 [queries, n], for contiguous `spans` of shape [queries, n, 2]."""

    def finish(self, queries: Any) -> None:
        """Wait for the kernels that were given these queries. A thread calls this before it prepares any others."""
