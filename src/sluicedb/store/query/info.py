"""What `Collection.info` returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Info:
    """A collection's settings and sizes as of one commit, as `Collection.info` returns them.

    Attributes
    ----------
    rows : int
        The number of live rows.
    dim : int or None
        The width of the default vector field: 0 if there is none, and None until that is settled.
    metric : {"cosine", "dot", "l2", "hamming"}
    dtype : str or None
        The type in which vectors are stored, or None until that is settled.
    ids : {"integer", "text", "uuid"} or None
        The kind of the ids, or None until the first write.
    fields : dict of str to str
        The kind of each metadata field.
    text : bool
        Whether any write has had text.
    sparse : bool
        Whether any write has had sparse vectors.
    stemmer : str or None
        The language in which text is stemmed.
    model : str or None
        The label of the model that made the vectors.
    declared : list of str
        The fields whose kinds were declared, and so never widen.
    tokenizer : int
        The version of the rules by which text is split into terms. See `Tokenizer`.
    vectors : dict of str to dict
        For each named vector field, its `dim`, `metric` and `dtype`, the `rows` that have it, and its `index`. A
        field of matrices also has `multi`, which is True, and the `vectors` that those rows have in all.
    index : dict or None
        The `recall` of the default vector field's index, and the `lists` and `rows` of all its partitions.
    segments : int
        The number of segment files.
    logged_rows : int
        Rows that are in the log, and not yet in a segment.
    dead_rows : int
        Rows that were deleted or replaced, but are still on disk.
    bytes : int
        The size of the folder's files.
    format : int
        The version of the stored format.
    """

    rows: int
    dim: int | None
    metric: str
    dtype: str | None
    ids: str | None
    fields: dict[str, str]
    text: bool
    sparse: bool
    stemmer: str | None
    model: str | None
    declared: list[str]
    tokenizer: int
    vectors: dict[str, dict[str, Any]]
    index: dict[str, float | None] | None
    segments: int
    logged_rows: int
    dead_rows: int
    bytes: int
    format: int
