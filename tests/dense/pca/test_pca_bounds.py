"""No bound of a PCA tier is below the true score, whatever the rows and however poor the basis."""

import corpora
import numpy as np
import pca_fixtures
import pytest
from dense_answers import assert_bounded, true_scores
from dense_fixtures import SPECS
from helpers import METRICS, assert_exact, compiled, drifted, on_host
from pca_fixtures import NARROW, WIDE, build, make, pca_tiers

from sluicedb import Index
from sluicedb.core import bounds
from sluicedb.dense import audit, pca

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("few_rows_suffice")]

BATCH = 37  # more than a block of queries, which is enough for AMX
SOME_METRICS = [compiled("cosine"), compiled("dot"), "l2"]  # the interpreter takes one
UNLEARNT = {"identical", "largest_norms", "subnormal_products", "subnormal_rows"}  # of too little or too much spread


def projection(index, tier):
    """The columns [dim + 1, count] on which a tier projects, the table, and the basis's scales."""
    table = index._version.table
    planes = on_host(table.pca.basis.matrix)[: table.planes_of(tier), :, : pca.KEPT].astype(np.float64)
    return np.concatenate(planes, axis=1), on_host(table.centre), table.pca.basis.scales


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", pca_fixtures.CORPORA)
def test_no_bound_is_below_the_score(device, sized, rng, name, metric):
    rows, queries = make(name, rng, sized(1001, 201), sized(BATCH, 4))
    index = build(rows, metric, device)
    assert_bounded(index, rows, queries)
    if device == "cpu":  # which has loops of their own for one query, and for a few
        assert_bounded(index, rows, queries[:1])
        assert_bounded(index, rows, queries[:3])


@pytest.mark.compiled
@pytest.mark.parametrize(("metric", "dtype"), SPECS[3:])
def test_half_precision_rows(device, rng, metric, dtype):
    for name in ("embeddings", "outlier_rows", "low_rank"):
        rows, queries = make(name, rng, 1001, BATCH, dtype=dtype)
        assert_bounded(build(rows, metric, device), rows, queries)


@pytest.mark.compiled
@pytest.mark.parametrize("name", sorted(corpora.CORPORA.keys() - UNLEARNT))
def test_rows_that_no_basis_suits(device, rng, any_rows_suffice, name):
    rows, queries = corpora.make(name, rng, 501, 9, NARROW)
    assert_bounded(build(rows, "dot", device), rows, queries)


@pytest.mark.parametrize("metric", SOME_METRICS)
def test_rows_that_come_after_the_basis_is_learnt(device, sized, rng, metric):
    """Some are of every hard kind. Others leave the basis by degrees, so that some just fit its limits."""
    old, queries = make("embeddings", rng, sized(2001, 701), 3)
    hard = [corpora.make(name, rng, 12, 1, NARROW) for name in corpora.CORPORA]
    near = old[: sized(200, 30)]
    steps = np.linspace(0, 1, len(near), dtype=np.float32)[:, None]
    new = [
        near * (1 + steps),
        near * (1.01 - steps),
        near + steps * (near[:, ::-1] - near),
        *(rows for rows, _ in hard),
    ]
    new = np.concatenate(new[: sized(None, 12)])
    queries = np.concatenate([queries, new[:: len(new) // 6], *(query for _, query in hard[: sized(None, 0)])])
    index, rows = drifted(old, new, metric, device), np.concatenate([old, new])
    assert pca_tiers(index)
    assert_bounded(index, rows, queries)
    assert_exact(index, rows, queries[: sized(None, 1)], 5)


@pytest.mark.parametrize("metric", ["dot", compiled("l2")])
def test_zero_and_central_rows_and_queries(device, sized, rng, metric):
    """Nothing is left of them to project."""
    old, _ = make("embeddings", rng, sized(1001, 201), 1)
    centre = on_host(build(old, metric, device)._version.table.centre)
    new = np.float32([0 * centre, centre, -centre, 2 * centre])
    assert_bounded(drifted(old, new, metric, device), np.concatenate([old, new]), new)


@pytest.mark.parametrize("metric", [compiled("dot"), "l2"])
def test_queries_along_the_errors_of_the_rows(device, sized, rng, metric):
    """Cauchy-Schwarz is then an equality. The rows with the largest errors exceed the usual one, or are clipped."""
    old, _ = make("low_rank", rng, sized(1001, 301), 1)
    index = build(old, metric, device)
    matrix, centre, scales = projection(index, pca_tiers(index)[0])
    spikes = np.linspace(120, 200, 20)[:, None] * scales.scale * matrix[:-1, :20].T
    new = (centre + spikes).astype(np.float32)
    index, rows = drifted(old, new, metric, device), np.concatenate([old, new])
    for tier in pca_tiers(index):
        matrix, centre, scales = projection(index, tier)
        residuals = rows - centre
        biases = (residuals**2).sum(1) / -2 if metric == "l2" else residuals @ centre / np.linalg.norm(centre)
        levels = (
            np.column_stack([residuals, (biases - scales.bias_centre) * scales.bias_weight]) @ matrix / scales.scale
        )
        errors = (levels - bounds.pca_level(levels))[sized(np.s_[-BATCH:], np.s_[-30::3])]
        assert_bounded(index, rows, (100 * errors @ matrix[:-1].T).astype(np.float32))
        if metric == "l2":  # where a query can be made to lose next to nothing itself, if its last component fits
            whole = np.round(127 * errors / np.abs(errors).max(axis=1, keepdims=True)) @ matrix.T
            assert_bounded(index, rows, np.float32(centre + whole[:, :-1] / whole[:, -1:] / scales.bias_weight))


@pytest.mark.parametrize("metric", [compiled("dot"), "l2"])
def test_rows_along_the_errors_of_the_queries(device, sized, rng, metric):
    """One component sets a query's scale and the rest round to zero. Rows of each length share their signs."""
    old, _ = make("embeddings", rng, sized(1001, 401), 1)
    old -= old.mean(axis=0)
    index = build(old, metric, device)
    matrix, centre, scales = projection(index, pca_tiers(index)[-1])
    signs = rng.choice([-1.0, 1.0], matrix.shape[1])
    lengths = np.linspace(0.3, 1, 30)[:, None] * scales.norm_limit * scales.scale
    new = (centre + lengths * corpora.unit(signs[None] @ matrix[:-1].T)).astype(np.float32)
    queries = np.tile(0.4 * signs, (4, 1))
    queries[range(4), range(70, 74)] = 127
    queries = (100 * queries @ matrix[:-1].T).astype(np.float32)
    assert_bounded(drifted(old, new, metric, device), np.concatenate([old, new]), queries)


@pytest.mark.compiled
@pytest.mark.parametrize(("width", "metric", "dtype"), [(92, "l2", "float32"), (WIDE, "cosine", "float16")])
def test_other_widths(device, rng, any_rows_suffice, width, metric, dtype):
    rows, queries = make("outlier_rows", rng, 1001, BATCH, width, dtype)
    assert_bounded(build(rows, metric, device), rows, queries)


@pytest.mark.compiled
def test_the_most_planes_at_the_largest_codes(device, rng, any_rows_suffice):
    """Rows and queries whose levels are all large make the largest integer products."""
    old = rng.standard_normal((1501, 512), np.float32)
    index = build(old, "dot", device)
    matrix, centre, scales = projection(index, pca_tiers(index)[-1])
    assert matrix.shape[1] == 8 * pca.KEPT
    corner = rng.choice([-1, 1], matrix.shape[1]) @ matrix[:-1].T
    new = (centre + np.linspace(-130, 130, 60)[:, None] * scales.scale * corner).astype(np.float32)
    index, rows, queries = drifted(old, new, "dot", device), np.concatenate([old, new]), np.float32([corner, -corner])
    assert_bounded(index, rows, queries)
    assert_exact(index, rows, queries, 40)


@pytest.mark.parametrize("lost", [0, 1e-6, 1e-4, 1e-2, 1])
def test_a_tail_covers_the_worst_rounding_of_a_projection(lost):
    """A unit vector leaves `lost` outside the basis, and rounding lengthens its projection all that it may."""
    for dim, planes in (92, 1), (512, 8), (4096, 8):
        rounding = pca.projection_rounding(dim, planes)
        assert bounds.pca_tail(1.0, (np.sqrt(1 - lost**2) + rounding) ** 2, rounding) >= lost


@pytest.mark.parametrize("metric", SOME_METRICS)
def test_bounds_rule_out_most_rows(device, sized, rng, metric):
    """An infinite bound would pass every other test. Each row is a query's best hit, as in a graph of neighbours."""
    rows, _ = make("embeddings", rng, sized(3001, 601), 1)
    index, queries = Index.build(rows, metric, device=device), rows[:7]
    best = true_scores(rows, queries, metric).max(axis=1, keepdims=True)
    assert pca_tiers(index)
    for tier in pca_tiers(index):
        assert (audit.upper_bounds(index, queries, tier) >= best).mean() <= 0.02, tier.name
