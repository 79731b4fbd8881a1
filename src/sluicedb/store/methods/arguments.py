"""The types of the arguments that a collection's methods share."""

from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, TypeAlias

from sluicedb.core.types import AnyArray, SupportsArrow, VectorsLike
from sluicedb.store.query.results import Id

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Ids: TypeAlias = Id | Sequence[Id] | Set[Id] | AnyArray
MetadataLike: TypeAlias = Sequence[Mapping[str, object] | None] | Mapping[str, object] | SupportsArrow
Texts: TypeAlias = str | Sequence[str | None] | AnyArray
SparseVector: TypeAlias = Mapping[int, float] | Mapping[str, AnyArray]  # by index, or as "indices" and "values"
SparseVectors: TypeAlias = "SparseVector | Sequence[SparseVector | None] | sparray | spmatrix | AnyArray"
Fields: TypeAlias = str | Sequence[str] | Set[str] | AnyArray | None
Rows: TypeAlias = SupportsArrow | Sequence[Mapping[str, object]]  # a table that has the ids too
Where: TypeAlias = Mapping[str, object] | None
Vectors: TypeAlias = VectorsLike | Mapping[str, VectorsLike | Sequence[VectorsLike | None] | None]  # a dict is by field
Queries: TypeAlias = VectorsLike | Mapping[str, VectorsLike]
