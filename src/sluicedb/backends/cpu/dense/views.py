"""The groups of arguments that the dense kernels take. `core.bounds` explains the terms of the bound.

Python passes each group as a plain tuple, and the kernel puts the names back, as in `TableView(*table_fields)`.
See `jit.Fields` for the reason.
"""

from typing import NamedTuple

import numpy as np

from sluicedb.backends.protocols.backend import Table
from sluicedb.core.arrays import Array
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.core.checks import ALL_METRICS
from sluicedb.core.sizes import cdiv
from sluicedb.host.buffers import as_numba_dtype
from sluicedb.host.jit import inlined_helper

ALL_ALLOWED, NOT_GATHERED = np.empty(0, np.bool_), np.empty(0, np.int32)
NO_OUTLIERS, NO_TERMS = np.empty(0, np.uint8), (np.empty(0, np.float32),) * 3
MAX_PASS_SIZE = 4096  # queries
QUERY_NUMBERS = np.arange(MAX_PASS_SIZE, dtype=np.int16)
QUERY_NUMBERS.flags.writeable = False
PROJECTED = 1  # in place of the bits of a PCA tier
BYTES, PACKED_BITS = int(Tier.BYTES), int(Tier.BITS)

# A query's terms of the bound. `squares` is its squared norm, `min_similarity` is the lowest that a range search wants,
# and `shift` makes up for the rows' codes being stored unsigned. In a PCA tier the offset does that, and `weight` is
# about how far a near row's bound is above its similarity.
QUERY_TERMS = np.dtype(
    [(name, "f8") for name in ("squares", "unit", "offset", "min_similarity")]
    + [("bias", "f4"), ("weight", "f4"), ("shift", "i4")],
    align=True,
)


class TableView(NamedTuple):
    """A table's stored rows, and the tier in which they are searched."""

    vectors: Array  # [slots, dim] float32, int8 or uint8, or 16-bit floats as `as_numba_dtype` gives them
    rows: Array  # [slots] int32, the row number that each slot holds
    norms: Array  # [slots] float32
    metric: int  # COSINE, DOT, L2 or HAMMING
    bits: int  # the value of the `Tier`, or PROJECTED


class SketchView(NamedTuple):
    """The codes and terms of the bound for all the slots of a sketch, or for the 64 rows of a packed tile.

    A PCA tier has several planes and its outliers, and no terms. The other tiers have one plane. Where the
    stored bytes or bits serve as codes, `codes` has no slots, and only gives the shape of a tile.
    """

    codes: Array  # [planes, slots / 16, words, 64] int8, laid out as `quantise` describes
    scales: Array  # [slots] float32
    biases: Array  # [slots] float32
    errors: Array  # [slots] float32
    outliers: Array  # [slots] uint8, as in `PcaSketch`, or empty


class SketchParameters(NamedTuple):
    """All that decides how rows and queries are quantised for one tier."""

    metric: int
    bits: int
    centre: Array  # [dim] float64, which is subtracted first; zero in a tier that has no sketch
    centre_norm: float
    ratio: float  # `Sketch.ratio` or, in a tier that has no sketch, the relative error of a float32 dot product
    zero_code: int = 128  # the unsigned code that stands for the level 0


class Positions(NamedTuple):
    """The slots that a search screens. Position i is slot i, unless the slots have been gathered or ordered."""

    length: int  # the number of positions
    allowed: Array = ALL_ALLOWED  # bool by slot, or empty if every position is allowed
    gathered: Array = NOT_GATHERED  # [length] int32, the slot at each position, or empty


class PreparedQueries(NamedTuple):
    """A batch of queries, as `prepare_queries` fills it in. `padded` is a little more than the batch."""

    values: Array  # [batch + 1, padded_dim] float64, for exact scores; the last row is scratch
    codes: Array  # [padded, words] words of four int8 levels or, without a sketch, [padded, dim] float32
    terms: Array  # [batch] QUERY_TERMS
    thresholds: Array  # [batch] float32, the lowest bound that passes. Only these change during a search


@inlined_helper
def products_are_bounds(bits: int) -> bool:
    """Whether a tier's integer products need no terms to become its bounds."""
    return bits in (PROJECTED, PACKED_BITS)


def bits_of(tier: Tier) -> int:
    """What the kernels take for a tier."""
    return PROJECTED if tier in PCA_TIERS else int(tier)


def table_view(table: Table, tier: Tier) -> TableView:
    metric = ALL_METRICS.index(table.spec.metric)
    return TableView(as_numba_dtype(table.vectors), table.rows, table.norms, metric, bits_of(tier))


def sketch_views(table: Table, tier: Tier) -> tuple[SketchParameters, SketchView]:
    """The parameters and the arrays of a tier's sketch. The arrays are empty in the float and exact tiers."""
    dim, metric, sketch = table.spec.dim, ALL_METRICS.index(table.spec.metric), table.sketches.get(tier)
    centre = np.array(table.centre)  # a copy is writeable, so a read-only centre compiles no further kernels
    if table.pca and (planes := table.planes_of(tier)):
        view = SketchView(table.pca.codes[:planes].reshape(planes, -1, 16, 64), *NO_TERMS, table.pca.outliers)
        return SketchParameters(metric, PROJECTED, centre, table.centre_norm, 1.0), view
    no_codes = np.empty((1, 0, cdiv(dim, 4), 64) if tier in (Tier.BYTES, Tier.BITS) else (0, 0, 0, 64), np.int8)
    if sketch is None:
        view = SketchView(no_codes, *NO_TERMS, NO_OUTLIERS)
        return SketchParameters(metric, int(tier), np.zeros(dim), 0.0, (dim + 2) * 1.01 * 2.0**-24), view
    zero_code = 120 if tier == Tier.INT4 else 0 if table.spec.dtype == "uint8" and tier == Tier.BYTES else 128
    parameters = SketchParameters(metric, int(tier), centre, table.centre_norm, sketch.ratio, zero_code)
    codes = no_codes if sketch.codes is None else sketch.codes[None]
    return parameters, SketchView(codes, sketch.scale, table.bias, sketch.error, NO_OUTLIERS)
