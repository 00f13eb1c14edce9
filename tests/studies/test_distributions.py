"""Exact risks against reference values, closed forms, SciPy's quadrature and the samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import jaxerm as je
from jaxerm import distributions as laws
from jaxerm import losses
from jaxerm._core.module import Module

COVARIANCE = np.array([[2.0, 0.6, 0.0], [0.6, 1.0, -0.3], [0.0, -0.3, 0.5]])
MEAN, THETA = np.array([0.6, -0.3, 0.2]), np.array([0.7, 0.4, -1.1])
RNG = np.random.default_rng(0)
POPULATIONS = {
    "empirical": laws.Empirical(RNG.normal(size=(6, 3)), [1, 0, 0, 1, 1, 0], [1, 2, 0, 3, 1, 5]),
    "classes": laws.GaussianClasses(MEAN, COVARIANCE, 0.3, -MEAN[::-1], np.array([1.0, 2.0, 0.5])),
    "sphere": laws.ShiftedSphere(MEAN, 0.8, 0.1),
    "design": laws.GaussianDesign(3 * MEAN, COVARIANCE),
    "regression": laws.GaussianRegression(MEAN, COVARIANCE, noise=0.5),
    "memorizer": laws.Memorizer(2, 0.3, 0.2, 0.5),
}


class Affine(Module):
    """The part of a Fit that a risk reads."""

    theta: jax.Array
    intercept: jax.Array


def margin_law(dtype=np.float64):
    """Return a population in which θ = (m, s) gives margins of mean m and deviation s."""
    return laws.GaussianClasses(np.array([1, 0], dtype), np.array([1e-30, 1], dtype))


def normal_mean(function, mean, std, points=()):
    def weighted(t):
        return function(mean + std * t) * np.exp(-t * t / 2) / np.sqrt(2 * np.pi)

    cuts = [(point - mean) / std for point in points if abs(point - mean) < 12 * std]
    return integrate.quad(weighted, -12, 12, points=[0, *cuts], epsabs=1e-14, limit=200)[0]


@pytest.mark.parametrize(
    ("loss", "value"),
    [
        ("quadratic", 1.78),
        ("logistic", 0.5696806679714594),
        ("hinge", 0.6823735448784399),
        ("squared_hinge", 1.2039295604864753),
        ("exponential", 1.1560395702680217),
        ("modified_huber", 1.1415357650375586),
        (losses.SmoothedHinge(0.5), 0.5471969226156829),
    ],
)
def test_gaussian_reference_values(loss, value):
    assert margin_law().risk([0.7, 1.3], loss) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(
    ("loss", "value"), [("hinge", 0.6286983333333334), ("logistic", 0.5474930703150038)]
)
def test_sphere_reference_values(loss, value):
    sphere = laws.ShiftedSphere(0.6 * np.eye(5)[0], 1.5, 0.1)
    assert sphere.risk(np.eye(5)[0], loss) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_narrow_and_wide_margins(dtype, rtol):
    m, s = np.array([[1.0, 0.99, -3, 0.7, 30, 0.0], [0.01, 0.03, 0.5, 5, 100, 1e4]], dtype)
    thetas, z = np.column_stack([m, s]), (1 - m.astype(float)) / s
    softplus = [
        normal_mean(lambda u: np.logaddexp(0, -u), float(a), float(b), (-30, -5, 0, 5, 30))
        for a, b in thetas
    ]
    expected = {
        "hinge": s * (z * stats.norm.cdf(z) + stats.norm.pdf(z)),
        "zero_one": stats.norm.cdf(-m.astype(float) / s),
        "logistic": softplus,
    }
    for loss, values in expected.items():
        risks = margin_law(dtype).risk(thetas, loss)
        assert risks.dtype == dtype
        np.testing.assert_allclose(risks, values, rtol=rtol, atol=1e-30)
    wide = margin_law(dtype).risk(thetas[3], "exponential")
    assert wide == pytest.approx(np.exp(12.5 - float(m[3])), rel=rtol)


class Tukey(losses.RegressionLoss):
    """A user's loss: not convex, with its knots hard-coded."""

    convex = False

    def phi(self, u):
        return 1 - (1 - jnp.minimum(jnp.abs(u) / 1.7, 1) ** 2) ** 3

    def knots(self):
        return -1.7, 1.7


class Steps(losses.RegressionLoss):
    def lines(self):
        return (-2.0, -0.6), (-0.5, 0.0), (0.25, 0.0), (3.0, -5.5)


@pytest.mark.parametrize(
    ("loss", "phi"),
    [
        (losses.Huber(0.3), lambda u: special.huber(0.3, u)),
        (losses.EpsilonInsensitive(0.4), lambda u: max(abs(u) - 0.4, 0)),
        (Tukey(), lambda u: 1 - (1 - min(abs(u) / 1.7, 1) ** 2) ** 3),
        (Steps(), lambda u: max(-2 * u - 0.6, -u / 2, u / 4, 3 * u - 5.5)),
    ],
)
def test_regression_risk_across_kinks(loss, phi):
    std = np.sqrt((THETA - MEAN) @ COVARIANCE @ (THETA - MEAN) + 0.25)
    expected = normal_mean(phi, 0.2, std, (-1.7, -0.4, -0.3, 0.3, 0.4, 1.7, 2, 0))
    found = POPULATIONS["regression"].risk(Affine(THETA, np.array(0.2)), loss)
    assert found == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(("d", "dtype"), [(2, float), (3, float), (5000, float), (5000, "float32")])
def test_sphere_zero_one_risk_is_a_beta_cdf(d, dtype):
    shift, unit = 0.9 / np.sqrt(d), np.eye(1, d, dtype=dtype)[0]
    wrong = stats.beta.cdf((1 - shift) / 2, (d - 1) / 2, (d - 1) / 2)
    found = laws.ShiftedSphere(float(shift) * unit, flip=0.1).risk(unit, "zero_one")
    assert found == pytest.approx(0.1 + 0.8 * wrong, rel=1e-12 if dtype is float else 1e-5)


def test_gaussian_design_with_a_probit_link_errs_by_an_angle():
    """y is the sign of θ*ᵀx plus normal noise, so the 0-1 risk is arccos(correlation)/π."""
    truth = np.array([20.0, 0.0])
    design = laws.GaussianDesign(truth, link=jax.scipy.special.ndtr)
    thetas = np.array([[1.0, 0.0], [1.0, 1e-4], [50.0, 3.0], [0.0, 1.0], [-0.01, 0.02]])
    correlation = thetas @ truth / np.linalg.norm(thetas, axis=1) / np.sqrt(401)
    expected = np.arccos(correlation) / np.pi
    np.testing.assert_allclose(design.risk(thetas, "zero_one"), expected, rtol=1e-9)
    assert design.bayes_risk() == pytest.approx(expected[0], rel=1e-9)


@pytest.mark.parametrize("name", POPULATIONS)
def test_samples_agree_with_the_risk_and_the_scales(name):
    population = POPULATIONS[name]
    loss = losses.Absolute() if name == "regression" else losses.Hinge()
    X, y = map(np.asarray, population.sample(jax.random.key(1), 100_000))
    values = np.asarray(loss(y, X @ THETA + 0.3))
    risk = population.risk(Affine(THETA, np.array(0.3)), loss)
    squares = np.sum(X * X, 1)
    for draws, mean in [(values, risk), (squares, population.feature_scale() ** 2)]:
        assert abs(draws.mean() - mean) < 4 * stats.sem(draws)
    for largest, bound in [
        (np.sqrt(squares.max()), float(population.feature_bound())),
        (np.abs(y).max(), float(population.target_bound())),
    ]:
        assert bound == np.inf or 0.999 * bound < largest <= bound * (1 + 1e-12)


@pytest.mark.parametrize("name", ["classes", "sphere", "design"])
def test_derivatives_are_right_even_at_zero(name):
    population = POPULATIONS[name]

    def risk(theta):
        return population.risk(theta, "logistic")

    both = jax.jit(lambda theta: jax.jvp(jax.grad(risk), (theta,), (THETA[::-1],)))
    for theta in (np.zeros(3), THETA, 3 * MEAN):
        slope, bend = both(theta)
        behind, here, ahead = risk(theta + np.outer([-1e-4, 0, 1e-4], THETA[::-1])).tolist()
        assert slope @ THETA[::-1] == pytest.approx((ahead - behind) / 2e-4, abs=1e-7)
        assert bend @ THETA[::-1] == pytest.approx((ahead - 2 * here + behind) / 1e-8, abs=1e-6)


def test_jumps_and_kinks_contribute_to_derivatives():
    slope = jax.jit(jax.grad(lambda theta: margin_law().risk(theta, "zero_one")))
    for m, s in [(0.0, 1.0), (0.5, 2.0)]:
        expected = stats.norm.pdf(m / s) / s * np.array([-1, m / s])
        np.testing.assert_allclose(slope(np.array([m, s])), expected, atol=1e-12)
    assert np.all(slope(np.zeros(2)) == 0)
    bend = jax.jit(jax.hessian(lambda m: margin_law().risk(jnp.array([m, 2.0]), "hinge")))
    assert bend(1.0) == pytest.approx(stats.norm.pdf(0) / 2)


def test_a_zero_score_predicts_the_positive_class():
    assert POPULATIONS["classes"].risk(np.zeros(3), "zero_one") == pytest.approx(0.7)
    assert laws.BiasedCoin(-0.6).risk([0.0], "zero_one") == pytest.approx(0.8)


def test_gaussian_classes_are_linear_discriminant_analysis():
    population = laws.GaussianClasses(MEAN, COVARIANCE, 0.3, np.zeros(3))
    slope = np.linalg.solve(COVARIANCE, MEAN)
    offset = np.log(3 / 7) - slope @ MEAN / 2
    np.testing.assert_allclose(population.log_odds(np.eye(3)), slope + offset)
    best = population.minimizer("logistic", intercept=True)
    np.testing.assert_allclose([*best.theta, best.intercept], [*slope, offset], rtol=1e-8)
    for loss in ("logistic", "zero_one"):
        np.testing.assert_allclose(population.bayes_risk(loss), population.risk(best, loss), 1e-11)
    assert population.bayes_risk("hinge") == pytest.approx(2 * population.bayes_risk())


def test_bayes_risk_pools_equal_rows():
    X, weights = [[1.0], [1.0], [1.0], [2.0], [3.0]], [1, 1, 2, 4, 0]
    labels = laws.Empirical(X, [1, 0, 0, 1, 0], weights)
    assert labels.bayes_risk() == pytest.approx(1 / 8)
    assert labels.bayes_risk("logistic") == pytest.approx(stats.entropy([1, 3]) / 2)
    targets = laws.Empirical(X, [0.0, 2.0, 7.0, -5.0, 1e9], weights)
    assert targets.bayes_risk("square") == pytest.approx(np.var([0, 2, 7, 7]) / 4)
    assert (targets.feature_bound(), targets.target_bound()) == (2, 7)


def test_bayes_risk_closed_forms():
    quantile = POPULATIONS["regression"].bayes_risk(losses.Pinball(0.9))
    assert quantile == pytest.approx(0.5 * stats.norm.pdf(stats.norm.ppf(0.9)), rel=1e-11)
    assert POPULATIONS["sphere"].bayes_risk("logistic") == pytest.approx(stats.entropy([1, 9]))
    assert laws.ShiftedSphere(np.zeros(3), 0.8, 0.1).bayes_risk("logistic") == np.log(2)
    assert POPULATIONS["memorizer"].bayes_risk("hinge") == 0
    assert laws.BiasedCoin(0.5).bayes_risk() == 0.25


@pytest.mark.parametrize(
    ("regularizer", "penalty", "limit"),
    [
        (je.L2Ball(0.7), lambda theta: 0, lambda theta: 0.49 - theta @ theta),
        (je.L2Penalty(1e-3), lambda theta: 5e-4 * theta @ theta, lambda theta: 1),
    ],
)
def test_minimizer_matches_scipy(regularizer, penalty, limit):
    population = POPULATIONS["classes"]
    best = population.minimizer("hinge", regularizer)
    other = optimize.minimize(
        lambda theta: float(population.risk(theta, "hinge")) + penalty(theta),
        0.1 * THETA,
        method="SLSQP",
        constraints={"type": "ineq", "fun": limit},
        tol=1e-14,
    )
    assert best.converged and best.gap < 1e-10
    assert best.objective == pytest.approx(other.fun, abs=1e-9)


def test_minimizer_of_a_gaussian_lasso_is_a_soft_threshold():
    best = laws.GaussianRegression(MEAN).minimizer("square", je.L1Penalty(0.25))
    np.testing.assert_allclose(best.theta, [0.35, -0.05, 0], atol=1e-9)
    assert best.theta[2] == 0


def test_memorizer_with_a_penalty_for_each_cell_is_stationary():
    population, lam = POPULATIONS["memorizer"], np.array([0.1, 0.2, 0.4])
    theta = population.minimizer("logistic", je.L2Penalty(lam)).theta
    slope = jax.jit(jax.grad(lambda theta: population.risk(theta, "logistic")))(theta)
    np.testing.assert_allclose(slope, -lam * theta, atol=1e-5)


def test_a_bad_traced_member_is_alone_in_being_nan():
    risks = jax.vmap(lambda flip: laws.ShiftedSphere(MEAN, 0.8, flip).risk(THETA, "hinge"))
    good, bad = risks(np.array([0.1, 0.7]))
    assert good == pytest.approx(POPULATIONS["sphere"].risk(THETA, "hinge")) and np.isnan(bad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: laws.Empirical([[1.0], [2.0], [3.0]], [1, 2, 3]).risk([1.0], "hinge"),
            "two classes",
        ),
        (lambda: laws.Empirical([[1.0]], [1, 0]).feature_scale(), "y must have shape"),
        (lambda: laws.Empirical([[np.nan]], [1]).feature_scale(), "X must be finite"),
        (lambda: laws.Empirical([1.0], [1]).feature_scale(), "X must have shape"),
        (lambda: laws.Empirical([[1.0]], [1], [0]).feature_scale(), "weights must be positive"),
        (lambda: laws.BiasedCoin(1.5).feature_scale(), "mean must be in"),
        (lambda: laws.BiasedCoin(0.5).sample(jax.random.key(0), 2.5), "n must be"),
        (lambda: laws.BiasedCoin(0.5).risk([1.0, 2.0], "hinge"), "theta must have shape"),
        (lambda: laws.BiasedCoin(0.5).risk([np.nan], "hinge"), "theta must be finite"),
        (lambda: laws.BiasedCoin(0.5).minimizer("zero_one"), "cannot be minimised"),
        (lambda: laws.BiasedCoin(0.5).minimizer("hinge", 1.0), "regularizer must be"),
        (lambda: laws.BiasedCoin(0.5).minimizer("hinge", je.L2Ball([1, 2])), "jax.vmap"),
        (lambda: laws.ShiftedSphere([1.0]).feature_scale(), "at least 2"),
        (lambda: laws.ShiftedSphere(MEAN).risk(THETA, losses.Ramp([1, 2])), "scalars"),
        (lambda: laws.GaussianClasses(MEAN, np.ones((3, 3)) - np.eye(3)).feature_scale(), "eigen"),
        (lambda: laws.GaussianClasses(MEAN, np.triu(COVARIANCE)).feature_scale(), "symmetric"),
        (lambda: laws.GaussianClasses(MEAN, np.ones(2)).feature_scale(), "covariance must have"),
        (lambda: POPULATIONS["classes"].bayes_risk(), "share one covariance"),
        (lambda: POPULATIONS["sphere"].bayes_risk("square"), "needs a margin loss"),
        (lambda: POPULATIONS["regression"].risk(THETA, "hinge"), "real targets"),
        (lambda: laws.Memorizer(0, 0.1).feature_scale(), "cells must be"),
        (
            lambda: jax.grad(lambda c: laws.GaussianRegression(c * MEAN).minimizer("square").risk)(
                1.0
            ),
            "no derivative rule",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_minimiser_along_a_tiny_feature_is_not_missed_in_silence():
    law = laws.GaussianRegression([1.0, 1e6], covariance=np.diag([1.0, 1e-12]))
    with pytest.warns(je.ConvergenceWarning, match="like scale"):
        assert not law.minimizer("square").converged


def test_bayes_risk_of_large_targets():
    law = laws.Empirical([[1.0], [1.0]], [1e12, 3e12])
    assert law.bayes_risk("square") == pytest.approx(5e23)


def test_a_link_must_give_probabilities():
    with pytest.raises(ValueError, match="link"):
        laws.GaussianDesign([1.0], link=jnp.tanh).bayes_risk()


LINE = je.classes.Linear(je.L2Ball(1.0))


def test_expected_complexity_takes_lists_and_default_fields():
    rad = je.expected_rademacher(jax.random.key(0), LINE, laws.GaussianClasses([1.0]), 1)
    assert abs(rad.value - stats.foldnorm(1).mean()) < 4 * rad.stderr  # One row gives E|x|.
    for law in (laws.GaussianRegression([1, 2], [1, 4]), laws.Empirical([[1], [2]], [0, 1])):
        jax.eval_shape(
            lambda key, law=law: je.expected_rademacher(key, LINE, law, 1), jax.random.key(0)
        )
    with pytest.raises(ValueError, match="covariance must be"):
        je.expected_rademacher(jax.random.key(0), LINE, laws.GaussianClasses([1.0], -1), 1)


def test_a_distribution_with_only_sample_is_studied_and_told_what_it_lacks():
    class Ones(laws.Distribution):
        def sample(self, key, n):
            return jnp.ones((n, 1)), jnp.ones(n)

    class Flipped(laws.BiasedCoin):
        sample = Ones.sample

    key, ball = jax.random.key(0), je.L2Ball(1.0)
    assert je.expected_rademacher(key, LINE, Ones(), 2).value == 0.5
    assert je.excess_risk(key, Ones(), "hinge", ball, [4], replicates=2).risk[0] < 1e-6
    with pytest.raises(NotImplementedError, match=r"Ones has no .* dimension"):
        je.decompose_risk([0.0], [[1.0]], [1], Ones(), "hinge", ball)
    for method in (Ones().feature_scale, Ones().bayes_risk, lambda: Ones().minimizer("hinge")):
        with pytest.raises(NotImplementedError, match="Ones has no"):
            method()
    with pytest.raises(ValueError, match="Flipped replaces the `sample`"):
        je.excess_risk(key, Flipped(0.5), "hinge", ball, [4])
    with pytest.raises(ValueError, match="Flipped replaces the `sample`"):
        Flipped(0.5).risk([1.0], "hinge")
