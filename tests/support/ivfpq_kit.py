"""Made-up quantisers, and a decoder and a search in plain NumPy to check the kernels against."""

import numpy as np
from helpers import assert_same, expected

from sluicedb import backends
from sluicedb.core.arrays import to_numpy
from sluicedb.ivfpq import search
from sluicedb.ivfpq.coder import Coder
from sluicedb.ivfpq.lists import InvertedLists
from sluicedb.ivfpq.quantiser import Quantiser

DIM, PARTS = 22, 6  # every shape compiles GPU kernels of its own, so most tests share this one, which is padded


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def blobs(rng, count, dim=DIM, centres=20):
    """Rows in overlapping clusters, whose centres are the same in every call."""
    return (
        normal(np.random.default_rng(0), centres, dim)[rng.integers(centres, size=count)] + normal(rng, count, dim) / 2
    )


def recall(ids, true):
    return (ids[:, :, None] == true[:, None]).any(1).mean()


def made_up(rng, metric="l2", dim=DIM, parts=PARTS, bits=8, lists=4, scale=1, offset=0, **choices):
    centroids = normal(rng, lists, dim) * scale + offset
    if not bits:
        return Quantiser(metric, centroids, None, **choices)
    codewords = normal(rng, 1 << bits, -(-dim // parts) * parts) * scale
    codewords[:, dim:] = 0
    return Quantiser(metric, centroids, codewords.reshape(1 << bits, parts, -1).swapaxes(0, 1), **choices)


def labels_of(quantiser, codes):
    """Unpack codes, whose least significant bit comes first, into labels [rows, subvectors]."""
    stream = np.unpackbits(codes, axis=1, bitorder="little")[:, : quantiser.subvectors * quantiser.bits]
    return stream.reshape(len(codes), quantiser.subvectors, quantiser.bits) @ (1 << np.arange(quantiser.bits))


def decoded(quantiser, list_ids, codes):
    if quantiser.codebooks is None:
        return codes.view(np.float32)
    codewords = quantiser.codebooks[np.arange(quantiser.subvectors), labels_of(quantiser, codes)]
    rows = codewords.reshape(len(codes), -1)[:, : quantiser.dim]
    return rows + quantiser.centroids[list_ids] if quantiser.residual else rows


def decoded_rows(index):
    """What an IVFPQ holds, by row number. Removed rows are ones."""
    numbers = index._version.lists.live_rows()
    list_ids, codes = map(to_numpy, index._version.lists.export(numbers))
    rows = np.ones((index.row_count, index.dim), np.float32)
    rows[numbers] = decoded(index.quantiser, list_ids, codes)
    return rows


class Filled:
    """Lists of random codes on a device, and the rows that they stand for."""

    def __init__(self, rng, device, quantiser, count, list_ids=None, codes=None):
        self.backend, self.quantiser = backends.choose(device)[0], quantiser
        self.list_ids = rng.integers(quantiser.lists, size=count) if list_ids is None else list_ids
        if codes is None and quantiser.bits:
            codes = rng.integers(256, size=(count, quantiser.code_size), dtype=np.uint8)
        elif codes is None:
            codes = (normal(rng, count, quantiser.dim) + quantiser.centroids[self.list_ids]).view(np.uint8)
        self.codes, self.rows = codes, decoded(quantiser, self.list_ids, codes)
        self.coder = Coder(self.backend, quantiser)
        self.lists = InvertedLists.empty(self.coder).add(self.list_ids, codes)

    def search(self, queries, k, probes=None, allowed=None, lists=None):
        mask = None if allowed is None else self.backend.put(allowed)
        hits = search.search(self.lists if lists is None else lists, queries, k, probes or self.quantiser.lists, mask)
        return tuple(map(to_numpy, hits))

    def wanted(self, queries, k, eligible=None):
        return expected(self.rows, queries, k, self.quantiser.metric, eligible, live=k)

    def assert_exact(self, queries, k, allowed=None):
        """With every list probed, the hits are those of an exact search of the decoded rows, bit for bit."""
        assert_same(self.search(queries, k, allowed=allowed), self.wanted(queries, k, allowed))
