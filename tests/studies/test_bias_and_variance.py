"""The excess over the Bayes risk and its two parts, intercepts, and laws with mapped features."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxerm as je
from jaxerm.distributions import Empirical, GaussianClasses, GaussianRegression, from_sampler

KEY = jax.random.key(0)
LINE = GaussianRegression(np.array([1.0, -1.0, 0.5]), noise=2.0)


def parabola(key, n):
    random = np.random.default_rng(jax.random.key_data(key).tolist())
    x = random.uniform(-1, 1, (n, 1))
    return x, x[:, 0] ** 2 - 0.5 + 0.25 * random.normal(size=n)


def powers(X):
    return np.asarray(X) ** np.arange(6)[None]


def test_least_squares_is_all_variance():
    study = je.excess_risk(KEY, LINE, "square", None, [16, 64], replicates=2048)
    exact = 2.0**2 * 3 / (2 * (np.array([16, 64]) - 3 - 1))
    assert study.bayes_risk == pytest.approx(2)
    assert np.all(np.abs(study.bayes_excess - exact) < 4 * study.stderr)
    assert np.all((study.bias >= 0) & (study.bias < exact / 200))
    assert_allclose(study.bias + study.variance, study.bayes_excess)


def test_a_shrunken_mean_has_its_closed_form():
    """With a constant feature, ridge is the sample's mean over 1 + λ."""
    y, lams, n = np.array([0.0, 1.0, 5.0]), np.array([0.01, 1.0, 10.0]), 8
    law = Empirical(np.ones((3, 1)), y)
    grid = je.L2Penalty(lams)
    study = je.excess_risk(KEY, law, "square", grid, [n], replicates=4096, bounds=False)
    assert_allclose(study.bayes_risk, y.var() / 2)
    assert_allclose(study.bias[:, 0], (y.mean() * lams / (1 + lams)) ** 2 / 2, 0.03, 1e-3)
    assert_allclose(study.variance[:, 0], y.var() / n / (1 + lams) ** 2 / 2, rtol=0.08)


@pytest.mark.parametrize("regularizer", [None, je.L2Penalty(1.0), je.L2Ball(1.0)], ids=repr)
def test_an_intercept_alone_is_the_mean(regularizer):
    y = np.array([10.0, 11.0, 15.0])
    law = Empirical(np.zeros((3, 1)), y)
    study = je.excess_risk(KEY, law, "square", regularizer, [8], replicates=2048, intercept=True)
    assert study.optimum == pytest.approx(y.var() / 2)
    assert abs(study.bayes_excess - y.var() / 16) < 4 * study.stderr and study.bias < 1e-3


def test_no_bound_is_claimed_with_an_intercept():
    law = GaussianClasses([1.0, 0.0], prior=0.8)
    study = je.excess_risk(KEY, law, "logistic", je.L2Ball(5.0), [256], intercept=True)
    assert_allclose(study.optimum, law.bayes_risk("logistic"), rtol=1e-8)
    assert study.bayes_excess == pytest.approx(3 / (2 * 256), rel=0.25)
    bounds = [column for name, column in study.columns().items() if name.endswith("bound")]
    assert np.isinf(bounds).sum() == len(bounds) - 1  # The calibration bound still holds.
    assert np.isnan(study.predicted).all() and "no intercept" in study.notes[0]
    with pytest.raises(ValueError, match="intercept must be True or False"):
        je.excess_risk(KEY, law, "logistic", None, [8], intercept="no")


def test_polynomials_are_predicted_only_where_the_heuristic_holds():
    law = from_sampler(parabola, bayes_risk=0.25**2 / 2, evaluation_rows=8192).map(powers)
    study = je.excess_risk(KEY, law, "square", None, [16, 128])
    assert study.bayes_excess[0] > 0.1 and np.isnan(study.predicted[0])
    assert "a sample of 16 rows often leaves" in study.notes[0]
    assert_allclose(study.predicted[1], study.objective_excess[1], rtol=0.15)
    with pytest.warns(je.ConvergenceWarning, match="often leaves"):
        prediction = je.predict_excess_risk(law, "square", None, [16, 128])
    assert prediction.converged.tolist() == [False, True]
    assert np.isfinite(prediction.asymptotic_objective_excess).all()


def test_nothing_is_predicted_where_the_coefficients_use_up_the_rows():
    """The exact excess is d/(2(n - d - 1)), which is infinite at n = d + 1."""
    law, sizes = GaussianRegression(np.ones(5)), np.array([6, 7, 8, 12])
    with pytest.warns(je.ConvergenceWarning, match="sample of 8 rows"):
        found = je.predict_excess_risk(law, "square", None, sizes).objective_excess
    assert_allclose(found, [np.nan, np.nan, np.nan, 5 / 12], rtol=0.15)


def test_a_bayes_risk_is_for_the_training_loss_and_is_checked():
    law = from_sampler(parabola, bayes_risk=0.25**2, evaluation_rows=4096)
    with pytest.raises(NotImplementedError, match="ZeroOne"):
        law.bayes_risk()
    grid, options = (
        je.L2Penalty([1e-3, 100.0]),
        {"replicates": 8, "predict": False, "bounds": False},
    )
    study = je.excess_risk(KEY, law.map(powers), "square", grid, [12], **options)
    assert np.isnan(study.bayes_excess[0]) and "half the variance" in repr(study)
    with pytest.raises(ValueError, match="bayes_risk"):
        from_sampler(parabola, bayes_risk=np.nan)
    by_loss = from_sampler(parabola, bayes_risk=lambda loss: isinstance(loss, je.losses.ZeroOne))
    assert (by_loss.bayes_risk(), by_loss.bayes_risk("hinge")) == (1, 0)


def test_a_mapped_law_has_the_risks_of_its_features():
    first = LINE.map(lambda X: X[:, :1])
    wanted = LINE.risk([0.5, 0.0, 0.0], "square")
    assert abs(first.risk([0.5], "square") - wanted) < 4 * first.risk_stderr([0.5], "square")
    assert first.bayes_risk("square") == pytest.approx(2) and first.feature_bound() == np.inf
    assert LINE.map(je.features.unit_norm()).feature_bound() == 1
    frame = pd.DataFrame({"colour": ["red", "blue", "red"]})
    shops = Empirical(frame, [1.0, 5.0, 3.0]).map(je.features.encode(frame))
    assert shops.minimizer("square").risk == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="function of X"):
        LINE.map(np.eye(3))


def test_a_mapped_law_is_differentiated_in_its_features():
    def risk(scale):
        return LINE.map(lambda X: scale * X).risk(jnp.ones(3), "square")

    assert jax.grad(risk)(1.0) == pytest.approx(3 - 0.5, rel=0.05)


def test_ridge_draws_a_u_and_prints_a_narrow_table():
    grid = je.L2Penalty(np.geomspace(1e-3, 1e2, 6))
    study = je.excess_risk(KEY, LINE, "square", grid, [12], bounds=False)
    lines = repr(study.replace(notes=())).splitlines()
    assert max(map(len, lines)) <= 100 and lines[1].split()[:3] == ["lam", "n", "bayes_excess"]
    ax = je.plots.study(study, Figure().subplots())
    drawn = [np.asarray(line.get_ydata(), float) for line in ax.lines]
    for curve in (study.bayes_excess, study.bias, study.variance):
        assert any(y.shape == (6,) and np.allclose(y, curve[:, 0]) for y in drawn)
    assert 0 < study.bayes_excess.argmin() < 5
