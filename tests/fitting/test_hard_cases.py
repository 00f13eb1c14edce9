"""Inputs of the kinds that break other libraries."""

import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import G_LABELS, G, Q, Reference, sample

import jaxerm as je

pytestmark = [pytest.mark.slow, pytest.mark.both_engines]

LN3 = np.log(3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("scales", [(1e-4, 1e4), (1e-4, 1e-4), (100, 100), (1e-22, 1e22)])
def test_columns_of_any_scale(scales, dtype):
    fit = je.fit((G * scales).astype(dtype), G_LABELS, "logistic").check()
    assert_allclose(fit.theta * np.array(scales), LN3, rtol=1e-5 if dtype == "f4" else 1e-8)


def test_a_column_whose_square_underflows():
    X = np.array([[1e-180], [0], [0], [0]])
    fit = je.fit(X, [1, 1, -1, -1], "logistic", je.L2Penalty(0.25)).check()
    assert abs(fit.theta[0]) < 1e-100
    assert fit.steps <= 1


@pytest.mark.parametrize("offset", [0, 1e3, 1e4, 1e6])
def test_offsets_in_float32_are_right_or_flagged(offset):
    X = (G + offset).astype("f4")
    fit = _offset_fit(X)
    scores = X.astype(float) @ np.float64(fit.theta) + np.float64(fit.intercept)
    best = np.logaddexp(0, -G_LABELS * (G @ [LN3, LN3])).mean()
    assert np.logaddexp(0, -G_LABELS * scores).mean() - best <= fit.gap + 2e-7
    assert_allclose(fit.theta, LN3, rtol=1e-5)
    assert fit.converged == (offset < 1e6)


@jax.jit
def _offset_fit(X):
    return je.fit(X, G_LABELS, "logistic", intercept=True)


def test_a_fit_that_rounding_stops_is_stalled():
    """The intercept is near -2e6, which float32 holds too coarsely for any step to help."""
    fit = _offset_fit((G + 1e6).astype("f4"))
    assert fit.status == je.Status.STALLED
    assert fit.steps < je.solvers.Newton.default_steps
    assert "stalled" in repr(fit)
    with pytest.raises(je.ConvergenceError, match=r"stalled.*use float64"):
        fit.check()


def test_no_minimiser_is_flagged():
    """Wholly separable; separable on one rare level; the same, on a level without a column."""
    rare = np.eye(40)[0]
    designs = [
        np.c_[G_LABELS * np.linspace(1, 2, 40), G[:, 0]],
        np.c_[G[:, 0], rare],
        np.c_[G[:, 0], 1 - rare],
    ]
    for X in designs:
        assert _offset_fit(X.astype("f4")).status == je.Status.NO_MINIMIZER
    with pytest.warns(je.ConvergenceWarning, match="no minimiser"):
        fit = je.fit(designs[0], G_LABELS, "logistic")
    with pytest.raises(je.ConvergenceError, match="Add a penalty"):
        fit.check()


def test_one_class_is_legal_but_an_intercept_escapes():
    X, _, _ = sample()
    assert je.fit(X, np.ones(40), "logistic", je.L2Penalty(0.1)).converged
    with pytest.warns(je.ConvergenceWarning, match="a class has no rows"):
        je.fit(X, np.ones(40), "logistic", je.L2Penalty(0.1), intercept=True)


def test_tiny_l1_penalty_picks_the_sparse_interpolant():
    fit = je.fit([[1.0, 0, 1], [0, 1, 1]], [1, 1], "square", je.L1Penalty(1e-6)).check()
    assert_allclose(fit.theta, [0, 0, 1 - 1e-6], rtol=1e-12)


@pytest.mark.parametrize("lam", [1e-7, 1e-9])
def test_a_weak_ridge_on_separable_data_with_the_squared_hinge(lam):
    random = np.random.default_rng(0)
    X = random.normal(size=(6, 100, 50))
    y = np.sign(X @ random.normal(size=50))
    fits = je.fit_batch(X, y, "squared_hinge", je.L2Penalty(lam)).check()
    for rows, theta in zip(X * y[..., None], np.asarray(fits.theta), strict=True):
        # The minimiser is the ridge regression of 1 on the rows whose margin is below 1.
        rows = rows[rows @ theta < 1]
        duals = np.linalg.solve(rows @ rows.T + 50 * lam * np.eye(len(rows)), np.ones(len(rows)))
        assert_allclose(theta, duals @ rows, atol=1e-5)


def test_zero_objective_converges():
    fit = je.fit(Q, np.full(4, 3.0), "square", je.L1Penalty(0.1), intercept=True).check()
    assert_array_equal([*fit.theta, fit.intercept, fit.gap], [0, 0, 3, 0])


def test_weights_are_repeated_rows():
    X, y, weights = [[1.0], [1.0], [5e4]], [1, -1, -1], [3, 1, 0]
    assert_allclose(je.fit(X, y, "exponential", weights=weights).theta, LN3 / 2)
    assert_allclose(je.fit(X, y, "squared_hinge", je.L2Penalty(1), weights=weights).theta, 1 / 3)


def test_label_codings_agree():
    fits = [je.fit(G, y, "logistic") for y in (G_LABELS, (G_LABELS + 1) // 2, G_LABELS > 0)]
    assert_array_equal(fits[0].theta, fits[1].theta)
    assert_array_equal(fits[0].theta, fits[2].theta)


@pytest.mark.parametrize("lam", [1e-8, 0.0])
def test_collinear_columns_share_the_coefficient(lam):
    x = np.float32([1, 2, 3])
    for second, theta in [(1, (1, 1)), (2, (0.4, 0.8)), (0, (2, 0))]:
        fit = je.fit(np.c_[x, second * x], 2 * x, "square", je.L2Penalty(lam)).check()
        assert_allclose(fit.theta, theta, atol=1e-5)


def test_radius_zero_and_infinite():
    fits = je.sweep(G, G_LABELS, "logistic", je.L2Ball([0.0, np.inf]), intercept=True).check()
    assert_allclose(fits.theta, [[0, 0], [LN3, LN3]], rtol=1e-6)


def test_a_member_at_its_optimum_stays_put():
    starts = np.array([[1.5, 2.0], [0.0, 0.0]])
    options = {"init": starts, "solver": je.solvers.Optax(optax.lbfgs())}
    fits = je.sweep(Q, Q @ [3.0, 4.0], "square", je.L2Penalty([1.0, 1.0]), **options).check()
    assert_array_equal(fits.theta[0], starts[0])
    assert_allclose(fits.theta[1], starts[0], rtol=1e-5)


def test_float32_at_large_n_with_rows_sorted_by_label():
    order = np.argsort(np.tile(G_LABELS, 25_000), kind="stable")
    X, y = np.tile(G, (25_000, 1))[order].astype("f4"), np.tile(G_LABELS, 25_000)[order]
    fit = je.fit(X, y, "logistic", intercept=True).check()
    assert_allclose([*fit.theta, fit.intercept], [LN3, LN3, 0], atol=1e-4)


def test_nearly_collinear_float32_is_right_or_flagged():
    X, y, _ = sample("square")
    fit = jax.jit(lambda X: je.fit(X, y, "square"))
    for distance in (1e-1, 1e-3, 1e-4, 1e-5):
        close = np.c_[X[:, 3], X[:, 3] + distance * y + distance * X[:, 4]].astype("f4")
        result, exact = fit(close), np.linalg.lstsq(close.astype(float), y)[1][0] / 80
        objective = np.mean((close @ np.float64(result.theta) - y) ** 2) / 2
        assert objective - exact <= result.gap + 1e-5
        assert result.converged or distance < 1e-1


def test_raw_breast_cancer_columns():
    from sklearn.datasets import load_breast_cancer

    X, y = load_breast_cancer(return_X_y=True)
    penalties = np.logspace(0, -6, 4)
    fits = je.sweep(X, y, "hinge", je.L2Penalty(penalties), intercept=True).check()
    for k, lam in enumerate(penalties):
        Reference(X, 2.0 * y - 1, "hinge", je.L2Penalty(lam), None, True).check(
            fits.member(k), 1e-9
        )


def test_a_strong_penalty_keeps_the_direction_of_theta():
    X, y = G.astype("f4"), G_LABELS
    penalties = np.logspace(5, 8, 4)
    expected = np.outer(1 / penalties, y @ X / 80)
    assert_allclose(je.fit(X, y, "logistic", je.L2Penalty(1e8)).theta, expected[-1], rtol=1e-3)
    assert_allclose(je.sweep(X, y, "logistic", je.L2Penalty(penalties)).theta, expected, rtol=1e-3)


@pytest.mark.parametrize("huge", [1e4, 1e8, 1e12])
def test_one_huge_entry_cannot_fake_a_gap(huge):
    X, y, _ = sample(n=300)
    weights = np.ones((2, 300), "f4")
    weights[1, 0] = 0
    best = _weighted_fits(X.astype("f4"), y, weights)
    X[0, 0] = huge * y[0] * np.sign(best.theta[1, 0])  # The row then costs nothing.
    fits = _weighted_fits(X.astype("f4"), y, weights)
    assert np.all(fits.objective - best.objective[1] <= fits.gap + 1e-6)
    assert_allclose(fits.theta[1], best.theta[1], atol=1e-3)


@jax.jit
def _weighted_fits(X, y, weights):
    def fit(w):
        return je.fit(X, y, "logistic", je.L2Penalty(0.01), weights=w, intercept=True)

    return jax.vmap(fit)(weights)


def test_wide_data_that_a_few_free_columns_separate_in_part():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(40, 600)), np.sign(random.normal(size=40))
    penalty = je.L2Penalty(1.0 * (np.arange(600) >= 3))
    status = jax.jit(lambda X: je.fit(X, y, "logistic", penalty).status)
    assert status(X) == je.Status.CONVERGED
    X[:, 0] = X[:, 1] + (y > 0) * (np.arange(40) < 15)
    assert status(X) == je.Status.NO_MINIMIZER


def test_one_hot_columns_under_a_ridge_as_small_as_the_rounding_of_their_gram_matrix():
    random = np.random.default_rng(0)
    X = np.hstack([np.eye(k)[random.integers(k, size=6000)] for k in [2, 3, 4, 5] * 5])
    X = ((X - X.mean(0)) / X.std(0)).astype("f4")
    y = X[:, 0] + 0.1 * X[:, 5]
    status = jax.jit(lambda lam: je.fit(X, y, "square", je.L2Penalty(lam)).status)
    assert not any(status(lam) for lam in np.geomspace(1e-4, 1e-7, 40, dtype="f4"))


class LogCosh(je.losses.RegressionLoss):
    def phi(self, u):
        return jax.numpy.log(jax.numpy.cosh(u))

    def phi_second(self, u):
        """Fall below zero in the tails, as autodiff's rounding does on some processors."""
        return super().phi_second(u) - 1e-6


@pytest.mark.parametrize("d", [5, 600])
def test_a_curvature_that_rounds_below_zero(d):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(100, d)).astype("f4"), np.linspace(-30, 30, 100, dtype="f4")

    def length(lam):
        fit = je.fit(X, y, LogCosh(), je.L2Penalty(lam * np.ones(d, "f4")))
        return fit.theta @ fit.theta / 2, fit

    slope, fit = jax.jit(jax.grad(length, has_aux=True))(np.float32(4))
    theta = np.float64(fit.theta)
    hessian = X.T / np.cosh(X @ theta - y) ** 2 @ X / 100 + 4 * np.eye(d)
    assert fit.converged
    assert_allclose(slope, -theta @ np.linalg.solve(hessian, theta), rtol=1e-4)


ROUNDING_CASES = [
    test_offsets_in_float32_are_right_or_flagged,
    test_a_fit_that_rounding_stops_is_stalled,
    test_no_minimiser_is_flagged,
    test_float32_at_large_n_with_rows_sorted_by_label,
]
"""The float32 cases that lean most on how XLA orders and fuses sums. They take two programs."""


@pytest.mark.xla  # The process that it starts runs the cases on both.
def test_float32_under_the_default_optimisation_of_xla(request):
    """XLA reads its flags once, so this test runs again in a new process, with those cases."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    kept = [flag for flag in flags if not flag.startswith(("--xla_cpu_", "--xla_backend_"))]
    if os.environ.get("JAXERM_XLA_DEFAULTS"):
        assert not jax.config.read("jax_disable_most_optimizations")
        assert flags == kept
        return
    settings = {
        "JAXERM_XLA_DEFAULTS": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "XLA_FLAGS": " ".join(kept),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # This process may hold most of a GPU.
        "PYTEST_ADDOPTS": "",
    }
    tests = [f"{__file__}::{test.__name__}" for test in (request.function, *ROUNDING_CASES)]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("intercept", [False, True])
def test_wide_data_with_dependent_rows_get_the_shortest_least_squares_solution(intercept, dtype):
    """Centring, repeated rows and padding each leave a direction of nothing but rounding."""
    for seed, repeated, offset in itertools.product(range(3), [0, 4, 8], [0, 30]):
        random = np.random.default_rng(seed)
        X = (random.normal(size=(9, 40)) + offset * intercept).astype(dtype)
        y = (X[:, 0] + random.normal(size=9)).astype(dtype)
        X[repeated] = X[0]
        fit = je.fit(X, y, "square", intercept=intercept, init=np.ones(40)).check()
        A, b = np.float64(X), np.float64(y)
        A, b = (A - A.mean(0), b - b.mean()) if intercept else (A, b)
        shortest = np.linalg.lstsq(A, b, rcond=1e-10)[0]
        assert_allclose(fit.theta, shortest, atol=2e-3 if dtype == "f4" else 1e-6)


def test_small_columns_of_wide_data_are_not_taken_for_rounding():
    random = np.random.default_rng(0)
    X = (random.normal(size=(9, 40)) * np.where(np.arange(40) < 3, 1e6, 1e-6)).astype("f4")
    y = random.normal(size=9).astype("f4")
    for intercept in (False, True):
        fit = je.fit(X, y, "square", intercept=intercept, init=np.zeros(40)).check()
        assert_allclose(np.float64(X) @ fit.theta + fit.intercept, y, atol=2e-3)
