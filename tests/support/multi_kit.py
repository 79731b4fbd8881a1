"""Documents with several vectors each, and the reference's answers for them."""

import numpy as np
from helpers import on_host

from sluicedb import reference


def matrices(rng, count, dim=20, longest=12, dtype="float32"):
    """Matrices of 1 to `longest` rows, which share a common part as real ones do."""
    return [(rng.standard_normal((rows, dim)) + 0.3).astype(dtype) for rows in rng.integers(1, longest + 1, count)]


def cut(rng, vectors, count):
    """Cut an array's rows into `count` matrices, at random places."""
    return np.split(vectors, np.sort(rng.choice(np.arange(1, len(vectors)), count - 1, replace=False)))


def assert_maxsim(hits, documents, queries, k, metric, eligible=None):
    """Compare a batch's hits with the reference's, bit for bit. `eligible` is a mask, or one for each query."""
    scores, ids = map(on_host, hits)
    wide = reference.maxsim_scores(documents, queries, metric)
    masks = np.broadcast_to(True if eligible is None else eligible, wide.shape)
    assert len(ids) == len(queries)
    for q, mask in enumerate(masks):
        with np.errstate(over="ignore"):
            (best_scores,), (best_ids,) = reference.best(wide[q : q + 1], k, metric, mask)
        missing = ids.shape[1] - len(best_ids)
        assert ids[q].tolist() == [*best_ids, *[-1] * missing], f"query {q}"
        padded = np.append(best_scores, np.float32([np.inf if metric == "l2" else -np.inf] * missing))
        assert scores[q].tobytes() == padded.tobytes(), f"query {q}"
