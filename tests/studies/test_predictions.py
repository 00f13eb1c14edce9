"""Predictions and fast bounds against closed forms, reference values and exact expectations."""

import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_breast_cancer

import jaxerm as je
from jaxerm._studies._chi_squares import quantile
from jaxerm.distributions import (
    BiasedCoin,
    Empirical,
    GaussianClasses,
    GaussianDesign,
    GaussianRegression,
    Memorizer,
    ShiftedSphere,
)

KEY, SIZES = jax.random.key(0), np.array([16, 64, 256, 1024])
COVARIANCE = np.diag([1, 0.5, 2]) + 0.2


@functools.cache
def cancer(dtype=np.float64):
    X, y = load_breast_cancer(return_X_y=True)
    X = np.column_stack([(X - X.mean(0)) / X.std(0), np.ones(len(X))]) / 31**0.5
    return Empirical(X.astype(dtype), y)


@pytest.mark.parametrize(
    ("regularizer", "constants", "fixed_point", "point", "fast"),
    [
        (
            je.L2Penalty(0.02),
            (0.6511, 0.4564),
            (0.03124, 0.009267, 0.002481, 0.000632),
            1.30,
            3.009,
        ),
        (
            je.L2Penalty(0.001),
            (1.4902, 1.0604),
            (0.07619, 0.02451, 0.006223, 0.001502),
            2.72,
            132.5,
        ),
        (je.L2Ball(4.0), (0.7373, 0.7373), (0.03457, 0.01066, 0.002856, 0.000721), 1.43, 22.08),
    ],
)
def test_values_computed_apart_in_numpy(regularizer, constants, fixed_point, point, fast):
    found = je.predict_excess_risk(cancer(), "logistic", regularizer, SIZES)
    assert_allclose(found.objective_excess, fixed_point, rtol=1e-3)
    assert_allclose(found.asymptotic_objective_excess * SIZES, constants[0], rtol=1e-4)
    assert_allclose(np.diff(found.asymptotic_excess) / np.diff(1 / SIZES), constants[1], rtol=1e-4)
    assert_allclose(found.quantile(0.95) * SIZES, point, atol=0.005)
    study = je.excess_risk(KEY, cancer(), "logistic", regularizer, SIZES[[0, 3]], replicates=1024)
    assert_allclose(study.fast_bound * study.sizes, fast, rtol=1e-3)
    assert_allclose(study.predicted, found.objective_excess[::3], rtol=1e-6)
    assert_allclose(study.predicted, study.objective_excess, rtol=0.1)
    assert_allclose(study.quantile([0.5, 0.95])[:, 1], found.quantile([0.5, 0.95])[:, 3], rtol=0.15)


def test_float32_keeps_its_digits_at_any_size():
    sizes = [16, 10**6, 10**9]
    single, double = (
        je.predict_excess_risk(cancer(dtype), "logistic", je.L2Penalty(0.02), sizes)
        for dtype in (np.float32, np.float64)
    )
    assert single.objective_excess.dtype == single.quantile(0.5).dtype == np.float32
    assert_allclose(single.objective_excess, double.objective_excess, rtol=2e-3)


@pytest.mark.slow
def test_float32_slopes_are_those_of_float64_on_many_atoms():
    X, y = GaussianDesign([1.0, 0, 0]).sample(KEY, 8192)

    def risk(lam, rows):
        return je.predict_excess_risk(Empirical(rows, y), "logistic", je.L2Penalty(lam), [64]).risk[
            0
        ]

    slopes = [jax.jit(jax.grad(risk))(t(0.02), X.astype(t)) for t in (np.float32, np.float64)]
    assert_allclose(*slopes, rtol=1e-2)


def test_ridge_regression_has_its_closed_form():
    truth, lam = np.array([1, -1, 0.5]), 0.3
    found = je.predict_excess_risk(
        GaussianRegression(truth, COVARIANCE, 2.0), "square", je.L2Penalty(lam), [100, 10**6]
    )
    Q = np.linalg.inv(COVARIANCE + lam * np.eye(3))
    error = Q @ COVARIANCE @ truth - truth
    pull = COVARIANCE @ error
    S = (4 + error @ pull) * COVARIANCE + np.outer(pull, pull)  # By Isserlis's theorem.
    assert_allclose(found.weights, np.sort(np.linalg.eigvals(Q @ S).real), rtol=1e-9)
    assert_allclose(found.objective_excess[1], np.trace(Q @ S) / 2e6, rtol=1e-4)


@pytest.mark.slow
def test_a_kink_is_smoothed_by_a_continuous_law():
    """The median's excess is d/(8 f(0)) times two over n, for noise of density f."""
    found = je.predict_excess_risk(GaussianRegression([1.0, 2, 3]), "absolute", None, [10**5])
    wanted = 3 / (4 * stats.norm.pdf(0)) / 10**5
    assert_allclose([found.asymptotic_objective_excess, found.objective_excess], wanted, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "regularizer"),
    [
        (GaussianClasses([0.8, 0.2, 0], COVARIANCE, 0.4, [0, -0.5, 0.1], 0.7), je.L2Penalty(0.05)),
        (GaussianDesign([1.0, -1, 0.5], COVARIANCE), je.L2Penalty(1, weights=[0.3, 0.01, 0.1])),
        (ShiftedSphere([0.6, 0, 0], 0.8, 0.1), je.L2Ball(1.5)),
        (Memorizer(3, 0.5), je.L2Penalty(0.1)),
    ],
)
def test_each_law_agrees_with_a_large_sample_of_itself(law, regularizer):
    exact, sampled = (
        je.predict_excess_risk(population, "logistic", regularizer, [64, 10**6])
        for population in (law, Empirical(*law.sample(KEY, 200_000)))
    )
    assert_allclose(exact.objective_excess, sampled.objective_excess, rtol=0.03)
    for found in ("excess", "asymptotic_excess"):
        assert_allclose(*(np.diff(getattr(p, found)) for p in (exact, sampled)), rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["poisson", "softmax"])
def test_counts_and_classes_agree_with_simulation(loss):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 3))
    y = np.argmax(X + random.normal(size=X.shape), 1)
    study = je.excess_risk(
        KEY, Empirical(X, y), loss, je.L2Penalty(0.1), [512], replicates=800, bounds=False
    )
    assert abs(study.predicted - study.objective_excess) < 3 * study.objective_stderr
    assert np.isfinite(study.fast_bound) == (loss == "softmax")
    assert study.fast_bound > study.objective_excess


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "kind", "values"),
    [
        (cancer, je.L2Ball, [2.0, 4.0]),
        (lambda: GaussianClasses([0.8, 0.2]), je.L2Penalty, [0.01, 0.1]),
    ],
)
def test_derivatives_match_differences_under_vmap(law, kind, values):
    def outputs(value):
        found = je.predict_excess_risk(law(), "logistic", kind(value), [32])
        each = found.risk, found.objective_excess, found.asymptotic_excess, found.quantile(0.9)
        return jax.numpy.concatenate(each)

    values = np.array(values)
    slopes = jax.jit(jax.vmap(jax.jacrev(outputs)))(values)
    differences = [(outputs(v * 1.001) - outputs(v * 0.999)) / (0.002 * v) for v in values]
    assert_allclose(slopes, differences, rtol=1e-3)


@pytest.mark.parametrize("count", [1, 2, 31, 2000])
def test_the_limiting_law_is_exact(count):
    levels = np.array([1e-4, 0.05, 0.5, 0.95, 0.9999])
    assert_allclose(
        quantile(np.full((1, count), 3.0), levels), 3 * stats.chi2.ppf(levels, count), 1e-6
    )


def test_the_limiting_law_with_unequal_weights():
    x = float(quantile(np.array([1.0, 1, 0.25, 0.25]), 0.9))  # Two exponential variables.
    assert (4 * np.exp(-x / 2) - np.exp(-2 * x)) / 3 == pytest.approx(0.1, rel=1e-8)


@pytest.mark.parametrize(
    ("loss", "regularizer", "cause"),
    [
        ("hinge", je.L2Penalty(0.1), "Hinge loss has a kink"),
        ("logistic", je.ElasticNetPenalty(0.1, 0.1), "ElasticNetPenalty is neither"),
        ("logistic", je.L1Ball(1.0), "L1Ball is neither"),
    ],
)
def test_a_study_goes_on_where_the_formulas_do_not_apply(loss, regularizer, cause):
    with pytest.raises(ValueError, match=cause):
        je.predict_excess_risk(BiasedCoin(0.2), loss, regularizer, [8])
    study = je.excess_risk(KEY, BiasedCoin(0.2), loss, regularizer, [8], replicates=8)
    assert np.isnan(study.predicted) and np.isinf(study.fast_bound) and cause in str(study)


@pytest.mark.parametrize(
    ("law", "regularizer", "cause"),
    [
        (BiasedCoin(0.5), je.L2Ball(np.log(3)), "just on the sphere"),
        (BiasedCoin(0.5, 0.0), je.L2Ball(1.0), "singular"),
        (BiasedCoin(1.0), je.L2Ball(np.inf), "no minimiser"),
    ],
)
def test_a_degenerate_optimum_is_loud(law, regularizer, cause):
    with pytest.warns(je.ConvergenceWarning, match=f"predictions are NaN, because [^.]*{cause}"):
        found = je.predict_excess_risk(law, "logistic", regularizer, [8])
    assert np.isnan(found.objective_excess) and not found.converged


def exact_problem(margins, chances, n, lam=0.0, radius=1e3):
    """Return the mean excess of logistic ERM on atoms of one feature, and the moments at θ°."""

    def best(weights):
        def slope(t):
            return lam * t - weights @ (margins * special.expit(-t * margins))

        if slope(-radius) * slope(radius) >= 0:
            return -radius * np.sign(slope(0))
        return optimize.brentq(slope, -radius, radius, xtol=1e-14)

    def objective(t):
        return chances @ np.logaddexp(0, -t * margins) + lam * t * t / 2

    counts = [c for c in itertools.product(range(n + 1), repeat=len(margins)) if sum(c) == n]
    mean = sum(
        stats.multinomial.pmf(c, n, chances) * objective(best(np.divide(c, n))) for c in counts
    )
    u = (theta := best(chances)) * margins
    gradients = -margins * special.expit(-u)
    S = chances @ gradients**2 - (chances @ gradients) ** 2
    M = chances @ (np.tanh(u / 2) / (2 * u) * margins**2)
    return mean - objective(theta), {"M": [[M]], "S": [[S]], "n": n}, -(chances @ gradients) / theta


def test_the_training_bound_does_not_bound_the_excess():
    excess, moments, _ = exact_problem(np.array([1.0, -10]), np.array([0.5, 0.5]), 1, 0.1)
    assert_allclose([excess, moments["S"][0][0] / (2 * 0.1)], [3.996, 1.768], atol=1e-3)
    assert je.bounds.penalized_objective_excess_fast(**moments, lam=0.1) > excess


def test_the_fast_bounds_hold_and_the_penalised_one_is_nearly_attained():
    random, shares, in_ball = np.random.default_rng(0), [], []
    for _ in range(60):
        problem = random.normal(size=3) * 2, random.dirichlet(np.ones(3)), random.integers(1, 6)
        excess, moments, _ = exact_problem(*problem, lam := 10 ** random.uniform(-2, 3))
        shares.append(excess / je.bounds.penalized_objective_excess_fast(**moments, lam=lam))
        excess, moments, nu = exact_problem(*problem, radius=0.1)
        if nu > 1e-6:
            in_ball.append(excess / je.bounds.constrained_excess_risk_fast(**moments, nu=nu))
    assert 0.99 < max(shares) <= 1 and 0.1 < max(in_ball) <= 1


def test_the_fast_bounds_charge_optimisation_error_and_differentiate():
    moments = {"M": np.diag([3.0, 0]), "S": np.zeros((2, 2)), "n": 5, "epsilon": 0.01}
    assert_allclose(je.bounds.penalized_objective_excess_fast(**moments, lam=1.5), 0.03)
    assert_allclose(je.bounds.constrained_excess_risk_fast(**moments, nu=1.5), 0.03, rtol=1e-6)

    def bound(lam):  # With one feature it is S(M + lam)/(2n lam²).
        return je.bounds.penalized_objective_excess_fast(M=[[3.0]], S=[[2.0]], lam=lam, n=1)

    assert_allclose(jax.value_and_grad(bound)(1.0), [4, -7], rtol=1e-7)
    with pytest.raises(ValueError, match="least eigenvalue of S"):
        je.bounds.penalized_objective_excess_fast(M=[[1.0]], S=[[-1.0]], lam=1, n=1)
