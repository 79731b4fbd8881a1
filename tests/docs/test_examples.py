"""The scripts in examples/ run, and what they compute is right."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import WIDTH, Model, assert_same, gaussian, mask_of, on_host

from sluicedb import Index, reference

torch = pytest.importorskip("torch")


def example(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tensor(array, device):
    return torch.tensor(array, device="cuda" if device == "cuda" else "cpu")


@pytest.mark.compiled
@pytest.mark.parametrize(("count", "length"), [(3001, 40), (20, 99)])
def test_the_walk_takes_the_nearest_row_not_yet_visited(device, rng, count, length):
    rows, want = gaussian(rng, count), [5]
    while len(want) < min(count, length):
        want.append(Model(rows, "cosine").search(rows[want[-1:]], 1, ~mask_of(want, count))[1].item())
    path = example("greedy_walk").walk(Index.build(rows, device=device), tensor(rows, device), 5, length)
    assert path.tolist() == want


@pytest.mark.compiled
def test_the_walk_as_a_script(device, capsys):
    example("greedy_walk").main(device)
    path = capsys.readouterr().out.strip().split(" -> ")
    assert path[0] == "0" and len(set(path)) == 12


@pytest.mark.triton
def test_a_kernel_over_segments_sees_updates_and_removals(device, rng):
    """Small integers keep float32 sums exact, and tie often."""
    rows = rng.integers(-3, 4, (301, WIDTH)).astype(np.float32)
    index, query = Index.build(rows, device=device), rows[9].copy()
    rows[[200, 4]] = query + np.eye(WIDTH)[:2]
    index.update([200, 4], rows[[200, 4]])
    index.remove([9])
    distances = np.where(mask_of([9], len(rows)), np.inf, np.abs(rows - query).sum(axis=1))
    want = np.argsort(distances, stable=True)[:20]
    assert want[:2].tolist() == [4, 200]
    assert_same(example("own_kernel").nearest(index, tensor(query, device), 20), (distances[want], want))


@pytest.mark.triton
def test_the_kernel_as_a_script(device, capsys):
    example("own_kernel").main(device)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "row 7: 0.0" and len(lines) == 5


def test_two_subsets_are_scored_against_each_other(device, rng):
    rows = gaussian(rng, 300)
    left, right = np.split(rng.permutation(300)[:120], [30])
    wide = reference.wide_scores(rows[right], rows[left], "cosine")
    scores, places = reference.best(wide, 3, "cosine")
    index = Index.build(rows, device=device)
    cosines, partners = example("two_subsets").match(index, tensor(left, device), tensor(right, device), 3)
    np.testing.assert_array_equal(on_host(partners), right[places])
    np.testing.assert_allclose(on_host(cosines), scores, rtol=0, atol=WIDTH * 2.0**-23)


@pytest.mark.compiled
def test_the_subsets_as_a_script(device, capsys):
    example("two_subsets").main(device)
    matches = re.findall(r"row (\d+) matches row (\d+)", capsys.readouterr().out)
    assert matches == [(str(row), str(row + 10_000)) for row in range(5)]
