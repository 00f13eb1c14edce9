"""A counterexample to each printed formula that is wrong, beside the form that the library has."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import jaxerm as je
from jaxerm import bounds, calibration

# The mean of 100 fair signs: the deviation of a single loss that is ±1 with equal odds.
MEANS, CHANCES = np.linspace(-1, 1, 101), stats.binom(100, 0.5).pmf(np.arange(101))
MEAN_DEVIATION = CHANCES @ np.abs(MEANS)


def test_zero_one_risk_at_ties():
    score, eta = 0.0, 0.2
    printed = eta * (score < 0) + (1 - eta) * (-score < 0)
    assert printed == 0
    assert_allclose(calibration.conditional_risk("zero_one", eta, score), 0.8)


def test_lemma_1_at_ties():
    score, eta = 0.0, 0.2
    printed = (score * (2 * eta - 1) < 0) * abs(2 * eta - 1)
    excess = calibration.conditional_excess("zero_one", eta, score)
    assert printed == 0
    assert_allclose(excess, 0.6)


def test_calibration_cannot_be_defined_by_the_argmin():
    assert calibration.is_calibrated("logistic")
    assert calibration.optimal_score("logistic", 1.0) == np.inf


def test_logistic_a_is_not_zero_at_zero():
    v, t = np.linspace(-20, 20, 400_001), 0.5
    printed = 2 * np.logaddexp(v / 2, -v / 2)
    assert_allclose(printed.min(), 2 * np.log(2))
    assert np.max(t * v - printed) < 0
    conjugate = np.max(t * v - (printed - printed.min()))
    assert_allclose(calibration.psi("logistic", t), conjugate / 2, rtol=1e-7)


def test_logistic_minimiser_is_twice_the_printed_one():
    scores = np.array([np.arctanh(0.8), calibration.optimal_score("logistic", 0.9)])
    risks = calibration.conditional_risk("logistic", 0.9, scores)
    assert_allclose(risks, [0.39754, 0.32508], atol=1e-5)


def test_finite_class_tail():
    printed = 2 * np.exp(-100 * 0.4**2 / 2)
    truth = CHANCES[2 * np.abs(MEANS) >= 0.4 - 1e-12].sum()
    assert_allclose([truth, printed], [0.0569, 0.00067], rtol=0.01)
    assert bounds.finite_class_deviation(size=1, width=2, n=100, delta=truth) > 0.2


def test_finite_class_excess():
    # The functions are ±1, the loss is -yf and E y = 0.3. The wrong one has excess 0.6.
    n, delta = 101, 5e-4
    printed = 2 * np.sqrt(np.log(4 / delta) / n)
    assert printed < 0.6
    assert stats.binom(n, 0.65).cdf(50) > delta
    assert bounds.finite_class_excess_risk(size=2, width=2, n=n, delta=delta) > 0.6


def test_finite_class_mean_deviation():
    printed = np.sqrt(2 * np.log(2) / 100)
    assert printed < 2 * MEAN_DEVIATION < 2 * bounds.finite_class_deviation(size=1, width=2, n=100)


def test_covering_bound_needs_the_width():
    printed = np.sqrt(2 * np.log(2) / 100) / 2
    corrected = bounds.covering_deviation(G=1, radius=0, log_covering=0, width=2, n=100)
    assert printed < MEAN_DEVIATION < corrected


def test_cube_cover_rounds_up():
    printed = 1 / 0.75
    assert int(printed) * 2 * 0.75 < 2  # So many intervals are too short for [-1, 1].
    assert_allclose(np.exp(bounds.log_covering_cube(half_side=1, radius=0.75, d=1)), 2)


def test_finite_class_complexity_lacks_root_n():
    printed = np.sqrt(2 * np.log(2 * 2))
    assert printed > 1  # No class with |f| <= 1 can exceed 1.
    assert MEAN_DEVIATION < bounds.finite_class_rademacher(size=2, width=2, n=100) < 0.12


def test_total_bound_lacks_the_best_risk():
    # With the absolute loss, x = 1 and fair y = ±1, every |θ| <= 1 has risk 1.
    risks = np.abs(np.linspace(-1, 1, 9)[:, None] - [-1, 1]).mean(1)
    printed = bounds.l2_approximation_error(G=1, R=1, D=1, theta_norm=0)
    printed += bounds.constrained_excess_risk(G=1, R=1, D=1, n=100)
    assert np.all((printed < risks) & (risks <= risks.min() + printed))


def test_approximation_step_squares_the_norm():
    # With the absolute loss, x = 0.1 and y = 1, θ* = 10 has risk 0 and θ = 0 has risk 1.
    error, printed = abs(0 * 0.1 - 1), 10 * 0.1**2
    assert printed < error
    assert_allclose(bounds.l2_approximation_error(G=1, R=0.1, D=0, theta_norm=10), error)


def test_vc_lower_bound_needs_two_dimensions():
    # {h, 1 - h} shatters one point and not two, yet any one example tells the two apart.
    labelings = np.array([[0, 1, 1], [1, 0, 0]])
    assert all(len(set(column)) == 2 for column in labelings.T)
    assert np.isnan(jax.jit(lambda d: bounds.vc_excess_risk_lower(n=9, d=d, realizable=True))(1.0))


def test_convex_hull_takes_the_largest_value_not_the_largest_magnitude():
    values = np.array([-3.0, 1.0])
    mixtures = np.linspace(0, 1, 11)[:, None] * [1, -1] + [0, 1]
    assert values[np.abs(values).argmax()] < (mixtures @ values).max() == values.max()


def test_sparse_relaxation_must_be_a_ball():
    # The printed set has ‖v‖₂ = 1, so it misses the midpoint of two opposite sparse vectors.
    middle = (np.eye(3)[0] - np.eye(3)[0]) / 2
    assert np.linalg.norm(middle) != 1
    assert jnp.all(jax.jit(je.L1L2Ball(1.0, 1.0).project)(middle) == middle)
