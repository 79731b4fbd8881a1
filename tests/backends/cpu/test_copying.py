"""A copy that threads share gives what NumPy's does."""

import numpy as np
import pytest

from sluicedb.backends.cpu import copying
from sluicedb.core.arrays import numpy_dtype

FORMS = {
    "plain": lambda rows: rows,
    "by column": np.asfortranarray,
    "backwards": lambda rows: rows[::-1],
    "unaligned": lambda rows: np.frombuffer(b"." + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape),
    "one row": lambda rows: rows[0],
}


@pytest.mark.kernels
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_large_copy_fills_its_target_and_nothing_else(rng, dtype, form):
    count = copying.MIN_SHARED_BYTES // 1001 // numpy_dtype(dtype).itemsize + 7
    source = FORMS[form](rng.integers(1, 100, (count, 1001), np.int8).astype(numpy_dtype(dtype)))
    buffer = np.zeros((count + 2, 1001), source.dtype)
    copying.assign(buffer[1:-1], source)
    assert (buffer[1:-1] == source).all() and not buffer[[0, -1]].any()
