"""The slack that covers the errors of a scan's estimates. See `backends.lists`."""

import numpy as np
from numpy.typing import NDArray

from sluicedb.backends.protocols.lists import CONSTANT, LINEAR, REACH, SQUARE
from sluicedb.core.errors import InputError
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.quantiser import LONGEST

ROUNDING = 2.0**-23  # of a float32 operation, even one that truncates
SMALLEST = 2.0**-125  # what an operation may lose to underflow


def margins(coder: Coder, reach: NDArray[np.float64]) -> NDArray[np.float32]:
    """`Pages.margins`, from the longest residual in each list."""
    shape, kernels = coder.book.shape, coder.kernels
    reach = np.maximum(reach, 2.0**-100)  # a scan may divide by it
    anchors = coder.shifted_norms * coder.book.residual
    rows = anchors + reach  # no row is further from the origin
    if not (rows <= LONGEST).all():
        raise InputError(f"a code in list {(rows <= LONGEST).argmin()} is not finite, or has a norm above {LONGEST:g}")
    sums = (shape.dim + shape.subvectors + 32) * ROUNDING
    moved = 2 * ROUNDING * coder.origin_norm  # a decoded row is rounded where it lies, and not about the origin
    table = np.zeros((len(reach), 4))
    table[:, LINEAR] = (
        kernels.residual_error * reach + kernels.anchor_error * anchors + sums * (rows + 2 * anchors) + moved
    )
    table[:, CONSTANT] = 2 * ROUNDING * anchors**2 * (coder.quantiser.probing == "l2") + (shape.dim + 32) * SMALLEST
    if shape.metric == "l2":
        table[:, CONSTANT] += 8 * ROUNDING * rows**2 + moved * (rows + moved)
        table[:, SQUARE] = 8 * ROUNDING
    table[:, LINEAR] += SMALLEST
    table[:, REACH] = reach
    return table.astype(np.float32)
