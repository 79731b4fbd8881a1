"""Indexes built alike in this module and in Faiss, and comparison of their answers."""

import sys
from contextlib import contextmanager

import numpy as np
from helpers import WIDTH

import sluicedb.faiss as ours

D = WIDTH
METRICS = [ours.METRIC_L2, ours.METRIC_INNER_PRODUCT]
PLAIN = ["Flat", "PQ7x4np", "IVF6,Flat", "IVF6,PQ10x5np"]
MAPPED = ["IDMap,Flat", "IDMap2,PQ7x4np", "IDMap2,IVF6,Flat"]
FLOAT32_MAX = np.finfo(np.float32).max


@contextmanager
def installed():
    """Undoes `install` afterwards, since other tests compare with Faiss itself."""

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "faiss"}

    real = take_out()
    try:
        ours.install()
        yield
    finally:
        take_out()
        sys.modules.update(real)


def own_ids(count):
    """Distinct, out of order, far apart and of both signs."""
    return (np.arange(count) * 7919 % 10_007 - 5000) * 2**33 + 11


def filled(library, description, rows, metric=ours.METRIC_L2, ids=None):
    """A trained index of the rows, with two probes. Id maps get `own_ids` by default."""
    index = library.index_factory(rows.shape[1], description, metric)
    index.train(rows)
    if ids is None and "IDMap" not in description:
        index.add(rows)
    else:
        index.add_with_ids(rows, own_ids(len(rows)) if ids is None else ids)
    if "IVF" in description:
        library.extract_index_ivf(index).nprobe = 2
    return index


def filled_binary(library, description, rows, ids=None):
    """`filled` for packed bits. Every list is probed, since the libraries settle ties between centroids differently."""
    index = library.index_binary_factory(8 * rows.shape[1], description)
    index.train(rows)
    if "IDMap" in description:
        index.add_with_ids(rows, own_ids(len(rows)) if ids is None else ids)
    else:
        index.add(rows)
    if "IVF" in description:
        library.downcast_IndexBinary(getattr(index, "index", index)).nprobe = 99
    return index


def converted(index, source, target):
    return target.deserialize_index(source.serialize_index(index))


def assert_alike(found, want):
    """Equal up to the rounding of Faiss's float32 sums, which may also reorder hits that are that close."""
    (scores, ids), (want_scores, want_ids) = found, want
    assert (scores.dtype, ids.dtype, ids.shape) == (np.float32, np.int64, want_ids.shape)
    missing = np.abs(want_scores) == FLOAT32_MAX
    np.testing.assert_array_equal(scores[missing], want_scores[missing])
    np.testing.assert_array_equal(ids[missing], -1)
    slack = 1e-5 * np.abs(want_scores[~missing]).max(initial=1)
    np.testing.assert_allclose(scores[~missing], want_scores[~missing], rtol=0, atol=slack)
    for query, rank in np.argwhere(ids != want_ids):
        tied = np.abs(want_scores[query].astype(np.float64) - scores[query, rank]) <= 2 * slack
        assert tied[-1] or ids[query, rank] in want_ids[query, tied], f"query {query}, rank {rank}"


def assert_equal(found, want):
    for mine, other in zip(found, want, strict=True):
        np.testing.assert_array_equal(mine, other, strict=True)


def parameters(library, description, **options):
    if "IVF" in description:
        return library.SearchParametersIVF(nprobe=2, **options)
    return (library.SearchParametersPQ if "PQ" in description else library.SearchParameters)(**options)
