"""Probed hits are the exact best of the lists that the rule picks, in every sketch, tile and place."""

import numpy as np
import pytest
from helpers import compiled

from sluicedb.backends import choose
from sluicedb.core.vectors import VectorSpec
from sluicedb.selfcheck import partition
from sluicedb.selfcheck.dense import DenseChecks
from sluicedb.selfcheck.partition import ProbeChecks
from sluicedb.selfcheck.pca import PcaChecks


@pytest.fixture
def checks(device, sized, monkeypatch):
    monkeypatch.setattr(partition, "LISTS", sized(partition.LISTS, 6))

    def checks(spec, planes=(), place="device"):
        sizes = choose(device)[0], VectorSpec(*spec), sized(5003, 400), sized(400, 3), place
        return ProbeChecks(PcaChecks(planes, *sizes) if planes else DenseChecks(*sizes))

    return checks


@pytest.mark.kernels
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("spec", "planes", "place"),
    [
        ((48, "cosine", "float32"), (), "device"),
        ((202, "l2", "float16"), (1, 3), "device"),
        compiled((48, "dot", "float32"), (), "disk"),
        compiled((522, "dot", "float32"), (2, 5), "host"),
    ],
)
def test_hits_follow_the_rule(checks, sized, spec, planes, place):
    made = checks(spec, planes, place)
    assert not made.routing()
    assert not made.probing(sized((*partition.SEARCHES, (33, 300, 0.2)), [(2, 3, 0.5)]))


@pytest.mark.compiled
@pytest.mark.parametrize("margin", [0, 0.3, 1e30])
def test_any_margin_and_floors(checks, margin):
    made = checks((202, "l2", "float16"), (1, 3))
    floors = np.sort(made.dense.similarities[:40])[np.arange(40), -1 - np.arange(40)].astype(np.float32)
    floors[::5] = -np.inf
    assert not made.probing([(40, 10, 1.0)], margin)
    assert not made.probing([(40, 10, 0.9)], margin, floors)


@pytest.mark.triton
@pytest.mark.parametrize("place", ["device", compiled("disk")])
def test_lists_that_overflow_and_passes_that_are_small(checks, sized, monkeypatch, place):
    from sluicedb.backends.gpu import partition as kernels
    from sluicedb.backends.gpu.partition import layout, pipeline

    made = checks((48, "cosine", "float32"), place=place)
    for name, value in ("MIN_CAPACITY", 2), ("CAPACITY_PER_HIT", 2), ("SMALL_BATCH_CAPACITY", 1):
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(layout, "MOST_QUERIES", sized(17, 2))
    monkeypatch.setattr(pipeline, "RUN_BYTES", 2**15)
    assert not made.probing([(sized(40, 3), 3, 1.0)], margin=0.5)
