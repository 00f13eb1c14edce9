"""`excess_risk` against exact expectations, and the decomposition of the excess risk."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxerm as je
from jaxerm._studies._guarantees import constants_of
from jaxerm._studies._samples import draw, padded_rows
from jaxerm.distributions import BiasedCoin, Empirical, GaussianRegression, ShiftedSphere

KEY = jax.random.key(0)
TOSSES = 4096


@functools.cache
def toss(mean, sizes, regularizer=None):
    regularizer = regularizer or je.L2Ball(1.0)
    return je.excess_risk(KEY, BiasedCoin(mean), "hinge", regularizer, sizes, replicates=TOSSES)


def test_biased_coin_matches_the_exact_sum():
    study = toss(0.075, (101, 301))
    exact = [0.03369332909604054, 0.15 * stats.binom.cdf(150, 301, 0.5375)]
    assert np.all(np.abs(study.excess - np.array(exact)) < 3 * study.stderr)
    wrong = exact[0] / 0.15
    assert study.stderr[0] == pytest.approx(0.15 * np.sqrt(wrong * (1 - wrong) / TOSSES), rel=0.05)
    np.testing.assert_allclose(study.bound, 2 / np.sqrt([101, 301]))
    assert np.all(study.failed == 0) and np.all(study.optimization_error < 1e-8)
    assert (study.G, study.R, study.D, study.proposition) == (1, 1, 1, 4)
    assert study.optimum == pytest.approx(0.925)
    assert list(study.to_frame()["n"]) == [101, 301] and "Proposition 4" in repr(study)


def test_biased_coin_rarely_votes_wrong():
    expected = 0.0009872881285562904 * TOSSES
    wrong = round(float(toss(0.3, (101,)).excess[0]) / 0.6 * TOSSES)
    assert stats.poisson.ppf(0.001, expected) <= wrong <= stats.poisson.ppf(0.999, expected)


def test_measured_complexity_is_that_of_a_random_walk():
    study = toss(0.075, (101, 301))
    for i, n in enumerate([101, 301]):
        exact = stats.binom.expect(lambda k, n=n: np.abs(2 * k - n), (n, 0.5)) / n
        assert abs(study.rademacher[i] - exact) < 4 * study.rademacher_stderr[i] < 0.03 * exact
    np.testing.assert_allclose(study.rademacher_bound, 2 * study.rademacher, atol=1e-8)


def test_a_size_does_not_depend_on_the_others():
    assert toss(0.075, (101, 301)).excess[1] == toss(0.075, (301,)).excess[0]


def test_a_fair_coin_attains_a_quarter_of_the_objective_bound():
    """The hinge is linear on [-1, 1], so θ̂ = mean(y)/λ and F(θ̂) - F* has mean 1/(2λn)."""
    study = toss(0.0, (50,), je.L2Penalty(2.0))
    assert abs(study.objective_excess[0] - 1 / 200) < 3 * study.objective_stderr[0] < 4e-4
    assert study.excess[0] == pytest.approx(0, abs=1e-8)
    assert study.train_risk[0] == pytest.approx(1 - 1 / 100, abs=8e-4)
    found = [study.bound, study.sharp_bound, study.objective_bound]
    np.testing.assert_allclose(np.ravel(found), [0.32, 0.01, 0.02], atol=2e-4)
    assert pytest.approx(0.5**0.5) == study.D and study.proposition == 5


def test_least_squares_matches_its_closed_form_in_float32(capsys):
    """Gaussian least squares has mean excess σ²d/(2(n - d - 1)), if the ball does not bind."""
    population = GaussianRegression(np.array([1, -2, 0.5], np.float32), noise=0.5)
    sizes = np.array([12, 100])
    options = {"replicates": 800, "bounds": False, "progress": True}
    study = je.excess_risk(KEY, population, "square", je.L2Ball(4.0), sizes, **options)
    assert np.all(np.abs(study.excess - 0.375 / (sizes - 4)) < 3 * study.stderr)
    assert np.all(study.stderr < study.excess / 20) and np.all(study.bound == np.inf)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(study)} == {"float32", "int32"}
    assert "n = 100" in capsys.readouterr().err


def test_unconverged_fits_are_counted_and_kept():
    options = {"solver": je.solvers.ProjectedGradient(), "max_steps": 0, "replicates": 8}
    # On [-1, 1] this loss differs from the hinge by 0.005 at most.
    loss = je.losses.SmoothedHinge(0.01)
    with pytest.warns(je.ConvergenceWarning, match="8 of 8 fits did not converge within"):
        study = je.excess_risk(KEY, BiasedCoin(0.5), loss, je.L2Ball(1.0), [1001], **options)
    assert study.failed[0] == 8 and study.excess[0] == pytest.approx(0.5, abs=0.01)
    assert "Raise max_steps" in study.notes[0] and study.in_ball
    assert study.bound[0] < study.excess[0] < study.sharp_bound[0]


def test_counted_and_padded_samples_have_n_rows():
    population = Empirical(np.arange(4.0)[:, None], np.ones(4), [1, 0, 3, 4])._checked()[0]
    for rows in (None, 1024):
        X, _, counts, signs = jax.jit(draw, static_argnums=3)(KEY, population, 777, rows)
        seen = np.bincount(np.asarray(X[:, 0], int), counts, 4)
        assert seen.sum() == 777 and seen[1] == 0
        assert stats.chisquare(seen[[0, 2, 3]], 777 * np.array([1, 3, 4]) / 8).pvalue > 0.01
        assert np.all(np.abs(signs) <= counts) and np.all((signs - counts) % 2 == 0)


def test_sizes_share_compiled_shapes():
    table = Empirical(np.ones((569, 30)), np.ones(569))
    assert {padded_rows(table, n) for n in (1, 16, 569, 10**6)} == {None}
    sphere = ShiftedSphere(np.ones(30))
    assert [padded_rows(sphere, n) for n in (1, 1024, 1025)] == [1024, 1024, 2048]


@pytest.mark.parametrize(
    ("regularizer", "loss", "expected"),
    [
        (je.L1Ball(2.0), "squared_hinge", (2 * (1 + 2 * 7), 5, 2, 0)),
        (je.LpBall(np.inf, 1.0), "logistic", (1 / (1 + np.exp(-14)), 5, 2, 0)),
        (je.ElasticNetPenalty(1.0, np.array([9.0, 4, 5, 6])), "hinge", (1, 5, 0.5, 4)),
        (je.L1Penalty(1.0), "hinge", (1, 5, np.inf, 0)),
    ],
)
def test_constants_come_from_the_population(regularizer, loss, expected):
    sphere = ShiftedSphere(3 * np.eye(4)[0], 4.0)._checked()[0]
    np.testing.assert_allclose(constants_of(sphere, je.losses.get(loss), regularizer), expected)


def test_decomposition_on_a_coin():
    """The sample votes the wrong way, and the predictor has not reached the sample's optimum."""
    arguments = [[-0.25], [0.0]], [[1.0]], [-1], BiasedCoin(0.5), "hinge", je.L2Ball(0.5)
    split = je.decompose_risk(*arguments).to_frame()
    np.testing.assert_allclose(split.iloc[0], [0.625, 0.25, 0.5, -0.125, 0.5], atol=1e-7)
    parts = split[["approximation", "estimation", "optimization"]]
    np.testing.assert_allclose(parts.sum(axis=1), split["excess"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": []}, "sizes must be"),
        ({"sizes": [0]}, "sizes must be"),
        ({"sizes": [2.5]}, "sizes must be"),
        ({"replicates": 1}, "replicates must be"),
        ({"distribution": (np.eye(2), np.ones(2))}, r"Empirical\(X, y\)"),
        ({"regularizer": je.L2Ball(-1.0)}, "radius must be"),
        ({"loss": "zero_one"}, "convex surrogate"),
        ({"loss": "squared_hinge", "regularizer": je.L2Penalty(1.0)}, "bounds=False"),
        ({"loss": "square", "distribution": GaussianRegression([1.0])}, "Lipschitz"),
        ({"memory": 10}, "Pass memory="),
    ],
)
def test_bad_input_is_named(change, message):
    usual = {"distribution": BiasedCoin(0.1), "loss": "hinge", "regularizer": je.L2Ball(1.0)}
    with pytest.raises(ValueError, match=message):
        je.excess_risk(KEY, **usual | {"sizes": [3]} | change)


def test_replicates_give_quantiles_and_the_zero_one_risk():
    study = toss(0.075, (101, 301))
    wrong = stats.binom.cdf([50, 150], [101, 301], 0.5375)  # A wrong vote costs 0.15 and 0.075.
    np.testing.assert_allclose(study.quantile([0.5, 0.95]), [[0, 0], [0.15, 0.15]], atol=1e-6)
    np.testing.assert_allclose(study.quantile(1, "zero_one_risk"), 0.5375)
    np.testing.assert_allclose(study.zero_one_excess, 0.075 * wrong, rtol=0.1)
    np.testing.assert_allclose(study.zero_one_bound, study.excess, atol=1e-6)  # ψ(t) = t.
    np.testing.assert_allclose(study.replicate_risk.mean(1), study.risk)
    with pytest.raises(ValueError, match="of must be one of"):
        study.quantile(0.5, "gap")


def test_a_grid_stacks_the_studies_of_its_members():
    grid = je.excess_risk(
        KEY, BiasedCoin(0.075), "hinge", je.L2Ball([0.5, 1]), [101, 301], replicates=TOSSES
    )
    np.testing.assert_array_equal(grid.excess[1], toss(0.075, (101, 301)).excess)
    assert grid.quantile([0.1, 0.5, 0.9]).shape == (3, 2, 2)
    assert grid.to_frame()["D"].tolist() == [0.5, 0.5, 1, 1]


def test_a_grid_of_l1_strengths_is_labelled_by_them():
    grid = je.excess_risk(
        KEY, BiasedCoin(0.2), "logistic", je.L1Penalty([0.01, 1]), [8], replicates=8
    )
    assert grid.to_frame()["lam"].tolist() == [0.01, 1]


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_as_many_strengths_as_features_are_a_grid(shape):
    law, strengths = GaussianRegression([1.0, 0, 0]), np.array([0.1, 10, 1])
    grid = je.predict_excess_risk(law, "square", je.L2Penalty(strengths.reshape(shape)), [9])
    np.testing.assert_allclose(grid.optimum, (1 + strengths / (1 + strengths)) / 2)
    assert grid.quantile([0.5, 0.9]).shape == (2, 3, 1)


def test_a_row_of_strengths_is_by_feature_and_shared_by_the_grid():
    law, l1, l2 = Empirical(np.eye(2), [2.0, 2.0]), np.array([0.2, 0.5]), np.array([[1.0, 3.0]])
    study = je.excess_risk(KEY, law, "square", je.ElasticNetPenalty(l1, l2), [8], bounds=False)
    at_zero, gains = 2, (1 - l1[:, None]) ** 2 / (1 + 2 * l2)  # The features are orthogonal.
    np.testing.assert_allclose(study.optimum, at_zero - gains.sum(1))
    np.testing.assert_array_equal(study.grid, l1)
